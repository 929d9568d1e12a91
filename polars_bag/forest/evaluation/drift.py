"""Drift detection: comparing a frame's feature distributions with the training distributions."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import polars as pl

from polars_bag.data import dtypes, exact_encoding, histogram
from polars_bag.data.column_access import (
    ColumnNames,
    Frame,
    Schema,
    get_aliased_column,
    replace_missing_with_null,
)
from polars_bag.data.column_reader import ColumnReader
from polars_bag.data.digests import BUCKET_COUNT, Digests, compute_digests
from polars_bag.data.execution import map_frame, map_frame_batches
from polars_bag.data.feature_schema import Feature
from polars_bag.data.groups import (
    build_keyed_schema,
    partition_by_key,
    partition_rows,
    prepend_keys,
)
from polars_bag.data.profile import ColumnProfile, subtract_origin
from polars_bag.forest.evaluation.drift_bins import (
    MICROSECONDS_PER_YEAR,
    GroupCounts,
    blend_weights,
    compare_categorical_column,
    compare_ordered_column,
)
from polars_bag.forest.evaluation.drift_statistics import (
    PSI_DRIFT_THRESHOLD,
    BinnedComparison,
    compute_psi,
    is_significant,
)
from polars_bag.forest.evaluation.frame_curves import (
    get_slice_columns,
    partition_by_group_and_slice,
)
from polars_bag.forest.prediction.input_reader import InputReader
from polars_bag.forest.state import CompactState, GroupForest, ModelState
from polars_bag.runtime.types import Array

_STATISTIC_COLUMNS = ["missing", "missing_in_training", "unseen", "out_of_range", "psi"]
_RESULT_SCHEMA = {
    "feature": pl.String(),
    **dict.fromkeys(_STATISTIC_COLUMNS, pl.Float64()),
    "drifted": pl.Boolean(),
}
# Indices into a column's counter array. The profile's cells start at `_MISSING_INDEX`.
_ROW_COUNT_INDEX, _UNKNOWN_INDEX, _BELOW_INDEX, _FUTURE_INDEX, _ABOVE_INDEX, _MISSING_INDEX = range(
    6
)
_FAMILY_WISE_ALPHA = 0.01  # family-wise error rate over all rows of a result
# A timestamp that exceeds the training maximum by more is a sentinel value or has a wrong unit.
_MAX_TIME_SHIFT = 100 * MICROSECONDS_PER_YEAR


def compute_drift(
    model_state: ModelState, frame: Frame, by: ColumnNames | None, strict: bool
) -> Frame:
    slice_columns: list[str] = get_slice_columns(model_state, frame, by)
    frame_schema = frame.collect_schema()
    result_schema = build_keyed_schema(
        {name: frame_schema[name] for name in slice_columns}, _RESULT_SCHEMA
    )
    slice_column_aliases = {f"key_{i}": name for i, name in enumerate(slice_columns)}
    key_schema = {alias: frame_schema[name] for alias, name in slice_column_aliases.items()}
    key_schema |= dict.fromkeys(["column", "group", "counter"], pl.Int64())
    count_schema = key_schema | {"count": pl.Int64()}
    cell_counter = _CellCounter(model_state, strict, slice_column_aliases)
    batch_counts = map_frame_batches(
        frame, [*model_state.input_names, *slice_columns], cell_counter.count_batch, count_schema
    )
    total_counts = batch_counts.group_by(list(key_schema)).sum()
    summarize_slices = partial(_summarize_slices, model_state, slice_column_aliases, result_schema)
    return map_frame(total_counts, count_schema, summarize_slices, result_schema)


def _get_profile(forest: GroupForest, feature: Feature) -> ColumnProfile | None:
    profile = forest.source.profile.get(feature.name)
    if profile is None or feature.categories is None or profile.is_categorical:
        return profile
    # The column was all null in this group, and became categorical when the model was merged.
    cell_counts = np.append(profile.counts[0], np.zeros(BUCKET_COUNT + 1, np.int64))
    return ColumnProfile(np.empty(0, np.uint64), cell_counts)


def _allocate_counters(profile: ColumnProfile | None) -> Array:
    return np.zeros(_MISSING_INDEX + (1 if profile is None else len(profile.counts)), np.int64)


class _CellCounter:
    """Counts a batch's rows per slice, column, group and cell. Integer counts sum exactly."""

    def __init__(
        self, model_state: ModelState, strict: bool, slice_column_aliases: dict[str, str]
    ) -> None:
        self._model_state = model_state
        self._input_reader = InputReader(model_state, strict)
        self._slice_column_aliases = slice_column_aliases
        self._features = [
            replace(feature, exact_thresholds=None)
            for feature in model_state.features
            if not feature.derivation
        ]

    @cached_property
    def _digests_by_feature(self) -> list[Any]:
        return [
            None if feature.categories is None else compute_digests(feature.categories)
            for feature in self._features
        ]

    def count_batch(self, frame: pl.DataFrame) -> pl.DataFrame:
        feature_arrays = list(ColumnReader(self._features).read_frame(frame))
        feature_series = [get_aliased_column(frame, feature.name) for feature in self._features]
        for j, feature in enumerate(self._features):
            if feature.dtype == pl.Null:  # the reader returns NaN for every value of such a feature
                feature_arrays[j] = np.where(
                    replace_missing_with_null(feature_series[j]).is_null().to_numpy(), np.nan, 0
                )
        slice_keys, slice_row_indices = partition_rows(
            frame, list(self._slice_column_aliases.values())
        )
        count_blocks = [np.empty((5, 0), np.int64)]
        all_rows_mask = np.ones(frame.height, np.bool_)
        for group_index, slice_index, row_indices in partition_by_group_and_slice(
            self._input_reader.route_rows(frame), slice_row_indices, all_rows_mask
        ):
            for j in range(len(self._features) if len(row_indices) else 0):
                counters = self._count_column(
                    group_index, j, feature_series[j], feature_arrays[j][row_indices], row_indices
                )
                nonzero_indices = np.flatnonzero(counters)
                count_blocks.append(
                    np.stack(
                        np.broadcast_arrays(
                            slice_index, j, group_index, nonzero_indices, counters[nonzero_indices]
                        )
                    )
                )
        slice_indices, *count_columns = np.concatenate(count_blocks, axis=1)
        key_columns = {
            alias: slice_keys[name][slice_indices]
            for alias, name in self._slice_column_aliases.items()
        }
        return pl.DataFrame(
            key_columns
            | dict(zip(["column", "group", "counter", "count"], count_columns, strict=True))
        )

    def _count_column(
        self,
        group_index: int,
        feature_index: int,
        series: pl.Series,
        values: Array,
        row_indices: Array,
    ) -> Array:
        feature = self._features[feature_index]
        is_present = ~np.isnan(values)
        profile = _get_profile(self._model_state.forests[group_index], feature)
        counters = _allocate_counters(profile)
        counters[[_ROW_COUNT_INDEX, _MISSING_INDEX]] = (
            len(row_indices),
            len(row_indices) - is_present.sum(),
        )
        values = values[is_present].astype(np.float64)
        row_indices = row_indices[is_present]
        if not len(values):
            return counters
        if profile is None:
            counters[_UNKNOWN_INDEX] = np.sum(
                values == self._model_state.unknown_category_codes[feature_index]
            )
        elif profile.is_categorical:
            self._count_categories(counters, profile, feature_index, series, values, row_indices)
        elif profile.is_empty:
            counters[_ABOVE_INDEX] = len(values)
        else:
            if profile.origin:
                half_ticks = exact_encoding.to_half_ticks(series[row_indices], feature.dtype)
                values = subtract_origin(half_ticks, feature, profile.origin)
            _count_ordered_values(counters, profile, feature, series.dtype, values)
        return counters

    def _count_categories(
        self,
        counters: Array,
        profile: ColumnProfile,
        feature_index: int,
        series: pl.Series,
        category_codes: Array,
        row_indices: Array,
    ) -> None:
        category_digests = self._digests_by_feature[feature_index]
        is_unknown = category_codes > self._features[feature_index].n_categories
        category_counts = np.bincount(category_codes[~is_unknown].astype(np.intp) - 1)
        observed_indices = np.flatnonzero(category_counts)
        cell_indices = profile.find_category_cells(
            Digests(*(digest_array[observed_indices] for digest_array in category_digests)), False
        )
        np.add.at(counters, _MISSING_INDEX + cell_indices, category_counts[observed_indices])
        if not is_unknown.any():
            return
        # A compact model omits categories that no split uses, but its profile includes them. If a
        # model category has the same normalized form, the reader has already resolved the match.
        unknown_counts = series[row_indices[is_unknown]].alias("value").value_counts()
        unknown_digests = compute_digests(unknown_counts["value"])
        category_counts = unknown_counts["count"].to_numpy()
        cell_indices = profile.find_category_cells(
            unknown_digests, ~np.isin(unknown_digests.normalized, category_digests.normalized)
        )
        np.add.at(counters, _MISSING_INDEX + cell_indices, category_counts)
        counters[_UNKNOWN_INDEX] = category_counts[cell_indices > len(profile.points)].sum()


