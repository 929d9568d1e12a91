"""Partitioning of rows by key columns, and prepending of the keys to results."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from polars_bag.data.column_access import (
    Schema,
    replace_missing_with_null,
    validate_no_name_conflicts,
)
from polars_bag.data.dtypes import get_dtype_family
from polars_bag.kernels.data.row_matches import find_first_matches
from polars_bag.runtime.checks import InputError
from polars_bag.runtime.types import Array

_NO_KEYS = pl.DataFrame()
_RENAME_KEY_HINT = "rename that `by` column"


def select_key_columns(frame: pl.DataFrame, by: Sequence[str]) -> pl.DataFrame:
    """Return the validated `by` columns, named by their index, with NaN replaced by null."""
    keys = pl.DataFrame({str(i): frame.get_column(name) for i, name in enumerate(by)})
    for name, dtype in zip(by, keys.dtypes, strict=True):
        if get_dtype_family(dtype) is None:
            raise InputError(
                f"the key column {name!r} is {dtype}; keys must be numeric, string, Boolean or "
                "temporal"
            )
    if any(dtype.is_float() for dtype in keys.dtypes):
        keys = keys.with_columns(pl.selectors.float().fill_nan(None))
    return keys


def partition_rows(frame: pl.DataFrame, by: Sequence[str]) -> tuple[pl.DataFrame, list[Array]]:
    """Return the sorted distinct keys and their row indices. An empty `by` yields one group."""
    if not by:
        return _NO_KEYS, [np.arange(frame.height)]
    keys = select_key_columns(frame, by)
    grouped_rows = (
        keys.with_row_index("rows")
        .group_by(keys.columns)
        .agg("rows", pl.len())
        .sort(keys.columns, nulls_last=True)
    )
    group_sizes = grouped_rows["len"].to_numpy()
    row_indices = grouped_rows["rows"].explode(empty_as_null=False).to_numpy().astype(np.int64)
    distinct_keys = pl.DataFrame({name: grouped_rows[str(i)] for i, name in enumerate(by)})
    return distinct_keys, np.split(row_indices, np.cumsum(group_sizes))[:-1]


def group_row_indices(frame: pl.DataFrame, by: Sequence[str]) -> list[Array]:
    """Return the row indices of each `by` group, in order of first occurrence."""
    return sorted(partition_rows(frame, by)[1], key=lambda row_indices: row_indices[0])


def partition_by_key(values: Array, keys: Array) -> list[Array]:
    """Return the `values` of each distinct integer in `keys`, by ascending key and in order."""
    order = np.argsort(keys, kind="stable")
    return np.split(values[order], np.flatnonzero(np.diff(keys[order])) + 1) if len(keys) else []


def read_group_labels(argument: str, values: pl.Series) -> pl.Series:
    """Return `values` under a fixed alias, if all are present and comparable."""
    if values.dtype == pl.Object:
        raise InputError(f"`{argument}` contains Python objects, which polars cannot compare")
    values = replace_missing_with_null(values)
    if values.has_nulls():
        raise InputError(
            f"`{argument}` is missing in {values.null_count()} rows; fill or drop them"
        )
    return values


def encode_group_ids(argument: str, values: pl.Series) -> Array:
    """Return for each row a group id: the index of the first row with the same value."""
    values = read_group_labels(argument, values)
    first_row_indices = (
        values.to_frame("key").with_row_index().select(pl.col("index").min().over("key"))
    )
    return first_row_indices.to_series().to_numpy().astype(np.int64)


def find_first_occurrences(group_ids: Array) -> Array:
    """Return for each of the integers `group_ids` the index of its first occurrence.

    This renumbers a subset of `encode_group_ids`, so that the ids do not depend on other rows.
    """
    first_indices = np.empty(len(group_ids), np.int64)
    buckets = np.empty(2 << len(group_ids).bit_length(), np.int64)
    find_first_matches(group_ids.astype(np.uint64), buckets, first_indices)
    return first_indices


def compute_occurrence_indices(sorted_values: Array) -> Array:
    """Return for each of `sorted_values` the number of preceding equal values."""
    return np.arange(len(sorted_values)) - np.searchsorted(sorted_values, sorted_values)


def take_optional_rows(values: Array | None, row_indices: Array | slice) -> Array | None:
    return None if values is None else values[row_indices]


def build_keyed_schema(key_schema: Schema, result_schema: Schema) -> dict[str, Any]:
    validate_no_name_conflicts(key_schema, result_schema, _RENAME_KEY_HINT)
    return {**key_schema, **result_schema}


def prepend_keys(
    keys: pl.DataFrame, group_sizes: Sequence[int] | int, results: pl.DataFrame
) -> pl.DataFrame:
    """Prepend the columns of `keys` to `results`, repeating each key `group_sizes` times."""
    if not keys.width:
        return results
    validate_no_name_conflicts(keys.columns, results.columns, _RENAME_KEY_HINT)
    return keys[np.repeat(np.arange(keys.height), group_sizes)].hstack(results)


def concat_group_results(keys: pl.DataFrame, results: Sequence[pl.DataFrame]) -> pl.DataFrame:
    return prepend_keys(keys, [result.height for result in results], pl.concat(results))
