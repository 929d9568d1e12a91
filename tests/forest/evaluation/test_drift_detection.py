"""`drift` detects each type of distribution shift, and does not flag equivalent data."""

from datetime import date, datetime, timedelta
from decimal import Decimal

import numpy as np
import polars as pl
import pytest

import polars_bag as pb
from tests.interfaces import save_and_load

X = pl.col("x")
STUMP_OPTIONS = {"n_trees": 2, "max_depth": 1}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def make_frame(values):
    return pl.DataFrame({"x": values}).with_columns(y=pl.int_range(pl.len()).sin())


def fit_stumps(frame, seed=0, **options):
    return frame.bag.fit("y", **{"features": ["x"], **STUMP_OPTIONS, "seed": seed, **options})


def compute_drift_row(frame, model, **options):
    """Return the single row of `drift`, and assert that the reloaded `model` produces it too."""
    drift_report, reloaded_drift_report = (
        frame.bag.drift(model_variant, **options) for model_variant in (model, save_and_load(model))
    )
    assert reloaded_drift_report.drop("unseen").equals(drift_report.drop("unseen"))
    assert drift_report.height == 1
    return drift_report.row(0, named=True)


def assert_drifted(frame, model, min_psi=0.25, **options):
    drift_row = compute_drift_row(frame, model, **options)
    assert drift_row["psi"] > min_psi
    assert drift_row["drifted"] is True
    return drift_row


def assert_not_drifted(frame, model, max_psi=1e-3, **options):
    drift_row = compute_drift_row(frame, model, **options)
    assert drift_row["psi"] < max_psi
    assert drift_row["drifted"] is False
    return drift_row


@pytest.mark.parametrize(
    ("category_count", "shift_expression"),
    [(80, pl.lit("s7")), (2000, "new" + X), (2000, pl.lit("s7")), (300, X.str.head(2))],
)
def test_shift_among_rare_categories_is_drift(category_count, shift_expression):
    frame = make_frame([f"s{i % category_count}" for i in range(8000)])
    model = fit_stumps(frame)
    assert_drifted(frame.with_columns(x=shift_expression), model, min_psi=1)
    assert_not_drifted(frame, model)


@pytest.mark.parametrize(
    ("training_dtype", "frame_dtype"),
    [
        (pl.Float64, pl.Float32),
        (pl.Float32, pl.Float64),
        (pl.Float64, pl.Float16),
        (pl.Decimal(9, 2), pl.Float32),
    ],
)
@pytest.mark.parametrize("categorical", [[], ["x"]])
def test_float_precision_is_not_drift(rng, training_dtype, frame_dtype, categorical):
    frame = make_frame(rng.choice([4.99, 9.99, 19.99, 0.1, 0.7], 1000))
    model = fit_stumps(frame.cast({"x": training_dtype}), categorical=categorical)
    if categorical and frame_dtype == pl.Float16:
        model = frame.bag.fit("y", categorical=categorical, seed=0)  # Retains all categories.
    drift_row = assert_not_drifted(frame.cast({"x": frame_dtype}), model)
    assert drift_row["out_of_range"] == drift_row["unseen"] == 0


@pytest.mark.parametrize(
    ("training_value", "test_value"),
    [(False, True), (5.0, 4.9), (20240101, 20240102), (10**18, 10**18 + 1), ("a", "b")],
)
def test_change_of_constant_column_is_drift(training_value, test_value):
    model = fit_stumps(make_frame([training_value] * 500))
    assert_drifted(make_frame([test_value] * 20), model, min_psi=5)
    assert_not_drifted(make_frame([training_value] * 20), model)


@pytest.mark.parametrize("sentinel", [-999, 1e9, np.inf])
def test_out_of_range_sentinel_is_drift(rng, sentinel):
    model = fit_stumps(make_frame(rng.normal(size=2000)))
    values = np.where(np.arange(1000) % 10, rng.normal(size=1000), sentinel)
    assert_drifted(make_frame(values), model, min_psi=0.5)


@pytest.mark.parametrize(
    ("dtype", "fill_value"), [(pl.Float64, 1.5), (pl.String, "a"), (pl.Null, True)]
)
def test_filling_an_empty_column_is_drift(dtype, fill_value):
    frame = make_frame(pl.Series([None] * 200, dtype=dtype))
    model = fit_stumps(frame)
    drift_row = assert_drifted(make_frame([fill_value] * 200), model, min_psi=5)
    assert (drift_row["missing"], drift_row["missing_in_training"]) == (0, 1)
    assert_not_drifted(frame, model)


