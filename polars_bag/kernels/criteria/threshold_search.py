"""Sort-free threshold search on one ordered column, shared by the split criteria.

Rows whose rank is below the threshold go left. With few rows or few thresholds, ranks are compared
directly with a vector of thresholds. Otherwise rows are accumulated in a histogram of ranks.
"""

from typing import Any

import numpy as np

from polars_bag.kernels.compiler.decorators import inline_kernel, to_int64
from polars_bag.kernels.compiler.simd import (
    SIMD_WIDTH,
    SimdVector,
    broadcast_scalar,
    compute_prefix_sum,
    get_active_mask,
    get_lane_indices,
    load_vector,
    mark_unlikely,
    reduce_max,
    reduce_min,
    reduce_sum,
    select_lanes,
    select_min,
    store_vector,
)
from polars_bag.kernels.criteria.interface import NO_GAIN, ChildOrder, ThresholdRange
from polars_bag.kernels.tree.layout import NO_RANK
from polars_bag.runtime.types import Array

# The best gain so far in each lane, and its threshold.
BestThresholds = tuple[SimdVector, SimdVector]


@inline_kernel
def initialize_best_thresholds() -> BestThresholds:
    return broadcast_scalar(NO_GAIN, np.float32), broadcast_scalar(NO_RANK, np.int32)


@inline_kernel
def update_best_thresholds(
    best_thresholds: BestThresholds, gains: SimdVector, thresholds: SimdVector
) -> BestThresholds:
    is_better = gains > best_thresholds[0]
    return select_lanes(is_better, gains, best_thresholds[0]), select_lanes(
        is_better, thresholds, best_thresholds[1]
    )


@inline_kernel
def reject_misordered_splits(
    gains: SimdVector, left_residuals: SimdVector, thresholds: SimdVector, order: ChildOrder
) -> SimdVector:
    """Return `gains`, with NO_GAIN at the `thresholds` whose children violate `order`.

    `left_residuals` have the sign of the left child's mean minus the node's.
    """
    if mark_unlikely(order.direction != 0):
        is_misordered = (left_residuals * order.direction > 0) & (thresholds >= order.min_threshold)
        return select_lanes(is_misordered, broadcast_scalar(NO_GAIN, np.float32), gains)
    return gains


@inline_kernel
def reduce_best_thresholds(best_thresholds: BestThresholds) -> tuple[float, int]:
    gain = reduce_max(best_thresholds[0])
    return np.float64(gain), to_int64(
        reduce_min(select_lanes(best_thresholds[0] == gain, best_thresholds[1], NO_RANK))
    )


@inline_kernel
def count_thresholds(threshold_range: ThresholdRange) -> int:
    return (
        (threshold_range.max_threshold - threshold_range.min_threshold) >> threshold_range.shift
    ) + 1


@inline_kernel
def is_comparison_faster(n_rows: int, n_thresholds: int, n_runs: int) -> bool:
    """Return whether direct comparison takes fewer estimated CPU cycles than a histogram."""
    comparison_cost = (
        (min(n_rows, n_thresholds) + SIMD_WIDTH - 1) // SIMD_WIDTH * (n_rows + 8 * n_runs)
    )
    return comparison_cost <= 2 * n_rows + n_runs * (n_thresholds + 16)


@inline_kernel
def get_threshold_vector(threshold_range: ThresholdRange, start: int) -> SimdVector:
    """Return the thresholds from index `start` of `threshold_range`, with 0 in inactive lanes."""
    thresholds = (
        (get_lane_indices() + start) << threshold_range.shift
    ) + threshold_range.min_threshold
    return select_lanes(get_active_mask(start, count_thresholds(threshold_range)), thresholds, 0)


@inline_kernel
def get_comparison_thresholds(
    n_rows: int, ranks: Array, threshold_range: ThresholdRange, start: int
) -> SimdVector:
    """Return the vector of thresholds at `start`.

    They come from `ranks` if `n_rows` is below the threshold count, else from `threshold_range`.
    """
    if n_rows < count_thresholds(threshold_range):
        return select_lanes(
            get_active_mask(start, n_rows),
            select_min(load_vector(ranks, start), threshold_range.max_threshold),
            0,
        )
    return get_threshold_vector(threshold_range, start)


@inline_kernel
def assign_bins(
    ranks: Array, n_rows: int, threshold_range: ThresholdRange, n_thresholds: int, bins: Array
) -> None:
    """Write each row's bin to `bins`: `SIMD_WIDTH + k`, if threshold k is the first above its rank.

    Rows below or above all thresholds are distributed over SIMD_WIDTH bins at either end. They are
    often the majority (zeros, for example), and additions to one bin would form a dependency chain.
    """
    for start in range(0, n_rows, SIMD_WIDTH):
        bin_indices = (
            (load_vector(ranks, start) - threshold_range.min_threshold) >> threshold_range.shift
        ) + 1
        clamped_indices = select_lanes(
            bin_indices < n_thresholds,
            bin_indices,
            get_lane_indices() + (n_thresholds + SIMD_WIDTH),
        )
        store_vector(
            bins,
            start,
            select_lanes(bin_indices > 0, clamped_indices + SIMD_WIDTH, get_lane_indices()),
        )


@inline_kernel
def fill_bins(
    histogram: Array, bins: Array, values: Array, start: int, stop: int, n_thresholds: int
) -> Any:
    """Add `values[start:stop]` to the all-zero `histogram`; return the sum below all thresholds."""
    for i in range(np.uint64(start), np.uint64(stop)):
        histogram[np.uint32(bins[i])] += values[i]
    return clear_outer_bins(histogram, n_thresholds)


@inline_kernel
def clear_outer_bins(histogram: Array, n_thresholds: int) -> Any:
    """Zero the underflow and overflow bins of `histogram`, and return the underflow total."""
    underflow_total = reduce_sum(load_vector(histogram, 0))
    store_vector(histogram, 0, 0)
    store_vector(histogram, n_thresholds + 2 * SIMD_WIDTH, 0)
    return underflow_total


@inline_kernel
def scan_and_clear_bins(histogram: Array, start: int, carry: Any) -> tuple[SimdVector, Any]:
    """Return the sums below the thresholds at `start`, and the new `carry`.

    `carry` is the sum of all earlier bins. The bins that are read are reset to zero.
    """
    prefix_sums = compute_prefix_sum(load_vector(histogram, SIMD_WIDTH + start))
    store_vector(histogram, SIMD_WIDTH + start, 0)
    return prefix_sums + carry, carry + prefix_sums[SIMD_WIDTH - 1]