def _count_ordered_values(
    counters: Array, profile: ColumnProfile, feature: Feature, frame_dtype: Any, values: Array
) -> None:
    tolerance = histogram.get_tolerance(feature.dtype, frame_dtype)
    thresholds = histogram.compute_thresholds(profile.points, tolerance)
    cell_counts = np.bincount(
        histogram.find_cells(thresholds, values), minlength=len(thresholds) + 1
    )
    counters[_BELOW_INDEX] = cell_counts[0]
    counters[_MISSING_INDEX + 1 :] = cell_counts[1:-1]
    counters[_ABOVE_INDEX] = cell_counts[-1]
    if dtypes.is_timestamp(feature.dtype):
        counters[_ABOVE_INDEX] = np.sum(values > thresholds[-1] + _MAX_TIME_SHIFT)
        counters[_FUTURE_INDEX] = cell_counts[-1] - counters[_ABOVE_INDEX]


def _summarize_slices(
    model_state: ModelState,
    slice_column_aliases: dict[str, str],
    result_schema: Schema,
    total_counts: pl.DataFrame,
) -> pl.DataFrame:
    if total_counts.is_empty():
        return pl.DataFrame(schema=result_schema)
    total_counts = total_counts.sort("column", "group", "counter")
    slice_keys, slice_row_indices = partition_rows(total_counts, list(slice_column_aliases))
    count_matrix = total_counts.select("column", "group", "counter", "count").to_numpy()
    feature_count = len(model_state.feature_names)
    alpha = _FAMILY_WISE_ALPHA / (feature_count * len(slice_row_indices))
    result_rows = []
    for row_indices in slice_row_indices:
        column_entries = partition_by_key(
            count_matrix[row_indices, 1:], count_matrix[row_indices, 0]
        )
        column_summaries = [
            _summarize_column(model_state, model_state.features[j], counter_entries, alpha)
            for j, counter_entries in enumerate(column_entries)
        ]
        result_rows += sorted(column_summaries, key=_compute_sort_key)
    key_columns = pl.DataFrame(
        {name: slice_keys[alias] for alias, name in slice_column_aliases.items()}
    )
    result_frame = pl.DataFrame(
        {name: [row.get(name) for row in result_rows] for name in _RESULT_SCHEMA}, _RESULT_SCHEMA
    )
    return prepend_keys(key_columns, feature_count, result_frame)


