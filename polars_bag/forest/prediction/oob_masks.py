"""Out-of-bag masks, which restrict each training row to the trees that did not sample it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from polars_bag.data.feature_schema import Feature
from polars_bag.forest.prediction.row_sources import (
    RowSource,
    build_ranked_row_source,
    build_training_row_source,
)
from polars_bag.forest.prediction.tree_selection import TreeSelection, select_trees
from polars_bag.forest.state import GroupForest, ModelState, TrainingState
from polars_bag.kernels.training.bags import BagSampler, allocate_bag, fill_oob_mask
from polars_bag.runtime.checks import validate_cell_count
from polars_bag.runtime.parallel import Workers, split_range
from polars_bag.runtime.types import Array

_BITS_PER_TASK = 1 << 18
_SECONDS_PER_BIT = 3e-9


class OutOfBagRows(NamedTuple):
    """One group's training rows, each masked to the selected trees for which it is out-of-bag."""

    row_source: RowSource
    training_state: TrainingState
    packed_mask: Array  # bit-packed, shape (selected trees, bytes); one bit per row

    def unpack_mask(self, packed_mask: Array) -> Array:
        """Unpack `packed_mask` along its last axis into one Boolean per row."""
        row_count = len(self.row_source.row_indices)
        return np.unpackbits(packed_mask, axis=-1, count=row_count, bitorder="little").view(
            np.bool_
        )


def build_oob_rows(
    model_state: ModelState,
    selection: TreeSelection,
    operation_name: str,
    max_trees: int | None = None,
) -> list[OutOfBagRows]:
    """Return each group's out-of-bag rows, limited to the first `max_trees` trees per row."""
    oob_groups = []
    for group_index, training_state in enumerate(
        model_state.require_training_states(operation_name)
    ):
        packed_mask = _compute_packed_mask(
            training_state, selection.tree_indices, Workers.from_thread_pool()
        )
        _limit_trees_per_row(packed_mask, max_trees)
        row_source = build_training_row_source(
            model_state, group_index, training_state.training_data
        )
        oob_groups.append(
            OutOfBagRows(
                replace(row_source, get_packed_mask=partial(slice_packed_mask, packed_mask)),
                training_state,
                packed_mask,
            )
        )
    return oob_groups


def build_oob_row_source(
    forest: GroupForest,
    features: Sequence[Feature],
    training_state: TrainingState,
    row_indices: Array,
    workers: Workers,
    max_trees: int | None = None,
) -> RowSource:
    """Return a row source masked to the first `max_trees` out-of-bag trees of each row.

    `row_indices` must be sorted, distinct indices into the training rows.
    """
    n_rows = training_state.training_data.table.n_rows
    tree_indices = np.arange(forest.trees.n_members)
    packed_mask = _compute_packed_mask(training_state, tree_indices, workers)
    if len(row_indices) < n_rows:
        tree_masks = (
            np.unpackbits(tree_bits, bitorder="little")[row_indices] for tree_bits in packed_mask
        )
        packed_mask = np.array(
            [np.packbits(tree_mask, bitorder="little") for tree_mask in tree_masks]
        )
    _limit_trees_per_row(packed_mask, max_trees)
    row_source = build_ranked_row_source(
        0, forest, features, training_state.training_data, row_indices
    )
    return replace(row_source, get_packed_mask=partial(slice_packed_mask, packed_mask))


def _limit_trees_per_row(packed_mask: Array, max_trees: int | None) -> None:
    if max_trees is not None and max_trees < len(packed_mask):
        tree_counts = np.zeros(8 * packed_mask.shape[1], np.int32)
        for tree_bits in packed_mask:
            tree_counts += np.unpackbits(tree_bits)
            tree_bits &= np.packbits(tree_counts <= max_trees)


def slice_packed_mask(packed_mask: Array, row_slice: slice) -> Array:
    return np.ascontiguousarray(packed_mask[:, row_slice.start // 8 : (row_slice.stop + 7) // 8])


def _compute_packed_mask(
    training_state: TrainingState, tree_indices: Array, workers: Workers
) -> Array:
    n_rows = training_state.training_data.table.n_rows
    packed_mask = np.empty((len(tree_indices), (n_rows + 7) // 8), np.uint8)

    def fill_mask(task: tuple[BagSampler, int, Array]) -> None:
        sampler, first_tree_index, selection_indices = task
        out = np.empty((len(selection_indices), packed_mask.shape[1]), np.uint8)
        fill_oob_mask(
            sampler,
            tree_indices[selection_indices] - first_tree_index,
            allocate_bag(sampler, n_rows),
            out,
        )
        packed_mask[selection_indices] = out

    tasks = []
    first_tree_index = 0
    max_trees_per_task = max(1, _BITS_PER_TASK // n_rows)
    for sampler, n_trees in training_state.runs:
        selection_indices = np.flatnonzero(
            (tree_indices >= first_tree_index) & (tree_indices < first_tree_index + n_trees)
        )
        tasks += [
            (sampler, first_tree_index, selection_indices[start:stop])
            for start, stop in split_range(len(selection_indices), max_trees_per_task)
        ]
        first_tree_index += n_trees
    estimated_seconds = _SECONDS_PER_BIT * n_rows * len(tree_indices)
    list(workers.map(fill_mask, tasks, estimated_seconds, "drawing bags"))
    return packed_mask


def compute_oob_mask(model_state: ModelState) -> Array:
    shape = (
        model_state.require_training_states("`oob_mask`")[0].training_data.n_input_rows,
        model_state.n_trees,
    )
    hint = "use `oob_error` or `oob_predict`, which do not materialize the mask"
    validate_cell_count("the mask", shape[0] * shape[1], hint, cell_bytes=1)
    mask = np.zeros(shape, np.bool_)
    for oob_rows in build_oob_rows(model_state, select_trees(model_state.n_trees), "`oob_mask`"):
        mask[oob_rows.row_source.row_indices] = oob_rows.unpack_mask(oob_rows.packed_mask).T
    return mask


def get_oob_hint(model_state: ModelState) -> str:
    if not model_state.settings.replace and model_state.settings.sample_fraction == 1:
        return "fit with `replace=True` or a lower `sample_fraction`"
    return "use more trees"
