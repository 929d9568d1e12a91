"""Binning of profile cells, for comparing the training distribution with a frame's.

The groups of a model are pooled by summing their observed and expected counts per bin, so the
sampling variance depends on their total row count.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from polars_bag.data.calendar import MICROSECONDS_PER_DAY
from polars_bag.data.digests import BUCKET_COUNT, find_buckets
from polars_bag.data.histogram import EPOCH_EDGES
from polars_bag.data.profile import (
    BUCKET_CELLS,
    ColumnProfile,
    compute_borderline_fraction,
    compute_min_common_count,
    merge_category_digests,
)
from polars_bag.forest.evaluation.drift_statistics import BinnedComparison
from polars_bag.runtime.types import Array

MICROSECONDS_PER_YEAR = 365.25 * MICROSECONDS_PER_DAY
_DECILE_COUNT = 10
_MISSING_BIN, _EPOCH_BIN, _BELOW_BIN, _FIRST_DECILE_BIN = range(4)
_ABOVE_BIN = _FIRST_DECILE_BIN + _DECILE_COUNT
_DECILE_BINS = slice(_FIRST_DECILE_BIN, _ABOVE_BIN)
_MIN_CATEGORY_BIN_FRACTION = 0.02  # limits the bin count: each bin adds about 1 / row count to PSI
# Maximum range of event times between the outer deciles. Excludes columns such as birth dates.
_MAX_EVENT_SPAN = 8 * MICROSECONDS_PER_YEAR
_MIN_RECENT_FRACTION = 0.9


class GroupCounts(NamedTuple):
    """The cell counts of one column, over the frame rows that belong to one model group."""

    profile: ColumnProfile
    cell_counts: Array  # aligned with `profile.counts`
    below_range_count: int
    future_count: int  # timestamps above the training maximum by at most `_MAX_TIME_SHIFT`
    above_range_count: int

    @property
    def row_count(self) -> int:
        return (
            int(self.cell_counts.sum())
            + self.below_range_count
            + self.future_count
            + self.above_range_count
        )


def _compute_training_size(group_counts: Sequence[GroupCounts], is_weighted: bool) -> float:
    """Return the effective training sample size of `group_counts`, weighted by frame row count."""
    variance = sum(
        group.row_count**2 / group.profile.compute_effective_size(is_weighted)
        for group in group_counts
    )
    return sum(group.row_count for group in group_counts) ** 2 / variance


def _compute_expected_counts(group: GroupCounts, is_weighted: bool) -> Array:
    cell_masses = group.profile.get_mass(is_weighted)
    expected_counts: Array = cell_masses / cell_masses.sum() * group.row_count
    return expected_counts


def blend_weights(group: GroupCounts) -> GroupCounts:
    """Return `group` with cell weights proportional to its clipped `cell_counts`.

    Each count is clipped to the range between the cell's weighted and unweighted expected counts.
    """
    count_bounds = [_compute_expected_counts(group, is_weighted) for is_weighted in (False, True)]
    blended_counts = np.clip(
        group.cell_counts, np.minimum(*count_bounds), np.maximum(*count_bounds)
    )
    if group.profile.weights is None or not blended_counts.any():
        return group
    weights = blended_counts / blended_counts.sum() * group.profile.weights.sum()
    return group._replace(profile=replace(group.profile, weights=weights))


def compare_ordered_column(
    group_counts: Sequence[GroupCounts],
    is_weighted: bool,
    is_timestamp: bool,
    use_deciles: bool = True,
) -> list[BinnedComparison]:
    """Return the comparison of `group_counts` over decile bins.

    For recent timestamps, also return one whose reference distribution is shifted to later deciles.
    """
    expected_counts, training_counts, observed_counts, future_counts, upper_tail_masses = np.zeros(
        (5, _ABOVE_BIN + 1)
    )
    max_below_range_count = 0.0
    recent_count = 0
    weighted_time_span = 0.0
    for group in group_counts:
        profile = group.profile
        expected_cell_counts = _compute_expected_counts(group, is_weighted)
        decile_indices = _assign_deciles(expected_cell_counts[1:]) * use_deciles
        bin_indices = np.append(_MISSING_BIN, _FIRST_DECILE_BIN + decile_indices)
        future_counts[bin_indices[-1]] += group.future_count
        if is_timestamp and not profile.is_empty:
            cell_edges = profile.points
            recent_count += (
                group.future_count + group.cell_counts[bin_indices == bin_indices[-1]].sum()
            )
            inner_edges = cell_edges[:-1][decile_indices > 0]
            if len(inner_edges):
                first_edge = float(inner_edges[0])
                last_edge = float(cell_edges[np.argmax(decile_indices)])
                weighted_time_span += (last_edge - first_edge) * group.row_count
            bin_indices[1:][
                (cell_edges[:-1] >= EPOCH_EDGES[0]) & (cell_edges[1:] <= EPOCH_EDGES[1])
            ] = _EPOCH_BIN
        expected_counts += np.bincount(bin_indices, expected_cell_counts, len(expected_counts))
        training_counts += np.bincount(bin_indices, profile.counts, len(expected_counts))
        observed_counts += np.bincount(bin_indices, group.cell_counts, len(expected_counts))
        observed_counts[[_BELOW_BIN, _ABOVE_BIN]] += (
            group.below_range_count,
            group.above_range_count,
        )
        # New rows exceed a training extreme with about the probability mass of one training row.
        row_mass = expected_cell_counts / np.maximum(profile.counts, 1)
        mean_mass = group.row_count / profile.compute_effective_size(is_weighted)
        last_cell_index = 0 if profile.is_empty else -1
        last_bin_mass = expected_cell_counts[bin_indices == bin_indices[last_cell_index]].sum()
        upper_tail_masses[bin_indices[last_cell_index]] += min(
            max(row_mass[last_cell_index], mean_mass), last_bin_mass
        )
        max_below_range_count += max(row_mass[1], mean_mass)
    if above_range_count := min(observed_counts[_ABOVE_BIN], upper_tail_masses.sum()):
        expected_counts = np.maximum(
            expected_counts - upper_tail_masses * (above_range_count / upper_tail_masses.sum()), 0
        )
        expected_counts[_ABOVE_BIN] = above_range_count
    below_range_count = min(
        observed_counts[_BELOW_BIN], max_below_range_count, expected_counts.sum() / 2
    )
    expected_counts *= 1 - below_range_count / expected_counts.sum()
    expected_counts[_BELOW_BIN] = below_range_count
    expected_counts /= expected_counts.sum()
    effective_training_size = _compute_training_size(group_counts, is_weighted)
    comparisons = [
        BinnedComparison(
            expected_counts,
            training_counts,
            effective_training_size,
            observed_counts + future_counts,
        )
    ]
    non_missing_count = observed_counts[_DECILE_BINS].sum() + future_counts.sum()
    is_recent = recent_count >= _MIN_RECENT_FRACTION * non_missing_count > 0
    is_event_time = weighted_time_span <= _MAX_EVENT_SPAN * (
        observed_counts.sum() + future_counts.sum()
    )
    if is_timestamp and (is_recent or (is_event_time and future_counts.any())):
        observed_counts[_ABOVE_BIN - 1] += future_counts.sum()
        shifted_fractions = _shift_fractions_forward(expected_counts, observed_counts)
        comparisons.append(
            BinnedComparison(
                shifted_fractions,
                shifted_fractions * training_counts.sum(),
                effective_training_size,
                observed_counts,
            )
        )
    return comparisons


def _assign_deciles(cell_masses: Array) -> Array:
    """Return, for each cell, the decile that contains the midpoint of its `cell_masses` entry."""
    # A majority value, such as 0, takes at most half the bins, so that the others are resolved.
    cell_masses = np.minimum(cell_masses, cell_masses.sum() - cell_masses)
    if not cell_masses.any():
        return np.zeros(len(cell_masses), np.intp)
    midpoints = (np.cumsum(cell_masses) - cell_masses / 2) / cell_masses.sum()
    decile_indices: Array = np.minimum(midpoints * _DECILE_COUNT, _DECILE_COUNT - 1).astype(np.intp)
    return decile_indices


def _shift_fractions_forward(expected_fractions: Array, observed_counts: Array) -> Array:
    """Shift `expected_fractions` to later deciles, never earlier, to match `observed_counts`."""
    training_cdf = np.cumsum(expected_fractions[_DECILE_BINS])
    cumulative_frame_counts = np.cumsum(observed_counts[_DECILE_BINS])
    shifted_fractions = expected_fractions.copy()
    shifted_cdf = np.minimum(
        training_cdf, cumulative_frame_counts / cumulative_frame_counts[-1] * training_cdf[-1]
    )
    shifted_fractions[_DECILE_BINS] = np.diff(shifted_cdf, prepend=0)
    return shifted_fractions


def compare_categorical_column(
    group_counts: Sequence[GroupCounts], is_weighted: bool
) -> BinnedComparison:
    """Return the comparison of `group_counts` by category. The last bin is for unknown ones."""
    group_arrays = []
    for group in group_counts:
        expected_counts = _compute_expected_counts(group, is_weighted)
        borderline_counts = _compute_borderline_counts(group.profile, expected_counts)
        group_arrays.append(
            [expected_counts, borderline_counts, group.profile.counts, group.cell_counts]
        )
    normalized_digests, summed_arrays = _sum_group_arrays(
        [group.profile for group in group_counts], group_arrays
    )
    expected_counts, borderline_counts, training_counts, observed_counts = summed_arrays
    # The rate of unknown categories is higher in new rows than in training rows. Any rate between
    # the two is accepted as no drift.
    excess_unknown_count = min(observed_counts[-1] - expected_counts[-1], borderline_counts.sum())
    if excess_unknown_count > 0:
        expected_counts = np.maximum(
            expected_counts - borderline_counts * (excess_unknown_count / borderline_counts.sum()),
            0,
        )
    else:
        expected_counts[BUCKET_CELLS] -= excess_unknown_count / BUCKET_COUNT
    expected_counts[-1] += excess_unknown_count
    expected_counts /= expected_counts.sum()
    bin_indices = _assign_category_bins(expected_counts, normalized_digests)
    bin_fractions = np.bincount(bin_indices, expected_counts)
    bin_counts = np.bincount(bin_indices, training_counts)
    bin_counts[-1] = max(bin_counts[-1], bin_fractions[-1] * bin_counts.sum())
    effective_training_size = _compute_training_size(group_counts, is_weighted)
    return BinnedComparison(
        bin_fractions,
        bin_counts,
        effective_training_size,
        np.bincount(bin_indices, observed_counts),
    )


def _compute_borderline_counts(profile: ColumnProfile, expected_counts: Array) -> Array:
    """Return, per cell, how much of `expected_counts` may be unknown categories in new rows."""
    borderline_counts = np.zeros(len(expected_counts))
    bucket_borderline_fractions = profile.borderline_counts / np.maximum(
        profile.counts[BUCKET_CELLS], 1
    )
    borderline_counts[BUCKET_CELLS] = expected_counts[BUCKET_CELLS] * np.minimum(
        bucket_borderline_fractions, 1
    )
    if profile.is_format_2:  # format 2 pooled all rare categories in one cell
        is_near_cutoff = profile.counts < 2 * compute_min_common_count(profile.row_count)
        is_near_cutoff[[0, -1]] = False
        borderline_fraction = compute_borderline_fraction(
            expected_counts[is_near_cutoff].sum(), expected_counts[-1]
        )
        borderline_counts[is_near_cutoff] = expected_counts[is_near_cutoff] * borderline_fraction
    return borderline_counts


def _sum_group_arrays(
    profiles: Sequence[ColumnProfile], group_arrays: Sequence[Sequence[Array]]
) -> tuple[Array, list[Array]]:
    """Return the normalized digests of the common categories, and the sums of `group_arrays`."""
    if len(profiles) == 1:
        return profiles[0].normalized_digests, list(group_arrays[0])
    _, normalized_digests, group_cells = merge_category_digests(profiles)
    concatenated_arrays = [
        np.concatenate(arrays_by_group) for arrays_by_group in zip(*group_arrays, strict=True)
    ]
    cell_totals = np.bincount(np.concatenate(group_cells), concatenated_arrays[0])
    merged_cell_indices = np.concatenate(
        [
            _remap_buckets(cell_indices, normalized_digests, cell_totals)
            for cell_indices in group_cells
        ]
    )
    return normalized_digests, [
        np.bincount(merged_cell_indices, cell_values) for cell_values in concatenated_arrays
    ]


def _remap_buckets(cell_indices: Array, normalized_digests: Array, cell_totals: Array) -> Array:
    """Return one group's `cell_indices`, with each hash bucket mapped to a category that it covers.

    A category can be common across all groups and rare in this group. If several such categories
    hash to one bucket, the one with the largest value in `cell_totals` is used.
    """
    absent_cells = np.setdiff1d(1 + np.arange(len(normalized_digests)), cell_indices)
    absent_cells = absent_cells[np.argsort(-cell_totals[absent_cells], kind="stable")]
    bucket_indices, first_indices = np.unique(
        find_buckets(normalized_digests[absent_cells - 1]), return_index=True
    )
    remapped_cells = cell_indices.copy()
    remapped_cells[BUCKET_CELLS][bucket_indices] = absent_cells[first_indices]
    return remapped_cells


def _assign_category_bins(cell_fractions: Array, normalized_digests: Array) -> Array:
    """Return each cell's bin index, pooling rare categories by hash to avoid selection bias."""
    bucket_indices = np.r_[0, find_buckets(normalized_digests), np.arange(BUCKET_COUNT), 0]
    has_dedicated_bin = cell_fractions >= _MIN_CATEGORY_BIN_FRACTION
    has_dedicated_bin[BUCKET_CELLS] = False
    has_dedicated_bin[[0, -1]] = True
    bucket_fractions = np.bincount(bucket_indices, cell_fractions * ~has_dedicated_bin).tolist()
    bucket_bins = []
    bin_index = 0
    bin_fraction = 0.0
    for bucket_fraction in bucket_fractions:
        bucket_bins.append(bin_index)
        bin_fraction += bucket_fraction
        if bin_fraction >= _MIN_CATEGORY_BIN_FRACTION:
            bin_index = bin_index + 1
            bin_fraction = 0.0
    last_pooled_bin = max(bin_index - 1, 0)  # also receives the remaining buckets
    pooled_bins = np.minimum(bucket_bins, last_pooled_bin)[bucket_indices]
    return np.where(has_dedicated_bin, last_pooled_bin + np.cumsum(has_dedicated_bin), pooled_bins)
