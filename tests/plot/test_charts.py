"""Charts are rendered with Vega, and assertions inspect the resulting scenegraph."""

import datetime as dt
import json
from decimal import Decimal
from html.parser import HTMLParser

import altair as alt
import numpy as np
import polars as pl
import pytest
import vl_convert

import polars_bag as pb

SPECIAL_NAMES = [
    "a.b[0]:Q",
    'it\'s "x" \\',
    "</script><b onclick='x'>&amp;",
    "^a$",
    "*",
]
SMALL_FOREST = pb.Bagging(n_trees=3)


class Scenegraph:
    """The flattened scenegraph items of a rendered chart."""

    def __init__(self, chart):
        self.items = []
        self._collect_items(vl_convert.vegalite_to_scenegraph(chart.to_dict())["scenegraph"])

    def _collect_items(self, mark):
        for item in mark.get("items", []):
            self.items.append((mark["role"], mark["marktype"], item))
            for child in item.get("items", []):
                self._collect_items(child)

    def get_marks(self, mark_type):
        return [item for *role_and_type, item in self.items if role_and_type == ["mark", mark_type]]

    def get_texts(self, role):
        texts = (item.get("text") for item_role, _, item in self.items if item_role == role)
        return [text.replace("\u200b", "") for text in texts if text]


