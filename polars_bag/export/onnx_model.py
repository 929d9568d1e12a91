"""Translation of the trees and the decision rule to ONNX operators."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import polars as pl

from polars_bag.data import dtypes
from polars_bag.data.exposure import ExposureSource
from polars_bag.export.graph import ML_DOMAIN, GraphBuilder, IntegerListAttribute
from polars_bag.export.onnx_inputs import add_feature_matrix
from polars_bag.forest.editing.compact import drop_unused_categories
from polars_bag.forest.inspection.tree_decoding import DecodedNodes, decode_trees
from polars_bag.forest.state import ModelState
from polars_bag.forest.trees import iter_tree_batches
from polars_bag.kernels.prediction.decision_rule import DecisionRule
from polars_bag.kernels.tree.layout import Trees
from polars_bag.kernels.tree.leaves import build_probability_table, decode_leaf_means
from polars_bag.kernels.tree.members import LOG_LINK, MAX_LOG_SCORE, compute_score_indices
from polars_bag.runtime.checks import InputError, format_list, validate_byte_count
from polars_bag.runtime.types import Array
from polars_bag.tasks.leaf_encodings import (
    ClassVoteLeaves,
    LeafEncoding,
    MeanLeaves,
)
from polars_bag.tasks.registry import require_support

_BRANCH_LT, _BRANCH_MEMBER = 1, 6  # values of the `nodes_modes` attribute of TreeEnsemble
_MAX_MODEL_BYTES = 2**31  # size limit of a protocol buffer
_BYTES_PER_NODE = 24
_BYTES_PER_PROBABILITY = 8
# onnxruntime 1.22 and 1.23 treat a root as a leaf if its leaf child and its split child have equal
# indices. With this offset, a tree's first leaf index always exceeds its second split index.
_UNUSED_LEAF_COUNT = 2


def to_onnx(model_state: ModelState) -> onnx.ModelProto:
    require_support(model_state.response.task, "to_onnx")
    if model_state.by:
        raise InputError(
            "a model fitted with `by` groups cannot be exported to ONNX; export each `model[key]`"
        )
    if reserved_names := {"", "prediction", "probabilities"}.intersection(model_state.input_names):
        raise InputError(
            f"an ONNX input cannot be named {format_list(sorted(reserved_names))}; rename that "
            "column"
        )
    # Omit unused categories, as a saved model does.
    model_state = drop_unused_categories(model_state)
    (forest,) = model_state.forests
    graph = GraphBuilder(model_state.input_names)
    _validate_model_size(forest.trees, 0)
    feature_matrix = add_feature_matrix(graph, model_state.features)
    if forest.trees.is_boosted:
        _export_boosted_members(graph, feature_matrix, model_state)
    else:
        _EXPORTER_BY_ENCODING[type(forest.leaf_encoding)](graph, feature_matrix, model_state)
    return graph.build_model()


def _export_mean_leaves(graph: GraphBuilder, feature_matrix: str, model_state: ModelState) -> None:
    (forest,) = model_state.forests
    leaf_means = decode_leaf_means(forest.trees.nodes)
    targets = np.zeros(model_state.n_trees, np.int32)
    prediction_sum = _add_tree_ensemble(graph, feature_matrix, model_state, leaf_means, targets, 1)
    _add_mean_output(graph, prediction_sum, model_state)


def _export_boosted_members(
    graph: GraphBuilder, feature_matrix: str, model_state: ModelState
) -> None:
    (forest,) = model_state.forests
    members = forest.trees.members
    leaf_values = decode_leaf_means(forest.trees.nodes)
    score_indices = compute_score_indices(members)
    scores = _add_tree_ensemble(
        graph, feature_matrix, model_state, leaf_values, score_indices, members.has_output.size
    )
    if (classes := model_state.response.classes) is None:
        exponentials = graph.add_node("Exp", graph.add_node("Min", scores, MAX_LOG_SCORE))
        means = graph.add_node("Where", members.links == LOG_LINK, exponentials, scores)
        _add_mean_output(graph, graph.add_node("ReduceSum", means, [1]), model_state)
        return
    scores = graph.add_node("Reshape", scores, [-1, *members.has_output.shape])
    scores = graph.add_node("Add", scores, np.where(members.has_output, 0, -np.inf))
    probabilities = graph.add_node("Softmax", scores, axis=2)
    probability_sums = graph.add_node("ReduceSum", probabilities, [1], keepdims=0)
    _add_class_outputs(graph, probability_sums, model_state.n_trees, forest.rule, classes)


def _add_mean_output(graph: GraphBuilder, prediction_sum: str, model_state: ModelState) -> None:
    (forest,) = model_state.forests
    mean_prediction = graph.add_node(
        "Div", graph.add_node("Squeeze", prediction_sum, [1]), float(model_state.n_trees)
    )
    if (exposure := model_state.response.exposure) is not None:
        mean_prediction = graph.add_node("Mul", mean_prediction, _add_exposure(graph, exposure))
    graph.add_output("prediction", _calibrate_mean(graph, mean_prediction, forest.rule), float)


def _add_exposure(graph: GraphBuilder, exposure: ExposureSource) -> str | float:
    """Return the constant of `exposure`, or the input for its column, which may be a feature."""
    if exposure.constant is not None:
        return exposure.constant
    if exposure.column is None:
        raise InputError(
            "ONNX export requires the exposure to be a column name or a number; use "
            "`model.with_exposure(name)`"
        )
    if not graph.has_input(exposure.column):
        graph.add_input(exposure.column, float)
    return graph.cast_to_double(exposure.column)


def _export_class_vote_leaves(
    graph: GraphBuilder, feature_matrix: str, model_state: ModelState
) -> None:
    (forest,) = model_state.forests
    rule = forest.rule
    assert model_state.response.classes is not None
    # An ONNX leaf stores one number, so each leaf stores a row index in a probability table.
    probability_tables, table_indices = zip(
        *(
            build_probability_table(forest.trees, tree_index)
            for tree_index in range(model_state.n_trees)
        ),
        strict=True,
    )
    _validate_model_size(forest.trees, rule.n_classes * sum(map(len, probability_tables)))
    table_row_indices = _add_tree_ensemble(
        graph,
        feature_matrix,
        model_state,
        np.concatenate(table_indices).astype(float),
        np.arange(model_state.n_trees),
        model_state.n_trees,
    )
    table_row_indices = graph.add_node("Cast", table_row_indices, to=onnx.TensorProto.INT64)
    probability_sums: Any = 0.0
    for tree_index, probability_table in enumerate(probability_tables):
        probabilities = np.zeros((len(probability_table), rule.n_classes))
        row_indices, vote_indices = np.nonzero(probability_table["probability"])
        probabilities[row_indices, probability_table["label"][row_indices, vote_indices]] = (
            probability_table["probability"][row_indices, vote_indices]
        )
        probability_sums = graph.add_node(
            "Add",
            probability_sums,
            graph.add_node(
                "Gather",
                probabilities,
                graph.add_node("Gather", table_row_indices, tree_index, axis=1),
            ),
        )
    _add_class_outputs(
        graph, probability_sums, model_state.n_trees, rule, model_state.response.classes
    )


_EXPORTER_BY_ENCODING: dict[type[LeafEncoding], Callable[[GraphBuilder, str, ModelState], None]] = {
    MeanLeaves: _export_mean_leaves,
    ClassVoteLeaves: _export_class_vote_leaves,
}


def _validate_model_size(trees: Trees, n_probabilities: int) -> None:
    n_bytes = _BYTES_PER_NODE * len(trees.nodes) + _BYTES_PER_PROBABILITY * n_probabilities
    validate_byte_count(
        "the ONNX model", n_bytes, _MAX_MODEL_BYTES, "lower `n_trees` or `max_depth`"
    )


def _add_tree_ensemble(
    graph: GraphBuilder,
    feature_matrix: str,
    model_state: ModelState,
    leaf_values: Array,
    tree_targets: Array,
    n_targets: int,
) -> str:
    """Add a TreeEnsemble whose trees add their `leaf_values` to the output in `tree_targets`."""
    trees = model_state.forests[0].trees
    attribute_chunks = []
    n_splits = 0
    n_leaves = _UNUSED_LEAF_COUNT
    leaf_values = np.append(np.zeros(_UNUSED_LEAF_COUNT), leaf_values)
    # Decode in batches, since decoded nodes use ten times the memory of the result.
    for first_tree_index, tree_batch in iter_tree_batches(trees):
        nodes = decode_trees(
            tree_batch, model_state.category_counts, np.arange(len(tree_batch.starts) - 1)
        )
        integer_attributes, tensors = _build_attributes(nodes, n_splits, n_leaves)
        integer_attributes["leaf_targetids"] = tree_targets[
            first_tree_index + nodes.tree_index[nodes.is_leaf]
        ]
        attribute_chunks.append(
            {name: array.astype(np.int32) for name, array in integer_attributes.items()} | tensors
        )
        n_splits = n_splits + len(tensors["nodes_modes"])
        n_leaves = n_leaves + nodes.is_leaf.sum()
    attributes: dict[str, Any] = {
        name: IntegerListAttribute([chunk[name] for chunk in attribute_chunks])
        for name in integer_attributes
    }
    attributes["leaf_targetids"].chunks.insert(0, np.zeros(_UNUSED_LEAF_COUNT, np.int32))
    for name in tensors:
        if len(tensor := np.concatenate([chunk.pop(name) for chunk in attribute_chunks])):
            attributes[name] = tensor
    return graph.add_node(
        "TreeEnsemble",
        feature_matrix,
        domain=ML_DOMAIN,
        n_targets=n_targets,
        leaf_weights=leaf_values,
        **attributes,
    )


def _build_attributes(
    nodes: DecodedNodes, first_split_id: int, first_leaf_id: int
) -> tuple[dict[str, Array], dict[str, Array]]:
    """Return the TreeEnsemble attributes of `nodes`: the integer lists, and the tensors."""
    # ONNX indexes leaves and splits separately, and a single-leaf tree still needs a split.
    is_split = ~nodes.is_leaf | (nodes.node_index == 0)
    split_node_indices = np.flatnonzero(is_split)
    split_ids = first_split_id + np.cumsum(is_split) - 1
    onnx_ids = np.where(nodes.is_leaf, first_leaf_id + np.cumsum(nodes.is_leaf) - 1, split_ids)
    left_children = nodes.left_child_index[split_node_indices]
    right_children = nodes.left_child_index[split_node_indices] + ~nodes.is_leaf[split_node_indices]
    is_categorical = np.diff(nodes.category_offsets)[split_node_indices] > 0
    true_children = np.where(
        is_categorical & ~nodes.is_category_set_left[split_node_indices],
        right_children,
        left_children,
    )
    false_children = left_children + right_children - true_children
    membership_values = np.insert(
        nodes.category_codes.astype(float),
        nodes.category_offsets[split_node_indices[is_categorical] + 1],
        np.nan,
    )
    integer_attributes = {
        "tree_roots": split_ids[nodes.node_index == 0],
        "nodes_featureids": np.maximum(nodes.feature_index[split_node_indices], 0),
        "nodes_missing_value_tracks_true": nodes.is_missing_left[split_node_indices]
        & ~is_categorical,
        "nodes_truenodeids": onnx_ids[true_children],
        "nodes_trueleafs": nodes.is_leaf[true_children],
        "nodes_falsenodeids": onnx_ids[false_children],
        "nodes_falseleafs": nodes.is_leaf[false_children],
    }
    tensors = {
        "nodes_modes": np.where(is_categorical, _BRANCH_MEMBER, _BRANCH_LT).astype(np.uint8),
        "nodes_splits": np.where(
            np.isnan(nodes.threshold[split_node_indices]), 0, nodes.threshold[split_node_indices]
        ),
        "membership_values": membership_values,
    }
    return integer_attributes, tensors


def _calibrate_mean(graph: GraphBuilder, mean_prediction: str, rule: DecisionRule) -> str:
    if not (calibration := rule.calibration).is_active:
        return mean_prediction
    calibrated_mean = graph.add_node(
        "Add", graph.add_node("Mul", mean_prediction, calibration.slope), calibration.offset
    )
    return graph.add_node("Clip", calibrated_mean, calibration.lowest, calibration.highest)


def _add_class_outputs(
    graph: GraphBuilder, probability_sums: str, n_trees: int, rule: DecisionRule, classes: pl.Series
) -> None:
    if (calibration := rule.calibration).is_active:
        smoothed_probabilities = graph.add_node(
            "Add", graph.add_node("Div", probability_sums, float(n_trees)), calibration.floor
        )
        probability_sums = graph.add_node(
            "Mul",
            graph.add_node("Pow", smoothed_probabilities, calibration.power),
            calibration.biases,
        )
    class_scores = graph.add_node("Mul", probability_sums, rule.class_factors)
    if classes.dtype.is_temporal():
        labels = classes.to_physical().to_numpy()
    elif dtypes.is_string(classes.dtype) or classes.dtype in (pl.Decimal, pl.Int128, pl.UInt128):
        labels = np.array(classes.cast(pl.String).to_list(), object)
    else:
        labels = classes.to_numpy()
    probabilities = graph.add_node(
        "Div", class_scores, graph.add_node("ReduceSum", class_scores, [1])
    )
    if rule.has_threshold:
        positive_probability = graph.add_node("Gather", probabilities, rule.positive_class, axis=1)
        is_positive = graph.add_node("GreaterOrEqual", positive_probability, rule.threshold)
        predicted_class = graph.add_node(
            "Where", is_positive, rule.positive_class, 1 - rule.positive_class
        )
    else:
        utilities = (
            graph.add_node("MatMul", class_scores, -rule.costs[:-1])
            if len(rule.costs)
            else class_scores
        )
        predicted_class = graph.add_node("ArgMax", utilities, axis=1, keepdims=0)
    graph.add_output("prediction", graph.add_node("Gather", labels, predicted_class), labels.dtype)
    graph.add_output("probabilities", probabilities, float, rule.n_classes)
