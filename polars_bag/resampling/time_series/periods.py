"""A backtest's schedule: the test periods and the training window of each."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date, timedelta
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from polars_bag.data.dtypes import get_tick_size
from polars_bag.runtime.checks import MAX_REPLICATES, InputError, is_finite_number
from polars_bag.runtime.types import Array

Duration = str | timedelta | float

_DURATION_PATTERN = re.compile(r"(\d+)(ns|us|ms|mo|[smhdwqy])")
_SECONDS_PER_UNIT = {
    "ns": 1e-9,
    "us": 1e-6,
    "ms": 1e-3,
    "s": 1,
    "m": 60,
    "h": 3600,
    "d": 86_400,
    "w": 604_800,
}
_SECONDS_PER_UNIT |= {"mo": 2_629_800, "q": 7_889_400, "y": 31_557_600}
# Nanosecond timestamps overflow after a few centuries.
_MAX_DURATION_SECONDS = 100 * _SECONDS_PER_UNIT["y"]
MIN_PERIOD_RATIO = 0.85  # minimum ratio of two period lengths; allows for February
_SNAP_FRACTION = 0.02  # tolerance, relative to the smallest difference between float times


class Periods(NamedTuple):
    """Period boundaries, in the units of `ticks`. Period k is [`starts[k]`, `starts[k + 1]`)."""

    ticks: Array  # each row's time, as a number
    starts: Array
    train_starts: Array  # inclusive start of each training window
    cutoffs: Array  # exclusive end of each training window
    warm_up_period_count: int  # periods before the backtest's start
    # Maps period starts to (train_starts, cutoffs).
    find_training_windows: Callable[[Array], tuple[Array, Array]]

    def with_start(self, tick: Any) -> "Periods":
        """Return the periods with a boundary added at `tick`, if it is inside a test period."""
        if tick <= self.starts[self.warm_up_period_count] or tick in self.starts:
            return self
        starts = np.sort(np.append(self.starts, tick))
        train_starts, cutoffs = self.find_training_windows(starts)
        return self._replace(starts=starts, train_starts=train_starts, cutoffs=cutoffs)


@dataclass(frozen=True)
class Schedule:
    every: Duration | None  # `build_periods` requires it
    gap: Duration | None
    window: Duration | None
    start: Any

    def validate_arguments(self, dtype: pl.DataType) -> None:
        validate_time_dtype(dtype)
        for name in ("every", "gap", "window"):
            if (duration := getattr(self, name)) is not None:
                validate_duration(name, duration, dtype)
        is_valid_start = (
            is_finite_number(self.start) if dtype.is_numeric() else isinstance(self.start, date)
        )
        if not (self.start is None or is_valid_start):
            expected_type = "a number" if dtype.is_numeric() else "a `datetime.date` or `datetime`"
            raise InputError(
                f"`start` must match the dtype of `time` ({dtype}), so it must be {expected_type}; "
                f"got {self.start!r}"
            )

    def build_periods(self, times: pl.Series, includes_warm_up: bool) -> Periods:
        """Return the periods for `times`.

        `includes_warm_up` adds the periods in the second half of the time range before the start.
        """
        times = validate_finite_times(cast_times(times))
        ticks = times.to_physical().to_numpy()
        snap_boundaries = _build_snap_function(ticks)
        min_tick, max_tick = (ticks.min().item(), ticks.max().item())
        start_tick = self.resolve_start_tick(times)

        def offset_ticks(values: Array, duration: Duration | None, multiplier: Any) -> Array:
            return offset_ticks_by(values, times.dtype, duration, multiplier)

        min_period_length = (
            (offset_ticks(np.array([start_tick]), self.every, 2)[0] - start_tick).item()
            / 2
            * MIN_PERIOD_RATIO
        )
        if not min_period_length * MAX_REPLICATES > max_tick - min_tick:
            raise InputError(
                f"`every={self.every!r}` produces more periods than the limit of "
                f"{MAX_REPLICATES:,}; increase `every`"
            )
        period_offsets = np.arange(
            -int((start_tick - min_tick) / 2 / min_period_length * includes_warm_up),
            int((max_tick - start_tick) / min_period_length) + 2,
        )
        period_starts = snap_boundaries(
            offset_ticks(np.full(len(period_offsets), start_tick), self.every, period_offsets)
        )
        period_starts = period_starts[
            (period_starts >= min_tick + (start_tick - min_tick) // 2) & (period_starts <= max_tick)
        ]

        def find_training_windows(period_starts: Array) -> tuple[Array, Array]:
            cutoffs = snap_boundaries(offset_ticks(period_starts, self.gap, -1))
            return self.find_window_starts(times, cutoffs), cutoffs

        train_starts, cutoffs = find_training_windows(period_starts)
        warm_up_period_count = int(np.sum(period_starts < start_tick))
        return Periods(
            ticks, period_starts, train_starts, cutoffs, warm_up_period_count, find_training_windows
        )

    def find_window_starts(self, times: pl.Series, cutoffs: Array) -> Array:
        """Return the inclusive start of the training window that ends at each of `cutoffs`."""
        ticks = times.to_physical().to_numpy()
        if self.window is None:
            return np.full(len(cutoffs), ticks.min())
        return _build_snap_function(ticks)(offset_ticks_by(cutoffs, times.dtype, self.window, -1))

    def resolve_start_tick(self, times: pl.Series) -> Any:
        """Return the start of the first test period. `times` come from `cast_times`."""
        start_tick = self._convert_start(times)
        ticks: Any = times.to_physical()
        if not (min_tick := ticks.min()) < start_tick <= ticks.max():
            raise InputError(
                f"the backtest would start at {pl.Series([start_tick]).cast(times.dtype).item()}, "
                f"which leaves no rows to {'train on' if start_tick <= min_tick else 'test'}: "
                f"`time` ranges from {times.min()!s} to {times.max()!s}"
            )
        return start_tick

    def _convert_start(self, times: pl.Series) -> Any:
        ticks: Any = times.to_physical()
        snap_boundaries = _build_snap_function(ticks.to_numpy())
        if self.start is None:
            half_range = (ticks.max() - ticks.min()) / 2
            if times.dtype.is_float():
                half_range = (
                    snap_boundaries(np.array([ticks.min() + half_range])).item() - ticks.min()
                )
            return ticks.filter(ticks - ticks.min() >= half_range).min()
        if times.dtype.is_numeric():
            return snap_boundaries(np.array([self.start])).item()
        start_series: Any = cast_times(pl.Series([self.start]))
        time_zone = getattr(times.dtype, "time_zone", None)
        # Interpret a naive `start` in the column's time zone.
        if start_series.dtype.time_zone is None:
            start_series = start_series.dt.replace_time_zone(
                time_zone, ambiguous="earliest", non_existent="null"
            )
        if start_series.has_nulls() or (time_zone is None) != (
            start_series.dtype.time_zone is None
        ):
            raise InputError(f"`start` must be a valid time in {times.dtype}, got {self.start}")
        return start_series.cast(times.dtype).to_physical().item()


def _build_snap_function(ticks: Array) -> Callable[[Array], Array]:
    """Return a function that snaps boundaries to float `ticks` within the rounding tolerance."""
    if ticks.dtype.kind != "f" or len(distinct_ticks := np.unique(ticks)) < 2:
        return np.asarray
    tolerance = _SNAP_FRACTION * np.diff(distinct_ticks).min()

    def snap_boundaries(boundaries: Array) -> Array:
        nearest_ticks = distinct_ticks.take(
            np.searchsorted(distinct_ticks, boundaries - tolerance), mode="clip"
        )
        return np.where(np.abs(nearest_ticks - boundaries) <= tolerance, nearest_ticks, boundaries)

    return snap_boundaries


def validate_time_dtype(dtype: pl.DataType) -> None:
    if not (dtype.is_numeric() or isinstance(dtype, pl.Date | pl.Datetime)):
        raise InputError(f"`time` must be Date, Datetime or numeric, got {dtype}; cast it")


def validate_finite_times(times: pl.Series) -> pl.Series:
    if times.dtype.is_float() and not times.is_finite().all():
        raise InputError("`time` must be finite, but contains infinite values")
    return times


def validate_duration(parameter_name: str, duration: Any, dtype: pl.DataType) -> None:
    if dtype.is_numeric():
        duration_length = duration if is_finite_number(duration) else -1
        expected_type = "number"
    else:
        duration_string = _format_duration(duration)
        expected_type = 'duration, such as "1d" or "3mo"'
        is_duration = duration_string and not _DURATION_PATTERN.sub("", duration_string)
        duration_length = (
            sum(
                int(unit_count) * _SECONDS_PER_UNIT[unit]
                for unit_count, unit in _DURATION_PATTERN.findall(duration_string)
            )
            if is_duration
            else -1
        )
        if duration_length > _MAX_DURATION_SECONDS:
            raise InputError(f"`{parameter_name}` of {duration!r} exceeds the limit of 100 years")
    if not (0 < duration_length < np.inf or (duration_length == 0 and parameter_name == "gap")):
        raise InputError(
            f"for `time` of {dtype}, `{parameter_name}` must be a positive {expected_type}; got "
            f"{duration!r}"
        )


def _format_duration(duration: Any) -> str:
    if isinstance(duration, timedelta):
        return f"{duration.days}d{duration.seconds}s{duration.microseconds}us"
    return duration if isinstance(duration, str) else ""


def format_tick_count(tick_count: float, dtype: pl.DataType) -> str:
    """Return the duration of `tick_count` ticks of the temporal `dtype`, such as "7 days"."""
    duration = timedelta(microseconds=float(tick_count * get_tick_size(dtype)))
    return str(duration).removesuffix(", 0:00:00")


def cast_times(times: pl.Series) -> pl.Series:
    if times.dtype.is_numeric():
        return times.cast(pl.Int64 if times.dtype.is_integer() else pl.Float64)
    return times.cast(pl.Datetime("us")) if times.dtype == pl.Date else times


def offset_ticks_by(ticks: Array, dtype: pl.DataType, duration: Any, multipliers: Any) -> Array:
    """Return `ticks + multipliers * duration`, as one offset to preserve the day of the month."""
    if duration is None or dtype.is_numeric():
        return np.asarray(ticks + multipliers * (duration or 0))
    duration_components = _DURATION_PATTERN.findall(_format_duration(duration))
    offsets = [
        "-" * (multiplier < 0)
        + "".join(
            f"{int(unit_count) * abs(multiplier)}{unit}" for unit_count, unit in duration_components
        )
        for multiplier in np.atleast_1d(multipliers).tolist()
    ]
    return (
        pl.Series(ticks)
        .cast(dtype)
        .dt.offset_by(pl.lit(pl.Series(offsets)))
        .to_physical()
        .to_numpy()
    )
