"""`compare_groups`, against Welch's, paired and cluster-robust t intervals."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from scipy import stats

import polars_bag as pb

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
OPTIONS = {"group": "arm", "baseline": "control", "seed": 0}


def make_trial(seed, arm_sizes=(300, 100, 200)):
    rng = np.random.default_rng(seed)
    arm_indices = np.repeat(np.arange(len(arm_sizes)), arm_sizes)
    row_count = len(arm_indices)
    return pl.DataFrame(
        {
            "arm": np.array(["control", "a", "b"])[arm_indices],
            "region": rng.choice(["east", "west"], row_count),
            "y": 10 + 0.5 * arm_indices + (1 + arm_indices) * rng.normal(size=row_count),
            "converted": rng.random(row_count) < 0.2 + 0.1 * arm_indices,
        }
    )


TRIAL = make_trial(0)


def assert_bounds_close(intervals, expected, tolerance=0.06):
    actual = intervals["lower", "upper"].row(0)
    assert actual == pytest.approx(tuple(expected), abs=tolerance * np.ptp(expected))


@pytest.mark.parametrize("column", ["y", "converted"])
def test_difference_of_means_matches_welch(column):
    replicates = TRIAL.bag.compare_groups(column, by="region", n_replicates=10_000, **OPTIONS)
    intervals = replicates.bag.intervals()
    assert intervals.columns[:4] == ["region", "arm", "metric", "estimator"]
    assert intervals["region", "arm"].rows() == [(r, a) for r in ("east", "west") for a in "ab"]
    for (region, arm), interval in intervals.group_by("region", "arm"):
        samples = [TRIAL.filter(region=region, arm=name)[column] * 1.0 for name in (arm, "control")]
        assert interval["estimate"].item() == pytest.approx(samples[0].mean() - samples[1].mean())
        expected = stats.ttest_ind(*samples, equal_var=False).confidence_interval()
        assert_bounds_close(interval, expected)


def test_ratio_matches_bca_of_scipy():
    trial = TRIAL.filter(pl.col("arm") != "a").with_columns((pl.col("y") / 4).exp())
    replicates = trial.bag.compare_groups("y", contrast="ratio", n_replicates=10_000, **OPTIONS)
    samples = [trial.filter(arm=name)["y"].to_numpy() for name in ("b", "control")]
    expected = stats.bootstrap(
        samples, lambda a, b, axis: a.mean(axis) / b.mean(axis), rng=np.random.default_rng(0)
    )
    assert_bounds_close(replicates.bag.intervals(), expected.confidence_interval)


@pytest.mark.parametrize("is_paired", [False, True])
def test_clusters_match_t_interval_of_cluster_means(is_paired):
    rng = np.random.default_rng(1)
    cell_indices = np.repeat(np.arange(80), 5)
    users = cell_indices % 40 if is_paired else cell_indices
    y = 5 * rng.normal(size=80)[users] + rng.normal(size=80)[cell_indices] + rng.normal(size=400)
    trial = pl.DataFrame({"arm": np.repeat(["a", "control"], 200), "user": users, "y": y})
    replicates = trial.bag.compare_groups("y", cluster="user", n_replicates=10_000, **OPTIONS)
    cluster_means = y.reshape(2, 40, 5).mean(axis=2)
    expected = stats.ttest_rel(*cluster_means) if is_paired else stats.ttest_ind(*cluster_means)
    assert_bounds_close(replicates.bag.intervals(), expected.confidence_interval())


def test_names_expressions_and_functions_give_equal_replicates():
    options = OPTIONS | {"n_replicates": 50}
    expected = TRIAL.bag.compare_groups(mean="y", **options)
    for actual in (
        TRIAL.lazy().bag.compare_groups(mean=pl.mean("y"), **options).collect(),
        TRIAL.bag.compare_groups(lambda sample: {"mean": sample["y"].mean()}, **options),
    ):
        assert_frame_equal(actual.drop("details"), expected.drop("details"))
        assert_frame_equal(actual.bag.intervals(), expected.bag.intervals(), rel_tol=1e-3)


def test_segment_without_an_arm_or_baseline_has_null_bounds():
    trial = TRIAL.filter(
        ~((pl.col("region") == "east") & (pl.col("arm") == "a")),
        ~((pl.col("region") == "west") & (pl.col("arm") == "control")),
    )
    with pytest.warns(UserWarning, match="'east', 'arm': 'a'.*has no rows"):
        replicates = trial.bag.compare_groups("y", by="region", **OPTIONS)
    with pytest.warns(UserWarning, match="bounds are null"):
        intervals = replicates.bag.intervals(null=0, simultaneous=True)
    for name in ("estimate", "lower", "p_value"):
        assert intervals[name].is_null().to_list() == [True, False, True, True]


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (pl.col("y") * (pl.col("arm") != "control"), "the denominator, is 0"),
        (pl.col("y") - pl.col("y").mean().over("arm") + 0.01, "undefined in too many"),
        (pl.col("y") * (pl.col("arm") == "control"), "replicates are equal"),
    ],
    ids=["zero denominator", "denominator of either sign", "zero numerator"],
)
def test_degenerate_ratio_has_null_bounds_with_reason(column, message):
    trial = TRIAL.with_columns(y=column)
    with pytest.warns(UserWarning, match="null") as warnings:
        intervals = trial.bag.compare_groups("y", contrast="ratio", **OPTIONS).bag.intervals()
    assert message in str(warnings[0].message)
    assert intervals["lower"].null_count() == 2


def test_arm_of_one_row_has_null_bounds():
    with pytest.warns(UserWarning, match="single row"):
        intervals = make_trial(0, (50, 1)).bag.compare_groups("y", **OPTIONS).bag.intervals()
    assert intervals["estimate"].is_not_null().all()
    assert intervals["lower"].is_null().all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"baseline": "Control"}, "`baseline` is 'Control'.*'a', 'b', 'control'"),
        ({"group": "variant"}, "lacks the `group` column 'variant'"),
        ({"by": "arm"}, "cannot also be in `by`"),
        ({"contrast": "lift"}, "`contrast` must be"),
        ({"n_replicate": 5}, "`n_replicate` is not an option"),
        ({"place": "region"}, "'region' must be numeric"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    with pytest.raises(pb.InputError, match=message):
        TRIAL.bag.compare_groups("y", **OPTIONS | arguments)


def test_baseline_alone_is_rejected():
    with pytest.raises(pb.InputError, match="no value other than the `baseline`"):
        TRIAL.filter(arm="control").bag.compare_groups("y", **OPTIONS)


@pytest.mark.parametrize("amount", [True, 20.0], ids=["proportion", "amount"])
def test_small_arm_without_events_is_not_significant(amount):
    """At the baseline's rate of 2%, 50 rows have no event in 36% of trials."""
    trial = pl.DataFrame({"arm": ["a"] * 50 + ["control"] * 1000, "y": np.arange(1050) >= 1030})
    trial = trial.with_columns(pl.col("y") * amount if amount is not True else "y")
    intervals = trial.bag.compare_groups("y", **OPTIONS).bag.intervals(null=0)
    assert intervals["p_value"].item() > 0.1


