"""A block's loss as a function of the number of trees."""

from typing import NamedTuple

import numpy as np

from polars_bag.kernels.compiler.decorators import inline_kernel, kernel, to_int64
from polars_bag.kernels.metrics.losses import (
    COST,
    MISCLASSIFICATION,
    POISSON,
    SQUARED,
    compute_label_loss,
    compute_prediction_loss,
    compute_probability_loss,
    compute_regression_loss,
)
from polars_bag.kernels.numerics.reproducible_sums import sum_terms
from polars_bag.kernels.prediction.accumulator import (
    Accumulator,
    accumulate_member,
    apply_exposure,
    clear_row,
)
from polars_bag.kernels.prediction.decision_rule import DecisionRule
from polars_bag.kernels.prediction.rule_evaluation import (
    predict_class,
    predict_mean,
    write_probabilities,
)
from polars_bag.kernels.prediction.traversal import Block, select_active_rows
from polars_bag.kernels.tree.layout import Trees
from polars_bag.runtime.types import Array


class CurveContext(NamedTuple):
    """The loss function, targets, weights and buffers of an error curve."""

    loss: int
    targets: Array
    weights: Array
    is_cumulative: bool
    should_skip_unscored: bool
    losses: Array  # weighted loss of each row; zero-padded to a multiple of SIMD_WIDTH
    counted_weights: Array  # weight of each row included in the loss, else 0; also zero-padded
    probabilities: Array


@inline_kernel
def compute_accumulated_loss(
    accumulator: Accumulator,
    rule: DecisionRule,
    row_index: int,
    loss_id: int,
    target: float,
    probabilities: Array,
) -> float:
    """Return the loss of row `row_index`, which at least one tree must have scored."""
    if loss_id <= POISSON:
        return compute_regression_loss(loss_id, target, predict_mean(accumulator, rule, row_index))
    if loss_id <= COST:
        return compute_label_loss(
            loss_id, np.uint32(target), predict_class(accumulator, rule, row_index), rule.costs
        )
    write_probabilities(accumulator, rule, row_index, probabilities)
    return compute_probability_loss(loss_id, np.uint32(target), probabilities)


@inline_kernel
def _reset_row_losses(block: Block, rule: DecisionRule, curve_context: CurveContext) -> int:
    """Reset each row's loss to its unscored value; return the number of rows in the loss sum."""
    for row in range(block.n_rows):
        curve_context.losses[row] = curve_context.counted_weights[row] = 0
        if not curve_context.should_skip_unscored:
            loss = compute_prediction_loss(
                curve_context.loss,
                curve_context.targets[row],
                apply_exposure(rule.default_prediction, block.exposures, row),
                rule.default_probabilities,
                rule.costs,
            )
            curve_context.counted_weights[row] = curve_context.weights[row]
            curve_context.losses[row] = curve_context.weights[row] * loss
    return 0 if curve_context.should_skip_unscored else block.n_rows


@inline_kernel
def _select_scored_rows(block: Block, accumulator: Accumulator) -> int:
    """Activate the rows with positive `accumulator.weights`, and return their count."""
    n_active = 0
    for row in range(block.n_rows):
        block.active_rows[n_active] = row
        n_active += int(accumulator.weights[row] > 0)
    return n_active


@inline_kernel
def _include_active_rows(block: Block, n_active: int, curve_context: CurveContext) -> int:
    """Set `counted_weights` for the active rows; return the number not previously included."""
    n_new_rows = 0
    for i in range(n_active):
        row = block.active_rows[i]
        n_new_rows += int(curve_context.counted_weights[row] == 0)
        curve_context.counted_weights[row] = curve_context.weights[row]
    return n_new_rows


@inline_kernel
def _score_active_rows(
    block: Block,
    n_active: int,
    rule: DecisionRule,
    accumulator: Accumulator,
    curve_context: CurveContext,
    loss_id: int,
) -> None:
    for i in range(n_active):
        row = block.active_rows[i]
        row_loss = compute_accumulated_loss(
            accumulator, rule, row, loss_id, curve_context.targets[row], curve_context.probabilities
        )
        curve_context.losses[row] = curve_context.weights[row] * row_loss


@kernel
def compute_error_curve(
    trees: Trees,
    block: Block,
    rule: DecisionRule,
    accumulator: Accumulator,
    curve_context: CurveContext,
    curve_sums: Array,
    row_counts: Array,
) -> None:
    """Write the loss and weight sums to `curve_sums`, and the row counts to `row_counts`.

    There is one curve point for each of the last `len(curve_sums)` trees.
    """
    n_included_rows = 0
    first_scored_tree = len(block.tree_indices) - len(curve_sums)
    for selection_index in range(len(block.tree_indices)):
        n_active = select_active_rows(block, selection_index)
        accumulate_member(
            trees,
            block,
            selection_index,
            n_active,
            rule,
            accumulator,
            np.bool_(True),
            curve_context.losses[:0],
        )
        point_index = selection_index - first_scored_tree
        if point_index < 0:
            continue
        if point_index == 0 or not curve_context.is_cumulative:
            n_included_rows = _reset_row_losses(block, rule, curve_context)
            n_active = _select_scored_rows(block, accumulator)
        # A constant `loss_id` compiles a specialized loop for each default loss.
        if curve_context.loss == MISCLASSIFICATION and len(rule.costs) == 0:
            _score_active_rows(
                block, n_active, rule, accumulator, curve_context, to_int64(MISCLASSIFICATION)
            )
        elif curve_context.loss == SQUARED:
            _score_active_rows(block, n_active, rule, accumulator, curve_context, to_int64(SQUARED))
        else:
            _score_active_rows(
                block, n_active, rule, accumulator, curve_context, curve_context.loss
            )
        if point_index and curve_context.is_cumulative and n_included_rows == block.n_rows:
            for digit_index in range(curve_sums.shape[2]):
                curve_sums[point_index, 1, digit_index] = curve_sums[
                    point_index - 1, 1, digit_index
                ]
        else:
            n_included_rows += _include_active_rows(block, n_active, curve_context)
            sum_terms(curve_context.counted_weights, curve_sums[point_index, 1])
        for i in range(0 if curve_context.is_cumulative else n_active):
            clear_row(accumulator, block.active_rows[i])
        sum_terms(curve_context.losses, curve_sums[point_index, 0])
        row_counts[point_index] = n_included_rows
