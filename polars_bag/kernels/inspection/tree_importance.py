"""Kernels for per-tree permutation importance and node means."""

from typing import NamedTuple

import numpy as np

from polars_bag.kernels.compiler.decorators import inline_kernel, kernel, to_int64
from polars_bag.kernels.inspection.permuted_traversal import fill_path_masks, get_slot_mask
from polars_bag.kernels.metrics.losses import compute_prediction_loss
from polars_bag.kernels.numerics.random import draw_integer, seed_rng
from polars_bag.kernels.prediction.accumulator import (
    Accumulator,
    accumulate_leaves,
    apply_exposure,
    clear_row,
)
from polars_bag.kernels.prediction.decision_rule import DecisionRule
from polars_bag.kernels.prediction.rule_evaluation import predict_class, predict_mean
from polars_bag.kernels.prediction.traversal import Block, quantize_column, traverse_tree
from polars_bag.kernels.tree.layout import LEAF, Tree, Trees, get_tree
from polars_bag.kernels.tree.leaves import get_leaf_value
from polars_bag.runtime.types import Array


class ColumnPermutations(NamedTuple):
    seeds: Array  # random seed per column; a column with seed 0 is not permuted
    source_columns: Array  # per feature: the index of its source column
    values: Array  # an unpermuted copy of `Block.values`


class TreeLossContext(NamedTuple):
    """Inputs and buffers for one tree's misclassification or regression loss on a block."""

    leaf_predictions: Array  # indexed by node; only the leaves' entries are used
    loss: int
    targets: Array
    weights: Array
    losses: Array  # two buffers: row losses before and after a permutation


@kernel
def predict_leaves(
    trees: Trees, block: Block, rule: DecisionRule, accumulator: Accumulator, out: Array
) -> None:
    """Write to `out` the prediction of each leaf of the first tree in `block.tree_indices`.

    `block` must have no exposures, and `accumulator` must have at least one row.
    """
    tree = get_tree(trees, block.tree_indices[0])
    block.active_rows[0] = 0
    for node_index in range(len(tree.nodes)):
        if tree.nodes[node_index].kind == LEAF:
            block.leaves[0] = node_index
            accumulate_leaves(tree, block, to_int64(1), 1.0, rule, accumulator, np.bool_(True))
            out[node_index] = (
                predict_class(accumulator, rule, to_int64(0))
                if rule.n_classes
                else predict_mean(accumulator, rule, to_int64(0))
            )
            clear_row(accumulator, to_int64(0))


@inline_kernel
def _score_active_rows(
    tree: Tree, block: Block, n_active: int, loss_context: TreeLossContext, out: Array
) -> None:
    empty_probabilities = loss_context.leaf_predictions[:0]
    empty_costs = loss_context.losses[:0]
    traverse_tree(tree, block, n_active)
    for i in range(n_active):
        row = block.active_rows[i]
        target = loss_context.targets[row]
        leaf_prediction = loss_context.leaf_predictions[block.leaves[row]]
        prediction = apply_exposure(leaf_prediction, block.exposures, row)
        out[row] = compute_prediction_loss(
            loss_context.loss, target, prediction, empty_probabilities, empty_costs
        )


@inline_kernel
def _permute_column(
    block: Block, permutations: ColumnPermutations, column_index: int, row_order: Array
) -> np.uint64:
    """Permute column `column_index` and its calendar components by `row_order`.

    Return the union of their `get_slot_mask` bitmasks.
    """
    permuted_mask = np.uint64(0)
    feature_index = column_index
    while feature_index < len(permutations.source_columns):
        if permutations.source_columns[feature_index] == column_index:
            for row in range(block.n_rows):
                block.values[feature_index, row] = permutations.values[
                    feature_index, row_order[row]
                ]
            quantize_column(block, feature_index)
            permuted_mask |= get_slot_mask(feature_index + 1)
        feature_index = max(feature_index + 1, len(permutations.seeds))
    return permuted_mask


@kernel
def add_permutation_loss_increases(
    trees: Trees,
    block: Block,
    loss_context: TreeLossContext,
    permutations: ColumnPermutations,
    buffers: Array,
    path_masks: Array,
    out: Array,
) -> None:
    """Add to `out` the weighted loss increase of the block's first tree per permuted column.

    Only rows whose decision path splits on the permuted column are traversed again.
    """
    tree = get_tree(trees, block.tree_indices[0])
    n_rows = block.n_rows
    row_order = buffers[0]
    row_path_masks = buffers[1]
    rng = buffers[2]
    baseline_losses = loss_context.losses[0]
    permuted_losses = loss_context.losses[1]
    for row in range(n_rows):
        block.active_rows[row] = row
    _score_active_rows(tree, block, n_rows, loss_context, baseline_losses)
    fill_path_masks(tree, path_masks)
    for row in range(n_rows):
        row_path_masks[row] = path_masks[block.leaves[row]]
    for column_index in range(len(permutations.seeds)):
        if permutations.seeds[column_index] == 0:
            continue
        seed_rng(rng, permutations.seeds[column_index], block.tree_indices[0])
        for row in range(n_rows):
            swap_index = np.uint64(draw_integer(rng, row + 1))
            row_order[row] = row_order[swap_index]
            row_order[swap_index] = row
        permuted_mask = _permute_column(block, permutations, column_index, row_order)
        n_active = np.uint64(0)
        value_bits = permutations.values[column_index].view(np.uint64)  # so that NaN equals NaN
        for row in range(n_rows):
            block.active_rows[n_active] = row
            n_active += np.uint64(
                (row_path_masks[row] & permuted_mask != 0)
                & (value_bits[row_order[row]] != value_bits[row])
            )
            row_order[row] = row
        _score_active_rows(tree, block, to_int64(n_active), loss_context, permuted_losses)
        for i in range(n_active):
            row = block.active_rows[i]
            out[column_index] += loss_context.weights[row] * (
                permuted_losses[row] - baseline_losses[row]
            )
        _permute_column(block, permutations, column_index, row_order)


@inline_kernel
def fill_node_means(tree: Tree, n_classes: int, first_class: int, out: Array) -> None:
    """Write each node's mean response, or its class probabilities from `first_class`, to `out`."""
    for node_index in range(len(out) - 1, -1, -1):  # children come after their parents
        left_index = tree.nodes[node_index].left
        for label in range(out.shape[1]):
            if tree.nodes[node_index].kind == LEAF:
                out[node_index, label] = get_leaf_value(
                    tree, node_index, n_classes, first_class + label
                )
            else:
                weighted_sum = (
                    out[left_index, label] * tree.sizes[left_index]
                    + out[left_index + 1, label] * tree.sizes[left_index + 1]
                )
                out[node_index, label] = weighted_sum / tree.sizes[node_index]


@kernel
def write_node_means(trees: Trees, tree_index: int, n_classes: int, out: Array) -> None:
    fill_node_means(get_tree(trees, tree_index), n_classes, to_int64(0), out)
