"""Files of imputers and anomaly forests: their validation, and what they disclose."""

import copy
import os
import pickle
import random
from collections import defaultdict

import numpy as np
import polars as pl
import pytest

import polars_bag as pb
from polars_bag.kernels.prediction.decision_rule import Calibration
from polars_bag.kernels.tree.layout import LEAF, ORDERED, decode_keys, get_tree_nodes
from polars_bag.preparation import imputation_models
from polars_bag.storage import container
from tests.consistency.options import make_table
from tests.consistency.test_table_models import KINDS
from tests.interfaces import save_and_load
from tests.storage.test_disclosure import FEATURES, STAFF
from tests.storage.test_fuzz import FUZZ_ITERATION_COUNT, mutate_document, suppress_input_errors


@pytest.mark.parametrize("kind", KINDS)
def test_mutated_document_is_rejected_or_loads_as_usable_model(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    fit_model, method_name, options = KINDS[kind]
    frame = make_table("binary", 0, row_count=30).select("z", "count", "day", "color")
    path = tmp_path / "model.bag"
    fit_model(frame, seed=0).save(path)
    document = container.read_document(path)
    for column_entry in document.get("columns", []):
        del column_entry["models"][:-1]  # for speed
    new_rows = pl.concat([frame, frame.clear(1)])
    loaded_model_count = 0
    for seed in range(FUZZ_ITERATION_COUNT):
        mutated_document = copy.deepcopy(document)
        mutate_document(mutated_document, random.Random(seed))
        container.write_document(path, mutated_document)
        try:
            model = pb.load(path)
        except pb.InputError:
            continue
        loaded_model_count += 1
        with suppress_input_errors("lacks|trained on|cannot represent"):
            assert getattr(new_rows.bag, method_name)(model, **options).height == new_rows.height
        model.save(path)
    assert 0 < loaded_model_count < FUZZ_ITERATION_COUNT / 2


@pytest.mark.parametrize("kind", KINDS)
def test_model_omits_identifiers_rare_categories_and_exact_values(kind, tmp_path):
    names = [f"common{i % 3}" for i in range(150)] + [f"secret{i}" for i in range(110)]
    frame = pl.DataFrame(
        {
            "name": pl.Series(names).cast(pl.Enum(sorted(set(names)))),
            "email": [f"secret{i}@example.org" for i in range(260)],
            "account": 2**60 + np.arange(260) * 1001,
        }
    )
    model = KINDS[kind][0](frame, seed=0)
    model.save(tmp_path / "model.bag")
    for content in ((tmp_path / "model.bag").read_bytes(), pickle.dumps(model)):
        assert b"common1" in content
        assert b"secret" not in content
    document = container.read_document(tmp_path / "model.bag")
    assert [feature["marks"] for feature in document["features"]] == [None, None]


def read_leaves(imputer):
    """Return the mean, the size and the (min, max) per feature of each leaf that predicts `y`."""
    leaves = []
    for model in imputer._state.columns[0].models:
        for tree_index in range(model.forest.trees.n_members):
            nodes, sizes = get_tree_nodes(model.forest.trees, tree_index)
            payloads = decode_keys(nodes["payload"]).tolist()
            stack = [(0, {name: (STAFF[name].min(), STAFF[name].max()) for name in FEATURES})]
            while stack:
                index, box = stack.pop()
                _, left, column_slot, kind, _ = nodes[index].item()
                if kind == LEAF:
                    leaves.append((payloads[index], sizes[index], list(box.values())))
                    continue
                assert kind == ORDERED
                left_box, right_box = dict(box), dict(box)
                if not np.isnan(payloads[index]):  # otherwise the split is on missing values
                    name, threshold = imputer.features[column_slot - 1], np.ceil(payloads[index])
                    left_box[name] = box[name][0], min(threshold - 1, box[name][1])
                    right_box[name] = max(threshold, box[name][0]), box[name][1]
                stack += [(left, left_box), (left + 1, right_box)]
    return [np.array(field) for field in zip(*leaves, strict=True)]


def test_training_rows_cannot_be_reconstructed_from_imputer_leaves():
    means, sizes, boxes = read_leaves(save_and_load(STAFF.bag.fit_imputer(columns="y", seed=0)))
    boxes_by_mean = defaultdict(list)
    for mean, box in zip(means.round(2), boxes, strict=True):
        boxes_by_mean[mean].append(box)
    reconstructed_rows = {
        (*lower_bounds, mean)
        for mean, leaf_boxes in boxes_by_mean.items()
        if (lower_bounds := np.max(leaf_boxes, axis=0)[:, 0].tolist())
        == np.min(leaf_boxes, axis=0)[:, 1].tolist()
    }
    assert not reconstructed_rows & set(STAFF.rows())
    assert len(set(means.round(2)) & set(STAFF["y"])) <= 5  # coincidences among 500 values
    assert sizes.min() == 3


def test_differences_of_nested_leaves_do_not_give_training_values(monkeypatch):
    # Without a trend or a calibration, the leaves are means of the values themselves.
    monkeypatch.setattr(imputation_models, "fit_linear_trend", lambda *_: None)
    monkeypatch.setattr(imputation_models, "fit_linear_calibration", lambda *_: Calibration())
    frame = STAFF[:40].select("age", "y")
    trees = frame.bag.fit_imputer(columns="y", seed=0)._state.columns[0].models[-1].forest.trees
    is_leaf = trees.nodes["kind"] == LEAF
    sums = np.unique(decode_keys(trees.nodes["payload"][is_leaf]) * trees.sizes[is_leaf])
    assert not np.isin(frame["y"].to_numpy(), (sums[:, None] - sums).round(2)).any()


def test_imputer_omits_extremes_and_values_of_fewer_than_three_rows(tmp_path):
    frame = STAFF[:100].with_columns(
        illness=pl.Series(["secret_a", "secret_b", "secret_b"] + ["common"] * 97),
        bonus=pl.Series([1234.56] + [None] * 99),
    )
    with pytest.warns(UserWarning, match="'bonus' keeps its missing values.* needs 3 observed"):
        imputer = frame.bag.fit_imputer(seed=0)
    imputer.save(tmp_path / "model.bag")
    private_values = [1234.56, *frame["y"].sort()[[0, 1, -2, -1]]]
    for content in ((tmp_path / "model.bag").read_bytes(), pickle.dumps(imputer)):
        assert b"common" in content
        assert b"secret" not in content
        for value in private_values:
            assert np.float64(value).tobytes() not in content
            assert repr(value).encode() not in content
    assert imputer._state.columns[imputer._state.column_names.index("y")].domain.to_list() == (
        frame["y"].sort()[[2, -3]].to_list()
    )


def test_load_checks_the_requested_kind(iris, tmp_path):
    path = tmp_path / "imputer.bag"
    iris.bag.fit_imputer(columns="species").save(path)
    assert pb.load(path, kind=pb.Imputer).columns == ["species"]
    with pytest.raises(pb.InputError, match=r"`kind` is Forest, but .* contains Imputer"):
        pb.load(path, kind=pb.Forest)
    with pytest.raises(pb.InputError, match="`kind` must be a model class"):
        pb.load(path, kind="imputer")
