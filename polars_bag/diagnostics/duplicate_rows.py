"""Detection of duplicated rows, as opposed to rows that are equal by chance.

Duplicates must be resampled as one sampling unit, or a held-out row leaks into training through its
duplicate. Rows that are equal by chance must stay independent, since new rows will equal them too.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import polars as pl

from polars_bag.data import dtypes
from polars_bag.data.column_access import replace_missing_with_null
from polars_bag.data.feature_schema import Feature
from polars_bag.data.groups import find_first_occurrences
from polars_bag.data.rank_encoding import get_values_and_ranks
from polars_bag.kernels.data import row_matches
from polars_bag.kernels.tree.layout import RankedTable
from polars_bag.runtime.parallel import split_range
from polars_bag.runtime.types import Array

_MIN_DISTINCT_ROWS = 21  # fewer distinct rows resemble the cells of a contingency table
_MIN_EXCESS_RATIO = 4  # observed repeats divided by the repeats expected by chance
_MAX_CHANCE_COUNTS = (1, 1e-3)  # limits on a row's expected matches; one test is run per limit
_MIN_DUPLICATE_COUNT = 3  # fewer repeats can be coincidental, regardless of the expected count
_MIN_DUPLICATE_FRACTION = 0.01  # relative to the class size; fewer duplicates are negligible
_COLUMNS_PER_REPEAT_CHECK = 32
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class CodedColumn(NamedTuple):
    codes: Array  # small non-negative integers; equal values have equal codes
    distinct_values: Array  # empty unless the column has a float dtype

    @property
    def is_continuous(self) -> bool:
        return bool((self.distinct_values != np.floor(self.distinct_values)).any())


class _DistinctRows(NamedTuple):
    columns: Sequence[CodedColumn]  # of all rows
    row_indices: Array  # of each distinct row's first occurrence
    occurrence_counts: Array
    total_row_count: int

    def iter_codes(self) -> Iterator[tuple[Array, Array]]:
        """Yield each column's codes of the distinct rows, and a buffer with an element per code."""
        for column in self.columns:
            codes = column.codes.take(self.row_indices).astype(np.uint32)
            yield codes, np.empty(int(codes.max()) + 1, np.int64)


def get_ranked_columns(
    table: RankedTable, features: Sequence[Feature], counter_indices: Sequence[int]
) -> list[CodedColumn]:
    """Return the coded columns of `table`, or [] if a column that is not a counter is unique."""
    if np.sum(table.columns["n_values"] == table.n_rows) > len(counter_indices):
        return []
    columns = []
    for column_index, (feature, column_record) in enumerate(
        zip(features, table.columns, strict=True)
    ):
        if feature.derivation is None and column_index not in counter_indices:
            values, ranks = get_values_and_ranks(table, column_record)
            columns.append(CodedColumn(ranks, values if feature.dtype.is_float() else values[:0]))
    return columns


def encode_column(series: pl.Series) -> CodedColumn:
    series = replace_missing_with_null(series)
    floats = series.drop_nulls().to_numpy() if series.dtype.is_float() else np.empty(0)
    if series.dtype == pl.Object:
        return CodedColumn(np.arange(len(series)), floats)
    comparable_values = (
        series if dtypes.get_dtype_family(series.dtype) not in (None, "Null") else series.hash()
    )
    return CodedColumn(comparable_values.rank("dense").fill_null(0).to_numpy(), floats)


def hash_rows(columns: Iterable[Array], hashes: Array) -> Array:
    """Return the uint64 `hashes` combined with each column of unsigned integers."""
    for values in columns:
        hashes = (hashes ^ values.astype(np.uint64, copy=False)) * _HASH_MULTIPLIER
        hashes ^= hashes >> np.uint64(32)
    return hashes


def get_float_bits(values: Array) -> Array:
    """Return the values as uint64, with one bit pattern for all NaNs and one for both zeros."""
    bits: Array = np.where(np.isnan(values), np.nan, values + 0.0).view(np.uint64)
    return bits


