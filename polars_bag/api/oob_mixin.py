"""The out-of-bag (OOB) methods of `Forest`, which score a row with trees that did not sample it."""

from __future__ import annotations  # so that `help` shows type aliases unexpanded

from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import ArrayLike, NDArray

from polars_bag.data.column_access import add_prefix
from polars_bag.forest.evaluation.error_curves import (
    CurveMode,
    CurveSteps,
    QuantileCurve,
    UnscoredPolicy,
    build_margin_curve,
)
from polars_bag.forest.evaluation.margins import compute_oob_margins
from polars_bag.forest.evaluation.oob_curves import compute_oob_curve
from polars_bag.forest.evaluation.vector_curves import build_error_curve
from polars_bag.forest.inspection.feature_importance import (
    FeatureGroups,
    ImportanceMethod,
    compute_oob_importance,
)
from polars_bag.forest.predict_options import build_request
from polars_bag.forest.prediction.oob_masks import compute_oob_mask
from polars_bag.forest.prediction.prediction_request import predict_out_of_bag
from polars_bag.forest.prediction.survival_outputs import GivenTimes
from polars_bag.forest.state import ModelState
from polars_bag.metrics.catalog import Loss, Metrics
from polars_bag.metrics.custom import Metric
from polars_bag.resampling.evaluation import Evaluator, evaluate_out_of_bag
from polars_bag.tasks.registry import require_capability


