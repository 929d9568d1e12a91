"""Slicing, concatenation and threshold updates of `Trees` arrays."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from polars_bag.data.exact_encoding import to_integer_array
from polars_bag.data.feature_schema import Feature
from polars_bag.kernels.tree.layout import MISSING_SPLIT, NODE, VOTE, Trees, encode_keys
from polars_bag.kernels.tree.members import concatenate_members
from polars_bag.runtime.parallel import split_range_evenly
from polars_bag.runtime.types import Array

_NODES_PER_BATCH = 1 << 16
_CAPACITY_MARGIN = 1.1


def slice_trees(trees: Trees, start: int, stop: int) -> Trees:
    """Return a view of the trees with indices in [start, stop), without `members`."""
    (node_start, word_start, vote_start), (node_end, word_end, vote_end) = trees.starts[
        [start, stop]
    ]
    return Trees(
        trees.nodes[node_start:node_end],
        trees.sizes[node_start:node_end],
        trees.sets[word_start : word_end + 1],
        trees.votes[vote_start:vote_end],
        trees.starts[start : stop + 1] - trees.starts[start],
    )


def iter_tree_batches(trees: Trees) -> Iterator[tuple[int, Trees]]:
    """Yield (first tree index, view) for batches of `trees`, to bound temporary memory."""
    for start, stop in split_range_evenly(
        len(trees.starts) - 1, len(trees.nodes) // _NODES_PER_BATCH + 1
    ):
        yield start, slice_trees(trees, start, stop)


def concatenate_trees(batches: Iterable[Trees], n_trees: int = 0) -> Trees:
    """Concatenate `batches` incrementally, resizing in place to avoid a second copy in memory.

    For an iterator, `n_trees` is the total that it yields, if known.
    """
    # Preallocate: a large allocation uses huge pages, and growing one holds the GIL to zero it.
    n_nodes = sum(len(batch.nodes) for batch in batches) if isinstance(batches, Sequence) else 0
    if n_trees:
        batches = iter(batches)
        first_batch = next(batches)
        nodes_per_tree = len(first_batch.nodes) / (len(first_batch.starts) - 1)
        n_nodes = int(_CAPACITY_MARGIN * nodes_per_tree * n_trees)
        batches = chain([first_batch], batches)
    output_arrays: list[Any] = [np.empty(n_nodes, NODE), np.empty(n_nodes, np.uint32)]
    output_arrays += [np.empty(0, np.uint32), np.empty(0, VOTE)]
    tree_starts = [np.zeros((1, 3), np.int64)]
    member_batches = []
    for batch in batches:
        member_batches.append(batch.members)
        end_offsets = tree_starts[-1][-1]
        for output_array, batch_array, offset_column in zip(
            output_arrays, batch[:4], (0, 0, 1, 2), strict=True
        ):
            start = end_offsets[offset_column]
            length = batch.starts[-1, offset_column]
            output_array.resize(max(start + length, len(output_array)), refcheck=False)
            # Copy as bytes, because NumPy copies records field by field.
            output_array[start : start + length].view(np.uint8)[:] = batch_array[:length].view(
                np.uint8
            )
        tree_starts.append(batch.starts[1:] + end_offsets)
    nodes, node_sizes, category_sets, votes = output_arrays
    for output_array in (nodes, node_sizes):
        output_array.resize(tree_starts[-1][-1, 0], refcheck=False)
    # One uint32 of padding, as in model files.
    category_sets.resize(len(category_sets) + 1, refcheck=False)
    return Trees(
        nodes,
        node_sizes,
        category_sets,
        votes,
        np.concatenate(tree_starts),
        concatenate_members(member_batches),
    )


def find_threshold_nodes(trees: Trees, column_index: int) -> Array:
    """Return the indices of the nodes that split `column_index` by threshold, not missingness."""
    return np.flatnonzero(
        (trees.nodes["column_slot"] == column_index + 1) & (trees.nodes["payload"] > MISSING_SPLIT)
    )


def finalize_exact_thresholds(
    features: Sequence[Feature], forests: Sequence[Trees]
) -> tuple[Feature, ...]:
    """Convert new splits on exactly encoded columns from rank pairs to midpoint thresholds.

    Modifies `forests` in place, and returns `features` with those thresholds as `exact_thresholds`.
    """
    updated_features = list(features)
    for j, feature in enumerate(features):
        if feature.exact_thresholds is not None:
            midpoints = []
            for trees in forests:
                rank_pairs = trees.nodes["payload"][find_threshold_nodes(trees, j)].astype(np.int64)
                lower_values = feature.exact_thresholds[(rank_pairs >> 32) - 1]
                upper_values = feature.exact_thresholds[(rank_pairs & 0xFFFFFFFF) - 1]
                midpoints.append((lower_values + upper_values) // 2)
            updated_features[j] = replace(
                feature, exact_thresholds=write_exact_thresholds(forests, j, midpoints)
            )
    return tuple(updated_features)


def write_exact_thresholds(
    forests: Sequence[Trees], column_index: int, thresholds: Sequence[Array]
) -> Array:
    """Encode each forest's `thresholds` in its threshold nodes for `column_index`.

    Thresholds are in half ticks, where a tick is the resolution of the column's dtype.
    Returns the sorted distinct thresholds, which are the column's `exact_thresholds`.
    """
    exact_thresholds = to_integer_array(np.unique(np.concatenate(thresholds)))
    for trees, forest_thresholds in zip(forests, thresholds, strict=True):
        trees.nodes["payload"][find_threshold_nodes(trees, column_index)] = encode_keys(
            np.searchsorted(exact_thresholds, forest_thresholds) + 1.0
        )
    return exact_thresholds
