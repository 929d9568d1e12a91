"""The kernels that predict a block of rows, and the deviations of its trees."""

import numpy as np

from polars_bag.kernels.compiler.decorators import inline_kernel, kernel, to_int64
from polars_bag.kernels.prediction.accumulator import (
    Accumulator,
    accumulate_member,
    add_member_scores,
)
from polars_bag.kernels.prediction.decision_rule import DecisionRule
from polars_bag.kernels.prediction.packed_nodes import unpack_leaf_payload
from polars_bag.kernels.prediction.rule_evaluation import write_outputs
from polars_bag.kernels.prediction.traversal import (
    Block,
    select_active_rows,
    traverse_selected_tree,
)
from polars_bag.kernels.tree.layout import Tree, Trees
from polars_bag.kernels.tree.leaves import get_leaf_value
from polars_bag.kernels.tree.members import apply_link, get_tree_range
from polars_bag.runtime.types import Array


@inline_kernel
def _deactivate_decided_rows(
    block: Block, n_active: int, accumulator: Accumulator, decisive_score: float
) -> int:
    """Deactivate the rows whose top score reached `decisive_score`; return the active count."""
    n_remaining_rows = np.uint64(0)
    decisive_bits = np.float64(decisive_score).view(np.int64)
    for i in range(n_active):
        row = block.active_rows[n_remaining_rows] = block.active_rows[i]
        n_remaining_rows += np.uint64(accumulator.top_scores[row] < decisive_bits)
    return to_int64(n_remaining_rows)


@kernel
def predict_rows(
    trees: Trees,
    block: Block,
    rule: DecisionRule,
    accumulator: Accumulator,
    decisive_score: float,
    predictions: Array,
    probabilities: Array,
    squared_deviations: Array,
) -> None:
    """Write each row's mean or class index to `predictions`.

    `probabilities` is filled if it has columns. For regression, a non-empty `squared_deviations`
    accumulates the trees' weighted squared deviations from the mean. A row whose top score reaches
    `decisive_score` skips the remaining trees; if that is finite, every tree must score every row.
    """
    can_exit_early = np.bool_(decisive_score < np.inf)
    n_active = 0
    for selection_index in range(len(block.tree_indices)):
        if not can_exit_early or selection_index == 0:
            n_active = select_active_rows(block, selection_index)
        elif 2 * selection_index > len(block.tree_indices):
            n_active = _deactivate_decided_rows(block, n_active, accumulator, decisive_score)
        accumulate_member(
            trees,
            block,
            selection_index,
            n_active,
            rule,
            accumulator,
            can_exit_early,
            squared_deviations,
        )
    write_outputs(accumulator, rule, block.exposures, predictions, probabilities)


@inline_kernel
def _get_leaf_probability(tree: Tree, block: Block, row: int, n_classes: int, label: int) -> float:
    # Read the class from the packed node, to avoid a cache miss on the full node.
    leaf_class = unpack_leaf_payload(block.packed_nodes.nodes[tree.root_index + block.leaves[row]])
    if leaf_class < 0:
        return get_leaf_value(tree, block.leaves[row], n_classes, label)
    return 1.0 * (leaf_class == label)


@kernel
def add_probability_deviations(
    trees: Trees,
    block: Block,
    accumulator: Accumulator,
    predictions: Array,
    squared_deviations: Array,
) -> None:
    """Accumulate the trees' squared deviations from the predicted class's mean probability.

    `accumulator` and `predictions` are the outputs of `predict_rows`.
    """
    members = trees.members
    n_classes = accumulator.totals.shape[1]
    for selection_index, member_index in enumerate(block.tree_indices):
        n_active = select_active_rows(block, selection_index)
        start, stop = get_tree_range(members, member_index)
        for tree_index in range(start, stop):
            tree = traverse_selected_tree(trees, block, selection_index, tree_index, n_active)
            if len(members.links):
                output_index = members.tree_outputs[tree_index]
                add_member_scores(tree, block, n_active, output_index, accumulator)
        for i in range(n_active):
            row = block.active_rows[i]
            label = int(predictions[row])
            if len(members.links):
                apply_link(members, member_index, accumulator.member_scores[row])
                probability = accumulator.member_scores[row, label]
                for output_index in range(n_classes):
                    accumulator.member_scores[row, output_index] = 0
            else:
                probability = _get_leaf_probability(tree, block, row, n_classes, label)
            deviation = probability - accumulator.totals[row, label] / accumulator.weights[row]
            squared_deviations[row] += block.tree_weights[selection_index] * deviation**2
