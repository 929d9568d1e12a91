"""Future times and seasonal lags, against the standard library's calendar arithmetic."""

from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
import pytest

import polars_bag as pb
from tests.resampling.forecasting.panels import build_long_frame, fit_zero_model

LONDON = ZoneInfo("Europe/London")
DAYS = [date(2024, 1, 1) + timedelta(index) for index in range(61)]  # to Friday 1 March
MONTH_STARTS = [date(2020 + index // 12, index % 12 + 1, 1) for index in range(39)]


def run_forecast(times, horizon, responses=None, **options):
    responses = np.arange(len(times)) if responses is None else responses
    frame = pl.DataFrame({"t": times, "y": responses})
    return frame.bag.forecast("y", time="t", horizon=horizon, learner=fit_zero_model, **options)


def list_hours(start, count):
    utc_start = start.replace(tzinfo=UTC)
    return [(utc_start + timedelta(hours=index)).astimezone(LONDON) for index in range(count)]


@pytest.mark.parametrize(
    ("times", "horizon", "expected"),
    [
        (DAYS, timedelta(2), [date(2024, 3, 2), date(2024, 3, 3)]),
        (DAYS[::7], "2w", [date(2024, 3, 4), date(2024, 3, 11)]),
        ([day for day in DAYS if day.weekday() < 5], 2, [date(2024, 3, 4), date(2024, 3, 5)]),
        (DAYS[:5] + DAYS[6:12], 2, [date(2024, 1, 13), date(2024, 1, 14)]),
        (MONTH_STARTS, "2mo", [date(2023, 4, 1), date(2023, 5, 1)]),
        (
            [day - timedelta(1) for day in MONTH_STARTS],
            "2mo",
            [date(2023, 3, 31), date(2023, 4, 30)],
        ),
        (MONTH_STARTS[::3], 1, [date(2023, 4, 1)]),
        (MONTH_STARTS[::12], "2y", [date(2024, 1, 1), date(2025, 1, 1)]),
        ([3, 8, 18, 23], 2, [28, 33]),
        ([0.25, 0.5, 1.0, 1.25], 1, [1.5]),
    ],
    ids=[
        "days",
        "weeks",
        "business_days",
        "one_gap",
        "months",
        "month_ends",
        "quarters",
        "years",
        "integers",
        "floats",
    ],
)
def test_future_times_continue_frequency(times, horizon, expected):
    forecasts = run_forecast(times, horizon)
    assert forecasts["t"].to_list() == expected
    assert forecasts["step"].to_list() == list(range(1, len(expected) + 1))


def test_yearly_nanosecond_times_do_not_overflow():
    years = pl.Series([datetime(year, 1, 1) for year in range(2000, 2025)], dtype=pl.Datetime("ns"))
    assert run_forecast(years[:-2], "2y")["t"].equals(years[-2:])


def test_future_times_skip_closed_hours():
    hours = [
        hour
        for hour in list_hours(datetime(2024, 3, 11), 24 * 23)
        if hour.weekday() < 5 and 9 <= hour.hour < 17
    ]
    forecasts = run_forecast(hours[:-16], 16)  # from a Friday, over a clock change
    assert forecasts["t"].to_list() == hours[-16:]
    assert forecasts["baseline"].to_list() == list(range(len(hours) - 56, len(hours) - 40))


@pytest.mark.parametrize(
    ("start", "hour_count"), [(datetime(2024, 3, 17), 23), (datetime(2024, 10, 12, 23), 25)]
)
def test_hourly_lags_follow_local_clock_across_clock_change(start, hour_count):
    hours = list_hours(start, 24 * 14 + hour_count)
    history = hours[: 24 * 14]
    forecasts = run_forecast(history, "1d", [100 * hour.day + hour.hour for hour in history])
    expected_hours = hours[24 * 14 :]
    assert forecasts["t"].dt.epoch("s").to_list() == [hour.timestamp() for hour in expected_hours]
    expected_baselines = [100 * (hour.day - 7) + hour.hour for hour in expected_hours]
    assert forecasts["baseline"].to_list() == expected_baselines


@pytest.mark.parametrize("history_length", [20, 40])
def test_daily_times_keep_local_time_across_clock_change(history_length):
    midnights = [datetime(2024, 3, 1, tzinfo=LONDON) + timedelta(index) for index in range(60)]
    forecasts = run_forecast(midnights[:history_length], 60 - history_length)
    assert forecasts["t"].to_list() == midnights[history_length:]


@pytest.mark.parametrize("period", [5, 12, 24])
def test_season_of_numeric_times_is_detected(period):
    rng = np.random.default_rng(0)
    values = np.tile(rng.normal(size=(3, period)), 10) + rng.normal(0, 0.2, (3, 10 * period))
    forecasts = build_long_frame(values).bag.forecast(
        "y", time="t", series="id", horizon=period, learner=fit_zero_model
    )
    assert forecasts["baseline"].to_list() == values[:, -period:].ravel().tolist()


def test_random_walk_has_no_season():
    values = np.random.default_rng(0).normal(size=300).cumsum()
    assert run_forecast(range(300), 5, values)["baseline"].to_list() == [values[-1]] * 5


@pytest.mark.parametrize(
    ("times", "horizon", "message"),
    [
        ([*DAYS[::7], DAYS[10]], 1, "irregular frequency.*7 days apart, but 2024-01-11 is not"),
        ([0.0, 1.0, 2.0, 3.0, 4.3], 1, "irregular frequency.*4.3 is not"),
        ([1, 2, 2, 3], 1, "repeated value 2;.*`series=`"),
        ([1], 1, "two or more times"),
        ([1, None, 3], 1, "`time` is missing in 1 rows"),
        (["a", "b"], 1, "`time` must be Date, Datetime or numeric"),
        ([0, 1, 2, 10**12], 1, "check `time` for outliers"),
        (pl.Series([253, 254], dtype=pl.UInt8), 2, "256 does not fit in UInt8"),
        (MONTH_STARTS, "12m", "shorter than one step"),
        (DAYS, 0, "`horizon` must be from 1"),
        (DAYS, "soon", "`horizon` must be a positive duration"),
        ([1, 2, 3], "1d", "`horizon` must be an integer"),
    ],
)
def test_invalid_times_and_horizons_raise_input_error(times, horizon, message):
    with pytest.raises(pb.InputError, match=message):
        run_forecast(times, horizon)


@pytest.mark.parametrize("date_format", ["%Y%m%d", "%Y%m", "%G%V"])
def test_integers_that_encode_dates_are_rejected(date_format):
    days = pl.date_range(date(2023, 1, 1), date(2024, 12, 31), eager=True)
    frame = pl.DataFrame({"t": days.dt.strftime(date_format).cast(int).unique(), "y": 1.0})
    with pytest.raises(pb.InputError, match="integers that encode dates"):
        frame.bag.forecast("y", time="t", horizon=1)
    counters = frame.with_columns(t=pl.col("t").min() + pl.int_range(pl.len()))
    assert counters.bag.forecast("y", time="t", horizon=1)["t"][0] == counters["t"].max() + 1


def test_panel_size_depends_on_lengths_of_series_and_not_on_their_starts():
    # A matrix of series by time would have over 2**32 cells.
    times = 50 * np.arange(10_000)[:, None] + np.arange(3)
    frame = pl.DataFrame({"id": times.ravel() // 50, "t": times.ravel()}).with_columns(y="id")
    forecasts = frame.bag.forecast("y", time="t", series="id", horizon=1, lags=[2])
    assert forecasts["baseline"].to_list() == list(range(10_000))
