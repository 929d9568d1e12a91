"""Calibration of forests on out-of-bag or held-out rows."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from polars_bag.data.feature_schema import Feature
from polars_bag.data.groups import take_optional_rows
from polars_bag.data.weights import get_weights_or_ones
from polars_bag.forest.prediction.labeled_data import LabeledDataReader
from polars_bag.forest.prediction.oob_masks import build_oob_row_source
from polars_bag.forest.prediction.outputs import Output
from polars_bag.forest.prediction.prediction import compute_predictions
from polars_bag.forest.prediction.prediction_intervals import (
    compute_conformity_scores,
    make_fixed_error_model_factory,
)
from polars_bag.forest.prediction.row_sources import RowSource, build_frame_row_source
from polars_bag.forest.prediction.training_overlap import has_training_rows
from polars_bag.forest.prediction.tree_selection import select_trees
from polars_bag.forest.state import ConformityScores, GroupForest, ModelState, TrainingState, Trial
from polars_bag.kernels.prediction.decision_rule import Calibration
from polars_bag.metrics.catalog import get_prediction_type
from polars_bag.runtime.checks import InputError
from polars_bag.runtime.parallel import Workers
from polars_bag.runtime.types import Array
from polars_bag.tasks.calibration import subsample_rows

_MAX_SCORE_CELLS = 1 << 22


def select_validation_rows(forest: GroupForest, row_indices: Array) -> Array:
    """Subsample `row_indices` so that the raw score matrix has at most `_MAX_SCORE_CELLS` cells."""
    return subsample_rows(row_indices, _MAX_SCORE_CELLS // len(forest.rule.baseline))


def compute_raw_scores(
    row_source: RowSource,
    targets: Array,
    weights: Array,
    workers: Workers,
) -> tuple[Array, Array, Array]:
    """Return (targets, raw scores, weights) of the rows that at least one tree predicts."""
    selection = select_trees(row_source.forest.trees.n_members)
    field_names = [""] * len(row_source.forest.rule.baseline)
    output = Output("", lambda block_result: block_result.raw_probabilities, field_names)
    _, is_scored, (raw_scores,) = compute_predictions(
        [row_source], len(targets), selection, [output], workers
    )
    if is_scored.all():
        return targets, raw_scores, weights
    return targets[is_scored], raw_scores[is_scored], weights[is_scored]


def with_calibration(forest: GroupForest, calibration: Calibration) -> GroupForest:
    source = replace(forest.source)  # the copy resets the cached scores of the previous rule
    return replace(
        forest,
        rule=forest.rule._replace(calibration=calibration),
        source=source,
        conformity_scores=None,
    )


def calibrate_forest_out_of_bag(
    forest: GroupForest,
    features: Sequence[Feature],
    row_indices: Array,
    workers: Workers,
    has_biases: bool,
) -> GroupForest:
    """Return `forest` calibrated out of bag on the distinct training rows `row_indices`."""
    assert isinstance(forest.source, TrainingState)
    training_data = forest.source.training_data
    row_indices = select_validation_rows(forest, row_indices)
    row_source = build_oob_row_source(forest, features, forest.source, row_indices, workers)
    weights = get_weights_or_ones(
        take_optional_rows(training_data.weights, row_indices), len(row_indices)
    )
    return with_calibration(
        forest,
        forest.task.fit_calibration(
            *compute_raw_scores(row_source, training_data.targets[row_indices], weights, workers),
            forest.rule.baseline,
            has_biases=has_biases,
        ),
    )


def allows_class_biases(metric: str) -> bool:
    """Return False for a label-based `metric`, because class biases would counteract its tuning."""
    return get_prediction_type(metric) != "labels"


def recalibrate_out_of_bag(model_state: ModelState, trials: Sequence[Trial]) -> ModelState:
    """Recalibrate after the trees changed, if the model was calibrated or `trials` is not empty."""
    metrics = {trial.metric for trial in trials}
    if metrics or any(forest.rule.calibration.is_active for forest in model_state.forests):
        return calibrate_out_of_bag(model_state, all(map(allows_class_biases, metrics)))
    return model_state


def calibrate_out_of_bag(model_state: ModelState, has_biases: bool = True) -> ModelState:
    training_states = model_state.require_training_states(
        "`Forest.calibrate` (out-of-bag calibration)"
    )
    forests = (
        calibrate_forest_out_of_bag(
            forest,
            model_state.features,
            np.arange(len(training_state.training_data.targets)),
            Workers.from_thread_pool(),
            has_biases,
        )
        for forest, training_state in zip(model_state.forests, training_states, strict=True)
    )
    return replace(model_state, forests=tuple(forests))


def calibrate_held_out(
    labeled_reader: LabeledDataReader,
    frame: pl.DataFrame,
    previous_scores: Sequence[ConformityScores | None],
) -> ModelState:
    """Calibrate on `frame`. `previous_scores` are each group's scores, fitted without `frame`."""
    model_state = labeled_reader.input_reader.model_state
    selection = select_trees(labeled_reader.input_reader.model_state.n_trees)
    feature_arrays, routes = labeled_reader.input_reader.read_features(frame)
    observations, is_included = labeled_reader.read_full_frame(frame)
    row_indices_by_group = defaultdict(list)
    for group_index, row_indices in routes:
        row_indices_by_group[group_index].append(row_indices[is_included[row_indices]])

    def build_labeled_source(
        group_index: int, row_indices: Array
    ) -> tuple[RowSource, Array, Array]:
        row_source = build_frame_row_source(
            model_state, group_index, feature_arrays, row_indices, selection
        )
        return replace(
            row_source, row_indices=np.arange(len(row_indices))
        ), *observations.take_rows(row_indices)[:2]

    forests = []
    for group_index, forest in enumerate(model_state.forests):
        row_indices = np.sort(np.concatenate([np.arange(0), *row_indices_by_group[group_index]]))
        if not len(row_indices):
            group_description = (
                f" of the group {model_state.keys.row(group_index, named=True)}"
                if model_state.by
                else ""
            )
            raise InputError(
                "`calibrate` requires at least one row with a non-missing response, got 0 rows"
                f"{group_description}"
            )
        if has_training_rows(model_state, *build_labeled_source(group_index, row_indices)[:2]):
            raise InputError(
                "`calibrate` requires held-out rows, but the frame contains training rows; use "
                "`model.calibrate()` for out-of-bag calibration on the training rows"
            )
        if forest.task.recalibrates_on_held_out_rows:
            scored_rows = compute_raw_scores(
                *build_labeled_source(group_index, select_validation_rows(forest, row_indices)),
                Workers.from_thread_pool(),
            )
            forest = with_calibration(
                forest, forest.task.fit_calibration(*scored_rows, forest.rule.baseline)
            )
        group_scores = previous_scores[group_index]
        error_model = (
            group_scores.error_model
            if group_scores is not None and len(group_scores.scores)
            else None
        )
        conformity_scores = compute_conformity_scores(
            *build_labeled_source(group_index, row_indices),
            make_fixed_error_model_factory(error_model),
        )
        is_nonnegative = conformity_scores.is_nonnegative and _has_nonnegative_targets(
            forest, group_scores
        )
        conformity_scores = conformity_scores._replace(
            is_held_out=True, is_nonnegative=is_nonnegative
        )
        forests.append(replace(forest, conformity_scores=conformity_scores))
    return replace(model_state, forests=tuple(forests))


def _has_nonnegative_targets(
    forest: GroupForest, conformity_scores: ConformityScores | None
) -> bool:
    """Return whether all training targets were >= 0, from `conformity_scores` or leaf values."""
    if conformity_scores is not None:
        return conformity_scores.is_nonnegative
    return not forest.trees.is_boosted and forest.leaf_encoding.has_nonnegative_values(forest.trees)
