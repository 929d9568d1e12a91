"""Packed nodes and quantized keys, which reduce one traversal step to one addition.

A value's *quantized key* is a uint32: its category code, or its bucket among 2**31 that span the
column's thresholds. A *packed node* is a uint64 that stores, from the most significant bits down:

- its *key source*, which selects the array of quantized keys to read;
- the index of its left child;
- for an ordered split, 2**32 minus its quantized threshold, so that adding a key carries into the
  child index if the row goes right; for a categorical split, the bit offset of its bitset or short
  list; for a leaf, 1 + its class index or its index in `PackedNodes.means`.

A *slot* is a column index + 1. Slot 0 is a constant column, which leaves read.

A sum whose low 32 bits are 0 is *undecided*: the value and the threshold are in the same bucket, or
the node cannot be packed. The traversal then reads the full node and value, so packing never
changes a prediction.
"""

from typing import Any, NamedTuple

import numpy as np

from polars_bag.kernels.compiler.decorators import inline_kernel, kernel, to_int64
from polars_bag.kernels.numerics.reproducible_sums import get_exponent
from polars_bag.kernels.prediction.category_lists import (
    HEADER_WORDS,
    SCAN_WORDS,
    is_short_list,
    write_short_list,
)
from polars_bag.kernels.tree.category_sets import count_bitset_words, write_bitset
from polars_bag.kernels.tree.layout import (
    BITSET,
    LEAF,
    MISSING,
    ORDERED,
    SORTED_LIST,
    Trees,
    encode_key,
    unpack_pair,
)
from polars_bag.kernels.tree.leaves import decode_leaf_mean, decode_pure_class, is_pure_leaf
from polars_bag.runtime.memory import allocate_scratch
from polars_bag.runtime.types import Array

# A key source is `SOURCES_PER_SLOT * slot` plus these flags. Only leaves have key source 0.
IS_SET = 1
MISSING_RIGHT = 2
IS_SHORT_LIST = IS_SET + MISSING_RIGHT  # reads slot 0's key, so the sum is the list's bit offset
SOURCES_PER_SLOT = 4

CHILD_SHIFT = np.uint64(32)
# Quantized keys of missing values. Every row of slot 0 has `_MIN_KEY`.
_MIN_KEY = 1
_MAX_KEY = 2**32 - 1
_MAX_BUCKET = 2**31 - 3
_THRESHOLD_BITS = 30

QUANTIZATION_SCALE = np.dtype(
    [("min_key", "u8"), ("max_key", "u8"), ("shift", "u8"), ("n_categories", "i8")]
)


class PackedNodes(NamedTuple):
    nodes: Array  # same order as `Trees.nodes`
    sets: Array  # `Trees.sets`, then bitsets for the long category lists, then the short lists
    short_list_offset: int  # word offset of the short lists in `sets`; `len(sets)` if none
    means: Array  # regression leaf values, stored contiguously to avoid cache misses on full nodes
    scales: Array  # per slot: the threshold range, and the right shift from key to bucket
    source_shift: np.uint64


@inline_kernel
def _compute_bucket(key: np.uint64, min_key: np.uint64, shift: np.uint64) -> int:
    return min(max(to_int64(key >> shift) - to_int64(min_key >> shift) + 1, 0), _MAX_BUCKET)


@inline_kernel
def _quantize_threshold(threshold: np.uint64, scale: Any) -> int:
    """Quantize `threshold`. The result is odd, like the keys, unless it is at a bucket boundary."""
    is_inside_bucket = threshold > 1 and threshold >> scale.shift << scale.shift != threshold
    return 2 * _compute_bucket(threshold, scale.min_key, scale.shift) + 2 + int(is_inside_bucket)


@inline_kernel
def _pack_node(node: Any, scale: Any, payload_offset: int, source_shift: np.uint64) -> np.uint64:
    """Return `node` as a packed node.

    `payload_offset` is its bit offset in `sets` or its index in `means`; negative if it has none.
    """
    key_source = SOURCES_PER_SLOT * to_int64(node.column_slot)
    child_bits = np.uint64(node.left) << CHILD_SHIFT
    is_packable = (child_bits + (np.uint64(1) << CHILD_SHIFT)) >> source_shift == 0
    if is_packable and node.kind == LEAF:
        low_bits = (
            decode_pure_class(node) + 1
            if is_pure_leaf(node)
            else (payload_offset + 1) * int(payload_offset + 1 < 2**31)
        )
    elif is_packable and node.kind == ORDERED:
        key_source += MISSING_RIGHT * node.default_right
        low_bits = 2**32 - _quantize_threshold(node.payload, scale)
    elif is_packable and 0 <= payload_offset < 2**32 - 32 * count_bitset_words(scale.n_categories):
        key_source += IS_SHORT_LIST if is_short_list(node, scale.n_categories) else IS_SET
        low_bits = payload_offset
    else:  # unpackable: adding slot 0's key gives an undecided sum; key source 0 marks a leaf
        key_source = MISSING_RIGHT * (node.kind != LEAF)
        child_bits = np.uint64(0)
        low_bits = 2**32 - _MIN_KEY
    return np.uint64(key_source) << source_shift | child_bits | np.uint64(low_bits)


