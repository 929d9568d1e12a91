"""Accuracy and speed of `impute`, `anomaly_score` and `select_features`, against their baselines.

python -m benchmarks.preparation DIRECTORY --peer-python PATH [--only NAME ...] [--split SPLIT]

DIRECTORY has the tables of `preparation_cases` as NAME.parquet. PATH is the interpreter of an
environment with polars, pyarrow, scikit-learn, Boruta, miceforest and lightgbm==4.6.0. With
`--cache DIRECTORY`, each baseline runs once per case, except in "timing".
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import polars as pl
from scipy import stats
from sklearn.ensemble import IsolationForest
from sklearn.metrics import roc_auc_score

import polars_bag as pb
from benchmarks import preparation_cases as cases
from benchmarks.harness import (
    N_THREADS,
    compute_geometric_mean,
    format_ratio,
    print_header,
    print_row,
    time_calls,
)

IMPUTATION_PEERS = ("miceforest", "IterativeImputer")
ANOMALY_SEEDS = 3
SHUFFLED_RUNS = 30
SHUFFLED_ROWS = 200
COVERAGE_RUNS = 250
COVERAGE_ROWS = 300
IMPUTATION_COUNT = 5
COMPLETE_DF = COVERAGE_ROWS - np.array([1, 3])  # of the mean and the slope


def run_peer(
    options: argparse.Namespace, peer: str, frame: pl.DataFrame, case: str | None = None
) -> tuple[pl.DataFrame, dict[str, float]]:
    """Return the result and seconds of `peer`: cached and on one thread if `case` is given."""
    with tempfile.TemporaryDirectory() as directory:
        output_path = Path((case and options.cache) or directory) / f"{peer}-{case}.parquet"
        if not output_path.exists():
            input_path = Path(directory) / "input.parquet"
            frame.write_parquet(input_path)
            command = [options.peer_python, "-m", "benchmarks.preparation_peers", peer]
            thread_count = str(1 if case else N_THREADS)
            subprocess.run([*command, input_path, output_path, thread_count], check=True)
        metadata = pl.read_parquet_metadata(output_path)
        return pl.read_parquet(output_path), {key: float(metadata[key]) for key in ("wall", "cpu")}


def measure_cpu_seconds(call: Callable[[], Any]) -> tuple[Any, float]:
    start_time = time.process_time()
    return call(), time.process_time() - start_time


def compute_imputation_error(
    complete: pl.DataFrame, masked: pl.DataFrame, imputed: pl.DataFrame
) -> float:
    """Return the mean over columns of the loss, relative to that of the column's mean or mode.

    Every method's values are rounded in integer columns, since `impute` keeps dtypes.
    """
    relative_losses = []
    for column in complete:
        is_masked = masked[column.name].is_null()
        if not is_masked.any():
            continue
        expected, actual = column.filter(is_masked), imputed[column.name].filter(is_masked)
        if column.dtype == pl.String:
            baseline_loss = 1 - column.unique_counts().max() / len(column)
            relative_losses.append((expected != actual).mean() / baseline_loss)
        else:
            actual = actual.cast(pl.Float64)
            actual = actual.round() if column.dtype.is_integer() else actual
            relative_losses.append(((actual - expected) ** 2).mean() / column.var())
    return float(np.mean(relative_losses))


def report_imputation(options: argparse.Namespace) -> None:
    print_header("Table", "Mask", "`impute`", *IMPUTATION_PEERS, "CPU speedup over the faster")
    errors, speedups = [], []
    for index, name in enumerate(cases.IMPUTATION_TABLES[options.split]):
        complete = cases.read_complete_table(options.directory, name)
        is_report = options.split == "report"
        for mechanism in cases.MECHANISMS if is_report else [cases.MECHANISMS[index % 2]]:
            masked = cases.mask_cells(complete, mechanism)
            pb.Bag(masked.head(100)).impute(seed=0)  # loads the kernels
            imputed, seconds = measure_cpu_seconds(
                partial(pb.Bag(masked).impute, seed=0, n_threads=1)
            )
            peer_runs = [
                run_peer(options, peer, masked, f"{name}-{mechanism}") for peer in IMPUTATION_PEERS
            ]
            frames = [imputed, *(frame for frame, _ in peer_runs)]
            errors.append([compute_imputation_error(complete, masked, frame) for frame in frames])
            speedups.append(min(timing["cpu"] for _, timing in peer_runs) / seconds)
            cells = (f"{error:.3f}" for error in errors[-1])
            print_row(name, mechanism, *cells, format_ratio(speedups[-1]))
    cells = (f"{compute_geometric_mean(column):.3f}" for column in zip(*errors, strict=True))
    print_row("geometric mean", "", *cells, format_ratio(compute_geometric_mean(speedups)))


def estimate_mean_and_slope(frame: pl.DataFrame) -> np.ndarray:
    """Return the estimates and variances of the mean of `y`, and its slope on `x` given `z`."""
    design = np.column_stack([frame["x"], frame["z"], np.ones(frame.height)])
    response = frame["y"].to_numpy().astype(np.float64)
    projection = np.linalg.pinv(design)
    residuals = response - design @ (projection @ response)
    slope_variance = np.sum((projection[0] * residuals) ** 2)  # robust to heteroscedasticity
    return np.array(
        [
            [response.mean(), projection[0] @ response],
            [response.var(ddof=1) / frame.height, slope_variance],
        ]
    )


def make_population(options: argparse.Namespace, name: str) -> pl.DataFrame:
    """Return a large table with the columns `z`, `x`, `y` and `w`."""
    if name == "normal":
        rng = np.random.default_rng(0)
        z, x_noise, y_noise, w_noise = rng.normal(size=(4, 200_000))
        x = 0.5 * z + x_noise
        return pl.DataFrame({"z": z, "x": x, "y": x + 0.5 * z + y_noise, "w": x + w_noise})
    column_names = {
        "adult": ("age", "education_num", "hours_per_week", "sex"),
        "diamonds": ("table", "carat", "price", "clarity"),
        "california": ("housing_median_age", "median_income", "median_house_value", "latitude"),
        "letter": ("x.box", "width", "onpix", "high"),
        "ames": ("Year_Built", "Gr_Liv_Area", "Sale_Price", "Total_Bsmt_SF"),
    }[name]
    frame = pl.read_parquet(options.directory / f"{name}.parquet", columns=list(column_names))
    return frame.rename(dict(zip(column_names, "zxyw", strict=True))).select(*"zxyw")


def compute_pooled_half_widths(estimates: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Return 95% half-widths by Rubin's rules, with the Barnard-Rubin degrees of freedom."""
    between_variance = (1 + 1 / IMPUTATION_COUNT) * estimates.var(axis=0, ddof=1)
    total_variance = variances.mean(axis=0) + between_variance
    missing_fraction = between_variance / total_variance
    observed_df = (COMPLETE_DF + 1) / (COMPLETE_DF + 3) * COMPLETE_DF * (1 - missing_fraction)
    df = 1 / (missing_fraction**2 / (IMPUTATION_COUNT - 1) + 1 / observed_df)
    return stats.t.ppf(0.975, df) * np.sqrt(total_variance)


