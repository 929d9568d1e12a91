"""The grid values of one feature, from a frame's column or from the model's training profile."""

import numpy as np
import polars as pl

from polars_bag.data import dtypes, histogram
from polars_bag.data.column_access import replace_missing_with_null
from polars_bag.data.digests import compute_digests
from polars_bag.data.feature_schema import Feature
from polars_bag.data.profile import ColumnProfile
from polars_bag.runtime.messages import emit_warning
from polars_bag.runtime.types import Array

MAX_GRID_SIZE = 1000


def build_frame_axis(values: pl.Series, feature: Feature, grid_size: int) -> pl.Series:
    """Return the distinct `values`, or `grid_size` quantiles if their count exceeds `grid_size`.

    For a categorical `feature`, return its `MAX_GRID_SIZE` most frequent categories instead.
    """
    values = replace_missing_with_null(values).drop_nulls()
    if feature.categories is not None:
        categories, counts = values.value_counts().sort(values.name)
        return _select_frequent_categories(feature, categories, counts.to_numpy())
    if values.n_unique() <= grid_size:
        return values.unique().sort()
    quantile_indices = ((np.arange(grid_size) + 0.5) / grid_size * len(values)).astype(np.int64)
    return values.sort()[quantile_indices].unique(maintain_order=True)


def _select_frequent_categories(
    feature: Feature, categories: pl.Series, counts: Array
) -> pl.Series:
    if len(categories) <= MAX_GRID_SIZE:
        return categories
    emit_warning(
        f"the grid is truncated to the {MAX_GRID_SIZE:,} most frequent of the "
        f"{len(categories):,} categories of {feature.name!r}"
    )
    return categories[np.sort(np.argsort(-counts.astype(np.int64), kind="stable")[:MAX_GRID_SIZE])]


def get_training_axis_dtype(feature: Feature) -> pl.DataType:
    return feature.dtype if feature.categories is None else feature.categories.dtype


def build_training_axis(profile: ColumnProfile, feature: Feature, grid_size: int) -> pl.Series:
    """Return the training categories of `feature`, or up to `grid_size` values in its range."""
    if profile.is_empty:
        return pl.Series(dtype=get_training_axis_dtype(feature))
    if feature.categories is not None:
        return _find_training_categories(profile, feature, feature.categories)
    tick_size = 0.0 if feature.dtype.is_float() else float(dtypes.get_tick_size(feature.dtype))
    values = _interpolate_histogram_edges(profile, grid_size, tick_size)
    if feature.dtype.is_float():
        return pl.Series(values).cast(feature.dtype).unique(maintain_order=True)
    origin_ticks = int(profile.origin / dtypes.get_tick_size(feature.dtype))
    ticks = [origin_ticks + int(tick) for tick in np.unique(np.rint(values / tick_size))]
    return _convert_ticks(ticks, feature.dtype).drop_nulls()


def _find_training_categories(
    profile: ColumnProfile, feature: Feature, categories: pl.Series
) -> pl.Series:
    cell_indices = profile.find_category_cells(compute_digests(categories), False)
    common_cells = 1 + np.arange(len(profile.points))
    if unnamed_count := len(np.setdiff1d(common_cells, cell_indices)):
        emit_warning(
            f"the grid lacks {unnamed_count:,} of the training categories of {feature.name!r}, "
            "because a compact or loaded model stores only the categories that its splits name; "
            "save it with `training_data=True` to keep all"
        )
    is_known = cell_indices < len(profile.counts) - 1
    if profile.is_format_2:  # its rare categories share the last cell
        is_known |= profile.counts[-1] > 0
    # A rare category's cell is a hash bucket, whose count is not the category's.
    counts = profile.counts[cell_indices] * np.isin(cell_indices, common_cells)
    return _select_frequent_categories(feature, categories.filter(is_known), counts[is_known])


def _interpolate_histogram_edges(profile: ColumnProfile, grid_size: int, tick_size: float) -> Array:
    """Return up to `grid_size` values from the minimum to the maximum, equally many per cell.

    `tick_size` is the step between the values of an integer-based dtype, or 0 for floats.
    """
    points = profile.points
    is_point_mass = histogram.find_point_masses(points)
    is_occupied = profile.counts[1:] > 0
    # The edge after a point mass is not a training value.
    edges: Array = np.append(
        points[:-1][is_occupied & ~np.append(False, is_point_mass[:-1])], points[-1]
    )
    edges = np.union1d(edges, points[:-1][is_occupied & is_point_mass])
    edges = edges[np.isfinite(edges)]
    if not len(edges) or (is_point_mass[is_occupied].all() and len(edges) <= grid_size):
        return edges
    if tick_size and (n_steps := round((edges[-1] - edges[0]) / tick_size)) < grid_size:
        return np.linspace(edges[0], edges[-1], n_steps + 1)
    fractions = np.linspace(0, 1, grid_size) if grid_size > 1 else np.array([0.5])
    # Halved, because the difference of two finite edges can overflow.
    values: Array = 2 * np.interp(fractions * (len(edges) - 1), np.arange(len(edges)), edges / 2)
    return values


def _convert_ticks(ticks: list[int], dtype: pl.DataType) -> pl.Series:
    """Return `ticks` as `dtype`. A tick that rounding has moved outside its range becomes null."""
    if isinstance(dtype, pl.Decimal):
        return pl.Series([f"{tick}e-{dtype.scale}" for tick in ticks], dtype=pl.String).cast(
            dtype, strict=False
        )
    integer_dtype = dtype if dtype.is_integer() else pl.Int64
    return pl.Series(ticks, dtype=integer_dtype, strict=False).cast(dtype, strict=False)