def _compute_sort_key(summary: dict[str, Any]) -> float:
    return -float(summary.get("psi", summary["missing"] + summary["unseen"]))


def _summarize_column(
    model_state: ModelState, feature: Feature, counter_entries: Array, alpha: float
) -> dict[str, Any]:
    """Return the result row for `feature`, from (group, counter, count) `counter_entries`."""
    counter_totals = np.bincount(counter_entries[:, 1], counter_entries[:, 2], _MISSING_INDEX + 1)
    counter_fractions = (counter_totals / counter_totals[_ROW_COUNT_INDEX]).tolist()
    summary = {
        "feature": feature.name,
        "missing": counter_fractions[_MISSING_INDEX],
        "unseen": counter_fractions[_UNKNOWN_INDEX],
    }
    group_counts = []
    is_merged = False
    expected_missing_fraction = 0.0
    for group_entries in partition_by_key(counter_entries, counter_entries[:, 0]):
        forest = model_state.forests[group_entries[0, 0]]
        if (profile := _get_profile(forest, feature)) is None:
            return summary
        counters = _allocate_counters(profile)
        counters[group_entries[:, 1]] = group_entries[:, 2]
        out_of_range_counts = counters[[_BELOW_INDEX, _FUTURE_INDEX, _ABOVE_INDEX]].tolist()
        group_counts.append(GroupCounts(profile, counters[_MISSING_INDEX:], *out_of_range_counts))
        is_merged |= _is_merged(forest)
        cell_masses = profile.get_mass(True)
        expected_missing_fraction += (
            cell_masses[0]
            / cell_masses.sum()
            * (counters[_ROW_COUNT_INDEX] / counter_totals[_ROW_COUNT_INDEX])
        )
    build_comparisons = partial(_build_comparisons, group_counts, feature, is_merged)
    psi, has_drifted = _detect_drift(build_comparisons(use_deciles=True), alpha)
    # Format 2 files merged the deciles of tied values incorrectly, so drift that is detected only
    # with decile bins is inconclusive.
    is_inconclusive = (
        has_drifted
        and is_merged
        and any(group.profile.is_format_2 for group in group_counts)
        and not _detect_drift(build_comparisons(use_deciles=False), alpha)[1]
    )
    return summary | {
        "missing_in_training": float(expected_missing_fraction),
        "out_of_range": float(
            counter_totals[[_BELOW_INDEX, _FUTURE_INDEX, _ABOVE_INDEX]].sum()
            / counter_totals[_ROW_COUNT_INDEX]
        ),
        "psi": psi,
        "drifted": None if is_inconclusive else has_drifted,
    }


