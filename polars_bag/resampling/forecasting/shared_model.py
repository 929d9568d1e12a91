"""The model that all series share: one learner on scaled lags, with the step as a feature."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl

from polars_bag.data.roles import Roles
from polars_bag.forest.settings import Bagging
from polars_bag.metrics.prediction_reader import PredictionReader
from polars_bag.metrics.target import MetricTarget
from polars_bag.resampling.forecasting.covariate_features import (
    build_calendar_features,
    iter_covariate_features,
)
from polars_bag.resampling.forecasting.history import LEVEL, SCALE, TARGET, History
from polars_bag.resampling.forecasting.lag_features import build_lag_features
from polars_bag.resampling.forecasting.lags import Lags, resolve_lags
from polars_bag.resampling.forecasting.panel import Panel
from polars_bag.resampling.learners import bind_backtest_learner
from polars_bag.resampling.sklearn_support import get_sklearn_config
from polars_bag.runtime.parallel import Workers
from polars_bag.runtime.seeds import derive_seed
from polars_bag.runtime.types import Array
from polars_bag.tasks.dataset import build_unfiltered_dataset

DEFAULT_LEARNER = Bagging(
    n_trees=60, split_rule="random", max_features=0.5, min_leaf_size=8, sample_fraction=0.5
)

_MIN_CASE_COUNT, _MAX_CASE_COUNT = 30_000, 200_000
_DEFAULT_CYCLE_LENGTH = 4
_MAX_DEVIATION_SCALES, _MAX_DEVIATION_RANGES = 30, 2


@dataclass(frozen=True)
class LearnerConfig:
    learner: Any
    response_name: str
    seed: int
    n_threads: int
    sklearn_config: dict[str, Any] | None = field(default_factory=get_sklearn_config)


class SharedModel:
    """`cases` has `train_count` past cases, and then a future case per series and step."""

    def __init__(
        self, config: LearnerConfig, panel: Panel, future: pl.DataFrame, lags: Lags
    ) -> None:
        self._config = config
        self.grid = panel.grid
        self.lags = resolve_lags(lags, panel)
        cycle_length = min((lag.step_count for lag in self.lags), default=_DEFAULT_CYCLE_LENGTH)
        self.history = History(panel, cycle_length)
        self.is_nonnegative = not (panel.rows["value"] < 0).any()
        train_cases = self.history.draw_cases(
            int(np.clip(panel.rows["value"].count(), _MIN_CASE_COUNT, _MAX_CASE_COUNT)),
            derive_seed(config.seed, "forecast cases", 0),
        )
        self.train_count = train_cases.height
        self.responses = train_cases.select(self.history.get_values(TARGET)).to_series().to_numpy()
        self._targets, self._cells = self._compute_targets(train_cases)
        self.cases = pl.concat([train_cases, self._build_future_cases()], rechunk=True)
        self._features = self._build_features(future)

    def fit_and_predict(self, train_rows: Array, test_rows: Array) -> Array:
        """Train on the `train_rows` of `cases`, and predict the responses of its `test_rows`."""
        predictions: Array = self.cases["level"].to_numpy()[test_rows]
        # There is nothing to train on if every series is constant, or has one response.
        if len(train_rows) and len(test_rows):
            features = self._features[np.append(train_rows, test_rows)]
            deviations = _run_learner(
                self._config, features, self._targets[train_rows], self._cells[train_rows]
            )
            predictions = predictions + self.cases["scale"].to_numpy()[test_rows] * deviations
        return predictions.clip(0) if self.is_nonnegative else predictions

    def _build_future_cases(self) -> pl.DataFrame:
        series_count, horizon = self.history.panel.spans.height, self.grid.horizon
        series, step_indices = np.divmod(np.arange(series_count * horizon), horizon)
        origins = np.full(len(series), self.grid.origin_index)
        return self.history.build_cases(series, origins, origins + 1 + step_indices)

    def _compute_targets(self, train_cases: pl.DataFrame) -> tuple[Array, Array]:
        """Return each case's scaled response, and its row in the panel."""
        # A jump in a series that was nearly constant would otherwise dominate the loss.
        limits = pl.max_horizontal(
            _MAX_DEVIATION_SCALES * SCALE, _MAX_DEVIATION_RANGES * self.history.get_ranges()
        )
        targets, cells = train_cases.select(
            targets=(self.history.get_values(TARGET) - LEVEL).clip(-limits, limits) / SCALE,
            cells=pl.col("row_offset") + TARGET,
        )
        return targets.to_numpy(), cells.to_numpy()

    def _build_features(self, future: pl.DataFrame) -> pl.DataFrame:
        cases = self.cases
        lag_features = build_lag_features(self.history, self.lags, cases)
        calendar_features = build_calendar_features(self.grid, cases["target"].to_numpy())
        covariate_features = iter_covariate_features(
            self.history.panel, future, self.lags, cases, self.history.cycle_length
        )
        columns: dict[str, pl.Series] = {}
        reserved_names = {self._config.response_name}
        # Covariates come first, so that they keep their names.
        for column in [*covariate_features, *lag_features, *calendar_features]:
            name = column.name
            while name in columns or name in reserved_names:
                name += "_"
            columns[name] = column
        return pl.DataFrame(columns)


def _run_learner(
    config: LearnerConfig, features: pl.DataFrame, targets: Array, cells: Array
) -> Array:
    """Fit on the first `len(targets)` rows of `features`, and predict the others.

    `cells` identifies the response of each training row, which may be predicted from many origins.
    """
    learner = config.learner
    # A response must be wholly in or out of bag, if out-of-bag errors are to choose anything.
    clusters = cells if isinstance(learner, Bagging) and (learner.tune or learner.boost) else None
    train_rows, test_rows = np.split(np.arange(features.height), [len(targets)])
    labels = pl.Series(targets).extend_constant(None, len(test_rows)).alias(config.response_name)
    roles = Roles(labels, None, clusters, [], features.columns, features.columns, is_validated=True)
    dataset, is_usable = build_unfiltered_dataset(features, roles, "regression")
    target = MetricTarget.from_response(dataset.response, dataset.targets, None, False)
    bound_learner = bind_backtest_learner(
        learner,
        dataset,
        is_usable,
        roles,
        PredictionReader(target, {}, "`learner`"),
        config.sklearn_config,
        Workers(config.n_threads),
        False,
    )
    return bound_learner.fit_and_predict(
        0, train_rows, test_rows, derive_seed(config.seed, "forecast")
    )[0]
