"""Selection of a node's best split among a random sample of columns."""

from typing import NamedTuple

import numpy as np

from polars_bag.kernels.compiler.decorators import inline_kernel, to_int64
from polars_bag.kernels.compiler.simd import (
    SIMD_WIDTH,
    broadcast_scalar,
    cast_vector,
    get_active_mask,
    load_vector,
    reduce_max,
    reduce_min,
    select_lanes,
    select_max,
    select_min,
    store_vector,
)
from polars_bag.kernels.criteria.category_search import rerank_categories
from polars_bag.kernels.criteria.interface import (
    MISSING_RIGHT_FLAG,
    NO_GAIN,
    ChildOrder,
    NodeStatistics,
    Splitter,
    ThresholdRange,
)
from polars_bag.kernels.data.ranks import gather_ranks
from polars_bag.kernels.numerics.random import draw_integer, draw_uniform
from polars_bag.kernels.tree.layout import MISSING, NO_RANK, RankedTable
from polars_bag.runtime.types import Array

_MAX_EXACT_ROWS = 32  # a node up to this size is never searched coarse-to-fine
_MAX_COARSE_THRESHOLDS = 256
_MISSING_RIGHT_RANK = NO_RANK // 2
NO_COLUMN = -1
# Within one period, a calendar component splits a trend as well as its date column does, but it
# maps later dates to the start of the period. Its gain must exceed the date's by this factor.
_COMPONENT_MARGIN = 1.1
_MIN_TREND_FRACTION = 0.02  # minimum gain of a trend above noise, as a fraction of node impurity
_TREND_NOISE_GAIN_BOUND = (
    8  # typical upper bound on the gain from noise, in units of impurity per row
)
_MAX_UNPENALIZED_CATEGORIES = 3  # up to this count, overfitting is at most a numeric column's
_NOISE_GAIN_BOUND = 16  # likely maximum gain of a numeric noise column, in per-row impurities
_STRONG_GAIN_FRACTION = 0.1  # fraction of the node's impurity


class SplitBuffers(NamedTuple):
    """Buffers for the split search. One half of each double buffer holds the best column so far."""

    columns: Array  # a permutation, shuffled incrementally as columns are sampled
    constant_end_offsets: Array  # per column: it is constant in pending nodes below this row offset
    ranks: Array  # double buffer: the column's rank for each row of the node
    category_order: Array  # double buffer: the node's categories in sorted order
    sorted_indices: Array  # index of each category in `category_order`


class NodeSplit(NamedTuple):
    gain: float
    column_index: int
    buffer_index: int  # the half of each double buffer in `SplitBuffers` that holds this split
    threshold: int
    n_categories: int  # number of categories present in the node; 0 for an ordered column
    shift: int  # log2 of the threshold stride; positive until refined
    has_missing: bool
    missing_goes_right: bool


@inline_kernel
def find_adjacent_ranks(ranks: Array, n_rows: int, threshold: int) -> tuple[int, int]:
    """Return the highest of `ranks[:n_rows]` below `threshold`, and the lowest at or above it."""
    lower_ranks = broadcast_scalar(MISSING, np.int32)
    upper_ranks = broadcast_scalar(NO_RANK, np.int32)
    for start in range(0, n_rows, SIMD_WIDTH):
        rank_vector = select_lanes(
            get_active_mask(start, n_rows), load_vector(ranks, start), MISSING
        )
        lower_ranks = select_max(
            lower_ranks, select_lanes(rank_vector < threshold, rank_vector, MISSING)
        )
        upper_ranks = select_min(
            upper_ranks, select_lanes(rank_vector >= threshold, rank_vector, NO_RANK)
        )
    return to_int64(reduce_max(lower_ranks)), to_int64(reduce_min(upper_ranks))


@inline_kernel
def _find_child_order(ranks: Array, n_rows: int, direction: int, has_missing: bool) -> ChildOrder:
    if direction == 0 or not has_missing:
        return ChildOrder(direction, 0)
    return ChildOrder(direction, find_adjacent_ranks(ranks, n_rows, to_int64(1))[1] + 1)


@inline_kernel
def _rerank_missing_values(ranks: Array, n_rows: int, goes_right: bool) -> None:
    old_rank, new_rank = (
        (MISSING, _MISSING_RIGHT_RANK) if goes_right else (_MISSING_RIGHT_RANK, MISSING)
    )
    for start in range(0, n_rows, SIMD_WIDTH):
        rank_vector = load_vector(ranks, start)
        store_vector(
            ranks,
            start,
            rank_vector + (cast_vector(rank_vector == old_rank, np.int32) & (new_rank - old_rank)),
        )


