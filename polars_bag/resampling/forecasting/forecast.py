"""The forecast of all series from one origin, which `forecast` and `backtest` share."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from polars_bag.data.column_access import AnyFrame
from polars_bag.data.groups import prepend_keys
from polars_bag.forest.conformal import validate_interval_level
from polars_bag.resampling.forecasting.forecast_intervals import compute_forecast_bounds
from polars_bag.resampling.forecasting.future_rows import align_future_rows
from polars_bag.resampling.forecasting.lag_features import compute_baselines
from polars_bag.resampling.forecasting.lags import Lags, validate_lags
from polars_bag.resampling.forecasting.panel import Panel, SeriesTable, build_panel
from polars_bag.resampling.forecasting.shared_model import (
    DEFAULT_LEARNER,
    LearnerConfig,
    SharedModel,
)
from polars_bag.resampling.forecasting.table_reader import TableReader
from polars_bag.resampling.forecasting.time_grid import StepsOrDuration, validate_steps_or_duration
from polars_bag.resampling.learner_arguments import infer_task_from_learners, validate_learners
from polars_bag.runtime.checks import InputError
from polars_bag.runtime.messages import emit_warning
from polars_bag.runtime.seeds import resolve_seed


@dataclass(frozen=True)
class Forecaster:
    learner_config: LearnerConfig
    horizon: StepsOrDuration
    lags: Lags
    confidence_level: float | None

    @classmethod
    def from_arguments(
        cls,
        reader: TableReader,
        horizon: Any,
        lags: Any,
        learner: Any,
        interval: float | None,
        seed: int | None,
        n_threads: int,
    ) -> "Forecaster":
        if interval is not None:
            validate_interval_level(interval)
        learner_config = LearnerConfig(
            _validate_learner(learner),
            reader.response_name,
            resolve_seed(seed),
            n_threads,
        )
        return cls(
            learner_config,
            validate_steps_or_duration("horizon", horizon, reader.time_dtype),
            validate_lags(lags, reader.time_dtype),
            interval,
        )

    @property
    def schema(self) -> dict[str, Any]:
        bound_names = () if self.confidence_level is None else ("lower", "upper")
        return {"step": pl.Int64} | dict.fromkeys(
            ("prediction", *bound_names, "baseline"), pl.Float64
        )

    def build_panel(self, table: SeriesTable) -> Panel:
        """Arrange the rows of `table` up to its last response, whose time is the origin."""
        ticks = table.ticks
        origin_tick = ticks[~np.isnan(table.responses)].max()
        return build_panel(table.filter_rows(ticks <= origin_tick), self.horizon)

    def predict_panel(self, panel: Panel, future: pl.DataFrame) -> pl.DataFrame:
        """Return the columns of `schema`, with a row per series of `panel` and step."""
        model = SharedModel(self.learner_config, panel, future, self.lags)
        train_rows, future_rows = np.split(np.arange(model.cases.height), [model.train_count])
        predictions = model.fit_and_predict(train_rows, future_rows)
        cases = model.cases[model.train_count :]
        steps = cases["target"].cast(pl.Int64) - panel.grid.origin_index
        columns: dict[str, Any] = {"step": steps, "prediction": predictions}
        if self.confidence_level is not None:
            columns["lower"], columns["upper"] = compute_forecast_bounds(
                model, predictions, self.confidence_level
            ).T
        columns["baseline"] = compute_baselines(model.history, model.lags, cases)
        return pl.DataFrame(columns, nan_to_null=True)

    def forecast_frame(
        self,
        reader: TableReader,
        future_frame: AnyFrame | None,
        known_names: list[str],
        frame: pl.DataFrame,
    ) -> pl.DataFrame:
        """Return the keys, the time and the columns of `schema`, per series and step."""
        table, future = reader.read_table(frame), None
        if future_frame is not None:
            table, future = reader.read_future(table, future_frame.lazy().collect(), known_names)
        panel = self.build_panel(table)
        covariates = pl.DataFrame() if future is None else align_future_rows(panel, future, True)
        forecasts = self.predict_panel(panel, covariates)
        warn_on_null_bounds(forecasts)
        times = panel.grid.times.gather(panel.grid.origin_index + forecasts["step"])
        forecasts.insert_column(0, reader.restore_times(times))
        keys = table.keys[panel.series_indices] if table.keys.width else table.keys
        return prepend_keys(keys, panel.grid.horizon, forecasts)


def _validate_learner(learner: Any) -> Any:
    if learner is None:
        return DEFAULT_LEARNER
    if isinstance(learner, Mapping):
        raise InputError("`learner` must be a single learner, got a dict; call once per learner")
    validate_learners(learner)
    if infer_task_from_learners([learner], None) == "classification":
        raise InputError(f"a forecast needs a regressor as `learner`, got {learner!r}")
    return learner


def warn_on_null_bounds(forecasts: pl.DataFrame) -> None:
    if "lower" not in forecasts.columns:
        return
    if row_count := forecasts["lower"].null_count() - forecasts["prediction"].null_count():
        emit_warning(
            f"{row_count:,} forecasts have null bounds, because the history is too short to "
            "measure errors that far ahead; an interval needs a history of twice the `horizon`, "
            "and more than 2 / (1 - `interval`) responses"
        )
