"""Depth-first tree construction."""

from typing import Any, NamedTuple

import numpy as np

from polars_bag.kernels.compiler.compression import copy_selected_lanes
from polars_bag.kernels.compiler.decorators import inline_kernel, kernel, to_int64
from polars_bag.kernels.compiler.simd import (
    SIMD_WIDTH,
    broadcast_scalar,
    get_active_mask,
    load_vector,
    reduce_sum,
    select_lanes,
    store_vector,
)
from polars_bag.kernels.criteria.interface import (
    NO_GAIN,
    Criterion,
    NodeRows,
    NodeSummary,
    Splitter,
)
from polars_bag.kernels.numerics.deviations import sum_deviations
from polars_bag.kernels.training.bags import BagBuffers, BagSampler, draw_bag
from polars_bag.kernels.training.monotone import OrderedLeaves, constrain_leaves
from polars_bag.kernels.training.splits import (
    NodeSplit,
    SplitBuffers,
    find_adjacent_ranks,
    find_best_split,
)
from polars_bag.kernels.tree.category_sets import write_category_set
from polars_bag.kernels.tree.layout import (
    LEAF,
    MISSING,
    MISSING_SPLIT,
    ORDERED,
    RankedTable,
    Tree,
    Trees,
    encode_key,
    pack_pair,
    unpack_pair,
)
from polars_bag.runtime.types import Array

NO_BUFFER, NODE_BUFFER, SET_BUFFER, VOTE_BUFFER, STACK_BUFFER = range(5)
PENDING_NODE = np.dtype([(name, "i8") for name in ("node_index", "row_offset", "n_rows", "depth")])


class TreeGrowerConfig(NamedTuple):
    """The training data and hyperparameters that all trees of a forest share."""

    table: RankedTable
    criterion: Criterion
    column_order: Array  # indices of the columns that may be sampled
    date_columns: Array  # per column: the index of its date column, or NO_COLUMN if it has none
    directions: Array  # per column: 1 or -1 for a monotonic constraint, otherwise 0
    is_constrained: bool  # whether any of `directions` is nonzero
    max_features: int
    max_exact_values: int  # a column with more distinct values is searched coarse-to-fine
    n_random_thresholds: int  # per ordered column and node; 0 searches all thresholds
    min_leaf_size: int  # in sample counts
    min_leaf_rows: int  # in distinct rows; a node whose best split has fewer is not split
    max_depth: int
    max_set_words: int  # maximum size of one node's category set


class GrowBuffers(NamedTuple):
    """Working memory for growing one tree at a time."""

    bag: BagBuffers
    rows: NodeRows  # double-buffered: a split copies rows to the other buffer
    node_stack: Array  # a stack of PENDING_NODE records
    progress: Array  # the number of completed trees, and the size of `node_stack`
    split_buffers: SplitBuffers
    splitter: Splitter
    ordered_leaves: OrderedLeaves  # empty without monotonic constraints


@inline_kernel
def get_node_rows(double_buffers: NodeRows, depth: int, row_offset: int) -> NodeRows:
    buffer_index = depth & 1
    return NodeRows(
        double_buffers.indices[buffer_index][row_offset:],
        double_buffers.sample_counts[buffer_index][row_offset:],
        double_buffers.targets[buffer_index][row_offset:],
    )


@inline_kernel
def _collect_in_bag_rows(criterion: Criterion, sample_counts: Array, node_rows: NodeRows) -> int:
    n_rows = np.uint64(0)
    for i in range(len(criterion.row_order)):
        row = criterion.row_order[i]
        node_rows.indices[n_rows] = row
        node_rows.sample_counts[n_rows] = sample_counts[row]
        node_rows.targets[n_rows] = criterion.targets[row]
        n_rows += np.uint64(sample_counts[row] > 0)
    return to_int64(n_rows)


@inline_kernel
def _summarize_node(node_rows: NodeRows, n_rows: int) -> NodeSummary:
    weight, deviation_sum, absolute_deviation_sum = sum_deviations(
        node_rows.targets, node_rows.sample_counts, n_rows, np.float64(0)
    )
    return NodeSummary(n_rows, weight, deviation_sum / weight, absolute_deviation_sum == 0)


@inline_kernel
def _copy_child_rows(
    node_rows: NodeRows,
    n_rows: int,
    ranks: Array,
    threshold: int,
    is_right: np.bool_,
    out: NodeRows,
    out_start: int,
) -> tuple[int, int]:
    """Copy one child's rows to `out`; return the index after them, and their total sample count."""
    weights = broadcast_scalar(0, np.int32)
    for start in range(0, n_rows, SIMD_WIDTH):
        rank_vector = load_vector(ranks, start)
        mask = rank_vector >= threshold if is_right else rank_vector < threshold
        mask = mask & get_active_mask(start, n_rows)
        weights += select_lanes(mask, load_vector(node_rows.sample_counts, start), 0)
        copy_selected_lanes(node_rows.indices, start, mask, out.indices, out_start)
        copy_selected_lanes(node_rows.sample_counts, start, mask, out.sample_counts, out_start)
        out_start = copy_selected_lanes(node_rows.targets, start, mask, out.targets, out_start)
    return out_start, to_int64(reduce_sum(weights))


