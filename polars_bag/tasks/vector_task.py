"""The base class of tasks whose prediction is a nonlinear function of a vector of raw scores."""

from typing import ClassVar

import numpy as np

from polars_bag.kernels.prediction.decision_rule import Calibration, DecisionRule
from polars_bag.runtime.types import Array
from polars_bag.tasks.base import IntervalKind
from polars_bag.tasks.regression import Regression


class VectorTask(Regression):
    interval_kind: ClassVar[IntervalKind] = "none"
    unsupported: ClassVar[frozenset[str]] = frozenset(
        {"boost", "monotone", "max_rows", "std", "interval", "calibrate", "to_onnx"}
        | {"Metric", 'importance("per_tree")', 'importance("impurity")'}
    )

    def compute_outputs(self, rule: DecisionRule, raw_scores: Array) -> tuple[Array, Array]:
        return self.decide_predictions(rule, raw_scores), self.compute_probabilities(raw_scores)

    def compute_probabilities(self, outputs: Array) -> Array:
        return np.empty((len(outputs), 0))

    def fit_calibration(
        self,
        targets: Array,
        raw_scores: Array,
        weights: Array,
        baseline: Array,
        *,
        is_approximate: bool = False,
        has_biases: bool = True,
    ) -> Calibration:
        return Calibration()

    def is_valid_rule(self, rule: DecisionRule) -> bool:
        return not rule.calibration.is_active and bool((rule.baseline >= self.min_raw_score).all())
