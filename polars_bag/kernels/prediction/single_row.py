"""Prediction of one row. Its trees are traversed together, so that their memory loads overlap."""

import numpy as np

from polars_bag.kernels.compiler.decorators import inline_kernel, kernel, to_int64
from polars_bag.kernels.prediction.accumulator import (
    Accumulator,
    accumulate_tree,
    clear_row,
    finish_member,
)
from polars_bag.kernels.prediction.decision_rule import DecisionRule
from polars_bag.kernels.prediction.rule_evaluation import write_outputs
from polars_bag.kernels.prediction.traversal import Block, select_child
from polars_bag.kernels.tree.layout import LEAF, Trees, get_tree
from polars_bag.kernels.tree.members import get_tree_range
from polars_bag.runtime.types import Array


@inline_kernel
def _find_leaves(trees: Trees, values: Array, leaves: Array, unfinished_trees: Array) -> None:
    for tree_index in range(len(leaves)):
        leaves[tree_index] = 0
        unfinished_trees[tree_index] = tree_index
    n_unfinished = np.uint64(len(leaves))
    while n_unfinished:
        n_queued = n_unfinished
        n_unfinished = np.uint64(0)
        for i in range(n_queued):
            tree_index = unfinished_trees[n_unfinished] = unfinished_trees[i]
            tree = get_tree(trees, tree_index)
            node = tree.nodes[leaves[tree_index]]
            leaves[tree_index] = select_child(tree, leaves[tree_index], values[node.column_slot])
            n_unfinished += np.uint64(node.kind != LEAF)


@kernel
def predict_single_row(
    trees: Trees,
    block: Block,
    rule: DecisionRule,
    accumulator: Accumulator,
    values: Array,
    tree_buffers: Array,
    outputs: Array,
) -> None:
    """Write the prediction for `values`, and then any probabilities, to `outputs[0]`.

    `values` is indexed by column slot, and slot 0 holds the exposure. `block` has one row.
    """
    members = trees.members
    leaves = tree_buffers[0]
    _find_leaves(trees, values, leaves, tree_buffers[1])
    one = to_int64(1)
    clear_row(accumulator, to_int64(0))
    block.active_rows[0] = 0
    for row in range(len(block.exposures)):
        block.exposures[row] = values[0]
    for member_index in block.tree_indices:
        start, stop = get_tree_range(members, member_index)
        for tree_index in range(start, stop):
            block.leaves[0] = leaves[tree_index]
            tree = get_tree(trees, tree_index)
            accumulate_tree(
                members, tree_index, tree, block, one, 1.0, rule, accumulator, np.bool_(False)
            )
        finish_member(members, member_index, block, one, 1.0, rule, accumulator, values[:0])
    write_outputs(accumulator, rule, block.exposures, outputs[0, :1], outputs[:, 1:])