def report_coverage(options: argparse.Namespace) -> None:
    print_header("Population", "Mask", "Mean", "Slope", "Mean, unmasked", "Slope, unmasked")
    is_development = options.split == "development"
    for name in ("normal", "diamonds") if is_development else ("letter", "ames", "california"):
        population = make_population(options, name)
        true_values = estimate_mean_and_slope(population)[0]
        for mechanism in cases.MECHANISMS:
            is_covered = []
            for seed in range(options.runs or COVERAGE_RUNS):
                rows = np.random.default_rng([1, seed]).integers(
                    len(population), size=COVERAGE_ROWS
                )
                masked = cases.mask_cells(population[rows], mechanism, seed)
                draws = pb.Bag(masked).impute(
                    n_imputations=IMPUTATION_COUNT, seed=seed, n_threads=1
                )
                estimates, variances = np.stack(
                    list(map(estimate_mean_and_slope, draws.partition_by("imputation"))), axis=1
                )
                unmasked_estimates, unmasked_variances = estimate_mean_and_slope(population[rows])
                errors = np.array([estimates.mean(axis=0), unmasked_estimates]) - true_values
                half_widths = [
                    compute_pooled_half_widths(estimates, variances),
                    stats.t.ppf(0.975, COMPLETE_DF) * np.sqrt(unmasked_variances),
                ]
                is_covered.append((np.abs(errors) <= half_widths).ravel())
            print_row(name, mechanism, *(f"{rate:.1%}" for rate in np.mean(is_covered, axis=0)))


