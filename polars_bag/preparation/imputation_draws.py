"""Random draws of a column's missing values, for multiple imputation."""

from dataclasses import replace

import numpy as np

from polars_bag.forest.prediction.outputs import BlockResult, Output
from polars_bag.forest.prediction.prediction import compute_predictions
from polars_bag.forest.prediction.tree_selection import select_trees
from polars_bag.forest.settings import Bagging
from polars_bag.forest.state import TrainingState
from polars_bag.forest.training.bag_sampling import estimate_min_oob_fraction
from polars_bag.preparation.imputation_chain import ImputationChain, ImputedColumn
from polars_bag.preparation.linear_trend import fit_blend_weight, fit_linear_trend
from polars_bag.preparation.tree_scoring import build_array_row_source
from polars_bag.runtime.parallel import Workers
from polars_bag.runtime.types import Array

_NUMERIC_SETTINGS = Bagging(n_trees=32, max_features=0.67, min_leaf_size=5)
_CATEGORICAL_SETTINGS = Bagging(n_trees=10, max_features=0.67, min_leaf_size=5)
_DONOR_COUNT = 5


def draw_donor_rows(
    chain: ImputationChain, column: ImputedColumn, seed: np.uint64, workers: Workers
) -> Array:
    """Return for each missing cell of `column` the observed row whose value it receives."""
    is_categorical = chain.features[column.feature_index].categories is not None
    rng = np.random.default_rng(seed)
    # Each imputation has its own bootstrap sample, so that imputations differ by sampling error.
    sampled_rows = rng.choice(column.training_rows, len(column.training_rows))
    draw_rows = _draw_categories if is_categorical else _match_predictive_means
    return draw_rows(chain, column, sampled_rows, rng, seed, workers)


def _draw_categories(
    chain: ImputationChain,
    column: ImputedColumn,
    sampled_rows: Array,
    rng: np.random.Generator,
    seed: np.uint64,
    workers: Workers,
) -> Array:
    """Draw a category from each row's predicted probabilities, and return a row that has it."""
    forest = chain.train_forest(column, sampled_rows, _CATEGORICAL_SETTINGS, seed, workers)
    uniforms = rng.random((len(column.missing_rows), 1))

    def draw_classes(result: BlockResult) -> Array:
        cumulative_probabilities = result.probabilities.cumsum(axis=1)
        cutoffs = uniforms[result.row_indices] * cumulative_probabilities[:, -1:]
        return np.asarray((cumulative_probabilities > cutoffs).argmax(axis=1)[:, None])

    predictions = compute_predictions(
        [build_array_row_source(forest, chain.features, chain.values, column.missing_rows)],
        len(column.missing_rows),
        select_trees(forest.trees.n_members),
        [Output("class", draw_classes, needs_probabilities=True)],
        workers,
    )
    codes, first_indices = np.unique(
        chain.values[column.feature_index, sampled_rows], return_index=True
    )
    return sampled_rows[first_indices[np.searchsorted(codes, predictions.outputs[0][:, 0] + 1)]]


def _match_predictive_means(
    chain: ImputationChain,
    column: ImputedColumn,
    sampled_rows: Array,
    rng: np.random.Generator,
    seed: np.uint64,
    workers: Workers,
) -> Array:
    """Draw from `sampled_rows` a row whose out-of-bag prediction is close to each missing row's."""
    model = fit_linear_trend(
        chain.features, chain.values, column.feature_index, sampled_rows, penalty=1, bound_rank=1
    )
    trend = (
        np.zeros(chain.values.shape[1])
        if model is None
        else model.predict(chain.values, slice(None))
    )
    forest = chain.train_forest(
        column, column.training_rows, _NUMERIC_SETTINGS, seed, workers, offsets=trend
    )
    training_state = forest.source
    assert isinstance(training_state, TrainingState)
    selection = select_trees(forest.trees.n_members)
    donor_rows, donor_indices = np.unique(sampled_rows, return_inverse=True)
    donor_predictions = chain.predict_out_of_bag(forest, donor_rows, workers).values[donor_indices]
    # A missing row gets as many trees as a donor, so that their predictions have one distribution.
    # Otherwise all missing rows with equal features would share the same few donors.
    oob_fraction = estimate_min_oob_fraction(training_state.runs[0].sampler)
    n_missing = len(column.missing_rows)
    mask = np.array([rng.random(n_missing) < oob_fraction for _ in selection.tree_indices])
    row_source = replace(
        build_array_row_source(forest, chain.features, chain.values, column.missing_rows),
        get_packed_mask=lambda span: np.packbits(mask[:, span], axis=1, bitorder="little"),
    )
    predictions = compute_predictions([row_source], n_missing, selection, [], workers).values
    # Matching on noise attenuates slopes, so the forest is weighted by its fit to the residuals.
    residuals = chain.values[column.feature_index, sampled_rows] - trend[sampled_rows]
    weight = fit_blend_weight(donor_predictions - donor_predictions.mean(), residuals)
    donor_predictions = weight * donor_predictions + trend[sampled_rows]
    predictions = weight * predictions + trend[column.missing_rows]
    return sampled_rows[_draw_near_indices(donor_predictions, predictions, rng)]


def _draw_near_indices(candidates: Array, values: Array, rng: np.random.Generator) -> Array:
    """Return for each value the index of one of its nearest `candidates`, including ties."""
    order = np.argsort(candidates, kind="stable")
    sorted_candidates = candidates[order]
    count = min(_DONOR_COUNT, len(candidates))
    # A window of nearest candidates moves right once the value passes the midpoint of the
    # candidate that leaves and the one that enters.
    starts = np.searchsorted(sorted_candidates[:-count] / 2 + sorted_candidates[count:] / 2, values)
    return order[
        rng.integers(
            np.searchsorted(sorted_candidates, sorted_candidates[starts], "left"),
            np.searchsorted(sorted_candidates, sorted_candidates[starts + count - 1], "right"),
        )
    ]
