"""A small summary of each training column, against which new rows are compared."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np

from polars_bag.data import digests, dtypes, histogram
from polars_bag.data.digests import BUCKET_COUNT, Digests
from polars_bag.data.feature_schema import Feature
from polars_bag.data.rank_encoding import get_values_and_ranks
from polars_bag.kernels.tree.layout import RankedTable
from polars_bag.runtime.types import Array

_MIN_COMMON_ROWS = 5
_MIN_COMMON_FRACTION = 0.001
# Maximum ratio of borderline rows to pooled rows. Only small counts exceed it by chance.
_MAX_BORDERLINE_RATIO = 4
_MIN_RELATIVE_RANGE = 2**-30  # below this, float64 resolves an exact column too coarsely
BUCKET_CELLS = slice(-1 - BUCKET_COUNT, -1)


@dataclass(frozen=True, eq=False)
class ColumnProfile:
    """Training rows per cell. Cell 0 holds the missing values.

    An ordered column then has the cells of a `histogram` with `points`, relative to `origin`.

    A categorical column has a cell per common category, whose sorted exact digests are `points`;
    then the hash buckets of the rare categories; then a cell for the pooled categories, which were
    encoded as unknown in training.
    """

    points: Array
    counts: Array
    weights: Array | None = None  # per cell; None if the fit was unweighted
    squared_weight_sum: float = 0.0
    origin: int = 0
    normalized_digests: Array = field(default_factory=lambda: np.empty(0, np.uint64))
    bloom_filter: Array = field(default_factory=lambda: np.zeros(1, np.uint8))  # rare categories
    # Per bucket, the number of rows whose category would be unknown under leave-one-out.
    borderline_counts: Array = field(default_factory=lambda: np.zeros(BUCKET_COUNT, np.int64))
    is_format_2: bool = False

    @property
    def row_count(self) -> int:
        return int(self.counts.sum())

    @property
    def is_empty(self) -> bool:
        return not self.counts[1:].any()

    @property
    def is_categorical(self) -> bool:
        return bool(self.points.dtype == np.uint64)

    @property
    def value_range(self) -> tuple[float, float] | None:
        """The minimum and maximum in `to_numeric_array` units; None if categorical or empty."""
        if self.is_categorical or self.is_empty:
            return None
        return self.origin + float(self.points[0]), self.origin + float(self.points[-1])

    def get_mass(self, is_weighted: bool) -> Array:
        if is_weighted and self.weights is not None:
            return self.weights
        return self.counts.astype(np.float64)

    def compute_effective_size(self, is_weighted: bool) -> float:
        """Return the row count, or Kish's effective sample size if `is_weighted`."""
        if not is_weighted or self.weights is None:
            return self.row_count
        total_weight = float(self.weights.sum())
        return min(max(total_weight * total_weight / self.squared_weight_sum, 1), self.row_count)

    def find_category_cells(
        self, category_digests: Digests, allow_normalized: Array | bool
    ) -> Array:
        """Return the cell of each of `category_digests`; the last cell if unknown or pooled."""
        is_rare = digests.query_bloom_filter(self.bloom_filter, category_digests.normalized)
        bucket_indices = np.where(
            is_rare, digests.find_buckets(category_digests.normalized), BUCKET_COUNT
        )
        cell_indices = 1 + len(self.points) + bucket_indices
        if not len(self.points):
            return cell_indices
        if np.any(allow_normalized):
            distinct_digests, first_indices, digest_counts = np.unique(
                self.normalized_digests, return_index=True, return_counts=True
            )
            indices, is_found = _search_sorted(distinct_digests, category_digests.normalized)
            is_found &= (digest_counts[indices] == 1) & allow_normalized
            cell_indices = np.where(is_found, 1 + first_indices[indices], cell_indices)
        for lookup_digests in [category_digests.format_2] * self.is_format_2 + [
            category_digests.exact
        ]:
            indices, is_found = _search_sorted(self.points, lookup_digests)
            cell_indices = np.where(is_found, 1 + indices, cell_indices)
        return cell_indices


Profile: TypeAlias = dict[str, ColumnProfile]


def _search_sorted(sorted_values: Array, keys: Array) -> tuple[Array, Array]:
    indices = np.minimum(np.searchsorted(sorted_values, keys), len(sorted_values) - 1)
    return indices, sorted_values[indices] == keys


