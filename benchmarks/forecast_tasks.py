"""Forecasting tasks, in a half that selected the defaults and a half that is only reported.

A real table is split by time: its later origins are held out. The held-out generated panels have
other seeds, and two of them have a frequency and a process that the selection half lacks.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date, datetime
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl


@dataclass(frozen=True)
class ForecastTask:
    """`frame` has the columns `series`, `time` and `y`, and the covariates in `future`."""

    name: str
    frame: pl.DataFrame
    frequency: str
    horizon: int
    origin_count: int
    future: tuple[str, ...] = ()

    @property
    def times(self) -> pl.Series:
        times = self.frame["time"]
        build_range = pl.date_range if times.dtype == pl.Date else pl.datetime_range
        return build_range(times.min(), times.max(), self.frequency, eager=True)

    @property
    def origins(self) -> pl.Series:
        """The origins of `origin_count` consecutive horizons that end with the table."""
        return self.times[-1 - self.horizon * self.origin_count : -1 : self.horizon]


def build_panel(
    frequency: str, values: np.ndarray, start: date = date(2020, 1, 1), **covariates: np.ndarray
) -> pl.DataFrame:
    """Return the long form of `values` and `covariates`, which have one row per series."""
    series_count, time_count = values.shape
    unit_count, unit = int(frequency[0]), frequency[1:]
    times = pl.select(
        pl.lit(start).dt.offset_by(pl.format("{}" + unit, pl.int_range(time_count) * unit_count))
    ).to_series()
    return pl.DataFrame(
        {
            "series": np.repeat(np.arange(series_count), time_count),
            "time": times.gather(np.tile(np.arange(time_count), series_count)),
            "y": values.ravel().astype(np.float64),
        }
        | {name: array.ravel() for name, array in covariates.items()}
    )


def draw_cycles(rng: np.random.Generator, shape: tuple[int, int], period: int) -> np.ndarray:
    """Return a periodic pattern per series, of which half the variance is shared."""
    patterns = (rng.normal(size=period) + rng.normal(size=(shape[0], period))) / np.sqrt(2)
    return patterns[:, np.arange(shape[1]) % period]


def draw_waves(rng: np.random.Generator, shape: tuple[int, int], period: float) -> np.ndarray:
    phases = rng.uniform(0, 2 * np.pi) + rng.normal(0, 0.7, (shape[0], 1))
    return np.sin(2 * np.pi * np.arange(shape[1]) / period + phases)


def draw_autoregression(
    rng: np.random.Generator, shape: tuple[int, int], coefficient: float
) -> np.ndarray:
    from scipy.signal import lfilter

    return lfilter([1], [1, -coefficient], rng.normal(size=shape))


def make_trends(seed: int, shape: tuple[int, int] = (30, 600)) -> pl.DataFrame:
    rng = np.random.default_rng(seed)
    levels = 100 + rng.uniform(-0.1, 0.5, (shape[0], 1)) * np.arange(shape[1])
    noise = 3 * draw_autoregression(rng, shape, 0.4)
    return build_panel("1d", levels * (1 + 0.08 * draw_cycles(rng, shape, 7)) + noise)


def make_intermittent_counts(seed: int, shape: tuple[int, int] = (60, 500)) -> pl.DataFrame:
    rng = np.random.default_rng(seed)
    log_rates = rng.uniform(np.log(0.15), np.log(3), (shape[0], 1))
    log_rates = log_rates + 0.3 * draw_cycles(rng, shape, 7)
    log_rates += 0.04 * draw_autoregression(rng, shape, 0.99)
    return build_panel("1d", rng.poisson(np.exp(log_rates) * rng.gamma(4, 1 / 4, shape)))


def make_scaled_sales(seed: int, shape: tuple[int, int] = (40, 900)) -> pl.DataFrame:
    """Generate sales with 100-fold scales, promotions, a yearly cycle and late starts."""
    rng = np.random.default_rng(seed)
    promotions = (rng.random(shape) < 0.08).astype(np.int64)
    log_rates = np.log(np.geomspace(10, 1000, shape[0]))[:, None] + 0.4 * promotions
    log_rates += 0.2 * draw_cycles(rng, shape, 7) + 0.25 * draw_waves(rng, shape, 365.25)
    log_rates += 0.02 * draw_autoregression(rng, shape, 0.97) + 0.08 * rng.normal(size=shape)
    first_indices = rng.integers(0, shape[1] * 2 // 3, shape[0]) * (rng.random(shape[0]) < 0.3)
    has_started = np.arange(shape[1]) >= first_indices[:, None]
    panel = build_panel("1d", rng.poisson(np.exp(log_rates)), promotion=promotions)
    return panel.filter(has_started.ravel())


def make_hourly_loads(seed: int, shape: tuple[int, int] = (8, 1500)) -> pl.DataFrame:
    rng = np.random.default_rng(seed)
    is_weekend = np.arange(shape[1]) // 24 % 7 >= 5
    values = (10 - 5 * is_weekend) * draw_waves(rng, shape, 24) - 4 * is_weekend
    values += draw_autoregression(rng, shape, 0.95) + rng.normal(size=shape)
    return build_panel("1h", values * rng.uniform(1, 5, (shape[0], 1)), datetime(2024, 1, 1))


def make_quarterly_growth(seed: int, shape: tuple[int, int] = (50, 60)) -> pl.DataFrame:
    rng = np.random.default_rng(seed)
    growth = rng.normal(0.01, 0.01, (shape[0], 1)) + 0.015 * draw_autoregression(rng, shape, 0.3)
    log_values = growth.cumsum(axis=1) + 0.05 * draw_cycles(rng, shape, 4)
    return build_panel("3mo", 100 * np.exp(log_values + 0.01 * rng.normal(size=shape)))


def make_monthly_growth(seed: int, shape: tuple[int, int] = (40, 144)) -> pl.DataFrame:
    rng = np.random.default_rng(seed)
    log_values = rng.normal(0.005, 0.004, (shape[0], 1)) * np.arange(shape[1])
    log_values += 0.15 * draw_waves(rng, shape, 12) + 0.03 * draw_autoregression(rng, shape, 0.7)
    return build_panel("1mo", np.exp(log_values + rng.uniform(2, 6, (shape[0], 1))))


def make_random_walks(seed: int, shape: tuple[int, int] = (40, 300)) -> pl.DataFrame:
    rng = np.random.default_rng(seed)
    increments = rng.standard_t(5, shape) * np.geomspace(1, 100, shape[0])[:, None]
    return build_panel("1w", increments.cumsum(axis=1))


def make_shared_shocks(seed: int, shape: tuple[int, int] = (4, 330)) -> pl.DataFrame:
    """Generate a few series whose seasonal patterns differ in size, and whose outages coincide."""
    rng = np.random.default_rng(seed)
    times = (1, shape[1])
    outages = rng.exponential(0.15, times) * (rng.random(times) < 0.04)
    log_values = np.geomspace(0.02, 0.2, shape[0])[:, None] * draw_cycles(rng, shape, 7)
    log_values -= outages + 0.5 * np.roll(outages, 1) + 0.01 * draw_autoregression(rng, times, 0.5)
    log_values += 0.005 * draw_autoregression(rng, shape, 0.98) + 0.01 * rng.normal(size=shape)
    return build_panel("1d", np.exp(log_values + np.linspace(5, 6, shape[0])[:, None]))


def make_shared_regimes(seed: int, shape: tuple[int, int] = (16, 220)) -> pl.DataFrame:
    """Generate weekly counts that share level shifts and a changing volatility."""
    rng = np.random.default_rng(seed)
    times = (1, shape[1])
    shifts = (rng.normal(0, 0.2, times) * (rng.random(times) < 0.04)).cumsum(axis=1)
    volatilities = 0.05 * np.exp(0.1 * draw_autoregression(rng, times, 0.95))
    log_rates = np.log(np.geomspace(100, 10_000, shape[0]))[:, None]
    log_rates = log_rates + rng.uniform(0, 2, (shape[0], 1)) * shifts
    log_rates += 0.1 * draw_waves(rng, shape, 52)
    log_rates += volatilities * draw_autoregression(rng, shape, 0.7)
    return build_panel("1w", rng.poisson(np.exp(log_rates)))


def iter_replicated_tasks(is_held_out: bool) -> Iterator[list[ForecastTask]]:
    """Yield independent panels of each process whose errors are strongly correlated."""
    processes = {
        "shared outages": (make_shared_shocks, "1d", 12),
        "shared level shifts": (make_shared_regimes, "1w", 8),
        "one random walk": (partial(make_random_walks, shape=(1, 220)), "1w", 20),
    }
    seeds = range(100 * is_held_out + 10, 100 * is_held_out + 40)
    for name, (make_panel, frequency, horizon) in processes.items():
        yield [ForecastTask(name, make_panel(seed), frequency, horizon, 3) for seed in seeds]


def read_real_tasks(directory: Path) -> Iterator[ForecastTask]:
    airline = pl.read_parquet(directory / "airline.parquet").select(
        series=pl.concat_str("Airports", "Class", separator=" "), time="Week", y="Passengers"
    )
    yield ForecastTask("airline", airline, "1w", 8, 8)
    demand = pl.read_parquet(directory / "demand.parquet").select("time", series=0, y="demand")
    yield ForecastTask("demand", demand, "30m", 96, 10)
    flights = pl.read_parquet(directory / "flights.parquet")
    counts = flights.group_by(series="origin", time="date").agg(y=pl.len().cast(pl.Float64))
    yield ForecastTask("flights", counts.sort("series", "time"), "1d", 12, 9)


def iter_forecast_tasks(directory: Path | None, is_held_out: bool) -> Iterator[ForecastTask]:
    for task in read_real_tasks(directory) if directory else ():
        frame = task.frame if is_held_out else task.frame.filter(pl.col("time") <= task.origins[0])
        yield ForecastTask(task.name, frame, task.frequency, task.horizon, task.origin_count)
    seed = 100 * is_held_out
    yield ForecastTask("trends", make_trends(seed), "1d", 28, 4)
    yield ForecastTask("intermittent counts", make_intermittent_counts(seed + 1), "1d", 28, 4)
    yield ForecastTask("100-fold scales", make_scaled_sales(seed + 2), "1d", 28, 4, ("promotion",))
    if is_held_out:
        yield ForecastTask("monthly growth", make_monthly_growth(seed + 3), "1mo", 12, 4)
        yield ForecastTask("random walks", make_random_walks(seed + 4), "1w", 12, 6)
    else:
        yield ForecastTask("hourly loads", make_hourly_loads(seed + 3), "1h", 48, 6)
        yield ForecastTask("quarterly growth", make_quarterly_growth(seed + 4), "3mo", 4, 5)
