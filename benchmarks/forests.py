"""Time `fit` and `predict` against scikit-learn and oneDAL. Ratios above 1 favor polars_bag."""

from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import polars as pl

import polars_bag as pb
from benchmarks import tables
from benchmarks.harness import (
    N_TREES,
    compute_geometric_mean,
    compute_loss,
    compute_test_loss,
    format_ratio,
    make_baseline_forest,
    print_header,
    print_row,
    run_benchmarks,
    time_calls,
)
from benchmarks.tables import Dataset

# oneDAL has builds for x86 only.
BASELINES = {"scikit-learn": "sklearn"} | (
    {"oneDAL": "sklearnex"} if find_spec("sklearnex") else {}
)


def compare_with_baselines(dataset: Dataset) -> tuple[float, list[float], list[float]]:
    """Return the fit time in seconds, the timing ratios, and the test loss of each library."""
    X, y, X_test, y_test = dataset.to_numpy_splits()
    train = dataset.train
    test = dataset.test
    task = "regression" if dataset.is_regression else "classification"
    train[:100].bag.fit(dataset.response, task=task).oob_error()  # JIT warm-up
    (fit_seconds, *baseline_fit_seconds), (model, *baselines) = time_calls(
        lambda: train.bag.fit(dataset.response, n_trees=N_TREES, seed=0),
        *(
            lambda name=name: make_baseline_forest(dataset, name).fit(X, y)
            for name in BASELINES.values()
        ),
    )
    test[:100].bag.predict(model)
    (predict_seconds, curve_seconds, *baseline_predict_seconds), (_, _, *baseline_predictions) = (
        time_calls(
            lambda: test.bag.predict(model),
            lambda: test.bag.error(model),
            *(lambda baseline=baseline: baseline.predict(X_test) for baseline in baselines),
            seconds=0.6,
        )
    )
    ratios = [
        *(elapsed / fit_seconds for elapsed in baseline_fit_seconds),
        min(baseline_predict_seconds) / predict_seconds,
        curve_seconds / predict_seconds,
    ]
    return (
        fit_seconds,
        ratios,
        [
            compute_test_loss(dataset, model),
            *(compute_loss(dataset, y_test, predictions) for predictions in baseline_predictions),
        ],
    )


def benchmark_fit_and_predict(datasets: Iterable[Dataset]) -> None:
    fit_headers = [f"Fit against {name}" for name in BASELINES]
    print_header(
        "Table",
        "Our fit, s",
        *fit_headers,
        "Predict against the faster",
        "Curve's cost over predict's",
        "Test loss",
        *BASELINES,
    )
    all_ratios = []
    for dataset in datasets:
        seconds, ratios, losses = compare_with_baselines(dataset)
        all_ratios.append(ratios)
        print_row(dataset.name, f"{seconds:.3g}", *map(format_ratio, ratios), *losses)
    mean_ratios = [
        format_ratio(compute_geometric_mean(ratio_column))
        for ratio_column in zip(*all_ratios, strict=True)
    ]
    print_row("Geometric mean", "", *mean_ratios, *[""] * (1 + len(BASELINES)))


def benchmark_accuracy(data_directory: Path | None) -> None:
    """Print the test loss with 100 trees over 5 seeds. scikit-learn gets missing values as NaN."""
    print_header("Table", "Our loss", "SD", "scikit-learn's", "SD", "Ratio")
    for dataset in tables.load_real_datasets(data_directory, tuple(tables.RESPONSES)):
        X, y, X_test, y_test = dataset.to_numpy_splits(keep_nan=True)
        model_losses = [
            compute_test_loss(dataset, dataset.train.bag.fit(dataset.response, seed=seed))
            for seed in range(5)
        ]
        baselines = (
            make_baseline_forest(dataset, n_estimators=100, random_state=seed) for seed in range(5)
        )
        baseline_losses = [
            compute_loss(dataset, y_test, baseline.fit(X, y).predict(X_test))
            for baseline in baselines
        ]
        stds = [f"{np.std(losses, ddof=1):.2g}" for losses in (model_losses, baseline_losses)]
        ratio = (
            f"{np.mean(model_losses) / np.mean(baseline_losses):.3f}"
            if any(baseline_losses)
            else ""
        )
        print_row(
            dataset.name, np.mean(model_losses), stds[0], np.mean(baseline_losses), stds[1], ratio
        )


