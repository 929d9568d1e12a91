"""Tests of `importance`, `partial_dependence` and `nodes`."""

from datetime import date, datetime, time, timedelta
from decimal import Decimal
from itertools import product

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import polars_bag as pb
from tests.forest.oracle import FEATURES, TEST, TRAIN, compute_decision_paths, get_model_and_oracle

SINGLE_TREE_OPTIONS = {"n_trees": 1, "replace": False, "max_features": "all", "min_leaf_size": 1}


def iter_node_sample_counts(model, oracle):
    """Yield, for each tree, the sample counts with shape (n_nodes, n_training_rows)."""
    for sample_counts, decision_paths in zip(
        oracle.sample_counts, compute_decision_paths(model, TRAIN), strict=True
    ):
        node_sample_counts = np.zeros((max(map(max, decision_paths)) + 1, TRAIN.height))
        for row_index, path in enumerate(decision_paths):
            node_sample_counts[path, row_index] = sample_counts[row_index]
        yield node_sample_counts


@pytest.mark.parametrize("case_name", ["numbers", "classes", "cost"])
def test_nodes_and_impurity_importance_match_in_bag_statistics(case_name):
    model, oracle = get_model_and_oracle(case_name)
    impurity_decreases = np.zeros((model.n_trees, len(FEATURES)))
    for tree_index, node_sample_counts in enumerate(iter_node_sample_counts(model, oracle)):
        nodes = model.nodes([tree_index])
        node_sizes = node_sample_counts.sum(axis=1)
        node_means = node_sample_counts @ oracle.targets / node_sizes[:, None]
        sums_of_squares = (
            node_sample_counts @ oracle.targets**2 - node_sizes[:, None] * node_means**2
        ).sum(axis=1)
        assert_array_equal(nodes["size"], node_sizes)
        if model.classes:
            class_scores = (
                node_means
                if oracle.costs is None
                else -(node_means * oracle.prior_factors) @ oracle.costs
            )
            assert nodes["prediction"].to_list() == [
                model.classes[k] for k in class_scores.argmax(axis=1)
            ]
        else:
            assert_allclose(nodes["prediction"], node_means[:, 0])
        for node in nodes.drop_nulls("feature").to_dicts():
            child_indices = [node["left"], node["right"]]
            assert (nodes["depth"][child_indices] == node["depth"] + 1).all()
            impurity_decrease = sums_of_squares[node["node"]] - sums_of_squares[child_indices].sum()
            impurity_decreases[tree_index, FEATURES.index(node["feature"])] += (
                impurity_decrease / node_sizes[0]
            )
    importances = model.importance("impurity")
    assert importances["importance"].is_sorted(descending=True)
    mean_decreases = impurity_decreases.mean(axis=0)
    decrease_stds = impurity_decreases.std(axis=0, ddof=1)
    n_splits = [(model.nodes()["feature"] == feature).sum() for feature in FEATURES]
    assert_allclose(
        importances.sort("feature").drop("feature", "group"),
        np.c_[mean_decreases, decrease_stds, mean_decreases / decrease_stds, n_splits],
    )


@pytest.mark.parametrize("case_name", ["weighted numbers", "prior"])
def test_per_tree_importance_equals_oob_loss_increase(case_name):
    model, oracle = get_model_and_oracle(case_name, 400)
    loss = "misclassification" if model.classes else "squared"
    rng = np.random.default_rng(0)
    loss_increases = np.zeros((model.n_trees, len(FEATURES)))
    for tree_index, sample_counts in enumerate(oracle.sample_counts):
        oob_frame = TRAIN.with_columns(w=oracle.weights).filter(sample_counts == 0)
        permuted_frames = [
            oob_frame.with_columns(oob_frame[feature][rng.permutation(oob_frame.height)])
            for feature in FEATURES
        ]
        baseline_loss, *permuted_losses = (
            frame.bag.error(model, loss=loss, trees=[tree_index], weights="w")["error"].item()
            for frame in (oob_frame, *permuted_frames)
        )
        loss_increases[tree_index] = np.array(permuted_losses) - baseline_loss
    importances = model.importance("per_tree").sort("feature")
    std = loss_increases.std(axis=0, ddof=1)
    assert (
        abs(importances["importance"].to_numpy() - loss_increases.mean(axis=0)) < 4 * std / 400**0.5
    ).all()
    assert_allclose(importances["std"], std, rtol=0.2)
    assert_allclose(importances["score"], importances["importance"] / importances["std"])


