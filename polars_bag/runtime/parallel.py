"""Interruptible task execution on threads or on a joblib backend, with progress bars.

Tasks that run on threads must not call polars: inside a lazy query, that can deadlock.
"""

import contextlib
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import polars as pl

from polars_bag.runtime.backends import Backend, get_configured_backend
from polars_bag.runtime.checks import validate_choice, validate_integer
from polars_bag.runtime.interrupts import (
    POLL_INTERVAL_SECONDS,
    active_batches,
    raise_if_interrupted,
    wait_for_result,
)
from polars_bag.runtime.messages import is_interactive_session
from polars_bag.runtime.types import Array

Task = TypeVar("Task")
Result = TypeVar("Result")

_MAX_THREADS = 1024
_MAX_PENDING_PER_THREAD = 4
_PROGRESS_DELAY_SECONDS = 2.0
_MIN_SECONDS_PER_THREAD = 1e-3
_MIN_BLOCKING_SECONDS = 0.015  # for shorter jobs, the calling thread also runs tasks

_thread_state = threading.local()
_max_pool_size = 1


def count_threads() -> int:
    """Return the largest polars thread pool size seen; polars reports 1 in a streaming query."""
    global _max_pool_size
    _max_pool_size = max(_max_pool_size, pl.thread_pool_size())
    return _max_pool_size


@contextlib.contextmanager
def get_stop_flag() -> Iterator[Array]:
    """Yield a stop flag for a long kernel to poll; raise CancelledError on exit if it is set."""
    stop_flag = getattr(_thread_state, "stop", np.zeros(1, np.bool_))
    yield stop_flag
    if stop_flag[0]:
        raise CancelledError


def raise_if_cancelled() -> None:
    """Raise a pending CancelledError or KeyboardInterrupt. Long Python loops must call this."""
    with get_stop_flag():
        raise_if_interrupted()


