"""Confidence intervals from a frame of replicates."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from polars_bag.data.column_access import (
    AnyFrame,
    Frame,
    Schema,
    require_columns,
    validate_no_name_conflicts,
)
from polars_bag.data.execution import map_frame
from polars_bag.data.groups import group_row_indices
from polars_bag.metrics.confidence_intervals import warn_null_bounds
from polars_bag.resampling.inference.bounds import Interval, IntervalMethod, compute_interval
from polars_bag.resampling.inference.hypothesis_tests import (
    compute_p_value,
    compute_pointwise_level,
    estimate_independent_key_count,
)
from polars_bag.resampling.inference.schema import (
    EXPANDED_BCA,
    INTERVAL_SCHEMA,
    MEASUREMENT_SCHEMA,
    P_VALUE,
    IntervalDetails,
)
from polars_bag.runtime.checks import (
    InputError,
    is_finite_number,
    validate_cell_count,
    validate_choice,
)
from polars_bag.runtime.types import Array

_QUANTILE_METHODS = (EXPANDED_BCA, "percentile", "basic", "bca")


def get_key_names(frame: AnyFrame, required_columns: list[str]) -> list[str]:
    require_columns(frame, required_columns, "the replicate column")
    schema = frame.collect_schema()
    if not (
        isinstance(details_dtype := schema["details"], pl.Struct)
        and "lowest" in details_dtype.to_schema()
    ):
        raise InputError(
            "the `details` column must have the struct dtype that `bootstrap` returns, got "
            f"{details_dtype}; store replicates as Parquet"
        )
    if not schema["value"].is_numeric():
        raise InputError(f"the `value` column must be numeric, got {schema['value']}")
    return [name for name in schema if name not in MEASUREMENT_SCHEMA]


@dataclass(frozen=True)
class IntervalOptions:
    confidence_level: float
    method: IntervalMethod
    null_value: float | None
    is_simultaneous: bool

    def __post_init__(self) -> None:
        validate_choice("method", self.method, ("auto", "t", "percentile", "basic", "bca"))
        validate_choice("simultaneous", self.is_simultaneous, (True, False))
        if not (self.null_value is None or is_finite_number(self.null_value)):
            raise InputError(f"`null` must be a finite number, got {self.null_value!r}")

    @property
    def schema(self) -> dict[str, Any]:
        return INTERVAL_SCHEMA | ({} if self.null_value is None else {P_VALUE: pl.Float64()})


def compute_intervals(frame: Frame, options: IntervalOptions) -> Frame:
    key_columns: list[str] = get_key_names(frame, ["value", "details"])
    input_columns = [*key_columns, "value", "details"]
    if options.is_simultaneous:
        require_columns(frame, ["replicate"], "the replicate column")
        input_columns.append("replicate")
    validate_no_name_conflicts(key_columns, options.schema, "drop or rename it")
    input_schema = frame.collect_schema()
    schema = {name: input_schema[name] for name in key_columns} | options.schema
    return map_frame(
        frame, input_columns, partial(_summarize_runs, key_columns, options, schema), schema
    )


def _summarize_runs(
    key_columns: list[str], options: IntervalOptions, schema: Schema, replicates: pl.DataFrame
) -> pl.DataFrame:
    if replicates.is_empty():
        return pl.DataFrame(schema=schema)
    rows_by_run = group_row_indices(replicates, key_columns)
    if replicates[[*key_columns, "details"]].n_unique() > len(rows_by_run):
        raise build_multiple_runs_error("rows with equal key columns have different `details`")
    first_rows = replicates[np.array([row_indices[0] for row_indices in rows_by_run])]
    replicate_values = replicates["value"].cast(pl.Float64).to_numpy()
    confidence_level = options.confidence_level
    key_count = 1.0
    if options.is_simultaneous:
        value_matrix = _align_replicates(replicates["replicate"], replicate_values, rows_by_run)
        key_count = estimate_independent_key_count(value_matrix, confidence_level)

    def compute_run_interval(run_values: Array, details: IntervalDetails, level: float) -> Interval:
        method = details.method if options.method == "auto" else options.method
        replicate_count = len(run_values) if method in _QUANTILE_METHODS else math.inf
        pointwise_level = compute_pointwise_level(level, key_count, replicate_count)
        return compute_interval(run_values, details, pointwise_level, options.method)

    result_rows = []
    failure_reasons = []
    for row_indices, details_fields in zip(rows_by_run, first_rows["details"], strict=True):
        run_values = replicate_values[row_indices]
        compute_interval_at = partial(
            compute_run_interval, run_values, IntervalDetails.from_dict(details_fields)
        )
        *interval_values, method, failure_reason = compute_interval_at(confidence_level)
        valid_count = np.count_nonzero(~np.isnan(run_values))
        result_row = [*interval_values, confidence_level, method, valid_count]
        if options.null_value is not None:
            result_row.append(
                compute_p_value(compute_interval_at, options.null_value, confidence_level)
            )
        result_rows.append(result_row)
        failure_reasons.append(failure_reason)
    warn_null_bounds(failure_reasons)
    interval_frame = pl.DataFrame(result_rows, schema=options.schema, orient="row").fill_nan(None)
    return first_rows[key_columns].hstack(interval_frame) if key_columns else interval_frame


def _align_replicates(replicate_ids: pl.Series, values: Array, groups: list[Array]) -> Array:
    """Return `values` with shape (groups, replicates), without the groups that have no value."""
    distinct_ids, id_indices = np.unique(replicate_ids.to_numpy(), return_inverse=True)
    validate_cell_count(
        "the aligned replicates",
        len(groups) * len(distinct_ids),
        "use the same `replicate` ids for each key",
    )
    value_matrix = np.full((len(groups), len(distinct_ids)), np.nan)
    for group_values, row_indices in zip(value_matrix, groups, strict=True):
        group_values[id_indices[row_indices]] = values[row_indices]
    return np.asarray(value_matrix[~np.isnan(value_matrix).all(axis=1)])


def build_multiple_runs_error(cause: str) -> InputError:
    return InputError(f"{cause}, so the frame contains multiple runs; add a run id column")
