"""Per-slice curves on new rows. A lazy query is streamed, with bit-identical results."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import polars as pl

from polars_bag.data.column_access import (
    AnyFrame,
    ColumnNames,
    Frame,
    PerRowInput,
    resolve_column_names,
    resolve_input_columns,
    select_columns,
    validate_no_name_conflicts,
)
from polars_bag.data.execution import map_frame
from polars_bag.data.groups import partition_by_key, partition_rows
from polars_bag.data.weights import build_zero_weights_error
from polars_bag.forest.evaluation.error_curves import Curve
from polars_bag.forest.evaluation.streaming import SliceSums, stream_sums
from polars_bag.forest.prediction.labeled_data import LabeledDataReader
from polars_bag.forest.prediction.row_sources import build_frame_row_source
from polars_bag.forest.prediction.tree_selection import read_tree_mask
from polars_bag.forest.state import ModelState
from polars_bag.runtime.types import Array


@dataclass(frozen=True)
class EvaluationInputs:
    """The sources of a frame's responses, weights and tree mask, and its slicing columns."""

    labeled_reader: LabeledDataReader
    mask: PerRowInput | None
    by: list[str]


def _compute_slice_sums(
    curve: Curve, evaluation_inputs: EvaluationInputs, frame: pl.DataFrame, is_full_frame: bool
) -> SliceSums:
    model_state = curve.steps.model_state
    (targets, weights, _), is_counted = (
        evaluation_inputs.labeled_reader.read_full_frame(frame)
        if is_full_frame
        else evaluation_inputs.labeled_reader.read_batch(frame)
    )
    feature_arrays, group_routes = evaluation_inputs.labeled_reader.input_reader.read_features(
        frame
    )
    tree_mask = read_tree_mask(frame, evaluation_inputs.mask, model_state.n_trees)
    slice_keys, slice_row_indices = partition_rows(frame, evaluation_inputs.by)
    partitions = [
        (
            slice_index,
            build_frame_row_source(
                model_state,
                group_index,
                feature_arrays,
                row_indices,
                curve.steps.selection,
                tree_mask,
            ),
        )
        for group_index, slice_index, row_indices in partition_by_group_and_slice(
            group_routes, slice_row_indices, is_counted
        )
    ]
    sums = curve.sum_slices(partitions, len(slice_row_indices), targets, weights)
    return SliceSums(
        slice_keys, sums, np.array([np.count_nonzero(~np.isnan(targets)), is_counted.sum()])
    )


def partition_by_group_and_slice(
    group_routes: Sequence[tuple[int, Array]], slice_row_indices: Sequence[Array], is_counted: Array
) -> list[tuple[int, int, Array]]:
    """Partition the rows in `is_counted` into (group index, slice index, row indices) tuples."""
    group_routes = [
        (group_index, row_indices[is_counted[row_indices]])
        for group_index, row_indices in group_routes
    ]
    if len(slice_row_indices) == 1:
        return [(group_index, 0, row_indices) for group_index, row_indices in group_routes]
    slice_indices = np.empty(len(is_counted), np.int64)
    for slice_index, row_indices in enumerate(slice_row_indices):
        slice_indices[row_indices] = slice_index
    return [
        (group_index, slice_indices[partition[0]], partition)
        for group_index, row_indices in group_routes
        for partition in partition_by_key(row_indices, slice_indices[row_indices])
    ]


def get_slice_columns(
    model_state: ModelState, frame: AnyFrame, by: ColumnNames | None
) -> list[str]:
    """Return the model's group keys followed by `by`. `by=[]` pools the groups and returns []."""
    selected_columns = resolve_column_names(frame, "by", by)
    return (
        list(dict.fromkeys([*model_state.by, *selected_columns]))
        if selected_columns or by is None
        else []
    )


def compute_curve(
    curve: Curve,
    frame: Frame,
    response: PerRowInput | None,
    weights: PerRowInput | None,
    mask: PerRowInput | None,
    by: ColumnNames | None,
    strict: bool,
    event: PerRowInput | None = None,
) -> Frame:
    model_state: ModelState = curve.steps.model_state
    labeled_reader: LabeledDataReader = LabeledDataReader.from_arguments(
        model_state, frame, response, weights, None, strict, event
    )
    mask_columns: list[str] = resolve_input_columns(frame, use_instance_for_tree=mask)
    slice_columns: list[str] = get_slice_columns(model_state, frame, by)
    if slice_columns:
        validate_no_name_conflicts(slice_columns, curve.schema, "rename that `by` column")
    evaluation_inputs = EvaluationInputs(labeled_reader, mask, slice_columns)

    def compute_full_frame(frame: pl.DataFrame) -> pl.DataFrame:
        keys, sums, _ = _compute_slice_sums(curve, evaluation_inputs, frame, is_full_frame=True)
        return curve.to_frame(keys, sums)

    if isinstance(frame, pl.LazyFrame):
        input_names = [*labeled_reader.column_names, *slice_columns, *mask_columns]
        projected_frame = select_columns(frame, input_names)
        result_schema = {
            name: projected_frame.collect_schema()[name] for name in slice_columns
        } | curve.schema
        if not curve.is_streamable:
            return map_frame(frame, input_names, compute_full_frame, result_schema)
        sum_batch = partial(_compute_slice_sums, curve, evaluation_inputs, is_full_frame=False)
        finalize_curve = partial(_finalize_curve, curve)
        return stream_sums(projected_frame, sum_batch, finalize_curve, result_schema)
    return compute_full_frame(frame)


def _finalize_curve(curve: Curve, slice_sums: SliceSums) -> pl.DataFrame:
    if slice_sums.row_counts[0] and not slice_sums.row_counts[1]:
        raise build_zero_weights_error("weights")
    return curve.to_frame(slice_sums.keys, slice_sums.sums)