@kernel
def _compute_scales_and_sizes(nodes: Array, scales: Array) -> tuple[int, int]:
    """Fill `scales`, and return the word counts of the long and the short category lists."""
    long_list_words = short_list_words = 0
    for node_index in range(len(nodes)):
        node = nodes[node_index]
        scale = scales[node.column_slot]
        if node.payload > 1:  # a threshold of 1 only separates missing from non-missing values
            scale.min_key, scale.max_key = (
                min(scale.min_key, node.payload),
                max(scale.max_key, node.payload),
            )
        if is_short_list(node, scale.n_categories):
            short_list_words += HEADER_WORDS + unpack_pair(node.payload)[0]
        elif node.kind == SORTED_LIST:
            long_list_words += count_bitset_words(scale.n_categories)
    for slot in range(len(scales)):
        scale = scales[slot]
        scale.shift = max(
            get_exponent(float(scale.max_key - scale.min_key)) + 1 - _THRESHOLD_BITS, 2
        )
    return long_list_words, short_list_words


@kernel
def _fill_packed_nodes(trees: Trees, packed_nodes: PackedNodes) -> None:
    bitset_end = len(trees.sets)
    short_list_end = packed_nodes.short_list_offset
    n_means = 0
    for tree_index in range(len(trees.starts) - 1):
        root_index = trees.starts[tree_index, 0]
        word_offset = trees.starts[tree_index, 1]
        for node_index in range(root_index, trees.starts[tree_index + 1, 0]):
            node = trees.nodes[node_index]
            scale = packed_nodes.scales[node.column_slot]
            payload_offset = (
                32 * word_offset + to_int64(node.payload) if node.kind == BITSET else -1
            )
            if node.kind == SORTED_LIST:
                length, start = unpack_pair(node.payload)
                members = trees.sets[word_offset + start : word_offset + start + length]
                if is_short_list(node, scale.n_categories):
                    payload_offset = 32 * short_list_end - _MIN_KEY
                    short_list_end = write_short_list(
                        node, members, packed_nodes.sets, short_list_end
                    )
                else:
                    payload_offset = 32 * bitset_end
                    bitset_end = write_bitset(
                        members,
                        node.default_right,
                        scale.n_categories,
                        packed_nodes.sets,
                        bitset_end,
                    )
            if len(packed_nodes.means):
                # The next leaf overwrites the value written for a split node.
                packed_nodes.means[n_means] = decode_leaf_mean(node)
                payload_offset = n_means if node.kind == LEAF else payload_offset
                n_means += int(node.kind == LEAF)
            packed_nodes.nodes[node_index] = _pack_node(
                node, scale, payload_offset, packed_nodes.source_shift
            )


def pack_trees(trees: Trees, category_counts: Array, has_means: bool) -> PackedNodes:
    scales = np.zeros(len(category_counts) + 1, QUANTIZATION_SCALE)
    scales["min_key"] = np.iinfo(np.uint64).max
    scales["n_categories"][1:] = category_counts
    long_list_words, short_list_words = _compute_scales_and_sizes(trees.nodes, scales)
    short_list_offset = len(trees.sets) + long_list_words
    padding = SCAN_WORDS if short_list_words else 0
    sets = allocate_scratch(short_list_offset + short_list_words + padding, dtype=np.uint32)
    sets[: len(trees.sets)] = trees.sets
    source_shift = np.uint64(64 - (SOURCES_PER_SLOT * len(scales) - 1).bit_length())
    means = allocate_scratch(
        (len(trees.nodes) + len(trees.starts) - 1) // 2 * has_means, dtype=np.float64
    )
    nodes = allocate_scratch(len(trees.nodes), dtype=np.uint64)
    packed_nodes = PackedNodes(nodes, sets, short_list_offset, means, scales, source_shift)
    _fill_packed_nodes(trees, packed_nodes)
    return packed_nodes


@inline_kernel
def unpack_leaf_payload(packed_node: np.uint64) -> int:
    """Return a leaf's class index or index in `means`; negative if the full node must be read."""
    return to_int64(np.int32(packed_node)) - 1


@inline_kernel
def to_category_key(value: float) -> np.uint64:
    return np.uint64(to_int64(value) if value > 0 else MISSING)


@inline_kernel
def write_quantized_keys(
    values: Array, packed_nodes: PackedNodes, slot: int, keys: Array, key_source_starts: Array
) -> None:
    """Write the quantized keys of `slot` to `keys`, and their offsets to `key_source_starts`.

    If `values` has missing values, the second half of `keys` receives a copy that routes them to
    the right child.
    """
    scale = packed_nodes.scales[slot]
    half_length = len(keys) >> 1
    slot_offset = slot * (half_length // len(packed_nodes.scales))
    slot_keys = keys[slot_offset:]
    missing_right_keys = keys[slot_offset + half_length :]
    min_key = scale.min_key
    shift = scale.shift
    n_missing = 0
    if slot == 0:
        for row in range(len(values)):
            slot_keys[row] = _MIN_KEY
    elif scale.n_categories:
        for row in range(len(values)):
            slot_keys[row] = to_category_key(values[row])
    else:
        for row in range(len(values)):
            key = encode_key(values[row])
            slot_keys[row] = (
                _MIN_KEY if key == MISSING else 2 * _compute_bucket(key, min_key, shift) + 3
            )
            n_missing += int(key == MISSING)
    for row in range(len(values) if n_missing else 0):
        missing_right_keys[row] = _MAX_KEY if slot_keys[row] == _MIN_KEY else slot_keys[row]
    key_source = SOURCES_PER_SLOT * slot
    key_source_starts[key_source] = key_source_starts[key_source + IS_SET] = slot_offset
    key_source_starts[key_source + IS_SHORT_LIST] = 0
    key_source_starts[key_source + MISSING_RIGHT] = slot_offset + half_length * (n_missing > 0)
