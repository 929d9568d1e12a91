"""Fitting of a `Calibration` to out-of-bag or held-out predictions."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from polars_bag.kernels.prediction.decision_rule import Calibration
from polars_bag.runtime.types import Array

_PROBABILITY_FLOOR = 0.01  # divided by the class count and added to probabilities, to avoid log(0)
_MAX_PROBABILITY_CELLS = 60_000  # rows times classes; sufficient to fit a few parameters
_MIN_SUBSAMPLE_ROWS = 600  # regardless of the class count
_NEWTON_STEPS = 6
_POWER_RANGE = (0.1, 5.0)
_BIAS_PRIOR_ROWS = 10
_MIN_Z_SCORE = 1.0  # minimum loss reduction of a calibration, in standard errors


def subsample_rows(row_indices: Array, max_rows: int, seed: int = 0) -> Array:
    """Return at most `max_rows` random `row_indices`, sorted. A stride could select one class."""
    if len(row_indices) <= max_rows:
        return row_indices
    return np.sort(np.random.default_rng(seed).choice(row_indices, max_rows, replace=False))


def average_calibrations(calibrations: Sequence[Calibration], weights: Array) -> Calibration:
    """Return the weighted mean of the parameters. An inactive calibration is the identity."""
    active_calibrations = [calibration for calibration in calibrations if calibration.is_active]
    if not active_calibrations:
        return Calibration()

    def average_field(field_name: str) -> float:
        return float(
            np.average(
                [getattr(calibration, field_name) for calibration in calibrations], weights=weights
            )
        )

    identity_biases = np.ones(len(active_calibrations[0].biases))
    biases = [
        calibration.biases if calibration.is_active else identity_biases
        for calibration in calibrations
    ]
    return Calibration(
        is_active=True,
        power=average_field("power"),
        floor=max(calibration.floor for calibration in active_calibrations),
        biases=np.average(biases, axis=0, weights=weights),
        offset=average_field("offset"),
        slope=average_field("slope"),
        lowest=min(calibration.lowest for calibration in active_calibrations),
        highest=max(calibration.highest for calibration in active_calibrations),
    )


def _normalize_rows(scores: Array) -> Array:
    probabilities: Array = scores / scores.sum(axis=1, keepdims=True)
    return probabilities


def _is_significant_improvement(
    baseline_losses: Array, candidate_losses: Array, weights: Array
) -> bool:
    loss_reductions = weights * (baseline_losses - candidate_losses)
    return bool(
        loss_reductions.sum()
        > _MIN_Z_SCORE * math.sqrt(np.sum((loss_reductions - weights * loss_reductions.sum()) ** 2))
    )


@np.errstate(all="ignore")  # an overflow or NaN fails the significance test
def fit_linear_calibration(targets: Array, raw_predictions: Array, weights: Array) -> Calibration:
    """Fit a linear correction of `raw_predictions`, which bagging shrinks towards the mean."""
    if len(targets) < 2:
        return Calibration()
    weights = weights / weights.sum()
    mean_prediction = np.sum(weights * raw_predictions)
    mean_target = np.sum(weights * targets)
    slope = np.sum(
        weights * (raw_predictions - mean_prediction) * (targets - mean_target)
    ) / np.sum(weights * (raw_predictions - mean_prediction) ** 2)
    slope = max(float(slope), 0.0)
    calibration = Calibration(
        True,
        offset=float(mean_target - slope * mean_prediction),
        slope=slope,
        lowest=float(targets.min()),
        highest=float(targets.max()),
    )
    calibrated_predictions = np.clip(
        calibration.offset + slope * raw_predictions, calibration.lowest, calibration.highest
    )
    return (
        calibration
        if _is_significant_improvement(
            (targets - raw_predictions) ** 2, (targets - calibrated_predictions) ** 2, weights
        )
        else Calibration()
    )


class _CalibrationData(NamedTuple):
    """Matrices of shape (n_rows, n_classes), and the row weights."""

    log_probabilities: Array  # log(probability + floor)
    is_true_class: Array
    weights: Array

    def take_rows(self, row_indices: Array) -> "_CalibrationData":
        return _CalibrationData(
            self.log_probabilities[row_indices],
            self.is_true_class[row_indices],
            self.weights[row_indices],
        )

    def compute_probabilities(self, calibration: Calibration) -> Array:
        return _normalize_rows(
            calibration.biases * np.exp(calibration.power * self.log_probabilities)
        )

    def compute_losses(self, calibration: Calibration) -> Array:
        losses: Array = np.sum(
            (self.compute_probabilities(calibration) - self.is_true_class) ** 2, axis=1
        )
        return losses


@np.errstate(all="ignore")
def fit_probability_calibration(
    targets: Array,
    probabilities: Array,
    weights: Array,
    is_trained_class: Array,
    is_approximate: bool,
    has_biases: bool,
) -> Calibration:
    """Fit the exponent, then per-class biases if `has_biases` and they reduce the loss further."""
    # A class that is absent from the training data keeps the probability 0.
    row_indices = np.flatnonzero(np.append(is_trained_class, False)[targets])
    max_rows = max(_MAX_PROBABILITY_CELLS // len(is_trained_class), _MIN_SUBSAMPLE_ROWS)
    row_indices = subsample_rows(row_indices, max_rows // (1 + 3 * is_approximate))
    if len(row_indices) < 2:
        return Calibration()
    targets = targets[row_indices]
    probabilities = probabilities[row_indices]
    weights = weights[row_indices] / weights[row_indices].sum()
    floor = float(_PROBABILITY_FLOOR / is_trained_class.sum())
    calibration_data = _CalibrationData(
        np.log(probabilities + floor), targets[:, None] == np.arange(len(is_trained_class)), weights
    )
    best_calibration = Calibration()
    losses = np.sum((probabilities - calibration_data.is_true_class) ** 2, axis=1)
    initial_calibration = Calibration(True, 1.0, floor, is_trained_class * 1.0)
    power_calibration = _optimize_calibration(
        initial_calibration,
        calibration_data,
        _NEWTON_STEPS // (1 + is_approximate),
        has_biases=False,
    )
    if _is_significant_improvement(
        losses, candidate_losses := calibration_data.compute_losses(power_calibration), weights
    ):
        best_calibration = power_calibration
        losses = candidate_losses
    if is_approximate or not has_biases:
        return best_calibration
    # Per-class biases always reduce the training loss, so use 2-fold cross-validation.
    folds = np.array_split(np.random.default_rng(0).permutation(len(targets)), 2)
    candidate_losses = np.empty(len(targets))
    for train_rows, test_rows in (folds, folds[::-1]):
        calibration = _optimize_calibration(
            power_calibration,
            calibration_data.take_rows(train_rows),
            _NEWTON_STEPS,
            has_biases=True,
        )
        candidate_losses[test_rows] = calibration_data.take_rows(test_rows).compute_losses(
            calibration
        )
    if _is_significant_improvement(losses, candidate_losses, weights):
        return _optimize_calibration(
            power_calibration, calibration_data, _NEWTON_STEPS, has_biases=True
        )
    return best_calibration


def _optimize_calibration(
    calibration: Calibration, calibration_data: _CalibrationData, n_steps: int, has_biases: bool
) -> Calibration:
    """Return `calibration` after `n_steps` iterations that minimize the convex log loss."""
    log_probabilities = calibration_data.log_probabilities
    weights = calibration_data.weights / calibration_data.weights.sum()
    observed_frequencies = np.sum(weights[:, None] * calibration_data.is_true_class, axis=0)
    mean_true_log_probability = np.sum(
        weights * (log_probabilities * calibration_data.is_true_class).sum(axis=1)
    )
    for _ in range(n_steps):
        probabilities = calibration_data.compute_probabilities(calibration)
        power = calibration.power
        biases = calibration.biases
        if has_biases:
            # A gamma prior with mean 1, so that a class with few rows keeps a bias near 1.
            prior_weight = _BIAS_PRIOR_ROWS * np.sum(weights**2)
            expected_frequencies = (
                np.sum(weights[:, None] * probabilities, axis=0) + prior_weight * biases
            )
            bias_ratios = (observed_frequencies + prior_weight) / np.where(
                biases > 0, expected_frequencies, 1
            )
            # The bias of an absent class cannot be estimated, so use the others' geometric mean.
            is_absent = (observed_frequencies == 0) & (biases > 0)
            geometric_mean_bias = np.exp(
                np.sum(
                    observed_frequencies
                    * np.log(np.where(observed_frequencies > 0, biases * bias_ratios, 1))
                )
            )
            bias_ratios[is_absent] = geometric_mean_bias / biases[is_absent]
            biases = biases * bias_ratios
            probabilities = _normalize_rows(probabilities * bias_ratios)
        mean_log_probabilities = np.sum(probabilities * log_probabilities, axis=1)
        variance = np.sum(
            weights
            * (np.sum(probabilities * log_probabilities**2, axis=1) - mean_log_probabilities**2)
        )
        newton_step = np.nan_to_num(
            (mean_true_log_probability - np.sum(weights * mean_log_probabilities)) / variance
        )
        power = float(np.clip(power + np.clip(newton_step, -power / 2, power), *_POWER_RANGE))
        calibration = calibration._replace(power=power, biases=biases)
    return calibration
