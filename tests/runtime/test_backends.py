"""With a joblib backend, tasks run on its workers and return the same results as local runs."""

import os
import pickle
import runpy
from contextlib import contextmanager
from functools import partial
from unittest import mock

import joblib
import numpy as np
import polars as pl
import pytest
from distributed import Client, LocalCluster
from joblib.externals.loky import get_reusable_executor
from polars.testing import assert_frame_equal

import polars_bag as pb
from polars_bag.forest.training import trainer
from polars_bag.runtime.parallel import Workers
from tests.helpers import ROOT, make_sales_frame

TABLE = make_sales_frame(300)
BOOTSTRAP_OPTIONS = {"learner": pb.Bagging(n_trees=3), "n_replicates": 12, "seed": 0}
JOBS = {
    "trees": lambda: TABLE.bag.fit("y", n_trees=12, seed=0).nodes(),
    "boosted groups": lambda: TABLE.bag.fit("y", boost=True, n_trees=9, by="shop", seed=0).nodes(),
    "groups": lambda: TABLE.bag.fit("y", n_trees=4, by="shop", seed=0).grow(3).nodes(),
    "replicates": lambda: TABLE.bag.bootstrap("y", **BOOTSTRAP_OPTIONS),
    "lazy replicates": lambda: (
        TABLE.lazy().bag.bootstrap("y", by="shop", **BOOTSTRAP_OPTIONS).collect()
    ),
}


def start_cluster(**options):
    return LocalCluster(host="127.0.0.1", dashboard_address=None, threads_per_worker=1, **options)


@pytest.fixture(scope="module")
def client():
    with start_cluster(n_workers=2) as cluster, Client(cluster) as client:
        yield client


@pytest.fixture(scope="module")
def loky():
    yield
    get_reusable_executor(reuse=True).shutdown()


@pytest.fixture(params=["loky", "dask"])
def use_workers(request):
    """Return a factory for a context manager that dispatches tasks to two worker processes."""
    request.getfixturevalue("loky" if request.param == "loky" else "client")
    return lambda: joblib.parallel_config(backend=request.param, n_jobs=2)


def forbid_local_training(monkeypatch):
    monkeypatch.setattr(
        trainer, "grow_trees", lambda *_: pytest.fail("`grow_trees` ran in the parent process")
    )


def distribute_tasks(function, shared_data, n_tasks):
    return Workers.from_arguments(None, False).distribute_tasks(
        partial(function, shared_data), range(n_tasks), 1, "tasks"
    )


@pytest.mark.parametrize("job_name", JOBS)
def test_distributed_result_equals_local_result(use_workers, job_name, monkeypatch):
    expected = JOBS[job_name]()
    forbid_local_training(monkeypatch)
    with use_workers():
        assert_frame_equal(JOBS[job_name](), expected, check_exact=True)


def test_concurrent_lazy_queries_use_backend_captured_at_construction(use_workers, monkeypatch):
    frames = [TABLE, TABLE[:200], TABLE[100:]]
    expected = pl.concat([frame.bag.bootstrap("y", **BOOTSTRAP_OPTIONS) for frame in frames])
    forbid_local_training(monkeypatch)
    with use_workers():
        query = pl.concat(
            [frame.lazy().bag.bootstrap("y", **BOOTSTRAP_OPTIONS) for frame in frames]
        )
    assert_frame_equal(query.collect(), expected, check_exact=True)


def test_callable_learner_runs_in_worker_processes(use_workers):
    parent_pid = os.getpid()

    def fit_learner(train):
        return lambda test: np.full(test.height, float(os.getpid() == parent_pid))

    frame = TABLE.with_columns(y=0.0)
    with use_workers():
        replicates = frame.bag.bootstrap(
            "y", task="regression", **BOOTSTRAP_OPTIONS | {"learner": fit_learner}
        )
    assert set(replicates["value"]) == {0}


def test_worker_exception_preserves_its_type(client):
    with joblib.parallel_config(backend="dask"), pytest.raises(pb.InputError, match="`learner`"):
        TABLE.bag.bootstrap("y", learner=lambda train: None)


def test_loky_workers_are_reused_across_fits(loky):
    def fit_and_get_worker_pids():
        JOBS["trees"]()
        return set(get_reusable_executor(reuse=True)._processes)

    with joblib.parallel_config(backend="loky", n_jobs=2):
        assert fit_and_get_worker_pids() == fit_and_get_worker_pids() != set()