def compute_min_common_count(row_count: int) -> int:
    """Return the minimum row count for a category to have its own digest and cell."""
    return max(_MIN_COMMON_ROWS, math.ceil(_MIN_COMMON_FRACTION * row_count))


def compute_borderline_fraction(near_threshold_mass: float, pooled_mass: float) -> float:
    """Return the fraction of `near_threshold_mass` that may be unknown under leave-one-out.

    `near_threshold_mass` is the mass of the categories just above the pooling threshold.
    """
    max_borderline_mass = _MAX_BORDERLINE_RATIO * pooled_mass
    return (
        1.0
        if max_borderline_mass >= near_threshold_mass
        else max_borderline_mass / near_threshold_mass
    )


def build_profile(
    table: RankedTable, features: Sequence[Feature], weights: Array | None
) -> Profile:
    profile = {}
    squared_weight_sum = 0.0 if weights is None else float(np.square(weights).sum())
    for feature, column in zip(features, table.columns, strict=True):
        if feature.derivation is not None:
            continue
        values, ranks = get_values_and_ranks(table, column)
        masses = [np.bincount(ranks, minlength=len(values) + 1)]
        if weights is not None:
            masses.append(np.bincount(ranks, weights, len(values) + 1))
        summarize_column = (
            _summarize_ordered_column
            if feature.categories is None
            else _summarize_categorical_column
        )
        column_profile, cell_indices = summarize_column(
            feature, values, [mass[1:] for mass in masses]
        )
        cell_masses = [
            np.bincount(np.append(0, cell_indices), mass, len(column_profile.counts))
            for mass in masses
        ]
        profile[feature.name] = replace(
            column_profile,
            counts=cell_masses[0].astype(np.int64),
            weights=None if weights is None else cell_masses[1],
            squared_weight_sum=squared_weight_sum,
        )
    return profile


def _summarize_ordered_column(
    feature: Feature, values: Array, masses: Sequence[Array]
) -> tuple[ColumnProfile, Array]:
    """Return a profile with counts of 0, and the cell of each of `values`."""
    if not len(values):
        return ColumnProfile(histogram.EMPTY_POINTS, np.zeros(2, np.int64)), np.empty(0, np.intp)
    origin = 0
    if feature.exact_thresholds is not None:
        values, origin = _decode_exact_values(
            feature, feature.exact_thresholds[values.astype(np.intp) - 1]
        )
    counts = masses[0]
    points = histogram.select_points(values, values[-1], masses, counts > 1, int(counts.sum()))
    if dtypes.is_timestamp(feature.dtype):
        points = histogram.add_epoch_cell(points)
    tolerance = histogram.get_tolerance(feature.dtype, feature.dtype)
    cell_indices = histogram.find_cells(histogram.compute_thresholds(points, tolerance), values)
    return ColumnProfile(points, np.zeros(len(points), np.int64), origin=origin), cell_indices


def _decode_exact_values(feature: Feature, half_ticks: Array) -> tuple[Array, int]:
    """Return `half_ticks` as floats relative to an origin, which is nonzero only for precision."""
    half_tick = dtypes.get_tick_size(feature.dtype) / 2
    origin = 0
    if feature.dtype.is_temporal():  # rounded as in `to_numeric_array`
        return np.floor(half_ticks.astype(np.float64) * float(2 * half_tick)) / 2, 0
    minimum = int(half_ticks[0])
    maximum = int(half_ticks[-1])
    if maximum - minimum < _MIN_RELATIVE_RANGE * abs(minimum):
        origin = math.floor(minimum * half_tick)
    return subtract_origin(half_ticks, feature, origin), origin


def subtract_origin(half_ticks: Array, feature: Feature, origin: int) -> Array:
    """Return an exact column's values minus `origin`, rounded to float64 after subtracting."""
    half_tick = dtypes.get_tick_size(feature.dtype) / 2
    if origin:
        half_ticks = half_ticks.astype(object) - int(origin / half_tick)
    return half_ticks.astype(np.float64) * float(half_tick)


