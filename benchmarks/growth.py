"""Time and memory scaling of each public method with 10x the training and test rows. Linux only."""

import json
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import polars as pl

import polars_bag as pb
from benchmarks.harness import (
    print_header,
    print_row,
    read_rss_megabytes,
    run_benchmarks,
    run_in_subprocess,
)
from benchmarks.stress_cases import DATASET_SPECS, Call, Workload, run_setup
from benchmarks.tables import load_real_datasets
from benchmarks.task_cases import TaskWorkload
from polars_bag.runtime.memory import trim_heap

REAL_DATASETS = ("letter", "adult", "diamonds", "flights")
TASKS_DATASET = "tasks"
MAX_ROWS = 100_000
MIN_PEAK_MB = 16  # smaller peaks are dominated by allocator noise
# Release freed memory to the OS immediately, or a small call reuses it and its measured peak is 0.
ALLOCATOR_ENVIRONMENT = {
    "MALLOC_MMAP_THRESHOLD_": "65536",
    "_RJEM_MALLOC_CONF": "dirty_decay_ms:0,muzzy_decay_ms:0",
}


def measure_min_cpu_seconds(calls: Sequence[Call]) -> list[float]:
    """Return each call's minimum CPU time. Runs are interleaved to cancel out load variation."""
    calls[0]()  # JIT warm-up
    timings_by_call: list[list[float]] = [[] for _ in calls]
    for round_number in range(1, 4):
        for call, timings in zip(calls, timings_by_call, strict=True):
            deadline = time.monotonic() + 0.07  # limits the repetitions in this round
            while sum(timings) < 5 and (len(timings) < round_number or time.monotonic() < deadline):
                prepared_call = run_setup(call)
                start_time = time.process_time()
                prepared_call()
                timings.append(time.process_time() - start_time)
    return list(map(min, timings_by_call))


def measure_peak_memory(calls: Sequence[Call]) -> list[float]:
    """Return each call's peak RSS in MB, relative to the RSS before the call."""
    peak_megabytes = []
    for prepared_call in map(run_setup, calls):
        trim_heap()
        initial_rss = read_rss_megabytes("VmRSS")
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        prepared_call()
        peak_megabytes.append(read_rss_megabytes("VmHWM") - initial_rss)
    return peak_megabytes


def _load_real_frame(data_directory: str, name: str) -> pl.DataFrame:
    """Load and shuffle dataset `name`, and rename its response to `y` and a feature to `x0`."""
    (dataset,) = load_real_datasets(Path(data_directory), (name,))
    frame = dataset.frame.sample(fraction=1, shuffle=True, seed=0).head(MAX_ROWS)
    numeric_columns = frame.drop(dataset.response).select(pl.selectors.numeric())
    return frame.drop("y", strict=False).rename(
        {dataset.response: "y", numeric_columns.columns[0]: "x0"}
    )


def make_workload(
    dataset_name: str, data_directory: str, row_fraction: float, temporary_directory: Path
) -> Workload | TaskWorkload:
    if dataset_name == TASKS_DATASET:
        return TaskWorkload(int(row_fraction * MAX_ROWS))
    if dataset_name in DATASET_SPECS:
        return Workload.from_spec(dataset_name, int(row_fraction * MAX_ROWS), temporary_directory)
    frame = _load_real_frame(data_directory, dataset_name)
    return Workload(
        frame[: int(row_fraction * frame.height)], {"n_trees": 100}, temporary_directory
    )


def _measure_or_get_error(
    measure_costs: Callable[[Sequence[Call]], list[float]], calls: Sequence[Call]
) -> list[float] | str:
    try:
        return measure_costs(calls)
    except pb.InputError as error:
        return str(error)


def print_costs(dataset_name: str, data_directory: str, is_timed: bool) -> None:
    warnings.simplefilter("ignore")
    # Loading the kernels allocates memory, so the small workload has an extra warm-up run.
    measure_costs, row_fractions = (
        (measure_min_cpu_seconds, (0.1, 1)) if is_timed else (measure_peak_memory, (0.1, 0.1, 1))
    )
    with tempfile.TemporaryDirectory() as temporary_directory:
        workload_calls = [
            make_workload(
                dataset_name, data_directory, row_fraction, Path(temporary_directory)
            ).make_calls()
            for row_fraction in row_fractions
        ]
        costs = {
            call_name: _measure_or_get_error(
                measure_costs, [calls[call_name] for calls in workload_calls]
            )
            for call_name in workload_calls[0]
        }
    print(json.dumps(costs))


def _print_scaling(dataset_names: list[str], data_directory: Path | None) -> None:
    print_header("Table", "Call", "Seconds", "Time ratio", "MB", "Memory ratio")
    for dataset_name in dataset_names:
        seconds_by_call = json.loads(
            run_in_subprocess(print_costs, dataset_name, str(data_directory), True)
        )
        peak_megabytes_by_call = json.loads(
            run_in_subprocess(
                print_costs, dataset_name, str(data_directory), False, **ALLOCATOR_ENVIRONMENT
            )
        )
        for call_name, call_seconds in seconds_by_call.items():
            if isinstance(call_seconds, str):
                print_row(dataset_name, call_name, f"InputError: {call_seconds}")
                continue
            small_seconds, large_seconds = call_seconds
            _, small_input_peak_mb, large_input_peak_mb = peak_megabytes_by_call[call_name]
            time_ratio = f"{large_seconds / small_seconds:.1f}"
            memory_ratio = f"{large_input_peak_mb / max(small_input_peak_mb, MIN_PEAK_MB):.1f}"
            print_row(
                dataset_name,
                call_name,
                f"{large_seconds:.3f}",
                time_ratio,
                round(large_input_peak_mb),
                memory_ratio,
            )


def benchmark_generated_datasets(data_directory: Path | None) -> None:
    _print_scaling(list(DATASET_SPECS), data_directory)


def benchmark_real_datasets(data_directory: Path | None) -> None:
    """Print the scaling on the real datasets, with the default `n_trees=100`."""
    _print_scaling(
        [dataset.name for dataset in load_real_datasets(data_directory, REAL_DATASETS)],
        data_directory,
    )


if __name__ == "__main__":
    run_benchmarks(
        __doc__,
        {
            "generated": benchmark_generated_datasets,
            "real": benchmark_real_datasets,
            "tasks": partial(_print_scaling, [TASKS_DATASET]),
        },
    )
