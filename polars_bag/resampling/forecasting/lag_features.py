"""Expressions on the response's own past, relative to the level and scale at the origin."""

from collections.abc import Iterator, Sequence

import polars as pl

from polars_bag.resampling.forecasting.history import (
    ALL_HISTORY,
    LEVEL,
    ORIGIN,
    SCALE,
    STEP,
    History,
)
from polars_bag.resampling.forecasting.lags import Lag

_TREND_CYCLE_COUNTS = (1, 4, 12)
_RECENT_CYCLE_COUNT = 4
_MAX_CYCLE_COUNT = 12


def compute_baselines(history: History, lags: Sequence[Lag], cases: pl.DataFrame) -> pl.Series:
    """Return the seasonal-naive forecasts: at the first lag with a response, or the latest one."""
    indices = [*(pl.lit(lag.find_known_indices(cases)) for lag in lags), ORIGIN]
    return cases.select(pl.coalesce(map(history.get_values, indices))).to_series()


def build_lag_features(history: History, lags: Sequence[Lag], cases: pl.DataFrame) -> pl.DataFrame:
    """Return features without missing values: one that the history lacks equals the level."""
    cycle_length = history.cycle_length
    # A series that ended early is further from its origin than any training case.
    cases = cases.with_columns(STEP.clip(upper_bound=history.panel.grid.horizon))
    scales = SCALE.replace(0, None)
    response_counts = history.means.count_values(ORIGIN, ALL_HISTORY)
    features = {
        "step": STEP,
        "level": LEVEL / scales,
        "volatility": history.changes.compute_means(ORIGIN, cycle_length) / scales,
        "history_length": response_counts.clip(upper_bound=_RECENT_CYCLE_COUNT * cycle_length),
    }
    features |= {name: values / scales for name, values in _iter_deviations(history, lags, cases)}
    return cases.select(
        values.fill_null(0).cast(pl.Float32).alias(name) for name, values in features.items()
    )


def _iter_deviations(
    history: History, lags: Sequence[Lag], cases: pl.DataFrame
) -> Iterator[tuple[str, pl.Expr]]:
    """Yield simple forecasts, each as a deviation from the level."""
    cycle_length, compute_means = history.cycle_length, history.means.compute_means
    window_lengths = {1, 2, 4, 12, *(lag.step_count for lag in lags)}
    window_lengths |= {count * cycle_length for count in (2, 4, 12)}
    for length in sorted(window_lengths - {cycle_length}):
        yield f"mean_{length}", compute_means(ORIGIN, length) - LEVEL
    half_spans = (ORIGIN - pl.col("first_response_index") + 1) // 2
    # Whole cycles, so that a slope excludes the seasonal pattern.
    half_spans -= pl.when(half_spans >= cycle_length).then(half_spans % cycle_length).otherwise(0)
    for cycle_count in _TREND_CYCLE_COUNTS:
        lengths = _evaluate_once(cases, half_spans.clip(upper_bound=cycle_count * cycle_length))
        changes = compute_means(ORIGIN, lengths) - compute_means(ORIGIN - lengths, lengths)
        distances = STEP + (cycle_length - 1) / 2
        yield f"trend_{cycle_count * cycle_length}", changes / lengths * distances
    for lag in lags:
        for name, deviations in _iter_seasonal_deviations(history, lag, cases):
            yield f"lag_{lag.step_count}{name}", deviations


def _iter_seasonal_deviations(
    history: History, lag: Lag, cases: pl.DataFrame
) -> Iterator[tuple[str, pl.Expr]]:
    cycle_length, compute_means = history.cycle_length, history.means.compute_means

    def compute_centered_means(indices: pl.Expr, length: int) -> pl.Expr:
        ends = pl.when(indices >= 0).then((indices + length // 2).clip(upper_bound=ORIGIN))
        return _evaluate_once(
            cases, compute_means(_evaluate_once(cases, ends.otherwise(-1)), length)
        )

    target_lags = _list_earlier_indices(lag, lag.find_known_indices(cases))
    origin_lags = _list_earlier_indices(lag, lag.find_previous_indices(cases["origin"]))
    values = [history.get_values(indices) for indices in target_lags]
    # A seasonal effect is the difference between a value and the mean of the cycle around it.
    effects = [
        lagged_values - compute_centered_means(indices, lag.step_count)
        for lagged_values, indices in zip(values, target_lags, strict=True)
    ]
    target_effects = _compute_mean(cases, effects)
    recent_means = _compute_mean(cases, values[:_RECENT_CYCLE_COUNT])
    yield "", values[0].fill_null(recent_means) - LEVEL
    yield "_mean", recent_means - LEVEL
    yield "_recent_effect", _compute_mean(cases, effects[:_RECENT_CYCLE_COUNT])
    yield "_effect", target_effects
    origin_cycle_means = [
        compute_centered_means(indices, lag.step_count) for indices in origin_lags
    ]
    for length in sorted({1, cycle_length} - {lag.step_count}):
        origin_effects = [
            compute_means(indices, length) - cycle_means
            for indices, cycle_means in zip(origin_lags, origin_cycle_means, strict=True)
        ]
        adjusted_means = compute_means(ORIGIN, length) - _compute_mean(cases, origin_effects)
        yield f"_adjusted_mean_{length}", adjusted_means + target_effects - LEVEL
    if lag.step_count > cycle_length:
        earlier_levels = compute_means(origin_lags[0], cycle_length)
        yield "_level_change", compute_centered_means(target_lags[0], cycle_length) - earlier_levels


def _list_earlier_indices(lag: Lag, indices: pl.Series) -> list[pl.Expr]:
    """Return `indices`, and those that are whole lags before them."""
    earlier_indices = [indices]
    while (
        len(earlier_indices) < _MAX_CYCLE_COUNT
        and ((indices := lag.find_previous_indices(indices)) >= 0).any()
    ):
        earlier_indices.append(indices)
    return [pl.lit(indices) for indices in earlier_indices]


def _compute_mean(cases: pl.DataFrame, terms: Sequence[pl.Expr]) -> pl.Expr:
    """Return the mean of the non-null `terms` of each case."""
    columns = cases.select(term.alias(str(index)) for index, term in enumerate(terms))
    # `mean_horizontal` adds floats in an order that depends on the threads.
    sums = sum(pl.col(name).fill_null(0) for name in columns.columns)
    counts = pl.sum_horizontal(pl.all().is_not_null())
    return _evaluate_once(columns, sums / counts.replace(0, None))


def _evaluate_once(frame: pl.DataFrame, expression: pl.Expr) -> pl.Expr:
    """Return the values of `expression` as a literal, for use in several other expressions."""
    return pl.lit(frame.select(expression).to_series())
