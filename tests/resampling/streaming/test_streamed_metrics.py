import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from scipy import special, stats
from sklearn import metrics as sklearn_metrics

import polars_bag as pb

pytestmark = pytest.mark.usefixtures("forbid_collecting")

ROW_COUNT = 24_000
RATE_METRICS = ["accuracy", "balanced_accuracy", "precision", "recall", "f1"]
CLASS_METRICS = [*RATE_METRICS, "roc_auc", "pr_auc", "brier", "log_loss"]
NUMBER_METRICS = ["mse", "rmse", "mae", "r2", "poisson_deviance"]


def make_table():
    rng = np.random.default_rng(0)
    users = rng.integers(5000, size=ROW_COUNT)
    signal, noise = rng.normal(size=(2, ROW_COUNT)) + rng.normal(size=(2, 5000))[:, users]
    probabilities = special.softmax(np.outer(signal, [-1, 0, 1]), axis=1)
    return pl.DataFrame(
        {
            "user": users,
            "weight": rng.integers(4, size=ROW_COUNT),
            "region": users % 2,
            "signal": signal,
            "is_positive": signal + noise > 1,
            "score": special.expit(signal - 1),
            "label": np.array(["a", "b", "c"])[np.digitize(signal + noise, [-1, 1])],
            "probabilities": pl.DataFrame(probabilities, ["a", "b", "c"]).to_struct(),
            "amount": np.exp((signal + noise) / 4),
            "forecast": np.exp(signal / 4),
        }
    )


TABLE = make_table()


def assert_intervals_agree(actual, expected):
    """Estimates must be nearly equal, and the bounds' distances from them within 6%."""
    np.testing.assert_allclose(actual["estimate"], expected["estimate"], atol=2e-5)
    for bound in ("lower", "upper"):
        np.testing.assert_allclose(
            actual[bound] - actual["estimate"], expected[bound] - expected["estimate"], rtol=0.06
        )


def compute_delong_std_error(is_positive, scores):
    ranks = stats.rankdata(scores)
    variances = [
        np.var((ranks[mask] - stats.rankdata(scores[mask])) / (~mask).sum(), ddof=1) / mask.sum()
        for mask in (is_positive, ~is_positive)
    ]
    return np.sqrt(sum(variances))


@pytest.mark.parametrize("options", [{}, {"weights": "weight", "cluster": "user", "by": "region"}])
@pytest.mark.parametrize(
    ("truth", "prediction", "metrics"),
    [
        ("is_positive", "score", CLASS_METRICS),
        ("label", "probabilities", CLASS_METRICS),
        ("amount", "forecast", NUMBER_METRICS),
    ],
)
def test_sorted_table_gets_the_intervals_of_collected_rows(
    truth, prediction, metrics, options, set_row_limit
):
    def run(frame, replicate_count):
        return frame.sort(truth, maintain_order=True).bag.bootstrap_predictions(
            truth, prediction, metrics=metrics, n_replicates=replicate_count, seed=0, **options
        )

    replicates = run(TABLE, 400)
    assert_frame_equal(run(TABLE.lazy(), 400).collect(), replicates, check_exact=True)
    intervals = replicates.bag.intervals()
    set_row_limit(ROW_COUNT)
    expected_replicates = run(TABLE, 2)
    assert_intervals_agree(intervals, expected_replicates.bag.intervals())
    expected_errors = expected_replicates.filter(replicate=0)["details"].struct["known_error"]
    np.testing.assert_allclose(intervals["std_error"], expected_errors, rtol=0.15)


@pytest.mark.parametrize("positive_count", [24, 9000])
@pytest.mark.parametrize(
    "transform", [np.asarray, np.round, lambda s: 1e9 + s / 1e3, lambda s: special.expit(9 * s)]
)
def test_auc_matches_scikit_learn_and_delong(positive_count, transform):
    is_positive = np.arange(ROW_COUNT) < positive_count
    scores = transform(np.random.default_rng(1).normal(size=ROW_COUNT) + 1.5 * is_positive)
    replicates = pl.DataFrame({"y": is_positive}).bag.bootstrap_predictions(
        "y", scores, metrics=["roc_auc", "pr_auc"], n_replicates=1, seed=0
    )
    details = replicates["details"].struct.unnest()
    expected = [
        sklearn_metrics.roc_auc_score(is_positive, scores),
        sklearn_metrics.average_precision_score(is_positive, scores),
    ]
    np.testing.assert_allclose(details["full_sample"], expected, atol=1e-5)
    expected_error = compute_delong_std_error(is_positive, scores)
    assert details["known_error"][0] == pytest.approx(expected_error, rel=0.05)
    assert details["jackknife_error"][0] == pytest.approx(expected_error, rel=0.002)


