"""Quantile histograms of ordered columns.

`points` holds the lower edge of each cell (bin) and then the maximum, which the last cell includes.
A frequent value, or a repeated value at a quantile, is a *point mass*: its cell ends at the next
float. The *mass* of a cell is its row count or weight sum.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from polars_bag.data.calendar import MICROSECONDS_PER_DAY
from polars_bag.runtime.types import Array

EMPTY_POINTS = np.array([np.inf, -np.inf])
# The edges of a cell that contains 1970-01-01 in any time zone.
EPOCH_EDGES = np.array([-MICROSECONDS_PER_DAY, MICROSECONDS_PER_DAY], np.float64)
_MAX_QUANTILE_COUNT = 20  # finer than deciles, so that merged deciles are accurate
_MIN_CELL_ROWS = 5  # mean rows per cell, so that a small table's values and weights are not exposed
# A point mass of this size gets a cell even between quantiles, since interpolation would smooth it.
_MIN_POINT_MASS_FRACTION = 0.02
_MERGE_ITERATIONS = 20
_FLOAT64_TOLERANCE = 2.0**-50
_FLOAT32_TOLERANCE = 2.0**-23
_FLOAT16_TOLERANCE = 2.0**-10
_MAX_TOLERANCE_FRACTION = 0.01  # relative to the value range; limits columns with a large offset


def select_points(
    edges: Array,
    maximum: float,
    masses: Sequence[Array],
    is_point_mass: Array,
    row_count: int,
) -> Array:
    """Return the quantiles and point masses of each of `masses`, which have an entry per edge."""
    quantile_count = _MAX_QUANTILE_COUNT
    if row_count < _MIN_CELL_ROWS * _MAX_QUANTILE_COUNT:
        quantile_count //= 2
    quantiles = np.arange(1, quantile_count) / quantile_count
    min_fraction = max(_MIN_POINT_MASS_FRACTION, _MIN_CELL_ROWS / row_count)
    selected_edges = [edges[:1]]
    for mass in masses:
        cumulative_mass = np.cumsum(mass)
        edge_indices = np.searchsorted(
            cumulative_mass[:-1], quantiles * cumulative_mass[-1], side="right"
        )
        # A cell for a maximum that does not repeat would be empty on new data.
        edge_indices = edge_indices[(edges[edge_indices] < maximum) | is_point_mass[edge_indices]]
        is_large_point_mass = is_point_mass & (mass >= min_fraction * cumulative_mass[-1])
        edge_indices = np.append(edge_indices, np.flatnonzero(is_large_point_mass))
        point_mass_edges = edges[edge_indices[is_point_mass[edge_indices]]]
        selected_edges += [
            edges[edge_indices],
            get_next_floats(point_mass_edges[point_mass_edges < maximum]),
        ]
    points: Array = np.append(np.unique(np.concatenate(selected_edges)), maximum) + 0.0
    return points


def add_epoch_cell(points: Array) -> Array:
    """Return `points` with a cell for 1970-01-01, if that date is within their range."""
    epoch_edges = EPOCH_EDGES[(points[0] < EPOCH_EDGES) & (points[-1] > EPOCH_EDGES)]
    return np.append(np.union1d(points[:-1], epoch_edges), points[-1])


def get_next_floats(values: Array) -> Array:
    with np.errstate(over="ignore", under="ignore"):
        next_floats: Array = np.nextafter(values, np.inf)
    return next_floats


def find_point_masses(points: Array) -> Array:
    """Return whether each cell of `points` contains a single value."""
    is_point_mass: Array = points[1:] <= get_next_floats(points[:-1])
    return is_point_mass


def get_tolerance(training_dtype: Any, frame_dtype: Any) -> float:
    """Return the relative difference that a cast between float dtypes can cause."""
    if pl.Float16 in (training_dtype, frame_dtype):
        return _FLOAT16_TOLERANCE
    if training_dtype.is_float() or frame_dtype == pl.Float32:
        return _FLOAT32_TOLERANCE
    return _FLOAT64_TOLERANCE


def compute_thresholds(points: Array, tolerance: float) -> Array:
    """Return `points` shifted by the relative `tolerance`, so that rounding changes no cell."""
    is_upper_edge = np.append(False, find_point_masses(points))
    is_finite = np.abs(points) < np.finfo(np.float64).max
    with np.errstate(over="ignore", under="ignore"):
        margins = tolerance * np.abs(np.where(is_finite, points, 0))
        finite_points = points[is_finite]
        if len(finite_points) and finite_points[-1] > finite_points[0]:
            margins = np.minimum(
                margins, _MAX_TOLERANCE_FRACTION * (finite_points[-1] - finite_points[0])
            )
        is_upper_edge[-1] = True
        thresholds: Array = np.where(is_upper_edge, points + margins, points - margins)
    return np.maximum.accumulate(thresholds, out=thresholds)


def find_cells(thresholds: Array, values: Array) -> Array:
    """Return the 1-based cell index of `values`: 0 below the range, cell count + 1 above it."""
    cell_indices: Array = np.searchsorted(thresholds[:-1], values, side="right")
    cell_indices += values > thresholds[-1]
    return cell_indices


def merge_masses(points: Sequence[Array], masses: Sequence[Array], edges: Array) -> Array:
    """Return the mass of several histograms in the cells of `edges`, which include all `points`.

    This is Turnbull's estimator for interval-censored data, initialized with uniform cells. Each
    cell's mass is distributed according to the other histograms, so gaps between ties stay empty.
    """
    start_indices = np.concatenate(
        [np.searchsorted(edges, histogram_points[:-1]) for histogram_points in points]
    )
    stop_indices = np.concatenate(
        [
            np.append(
                np.searchsorted(edges, histogram_points[1:-1]),
                np.sum(edges <= histogram_points[-1]),
            )
            for histogram_points in points
        ]
    )
    stop_indices = np.maximum(stop_indices, start_indices + 1)
    input_masses = np.concatenate(masses)
    mass_below = sum(
        _interpolate_mass_below(*points_and_mass, edges)
        for points_and_mass in zip(points, masses, strict=True)
    )
    merged_mass: Array = np.maximum(np.diff(mass_below, append=input_masses.sum()), 0)
    for _ in range(_MERGE_ITERATIONS):
        cumulative_mass = np.append(0, np.cumsum(merged_mass))
        covered_mass = np.maximum(
            cumulative_mass[stop_indices] - cumulative_mass[start_indices], input_masses
        )
        mass_ratios = np.divide(
            input_masses, covered_mass, out=np.zeros(len(input_masses)), where=input_masses > 0
        )
        ratio_deltas = np.bincount(
            np.append(start_indices, stop_indices),
            np.append(mass_ratios, -mass_ratios),
            len(edges) + 1,
        )
        merged_mass *= np.maximum(np.cumsum(ratio_deltas)[:-1], 0)
    return merged_mass


def _interpolate_mass_below(points: Array, mass: Array, values: Array) -> Array:
    """Return the mass below each of `values`, assuming that it is uniform within each cell."""
    cell_indices = np.maximum(np.searchsorted(points[:-1], values, side="right") - 1, 0)
    lower_edges = points[cell_indices]
    upper_edges = points[cell_indices + 1]
    with np.errstate(all="ignore"):
        fractions = np.nan_to_num((values - lower_edges) / (upper_edges - lower_edges), nan=0.5)
    fractions = np.where(values <= lower_edges, 0, np.clip(fractions, 0, 1))
    mass_below: Array = np.append(0, np.cumsum(mass))[cell_indices] + fractions * mass[cell_indices]
    return mass_below
