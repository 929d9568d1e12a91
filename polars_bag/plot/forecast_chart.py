"""The chart of a forecast or a backtest, with a facet per series."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from polars_bag.data import dtypes
from polars_bag.data.column_access import (
    AnyFrame,
    ColumnNames,
    get_aliased_column,
    require_columns,
    resolve_column_names,
    select_columns,
    select_literal_column,
)
from polars_bag.data.groups import group_row_indices
from polars_bag.plot import vega_lite
from polars_bag.plot.result_frames import (
    encode_axis,
    format_key_labels,
    validate_result,
)
from polars_bag.runtime.checks import InputError, validate_integer

if TYPE_CHECKING:
    from polars_bag.plot.vega_lite import Chart

_RESULT_NAMES = ("trained_until", "origin", "step", "prediction", "lower", "upper", "baseline")
_COLOR_BY_LEGEND_LABEL = {
    "observed": vega_lite.STROKE_COLOR,
    "forecast": "#1f6fc4",
    "interval": vega_lite.FILL_COLOR,
}
_HISTORY_SPANS = 4  # the length of the plotted history, as a multiple of the forecast's
_MIN_HISTORY_TIMES = 30


def forecast(
    frame: AnyFrame,
    response: str,
    *,
    time: str,
    history: AnyFrame | None = None,
    by: ColumnNames | None = None,
    top: int = 12,
    prefix: str = "",
) -> Chart:
    """Plot a `forecast` or a regression `backtest`, with its interval and the observed `response`.

    Parameters
    ----------
    history
        The table that was forecast. Its latest rows are drawn, over four times the forecast's span.
    by
        The columns that identify a series, each of which has a facet. By default, the columns that
        distinguish the rows of each time.
    top
        The number of series to draw, those with the largest mean absolute prediction.
    prefix
        As passed to `backtest`.

    Examples
    --------
    >>> days = iris.with_row_index("day").select("day", "petal_width")
    >>> forecasts = days.bag.forecast("petal_width", time="day", horizon=10, interval=0.9)
    >>> pb.plot.forecast(forecasts, "petal_width", time="day", history=days).save("forecast.html")
    """
    result_frame = validate_result(frame, "forecast` or `backtest", [time, f"{prefix}prediction"])
    if not result_frame.schema[f"{prefix}prediction"].is_float():
        raise InputError(
            f"`frame` must be a regression backtest, but '{prefix}prediction' is not a float "
            "column; for classification, use `thresholds`"
        )
    is_backtest = f"{prefix}trained_until" in result_frame or response in result_frame
    if is_backtest:
        require_columns(result_frame, [response], "the `response` column")
    origin_names = [f"{prefix}origin"] * (is_backtest and f"{prefix}step" in result_frame)
    value_names = {time, response, *(prefix + name for name in _RESULT_NAMES)}
    if not origin_names:
        value_names.discard(f"{prefix}origin")  # then it is one of the user's columns
    # The keys of a `forecast` precede its time, and select the history even if they are constant.
    leading_names = [] if is_backtest else result_frame.columns[: result_frame.columns.index(time)]
    key_names = (
        _infer_keys(result_frame, [time, *origin_names], value_names, leading_names)
        if by is None
        else resolve_column_names(result_frame, "by", by)
    )
    result_frame, caption = _select_top_series(
        result_frame, key_names, f"{prefix}prediction", validate_integer("top", top, 1)
    )
    time_values, time_channel = encode_axis(result_frame, time, "x")
    sources = {name: prefix + name for name in ("prediction", "lower", "upper")}
    forecast_data = pl.DataFrame(
        {"x": time_values, "panel": format_key_labels(result_frame, key_names)}
        | {
            field: get_aliased_column(result_frame, name).cast(pl.Float64)
            for field, name in (sources | {"observed": response}).items()
            if name in result_frame
        }
    )
    if origin_names and forecast_data.select("panel", "x").is_duplicated().any():
        origins = get_aliased_column(result_frame, origin_names[0])
        forecast_data = forecast_data.with_columns(origin=origins.rank("dense"))
    chart_data = forecast_data
    if history is not None:
        history_data = _build_history_data(history, result_frame, key_names, time, response)
        chart_data = pl.concat(
            [forecast_data, _trim_history(history_data, forecast_data)], how="diagonal"
        )
    layers = _build_layers(chart_data, time_channel, response, time_values.n_unique() == 1)
    return vega_lite.build_chart(chart_data, layers, independent_axis="y", caption=caption)


def _infer_keys(
    frame: pl.DataFrame, time_names: list[str], value_names: set[str], leading_names: list[str]
) -> list[str]:
    """Return discrete columns that distinguish the rows of each time, or [] if none do."""

    def count_distinct(names: list[str]) -> int:
        return frame.select(map(select_literal_column, names)).n_unique()

    candidate_names = [
        name
        for name, dtype in frame.schema.items()
        if name not in value_names and dtypes.get_dtype_family(dtype)
    ]
    # Series persist over time, unlike the values of an id or a measurement.
    max_series_count = 2 * max(map(len, group_row_indices(frame, time_names)))
    key_names = [name for name in leading_names if name in candidate_names]
    while count_distinct([*time_names, *key_names]) < frame.height:
        candidate_names = [
            name
            for name in candidate_names
            if name not in key_names and count_distinct([*key_names, name]) <= max_series_count
        ]
        if not candidate_names:
            return []
        key_names.append(
            max(candidate_names, key=lambda name: count_distinct([*time_names, *key_names, name]))
        )
    return sorted(key_names, key=frame.columns.index)


def _select_top_series(
    frame: pl.DataFrame, key_names: list[str], prediction_name: str, top: int
) -> tuple[pl.DataFrame, str]:
    groups = group_row_indices(frame, key_names)
    if len(groups) <= top:
        return frame, ""
    magnitudes = get_aliased_column(frame, prediction_name).abs().fill_null(0).to_numpy()
    groups_by_size = sorted(groups, key=lambda row_indices: -magnitudes[row_indices].mean())
    return frame[
        np.concatenate(groups_by_size[:top])
    ], f"the largest {top} of {len(groups):,} series"


def _build_history_data(
    history: AnyFrame, result_frame: pl.DataFrame, key_names: list[str], time: str, response: str
) -> pl.DataFrame:
    if not isinstance(history, pl.DataFrame | pl.LazyFrame):
        raise InputError(f"`history` must be a polars frame, got {type(history).__name__}")
    names = [*key_names, time, response]
    require_columns(history, names, "the `history` column")
    rows = select_columns(history.lazy(), names)
    # A filter per key is cheap, and leaves few rows to label.
    for name in key_names:
        key_strings = get_aliased_column(result_frame, name).cast(pl.String).unique().to_list()
        key = select_literal_column(name).cast(pl.String)
        rows = rows.filter(key.is_in(key_strings, nulls_equal=True))
    history_frame = rows.collect()
    if history_frame.drop(pl.selectors.by_name(response)).is_duplicated().any():
        raise InputError(
            "`history` has several rows per series and time; list the columns that identify a "
            "series in `by=`"
        )
    return pl.DataFrame(
        {
            "x": encode_axis(history_frame, time, "x")[0],
            "panel": format_key_labels(history_frame, key_names),
            "history": get_aliased_column(history_frame, response).cast(pl.Float64),
        }
    )


def _trim_history(history_data: pl.DataFrame, forecast_data: pl.DataFrame) -> pl.DataFrame:
    start, end = forecast_data.select(start=pl.min("x"), end=pl.max("x")).row(0)
    earlier_times = history_data["x"].filter(history_data["x"] < start).unique().sort()
    first_time = min([start - _HISTORY_SPANS * (end - start), *earlier_times[-_MIN_HISTORY_TIMES:]])
    return history_data.filter(
        pl.col("x").is_between(first_time, end),
        pl.col("panel").is_in(forecast_data["panel"].unique().to_list()),
    )


def _build_layers(
    chart_data: pl.DataFrame, time_channel: vega_lite.Spec, response: str, is_one_step: bool
) -> list[Any]:
    fields = set(chart_data.columns)
    is_shown = [not fields.isdisjoint({"observed", "history"}), True, "lower" in fields]
    labels = [label for label, shown in zip(_COLOR_BY_LEGEND_LABEL, is_shown, strict=True) if shown]
    scale = {"domain": labels, "range": [_COLOR_BY_LEGEND_LABEL[label] for label in labels]}
    legend = {"title": None, "orient": "top", "symbolType": "square", "symbolOpacity": 1}
    # Forecasts from different origins may overlap, and must not be joined.
    detail = {"detail": {"field": "origin", "type": "nominal"}} if "origin" in fields else {}

    def build_layer(field: str, label: str, mark: vega_lite.Spec, **channels: Any) -> Any:
        layer = vega_lite.build_layer(
            mark,
            x=time_channel,
            y=vega_lite.encode_quantitative(field, response),
            color={"field": "legend", "type": "nominal", "scale": scale, "legend": legend},
            **channels,
        )
        return layer.transform_filter(f"isValid(datum.{field})").transform_calculate(
            legend=repr(label)
        )

    # A line or an area through a single time would be invisible.
    interval_mark = {"type": "rule", "strokeWidth": 6} if is_one_step else {"type": "area"}
    forecast_mark = vega_lite.build_point_mark() if is_one_step else {"type": "line"}
    tooltips = vega_lite.build_tooltips(
        *sorted(fields & {"observed", "prediction", "lower", "upper"})
    )
    layer_arguments: list[tuple[str, str, vega_lite.Spec, dict[str, Any]]] = [
        (
            "lower",
            "interval",
            interval_mark | {"opacity": 0.4},
            {"y2": {"field": "upper"}} | detail,
        ),
        ("history", "observed", {"type": "line", "strokeWidth": 1}, {}),
        (
            "prediction",
            "forecast",
            forecast_mark | {"strokeWidth": 1.5},
            {"tooltip": tooltips} | detail,
        ),
        ("observed", "observed", {"type": "circle", "size": 12}, {"tooltip": tooltips}),
    ]
    return [
        build_layer(field, label, mark, **channels)
        for field, label, mark, channels in layer_arguments
        if field in fields
    ]
