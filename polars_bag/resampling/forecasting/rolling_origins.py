"""The backtest of a forecast: the same procedure, on the rows up to each of several origins."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from polars_bag.data.column_access import (
    Frame,
    add_prefix,
    get_column_names,
    hstack_columns,
    validate_no_name_conflicts,
)
from polars_bag.data.execution import map_frame
from polars_bag.resampling.forecasting.forecast import Forecaster, warn_on_null_bounds
from polars_bag.resampling.forecasting.frequency import format_time
from polars_bag.resampling.forecasting.future_rows import align_future_rows, find_future_cells
from polars_bag.resampling.forecasting.panel import SeriesTable, take_columns, to_nullable_indices
from polars_bag.resampling.forecasting.table_reader import TableReader
from polars_bag.resampling.forecasting.time_grid import TimeGrid
from polars_bag.resampling.time_series.lag_columns import encode_lag_candidates, find_short_lags
from polars_bag.resampling.time_series.periods import Duration, Schedule
from polars_bag.runtime.checks import InputError
from polars_bag.runtime.parallel import Workers
from polars_bag.runtime.types import Array


@dataclass(frozen=True)
class RollingOrigins:
    reader: TableReader
    forecaster: Forecaster
    known_names: list[str]
    every: Duration | None  # None for consecutive horizons
    window: Duration | None
    start: Any

    def __post_init__(self) -> None:
        self.reader.validate_known_names(self.known_names)
        self._get_schedule().validate_arguments(self.reader.time_dtype)

    @property
    def schema(self) -> dict[str, Any]:
        time_dtype = self.reader.time_dtype
        return dict.fromkeys(("trained_until", "origin"), time_dtype) | self.forecaster.schema

    def _get_schedule(self) -> Schedule:
        return Schedule(self.every, None, self.window, self.start)

    def append_forecasts(self, frame: Frame, prefix: str, workers: Workers) -> Frame:
        """Return the tested rows of `frame`, once per origin, with the columns of `schema`."""
        names = get_column_names(frame)
        output_names = add_prefix(prefix, self.schema)
        validate_no_name_conflicts(names, output_names, "pass `prefix=`, or drop or rename it")
        output_schema = dict(zip(output_names, self.schema.values(), strict=True))
        return map_frame(
            frame,
            names,
            partial(self._run_backtest, output_names, workers),
            {**frame.collect_schema(), **output_schema},
        )

    def _run_backtest(
        self, output_names: list[str], workers: Workers, frame: pl.DataFrame
    ) -> pl.DataFrame:
        table = self.reader.read_table(frame)
        grid = self.forecaster.build_panel(table).grid  # validates all times before any fit
        self._validate_no_short_lags(table, grid.horizon)
        results = workers.with_polars_calls().distribute_tasks(
            partial(self._forecast_window, table), self._plan_windows(table, grid), 0, "backtesting"
        )
        row_arrays, frames = zip(*results, strict=True)
        row_indices = np.concatenate(row_arrays)
        order = np.argsort(row_indices, kind="stable")
        forecasts = pl.concat(frames)[order]
        warn_on_null_bounds(forecasts)
        forecasts.columns = output_names
        return frame[row_indices[order]].hstack(forecasts)

    def _validate_no_short_lags(self, table: SeriesTable, step_count: int) -> None:
        columns = map(table.covariates.get_column, self.known_names)
        if not (candidates := encode_lag_candidates(columns, pl.Series(table.responses))):
            return
        max_lags = np.full(len(table.times), step_count - 1)
        if lags := find_short_lags(candidates, table.series_indices, table.ticks, max_lags):
            name, lag = next(iter(lags.items()))
            raise InputError(
                f"the column {name!r} is the response at a lag of "
                f"{lag.format_length(table.times.dtype)}, which is shorter than `horizon`, so it "
                "is not known in advance; remove it from `future`"
            )

    def _plan_windows(self, table: SeriesTable, grid: TimeGrid) -> list[tuple[Any, Any]]:
        """Return the first time and the origin of each history, as ticks."""
        distinct_times = table.times.unique().sort()
        response_ticks = np.unique(table.ticks[~np.isnan(table.responses)])
        starts = self._list_period_starts(table, grid, distinct_times)
        # Periods with no response between their starts share an origin.
        origin_indices, start_indices = np.unique(
            np.searchsorted(response_ticks, starts) - 1, return_index=True
        )
        starts = starts[start_indices]
        first_ticks = self._get_schedule().find_window_starts(distinct_times, starts)
        # A history needs two times, to have a frequency.
        if (is_short := origin_indices <= np.searchsorted(response_ticks, first_ticks)).any():
            time = format_time(pl.Series(starts[is_short]).cast(table.times.dtype), 0)
            raise InputError(
                f"the test rows from {time} have fewer than two earlier times with a response; "
                "choose a later `start` or a longer `window`"
            )
        return list(zip(first_ticks, response_ticks[origin_indices], strict=True))

    def _list_period_starts(
        self, table: SeriesTable, grid: TimeGrid, distinct_times: pl.Series
    ) -> Array:
        schedule, horizon = self._get_schedule(), self.forecaster.horizon
        if self.every is not None or not isinstance(horizon, int):
            schedule = replace(schedule, every=self.every or horizon)
            return schedule.build_periods(distinct_times, False).starts
        start_tick = schedule.resolve_start_tick(distinct_times)
        # The times of a float grid equal those of the rows only up to rounding.
        grid_ticks = grid.times.to_physical().to_numpy().copy()
        grid_ticks[grid.indices] = distinct_times.to_physical()[: len(grid.indices)]
        later_starts = grid_ticks[np.searchsorted(grid_ticks, start_tick) + horizon :: horizon]
        return np.append(start_tick, later_starts[later_starts <= table.ticks.max()])

    def _forecast_window(
        self, table: SeriesTable, window: tuple[Any, Any]
    ) -> tuple[Array, pl.DataFrame]:
        first_tick, origin_tick = window
        ticks = table.ticks
        panel = self.forecaster.build_panel(
            table.filter_rows((ticks >= first_tick) & (ticks <= origin_tick))
        )
        grid = panel.grid
        is_tested = (ticks > origin_tick) & (
            (ticks <= grid.times.to_physical()[-1]) | (grid.find_indices(table.times) >= 0)
        )
        test_table = table.filter_rows(is_tested)
        future = replace(
            test_table, covariates=take_columns(test_table.covariates, self.known_names)
        )
        forecasts = self.forecaster.predict_panel(panel, align_future_rows(panel, future, False))
        # A series without history, or a time that the history's calendar lacks, gets nulls.
        forecasts = forecasts[to_nullable_indices(find_future_cells(panel, test_table))]
        origins = pl.Series(np.full(forecasts.height, origin_tick)).cast(table.times.dtype)
        origins = self.reader.restore_times(origins)
        return np.flatnonzero(is_tested), hstack_columns(
            [origins.alias("trained_until"), origins.alias("origin"), *forecasts.get_columns()]
        )
