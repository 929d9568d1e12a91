"""Tests of `bootstrap_predictions` and `bootstrap_statistic`, which do not refit a model."""

import itertools
import tracemalloc

import numpy as np
import polars as pl
import polars.selectors as cs
import pytest
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal
from scipy import stats
from sklearn.metrics import accuracy_score, f1_score, recall_score, roc_auc_score

from tests.resampling.helpers import (
    compute_bounds,
    compute_estimates,
    fit_passthrough,
    get_replicate_values,
    make_binary_frame,
    make_regression_frame,
)


def compute_metric_estimates(y_true, prediction, metrics, **options):
    frame = pl.DataFrame({"y": y_true, "y_pred": prediction})
    replicates = frame.bag.bootstrap_predictions(
        "y", "y_pred", metrics=metrics, n_replicates=5, **options
    )
    return list(compute_estimates(replicates, "metric").values())


@pytest.mark.parametrize("strata", [None, "y"])
def test_contingency_cell_sampling_matches_row_sampling(strata):
    frame = make_binary_frame(1500).with_columns(y_pred=pl.col("x") > 0.5)
    options = {
        "metrics": ["accuracy", "f1"],
        "strata": strata,
        "n_replicates": 1000,
        "seed": 0,
    }
    cell_replicates = frame.bag.bootstrap_predictions("y", "y_pred", **options)
    near_uniform_weights = 1 + 1e-12 * np.arange(1500)
    row_replicates = frame.bag.bootstrap_predictions(
        "y", "y_pred", weights=near_uniform_weights, **options
    )
    assert not np.allclose(
        get_replicate_values(cell_replicates), get_replicate_values(row_replicates)
    )
    assert cell_replicates["n_rows"].unique().to_list() == [1500]
    for metric_name in ("accuracy", "f1"):
        cell_metric_replicates, row_metric_replicates = (
            replicates.filter(metric=metric_name)
            for replicates in (cell_replicates, row_replicates)
        )
        assert (
            stats.ks_2samp(
                cell_metric_replicates["value"].round(7), row_metric_replicates["value"].round(7)
            ).pvalue
            > 0.001
        )
        assert compute_bounds(cell_metric_replicates) == pytest.approx(
            compute_bounds(row_metric_replicates), abs=1e-7
        )


def test_separate_contingency_bootstraps_are_uncorrelated():
    frame = pl.DataFrame({"y": np.arange(4000) % 2 == 0}).with_columns(
        a=pl.col("y") ^ (pl.int_range(4000) < 800), b=pl.col("y") ^ (pl.int_range(4000) >= 3196)
    )
    values_a, values_b = (
        get_replicate_values(frame.bag.bootstrap_predictions("y", name, seed=0)) for name in "ab"
    )
    assert np.corrcoef(values_a, values_b)[0, 1] < 0.1


@pytest.mark.parametrize("n", [20, 3000])
def test_rare_class_gives_null_replicates_unless_stratified(n):
    frame = pl.DataFrame({"y": np.arange(n) == 0, "y_pred": np.arange(n) < 2})
    unstratified_replicates, stratified_replicates = (
        frame.bag.bootstrap_predictions("y", "y_pred", metrics="recall", strata=strata, seed=0)
        for strata in (None, "y")
    )
    assert unstratified_replicates["value"].null_count() / 2000 == pytest.approx(
        (1 - 1 / n) ** n, abs=0.04
    )
    assert stratified_replicates["value"].null_count() == 0
    assert compute_bounds(unstratified_replicates, method="bca") == pytest.approx(
        (0.2065, 1), abs=1e-4
    )


@pytest.mark.parametrize(
    ("y_true_dtype", "y_pred_dtype"),
    [*itertools.product([pl.Boolean, pl.Int8, pl.Float32], repeat=2)],
)
@pytest.mark.parametrize("positive", [None, 0])
def test_bootstrap_predictions_accepts_mixed_label_dtypes(y_true_dtype, y_pred_dtype, positive):
    y_true = [1, 1, 1, 0, 0, 0, 0]
    y_pred = [1, 1, 0, 0, 0, 0, 1]
    label = 1 if positive is None else 0
    actual = compute_metric_estimates(
        pl.Series(y_true).cast(y_true_dtype),
        pl.Series(y_pred).cast(y_pred_dtype),
        ["accuracy", "recall"],
        positive=positive,
    )
    assert actual == pytest.approx([5 / 7, recall_score(y_true, y_pred, pos_label=label)])