class ParsedHtml(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags = []
        self.text = ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


def assert_linear_mapping(pixels, values, direction=1):
    """Assert that `pixels` is a linear function of `values` whose slope has sign `direction`."""
    assert len(pixels) == len(values)
    assert np.corrcoef(pixels, np.array(values, float))[0, 1] == pytest.approx(direction, abs=1e-6)


@pytest.fixture(scope="module")
def labeled_penguins(penguins):
    return penguins.drop_nulls("body_mass_g")


@pytest.fixture(scope="module")
def species_model(labeled_penguins):
    return labeled_penguins.bag.fit("species", n_trees=30, seed=0)


@pytest.fixture(scope="module")
def mass_model(labeled_penguins):
    return labeled_penguins.bag.fit("body_mass_g", by="species", n_trees=30, seed=0)


@pytest.fixture(scope="module")
def replicates(labeled_penguins):
    return labeled_penguins.bag.bootstrap(
        "species",
        learner={"three": SMALL_FOREST, "one": pb.Bagging(n_trees=1)},
        metrics=["accuracy", "brier"],
        estimators=["oob", ".632"],
        n_replicates=30,
        seed=0,
    )


@pytest.mark.parametrize(
    ("method_name", "column", "mode", "mark_type"),
    [
        ("error", "error", "cumulative", "line"),
        ("error", "error", "individual", "symbol"),
        ("mean_margin", "mean_margin", "cumulative", "line"),
    ],
)
def test_error_curve_renders_one_point_per_tree(
    labeled_penguins, species_model, method_name, column, mode, mark_type
):
    curve = getattr(labeled_penguins.lazy().bag, method_name)(species_model, mode=mode)
    points = Scenegraph(pb.plot.error_curve(curve)).get_marks(mark_type)
    assert_linear_mapping([point["x"] for point in points], range(30))
    assert_linear_mapping([point["y"] for point in points], curve.collect()[column], -1)


def test_error_curve_facets_by_group_and_colors_by_quantile(mass_model):
    curves = mass_model.oob_quantile_error([0.1, 0.9], mode="cumulative")
    scenegraph = Scenegraph(pb.plot.error_curve(curves))
    assert scenegraph.get_texts("title-text") == [f"species = {name}" for name in mass_model.groups]
    assert scenegraph.get_texts("legend-label") == ["0.1", "0.9"]
    assert len(scenegraph.get_marks("line")) == curves.height


def test_ensemble_error_renders_points_and_keeps_null_key(labeled_penguins, mass_model):
    errors = labeled_penguins.bag.error(mass_model, mode="ensemble", by="sex")
    scenegraph = Scenegraph(pb.plot.error_curve(errors))
    assert_linear_mapping([point["x"] for point in scenegraph.get_marks("symbol")], errors["error"])
    assert "species = Adelie, sex = (null)" in scenegraph.get_texts("axis-label")


def test_importance_is_ranked_within_each_group(mass_model):
    importance_table = mass_model.importance()
    scenegraph = Scenegraph(pb.plot.importance(importance_table.reverse(), top=2))
    assert importance_table["group"].n_unique() > 1  # the `group` column must not create facets
    top_features = importance_table.group_by("species", maintain_order=True).head(2)
    axis_labels = [
        text for text in scenegraph.get_texts("axis-label") if text in mass_model.features
    ]
    ranked_features = top_features.group_by("species").agg("feature")["feature"].to_list()
    assert sorted(axis_labels[i : i + 2] for i in (0, 2, 4)) == sorted(ranked_features)
    assert_linear_mapping(
        sorted(bar["width"] for bar in scenegraph.get_marks("rect")),
        top_features["importance"].sort(),
    )
    assert_linear_mapping(
        sorted(rule["x2"] - rule["x"] for rule in scenegraph.get_marks("rule")),
        (top_features["upper"] - top_features["lower"]).sort(),
    )


@pytest.mark.parametrize(
    ("metric", "expected_loss"), [(None, "1 - roc_auc"), ("log_loss", "log_loss")]
)
def test_importance_chart_names_loss(species_model, metric, expected_loss):
    scenegraph = Scenegraph(pb.plot.importance(species_model.importance(metric=metric)))
    (axis_title,) = scenegraph.get_texts("axis-title")
    assert axis_title.startswith(f"increase in {expected_loss} when permuted")


def test_near_duplicate_features_share_one_importance_bar(iris):
    features = ["petal_length", "petal_width", "sepal_width"]
    model = iris.bag.fit("species", features=features, n_trees=20, seed=0)
    scenegraph = Scenegraph(pb.plot.importance(model.importance()))
    assert len(scenegraph.get_marks("rect")) == 2
    assert scenegraph.get_texts("axis-label")[-2:] == ["petal_length + petal_width", "sepal_width"]


def test_single_tree_importance_has_no_error_bars(labeled_penguins):
    table = labeled_penguins.bag.fit("species", n_trees=1, seed=0).importance("impurity")
    scenegraph = Scenegraph(pb.plot.importance(table, top=None))
    assert (len(scenegraph.get_marks("rect")), len(scenegraph.get_marks("rule"))) == (6, 0)


@pytest.mark.parametrize(
    ("model_fixture_name", "features", "mark_type", "legend_title"),
    [
        ("species_model", ["bill_length_mm"], "line", "class"),
        ("species_model", ["island"], "symbol", "class"),
        ("species_model", ["island", "sex"], "symbol", "class"),
        ("species_model", ["bill_length_mm", "bill_depth_mm"], "rect", "mean probability"),
        ("mass_model", ["bill_length_mm"], "line", "species"),
        ("mass_model", ["sex", "bill_length_mm"], "line", "sex"),
        ("mass_model", ["bill_length_mm", "bill_depth_mm"], "rect", "mean prediction"),
    ],
)
def test_partial_dependence_renders_every_grid_point(
    labeled_penguins, request, model_fixture_name, features, mark_type, legend_title
):
    grid = labeled_penguins.bag.partial_dependence(
        request.getfixturevalue(model_fixture_name), features, grid_size=8
    )
    scenegraph = Scenegraph(pb.plot.partial_dependence(grid))
    assert len(scenegraph.get_marks(mark_type)) == grid.height
    assert scenegraph.get_texts("legend-title") == [legend_title]
    if mark_type == "rect":
        assert all(cell["width"] > 0 < cell["height"] for cell in scenegraph.get_marks(mark_type))


def test_concatenated_partial_dependence_facets_by_added_key(labeled_penguins, species_model):
    grids = (
        labeled_penguins.filter(sex=sex)
        .bag.partial_dependence(species_model, "body_mass_g")
        .with_columns(of=pl.lit(sex))
        for sex in ("male", "female")
    )
    scenegraph = Scenegraph(pb.plot.partial_dependence(pl.concat(grids)))
    assert scenegraph.get_texts("title-text") == ["of = male", "of = female"]
    assert scenegraph.get_texts("legend-label") == species_model.classes


@pytest.mark.parametrize(
    "make_value",
    [
        lambda i: dt.date(2020, 1, 1 + i),
        lambda i: dt.datetime(2020, 1, 1, i, tzinfo=dt.UTC),
        lambda i: dt.timedelta(minutes=i),
        dt.time,
        lambda i: Decimal(i) / 4,
    ],
    ids=["date", "datetime", "duration", "time", "decimal"],
)
def test_ordered_dtypes_use_linear_scale(make_value):
    offsets = [0, 1, 5, 20]
    grid = pl.DataFrame({"x": [make_value(i) for i in offsets], "prediction": [1.0, 3.0, 2.0, 4.0]})
    points = Scenegraph(pb.plot.partial_dependence(grid)).get_marks("line")
    assert_linear_mapping([point["x"] for point in points], offsets)


def test_categorical_heatmap_omits_infinite_grid_values():
    numeric_grid = pl.DataFrame({"x": [*map(float, range(7)), np.inf]})
    grid = numeric_grid.join(pl.DataFrame({"level": list("abcdefg")}), how="cross")
    grid = grid.with_columns(prediction=pl.int_range(56) / 56)
    assert len(Scenegraph(pb.plot.partial_dependence(grid)).get_marks("rect")) == 49


def test_interval_marks_match_bounds_and_estimates(replicates):
    interval_table = replicates.filter(metric="brier").bag.intervals(0.9)
    scenegraph = Scenegraph(pb.plot.intervals(interval_table.lazy()))
    bars = scenegraph.get_marks("rule")
    points = scenegraph.get_marks("symbol")
    assert_linear_mapping(
        [bar["x"] for bar in bars] + [bar["x2"] for bar in bars] + [point["x"] for point in points],
        [*interval_table["lower"], *interval_table["upper"], *interval_table["estimate"]],
    )
    assert scenegraph.get_texts("axis-label")[-4:] == [
        "three, oob",
        "three, .632",
        "one, oob",
        "one, .632",
    ]
    assert scenegraph.get_texts("title-text") == ["90% t intervals"]


def test_intervals_chart_has_row_per_method_and_facet_per_metric(replicates):
    oob_replicates = replicates.filter(learner="one", estimator="oob")
    interval_table = pl.concat(
        oob_replicates.bag.intervals(method=method) for method in ("t", "percentile")
    )
    scenegraph = Scenegraph(pb.plot.intervals(interval_table))
    assert {"t", "percentile"} <= set(scenegraph.get_texts("axis-label"))
    assert {"accuracy", "brier"} <= set(scenegraph.get_texts("title-text"))


def test_replicate_histograms_align_with_intervals(replicates):
    chart = pb.plot.replicates(
        replicates.sample(fraction=1, shuffle=True, seed=0), method="percentile"
    )
    chart_rows = pl.DataFrame(json.loads(chart.data.values), infer_schema_length=None)
    interval_rows = chart_rows.drop_nulls("label")
    assert interval_rows.height == len(Scenegraph(chart).get_marks("symbol")) == 8
    for interval_row in interval_rows.iter_rows(named=True):
        learner, estimator = interval_row["label"].split(", ")
        replicate_values = replicates.filter(
            learner=learner, estimator=estimator, metric=interval_row["panel"]
        )["value"]
        bars = chart_rows.filter(
            panel=interval_row["panel"], floor=interval_row["floor"]
        ).drop_nulls("top")
        bin_edges = [*bars["start"], bars["end"][-1] + 1e-12]
        bin_counts = np.histogram(replicate_values, np.array(bin_edges) - 1e-13)[0]
        bar_heights = bars["floor"] - bars["top"]
        np.testing.assert_allclose(bar_heights / bar_heights.sum(), bin_counts / 30)
        assert interval_row["lower"] == pytest.approx(np.quantile(replicate_values, 0.025))


@pytest.mark.parametrize("value", [1.0, None])
def test_replicates_chart_renders_constant_and_null_values(replicates, value):
    constant_replicates = replicates.filter(metric="brier").with_columns(
        value=pl.lit(value, pl.Float64)
    )
    scenegraph = Scenegraph(pb.plot.replicates(constant_replicates))
    assert len(scenegraph.get_marks("text")) == 4
    assert len(scenegraph.get_marks("symbol")) == (4 if value else 0)


def test_charts_over_5000_rows_preserve_altair_global_state(labeled_penguins):
    initial_state = (
        alt.data_transformers.active,
        dict(alt.data_transformers.options),
        alt.theme.active,
    )
    model = labeled_penguins.bag.fit("species", n_trees=1700, max_depth=1, seed=0)
    curves = labeled_penguins.bag.error(model, by="island")
    assert len(Scenegraph(pb.plot.error_curve(curves)).get_marks("line")) == 5100
    mean_replicates = labeled_penguins.bag.bootstrap_statistic(
        pl.col("body_mass_g").mean(), n_replicates=6000, seed=0
    )
    assert vl_convert.vegalite_to_png(pb.plot.replicates(mean_replicates).to_dict()).startswith(
        b"\x89PNG"
    )
    assert initial_state == (
        alt.data_transformers.active,
        alt.data_transformers.options,
        alt.theme.active,
    )


def test_charts_support_customization_and_concatenation(species_model, mass_model):
    curve = pb.plot.error_curve(species_model.oob_error())
    faceted_chart = pb.plot.importance(mass_model.importance())
    scenegraph = Scenegraph(curve.interactive().properties(title="Mine") | faceted_chart)
    assert "Mine" in scenegraph.get_texts("title-text")
    assert len(scenegraph.get_marks("line")) == 30


@pytest.mark.parametrize("name", SPECIAL_NAMES)
def test_charts_escape_names_and_labels(name):
    label = name + "!"
    frame = pl.DataFrame({name: ["plain", label] * 10, "x": range(20), "y": [label, "no"] * 10})
    model = frame.bag.fit("y", n_trees=20, seed=0)
    replicates = frame.bag.bootstrap(
        "y", learner={name: SMALL_FOREST}, by=name, n_replicates=5, seed=0
    )
    numeric_grid = pl.DataFrame({name: [1, 2], "prediction": [0.0, 1.0]})
    for chart, role, expected in [
        (pb.plot.error_curve(frame.bag.error(model, by=name)), "legend-title", name),
        (pb.plot.importance(model.importance()), "axis-label", name),
        (pb.plot.partial_dependence(numeric_grid), "axis-title", name),
        (
            pb.plot.partial_dependence(frame.bag.partial_dependence(model, name), label=label),
            "axis-title",
            f"mean probability of {label}",
        ),
        (
            pb.plot.contributions(frame.bag.explain(model, label=label)),
            "axis-title",
            f"contribution to the probability of {label}",
        ),
        (pb.plot.contributions(frame.bag.explain(model)), "axis-label", f"{name} = {label}"),
        (
            pb.plot.importance(model.importance().with_columns(loss=pl.lit(name))),
            "axis-title",
            f"increase in {name} when permuted, with confidence interval",
        ),
        (pb.plot.intervals(replicates.bag.intervals()), "axis-label", f"{name} = {label}"),
        (pb.plot.replicates(replicates), "mark", f"{name} = {label}"),
    ]:
        assert expected in Scenegraph(chart).get_texts(role)
        assert "b" not in ParsedHtml(chart.to_html()).tags


@pytest.mark.parametrize("name", SPECIAL_NAMES[:3])
def test_repr_html_escapes_names_and_labels(name):
    name = name.replace("\\", "").replace("'", "")  # `repr` would escape these characters
    columns = {f"x{name}": range(4), f"y{name}": [f"class{name}"] * 4, "key": [f"group{name}"] * 4}
    page = ParsedHtml(pl.DataFrame(columns).bag.fit(f"y{name}", by="key")._repr_html_())
    assert set(page.tags) <= {"table", "caption", "tbody", "tr", "th", "td"}
    for prefix in ("x", "y", "class", "group"):
        assert prefix + name in page.text


@pytest.mark.parametrize("chart_name", pb.plot.__all__)
def test_charts_reject_unsupported_frame_argument(chart_name, iris, species_model):
    required_arguments = {
        "forecast": {"response": "y", "time": "t"},
        "survival_curves": {"times": [1, 2]},
    }
    for invalid_input in (iris, iris.lazy(), species_model):
        with pytest.raises(pb.InputError, match="`frame` must be a result of"):
            getattr(pb.plot, chart_name)(
                invalid_input,
                **required_arguments.get(chart_name, {}),
            )


def test_charts_reject_empty_frame_and_invalid_top(species_model):
    with pytest.raises(pb.InputError, match="no rows"):
        pb.plot.error_curve(species_model.oob_error().clear())
    with pytest.raises(pb.InputError, match="`top`"):
        pb.plot.importance(species_model.importance(), top=0)


@pytest.mark.parametrize("name", SPECIAL_NAMES)
def test_contribution_and_drift_charts_show_feature_names(iris, name):
    frame = iris.rename({"petal_width": name})
    model = frame.bag.fit("species", learner=SMALL_FOREST, seed=0)
    explanations = frame.bag.explain(model, label="setosa")
    single_row_scenegraph = Scenegraph(pb.plot.contributions(explanations[0]))
    assert f"{name} = 0.2" in single_row_scenegraph.get_texts("axis-label")
    magnitudes = sorted(map(abs, explanations["contributions"][0].values()), reverse=True)
    widths = np.array([bar["width"] for bar in single_row_scenegraph.get_marks("rect")])
    assert widths / widths.sum() == pytest.approx(np.array(magnitudes) / sum(magnitudes))
    assert (
        len(Scenegraph(pb.plot.contributions(explanations, top=3)).get_marks("symbol")) == 3 * 150
    )
    assert name in Scenegraph(pb.plot.drift(frame[:50].bag.drift(model))).get_texts("axis-label")


def test_contributions_chart_separates_explained_classes(labeled_penguins, species_model):
    explanations = labeled_penguins[:30].bag.explain(species_model, prefix="shap_")
    scenegraph = Scenegraph(pb.plot.contributions(explanations, prefix="shap_"))
    assert set(scenegraph.get_texts("title-text")) == {
        f"shap_explained_class = {label}" for label in species_model.classes
    }
    scenegraph = Scenegraph(pb.plot.contributions(explanations[0], prefix="shap_"))
    expected_title = f"contribution to the probability of {explanations['species'][0]}"
    assert scenegraph.get_texts("axis-title") == [expected_title]


def test_contributions_summary_lists_most_influential_categories():
    values = [0.1, -3.0, 2.0, 0.2, 5.0, -1.0]
    explanations = pl.DataFrame({"make": [*"abcde", None], "baseline": 0.0}).with_columns(
        contributions=pl.struct(make=pl.Series(values))
    )
    scenegraph = Scenegraph(pb.plot.contributions(explanations))
    expected_labels = ["make = e", "make = c", "make = (null)", "make = b", "make (other)"]
    assert scenegraph.get_texts("axis-label")[-5:] == expected_labels
    points = sorted(scenegraph.get_marks("symbol"), key=lambda point: point["x"])
    assert_linear_mapping([point["x"] for point in points], sorted(values))
    assert [point["y"] // 26 for point in points] == [3, 2, 4, 4, 1, 0]
    assert scenegraph.get_texts("legend-title") == []


@pytest.mark.parametrize("dtype", [pl.Int64, pl.Float64])
def test_axes_print_years_without_thousands_separator(dtype):
    grid = pl.DataFrame({"year": pl.Series([2007, 2008, 2013], dtype=dtype)})
    grid = grid.with_columns(prediction=pl.Series([1e4, 2e4, 3e4]))
    labels = Scenegraph(pb.plot.partial_dependence(grid)).get_texts("axis-label")
    assert {"2008", "2012", "20,000"} <= set(labels)


def test_precision_recall_marks_weighted_base_rate_and_starts_at_zero_recall():
    frame = pl.DataFrame({"y": [True, False, True, False], "p": [0.9, 0.6, 0.5, 0.1]})
    thresholds = frame.bag.thresholds("y", "p", weights=pl.Series([1, 3, 1, 3]))
    scenegraph = Scenegraph(pb.plot.precision_recall(thresholds))
    assert [1 - rule["y"] / 320 for rule in scenegraph.get_marks("rule")] == [2 / 8]
    assert scenegraph.get_texts("title-text") == ["dashed: base rate of 0.25"]
    first_point = scenegraph.get_marks("line")[0]
    assert (first_point["x"], first_point["y"]) == (0, 0)
    assert Scenegraph(pb.plot.precision_recall(thresholds[:-1])).get_marks("rule") == []


def test_model_summary_names_response_expression_and_exposure(iris):
    model = iris.bag.fit(10 * pl.col("sepal_length"), n_trees=1, seed=0)
    assert 'col("sepal_length")' in repr(model)
    assert 'col("sepal_length")' in ParsedHtml(model._repr_html_()).text
    model = iris.bag.fit(pl.col("sepal_length").round(), exposure="petal_width", n_trees=1, seed=0)
    assert "Exposurepetal_width" in ParsedHtml(model._repr_html_()).text


def test_rendered_roc_curve_has_expected_auc():
    frame = pl.DataFrame({"y": [True, False, True, False], "p": [0.9, 0.9, 0.5, 0.1]})
    points = Scenegraph(pb.plot.roc(frame.bag.thresholds("y", "p"))).get_marks("line")[-5:]
    x, y = np.transpose([(point["x"] / 420, 1 - point["y"] / 320) for point in points])
    assert np.sum(np.diff(x) * (y[1:] + y[:-1]) / 2) == pytest.approx(2.5 / 4)
    assert (
        len(Scenegraph(pb.plot.reliability(frame.bag.reliability("y", "p"))).get_marks("symbol"))
        == 3
    )


def test_forecast_renders_interval_and_point_per_row():
    frame = pl.DataFrame({"t": range(200), "y": np.sin(np.arange(200))})
    forecasts = frame.bag.backtest("y", time="t", every=25, interval=0.8, learner=SMALL_FOREST)
    scenegraph = Scenegraph(pb.plot.forecast(forecasts, "y", time="t"))
    assert [len(scenegraph.get_marks(mark_type)) for mark_type in ("area", "line", "symbol")] == [
        100
    ] * 3


def make_shop_sales(shop_names):
    index = pl.DataFrame({"shop": shop_names}).join(pl.DataFrame({"t": range(100)}), how="cross")
    weather = np.random.default_rng(0).choice(["rain", "sun"], index.height)
    return index.sort("shop", "t").with_columns(
        weather=weather, y=pl.int_range(pl.len()).sin() + 10 * pl.col("shop").rank("dense")
    )


def test_forecast_renders_history_forecast_and_interval_per_series():
    sales = make_shop_sales(["a", "b", "c"])
    forecasts = sales.bag.forecast(
        "y", time="t", series="shop", horizon=11, interval=0.8, learner=SMALL_FOREST
    )
    scenegraph = Scenegraph(pb.plot.forecast(forecasts, "y", time="t", history=sales.lazy(), top=2))
    assert scenegraph.get_texts("legend-label") == ["observed", "forecast", "interval"]
    titles = set(scenegraph.get_texts("title-text"))
    assert titles == {"shop = b", "shop = c", "the largest 2 of 3 series"}
    assert len(scenegraph.get_marks("area")) == 2 * 11
    points = scenegraph.get_marks("line")
    assert len(points) == 2 * (40 + 11)
    expected = [*sales.filter(shop="c")["y"][-40:], *forecasts.filter(shop="c")["prediction"]]
    assert_linear_mapping([point["y"] for point in points[:51]], expected, direction=-1)


@pytest.mark.parametrize("options", [{"every": 25}, {"horizon": 20, "every": 10, "series": "shop"}])
def test_forecast_chart_infers_series_of_backtest(options):
    forecasts = make_shop_sales(["a", "b"]).bag.backtest(
        "y", time="t", learner=SMALL_FOREST, **options
    )
    scenegraph = Scenegraph(pb.plot.forecast(forecasts, "y", time="t"))
    assert set(scenegraph.get_texts("title-text")) == {"shop = a", "shop = b"}
    assert scenegraph.get_texts("legend-label") == ["observed", "forecast"]


@pytest.mark.parametrize("shop", ["a.b[0]:Q", "^a$"])
def test_forecast_chart_of_one_series_draws_only_its_history(shop):
    sales = make_shop_sales(["a", "b"]).rename({"shop": shop})
    forecasts = sales.bag.forecast("y", time="t", series=shop, horizon=11, learner=SMALL_FOREST)
    chart = pb.plot.forecast(forecasts[:11], "y", time="t", history=sales)
    assert len(Scenegraph(chart).get_marks("line")) == 40 + 11
    with pytest.raises(pb.InputError, match="several rows per series and time"):
        pb.plot.forecast(forecasts[:11], "y", time="t", history=sales, by=[])


def test_forecast_chart_marks_single_step():
    sales = make_shop_sales(["a"])
    forecasts = sales.bag.forecast("y", time="t", horizon=1, interval=0.8, learner=SMALL_FOREST)
    scenegraph = Scenegraph(pb.plot.forecast(forecasts, "y", time="t"))
    assert [len(scenegraph.get_marks(mark_type)) for mark_type in ("rule", "symbol")] == [1, 1]


def test_error_curve_labels_loss_and_binary_dependence_shows_one_class(iris):
    frame = iris.with_columns(
        size=pl.when(pl.col("petal_length") > 5.5).then(pl.lit("big")).otherwise(pl.lit("small"))
    )
    model = frame.bag.fit("size", features=["species", "sepal_width"], n_trees=20, seed=0)
    curve = frame.lazy().bag.error(model, loss="brier")
    assert "Brier score" in pb.plot.error_curve(curve, loss="Brier score").to_json()
    chart = pb.plot.partial_dependence(frame.bag.partial_dependence(model, "species"))
    assert "mean probability of big" in chart.to_json()
    chart_rows = json.loads(chart.data.values)
    assert (len(chart_rows), chart_rows[0]["x"]) == (3, "virginica")


@pytest.mark.parametrize(("contrast", "no_effect"), [("difference", 0), ("ratio", 1)])
def test_intervals_chart_draws_line_at_no_effect(iris, contrast, no_effect):
    replicates = iris.bag.compare_groups(
        "petal_width", group="species", baseline="setosa", contrast=contrast, seed=0
    )
    intervals = replicates.bag.intervals(null=no_effect)
    scenegraph = Scenegraph(pb.plot.intervals(intervals))
    rules = scenegraph.get_marks("rule")
    (reference_x,) = {rule["x"] for rule in rules if "strokeDash" in rule}
    lower_xs = [rule["x"] for rule in rules if "strokeDash" not in rule]
    assert_linear_mapping([reference_x, *lower_xs], [no_effect, *intervals["lower"]])
    assert {"species = versicolor", "species = virginica"} <= set(
        scenegraph.get_texts("axis-label")
    )


@pytest.mark.parametrize("row_count", [1, 5])
def test_individual_curves_render_a_line_per_row_and_their_mean(labeled_penguins, row_count):
    model = labeled_penguins.bag.fit("body_mass_g", learner=SMALL_FOREST, seed=0)
    rows = labeled_penguins[:row_count]
    curves = rows.bag.partial_dependence(model, "bill_depth_mm", grid_size=7, individual=True)
    scenegraph = Scenegraph(pb.plot.partial_dependence(curves))
    assert scenegraph.get_texts("axis-title") == ["bill_depth_mm", "prediction"]
    assert scenegraph.get_texts("legend-title") == []
    line_positions = np.reshape([item["y"] for item in scenegraph.get_marks("line")], (-1, 7))
    assert len(line_positions) == row_count + (row_count > 1)
    mean_positions = [item["y"] for item in scenegraph.get_marks("symbol")]
    assert mean_positions == pytest.approx(line_positions[:row_count].mean(axis=0))
    category_curves = rows.bag.partial_dependence(model, "island", individual=True)
    scenegraph = Scenegraph(pb.plot.partial_dependence(category_curves))
    assert len(scenegraph.get_marks("symbol")) == 3
    assert len(scenegraph.get_marks("rect")) == 3 * row_count * (row_count > 1)


def test_individual_curves_render_classes_and_feature_pairs(labeled_penguins, species_model):
    def plot_curves(row_count, features, **options):
        curves = labeled_penguins[:row_count].bag.partial_dependence(
            species_model, features, grid_size=7, individual=True
        )
        return pb.plot.partial_dependence(curves, **options)

    scenegraph = Scenegraph(plot_curves(4, "body_mass_g"))
    assert scenegraph.get_texts("legend-label") == species_model.classes
    assert len(scenegraph.get_marks("line")) == (4 + 1) * 3 * 7
    scenegraph = Scenegraph(plot_curves(4, "body_mass_g", label="Adelie", individual=False))
    assert scenegraph.get_texts("legend-title") == ["row"]
    pair = ["body_mass_g", "bill_depth_mm"]
    scenegraph = Scenegraph(plot_curves(2, pair, label="Adelie"))
    assert scenegraph.get_texts("title-text") == ["row = 0", "row = 1"]
    with pytest.raises(pb.InputError, match="at most 12 rows, got 13"):
        plot_curves(13, pair)


def test_survival_chart_draws_mean_curve_per_group(iris):
    model = iris.bag.fit("sepal_length", event=pl.col("sepal_width") < 3.3, n_trees=5, seed=0)
    times = [4.5, 5.5, 6.5]
    curves = iris.bag.predict(model, times=times)
    scenegraph = Scenegraph(pb.plot.survival_curves(curves, times, by="species"))
    expected = np.array(curves["survival"].to_list()).reshape(3, 50, 3).mean(axis=1)
    assert_linear_mapping([-point["y"] for point in scenegraph.get_marks("line")], expected.ravel())
    assert scenegraph.get_texts("legend-label") == ["setosa", "versicolor", "virginica"]
    assert len(Scenegraph(pb.plot.survival_curves(curves, times)).get_marks("line")) == 50 * 3
    with pytest.raises(pb.InputError, match="`times`"):
        pb.plot.survival_curves(curves, times[1:])


def test_uplift_chart_draws_band_baseline_and_estimate():
    fractions = np.array([0, 0.5, 1])
    curve = pl.DataFrame({"fraction": fractions, "estimate": [0.0, 0.9, 1.0]}).with_columns(
        lower=pl.col("estimate") * 0.8, upper=pl.col("estimate") * 1.3, baseline=fractions
    )
    scenegraph = Scenegraph(pb.plot.uplift_curve(curve))
    band, lines = scenegraph.get_marks("area"), scenegraph.get_marks("line")
    assert_linear_mapping(
        [-point["y"] for point in band + lines] + [-point["y2"] for point in band],
        curve.select("lower", "baseline", "estimate", "upper").to_numpy().T.ravel(),
    )
