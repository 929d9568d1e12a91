"""Builders of Vega-Lite encodings, marks, layers and Altair charts."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import polars as pl

if TYPE_CHECKING:
    import altair as alt

    Chart: TypeAlias = alt.LayerChart | alt.FacetChart

# A fragment of a Vega-Lite specification. Field names are internal constants, never user column
# names, in which Vega-Lite would parse dots, brackets and colons as syntax.
Spec: TypeAlias = dict[str, Any]

FILL_COLOR, STROKE_COLOR = "#7fa6cf", "#1f2d3d"
LABEL_WIDTH = 260

# Use SI prefixes from 1e6, since long tick labels (e.g. of squared errors) would overlap.
# Four-digit numbers have no thousands separator, since they may be years.
TICK_LABEL_EXPR = (
    "abs(datum.value) >= 1e6 ? format(datum.value, '.15~s') : "
    "abs(datum.value) >= 1e4 ? datum.label : replace(datum.label, ',', '')"
)


def escape_title(title: str) -> str:
    """Escape `title` by inserting a zero-width space into "</" and "<!".

    Altair embeds the chart unescaped in an HTML script element, which "</script>" would close.
    """
    return re.sub("<(?=[/!])", "<\u200b", title)


def encode_quantitative(field: str, title: str, **axis: Any) -> Spec:
    label_options = {"labelExpr": TICK_LABEL_EXPR, "labelFlush": False, "labelSeparation": 4}
    axis = {"title": escape_title(title), "tickCount": 6, **label_options, **axis}
    return {"field": field, "type": "quantitative", "axis": axis, "scale": {"zero": False}}


def encode_nominal(field: str, title: str = "") -> Spec:
    axis = {
        "title": escape_title(title) or None,
        "labelLimit": LABEL_WIDTH,
        "ticks": False,
        "labelPadding": 6,
    }
    return {"field": field, "type": "nominal", "sort": None, "axis": axis | {"domain": False}}


def encode_color(chart_data: pl.DataFrame, key_columns: list[str]) -> Spec:
    if not key_columns:
        return {}
    scale = {"scheme": "tableau10" if chart_data["series"].n_unique() <= 10 else "tableau20"}
    channel = {"field": "series", "type": "nominal", "sort": None, "scale": scale}
    return {
        "color": channel
        | {"legend": {"title": escape_title(key_columns[0]), "labelLimit": LABEL_WIDTH}}
    }


def build_point_mark() -> Spec:
    return {"type": "circle", "size": 60, "opacity": 1}


def build_tooltips(*fields: str) -> list[Spec]:
    numeric_format = {"type": "quantitative", "format": ".4~g"}
    return [
        {"field": field}
        | ({"type": "nominal"} if field in ("label", "feature") else numeric_format)
        for field in fields
    ]


def build_layer(mark: Spec, **channels: Any) -> Any:
    altair = import_altair()
    # `aria=False`, since Vega-Lite inserts titles unescaped into the ARIA description expression.
    return altair.Chart(mark=altair.MarkDef(**mark, aria=False)).encode(**channels)


def build_chart(
    chart_data: pl.DataFrame,
    layers: list[Any],
    *,
    height: int | Spec = 240,
    independent_axis: str | None = None,
    caption: str = "",
) -> Chart:
    """Combine `layers`, faceted by the `panel` column. `independent_axis` is scaled per facet."""
    altair = import_altair()
    n_facets = chart_data["panel"].n_unique() if "panel" in chart_data else 1
    # A JSON string bypasses Altair's 5,000-row limit and its slow per-row validation.
    # "<" is escaped for the reason given in `escape_title`.
    rows_json = chart_data.with_row_index("order").write_json().replace("<", r"\u003c")
    chart = altair.layer(
        *layers,
        data=altair.InlineData(values=rows_json, format={"type": "json"}),
        width=420 if n_facets == 1 else 260,
        height=height,
    )
    if n_facets > 1:
        header = {"title": None, "labelFontSize": 12, "labelFontWeight": "bold"}
        facet = altair.Facet("panel:N", sort={"field": "order", "op": "min"}, header=header)
        chart = chart.facet(facet, columns=2 if n_facets == 4 else 3)
        chart.resolve = altair.Resolve(
            scale={independent_axis: "independent"} if independent_axis else {}
        )
    if caption:
        chart.title = altair.Title(
            escape_title(caption), fontWeight="normal", color="#555", anchor="end"
        )
    return cast("Chart", chart)


def import_altair() -> Any:
    try:
        import altair
    except ImportError as error:
        raise ImportError(
            "`polars_bag.plot` requires Altair; install it with `pip install altair`"
        ) from error
    return altair
