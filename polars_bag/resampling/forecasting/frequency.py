"""Inference of the regular frequency of a `time` column."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl

from polars_bag.data.dtypes import get_tick_size
from polars_bag.resampling.time_series.periods import format_tick_count
from polars_bag.runtime.checks import InputError
from polars_bag.runtime.types import Array

_MIN_STEP_FRACTION = 0.1  # of the differences between consecutive rows
FLOAT_TOLERANCE = 0.02  # of the step
_MICROSECONDS_PER_HOUR = 3_600_000_000


class _Clock(NamedTuple):
    """A numeric scale on which the times may be evenly spaced."""

    positions: Array  # of the distinct times
    decode_positions: Callable[[Array], pl.Series]  # returns null for a time that does not exist
    is_monthly: bool = False


@dataclass(frozen=True)
class Frequency:
    """Evenly spaced times. Index 0 is the earliest time of the table."""

    clock: _Clock
    step: float
    indices: Array  # of the distinct times

    def build_times(self, time_count: int) -> pl.Series:
        """Return the first `time_count` times, with null where a clock change skips one."""
        positions = self.clock.positions[0] + np.arange(time_count) * self.step
        return self.clock.decode_positions(positions)


def infer_frequency(times: pl.Series, earlier_codes: Array, later_codes: Array) -> Frequency:
    """Return the frequency of the sorted distinct `times`, or raise if they have none.

    `earlier_codes` and `later_codes` index `times`, for each pair of consecutive rows of a series.
    """
    if len(times) < 2:
        raise InputError(
            f"a forecast needs responses at two or more times to infer the frequency of `time`, "
            f"got only {times[0]}"
        )
    _validate_not_date_digits(times)
    if not len(earlier_codes):
        earlier_codes, later_codes = np.arange(len(times) - 1), np.arange(1, len(times))
    failure_reason = ""
    for clock in _iter_clocks(times):
        if (np.diff(clock.positions) <= 0).any():
            continue  # the local clock repeats a time
        differences = clock.positions[later_codes] - clock.positions[earlier_codes]
        for step in _find_candidate_steps(differences):
            reference_index = int(earlier_codes[np.abs(differences - step).argmin()])
            offsets = clock.positions - clock.positions[reference_index]
            if offsets.dtype.kind == "f":
                indices = np.round(offsets / step).astype(np.int64)
                is_irregular = np.abs(offsets / step - indices) > FLOAT_TOLERANCE
            else:
                indices, is_irregular = offsets // step, offsets % step != 0
            if not is_irregular.any():
                return Frequency(clock, step, indices - indices[0])
            failure_reason = (
                f"consecutive rows are most often {_format_step(step, clock, times.dtype)} apart, "
                f"but {format_time(times, int(is_irregular.argmax()))} is not a whole number of "
                f"such steps from {format_time(times, reference_index)}"
            )
    raise InputError(
        f"`time` has an irregular frequency: {failure_reason}; aggregate the rows to regular "
        "times, for example with `group_by_dynamic`"
    )


def _validate_not_date_digits(times: pl.Series) -> None:
    """Raise for integers such as 20240131, whose next value is not the next date."""
    if not times.dtype.is_integer():
        return
    digits = times.cast(pl.String)
    is_daily = digits.str.contains(r"^(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])$").all()
    # Within one year, months and weeks are indistinguishable from a counter.
    is_monthly_or_weekly = (
        digits.str.contains(r"^(19|20)\d\d(0[1-9]|[1-4]\d|5[0-3])$").all()
        and (times // 100).n_unique() > 1
    )
    if is_daily or is_monthly_or_weekly:
        raise InputError(
            f"`time` has integers that encode dates, such as {times[-1]}, and these are not evenly "
            "spaced; parse them, for example with `cast(pl.String).str.to_date(format)`"
        )


def format_time(times: pl.Series, index: int) -> str:
    return str(times[index]).removesuffix(" 00:00:00")


def _format_step(step: float, clock: _Clock, dtype: pl.DataType) -> str:
    if dtype.is_numeric() or clock.is_monthly:
        return f"{step:g}" + " months" * clock.is_monthly
    return format_tick_count(step, dtype)


def _find_candidate_steps(differences: Array) -> list[float]:
    """Return the shortest frequent one of `differences`, and the most frequent one."""
    is_float = differences.dtype.kind == "f"
    # Float differences are equal only up to rounding, so compare them on a coarse log scale.
    keys = np.round(np.log(differences) / FLOAT_TOLERANCE) if is_float else differences
    distinct_keys, counts = np.unique(keys, return_counts=True)
    is_frequent = counts >= min(_MIN_STEP_FRACTION * len(keys), counts.max())
    return [
        differences[np.abs(keys - key) <= 1].mean() if is_float else key
        for key in distinct_keys[[is_frequent.argmax(), counts.argmax()]]
    ]


def _iter_clocks(times: pl.Series) -> Iterator[_Clock]:
    """Yield the clocks on which `times` may be regular, the most plausible first."""
    dtype = times.dtype
    absolute_clock = _Clock(
        times.to_physical().to_numpy(), lambda positions: pl.Series(positions).cast(dtype)
    )
    if not isinstance(dtype, pl.Datetime):
        yield absolute_clock
        return
    local_times = times.dt.replace_time_zone(None)

    def localize_times(naive_times: pl.Series) -> pl.Series:
        return naive_times.dt.replace_time_zone(
            dtype.time_zone, ambiguous="earliest", non_existent="null"
        )

    if month_clock := _find_month_clock(local_times, localize_times):
        yield month_clock
    local_clock = _Clock(
        local_times.to_physical().to_numpy(),
        lambda positions: localize_times(pl.Series(positions).cast(local_times.dtype)),
    )
    # The two clocks agree until a clock change. Across one, hourly and finer data usually keep
    # their spacing, and coarser data their local time of day.
    min_difference = int(np.diff(absolute_clock.positions).min()) * get_tick_size(dtype)
    if dtype.time_zone is None:
        yield absolute_clock
    elif min_difference <= _MICROSECONDS_PER_HOUR:
        yield from (absolute_clock, local_clock)
    else:
        yield from (local_clock, absolute_clock)


def _find_month_clock(
    local_times: pl.Series, localize_times: Callable[[pl.Series], pl.Series]
) -> _Clock | None:
    """Return a clock that counts months, if `local_times` share their day of the month."""
    timestamps = local_times.to_numpy()
    days = timestamps.astype("M8[D]")
    months = timestamps.astype("M8[M]")
    is_month_end = (days + 1).astype("M8[M]") != months
    day_offset = np.timedelta64(30, "D") if is_month_end.all() else (days - months).max()
    time_of_day = timestamps[0] - days[0]

    def build_timestamps(positions: Array) -> Array:
        month_starts = positions.astype("M8[M]")
        month_ends = (month_starts + 1).astype("M8[D]") - 1
        result: Array = np.minimum(month_starts + day_offset, month_ends) + time_of_day
        return result

    positions = months.view(np.int64)
    if (build_timestamps(positions) != timestamps).any():
        return None
    return _Clock(
        positions, lambda positions: localize_times(pl.Series(build_timestamps(positions))), True
    )
