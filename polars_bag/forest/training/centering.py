"""Centering of a causal forest's response and treatment on their out-of-bag conditional means."""

import math
from dataclasses import replace

import numpy as np

from polars_bag.data.weights import get_weights_or_ones
from polars_bag.diagnostics.overlap import OverlapCheck, validate_arms
from polars_bag.forest.prediction.oob_masks import build_oob_row_source
from polars_bag.forest.prediction.prediction import compute_predictions
from polars_bag.forest.prediction.tree_selection import select_trees
from polars_bag.forest.settings import Bagging
from polars_bag.forest.state import TrainingData, TrainingState
from polars_bag.forest.training.trainer import Trainer
from polars_bag.runtime.parallel import Workers
from polars_bag.runtime.seeds import derive_seed
from polars_bag.runtime.types import Array
from polars_bag.tasks.dataset import Dataset
from polars_bag.tasks.regression import Regression
from polars_bag.tasks.response import Response

_TREE_COUNT = 50  # per forest; a row is in-bag for all of them with probability 2^-50
_SMALL_LEAF_SIZE = 5
_STACKING_ITERATIONS = 200


def center_groups(
    groups: list[TrainingData], dataset: Dataset, seed: int, workers: Workers
) -> list[TrainingData]:
    """Return `groups` with the targets and treatment residuals that `Causal` describes."""
    assert dataset.treatments is not None
    centered_groups = []
    for group_index, key in enumerate(dataset.keys.rows() or [()]):
        training_data = groups[group_index]
        row_indices = dataset.groups[group_index]
        treatments = dataset.treatments[row_indices]
        location = f" in the group {dataset.keys.row(group_index, named=True)}" if key else ""
        validate_arms(treatments, training_data.clusters, location)
        group_seed = int(derive_seed(seed, "centering", *key))
        weights = get_weights_or_ones(training_data.weights, len(treatments))
        overlap = OverlapCheck(treatments, weights, training_data.clusters, location)
        # Estimated even if known: a feature that reveals the treatment would absorb its effect.
        propensities = overlap.clip_estimates(
            _estimate_means(training_data, treatments, group_seed, workers)
        )
        if dataset.propensities is not None:
            propensities = dataset.propensities[row_indices]
            overlap.validate_known_propensities(propensities)
        residuals = treatments - propensities
        # Subtract a constant effect first. Otherwise the conditional mean includes the term
        # `effect * propensities`, whose estimation error biases the average effect.
        effect = _estimate_constant_effect(training_data.targets, treatments, residuals, weights)
        responses = training_data.targets - effect * treatments
        centered_responses = (
            responses
            - _estimate_means(training_data, responses, group_seed, workers)
            + effect * residuals
        )
        centered_groups.append(
            replace(
                training_data, targets=centered_responses / residuals, treatment_residuals=residuals
            )
        )
    return centered_groups


def _estimate_constant_effect(
    responses: Array, treatments: Array, residuals: Array, weights: Array
) -> float:
    """Return the slope of `responses` on `treatments`, with their `residuals` as the instrument."""
    instrument = weights / weights.sum() * (residuals - np.average(residuals, weights=weights))
    return float(np.sum(instrument * (responses - responses[0])) / np.sum(instrument * treatments))


def _estimate_means(
    training_data: TrainingData, values: Array, seed: int, workers: Workers
) -> Array:
    """Return each row's conditional mean of `values`, stacked from two out-of-bag forests.

    Small leaves suit a strong signal, and large ones a weak signal such as most propensities.
    """
    weights = get_weights_or_ones(training_data.weights, len(values))
    mean = np.average(values, weights=weights)
    scale = np.ptp(values) or 1.0
    training_data = replace(training_data, targets=(values - mean) / scale)
    predictions = np.array(
        [
            _predict_out_of_bag(training_data, leaf_size, seed, workers)
            for leaf_size in (_SMALL_LEAF_SIZE, math.isqrt(len(values)) // 2 + _SMALL_LEAF_SIZE)
        ]
    )
    predictions -= np.average(predictions, axis=1, weights=weights)[:, None]
    coefficients = _fit_nonnegative_coefficients(predictions, training_data.targets, weights)
    return np.asarray(mean + scale * (coefficients[:, None] * predictions).sum(axis=0))


def _predict_out_of_bag(
    training_data: TrainingData, leaf_size: int, seed: int, workers: Workers
) -> Array:
    settings = Bagging(
        n_trees=_TREE_COUNT,
        min_leaf_size=leaf_size,
        max_features=0.5,
        replace=training_data.weights is not None,  # keeps draws proportional to the weights
        sample_fraction=0.5,
    )
    trainer = Trainer([training_data], Response(None, Regression(), None), settings)
    row_indices = np.arange(len(training_data.targets))
    sample = trainer.build_sample(0, row_indices, derive_seed(seed, "forest", leaf_size))
    features, (forest,) = trainer.train_forests([sample], workers)
    assert isinstance(forest.source, TrainingState)
    row_source = build_oob_row_source(forest, features, forest.source, row_indices, workers)
    selection = select_trees(_TREE_COUNT)
    return compute_predictions([row_source], len(row_indices), selection, [], workers).values


def _fit_nonnegative_coefficients(predictors: Array, targets: Array, weights: Array) -> Array:
    """Minimize the squared error by coordinate descent. `predictors` has a row per predictor."""
    weighted_predictors = predictors * (weights / weights.sum())
    gram_matrix = (weighted_predictors[:, None] * predictors).sum(axis=2)
    products = (weighted_predictors * targets).sum(axis=1)
    coefficients = np.zeros(len(predictors))
    for j in np.tile(np.flatnonzero(np.diag(gram_matrix)), _STACKING_ITERATIONS):
        step = (products[j] - np.sum(gram_matrix[j] * coefficients)) / gram_matrix[j, j]
        coefficients[j] = max(coefficients[j] + step, 0)
    return coefficients
