"""Partial dependence on a grid. A row is traversed again only if its leaf can change."""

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
from polars_bag.kernels.prediction.traversal import (
    Block,
    quantize_column,
    select_child,
    traverse_tree,
)
from polars_bag.kernels.tree.layout import LEAF, Tree, Trees, get_tree
from polars_bag.kernels.tree.members import get_tree_range
from polars_bag.runtime.types import Array

MAX_GRID_POINTS = 64  # one bit per grid point in a uint64


class Grid(NamedTuple):
    columns: Array
    values: Array  # columns x points
    # Per node: a bitmask of the grid points that satisfy all its ancestors' splits.
    point_masks: Array


@kernel
def fill_point_masks(trees: Trees, tree_index: int, grid: Grid) -> None:
    tree = get_tree(trees, tree_index)
    point_masks = grid.point_masks[tree.root_index :]
    point_masks[0] = ~np.uint64(0)
    for node_index in range(len(tree.nodes)):
        node = tree.nodes[node_index]
        if node.kind == LEAF:
            continue
        point_masks[node.left] = point_masks[node.left + 1] = point_masks[node_index]
        for axis in range(len(grid.columns)):
            for point_index in range(
                grid.values.shape[1] if node.column_slot == grid.columns[axis] + 1 else 0
            ):
                child_index = select_child(tree, node_index, grid.values[axis, point_index])
                point_masks[2 * node.left + 1 - child_index] &= ~(
                    np.uint64(1) << np.uint64(point_index)
                )


@inline_kernel
def _traverse_grid_point(tree: Tree, block: Block, grid: Grid, point_index: int) -> None:
    """Update `block.leaves` from the previous grid point's, and activate all rows."""
    point_masks = grid.point_masks[tree.root_index :]
    n_active = np.uint64(0)
    for row in range(block.n_rows):
        block.active_rows[n_active] = row
        is_same_leaf = (
            point_masks[block.leaves[row]] >> np.uint64(point_index) & np.uint64(1)
            if point_index
            else np.uint64(0)
        )
        n_active += np.uint64(1) - is_same_leaf
    if n_active:
        for axis in range(len(grid.columns)):
            column_values = block.values[grid.columns[axis]]
            grid_value = grid.values[axis, point_index]
            for row in range(block.n_rows):
                column_values[row] = grid_value
            quantize_column(block, grid.columns[axis])
        traverse_tree(tree, block, to_int64(n_active))
    for row in range(block.n_rows):
        block.active_rows[row] = row


@kernel
def accumulate_grid(
    trees: Trees,
    block: Block,
    rule: DecisionRule,
    grid: Grid,
    accumulators: Accumulator,
    stop_flag: Array,
) -> None:
    """Accumulate all trees for each grid point. Axis 0 of `accumulators` is the grid point."""
    members = trees.members
    n_rows = block.n_rows
    no_deviations = accumulators.weights[0][:0]
    for member_index in block.tree_indices:
        start, stop = get_tree_range(members, member_index)
        for tree_index in range(start, stop):
            tree = get_tree(trees, tree_index)
            for point_index in range(grid.values.shape[1]):
                if stop_flag[0]:
                    return
                _traverse_grid_point(tree, block, grid, point_index)
                accumulator = get_accumulator(accumulators, point_index)
                accumulate_tree(
                    members,
                    tree_index,
                    tree,
                    block,
                    n_rows,
                    1.0,
                    rule,
                    accumulator,
                    np.bool_(False),
                )
                if tree_index == stop - 1:
                    finish_member(
                        members, member_index, block, n_rows, 1.0, rule, accumulator, no_deviations
                    )
