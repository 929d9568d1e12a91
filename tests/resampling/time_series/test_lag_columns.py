"""`backtest` warns about a lag of the response that is shorter than its period."""

import warnings
from datetime import date

import numpy as np
import polars as pl
import pytest

KEYS = ["shop", "item"]
SOLD, DAY = pl.col("sold"), pl.col("day")


def make_sales(rate=5.0, gap_rate=0.05):
    rng = np.random.default_rng(0)
    days = pl.date_range(date(2024, 1, 1), date(2024, 8, 31), eager=True).to_frame("day")
    keys = pl.DataFrame({"shop": list("aabbcc"), "item": [1, 2] * 3})
    frame = days.join(keys, how="cross", maintain_order="left_right")
    frame = frame.with_columns(
        visits=rng.poisson(rate, frame.height), sold=rng.poisson(rate, frame.height)
    )
    return frame.filter(rng.random(frame.height) >= gap_rate)


def add_row_lag(frame, lag):
    return frame.with_columns(earlier=SOLD.shift(lag).over(KEYS))


def add_time_lag(frame, duration):
    lagged_rows = frame.select(*KEYS, DAY.dt.offset_by(duration), earlier=SOLD)
    return frame.join(lagged_rows, [*KEYS, "day"], how="left")


def collect_warnings(frame, **options):
    def fit_first_response(train):
        return lambda test: train["sold"].gather([0] * test.height)

    options = {"time": "day", "every": "28d", "learner": fit_first_response} | options
    options["task"] = "regression" if frame["sold"].dtype.is_numeric() else None
    with warnings.catch_warnings(record=True, action="always") as records:
        frame.sample(fraction=1, shuffle=True, seed=0).bag.backtest("sold", **options)
    return [str(record.message) for record in records if "lag" in str(record.message)]


SALES = make_sales()
BUSINESS_DAYS = make_sales(gap_rate=0).filter(DAY.dt.weekday() < 6, DAY.dt.ordinal_day() % 45 > 0)


@pytest.mark.parametrize(
    ("frame", "expected"),
    [
        (add_row_lag(SALES, 1), "1 step (1 day)"),
        (add_row_lag(SALES, 7).drop_nulls(), "7 steps (7 days)"),
        (add_row_lag(SALES, 2).fill_null(0).filter(pl.col("visits") > 2), "2 steps (2 days)"),
        (add_time_lag(SALES, "7d").cast({"earlier": pl.Float32}), "7 steps (7 days)"),
        (add_time_lag(BUSINESS_DAYS, "7d"), "5 steps (7 days)"),
        (add_row_lag(make_sales(0.03), 3), "3 steps (3 days)"),
        (add_row_lag(SALES.with_columns((SOLD > 5).cast(pl.String)), 1), "1 step (1 day)"),
    ],
    ids=["rows", "dropped", "filtered", "times", "holidays", "intermittent", "classes"],
)
def test_warning_names_column_lag_and_series(frame, expected):
    (message,) = collect_warnings(frame)
    assert f"'earlier' is the response at a lag of {expected}" in message
    assert "`horizon=` and `series=['shop', 'item']`" in message


def test_one_warning_names_all_short_lags_of_single_series():
    frame = pl.DataFrame({"day": range(200), "sold": np.random.default_rng(0).normal(size=200)})
    frame = frame.with_columns(SOLD.shift(lag).alias(f"lag_{lag}") for lag in (10, 9, 2))
    (message,) = collect_warnings(frame, every=10)
    assert "'lag_2' is the response at a lag of 2 steps, " in message
    assert "'lag_9'" in message
    assert "lag_10" not in message


@pytest.mark.parametrize(
    ("lag", "options", "expected_count"),
    [
        (27, {}, 1),
        (28, {}, 0),
        (28, {"gap": "1d"}, 1),
        (1, {"every": "1d", "start": date(2024, 8, 25)}, 0),
        (1, {"features": ["visits"]}, 0),
        (1, {"features": ["earlier"], "by": "shop"}, 1),
    ],
)
def test_warning_requires_feature_from_after_training_window(lag, options, expected_count):
    frame = add_row_lag(make_sales(gap_rate=0), lag)
    assert len(collect_warnings(frame, **options)) == expected_count


def test_columns_that_resemble_short_lags_give_no_warning():
    # The response changes every 30 days, so that it nearly equals itself at every short lag.
    frame = SALES.with_columns(SOLD.first().over(*KEYS, DAY.dt.month()))
    frame = add_row_lag(frame, 28).with_columns(first=SOLD.first().over(KEYS), zero=0)
    assert collect_warnings(frame) == []
    assert collect_warnings(make_sales(0.03)) == []
