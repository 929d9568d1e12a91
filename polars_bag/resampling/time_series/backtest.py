"""Backtesting: predicting each period with a model fitted only on earlier rows."""

from collections import deque
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import polars as pl

from polars_bag.data.column_access import PerRowInput, evaluate_per_row, hstack_columns
from polars_bag.forest.conformal import validate_interval_level
from polars_bag.resampling.held_out_config import HeldOutConfig, allocate_predictions
from polars_bag.resampling.learners import bind_backtest_learner
from polars_bag.resampling.plans import TimeWindowPlan
from polars_bag.resampling.refits import SplitResult, refit_splits
from polars_bag.resampling.time_blocks import validate_times
from polars_bag.resampling.time_series.backtest_windows import (
    plan_windows,
    validate_future_rows,
)
from polars_bag.resampling.time_series.interval_builders import INTERVAL_BUILDERS
from polars_bag.resampling.time_series.lag_columns import warn_on_short_lags
from polars_bag.resampling.time_series.periods import Schedule
from polars_bag.tasks.dataset import build_unfiltered_dataset

# A temporary column. The prefix avoids collisions with user columns.
IS_TESTED_COLUMN = "\1is_tested"


@dataclass(frozen=True)
class Backtest:
    config: HeldOutConfig
    time: PerRowInput
    time_dtype: pl.DataType
    schedule: Schedule
    confidence_level: float | None

    def __post_init__(self) -> None:
        self.schedule.validate_arguments(self.time_dtype)
        if self.confidence_level is not None:
            validate_interval_level(self.confidence_level)

    @property
    def schema(self) -> dict[str, Any]:
        response = self.config.response
        interval_dtypes = dict[str, Any]()
        if self.confidence_level is not None:
            builder_class = INTERVAL_BUILDERS[response.task.interval_kind]
            interval_dtypes = builder_class.get_schema(response)
        return (
            {"trained_until": self.time_dtype}
            | self.config.schema
            | interval_dtypes
            | {IS_TESTED_COLUMN: pl.Boolean}
        )

    def run_backtest(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Return one row per row of `frame`. `IS_TESTED_COLUMN` is true at or after `start`."""
        config = self.config
        dataset, is_usable = build_unfiltered_dataset(frame, self.config.roles, self.config.task)
        times = validate_times(evaluate_per_row(frame, "time", self.time).alias("time"))
        has_interval = self.confidence_level is not None
        periods = self.schedule.build_periods(times, has_interval)
        workers = config.design.workers
        units_by_group = config.design.build_units_by_group(
            frame, dataset.row_indices, dataset.keys, dataset.groups
        )
        plans = plan_windows(dataset, is_usable, periods, times, units_by_group)
        builder_class = INTERVAL_BUILDERS[dataset.response.task.interval_kind]
        reader = config.build_reader(
            dataset,
            config.has_probabilities or (has_interval and builder_class.needs_probabilities),
        )
        learner = bind_backtest_learner(
            config.learner,
            dataset,
            is_usable,
            config.roles,
            reader,
            config.sklearn_config,
            workers,
            has_interval and builder_class.needs_tree_std,
        )
        validate_future_rows(dataset, plans, periods.ticks, learner.required_features)
        warn_on_short_lags(frame, config.roles, dataset.labels, times, periods)
        predictions, probabilities = allocate_predictions(
            frame.height, dataset.response.n_classes * config.has_probabilities
        )
        last_train_rows = np.full(frame.height, np.nan)
        interval_builder = (
            None
            if self.confidence_level is None
            else builder_class(config, dataset, periods, self.confidence_level)
        )

        def record_split_results(
            plan: TimeWindowPlan, split_results: Iterator[SplitResult | None]
        ) -> Iterator[SplitResult]:
            row_indices = dataset.groups[plan.group_index]
            for split_index, split_result in enumerate(split_results):
                assert split_result is not None
                test_rows = row_indices[split_result.test_rows]
                predictions[test_rows] = split_result.predictions
                probabilities[test_rows] = split_result.probabilities[:, : probabilities.shape[1]]
                last_train_rows[test_rows] = row_indices[plan.get_split(split_index).train_rows[-1]]
                yield split_result

        with closing(refit_splits(learner, plans, workers, "backtesting")) as split_results:
            for plan in plans:
                recorded_results = record_split_results(plan, islice(split_results, plan.n_splits))
                if interval_builder is None:
                    deque(recorded_results, maxlen=0)
                else:
                    interval_builder.add_group(plan, recorded_results)
        trained_until = times.gather(pl.Series(last_train_rows, nan_to_null=True).cast(pl.UInt32))
        return hstack_columns(
            [
                trained_until.alias("trained_until"),
                *config.build_columns(dataset.response, predictions, probabilities),
                *([] if interval_builder is None else interval_builder.build_columns()),
                pl.Series(
                    IS_TESTED_COLUMN, periods.ticks >= periods.starts[periods.warm_up_period_count]
                ),
            ]
        )