@dataclass(frozen=True)
class Workers:
    """A task executor. Its map methods call `function(task)` and yield results in task order."""

    n_threads: int
    progress: bool | None = None
    backend: Backend | None = None
    uses_calling_thread: bool = False

    @classmethod
    def from_thread_pool(cls) -> "Workers":
        """Return a thread executor. Concurrent streaming batches share the threads equally."""
        return cls(max(count_threads() // (len(active_batches) or 1), 1))

    @classmethod
    def from_arguments(cls, n_threads: int | None, progress: bool | None) -> "Workers":
        """Validate `n_threads` and `progress`, and use the calling thread's joblib backend."""
        validate_choice("progress", progress, (None, True, False))
        thread_count = count_threads() if n_threads is None else n_threads
        return cls(
            validate_integer("n_threads", thread_count, 1, _MAX_THREADS),
            progress,
            get_configured_backend(),
        )

    def with_polars_calls(self, calls_polars: bool = True) -> "Workers":
        """Return a copy whose tasks, if `calls_polars`, run on the calling thread or a backend."""
        return replace(self, uses_calling_thread=calls_polars)

    @property
    def n_workers(self) -> int:
        return self.n_threads if self.backend is None else self.backend.n_workers

    def choose_thread_count(self, estimated_seconds: float) -> int:
        return max(min(self.n_threads, int(estimated_seconds / _MIN_SECONDS_PER_THREAD)), 1)

    def distribute_tasks(
        self,
        function: Callable[[Task], Result],
        tasks: Sequence[Task],
        estimated_seconds: float,
        label: str,
    ) -> Generator[Result, None, None]:
        """Apply `function` to `tasks` on the backend, or with `map` if there is no backend."""
        if self.backend is None:
            return self.map(function, tasks, estimated_seconds, label)
        return self.track_progress(self.backend.map(function, tasks), len(tasks), label)

    def map(
        self,
        function: Callable[[Task], Result],
        tasks: Sequence[Task],
        estimated_seconds: float,
        label: str = "",
    ) -> Generator[Result, None, None]:
        """Apply `function` to `tasks` on threads; `estimated_seconds` limits the thread count.

        An empty `label` disables the progress bar.
        """
        n_threads = min(self.choose_thread_count(estimated_seconds), len(tasks))
        # A single worker thread is useful only to let the calling thread handle Ctrl-C.
        if self.uses_calling_thread or (
            n_threads <= 1 and estimated_seconds < POLL_INTERVAL_SECONDS
        ):
            return self.track_progress((function(task) for task in tasks), len(tasks), label)
        caller_runs_tasks = estimated_seconds < _MIN_BLOCKING_SECONDS
        return self.track_progress(
            _map_on_threads(function, tasks, n_threads, caller_runs_tasks), len(tasks), label
        )

    def track_progress(
        self, results: Generator[Result, None, None], n_tasks: int, label: str
    ) -> Generator[Result, None, None]:
        """Yield `results` with a progress bar, which is delayed unless `progress` is True."""
        display_time = time.monotonic() + (0 if self.progress else _PROGRESS_DELAY_SECONDS)
        progress_bar = None
        with contextlib.ExitStack() as exit_stack:
            exit_stack.callback(results.close)
            for n_completed, result in enumerate(results):
                raise_if_interrupted()
                has_delay_elapsed = (
                    label and progress_bar is None and time.monotonic() >= display_time
                )
                if has_delay_elapsed and (
                    is_interactive_session() if self.progress is None else self.progress
                ):
                    progress_bar = exit_stack.enter_context(
                        _create_progress_bar(label, n_completed, n_tasks)
                    )
                if progress_bar is not None:
                    progress_bar.update()
                yield result


SERIAL_WORKERS = Workers(1, progress=False, uses_calling_thread=True)  # for use inside a task


def _map_on_threads(
    function: Callable[[Task], Result],
    tasks: Sequence[Task],
    n_threads: int,
    caller_runs_tasks: bool,
) -> Generator[Result, None, None]:
    stop_flag = np.zeros(1, np.bool_)
    thread_name_prefix = f"polars_bag_{id(stop_flag)}_"
    # Create a pool per call, because a persistent pool deadlocks after a fork.
    pool = ThreadPoolExecutor(
        n_threads - caller_runs_tasks,
        thread_name_prefix,
        lambda: setattr(_thread_state, "stop", stop_flag),
    )
    pending_tasks: deque[tuple[Task, Future[Result]]] = deque()

    def pop_next_result() -> Result:
        for i, (task, future) in enumerate(list(pending_tasks) if caller_runs_tasks else ()):
            if not pending_tasks[0][1].done() and future.cancel():
                pending_tasks[i] = task, Future()
                pending_tasks[i][1].set_result(function(task))
        return wait_for_result(pending_tasks.popleft()[1])

    try:
        for task in tasks:
            pending_tasks.append((task, pool.submit(function, task)))
            if (
                len(pending_tasks) > _MAX_PENDING_PER_THREAD * n_threads
            ):  # bounds the buffered results
                yield pop_next_result()
        while pending_tasks:
            yield pop_next_result()
    finally:
        stop_flag[0] = True
        pool.shutdown(cancel_futures=True)
        # The pool does not register a thread if KeyboardInterrupt is raised while it starts.
        for thread in threading.enumerate():
            if thread.name.startswith(thread_name_prefix):
                time.sleep(POLL_INTERVAL_SECONDS)  # allow the thread time to start
                if thread.is_alive():
                    thread.join()


def _create_progress_bar(label: str, n_completed: int, n_tasks: int) -> Any:
    from tqdm import tqdm

    class ProgressBar(tqdm):  # type: ignore[misc]
        monitor_interval = 0  # its monitor thread would outlive the call

    bar_format = "{l_bar}{bar}| {remaining} left"
    return ProgressBar(
        desc=label,
        initial=n_completed,
        total=n_tasks,
        leave=False,
        bar_format=bar_format,
        file=sys.stderr,
    )


def split_range(item_count: int, max_size: int) -> list[tuple[int, int]]:
    """Split `range(item_count)` into (start, stop) pairs of at most `max_size` items."""
    return [(start, min(start + max_size, item_count)) for start in range(0, item_count, max_size)]


def split_range_evenly(item_count: int, n_ranges: int) -> list[tuple[int, int]]:
    """Split `range(item_count)` into `min(n_ranges, item_count)` near-equal (start, stop) pairs."""
    n_ranges = min(n_ranges, item_count)
    return [(item_count * i // n_ranges, item_count * (i + 1) // n_ranges) for i in range(n_ranges)]
