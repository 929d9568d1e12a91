"""The split search of criteria whose gain is a score test statistic.

Each row has a *score* and a non-negative *information*. With S and I as their sums, the gain is
S_left² (1 / I_left + 1 / I_right). Each row also has two *counts*, and a child needs a minimum sum
of each. All four are int32 values, packed in pairs as in `quantization.py`.
"""

from typing import NamedTuple

import numpy as np

from polars_bag.kernels.compiler.decorators import inline_kernel, to_int64
from polars_bag.kernels.compiler.simd import (
    SIMD_WIDTH,
    SimdVector,
    broadcast_scalar,
    cast_vector,
    get_active_mask,
    get_lane_indices,
    load_vector,
    select_lanes,
    select_min,
)
from polars_bag.kernels.criteria import threshold_search
from polars_bag.kernels.criteria.interface import NO_GAIN, BufferSizes, ThresholdRange
from polars_bag.kernels.criteria.quantization import LOW_32_BITS, unpack_totals
from polars_bag.kernels.numerics.reproducible_sums import get_exponent
from polars_bag.kernels.numerics.sorting import sort_distinct_keys
from polars_bag.runtime.memory import allocate_scratch, allocate_zeros
from polars_bag.runtime.types import Array

QUANTIZED_TOTAL = 2.0**29  # bounds a node's absolute scores and information, so sums fit an int32


class PackedSums(NamedTuple):
    """Parallel int64 arrays."""

    moments: Array  # the score in the high 32 bits, and the information in the low ones
    counts: Array


class ScoreBuffers(NamedTuple):
    rows: PackedSums  # per row of the node
    bins: Array  # bin index of each row of the node
    histogram: PackedSums  # sums per bin or category; all zeros between uses
    prefix_sums: PackedSums  # cumulative sums over the sorted categories
    category_keys: Array  # row 0 holds the unsorted sort keys, and row 1 the sorted keys


class ScoreNode(NamedTuple):
    n_rows: int
    impurity: float
    searches_missing_right: bool
    moments: int
    counts: int
    min_counts: int  # of a child


def allocate_score_buffers(buffer_sizes: BufferSizes) -> ScoreBuffers:
    row_sums, histogram, prefix_sums = (
        PackedSums(allocate_zeros(length, np.int64), allocate_zeros(length, np.int64))
        for length in buffer_sizes
    )
    return ScoreBuffers(
        rows=row_sums,
        bins=allocate_scratch(buffer_sizes.n_rows, dtype=np.int32),
        histogram=histogram,
        prefix_sums=prefix_sums,
        category_keys=np.zeros((2, buffer_sizes.n_categories), np.int64),
    )


@inline_kernel
def pack_integers(high_word: int, low_word: int) -> int:
    return (to_int64(high_word) << 32) + to_int64(low_word)


@inline_kernel
def pack_moments(score: float, information: float) -> int:
    """Round and pack a row's values, which are scaled to `QUANTIZED_TOTAL`."""
    return pack_integers(to_int64(np.rint(score)), to_int64(np.rint(information)))


@inline_kernel
def build_unsplittable_node() -> ScoreNode:
    """Return a node of one row. Every column is constant in it, and so is not searched."""
    zero = to_int64(0)
    return ScoreNode(to_int64(1), 0.0, False, zero, zero, zero)


@inline_kernel
def summarize_rows(rows: PackedSums, n_rows: int, min_counts: int) -> ScoreNode:
    moments = counts = to_int64(0)
    sum_of_squares = 0.0
    for i in range(n_rows):
        moments += rows.moments[i]
        counts += rows.counts[i]
        sum_of_squares += np.float64(rows.moments[i] >> 32) ** 2
    information = moments & LOW_32_BITS
    is_splittable = (
        information > 0
        and counts >> 32 >= 2 * (min_counts >> 32)
        and counts & LOW_32_BITS >= 2 * (min_counts & LOW_32_BITS)
    )
    if not is_splittable:
        return build_unsplittable_node()
    impurity = n_rows * sum_of_squares / max(information, 1)
    return ScoreNode(n_rows, impurity, False, moments, counts, min_counts)


@inline_kernel
def _compute_gains(
    node: ScoreNode, left_moments: SimdVector, left_counts: SimdVector, is_active: SimdVector
) -> SimdVector:
    scores, information = unpack_totals(left_moments)
    high_counts, low_counts = unpack_totals(left_counts)
    total_information = node.moments & LOW_32_BITS
    right_information = broadcast_scalar(total_information, np.int32) - information
    right_high_counts = broadcast_scalar(node.counts >> 32, np.int32) - high_counts
    right_low_counts = broadcast_scalar(node.counts & LOW_32_BITS, np.int32) - low_counts
    is_valid = (
        is_active
        & (select_min(information, right_information) > 0)
        & (select_min(high_counts, right_high_counts) >= node.min_counts >> 32)
        & (select_min(low_counts, right_low_counts) >= node.min_counts & LOW_32_BITS)
    )
    left_information = cast_vector(information, np.float32)
    # The scores sum to 0 only before rounding, so they are centered again.
    deviations = cast_vector(scores, np.float32) - left_information * (
        (node.moments >> 32) / total_information
    )
    gains = (deviations * deviations * total_information) / (
        left_information * cast_vector(right_information, np.float32)
    )
    return select_lanes(is_valid, gains, NO_GAIN)


