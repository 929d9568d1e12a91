"""Conversion of training columns to dense ranks, and back."""

from typing import Any

import numpy as np

from polars_bag.kernels.compiler.decorators import inline_kernel, kernel, to_int64
from polars_bag.kernels.compiler.simd import (
    SIMD_WIDTH,
    broadcast_scalar,
    gather_int32,
    get_active_mask,
    get_padded_length,
    reduce_max,
    reduce_min,
    select_lanes,
    select_max,
    select_min,
    store_vector,
)
from polars_bag.kernels.numerics.random import mix_bits
from polars_bag.kernels.tree.layout import NO_RANK, RankedTable, encode_key
from polars_bag.runtime.types import Array


@kernel
def collect_distinct_values(sorted_columns: Array, columns: Array, values: Array) -> int:
    """Copy the distinct values of each of `sorted_columns` to `values`; return the length used."""
    n_written = 0
    for j in range(len(sorted_columns)):
        value_offset = n_written
        values[n_written] = previous_value = np.nan
        for i in range(sorted_columns.shape[1]):
            value = sorted_columns[j, i]
            if value != previous_value and not np.isnan(value):
                n_written += 1
                values[n_written] = previous_value = value
        columns[j].n_values = n_written - value_offset
        n_written += 1
    return n_written


@kernel
def compute_ranks(
    column_values: Array, columns: Array, values: Array, buckets: Array, ranks: Array
) -> None:
    """Fill `ranks` by looking up `column_values` in a hash table of each column's `values`."""
    value_offset = 0
    for j in range(len(column_values)):
        distinct_values = values[value_offset : value_offset + columns[j].n_values + 1]
        value_offset += len(distinct_values)
        n_buckets = 256
        while n_buckets < 4 * len(distinct_values):
            n_buckets *= 2
        for bucket in range(n_buckets):
            buckets[bucket] = 0
        for rank in range(1, len(distinct_values)):
            buckets[_find_bucket(distinct_values[rank], distinct_values, buckets, n_buckets)] = rank
        checksum = np.uint64(0)
        for i in range(column_values.shape[1]):
            ranks[j, i] = buckets[
                _find_bucket(column_values[j, i], distinct_values, buckets, n_buckets)
            ]
            checksum = checksum * np.uint64(0x100000001B3) + np.uint64(ranks[j, i])
        columns[j].checksum = checksum


@inline_kernel
def _find_bucket(value: float, distinct_values: Array, buckets: Array, n_buckets: int) -> np.uint64:
    """Return the index of the bucket of `value`, or of an empty bucket (rank 0, missing)."""
    mask = np.uint64(n_buckets - 1)
    bucket: np.uint64 = mix_bits(encode_key(value)) & mask
    while buckets[bucket] != 0 and distinct_values[buckets[bucket]] != value:
        bucket = (bucket + np.uint64(1)) & mask
    return bucket


@inline_kernel
def gather_ranks(
    table: RankedTable, column: Any, row_indices: Array, n_rows: int, out: Array
) -> tuple[int, int]:
    """Write the `column` ranks of `row_indices[:n_rows]` to `out`; return their min and max.

    The padding of `row_indices` may hold any valid row indices.
    """
    ranks = table.ranks[column.first_byte :]
    # A constant width becomes an addressing mode, instead of a multiplication per row.
    if column.width == 1:
        return _gather_integers(ranks, to_int64(1), row_indices, n_rows, out)
    if column.width == 2:
        return _gather_integers(ranks, to_int64(2), row_indices, n_rows, out)
    return _gather_integers(ranks, to_int64(4), row_indices, n_rows, out)


@inline_kernel
def _gather_integers(
    ranks: Array, width: int, row_indices: Array, n_rows: int, out: Array
) -> tuple[int, int]:
    mask = (1 << 8 * width) - 1
    min_ranks = broadcast_scalar(NO_RANK, np.int32)
    max_ranks = broadcast_scalar(0, np.int32)
    for start in range(0, n_rows, SIMD_WIDTH):
        rank_vector = gather_int32(ranks, width, row_indices, start) & mask
        is_active = get_active_mask(start, n_rows)
        store_vector(out, start, rank_vector)
        min_ranks = select_min(min_ranks, select_lanes(is_active, rank_vector, NO_RANK))
        max_ranks = select_max(max_ranks, select_lanes(is_active, rank_vector, 0))
    return to_int64(reduce_min(min_ranks)), to_int64(reduce_max(max_ranks))


def restore_values(table: RankedTable, row_indices: Array, out: Array) -> None:
    """Write the original values of `row_indices` to `out`, of shape (n_columns, n_rows)."""
    padded_row_indices = np.zeros(get_padded_length(len(row_indices)), np.uint32)
    ranks = np.empty(get_padded_length(len(row_indices)), np.int32)
    padded_row_indices[: len(row_indices)] = row_indices
    _restore_values(table, padded_row_indices, ranks, out)


@kernel
def _restore_values(table: RankedTable, row_indices: Array, ranks: Array, out: Array) -> None:
    for j in range(len(table.columns)):
        gather_ranks(table, table.columns[j], row_indices, out.shape[1], ranks)
        distinct_values = table.values[table.columns[j].first_value :]
        for i in range(out.shape[1]):
            out[j, i] = distinct_values[np.uint32(ranks[i])]
