"""The k nearest neighbors of each row, by proximity."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import polars as pl

from polars_bag.data.column_access import AnyFrame, select_columns
from polars_bag.data.groups import prepend_keys
from polars_bag.forest.proximity.group_leaves import GroupLeaves, iter_group_leaves
from polars_bag.forest.state import ModelState
from polars_bag.kernels.proximity.leaf_membership import LeafMembership
from polars_bag.kernels.proximity.neighbor_search import (
    BRANCHING_FACTOR,
    INDEX_LEVEL,
    STACK_ENTRY,
    NeighborIndex,
    SearchBuffers,
    find_nearest_rows,
    set_leaf_flags,
    unpack_heap_keys,
)
from polars_bag.kernels.tree.spans import expand_ranges
from polars_bag.runtime.checks import InputError, validate_cell_count
from polars_bag.runtime.interrupts import raise_if_interrupted
from polars_bag.runtime.parallel import Workers, get_stop_flag
from polars_bag.runtime.types import Array

NEIGHBOR_SCHEMA = {"row": pl.Int64(), "neighbor": pl.Int64(), "proximity": pl.Float64()}
_MAX_SMALL_LEAF_ROWS = 32
_SLOTS_PER_TREE = 16  # leaf flags per tree at index level 0
_SLOT_GROWTH_FACTOR = 4  # per index level
_SECONDS_PER_OPERATION = 1e-8
_PILOT_ROW_COUNT = 32
_PAIRS_PER_TASK = 1 << 20
_BYTES_PER_PAIR = 40
_MAX_COMPARISONS = 1e11  # about 30 minutes on one thread


class _NeighborChunk(NamedTuple):
    """The nearest neighbors of a chunk of rows."""

    row_indices: Array  # indices into the input frame
    neighbor_counts: Array
    heap_keys: Array  # concatenated over rows, descending within each row
    n_comparisons: int


def find_neighbors(
    model_state: ModelState, k: int, strict: bool, among: AnyFrame | None, frame: pl.DataFrame
) -> pl.DataFrame:
    """Return the neighbors of each row of `frame`: rows of `among`, or else its other rows."""
    neighbor_counts, group_indices = np.zeros((2, frame.height), np.int64)
    chunks = []
    n_pairs = 0
    for queries, candidates in _iter_group_pairs(model_state, frame, among, strict):
        group_indices[queries.row_indices] = queries.group_index
        for chunk in _iter_neighbor_chunks(
            queries, candidates, min(k, len(candidates.row_indices)), n_pairs
        ):
            neighbor_counts[chunk.row_indices] = chunk.neighbor_counts
            chunks.append(chunk)
            n_pairs += len(chunk.heap_keys)
    heap_keys = np.empty(n_pairs, np.int64)
    neighbor_starts = np.cumsum(neighbor_counts) - neighbor_counts
    while chunks:
        chunk = chunks.pop()
        heap_keys[expand_ranges(neighbor_starts[chunk.row_indices], chunk.neighbor_counts)[0]] = (
            chunk.heap_keys
        )
    row_indices = np.repeat(np.arange(frame.height), neighbor_counts)
    co_occurrence_counts, neighbor_indices = unpack_heap_keys(heap_keys)
    columns = (row_indices, neighbor_indices, co_occurrence_counts / model_state.n_trees)
    keys = model_state.take_keys(group_indices[row_indices])
    return prepend_keys(keys, 1, pl.DataFrame(dict(zip(NEIGHBOR_SCHEMA, columns, strict=True))))


def _iter_group_pairs(
    model_state: ModelState, frame: pl.DataFrame, among: AnyFrame | None, strict: bool
) -> Iterator[tuple[GroupLeaves, GroupLeaves]]:
    """Yield each group's query rows and candidate rows. Without `among` they are one object."""
    query_groups = iter_group_leaves(model_state, frame, strict)
    if among is None:
        return ((queries, queries) for queries in query_groups)
    if isinstance(among, pl.LazyFrame):
        among = select_columns(among, model_state.input_names).collect()
    # Candidates in an unknown group are never compared, so they are not an error.
    candidates_by_group = {
        candidates.group_index: candidates
        for candidates in iter_group_leaves(model_state, among, strict=False)
    }
    return (
        (queries, candidates_by_group[queries.group_index])
        for queries in query_groups
        if queries.group_index in candidates_by_group
    )


