"""The state of a fitted imputer, and its application to new rows."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl

from polars_bag.data import dtypes
from polars_bag.data.column_access import Schema
from polars_bag.data.column_reader import ColumnReader
from polars_bag.data.feature_schema import Feature
from polars_bag.forest.prediction.prediction import compute_predictions
from polars_bag.forest.prediction.tree_selection import select_trees
from polars_bag.forest.state import GroupForest
from polars_bag.preparation.cell_filling import (
    decode_categories,
    decode_values,
    fill_cells,
    replace_columns,
)
from polars_bag.preparation.linear_trend import LinearTrend
from polars_bag.preparation.table_model import TableModel
from polars_bag.preparation.tree_scoring import build_array_row_source
from polars_bag.runtime.parallel import Workers
from polars_bag.runtime.types import Array
from polars_bag.tasks.registry import TASKS
from polars_bag.tasks.response import Response


class ColumnModel(NamedTuple):
    """Predicts one column in one round, as the sum of `forest` and `trend`."""

    forest: GroupForest
    trend: LinearTrend | None


@dataclass(frozen=True, eq=False)
class ColumnImputer:
    feature_index: int
    domain: pl.Series | None  # the lowest and highest fill value; None for a categorical column
    models: tuple[ColumnModel, ...]  # one per round; the last also serves any later round


@dataclass(frozen=True, eq=False)
class ImputerState(TableModel):
    columns: tuple[ColumnImputer, ...]  # in the order of imputation
    n_rounds: int

    @cached_property
    def column_names(self) -> list[str]:
        return [self.features[column.feature_index].name for column in self.columns]


def build_column_response(feature: Feature) -> Response:
    task_name = "regression" if feature.categories is None else "classification"
    return Response(feature.name, TASKS[task_name], feature.categories)


def predict_cells(
    model: ColumnModel,
    features: tuple[Feature, ...],
    values: Array,
    row_indices: Array,
    workers: Workers | None,
) -> Array:
    """Return the mean or the most probable category code for the rows `row_indices` of `values`."""
    forest, trend = model
    predictions = compute_predictions(
        [build_array_row_source(forest, features, values, row_indices)],
        len(row_indices),
        select_trees(forest.trees.n_members),
        [],
        workers,
    )
    if trend is not None:
        return np.asarray(predictions.values + trend.predict(values, row_indices))
    return predictions.values + (forest.rule.n_classes > 0)


def fill_column(
    column: pl.Series, feature: Feature, domain: pl.Series | None, row_indices: Array, values: Array
) -> pl.Series:
    """Return `column` with the encoded `values` at `row_indices`."""
    if domain is not None:
        fill_values = decode_values(feature.name, values, domain, column.dtype)
    else:
        assert feature.categories is not None
        fill_values = decode_categories(feature.name, values, feature.categories, column.dtype)
    return fill_cells(column, row_indices, fill_values)


def read_value_matrix(reader: ColumnReader, frame: pl.DataFrame) -> Array:
    """Return a writable matrix of the encoded values, with one row per feature."""
    return np.array(reader.read_frame(frame), np.float64, order="C")


def get_output_schema(state: ImputerState, schema: Schema, names: Collection[str]) -> Schema:
    """Return `schema`, with the training dtype for each of `names` whose dtype is incompatible.

    Such a column is valid only if it is all missing, like a column of the dtype Null.
    """
    return dict(schema) | {
        feature.name: feature.dtype
        for feature in state.features
        if feature.name in names and not dtypes.are_compatible(schema[feature.name], feature.dtype)
    }


def apply_imputer(
    state: ImputerState, names: Collection[str], workers: Workers | None, frame: pl.DataFrame
) -> pl.DataFrame:
    """Fill the columns `names` of `frame`, by the same steps as in training."""
    values = read_value_matrix(state.reader, frame)
    missing_rows = [
        np.flatnonzero(np.isnan(values[column.feature_index])) for column in state.columns
    ]
    for round_index in range(state.n_rounds):
        for column, row_indices in zip(state.columns, missing_rows, strict=True):
            if len(row_indices):
                model = column.models[min(round_index, len(column.models) - 1)]
                values[column.feature_index, row_indices] = predict_cells(
                    model, state.features, values, row_indices, workers
                )
    schema = get_output_schema(state, frame.schema, names)
    filled_columns = []
    for column, row_indices in zip(state.columns, missing_rows, strict=True):
        feature = state.features[column.feature_index]
        if feature.name not in names:
            continue
        series = frame.get_column(feature.name)
        if series.dtype != schema[feature.name]:
            series = pl.Series(feature.name, dtype=feature.dtype).clear(frame.height)
        if len(row_indices):
            fill_values = values[column.feature_index, row_indices]
            series = fill_column(series, feature, column.domain, row_indices, fill_values)
        filled_columns.append(series)
    return replace_columns(frame, filled_columns)
