"""Charts of SHAP values: a bar chart of one row, and a summary plot of many rows."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from polars_bag.data.column_access import AnyFrame, get_aliased_column
from polars_bag.plot import vega_lite
from polars_bag.plot.result_frames import (
    format_key_labels,
    get_constant_value,
    is_ordered_column,
    validate_result,
)
from polars_bag.runtime.checks import validate_integer

if TYPE_CHECKING:
    from polars_bag.plot.vega_lite import Chart

_MAX_POINTS_PER_FEATURE = 400
_MAX_LABELS_PER_FEATURE = 5


def contributions(frame: AnyFrame, *, top: int = 12, prefix: str = "") -> Chart:
    """Plot the SHAP values from `Bag.explain`: a bar chart for one row, or else a summary plot.

    The summary plot has one point per row, for at most 400 evenly spaced rows. Points are colored
    by the value of a numeric or temporal feature, and listed by category for other features. Each
    `explained_class` has a facet; pass `label=` to `explain` to plot one class for all rows.

    Parameters
    ----------
    top
        The number of features to show, those with the largest mean absolute contribution.
    prefix
        As passed to `explain`.

    Examples
    --------
    >>> explained = iris.bag.explain(iris.bag.fit("species", seed=0), label="virginica")
    >>> pb.plot.contributions(explained[140]).save("row.html")
    >>> pb.plot.contributions(explained).save("summary.html")
    """
    result_frame = validate_result(
        frame, "explain", [f"{prefix}baseline", f"{prefix}contributions"]
    )
    shap_values = get_aliased_column(result_frame, f"{prefix}contributions").struct.unnest()
    total_magnitudes = np.nansum(np.abs(shap_values.to_numpy()), axis=0)
    top_indices = np.argsort(-total_magnitudes, kind="stable")[: validate_integer("top", top, 1)]
    top_values = shap_values[:, top_indices.tolist()]
    captions = []
    if top_values.width < shap_values.width:
        captions.append(f"the top {top_values.width} of {shap_values.width:,} columns")
    class_column = f"{prefix}explained_class"
    title = "contribution to the prediction"
    if class_column in result_frame:
        label = get_constant_value(
            result_frame.select(pl.col(class_column).drop_nulls()), class_column
        )
        title = "contribution to the probability" + ("" if label is None else f" of {label}")
    channels = {
        "x": vega_lite.encode_quantitative("contribution", title) | {"scale": {"zero": True}},
        "y": vega_lite.encode_nominal("feature"),
        "tooltip": vega_lite.build_tooltips("feature", "contribution"),
    }
    if result_frame.height > 1:
        return _plot_summary(result_frame, top_values, class_column, channels, "; ".join(captions))
    baseline = get_aliased_column(result_frame, f"{prefix}baseline").item()
    if baseline is not None:
        prediction = baseline + shap_values.to_numpy().sum()
        captions.insert(
            0, f"baseline {_format_number(baseline)}, this row {_format_number(prediction)}"
        )
    return _plot_row(result_frame, top_values, channels, "; ".join(captions))


def _plot_row(
    row_frame: pl.DataFrame, shap_values: pl.DataFrame, channels: vega_lite.Spec, caption: str
) -> Chart:
    def format_label(name: str) -> str:
        if name not in row_frame:
            return name
        if isinstance(value := get_aliased_column(row_frame, name).item(), float):
            return f"{name} = {_format_number(value)}"
        return str(format_key_labels(row_frame, [name]).item())

    chart_data = pl.DataFrame(
        {"feature": map(format_label, shap_values.columns), "contribution": shap_values.row(0)}
    )
    color_channel = {
        "condition": {"test": "datum.contribution < 0", "value": vega_lite.FILL_COLOR},
        "value": "#d9825b",
    }
    bar_layer = vega_lite.build_layer({"type": "bar"}, color=color_channel, **channels)
    return vega_lite.build_chart(chart_data, [bar_layer], height={"step": 22}, caption=caption)


def _plot_summary(
    result_frame: pl.DataFrame,
    shap_values: pl.DataFrame,
    class_column: str,
    channels: vega_lite.Spec,
    caption: str,
) -> Chart:
    row_indices = np.unique(
        np.linspace(0, result_frame.height - 1, _MAX_POINTS_PER_FEATURE).astype(np.intp)
    )
    sample_frame = result_frame[row_indices]
    chart_data = pl.concat(
        _build_feature_points(
            sample_frame,
            name,
            pl.DataFrame(
                {
                    "contribution": get_aliased_column(shap_values, name)[row_indices],
                    "offset": np.arange(len(row_indices)) * 0.618 % 1,
                    "panel": format_key_labels(
                        sample_frame, [class_column] if class_column in sample_frame else []
                    ),
                }
            ),
        )
        for name in shap_values.columns
    )
    # A row of an unknown group has null contributions, and no class.
    chart_data = chart_data.drop_nulls("contribution")
    legend = {"title": "value", "values": [0, 1], "labelExpr": "datum.value ? 'high' : 'low'"}
    color_channel = {
        "condition": {"test": "datum.rank === null", "value": "#888"},
        "field": "rank",
        "type": "quantitative",
        "scale": {"scheme": {"name": "plasma", "extent": [0, 0.85]}, "domain": [0, 1]},
        "legend": legend | {"gradientLength": 100} if chart_data["rank"].count() else None,
    }
    jitter_channel = {"field": "offset", "type": "quantitative", "scale": {"domain": [-0.3, 1.3]}}
    point_layer = vega_lite.build_layer(
        {"type": "circle", "size": 14, "invalid": None},
        color=color_channel,
        yOffset=jitter_channel,
        **channels,
    )
    height = 26 * max(chart_data["feature"].n_unique(), 1)
    return vega_lite.build_chart(chart_data, [point_layer], height=height, caption=caption)


def _build_feature_points(
    sample_frame: pl.DataFrame, name: str, points: pl.DataFrame
) -> pl.DataFrame:
    """Append the axis label `feature` to `points`, and the normalized `rank` of ordered values."""
    points = points.with_columns(feature=pl.lit(name), rank=pl.lit(None, pl.Float64))
    if name not in sample_frame:
        return points
    if is_ordered_column(sample_frame, name):
        values = get_aliased_column(sample_frame, name)
        values = values.fill_nan(None) if values.dtype.is_float() else values
        ranks = values.rank() - values.rank().min()
        return points.with_columns(rank=ranks / (ranks.max() or 1))
    points = points.with_columns(feature=format_key_labels(sample_frame, [name]))
    magnitudes = points.group_by("feature", maintain_order=True).agg(
        pl.col("contribution").abs().sum()
    )
    labels = magnitudes.sort("contribution", descending=True, maintain_order=True)["feature"]
    if len(labels) > _MAX_LABELS_PER_FEATURE:
        labels = labels[: _MAX_LABELS_PER_FEATURE - 1]
    is_shown = pl.col("feature").is_in(labels.to_list())
    return points.sort(
        is_shown, pl.mean("contribution").over("feature"), descending=True, maintain_order=True
    ).with_columns(feature=pl.when(is_shown).then("feature").otherwise(pl.lit(f"{name} (other)")))


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if 9999.5 <= abs(value) < 1e12 else f"{value:.4g}"
