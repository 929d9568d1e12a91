"""`thresholds` and `reliability`, with scikit-learn and SciPy as references."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal
from scipy.stats import binomtest
from sklearn.calibration import calibration_curve
from sklearn.metrics import precision_recall_curve, roc_curve

import polars_bag as pb

RNG = np.random.default_rng(0)
PROBABILITIES = RNG.random(1000)
FRAME = pl.DataFrame(
    {
        "y": RNG.random(1000) < PROBABILITIES,
        "p": PROBABILITIES,
        "tied": PROBABILITIES.round(2),
        "w": RNG.random(1000),
    }
)


@pytest.mark.parametrize("weights", [None, "w"])
def test_thresholds_match_sklearn_curves(weights):
    actual = FRAME.lazy().bag.thresholds("y", "tied", weights=weights).collect()
    sklearn_options = {"sample_weight": weights and FRAME["w"], "drop_intermediate": False}
    expected_roc = np.transpose(roc_curve(FRAME["y"], FRAME["tied"], **sklearn_options))
    assert_allclose(actual["false_positive_rate", "recall", "threshold"], expected_roc)
    assert_allclose(
        actual["precision"][1:],
        precision_recall_curve(FRAME["y"], FRAME["tied"], **sklearn_options)[0][-2::-1],
    )


def test_thresholds_cost_equals_mean_misclassification_cost():
    string_frame = FRAME.select(
        y=pl.col("y").cast(str), p=pl.struct(false=1 - pl.col("tied"), true="tied")
    )
    actual = string_frame.bag.thresholds("y", "p", positive="true", cost={("true", "false"): 5})
    y = FRAME["y"].to_numpy()
    tied_scores = FRAME["tied"].to_numpy()
    for threshold, positive_count, cost in actual["threshold", "flagged", "cost"].rows():
        assert positive_count == np.sum(tied_scores >= threshold)
        assert cost == pytest.approx(np.mean(np.where(tied_scores >= threshold, ~y, 5 * y)))


@pytest.mark.parametrize("positive_count", [0, 12])
def test_reliability_bin_of_one_class_has_wilson_bounds(positive_count):
    frame = pl.DataFrame({"y": np.arange(12) < positive_count, "p": 0.5})
    expected = binomtest(positive_count, 12).proportion_ci(method="wilson")
    assert frame.bag.reliability("y", "p")["lower", "upper"].row(0) == pytest.approx(expected)


def test_reliability_matches_sklearn_with_wilson_bounds():
    actual = FRAME.bag.reliability("y", "p")
    expected = calibration_curve(FRAME["y"], PROBABILITIES, n_bins=10, strategy="quantile")
    assert_allclose(actual["observed", "predicted"], np.transpose(expected))
    bounds = [
        binomtest(round(100 * fraction), 100).proportion_ci(method="wilson")
        for fraction in expected[0]
    ]
    assert_allclose(actual["lower", "upper"], bounds)


def test_reliability_supports_groups_and_tied_scores():
    frame = FRAME.with_columns(g=pl.col("w") > 0.5, p=pl.col("p").round())
    actual = frame.lazy().bag.reliability("y", "p", by="g").collect()
    assert actual["bin"].to_list() == [0, 1, 0, 1]
    assert_frame_equal(actual.filter("g").drop("g"), frame.filter("g").bag.reliability("y", "p"))


@pytest.mark.parametrize(
    ("invalid_column", "message_pattern"),
    [
        (pl.col("p") * 2, "probability"),
        (pl.col("p").shift(), "missing in 1"),
        (pl.col("y").cast(str), "positive="),
    ],
)
def test_reliability_rejects_invalid_input(invalid_column, message_pattern):
    with pytest.raises(pb.InputError, match=message_pattern):
        FRAME.with_columns(invalid_column).bag.reliability("y", "p")
