"""Accuracy, interval coverage, time and memory of `forecast`, against naive and mlforecast.

Except for coverage, it needs `pip install mlforecast lightgbm`, which requires pandas 2.
"""

import time
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

import polars_bag as pb
from benchmarks.forecast_baselines import (
    build_mlforecast,
    predict_seasonal_naive,
    predict_with_mlforecast,
)
from benchmarks.forecast_tasks import (
    ForecastTask,
    build_panel,
    draw_cycles,
    iter_forecast_tasks,
    iter_replicated_tasks,
)
from benchmarks.harness import (
    N_THREADS,
    compute_geometric_mean,
    print_header,
    print_row,
    read_rss_megabytes,
    run_benchmarks,
    run_in_subprocess,
)

LARGE_PANEL_SHAPE = (10_000, 1_028)  # with the horizon
LARGE_PANEL_HORIZON = 28


def run_backtest(task: ForecastTask, start: Any, **options: Any) -> pl.DataFrame:
    return pb.Bag(task.frame).backtest(
        "y",
        time="time",
        series="series",
        horizon=task.horizon,
        future=task.future,
        start=start,
        seed=0,
        **options,
    )


def measure_errors(task: ForecastTask) -> list[float]:
    """Return the MAE of ours, seasonal naive, and mlforecast without and with scaling."""
    forecasts = run_backtest(task, task.times[-task.horizon * task.origin_count])
    forecasts = forecasts.select("series", "time", "y", "prediction").drop_nulls()
    with warnings.catch_warnings(action="ignore"):
        references = [predict_with_mlforecast(task, is_scaled) for is_scaled in (False, True)]
    for index, reference in enumerate([predict_seasonal_naive(task), *references]):
        forecasts = forecasts.join(reference, on=["series", "time"], suffix=f"_{index}")
    return list(forecasts.select((pl.col("^prediction.*$") - pl.col("y")).abs().mean()).row(0))


def print_accuracy(directory: Path | None, is_held_out: bool) -> None:
    print_header("Task", "MAE", "/ naive", "/ mlforecast", "/ scaled mlforecast", "/ the better")
    all_ratios = []
    for task in iter_forecast_tasks(directory, is_held_out):
        error, *reference_errors = measure_errors(task)
        all_ratios.append(error / np.array([*reference_errors, min(reference_errors[1:])]))
        print_row(task.name, error, *(f"{ratio:.2f}" for ratio in all_ratios[-1]))
    means = map(compute_geometric_mean, np.transpose(all_ratios))
    print_row("geometric mean", "", *(f"{mean:.2f}" for mean in means))