def time_interfaces(dataset: Dataset) -> list[str]:
    X, y, X_test, y_test = dataset.to_numpy_splits()
    train = dataset.train
    test = dataset.test
    response = dataset.response
    options = {
        "n_trees": N_TREES,
        "task": "regression" if dataset.is_regression else "classification",
    }
    grouped_train, grouped_test = (
        frame.with_columns(part=pl.int_range(pl.len()) % 4) for frame in (train, test)
    )
    fit_seconds, (model, _, matrix_model, grouped_model) = time_calls(
        lambda: train.bag.fit(response, **options),
        lambda: train.lazy().bag.fit(response, **options),
        lambda: pb.Bag(X).fit(y, **options),
        lambda: grouped_train.bag.fit(response, by="part", **options),
        seconds=0.3,
    )
    baseline = make_baseline_forest(dataset, n_jobs=1).fit(X, y)
    first_row = test[:1]

    def compute_curve_by_loop() -> list[float]:
        prediction_sum = 0
        curve = []
        for tree_count, tree in enumerate(baseline.estimators_, 1):
            prediction_sum += (
                tree.predict(X_test) if dataset.is_regression else tree.predict_proba(X_test)
            )
            curve.append(
                compute_loss(
                    dataset,
                    y_test,
                    prediction_sum / tree_count
                    if dataset.is_regression
                    else prediction_sum.argmax(axis=1),
                )
            )
        return curve

    predict_seconds, _ = time_calls(
        lambda: test.bag.predict(model),
        lambda: test.lazy().bag.predict(model).collect(),
        lambda: test.select(model.expr()),
        lambda: pb.Bag(X_test).predict(matrix_model),
        lambda: grouped_test.bag.predict(grouped_model),
        seconds=0.3,
    )
    paired_seconds, _ = time_calls(
        lambda: baseline.predict(X_test[:1]),
        lambda: first_row.bag.predict(model),
        compute_curve_by_loop,
        lambda: test.bag.error(model),
        model.oob_error,
        lambda: train.bag.predict(model),
        seconds=0.3,
    )
    relative_times = [
        ", ".join(f"{elapsed / timings[0]:.1f}" for elapsed in timings[1:])
        for timings in (fit_seconds, predict_seconds)
    ]
    return [
        *relative_times,
        *(format_ratio(paired_seconds[i] / paired_seconds[i + 1]) for i in (0, 2, 4)),
    ]


def benchmark_interfaces(data_directory: Path | None) -> None:
    print_header(
        "Table",
        "Fit's cost over the DataFrame's: lazy, matrix, 4 groups",
        "Predict's: lazy, expression, matrix, 4 groups",
        "One row against scikit-learn",
        "Curve against a loop over its trees",
        "Out-of-bag curve's cost over predict's",
    )
    for dataset in [
        *tables.load_real_datasets(data_directory, tables.TIMING_DATASETS[:-1]),
        Dataset("Friedman, 40,000 rows", tables.make_friedman(40_000)),
    ]:
        print_row(dataset.name, *time_interfaces(dataset))


BENCHMARKS = {
    "standard": lambda data_directory: benchmark_fit_and_predict(
        tables.iter_standard_datasets(data_directory)
    ),
    "held-out": lambda data_directory: benchmark_fit_and_predict(
        tables.iter_held_out_datasets(data_directory)
    ),
    "small": lambda data_directory: benchmark_fit_and_predict(
        tables.iter_small_datasets(data_directory)
    ),
    "edge-cases": lambda data_directory: benchmark_fit_and_predict(
        tables.iter_edge_case_datasets()
    ),
    "interfaces": benchmark_interfaces,
    "accuracy": benchmark_accuracy,
}

if __name__ == "__main__":
    run_benchmarks(__doc__, BENCHMARKS)
