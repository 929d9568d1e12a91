"""Backward compatibility: files from earlier releases load and reproduce the recorded outputs."""

import json
from functools import partial

import numpy as np
import pytest

import polars_bag as pb
from polars_bag.storage import container
from tests.storage.frozen import FORMAT_DIRECTORIES, MODEL_PATHS, compute_outputs, make_test_rows
from tests.storage.frozen_tasks import compute_task_outputs

parametrize_model_paths = pytest.mark.parametrize(
    "path", MODEL_PATHS, ids=lambda path: f"{path.parent.name}/{path.name}"
)


@parametrize_model_paths
def test_golden_files_reproduce_recorded_outputs(path):
    expected = json.loads(
        path.with_suffix(".json").read_text(), parse_float=parse_approximate_float
    )
    actual = compute_outputs(pb.load(path.with_suffix(".bag")), path)
    # `psi` is not a prediction and its bins changed after recording, so compare only its length.
    assert len(actual.pop("psi", ())) == len(expected.pop("psi", ()))
    assert actual == expected


@parametrize_model_paths
def test_golden_file_outputs_are_unchanged_after_resaving(path, tmp_path):
    model = pb.load(path.with_suffix(".bag"))
    model.save(tmp_path / "new.bag", quantiles=True, training_data=path.name.endswith("whole"))
    assert compute_outputs(pb.load(tmp_path / "new.bag"), path) == compute_outputs(model, path)


@pytest.mark.parametrize(
    "path", sorted(FORMAT_DIRECTORIES[3].glob("task-*.json")), ids=lambda path: path.stem
)
def test_golden_task_files_reproduce_recorded_outputs(path):
    # A causal model's bounds use a t quantile, which differs by 1e-11 between SciPy versions.
    parse_float = partial(parse_approximate_float, tolerance=1e-9)
    expected = json.loads(path.read_text(), parse_float=parse_float)
    model = pb.load(path.with_suffix(".bag"))
    assert compute_task_outputs(model, path.stem.removeprefix("task-")) == expected


def test_weighted_format_2_file_reproduces_recorded_interval():
    """Version 0.2.0 recorded these bounds, after fitting on rows 0 to 69 with weights (w + 1)³."""
    model = pb.load(FORMAT_DIRECTORIES[2] / "uneven-whole.bag")
    bounds = make_test_rows()[:1].bag.predict(model, interval=0.8)["lower", "upper"].row(0)
    assert bounds == pytest.approx((-6.292095094410006, 13.18545501636875))


def parse_approximate_float(text, tolerance=1e-12):
    return pytest.approx(float(text), rel=tolerance, abs=tolerance)


@pytest.mark.parametrize("version", FORMAT_DIRECTORIES)
def test_golden_files_cover_all_node_kinds_and_optional_fields(version):
    documents = list(map(container.read_document, FORMAT_DIRECTORIES[version].glob("*.bag")))
    documents = [document for document in documents if "kind" not in document]
    forests = [forest for document in documents for forest in document["groves"]]
    assert set(np.concatenate([forest["nodes"]["kind"] for forest in forests])) == {0, 1, 2, 3}
    assert any(len(forest["votes"]["label"]) for forest in forests)
    if version > 1:
        assert all(any(document[field] for document in documents) for field in ("parts", "trials"))
        assert all(
            any(forest[field] for forest in forests)
            for field in ("calibration", "misses", "profile")
        )
