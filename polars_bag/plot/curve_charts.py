"""Error curves, ROC and precision-recall curves, and calibration curves."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from polars_bag.data.column_access import AnyFrame
from polars_bag.data.groups import group_row_indices
from polars_bag.metrics.threshold_tables import RELIABILITY_SCHEMA, THRESHOLDS_SCHEMA
from polars_bag.plot import vega_lite
from polars_bag.plot.result_frames import (
    build_series_labels,
    find_varying_keys,
    format_key_labels,
    validate_result,
)

if TYPE_CHECKING:
    from polars_bag.plot.vega_lite import Chart

_MAX_CURVE_POINTS = 1000  # per curve


def error_curve(frame: AnyFrame, *, loss: str | None = None) -> Chart:
    """Plot the result of `error`, `mean_margin`, `quantile_error` or their out-of-bag variants.

    Mode "cumulative" is plotted as lines, "individual" as one point per tree, and "ensemble" as one
    point per key. The last non-constant key sets the color, and the others set the facets. `loss`
    is the title of the value axis, such as "Brier score". It defaults to "error", "mean margin" or
    "pinball loss", according to the columns of `frame`.

    Examples
    --------
    >>> model = iris.bag.fit("species", seed=0)
    >>> pb.plot.error_curve(model.oob_error()).save("error.html")
    """
    result_frame = validate_result(frame, "error", ["tree", "n_trees"], ["error", "mean_margin"])
    value_column = "mean_margin" if "mean_margin" in result_frame else "error"
    key_columns = find_varying_keys(result_frame, ["tree", "n_trees", "n_rows", value_column])
    default_title = "pinball loss" if "quantile" in result_frame else value_column.replace("_", " ")
    value_channel = vega_lite.encode_quantitative("value", loss or default_title)
    chart_data = pl.DataFrame({"value": result_frame[value_column]})
    if result_frame["tree"].is_null().all():
        tree_count_keys = ["n_trees"] if result_frame["n_trees"].n_unique() > 1 else []
        chart_data = chart_data.with_columns(
            label=format_key_labels(result_frame, key_columns + tree_count_keys)
        )
        point_layer = vega_lite.build_layer(
            vega_lite.build_point_mark(),
            x=value_channel,
            y=vega_lite.encode_nominal("label"),
            tooltip=vega_lite.build_tooltips("label", "value"),
        )
        return vega_lite.build_chart(chart_data, [point_layer], height={"step": 26})
    is_individual = (result_frame["n_trees"] == 1).all()
    chart_data = chart_data.with_columns(
        trees=result_frame["tree" if is_individual else "n_trees"],
        **build_series_labels(result_frame, key_columns),
    )
    tree_channel = vega_lite.encode_quantitative(
        "trees", "tree" if is_individual else "number of trees", tickMinStep=1
    )
    curve_layer = vega_lite.build_layer(
        {"type": "circle", "size": 30} if is_individual else {"type": "line"},
        x=tree_channel,
        y=value_channel,
        tooltip=vega_lite.build_tooltips("trees", "value"),
        **vega_lite.encode_color(chart_data, key_columns[-1:]),
    )
    return vega_lite.build_chart(chart_data, [curve_layer])


def roc(frame: AnyFrame) -> Chart:
    """Plot the ROC curve (recall against false positive rate) from the result of `thresholds`.

    Examples
    --------
    >>> table = iris.bag.thresholds("species", "sepal_length", positive="virginica")
    >>> pb.plot.roc(table).save("roc.html")
    """
    return _plot_threshold_curve(frame, "false_positive_rate", "recall")


def precision_recall(frame: AnyFrame) -> Chart:
    """Plot the precision-recall curve from the result of `thresholds`.

    A dashed line marks the base rate: the fraction of positives, and a random score's precision.

    Examples
    --------
    >>> table = iris.bag.thresholds("species", "sepal_length", positive="virginica")
    >>> pb.plot.precision_recall(table).save("precision.html")
    """
    return _plot_threshold_curve(frame, "recall", "precision")


def _plot_threshold_curve(frame: AnyFrame, x_column: str, y_column: str) -> Chart:
    result_frame = validate_result(frame, "thresholds", ["threshold", x_column, y_column])
    is_roc = y_column == "recall"
    # The base rate is the precision when all rows are flagged. A filtered table may lack that row.
    is_all_flagged = (
        (pl.col("recall") == 1) & (pl.col("false_positive_rate") == 1)
        if not is_roc and "false_positive_rate" in result_frame
        else pl.lit(False)
    )
    key_columns = find_varying_keys(result_frame, [*THRESHOLDS_SCHEMA, "cost"])
    curve_frames = []
    for row_indices in group_row_indices(result_frame, key_columns):
        subsample = result_frame[
            np.concatenate(
                [
                    row_indices[:1],
                    row_indices[:: len(row_indices) // _MAX_CURVE_POINTS + 1],
                    row_indices[-1:],
                ]
            )
        ]
        # The first point has no predicted positives.
        has_predicted_positives = pl.int_range(pl.len()) > 0
        coordinate_exprs = [
            pl.when(has_predicted_positives).then(name).otherwise(0.0).alias(name)
            for name in ([x_column, y_column] if is_roc else [x_column])
        ]
        if not is_roc:
            coordinate_exprs.append(pl.col("precision").backward_fill())
        curve_frames.append(
            subsample.select(
                "threshold",
                x_column,
                y_column,
                base_rate=pl.when(is_all_flagged & pl.col("threshold").is_last_distinct()).then(
                    y_column
                ),
                **build_series_labels(subsample, key_columns),
            ).with_columns(coordinate_exprs)
        )
    chart_data = pl.concat(curve_frames)
    color_channel = vega_lite.encode_color(chart_data, key_columns[-1:])
    line_layer = vega_lite.build_layer(
        {"type": "line", "interpolate": "linear" if is_roc else "step-before"},
        x=_encode_rate(x_column),
        y=_encode_rate(y_column),
        order={"field": "order", "type": "quantitative"},
        tooltip=vega_lite.build_tooltips("threshold", x_column, y_column),
        **color_channel,
    )
    if is_roc:
        layers = [_build_diagonal_layer(x_column), line_layer]
        return vega_lite.build_chart(chart_data, layers, height=320)
    base_rate_layer = vega_lite.build_layer(
        {"type": "rule", "color": "gray", "strokeDash": [4, 3]},
        y=_encode_rate(y_column) | {"field": "base_rate"},
        **color_channel,
    )
    base_rates = chart_data["base_rate"].drop_nulls().unique()
    caption = "dashed: base rate" if len(base_rates) else ""
    if len(base_rates) == 1:
        caption += f" of {base_rates.item():.3g}"
    return vega_lite.build_chart(
        chart_data, [line_layer, base_rate_layer], height=320, caption=caption
    )


def reliability(frame: AnyFrame) -> Chart:
    """Plot the calibration curve from `Bag.reliability`. Calibrated scores lie on the diagonal.

    Examples
    --------
    >>> scored = iris.bag.cross_predict("species", probabilities=True, seed=0)
    >>> table = scored.bag.reliability("species", "probabilities", positive="virginica")
    >>> pb.plot.reliability(table).save("reliability.html")
    """
    value_columns = ["predicted", "observed", "lower", "upper"]
    result_frame = validate_result(frame, "reliability", value_columns)
    key_columns = find_varying_keys(result_frame, RELIABILITY_SCHEMA)
    chart_data = result_frame.select(
        *value_columns, **build_series_labels(result_frame, key_columns)
    )
    shared_channels = {
        "x": vega_lite.encode_quantitative("predicted", "predicted"),
        "tooltip": vega_lite.build_tooltips(*value_columns),
        **vega_lite.encode_color(chart_data, key_columns[-1:]),
    }
    layers = [
        _build_diagonal_layer("predicted"),
        vega_lite.build_layer(
            {"type": "rule"},
            y=vega_lite.encode_quantitative("lower", "observed"),
            y2={"field": "upper"},
            **shared_channels,
        ),
        vega_lite.build_layer(
            vega_lite.build_point_mark(),
            y=vega_lite.encode_quantitative("observed", "observed"),
            **shared_channels,
        ),
    ]
    return vega_lite.build_chart(chart_data, layers, height=320)


def _encode_rate(field: str) -> vega_lite.Spec:
    return vega_lite.encode_quantitative(field, field.replace("_", " ")) | {
        "scale": {"domain": [0, 1]}
    }


def _build_diagonal_layer(field: str) -> Any:
    channel = {"field": field, "type": "quantitative"}
    return vega_lite.build_layer(
        {"type": "line", "color": "gray", "strokeDash": [4, 3], "strokeWidth": 1},
        x=channel,
        y=channel,
    )
