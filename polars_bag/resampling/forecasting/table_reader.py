"""Validation of a forecast's columns, and their conversion to a `SeriesTable`."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from polars_bag.data import dtypes
from polars_bag.data.column_access import (
    AnyFrame,
    ColumnNames,
    evaluate_per_row,
    get_column_names,
    get_input_dtype,
    resolve_column_names,
    resolve_input_columns,
)
from polars_bag.data.groups import partition_rows
from polars_bag.data.roles import get_value_name
from polars_bag.resampling.forecasting.panel import SeriesTable, take_columns
from polars_bag.resampling.time_blocks import validate_times
from polars_bag.resampling.time_series.periods import (
    cast_times,
    validate_finite_times,
    validate_time_dtype,
)
from polars_bag.runtime.checks import InputError, format_list
from polars_bag.runtime.types import Array
from polars_bag.tasks.dataset import require_labels


@dataclass(frozen=True)
class TableReader:
    response: str | pl.Expr
    time: str | pl.Expr
    time_dtype: pl.DataType
    key_names: list[str]
    covariate_names: list[str]
    input_names: list[str]  # all columns that must be read

    @classmethod
    def from_arguments(
        cls,
        frame: AnyFrame,
        response: Any,
        time: Any,
        series: ColumnNames | None,
        features: ColumnNames | pl.Expr | None,
    ) -> "TableReader":
        for argument, value in {"response": response, "time": time}.items():
            if not isinstance(value, str | pl.Expr):
                raise InputError(
                    f"`{argument}` must be a column name or an expression, got "
                    f"{type(value).__name__}"
                )
        source_names = resolve_input_columns(frame, response=response, time=time)
        response_dtype = get_input_dtype(frame, "response", response)
        if not (response_dtype.is_numeric() or response_dtype == pl.Boolean):
            raise InputError(f"a forecast needs a numeric `response`, got {response_dtype}")
        time_dtype = get_input_dtype(frame, "time", time)
        validate_time_dtype(time_dtype)
        key_names = resolve_column_names(frame, "series", series)
        role_names = [get_value_name(response), get_value_name(time), *key_names]
        if len(set(role_names)) < len(role_names):
            raise InputError(
                "`response`, `time` and `series` must be different columns, got "
                f"{format_list(role_names)}"
            )
        candidate_names = (
            get_column_names(frame)
            if features is None
            else resolve_column_names(frame, "features", features)
        )
        covariate_names = [
            name for name in candidate_names if name not in {*source_names, *role_names}
        ]
        schema = frame.collect_schema()
        for name in covariate_names:
            if dtypes.get_dtype_family(schema[name]) is None:
                raise InputError(
                    f"the column {name!r} is {schema[name]}, which cannot be a feature; drop it, "
                    "or list the covariates in `features=`"
                )
        input_names = [*source_names, *key_names, *covariate_names]
        return cls(response, time, time_dtype, key_names, covariate_names, input_names)

    @property
    def response_name(self) -> str:
        return str(get_value_name(self.response))

    @property
    def time_name(self) -> str:
        return str(get_value_name(self.time))

    def restore_times(self, times: pl.Series) -> pl.Series:
        """Return `times`, which come from `cast_times`, with the name and dtype of `time`."""
        restored_times = times.cast(self.time_dtype, strict=False)
        if restored_times.has_nulls():
            raise InputError(
                f"the future time {times.max()!s} does not fit in {self.time_dtype}; cast `time` "
                "to a wider dtype"
            )
        return restored_times.alias(self.time_name)

    def validate_known_names(self, names: list[str]) -> None:
        if unknown_names := [name for name in names if name not in self.covariate_names]:
            raise InputError(
                f"`future` has the column {format_list(unknown_names)}, which is not a covariate "
                "of the frame; its covariates are "
                f"{format_list(self.covariate_names, 12) or 'none'}"
            )

    def resolve_future_columns(self, frame: AnyFrame, future: Any) -> list[str]:
        """Validate the schema of `future` against that of `frame`, and return its covariates."""
        if not isinstance(future, pl.DataFrame | pl.LazyFrame):
            raise InputError(
                "`future` must be a DataFrame or LazyFrame with a row per series and future time, "
                f"got {type(future).__name__}"
            )
        schema, future_schema = frame.collect_schema(), future.collect_schema()
        index_names = [*self.key_names, self.time_name]
        if missing_names := [name for name in index_names if name not in future_schema]:
            raise InputError(f"`future` lacks the column {format_list(missing_names)}")
        unused_names = {*index_names, self.response_name, *schema} - {*self.covariate_names}
        known_names = [name for name in future_schema if name not in unused_names]
        self.validate_known_names(known_names)
        for name in [*index_names, *known_names]:
            dtype = self.time_dtype if name == self.time_name else schema[name]
            if not dtypes.are_compatible(future_schema[name], dtype):
                raise InputError(
                    f"the column {name!r} is {future_schema[name]} in `future`, but {dtype} in the "
                    "frame; cast it"
                )
        return known_names

    def read_table(self, frame: pl.DataFrame) -> SeriesTable:
        labels = evaluate_per_row(frame, "response", self.response).alias("response")
        labels = labels.cast(pl.Float64).fill_nan(None)
        require_labels(self.response_name, labels)
        if labels.is_infinite().any():
            raise InputError(f"the response {self.response_name!r} must be finite")
        keys, series_indices = _encode_series(frame, self.key_names)
        times = _read_times(evaluate_per_row(frame, "time", self.time))
        return SeriesTable(
            keys,
            series_indices,
            times,
            labels.to_numpy(),
            take_columns(frame, self.covariate_names),
        )

    def read_future(
        self, table: SeriesTable, future: pl.DataFrame, known_names: list[str]
    ) -> tuple[SeriesTable, SeriesTable]:
        """Return `table`, and the rows of `future` for its series, with equal covariate dtypes."""
        series_indices = np.zeros(future.height, np.int64)
        if self.key_names:
            all_keys = _concat_relaxed(table.keys, future[self.key_names])
            distinct_keys, codes = _encode_series(all_keys, self.key_names)
            index_by_code = np.full(distinct_keys.height, -1)
            index_by_code[codes[: table.series_count]] = np.arange(table.series_count)
            series_indices = index_by_code[codes[table.series_count :]]
        covariates = take_columns(future, known_names)
        if known_names:
            all_covariates = _concat_relaxed(table.covariates[known_names], covariates)
            covariates = all_covariates[len(table.times) :]
            past_columns = {
                column.name: column
                for frame in (table.covariates, all_covariates[: len(table.times)])
                for column in frame.iter_columns()
            }
            table = replace(table, covariates=pl.DataFrame(past_columns))
        times = _read_times(future.get_column(self.time_name)).cast(table.times.dtype)
        responses = np.full(future.height, np.nan)
        future_table = SeriesTable(table.keys, series_indices, times, responses, covariates)
        return table, future_table.filter_rows(series_indices >= 0)


def _concat_relaxed(first_frame: pl.DataFrame, second_frame: pl.DataFrame) -> pl.DataFrame:
    """Stack two frames. Columns whose string dtypes differ become String."""
    columns = {}
    for first, second in zip(first_frame.iter_columns(), second_frame.iter_columns(), strict=True):
        pair = [column.alias("column").to_frame() for column in (first, second)]
        if first.dtype != second.dtype and dtypes.is_string(first.dtype):
            pair = [frame.cast(pl.String) for frame in pair]
        columns[first.name] = pl.concat(pair, how="vertical_relaxed").to_series()
    return pl.DataFrame(columns)


def _read_times(values: pl.Series) -> pl.Series:
    return validate_finite_times(cast_times(validate_times(values)))


def _encode_series(frame: pl.DataFrame, key_names: list[str]) -> tuple[pl.DataFrame, Array]:
    """Return the sorted distinct keys of `frame`, and each row's index in them."""
    keys, groups = partition_rows(frame, key_names)
    series_indices = np.empty(frame.height, np.int64)
    for series_index, row_indices in enumerate(groups):
        series_indices[row_indices] = series_index
    return keys, series_indices