@pytest.mark.parametrize("distribution", ["zeros", "capped", "counts"])
def test_merged_model_has_no_drift_in_a_column_with_ties(rng, distribution):
    values = {
        "zeros": rng.lognormal(size=6000) * (rng.random(6000) < 0.1),
        "capped": rng.normal(size=6000).clip(-0.3, 0.3),
        "counts": rng.poisson(0.7, 6000),
    }[distribution]
    frame = make_frame(values)
    merged_model = pb.merge(fit_stumps(frame[i::3], seed=i) for i in range(3))
    assert_not_drifted(frame, merged_model, max_psi=0.005)
    assert_not_drifted(frame, fit_stumps(frame, max_rows=2000), max_psi=0.02)
    assert_drifted(frame.with_columns(X + 0.5), merged_model)


@pytest.mark.parametrize("is_categorical", [False, True])
def test_drift_over_pooled_groups_uses_total_sample_size(rng, is_categorical):
    def sample_rows(row_count):
        group_keys = np.arange(row_count) % 40
        values = group_keys + rng.normal(size=row_count)
        if is_categorical:
            values = np.char.add("c", (group_keys % 2 + rng.integers(0, 8, row_count)).astype(str))
        return make_frame(values).with_columns(group=group_keys)

    model = fit_stumps(sample_rows(4000), by="group")
    test_frame = sample_rows(1000)
    assert_not_drifted(test_frame, model, max_psi=0.03, by=[])
    assert not test_frame.bag.drift(model)["drifted"].any()
    assert_drifted(test_frame.with_columns(group=(pl.col("group") + 1) % 40), model, by=[])


@pytest.mark.parametrize("is_categorical", [False, True])
def test_weighted_model_has_no_drift_on_population_or_sample(rng, is_categorical):
    values = rng.normal(size=20_000)
    population = make_frame(np.where(values > 0, "high", "low") if is_categorical else values)
    population = population.with_columns(weight=np.where(values > 0, 1.0, 10.0))
    sample = population.filter(rng.random(20_000) < 1 / population["weight"].to_numpy())
    model = fit_stumps(sample, weights="weight")
    assert_not_drifted(population, model, max_psi=0.02)
    assert_not_drifted(sample, model)
    assert_drifted(population.filter(weight=10), model)


@pytest.mark.parametrize("common_value", [1.0, "present"])
def test_drift_corrects_for_max_rows_oversampling(rng, common_value):
    labels = rng.choice(list("abcde"), 60_000, p=[0.998] + [0.0005] * 4)
    frame = pl.DataFrame({"y": labels}).with_columns(
        x=pl.when(pl.col("y") == "a").then(pl.lit(common_value))
    )
    drift_row = assert_not_drifted(frame, fit_stumps(frame, max_rows=3000), max_psi=0.01)
    assert drift_row["missing_in_training"] < 0.01


def test_weighted_max_rows_model_has_no_drift_on_unweighted_table(rng):
    labels = rng.choice(list("abcde"), 60_000, p=[0.998] + [0.0005] * 4)
    values = rng.normal(size=60_000)
    frame = pl.DataFrame(
        {"x": np.where(labels == "a", values, np.nan), "y": labels, "weight": np.exp(values)}
    )
    model = fit_stumps(frame, max_rows=3000, weights="weight")
    assert_not_drifted(frame, model, max_psi=0.02)
    assert_drifted(frame.with_columns(X - 1), model)


def make_timestamps(start_year, day_offsets, dtype=pl.Date):
    values = [
        datetime(start_year, 1, 1) + timedelta(days=float(day_offset)) for day_offset in day_offsets
    ]
    return make_frame(pl.Series(values).cast(dtype))


@pytest.mark.parametrize("dtype", [pl.Date, pl.Datetime("ns", "UTC")])
@pytest.mark.parametrize(
    ("first_day", "last_day"), [(731, 732), (3000, 3001), (700, 760), (200, 930), (0, 1000)]
)
def test_advancing_timestamps_are_not_drift(rng, dtype, first_day, last_day):
    model = fit_stumps(make_timestamps(2023, rng.uniform(0, 730, 1000), dtype))
    frame = make_timestamps(2023, rng.uniform(first_day, last_day, 500), dtype)
    assert_not_drifted(frame, model, max_psi=0.02)


