"""The bootstrap methods of `Bag`."""

from __future__ import annotations  # so that `help` shows type aliases unexpanded

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import polars as pl
from numpy.typing import ArrayLike

from polars_bag.api.base_mixin import FrameMixin, reject_forest_options
from polars_bag.data.column_access import (
    AnyFrame,
    ColumnNames,
    Frame,
    PerRowInput,
    get_column_names,
    require_columns,
    resolve_column_names,
    resolve_input_columns,
    select_literal_column,
    validate_no_name_conflicts,
)
from polars_bag.data.execution import map_frame
from polars_bag.data.roles import Roles
from polars_bag.forest.settings import Bagging
from polars_bag.metrics.catalog import Metrics, validate_metrics
from polars_bag.metrics.confidence_intervals import validate_confidence_level
from polars_bag.metrics.custom import Metric
from polars_bag.resampling import prediction_bootstrap, resample, statistic
from polars_bag.resampling.design import ResamplingDesign, validate_draws
from polars_bag.resampling.group_comparison import GroupComparison, find_total_names
from polars_bag.resampling.inference import interval_frame
from polars_bag.resampling.inference.bounds import IntervalMethod
from polars_bag.resampling.inference.comparison import compare_learners
from polars_bag.resampling.inference.contrasts import NO_EFFECT_BY_CONTRAST, Contrast
from polars_bag.resampling.inference.estimators import validate_estimators
from polars_bag.resampling.inference.schema import build_replicate_schema
from polars_bag.resampling.learner_arguments import (
    validate_event_support,
    validate_exposure_support,
    validate_learners,
)
from polars_bag.resampling.learner_bootstrap import BootstrapConfig, run_bootstrap
from polars_bag.resampling.streaming.predictions import map_predictions
from polars_bag.resampling.streaming.statistics import map_statistics
from polars_bag.runtime.checks import InputError, validate_choice
from polars_bag.tasks.base import TaskName
from polars_bag.tasks.registry import resolve_task, validate_task
from polars_bag.tasks.role_assignment import assign_roles


def _resolve_metrics(metrics: Metrics | None, cost: Any) -> list[str | Metric]:
    return validate_metrics(
        ["accuracy", "cost"] if metrics is None and cost is not None else metrics
    )


def _replace_names_with_means(frame: AnyFrame, item: Any) -> Any:
    if isinstance(item, list | tuple):
        return [_replace_names_with_means(frame, element) for element in item]
    if not isinstance(item, str):
        return item
    require_columns(frame, [item], "the column")
    dtype = frame.collect_schema()[item]
    if not (dtype.is_numeric() or dtype == pl.Boolean):
        raise InputError(f"the column {item!r} must be numeric or Boolean to average, got {dtype}")
    return select_literal_column(item).mean()


