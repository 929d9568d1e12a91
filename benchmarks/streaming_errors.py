"""Streamed standard errors against the delta method's, DeLong's and cluster-robust ones.

python -m benchmarks.streaming_errors [--only errors heavy-user]
"""

from pathlib import Path

import numpy as np
import polars as pl
from scipy import stats

import polars_bag as pb
from benchmarks.harness import print_header, print_row, run_benchmarks

ROW_COUNT = 1_000_000
SEED_COUNT = 5
HEAVY_USER_RUN_COUNT = 300
clicks, views, user = map(pl.col, ("clicks", "views", "user"))
CLICK_RATE = clicks.sum() / views.sum()


def make_events(seed: int, user_count: int = 200_000) -> pl.DataFrame:
    rng = np.random.default_rng([6, seed])
    users = rng.integers(user_count, size=ROW_COUNT)
    view_counts = rng.integers(1, 10, ROW_COUNT)
    rates = rng.beta(2, 18, user_count)[users]
    signal, noise = rng.normal(size=(2, ROW_COUNT))
    return pl.DataFrame(
        {
            "user": users,
            "views": view_counts,
            "clicks": rng.binomial(view_counts, rates),
            "score": signal,
            "latent": signal + noise,
            "segment": rng.integers(100, size=ROW_COUNT),
        }
    )


def add_heavy_user(events: pl.DataFrame, fraction: float, click_factor: int = 2) -> pl.DataFrame:
    """Give `fraction` of the rows to one user, and multiply their clicks by `click_factor`."""
    is_heavy = pl.int_range(pl.len()) < fraction * events.height
    return events.with_columns(
        user=pl.when(is_heavy).then(-1).otherwise(user),
        clicks=clicks * click_factor ** is_heavy.cast(pl.Int64),
    )


def compute_cluster_std_error(events: pl.DataFrame, influence: pl.Expr) -> float:
    totals = events.select(user, value=influence).group_by(user).sum()["value"]
    return totals.std() * np.sqrt(len(totals))


def compute_delong_std_error(is_positive: np.ndarray, scores: np.ndarray) -> float:
    ranks = stats.rankdata(scores)
    variances = [
        np.var((ranks[mask] - stats.rankdata(scores[mask])) / (~mask).sum(), ddof=1) / mask.sum()
        for mask in (is_positive, ~is_positive)
    ]
    return np.sqrt(sum(variances))


def split_segments(events: pl.DataFrame, by: str | None) -> list[pl.DataFrame]:
    return [events] if by is None else events.sort(by).partition_by(by)


def compare_ratio(events: pl.DataFrame, seed: int, by: str | None = None) -> np.ndarray:
    replicates = pb.Bag(events).bootstrap_statistic(CLICK_RATE, cluster="user", by=by, seed=seed)
    influence = (clicks - CLICK_RATE * views) / views.sum()
    expected = [compute_cluster_std_error(rows, influence) for rows in split_segments(events, by)]
    return pb.Bag(replicates).intervals()["std_error"].to_numpy() / expected


def compare_auc(
    events: pl.DataFrame, seed: int, positive_rate: float, by: str | None = None
) -> np.ndarray:
    events = events.with_columns(y=pl.col("latent") > np.sqrt(2) * stats.norm.isf(positive_rate))
    replicates = pb.Bag(events).bootstrap_predictions(
        "y", "score", metrics="roc_auc", by=by, seed=seed
    )
    expected = [
        compute_delong_std_error(rows["y"].to_numpy(), rows["score"].to_numpy())
        for rows in split_segments(events, by)
    ]
    return pb.Bag(replicates).intervals()["std_error"].to_numpy() / expected


