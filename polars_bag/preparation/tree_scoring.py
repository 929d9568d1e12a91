"""Traversal of trees that belong to no `Forest`, with rows from a matrix of encoded values."""

from collections.abc import Sequence

import numpy as np

from polars_bag.data.column_reader import Columns, stack_columns, take_rows
from polars_bag.data.feature_schema import Feature
from polars_bag.forest.decision import build_decision_parameters
from polars_bag.forest.prediction.row_blocks import find_block_leaves, map_blocks
from polars_bag.forest.prediction.row_sources import RowSource
from polars_bag.forest.prediction.tree_selection import select_trees
from polars_bag.forest.settings import Bagging
from polars_bag.forest.state import CompactState, GroupForest
from polars_bag.kernels.tree.layout import LEAF, Trees
from polars_bag.runtime.parallel import Workers
from polars_bag.runtime.types import Array
from polars_bag.tasks.response import Response


def build_compact_forest(trees: Trees, response: Response) -> GroupForest:
    """Return a forest that averages `trees`, and holds nothing else of their training rows."""
    baseline = np.full(response.n_outputs, 1 / response.n_outputs)
    rule = build_decision_parameters(Bagging(), response).build_rule(baseline)
    return GroupForest(response.task, trees, rule, 1.0, CompactState((), None, {}))


def build_array_row_source(
    forest: GroupForest,
    features: Sequence[Feature],
    feature_arrays: Columns,
    row_indices: Array | None = None,
) -> RowSource:
    """Return a source of the rows `row_indices` of `feature_arrays`, by default all of them."""

    def write_values(span: slice, out: Array) -> None:
        rows = span if row_indices is None else row_indices[span]
        stack_columns(take_rows(feature_arrays, rows), out)

    return RowSource(
        0,
        forest,
        np.array([feature.n_categories for feature in features]),
        np.arange(len(feature_arrays[0] if row_indices is None else row_indices)),
        write_values,
    )


def find_leaf_indices(row_source: RowSource, workers: Workers) -> Array:
    """Return the index in `trees.nodes` of each row's leaf, with shape (trees, rows)."""
    n_trees = row_source.forest.trees.n_members
    blocks = map_blocks(
        lambda _, __, block: find_block_leaves(row_source, block),
        [row_source],
        select_trees(n_trees),
        n_trees,
        workers=workers,
    )
    return np.hstack(list(blocks))


def find_parent_indices(trees: Trees) -> Array:
    """Return the index in `trees.nodes` of each node's parent, or -1 for a root."""
    root_indices = np.repeat(trees.starts[:-1, 0], np.diff(trees.starts[:, 0]))
    split_indices = np.flatnonzero(trees.nodes["kind"] != LEAF)
    left_indices = root_indices[split_indices] + trees.nodes["left"][split_indices]
    parent_indices = np.full(len(trees.nodes), -1)
    parent_indices[left_indices] = parent_indices[left_indices + 1] = split_indices
    return parent_indices