def test_importance_supports_unused_features_and_more_than_64_features():
    rng = np.random.default_rng(0)
    frame = pl.DataFrame(rng.random((200, 70))).with_columns(
        constant=0, y=pl.col("column_66") > 0.5
    )
    importances = frame.bag.fit("y", n_trees=30, seed=0).importance()
    assert importances["feature"][0] == "column_66"
    assert importances["importance"][1] < importances["importance"][0] / 10
    assert importances.filter(feature="constant").row(0) == (
        "constant",
        0,
        0,
        0,
        0,
        0,
        0,
        "constant",
        "1 - roc_auc",
    )


@pytest.mark.parametrize("case_name", ["numbers", "prior"])
@pytest.mark.parametrize("features", [["a"], ["kind", "b"]])
def test_partial_dependence_equals_mean_prediction_per_grid_point(case_name, features):
    model, oracle = get_model_and_oracle(case_name)
    frame = TEST.head(25)
    actual = frame.bag.partial_dependence(model, features, grid_size=3)
    grid_axes = [actual[feature].unique().sort().to_list() for feature in features]
    assert all(len(axis) in (3, 4) for axis in grid_axes)
    expected = []
    for grid_point in product(*grid_axes):
        grid_point_frame = frame.with_columns(
            pl.lit(value).alias(feature_name)
            for feature_name, value in zip(features, grid_point, strict=True)
        )
        predictions, probabilities, _ = oracle.predict(grid_point_frame)
        means = (
            zip(model.classes, probabilities.mean(axis=0), strict=True)
            if model.classes
            else [[predictions.mean()]]
        )
        expected += [pytest.approx((*grid_point, *mean)) for mean in means]
    assert actual.rows() == expected


def test_partial_dependence_grid_uses_distinct_values_or_quantiles():
    model = get_model_and_oracle("numbers")[0]
    frame = pl.DataFrame({"a": np.arange(100.0), "b": None, "kind": ["ant"] + ["cow"] * 99})

    def get_grid(feature, grid_size):
        return frame.bag.partial_dependence(model, feature, grid_size=grid_size)[feature].to_list()

    assert get_grid("a", 5) == [10, 30, 50, 70, 90]
    assert (get_grid("kind", 2), get_grid("kind", 1), get_grid("b", 5)) == (
        ["ant", "cow"],
        ["ant", "cow"],
        [],
    )


@pytest.mark.parametrize("case_name", ["numbers", "classes"])
@pytest.mark.parametrize("n_rows", [0, 1, 30])
def test_lazy_and_small_frames_preserve_result_schema(case_name, n_rows):
    model = get_model_and_oracle(case_name)[0]
    calls = [
        lambda bag: bag.partial_dependence(model, ["b", "kind"]),
        lambda bag: bag.neighbors(model),
        lambda bag: bag.outlier_score(model),
        lambda bag: bag.embed(model),
        lambda bag: (bag.margin if model.classes else bag.quantile_error)(model),
        lambda bag: (bag.mean_margin if model.classes else bag.error)(model, by="site"),
    ]
    for call in calls:
        eager_result = call(TEST.head(n_rows).bag)
        lazy_result = call(TEST.head(n_rows).lazy().bag)
        assert eager_result.schema == lazy_result.collect_schema() == call(TEST.bag).schema
        assert lazy_result.collect().equals(eager_result)
        assert lazy_result.head(3).collect().equals(eager_result.head(3))


@pytest.mark.parametrize(
    ("values", "dtype", "expected_rule"),
    [
        ([0.1, 0.2], pl.Float64, "x < 0.15000000000000002"),
        ([7.0, np.inf], pl.Float32, "x < inf"),
        ([1, 4], pl.UInt8, "x < 2.5"),
        ([2**60, 2**60 + 3], pl.Int64, f"x < {2**60 + 2}"),
        ([2**100, 2**100 + 1], pl.Int128, f"x < {2**100 + 1}"),
        ([Decimal("1.10"), Decimal("1.20")], pl.Decimal(5, 2), "x < 1.15"),
        ([Decimal(f"{10**20}.0{i}") for i in (1, 3)], pl.Decimal(30, 2), f"x < {10**20}.02"),
        ([False, True], pl.Boolean, "x is false"),
        ([None, 1.0], pl.Float64, "x is missing"),
        ([date(2020, 1, 1), date(2020, 1, 4)], pl.Date, "x < 2020-01-03"),
        ([datetime(2020, 1, d) for d in (1, 2)], pl.Datetime("ms"), "x < 2020-01-01 12:00:00.000"),
        ([0, 4], pl.Datetime("ns", "Asia/Tokyo"), "x < 1970-01-01 09:00:00.000000002+09:00"),
        ([2**62, 2**62 + 2], pl.Datetime("ms"), f"x < {2**62 + 1} (as an integer)"),
        ([timedelta(hours=1), timedelta(hours=2)], pl.Duration("us"), "x < 1h 30m"),
        ([time(9), time(10)], pl.Time, "x < 09:30:00"),
    ],
)
def test_rules_format_thresholds_in_column_dtype(values, dtype, expected_rule):
    frame = pl.DataFrame({"x": pl.Series(values, dtype=dtype), "y": ["low", "high"]})
    nodes = frame.bag.fit("y", **SINGLE_TREE_OPTIONS).nodes()
    assert nodes.select("rule", "prediction").rows() == [
        (expected_rule, "high"),
        (None, "low"),
        (None, "high"),
    ]


