import numpy as np
import polars as pl
import polars.selectors as cs
import pytest
from polars.io.plugins import register_io_source
from polars.testing import assert_frame_equal
from scipy import stats

import polars_bag as pb
from polars_bag.resampling.streaming import buckets
from polars_bag.resampling.streaming.expressions import decompose_statistics
from polars_bag.resampling.streaming.histograms import Bins, ValueBatch
from polars_bag.resampling.streaming.key_index import KeyIndex

ROW_COUNT = 30_000
x, y, user = pl.col("x"), pl.col("y"), pl.col("user")
streams = pytest.mark.usefixtures("forbid_collecting")


def make_table(row_count=ROW_COUNT, user_count=6000):
    rng = np.random.default_rng(0)
    users = rng.integers(user_count, size=row_count)
    return pl.DataFrame(
        {
            "user": users,
            "x": 10 + rng.normal(size=user_count)[users] + rng.normal(size=row_count),
            "y": 1 + rng.poisson(3, row_count),
            "period": rng.choice(["before", "after"], row_count),
            "arm": users % 2,
            "region": users % 3,
            "converted": rng.random(row_count) < 0.02,
        }
    ).with_columns(sparse=pl.when(y > 2).then(x))


TABLE = make_table()
STREAMABLE = [
    x.mean(),
    x.sum() / y.sum(),
    pl.len(),
    pl.col("sparse").count(),
    pl.col("sparse").null_count(),
    pl.col("sparse").drop_nulls().len(),
    pl.mean("sparse"),
    pl.mean("converted"),
    x.filter(pl.col("period") == "after").mean() - x.filter(pl.col("sparse") > 10).mean(),
    pl.when(y.is_in([1, 2])).then(x.log()).otherwise(0).sum(),
    pl.col("period").str.starts_with("a").mean(),
    (x + 1e7).var(),
    pl.col("sparse").std(0) / x.mean(),
    pl.corr(x * y, "sparse"),
    pl.cov(x * y, y),
    pl.median("sparse"),
    y.quantile(0.3),
    x.quantile(0),
    *(
        x.quantile(0.937, method)
        for method in ("nearest", "lower", "higher", "midpoint", "linear", "equiprobable")
    ),
]


def get_estimates(replicates):
    return replicates.filter(replicate=0)["details"].struct["full_sample"].to_numpy()


def compute_cluster_std_error(frame, influence):
    """Return the delta method's standard error, from each row's `influence`."""
    totals = frame.with_columns(value=influence).group_by("user").agg(pl.sum("value"))["value"]
    return totals.std() * np.sqrt(len(totals))


@streams
def test_estimates_equal_polars_in_every_group():
    expressions = [expression.alias(str(i)) for i, expression in enumerate(STREAMABLE)]
    table = TABLE.with_columns(key=pl.when(user > 3).then(user < 20)).sort("x")
    replicates = table.bag.bootstrap_statistic(expressions, by="key", n_replicates=2)
    expected = table.group_by("key").agg(expressions).sort("key", nulls_last=True)
    assert replicates["key"].unique(maintain_order=True).equals(expected["key"])
    np.testing.assert_allclose(
        get_estimates(replicates), expected.drop("key").to_numpy().ravel(), rtol=1e-7
    )


@streams
def test_selector_expands_to_its_columns_without_the_keys():
    table = TABLE["x", "y", "arm"]
    replicates = table.bag.bootstrap_statistic(cs.numeric().mean(), by="arm", n_replicates=2)
    expected = table.group_by("arm").mean().sort("arm").drop("arm")
    np.testing.assert_allclose(get_estimates(replicates), expected.to_numpy().ravel())


@pytest.mark.parametrize(
    "expression",
    [
        x.max(),
        y.n_unique(),
        (x - x.mean()).abs().mean(),
        x.rank().mean(),
        x.shift().mean(),
        x.sum().over("arm").mean(),
        pl.corr(x, y, method="spearman"),
        pl.lit(1).sum() * x.mean(),
        x.map_batches(lambda values: values - values.min(), pl.Float64).mean(),
    ],
    ids=str,
)
def test_statistic_that_needs_rows_is_not_decomposed(expression):
    assert decompose_statistics([x.mean(), expression], TABLE.schema, [], "user") is None


