"""Predictions with permuted columns. Only rows whose path splits on one are traversed again."""

from typing import NamedTuple

import numpy as np

from polars_bag.kernels.compiler.decorators import inline_kernel, kernel, to_int64
from polars_bag.kernels.prediction.accumulator import (
    Accumulator,
    accumulate_tree,
    finish_member,
    get_accumulator,
)
from polars_bag.kernels.prediction.decision_rule import DecisionRule
from polars_bag.kernels.prediction.packed_nodes import SOURCES_PER_SLOT
from polars_bag.kernels.prediction.traversal import (
    Block,
    quantize_column,
    select_active_rows,
    traverse_selected_tree,
    traverse_tree,
)
from polars_bag.kernels.tree.layout import LEAF, Tree, Trees, get_tree
from polars_bag.kernels.tree.members import get_tree_range
from polars_bag.runtime.types import Array


class PermutationBatch(NamedTuple):
    """A batch of permutations. Permuted values are stored in *scratch* columns of a block."""

    columns: Array  # per scratch column: the column that it replaces
    column_offsets: Array  # per permutation, plus an end offset: its offset in `columns`
    first_spare_column: int
    path_masks: Array  # the result of `fill_path_masks` for each node of the forest
    permuted_block: Block  # a shallow copy with separate `starts`, `columns` and `active_rows`
    leaves: Array  # buffer: the leaf index of each active row before permutation
    row_path_masks: Array  # buffer: the path mask of each active row's leaf


@inline_kernel
def get_slot_mask(slot: int) -> np.uint64:
    return np.uint64(1) << np.uint64(slot & 63)


@inline_kernel
def fill_path_masks(tree: Tree, path_masks: Array) -> None:
    """Write to `path_masks` a bitmask per node of the columns that its ancestors split on.

    A column's bit is its slot (column index + 1) modulo 64, so columns may share a bit.
    """
    path_masks[0] = 0
    for node_index in range(len(path_masks)):
        node = tree.nodes[node_index]
        if node.kind != LEAF:
            path_masks[node.left] = path_masks[node.left + 1] = path_masks[
                node_index
            ] | get_slot_mask(node.column_slot)


@kernel
def fill_forest_path_masks(trees: Trees, path_masks: Array) -> None:
    for tree_index in range(len(trees.starts) - 1):
        tree = get_tree(trees, tree_index)
        fill_path_masks(tree, path_masks[tree.root_index : tree.root_index + len(tree.nodes)])


@inline_kernel
def _redirect_column(
    permuted_block: Block, column_index: int, block: Block, replacement_column: int
) -> None:
    """Make `permuted_block` read `replacement_column` of `block` instead of `column_index`."""
    permuted_block.columns[column_index + 1] = replacement_column
    for source_flags in range(SOURCES_PER_SLOT):
        start = block.starts[SOURCES_PER_SLOT * (replacement_column + 1) + source_flags]
        permuted_block.starts[SOURCES_PER_SLOT * (column_index + 1) + source_flags] = start


@inline_kernel
def _traverse_permutation(
    tree: Tree, block: Block, n_active: int, batch: PermutationBatch, permutation_index: int
) -> None:
    """Write the active rows' leaves under the permutation at `permutation_index` to `block`."""
    permuted_block = batch.permuted_block
    start = batch.column_offsets[permutation_index]
    stop = batch.column_offsets[permutation_index + 1]
    permuted_mask = np.uint64(0)
    n_affected_rows = np.uint64(0)
    for i in range(start, stop):
        _redirect_column(permuted_block, batch.columns[i], block, batch.first_spare_column + i)
        permuted_mask |= get_slot_mask(batch.columns[i] + 1)
    for i in range(n_active):
        row = permuted_block.active_rows[n_affected_rows] = block.active_rows[i]
        block.leaves[row] = batch.leaves[i]
        n_affected_rows += np.uint64(batch.row_path_masks[i] & permuted_mask != 0)
    if n_affected_rows:
        traverse_tree(tree, permuted_block, to_int64(n_affected_rows))
    for i in range(start, stop):
        _redirect_column(permuted_block, batch.columns[i], block, batch.columns[i])


@kernel
def accumulate_permutations(
    trees: Trees,
    block: Block,
    rule: DecisionRule,
    batch: PermutationBatch,
    accumulators: Accumulator,
    stop_flag: Array,
) -> None:
    """Accumulate all trees for each permutation. Trees are the outer loop, for cache locality."""
    members = trees.members
    no_deviations = accumulators.weights[0][:0]
    for i in range(batch.column_offsets[-1]):
        quantize_column(block, batch.first_spare_column + i)
    for selection_index, member_index in enumerate(block.tree_indices):
        n_active = select_active_rows(block, selection_index)
        start, stop = get_tree_range(members, member_index)
        for tree_index in range(start, stop):
            if stop_flag[0]:
                return
            tree = traverse_selected_tree(trees, block, selection_index, tree_index, n_active)
            for i in range(n_active):
                batch.leaves[i] = block.leaves[block.active_rows[i]]
                batch.row_path_masks[i] = batch.path_masks[tree.root_index + batch.leaves[i]]
            for permutation_index in range(len(batch.column_offsets) - 1):
                _traverse_permutation(tree, block, n_active, batch, permutation_index)
                accumulator = get_accumulator(accumulators, permutation_index)
                accumulate_tree(
                    members,
                    tree_index,
                    tree,
                    block,
                    n_active,
                    1.0,
                    rule,
                    accumulator,
                    np.bool_(False),
                )
                if tree_index == stop - 1:
                    finish_member(
                        members,
                        member_index,
                        block,
                        n_active,
                        1.0,
                        rule,
                        accumulator,
                        no_deviations,
                    )
