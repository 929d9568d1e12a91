"""Compare the run time of the main methods through the eager, lazy, matrix and grouped APIs."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

import polars as pl

import polars_bag as pb
from benchmarks import tables
from benchmarks.harness import N_TREES, print_header, print_row, run_benchmarks, time_calls
from benchmarks.stress_cases import run_setup
from benchmarks.tables import Dataset
from benchmarks.task_cases import Interface, TaskWorkload, collect_if_lazy

FOREST_LEARNER = pb.Bagging(n_trees=N_TREES)
MAX_EXPLAIN_ROWS = 200
TASK_ROW_COUNTS = (1000, 20_000)

# Each callable takes a `Bag`, a model and a response.
SCORING_CALLS: dict[str, Callable[..., Any]] = {
    "predict": lambda bag, model, y: bag.predict(model),
    "predict(interval=)": lambda bag, model, y: bag.predict(model, interval=0.9),
    "error": lambda bag, model, y: bag.error(model, y),
    "evaluate": lambda bag, model, y: bag.evaluate(model, y),
    "calibrate": lambda bag, model, y: bag.calibrate(model, y),
    "importance": lambda bag, model, y: bag.importance(model, y),
    "drift": lambda bag, model, y: bag.drift(model),
    "explain": lambda bag, model, y: bag.explain(model, top=3),
}
# Each callable takes a `Bag`, a response, and the `task`, `seed` and `by` options.
FITTING_CALLS: dict[str, Callable[..., Any]] = {
    "fit": lambda bag, y, **options: bag.fit(y, learner=FOREST_LEARNER, **options),
    "fit(tune=)": lambda bag, y, **options: bag.fit(y, n_trees=N_TREES, tune=True, **options),
    "cross_predict": lambda bag, y, **options: bag.cross_predict(
        y, learner=FOREST_LEARNER, folds=3, **options
    ),
}


def add_group_column(frame: pl.DataFrame) -> pl.DataFrame:
    return frame.with_columns(part=pl.int_range(pl.len()) % 4)


def format_relative_times(*calls: Callable[[], Any]) -> str:
    """Format the first call's time in milliseconds and the other calls' times relative to it."""
    for call in calls:
        call()  # JIT warm-up; also populates the model's caches
    (reference_seconds, *compared_seconds), _ = time_calls(*calls, seconds=0.1)
    return f"{reference_seconds * 1e3:.3g} ms; " + ", ".join(
        f"{seconds / reference_seconds:.1f}" for seconds in compared_seconds
    )


def time_dataset(dataset: Dataset) -> dict[str, str]:
    X, y, X_test, y_test = dataset.to_numpy_splits()
    train = dataset.train
    grouped_train = add_group_column(dataset.train)
    response_name = dataset.response
    options = {"task": "regression" if dataset.is_regression else "classification", "seed": 0}

    def time_fitting_call(call: Callable[..., Any]) -> str:
        return format_relative_times(
            lambda: call(train.bag, response_name, **options),
            lambda: collect_if_lazy(call(train.lazy().bag, response_name, **options)),
            lambda: call(pb.Bag(X), y, **options),
            lambda: call(grouped_train.bag, response_name, by="part", **options),
        )

    fit_model = FITTING_CALLS["fit"]
    model = fit_model(train.bag, response_name, **options)
    matrix_model = fit_model(pb.Bag(X), y, **options)
    grouped_model = fit_model(grouped_train.bag, response_name, by="part", **options)

    def time_scoring_call(call: Callable[..., Any], n_rows: int | None) -> str:
        test = dataset.test[:n_rows]
        grouped_test = add_group_column(dataset.test[:n_rows])
        return format_relative_times(
            lambda: call(test.bag, model, response_name),
            lambda: collect_if_lazy(call(test.lazy().bag, model, response_name)),
            lambda: call(pb.Bag(X_test[:n_rows]), matrix_model, y_test[:n_rows]),
            lambda: call(grouped_test.bag, grouped_model, response_name),
        )

    return {label: time_fitting_call(call) for label, call in FITTING_CALLS.items()} | {
        label: time_scoring_call(call, MAX_EXPLAIN_ROWS if label == "explain" else None)
        for label, call in SCORING_CALLS.items()
    }


def benchmark_interfaces(data_directory: Path | None) -> None:
    warnings.simplefilter("ignore")
    datasets = [
        *tables.load_real_datasets(data_directory, ("penguins", "churn", "check_times")),
        Dataset("Friedman, 100,000 rows", tables.make_friedman(100_000, 8)),
    ]
    dataset_timings = list(map(time_dataset, datasets))
    print_header(
        "Frame's time; cost of lazy, matrix, 4 groups", *(dataset.name for dataset in datasets)
    )
    for label in dataset_timings[0]:
        print_row(f"`{label}`", *(timings_by_call[label] for timings_by_call in dataset_timings))


def time_tasks(n_rows: int) -> dict[str, str]:
    calls_by_interface = [TaskWorkload(n_rows, name).make_calls() for name in get_args(Interface)]
    return {
        label: format_relative_times(
            *(run_setup(calls[label]) for calls in calls_by_interface if label in calls)
        )
        for label in calls_by_interface[0]
    }


def benchmark_tasks(data_directory: Path | None) -> None:
    timings_by_size = list(map(time_tasks, TASK_ROW_COUNTS))
    print_header("Frame's time; cost of lazy, 4 groups", *(f"{n:,} rows" for n in TASK_ROW_COUNTS))
    for label in timings_by_size[0]:
        print_row(label, *(timings_by_call[label] for timings_by_call in timings_by_size))


if __name__ == "__main__":
    run_benchmarks(__doc__, {"interfaces": benchmark_interfaces, "tasks": benchmark_tasks})
