"""`impute` and `fit_imputer`, against the values that generated each table."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_bag as pb
from polars_bag.preparation import imputation_chain
from tests.interfaces import save_and_load
from tests.preparation.tables import (
    MISSING_ROWS,
    make_all_dtypes_table,
    make_linear_table,
    set_missing,
)

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(scope="module")
def imputer(penguins):
    return penguins.bag.fit_imputer(seed=0)


@pytest.mark.parametrize("method", ["single", "draws", "saved imputer"])
def test_every_dtype_is_restored_exactly(method):
    expected = make_all_dtypes_table()
    masked = set_missing(
        expected, {name: [2 * j, 2 * j + 1] for j, name in enumerate(expected.columns)}
    )
    if method == "single":
        actual = masked.lazy().bag.impute(seed=0).collect()
    elif method == "draws":
        actual = masked.lazy().bag.impute(n_imputations=1, seed=0).collect().drop("imputation")
    else:
        actual = masked.bag.impute(save_and_load(expected.bag.fit_imputer(seed=0)))
    assert actual.schema == expected.schema
    assert actual.rows() == expected.rows()


def test_single_imputation_approaches_the_conditional_mean():
    frame = make_linear_table(1000, 0)
    masked = set_missing(frame, {"y": range(300), "noise": range(200, 500)})
    actual = masked.bag.impute(seed=0)
    assert_frame_equal(actual[500:], frame[500:], check_exact=True)
    assert ((actual["y"] - 2 * frame["x"])[:300] ** 2).mean() < 0.35
    assert actual["noise"][200:500].std() < 0.35


def test_draws_preserve_the_residual_variance_and_correct_selection_bias():
    frame = make_linear_table(1000, 1).with_columns(label=pl.col("y") > 0)
    is_masked = np.random.default_rng(2).random(1000) < np.where(frame["x"] > 0, 0.6, 0.1)
    rows = np.flatnonzero(is_masked)
    masked = set_missing(frame, {"y": rows, "label": rows})
    draws = masked.bag.impute(n_imputations=3, seed=0)
    assert draws["imputation"].to_list() == [0] * 1000 + [1] * 1000 + [2] * 1000
    assert abs(masked["y"].mean() - frame["y"].mean()) > 0.4
    assert draws["y"].mean() == pytest.approx(frame["y"].mean(), abs=0.1)
    assert draws["label"].mean() == pytest.approx(frame["label"].mean(), abs=0.03)
    assert (draws["y"] - 2 * draws["x"]).std() == pytest.approx(1, abs=0.12)
    assert set(draws["y"]) == set(masked["y"].drop_nulls())
    assert ((draws["y"][:1000] != draws["y"][1000:2000]).to_numpy()[rows]).mean() > 0.9


@pytest.mark.parametrize("is_fitted_on_complete_rows", [False, True])
def test_duplicate_columns_that_are_missing_together_use_the_others(is_fitted_on_complete_rows):
    frame = make_linear_table(800, 3).with_columns(y_copy="y")
    masked = set_missing(frame, {"y": range(200), "y_copy": range(200)})
    imputer = (frame[200:] if is_fitted_on_complete_rows else masked).bag.fit_imputer(seed=0)
    # The mean of `y` would have an error of 4.
    assert ((masked.bag.impute(imputer)["y"] - 2 * frame["x"])[:200] ** 2).mean() < 1


def test_draws_preserve_the_slope_on_the_difference_of_collinear_predictors():
    shared, difference, noise = np.random.default_rng(0).normal(size=(3, 300))
    frame = pl.DataFrame({"a": shared, "b": shared + difference / 8, "y": difference + noise / 5})
    draws = set_missing(frame, {"y": range(100)}).bag.impute(n_imputations=1, seed=0)
    assert np.polyfit(difference[:100], draws["y"][:100], 1)[0] > 0.6


def test_draws_do_not_flatten_a_weak_linear_relation():
    frame = make_linear_table(3000, 0).with_columns(y=pl.col("y") - 1.7 * pl.col("x"))
    draws = set_missing(frame, {"y": range(1500)}).bag.impute(n_imputations=8, seed=0)
    drawn_rows = draws.group_by("imputation").head(1500)
    expected_slope = np.polyfit(frame["x"][1500:], frame["y"][1500:], 1)[0]
    actual_slope = np.polyfit(drawn_rows["x"], drawn_rows["y"], 1)[0]
    assert actual_slope == pytest.approx(expected_slope, rel=0.15)


def test_single_imputation_recovers_a_sum_and_an_exact_lookup():
    frame = make_linear_table(400, 0).with_columns(product=pl.int_range(400) % 4)
    frame = frame.with_columns(total=pl.sum_horizontal("x", "y", "noise"))
    masked = set_missing(frame, {"total": range(50)})
    errors = masked.bag.impute(seed=0)["total"] - frame["total"]
    assert errors[:50].abs().median() < 0.08
    prices = frame.select("product", price=pl.lit(pl.Series([1.5, 99.0, 7.25, 20.0] * 100)))
    assert_frame_equal(set_missing(prices, {"price": range(50)}).bag.impute(seed=0), prices)


def test_rows_with_equal_features_draw_from_many_donors():
    frame = make_linear_table(600, 0).select("y", group=pl.col("noise") > 0)
    draws = set_missing(frame, {"y": range(200)}).bag.impute(n_imputations=1, seed=0)
    assert draws["y"][:200].n_unique() > 80


def test_table_is_ranked_once(penguins, monkeypatch):
    calls = []
    rank_table = imputation_chain.rank_table
    monkeypatch.setattr(
        imputation_chain, "rank_table", lambda *args: calls.append(1) or rank_table(*args)
    )
    penguins.bag.impute(seed=0)
    penguins.bag.impute(n_imputations=2, seed=0)
    assert len(calls) == 2


def test_nan_and_blank_strings_are_filled_and_infinities_are_kept():
    frame = pl.DataFrame({"group": [0, 1] * 20, "x": [1.0, 2.0] * 20, "label": ["a", "b"] * 20})
    frame[0, "x"], frame[1, "x"], frame[2, "label"] = np.nan, np.inf, " "
    actual = frame.bag.impute(seed=0)
    assert (actual["x"][:2].to_list(), actual["label"][2]) == ([1.0, np.inf], "a")
    assert np.isnan(frame[0, "x"])


def test_unlearnable_columns_keep_their_nulls_with_one_warning():
    frame = make_linear_table(50, 0).with_columns(
        empty=pl.lit(None, pl.Float64),
        untyped=None,
        constant=7,
        customer=pl.format("c{}", pl.int_range(50)),
        tags=pl.concat_list("x"),
    )
    masked = set_missing(frame, dict.fromkeys(["y", "constant", "customer", "tags"], MISSING_ROWS))
    with pytest.warns(UserWarning, match="'empty', 'untyped', 'customer', 'tags' keeps") as caught:
        actual = masked.bag.impute(seed=0)
    assert len(caught) == 1
    assert actual.null_count().row(0) == (0, 0, 0, 50, 50, 0, 2, 2)
    assert actual["constant"].to_list() == [7] * 50


@pytest.mark.parametrize(
    "frame", [pl.DataFrame({"x": [1, None, 3]}), pl.DataFrame({"x": [None], "y": [1.0]})]
)
def test_column_without_rows_or_predictors_is_unchanged(frame):
    with pytest.warns(UserWarning, match="'x' keeps its missing values"):
        assert_frame_equal(frame.bag.impute(), frame)
    with pytest.raises(pb.InputError, match="`fit_imputer` found no column"):
        frame.bag.fit_imputer()


def test_frames_with_no_rows_or_two_rows(penguins, imputer):
    empty = penguins.clear()
    for actual in (empty.bag.impute(), empty.lazy().bag.impute(imputer).collect()):
        assert_frame_equal(actual, empty)
    assert empty.bag.impute(n_imputations=2).columns == ["imputation", *empty.columns]
    frame = pl.DataFrame({"x": [1, None], "y": [None, "a"]})
    assert frame.bag.impute().rows() == [(1, "a")] * 2
    assert frame.bag.impute(n_imputations=1).rows() == [(0, 1, "a")] * 2


def test_columns_limits_the_filled_columns_and_features_the_predictors(penguins, imputer):
    for actual in (penguins.bag.impute(columns="sex"), penguins.bag.impute(imputer, columns="sex")):
        assert not actual["sex"].has_nulls()
        assert_frame_equal(actual.drop("sex"), penguins.drop("sex"))
    actual = penguins.bag.impute(features=pl.exclude("species"), seed=0)
    assert_frame_equal(actual.drop("species"), penguins.drop("species").bag.impute(seed=0))


def test_categorical_codes_are_not_averaged():
    frame = pl.DataFrame({"x": 1, "code": [100, 900, 900, None] * 10})
    assert frame.bag.impute(seed=0)["code"][3] not in (100, 900)
    assert frame.bag.impute(categorical="code", seed=0)["code"][3] == 900


def test_weekday_of_a_date_is_a_predictor():
    frame = pl.DataFrame({"day": pl.Series(range(200)).cast(pl.Date)})
    frame = frame.with_columns(is_weekend=pl.col("day").dt.weekday() > 5)
    actual = set_missing(frame, {"is_weekend": range(100, 130)}).bag.impute(seed=0)
    assert_frame_equal(actual, frame)


def test_imputer_accepts_unseen_categories_and_other_dtypes(penguins, imputer):
    rows = penguins.filter(species="Gentoo").head(3)
    rows = rows.with_columns(
        pl.col("species").cast(pl.Categorical),
        island=pl.lit("Atlantis"),
        body_mass_g=None,
        flipper_length_mm=pl.lit(None, pl.Float32),
    )
    query = rows.lazy().bag.impute(imputer)
    actual = query.collect()
    assert actual.schema == query.collect_schema() == rows.cast({"body_mass_g": pl.Int64}).schema
    assert actual["island"].to_list() == ["Atlantis"] * 3
    assert actual["body_mass_g"].is_between(4300, 6000).all()


@pytest.mark.parametrize(
    ("column", "message_pattern"),
    [
        (pl.lit(None, pl.Int8).alias("body_mass_g"), "Int8 of column 'body_mass_g' cannot"),
        (pl.lit(None, pl.Enum(["other"])).alias("sex"), "of column 'sex' cannot represent"),
        (pl.lit("heavy").alias("body_mass_g"), "is String, but the model was trained on Int64"),
    ],
)
def test_imputer_rejects_incompatible_columns(penguins, imputer, column, message_pattern):
    with pytest.raises(pb.InputError, match=message_pattern):
        penguins.with_columns(column).bag.impute(imputer)


def test_invalid_arguments_raise_input_error(penguins, imputer):
    bag = penguins.with_columns(imputation=0, tags=[1]).bag
    for call, message_pattern in [
        (lambda: bag.impute("sex"), "pass `columns=`"),
        (lambda: bag.impute(columns="size"), "lacks the `columns` column 'size'"),
        (lambda: bag.impute(columns="tags"), "'tags' has the unsupported dtype"),
        (lambda: bag.impute(categorical="tags"), "`categorical` must contain only"),
        (lambda: bag.impute(n_imputations=2), "'imputation' conflicts"),
        (lambda: penguins.bag.impute(n_imputations=0), "`n_imputations` must be from 1"),
        (lambda: bag.impute(imputer, n_imputations=2), "`n_imputations` applies only"),
        (lambda: bag.impute(imputer, columns="imputation"), "cannot fill the column 'imputation'"),
        (lambda: penguins.drop("sex").bag.impute(imputer), "lacks the model's column 'sex'"),
        (lambda: pb.Bag(np.zeros((2, 7))).impute(imputer), "trained on a table"),
    ]:
        with pytest.raises(pb.InputError, match=message_pattern):
            call()