def _iter_neighbor_chunks(
    queries: GroupLeaves, candidates: GroupLeaves, k: int, n_previous_pairs: int
) -> Iterator[_NeighborChunk]:
    """Yield the `k` nearest neighbors in chunks. The size limit includes `n_previous_pairs`."""
    leaf_membership = candidates.build_membership()
    n_trees, n_rows = queries.leaves_by_tree.shape
    neighbor_index = _build_index(candidates, leaf_membership)
    is_self_search = queries is candidates
    query_leaves = (
        leaf_membership.leaves if is_self_search else candidates.translate_leaves(queries)
    )

    def search_rows(query_slice: slice) -> _NeighborChunk:
        heap_size = k + 1
        row_indices = queries.row_indices[query_slice]
        row_leaves = np.ascontiguousarray(query_leaves[query_slice])
        if k > n_trees:  # `k` may far exceed the number of rows in these rows' leaves
            heap_size = min(
                heap_size,
                (leaf_membership.starts[row_leaves + 1] - leaf_membership.starts[row_leaves])
                .sum(axis=1)
                .max()
                + 1,
            )
        stack = np.empty(BRANCHING_FACTOR * len(neighbor_index.levels), STACK_ENTRY)
        buffers = SearchBuffers(
            candidates.allocate_co_occurrences(), np.empty(n_trees, np.uint32), stack
        )
        heaps = np.zeros((len(row_indices), heap_size), np.int64)
        with get_stop_flag() as stop_flag:
            comparison_count = find_nearest_rows(
                leaf_membership, neighbor_index, row_leaves, buffers, heaps, stop_flag
            )
        # Drop the extra result: the row itself if it is in the heap, or else the lowest key.
        if is_self_search:
            heaps[unpack_heap_keys(heaps)[1] == row_indices[:, None]] = 0
        heaps = np.sort(heaps, axis=1)[:, :0:-1]
        return _NeighborChunk(
            row_indices, np.count_nonzero(heaps, axis=1), heaps[heaps != 0], comparison_count
        )

    pilot_chunk = search_rows(slice(0, n_rows, n_rows // _PILOT_ROW_COUNT + 1))
    n_pairs = pilot_chunk.neighbor_counts.mean() * n_rows
    n_comparisons = pilot_chunk.n_comparisons / len(pilot_chunk.row_indices) * n_rows
    validate_cell_count(
        "the neighbor pairs", n_previous_pairs + n_pairs, "decrease `k`", _BYTES_PER_PAIR
    )
    if n_comparisons > _MAX_COMPARISONS:
        raise InputError(
            f"`neighbors` would compare about {n_comparisons:.0e} pairs of rows, which exceeds the "
            f"limit of {_MAX_COMPARISONS:.0e}; take a sample of the rows"
        )
    row_ranges = queries.split_row_ranges(
        max_rows=_PAIRS_PER_TASK // max(pilot_chunk.neighbor_counts.max(), 1) + 1
    )
    estimated_seconds = _SECONDS_PER_OPERATION * (n_comparisons + n_pairs + n_rows * n_trees)
    return Workers.from_thread_pool().map(
        lambda row_range: search_rows(slice(*row_range)),
        row_ranges,
        estimated_seconds,
        "comparing rows",
    )


def _build_index(group_leaves: GroupLeaves, leaf_membership: LeafMembership) -> NeighborIndex:
    is_large_leaf = np.diff(leaf_membership.starts) > _MAX_SMALL_LEAF_ROWS
    leaf_slots = np.cumsum(is_large_leaf, dtype=np.uint32) * is_large_leaf
    n_large_leaves = int(is_large_leaf.sum())
    levels: list[tuple[int, int, int]] = []
    min_row_indices = []
    row_indices = group_leaves.row_indices
    n_nodes = 0
    n_bytes = 0
    while not levels or len(row_indices) > 1:
        target_slot_count = (
            _SLOTS_PER_TREE * len(group_leaves.leaves_by_tree) * _SLOT_GROWTH_FACTOR ** len(levels)
        )
        n_slots = 1 << min(target_slot_count, n_large_leaves).bit_length()
        levels.append((n_nodes, n_bytes, n_slots))
        min_row_indices.append(
            np.pad(row_indices, (0, -len(row_indices) % BRANCHING_FACTOR), "edge").reshape(
                -1, BRANCHING_FACTOR
            )
        )
        row_indices = min_row_indices[-1].min(axis=1)
        n_nodes = n_nodes + len(row_indices)
        n_bytes = n_bytes + len(row_indices) * n_slots
    leaf_flags = np.zeros(n_bytes, np.uint8)
    neighbor_index = NeighborIndex(
        leaf_slots, np.array(levels, INDEX_LEVEL), leaf_flags, np.concatenate(min_row_indices)
    )
    for start, stop in group_leaves.split_row_ranges() if n_large_leaves else ():
        raise_if_interrupted()
        for level in range(len(levels)):
            set_leaf_flags(leaf_membership.leaves[start:stop], start, level, neighbor_index)
    return neighbor_index
