"""Prediction intervals of a forecast, from cross-validated errors on blocks of its history."""

import numpy as np
import polars as pl

from polars_bag.forest import conformal
from polars_bag.resampling.forecasting.history import (
    ALL_HISTORY,
    ORIGIN,
    SCALE,
    VALUE,
    History,
    RollingMeans,
)
from polars_bag.resampling.forecasting.shared_model import SharedModel
from polars_bag.resampling.time_series.backtest_intervals import compute_new_period_inflation
from polars_bag.runtime.types import Array

_MAX_BLOCKS_PER_FOLD = 4
_MIN_BLOCK_HORIZONS = 2
_MAX_LEVEL_RATIO = 1000
_RATIO_RANGE = (0.05, 50)
_RIDGE_PENALTY = 0.01
_ITERATION_COUNT = 15
_MAX_ERROR_RATIO = 5  # limits the influence of one error on the fitted scales
_MIN_ERROR_FRACTION = 1e-3
_ZERO_WINDOW_LENGTH = 28
_MIN_ZERO_FRACTION = 0.25
_MIN_GROUP_SIZE = 1000


def compute_forecast_bounds(
    model: SharedModel, predictions: Array, confidence_level: float
) -> Array:
    """Return the bounds of `predictions` with shape (cases, 2); NaN if the history is too short."""
    history, horizon, origin = model.history, model.grid.horizon, model.grid.origin_index
    held_out_rows, held_out_predictions = _cross_predict_blocks(model)
    residuals = model.responses[held_out_rows] - held_out_predictions
    held_out_cases, cases = model.cases[held_out_rows], model.cases[model.train_count :]
    all_cases = pl.concat([held_out_cases, cases])
    all_scales = _fit_error_scales(
        model, all_cases, np.append(held_out_predictions, predictions), residuals
    )
    held_out_scales, error_scales = np.split(all_scales, [len(residuals)])
    # Where 0 is a common response, a slightly positive lower bound would exclude it.
    held_out_zero_bounds, has_zero_bound = np.split(
        _find_frequent_zeros(history, all_cases) & model.is_nonnegative, [len(residuals)]
    )
    bounds = np.empty((len(predictions), 2))
    for is_zero_group in np.unique(has_zero_bound):
        # Their miscoverage is one-sided, so they are calibrated separately if there are enough.
        is_used = held_out_zero_bounds == is_zero_group
        is_used |= is_used.sum() < _MIN_GROUP_SIZE
        score_range = _calibrate_score_range(
            (residuals / held_out_scales)[is_used],
            held_out_zero_bounds[is_used],
            (origin - held_out_cases["target"].to_numpy()[is_used]) // horizon,
            confidence_level,
        )
        is_member = has_zero_bound == is_zero_group
        bounds[is_member] = conformal.compute_bounds(
            predictions, np.zeros(len(predictions)), error_scales, score_range, model.is_nonnegative
        )[is_member]
    bounds[has_zero_bound & ~np.isnan(bounds[:, 0]), 0] = 0
    bounds[error_scales == 0] = predictions[error_scales == 0, None]
    bounds[cases["target"].to_numpy() - origin > (origin + 1) // 2] = np.nan
    return bounds


def _cross_predict_blocks(model: SharedModel) -> tuple[Array, Array]:
    """Return rows of `model.cases` and their predictions, from two folds of alternating blocks.

    Shocks that all series share are rare, so the errors must come from the whole history.
    """
    time_count, horizon = model.grid.origin_index + 1, model.grid.horizon
    block_count = 2 * np.clip(
        time_count // (2 * _MIN_BLOCK_HORIZONS * horizon), 1, _MAX_BLOCKS_PER_FOLD
    )
    cases = model.cases[: model.train_count]
    first_blocks, last_blocks = (
        (time_count - 1 - indices.to_numpy()) * block_count // time_count
        for indices in (cases["origin"] + 1, cases["target"])
    )
    # A case that spans two blocks would share its changes with cases of the other fold.
    even_rows, odd_rows = (
        np.flatnonzero((first_blocks == last_blocks) & (last_blocks % 2 == fold)) for fold in (0, 1)
    )
    return np.append(even_rows, odd_rows), np.append(
        model.fit_and_predict(odd_rows, even_rows), model.fit_and_predict(even_rows, odd_rows)
    )


def _find_frequent_zeros(history: History, cases: pl.DataFrame) -> Array:
    zeros = RollingMeans(history.panel, (VALUE == 0).cast(pl.Float64))
    fractions = zeros.compute_means(ORIGIN, _ZERO_WINDOW_LENGTH)
    return cases.select(fractions > _MIN_ZERO_FRACTION).to_series().to_numpy()


def _calibrate_score_range(
    scores: Array, has_zero_bound: Array, period_ids: Array, confidence_level: float
) -> tuple[float, float]:
    """Return the lower and upper score of an interval that contains 0; NaN for too few scores."""
    if not np.isfinite(conformal.compute_score_range(np.sort(scores), confidence_level)).all():
        return np.nan, np.nan
    if not np.ptp(scores):
        return -abs(scores[0]), abs(scores[0])
    # The skew of the errors persists, but their bias need not. So a bias only widens the interval.
    lower, upper = conformal.compute_score_range(np.sort(scores - scores.mean()), confidence_level)
    min_offset = _MIN_ERROR_FRACTION * float(scores.std())
    lower, upper = min(lower, -min_offset), max(upper, min_offset)
    required_factors = np.maximum(scores / upper, np.where(has_zero_bound, 0, scores / lower))
    factor = -conformal.compute_lower_score(np.sort(-required_factors), 1 - confidence_level)
    factor *= compute_new_period_inflation(scores, period_ids, confidence_level)
    return factor * lower, factor * upper


def _fit_error_scales(
    model: SharedModel, cases: pl.DataFrame, predictions: Array, residuals: Array
) -> Array:
    """Return each case's expected absolute error, up to a factor, from the leading `residuals`.

    It is the series' scale, times powers of the step and of five measures of the series.
    """
    history, horizon = model.history, model.grid.horizon
    scales = cases["scale"].to_numpy()
    if not residuals.any():
        return scales
    held_out = slice(len(residuals))
    positive_scales = np.where(scales > 0, scales, 1)

    def compute_log_ratios(values: pl.Expr) -> Array:
        ratios = (values / SCALE.replace(0, None)).fill_null(1).clip(*_RATIO_RANGE)
        log_ratios: Array = cases.select(ratios.log()).to_series().to_numpy()
        return log_ratios - float(log_ratios[held_out].mean())

    def measure_changes(step_count: int) -> Array:
        changes = history.summarize_changes(step_count)
        return compute_log_ratios(history.compute_typical_changes(changes))

    cycle_length, max_distance = history.cycle_length, max(model.grid.origin_index // 4, 1)
    # Changes over a season measure the noise, without the seasonal pattern that the scale includes.
    seasonal_changes = measure_changes(
        min(model.lags[0].step_count if model.lags else 1, max_distance)
    )
    # Changes over the horizon, in whole cycles, distinguish a random walk from stationary noise.
    distant_changes = measure_changes(
        -(-horizon // cycle_length) * cycle_length if cycle_length <= max_distance else horizon
    )
    overall_changes = compute_log_ratios(history.changes.compute_means(ORIGIN, ALL_HISTORY))
    levels = cases["level"].to_numpy()
    growth = np.log((np.abs(predictions) + positive_scales) / (np.abs(levels) + positive_scales))
    # Shocks such as holidays are proportional to the level, even in a series that is smooth.
    relative_levels = np.log1p((np.abs(levels) / positive_scales).clip(max=_MAX_LEVEL_RATIO))
    relative_levels = (relative_levels - relative_levels[held_out].mean()) * model.is_nonnegative
    log_steps = np.log(cases["step"].to_numpy())
    log_steps -= log_steps[held_out].mean()
    design = np.array(
        [
            log_steps,
            log_steps * distant_changes,
            distant_changes,
            seasonal_changes,
            overall_changes,
            growth,
            relative_levels,
        ]
    )
    coefficients = _fit_log_linear(design[:, held_out], np.abs(residuals) / scales[held_out])
    step_exponents = (coefficients[0] + coefficients[1] * distant_changes).clip(0, 1)
    log_factors = step_exponents * log_steps + np.einsum("i,ij->j", coefficients[2:], design[2:])
    error_scales: Array = scales * np.exp(log_factors)
    return error_scales


def _fit_log_linear(design: Array, errors: Array) -> Array:
    """Return the slopes of a ridge gamma regression of `errors` on the rows of `design`."""
    errors = errors / errors.mean() + _MIN_ERROR_FRACTION
    design = np.vstack([np.ones(len(errors)), design - design.mean(axis=1, keepdims=True)])
    penalty = np.diag([0] + [_RIDGE_PENALTY * len(errors)] * (len(design) - 1))
    # `einsum` avoids BLAS, whose sums depend on its thread count.
    information = np.einsum("ik,jk->ij", design, design) + penalty
    coefficients = np.zeros(len(design))
    for _ in range(_ITERATION_COUNT):
        ratios = errors * np.exp(-np.einsum("i,ij->j", coefficients, design))
        gradient = np.einsum("ij,j->i", design, ratios.clip(max=_MAX_ERROR_RATIO) - 1)
        coefficients += np.linalg.solve(information, gradient - penalty @ coefficients)
    return coefficients[1:]
