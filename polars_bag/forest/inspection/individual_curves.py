"""Individual conditional expectation (ICE): each row's prediction at each point of a grid."""

import math
from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np
import polars as pl

from polars_bag.data.column_access import Frame, Schema, select_columns, validate_no_name_conflicts
from polars_bag.data.execution import map_frame_batches
from polars_bag.data.feature_schema import Feature
from polars_bag.data.groups import build_keyed_schema, prepend_keys
from polars_bag.forest.inspection.grid_axes import build_training_axis, get_training_axis_dtype
from polars_bag.forest.inspection.grid_prediction import (
    build_cartesian_product,
    map_grid_predictions,
)
from polars_bag.forest.prediction.input_reader import InputReader
from polars_bag.forest.prediction.row_sources import RowSource, build_frame_row_source
from polars_bag.forest.prediction.tree_selection import select_trees
from polars_bag.forest.state import ModelState
from polars_bag.runtime.checks import InputError, validate_cell_count
from polars_bag.runtime.types import Array

_BYTES_PER_RESULT_ROW = 64  # the result's columns, and the indices that build them


def compute_individual_curves(
    input_reader: InputReader,
    frame: Frame,
    features: Sequence[Feature],
    grid_size: int,
    output_schema: Schema,
) -> Frame:
    """Return the curves in row order. The grids do not depend on `frame`, so it can stream."""
    model_state: ModelState = input_reader.model_state
    grid_schema = {feature.name: get_training_axis_dtype(feature) for feature in features}
    validate_no_name_conflicts(grid_schema, ["row"], "rename that feature and refit the model")
    schema = build_keyed_schema(
        model_state.keys.schema, {"row": pl.Int64(), **grid_schema, **output_schema}
    )
    if not all(forest.source.profile for forest in model_state.forests):
        raise InputError(
            "`individual=True` requires the training range of each feature, which a model from "
            "file format version 1 does not store; refit the model"
        )
    index_name = "_" * (max(map(len, model_state.input_names)) + 1)  # longer than any input name

    @cache
    def get_grid_axes(group_index: int) -> dict[str, pl.Series]:
        profile = model_state.forests[group_index].source.profile
        return {
            feature.name: build_training_axis(profile[feature.name], feature, grid_size)
            for feature in features
        }

    def compute_curves(batch: pl.DataFrame) -> pl.DataFrame:
        feature_arrays, routes = input_reader.read_features(batch)
        prediction_count = model_state.response.n_prediction_columns * sum(
            len(row_indices) * math.prod(map(len, get_grid_axes(group_index).values()))
            for group_index, row_indices in routes
        )
        validate_cell_count(
            "the individual curves",
            prediction_count,
            "take a sample of the rows, or lower `grid_size`",
            _BYTES_PER_RESULT_ROW,
        )
        selection = select_trees(model_state.n_trees)
        group_curves = [pl.DataFrame(schema=schema)]
        for group_index, row_indices in routes:
            row_source = build_frame_row_source(
                model_state, group_index, feature_arrays, row_indices, selection
            )
            grid_axes = get_grid_axes(group_index)
            predictions = _predict_curves(model_state, row_source, grid_axes)
            row_axis = {"row": batch[index_name][row_indices].cast(pl.Int64)}
            curves = build_cartesian_product(
                row_axis | grid_axes | model_state.response.output_axes
            )
            curves = curves.hstack([pl.Series("prediction", predictions.ravel())])
            keys = model_state.take_keys([group_index])
            group_curves.append(prepend_keys(keys, curves.height, curves))
        curves = pl.concat(group_curves)
        return curves[np.argsort(curves["row"].to_numpy(), kind="stable")] if routes[1:] else curves

    indexed_frame = select_columns(frame, model_state.input_names).with_row_index(index_name)
    return map_frame_batches(
        indexed_frame, [index_name, *model_state.input_names], compute_curves, schema
    )


def _predict_curves(
    model_state: ModelState, row_source: RowSource, grid_axes: dict[str, pl.Series]
) -> Array:
    """Return the predictions with shape (rows, grid points, outputs)."""
    if not len(row_source.row_indices):
        return np.empty(0)
    chunks = [
        np.concatenate(list(blocks))
        for blocks in map_grid_predictions(_stack_points, model_state, row_source, grid_axes)
    ]
    return np.concatenate(chunks, axis=1) if chunks else np.empty(0)


def _stack_points(point_predictions: Iterator[Array]) -> Array:
    return np.stack(list(point_predictions), axis=1)
