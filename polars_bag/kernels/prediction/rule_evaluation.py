"""Evaluation of a `DecisionRule` on accumulated scores: calibration, prior and decision."""

import numpy as np

from polars_bag.kernels.compiler.decorators import inline_kernel, kernel
from polars_bag.kernels.prediction.accumulator import Accumulator, apply_exposure
from polars_bag.kernels.prediction.decision_rule import DecisionRule
from polars_bag.runtime.types import Array


@inline_kernel
def _calibrate_mean(mean: float, rule: DecisionRule) -> float:
    calibration = rule.calibration
    return (
        min(
            max(calibration.offset + calibration.slope * mean, calibration.lowest),
            calibration.highest,
        )
        if calibration.is_active
        else mean
    )


@inline_kernel
def predict_mean(accumulator: Accumulator, rule: DecisionRule, row: int) -> float:
    return _calibrate_mean(float(accumulator.totals[row, 0] / accumulator.weights[row]), rule)


@inline_kernel
def _compute_class_score(total: float, weight: float, rule: DecisionRule, label: int) -> float:
    """Return the unnormalized probability of `label`, after calibration and the class prior."""
    calibration = rule.calibration
    if calibration.is_active:
        total = (
            calibration.biases[label] * (total / weight + calibration.floor) ** calibration.power
        )
    return float(total * rule.class_factors[label])


@inline_kernel
def _compute_row_class_score(
    accumulator: Accumulator, rule: DecisionRule, row: int, label: int
) -> float:
    return _compute_class_score(
        accumulator.totals[row, label], accumulator.weights[row], rule, label
    )


@inline_kernel
def predict_class(accumulator: Accumulator, rule: DecisionRule, row: int) -> np.uint32:
    if rule.has_threshold:
        # Same arithmetic as `write_probabilities`, so a reported probability is a valid threshold.
        positive_score = _compute_row_class_score(accumulator, rule, row, rule.positive_class)
        negative_score = _compute_row_class_score(accumulator, rule, row, 1 - rule.positive_class)
        is_positive = positive_score / (positive_score + negative_score) >= rule.threshold
        return np.uint32(rule.positive_class if is_positive else 1 - rule.positive_class)
    if accumulator.top_scores[row] and len(rule.costs) == 0 and not rule.calibration.is_active:
        return np.uint32(accumulator.top_classes[row])
    best_class = 0
    min_cost = np.inf
    for label in range(rule.n_classes):
        cost = 0.0 if len(rule.costs) else -_compute_row_class_score(accumulator, rule, row, label)
        for true_class in range(rule.n_classes if len(rule.costs) else 0):
            cost += (
                _compute_row_class_score(accumulator, rule, row, true_class)
                * rule.costs[true_class, label]
            )
        if cost < min_cost:
            best_class = label
            min_cost = cost
    return np.uint32(best_class)


@inline_kernel
def write_probabilities(accumulator: Accumulator, rule: DecisionRule, row: int, out: Array) -> None:
    normalizer = 0.0
    for label in range(rule.n_classes):
        out[label] = _compute_row_class_score(accumulator, rule, row, label)
        normalizer += out[label]
    for label in range(rule.n_classes):
        out[label] /= normalizer


@kernel
def write_sparse_class_scores(
    accumulator: Accumulator,
    rule: DecisionRule,
    zero_vote_scores: Array,
    labels: Array,
    scores: Array,
    normalizers: Array,
) -> None:
    """Write the unnormalized probabilities of `write_probabilities` in sparse form.

    `zero_vote_scores` receives each class's score for zero votes. `labels` and `scores` receive the
    classes with votes, in row order, and `normalizers` receives each row's sum over all classes.
    """
    entry_count = 0
    for label in range(rule.n_classes):
        zero_vote_scores[label] = _compute_class_score(np.float64(0), np.float64(1), rule, label)
    for row in range(len(normalizers)):
        normalizer = 0.0
        for label in range(rule.n_classes):
            score = zero_vote_scores[label]
            if accumulator.totals[row, label]:
                score = _compute_row_class_score(accumulator, rule, row, label)
                labels[entry_count] = label
                scores[entry_count] = score
                entry_count += 1
            normalizer += score
        normalizers[row] = normalizer


@inline_kernel
def write_outputs(
    accumulator: Accumulator,
    rule: DecisionRule,
    exposures: Array,
    predictions: Array,
    probabilities: Array,
) -> None:
    for row in range(len(predictions)):
        if accumulator.weights[row] == 0:
            predictions[row] = apply_exposure(rule.default_prediction, exposures, row)
            for label in range(probabilities.shape[1]):
                probabilities[row, label] = rule.default_probabilities[label]
        elif rule.n_classes == 0:
            predictions[row] = predict_mean(accumulator, rule, row)
        else:
            predictions[row] = predict_class(accumulator, rule, row)
            if probabilities.shape[1]:
                write_probabilities(accumulator, rule, row, probabilities[row])


@kernel
def apply_decision_rule(
    accumulator: Accumulator, rule: DecisionRule, predictions: Array, probabilities: Array
) -> None:
    """Write `predictions` and `probabilities` by applying `rule` to the totals in `accumulator`."""
    no_exposures = predictions[:0]
    write_outputs(accumulator, rule, no_exposures, predictions, probabilities)


@kernel
def transform_raw_scores(raw_scores: Array, rule: DecisionRule, label: int, out: Array) -> None:
    """Write the calibrated means, or the unnormalized probabilities of the class `label`."""
    for row in range(len(out)):
        if rule.n_classes:
            out[row] = _compute_class_score(raw_scores[row], np.float64(1), rule, label)
        else:
            out[row] = _calibrate_mean(raw_scores[row], rule)
