"""Regression: a numeric response, the variance criterion, and a mean in each leaf."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import polars as pl

from polars_bag.kernels.criteria import variance
from polars_bag.kernels.criteria.interface import Criterion
from polars_bag.kernels.prediction.decision_rule import Calibration, DecisionRule
from polars_bag.kernels.tree.members import IDENTITY_LINK, LOG_LINK
from polars_bag.runtime.checks import InputError
from polars_bag.runtime.types import Array
from polars_bag.tasks.base import ForestTask, IntervalKind, PredictionType, TaskName
from polars_bag.tasks.calibration import fit_linear_calibration
from polars_bag.tasks.leaf_encodings import LeafEncoding, MeanLeaves
from polars_bag.tasks.objectives import (
    Objective,
    build_log_mean_objective,
    build_squared_error_objective,
)

_MAX_TARGET = 1e299  # so that a sum over the largest bag stays finite
# For a narrower range the log link is nearly linear, and float32 would round away the variation.
_MAX_LOG_LINK_RATIO = 0.5


class Regression(ForestTask):
    name: ClassVar[TaskName] = "regression"
    capabilities = frozenset({"quantiles"})
    interval_kind: ClassVar[IntervalKind] = "bounds"
    is_stratified = False
    links: ClassVar[tuple[int, ...]] = (IDENTITY_LINK, LOG_LINK)
    min_raw_score = -math.inf
    normalizes_scores = False
    recalibrates_on_held_out_rows = False

    prediction_types: ClassVar[tuple[PredictionType, ...]] = ("numbers",)
    default_loss = "mse"
    default_metric = "mse"
    evaluation_metrics: ClassVar[tuple[str, ...]] = ("rmse", "mae", "r2")
    tuning_metric = "mse"
    importance_metric = "mse"

    def infer_classes(
        self, description: str, values: pl.Series, is_task_explicit: bool, is_validated: bool
    ) -> None:
        if not (values.dtype.is_numeric() or values.dtype == pl.Boolean):
            raise InputError(
                f"{self.name} requires a numeric response, but {description} is {values.dtype}; "
                "cast it to a number"
            )

    def get_placeholder_classes(self, dtype: pl.DataType) -> None:
        return None

    def merge_classes(self, classes_by_model: Sequence[Any]) -> None:
        return None

    def encode_targets(self, description: str, values: Array) -> Array:
        if (np.abs(values) > _MAX_TARGET).any():
            raise InputError(
                f"{description} must be finite (within ±{_MAX_TARGET}), got "
                f"{values[np.nanargmax(np.abs(values))]}; drop those rows or set them to null"
            )
        return values

    def are_valid_targets(self, targets: Array, n_classes: int) -> bool:
        return bool((np.abs(targets) <= _MAX_TARGET).all())

    def build_criterion(
        self, targets: Array, auxiliary_values: Array | None, n_classes: int
    ) -> Criterion:
        return variance.build_criterion(targets)

    def build_objective(
        self,
        targets: Array,
        weights: Array,
        exposures: Array | None,
        n_classes: int,
        member_index: int,
    ) -> Objective:
        """Give every second member a log link, for multiplicative effects, if targets allow."""
        in_bag_targets = targets[weights > 0]
        if (
            member_index % 2
            and 0 <= in_bag_targets.min() < _MAX_LOG_LINK_RATIO * in_bag_targets.max()
        ):
            return build_log_mean_objective(targets, weights)
        return build_squared_error_objective(targets, weights)

    def get_leaf_encoding(self, n_classes: int) -> LeafEncoding:
        return MeanLeaves()

    def get_default_max_features(self, n_features: int) -> int:
        return math.ceil(n_features / 3)

    def get_default_leaf_size(self, targets: Array) -> int:
        return 5

    def get_leaf_size_grid(self, targets: Array) -> tuple[int, ...]:
        return 1, 5, 15, 50, 150

    def compute_baseline(
        self, targets: Array, weights: Array | None, auxiliary_values: Array | None, n_classes: int
    ) -> Array:
        weights = None if weights is None else weights / weights.max()
        return np.array([targets[0] + np.average(targets - targets[0], weights=weights)])

    def select_outputs(self, predictions: Array, probabilities: Array) -> Array:
        return predictions[:, None]

    def decide_predictions(self, rule: DecisionRule, outputs: Array) -> Array:
        return outputs[:, 0]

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
        return fit_linear_calibration(targets, raw_scores[:, 0], weights)

    def is_valid_rule(self, rule: DecisionRule) -> bool:
        return True