@inline_kernel
def _compute_coarse_shift(node: NodeStatistics, first_threshold: int, last_threshold: int) -> int:
    shift = 0
    if node.n_rows > _MAX_EXACT_ROWS:
        while (last_threshold - first_threshold) >> shift >= min(
            _MAX_COARSE_THRESHOLDS, max(node.n_rows >> 2, 2 * SIMD_WIDTH)
        ):
            shift += 1
    return shift


@inline_kernel
def _find_ordered_split(
    splitter: Splitter,
    node: NodeStatistics,
    ranks: Array,
    buffer_index: int,
    column_index: int,
    is_exact: bool,
    min_rank: int,
    max_rank: int,
    random_fraction: float,
    n_random_thresholds: int,
    direction: int,
) -> NodeSplit:
    """Return the best split of the ordered column `column_index`.

    If `random_fraction` is in [0, 1), evaluate at most `n_random_thresholds` evenly spaced ranks,
    offset by that fraction of their spacing. If it is negative, search the whole range: every
    threshold if `is_exact`, and otherwise a grid that `_finalize_split` refines.
    """
    has_missing = min_rank == MISSING
    # With missing values on the left, the first threshold separates them from all other values.
    first_threshold = (
        find_adjacent_ranks(ranks, node.n_rows, to_int64(1))[1] if has_missing else min_rank + 1
    )
    shift = to_int64(0)
    if random_fraction < 0:
        shift = 0 if is_exact else _compute_coarse_shift(node, first_threshold, max_rank)
    elif n_random_thresholds == 1:
        first_threshold += int(random_fraction * (max_rank + 1 - first_threshold))
        max_rank = first_threshold
    else:
        while (max_rank - first_threshold) >> shift >= n_random_thresholds:
            shift += 1
        first_threshold += int(random_fraction * (1 << shift))
    order = _find_child_order(ranks, node.n_rows, direction, has_missing)
    threshold_range = ThresholdRange(first_threshold, max_rank, shift, has_missing, order)
    best_split = NodeSplit(NO_GAIN, column_index, buffer_index, 0, 0, 0, has_missing, False)
    is_missing_reranked = False
    while True:
        gain, encoded_threshold = splitter.find_best_threshold(node, ranks, threshold_range)
        if gain > best_split.gain:
            threshold = encoded_threshold % MISSING_RIGHT_FLAG
            missing_goes_right = is_missing_reranked or encoded_threshold >= MISSING_RIGHT_FLAG
            best_split = NodeSplit(
                gain,
                column_index,
                buffer_index,
                threshold,
                0,
                threshold_range.shift if random_fraction < 0 else 0,
                has_missing,
                missing_goes_right,
            )
        # `min_leaf_size` or `order` may allow only thresholds that the coarse grid skips.
        if gain == NO_GAIN and threshold_range.shift and random_fraction < 0:
            threshold_range = ThresholdRange(first_threshold, max_rank, 0, has_missing, order)
        elif has_missing and not node.searches_missing_right and not is_missing_reranked:
            # This criterion needs a second search, with the missing values on the right.
            is_missing_reranked = True
            _rerank_missing_values(ranks, node.n_rows, is_missing_reranked)
        else:
            return best_split


@inline_kernel
def _penalize_gain(node: NodeStatistics, n_categories: int, gain: float) -> float:
    """Return the `gain` of a categorical split, penalized for comparison with other columns.

    Each uninformative category adds about `node.impurity / node.n_rows` to the gain. A significant
    but weak gain is also penalized: that split halves the rows, and descendants can still use it.
    """
    if n_categories <= _MAX_UNPENALIZED_CATEGORIES:
        return gain
    impurity_per_row = node.impurity / node.n_rows
    gain -= (n_categories - _MAX_UNPENALIZED_CATEGORIES) * impurity_per_row
    excess_gain = gain - _NOISE_GAIN_BOUND * impurity_per_row
    strong_gain = _STRONG_GAIN_FRACTION * node.impurity
    return (
        gain - excess_gain * (1 - excess_gain / strong_gain)
        if 0 < excess_gain < strong_gain
        else gain
    )