def test_clustered_metric_has_the_cluster_robust_std_error_with_few_replicates():
    replicates = TABLE.bag.bootstrap_predictions(
        "amount", "forecast", metrics="mae", cluster="user", n_replicates=3, seed=0
    )
    losses = (pl.col("amount") - pl.col("forecast")).abs()
    influences = TABLE.select("user", value=losses - losses.mean()).group_by("user").sum()["value"]
    expected = np.linalg.norm(influences) / ROW_COUNT
    assert replicates.bag.intervals()["std_error"].item() == pytest.approx(expected, rel=0.04)


def test_groups_that_start_in_later_chunks_get_their_own_auc():
    table = TABLE.with_columns(month=pl.int_range(pl.len()) // 8000)
    replicates = table.bag.bootstrap_predictions(
        "is_positive", "score", metrics="roc_auc", by="month", n_replicates=1
    )
    expected = [
        sklearn_metrics.roc_auc_score(*rows["is_positive", "score"])
        for rows in table.partition_by("month")
    ]
    np.testing.assert_allclose(replicates["details"].struct["full_sample"], expected)


def test_perfect_scores_have_an_auc_of_1_and_an_interval():
    interval = TABLE.bag.bootstrap_predictions(
        pl.col("signal") > 0, "signal", metrics="roc_auc", n_replicates=5
    ).bag.intervals()
    estimate, lower, upper = interval.select("estimate", "lower", "upper").row(0)
    assert 0.999 < lower < estimate == upper == 1


def test_compare_pairs_the_replicates_of_two_predictions():
    predictions = {"model": "forecast", "shifted": pl.col("forecast") + 0.01}
    replicates = TABLE.lazy().bag.bootstrap_predictions("amount", predictions, seed=0)
    interval = replicates.bag.compare("model").bag.intervals().collect()
    residuals = (TABLE["forecast"] - TABLE["amount"]).to_numpy()
    differences = (residuals + 0.01) ** 2 - residuals**2
    assert interval["estimate"].item() == pytest.approx(differences.mean())
    assert interval["std_error"].item() == pytest.approx(stats.sem(differences), rel=0.05)


def test_late_rows_determine_the_classes_and_the_prediction_type():
    labels = np.arange(ROW_COUNT) % 2
    predictions = np.append(labels[:-1], 5)
    table = pl.DataFrame({"y": labels, "p": predictions})
    recall = table.bag.bootstrap_predictions("y", "p", metrics="recall", n_replicates=1)
    expected = sklearn_metrics.recall_score(labels, predictions, average="macro", zero_division=0)
    assert recall["details"].struct["full_sample"].item() == pytest.approx(expected)
    # The first chunks of these scores have only the values of the labels.
    table = table.with_columns(pl.col("y") * 2 - 1, pl.col("p") * 2 - 1)
    auc = table.bag.bootstrap_predictions("y", "p", metrics="roc_auc", n_replicates=1)
    assert auc["details"].struct["full_sample"].item() == 1


def test_rows_and_groups_without_a_response_are_excluded_with_a_warning():
    table = TABLE.sort("region").with_columns(pl.when(pl.col("region") == 1).then("amount"))
    missing_count = table["amount"].null_count()
    with pytest.warns(UserWarning, match=f"excluded {missing_count} of {ROW_COUNT} rows.*group"):
        replicates = table.bag.bootstrap_predictions(
            "amount", "forecast", by="region", n_replicates=1
        )
    assert replicates.select("region", "n_rows").rows() == [(1, ROW_COUNT - missing_count)]


def test_missing_prediction_raises():
    prediction = pl.when(pl.int_range(pl.len()) < 20_000).then("forecast")
    with pytest.raises(pb.InputError, match=r"rows 14000 to 20999: .* missing in 1000 rows"):
        TABLE.lazy().bag.bootstrap_predictions("amount", prediction).collect()


@pytest.mark.parametrize(
    ("response", "fit_options", "options"),
    [
        ("is_positive", {}, {"cost": {(True, False): 5}}),
        ("label", {"by": "region"}, {"cluster": "user"}),
        ("amount", {}, {"by": "weight", "weights": pl.col("weight") / pl.mean("weight")}),
        ("weight", {"exposure": "forecast"}, {}),
    ],
)
def test_evaluate_agrees_with_collected_rows(response, fit_options, options, set_row_limit):
    model = TABLE[:1000].bag.fit(response, features="signal", n_trees=3, seed=0, **fit_options)
    table = TABLE[1000:]
    actual = table.lazy().bag.evaluate(model, **options).collect()
    assert_frame_equal(table.bag.evaluate(model, **options), actual, check_exact=True)
    set_row_limit(ROW_COUNT)
    expected = table.bag.evaluate(model, **options)
    assert_intervals_agree(actual, expected)
    assert_frame_equal(*(frame.drop("estimate", "lower", "upper") for frame in (actual, expected)))


def test_evaluate_warns_of_training_rows():
    model = TABLE[-1000:].bag.fit("amount", features="signal", n_trees=1, seed=0)
    with pytest.warns(UserWarning, match="rows that the model was trained on"):
        TABLE.bag.evaluate(model)
