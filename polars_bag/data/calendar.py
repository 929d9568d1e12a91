"""Periodic components of timestamps: weekday, month, day of month, day of year and time of day."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from polars_bag.data.dtypes import get_tick_size, is_timestamp
from polars_bag.runtime.types import Array

MICROSECONDS_PER_HOUR, MICROSECONDS_PER_DAY = 3_600_000_000, 86_400_000_000
PERIOD_DAYS = {
    "weekday": 7,
    "month": 365.25,
    "day_of_month": 30.5,
    "day_of_year": 365.25,
    "time_of_day": 1,
}
_MIN_PERIOD_COUNT = 1.5  # over fewer periods, a component is nearly redundant with the timestamp
# The upper limit of time zone conversion, in microseconds since the Unix epoch.
_MAX_ZONED_MICROSECONDS = 250_000_000_000_000_000


class CalendarComponent(NamedTuple):
    """The `Derivation` of one calendar component of a Date or Datetime column."""

    source_name: str
    kind: str
    time_zone: str | None

    @property
    def name(self) -> str:
        return "\0".join(map(str, self))

    @property
    def display_name(self) -> str:
        return f"{self.kind}({self.source_name})"

    def validate(self) -> None:
        # The conversion raises for an unknown time zone.
        to_local_microseconds(pl.Series([0], dtype=pl.Date), self.time_zone)


def find_calendar_components(name: str, values: pl.Series) -> list[CalendarComponent]:
    """Return the components that vary in `values`, if `values` spans at least 1.5 periods."""
    time_zone = getattr(values.dtype, "time_zone", None)
    local_microseconds, _ = to_local_microseconds(values.drop_nulls(), time_zone)
    n_days = (
        int(local_microseconds.max()) / MICROSECONDS_PER_DAY
        - int(local_microseconds.min()) / MICROSECONDS_PER_DAY
    )
    kinds = [
        kind
        for kind, period_days in PERIOD_DAYS.items()
        if n_days >= _MIN_PERIOD_COUNT * period_days
    ]
    return [
        CalendarComponent(name, kind, time_zone)
        for kind in kinds
        if np.ptp(extract_calendar_component(local_microseconds, kind))
    ]


def read_calendar_components(
    values: pl.Series, components: Sequence[CalendarComponent]
) -> list[Array]:
    if not is_timestamp(values.dtype):  # true only for an all-missing column
        return [np.full(len(values), np.nan) for _ in components]
    local_times_by_zone = {
        time_zone: to_local_microseconds(values, time_zone)
        for time_zone in {component.time_zone for component in components}
    }
    return [
        np.where(
            local_times_by_zone[time_zone][1],
            np.nan,
            extract_calendar_component(local_times_by_zone[time_zone][0], kind),
        )
        for _, kind, time_zone in components
    ]


def to_local_microseconds(values: pl.Series, time_zone: str | None) -> tuple[Array, Array]:
    """Return `values` as local microseconds since 1970 in `time_zone`, and a missing-value mask."""
    timestamps = values.to_numpy()
    is_missing = np.isnat(timestamps)
    ticks_per_microsecond = 1 / get_tick_size(values.dtype)
    ticks = np.where(is_missing, 0, timestamps.view(np.int64))
    if ticks_per_microsecond > 1:
        local_microseconds = ticks // int(ticks_per_microsecond)
    else:
        max_ticks = int(_MAX_ZONED_MICROSECONDS * ticks_per_microsecond)
        local_microseconds = np.clip(ticks, -max_ticks, max_ticks) * int(1 / ticks_per_microsecond)
    if time_zone not in (None, "UTC"):
        local_timestamps = (
            pl.Series(local_microseconds)
            .cast(pl.Datetime("us", time_zone))
            .dt.replace_time_zone(None)
        )
        local_microseconds = local_timestamps.to_physical().to_numpy()
    return local_microseconds, is_missing


def extract_calendar_component(local_microseconds: Array, kind: str) -> Array:
    """Return the calendar component `kind` of `local_microseconds`.

    Days and months are 1-based, and Monday is weekday 1. The time of day is in hours.
    """
    epoch_days = local_microseconds // MICROSECONDS_PER_DAY
    component_values: Array
    if kind == "time_of_day":
        component_values = (
            local_microseconds - epoch_days * MICROSECONDS_PER_DAY
        ) / MICROSECONDS_PER_HOUR
    elif kind == "weekday":
        component_values = (epoch_days + 3) % 7 + 1
    elif kind == "month":
        component_values = epoch_days.view("M8[D]").astype("M8[M]").view(np.int64) % 12 + 1
    else:
        period_starts = epoch_days.view("M8[D]").astype(
            "M8[M]" if kind == "day_of_month" else "M8[Y]"
        )
        component_values = epoch_days - period_starts.astype("M8[D]").view(np.int64) + 1
    return component_values