def test_loky_workers_share_one_memory_mapped_table(loky, monkeypatch):
    def get_memmap_filename(payload, batch):
        return [payload.base.filename if type(payload) is np.ndarray else payload.filename]

    monkeypatch.setattr("polars_bag.runtime.backends._run_batch", get_memmap_filename)
    with joblib.parallel_config(backend="loky", n_jobs=2):
        memmap_filenames = list(distribute_tasks(max, np.zeros(10**6), 8))
    assert len(memmap_filenames) == 8
    assert len(set(memmap_filenames)) == 1


def test_table_is_transferred_to_each_dask_worker_at_most_once(client):
    def count_received_bytes(dask_worker):
        """Return the number of bytes that `dask_worker` received from other workers."""
        return sum(entry["total"] for entry in dask_worker.transfer_incoming_log)

    table = np.random.default_rng(0).random(10**6)
    initial_bytes = client.run(count_received_bytes)
    with (
        joblib.parallel_config(backend="dask"),
        record_submission_sizes(client) as submission_sizes,
    ):
        assert list(distribute_tasks(lambda rows, i: rows[i], table, 40)) == list(table[:40])
    assert len(submission_sizes) > 4
    assert sum(submission_sizes) < 1.1 * table.nbytes
    assert all(
        received_bytes - initial_bytes[address] < 1.1 * table.nbytes
        for address, received_bytes in client.run(count_received_bytes).items()
    )


@contextmanager
def record_submission_sizes(client):
    """Yield a list that records the pickled size of each task that `client` submits."""
    submission_sizes = []
    original_submit = client.submit

    def record_and_submit(function, *arguments, **options):
        submission_sizes.append(len(pickle.dumps(arguments)))
        return original_submit(function, *arguments, **options)

    with mock.patch.object(client, "submit", record_and_submit):
        yield submission_sizes


@pytest.mark.filterwarnings("error::UserWarning")
def test_distributed_out_of_core_fit_equals_local_fit(client, tmp_path, capsys):
    TABLE.write_parquet(tmp_path / "table.parquet")
    scan = pl.scan_parquet(tmp_path / "table.parquet")
    options = {"n_trees": 8, "max_rows": TABLE.height // 4, "seed": 0}
    with joblib.parallel_config(backend="dask"):
        distributed_model = scan.bag.fit("y", **options)
    assert distributed_model.nodes().equals(scan.bag.fit("y", **options).nodes())
    runpy.run_path(ROOT / "examples" / "larger_than_memory.py")["main"]()
    assert "100 trees" in capsys.readouterr().out


@pytest.mark.parametrize("max_rows", [None, TABLE.height // 4])
def test_worker_crash_does_not_change_result(client, tmp_path, max_rows):
    def inject_worker_crash(marker_path):
        """Patch `_BatchGrower` so that the first worker to start a second batch exits."""

        grow_batch = trainer._BatchGrower.__call__
        started_tasks = []

        def grow_or_exit(grower, task):
            started_tasks.append(task)
            if len(started_tasks) > 1 and not marker_path.exists():
                marker_path.touch()
                os._exit(1)
            return grow_batch(grower, task)

        trainer._BatchGrower.__call__ = grow_or_exit

    def fit_and_get_nodes():
        return TABLE.lazy().bag.fit("y", n_trees=12, max_rows=max_rows, seed=0).nodes()

    expected = fit_and_get_nodes()
    client.wait_for_workers(2)
    client.run(inject_worker_crash, tmp_path / "died")
    with joblib.parallel_config(backend="dask"):
        assert_frame_equal(fit_and_get_nodes(), expected, check_exact=True)
    assert (tmp_path / "died").exists()


def test_single_thread_dask_cluster_executes_tasks():
    cluster = start_cluster(n_workers=1, processes=False, protocol="tcp")
    with cluster, Client(cluster, set_as_default=False) as client:
        with joblib.parallel_config(backend="dask", client=client):
            actual = JOBS["trees"]()
        assert client.run(lambda dask_worker: dask_worker.state.executed_count).popitem()[1] > 1
    assert_frame_equal(actual, JOBS["trees"](), check_exact=True)


def test_multiprocessing_backend_is_rejected():
    with (
        joblib.parallel_config(backend="multiprocessing"),
        pytest.raises(pb.InputError, match="loky"),
    ):
        TABLE.bag.bootstrap("y")