class OutOfBagMixin:
    __slots__ = ("_state",)
    _state: ModelState

    def oob_evaluate(
        self,
        *,
        metrics: Metrics | None = None,
        positive: Any = None,
        threshold: float | None = None,
        cost: Mapping[tuple[Any, Any], float] | None = None,
        level: float = 0.95,
        seed: int | None = None,
    ) -> pl.DataFrame:
        """Estimate generalization metrics out-of-bag, with the result columns of `Bag.evaluate`.

        Temporary trees are trained until each row is out-of-bag for `n_trees` trees, which takes
        about twice the time of `fit`. Uses the `weights`, `class_prior` and `cluster` of `fit`.

        Examples
        --------
        >>> scores = iris.bag.fit("species", seed=0).oob_evaluate(metrics="accuracy")
        >>> scores.select(pl.col("estimate", "lower", "upper", "baseline").round(2)).row(0)
        (0.95, 0.89, 0.98, 0.33)
        """
        self._state.require_training_states("`oob_evaluate`")
        is_weighted = self._state.has_out_of_bag_weights
        evaluator = Evaluator.from_arguments(
            self._state, metrics, positive, threshold, level, is_weighted, cost
        )
        return evaluate_out_of_bag(evaluator, seed)

    def oob_error(
        self,
        *,
        mode: CurveMode = "cumulative",
        loss: Loss | None = None,
        trees: ArrayLike | None = None,
        tree_weights: ArrayLike | None = None,
        unscored: UnscoredPolicy = "skip",
    ) -> pl.DataFrame:
        """Compute the out-of-bag error: `Bag.error` with the trees that did not sample each row.

        Rows are weighted by `weights` and `class_prior`. `unscored="fill"` matches MATLAB. Each row
        is out-of-bag for about 37% of the trees, so this is the error of a smaller forest: for 40
        trees it is 4 to 14% too high. `oob_evaluate` estimates the error of the full forest.

        Examples
        --------
        >>> iris.bag.fit("species", seed=0).oob_error(mode="ensemble")["error"].item() < 0.07
        True
        """
        curve_config = CurveSteps.from_arguments(self._state, mode, trees, tree_weights, unscored)
        return compute_oob_curve(build_error_curve(curve_config, loss), "`oob_error`")

    def oob_margin(
        self,
        *,
        trees: ArrayLike | None = None,
        tree_weights: ArrayLike | None = None,
        prefix: str = "",
    ) -> pl.DataFrame:
        """Compute the out-of-bag `Bag.margin` per training row; null where `oob_predict` is null.

        Examples
        --------
        >>> iris.bag.fit("species", seed=0).oob_margin()["margin"][0]
        1.0
        """
        require_capability(self._state.response.task, "margin")
        request = build_request(
            self._state, probabilities=True, trees=trees, tree_weights=tree_weights
        )
        (output_name,) = add_prefix(prefix, ["margin"])
        return pl.DataFrame({output_name: compute_oob_margins(request)}, nan_to_null=True)

    def oob_mean_margin(
        self,
        *,
        mode: CurveMode = "cumulative",
        trees: ArrayLike | None = None,
        tree_weights: ArrayLike | None = None,
        unscored: UnscoredPolicy = "skip",
    ) -> pl.DataFrame:
        """Compute `Bag.mean_margin` from the out-of-bag predictions.

        Examples
        --------
        >>> iris.bag.fit("species", seed=0).oob_mean_margin().columns
        ['tree', 'n_trees', 'mean_margin', 'n_rows']
        """
        curve_config = CurveSteps.from_arguments(self._state, mode, trees, tree_weights, unscored)
        return compute_oob_curve(build_margin_curve(curve_config), "`oob_mean_margin`")

    def oob_quantile_error(
        self,
        quantiles: ArrayLike = 0.5,
        *,
        mode: CurveMode = "ensemble",
        trees: ArrayLike | None = None,
        tree_weights: ArrayLike | None = None,
        unscored: UnscoredPolicy = "skip",
    ) -> pl.DataFrame:
        """Compute the pinball loss, `Bag.quantile_error`, of the out-of-bag `quantiles`.

        Examples
        --------
        >>> iris.bag.fit("petal_width").oob_quantile_error([0.1, 0.9])["quantile"].to_list()
        [0.1, 0.9]
        """
        curve_config = CurveSteps.from_arguments(self._state, mode, trees, tree_weights, unscored)
        return compute_oob_curve(QuantileCurve(curve_config, quantiles), "`oob_quantile_error`")

    def oob_predict(
        self,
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
        prefix: str = "",
    ) -> pl.DataFrame:
        """Return the out-of-bag prediction of each training row, with the columns of `Bag.predict`.

        `n_trees` is the number of trees for which the row is out-of-bag. The prediction is null if
        there is no such tree, or if the row was excluded from training.

        Examples
        --------
        >>> iris.hstack(iris.bag.fit("species", seed=0).oob_predict())["prediction"][0]
        'setosa'
        """
        request = build_request(
            self._state,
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
            is_out_of_bag=True,
        )
        output_names = add_prefix(prefix, [*request.schema, "n_trees"])
        return pl.DataFrame(dict(zip(output_names, predict_out_of_bag(request), strict=True)))

    def oob_mask(self) -> NDArray[np.bool_]:
        """Return a Boolean mask of shape (n_rows, n_trees): True where a row is out-of-bag.

        Examples
        --------
        >>> iris.bag.fit("species", n_trees=7).oob_mask().shape
        (150, 7)
        """
        return compute_oob_mask(self._state)

    def importance(
        self,
        method: ImportanceMethod = "permutation",
        *,
        metric: str | Metric | None = None,
        positive: Any = None,
        groups: FeatureGroups | None = None,
        level: float = 0.95,
    ) -> pl.DataFrame:
        """Compute feature importance from the training rows, sorted in descending order.

        Returns `feature`, `importance`, `std`, `score`, `n_splits` and `group`.

        Parameters
        ----------
        method
            "permutation" is the increase in the forest's out-of-bag loss when a feature is
            permuted, with its standard error as `std`, the confidence bounds `lower` and `upper`,
            and the name of the `loss`. "per_tree" is each tree's increase in error, as in MATLAB,
            and "impurity" is its decrease in impurity (MDI); both report the mean and standard
            deviation over trees. `score` is `importance` / `std`.
        metric, positive
            As in `Bag.bootstrap`. Defaults to 1 - AUC for classification and to the squared error
            for regression.
        groups
            {name: columns} to permute jointly and report in one row under that name. Other
            near-duplicate features are also permuted jointly, and have the same `importance` and
            `group`.
        level
            The confidence level of `lower` and `upper`.

        Examples
        --------
        >>> iris.bag.fit("species", seed=0).importance()["feature"].head(2).sort().to_list()
        ['petal_length', 'petal_width']
        """
        return compute_oob_importance(self._state, method, metric, positive, groups, level)
