"""Partial dependence: the mean prediction with one or two features fixed at each grid point."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import polars as pl

from polars_bag.data.column_access import (
    ColumnNames,
    Frame,
    Schema,
    get_aliased_column,
    to_name_list,
    validate_no_name_conflicts,
)
from polars_bag.data.execution import map_frame
from polars_bag.data.feature_schema import Feature
from polars_bag.data.groups import build_keyed_schema, concat_group_results
from polars_bag.forest.inspection.grid_axes import MAX_GRID_SIZE, build_frame_axis
from polars_bag.forest.inspection.grid_prediction import (
    build_cartesian_product,
    map_grid_predictions,
)
from polars_bag.forest.inspection.individual_curves import compute_individual_curves
from polars_bag.forest.prediction.input_reader import InputReader
from polars_bag.forest.prediction.row_sources import RowSource, build_frame_row_source
from polars_bag.forest.prediction.tree_selection import select_trees
from polars_bag.forest.state import ModelState
from polars_bag.kernels.compiler.simd import get_padded_length
from polars_bag.kernels.numerics.reproducible_sums import (
    SUM_SIZE,
    add_sums,
    convert_sums_to_floats,
    sum_rows,
)
from polars_bag.runtime.checks import (
    InputError,
    format_list,
    validate_cell_count,
    validate_choice,
    validate_integer,
)
from polars_bag.runtime.types import Array


def compute_partial_dependence(
    model_state: ModelState,
    frame: Frame,
    features: ColumnNames,
    grid_size: int,
    individual: bool,
    strict: bool,
) -> Frame:
    feature_names = to_name_list("features", features)
    if not 1 <= len(feature_names) <= 2 or not set(feature_names) <= set(model_state.feature_names):
        raise InputError(
            "`features` must be one or two of the model's features "
            f"({format_list(model_state.feature_names, 12)}), got {features!r}"
        )
    grid_size = validate_integer("grid_size", grid_size, 1, MAX_GRID_SIZE)
    validate_choice("individual", individual, (True, False))
    output_schema: dict[str, Any] = {
        name: axis.dtype for name, axis in model_state.response.output_axes.items()
    }
    output_schema["prediction"] = pl.Float64()
    validate_no_name_conflicts(
        feature_names, output_schema, "rename that feature and refit the model"
    )
    grid_features = [
        model_state.features[model_state.feature_names.index(name)] for name in feature_names
    ]
    compute_curves = compute_individual_curves if individual else _compute_mean_curves
    return compute_curves(
        InputReader(model_state, strict), frame, grid_features, grid_size, output_schema
    )


def _compute_mean_curves(
    input_reader: InputReader,
    frame: Frame,
    features: Sequence[Feature],
    grid_size: int,
    output_schema: Schema,
) -> Frame:
    model_state = input_reader.model_state
    input_schema = frame.collect_schema()
    grid_schema = {feature.name: input_schema[feature.name] for feature in features}
    schema = build_keyed_schema(model_state.keys.schema, {**grid_schema, **output_schema})

    def compute_dependence_frame(frame: pl.DataFrame) -> pl.DataFrame:
        feature_arrays, group_routes = input_reader.read_features(frame)
        selection = select_trees(model_state.n_trees)
        group_results = []
        for group_index, row_indices in group_routes:
            grid_axes = {
                feature.name: build_frame_axis(
                    get_aliased_column(frame, feature.name)[row_indices], feature, grid_size
                )
                for feature in features
            }
            row_source = build_frame_row_source(
                model_state, group_index, feature_arrays, row_indices, selection
            )
            mean_predictions = _compute_mean_predictions(model_state, row_source, grid_axes)
            group_results.append(
                build_cartesian_product(grid_axes | model_state.response.output_axes).hstack(
                    [pl.Series("prediction", mean_predictions.ravel())]
                )
            )
        if not group_results:
            return pl.DataFrame(schema=schema)
        group_keys = model_state.take_keys([group_index for group_index, _ in group_routes])
        return concat_group_results(group_keys, group_results)

    return map_frame(frame, model_state.input_names, compute_dependence_frame, schema)


def _compute_mean_predictions(
    model_state: ModelState, row_source: RowSource, grid_axes: dict[str, pl.Series]
) -> Array:
    """Return the mean predictions with shape (points, classes), or (points, 1) for regression."""
    prediction_count = (
        math.prod(map(len, grid_axes.values())) * model_state.response.n_prediction_columns
    )
    if not prediction_count:
        return np.empty(0)
    validate_cell_count("the grid", prediction_count * SUM_SIZE, "lower `grid_size`")
    chunks = map_grid_predictions(_sum_predictions, model_state, row_source, grid_axes)
    prediction_sums = np.concatenate(list(map(add_sums, chunks)))
    return convert_sums_to_floats(prediction_sums) / len(row_source.row_indices)


def _sum_predictions(point_predictions: Iterator[Array]) -> Array:
    """Return the sum over a block's rows, for each grid point and each class."""
    point_sums = []
    for predictions in point_predictions:
        n_rows, n_outputs = predictions.shape
        padded_predictions = np.zeros((n_outputs, get_padded_length(n_rows)))
        padded_predictions[:, :n_rows] = predictions.T
        point_sums.append(np.empty((n_outputs, SUM_SIZE), np.int64))
        sum_rows(padded_predictions, point_sums[-1])
    return np.array(point_sums)
