"""The effect of a binary treatment. The prediction is the conditional average treatment effect.

Before trees are grown, the response and the treatment are centered on their conditional means. With
Y and W as those residuals, a target is Y / W, and a row's auxiliary values are its weight and W.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from polars_bag.kernels.criteria import effect
from polars_bag.kernels.criteria.interface import Criterion
from polars_bag.kernels.prediction.decision_rule import DecisionRule
from polars_bag.runtime.types import Array
from polars_bag.tasks.base import ForestTask
from polars_bag.tasks.leaf_encodings import LeafEncoding
from polars_bag.tasks.vector_leaves import VectorLeaves
from polars_bag.tasks.vector_task import VectorTask

# Relative to the training rows' variance of W. Below it, a row's leaves have only one arm.
_MIN_VARIANCE_RATIO = 1e-3
_MAX_SCALE = 1e300
_EXTRA_FEATURE_COUNT = 20  # effects are weak signals, so splits need more candidates


class LocalFit(NamedTuple):
    """The weighted least squares line of Y on W, for each row of moments."""

    mean_w: Array
    mean_y: Array
    variance: Array  # of W, times the mean weight
    slope: Array

    @classmethod
    @np.errstate(all="ignore")
    def from_moments(cls, moments: Array) -> "LocalFit":
        weight, w, y, wy, ww = moments.T
        mean_w = w / weight
        variance = ww - mean_w * w
        return cls(mean_w, y / weight, variance, (wy - mean_w * y) / variance)

    def compute_score_coefficients(self) -> Array:
        """Return the gradient of `slope` with respect to the moments."""
        mean_w, mean_y, variance, slope = self
        coefficients = [
            mean_w * (mean_y - slope * mean_w),
            2 * slope * mean_w - mean_y,
            -mean_w,
            np.ones(len(slope)),
            -slope,
        ]
        return np.ascontiguousarray(np.transpose(coefficients / variance))


@dataclass(frozen=True)
class Causal(VectorTask):
    scale: float = 1.0  # leaves store the moments of Y / scale, which fit a float32

    name = "causal"
    capabilities = frozenset({"treatment", "propensity", "average_effect", "uplift_curve"})
    unsupported = VectorTask.unsupported - {"interval"} | {
        *("tune", "sample_fraction", "replace", "merge", "explain"),
        # New rows have no centered response to score.
        *("evaluate", "error", "frame.bag.importance"),
    }
    indicator_argument = "treatment"
    interval_kind = "effect"
    default_tree_count = 1000

    prediction_types = ("effects",)
    default_loss = "r_loss"
    default_metric = "r_loss"
    evaluation_metrics = ("r_loss",)
    tuning_metric = "r_loss"
    importance_metric = "r_loss"

    def fit_parameters(self, targets: Array, weights: Array | None) -> ForestTask:
        return replace(self, scale=float(np.ptp(targets)) or 1.0)

    def serialize_parameters(self) -> dict[str, Any]:
        return {"scale": self.scale}

    def deserialize_parameters(self, entry: Mapping[str, Any]) -> ForestTask:
        if not 0 < (scale := float(entry["scale"])) < _MAX_SCALE:
            raise ValueError("invalid scale")
        return replace(self, scale=scale)

    def count_outputs(self, n_classes: int) -> int:
        return effect.N_MOMENTS

    def _build_observations(self, targets: Array, auxiliary_values: Array | None) -> Array:
        assert auxiliary_values is not None
        weights, w = auxiliary_values.T
        return np.column_stack([weights / weights.mean(), w, targets * w / self.scale])

    def compute_row_vectors(self, targets: Array, auxiliary_values: Array | None) -> Array:
        weights, w, y = self._build_observations(targets, auxiliary_values).T
        return np.column_stack([weights * term for term in (1, w, y, w * y, w * w)])

    def build_criterion(
        self, targets: Array, auxiliary_values: Array | None, n_classes: int
    ) -> Criterion:
        return effect.build_criterion(targets, self._build_observations(targets, auxiliary_values))

    def get_leaf_encoding(self, n_classes: int) -> LeafEncoding:
        return VectorLeaves(effect.N_MOMENTS, False, self.decide_predictions)

    def get_default_max_features(self, n_features: int) -> int:
        return min(math.ceil(math.sqrt(n_features)) + _EXTRA_FEATURE_COUNT, n_features)

    def compute_baseline(
        self, targets: Array, weights: Array | None, auxiliary_values: Array | None, n_classes: int
    ) -> Array:
        return np.asarray(self.compute_row_vectors(targets, auxiliary_values).mean(axis=0))

    def fit_effects(self, rule: DecisionRule, moments: Array) -> tuple[LocalFit, Array]:
        """Return each row's fit, and a mask of the rows whose leaves have both arms."""
        local_fit = LocalFit.from_moments(moments)
        min_variance = _MIN_VARIANCE_RATIO * LocalFit.from_moments(rule.baseline).variance
        return local_fit, local_fit.variance > min_variance * moments[:, 0]

    def decide_predictions(self, rule: DecisionRule, outputs: Array) -> Array:
        local_fit, is_identified = self.fit_effects(rule, outputs)
        overall_slope = np.nan_to_num(LocalFit.from_moments(rule.baseline).slope)
        return np.where(is_identified, local_fit.slope, overall_slope) * self.scale