@pytest.mark.parametrize("expression", STREAMABLE, ids=str)
def test_scale_invariance_matches_a_duplicated_table(expression):
    decomposition = decompose_statistics([expression], TABLE.schema, [], None)
    value, duplicated_value = (
        frame.select(expression).item() for frame in (TABLE, TABLE.vstack(TABLE))
    )
    assert decomposition.is_scale_invariant == (duplicated_value == pytest.approx(value, rel=0.01))


def test_table_at_the_row_limit_is_resampled_by_row():
    table = pl.DataFrame({"x": np.arange(100_001) % 7})

    def count_units(frame):
        replicates = frame.lazy().bag.bootstrap_statistic(x.mean(), n_replicates=2).collect()
        return replicates["details"].struct["df"][0] + 1

    assert count_units(table[:-1]) == 100_000
    assert count_units(table) == 4096


@streams
@pytest.mark.parametrize("options", [{}, {"cluster": user // 2, "by": "period"}, {"strata": "arm"}])
def test_result_is_independent_of_engine_batches_and_threads(options, tmp_path):
    def run(frame, **extra_options):
        return frame.bag.bootstrap_statistic(
            a=x.std(), b=x.median(), c=x.sum(), n_replicates=20, seed=1, **options, **extra_options
        )

    TABLE.write_parquet(tmp_path / "table.parquet", row_group_size=999)
    expected = run(TABLE, n_threads=1)
    for engine in ("in-memory", "streaming"):
        actual = run(pl.scan_parquet(tmp_path / "table.parquet")).collect(engine=engine)
        assert_frame_equal(actual, expected, check_exact=True)


@streams
def test_seeded_replicates_are_the_same_in_every_polars_version():
    index = pl.int_range(5000, eager=True)
    table = pl.DataFrame({"x": index % 11, "user": "u" + (index % 900).cast(pl.String)})
    replicates = table.bag.bootstrap_statistic(x.mean(), cluster="user", n_replicates=2, seed=0)
    assert replicates["value"].to_list() == pytest.approx(
        [4.9770679770679775, 5.005342303126237], rel=1e-12
    )


@streams
def test_quantile_scans_its_column_once():
    scans = []

    def scan_table(columns, predicate, n_rows, batch_size):
        scans.append(columns)
        yield from TABLE[columns].iter_slices(500)

    source = register_io_source(scan_table, schema=TABLE.schema)
    source.bag.bootstrap_statistic(x.median(), n_replicates=2).collect()
    assert scans == [["x"]]


@streams
@pytest.mark.parametrize("counts_clusters", [True, False])
@pytest.mark.parametrize("has_heavy_user", [True, False])
def test_clustered_ratio_matches_the_delta_method(has_heavy_user, counts_clusters, monkeypatch):
    if not counts_clusters:
        monkeypatch.setattr(buckets, "_MAX_OPTIONAL_CLUSTERS", 100)
    table = TABLE.sort("user")
    if has_heavy_user:
        table = table.vstack(table[:600].with_columns(user * 0, x + 2))
    ratio = x.sum() / y.sum()
    replicates = table.bag.bootstrap_statistic(ratio, cluster="user", seed=0)
    expected = compute_cluster_std_error(table, (x - ratio * y) / y.sum())
    assert replicates.bag.intervals()["std_error"].item() == pytest.approx(expected, rel=0.05)


@streams
def test_dominant_cluster_gets_the_delete_one_cluster_jackknife():
    table = TABLE.vstack(TABLE[:7500].with_columns(user * 0, x + 2))
    replicates = table.bag.bootstrap_statistic(x.sum() / y.sum(), cluster="user", seed=0)
    totals = table.group_by("user").agg(x.sum(), y.sum())
    values = totals.select((x.sum() - x) / (y.sum() - y)).to_series().to_numpy()
    expected = values.std() * np.sqrt(len(values) - 1)
    assert replicates.bag.intervals()["std_error"].item() == pytest.approx(expected, rel=0.01)


@streams
@pytest.mark.parametrize("contrast", ["difference", "ratio"])
@pytest.mark.parametrize(("group", "baseline"), [("arm", 0), ("period", "before")])
def test_contrast_has_the_delta_method_std_error_with_few_replicates(group, baseline, contrast):
    table = TABLE.with_columns(x * (1 + (pl.col(group) != baseline)))
    replicates = table.bag.compare_groups(
        "x",
        group=group,
        baseline=baseline,
        contrast=contrast,
        cluster="user",
        seed=0,
        n_replicates=5,
    )
    is_baseline = pl.col(group) == baseline
    mean, baseline_mean = x.filter(~is_baseline).mean(), x.filter(is_baseline).mean()
    gradient = 1 - 2 * is_baseline
    if contrast == "ratio":
        gradient = pl.when(is_baseline).then(-mean / baseline_mean).otherwise(1) / baseline_mean
    expected = compute_cluster_std_error(table, ((x - x.mean()) / pl.len()).over(group) * gradient)
    assert replicates.bag.intervals()["std_error"].item() == pytest.approx(expected, rel=0.04)


@streams
def test_discontinuous_statistic_gets_the_std_error_of_its_replicates():
    threshold = TABLE["x"].mean() + 0.005
    replicates = TABLE.bag.bootstrap_statistic(
        a=x.mean() > threshold, b=x.median() + x.mean(), n_replicates=200, seed=0
    )
    expected = replicates.group_by("metric", maintain_order=True).agg(pl.std("value"))["value"]
    np.testing.assert_allclose(replicates.bag.intervals()["std_error"], expected)


@streams
def test_total_is_resampled_at_a_fixed_number_of_rows():
    replicates = TABLE.sort("x").bag.bootstrap_statistic(x.sum(), pl.len(), seed=0)
    total_error, count_error = replicates.bag.intervals()["std_error"]
    assert total_error == pytest.approx(TABLE["x"].std() * np.sqrt(ROW_COUNT), rel=0.05)
    assert count_error == 0
    assert (replicates["n_rows"] == ROW_COUNT).all()


@streams
def test_total_is_resampled_at_a_fixed_number_of_clusters(monkeypatch):
    monkeypatch.setattr(buckets, "_MAX_OPTIONAL_CLUSTERS", 100)
    intervals = TABLE.bag.bootstrap_statistic(
        x.sum(), per_user=x.sum() / user.n_unique(), cluster="user", seed=0
    ).bag.intervals()
    expected = compute_cluster_std_error(TABLE, x) / np.array([1, TABLE["user"].n_unique()])
    np.testing.assert_allclose(intervals["std_error"], expected, rtol=0.05)
    assert intervals["estimate"][1] == pytest.approx(TABLE["x"].sum() / TABLE["user"].n_unique())


@streams
@pytest.mark.parametrize("cluster", [None, "user"])
def test_strata_remove_the_variance_between_them(cluster):
    users = TABLE.unique("user", keep="first", maintain_order=True)
    table = users.with_columns(x + 100 * pl.col("region"))
    table = table if cluster is None else table.vstack(table)
    replicates = table.bag.bootstrap_statistic(x.mean(), strata="region", cluster=cluster, seed=0)
    expected = users["x"].std() / np.sqrt(users.height)
    assert replicates.bag.intervals()["std_error"].item() == pytest.approx(expected, rel=0.05)


@streams
def test_skewed_mean_has_the_acceleration_of_its_rows():
    values = np.random.default_rng(1).lognormal(0, 2, ROW_COUNT)
    replicates = pl.DataFrame({"x": values}).bag.bootstrap_statistic(
        x.mean(), n_replicates=2, seed=0
    )
    expected = stats.skew(values) / (6 * np.sqrt(ROW_COUNT))
    assert replicates["details"].struct["acceleration"][0] == pytest.approx(expected, rel=0.1)


@streams
@pytest.mark.parametrize("event_count", [0, 3, 600])
def test_proportion_gets_wilsons_interval(event_count):
    table = pl.DataFrame({"x": np.arange(ROW_COUNT) < event_count})
    interval = table.bag.bootstrap_statistic(x.mean(), n_replicates=9, seed=0).bag.intervals()
    expected = stats.binomtest(event_count, ROW_COUNT).proportion_ci(method="wilson")
    assert interval["method"].item() == "wilson"
    assert interval.select("lower", "upper").row(0) == pytest.approx(expected, rel=0.01)


@streams
@pytest.mark.parametrize(("row_count", "probability"), [(25, 0.5), (ROW_COUNT, 0.999)])
def test_quantile_replicates_follow_the_exact_bootstrap_distribution(row_count, probability):
    table = TABLE.with_columns(is_selected=pl.int_range(pl.len()) < row_count)
    replicates = table.bag.bootstrap_statistic(
        x.quantile(probability, "lower"), by="is_selected", seed=0
    ).filter("is_selected")
    # A replicate's k-th smallest value is at most the j-th if at least k draws are.
    rank = int((row_count - 1) * probability) + 1
    expected_cdf = stats.binom.sf(rank - 1, row_count, np.arange(1, row_count + 1) / row_count)
    sorted_values = np.sort(table["x"][:row_count])
    actual_cdf = np.searchsorted(np.sort(replicates["value"]), sorted_values, "right") / 2000
    assert np.abs(actual_cdf - expected_cdf).max() < 0.05


@streams
def test_clustered_median_has_the_exact_bootstrap_std_error():
    table = (
        TABLE[:3000]
        .with_row_index("id")
        .select(pl.all().repeat_by(25).explode(empty_as_null=False))
    )
    streamed = table.bag.bootstrap_statistic(x.median(), cluster="id", seed=0).bag.intervals()
    expected_cdf = stats.binom.sf(1499, 3000, np.arange(1, 3001) / 3000)
    distribution = stats.rv_discrete(
        values=(np.sort(TABLE["x"][:3000]), np.diff(expected_cdf, prepend=0))
    )
    assert streamed["std_error"].item() == pytest.approx(distribution.std(), rel=0.08)


@streams
@pytest.mark.parametrize("counts_clusters", [True, False])
@pytest.mark.parametrize(("group", "baseline"), [("arm", 0), ("period", "before")])
def test_difference_matches_the_cluster_robust_interval(
    group, baseline, counts_clusters, monkeypatch
):
    if not counts_clusters:
        monkeypatch.setattr(buckets, "_MAX_OPTIONAL_CLUSTERS", 100)
    replicates = TABLE.bag.compare_groups(
        "x", group=group, baseline=baseline, cluster="user", seed=0
    )
    is_baseline = pl.col(group) == baseline
    difference = TABLE.select(x.filter(~is_baseline).mean() - x.filter(is_baseline).mean()).item()
    std_error = compute_cluster_std_error(
        TABLE, ((x - x.mean()) / pl.len()).over(group) * (1 - 2 * is_baseline)
    )
    actual = replicates.bag.intervals().select("estimate", "lower", "upper").row(0)
    expected = difference + np.array([0, -1.96, 1.96]) * std_error
    np.testing.assert_allclose(actual, expected, atol=0.25 * std_error)


@streams
def test_few_clusters_get_the_degrees_of_freedom_of_collected_rows(set_row_limit):
    def get_details():
        replicates = TABLE.bag.compare_groups(
            pl.len(),
            group="arm",
            baseline=0,
            cluster=user.clip(0, 3000) // 600 * 2 + pl.col("arm"),
            n_replicates=200,
            seed=0,
        )
        return replicates["details"].struct.unnest().select("df", "inflation").row(0)

    streamed_details = get_details()
    set_row_limit(ROW_COUNT)
    assert streamed_details == pytest.approx(get_details(), rel=0.05)


@streams
def test_missing_baseline_raises():
    query = TABLE.lazy().bag.compare_groups("x", group="arm", baseline=7, n_replicates=2)
    with pytest.raises(pb.InputError, match=r"`baseline` is 7, but .* are 0, 1"):
        query.collect()


@streams
@pytest.mark.parametrize(
    ("table", "message"),
    [
        (TABLE.filter((pl.col("arm") == 0) | (pl.col("region") > 0)), "has no rows"),
        (TABLE.with_columns(x * pl.col("region")), "the denominator, is 0"),
    ],
)
def test_undefined_contrast_is_null_with_its_reason(table, message):
    with pytest.warns(UserWarning, match=message):
        replicates = table.bag.compare_groups(
            "x", group="arm", baseline=0, by="region", contrast="ratio", n_replicates=5
        )
    assert replicates["value"].is_null().to_list() == [True] * 5 + [False] * 10


@streams
@pytest.mark.parametrize(
    "expression",
    [
        x.filter(y < 0).mean(),
        x.filter(y < 0).median(),
        (x * 0).sum() / (y * 0).sum(),
        (x - 10).sqrt().mean(),
    ],
    ids=str,
)
def test_undefined_statistic_has_null_bounds_with_the_reason(expression):
    replicates = TABLE.bag.bootstrap_statistic(expression, n_replicates=5)
    with pytest.warns(UserWarning, match="undefined"):
        assert replicates.bag.intervals().select("estimate", "lower").row(0) == (None, None)


@streams
def test_missing_cluster_raises_with_its_row_range():
    cluster = pl.when(pl.int_range(pl.len()) != 8000).then(user)
    with pytest.raises(pb.InputError, match="rows 7000 to 13999: `cluster` is missing in 1 rows"):
        TABLE.lazy().bag.bootstrap_statistic(x.mean(), cluster=cluster).collect()


def test_cluster_in_two_strata_raises(set_row_limit):
    query = TABLE.lazy().bag.bootstrap_statistic(x.mean(), cluster="user", strata="period")
    with pytest.raises(pb.InputError, match="spans multiple strata"):
        query.collect()


@pytest.mark.parametrize(("key", "max_sum_count"), [("region", 4 * 4096), ("site", 2**27)])
def test_too_many_buckets_fall_back_to_collected_rows(
    key, max_sum_count, set_row_limit, monkeypatch
):
    monkeypatch.setattr(buckets, "_MAX_SUM_COUNT", max_sum_count)
    table = TABLE.with_columns(site=user % 65)
    options = {"strata": key, "n_replicates": 3, "seed": 0}
    actual = table.lazy().bag.bootstrap_statistic(x.mean(), **options).collect()
    set_row_limit(ROW_COUNT)
    assert_frame_equal(actual, table.bag.bootstrap_statistic(x.mean(), **options))


def test_bins_match_a_sorted_search_in_each_group():
    groups = np.repeat(np.arange(70), np.arange(70))
    edges = np.random.default_rng(0).integers(200, size=len(groups)).astype(float)
    bins = Bins.from_values(edges, groups, 70)
    values, groups = np.append(edges, edges - 0.5), np.tile(groups, 2)
    expected = [
        bins.get_range(group).start
        + sum(np.searchsorted(bins.get_edges(group), value, side) for side in ("left", "right"))
        for value, group in zip(values, groups, strict=True)
    ]
    assert bins.find_bins(ValueBatch(values, None, groups, None, None)).tolist() == expected


def test_key_index_numbers_keys_like_a_dict():
    rng = np.random.default_rng(0)
    key_index, expected_indices = KeyIndex(), {}
    for size in (0, 1, 5, 3000, 10, 20_000):
        keys = rng.integers(9000, size=size).astype(np.uint64) << np.uint64(size % 7 * 8)
        previous_count = len(expected_indices)
        expected = [
            expected_indices.setdefault(key, len(expected_indices)) for key in keys.tolist()
        ]
        indices, new_rows = key_index.add_keys(keys)
        assert indices.tolist() == expected
        assert keys[new_rows].tolist() == list(expected_indices)[previous_count:]
