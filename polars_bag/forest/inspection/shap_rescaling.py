"""Rescaling SHAP values of raw scores to contributions that sum to the reported output.

The calibration and the class prior transform each raw score independently, so the score's SHAP
values are scaled by the secant slope of that transform between the baseline and the row's score.
The transformed scores m are then normalized to p = m / sum(m). The normalization is attributed by
integrated gradients along the straight line from the baseline to the row, which has a closed form.
"""

from collections.abc import Callable

import numpy as np

from polars_bag.kernels.prediction.decision_rule import DecisionRule
from polars_bag.kernels.prediction.rule_evaluation import transform_raw_scores
from polars_bag.runtime.types import Array
from polars_bag.tasks.base import ForestTask

# Maps a class index to its raw score's baseline and SHAP values of shape (rows, columns).
RawExplainer = Callable[[int], tuple[float, Array]]

_MIN_RELATIVE_CHANGE = 1e-10  # below this, rounding error dominates the secant slope
_RELATIVE_STEP = 1e-6
_TAYLOR_SERIES_LIMIT = 1e-4


def _is_identity(rule: DecisionRule) -> bool:
    return not rule.calibration.is_active and bool((rule.class_factors == 1).all())


def depends_on_all_classes(rule: DecisionRule) -> bool:
    return rule.n_classes > 2 and not _is_identity(rule)


def compute_output_contributions(
    task: ForestTask, rule: DecisionRule, explain_raw_score: RawExplainer, class_indices: Array
) -> tuple[Array | float, Array]:
    """Return each row's baseline and contributions for its class in `class_indices`.

    Unless `depends_on_all_classes(rule)`, all `class_indices` must be equal.
    """
    class_index = int(class_indices[0])
    if _is_identity(rule):
        return explain_raw_score(class_index)
    if not task.normalizes_scores:
        return _transform_explanation(task, rule, class_index, *explain_raw_score(class_index))
    if rule.n_classes == 2:
        baseline, shap_values = explain_raw_score(class_index)
        explain_raw_score = {
            class_index: (baseline, shap_values),
            1 - class_index: (1 - baseline, -shap_values),
        }.__getitem__
    baselines = np.empty(rule.n_classes)
    class_contributions = total_contributions = np.zeros(1)
    for score_index in range(rule.n_classes):
        baselines[score_index], shap_values = _transform_explanation(
            task, rule, score_index, *explain_raw_score(score_index)
        )
        class_contributions = np.where(
            class_indices[:, None] == score_index, shap_values, class_contributions
        )
        total_contributions = total_contributions + shap_values
    probabilities = baselines[class_indices] / baselines.sum()
    return probabilities, _normalize_contributions(
        probabilities[:, None],
        class_contributions / baselines.sum(),
        total_contributions / baselines.sum(),
    )


def _normalize_contributions(
    baselines: Array, class_contributions: Array, total_contributions: Array
) -> Array:
    """Return the contributions to the ratio of the class score to the total score.

    The inputs are scaled so that the baseline is `baselines` for the class and 1 for the total.
    """
    total_change = total_contributions.sum(axis=1, keepdims=True)
    # The integral of t / (1 + t * total_change) ** 2 from 0 to 1, by Taylor series near 0.
    is_small = np.abs(total_change) < _TAYLOR_SERIES_LIMIT
    nonzero_change = np.where(is_small, 1, total_change)
    integral = np.where(
        is_small,
        1 / 2 - 2 / 3 * total_change + 3 / 4 * total_change**2,
        (np.log1p(nonzero_change) / nonzero_change - 1 / (1 + nonzero_change)) / nonzero_change,
    )
    excess_contributions = class_contributions - baselines * total_contributions
    contributions: Array = excess_contributions * (1 / (1 + total_change) + total_change * integral)
    contributions -= (
        excess_contributions.sum(axis=1, keepdims=True) * integral * total_contributions
    )
    return contributions


def _transform_explanation(
    task: ForestTask, rule: DecisionRule, class_index: int, baseline: float, shap_values: Array
) -> tuple[float, Array]:
    score_changes = shap_values.sum(axis=1)
    absolute_shap_sums = np.abs(shap_values).sum(axis=1)
    has_cancellation = np.abs(score_changes) <= _MIN_RELATIVE_CHANGE * absolute_shap_sums
    score_changes = np.where(has_cancellation, _RELATIVE_STEP * absolute_shap_sums, score_changes)
    # Rounding can make a probability slightly negative.
    raw_scores = np.maximum(np.append(baseline + score_changes, baseline), task.min_raw_score)
    transformed_scores = np.empty(len(raw_scores))
    transform_raw_scores(raw_scores, rule, class_index, transformed_scores)
    secant_slopes = (transformed_scores[:-1] - transformed_scores[-1]) / np.where(
        score_changes == 0, 1, score_changes
    )
    return float(transformed_scores[-1]), shap_values * secant_slopes[:, None]