class BootstrapMixin(FrameMixin[Frame]):
    @reject_forest_options
    def bootstrap(
        self,
        response: PerRowInput,
        *,
        learner: Any = None,
        features: ColumnNames | pl.Expr | None = None,
        task: TaskName | None = None,
        metrics: Metrics | None = None,
        positive: Any = None,
        threshold: float | None = None,
        cost: Mapping[tuple[Any, Any], float] | None = None,
        estimators: str | Sequence[str] = "debiased",
        n_replicates: int = 200,
        apparent: Literal["full_fit", "replicate"] = "full_fit",
        exposure: PerRowInput | None = None,
        event: PerRowInput | None = None,
        weights: PerRowInput | None = None,
        strata: PerRowInput | None = None,
        cluster: PerRowInput | None = None,
        by: ColumnNames | None = None,
        draws: ArrayLike | None = None,
        seed: int | None = None,
        n_threads: int | None = None,
        progress: bool | None = None,
    ) -> Frame:
        """Refit and score `learner` on bootstrap samples, to estimate its generalization error.

        Returns one row per metric, estimator and replicate. Pass the result to `intervals` for
        confidence intervals.

        Parameters
        ----------
        response, features, task, exposure, event, by, seed, n_threads, progress
            As in `fit`.
        learner
            A `Bagging` (the default), a scikit-learn estimator, a function `fit(train) -> predict`,
            or a dict of these to compare on the same samples. A function with a `cluster` parameter
            receives IDs that identify the rows of `train` drawn from the same row or cluster.
        metrics
            "accuracy" or "mse" by default. Also "error_rate", "balanced_accuracy", "precision",
            "recall", "f1", "roc_auc", "pr_auc", "brier", "log_loss", "cost", "rmse", "mae", "r2",
            "poisson_deviance" (the default for counts), or a `Metric`. With `event`,
            "concordance" (the default) or "integrated_brier".
        positive
            The positive class in binary classification, for precision, recall, F1 and scores.
            Defaults to True, or to 1 if the other class is 0 or -1.
        threshold
            The decision threshold: the minimum `positive` class score for a positive prediction.
        cost
            Misclassification costs, {(true, predicted): cost}, for the metric "cost". Overrides
            the `cost` of the learners.
        estimators
            "debiased", "resubstitution", "oob", ".632", ".632+", a list of these, or "all". The
            "debiased" replicates approximate the sampling distribution of the cross-validated
            score.
        n_replicates
            The number of bootstrap samples.
        apparent
            The source of the apparent (resubstitution) score in .632 and .632+: the model fitted
            to all rows ("full_fit"), or each replicate's model ("replicate").
        weights
            Sample weights, used in fitting and in every score. Resampling remains uniform.
        strata, cluster
            Resample within each stratum (stratified bootstrap); resample entire clusters (cluster
            bootstrap). Both columns are excluded from the default features.
        draws
            Row indices of shape (n_replicates, n_rows), used instead of random samples.

        Examples
        --------
        >>> replicates = iris.bag.bootstrap("species", estimators="all", n_replicates=20, seed=0)
        >>> replicates.columns
        ['metric', 'estimator', 'replicate', 'value', 'n_rows', 'details']
        """
        frame = self._frame
        draw_indices = None if draws is None else validate_draws(draws)
        replicate_count = n_replicates if draw_indices is None else len(draw_indices)
        design = ResamplingDesign.from_arguments(
            frame, replicate_count, strata, cluster, by, seed, n_threads, progress
        )
        bootstrap_config = BootstrapConfig(
            design=design,
            roles=assign_roles(
                frame,
                response,
                features,
                by,
                is_array=self._is_array,
                exposure=exposure,
                event=event,
                weights=weights,
                cluster=cluster,
                strata=strata,
            ),
            task=resolve_task(task, exposure=exposure, event=event),
            learners=validate_learners(learner),
            has_learner_names=isinstance(learner, Mapping),
            metrics=_resolve_metrics(metrics, cost),
            cost=Bagging(cost=cost).cost,
            positive=positive,
            threshold=threshold,
            estimators=validate_estimators(estimators),
            apparent=apparent,
            draws=draw_indices,
        )
        validate_exposure_support(bootstrap_config.learners.values(), exposure)
        validate_event_support(bootstrap_config.learners.values(), event)
        schema = build_replicate_schema(
            frame, design.by, has_learner=bootstrap_config.has_learner_names
        )
        compute_replicates = partial(run_bootstrap, bootstrap_config)
        return map_frame(
            frame, bootstrap_config.roles.columns + design.input_columns, compute_replicates, schema
        )

    def intervals(
        self,
        level: float = 0.95,
        *,
        method: IntervalMethod = "auto",
        null: float | None = None,
        simultaneous: bool = False,
    ) -> Frame:
        """Compute confidence intervals from a frame of bootstrap replicates.

        Returns one row per key, with `estimate`, `lower`, `upper` and `std_error`.

        Parameters
        ----------
        level
            The confidence level, between 0 and 1.
        method
            "auto" selects, for each key, a method with nominal coverage, and reports it in the
            result. Also "t", "percentile", and for replicates without refitting, "basic" and "bca".
        null
            The value under the null hypothesis, such as 0 for a difference or 1 for a ratio. Adds
            the two-sided `p_value`, which is below 1 - `level` exactly if the interval excludes it.
        simultaneous
            Whether the intervals of all keys cover jointly at `level`, to correct for multiple
            comparisons. `p_value` is then adjusted likewise.

        Examples
        --------
        >>> interval = iris.bag.bootstrap("species", n_replicates=50, seed=0).bag.intervals()
        >>> interval["lower"].item() < 0.95 < interval["upper"].item()
        True
        """
        options = interval_frame.IntervalOptions(
            validate_confidence_level(level), method, null, simultaneous
        )
        return interval_frame.compute_intervals(self._frame, options)

    def compare(self, baseline: str) -> Frame:
        """Return the paired differences between each learner's replicates and those of `baseline`.

        Examples
        --------
        >>> learners = {"forest": pb.Bagging(), "stump": pb.Bagging(n_trees=1, max_depth=1)}
        >>> replicates = iris.bag.bootstrap("species", learner=learners, n_replicates=20, seed=0)
        >>> replicates.bag.compare("stump").bag.intervals()["learner"].item()
        'forest - stump'
        """
        return compare_learners(self._frame, baseline)

    def bootstrap_predictions(
        self,
        truth: PerRowInput,
        prediction: PerRowInput | Mapping[str, PerRowInput],
        *,
        metrics: Metrics | None = None,
        positive: Any = None,
        threshold: float | None = None,
        cost: Mapping[tuple[Any, Any], float] | None = None,
        task: TaskName | None = None,
        n_replicates: int = 2000,
        weights: PerRowInput | None = None,
        strata: PerRowInput | None = None,
        cluster: PerRowInput | None = None,
        time: PerRowInput | None = None,
        by: ColumnNames | None = None,
        seed: int | None = None,
        n_threads: int | None = None,
        progress: bool | None = None,
    ) -> Frame:
        """Bootstrap the metrics of existing test set predictions against the targets in `truth`.

        `prediction` contains class labels, numeric predictions, scores of the `positive` class, or
        a struct with one probability per class. A dict of these is scored on the same samples, for
        `compare`. With `time`, blocks of consecutive times are resampled (block bootstrap). The
        other parameters are as in `bootstrap`. Above 100,000 rows, built-in metrics stream.

        Examples
        --------
        >>> frame = pl.DataFrame({"y": ["a", "b"] * 10, "y_pred": ["a", "b"] * 10})
        >>> interval = frame.bag.bootstrap_predictions("y", "y_pred").bag.intervals()
        >>> round(interval["lower"].item(), 3), interval["upper"].item()
        (0.839, 1.0)
        """
        frame = self._frame
        design = ResamplingDesign.from_arguments(
            frame, n_replicates, strata, cluster, by, seed, n_threads, progress, time
        )
        is_dict = isinstance(prediction, Mapping)
        predictions_by_name = (
            dict(prediction) if isinstance(prediction, Mapping) else {"": prediction}
        )
        if not predictions_by_name or not all(
            isinstance(name, str) for name in predictions_by_name
        ):
            raise InputError(
                "`prediction` must be a non-empty dict with string keys, got the keys "
                f"{list(predictions_by_name)}"
            )
        input_columns = resolve_input_columns(frame, truth=truth, weights=weights)
        input_columns += resolve_input_columns(
            frame,
            **{
                f"prediction[{key!r}]" if is_dict else "prediction": prediction_input
                for key, prediction_input in predictions_by_name.items()
            },
        )
        roles = Roles(truth, weights, cluster, design.by, [], input_columns + design.input_columns)
        bootstrap_config = prediction_bootstrap.PredictionBootstrapConfig(
            design,
            roles,
            {
                name: prediction_bootstrap.convert_probability_matrix(value)
                for name, value in predictions_by_name.items()
            },
            is_dict,
            validate_task(task),
            _resolve_metrics(metrics, cost),
            positive,
            threshold,
            Bagging(cost=cost).cost,
        )
        schema = build_replicate_schema(frame, design.by, has_learner=is_dict)
        return map_predictions(frame, bootstrap_config, schema)

    def bootstrap_statistic(
        self,
        *exprs: pl.Expr | Sequence[pl.Expr] | Callable[[pl.DataFrame], Any],
        n_replicates: int = 2000,
        strata: PerRowInput | None = None,
        cluster: PerRowInput | None = None,
        time: PerRowInput | None = None,
        by: ColumnNames | None = None,
        seed: int | None = None,
        n_threads: int | None = None,
        progress: bool | None = None,
        **named_exprs: pl.Expr,
    ) -> Frame:
        """Bootstrap aggregate expressions, or a function. The `metric` column has their names.

        Above 100,000 rows, formulas of sums, means, variances, correlations and quantiles stream:
        rows or clusters are hashed into buckets, and the buckets are resampled.

        Parameters
        ----------
        *exprs, **named_exprs
            Aggregate expressions, named as in `select`. Alternatively, one function that takes a
            resampled DataFrame and returns a number or a dict of numbers. It runs on the joblib
            backend if one is configured.

        Examples
        --------
        >>> replicates = iris.bag.bootstrap_statistic(pl.col("sepal_length").median(), seed=0)
        >>> replicates.bag.intervals(method="bca").select("metric", "estimate").row(0)
        ('sepal_length', 5.8)
        """
        frame = self._frame
        design = ResamplingDesign.from_arguments(
            frame, n_replicates, strata, cluster, by, seed, n_threads, progress, time
        )
        statistics = statistic.resolve_statistics(frame, exprs, named_exprs, design.by)
        compute_collected = partial(statistic.bootstrap_statistic, statistics, design)
        return map_statistics(
            frame, statistics, design, compute_collected, statistic.GroupRuns.build_frame
        )

    def compare_groups(
        self,
        *exprs: str | pl.Expr | Sequence[str | pl.Expr] | Callable[[pl.DataFrame], Any],
        group: str,
        baseline: Any,
        contrast: Contrast = "difference",
        by: ColumnNames | None = None,
        cluster: PerRowInput | None = None,
        strata: PerRowInput | None = None,
        n_replicates: int = 2000,
        seed: int | None = None,
        n_threads: int | None = None,
        progress: bool | None = None,
        **named_exprs: str | pl.Expr,
    ) -> Frame:
        """Bootstrap each group's statistics against a baseline group's, as in an A/B test.

        Returns replicates keyed by the `by` columns, the `group` column and `metric`. Pass them to
        `intervals` for effect sizes, confidence intervals and p-values.

        Parameters
        ----------
        *exprs, **named_exprs
            The statistics, as in `bootstrap_statistic`. A column name stands for its mean.
        group, baseline
            The column of treatment arms, and its value for the control arm.
        contrast
            "difference" (arm - baseline) or "ratio" (arm / baseline).
        by
            Segment columns. Each segment is compared with its own baseline rows.
        cluster
            The unit of randomization, if it has several rows. A cluster with rows in several arms
            makes the comparison paired.

        Examples
        --------
        >>> replicates = iris.bag.compare_groups("petal_width", group="species", baseline="setosa")
        >>> replicates.bag.intervals().select("species", pl.col("estimate").round(2)).rows()
        [('versicolor', 1.08), ('virginica', 1.78)]
        """
        frame = self._frame
        validate_choice("contrast", contrast, NO_EFFECT_BY_CONTRAST)
        if not isinstance(group, str):
            raise InputError(f"`group` must be a column name, got {type(group).__name__}")
        require_columns(frame, [group], "the `group` column")
        segment_columns: list[str] = resolve_column_names(frame, "by", by)
        if group in segment_columns:
            raise InputError(f"the `group` column {group!r} cannot also be in `by`")
        design = ResamplingDesign.from_arguments(
            frame,
            n_replicates,
            strata,
            cluster,
            [*segment_columns, group],
            seed,
            n_threads,
            progress,
        )
        statistics = statistic.resolve_statistics(
            frame,
            [_replace_names_with_means(frame, item) for item in exprs],
            {name: _replace_names_with_means(frame, item) for name, item in named_exprs.items()},
            design.by,
        )
        total_names = find_total_names(frame, statistics, design.by)
        comparison = GroupComparison(statistics, design, baseline, contrast, total_names)
        return map_statistics(
            frame, statistics, design, comparison.compute_replicates, comparison.contrast_groups
        )

    def resample(
        self,
        n_replicates: int,
        *,
        strata: PerRowInput | None = None,
        cluster: PerRowInput | None = None,
        by: ColumnNames | None = None,
        seed: int | None = None,
        expand: bool = False,
    ) -> Frame:
        """Return `n_replicates` bootstrap samples. Supports streaming on a LazyFrame.

        Every row appears once per `replicate`, with its sample count in `count`. With `expand`, a
        row is repeated once per draw, with the index `copy` instead of `count`, and each copy of a
        `cluster` gets a distinct ID.

        Examples
        --------
        >>> iris.bag.resample(3, seed=0)["count"].sum()
        450
        """
        design = ResamplingDesign.from_arguments(
            self._frame, n_replicates, strata, cluster, by, seed
        )
        validate_no_name_conflicts(
            get_column_names(self._frame), ["copy"] * expand, "drop or rename it"
        )
        resampled_frame = resample.resample_frame(design, self._frame)
        return resample.expand_counts(resampled_frame, cluster) if expand else resampled_frame
