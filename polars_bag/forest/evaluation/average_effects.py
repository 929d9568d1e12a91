"""Average treatment effects of the training rows, from doubly robust scores."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from polars_bag.data.column_access import (
    PerRowInput,
    evaluate_per_row,
    hstack_columns,
    resolve_input_columns,
)
from polars_bag.data.groups import partition_rows, prepend_keys
from polars_bag.data.roles import get_value_name
from polars_bag.data.weights import get_weights_or_ones
from polars_bag.forest.evaluation.training_columns import restore_training_columns
from polars_bag.forest.prediction.oob_masks import build_oob_rows
from polars_bag.forest.prediction.prediction import compute_predictions
from polars_bag.forest.prediction.tree_selection import select_trees
from polars_bag.forest.state import ModelState
from polars_bag.metrics.confidence_intervals import (
    SamplingDesign,
    Uncertainty,
    compute_moments,
    compute_score_bounds,
    estimate_variance_df,
    warn_null_bounds,
)
from polars_bag.runtime.checks import InputError
from polars_bag.runtime.types import Array

_EFFECT_SCHEMA = dict.fromkeys(("estimate", "lower", "upper"), pl.Float64())
_TOO_FEW_UNITS_REASON = "a slice has fewer than two rows or clusters in an arm of `treatment`"


class EffectScores(NamedTuple):
    """Per row of the training frame. A row that was not trained on has weight 0."""

    scores: Array  # unbiased estimates of the rows' effects
    weights: Array
    unit_ids: Array
    is_treated: Array

    def take_rows(self, row_indices: Array) -> "EffectScores":
        return EffectScores(*(values[row_indices] for values in self))


def compute_effect_scores(model_state: ModelState, operation_name: str) -> EffectScores:
    """Return the augmented inverse propensity weighted scores, with out-of-bag effects."""
    selection = select_trees(model_state.n_trees)
    oob_groups = build_oob_rows(model_state, selection, operation_name)
    n_rows = oob_groups[0].training_state.training_data.n_input_rows
    row_sources = [oob_rows.row_source for oob_rows in oob_groups]
    effects = compute_predictions(row_sources, n_rows, selection, []).values
    result = EffectScores(effects, np.zeros(n_rows), np.arange(n_rows), np.zeros(n_rows, np.bool_))
    for oob_rows in oob_groups:
        training_data = oob_rows.training_state.training_data
        row_indices = training_data.row_indices
        residuals = training_data.treatment_residuals
        assert residuals is not None
        # W² / (e (1 - e)), where |W| is the probability of the other arm.
        factors = np.abs(residuals) / (1 - np.abs(residuals))
        result.scores[row_indices] += factors * (training_data.targets - effects[row_indices])
        result.weights[row_indices] = get_weights_or_ones(training_data.weights, len(row_indices))
        result.is_treated[row_indices] = residuals > 0
        if training_data.clusters is not None:
            result.unit_ids[row_indices] = row_indices[training_data.clusters]
    return result


def compute_average_effects(
    model_state: ModelState, by: PerRowInput | Sequence[PerRowInput] | None, confidence_level: float
) -> pl.DataFrame:
    effect_scores = compute_effect_scores(model_state, "`average_effect`")
    key_frame = _build_key_frame(model_state, by)
    trained_rows = np.flatnonzero(effect_scores.weights)
    keys, row_indices_by_slice = (
        partition_rows(key_frame[trained_rows], key_frame.columns)
        if key_frame.width
        else (key_frame, [np.arange(len(trained_rows))])
    )
    estimates = np.array(
        [
            _estimate_mean(effect_scores.take_rows(trained_rows[row_indices]), confidence_level)
            for row_indices in row_indices_by_slice
        ]
    )
    warn_null_bounds([_TOO_FEW_UNITS_REASON] if np.isnan(estimates).any() else [])
    return prepend_keys(
        keys, 1, pl.DataFrame(estimates, _EFFECT_SCHEMA, orient="row").fill_nan(None)
    )


def _build_key_frame(
    model_state: ModelState, by: PerRowInput | Sequence[PerRowInput] | None
) -> pl.DataFrame:
    """Return the model's group keys and `by`, for each row of the training frame."""
    items: list[Any] = [] if by is None else list(by) if isinstance(by, list | tuple) else [by]
    items = [
        *model_state.by,
        *(i for i in items if not (isinstance(i, str) and i in model_state.by)),
    ]
    source_names = [
        name
        for item in items
        for name in (
            [item]
            if isinstance(item, str)
            else item.meta.root_names()
            if isinstance(item, pl.Expr)
            else []
        )
    ]
    frame = restore_training_columns(model_state, list(dict.fromkeys(source_names)))
    for item in items:
        resolve_input_columns(frame, by=item)
    columns = [
        evaluate_per_row(frame, "by", item).alias(get_value_name(item) or "by") for item in items
    ]
    if len({column.name for column in columns}) < len(columns):
        raise InputError("`by` must not contain two keys with the same name; use `alias`")
    return hstack_columns(columns) if columns else pl.DataFrame()


def _estimate_mean(effect_scores: EffectScores, confidence_level: float) -> tuple[float, ...]:
    scores, weights, unit_ids, is_treated = effect_scores
    unit_count = min(len(np.unique(unit_ids[is_treated == arm])) for arm in (False, True))
    estimate = float(np.average(scores, weights=weights)) if unit_count else math.nan
    if unit_count < 2:
        return estimate, math.nan, math.nan
    design = SamplingDesign.from_clusters(weights, unit_ids)
    influence = design.sum_by_unit((scores - estimate) * (weights / weights.sum()))
    std_error = compute_moments(influence)[0] * design.inflation
    uncertainty = Uncertainty(
        df=min(design.df, 2 * unit_count - 2),
        influence_df=estimate_variance_df(influence, len(influence)),
    ).limit_df()
    return estimate, *compute_score_bounds(estimate, std_error, uncertainty, confidence_level)
