"""The partial dependence plot."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from polars_bag.data.column_access import AnyFrame, get_aliased_column
from polars_bag.data.groups import group_row_indices
from polars_bag.plot import vega_lite
from polars_bag.plot.result_frames import (
    build_series_labels,
    encode_axis,
    find_varying_keys,
    format_key_labels,
    is_ordered_column,
    validate_result,
)
from polars_bag.runtime.checks import InputError, format_list, validate_choice

if TYPE_CHECKING:
    from polars_bag.plot.vega_lite import Chart

_MAX_COLORS = 6  # a second grid column with more distinct values is plotted as a heat map
_MAX_HEAT_MAPS = 12  # of individual rows


def partial_dependence(
    frame: AnyFrame, *, label: Any = None, individual: bool | None = None
) -> Chart:
    """Plot the result of `Bag.partial_dependence` as a partial dependence plot (PDP).

    A numeric or temporal feature is plotted as lines and a categorical feature as points, colored
    by class, group or a low-cardinality second feature. Other feature pairs are plotted as a heat
    map. Categories are sorted by mean prediction. `label` selects one class; in binary
    classification it defaults to True, 1, or else the minority class.

    Individual conditional expectation (ICE) curves are plotted as thin lines under their mean.
    They are detected by the column `row`; pass `individual=False` if that is a feature or a key.

    Examples
    --------
    >>> model = iris.bag.fit("species", seed=0)
    >>> grid = iris.bag.partial_dependence(model, ["petal_length", "petal_width"])
    >>> pb.plot.partial_dependence(grid).save("dependence.html")
    """
    result_frame = validate_result(frame, "partial_dependence", ["prediction"])
    prediction_index = result_frame.columns.index("prediction")
    leading_columns = result_frame.columns[:prediction_index]
    trailing_columns = result_frame.columns[prediction_index + 1 :]
    if not leading_columns:
        raise InputError(
            "`frame` must be a result of `partial_dependence`, "
            "but has no grid column before 'prediction'"
        )
    class_columns = (
        [leading_columns.pop()]
        if len(leading_columns) > 1 and leading_columns[-1] == "class"
        else []
    )
    has_row_index = "row" in leading_columns[:-1]
    validate_choice("individual", individual, (None, True, False))
    if individual and not has_row_index:
        raise InputError("`individual=True` requires the column 'row' before the grid columns")
    is_individual = has_row_index if individual is None else individual
    title = "probability" if class_columns else "prediction"
    if label is not None or (class_columns and result_frame["class"].n_unique() == 2):
        result_frame, label = _filter_class(result_frame, label)
        class_columns = []
        title = f"probability of {label}"
    title = title if is_individual else f"mean {title}"
    # The schema does not distinguish keys from grid columns; a 2-D grid is a Cartesian product.
    n_grid_columns = (
        2
        if len(leading_columns) > 1
        and not (is_individual and leading_columns[-2] == "row")
        and _is_cartesian_product(
            result_frame, leading_columns[:-2] + trailing_columns, leading_columns[-2:]
        )
        else 1
    )
    grid_columns = leading_columns[-n_grid_columns:]
    key_columns = find_varying_keys(result_frame, [*grid_columns, *class_columns, "prediction"])
    cardinalities = {
        name: get_aliased_column(result_frame, name).n_unique() for name in grid_columns
    }
    *secondary_columns, primary_column = sorted(
        grid_columns, key=lambda name: (is_ordered_column(result_frame, name), cardinalities[name])
    )
    if secondary_columns and cardinalities[secondary_columns[0]] > _MAX_COLORS:
        if is_individual and (row_count := result_frame["row"].n_unique()) > _MAX_HEAT_MAPS:
            raise InputError(
                "individual curves of two features are plotted as a heat map per row, for at most "
                f"{_MAX_HEAT_MAPS} rows, got {row_count}; filter `frame` by 'row'"
            )
        return _plot_heat_map(result_frame, grid_columns, key_columns + class_columns, title)
    has_many_curves = is_individual and "row" in key_columns
    if has_many_curves:
        key_columns.remove("row")
    key_columns += secondary_columns + class_columns
    result_frame = _sort_by_effect(result_frame, primary_column)
    axis_values, grid_channel = encode_axis(result_frame, primary_column, "x")
    chart_data = pl.DataFrame(
        {"x": axis_values, "prediction": result_frame["prediction"]}
    ).with_columns(**build_series_labels(result_frame, key_columns))
    value_channel = vega_lite.encode_quantitative("prediction", title)
    shared_channels: vega_lite.Spec = {
        "tooltip": vega_lite.build_tooltips("prediction"),
        **vega_lite.encode_color(chart_data, key_columns[-1:]),
    }
    is_ordered = is_ordered_column(result_frame, primary_column)
    mark: vega_lite.Spec
    if is_ordered:
        mark = {"type": "line", "point": {"size": 16}}
        channels = {"x": grid_channel, "y": value_channel}
    else:
        mark = vega_lite.build_point_mark()
        channels = {"x": value_channel, "y": grid_channel}
    layers = [vega_lite.build_layer(mark, **channels, **shared_channels)]
    if has_many_curves:
        chart_data = _append_mean_curves(chart_data.with_columns(row=result_frame["row"]))
        row_mark: vega_lite.Spec = (
            {"type": "line", "strokeWidth": 1} if is_ordered else {"type": "tick"}
        )
        row_mark["opacity"] = max(result_frame["row"].n_unique() ** -0.4, 0.05)
        shared_channels |= {"detail": {"field": "row", "type": "nominal"}}
        shared_channels["tooltip"] = [shared_channels["detail"], *shared_channels["tooltip"]]
        row_layer = vega_lite.build_layer(row_mark, **channels, **shared_channels)
        layers = [
            row_layer.transform_filter("isValid(datum.row)"),
            layers[0].transform_filter("!isValid(datum.row)"),
        ]
    return vega_lite.build_chart(chart_data, layers, height=240 if is_ordered else {"step": 22})


def _append_mean_curves(chart_data: pl.DataFrame) -> pl.DataFrame:
    """Append the mean prediction over rows at each grid point, with a null `row`."""
    mean_curves = chart_data.group_by("x", "series", "panel", maintain_order=True).agg(
        pl.mean("prediction")
    )
    return pl.concat([chart_data, mean_curves], how="diagonal")


def _filter_class(result_frame: pl.DataFrame, label: Any) -> tuple[pl.DataFrame, Any]:
    if "class" not in result_frame:
        raise InputError(
            f"`label={label!r}` requires a classification result, but `frame` has no 'class' column"
        )
    class_means = result_frame.group_by("class", maintain_order=True).agg(pl.mean("prediction"))
    class_labels = class_means["class"].to_list()
    if label is None:
        is_binary_indicator = set(class_labels) in ({0, 1}, {-1, 1})
        label = (
            max(class_labels)
            if is_binary_indicator
            else class_labels[class_means["prediction"].arg_min() or 0]
        )
    if label not in class_labels:
        raise InputError(
            f"`label` must be one of the classes {format_list(class_labels, 10)}, got {label!r}"
        )
    return result_frame.filter(
        pl.Series([row_label == label for row_label in result_frame["class"].to_list()])
    ), label


def _sort_by_effect(result_frame: pl.DataFrame, column_name: str) -> pl.DataFrame:
    """Sort `result_frame` by descending mean prediction per category of `column_name`.

    For a classification result, use the predictions of the first class.
    """
    if is_ordered_column(result_frame, column_name):
        return result_frame
    category_predictions = pl.DataFrame(
        {
            "category": get_aliased_column(result_frame, column_name),
            "value": result_frame["prediction"],
        }
    )
    if "class" in result_frame and column_name != "class":
        category_predictions = category_predictions.with_columns(
            pl.when(result_frame["class"] == result_frame["class"].head(1)).then("value")
        )
    sort_keys = category_predictions.select(-pl.mean("value").over("category")).to_series()
    return result_frame[np.argsort(sort_keys.to_numpy(), kind="stable")]


def _is_cartesian_product(
    result_frame: pl.DataFrame, key_columns: list[str], grid_columns: list[str]
) -> bool:
    """Return whether each `key_columns` group contains the Cartesian product of `grid_columns`."""
    grid_frame = pl.DataFrame(
        {
            "a": get_aliased_column(result_frame, grid_columns[0]),
            "b": get_aliased_column(result_frame, grid_columns[1]),
        }
    )
    group_frames = (
        grid_frame[row_indices] for row_indices in group_row_indices(result_frame, key_columns)
    )
    return all(
        group.n_unique() == group["a"].n_unique() * group["b"].n_unique() for group in group_frames
    )


def _plot_heat_map(
    result_frame: pl.DataFrame, grid_columns: list[str], key_columns: list[str], title: str
) -> Chart:
    result_frame = _sort_by_effect(_sort_by_effect(result_frame, grid_columns[1]), grid_columns[0])
    chart_data = pl.DataFrame(
        {
            "prediction": result_frame["prediction"],
            "panel": format_key_labels(result_frame, key_columns),
        }
    )
    channels: vega_lite.Spec = {}
    for field, name in zip("xy", grid_columns, strict=True):
        axis_values, channels[field] = encode_axis(result_frame, name, field)
        chart_data = chart_data.with_columns(axis_values.alias(field))
        if is_ordered_column(result_frame, name):
            chart_data = _add_cell_edges(chart_data, field)
            channels[field + "2"] = {"field": field + "_end"}
            channels[field]["axis"]["grid"] = False
    color_channel = {"type": "quantitative", "scale": {"scheme": "viridis"}}
    legend = {"title": vega_lite.escape_title(title), "labelExpr": vega_lite.TICK_LABEL_EXPR}
    # The stroke hides gaps between cells. It uses a separate field to keep the legend intact.
    chart_data = chart_data.with_columns(outline="prediction")
    cell_layer = vega_lite.build_layer(
        {"type": "rect", "strokeWidth": 1},
        fill=color_channel | {"field": "prediction", "legend": legend},
        stroke=color_channel | {"field": "outline", "legend": None},
        tooltip=vega_lite.build_tooltips("prediction"),
        **channels,
    )
    return vega_lite.build_chart(chart_data, [cell_layer], height=260)


def _add_cell_edges(chart_data: pl.DataFrame, field: str) -> pl.DataFrame:
    """Add cell edges at the midpoints between values of `field`, as quantile grids are uneven."""
    coordinate = pl.col(field)
    lower_edge, upper_edge = (
        (coordinate + coordinate.shift(n).over("panel").fill_null(coordinate)) / 2 for n in (1, -1)
    )
    grid_points = chart_data.select("panel", field).drop_nulls().unique().sort(field)
    cell_edges = grid_points.with_columns(
        lower_edge.alias("edge"), upper_edge.alias(field + "_end")
    )
    data_with_edges = chart_data.join(
        cell_edges, on=["panel", field], how="left", maintain_order="left"
    )
    return data_with_edges.drop(field).rename({"edge": field})
