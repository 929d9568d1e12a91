"""Accumulation of the trees' leaf values into raw scores."""

from typing import NamedTuple

import numpy as np

from polars_bag.kernels.compiler.decorators import inline_kernel
from polars_bag.kernels.compiler.simd import mark_unlikely
from polars_bag.kernels.prediction.decision_rule import DecisionRule
from polars_bag.kernels.prediction.packed_nodes import unpack_leaf_payload
from polars_bag.kernels.prediction.traversal import Block, traverse_selected_tree
from polars_bag.kernels.tree.layout import Tree, Trees
from polars_bag.kernels.tree.leaves import (
    add_leaf_vector,
    decode_leaf_mean,
    decode_pure_class,
    decode_vote_span,
    get_vote_total,
    is_pure_leaf,
)
from polars_bag.kernels.tree.members import Members, apply_link, get_tree_range
from polars_bag.runtime.types import Array


class Accumulator(NamedTuple):
    """Per-row weighted sums of the leaf values of the trees added so far, initially zero."""

    totals: Array  # rows x outputs
    weights: Array
    top_classes: Array  # the class with the highest probability
    top_scores: Array  # total times class factor of the top class, as float bits; 0 if not tracked
    member_scores: Array  # like `totals`, for the current boosted member; no rows for a forest


@inline_kernel
def get_accumulator(accumulators: Accumulator, index: int) -> Accumulator:
    totals, weights, top_classes, top_scores, member_scores = accumulators
    return Accumulator(
        totals[index], weights[index], top_classes[index], top_scores[index], member_scores[index]
    )


@inline_kernel
def clear_row(accumulator: Accumulator, row: int) -> None:
    accumulator.weights[row] = accumulator.top_scores[row] = 0
    for label in range(accumulator.totals.shape[1]):
        accumulator.totals[row, label] = 0


@inline_kernel
def _add_probability(
    accumulator: Accumulator,
    rule: DecisionRule,
    row: int,
    label: np.uint32,
    probability: float,
    should_track_top: np.bool_,
) -> None:
    total = accumulator.totals[row, label] + probability
    accumulator.totals[row, label] = total
    if not should_track_top:
        return
    # Positive floats sort like their bit patterns; adding 1 favors the lower class index in a tie.
    score = np.float64(total * rule.class_factors[label]).view(np.int64)
    top_class = accumulator.top_classes[row]
    top_score = accumulator.top_scores[row]
    is_new_top = score + (label < top_class) > top_score
    accumulator.top_classes[row] = label if is_new_top else top_class
    accumulator.top_scores[row] = max(score, top_score)


@inline_kernel
def _add_votes(
    tree: Tree,
    leaf_index: int,
    tree_weight: float,
    rule: DecisionRule,
    accumulator: Accumulator,
    row: int,
    should_track_top: np.bool_,
) -> None:
    node = tree.nodes[leaf_index]
    if is_pure_leaf(node):
        _add_probability(
            accumulator,
            rule,
            row,
            np.uint32(decode_pure_class(node)),
            tree_weight,
            should_track_top,
        )
    else:
        start, stop = decode_vote_span(node)
        vote_total = get_vote_total(tree, leaf_index, rule.n_classes)
        for vote_index in range(np.uint64(start), np.uint64(stop)):
            vote = tree.votes[vote_index]
            _add_probability(
                accumulator,
                rule,
                row,
                vote.label,
                tree_weight * (vote.sample_count / vote_total),
                should_track_top,
            )


@inline_kernel
def apply_exposure(value: float, exposures: Array, row_index: int) -> float:
    """Return `value` times `exposures[row_index]`, or `value` if `exposures` is empty."""
    return float(value * exposures[row_index]) if len(exposures) else value


@inline_kernel
def _get_leaf_mean(tree: Tree, block: Block, row: int) -> float:
    mean_index = unpack_leaf_payload(block.packed_nodes.nodes[tree.root_index :][block.leaves[row]])
    if mark_unlikely(mean_index < 0):
        return decode_leaf_mean(tree.nodes[block.leaves[row]])
    return float(block.packed_nodes.means[np.uint64(mean_index)])


@inline_kernel
def _add_squared_deviation(
    value: float, weight: float, accumulator: Accumulator, row: int, squared_deviations: Array
) -> None:
    """Apply Welford's update to `squared_deviations`, before `value` is added to `accumulator`."""
    previous_weight = accumulator.weights[row]
    if previous_weight > 0:
        deviation = value - accumulator.totals[row, 0] / previous_weight
        squared_deviations[row] += (
            weight * (previous_weight / (previous_weight + weight)) * deviation * deviation
        )


@inline_kernel
def _add_means(
    tree: Tree,
    block: Block,
    n_active: int,
    tree_weight: float,
    accumulator: Accumulator,
    exposures: Array,
) -> None:
    for i in range(n_active):
        row = block.active_rows[i]
        accumulator.weights[row] += tree_weight
        leaf_value = apply_exposure(_get_leaf_mean(tree, block, row), exposures, row)
        accumulator.totals[row, 0] += tree_weight * leaf_value


