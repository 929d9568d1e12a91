"""Validation of result frames, and extraction of their keys, labels and axes for charts."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import polars as pl

from polars_bag.data.column_access import AnyFrame, get_aliased_column
from polars_bag.plot import vega_lite
from polars_bag.runtime.checks import InputError, format_list

_UNPREFIXED_KEYS = ("learner", "metric", "estimator", "method")


def validate_result(
    frame: AnyFrame,
    method_name: str,
    required_columns: Sequence[str],
    alternative_columns: Sequence[str] = (),
) -> pl.DataFrame:
    """Validate that `frame` has the columns of a `method_name` result, and collect it."""
    vega_lite.import_altair()  # fail before executing an expensive lazy query
    if not isinstance(frame, pl.DataFrame | pl.LazyFrame):
        raise InputError(f"`frame` must be a result of `{method_name}`, got {type(frame).__name__}")
    frame_columns = frame.collect_schema().names()
    missing_columns = [name for name in required_columns if name not in frame_columns]
    if missing_columns := missing_columns + list(
        alternative_columns[:1] if set(alternative_columns).isdisjoint(frame_columns) else []
    ):
        raise InputError(
            f"`frame` must be a result of `{method_name}`, but is missing the columns "
            f"{format_list(missing_columns)}"
        )
    result_frame = frame.collect() if isinstance(frame, pl.LazyFrame) else frame
    if result_frame.is_empty():
        raise InputError("`frame` has no rows to plot")
    return result_frame


def find_varying_keys(result_frame: pl.DataFrame, value_columns: Collection[str]) -> list[str]:
    key_columns = (name for name in result_frame.columns if name not in value_columns)
    return [name for name in key_columns if get_aliased_column(result_frame, name).n_unique() > 1]


def get_constant_value(result_frame: pl.DataFrame, column_name: str) -> Any:
    """Return the value of `column_name` if that column exists and is constant, else None."""
    return (
        result_frame[column_name][0]
        if column_name in result_frame and result_frame[column_name].n_unique() == 1
        else None
    )


def format_key_labels(
    result_frame: pl.DataFrame, key_columns: list[str], *, should_include_names: bool = True
) -> pl.Series:
    """Format each row's values of `key_columns` as one string, such as "island = Dream, oob"."""
    labels_per_key = []
    for name in key_columns:
        prefix = f"{name} = " if should_include_names and name not in _UNPREFIXED_KEYS else ""
        values = get_aliased_column(result_frame, name).to_list()
        labels_per_key.append(
            [prefix + ("(null)" if value is None else str(value)) for value in values]
        )
    labels = (
        map(", ".join, zip(*labels_per_key, strict=True))
        if key_columns
        else [""] * result_frame.height
    )
    return pl.Series("label", list(labels), pl.String)


def build_series_labels(result_frame: pl.DataFrame, key_columns: list[str]) -> dict[str, pl.Series]:
    """Return the color labels `series`, from the last key, and the facet labels `panel`."""
    return {
        "series": format_key_labels(result_frame, key_columns[-1:], should_include_names=False),
        "panel": format_key_labels(result_frame, key_columns[:-1]),
    }


def is_ordered_column(result_frame: pl.DataFrame, column_name: str) -> bool:
    return (
        result_frame.schema[column_name].is_numeric()
        or result_frame.schema[column_name].is_temporal()
    )


def encode_axis(
    result_frame: pl.DataFrame, column_name: str, field: str
) -> tuple[pl.Series, vega_lite.Spec]:
    """Return the plottable values of `column_name`, and their encoding channel for `field`."""
    values = get_aliased_column(result_frame, column_name)
    if not is_ordered_column(result_frame, column_name):
        return format_key_labels(
            result_frame, [column_name], should_include_names=False
        ), vega_lite.encode_nominal(field, column_name)
    if values.dtype.is_numeric():
        channel = vega_lite.encode_quantitative(field, column_name)
        if values.dtype.is_integer():
            channel["axis"] |= {"tickMinStep": 1, "format": ",d"}
    elif values.dtype == pl.Duration:
        values = values.dt.total_microseconds() / 1e6
        channel = vega_lite.encode_quantitative(field, f"{column_name} (seconds)")
    elif values.dtype == pl.Time:
        values = values.to_physical() / 3.6e12
        channel = vega_lite.encode_quantitative(field, f"{column_name} (hour of the day)")
    else:
        # Show the column's local time, regardless of the browser's time zone.
        local_times = values.dt.replace_time_zone(None) if values.dtype == pl.Datetime else values
        values = local_times.dt.epoch("ms")
        channel = vega_lite.encode_quantitative(field, column_name) | {
            "type": "temporal",
            "scale": {"type": "utc"},
        }
        del channel["axis"]["labelExpr"]
    channel["scale"]["nice"] = False
    float_values = values.cast(pl.Float64)
    return float_values.set(~float_values.is_finite(), None), channel