def compare_trial(events: pl.DataFrame, seed: int) -> np.ndarray:
    """Return the interval's width over that of a cluster-robust t interval."""
    events = events.with_columns(arm=user % 2)
    replicates = pb.Bag(events).compare_groups(
        "clicks", group="arm", baseline=0, cluster="user", seed=seed
    )
    influence = ((clicks - clicks.mean()) / pl.len()).over("arm") * (2 * pl.col("arm") - 1)
    critical_value = stats.t.ppf(0.975, events["user"].n_unique() - 2)
    intervals = pb.Bag(replicates).intervals()
    widths = (intervals["upper"] - intervals["lower"]).to_numpy()
    return widths / (2 * critical_value * compute_cluster_std_error(events, influence))


# Each case maps the events and a seed to ratios. One seed suffices for 100 groups.
CASES = {
    "ratio of sums, 200,000 users": compare_ratio,
    "sorted by the numerator": lambda events, seed: compare_ratio(events.sort("clicks"), seed),
    "one user has 2% of the rows": lambda e, seed: compare_ratio(add_heavy_user(e, 0.02), seed),
    "one user has 20% of the rows": lambda e, seed: compare_ratio(add_heavy_user(e, 0.2), seed),
    "the same, at the average rate": lambda e, seed: compare_ratio(add_heavy_user(e, 0.2, 1), seed),
    "in 100 groups": lambda events, seed: [] if seed else compare_ratio(events, seed, "segment"),
    "AUC, sorted by class": lambda events, seed: compare_auc(events.sort("latent"), seed, 0.5),
    "AUC, 0.1% positive": lambda events, seed: compare_auc(events, seed, 0.001),
    "AUC in 100 groups": lambda e, seed: [] if seed else compare_auc(e, seed, 0.2, "segment"),
    "width of a difference, 200,000 users": compare_trial,
    "width of a difference, 200 users": lambda _, seed: compare_trial(make_events(seed, 200), seed),
}


def benchmark_errors(data_directory: Path | None) -> None:
    print_header("1 million rows", "Ratios", "Mean", "Lowest", "Highest")
    tables = [make_events(seed) for seed in range(SEED_COUNT)]
    for name, compare in CASES.items():
        ratios = np.concatenate([compare(events, seed) for seed, events in enumerate(tables)])
        print_row(name, len(ratios), *(f"{f(ratios):.3f}" for f in (np.mean, np.min, np.max)))


def benchmark_heavy_user(data_directory: Path | None) -> None:
    """Compare both standard errors with the true one, which is the estimates' RMS error."""
    headers = ["Streamed SE", "Delta SE", "Streamed coverage", "Delta coverage"]
    print_header("One user has 20% of the rows", *headers)
    users = np.maximum(np.arange(125_000) - 25_000, -1) // 5 + 1
    influence = (clicks - CLICK_RATE * views) / views.sum()
    for name, rate_std in [("users' rates differ", 0.02), ("all users have one rate", 0)]:
        results = []
        for seed in range(HEAVY_USER_RUN_COUNT):
            rng = np.random.default_rng([7, seed])
            rates = rng.normal(0.1, rate_std, users[-1] + 1).clip(0, 1)[users]
            view_counts = rng.integers(1, 10, len(users))
            events = pl.DataFrame(
                {"user": users, "views": view_counts, "clicks": rng.binomial(view_counts, rates)}
            )
            replicates = pb.Bag(events).bootstrap_statistic(
                CLICK_RATE, cluster="user", n_replicates=500, seed=seed
            )
            interval = pb.Bag(replicates).intervals().row(0, named=True)
            error = interval["estimate"] - 0.1
            delta_error = compute_cluster_std_error(events, influence)
            coverage = (
                interval["lower"] <= 0.1 <= interval["upper"],
                abs(error) <= 1.96 * delta_error,
            )
            results.append((error, interval["std_error"], delta_error, *coverage))
        true_error, *std_errors = np.sqrt(np.mean(np.square(results), axis=0))[:3]
        print_row(
            name,
            *(f"{std_error / true_error:.2f}" for std_error in std_errors),
            *(f"{100 * coverage:.1f}" for coverage in np.mean(results, axis=0)[3:]),
        )


if __name__ == "__main__":
    run_benchmarks(__doc__, {"errors": benchmark_errors, "heavy-user": benchmark_heavy_user})