def encode_for_sklearn(frame: pl.DataFrame) -> np.ndarray:
    """Return `frame` as a matrix, with strings as ordinal codes and nulls as means."""
    frame = frame.with_columns(pl.col(pl.String, pl.Enum).rank("dense")).cast(pl.Float64)
    return frame.fill_null(strategy="mean").to_numpy()


def score_with_sklearn(matrix: np.ndarray, seed: int, n_threads: int = 1) -> np.ndarray:
    with joblib.parallel_config("threading", n_jobs=n_threads):
        return -IsolationForest(random_state=seed).fit(matrix).score_samples(matrix)


def report_anomaly(options: argparse.Namespace) -> None:
    print_header("Task", "Rows", "AUC of `anomaly_score`", "AUC of IsolationForest")
    aucs = {}
    for name in cases.ANOMALY_TASKS[options.split]:
        frame, is_anomaly = cases.read_anomaly_task(options.directory, options.split, name)
        matrix = encode_for_sklearn(frame)
        aucs[name] = np.mean(
            [
                [
                    roc_auc_score(is_anomaly, pb.Bag(frame).anomaly_score(seed=seed)[:, -1]),
                    roc_auc_score(is_anomaly, score_with_sklearn(matrix, seed)),
                ]
                for seed in range(options.runs or ANOMALY_SEEDS)
            ],
            axis=0,
        )
        print_row(name, f"{frame.height:,}", *(f"{auc:.3f}" for auc in aucs[name]))
    aucs.pop("mammography", None)
    mean_aucs = np.mean(list(aucs.values()), axis=0)
    print_row("mean without mammography", "", *(f"{auc:.3f}" for auc in mean_aucs))


def report_planted_errors(options: argparse.Namespace) -> None:
    print_header("Table", "Error", "AUC", "AUC of IsolationForest", "First reason is right")
    for name, (number_name, string_name) in cases.PLANTED_COLUMNS[options.split].items():
        frame = pl.read_parquet(options.directory / f"{name}.parquet").head(5000)
        is_planted = pl.Series(np.arange(frame.height) % 200 == 0)
        for description, column_name, planted_values in [
            ("times 100", number_name, pl.col(number_name) * 100),
            ("divided by 100", number_name, pl.col(number_name) / 100),
            ("new category", string_name, pl.lit("planted")),
        ]:
            planted_column = pl.when(is_planted).then(planted_values).otherwise(column_name)
            planted_frame = frame.with_columns(planted_column.alias(column_name))
            scores = pb.Bag(planted_frame).anomaly_score(top=1, seed=0)
            sklearn_scores = score_with_sklearn(encode_for_sklearn(planted_frame), 0)
            first_reasons = scores["reasons"].list.first().struct.field("feature")
            print_row(
                name,
                f"`{column_name}` {description}",
                f"{roc_auc_score(is_planted, scores['anomaly_score']):.3f}",
                f"{roc_auc_score(is_planted, sklearn_scores):.3f}",
                f"{first_reasons.filter(is_planted).eq_missing(column_name).mean():.0%}",
            )


def format_selection(names: pl.Series) -> str:
    true_count = names.is_in(cases.TRUE_FEATURES).sum()
    return f"{true_count} true, {len(names) - true_count} false"


