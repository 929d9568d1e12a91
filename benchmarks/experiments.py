"""Error rates of `compare_groups`, and its agreement with Welch's interval.

python -m benchmarks.experiments DIRECTORY [--only null simultaneous welch]
"""

import warnings
from pathlib import Path

import numpy as np
import polars as pl
from scipy import stats

import polars_bag as pb
from benchmarks.harness import print_header, print_row, run_benchmarks

RUN_COUNT = 1000
RUNS_PER_CALL = 50  # few enough that no table streams
ARMS = {"group": "arm", "baseline": 0, "n_replicates": 1000}


def make_trial(rng: np.random.Generator, row_count: int, treated_fraction: float = 0.5):
    """Return rows without any effect. `user` is nested in the arms, and `site` spans them."""
    arms = (np.arange(row_count) < treated_fraction * row_count).astype(int)
    users = np.arange(row_count) // 10
    sites = np.arange(row_count) % 25
    noise = rng.normal(size=row_count)
    return pl.DataFrame(
        {
            "arm": arms,
            "user": users,
            "site": sites,
            "segment": np.arange(row_count) % 20,
            "normal": noise,
            "amount": np.exp(noise),
            "converted": rng.random(row_count) < 0.05,
            "by_user": noise + rng.normal(size=users.max() + 1)[users],
            "by_site": noise
            + rng.normal(size=(25, 2))[sites, arms]
            + 3 * rng.normal(size=25)[sites],
        }
    )


# The statistic, the row count, the treated fraction and further options.
NULL_CASES = {
    "normal, 20 rows": ("normal", 20, 0.5, {}),
    "log-normal, 400 rows": ("amount", 400, 0.5, {}),
    "log-normal, 1,000 rows, 10% treated": ("amount", 1000, 0.1, {}),
    "ratio of log-normal means, 400 rows": ("amount", 400, 0.5, {"contrast": "ratio"}),
    "median, 200 rows": (pl.median("amount"), 200, 0.5, {}),
    "5% conversions, 2,000 rows": ("converted", 2000, 0.5, {}),
    "their ratio": ("converted", 2000, 0.5, {"contrast": "ratio"}),
    "5% conversions, 600 rows, 5% treated": ("converted", 600, 0.05, {}),
    "their mean amount": ((pl.col("converted") * pl.col("amount")).mean(), 600, 0.05, {}),
    "30 users of 10 rows": ("by_user", 300, 0.5, {"cluster": "user"}),
    "25 sites in both arms": ("by_site", 500, 0.5, {"cluster": "site"}),
}


def make_trials(seeds: range, row_count: int, treated_fraction: float) -> pl.DataFrame:
    """Return one trial per `run`. Trials share no cluster, so they are resampled independently."""
    return pl.concat(
        make_trial(np.random.default_rng([1, seed]), row_count, treated_fraction).with_columns(
            pl.col("user", "site") + seed * row_count, run=seed
        )
        for seed in seeds
    )


def benchmark_null(data_directory: Path | None) -> None:
    """Count the intervals that exclude no effect, which are those with a p-value under 0.05."""
    print_header("A/A test", "Percent of p-values under 0.05", "Negative effect", "Positive effect")
    for name, (statistic, row_count, treated_fraction, options) in NULL_CASES.items():
        null_value = 1 if options.get("contrast") == "ratio" else 0
        interval_frames = []
        for start in range(0, RUN_COUNT, RUNS_PER_CALL):
            trials = make_trials(range(start, start + RUNS_PER_CALL), row_count, treated_fraction)
            replicates = pb.Bag(trials).compare_groups(
                statistic, by="run", seed=start, **ARMS, **options
            )
            interval_frames.append(pb.Bag(replicates).intervals())
        intervals = pl.concat(interval_frames)
        counts = (intervals["upper"] < null_value).sum(), (intervals["lower"] > null_value).sum()
        print_row(name, *(f"{100 * count / RUN_COUNT:.1f}" for count in (sum(counts), *counts)))


def benchmark_simultaneous(data_directory: Path | None) -> None:
    print_header("20 segments of 200 rows", "Percent of runs in which all intervals cover")
    for column in ("normal", "amount"):
        are_covered = []
        for seed in range(RUN_COUNT):
            trial = make_trial(np.random.default_rng([3, seed]), 4000)
            replicates = pb.Bag(trial).compare_groups(
                column, group="arm", baseline=0, by="segment", seed=seed
            )
            intervals = pb.Bag(replicates).intervals(simultaneous=True)
            are_covered.append(((intervals["lower"] <= 0) & (intervals["upper"] >= 0)).all())
        print_row(column, f"{100 * np.mean(are_covered):.1f}")


def benchmark_welch(data_directory: Path | None) -> None:
    if data_directory is None:
        return
    print_header("Mailing", "Column", "Interval", "Welch's")
    table = pl.read_parquet(data_directory / "hillstrom.parquet")
    replicates = pb.Bag(table).compare_groups(
        "visit", "conversion", "spend", group="segment", baseline="No E-Mail", seed=0
    )
    intervals = pb.Bag(replicates).intervals().select("segment", "metric", "lower", "upper")
    for segment, column, *bounds in intervals.rows():
        samples = (table.filter(segment=name)[column] for name in (segment, "No E-Mail"))
        welch_bounds = stats.ttest_ind(*samples, equal_var=False).confidence_interval()
        print_row(segment, column, *("{:.4f} to {:.4f}".format(*b) for b in (bounds, welch_bounds)))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    run_benchmarks(
        __doc__,
        {"null": benchmark_null, "simultaneous": benchmark_simultaneous, "welch": benchmark_welch},
    )
