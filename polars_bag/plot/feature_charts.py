"""Per-feature charts: importance and drift."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import polars as pl

from polars_bag.data.column_access import AnyFrame
from polars_bag.plot import vega_lite
from polars_bag.plot.result_frames import (
    find_varying_keys,
    format_key_labels,
    get_constant_value,
    validate_result,
)
from polars_bag.runtime.checks import validate_integer

if TYPE_CHECKING:
    from polars_bag.plot.vega_lite import Chart

_DRIFT_COLORS = {"drifted": "#c0392b", "not drifted": vega_lite.FILL_COLOR, "unknown": "#b0b0b0"}


def importance(frame: AnyFrame, *, top: int | None = 20) -> Chart:
    """Plot feature importance as a bar chart with error bars.

    The axis title names the `loss`. Error bars show the confidence interval, or one standard
    deviation over trees. Near-duplicate features that were permuted jointly share one bar.

    Parameters
    ----------
    top
        The number of bars to show per group, or None for all.

    Examples
    --------
    >>> model = iris.bag.fit("species", seed=0)
    >>> pb.plot.importance(model.importance(), top=3).save("importance.html")
    """
    result_frame = validate_result(frame, "importance", ["feature", "importance", "std"])
    value_columns = ["feature", "importance", "std", "score", "n_splits", "lower", "upper"]
    # The model's `by` columns precede `feature`, and one of them may also be named "group".
    result_columns = result_frame.columns[result_frame.get_column_index("feature") :]
    group_columns = [name for name in ("group", "feature_group") if name in result_columns]
    key_columns = find_varying_keys(result_frame, [*value_columns, *group_columns])
    # Near-duplicate features were permuted jointly, so a bar for each would repeat one value.
    result_frame = result_frame.with_columns(feature=pl.coalesce(*group_columns, "feature"))
    max_features = result_frame.height if top is None else validate_integer("top", top, 1)
    importance_expr = pl.col("importance")
    std_expr = pl.col("std")
    has_bounds = "lower" in result_frame
    bound_exprs: dict[str, Any] = (
        {"lower": "lower", "upper": "upper"}
        if has_bounds
        else {"lower": importance_expr - std_expr, "upper": importance_expr + std_expr}
    )
    chart_data = pl.concat(
        facet_data.sort(
            importance_expr, descending=True, nulls_last=True, maintain_order=True
        ).head(max_features)
        for facet_data in result_frame.select("feature", importance_expr, std_expr, **bound_exprs)
        .with_columns(panel=format_key_labels(result_frame, key_columns))
        .unique(maintain_order=True)
        .partition_by("panel")
    )
    feature_channel = vega_lite.encode_nominal("feature")
    loss_name = "loss" in result_columns and get_constant_value(result_frame, "loss")
    title = (
        f"increase in {loss_name or 'loss'} when permuted, with confidence interval"
        if has_bounds
        else "importance (mean ± SD over trees)"
    )
    bar_layer = vega_lite.build_layer(
        {"type": "bar", "color": vega_lite.FILL_COLOR},
        x=vega_lite.encode_quantitative("importance", title) | {"stack": None},
        y=feature_channel,
        tooltip=vega_lite.build_tooltips("feature", "importance", "std"),
    )
    error_bar_layer = vega_lite.build_layer(
        {"type": "rule", "color": vega_lite.STROKE_COLOR},
        x=vega_lite.encode_quantitative("lower", title),
        x2={"field": "upper"},
        y=feature_channel,
    )
    n_features = result_frame["feature"].n_unique()
    caption = f"the top {max_features} of {n_features:,}" if max_features < n_features else ""
    return vega_lite.build_chart(
        chart_data,
        [bar_layer, error_bar_layer],
        height={"step": 18},
        independent_axis="y",
        caption=caption,
    )


def drift(frame: AnyFrame, *, top: int = 20) -> Chart:
    """Plot the result of `Bag.drift` as one `psi` bar per feature, red where `drifted` is true.

    Examples
    --------
    >>> pb.plot.drift(iris.tail(60).bag.drift(iris.bag.fit("species"))).save("drift.html")
    """
    value_columns = ["psi", "missing", "missing_in_training", "unseen", "out_of_range"]
    required_columns = ["feature", *value_columns, "drifted"]
    result_frame = validate_result(frame, "drift", required_columns)
    facet_labels = format_key_labels(
        result_frame, find_varying_keys(result_frame, required_columns)
    )
    status_labels = {True: "drifted", False: "not drifted", None: "unknown"}
    drift_status = pl.Series(
        [status_labels[has_drifted] for has_drifted in result_frame["drifted"]]
    )
    chart_data = result_frame.select(
        "feature", *value_columns, panel=facet_labels, status=drift_status
    )
    chart_data = chart_data.filter(
        pl.int_range(pl.len()).over("panel") < validate_integer("top", top, 1)
    )
    legend_statuses = [
        name for name in _DRIFT_COLORS if name != "unknown" or name in chart_data["status"]
    ]
    color_scale = {
        "domain": legend_statuses,
        "range": [_DRIFT_COLORS[name] for name in legend_statuses],
    }
    bar_layer = vega_lite.build_layer(
        {"type": "bar"},
        x=vega_lite.encode_quantitative("psi", "population stability index")
        | {"stack": None, "scale": {"zero": True}},
        y=vega_lite.encode_nominal("feature"),
        color={
            "field": "status",
            "type": "nominal",
            "scale": color_scale,
            "legend": {"title": None},
        },
        tooltip=vega_lite.build_tooltips("feature", *value_columns),
    )
    return vega_lite.build_chart(chart_data, [bar_layer], height={"step": 18}, independent_axis="y")
