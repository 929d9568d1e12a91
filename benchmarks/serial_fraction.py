"""Measure the part of a call that more threads cannot speed up, and project it to 16 cores.

That part is the CPU time of the calling thread, plus the time for which worker threads hold the
GIL, which py-spy samples. Linux only.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from signal import SIGINT

import polars_bag as pb
from benchmarks import tables
from benchmarks.harness import N_TREES, format_ratio, print_header, print_row, run_benchmarks

N_ROWS = 300_000
PROJECTED_CORE_COUNT = 16
SAMPLES_PER_SECOND = 500
MIN_CPU_SECONDS = 5


def measure_fractions(call: Callable[[], object]) -> tuple[float, float]:
    """Return the fractions of the CPU time of `call` on this thread and under the GIL elsewhere."""
    with tempfile.NamedTemporaryFile("r") as profile_file:
        profiler = subprocess.Popen(
            [
                Path(sys.executable).with_name("py-spy"),
                *("record", "--gil", "--threads", "--nonblocking", "--format", "raw"),
                *("--rate", str(SAMPLES_PER_SECOND), "--pid", str(os.getpid())),
                *("--output", profile_file.name),
            ],
            stdout=subprocess.PIPE,
        )
        profiler.stdout.readline()  # printed when sampling starts
        start_seconds, start_thread_seconds = time.process_time(), time.thread_time()
        while (cpu_seconds := time.process_time() - start_seconds) < MIN_CPU_SECONDS:
            call()
        thread_seconds = time.thread_time() - start_thread_seconds
        profiler.send_signal(SIGINT)
        profiler.communicate()
        # Each line is a call stack and its sample count. Worker threads start in threading.py.
        gil_sample_count = sum(
            int(line.split()[-1]) for line in profile_file if "_bootstrap (threading.py" in line
        )
    return thread_seconds / cpu_seconds, gil_sample_count / SAMPLES_PER_SECOND / cpu_seconds


def make_calls(n_classes: int) -> dict[str, Callable[[], object]]:
    frame = tables.make_friedman(N_ROWS, n_classes=n_classes)
    model = frame.bag.fit("y", seed=0)
    return {
        "`fit`": lambda: frame.bag.fit("y", seed=0),
        "`predict`": lambda: frame.bag.predict(model),
        "`bootstrap`": lambda: frame.bag.bootstrap(
            "y", learner=pb.Bagging(n_trees=N_TREES), estimators="oob", n_replicates=4, seed=0
        ),
    }


def benchmark_serial_fraction(data_directory: Path | None) -> None:
    print_header("Response", "Call", "Calling thread", "GIL in workers", "Projected to 16 cores")
    for response_name, n_classes in [("numeric", 0), ("two classes", 2)]:
        small_frame = tables.make_friedman(1000, n_classes=n_classes)
        small_frame.bag.bootstrap("y", estimators="oob", n_replicates=2)  # JIT warm-up
        for call_name, call in make_calls(n_classes).items():
            fractions = measure_fractions(call)
            speedup = 1 / (sum(fractions) + (1 - sum(fractions)) / PROJECTED_CORE_COUNT)
            percentages = (f"{fraction:.1%}" for fraction in fractions)
            print_row(response_name, call_name, *percentages, format_ratio(speedup))


if __name__ == "__main__":
    run_benchmarks(__doc__, {"serial-fraction": benchmark_serial_fraction})
