"""The out-of-bag impurity decrease of each feature's splits."""

import numpy as np

from polars_bag.forest.prediction.row_sources import RowSource
from polars_bag.kernels.prediction.traversal import NO_LEAF
from polars_bag.preparation.tree_scoring import find_leaf_indices, find_parent_indices
from polars_bag.runtime.parallel import Workers
from polars_bag.runtime.types import Array


def compute_oob_gains(
    row_source: RowSource, targets: Array, weights: Array, workers: Workers
) -> Array:
    """Return per feature the mean over trees of its splits' gains on the rows of `row_source`.

    A split's impurity decrease is proportional to the squared difference of its children's means.
    Here one factor is the in-bag difference and the other the out-of-bag one, so a split on noise
    has the expected gain 0, however many thresholds or categories it was chosen from.
    """
    forest = row_source.forest
    trees = forest.trees
    n_nodes, n_classes = len(trees.nodes), forest.rule.n_classes
    # The sums are computed after the blocks are joined, so they do not depend on the block size.
    leaf_indices = find_leaf_indices(row_source, workers)
    is_scored = leaf_indices != NO_LEAF
    row_indices = np.nonzero(is_scored)[1]
    leaf_indices, weights, targets = (
        leaf_indices[is_scored],
        weights[row_indices],
        targets[row_indices],
    )
    if not len(leaf_indices):
        return np.zeros(len(row_source.category_counts))
    if n_classes:
        cell_indices = leaf_indices * n_classes + targets.astype(np.intp)
        target_sums = np.bincount(cell_indices, weights, n_nodes * n_classes).reshape(n_nodes, -1)
    else:
        target_sums = np.bincount(leaf_indices, weights * targets, n_nodes)[:, None]
    parent_indices = find_parent_indices(trees)
    child_indices = np.flatnonzero(parent_indices >= 0)
    left_indices, right_indices = child_indices[::2], child_indices[1::2]
    split_indices = parent_indices[left_indices]
    node_sums = np.column_stack([np.bincount(leaf_indices, weights, n_nodes), target_sums])
    # Each pass completes the sums of one more depth, from the leaves up.
    is_complete = np.ones(n_nodes, np.bool_)
    is_complete[split_indices] = False
    while not is_complete.all():
        is_ready = ~is_complete[split_indices] & is_complete[left_indices]
        is_ready &= is_complete[right_indices]
        node_sums[split_indices[is_ready]] = (
            node_sums[left_indices[is_ready]] + node_sums[right_indices[is_ready]]
        )
        is_complete[split_indices[is_ready]] = True
    left_sums, right_sums = node_sums[left_indices], node_sums[right_indices]
    split_weights = node_sums[split_indices, :1]
    oob_differences = (
        left_sums[:, 1:] * right_sums[:, :1] - right_sums[:, 1:] * left_sums[:, :1]
    ) / np.where(split_weights > 0, split_weights, 1)
    means = np.concatenate(
        [forest.leaf_encoding.compute_node_means(trees, i) for i in range(trees.n_members)]
    )
    gains = np.sum((means[left_indices] - means[right_indices]) * oob_differences, axis=1)
    feature_indices = trees.nodes["column_slot"][split_indices].astype(np.intp) - 1
    return np.asarray(
        np.bincount(feature_indices, gains, len(row_source.category_counts)) / weights.sum()
    )
