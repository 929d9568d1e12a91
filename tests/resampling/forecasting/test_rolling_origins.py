"""`backtest(horizon=)` equals `forecast`, and neither reads past its origin."""

from datetime import date, timedelta

import joblib
import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_bag as pb
from tests.resampling.forecasting.panels import SMALL_FOREST, fit_zero_model, make_sales

SALES = make_sales()
ORIGIN = date(2024, 4, 9)
OPTIONS = {"time": "day", "series": "shop", "horizon": 10, "learner": SMALL_FOREST, "seed": 0}
RESULT_NAMES = ["shop", "day", "step", "prediction", "lower", "upper", "baseline"]


def run_backtest(frame, **options):
    defaults = {"start": ORIGIN + timedelta(1), "future": "promotion", "interval": 0.8}
    return frame.bag.backtest("sold", **(OPTIONS | defaults | options))


def select_origin(forecasts, origin=ORIGIN):
    return forecasts.filter(origin=origin).select(RESULT_NAMES).sort("shop", "day")


@pytest.fixture(scope="module")
def forecasts():
    return run_backtest(SALES)


def replace_after_origin(frame, **columns):
    is_later = pl.col("day") > ORIGIN
    return frame.with_columns(
        pl.when(is_later).then(value).otherwise(name).alias(name) for name, value in columns.items()
    )


def test_changes_after_origin_change_no_forecast_from_it(forecasts):
    modified = replace_after_origin(
        SALES,
        sold=-1000 * pl.col("sold").fill_null(1),
        visitors=pl.col("sold") * 1.0,
        weather=pl.lit("snow"),
        region=pl.col("weather"),
        size=None,
    )
    new_shop = modified.filter(pl.col("day") > ORIGIN, shop="a").with_columns(shop=pl.lit("aa"))
    actual = run_backtest(pl.concat([new_shop, modified]))
    assert select_origin(actual).filter(shop="aa")["prediction"].is_null().all()
    assert_frame_equal(
        select_origin(actual).filter(pl.col("shop") != "aa"),
        select_origin(forecasts),
        check_exact=True,
    )
    next_origin = ORIGIN + timedelta(10)
    assert select_origin(actual, next_origin)["prediction"].median() < 0


def test_only_known_covariates_are_read_after_origin(forecasts):
    actual = run_backtest(replace_after_origin(SALES, promotion=pl.lit(True)))
    assert select_origin(actual)["prediction"].sum() > select_origin(forecasts)["prediction"].sum()


@pytest.mark.parametrize("window", [None, "60d"])
def test_backtest_equals_forecast_on_rows_up_to_origin(window):
    forecasts = run_backtest(SALES, window=window)
    assert forecasts["origin"].unique().sort().to_list() == [ORIGIN, ORIGIN + timedelta(10)]
    all_rows = SALES.select("shop").unique().join(SALES.select("day").unique(), how="cross")
    future = all_rows.join(SALES.select("shop", "day", "promotion"), ["shop", "day"], how="left")
    for origin in forecasts["origin"].unique():
        first_day = origin - timedelta(59 if window else 999)
        history = SALES.filter(pl.col("day").is_between(first_day, origin))
        expected = history.bag.forecast(
            "sold", future=future.fill_null(False), interval=0.8, **OPTIONS
        ).join(SALES, ["shop", "day"], how="semi")
        assert_frame_equal(
            select_origin(forecasts, origin), expected.sort("shop", "day"), check_exact=True
        )


def test_backtest_keeps_input_rows_in_order(forecasts):
    assert_frame_equal(forecasts.select(SALES.columns), SALES.filter(pl.col("day") > ORIGIN))
    assert forecasts["step"].equals((forecasts["day"] - forecasts["origin"]).dt.total_days())
    assert forecasts["trained_until"].equals(forecasts["origin"])


def test_lazy_backtest_with_prefix_equals_eager(forecasts):
    query = run_backtest(SALES.lazy(), prefix="f_")
    actual = query.collect()
    assert actual.schema == query.collect_schema()
    assert_frame_equal(actual.rename(lambda name: name.removeprefix("f_")), forecasts)


def test_backtest_on_joblib_backend_equals_serial(forecasts):
    with joblib.parallel_config(backend="threading", n_jobs=2):
        assert_frame_equal(run_backtest(SALES), forecasts, check_exact=True)


def test_overlapping_horizons_repeat_rows():
    frame = pl.DataFrame({"t": range(20), "y": np.arange(20.0)})
    forecasts = frame.bag.backtest("y", time="t", horizon=3, every=2, start=16, lags=[1])
    assert forecasts.select("t", "origin", "step", "baseline").rows() == [
        (16, 15, 1, 15),
        (17, 15, 2, 15),
        (18, 15, 3, 15),
        (18, 17, 1, 17),
        (19, 17, 2, 17),
    ]


@pytest.mark.parametrize(
    ("times", "horizon"),
    [
        (SALES["day"].unique().sort(), "1mo"),
        (pl.date_range(date(2020, 1, 1), date(2023, 1, 1), "1mo", eager=True).dt.month_end(), "1q"),
        (pl.Series(np.arange(60) * 0.1), 7),
    ],
    ids=["days", "month_ends", "floats"],
)
def test_default_origins_test_each_row_once(times, horizon):
    frame = pl.DataFrame({"t": times, "y": np.sin(np.arange(len(times)))})
    forecasts = frame.bag.backtest(
        "y", time="t", horizon=horizon, start=times[31], learner=fit_zero_model
    )
    assert forecasts.drop_nulls()["t"].to_list() == times[31:].to_list()


def test_horizon_without_rows_is_skipped():
    frame = pl.DataFrame({"t": [*range(20), 30, 31], "y": np.sin(np.arange(22))})
    forecasts = frame.bag.backtest("y", time="t", horizon=4, start=16, learner=fit_zero_model)
    assert forecasts["t"].to_list() == [16, 17, 18, 19]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gap": "1d"}, "`gap` cannot be combined with `horizon`"),
        ({"by": "region"}, "`by` cannot be combined.*`series=`"),
        ({"weights": "size"}, "`weights` cannot be combined"),
        ({"horizon": None, "every": "1w"}, "`series` requires `horizon`"),
        ({"horizon": None, "series": None, "future": None}, "requires `every`, `horizon` or both"),
        ({"future": SALES}, "`future` must name the columns"),
        ({"future": "sold"}, "'sold', which is not a covariate"),
        ({"window": "1d"}, "fewer than two earlier times"),
        ({"start": date(2025, 1, 1)}, "leaves no rows to test"),
    ],
)
def test_backtest_rejects_invalid_options(options, message):
    with pytest.raises(pb.InputError, match=message):
        run_backtest(SALES, **options)


def test_lag_shorter_than_horizon_is_rejected_as_known_covariate():
    frame = pl.DataFrame({"t": range(100), "y": np.random.default_rng(0).normal(size=100)})
    frame = frame.with_columns(earlier=pl.col("y").shift(4))
    options = {"time": "t", "future": "earlier", "start": 96, "learner": fit_zero_model}
    assert frame.bag.backtest("y", horizon=4, **options).height == 4
    with pytest.raises(pb.InputError, match="'earlier' is the response at a lag of 4 steps"):
        frame.bag.backtest("y", horizon=5, **options)