@pytest.mark.parametrize("amounts", [[2.0], [1.0, 3.0]], ids=["one purchase", "two purchases"])
def test_small_arm_with_few_small_purchases_is_not_significant(amounts):
    rng = np.random.default_rng(2)
    y = np.zeros(1040)
    y[: len(amounts)] = amounts
    y[-50:] = rng.lognormal(3, 1, 50)
    trial = pl.DataFrame({"arm": ["a"] * 40 + ["control"] * 1000, "y": y})
    permuted_totals = rng.permuted(np.tile(y, (1000, 1)), axis=1)[:, :40].sum(axis=1)
    assert np.mean(permuted_totals <= sum(amounts)) > 0.1
    intervals = trial.bag.compare_groups("y", **OPTIONS).bag.intervals(null=0)
    assert intervals["p_value"].item() > 0.05
    assert intervals["lower"].item() < 0 < intervals["upper"].item()


def test_difference_of_totals_in_unequal_arms_has_the_std_error_of_independent_sums():
    trial = make_trial(0, (1000, 20))
    replicates = trial.bag.compare_groups(total=pl.sum("y"), **OPTIONS)
    variances = trial.group_by("arm").agg(pl.var("y") * pl.len())["y"]
    expected = np.sqrt(variances.sum())
    assert replicates.bag.intervals()["std_error"].item() == pytest.approx(expected, rel=0.05)
