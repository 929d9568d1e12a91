"""Forecast intervals, against processes whose distributions are known."""

import numpy as np
import polars as pl
import pytest
from scipy import stats

from tests.resampling.forecasting.panels import SMALL_FOREST, RecordingLearner, build_long_frame

SERIES_COUNT, HORIZON = 80, 12
SCALES = np.geomspace(1, 100, SERIES_COUNT)[:, None]


def forecast_bounds(values, **options):
    forecasts = build_long_frame(values).bag.forecast(
        "y", time="t", series="id", horizon=HORIZON, interval=0.9, seed=0, **options
    )
    return (forecasts[name].to_numpy().reshape(-1, HORIZON) for name in ("lower", "upper"))


def assert_coverage_in_quarters_and_quartiles(coverages):
    assert coverages.reshape(-1, 4, HORIZON // 4).mean(axis=(0, 2)) == pytest.approx(0.9, abs=0.04)
    assert coverages.reshape(4, -1).mean(axis=1) == pytest.approx(0.9, abs=0.04)


def test_random_walk_intervals_widen_with_step_and_scale_with_series():
    values = SCALES * np.random.default_rng(0).normal(size=(SERIES_COUNT, 200)).cumsum(axis=1)
    lower, upper = forecast_bounds(values, learner=SMALL_FOREST)
    distribution = stats.norm(values[:, -1:], SCALES * np.sqrt(np.arange(1, HORIZON + 1)))
    assert_coverage_in_quarters_and_quartiles(distribution.cdf(upper) - distribution.cdf(lower))
    assert (np.diff(((upper - lower) / SCALES).mean(axis=0)) > 0).all()
    assert lower.min() < 0


def test_count_intervals_cover_and_are_nonnegative():
    rates = 0.5 * SCALES
    values = np.random.default_rng(0).poisson(rates, (SERIES_COUNT, 200))
    lower, upper = forecast_bounds(values, learner=SMALL_FOREST)
    distribution = stats.poisson(rates)
    assert_coverage_in_quarters_and_quartiles(
        distribution.cdf(upper) - distribution.cdf(np.ceil(lower) - 1)
    )
    assert (lower[:5] == 0).all()
    assert lower.min() == 0


def test_series_that_ended_early_has_wider_interval():
    values = np.random.default_rng(0).normal(size=(20, 200)).cumsum(axis=1)
    values[0] = np.append(values[1, 30:], [np.nan] * 30)
    lower, upper = forecast_bounds(values, learner=SMALL_FOREST)
    assert upper[0, 0] - lower[0, 0] > 3 * (upper[1, 0] - lower[1, 0])


def test_steps_beyond_half_the_history_get_null_bounds():
    values = np.random.default_rng(0).normal(size=(30, 16))
    with pytest.warns(UserWarning, match="120 forecasts have null bounds"):
        lower, _ = forecast_bounds(values, learner=SMALL_FOREST)
    assert np.isnan(lower).tolist() == [[False] * 8 + [True] * 4] * 30


def test_too_few_residuals_give_null_bounds():
    frame = pl.DataFrame({"t": range(8), "y": np.sin(np.arange(8))})
    with pytest.warns(UserWarning, match="1 forecasts have null bounds"):
        forecasts = frame.bag.forecast("y", time="t", horizon=1, interval=0.9)
    assert forecasts.null_count().row(0) == (0, 0, 0, 1, 1, 0)


@pytest.mark.parametrize("slope", [0, 2])
def test_noiseless_series_has_interval_of_no_width(slope):
    lower, upper = forecast_bounds(slope * np.arange(200.0)[None], lags=[], learner=None)
    expected = slope * np.arange(200, 200 + HORIZON)
    assert lower[0] == pytest.approx(expected, abs=0.5)
    assert upper[0] == pytest.approx(expected, abs=0.5)


def test_calibration_folds_span_the_history_and_share_no_changes():
    times = np.arange(192)
    frame = pl.DataFrame({"t": times, "y": np.random.default_rng(0).normal(size=192), "tag": times})
    learner = RecordingLearner()
    frame.bag.forecast("y", time="t", horizon=HORIZON, interval=0.9, learner=learner, seed=0)

    def list_spanned_times(cases):
        first_times = pl.col("tag_at_origin") + 1
        ranges = cases.select(pl.int_ranges(first_times, first_times + pl.col("step").cast(int)))
        return {time for times in ranges.to_series().to_list() for time in times}

    train_times = [list_spanned_times(cases) for cases in learner.train_frames[1:]]
    test_times = [list_spanned_times(cases) for cases in learner.test_frames[1:]]
    assert all(map(set.isdisjoint, train_times, test_times))
    assert set.union(*test_times) >= set(times[5:])