def _is_merged(forest: GroupForest) -> bool:
    forest_source = forest.source
    return (
        isinstance(forest_source, CompactState)
        and len({run.response_digest for run in forest_source.runs}) > 1
    )


def _build_comparisons(
    group_counts: Sequence[GroupCounts], feature: Feature, is_merged: bool, use_deciles: bool
) -> list[BinnedComparison]:
    """Return a comparison of `group_counts` with each valid reference distribution of `feature`.

    Weights may be sampling weights or importance weights, so both the weighted and the unweighted
    distribution are references. The weights of a `max_rows` model also correct for oversampling,
    so the distribution of its source table may lie between the two.
    """
    reference_distributions = [(group_counts, False)]
    if any(group.profile.weights is not None for group in group_counts):
        reference_distributions.append((group_counts, True))
        if is_merged:
            reference_distributions.append((list(map(blend_weights, group_counts)), True))
    comparisons = []
    for reference_counts, is_weighted in reference_distributions:
        if feature.categories is not None:
            comparisons.append(compare_categorical_column(reference_counts, is_weighted))
        else:
            is_timestamp = dtypes.is_timestamp(feature.dtype)
            comparisons += compare_ordered_column(
                reference_counts, is_weighted, is_timestamp, use_deciles
            )
    return comparisons


def _detect_drift(comparisons: Sequence[BinnedComparison], alpha: float) -> tuple[float, bool]:
    """Return the minimum PSI, and whether all `comparisons` show drift at level `alpha`."""
    psi = min(map(compute_psi, comparisons))
    return psi, psi > PSI_DRIFT_THRESHOLD and all(
        is_significant(comparison, alpha) for comparison in comparisons
    )
