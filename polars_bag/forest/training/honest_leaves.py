"""Filling the leaves of honest trees from the rows that did not choose their splits."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from polars_bag.data.feature_schema import Feature
from polars_bag.forest.prediction.oob_masks import slice_packed_mask
from polars_bag.forest.prediction.row_blocks import read_block
from polars_bag.forest.prediction.row_sources import build_ranked_row_source
from polars_bag.forest.prediction.tree_selection import TreeSelection
from polars_bag.forest.state import GroupForest, TrainingState
from polars_bag.forest.trees import slice_trees
from polars_bag.kernels.prediction.honest_trees import add_rows_to_leaves
from polars_bag.kernels.training.bags import ESTIMATION_HALF, allocate_bag, fill_oob_mask
from polars_bag.kernels.tree.leaves import write_dense_vectors
from polars_bag.runtime.parallel import Workers, raise_if_cancelled, split_range
from polars_bag.tasks.causal import Causal

# The moments of a leaf give each arm's mean response, which must summarize several rows.
_MIN_ROWS_PER_ARM = 3
# Each batch of trees reads the whole table, so it must be large enough to amortize the read.
_TREES_PER_BATCH = 64
_CELLS_PER_BLOCK = 1 << 19
_SECONDS_PER_ROW_AND_TREE = 1e-8


def fill_honest_leaves(
    forest: GroupForest, features: Sequence[Feature], first_tree_index: int, workers: Workers
) -> None:
    """Write the mean vector of each leaf's estimation rows; 0 below `_MIN_ROWS_PER_ARM`."""
    assert isinstance(forest.source, TrainingState)
    assert isinstance(forest.task, Causal)
    training_data = forest.source.training_data
    n_rows = training_data.table.n_rows
    sampler = forest.source.runs[0].sampler._replace(subsample=ESTIMATION_HALF)
    row_vectors = forest.task.compute_row_vectors(
        training_data.targets, training_data.auxiliary_values
    )
    residuals = training_data.treatment_residuals
    assert residuals is not None
    row_vectors = np.column_stack([row_vectors, residuals < 0, residuals > 0])
    row_source = build_ranked_row_source(0, forest, features, training_data, np.arange(n_rows))
    block_row_count = 8 * (_CELLS_PER_BLOCK // (8 * len(features)) + 1)  # byte-aligns the mask

    def fill_batch(tree_range: tuple[int, int]) -> None:
        selection = TreeSelection(np.arange(*tree_range), np.ones(len(range(*tree_range))))
        oob_mask = np.empty((len(selection.tree_indices), (n_rows + 7) // 8), np.uint8)
        bag_indices = first_tree_index + selection.tree_indices
        fill_oob_mask(sampler, bag_indices, allocate_bag(sampler, n_rows), oob_mask)
        masked_source = replace(row_source, get_packed_mask=partial(slice_packed_mask, ~oob_mask))
        batch_trees = slice_trees(forest.trees, *tree_range)
        sums = np.zeros((len(batch_trees.nodes), row_vectors.shape[1]))
        for start, stop in split_range(n_rows, block_row_count):
            raise_if_cancelled()
            block = read_block(masked_source, slice(start, stop), selection)
            add_rows_to_leaves(forest.trees, block, row_vectors[start:stop], sums)
        control_counts, treated_counts = sums[:, -2:].T
        has_enough_rows = np.minimum(control_counts, treated_counts) >= _MIN_ROWS_PER_ARM
        means = sums[:, :-2] / np.maximum(control_counts + treated_counts, 1)[:, None]
        write_dense_vectors(batch_trees, np.where(has_enough_rows[:, None], means, 0))

    n_trees = forest.trees.n_members
    estimated_seconds = _SECONDS_PER_ROW_AND_TREE * n_rows * n_trees
    tree_ranges = split_range(n_trees, _TREES_PER_BATCH)
    list(workers.map(fill_batch, tree_ranges, estimated_seconds, "filling leaves"))