@inline_kernel
def _add_vectors(
    tree: Tree, block: Block, n_active: int, tree_weight: float, accumulator: Accumulator
) -> None:
    for i in range(n_active):
        row = block.active_rows[i]
        accumulator.weights[row] += tree_weight
        leaf_index = block.leaves[row]
        add_leaf_vector(
            tree, leaf_index, tree_weight / tree.sizes[leaf_index], accumulator.totals[row]
        )


@inline_kernel
def accumulate_leaves(
    tree: Tree,
    block: Block,
    n_active: int,
    tree_weight: float,
    rule: DecisionRule,
    accumulator: Accumulator,
    should_track_top: np.bool_,
) -> None:
    """Add the leaf values of the active rows to `accumulator`, scaled by `tree_weight`.

    `should_track_top` only saves time if the top class is read before the last tree.
    """
    if rule.n_classes == 0:
        if len(rule.baseline) > 1:
            _add_vectors(tree, block, n_active, tree_weight, accumulator)
        # The branch compiles two loops, neither of which tests `len(exposures)` per row.
        elif len(block.exposures):
            _add_means(tree, block, n_active, tree_weight, accumulator, block.exposures)
        else:
            _add_means(tree, block, n_active, tree_weight, accumulator, block.exposures[:0])
        return
    packed_nodes = block.packed_nodes.nodes[tree.root_index :]
    for i in range(n_active):
        row = block.active_rows[i]
        accumulator.weights[row] += tree_weight
        label = unpack_leaf_payload(packed_nodes[block.leaves[row]])
        if label >= 0:
            _add_probability(
                accumulator, rule, row, np.uint32(label), tree_weight, should_track_top
            )
        else:
            _add_votes(
                tree, block.leaves[row], tree_weight, rule, accumulator, row, should_track_top
            )


@inline_kernel
def add_member_scores(
    tree: Tree, block: Block, n_active: int, output_index: int, accumulator: Accumulator
) -> None:
    for i in range(n_active):
        row = block.active_rows[i]
        accumulator.member_scores[row, output_index] += _get_leaf_mean(tree, block, row)


@inline_kernel
def accumulate_tree(
    members: Members,
    tree_index: int,
    tree: Tree,
    block: Block,
    n_active: int,
    weight: float,
    rule: DecisionRule,
    accumulator: Accumulator,
    should_track_top: np.bool_,
) -> None:
    """Add the active rows' leaves in `tree`. Call `finish_member` after a member's last tree."""
    if len(members.links):
        add_member_scores(tree, block, n_active, members.tree_outputs[tree_index], accumulator)
    else:
        accumulate_leaves(tree, block, n_active, weight, rule, accumulator, should_track_top)


@inline_kernel
def finish_member(
    members: Members,
    member_index: int,
    block: Block,
    n_active: int,
    weight: float,
    rule: DecisionRule,
    accumulator: Accumulator,
    squared_deviations: Array,
) -> None:
    """Move a boosted member's outputs for the active rows from its scores to the totals."""
    for i in range(n_active if len(members.links) else 0):
        row = block.active_rows[i]
        scores = accumulator.member_scores[row]
        apply_link(members, member_index, scores)
        if rule.n_classes == 0:
            mean = apply_exposure(scores[0], block.exposures, row)
            if len(squared_deviations):
                _add_squared_deviation(mean, weight, accumulator, row, squared_deviations)
            accumulator.totals[row, 0] += weight * mean
            scores[0] = 0
        for label in range(rule.n_classes):
            probability = weight * scores[label]
            _add_probability(accumulator, rule, row, np.uint32(label), probability, np.bool_(True))
            scores[label] = 0
        accumulator.weights[row] += weight


@inline_kernel
def accumulate_member(
    trees: Trees,
    block: Block,
    selection_index: int,
    n_active: int,
    rule: DecisionRule,
    accumulator: Accumulator,
    should_track_top: np.bool_,
    squared_deviations: Array,
) -> None:
    """Traverse the member at `selection_index` with the active rows, and add its outputs."""
    members = trees.members
    member_index = block.tree_indices[selection_index]
    weight = block.tree_weights[selection_index]
    start, stop = get_tree_range(members, member_index)
    for tree_index in range(start, stop):
        tree = traverse_selected_tree(trees, block, selection_index, tree_index, n_active)
        for i in range(n_active if len(squared_deviations) and not len(members.links) else 0):
            row = block.active_rows[i]
            mean = apply_exposure(_get_leaf_mean(tree, block, row), block.exposures, row)
            _add_squared_deviation(mean, weight, accumulator, row, squared_deviations)
        accumulate_tree(
            members, tree_index, tree, block, n_active, weight, rule, accumulator, should_track_top
        )
    finish_member(
        members, member_index, block, n_active, weight, rule, accumulator, squared_deviations
    )
