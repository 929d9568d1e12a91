"""Training of the model that predicts one column in one round of single imputation.

An `Imputer` stores these models, so no leaf may hold or determine the value of a single row.
"""

from dataclasses import replace

import numpy as np

from polars_bag.forest.prediction.row_sources import build_ranked_row_source
from polars_bag.forest.settings import Bagging
from polars_bag.forest.state import GroupForest, TrainingState
from polars_bag.forest.trees import concatenate_trees
from polars_bag.kernels.tree.layout import LEAF, Trees, encode_keys
from polars_bag.kernels.tree.leaves import decode_leaf_means
from polars_bag.preparation.imputation_chain import (
    MAX_DRAWS_PER_TREE,
    ImputationChain,
    ImputedColumn,
)
from polars_bag.preparation.imputer import ColumnModel, build_column_response
from polars_bag.preparation.linear_trend import fit_blend_weight, fit_linear_trend
from polars_bag.preparation.tree_scoring import build_compact_forest, find_leaf_indices
from polars_bag.runtime.parallel import Workers
from polars_bag.runtime.types import Array
from polars_bag.tasks.calibration import fit_linear_calibration, subsample_rows

MIN_SUPPORT_ROWS = 3  # the minimum in a leaf, in a category, and at or beyond a stored bound
# Without replacement, so that the samples in a leaf are distinct rows.
_SETTINGS = Bagging(
    max_features=1 / 3, min_leaf_size=MIN_SUPPORT_ROWS, sample_fraction=0.7, replace=False
)
# In the first round any predictor may be missing, even one that was complete in training.
_FIRST_ROUND_DROPOUT_RATE = 0.25
_PENALTY_PER_ROW = 0.01


def train_column_model(
    chain: ImputationChain,
    column: ImputedColumn,
    n_trees: int,
    is_first_round: bool,
    seed: np.uint64,
    workers: Workers,
) -> ColumnModel:
    """Return a forest for categories, or a calibrated blend of one with and one without a trend."""
    feature = chain.features[column.feature_index]
    response = build_column_response(feature)
    dropout_rate = _FIRST_ROUND_DROPOUT_RATE if is_first_round else 0

    def train_forest(tree_count: int, offsets: Array | None = None) -> GroupForest:
        settings = replace(_SETTINGS, n_trees=tree_count)
        return chain.train_forest(
            column, column.training_rows, settings, seed, workers, dropout_rate, offsets
        )

    if feature.categories is not None:
        return ColumnModel(build_compact_forest(train_forest(n_trees).trees, response), None)
    rows = subsample_rows(column.training_rows, MAX_DRAWS_PER_TREE)
    trend = None
    if not is_first_round:
        trend = fit_linear_trend(
            chain.features,
            chain.values,
            column.feature_index,
            rows,
            _PENALTY_PER_ROW * len(rows),
            MIN_SUPPORT_ROWS,
        )
    forests = [train_forest(n_trees if trend is None else n_trees // 2)]
    # Both forests have the same bags, and therefore the same out-of-bag rows.
    predictions, is_scored, _ = chain.predict_out_of_bag(forests[0], rows, workers)
    predictions = predictions[is_scored]
    targets = chain.values[column.feature_index, rows[is_scored]]
    trend_weight = 0.0
    if trend is not None:
        offsets = trend.predict(chain.values, slice(None))
        forests.append(train_forest(n_trees // 2, offsets))
        residuals = chain.predict_out_of_bag(forests[1], rows, workers).values
        differences = (residuals + offsets[rows])[is_scored] - predictions
        trend_weight = fit_blend_weight(differences, targets - predictions)
        predictions = predictions + trend_weight * differences
    calibration = fit_linear_calibration(targets, predictions, np.ones(len(targets)))
    offset, slope = (calibration.offset, calibration.slope) if calibration.is_active else (0, 1)
    # The weights and the calibration are linear, so they are folded into the leaves and slopes.
    weighted_forests = [
        (forest, weight)
        for forest, weight in zip(forests, (1 - trend_weight, trend_weight), strict=False)
        if weight
    ]
    trees = concatenate_trees(
        _replace_leaf_means(
            forest.trees,
            offset
            + slope * weight * len(weighted_forests) * _round_leaf_means(forest, rows, workers),
        )
        for forest, weight in weighted_forests
    )
    return ColumnModel(
        build_compact_forest(trees, response),
        trend._replace(slopes=trend.slopes * slope * trend_weight)
        if trend is not None and trend_weight
        else None,
    )


@np.errstate(divide="ignore", invalid="ignore")
def _round_leaf_means(forest: GroupForest, row_indices: Array, workers: Workers) -> Array:
    """Return the leaf means, with each leaf's sum rounded to about the deviation of its rows.

    Otherwise, two leaves that differ in one row would give its value as the difference of their
    sums. The rounding errors average out over the trees, and a leaf of equal values stays exact.
    """
    assert isinstance(forest.source, TrainingState)
    training_data = forest.source.training_data
    leaf_indices = find_leaf_indices(
        build_ranked_row_source(0, forest, training_data.features, training_data, row_indices),
        workers,
    )
    is_leaf = forest.trees.nodes["kind"] == LEAF
    means = np.zeros(len(is_leaf))
    means[is_leaf] = decode_leaf_means(forest.trees.nodes)
    row_deviations = np.abs(training_data.targets[row_indices] - means[leaf_indices])
    deviations = np.full(len(is_leaf), -1.0)
    np.maximum.at(deviations, leaf_indices.ravel(), row_deviations.ravel())
    means, deviations = means[is_leaf], deviations[is_leaf]
    # On a long table, a few leaves receive none of `row_indices`.
    deviations[deviations < 0] = np.median(deviations[deviations >= 0])
    # A power of two, so that the step does not disclose the deviation.
    steps = np.ldexp(1.0, np.frexp(deviations / forest.trees.sizes[is_leaf])[1])
    rounded_means = np.rint(means / steps) * steps
    return np.asarray(np.where((deviations > 0) & np.isfinite(rounded_means), rounded_means, means))


def _replace_leaf_means(trees: Trees, means: Array) -> Trees:
    nodes = trees.nodes.copy()
    nodes["payload"][nodes["kind"] == LEAF] = encode_keys(means)
    return trees._replace(nodes=nodes)
