"""Charts of bootstrap replicates and confidence intervals."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from polars_bag.api.namespace import Bag
from polars_bag.data.column_access import AnyFrame
from polars_bag.data.groups import group_row_indices
from polars_bag.plot import vega_lite
from polars_bag.plot.result_frames import (
    find_varying_keys,
    format_key_labels,
    get_constant_value,
    validate_result,
)
from polars_bag.resampling.inference.bounds import IntervalMethod
from polars_bag.resampling.inference.contrasts import NO_EFFECT_BY_CONTRAST
from polars_bag.resampling.inference.schema import INTERVAL_SCHEMA, MEASUREMENT_SCHEMA, P_VALUE

if TYPE_CHECKING:
    from polars_bag.plot.vega_lite import Chart

_MAX_BINS = 40


def replicates(frame: AnyFrame, level: float = 0.95, *, method: IntervalMethod = "auto") -> Chart:
    """Plot a histogram of bootstrap replicates per key, with its estimate and confidence interval.

    Each metric has a separate facet.

    Parameters
    ----------
    level, method
        As in `Bag.intervals`.

    Examples
    --------
    >>> scores = iris.bag.bootstrap("species", estimators="all", n_replicates=20, seed=0)
    >>> pb.plot.replicates(scores, method="percentile").save("replicates.html")
    """
    result_frame = validate_result(frame, "bootstrap", ["value", "details"])
    key_columns = [name for name in result_frame.columns if name not in MEASUREMENT_SCHEMA]
    interval_frame = Bag(result_frame).intervals(level, method=method)
    replicate_values = result_frame["value"].cast(pl.Float64).to_numpy()
    replicate_arrays = [
        replicate_values[row_indices]
        for row_indices in group_row_indices(result_frame, key_columns)
    ]
    # Each key gets a subplot of height 1, indexed from the top, with the interval below the bars.
    subplots = _build_interval_data(interval_frame)
    subplot_baselines = {
        label: i + 0.75 for i, label in enumerate(dict.fromkeys(subplots["label"]))
    }
    subplots = subplots.with_columns(floor=pl.col("label").replace_strict(subplot_baselines))
    n_subplots = len(subplot_baselines)
    chart_data = pl.concat(
        [
            subplots.with_columns(line=pl.col("floor") + 0.1),
            _compute_histograms(subplots, replicate_arrays),
        ],
        how="diagonal",
    )
    title = _get_value_title(interval_frame)

    def encode_y_channel(field: str) -> vega_lite.Spec:
        scale = {"domain": [n_subplots, 0], "nice": False}
        return {"field": field, "type": "quantitative", "axis": None, "scale": scale}

    bar_layer = vega_lite.build_layer(
        {"type": "rect", "color": vega_lite.FILL_COLOR, "stroke": "white", "strokeWidth": 0.5},
        x=vega_lite.encode_quantitative("start", title),
        x2={"field": "end"},
        y=encode_y_channel("top"),
        y2={"field": "floor"},
    )
    label_layer = vega_lite.build_layer(
        {"type": "text", "align": "right", "dx": -8, "dy": -12, "limit": vega_lite.LABEL_WIDTH},
        x={"value": 0},
        y=encode_y_channel("line"),
        text={"field": "label"},
    )
    layers = [bar_layer, label_layer, *_build_interval_layers(title, encode_y_channel("line"))]
    subplot_height = 140 if n_subplots == 1 else 56
    caption = _format_interval_caption(interval_frame)
    return vega_lite.build_chart(
        chart_data,
        layers,
        height=subplot_height * n_subplots,
        independent_axis="x",
        caption=caption,
    )


def intervals(frame: AnyFrame) -> Chart:
    """Plot the estimates and confidence intervals of `Bag.intervals`, with one facet per metric.

    Effects from `compare_groups` get a dashed line at no effect: 0, or 1 for a ratio.

    Examples
    --------
    >>> scores = iris.bag.bootstrap("species", estimators="all", n_replicates=20, seed=0)
    >>> pb.plot.intervals(scores.bag.intervals()).save("intervals.html")
    """
    result_frame = validate_result(frame, "intervals", ["estimate", "lower", "upper"])
    layers = _build_interval_layers(
        _get_value_title(result_frame), vega_lite.encode_nominal("label")
    )
    caption = _format_interval_caption(result_frame)
    return vega_lite.build_chart(
        _build_interval_data(result_frame),
        layers,
        height={"step": 26},
        independent_axis="x",
        caption=caption,
    )


def _build_interval_data(result_frame: pl.DataFrame) -> pl.DataFrame:
    key_columns = find_varying_keys(result_frame, {*INTERVAL_SCHEMA, P_VALUE} - {"level", "method"})
    # Use `method` as a key only if the other keys do not identify the rows uniquely.
    non_method_keys = [name for name in key_columns if name != "method"]
    key_columns = (
        non_method_keys
        if len(group_row_indices(result_frame, non_method_keys)) == result_frame.height
        else key_columns
    )
    metric_keys = [name for name in key_columns if name == "metric"]
    interval_data = result_frame.select("estimate", "lower", "upper").with_columns(
        label=format_key_labels(result_frame, [name for name in key_columns if name != "metric"]),
        panel=format_key_labels(result_frame, metric_keys),
    )
    contains_zero = (pl.col("lower").min() < 0) & (pl.col("upper").max() > 0)
    estimators = (
        result_frame["estimator"] if "estimator" in result_frame else [""] * result_frame.height
    )
    no_effect_values = pl.Series(
        [NO_EFFECT_BY_CONTRAST.get(name) for name in estimators], dtype=pl.Float64
    )
    zero_reference = pl.when(contains_zero.over("panel")).then(0.0)
    return interval_data.with_columns(reference=pl.coalesce(no_effect_values, zero_reference))


def _build_interval_layers(title: str, y_channel: vega_lite.Spec) -> list[Any]:
    reference_line = vega_lite.build_layer(
        {"type": "rule", "color": "gray", "strokeDash": [4, 3]},
        x=vega_lite.encode_quantitative("reference", title),
    )
    tooltips = vega_lite.build_tooltips("label", "estimate", "lower", "upper")
    rule_mark = {"type": "rule", "color": vega_lite.STROKE_COLOR, "strokeWidth": 2}
    return [
        reference_line,
        vega_lite.build_layer(
            rule_mark,
            x=vega_lite.encode_quantitative("lower", title),
            x2={"field": "upper"},
            y=y_channel,
            tooltip=tooltips,
        ),
        vega_lite.build_layer(
            vega_lite.build_point_mark() | {"color": vega_lite.STROKE_COLOR},
            x=vega_lite.encode_quantitative("estimate", title),
            y=y_channel,
            tooltip=tooltips,
        ),
    ]


def _get_value_title(result_frame: pl.DataFrame) -> str:
    return str(get_constant_value(result_frame, "metric") or "value")


def _format_interval_caption(result_frame: pl.DataFrame) -> str:
    """Format the keys that are constant in `result_frame`, which the row labels omit."""
    learner, estimator, confidence_level, method = (
        get_constant_value(result_frame, name)
        for name in ("learner", "estimator", "level", "method")
    )
    interval_description = " ".join(
        filter(None, [confidence_level and f"{100 * confidence_level:g}%", method, "intervals"])
    )
    return ", ".join(map(str, filter(None, [learner, estimator, interval_description])))


def _compute_histograms(subplots: pl.DataFrame, replicate_arrays: Sequence[Any]) -> pl.DataFrame:
    """Bin `replicate_arrays` with common edges per facet, so that charts embed no raw values."""
    replicate_arrays = [values[np.isfinite(values)] for values in replicate_arrays]
    bar_rows = []
    for subplot_indices in group_row_indices(subplots, ["panel"]):
        pooled_values = np.concatenate(
            [replicate_arrays[subplot_index] for subplot_index in subplot_indices]
        )
        if not len(pooled_values) or np.ptp(pooled_values) <= 1e-12 * np.abs(pooled_values).max():
            continue  # empty or constant values have no histogram
        bin_edges = np.histogram_bin_edges(
            pooled_values, min(_MAX_BINS, 5 + math.isqrt(len(pooled_values)))
        )
        for subplot_index in subplot_indices:
            bin_counts = np.histogram(replicate_arrays[subplot_index], bin_edges)[0]
            facet_label = subplots["panel"][int(subplot_index)]
            baseline = subplots["floor"][int(subplot_index)]
            bar_rows += [
                (
                    facet_label,
                    bin_edges[i],
                    bin_edges[i + 1],
                    baseline,
                    baseline - 0.65 * bin_counts[i] / bin_counts.max(),
                )
                for i in np.flatnonzero(bin_counts)
            ]
    schema = {"panel": pl.String} | dict.fromkeys(("start", "end", "floor", "top"), pl.Float64)
    return pl.DataFrame(bar_rows, schema=schema, orient="row")