@inline_kernel
def _partition_rows(
    node_rows: NodeRows, n_rows: int, ranks: Array, threshold: int, out: NodeRows
) -> tuple[int, int]:
    """Stably partition `node_rows` into `out`; return the left child's row and sample counts."""
    # The copies overwrite up to one vector after the node, which belongs to pending nodes.
    next_indices = load_vector(out.indices, n_rows)
    next_sample_counts = load_vector(out.sample_counts, n_rows)
    next_targets = load_vector(out.targets, n_rows)
    n_left, left_weight = _copy_child_rows(
        node_rows, n_rows, ranks, threshold, np.bool_(False), out, to_int64(0)
    )
    _copy_child_rows(node_rows, n_rows, ranks, threshold, np.bool_(True), out, n_left)
    store_vector(out.indices, n_rows, next_indices)
    store_vector(out.sample_counts, n_rows, next_sample_counts)
    store_vector(out.targets, n_rows, next_targets)
    return n_left, left_weight


@inline_kernel
def finalize_thresholds(table: RankedTable, nodes: Array) -> None:
    """Convert the adjacent-rank pairs in `nodes` to thresholds.

    This is a separate pass so that its memory loads can overlap.
    """
    for node_index in range(len(nodes)):
        node = nodes[node_index]
        if node.kind != ORDERED:
            continue
        column = table.columns[node.column_slot - 1]
        lower_rank, upper_rank = unpack_pair(node.payload)
        lower_value = table.values[column.first_value + lower_rank]
        upper_value = table.values[column.first_value + upper_rank]
        midpoint = lower_value / 2 + upper_value / 2
        if lower_rank == MISSING:
            node.payload = MISSING_SPLIT
        elif column.is_exact:
            node.payload = pack_pair(int(lower_value), int(upper_value))
        else:
            node.payload = encode_key(
                midpoint if lower_value < midpoint <= upper_value else upper_value
            )


@inline_kernel
def _write_split(
    node: Any,
    table: RankedTable,
    split: NodeSplit,
    threshold: int,
    n_rows: int,
    split_buffers: SplitBuffers,
    sets: Array,
    n_words: int,
) -> int:
    """Write `split` to `node`, and return the new used length of `sets`.

    On entry, `node.default_right` must indicate the larger child.
    """
    column = table.columns[split.column_index]
    node.column_slot = split.column_index + 1
    if column.n_categories:
        category_order = split_buffers.category_order[split.buffer_index]
        # Pooled rare categories share the key of unknown categories, so they set `default_right`.
        if table.values[column.first_value + column.n_values] > column.n_categories:
            for i in range(split.n_categories):
                if category_order[i] == column.n_values:
                    node.default_right = i >= threshold
        members = (
            category_order[:threshold]
            if node.default_right
            else category_order[threshold : split.n_categories]
        )
        for i in range(len(members)):
            members[i] = table.values[column.first_value + members[i]] if members[i] else MISSING
        return write_category_set(node, members, column.n_categories, sets, n_words)
    lower_rank, upper_rank = find_adjacent_ranks(
        split_buffers.ranks[split.buffer_index], n_rows, threshold
    )
    node.kind = ORDERED
    node.payload = pack_pair(lower_rank, upper_rank)
    if split.has_missing:
        node.default_right = split.missing_goes_right
    return n_words


@inline_kernel
def _push_node(
    node_stack: Array, progress: Array, node_index: int, row_offset: int, n_rows: int, depth: int
) -> None:
    stack_entry = node_stack[progress[1]]
    stack_entry.node_index = node_index
    stack_entry.row_offset = row_offset
    stack_entry.n_rows = n_rows
    stack_entry.depth = depth
    progress[1] += 1


@inline_kernel
def start_tree(
    config: TreeGrowerConfig, buffers: GrowBuffers, n_rows: int, used_counts: Array
) -> None:
    """Reset the column sampling, and push a root with the first `n_rows` of `buffers.rows`."""
    for i in range(len(config.column_order)):
        buffers.split_buffers.columns[i] = config.column_order[i]
        buffers.split_buffers.constant_end_offsets[config.column_order[i]] = 0
    zero = to_int64(0)
    _push_node(buffers.node_stack, buffers.progress, zero, zero, n_rows, zero)
    used_counts[0] = 1


