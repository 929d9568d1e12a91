"""Conversion of imputed values to a column's dtype, and their insertion into its missing cells."""

import numpy as np
import polars as pl

from polars_bag.data.dtypes import get_tick_size, to_numeric_array
from polars_bag.runtime.checks import InputError
from polars_bag.runtime.types import Array


def decode_values(name: str, values: Array, domain: pl.Series, dtype: pl.DataType) -> pl.Series:
    """Return the ordered `values` of the column `name` as `dtype`, rounded to its resolution.

    `domain` holds a lower and an upper bound. They replace the values at or beyond them, which
    keeps the result in range where float64 cannot represent every value of `dtype`.
    """
    min_value, max_value = to_numeric_array(domain, domain.dtype)
    numbers = np.clip(values, min_value, max_value)
    if dtype.is_integer() or dtype.is_temporal():
        numbers = np.rint(numbers / float(get_tick_size(dtype)))
    series = pl.Series("values", numbers)
    if dtype.is_temporal():
        series = series.cast(pl.Int64, strict=False)
    series = series.cast(dtype, strict=False)
    if dtype == domain.dtype:
        source_indices = np.select(
            [values <= min_value, values >= max_value], [0, 1], np.arange(len(values)) + 2
        )
        series = pl.concat([domain.alias("values"), series]).gather(source_indices)
    return _require_representable(name, series, domain.dtype)


def decode_categories(
    name: str, codes: Array, categories: pl.Series, dtype: pl.DataType
) -> pl.Series:
    series = categories.alias("values").gather(codes.astype(np.int64) - 1)
    return _require_representable(name, series.cast(dtype, strict=False), categories.dtype)


def _require_representable(name: str, series: pl.Series, training_dtype: pl.DataType) -> pl.Series:
    if series.has_nulls():
        raise InputError(
            f"the dtype {series.dtype} of column {name!r} cannot represent an imputed value; cast "
            f"the column to {training_dtype}"
        )
    return series


def fill_cells(column: pl.Series, row_indices: Array, fill_values: pl.Series) -> pl.Series:
    """Return `column` with `fill_values` at `row_indices`. Unlike `scatter`, takes any dtype."""
    source_indices = np.arange(len(column))
    source_indices[row_indices] = len(column) + np.arange(len(row_indices))
    source_values = pl.concat([column.alias("values"), fill_values.alias("values")])
    return source_values.gather(source_indices).alias(column.name)


def replace_columns(frame: pl.DataFrame, columns: list[pl.Series]) -> pl.DataFrame:
    """Return `frame.with_columns(columns)`, without parsing a name such as `*` as a pattern."""
    frame = frame.clone()
    for column in columns:
        frame.replace_column(frame.get_column_index(column.name), column)
    return frame
