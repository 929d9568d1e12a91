"""The `frame.bag` namespace: `fit`, `calibrate` and `predict`. Mixins define the other methods."""

from __future__ import annotations  # so that `help` shows type aliases unexpanded

from dataclasses import replace
from functools import partial
from typing import Any, Unpack, overload

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from polars_bag.api.anomaly_dispatch import dispatch_anomaly_task
from polars_bag.api.bootstrap_mixin import BootstrapMixin
from polars_bag.api.evaluation_mixin import EvaluationMixin
from polars_bag.api.explanation_mixin import ExplanationMixin
from polars_bag.api.forecast_mixin import ForecastMixin
from polars_bag.api.forest import Forest
from polars_bag.api.preparation_mixin import PreparationMixin
from polars_bag.api.qualified_names import set_method_qualnames
from polars_bag.api.validation_mixin import ValidationMixin
from polars_bag.data.column_access import (
    ColumnNames,
    Frame,
    PerRowInput,
    resolve_input_columns,
    to_polars_frame,
)
from polars_bag.data.execution import append_columns
from polars_bag.data.exposure import ExposureSource
from polars_bag.data.indicators import IndicatorSource
from polars_bag.forest.editing.conformity_scores import get_conformity_scores
from polars_bag.forest.out_of_core.batch_fitting import fit_on_samples
from polars_bag.forest.predict_options import build_request
from polars_bag.forest.prediction.input_reader import InputReader
from polars_bag.forest.prediction.labeled_data import LabeledDataReader
from polars_bag.forest.prediction.prediction_intervals import get_interval_method
from polars_bag.forest.prediction.prediction_request import predict_frame
from polars_bag.forest.prediction.survival_outputs import GivenTimes, get_given_input
from polars_bag.forest.settings import Bagging, BaggingOptions, resolve_settings
from polars_bag.forest.training import model_fitting
from polars_bag.forest.training.forest_calibration import calibrate_held_out
from polars_bag.runtime.checks import MAX_ROWS, validate_integer
from polars_bag.runtime.parallel import Workers, count_threads
from polars_bag.runtime.seeds import resolve_seed
from polars_bag.tasks.base import TaskName
from polars_bag.tasks.registry import TASKS, require_support, resolve_task
from polars_bag.tasks.response_source import with_response_source
from polars_bag.tasks.role_assignment import assign_roles