@pytest.mark.parametrize(
    ("y_true", "y_pred", "positive", "expected"),
    [
        ([True] * 4, [True, True, True, False], None, [0.75, 0.75]),
        ([1] * 4, [0.9, 0.8, 0.7, 0.1], None, [0.75, 0.75]),
        ([0] * 4, [0] * 4, None, [1, None]),
        (["a"] * 4, ["a", "a", "a", "b"], "a", [0.75, 0.75]),
        (["a"] * 4, ["a"] * 4, "a", [1, 1]),
        (["a"] * 4, ["a"] * 4, "b", [1, None]),
        (["a"] * 4, [0.9, 0.8, 0.7, 0.1], "a", [0.75, 0.75]),
        (["a"] * 4, [0.1, 0.2, 0.3, 0.9], "b", [0.75, None]),
        (["a"] * 2, [{"a": 0.9, "b": 0.1}, {"a": 0.2, "b": 0.8}], "a", [0.5, 0.5]),
    ],
)
def test_bootstrap_predictions_accepts_single_class_response(y_true, y_pred, positive, expected):
    assert (
        compute_metric_estimates(y_true, y_pred, ["accuracy", "recall"], positive=positive)
        == expected
    )


@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical, pl.Enum(["c", "b", "a"])])
def test_bootstrap_predictions_accepts_class_absent_from_response(dtype):
    y_true = list("aabbb")
    y_pred = list("acbba")
    actual = compute_metric_estimates(pl.Series(y_true, dtype=dtype), y_pred, ["accuracy", "f1"])
    assert actual == pytest.approx([0.6, f1_score(y_true, y_pred, average="macro")])


@pytest.mark.parametrize("y_pred", [[300, 640, 700, 640, 850], [-2.0, 1e-30, 2e-30, 0.0, np.inf]])
def test_roc_auc_accepts_unbounded_scores(y_pred):
    y_true = [0, 1, 0, 0, 1]
    expected = roc_auc_score(y_true, stats.rankdata(y_pred))
    assert compute_metric_estimates(y_true, y_pred, "roc_auc") == pytest.approx([expected])
    assert compute_metric_estimates(y_true, y_pred, "roc_auc", positive=0) == pytest.approx(
        [1 - expected]
    )


def test_bootstrap_predictions_accepts_predict_output(iris):
    model = iris.bag.fit("species", n_trees=3, max_depth=1, seed=0)
    scored_frame = iris.bag.predict(model, probabilities=True)
    expected = [accuracy_score(scored_frame["species"], scored_frame["prediction"])]
    prediction_struct = scored_frame.select(pl.struct("prediction", "probabilities")).to_series()
    for y_pred in (scored_frame["prediction"], scored_frame["probabilities"], prediction_struct):
        assert compute_metric_estimates(
            scored_frame["species"], y_pred, "accuracy"
        ) == pytest.approx(expected)


def test_bootstrap_predictions_accepts_probability_matrix():
    probabilities = np.array([[0.8, 0.2], [0.4, 0.6], [0.7, 0.3]])
    replicates = pl.DataFrame({"y": list("abb")}).bag.bootstrap_predictions(
        "y", probabilities, metrics="brier"
    )
    assert compute_estimates(replicates) == pytest.approx(
        {"predictions": (0.2**2 + 0.4**2 + 0.7**2) / 3}
    )


