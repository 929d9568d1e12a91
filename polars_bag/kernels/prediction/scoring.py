"""Python wrappers of the prediction kernels, which allocate the output arrays."""

from typing import NamedTuple

import numpy as np

from polars_bag.kernels.prediction.accumulator import Accumulator
from polars_bag.kernels.prediction.block_prediction import add_probability_deviations, predict_rows
from polars_bag.kernels.prediction.decision_rule import DecisionRule
from polars_bag.kernels.prediction.rule_evaluation import apply_decision_rule
from polars_bag.kernels.prediction.traversal import Block
from polars_bag.kernels.tree.layout import Trees
from polars_bag.runtime.types import Array

_MAJORITY_FRACTION = 0.5 + 1e-9  # the margin exceeds the rounding error of the sums


class BlockScores(NamedTuple):
    predictions: Array
    probabilities: Array  # has 0 columns unless requested
    squared_deviations: Array  # of the tree predictions from their mean; empty unless requested


def allocate_accumulator(n_rows: int, rule: DecisionRule, trees: Trees) -> Accumulator:
    totals = np.zeros((n_rows, len(rule.baseline)))
    weights = np.zeros(n_rows)
    member_scores = np.zeros((n_rows * trees.is_boosted, len(rule.baseline)))
    return Accumulator(
        totals, weights, np.zeros(n_rows, np.uint32), np.zeros(n_rows, np.int64), member_scores
    )


def _compute_decisive_score(rule: DecisionRule, block: Block) -> float:
    """Return the class score that guarantees a majority of all votes, or inf if none applies."""
    is_majority_vote = rule.n_classes and not (
        len(rule.costs) or rule.has_threshold or rule.calibration.is_active
    )
    if not is_majority_vote or len(block.mask) or not block.tree_weights.all():
        return np.inf
    return float(_MAJORITY_FRACTION * block.tree_weights.sum() * rule.class_factors.max())


def score_block(
    trees: Trees,
    block: Block,
    rule: DecisionRule,
    accumulator: Accumulator,
    *,
    needs_probabilities: bool,
    needs_tree_std: bool,
    can_exit_early: bool,
) -> BlockScores:
    """Add the selected trees of `block` to `accumulator`, and return the outputs of `rule`.

    With `can_exit_early`, a row may skip the trees that cannot change its prediction, so only the
    predictions are valid.
    """
    predictions = np.empty(block.n_rows)
    probabilities = np.empty((block.n_rows, rule.n_classes * needs_probabilities))
    squared_deviations = np.zeros(block.n_rows * needs_tree_std)
    # The class std requires the predicted class, which is known only after the first pass.
    needs_second_pass = needs_tree_std and rule.n_classes > 0
    predict_rows(
        trees,
        block,
        rule,
        accumulator,
        _compute_decisive_score(rule, block) if can_exit_early else np.inf,
        predictions,
        probabilities,
        squared_deviations[:0] if needs_second_pass else squared_deviations,
    )
    if needs_second_pass:
        add_probability_deviations(trees, block, accumulator, predictions, squared_deviations)
    return BlockScores(predictions, probabilities, squared_deviations)


def add_trees(
    trees: Trees, block: Block, tree_slice: slice, rule: DecisionRule, accumulator: Accumulator
) -> None:
    """Add the slice `tree_slice` of the selected trees of `block` to `accumulator`."""
    block = block._replace(
        tree_indices=block.tree_indices[tree_slice],
        tree_weights=block.tree_weights[tree_slice],
        mask=block.mask[tree_slice],
    )
    no_values = np.empty(0)
    predict_rows(trees, block, rule, accumulator, np.inf, no_values, np.empty((0, 0)), no_values)


def compute_outputs(rule: DecisionRule, raw_scores: Array) -> tuple[Array, Array]:
    """Return the predictions and probabilities that `rule` produces from `raw_scores`."""
    row_count = len(raw_scores)
    accumulator = Accumulator(
        np.require(raw_scores, np.float64, ["C", "W"]),
        np.ones(row_count),
        np.zeros(row_count, np.uint32),
        np.zeros(row_count, np.int64),
        np.empty((0, 0)),
    )
    predictions = np.empty(row_count)
    probabilities = np.empty((row_count, rule.n_classes))
    apply_decision_rule(accumulator, rule, predictions, probabilities)
    return predictions, probabilities
