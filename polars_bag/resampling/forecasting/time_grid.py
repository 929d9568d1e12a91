"""The times that all series share: from the earliest row, through the origin, to the horizon."""

from dataclasses import dataclass
from datetime import timedelta
from numbers import Number
from typing import Any

import numpy as np
import polars as pl

from polars_bag.data.calendar import (
    MICROSECONDS_PER_DAY,
    extract_calendar_component,
    to_local_microseconds,
)
from polars_bag.resampling.forecasting.frequency import FLOAT_TOLERANCE, Frequency, format_time
from polars_bag.resampling.time_series.periods import (
    MIN_PERIOD_RATIO,
    offset_ticks_by,
    validate_duration,
)
from polars_bag.runtime.checks import InputError, validate_cell_count, validate_integer
from polars_bag.runtime.types import Array

StepsOrDuration = int | str | timedelta

MAX_STEPS = 1_000_000
_CLOSED_SIGNIFICANCE_LEVEL = 0.05
_BYTES_PER_TIME = 64
_INITIAL_FUTURE_LENGTH = 32


@dataclass(frozen=True)
class TimeGrid:
    times: pl.Series  # in the dtype that `cast_times` returns
    local_microseconds: Array | None  # None for numeric times
    origin_index: int
    indices: Array  # of the table's distinct times

    @property
    def horizon(self) -> int:
        return len(self.times) - 1 - self.origin_index

    @property
    def step_days(self) -> float:
        """The median step of a temporal grid, in days."""
        assert self.local_microseconds is not None
        return float(np.median(np.diff(self.local_microseconds)) / MICROSECONDS_PER_DAY)

    def find_indices(self, times: pl.Series) -> Array:
        """Return the index in the grid of each of `times`, or -1 if it is not in the grid."""
        grid_ticks = self.times.to_physical().to_numpy()
        ticks = times.to_physical().to_numpy()
        indices = find_nearest_indices(grid_ticks, ticks)
        tolerance = FLOAT_TOLERANCE * np.diff(grid_ticks).min() if ticks.dtype.kind == "f" else 0
        return np.where(np.abs(grid_ticks[indices] - ticks) <= tolerance, indices, -1)


def find_nearest_indices(sorted_values: Array, queries: Array) -> Array:
    later_indices = np.searchsorted(sorted_values, queries).clip(1, len(sorted_values) - 1)
    is_earlier_nearer = (
        queries - sorted_values[later_indices - 1] <= sorted_values[later_indices] - queries
    )
    indices: Array = later_indices - is_earlier_nearer
    return indices


def validate_steps_or_duration(name: str, value: Any, time_dtype: pl.DataType) -> StepsOrDuration:
    if isinstance(value, Number) or time_dtype.is_numeric():
        return validate_integer(name, value, 1, MAX_STEPS)
    validate_duration(name, value, time_dtype)
    duration: str | timedelta = value
    return duration


def build_time_grid(frequency: Frequency, horizon: StepsOrDuration) -> TimeGrid:
    """Return the grid up to `horizon` after the last time of `frequency`."""
    history_length = int(frequency.indices[-1]) + 1
    # Start short and double: centuries of yearly steps would overflow nanosecond timestamps.
    future_length = horizon + 1 if isinstance(horizon, int) else _INITIAL_FUTURE_LENGTH
    while True:
        validate_cell_count(
            "the regular times from the earliest `time` to the horizon",
            history_length + future_length,
            "check `time` for outliers, or shorten `horizon`",
            _BYTES_PER_TIME,
        )
        grid = _build_open_grid(frequency, history_length + future_length)
        step_count = horizon if isinstance(horizon, int) else _count_steps(grid, horizon)
        if step_count < grid.horizon:
            break
        if grid.horizon > MAX_STEPS:
            raise InputError(f"`horizon={horizon!r}` exceeds the limit of {MAX_STEPS:,} steps")
        future_length *= 2
    time_count = grid.origin_index + 1 + step_count
    local_microseconds = grid.local_microseconds
    return TimeGrid(
        grid.times[:time_count],
        None if local_microseconds is None else local_microseconds[:time_count],
        grid.origin_index,
        grid.indices,
    )


def _count_steps(grid: TimeGrid, duration: StepsOrDuration) -> int:
    """Count the times in the period of length `duration` that starts with the first step."""
    ticks = grid.times.to_physical().to_numpy()
    future_ticks = ticks[grid.origin_index + 1 :]
    if not len(future_ticks):
        return 0
    end_tick = offset_ticks_by(future_ticks[:1], grid.times.dtype, duration, 1)[0]
    if end_tick - future_ticks[0] < MIN_PERIOD_RATIO * np.diff(ticks).min():
        raise InputError(
            f"`horizon={duration!r}` is shorter than one step: the time after "
            f"{format_time(grid.times, 0)} is {format_time(grid.times, 1)}"
        )
    return int(np.searchsorted(future_ticks, end_tick))


def _build_open_grid(frequency: Frequency, time_count: int) -> TimeGrid:
    """Return the first `time_count` regular times, less the closed weekdays and times of day."""
    times = frequency.build_times(time_count)
    is_open = times.is_not_null().to_numpy().copy()
    local_microseconds = None
    if isinstance(times.dtype, pl.Datetime):
        local_microseconds = to_local_microseconds(times, times.dtype.time_zone)[0]
        for kind in () if frequency.clock.is_monthly else ("time_of_day", "weekday"):
            slots = extract_calendar_component(local_microseconds, kind)
            is_open &= ~_find_closed_times(slots, is_open, frequency.indices)
        local_microseconds = local_microseconds[is_open]
    indices = (np.cumsum(is_open) - 1)[frequency.indices]
    return TimeGrid(times.filter(is_open), local_microseconds, int(indices[-1]), indices)


def _find_closed_times(slots: Array, is_open: Array, observed_indices: Array) -> Array:
    """Mark the times whose slot, such as Sunday, has no row, unless random gaps explain that."""
    history_length = observed_indices[-1] + 1
    history_slots = slots[:history_length][is_open[:history_length]]
    distinct_slots, slot_counts = np.unique(history_slots, return_counts=True)
    is_empty = ~np.isin(distinct_slots, slots[observed_indices])
    other_time_count = slot_counts[~is_empty].sum()
    gap_rate = (other_time_count - len(observed_indices) + 1) / (other_time_count + 2)
    p_value = len(distinct_slots) * gap_rate ** slot_counts[is_empty].sum()
    return np.isin(slots, distinct_slots[is_empty & (p_value < _CLOSED_SIGNIFICANCE_LEVEL)])