def _summarize_categorical_column(
    feature: Feature, codes: Array, masses: Sequence[Array]
) -> tuple[ColumnProfile, Array]:
    """Return a profile with counts of 0, and the cell of each of `codes`."""
    assert feature.categories is not None
    known_category_count = int(np.searchsorted(codes, feature.n_categories, side="right"))
    counts = masses[0][:known_category_count]
    pooled_row_count = int(masses[0][known_category_count:].sum())
    categories = feature.categories[codes[:known_category_count].astype(np.intp) - 1]
    is_common = counts >= compute_min_common_count(int(masses[0].sum()))
    common_indices = np.flatnonzero(is_common)
    rare_indices = np.flatnonzero(~is_common)
    common_digests = digests.compute_digests(categories[common_indices])
    rare_digests = digests.compute_normalized_digests(categories[rare_indices])
    category_digests, first_indices, inverse_indices = np.unique(
        common_digests.exact, return_index=True, return_inverse=True
    )
    cell_indices = np.full(len(codes), 1 + len(category_digests) + BUCKET_COUNT)
    cell_indices[common_indices] = 1 + inverse_indices
    cell_indices[rare_indices] = 1 + len(category_digests) + digests.find_buckets(rare_digests)
    # Good-Turing estimate. A category that drops from 3 rows to 2 is pooled, so it is unknown too.
    rare_counts = counts[rare_indices]
    bucket_indices = cell_indices[rare_indices] - 1 - len(category_digests)
    near_threshold_counts = rare_counts * ((rare_counts > 1) & (rare_counts <= 3))
    borderline_fraction = compute_borderline_fraction(near_threshold_counts.sum(), pooled_row_count)
    borderline_counts = np.bincount(
        bucket_indices,
        (rare_counts == 1) + near_threshold_counts * borderline_fraction,
        BUCKET_COUNT,
    )
    column_profile = ColumnProfile(
        category_digests,
        np.zeros(len(category_digests) + BUCKET_COUNT + 2, np.int64),
        normalized_digests=common_digests.normalized[first_indices],
        bloom_filter=digests.build_bloom_filter(rare_digests),
        borderline_counts=np.ceil(borderline_counts).astype(np.int64),
    )
    return column_profile, cell_indices


def merge_profiles(profiles: Sequence[Profile]) -> Profile:
    """Merge `profiles` into the profile of all their rows, estimating cells that do not align."""
    return {
        name: _merge_column_profiles([profile[name] for profile in profiles])
        for name in min(profiles, key=len)
    }


def _merge_column_profiles(profiles: Sequence[ColumnProfile]) -> ColumnProfile:
    nonempty_profiles = [profile for profile in profiles if not profile.is_empty] or [profiles[0]]
    if len(nonempty_profiles) == 1:
        merged_profile = nonempty_profiles[0]
    else:
        merged_profile = (
            _merge_categorical_profiles
            if nonempty_profiles[0].is_categorical
            else _merge_ordered_profiles
        )(nonempty_profiles)
    counts, weights = (
        np.append(
            sum(profile.get_mass(is_weighted)[0] for profile in profiles),
            merged_profile.get_mass(is_weighted)[1:],
        )
        for is_weighted in (False, True)
    )
    has_weights = any(profile.weights is not None for profile in profiles)
    squared_weight_sums = [
        profile.row_count if profile.weights is None else profile.squared_weight_sum
        for profile in profiles
    ]
    return replace(
        merged_profile,
        counts=counts.astype(np.int64),
        weights=weights if has_weights else None,
        squared_weight_sum=float(sum(squared_weight_sums)) if has_weights else 0.0,
        is_format_2=any(profile.is_format_2 for profile in nonempty_profiles),
    )


def _merge_ordered_profiles(profiles: Sequence[ColumnProfile]) -> ColumnProfile:
    origin = min((profile.origin for profile in profiles), key=abs)
    shifted_points = [
        _shift_points(profile.points, float(profile.origin - origin)) for profile in profiles
    ]
    # A maximum is an edge too, and so is the float after it, in case it is a point mass.
    maxima = np.array([points[-1] for points in shifted_points])
    edges = np.unique(np.concatenate([*shifted_points, histogram.get_next_floats(maxima)]))
    edges = edges[edges <= maxima.max()]
    masses = [
        histogram.merge_masses(
            shifted_points, [profile.get_mass(is_weighted)[1:] for profile in profiles], edges
        )
        for is_weighted in (False, True)
    ]
    row_count = round(masses[0].sum())
    is_point_mass = histogram.find_point_masses(np.append(edges, edges[-1]))
    points = histogram.select_points(edges, edges[-1], masses, is_point_mass, row_count)
    points = np.append(
        np.union1d(points[:-1], np.intersect1d(edges, histogram.EPOCH_EDGES)), points[-1]
    )
    cell_start_indices = np.searchsorted(edges, points[:-1])
    counts, weights = (np.append(0, np.add.reduceat(mass, cell_start_indices)) for mass in masses)
    counts = np.diff(np.cumsum(counts).round(), prepend=0)
    return ColumnProfile(points, counts.astype(np.int64), weights, origin=origin)