def find_duplicate_clusters(
    columns: Sequence[CodedColumn], targets: Array, strata: Array | None
) -> Array | None:
    """Return for each row the index of its first duplicate, or None if there are no duplicates.

    Repeated rows count as duplicates if they are rare, and their class has several times as many
    such repeats as expected by chance. Repeats in a uniformly oversampled class also count.
    `strata` is the class index of each row, or None if the targets are not classes.
    """
    row_count = len(targets)
    if not columns or row_count < _MIN_DISTINCT_ROWS:
        return None
    class_sizes = np.array([row_count]) if strata is None else np.bincount(strata)
    min_duplicate_counts = np.maximum(_MIN_DUPLICATE_FRACTION * class_sizes, _MIN_DUPLICATE_COUNT)
    # A linear hash, from which any one column's term can be subtracted.
    multipliers = np.random.default_rng(0).integers(2**64, size=len(columns), dtype=np.uint64)
    target_hashes = hash_rows([get_float_bits(targets)], np.ones(row_count, np.uint64))
    row_hashes = target_hashes.copy()
    # The first columns of a wide table usually prove that its rows are distinct.
    for column_range in split_range(len(columns), _COLUMNS_PER_REPEAT_CHECK):
        for column_index in range(*column_range):
            row_hashes += _hash_codes(columns[column_index].codes, multipliers[column_index])
        if _count_repeats(row_hashes) < min_duplicate_counts.min():
            return None
    first_occurrences = find_first_occurrences(row_hashes)
    occurrence_counts = np.bincount(first_occurrences)
    first_row_indices = np.flatnonzero(occurrence_counts)
    if len(first_row_indices) < _MIN_DISTINCT_ROWS:
        return None
    occurrence_counts = occurrence_counts[first_row_indices]
    distinct_rows = _DistinctRows(columns, first_row_indices, occurrence_counts, row_count)
    # A cell is a set of rows with equal features, regardless of their targets.
    cell_indices = find_first_occurrences((row_hashes - target_hashes)[first_row_indices])
    conflict_counts = np.bincount(cell_indices, occurrence_counts)[cell_indices] - occurrence_counts
    equal_pair_count = np.sum(occurrence_counts * (occurrence_counts - 1.0))
    target_agreement = equal_pair_count / (
        equal_pair_count + np.sum(occurrence_counts * 1.0 * conflict_counts)
    )
    chance_counts = target_agreement * _estimate_chance_matches(distinct_rows)
    # Correlated columns match more often than independent ones. Rows with equal features and
    # different targets estimate that excess, since duplication never creates such rows.
    target_indices = find_first_occurrences(target_hashes[first_row_indices])
    same_target_counts = (
        np.bincount(target_indices, occurrence_counts)[target_indices] - occurrence_counts
    )
    target_odds = same_target_counts / np.maximum(
        row_count - occurrence_counts - same_target_counts, 1
    )
    expected_counts = np.maximum(chance_counts / 2, conflict_counts * target_odds)
    class_indices = (
        np.zeros_like(first_row_indices) if strata is None else strata[first_row_indices]
    )
    estimate_neighbor_matches = cache(
        partial(
            _estimate_matches_from_neighbors,
            distinct_rows,
            row_hashes[first_row_indices],
            multipliers,
        )
    )
    is_duplicated = np.zeros(len(first_row_indices), np.bool_)
    for max_chance_count in _MAX_CHANCE_COUNTS:
        is_rare = chance_counts < max_chance_count
        observed_repeats = np.bincount(class_indices, (occurrence_counts - 1) * is_rare)
        expected_repeats = np.bincount(class_indices, expected_counts * is_rare)
        if (
            observed_repeats
            >= np.maximum(_MIN_EXCESS_RATIO * expected_repeats, min_duplicate_counts)
        ).any():
            expected_repeats = np.maximum(
                expected_repeats, np.bincount(class_indices, estimate_neighbor_matches() * is_rare)
            )
        has_duplicates = observed_repeats >= np.maximum(
            _MIN_EXCESS_RATIO * expected_repeats, min_duplicate_counts
        )
        is_duplicated |= is_rare & (occurrence_counts > 1) & has_duplicates[class_indices]
    oversampling_factors = _find_oversampling_factors(class_indices, occurrence_counts)
    unit_sizes = np.where(
        is_duplicated & (oversampling_factors == 1), occurrence_counts, oversampling_factors
    )
    if (unit_sizes == 1).all():
        return None
    sort_order = np.argsort(first_occurrences, kind="stable")
    row_indices = np.arange(row_count)
    occurrence_indices = row_indices - np.repeat(
        np.cumsum(occurrence_counts) - occurrence_counts, occurrence_counts
    )
    cluster_ids = np.empty(row_count, np.intp)
    cluster_ids[sort_order] = sort_order[
        row_indices - occurrence_indices % np.repeat(unit_sizes, occurrence_counts)
    ]
    return cluster_ids


def _find_oversampling_factors(class_indices: Array, occurrence_counts: Array) -> Array:
    """Return for each distinct row the factor by which its class was oversampled, or 1.

    All `occurrence_counts` of such a class are multiples of the factor, however dense the table.
    A factor common to all classes is ignored, since a balanced design also has one.
    """
    factors = np.ones(class_indices.max() + 1, np.intp)
    is_candidate = np.bincount(class_indices) >= _MIN_DISTINCT_ROWS
    is_candidate[class_indices[occurrence_counts == 1]] = False
    for class_index in np.flatnonzero(is_candidate):
        factors[class_index] = np.gcd.reduce(occurrence_counts[class_indices == class_index])
    if (factors == np.gcd.reduce(occurrence_counts)).all(where=is_candidate):
        factors[:] = 1
    return np.asarray(factors[class_indices])


def _estimate_chance_matches(rows: _DistinctRows) -> Array:
    """Return each distinct row's expected number of matches if the columns were independent."""
    expected_match_counts = np.full(len(rows.row_indices), rows.total_row_count - 1.0)
    for column, (codes, value_counts) in zip(rows.columns, rows.iter_codes(), strict=True):
        row_matches.scale_by_match_probability(
            codes,
            rows.occurrence_counts,
            rows.total_row_count,
            column.is_continuous,
            value_counts,
            expected_match_counts,
        )
    return expected_match_counts


def _estimate_matches_from_neighbors(
    rows: _DistinctRows, hashes: Array, multipliers: Array
) -> Array:
    """Estimate each distinct row's chance matches from the rows that differ in one column.

    Chance repeats occur in dense regions, where such neighbors exist; duplicates occur anywhere.
    """
    expected_match_counts = np.zeros(len(hashes))
    neighborhood_sizes = np.empty(len(hashes), np.int64)
    for (codes, value_counts), multiplier in zip(rows.iter_codes(), multipliers, strict=True):
        row_matches.add_neighbor_matches(
            codes,
            rows.occurrence_counts,
            rows.total_row_count,
            find_first_occurrences(hashes - _hash_codes(codes, multiplier)),
            neighborhood_sizes,
            value_counts,
            expected_match_counts,
        )
    return expected_match_counts / len(rows.columns)


def _hash_codes(codes: Array, multiplier: np.uint64) -> Array:
    hashes: Array = np.multiply(codes, multiplier, dtype=np.uint64, casting="unsafe")
    return hashes


def _count_repeats(values: Array) -> int:
    sorted_values = np.sort(values)
    return int(np.count_nonzero(sorted_values[1:] == sorted_values[:-1]))