def measure_coverage(task: ForecastTask, stagger_count: int) -> pl.DataFrame:
    """Return the tested rows, with `is_covered`, `quarter` of the horizon and size `quartile`.

    There are `stagger_count` origins per horizon. With four, each time falls in every quarter, so
    that one shock does not decide the coverage of one quarter.
    """
    first_index = -task.horizon * task.origin_count
    starts = task.times[first_index + np.arange(stagger_count) * task.horizon // stagger_count]
    forecasts = pl.concat(run_backtest(task, start, interval=0.9) for start in starts)
    sizes = task.frame.group_by("series").agg(size=pl.col("y").abs().mean())
    quartiles = sizes.select(
        "series", quartile=(pl.col("size").rank("ordinal") - 1) * 4 // pl.len()
    )
    return forecasts.join(quartiles, on="series").with_columns(
        is_covered=pl.col("y").is_between("lower", "upper"),
        quarter=(pl.col("step") - 1) * 4 // task.horizon,
        origin_period=(pl.col("origin").rank("dense") - 1) // stagger_count,
        target_period=(pl.col("time").rank("dense") - 1) // task.horizon,
    )


def format_coverage(forecasts: pl.DataFrame, cluster_names: list[str]) -> str:
    """Return the percentage covered, with its largest cluster-robust standard error."""
    forecasts = forecasts.drop_nulls("is_covered")
    coverage = forecasts["is_covered"].mean()
    variances = []
    for name in cluster_names:
        sums = forecasts.group_by(name).agg(total=(pl.col("is_covered") - coverage).sum())["total"]
        variances.append(len(sums) * sums.var() / forecasts.height**2)
    return f"{100 * coverage:.1f} ({100 * np.sqrt(max(variances)):.1f})"


def print_coverage_row(name: str, forecasts: pl.DataFrame, cluster_names: list[str]) -> None:
    cells = (
        ", ".join(
            format_coverage(group, cluster_names)
            for group in forecasts.drop_nulls(column).sort(column).partition_by(column)
        )
        for column in ("quarter", "quartile")
    )
    print_row(name, format_coverage(forecasts, cluster_names), *cells)


def print_coverage(directory: Path | None, is_held_out: bool) -> None:
    """Print the percentage of responses within 90% intervals, with its standard error."""
    print_header("Task", "All", "By quarter of the horizon", "By quartile of series size")
    for task in iter_forecast_tasks(directory, is_held_out):
        print_coverage_row(task.name, measure_coverage(task, 4), ["origin_period", "target_period"])
    for tasks in iter_replicated_tasks(is_held_out):
        forecasts = pl.concat(
            measure_coverage(task, 1).with_columns(panel=index) for index, task in enumerate(tasks)
        )
        print_coverage_row(tasks[0].name, forecasts, ["panel"])


def make_large_panel() -> pl.DataFrame:
    rng = np.random.default_rng(0)
    log_rates = 0.2 * draw_cycles(rng, LARGE_PANEL_SHAPE, 7)
    log_rates += rng.uniform(0, np.log(100), (LARGE_PANEL_SHAPE[0], 1))
    log_rates += 0.01 * rng.normal(size=LARGE_PANEL_SHAPE).cumsum(axis=1)
    return build_panel("1d", rng.poisson(np.exp(log_rates)))


def time_large_panel(library: str, interval: float | None) -> None:
    """Print the seconds, CPU seconds, peak MB with the table, and MAE of one forecast."""
    horizon = LARGE_PANEL_HORIZON
    history = make_large_panel()
    is_past = pl.col("time") <= history["time"][-1 - horizon]
    history, actuals = history.filter(is_past), history.filter(~is_past)

    def forecast_panel(frame: pl.DataFrame) -> pl.DataFrame:
        if library == "polars_bag":
            return pb.Bag(frame).forecast(
                "y", time="time", series="series", horizon=horizon, interval=interval, seed=0
            )
        model = build_mlforecast("1d", LARGE_PANEL_SHAPE[1], N_THREADS, is_scaled=True)
        return model.fit(frame, "series", "time", "y", dropna=False).predict(horizon)

    forecast_panel(history.filter(pl.col("series") < 2))  # imports and compiles
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    forecasts = forecast_panel(history)
    seconds, cpu_seconds = time.perf_counter() - start_time, time.process_time() - start_cpu_time
    errors = actuals.join(forecasts, on=["series", "time"]).select(
        pl.col("y") - pl.col("prediction")
    )
    print(seconds, cpu_seconds, read_rss_megabytes("VmHWM"), errors.to_series().abs().mean())


def print_speed(directory: Path | None) -> None:
    """Forecast 10,000 series of 1,000 days, 28 days ahead, in a new process per row."""
    print_header("Call", "Seconds", "CPU seconds", "Peak MB", "MAE")
    for library, interval in (("polars_bag", None), ("polars_bag", 0.9), ("mlforecast", None)):
        figures = map(float, run_in_subprocess(time_large_panel, library, interval).split())
        print_row(library + (", with `interval`" if interval else ""), *figures)


if __name__ == "__main__":
    run_benchmarks(
        __doc__,
        {
            "accuracy": partial(print_accuracy, is_held_out=True),
            "coverage": partial(print_coverage, is_held_out=True),
            "selection-accuracy": partial(print_accuracy, is_held_out=False),
            "selection-coverage": partial(print_coverage, is_held_out=False),
            "speed": print_speed,
        },
    )
