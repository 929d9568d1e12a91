"""Conformal prediction intervals and sets, from out-of-bag or held-out conformity scores."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import ClassVar

import numpy as np

from polars_bag.data.weights import get_weights_or_ones
from polars_bag.forest.conformal import (
    build_prediction_sets,
    compute_bounds,
    compute_lower_score,
    compute_score_range,
    summarize_scores,
)
from polars_bag.forest.decision import compute_prior_weights
from polars_bag.forest.error_model import ErrorModel, build_default_error_model, fit_error_model
from polars_bag.forest.prediction.oob_masks import build_oob_row_source
from polars_bag.forest.prediction.outputs import (
    TREE_STD,
    BlockResult,
    Output,
    build_prediction_set_output,
)
from polars_bag.forest.prediction.prediction import compute_predictions
from polars_bag.forest.prediction.row_sources import RowSource
from polars_bag.forest.prediction.tree_selection import select_trees
from polars_bag.forest.state import ConformityScores, ModelState
from polars_bag.kernels.metrics.losses import NO_COSTS
from polars_bag.kernels.prediction.decision_rule import Calibration
from polars_bag.kernels.prediction.scoring import compute_outputs
from polars_bag.runtime.checks import InputError
from polars_bag.runtime.parallel import Workers
from polars_bag.runtime.types import Array
from polars_bag.tasks.base import ForestTask
from polars_bag.tasks.response import Response

# Maps (tree standard deviations, predictions, residuals) to an error model.
ErrorModelFactory = Callable[[Array, Array, Array], ErrorModel]


class IntervalMethod(ABC):
    """The conformal method for one `ForestTask.interval_kind`."""

    has_error_model: ClassVar[bool]

    @abstractmethod
    def score_rows(
        self, row_source: RowSource, targets: Array, get_error_model: ErrorModelFactory
    ) -> tuple[ConformityScores, Array]:
        """Return the unsorted conformity scores, and a mask of the rows that any tree predicts."""

    @abstractmethod
    def build_outputs(
        self,
        response: Response,
        scores_by_group: Sequence[ConformityScores],
        confidence_level: float,
    ) -> list[Output]:
        """Return the interval output columns, given the conformity scores in `scores_by_group`."""


class _ResidualBoundsMethod(IntervalMethod):
    has_error_model = True

    def score_rows(
        self, row_source: RowSource, targets: Array, get_error_model: ErrorModelFactory
    ) -> tuple[ConformityScores, Array]:
        predictions, tree_stds, is_scored = _predict_with_output(row_source, TREE_STD)
        tree_stds = np.nan_to_num(tree_stds, posinf=0)
        residuals = targets[is_scored] - predictions
        error_model = get_error_model(tree_stds, predictions, residuals)
        biases, scales = error_model.compute_biases_and_scales(tree_stds, predictions)
        is_nonnegative = bool((np.append(targets, predictions) >= 0).all())
        scores = (residuals - biases) / scales
        return ConformityScores(scores, error_model, is_nonnegative=is_nonnegative), is_scored

    def build_outputs(
        self,
        response: Response,
        scores_by_group: Sequence[ConformityScores],
        confidence_level: float,
    ) -> list[Output]:
        score_ranges = [
            compute_score_range(group_scores.scores, confidence_level)
            for group_scores in scores_by_group
        ]
        return [
            Output(
                name,
                partial(_compute_bound, scores_by_group, score_ranges, bound_index),
                needs_tree_std=True,
            )
            for bound_index, name in enumerate(("lower", "upper"))
        ]


class _PredictionSetMethod(IntervalMethod):
    has_error_model = False

    def score_rows(
        self, row_source: RowSource, targets: Array, get_error_model: ErrorModelFactory
    ) -> tuple[ConformityScores, Array]:
        uses_prior = bool((row_source.forest.rule.class_factors != 1).any())
        output = Output("", partial(_get_true_class_scores, targets, uses_prior))
        _, scores, is_scored = _predict_with_output(row_source, output)
        return ConformityScores(scores, uses_prior=uses_prior), is_scored

    def build_outputs(
        self,
        response: Response,
        scores_by_group: Sequence[ConformityScores],
        confidence_level: float,
    ) -> list[Output]:
        min_scores = [
            compute_lower_score(group_scores.scores, 1 - confidence_level)
            for group_scores in scores_by_group
        ]
        compute_sets = partial(_compute_prediction_sets, scores_by_group, min_scores)
        return [build_prediction_set_output(response, compute_sets)]


_INTERVAL_METHODS = {"bounds": _ResidualBoundsMethod(), "set": _PredictionSetMethod()}


def get_interval_method(task: ForestTask) -> IntervalMethod:
    return _INTERVAL_METHODS[task.interval_kind]


def _predict_with_output(row_source: RowSource, output: Output) -> tuple[Array, Array, Array]:
    """Return the predictions and `output` of the rows that some tree predicts, and their mask."""
    selection = select_trees(row_source.forest.trees.n_members)
    predictions, is_scored, (output_values,) = compute_predictions(
        [row_source], len(row_source.row_indices), selection, [output]
    )
    return predictions[is_scored], output_values[is_scored, 0], is_scored


def make_fixed_error_model_factory(model: ErrorModel | None) -> ErrorModelFactory:
    """Return a factory that ignores the residuals and returns `model`, or the default if None."""
    return lambda tree_stds, *_: model or build_default_error_model(tree_stds)


def compute_conformity_scores(
    row_source: RowSource,
    targets: Array,
    weights: Array,
    get_error_model: ErrorModelFactory,
    uses_row_count: bool = False,
) -> ConformityScores:
    """Return the conformity scores of `row_source`, whose `row_indices` must be 0, 1, 2, ...

    Rows that are masked for every tree are skipped. With `uses_row_count`, the number of scores is
    the row count instead of the effective sample size of `weights`.
    """
    method = get_interval_method(row_source.forest.task)
    row_scores, is_scored = method.score_rows(row_source, targets, get_error_model)
    weights = compute_prior_weights(targets, weights, row_source.forest.rule)[is_scored]
    score_count = len(weights) * uses_row_count
    return row_scores._replace(scores=summarize_scores(row_scores.scores, weights, score_count))


def _compute_class_scores(block_result: BlockResult, uses_prior: bool) -> Array:
    """Return uncalibrated probabilities, since the calibration may be fitted on the same rows."""
    if not uses_prior:
        return block_result.raw_probabilities
    rule = block_result.row_source.forest.rule._replace(calibration=Calibration(), costs=NO_COSTS)
    return compute_outputs(rule, block_result.raw_probabilities)[1]


def _get_true_class_scores(targets: Array, uses_prior: bool, block_result: BlockResult) -> Array:
    # An unknown label has class index `n_classes` and a score of 0.
    scores = np.pad(_compute_class_scores(block_result, uses_prior), ((0, 0), (0, 1)))
    return np.take_along_axis(
        scores, targets[block_result.row_indices, None].astype(np.intp), axis=1
    )


def compute_oob_conformity_scores(
    model_state: ModelState,
    group_index: int,
    max_trees: int | None = None,
    get_error_model: ErrorModelFactory = fit_error_model,
    uses_row_count: bool = False,
) -> ConformityScores:
    """Return the out-of-bag scores of `group_index`, using at most `max_trees` trees per row."""
    training_state = model_state.require_training_states("`interval`")[group_index]
    training_data = training_state.training_data
    forest = model_state.forests[group_index]
    if forest.trees.is_boosted:
        get_error_model = partial(_fit_without_tree_std, get_error_model)
    row_indices = np.arange(len(training_data.targets))
    row_source = build_oob_row_source(
        forest,
        model_state.features,
        training_state,
        row_indices,
        Workers.from_thread_pool(),
        max_trees,
    )
    return compute_conformity_scores(
        row_source,
        training_data.targets,
        get_weights_or_ones(training_data.weights, len(row_indices)),
        get_error_model,
        uses_row_count,
    )


def _fit_without_tree_std(
    get_error_model: ErrorModelFactory, tree_stds: Array, predictions: Array, residuals: Array
) -> ErrorModel:
    """Ignore `tree_stds`, since a row is typically out of bag for only one member."""
    error_model = get_error_model(np.zeros_like(tree_stds), predictions, residuals)
    return error_model._replace(std_weight=0.0)


def build_interval_outputs(
    model_state: ModelState,
    conformity_scores: Sequence[ConformityScores | None],
    confidence_level: float,
) -> list[Output]:
    scores_by_group = [
        group_scores for group_scores in conformity_scores if group_scores is not None
    ]
    if len(scores_by_group) < len(model_state.forests) or not any(
        len(group_scores.scores) for group_scores in scores_by_group
    ):
        raise InputError(
            "`interval` requires out-of-bag or held-out conformity scores, and this model has "
            "none: it was merged from models with different training rows, has no out-of-bag row, "
            "or was loaded from file format version 1. Use `held_out.bag.calibrate(model)`"
        )
    response = model_state.response
    method = get_interval_method(response.task)
    return method.build_outputs(response, scores_by_group, confidence_level)


def _compute_prediction_sets(
    conformity_scores: Sequence[ConformityScores],
    min_scores: Sequence[float],
    block_result: BlockResult,
) -> Array:
    group_index = block_result.row_source.group_index
    class_scores = _compute_class_scores(block_result, conformity_scores[group_index].uses_prior)
    is_trained_class = block_result.row_source.forest.rule.baseline > 0
    return build_prediction_sets(
        class_scores, min_scores[group_index], is_trained_class, block_result.predictions
    )


def _compute_bound(
    conformity_scores: Sequence[ConformityScores],
    score_ranges: Sequence[tuple[float, float]],
    bound_index: int,
    block_result: BlockResult,
) -> Array:
    group_index = block_result.row_source.group_index
    biases, scales = conformity_scores[group_index].error_model.compute_biases_and_scales(
        block_result.tree_std, block_result.predictions
    )
    return compute_bounds(
        block_result.predictions,
        biases,
        scales,
        score_ranges[group_index],
        conformity_scores[group_index].is_nonnegative,
        len(block_result.block.tree_indices),
    )[:, bound_index, None]