class Bag(
    EvaluationMixin[Frame],
    ExplanationMixin[Frame],
    BootstrapMixin[Frame],
    ValidationMixin[Frame],
    PreparationMixin[Frame],
    ForecastMixin[Frame],
):
    """The `bag` namespace. `pb.Bag(frame)` is equivalent to `frame.bag`, and passes type checkers.

    Methods return DataFrames for a DataFrame, and LazyFrames, evaluated on `collect`, for a
    LazyFrame. `frame` may also be a 2-D NumPy array, a pandas DataFrame or an Arrow table.

    Examples
    --------
    >>> X, y = iris.drop("species").to_numpy(), iris["species"].to_numpy()
    >>> model = pb.Bag(X).fit(y, seed=0)
    >>> pb.Bag(X).error(model, y, mode="ensemble")["error"].item()
    0.0
    """

    @overload
    def __init__(self: Bag[pl.DataFrame], frame: pl.DataFrame) -> None: ...
    @overload
    def __init__(self: Bag[pl.LazyFrame], frame: pl.LazyFrame) -> None: ...
    @overload
    def __init__(self: Bag[pl.DataFrame], frame: object) -> None: ...
    def __init__(self, frame: Any) -> None:
        count_threads()  # cache the thread count here, outside any running polars query
        self._frame = to_polars_frame(frame)
        self._array_width = frame.shape[1] if isinstance(frame, np.ndarray) else None

    @dispatch_anomaly_task
    def fit(
        self,
        response: PerRowInput,
        *,
        features: ColumnNames | pl.Expr | None = None,
        task: TaskName | None = None,
        positive: Any = None,
        learner: Bagging | None = None,
        exposure: PerRowInput | None = None,
        event: PerRowInput | None = None,
        treatment: PerRowInput | None = None,
        propensity: PerRowInput | float | None = None,
        weights: PerRowInput | None = None,
        cluster: PerRowInput | None = None,
        by: ColumnNames | None = None,
        max_rows: int | None = None,
        seed: int | None = None,
        n_threads: int | None = None,
        progress: bool | None = None,
        **options: Unpack[BaggingOptions],
    ) -> Forest:
        """Train a random forest (bagged trees). Runs eagerly, and reads only the required columns.

        Parameters
        ----------
        response
            The target: a column name, or a Series or array with one value per row.
        features
            Column names or a selector. Defaults to all columns that no other parameter uses,
            except ID columns.
        task
            "classification", "regression", or "poisson" for counts. Inferred from `response` by
            default. "anomaly" takes no `response`, and returns an `AnomalyForest`.
        positive
            The positive class in binary classification, for `tune`, `monotone` and later calls.
        **options, learner
            Hyperparameters: `n_trees` (100), `boost`, `n_rounds`, `learning_rate`, `max_features`,
            `min_leaf_size`, `max_depth`, `split_rule`, `sample_fraction`, `replace`, `categorical`,
            `class_prior`, `cost`, `monotone`, `calendar` and `tune`, as documented in `Bagging`; or
            a `Bagging` as `learner`.
        exposure
            For a count response: each row's observation time or population size. Implies
            `task="poisson"`. Predictions are expected counts for each new row's exposure.
        event
            For a response of right-censored times: true where the event occurred at that time, and
            false where observation ended first. Fits a survival forest; see docs/survival.md.
        treatment, propensity
            True for the treated rows and false for the control rows, and the probability of
            treatment if it is known. Fits a causal forest, of 1,000 trees by default, which
            predicts the effect on `response`; see docs/treatment-effects.md.
        weights
            Sample weights: each row's relative sampling probability. Rows of weight 0 are excluded.
        cluster
            Cluster IDs. Rows of one cluster, such as one patient's visits, are sampled together.
        by
            Group-by columns. One forest is trained per group.
        max_rows
            For out-of-core training on a query that is larger than memory. Trees are trained in
            batches, each on a separate sample of at most `max_rows` rows. The result behaves like
            a merged model.
        seed
            The random seed. The same seed and rows produce the same forest. By default a seed is
            generated and stored in `Forest.seed`.
        n_threads
            The number of threads. Defaults to the size of the polars thread pool.
        progress
            Whether to show a progress bar. By default, long runs show one in a terminal or
            notebook.

        Examples
        --------
        >>> iris.bag.fit("species", n_trees=50, seed=0)
        Forest(classification of 'species', 50 trees, 4 features, 3 classes)
        """
        task = resolve_task(
            task, exposure=exposure, event=event, treatment=treatment, propensity=propensity
        )
        if task and learner is None and (tree_count := TASKS[task].default_tree_count):
            options.setdefault("n_trees", tree_count)
        settings = resolve_settings(learner, options)
        if isinstance(propensity, float | int | np.number):
            propensity = pl.lit(float(propensity))
        seed = resolve_seed(seed)
        workers = Workers.from_arguments(n_threads, progress)
        roles = assign_roles(
            self._frame,
            response,
            features,
            by,
            is_array=self._is_array,
            exposure=exposure,
            event=event,
            treatment=treatment,
            propensity=propensity,
            weights=weights,
            cluster=cluster,
        )
        if max_rows is not None:
            if task is not None:
                require_support(TASKS[task], "max_rows")
            query = self._frame.lazy()
            row_limit = validate_integer("max_rows", max_rows, 1, MAX_ROWS)
            resolve_input_columns(
                query, response=response, exposure=exposure, weights=weights, cluster=cluster
            )
            model_state = fit_on_samples(
                query, roles, task, settings, seed, workers, row_limit, positive
            )
        else:
            frame = self._collect_columns(roles.columns)
            model_state = model_fitting.fit_model(
                frame, roles, task, settings, seed, workers, self._array_width, positive
            )
        # Reuse the collected frame, if any, to avoid executing a lazy query twice.
        source_frame = self._frame if max_rows is not None else frame
        fitted_response = with_response_source(
            model_state.response, response, source_frame, max_rows
        )
        if exposure is not None:
            exposure_source = ExposureSource.from_training(exposure, source_frame, max_rows)
            fitted_response = replace(fitted_response, exposure=exposure_source)
        if roles.indicator is not None:
            indicator_source = IndicatorSource.from_training(roles.indicator, source_frame)
            fitted_response = replace(fitted_response, indicator=indicator_source)
        return Forest(replace(model_state, response=fitted_response))

    def calibrate(
        self,
        model: Forest,
        response: PerRowInput | None = None,
        *,
        weights: PerRowInput | None = None,
        strict: bool = True,
    ) -> Forest:
        """Return a copy of `model` with probabilities and intervals calibrated on held-out rows.

        This is split conformal prediction: on new rows from the same distribution as this frame,
        prediction intervals have guaranteed coverage. Supports compact and merged models, and
        runs eagerly.

        Examples
        --------
        >>> model = iris[1::2].bag.calibrate(iris[::2].bag.fit("petal_width", seed=0))
        >>> iris.bag.predict(model, interval=0.8).columns[-3:]
        ['prediction', 'lower', 'upper']
        """
        model_state = self._get_model_state(model)
        require_support(model_state.response.task, "calibrate")
        data_reader = LabeledDataReader.from_arguments(
            model_state, self._frame, response, weights, None, strict
        )
        previous_conformity_scores = (
            get_conformity_scores(model_state)
            if get_interval_method(model_state.response.task).has_error_model
            else [None] * len(model_state.forests)
        )
        return Forest(
            calibrate_held_out(
                data_reader,
                self._collect_columns(data_reader.column_names),
                previous_conformity_scores,
            )
        )

    def predict(
        self,
        model: Forest,
        *,
        probabilities: bool = False,
        std: bool = False,
        quantiles: ArrayLike | None = None,
        interval: float | None = None,
        times: ArrayLike | None = None,
        given: GivenTimes | None = None,
        threshold: float | None = None,
        positive: Any = None,
        trees: ArrayLike | None = None,
        tree_weights: ArrayLike | None = None,
        use_instance_for_tree: PerRowInput | None = None,
        prefix: str = "",
        strict: bool = True,
    ) -> Frame:
        """Append the `prediction` column of `model`. Supports streaming on a LazyFrame.

        Parameters
        ----------
        probabilities
            Also append `probabilities`, a struct with one predicted probability per class.
        std
            Also append `tree_std`: the standard deviation over trees of the prediction, or of the
            predicted class's probability.
        quantiles
            Quantile levels, for quantile regression. Also append `quantiles`, a struct with one
            field per level.
        interval
            A coverage level such as 0.9. Also append the conformal prediction interval `lower` and
            `upper`, or for classification the list `prediction_set`. These cover the response in
            that fraction of new rows. See `Forest.calibrate`. For a causal forest, the bounds are
            a confidence interval of the effect.
        times
            For a survival model: also append `survival`, a list of the probabilities of surviving
            beyond each of these times.
        given
            For a survival model: condition `prediction` and `survival` on having survived beyond
            this time, which is a number or one value per row.
        threshold, positive
            In binary classification, predict `positive` where its probability is at least the
            decision `threshold`, in this call only. `Forest.with_threshold` stores it in the model.
        trees, tree_weights, use_instance_for_tree
            As in `error`.
        prefix
            The prefix of the new column names. Existing columns are never overwritten.
        strict
            If False, rows whose `by` group is unknown to `model` get nulls instead of an error.

        Examples
        --------
        >>> model = iris.bag.fit("species", seed=0)
        >>> iris.bag.predict(model, probabilities=True).row(0)[-2:]
        ('setosa', {'setosa': 1.0, 'versicolor': 0.0, 'virginica': 0.0})
        """
        model_state = self._get_model_state(model)
        request = build_request(
            model_state,
            probabilities=probabilities,
            std=std,
            quantiles=quantiles,
            interval=interval,
            times=times,
            given=given,
            threshold=threshold,
            positive=positive,
            trees=trees,
            tree_weights=tree_weights,
        )
        input_columns = model_state.input_names + resolve_input_columns(
            self._frame, use_instance_for_tree=use_instance_for_tree, given=get_given_input(given)
        )
        compute_predictions = partial(
            predict_frame, request, use_instance_for_tree, InputReader(model_state, strict)
        )
        return append_columns(
            self._frame,
            input_columns,
            compute_predictions,
            request.schema,
            prefix,
            is_elementwise=True,
        )


set_method_qualnames(Bag)
pl.api.register_dataframe_namespace("bag")(Bag)
pl.api.register_lazyframe_namespace("bag")(Bag)