@pytest.mark.parametrize(
    ("rare_category", "common_category", "dtype", "expected_literal"),
    [
        ("it's", "b", pl.String, '"it\'s"'),
        ("a", "b", pl.Enum(["b", "a"]), "'a'"),
        (None, "b", pl.Categorical, "null"),
        (7, 8, pl.Int16, "7"),
        (True, False, pl.Boolean, "true"),
        (date(2020, 1, 1), date(2021, 1, 1), pl.Date, "2020-01-01"),
        (timedelta(days=1), timedelta(0), pl.Duration, "1d"),
    ],
)
def test_categorical_rules_list_categories_of_smaller_child(
    rare_category, common_category, dtype, expected_literal
):
    frame = pl.DataFrame(
        {
            "x": pl.Series([rare_category, common_category, common_category], dtype=dtype),
            "y": list("rcc"),
        }
    )
    root, left_child, _ = (
        frame.bag.fit("y", categorical="x", **SINGLE_TREE_OPTIONS).nodes().to_dicts()
    )
    assert (
        root["rule"]
        == f"x {'in' if left_child['prediction'] == 'r' else 'not in'} {{{expected_literal}}}"
    )
    assert root["missing_left"] == ((left_child["prediction"] == "r") == (rare_category is None))


def test_inspection_methods_reject_invalid_arguments():
    model = get_model_and_oracle("numbers")[0]
    for parameter_name, call in [
        ("method", lambda: model.importance("gain")),
        ("trees", lambda: model.nodes([99])),
        ("features", lambda: TEST.bag.partial_dependence(model, FEATURES)),
        ("features", lambda: TEST.bag.partial_dependence(model, "w")),
        ("grid_size", lambda: TEST.bag.partial_dependence(model, "a", grid_size=0)),
        ("k", lambda: TEST.bag.neighbors(model, 0)),
        ("dims", lambda: TEST.bag.embed(model, 1.5)),
    ]:
        with pytest.raises(pb.InputError, match=f"`{parameter_name}`"):
            call()


@pytest.mark.parametrize("feature_values", [(0.1, 0.2), (0.7, 0.1), (1.1, 2.2)])
def test_rule_matches_prediction_at_threshold_boundary(feature_values):
    frame = pl.DataFrame({"x": sorted(feature_values), "y": ["left", "right"]})
    model = frame.bag.fit("y", n_trees=1, replace=False)
    threshold = float(model.nodes()["rule"][0].removeprefix("x < "))
    boundary_frame = pl.DataFrame({"x": [np.nextafter(threshold, 0), threshold]})
    assert boundary_frame.bag.predict(model)["prediction"].to_list() == ["left", "right"]


@pytest.mark.parametrize("category_count", [35, 1000, 1001])
def test_partial_dependence_includes_all_categories_or_warns(category_count, recwarn):
    frame = pl.DataFrame(
        {"x": [f"v{i % category_count}" for i in range(2500)], "y": np.arange(2500.0)}
    )
    partial_dependence = frame.bag.partial_dependence(frame.bag.fit("y", n_trees=1), "x")
    assert partial_dependence.height == min(category_count, 1000)
    assert any("most frequent" in str(warning.message) for warning in recwarn) == (
        category_count > 1000
    )


def test_node_prediction_breaks_ties_like_predict():
    for class_counts in product(range(1, 13), repeat=2):
        table = pl.DataFrame({"x": 1.0, "y": np.repeat(["a", "b"], class_counts)})
        model = table.bag.fit("y", n_trees=1, replace=False, class_prior="uniform")
        assert model.nodes()["prediction"][0] == table.bag.predict(model)["prediction"][0]