@pytest.mark.parametrize("sentinel", [None, date(1970, 1, 1), date(2022, 6, 1), date(9999, 12, 31)])
@pytest.mark.parametrize("corruption_stride", [1, 10])
def test_null_or_sentinel_dates_are_drift(rng, sentinel, corruption_stride):
    model = fit_stumps(make_timestamps(2023, rng.uniform(0, 730, 1000)))
    corrupted_dates = (
        pl.when(pl.int_range(pl.len()) % corruption_stride == 0)
        .then(pl.lit(sentinel, pl.Date))
        .otherwise(X)
    )
    assert_drifted(make_timestamps(2025, [40] * 500).with_columns(x=corrupted_dates), model)


def test_shift_of_birth_dates_is_drift(rng):
    def sample_births(start_year):
        return make_timestamps(start_year, rng.uniform(0, 50 * 365, 2000))

    model = fit_stumps(sample_births(1950))
    assert_not_drifted(sample_births(1950), model, max_psi=0.03)
    assert_not_drifted(sample_births(1951), model, max_psi=0.05)
    assert_drifted(sample_births(1960), model)
    assert_drifted(sample_births(1940), model)
    dates_with_epoch_sentinel = (
        pl.when(pl.int_range(pl.len()) % 10 == 0).then(date(1970, 1, 1)).otherwise(X)
    )
    assert_drifted(sample_births(1950).with_columns(x=dates_with_epoch_sentinel), model)


@pytest.mark.parametrize("categories", [["AA", "Aa", "aa"], ["mW", "MW", "Mw"]])
def test_categories_that_differ_in_case_stay_distinct(categories):
    frame = make_frame(categories * 100)
    drift_row = assert_drifted(frame.filter(x=categories[2]), fit_stumps(frame))
    assert drift_row["psi"] == pytest.approx(3.48, abs=0.01)


def test_drift_normalizes_categories_like_predict():
    frame = make_frame(["AA", "Aa", "north", "south"] * 100)
    model = fit_stumps(frame)
    assert_not_drifted(frame.with_columns(X.replace({"north": " NORTH"})), model)
    drift_row = assert_drifted(frame.with_columns(X.replace({"Aa": "aa"})), model)
    assert drift_row["unseen"] == 0.25


@pytest.mark.parametrize(
    "make_ids",
    [
        lambda offsets: pl.Series(10**18 + offsets),
        lambda offsets: pl.Series([Decimal(10**20 + int(i)) / 100 for i in offsets]).cast(
            pl.Decimal(30, 2)
        ),
        lambda offsets: pl.Series(10**18 + offsets).cast(pl.Datetime("ns")),
    ],
    ids=["integer", "decimal", "nanosecond"],
)
def test_new_categories_beyond_float_precision_are_drift(rng, make_ids):
    offsets = rng.integers(0, 20, 5000)
    model = fit_stumps(make_frame(make_ids(offsets)), categorical=["x"])
    drift_row = assert_drifted(make_frame(make_ids(offsets + 20)), model, min_psi=15)
    assert drift_row["unseen"] == 1
    assert_not_drifted(make_frame(make_ids(offsets)), model)


def test_shift_of_large_ordered_integers_is_drift(rng):
    frame = make_frame(10**18 + rng.integers(0, 20, 2000))
    merged_model = pb.merge(
        [fit_stumps(frame.filter(X.ne(X.min()))), fit_stumps(frame[:1000], seed=1)]
    )
    for model in (fit_stumps(frame), merged_model):
        assert assert_drifted(frame.with_columns(X + 20), model)["out_of_range"] == 1
        assert_not_drifted(frame, model, max_psi=0.02)


@pytest.mark.parametrize(("zero_fraction", "factor"), [(0.91, 0.01), (0.92, 0.1)])
def test_unit_change_is_detected_in_column_of_mostly_zeros(rng, zero_fraction, factor):
    training_frame, new_frame = (
        make_frame(rng.lognormal(8, 0.7, 5000) * (rng.random(5000) > zero_fraction))
        for _ in range(2)
    )
    model = fit_stumps(training_frame)
    assert_not_drifted(new_frame, model, max_psi=0.01)
    assert_drifted(new_frame.with_columns(X * factor), model, min_psi=0.1)
