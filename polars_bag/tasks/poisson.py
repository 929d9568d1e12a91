"""Poisson regression of event counts. Each leaf stores a rate per unit of exposure."""

import math

import numpy as np

from polars_bag.data.weights import get_weights_or_ones
from polars_bag.kernels.criteria import poisson
from polars_bag.kernels.criteria.interface import Criterion
from polars_bag.kernels.prediction.decision_rule import Calibration, DecisionRule
from polars_bag.kernels.tree.members import LOG_LINK
from polars_bag.runtime.checks import InputError
from polars_bag.runtime.types import Array
from polars_bag.tasks.leaf_size import compute_rows_per_leaf
from polars_bag.tasks.objectives import Objective, build_poisson_objective
from polars_bag.tasks.regression import Regression

_MAX_COUNT = 2**53
# A leaf's rate has a relative standard error of about 1 / sqrt(events).
_EVENTS_PER_LEAF = 30
_MIN_DEFAULT_LEAF_SIZE = 5
_LEAF_SIZE_FACTORS = (0.1, 0.3, 1, 3, 10)


class Poisson(Regression):
    name = "poisson"
    capabilities = frozenset({"exposure"})
    links = (LOG_LINK,)
    min_raw_score = 0.0

    default_loss = "poisson_deviance"
    default_metric = "poisson_deviance"
    evaluation_metrics = ("poisson_deviance", "rmse", "mae")
    tuning_metric = "poisson_deviance"
    importance_metric = "poisson_deviance"

    def encode_targets(self, description: str, values: Array) -> Array:
        if (is_invalid := ~(_is_count(values) | np.isnan(values))).any():
            raise InputError(
                f"{description} must contain counts (integers from 0 to 2**53), got "
                f"{values[is_invalid][0]}. For a rate, pass its count with `exposure=`; for a "
                'continuous response, use `task="regression"`'
            )
        return values

    def encode_predictions(self, description: str, values: Array) -> Array:
        """Encode `values` as regression targets, since expected counts may be fractional."""
        return super().encode_targets(description, values)

    def are_valid_targets(self, targets: Array, n_classes: int) -> bool:
        return bool(_is_count(targets).all())

    def build_criterion(
        self, targets: Array, auxiliary_values: Array | None, n_classes: int
    ) -> Criterion:
        exposures = get_weights_or_ones(auxiliary_values, len(targets))
        return poisson.build_criterion(targets, exposures)

    def build_objective(
        self,
        targets: Array,
        weights: Array,
        exposures: Array | None,
        n_classes: int,
        member_index: int,
    ) -> Objective:
        return build_poisson_objective(targets, weights, exposures)

    def get_default_leaf_size(self, targets: Array) -> int:
        event_count = float(targets.sum())
        row_count = compute_rows_per_leaf(len(targets), event_count, _EVENTS_PER_LEAF)
        return max(row_count, _MIN_DEFAULT_LEAF_SIZE)

    def get_leaf_size_grid(self, targets: Array) -> tuple[int, ...]:
        default_size = self.get_default_leaf_size(targets)
        return tuple(sorted({math.ceil(default_size * factor) for factor in _LEAF_SIZE_FACTORS}))

    def compute_baseline(
        self, targets: Array, weights: Array | None, auxiliary_values: Array | None, n_classes: int
    ) -> Array:
        """Return the overall rate."""
        weights = get_weights_or_ones(weights, len(targets))
        weights = weights / weights.max()
        total_exposure = np.sum(weights * get_weights_or_ones(auxiliary_values, len(targets)))
        return np.array([(np.sum(weights * targets) or poisson.PRIOR_EVENTS) / total_exposure])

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
        """Return the identity: with an offset, counts would not be proportional to the exposure."""
        return Calibration()

    def is_valid_rule(self, rule: DecisionRule) -> bool:
        return not rule.calibration.is_active and rule.default_prediction >= 0


def _is_count(values: Array) -> Array:
    return np.asarray((values >= 0) & (values <= _MAX_COUNT) & (values == np.floor(values)))
