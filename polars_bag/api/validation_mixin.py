"""The `Bag` methods for cross-validation, backtesting, decision thresholds and reliability."""

from __future__ import annotations  # so that `help` shows type aliases unexpanded

from collections.abc import Callable, Mapping
from functools import partial
from numbers import Number
from typing import Any

import polars as pl

from polars_bag.api.base_mixin import FrameMixin, reject_forest_options
from polars_bag.data.column_access import (
    ColumnNames,
    Frame,
    PerRowInput,
    Schema,
    get_input_dtype,
    resolve_column_names,
    resolve_input_columns,
    select_literal_column,
)
from polars_bag.data.execution import append_full_frame_columns, map_frame
from polars_bag.data.groups import build_keyed_schema
from polars_bag.data.roles import Roles
from polars_bag.forest.decision import build_cost_matrix
from polars_bag.forest.settings import Bagging
from polars_bag.metrics import threshold_tables
from polars_bag.resampling.cross_prediction import cross_predict
from polars_bag.resampling.design import ResamplingDesign
from polars_bag.resampling.forecasting.forecast import Forecaster
from polars_bag.resampling.forecasting.lags import Lags
from polars_bag.resampling.forecasting.rolling_origins import RollingOrigins
from polars_bag.resampling.forecasting.table_reader import TableReader
from polars_bag.resampling.forecasting.time_grid import StepsOrDuration
from polars_bag.resampling.held_out_config import HeldOutConfig
from polars_bag.resampling.time_series.backtest import IS_TESTED_COLUMN, Backtest
from polars_bag.resampling.time_series.periods import Duration, Schedule
from polars_bag.runtime.checks import MAX_REPLICATES, InputError, validate_integer
from polars_bag.runtime.parallel import Workers
from polars_bag.tasks.base import TaskName
from polars_bag.tasks.registry import resolve_task
from polars_bag.tasks.role_assignment import assign_roles


