"""The lags of a forecast, and the earlier time that each one refers to."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import polars as pl

from polars_bag.resampling.forecasting.panel import Panel
from polars_bag.resampling.forecasting.time_grid import (
    StepsOrDuration,
    TimeGrid,
    find_nearest_indices,
    validate_steps_or_duration,
)
from polars_bag.resampling.time_series.periods import offset_ticks_by
from polars_bag.runtime.checks import InputError
from polars_bag.runtime.types import Array

Lags = Literal["auto"] | Sequence[StepsOrDuration]

# Per longest step in days: the automatic lags, with the baseline's first.
_AUTOMATIC_LAGS: dict[float, tuple[str, ...]] = {
    1 / 1440: ("1d", "1h"),
    0.5: ("1w", "1d"),
    3.5: ("1w", "52w"),
    200: ("1y",),
}
_MAX_DETECTION_SERIES = 200
_MIN_SEASONAL_AUTOCORRELATION = 0.1
_MIN_SEASONAL_Z_SCORE = 4


@dataclass(frozen=True)
class Lag:
    step_count: int  # the typical length, in steps
    # Per index of the grid, the index one lag earlier, or -1. The last entry maps -1 to itself.
    previous_indices: Array

    def find_previous_indices(self, indices: pl.Series) -> pl.Series:
        return pl.Series(self.previous_indices).gather(indices)

    def find_known_indices(self, cases: pl.DataFrame) -> pl.Series:
        """Return the latest index up to the origin that is whole lags before the target, or -1."""
        indices, origins = cases["target"].to_numpy(), cases["origin"].to_numpy()
        # Jumps of 1, 2, 4, ... lags, since a series may have ended years before the target.
        jumps = [self.previous_indices]
        while (jumps[-1][indices] > origins).any():
            jumps.append(jumps[-1][jumps[-1]])
        for jump in reversed(jumps[:-1]):
            indices = np.where(jump[indices] > origins, jump[indices], indices)
        return self.find_previous_indices(pl.Series(indices))


def validate_lags(lags: Any, time_dtype: pl.DataType) -> Lags:
    if isinstance(lags, str) and lags == "auto":
        return "auto"
    if isinstance(lags, str) or not isinstance(lags, Sequence | np.ndarray):
        raise InputError(
            f'`lags` must be "auto" or a list of step counts or durations, got {lags!r}'
        )
    return tuple(validate_steps_or_duration("lags", lag, time_dtype) for lag in lags)


def resolve_lags(lags: Lags, panel: Panel) -> list[Lag]:
    """Return the lags that are longer than one step and that the history spans."""
    lengths = _choose_lags(panel) if isinstance(lags, str) else lags
    lag_by_step_count: dict[int, Lag] = {}
    for length in lengths:
        lag = _build_lag(length, panel.grid)
        if lag.step_count > 1 and lag.previous_indices[panel.grid.origin_index + 1] >= 0:
            lag_by_step_count.setdefault(lag.step_count, lag)
    return list(lag_by_step_count.values())


def _build_lag(length: StepsOrDuration, grid: TimeGrid) -> Lag:
    indices = np.arange(len(grid.times))
    if isinstance(length, int):
        previous_indices = np.maximum(indices - length, -1)
    else:
        assert grid.local_microseconds is not None
        lagged_times = offset_ticks_by(grid.local_microseconds, pl.Datetime("us"), length, -1)
        # A local time that a clock change repeats maps to its first occurrence.
        sorted_times = np.maximum.accumulate(grid.local_microseconds)
        nearest_indices = find_nearest_indices(sorted_times, lagged_times)
        previous_indices = np.minimum(nearest_indices, indices - 1)
        previous_indices[lagged_times < sorted_times[0] - np.diff(sorted_times[:2]) // 2] = -1
    step_counts = (indices - previous_indices)[previous_indices >= 0]
    step_count = int(np.median(step_counts)) if len(step_counts) else len(indices)
    return Lag(step_count, np.append(previous_indices, -1).astype(np.int32))


def _choose_lags(panel: Panel) -> Sequence[StepsOrDuration]:
    if panel.grid.local_microseconds is None:
        return _detect_season(_sample_series(panel))
    step_days = panel.grid.step_days
    return next((lags for limit, lags in _AUTOMATIC_LAGS.items() if step_days <= limit), ())


def _sample_series(panel: Panel) -> Array:
    """Return some series as the rows of a matrix, each from its own start, padded with NaN."""
    spans = panel.spans.gather_every(panel.spans.height // _MAX_DETECTION_SERIES + 1)
    first_rows = spans[["first_row"]].to_numpy()
    last_rows = spans.select(pl.col("row_offset") + pl.col("last_index")).to_numpy()
    row_indices = first_rows + 1 + np.arange((last_rows - first_rows).max())
    row_indices = np.where(row_indices <= last_rows, row_indices, first_rows)
    return panel.rows["value"].gather(row_indices.ravel()).to_numpy().reshape(row_indices.shape)


def _detect_season(values: Array) -> list[int]:
    """Return the shortest strong period of the pooled autocorrelation, if there is one."""
    changes = np.diff(values)
    is_observed = ~np.isnan(changes)
    changes = np.where(is_observed, changes, 0)
    means = changes.sum(axis=1, keepdims=True) / is_observed.sum(axis=1, keepdims=True).clip(1)
    changes = (changes - means) * is_observed
    changes /= np.abs(changes).max(initial=0) or 1  # so that the squares cannot overflow
    norms = np.sqrt((changes**2).sum(axis=1))
    time_count = changes.shape[1]
    if time_count < 6 or not norms.any():
        return []
    spectra = np.fft.rfft(changes[norms > 0] / norms[norms > 0, None], 2 * time_count)
    autocorrelations = np.fft.irfft((np.abs(spectra) ** 2).mean(axis=0))[: time_count // 2 + 1]
    threshold = max(
        _MIN_SEASONAL_AUTOCORRELATION, _MIN_SEASONAL_Z_SCORE / np.sqrt(is_observed.sum())
    )
    # A period follows a negative autocorrelation; before one, the series is merely smooth.
    peaks = np.where(np.minimum.accumulate(autocorrelations) < 0, autocorrelations, 0)
    if peaks.max() < threshold:
        return []
    period = int(peaks.argmax())
    is_divisor = period % np.arange(len(peaks)).clip(1) == 0
    return [int(np.argmax(is_divisor & (peaks >= 0.8 * peaks[period])))]