@inline_kernel
def grow_node(
    config: TreeGrowerConfig, buffers: GrowBuffers, tree: Tree, used_counts: Array
) -> None:
    """Pop a node and split it or make it a leaf. `used_counts` is (nodes, set words, votes)."""
    buffers.progress[1] -= 1
    stack_entry = buffers.node_stack[buffers.progress[1]]
    node_index = stack_entry.node_index
    row_offset = stack_entry.row_offset
    n_rows = stack_entry.n_rows
    depth = stack_entry.depth
    node_rows = get_node_rows(buffers.rows, depth, row_offset)
    node_record = tree.nodes[node_index]
    split_buffers = buffers.split_buffers
    splitter = buffers.splitter
    summary = _summarize_node(node_rows, n_rows)
    tree.sizes[node_index] = summary.weight
    if (
        not summary.is_pure
        and summary.weight >= 2 * config.min_leaf_size
        and depth < config.max_depth
    ):
        node_statistics = splitter.compute_node_statistics(node_rows, summary, config.min_leaf_size)
        split, threshold = find_best_split(
            config.table,
            node_rows.indices,
            row_offset,
            splitter,
            node_statistics,
            config.date_columns,
            config.directions,
            config.max_features,
            config.max_exact_values,
            config.n_random_thresholds,
            buffers.bag.rng,
            split_buffers,
        )
        n_left = left_weight = to_int64(0)
        if split.gain > NO_GAIN:
            child_rows = get_node_rows(buffers.rows, depth + 1, row_offset)
            n_left, left_weight = _partition_rows(
                node_rows, n_rows, split_buffers.ranks[split.buffer_index], threshold, child_rows
            )
        if min(n_left, n_rows - n_left) >= config.min_leaf_rows:
            node_record.left = used_counts[0]
            node_record.default_right = 2 * left_weight < summary.weight
            used_counts[1] = _write_split(
                node_record,
                config.table,
                split,
                threshold,
                n_rows,
                split_buffers,
                tree.sets,
                used_counts[1],
            )
            _push_node(
                buffers.node_stack,
                buffers.progress,
                used_counts[0] + 1,
                row_offset + n_left,
                n_rows - n_left,
                depth + 1,
            )
            _push_node(
                buffers.node_stack, buffers.progress, used_counts[0], row_offset, n_left, depth + 1
            )
            used_counts[0] += 2
            return
    node_record.kind = LEAF
    node_record.left = node_index
    node_record.column_slot = 0
    node_record.default_right = 0
    used_counts[2] = splitter.write_leaf(tree, node_index, node_rows, summary, used_counts[2])


@inline_kernel
def _find_full_buffer(
    config: TreeGrowerConfig, node_stack: Array, progress: Array, tree: Tree, used_counts: Array
) -> int:
    """Return the ID of a buffer that the next node could overflow, or NO_BUFFER."""
    if used_counts[0] + 3 > len(tree.nodes):  # two children, and the next tree's root
        return NODE_BUFFER
    if used_counts[1] + config.max_set_words > len(tree.sets):
        return SET_BUFFER
    max_leaf_votes = config.criterion.max_leaf_votes
    # `constrain_leaves` can make every leaf impure.
    n_votes = (
        (used_counts[0] + 1) // 2 * max_leaf_votes if config.is_constrained else used_counts[2]
    )
    if n_votes + max_leaf_votes > len(tree.votes):
        return VOTE_BUFFER
    return STACK_BUFFER if progress[1] == len(node_stack) else NO_BUFFER


@kernel
def grow_trees(
    config: TreeGrowerConfig,
    sampler: BagSampler,
    first_tree_index: int,
    buffers: GrowBuffers,
    out: Trees,
    stop_flag: Array,
) -> int:
    """Fill `out` with the trees from `first_tree_index` on. Another thread may set `stop_flag[0]`.

    Return NO_BUFFER, or the ID of a full buffer. After that is resized, the next call resumes.
    """
    for i in range(buffers.progress[0], len(out.starts) - 1):
        node_offset = out.starts[i, 0]
        word_offset = out.starts[i, 1]
        vote_offset = out.starts[i, 2]
        tree = Tree(
            out.nodes[node_offset:],
            out.sizes[node_offset:],
            out.sets[word_offset:],
            out.votes[vote_offset:],
            node_offset,
        )
        used_counts = out.starts[i + 1]
        if buffers.progress[1] == 0:
            draw_bag(sampler, first_tree_index + i, buffers.bag)
            zero = to_int64(0)
            root_rows = get_node_rows(buffers.rows, zero, zero)
            n_rows = _collect_in_bag_rows(config.criterion, buffers.bag.sample_counts, root_rows)
            start_tree(config, buffers, n_rows, used_counts)
        while buffers.progress[1]:
            full_buffer_id = _find_full_buffer(
                config, buffers.node_stack, buffers.progress, tree, used_counts
            )
            if full_buffer_id != NO_BUFFER or stop_flag[0]:
                return full_buffer_id
            grow_node(config, buffers, tree, used_counts)
        finalize_thresholds(config.table, tree.nodes[: used_counts[0]])
        buffers.splitter.finalize_leaves(tree.nodes[: used_counts[0]])
        if config.is_constrained:
            used_counts[2] = constrain_leaves(
                tree,
                used_counts[0],
                config.criterion.max_leaf_votes,
                buffers.splitter,
                config.directions,
                buffers.ordered_leaves,
            )
        used_counts[0], used_counts[1], used_counts[2] = (
            node_offset + used_counts[0],
            word_offset + used_counts[1],
            vote_offset + used_counts[2],
        )
        buffers.progress[0] += 1
    return NO_BUFFER