def _shift_points(points: Array, offset: float) -> Array:
    """Return `points + offset`, in which each point mass still ends at the next float."""
    if not offset:
        return points
    shifted_points = points + offset
    point_mass_indices = np.flatnonzero(histogram.find_point_masses(points)[:-1])
    shifted_points[point_mass_indices + 1] = histogram.get_next_floats(
        shifted_points[point_mass_indices]
    )
    return np.maximum.accumulate(shifted_points)


def merge_category_digests(profiles: Sequence[ColumnProfile]) -> tuple[Array, Array, list[Array]]:
    """Return the exact and normalized digests of common categories, and each profile's cells."""
    exact_digests = np.concatenate([profile.points for profile in profiles])
    normalized_digests = np.concatenate([profile.normalized_digests for profile in profiles])
    # Format version 2 stores normalized digests as `points`.
    if format_2_digests := [profile.points for profile in profiles if profile.is_format_2]:
        exact_digests = np.where(
            np.isin(normalized_digests, np.concatenate(format_2_digests)),
            normalized_digests,
            exact_digests,
        )
    category_digests, first_indices, inverse_indices = np.unique(
        exact_digests, return_index=True, return_inverse=True
    )
    rare_and_pooled_cells = 1 + len(category_digests) + np.arange(BUCKET_COUNT + 1)
    indices_by_profile = np.split(
        inverse_indices, np.cumsum([len(profile.points) for profile in profiles])[:-1]
    )
    return (
        category_digests,
        normalized_digests[first_indices],
        [
            np.r_[0, 1 + digest_indices, rare_and_pooled_cells]
            for digest_indices in indices_by_profile
        ],
    )


def _merge_categorical_profiles(profiles: Sequence[ColumnProfile]) -> ColumnProfile:
    category_digests, normalized_digests, cells_by_profile = merge_category_digests(profiles)
    cell_count = len(category_digests) + BUCKET_COUNT + 2
    total_cell_counts = np.bincount(
        np.concatenate(cells_by_profile),
        np.concatenate([profile.counts for profile in profiles]),
        cell_count,
    )
    counts, weights = np.zeros((2, cell_count))
    for profile, cell_indices in zip(profiles, cells_by_profile, strict=True):
        # A common category that this profile lacks may be counted in its hash bucket.
        absent_category_cells = np.setdiff1d(1 + np.arange(len(category_digests)), cell_indices)
        bucket_indices = digests.find_buckets(normalized_digests[absent_category_cells - 1])
        bucket_counts = profile.counts[BUCKET_CELLS]
        excess_counts = np.maximum(bucket_counts - np.median(bucket_counts), 0)
        fractions = (total_cell_counts[absent_category_cells] + 1) / np.bincount(
            bucket_indices, total_cell_counts[absent_category_cells] + 1
        )[bucket_indices]
        moved_counts = np.minimum(
            excess_counts[bucket_indices] * fractions,
            compute_min_common_count(profile.row_count) - 1,
        )
        source_cells = cell_indices[BUCKET_CELLS][bucket_indices]
        for merged_mass, mass in (
            (counts, profile.get_mass(False)),
            (weights, profile.get_mass(True)),
        ):
            moved_mass = (
                mass[BUCKET_CELLS][bucket_indices]
                * moved_counts
                / np.maximum(bucket_counts[bucket_indices], 1)
            )
            np.add.at(
                merged_mass,
                np.r_[cell_indices, absent_category_cells, source_cells],
                np.r_[mass, moved_mass, -moved_mass],
            )
    return ColumnProfile(
        category_digests,
        counts.round().astype(np.int64),
        np.maximum(weights, 0),
        normalized_digests=normalized_digests,
        bloom_filter=digests.merge_bloom_filters([profile.bloom_filter for profile in profiles]),
        borderline_counts=np.sum([profile.borderline_counts for profile in profiles], axis=0),
    )