def report_selection(options: argparse.Namespace) -> None:
    print_header("Table", "`select_features`", "BorutaPy", "CPU speedup")
    for name in cases.SELECTION_TABLES[options.split]:
        frame = cases.make_selection_table(name)
        pb.Bag(frame[:50, -3:]).select_features("y")  # loads the kernels
        result, seconds = measure_cpu_seconds(
            partial(pb.Bag(frame).select_features, "y", seed=0, n_threads=1)
        )
        peer_result, peer_seconds = run_peer(options, "BorutaPy", frame, name)
        print_row(
            name,
            format_selection(result.filter(decision="confirmed")["feature"]),
            format_selection(peer_result["feature"]),
            format_ratio(peer_seconds["cpu"] / seconds),
        )


def report_shuffled_response(options: argparse.Namespace) -> None:
    print_header("Table", "Runs", "Runs that confirm a feature")
    run_count = options.runs or SHUFFLED_RUNS
    for name, response in cases.SHUFFLED_RESPONSES[options.split].items():
        table = pl.read_parquet(options.directory / f"{name}.parquet").drop_nulls(response)
        false_run_count = 0
        for seed in range(run_count):
            rng = np.random.default_rng(seed)
            frame = table[rng.choice(table.height, SHUFFLED_ROWS, replace=False)]
            frame = frame.with_columns(frame[response][rng.permutation(SHUFFLED_ROWS)])
            result = pb.Bag(frame).select_features(response, seed=seed, n_threads=1)
            false_run_count += "confirmed" in result["decision"]
        print_row(name, run_count, false_run_count)


def report_timing(options: argparse.Namespace) -> None:
    """Compare wall times, with all threads for every library."""
    print_header("Call", "Table", "Seconds", "Baseline", "Its seconds", "Speedup")

    def print_timing(call: str, table: str, seconds: float, peer_seconds: dict[str, float]) -> None:
        peer = min(peer_seconds, key=peer_seconds.get)
        speedup = format_ratio(peer_seconds[peer] / seconds)
        print_row(f"`{call}`", table, f"{seconds:.3f}", peer, f"{peer_seconds[peer]:.2f}", speedup)

    for name in ("california", "rotterdam"):
        masked = cases.mask_cells(cases.read_complete_table(options.directory, name), "MCAR")
        (seconds,), _ = time_calls(partial(pb.Bag(masked).impute, seed=0))
        peer_seconds = {
            peer: run_peer(options, peer, masked)[1]["wall"] for peer in IMPUTATION_PEERS
        }
        print_timing("impute", f"{name}, 1,500 rows", seconds, peer_seconds)
    flights = pl.read_parquet(options.directory / "flights.parquet").head(100_000)
    normal = pl.DataFrame(np.random.default_rng(0).normal(size=(100_000, 10)))
    for name, frame in (("flights", flights), ("10 normal columns", normal)):
        (seconds, sklearn_seconds), _ = time_calls(
            partial(pb.Bag(frame).anomaly_score, seed=0),
            partial(score_with_sklearn, encode_for_sklearn(frame), 0, N_THREADS),
        )
        peer_seconds = {"IsolationForest": sklearn_seconds}
        print_timing("anomaly_score", f"{name}, 100,000 rows", seconds, peer_seconds)
    frame = cases.make_selection_table("linear-1")
    (seconds,), _ = time_calls(partial(pb.Bag(frame).select_features, "y", seed=0))
    peer_seconds = {"BorutaPy": run_peer(options, "BorutaPy", frame)[1]["wall"]}
    print_timing("select_features", "1,000 rows, 500 columns", seconds, peer_seconds)


BENCHMARKS = {
    "imputation": report_imputation,
    "coverage": report_coverage,
    "anomaly": report_anomaly,
    "planted": report_planted_errors,
    "selection": report_selection,
    "shuffled": report_shuffled_response,
    "timing": report_timing,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--peer-python", default=sys.executable)
    parser.add_argument("--cache", type=Path)
    parser.add_argument("--split", choices=("development", "report"), default="report")
    parser.add_argument("--runs", type=int, help="the number of runs of each simulation")
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    options = parser.parse_args()
    for name in options.only:
        print(f"\n## {name}\n")
        BENCHMARKS[name](options)


if __name__ == "__main__":
    main()