@inline_kernel
def find_best_threshold(
    buffers: ScoreBuffers, node: ScoreNode, ranks: Array, threshold_range: ThresholdRange
) -> tuple[float, int]:
    n_thresholds = threshold_search.count_thresholds(threshold_range)
    rows = buffers.rows
    best_thresholds = threshold_search.initialize_best_thresholds()
    # Vectors of 64-bit sums take twice the cycles that `is_comparison_faster` assumes.
    if threshold_search.is_comparison_faster(node.n_rows, 2 * n_thresholds, to_int64(1)):
        for start in range(0, min(node.n_rows, n_thresholds), SIMD_WIDTH):
            thresholds = threshold_search.get_comparison_thresholds(
                node.n_rows, ranks, threshold_range, start
            )
            moments = counts = broadcast_scalar(0, np.int64)
            for i in range(node.n_rows):
                is_below = thresholds > ranks[i]
                moments += select_lanes(is_below, broadcast_scalar(rows.moments[i], np.int64), 0)
                counts += select_lanes(is_below, broadcast_scalar(rows.counts[i], np.int64), 0)
            best_thresholds = threshold_search.update_best_thresholds(
                best_thresholds, _compute_gains(node, moments, counts, thresholds > 0), thresholds
            )
        return threshold_search.reduce_best_thresholds(best_thresholds)
    threshold_search.assign_bins(ranks, node.n_rows, threshold_range, n_thresholds, buffers.bins)
    histogram = buffers.histogram
    for i in range(node.n_rows):
        bin_index = np.uint32(buffers.bins[i])
        histogram.moments[bin_index] += rows.moments[i]
        histogram.counts[bin_index] += rows.counts[i]
    moment_carry = threshold_search.clear_outer_bins(histogram.moments, n_thresholds)
    count_carry = threshold_search.clear_outer_bins(histogram.counts, n_thresholds)
    for start in range(0, n_thresholds, SIMD_WIDTH):
        moments, moment_carry = threshold_search.scan_and_clear_bins(
            histogram.moments, start, moment_carry
        )
        counts, count_carry = threshold_search.scan_and_clear_bins(
            histogram.counts, start, count_carry
        )
        thresholds = threshold_search.get_threshold_vector(threshold_range, start)
        best_thresholds = threshold_search.update_best_thresholds(
            best_thresholds, _compute_gains(node, moments, counts, thresholds > 0), thresholds
        )
    return threshold_search.reduce_best_thresholds(best_thresholds)


@inline_kernel
def _sum_by_category(buffers: ScoreBuffers, n_rows: int, ranks: Array, categories: Array) -> int:
    """Add the rows to the histogram, write the distinct `ranks` to `categories`, and count them."""
    histogram = buffers.histogram
    n_categories = np.uint64(0)
    for i in range(n_rows):
        category = np.uint32(ranks[i])
        categories[n_categories] = category
        n_categories += np.uint64(histogram.counts[category] == 0)
        histogram.moments[category] += buffers.rows.moments[i]
        histogram.counts[category] += buffers.rows.counts[i]
    return to_int64(n_categories)


@inline_kernel
def _sort_categories(buffers: ScoreBuffers, categories: Array, max_rank: int) -> None:
    """Sort `categories` by score per information. The optimal subset is a prefix of that order."""
    keys = buffers.category_keys
    category_mask = (2 << get_exponent(float(max_rank))) - 1
    for i in range(len(categories)):
        moments = buffers.histogram.moments[categories[i]]
        ratio = (moments >> 32) / max(moments & LOW_32_BITS, 1)
        keys[0, i] = to_int64(ratio * 2.0**32) & ~category_mask | categories[i]
    sort_distinct_keys(keys[0], len(categories), keys[1])
    for i in range(len(categories)):
        categories[i] = keys[1, i] & category_mask


@inline_kernel
def find_best_subset(
    buffers: ScoreBuffers, node: ScoreNode, ranks: Array, max_rank: int, category_order: Array
) -> tuple[float, int, int]:
    n_categories = _sum_by_category(buffers, node.n_rows, ranks, category_order)
    _sort_categories(buffers, category_order[:n_categories], max_rank)
    histogram = buffers.histogram
    prefix_sums = buffers.prefix_sums
    for i in range(n_categories):
        category = category_order[i]
        prefix_sums.moments[i + 1] = prefix_sums.moments[i] + histogram.moments[category]
        prefix_sums.counts[i + 1] = prefix_sums.counts[i] + histogram.counts[category]
        histogram.moments[category] = histogram.counts[category] = 0
    best_thresholds = threshold_search.initialize_best_thresholds()
    for start in range(0, n_categories, SIMD_WIDTH):
        gains = _compute_gains(
            node,
            load_vector(prefix_sums.moments, start),
            load_vector(prefix_sums.counts, start),
            get_active_mask(start, n_categories),
        )
        best_thresholds = threshold_search.update_best_thresholds(
            best_thresholds, gains, get_lane_indices() + start
        )
    gain, n_left = threshold_search.reduce_best_thresholds(best_thresholds)
    return gain, n_left, n_categories