def test_bootstrap_statistic_matches_aggregation_of_resampled_rows():
    frame = make_regression_frame(40).with_columns(
        pl.when(pl.col("z") > -1).then("x"), g=pl.int_range(40) % 2, c=pl.int_range(40) % 14
    )
    options = {"by": "g", "cluster": "c", "seed": 0}
    resampled_frame = frame.bag.resample(6, **options)
    resampled_frame = resampled_frame[
        np.repeat(np.arange(resampled_frame.height), resampled_frame["count"])
    ]
    mean_statistics = [pl.mean("x"), pl.mean("y").alias("level")]
    other_statistics = [
        pl.corr("y", "z"),
        pl.col("x").null_count(),
        pl.len(),
        (pl.max("z") > 1).alias("*"),
    ]
    for statistics in (mean_statistics, other_statistics):
        replicates = frame.bag.bootstrap_statistic(*statistics, n_replicates=6, **options)
        groups = resampled_frame.sort("g", "replicate").group_by(
            "g", "replicate", maintain_order=True
        )
        full_sample_statistics = frame.group_by("g", maintain_order=True).agg(statistics)
        for expected in groups.agg(statistics).get_columns()[2:]:
            actual = replicates.filter(metric=expected.name)
            assert_allclose(actual["value"], expected.to_numpy())
            assert_allclose(actual["n_rows"], groups.len()["len"])
            assert_allclose(
                actual.bag.intervals()["estimate"], full_sample_statistics[expected.name].to_numpy()
            )


def test_selectors_exclude_group_keys():
    frame = make_regression_frame().with_columns(g=pl.int_range(60) % 2)
    options = {"by": "g", "n_replicates": 5, "seed": 0}
    expected = frame.bag.bootstrap_statistic([pl.median(name) for name in "xzy"], **options)
    for selector in (pl.all(), cs.numeric(), pl.col("x", "z", "y")):
        actual = frame.lazy().bag.bootstrap_statistic(selector.median(), **options).collect()
        assert_frame_equal(actual, expected)


def test_statistic_of_all_null_replicate_is_null():
    frame = pl.DataFrame({"x": [None, None, 2.0]})
    for statistic in (pl.mean("x"), pl.max("x")):
        replicates = frame.bag.bootstrap_statistic(statistic, n_replicates=50, seed=0)
        assert set(replicates["value"]) == {None, 2}


@pytest.mark.parametrize(
    "call",
    [
        lambda bag, **options: bag.bootstrap_statistic(pl.mean("x"), **options),
        lambda bag, **options: bag.bootstrap_statistic(pl.std("x"), pl.sum("y"), **options),
        lambda bag, **options: bag.bootstrap_predictions("y", "x", metrics="r2", **options),
    ],
)
def test_results_are_bitwise_identical_across_threads_and_chunks(call):
    frame = make_regression_frame(30_000)
    chunked_frame = pl.concat(frame.iter_slices(7000), rechunk=False)
    expected, *actual_results = (
        call(source.bag, n_replicates=40, seed=0, n_threads=n_threads)
        for source, n_threads in ((frame, 1), (frame, 2), (chunked_frame, 5))
    )
    for actual in actual_results:
        assert_frame_equal(expected, actual, check_exact=True)


@pytest.mark.parametrize(
    "call",
    [
        lambda bag, **options: bag.bootstrap_statistic(pl.mean("y"), **options),
        lambda bag, **options: bag.bootstrap_predictions("y", "y_pred", **options),
        lambda bag, **options: bag.bootstrap(
            "y", learner=fit_passthrough, estimators="all", **options
        ),
    ],
)
def test_memory_does_not_grow_with_rows_times_replicates(call):
    frame = make_regression_frame(20_000).rename({"x": "y_pred"})

    def measure_peak_memory(n_replicates):
        tracemalloc.start()
        try:
            call(frame.bag, n_replicates=n_replicates, n_threads=1)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    measure_peak_memory(1)
    assert measure_peak_memory(250) - measure_peak_memory(50) < 200 * frame.height / 4


@pytest.mark.parametrize("negative", ["answer", "values", "y_pred"])
def test_single_prediction_column_is_not_matched_to_a_class_name(negative):
    labels = ["question", negative] * 10
    assert compute_metric_estimates(labels, labels, "accuracy") == [1]
    assert compute_metric_estimates(labels, [0.9, 0.1] * 10, "roc_auc", positive="question") == [1]