@inline_kernel
def _finalize_split(
    splitter: Splitter,
    node: NodeStatistics,
    buffers: SplitBuffers,
    split: NodeSplit,
    direction: int,
) -> int:
    """Return the exact threshold of `split`, such that `ranks >= threshold` is the right child.

    This updates `buffers.ranks` for categories and missing values, and refines a coarse threshold.
    """
    ranks = buffers.ranks[split.buffer_index]
    if split.n_categories:
        category_order = buffers.category_order[split.buffer_index][: split.n_categories]
        rerank_categories(ranks, node.n_rows, category_order, buffers.sorted_indices, ranks)
    if split.has_missing:
        _rerank_missing_values(ranks, node.n_rows, split.missing_goes_right)
    if split.shift == 0:
        return split.threshold
    search_radius = (1 << split.shift) - 1
    max_rank = find_adjacent_ranks(ranks, node.n_rows, to_int64(_MISSING_RIGHT_RANK))[0]
    threshold_range = ThresholdRange(
        max(split.threshold - search_radius, 1),
        min(split.threshold + search_radius, max_rank),
        0,
        False,
        _find_child_order(ranks, node.n_rows, direction, split.has_missing),
    )
    gain, threshold = splitter.find_best_threshold(node, ranks, threshold_range)
    # Float sums over other bins can reverse the order of children with nearly equal means.
    return threshold if gain > NO_GAIN else split.threshold


@inline_kernel
def _is_trend(node: NodeStatistics, date_gain: float) -> bool:
    fraction = min(_MIN_TREND_FRACTION + _TREND_NOISE_GAIN_BOUND / node.n_rows, 0.5)
    return date_gain > fraction * node.impurity


@inline_kernel
def find_best_split(
    table: RankedTable,
    row_indices: Array,
    row_offset: int,
    splitter: Splitter,
    node: NodeStatistics,
    date_columns: Array,
    directions: Array,
    max_features: int,
    max_exact_values: int,
    n_random_thresholds: int,
    rng: Array,
    buffers: SplitBuffers,
) -> tuple[NodeSplit, int]:
    """Return the best split of `node`, whose rows start at `row_offset`, and its final threshold.

    When a calendar component is sampled, its date column is searched first, only to compare gains.
    """
    best_split = NodeSplit(NO_GAIN, 0, 0, 0, 0, 0, False, False)
    column_indices = buffers.columns
    n_sampled_columns = 0
    pending_component = searched_date_column = NO_COLUMN
    date_gain = NO_GAIN
    while True:
        if pending_component != NO_COLUMN:
            column_index = np.uint32(pending_component)
        elif n_sampled_columns == len(column_indices) or (
            n_sampled_columns >= max_features and best_split.gain > NO_GAIN
        ):
            break
        else:
            swap_index = np.uint64(
                n_sampled_columns + draw_integer(rng, len(column_indices) - n_sampled_columns)
            )
            column_index = column_indices[swap_index]
            column_indices[swap_index] = column_indices[n_sampled_columns]
            column_indices[n_sampled_columns] = column_index
            n_sampled_columns += 1
        date_column = date_columns[column_index]
        pending_component = NO_COLUMN
        if date_column != NO_COLUMN and (
            date_column != searched_date_column or column_index == date_column
        ):
            pending_component = to_int64(column_index) if column_index != date_column else NO_COLUMN
            column_index = np.uint32(date_column)
            searched_date_column = date_column
            date_gain = NO_GAIN
        if row_offset < buffers.constant_end_offsets[column_index]:
            continue
        buffer_index = 1 - best_split.buffer_index
        column = table.columns[column_index]
        ranks = buffers.ranks[buffer_index]
        min_rank, max_rank = gather_ranks(table, column, row_indices, node.n_rows, ranks)
        if min_rank == max_rank:
            # Nodes are grown in preorder, so later nodes that start in this range are descendants.
            buffers.constant_end_offsets[column_index] = row_offset + node.n_rows
            continue
        if column.n_categories:
            gain, n_left, n_categories = splitter.find_best_subset(
                node, ranks, min_rank, max_rank, buffers.category_order[buffer_index]
            )
            gain = _penalize_gain(node, n_categories, gain)
            split = NodeSplit(
                gain, to_int64(column_index), buffer_index, n_left, n_categories, 0, False, False
            )
        else:
            # Random thresholds would invalidate the comparison of a date with its components.
            random_fraction = (
                draw_uniform(rng) if n_random_thresholds and date_column == NO_COLUMN else -1.0
            )
            split = _find_ordered_split(
                splitter,
                node,
                ranks,
                buffer_index,
                to_int64(column_index),
                column.n_values <= max_exact_values,
                min_rank,
                max_rank,
                random_fraction,
                n_random_thresholds,
                directions[column_index],
            )
        if column_index == date_column:
            date_gain = split.gain if _is_trend(node, split.gain) else NO_GAIN
            if pending_component != NO_COLUMN:
                continue
        elif date_column != NO_COLUMN and split.gain <= _COMPONENT_MARGIN * date_gain:
            continue
        if split.gain > best_split.gain:
            best_split = split
    return best_split, _finalize_split(
        splitter, node, buffers, best_split, directions[best_split.column_index]
    )