class ValidationMixin(FrameMixin[Frame]):
    @reject_forest_options
    def cross_predict(
        self,
        response: PerRowInput,
        *,
        learner: Any = None,
        folds: int | PerRowInput = 10,
        probabilities: bool = False,
        features: ColumnNames | pl.Expr | None = None,
        task: TaskName | None = None,
        positive: Any = None,
        exposure: PerRowInput | None = None,
        weights: PerRowInput | None = None,
        strata: PerRowInput | None = None,
        cluster: PerRowInput | None = None,
        by: ColumnNames | None = None,
        prefix: str = "",
        seed: int | None = None,
        n_threads: int | None = None,
        progress: bool | None = None,
    ) -> Frame:
        """Append `fold` and the out-of-fold `prediction` from k-fold cross-validation.

        `folds` is the number of folds, or a column of fold assignments. Generated folds are
        stratified by class. The other parameters are as in `bootstrap` and `predict`.

        Examples
        --------
        >>> iris.bag.cross_predict("species", folds=5, seed=0).columns[-2:]
        ['fold', 'prediction']
        """
        frame = self._frame
        is_fold_count = isinstance(folds, Number | None)
        fold_assignments: Any = None if is_fold_count else folds
        design = ResamplingDesign.from_arguments(
            frame, 1, strata, cluster, by, seed, n_threads, progress
        )
        role_inputs = {
            "exposure": exposure,
            "weights": weights,
            "cluster": cluster,
            "strata": strata,
            "folds": fold_assignments,
        }
        roles = assign_roles(frame, response, features, by, is_array=self._is_array, **role_inputs)
        held_out_config = HeldOutConfig.from_arguments(
            frame,
            design,
            roles,
            learner,
            resolve_task(task, exposure=exposure),
            probabilities,
            positive,
        )
        compute_predictions = partial(
            cross_predict,
            held_out_config,
            validate_integer("folds", folds, 2, MAX_REPLICATES)
            if is_fold_count
            else fold_assignments,
        )
        has_fold_column = isinstance(fold_assignments, str) and fold_assignments == f"{prefix}fold"
        return append_full_frame_columns(
            frame,
            compute_predictions,
            ({} if has_fold_column else {"fold": pl.Int64}) | held_out_config.schema,
            prefix,
        )

    @reject_forest_options
    def backtest(
        self,
        response: PerRowInput,
        *,
        time: str | pl.Expr,
        every: Duration | None = None,
        horizon: StepsOrDuration | None = None,
        series: ColumnNames | None = None,
        future: ColumnNames | None = None,
        lags: Lags = "auto",
        gap: Duration | None = None,
        window: Duration | None = None,
        start: Any = None,
        learner: Any = None,
        probabilities: bool = False,
        interval: float | None = None,
        features: ColumnNames | pl.Expr | None = None,
        task: TaskName | None = None,
        positive: Any = None,
        exposure: PerRowInput | None = None,
        weights: PerRowInput | None = None,
        by: ColumnNames | None = None,
        prefix: str = "",
        seed: int | None = None,
        n_threads: int | None = None,
        progress: bool | None = None,
    ) -> Frame:
        """Run walk-forward validation (time series cross-validation) along `time`.

        Returns the rows from `start` onward, with `trained_until` and the `prediction` of a model
        trained on earlier rows. Rows with a null `response` are predicted but excluded from
        training. The other parameters are as in `bootstrap` and `predict`.

        With `horizon`, it scores `forecast` from rolling origins, and also adds `origin`, `step`
        and `baseline`. Without it, each row is predicted from its own columns as they are, so a
        lag column must reach back at least `gap` + `every`. A shorter one gives a warning, because
        the errors are then valid only that far ahead.

        Parameters
        ----------
        time
            A date, datetime or numeric column. Without `horizon`, it is also used as a feature.
        every, gap, window
            The model is refitted once per period of length `every`, on a rolling training `window`
            (expanding by default) that ends `gap` before the period. The forecast horizon is up to
            `gap` + `every`, and `gap` prevents leakage when responses are observed with a delay.
            Each is a duration such as "1w", or a number if `time` is numeric.
        horizon, series, lags
            As in `forecast`. `every` then defaults to `horizon`; if it is shorter, a row appears
            once per origin.
        future
            With `horizon`, the names of the columns that are known in advance.
        start
            The first time to predict. Defaults to the first time in the second half of the range.
        interval
            A coverage level such as 0.9, for prediction intervals or prediction sets computed from
            the conformity scores of earlier periods.

        Examples
        --------
        >>> days = iris.with_row_index("day")
        >>> days.bag.backtest("petal_width", time="day", every=25)["trained_until"].unique().len()
        3
        >>> days.bag.backtest("petal_width", time="day", horizon=25)["step"].max()
        25
        """
        frame = self._frame
        if horizon is not None:
            _reject_options(
                "cannot be combined with `horizon`, which scores `forecast`",
                gap=gap,
                probabilities=probabilities or None,
                task=None if task == "regression" else task,
                positive=positive,
                exposure=exposure,
                weights=weights,
                by=by,
            )
            reader = TableReader.from_arguments(frame, response, time, series, features)
            workers = Workers.from_arguments(n_threads, progress)
            forecaster = Forecaster.from_arguments(
                reader, horizon, lags, learner, interval, seed, workers.n_threads
            )
            if isinstance(future, pl.DataFrame | pl.LazyFrame):
                raise InputError(
                    "in `backtest`, `future` must name the columns that are known in advance, got "
                    "a frame; their values come from the tested rows"
                )
            known_names = resolve_column_names(frame, "future", future)
            origins = RollingOrigins(reader, forecaster, known_names, every, window, start)
            return origins.append_forecasts(frame, prefix, workers)
        is_automatic = isinstance(lags, str) and lags == "auto"
        _reject_options(
            "requires `horizon`", series=series, future=future, lags=None if is_automatic else lags
        )
        if every is None:
            raise InputError("`backtest` requires `every`, `horizon` or both")
        if not isinstance(time, str | pl.Expr):
            raise InputError(
                f"`time` must be a column name or an expression, got {type(time).__name__}"
            )
        resolve_input_columns(frame, time=time)
        design = ResamplingDesign.from_arguments(
            frame, 1, None, None, by, seed, n_threads, progress
        )
        roles = assign_roles(
            frame,
            response,
            features,
            by,
            is_array=self._is_array,
            exposure=exposure,
            weights=weights,
            time_columns=[time] if isinstance(time, str) else time.meta.root_names(),
        )
        held_out_config = HeldOutConfig.from_arguments(
            frame,
            design,
            roles,
            learner,
            resolve_task(task, exposure=exposure),
            probabilities,
            positive,
        )
        backtest = Backtest(
            held_out_config,
            time,
            get_input_dtype(frame, "time", time),
            Schedule(every, gap, window, start),
            interval,
        )
        backtest_frame = append_full_frame_columns(
            frame, backtest.run_backtest, backtest.schema, prefix
        )
        return backtest_frame.filter(select_literal_column(prefix + IS_TESTED_COLUMN)).drop(
            pl.selectors.by_name(prefix + IS_TESTED_COLUMN)
        )

    def thresholds(
        self,
        truth: PerRowInput,
        score: PerRowInput,
        *,
        positive: Any = None,
        cost: Mapping[tuple[Any, Any], float] | None = None,
        weights: PerRowInput | None = None,
        by: ColumnNames | None = None,
    ) -> Frame:
        """Compute ROC and precision-recall curves: one row per distinct `score`, descending.

        The columns are `threshold`, `flagged` (the number of rows with `score` >= `threshold`),
        `precision`, `recall` and `false_positive_rate`. The first row has an infinite threshold
        and no predicted positives. `score` is a numeric column or the `probabilities` struct. With
        `cost` as in `fit`, the `cost` column is the mean misclassification cost per row.

        Examples
        --------
        >>> table = iris.bag.thresholds("species", "petal_width", positive="virginica")
        >>> table.filter(threshold=1.8).select("flagged", "recall").row(0)
        (46, 0.9)
        """
        build_costs = None if cost is None else partial(build_cost_matrix, Bagging(cost=cost).cost)
        schema = threshold_tables.THRESHOLDS_SCHEMA | ({} if cost is None else {"cost": pl.Float64})
        return self._tabulate_scores(
            partial(threshold_tables.build_threshold_table, build_costs),
            schema,
            truth,
            score,
            positive,
            weights,
            by,
        )

    def reliability(
        self,
        truth: PerRowInput,
        score: PerRowInput,
        *,
        positive: Any = None,
        bins: int = 10,
        weights: PerRowInput | None = None,
        by: ColumnNames | None = None,
    ) -> Frame:
        """Compute the calibration curve (reliability diagram) of `score` against `truth`.

        Returns one row per equal-frequency `bin`, with the mean `predicted` probability and the
        `observed` positive rate with its 95% confidence interval.

        Examples
        --------
        >>> scored = iris.bag.cross_predict("species", probabilities=True, seed=0)
        >>> scored.bag.reliability("species", "probabilities", positive="virginica").columns
        ['bin', 'predicted', 'observed', 'lower', 'upper', 'n_rows']
        """
        build_table = partial(
            threshold_tables.build_reliability_table,
            validate_integer("bins", bins, 1, MAX_REPLICATES),
        )
        return self._tabulate_scores(
            build_table, threshold_tables.RELIABILITY_SCHEMA, truth, score, positive, weights, by
        )

    def _tabulate_scores(
        self,
        build_table: Callable[[threshold_tables.ScoreHistogram], pl.DataFrame],
        schema: Schema,
        targets: PerRowInput,
        score: PerRowInput,
        positive: Any,
        weights: PerRowInput | None,
        by: ColumnNames | None,
    ) -> Frame:
        frame = self._frame
        key_names = resolve_column_names(self._frame, "by", by)
        input_columns = key_names + resolve_input_columns(
            frame, truth=targets, score=score, weights=weights
        )
        frame_schema = frame.collect_schema()
        tabulator = threshold_tables.ScoreTabulator(
            Roles(targets, weights, None, key_names, [], input_columns), score, positive
        )
        return map_frame(
            frame,
            input_columns,
            partial(tabulator.tabulate_groups, build_table),
            build_keyed_schema({key: frame_schema[key] for key in key_names}, schema),
        )


def _reject_options(reason: str, **options: Any) -> None:
    for name, value in options.items():
        if value is not None:
            hint = "; list the keys of a series in `series=`" if name == "by" else ""
            raise InputError(f"`{name}` {reason}{hint}")
