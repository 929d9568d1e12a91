"""SIGINT latency of each public method, and whether `fit` works afterwards. Linux only."""

import os
import signal
import tempfile
import threading
import time
import warnings
from pathlib import Path

import numpy as np

from benchmarks.harness import print_header, print_row, run_benchmarks, run_in_subprocess
from benchmarks.stress_cases import Call, Workload, run_setup
from benchmarks.tables import make_friedman
from benchmarks.task_cases import TaskWorkload

TASKS_SPEC = "tasks"
TIMEOUT_SECONDS = 20  # Python ignores a KeyboardInterrupt that is raised in a weakref callback


def _measure_latency(call: Call, signal_delay: float) -> float:
    """Run `call` in a loop, send SIGINT after `signal_delay` seconds, and return the latency."""
    signal_time = time.monotonic() + signal_delay
    try:
        try:
            threading.Timer(signal_delay, os.kill, (os.getpid(), signal.SIGINT)).start()
            while time.monotonic() < signal_time + TIMEOUT_SECONDS:
                call()
        finally:
            time.sleep(0.001)  # Python raises a second KeyboardInterrupt after that of polars
    except KeyboardInterrupt:
        pass
    return time.monotonic() - signal_time


def _make_calls(spec_name: str, n_rows: int, directory: Path) -> dict[str, Call]:
    if spec_name == TASKS_SPEC:
        return TaskWorkload(n_rows).make_calls()
    workload = Workload.from_spec(spec_name, n_rows, directory)
    lazy_bag = workload.frame.lazy().bag
    model = workload.model
    calls = workload.make_calls()
    return {name: call for name, call in calls.items() if not name.startswith("plot.")} | {
        "lazy explain": lazy_bag.explain(model).collect,
        "lazy predict": lazy_bag.predict(model, quantiles=None if model.classes else 0.5).collect,
        "lazy bootstrap": lazy_bag.bootstrap("y").collect,
    }


def print_latencies(spec_name: str, n_rows: int, n_signals: int, max_signal_delay: float) -> None:
    warnings.simplefilter("ignore")
    rng = np.random.default_rng(0)
    small_frame = make_friedman(999, 8)
    expected_nodes = small_frame.bag.fit("y", seed=0).nodes()
    with tempfile.TemporaryDirectory() as directory:
        for name, call in _make_calls(spec_name, n_rows, Path(directory)).items():
            latencies = [
                _measure_latency(run_setup(call), signal_delay)
                for signal_delay in rng.random(n_signals) * max_signal_delay
            ]
            print_row(
                name,
                f"{np.median(latencies):.2f}",
                f"{max(latencies):.2f}",
                min(latencies) > -0.01
                and small_frame.bag.fit("y", seed=0).nodes().equals(expected_nodes),
            )


def print_first_fit_latency(signal_delay: float) -> None:
    frame = make_friedman(200_000, 5)
    latency = _measure_latency(lambda: frame.bag.error(frame.bag.fit("y", n_trees=4)), signal_delay)
    print(latency, frame[:99].bag.fit("y").n_trees)


def benchmark_standard_dataset(data_directory: Path | None) -> None:
    """Print SIGINT latencies with a warm JIT cache, and with an empty one (during compilation)."""
    with tempfile.TemporaryDirectory() as empty_directory:
        for cache_state, environment in {
            "warm": {},
            "empty": {"NUMBA_CACHE_DIR": empty_directory},
        }.items():
            print_header(
                f"Call, 30 signals, {cache_state} cache",
                "Median latency, s",
                "Max",
                "Refit matches",
            )
            print(run_in_subprocess(print_latencies, "numbers", 200_000, 30, 0.3, **environment))


def benchmark_edge_cases(data_directory: Path | None) -> None:
    """Print SIGINT latencies for delays up to 2 s, on datasets with long uninterruptible steps."""
    for spec_name in ("depth 6", "1,000 classes", "deep trees"):
        print_header(f"Call, 4 signals, {spec_name}", "Median latency, s", "Max", "Refit matches")
        print(run_in_subprocess(print_latencies, spec_name, 200_000, 4, 2))


def benchmark_tasks(data_directory: Path | None) -> None:
    print_header("Call, 4 signals", "Median latency, s", "Max", "Refit matches")
    print(run_in_subprocess(print_latencies, TASKS_SPEC, 200_000, 4, 1))


def benchmark_first_fit(data_directory: Path | None) -> None:
    """Print latencies of a process's first `fit` and `error`, which load or compile the kernels."""
    print_header("Cache, 30 signals", "Median latency, s", "Max")
    for cache_state, max_signal_delay in {"warm": 1, "cold": 9}.items():
        latencies = []
        for signal_delay in (np.random.default_rng(0).random(30) * max_signal_delay).tolist():
            with tempfile.TemporaryDirectory() as empty_directory:
                environment = {"NUMBA_CACHE_DIR": empty_directory} if cache_state == "cold" else {}
                latencies.append(
                    float(
                        run_in_subprocess(
                            print_first_fit_latency, signal_delay, **environment
                        ).split()[0]
                    )
                )
        print_row(cache_state, f"{np.median(latencies):.2f}", f"{max(latencies):.2f}")


if __name__ == "__main__":
    run_benchmarks(
        __doc__,
        {
            "standard": benchmark_standard_dataset,
            "edge-cases": benchmark_edge_cases,
            "tasks": benchmark_tasks,
            "first-fit": benchmark_first_fit,
        },
    )
