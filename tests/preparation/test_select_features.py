"""`select_features`, on tables whose relevant columns are known."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal
from scipy.stats import false_discovery_control

import polars_bag as pb
from polars_bag.forest.training import model_fitting
from polars_bag.preparation.feature_selection import compute_adjusted_p_values
from polars_bag.preparation.shadow_features import draw_row_order
from tests.preparation.tables import make_all_dtypes_table

pytestmark = pytest.mark.filterwarnings("error")


def make_normal_table(row_count, names, seed=0):
    values = np.random.default_rng(seed).normal(size=(row_count, len(names)))
    return pl.DataFrame(values, schema=list(names))


def get_confirmed_names(result):
    return set(result.filter(decision="confirmed")["feature"])


@pytest.mark.parametrize("kind", ["numeric", "binary", "multiclass"])
def test_signals_interactions_and_near_duplicates_are_confirmed(kind):
    frame = make_normal_table(600, "abcdefgh").with_columns(a_copy=pl.col("a") + pl.col("h") / 50)
    signal = pl.col("a") + 2 * pl.col("b").sign() * pl.col("c").sign()
    responses = {
        "numeric": signal,
        "binary": signal > 0,
        "multiclass": signal.clip(-1, 1).round().cast(pl.Int8).cast(pl.String),
    }
    task = "regression" if kind == "numeric" else "classification"
    result = frame.with_columns(y=responses[kind]).bag.select_features("y", task=task, seed=0)
    assert get_confirmed_names(result) == {"a", "a_copy", "b", "c"}
    assert result["p_value"].is_sorted()
    assert result.height == frame.width


def test_weak_binary_feature_beats_noise_with_many_values():
    rng = np.random.default_rng(0)
    frame = make_normal_table(1000, "abc").with_columns(
        flag=rng.random(1000) < 0.5,
        store=pl.Series([f"s{i}" for i in rng.integers(90, size=1000)]),
        day=pl.Series(rng.integers(19_000, 20_000, 1000)).cast(pl.Date),
    )
    frame = frame.with_columns(y=0.4 * pl.col("flag") + rng.normal(size=1000))
    result = frame.bag.select_features("y", seed=0)
    assert get_confirmed_names(result) == {"flag"}
    assert result["importance"][1:].abs().max() < result["importance"][0] / 2


def test_importance_is_the_explained_fraction_of_the_variance():
    frame = make_normal_table(2000, "ab").select(
        flag=pl.col("a") > 0, y=1e9 + pl.col("a").sign() + pl.col("b")
    )
    importance = frame.bag.select_features("y", seed=0)["importance"].item()
    assert importance == pytest.approx(0.5, abs=0.05)


def test_weak_feature_is_found_behind_a_strong_one():
    frame = make_normal_table(400, "abcdefghijklm")
    frame = frame.with_columns(m=20 * pl.col("a").sign() + pl.col("b") + pl.col("m"))
    assert get_confirmed_names(frame.bag.select_features("m", seed=0)) == {"a", "b"}


def test_weights_determine_which_rows_count():
    frame = make_normal_table(600, "abc").with_columns(is_first=pl.int_range(600) < 300)
    frame = frame.with_columns(y=pl.when("is_first").then("a").otherwise("b"))
    for first_weight, expected in [(1e6, {"a"}), (1e-6, {"b"}), (1, {"a", "b"})]:
        weights = np.where(frame["is_first"], first_weight, 1)
        result = frame.bag.select_features("y", features=[*"abc"], weights=weights, seed=0)
        assert get_confirmed_names(result) == expected


def test_clusters_prevent_confirming_columns_that_only_identify_a_cluster():
    subjects = make_normal_table(40, "abcde").with_columns(subject=pl.int_range(40))
    frame = subjects[np.repeat(np.arange(40), 10)].with_columns(visit=pl.int_range(400) % 10)
    frame = frame.with_columns(y=pl.col("e") + pl.col("visit") / 3).drop("e")
    assert get_confirmed_names(frame.drop("subject").bag.select_features("y", seed=0)) > {*"abcd"}
    result = frame.bag.select_features("y", cluster="subject", seed=0)
    assert get_confirmed_names(result) == {"visit"}


def test_shadow_rows_of_a_cluster_come_from_one_cluster():
    rng = np.random.default_rng(0)
    clusters = rng.integers(30, size=200) * 7
    source_clusters = clusters[draw_row_order(200, clusters, rng)]
    pairs = set(zip(clusters, source_clusters, strict=True))
    assert len(pairs) == len(set(clusters)) == len(set(source_clusters))
    assert np.mean(clusters == source_clusters) < 0.2


def test_adjusted_p_values_match_scipy():
    rng = np.random.default_rng(0)
    importances, shadow_importances = rng.exponential(3, 30), rng.exponential(1, (20, 30))
    p_values = [(1 + np.sum(shadow_importances >= value)) / (21 * 30) for value in importances]
    actual = compute_adjusted_p_values(np.tile(importances, (20, 1)), shadow_importances)
    assert_allclose(actual, false_discovery_control(p_values))


def test_adjusted_p_value_counts_earlier_discoveries():
    gains, shadow_gains = np.ones((19, 1)), np.append(np.zeros(16), [2, 2, 2])[:, None]
    # 0.2 expected false discoveries here, and 9 * 0.01 before, among 10.
    assert_allclose(compute_adjusted_p_values(gains, shadow_gains, 9, 0.01), [0.029])


def test_features_that_each_gain_in_one_round_like_shadows_are_rejected():
    gains = np.tile(np.eye(20), 50)
    assert compute_adjusted_p_values(gains, gains[::-1]).min() > 0.25


def test_shuffled_response_rarely_confirms_a_feature():
    results = [
        make_normal_table(60, "abcdey", seed).bag.select_features("y", seed=seed)
        for seed in range(12)
    ]
    assert sum(bool(get_confirmed_names(result)) for result in results) <= 1


def test_result_does_not_depend_on_threads_laziness_or_column_order(penguins, monkeypatch):
    calls = []
    rank_table = model_fitting.rank_table
    monkeypatch.setattr(
        model_fitting, "rank_table", lambda *args: calls.append(1) or rank_table(*args)
    )
    frame = penguins.drop_nulls("body_mass_g").with_columns(noise=pl.int_range(pl.len()) * 37 % 11)
    expected = frame.bag.select_features("body_mass_g", seed=0, n_threads=1)
    assert len(calls) == 1
    query = frame[:, ::-1].lazy().bag.select_features("body_mass_g", seed=0, n_threads=3)
    assert query.collect_schema() == expected.schema
    assert_frame_equal(query.collect(), expected, check_exact=True)


def test_every_dtype_and_useless_column_gets_a_row():
    table = make_all_dtypes_table()
    frame = table.with_columns(
        y=pl.col("group") + np.random.default_rng(0).normal(size=table.height) / 10,
        empty=None,
        constant=1,
        email=pl.format("e{}", pl.int_range(table.height)),
    )
    with pytest.warns(UserWarning, match="'email', a probable identifier"):
        result = frame.bag.select_features("y", seed=0)
    assert get_confirmed_names(result) == set(table.columns)
    assert set(result.tail(3).rows()) == {
        ("empty", "rejected", 0, 1),
        ("constant", "rejected", 0, 1),
        ("email", "rejected", None, None),
    }


@pytest.mark.parametrize("y", [[1.5], [1.5, 2.5], [1.5] * 30, ["a"] * 30])
def test_tiny_table_or_constant_response_confirms_nothing(y):
    frame = pl.DataFrame({"x": np.sqrt(np.arange(len(y))), "y": y})
    assert frame.bag.select_features("y").rows() == [("x", "rejected", 0, 1)]


def test_invalid_arguments_raise_input_error(iris):
    for frame, options, message_pattern in [
        (iris, {"level": 0.05}, "`level` must be a confidence level"),
        (iris, {"task": "anomaly"}, "`task` must be one of"),
        (iris, {"cluster": "site"}, "lacks the `cluster` column"),
        (iris.clear(), {}, "the frame is empty"),
        (iris.select("species"), {}, "`features` is empty"),
    ]:
        with pytest.raises(pb.InputError, match=message_pattern):
            frame.bag.select_features("species", **options)
