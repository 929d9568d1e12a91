"""Conversion between the models that have no response and their documents."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from polars_bag.data.dtypes import to_numeric_array
from polars_bag.data.feature_schema import Feature
from polars_bag.forest.state import GroupForest, ModelState
from polars_bag.preparation.anomaly import PATH_LENGTH_RESPONSE, AnomalyState
from polars_bag.preparation.column_rarity import MAX_MAGNITUDE, MAX_RARITY, ColumnRarity
from polars_bag.preparation.imputer import (
    ColumnImputer,
    ColumnModel,
    ImputerState,
    build_column_response,
)
from polars_bag.preparation.isolation_trees import MAX_SAMPLE_SIZE
from polars_bag.preparation.linear_trend import LinearTrend
from polars_bag.preparation.table_model import TableModel
from polars_bag.preparation.tree_scoring import build_compact_forest
from polars_bag.runtime.checks import MAX_CLASSES, validate_integer
from polars_bag.storage import container, document
from polars_bag.storage.forests import (
    deserialize_tree_arrays,
    serialize_tree_arrays,
)
from polars_bag.storage.series_json import deserialize_series, serialize_series
from polars_bag.storage.validation import require_valid_field, validate_array, validate_trees
from polars_bag.tasks.response import Response

JsonObject = Mapping[str, Any]

_MAX_ROUNDS = 100


def save_table_model(state: TableModel, path: str | os.PathLike[str]) -> None:
    entries = _SERIALIZERS[type(state)](state)
    container.write_document(
        document.to_path(path),
        {
            **document.serialize_features(state.features),
            "seed": state.seed,
            "array_width": state.array_width,
            **entries,
        },
    )


def load_any_model(path: str | os.PathLike[str]) -> ModelState | TableModel:
    return document.load_document(path, _deserialize_any_model)


def _deserialize_any_model(entry: JsonObject) -> ModelState | TableModel:
    if "kind" not in entry:
        return document.deserialize_model(entry)
    features = document.deserialize_features(entry)
    require_valid_field(
        [feature.exact_thresholds is None for feature in features], "exact thresholds"
    )
    array_width = entry["array_width"]
    base = TableModel(
        features,
        validate_integer("seed", entry["seed"], 0),
        None if array_width is None else validate_integer("array_width", array_width, 0),
    )
    return _DESERIALIZERS[entry["kind"]](entry, base)


def _deserialize_forest(
    entry: JsonObject, features: Sequence[Feature], response: Response
) -> GroupForest:
    trees = deserialize_tree_arrays(entry)
    require_valid_field(len(trees.starts) > 1, "tree count")
    validate_trees(trees, features, response.leaf_encoding)
    return build_compact_forest(trees, response)


def _serialize_column_model(model: ColumnModel) -> JsonObject:
    return {
        "forest": serialize_tree_arrays(model.forest.trees),
        "trend": None if model.trend is None else list(map(np.ascontiguousarray, model.trend)),
    }


def _deserialize_column_model(
    entry: JsonObject, base: TableModel, response: Response
) -> ColumnModel:
    forest = _deserialize_forest(entry["forest"], base.features, response)
    if entry["trend"] is None:
        return ColumnModel(forest, None)
    require_valid_field(not response.n_classes, "trend")
    index_entry, *float_entries = entry["trend"]
    feature_indices = validate_array(index_entry, np.int64, len(index_entry))
    require_valid_field((feature_indices >= 0) & (feature_indices < len(base.features)), "trend")
    arrays = [validate_array(array, np.float64, len(feature_indices)) for array in float_entries]
    require_valid_field(np.isfinite(arrays), "trend")
    return ColumnModel(forest, LinearTrend(feature_indices, *arrays))


def _serialize_imputer(state: ImputerState) -> JsonObject:
    column_entries = [
        {
            "feature": column.feature_index,
            "range": None if column.domain is None else serialize_series(column.domain),
            "models": list(map(_serialize_column_model, column.models)),
        }
        for column in state.columns
    ]
    return {"kind": "imputer", "n_rounds": state.n_rounds, "columns": column_entries}


def _deserialize_imputer(entry: JsonObject, base: TableModel) -> ImputerState:
    n_rounds = validate_integer("n_rounds", entry["n_rounds"], 1, _MAX_ROUNDS)
    columns = tuple(_deserialize_column(column_entry, base) for column_entry in entry["columns"])
    require_valid_field(
        0 < len(columns) == len({column.feature_index for column in columns}), "imputed columns"
    )
    require_valid_field([0 < len(column.models) <= n_rounds for column in columns], "model count")
    return ImputerState(base.features, base.seed, base.array_width, columns, n_rounds)


def _deserialize_column(entry: JsonObject, base: TableModel) -> ColumnImputer:
    feature_index = validate_integer("feature", entry["feature"], 0, len(base.input_names) - 1)
    feature = base.features[feature_index]
    require_valid_field(feature.n_categories <= MAX_CLASSES, "categories")
    domain = None
    if feature.categories is None:
        domain = deserialize_series(entry["range"])
        is_ordered = feature.dtype.is_numeric() or feature.dtype.is_temporal()
        require_valid_field(is_ordered and domain.dtype == feature.dtype, "value range")
        min_value, max_value = to_numeric_array(domain, domain.dtype).astype(np.float64)
        require_valid_field(-np.inf < min_value <= max_value < np.inf, "value range")
    response = build_column_response(feature)
    models = tuple(
        _deserialize_column_model(model_entry, base, response) for model_entry in entry["models"]
    )
    return ColumnImputer(feature_index, domain, models)


def _serialize_anomaly_forest(state: AnomalyState) -> JsonObject:
    return {
        "kind": "anomaly",
        "forest": serialize_tree_arrays(state.forest.trees),
        "rarities": state.rarities,
    }


def _deserialize_anomaly_forest(entry: JsonObject, base: TableModel) -> AnomalyState:
    require_valid_field(len(base.features) == len(base.input_names), "derived features")
    forest = _deserialize_forest(entry["forest"], base.features, PATH_LENGTH_RESPONSE)
    require_valid_field(forest.trees.sizes <= MAX_SAMPLE_SIZE, "node size")
    rarities = tuple(
        _deserialize_rarity(rarity_entry, feature)
        for rarity_entry, feature in zip(entry["rarities"], base.features, strict=True)
    )
    return AnomalyState(base.features, base.seed, base.array_width, forest, rarities)


def _deserialize_rarity(entry: Sequence[Any], feature: Feature) -> ColumnRarity:
    key_rarities = validate_array(entry[0], np.float64, feature.n_categories + 2)
    lower_bound, upper_bound, scale = map(float, entry[1:4])
    is_positive = bool(entry[4])
    require_valid_field((key_rarities >= 0) & (key_rarities <= MAX_RARITY), "rarities")
    require_valid_field(
        -MAX_MAGNITUDE <= lower_bound <= upper_bound <= MAX_MAGNITUDE
        and 0 < scale < np.inf
        and (not is_positive or (lower_bound > 0 and scale / lower_bound > 0)),
        "value range",
    )
    return ColumnRarity(key_rarities, lower_bound, upper_bound, scale, is_positive)


_SERIALIZERS: dict[type, Callable[[Any], JsonObject]] = {
    ImputerState: _serialize_imputer,
    AnomalyState: _serialize_anomaly_forest,
}
_DESERIALIZERS = {"imputer": _deserialize_imputer, "anomaly": _deserialize_anomaly_forest}
