"""Serialization of one group's trees and training data."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from polars_bag.data.exposure import MAX_EXPOSURE, MIN_EXPOSURE
from polars_bag.data.feature_schema import Feature
from polars_bag.data.rank_encoding import rank_table
from polars_bag.forest.decision import DecisionParameters
from polars_bag.forest.error_model import ErrorModel
from polars_bag.forest.settings import Bagging
from polars_bag.forest.state import (
    CompactState,
    ConformityScores,
    GroupForest,
    ModelState,
    RunFingerprint,
    TrainingData,
    TrainingState,
    TreeRun,
)
from polars_bag.forest.training.bag_sampling import SAMPLING_SCHEME, build_bag_sampler
from polars_bag.kernels.data.ranks import restore_values
from polars_bag.kernels.prediction.decision_rule import Calibration, DecisionRule
from polars_bag.kernels.prediction.leaf_responses import LeafResponses
from polars_bag.kernels.tree.layout import NODE, VOTE, Trees
from polars_bag.kernels.tree.members import NO_MEMBERS, Members
from polars_bag.runtime.checks import validate_integer
from polars_bag.runtime.parallel import Workers
from polars_bag.runtime.types import Array
from polars_bag.storage.profiles import deserialize_profile, serialize_profile
from polars_bag.storage.validation import (
    MAX_RESPONSE,
    MAX_WEIGHT,
    require_valid_field,
    validate_array,
    validate_leaf_responses,
    validate_members,
    validate_trees,
)
from polars_bag.tasks.leaf_encodings import MeanLeaves
from polars_bag.tasks.response import Response

JsonObject = Mapping[str, Any]

_FILE_KEY_BY_FIELD = {"payload": "cut", "column_slot": "slot", "sample_count": "copies"}


def serialize_forest(forest: GroupForest, feature_names: Sequence[str]) -> JsonObject:
    trees = forest.trees
    forest_source = forest.source
    calibration = forest.rule.calibration
    is_compact = isinstance(forest_source, CompactState)
    leaf_responses = (
        forest_source.leaf_responses if isinstance(forest_source, CompactState) else None
    )
    return {
        **serialize_tree_arrays(trees),
        "members": _serialize_members(trees.members) if trees.is_boosted else None,
        "baseline": forest.rule.baseline,
        "default": forest.rule.default_prediction,
        "default_shares": forest.rule.default_probabilities,
        "profile": serialize_profile(forest_source.profile, feature_names) if is_compact else None,
        "calibration": calibration._asdict() if calibration.is_active else None,
        "misses": None if forest.conformity_scores is None else forest.conformity_scores._asdict(),
        "total_weight": forest.total_weight,
        "origins": forest_source.runs if is_compact else [],
        "responses": None if leaf_responses is None else _serialize_leaf_responses(leaf_responses),
        "sample": _serialize_training_state(forest_source)
        if isinstance(forest_source, TrainingState)
        else None,
    }


def deserialize_forest(
    forest_entry: JsonObject,
    model_state: ModelState,
    decision_parameters: DecisionParameters,
    training_data: TrainingData | None,
) -> GroupForest:
    task = model_state.response.task
    trees = _deserialize_trees(forest_entry, model_state)
    rule = _deserialize_rule(forest_entry, decision_parameters)
    total_weight = float(forest_entry["total_weight"])
    require_valid_field(0 < total_weight < MAX_WEIGHT, "total weight")
    conformity_scores = (
        None
        if forest_entry["misses"] is None
        else _deserialize_conformity_scores(forest_entry["misses"])
    )
    if training_data is not None:
        runs = tuple(
            _deserialize_run(run_entry, training_data, trees.is_boosted)
            for run_entry in forest_entry["sample"]["plantings"]
        )
        if not trees.is_boosted:  # a boosted tree's sizes count all training rows
            _validate_bag_sizes(trees, runs)
        return GroupForest(
            task, trees, rule, total_weight, TrainingState(training_data, runs), conformity_scores
        )
    require_valid_field(forest_entry["sample"] is None, "training rows")
    require_valid_field(
        forest_entry["responses"] is None
        or ("quantiles" in task.capabilities and not trees.is_boosted),
        "responses",
    )
    fingerprints = tuple(
        RunFingerprint(str(response_digest), int(seed), validate_integer("n_trees", n_trees, 1))
        for response_digest, seed, n_trees in forest_entry["origins"]
    )
    profile = deserialize_profile(forest_entry["profile"], model_state.features)
    leaf_responses = (
        None
        if forest_entry["responses"] is None
        else _deserialize_leaf_responses(forest_entry["responses"], trees)
    )
    return GroupForest(
        task,
        trees,
        rule,
        total_weight,
        CompactState(fingerprints, leaf_responses, profile),
        conformity_scores,
    )


def _deserialize_rule(entry: JsonObject, decision_parameters: DecisionParameters) -> DecisionRule:
    response = decision_parameters.response
    default_prediction = float(entry["default"])
    baseline, default_probabilities = (
        validate_array(entry[name], np.float64, response.n_outputs)
        for name in ("baseline", "default_shares")
    )
    require_valid_field(
        np.abs([default_prediction, *baseline]) < MAX_RESPONSE, "default prediction"
    )
    rule = DecisionRule(
        response.n_classes,
        default_prediction,
        default_probabilities,
        baseline,
        np.ones(len(baseline)),
        decision_parameters.costs,
    )
    if entry["calibration"] is not None:
        calibration = _deserialize_calibration(entry["calibration"], response.n_classes)
        rule = rule._replace(calibration=calibration)
    require_valid_field(response.task.is_valid_rule(rule), "class probabilities or calibration")
    return rule._replace(class_factors=decision_parameters.build_rule(baseline).class_factors)


def _deserialize_calibration(entry: JsonObject, n_classes: int) -> Calibration:
    parameters: dict[str, Any] = {
        name: float(entry[name])
        for name in ("power", "floor", "offset", "slope", "lowest", "highest")
    }
    calibration = Calibration(
        True, biases=validate_array(entry["biases"], np.float64, n_classes)
    )._replace(**parameters)
    require_valid_field(np.abs([*parameters.values()]) < MAX_RESPONSE, "calibration")
    return calibration


def _deserialize_conformity_scores(entry: JsonObject) -> ConformityScores:
    scores = validate_array(entry["scores"], np.float64)
    require_valid_field(scores[:-1] <= scores[1:], "conformity scores")
    score_flags = (bool(entry[name]) for name in ("is_held_out", "uses_prior", "is_nonnegative"))
    return ConformityScores(scores, _deserialize_error_model(entry["error_model"]), *score_flags)


def _deserialize_error_model(entry: Sequence[Any]) -> ErrorModel:
    floor, std_weight, magnitude_weight = map(float, entry[:3])
    bin_edges = validate_array(entry[3], np.float64)
    coefficients = [validate_array(array, np.float64, len(bin_edges) + 1) for array in entry[4:]]
    error_model = ErrorModel(floor, std_weight, magnitude_weight, bin_edges, *coefficients)
    nonnegative_parameters = np.r_[
        floor, std_weight, magnitude_weight, error_model.scale_intercepts, error_model.scale_slopes
    ]
    require_valid_field(
        len(coefficients) == 4 and (nonnegative_parameters >= 0).all(), "error model"
    )
    require_valid_field(
        np.abs(np.concatenate([nonnegative_parameters, bin_edges, *coefficients])) < MAX_RESPONSE,
        "error model",
    )
    return error_model


def _get_file_keys(dtype: np.dtype[Any]) -> dict[str, str]:
    return {name: _FILE_KEY_BY_FIELD.get(name, name) for name in dtype.names or ()}


def _serialize_records(records: Array) -> JsonObject:
    return {key: records[name] for name, key in _get_file_keys(records.dtype).items()}


def _deserialize_records(entry: JsonObject, dtype: np.dtype[Any]) -> Array:
    file_keys = _get_file_keys(dtype)
    records = np.empty(len(entry[next(iter(file_keys.values()))]), dtype)
    for name, key in file_keys.items():
        records[name] = validate_array(entry[key], dtype[name], len(records))
    return records


def serialize_tree_arrays(trees: Trees) -> JsonObject:
    return {
        "nodes": _serialize_records(trees.nodes),
        "sizes": trees.sizes,
        "sets": trees.sets,
        "votes": _serialize_records(trees.votes),
        "starts": trees.starts,
    }


def deserialize_tree_arrays(entry: JsonObject) -> Trees:
    """Return the trees of `entry`. They are safe to traverse only after `validate_trees`."""
    nodes = _deserialize_records(entry["nodes"], NODE)
    return Trees(
        nodes,
        validate_array(entry["sizes"], np.uint32, len(nodes)),
        validate_array(entry["sets"], np.uint32),
        _deserialize_records(entry["votes"], VOTE),
        validate_array(entry["starts"], np.int64).reshape(-1, 3),
    )


def _deserialize_trees(entry: JsonObject, model_state: ModelState) -> Trees:
    is_boosted = model_state.settings.boost
    require_valid_field(is_boosted == (entry["members"] is not None), "boosted members")
    members = _deserialize_members(entry["members"], model_state) if is_boosted else NO_MEMBERS
    n_trees = len(members.tree_outputs) if is_boosted else model_state.n_trees
    trees = deserialize_tree_arrays(entry)._replace(members=members)
    require_valid_field(len(trees.starts) == n_trees + 1, "tree count")
    leaf_encoding = MeanLeaves() if is_boosted else model_state.response.leaf_encoding
    validate_trees(trees, model_state.features, leaf_encoding)
    if is_boosted:
        validate_members(trees, model_state.response.task.links)
    return trees


def _deserialize_members(entry: JsonObject, model_state: ModelState) -> Members:
    n_members = model_state.n_trees
    n_outputs = model_state.response.n_outputs
    has_output = validate_array(entry["has_output"], np.uint8, n_members * n_outputs)
    return Members(
        validate_array(entry["tree_offsets"], np.int64, n_members + 1),
        validate_array(entry["links"], np.uint8, n_members),
        has_output.reshape(n_members, n_outputs) > 0,
        validate_array(entry["tree_outputs"], np.uint32),
    )


def _serialize_members(members: Members) -> JsonObject:
    return members._replace(has_output=members.has_output.astype(np.uint8))._asdict()


def _serialize_leaf_responses(leaf_responses: LeafResponses) -> JsonObject:
    values, weights, ranks = leaf_responses
    return {"values": values, "weights": weights, "ranks": ranks.astype(np.uint32, copy=False)}


def _deserialize_leaf_responses(entry: JsonObject, trees: Trees) -> LeafResponses:
    values = validate_array(entry["values"], np.float64)
    ranks = validate_array(entry["ranks"], np.uint32)
    weights = validate_array(entry["weights"], np.float64, len(values))
    leaf_responses = LeafResponses(values, weights, ranks)
    validate_leaf_responses(leaf_responses, trees)
    return leaf_responses


def _serialize_training_state(training_state: TrainingState) -> JsonObject:
    training_data = training_state.training_data
    ranked_table = training_state.training_data.table
    feature_matrix = np.empty((len(ranked_table.columns), ranked_table.n_rows))
    restore_values(ranked_table, np.arange(ranked_table.n_rows), feature_matrix)
    return {
        "columns": list(feature_matrix),
        "truth": training_data.targets,
        "weights": training_data.weights,
        "exposures": training_data.exposures,
        "treatment_residuals": training_data.treatment_residuals,
        "clusters": training_data.clusters,
        "positions": training_data.row_indices,
        "absent": training_data.excluded_row_indices,
        "plantings": [
            [int(sampler.seed), sampler.fraction, sampler.replace, n_trees, sampler.scheme_version]
            for sampler, n_trees in training_state.runs
        ],
    }


def deserialize_training_data(
    sample_entry: JsonObject, features: tuple[Feature, ...], response: Response, n_input_rows: int
) -> TrainingData:
    targets = validate_array(sample_entry["truth"], np.float64)
    require_valid_field(len(targets) > 0, "responses")
    require_valid_field(response.task.are_valid_targets(targets, response.n_classes), "responses")
    feature_columns = [
        validate_array(column_values, np.float64, len(targets))
        for column_values in sample_entry["columns"]
    ]
    for column_values, feature in zip(feature_columns, features, strict=True):
        non_missing_values = column_values[~np.isnan(column_values)]
        if feature.categories is not None or feature.exact_thresholds is not None:
            # Pooled categories use the code that follows the last category.
            code_count = (
                feature.n_categories + 1
                if feature.exact_thresholds is None
                else len(feature.exact_thresholds)
            )
            require_valid_field(
                np.isin(non_missing_values, np.arange(code_count) + 1), "training values"
            )
        elif not feature.dtype.is_float():
            require_valid_field(np.isfinite(non_missing_values), "training values")
    weights, exposures, clusters = (
        None
        if sample_entry[key] is None
        else validate_array(sample_entry[key], dtype, len(targets))
        for key, dtype in (
            ("weights", np.float64),
            ("exposures", np.float64),
            ("clusters", np.int64),
        )
    )
    require_valid_field(weights is None or (weights > 0) & (weights < MAX_WEIGHT), "weights")
    if exposures is not None:
        require_valid_field("exposure" in response.task.capabilities, "exposures")
        require_valid_field((exposures >= MIN_EXPOSURE) & (exposures <= MAX_EXPOSURE), "exposures")
    residuals = None
    if "treatment" in response.task.capabilities:
        residuals = validate_array(sample_entry["treatment_residuals"], np.float64, len(targets))
        require_valid_field((residuals != 0) & (np.abs(residuals) < 1), "treatment residuals")
        # `fit` numbers clusters by their first row, and has at least 5 in each arm.
        require_valid_field(clusters is None or clusters < len(targets), "clusters")
        require_valid_field(
            len(targets if clusters is None else np.unique(clusters)) >= 5, "clusters"
        )
    require_valid_field(clusters is None or clusters >= 0, "clusters")
    row_indices = validate_array(sample_entry["positions"], np.int64, len(targets))
    require_valid_field(row_indices[:-1] < row_indices[1:], "row indices")
    ranked_table = rank_table(feature_columns, features, Workers.from_thread_pool())
    excluded_row_indices = validate_array(sample_entry["absent"], np.int64)
    return TrainingData(
        features,
        ranked_table,
        targets,
        weights,
        exposures,
        clusters,
        row_indices,
        excluded_row_indices,
        n_input_rows,
        residuals,
    )


def _deserialize_run(
    run_entry: Sequence[Any], training_data: TrainingData, is_boosted: bool
) -> TreeRun:
    seed, sample_fraction, with_replacement, n_trees, scheme_version = run_entry
    settings = Bagging(
        n_trees=n_trees,
        sample_fraction=sample_fraction,
        replace=with_replacement,
        boost=is_boosted,
        n_rounds=1 if is_boosted else None,
    )
    seed = np.uint64(validate_integer("seed", seed, 0))
    row_indices = np.arange(len(training_data.targets))
    scheme_version = validate_integer("scheme", scheme_version, 1, SAMPLING_SCHEME)
    return TreeRun(
        build_bag_sampler(training_data, row_indices, settings, seed, scheme_version), n_trees
    )


def _validate_bag_sizes(trees: Trees, runs: Sequence[TreeRun]) -> None:
    """Validate that each root's size in `trees` is consistent with the draw count of its run.

    This bounds the root sizes by the draw counts, and the draw counts by the root sizes.
    """
    root_sizes = trees.sizes[trees.starts[:-1, 0]].astype(np.int64)
    for sampler, n_trees in runs:
        unit_sizes = np.diff(sampler.cluster_starts) if len(sampler.cluster_starts) else np.ones(1)
        run_root_sizes = root_sizes[:n_trees]
        root_sizes = root_sizes[n_trees:]
        require_valid_field(
            (sampler.n_draws * unit_sizes.min() <= run_root_sizes)
            & (run_root_sizes <= sampler.n_draws * unit_sizes.max()),
            "bag size",
        )
