"""Decision rules, which map raw scores to predictions: default, class prior, costs, threshold."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from polars_bag.data.weights import get_weights_or_ones
from polars_bag.forest.settings import Bagging
from polars_bag.forest.state import ModelState
from polars_bag.kernels.metrics.losses import NO_COSTS
from polars_bag.kernels.prediction.decision_rule import DecisionRule
from polars_bag.metrics.target import MetricTarget, validate_threshold
from polars_bag.runtime.checks import InputError, format_list
from polars_bag.runtime.types import Array
from polars_bag.tasks.base import ForestTask
from polars_bag.tasks.registry import require_capability
from polars_bag.tasks.response import Response

_MIN_CLASS_FREQUENCY = 1e-100  # prevents overflow when dividing by an observed class frequency


@dataclass(frozen=True)
class DecisionParameters:
    """The class prior and the cost matrix, indexed by class."""

    response: Response
    prior: Array | None
    costs: Array  # see `DecisionRule.costs`

    def build_rule(self, baseline: Array) -> DecisionRule:
        """Build the rule for `baseline`, the weighted mean or class frequencies in training."""
        class_factors = np.ones(len(baseline))
        default_probabilities = baseline
        if self.prior is not None:
            class_factors = self.prior / np.where(
                baseline > 0, np.maximum(baseline, _MIN_CLASS_FREQUENCY), 1
            )
            default_probabilities = self.prior * (baseline > 0) / self.prior[baseline > 0].sum()
        rule = DecisionRule(
            self.response.n_classes,
            float(baseline[0]),
            default_probabilities,
            baseline,
            class_factors,
            self.costs,
        )
        return _with_default_prediction(self.response.task, rule)


def _with_default_prediction(task: ForestTask, rule: DecisionRule) -> DecisionRule:
    return rule._replace(
        default_prediction=float(task.decide_predictions(rule, rule.default_probabilities[None])[0])
    )


def with_threshold(model_state: ModelState, threshold: float | None, positive: Any) -> ModelState:
    """Return `model_state` with the decision `threshold`; None selects the minimum-cost rule."""
    positive_index = 0
    if threshold is not None:
        validate_threshold(threshold, model_state.response)
        target = MetricTarget.from_response(
            model_state.response, np.empty(0), positive, is_weighted=False
        )
        positive_index = target.require_positive("`threshold`")
    forests = []
    for forest in model_state.forests:
        rule = forest.rule._replace(
            has_threshold=threshold is not None,
            threshold=0.0 if threshold is None else float(threshold),
            positive_class=positive_index,
        )
        forests.append(forest.with_rule(_with_default_prediction(model_state.response.task, rule)))
    return replace(model_state, forests=tuple(forests))


def override_threshold(
    model_state: ModelState, threshold: float | None, positive: Any
) -> ModelState:
    """Apply a per-call `threshold`. If it is None, return `model_state` unchanged."""
    return model_state if threshold is None else with_threshold(model_state, threshold, positive)


def build_cost_matrix(cost: Mapping[tuple[Any, Any], float] | None, response: Response) -> Array:
    return build_decision_parameters(Bagging(cost=cost), response).costs


def build_decision_parameters(
    settings: Bagging, response: Response, group_targets: Sequence[Array] = ()
) -> DecisionParameters:
    """Build the class prior and cost matrix from `settings`.

    Raises `InputError` if `class_prior` omits a class that occurs in `group_targets`.
    """
    n_classes = response.n_classes
    for option_name in ("class_prior", "cost"):
        if getattr(settings, option_name) is not None:
            require_capability(response.task, option_name)
    prior = None if settings.class_prior is None else np.ones(n_classes)
    if isinstance(settings.class_prior, Mapping):
        prior = _build_prior_array(settings.class_prior, response, group_targets)
    costs = NO_COSTS
    if settings.cost is not None:
        costs = 1 - np.eye(n_classes + 1, n_classes)
        for label_pair, cost in settings.cost.items():
            costs[tuple(response.get_class_index("cost", label) for label in label_pair)] = cost
        costs[-1] = costs[:-1].max() or 1.0  # an unknown label has the maximum cost
    return DecisionParameters(response, None if prior is None else prior / prior.sum(), costs)


def _build_prior_array(
    probability_by_label: Mapping[Any, float], response: Response, group_targets: Sequence[Array]
) -> Array:
    prior = np.zeros(response.n_classes)
    for label, probability in probability_by_label.items():
        prior[response.get_class_index("class_prior", label)] = probability
    observed_classes = np.unique(np.concatenate([[], *group_targets])).astype(np.intp).tolist()
    if missing_labels := [response.class_labels[k] for k in observed_classes if not prior[k]]:
        raise InputError(
            "`class_prior` requires a probability for every class; missing classes: "
            f"{format_list(missing_labels)}"
        )
    return prior


def compute_prior_weights(targets: Array, weights: Array | None, rule: DecisionRule) -> Array:
    """Return the row weights under which the training classes have the prior's proportions."""
    weights = get_weights_or_ones(weights, len(targets))
    if (rule.class_factors == 1).all():
        return weights
    # An unknown label has the class index `n_classes`.
    class_factors = np.append(np.where(rule.baseline > 0, rule.class_factors, 1), 1)
    scaled_weights: Array = weights * class_factors[targets.astype(np.intp)]
    return scaled_weights
