"""Time `predict` against dedicated inference libraries. Ratios above 1 favor polars_bag."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import ydf
from skl2onnx import to_onnx

import polars_bag  # noqa: F401 (adds `.bag`)
from benchmarks import tables
from benchmarks.harness import (
    N_THREADS,
    N_TREES,
    compute_geometric_mean,
    format_ratio,
    get_baseline_settings,
    make_baseline_forest,
    print_header,
    print_row,
    run_benchmarks,
    time_calls,
)
from benchmarks.tables import Dataset


def make_onnxruntime_predictor(
    dataset: Dataset, X: np.ndarray, y: np.ndarray, X_test: np.ndarray
) -> Callable[[], Any]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = N_THREADS
    graph = to_onnx(
        make_baseline_forest(dataset).fit(X, y),
        X[:1],
        options=None if dataset.is_regression else {"zipmap": False},
    )
    session = onnxruntime.InferenceSession(graph.SerializeToString(), options)
    return lambda: session.run(None, {"X": X_test})


def make_ydf_predictor(
    dataset: Dataset, X: np.ndarray, y: np.ndarray, X_test: np.ndarray
) -> Callable[[], Any]:
    settings = get_baseline_settings(dataset)
    learner = ydf.RandomForestLearner(
        label="y",
        task=ydf.Task.REGRESSION if dataset.is_regression else ydf.Task.CLASSIFICATION,
        num_trees=N_TREES,
        num_candidate_attributes=settings["max_features"],
        min_examples=settings["min_samples_leaf"],
        max_depth=1000,
        compute_oob_performances=False,
    )
    model = learner.train({"X": X, "y": y}, verbose=0)
    # YDF's fast engine does not support trees as large as those of the flights dataset.
    options = {"num_threads": N_THREADS, "use_slow_engine": len(y) > 200_000}
    return lambda: model.predict({"X": X_test}, **options)


def measure_speedups(dataset: Dataset) -> list[float]:
    X, y, X_test, _ = dataset.to_numpy_splits()
    model = dataset.train.bag.fit(dataset.response, n_trees=N_TREES, seed=0)
    dataset.test.bag.predict(model)  # JIT warm-up
    onedal_forest = make_baseline_forest(dataset, "sklearnex").fit(X, y)
    (model_seconds, *baseline_seconds), _ = time_calls(
        lambda: dataset.test.bag.predict(model),
        lambda: onedal_forest.predict(X_test),
        make_onnxruntime_predictor(dataset, X, y, X_test),
        make_ydf_predictor(dataset, X, y, X_test),
        seconds=0.3,
    )
    return [seconds / model_seconds for seconds in (*baseline_seconds, min(baseline_seconds))]


def benchmark_batches(datasets: Iterable[Dataset]) -> None:
    print_header("Table", "Against oneDAL", "onnxruntime", "YDF", "The fastest")
    speedups = []
    for dataset in datasets:
        speedups.append(measure_speedups(dataset))
        print_row(dataset.name, *map(format_ratio, speedups[-1]))
    print_row(
        "Geometric mean",
        *(
            format_ratio(compute_geometric_mean(speedup_column))
            for speedup_column in zip(*speedups, strict=True)
        ),
    )


def measure_wide_speedup(dataset: Dataset) -> float:
    X, y, _, _ = dataset.to_numpy_splits()
    model = dataset.train.bag.fit("y", n_trees=N_TREES, seed=0)
    frame = dataset.test.drop("y")
    baseline = make_baseline_forest(dataset, "sklearnex").fit(X.astype(np.float64), y)
    (model_seconds, baseline_seconds), _ = time_calls(
        lambda: frame.bag.predict(model), lambda: baseline.predict(frame.to_numpy())
    )
    return baseline_seconds / model_seconds


def benchmark_wide_frames(data_directory: Path | None) -> None:
    """Print the speedup on wide frames. oneDAL's time includes the conversion from polars."""
    print_header("Columns", "Rows", "Against oneDAL")
    for n_columns, n_rows in [(1000, 250), (1000, 2000), (5000, 50), (5000, 500)]:
        print_row(
            n_columns,
            n_rows,
            format_ratio(
                measure_wide_speedup(Dataset("", tables.make_friedman(4 * n_rows, n_columns, 2)))
            ),
        )


if __name__ == "__main__":
    run_benchmarks(
        __doc__,
        {
            "standard": lambda directory: benchmark_batches(
                tables.iter_standard_datasets(directory)
            ),
            "held-out": lambda directory: benchmark_batches(
                tables.iter_held_out_datasets(directory)
            ),
            "wide": benchmark_wide_frames,
        },
    )
