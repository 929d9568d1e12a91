"""`evaluate` on a streamed table."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl

from polars_bag.data.column_access import ColumnNames, Frame, PerRowInput, Schema
from polars_bag.data.execution import map_frame
from polars_bag.data.groups import build_keyed_schema, take_optional_rows
from polars_bag.forest.evaluation.frame_curves import get_slice_columns
from polars_bag.forest.prediction.labeled_data import LabeledDataReader
from polars_bag.forest.prediction.training_overlap import warn_training_overlap
from polars_bag.metrics.custom import CustomScorer
from polars_bag.resampling.design import ResamplingDesign
from polars_bag.resampling.evaluation import (
    NULL_INTERVAL,
    REPLICATE_COUNT,
    RESULT_SCHEMA,
    Evaluator,
    concat_results,
    evaluate_collected_frame,
)
from polars_bag.resampling.streaming.buckets import Buckets
from polars_bag.resampling.streaming.chunks import (
    ChunkedTable,
    RowsRequiredError,
    StreamableCall,
    get_chunk_column,
)
from polars_bag.resampling.streaming.scores import StreamedScores

# Higher than for the bootstrap: these intervals take no replicates, so buckets only save memory.
MAX_COLLECTED_ROWS = 1_000_000


def evaluate_frame(
    evaluator: Evaluator,
    frame: Frame,
    reader: LabeledDataReader,
    time: PerRowInput | None,
    by: ColumnNames | None,
    seed: int | None,
) -> Frame:
    input_schema = frame.collect_schema()
    slice_columns: list[str] = get_slice_columns(evaluator.model_state, frame, by)
    design: ResamplingDesign = ResamplingDesign.from_arguments(
        frame, REPLICATE_COUNT, None, reader.cluster, slice_columns, seed, time=time
    )
    schema: Schema = build_keyed_schema(
        {name: input_schema[name] for name in slice_columns}, RESULT_SCHEMA
    )
    input_names = reader.column_names + design.input_columns
    compute_collected = partial(evaluate_collected_frame, evaluator, reader, design, schema)
    has_custom_metric = any(isinstance(scorer, CustomScorer) for scorer in evaluator.scorers)
    # The metrics of censored times depend on all rows, so they are not sums over chunks.
    if time is not None or reader.event is not None or has_custom_metric:
        return map_frame(frame, input_names, compute_collected, schema)
    chunk_reader = replace(
        reader,
        response=get_chunk_column("response", reader.response),
        weights=None if reader.weights is None else get_chunk_column("weights", reader.weights),
        cluster=None,
    )
    # The intervals of built-in metrics do not depend on `seed`, so the buckets' hash must not.
    compute_streamed = partial(_compute_streamed, evaluator, chunk_reader, replace(design, seed=0))
    per_row_inputs = {"response": reader.response, "weights": reader.weights}
    per_row_inputs["cluster"] = reader.cluster
    call = StreamableCall(compute_collected, compute_streamed, per_row_inputs, MAX_COLLECTED_ROWS)
    return call.apply(frame, input_names, schema)


def _compute_streamed(
    evaluator: Evaluator, reader: LabeledDataReader, design: ResamplingDesign, table: ChunkedTable
) -> pl.DataFrame:
    scorers = evaluator.scorers
    # Each metric is accumulated for the model, and then for the baseline.
    scores = StreamedScores([*scorers, *scorers], Buckets(table, design))
    has_overlap = has_counted_rows = False
    for chunk in table:
        with chunk.locate_errors():
            observations, is_counted = reader.read_batch(chunk.frame)
            predicted_frame = evaluator.predict_frame(reader, chunk.frame, observations, is_counted)
            row_indices = np.flatnonzero(predicted_frame.is_scored)
            scored_rows = predicted_frame.scored_rows.take_rows(row_indices)
            baseline_rows = [
                evaluator.build_baseline_rows(
                    metric_input,
                    predicted_frame.group_of_row[row_indices],
                    take_optional_rows(predicted_frame.exposures, row_indices),
                )
                for metric_input in evaluator.build_metric_inputs(scored_rows)
            ]
            scores.add_chunk(chunk, row_indices, [scored_rows] * len(scorers) + baseline_rows)
        has_overlap = has_overlap or predicted_frame.has_training_rows()
        has_counted_rows = has_counted_rows or bool(len(row_indices))
    if not has_counted_rows:
        raise RowsRequiredError  # which raises if the cause is `weights`
    if has_overlap:
        warn_training_overlap("oob_evaluate")
    return _summarize_slices(evaluator, scores)


@np.errstate(all="ignore")
def _summarize_slices(evaluator: Evaluator, scores: StreamedScores) -> pl.DataFrame:
    scores.finish()
    metric_count = len(evaluator.scorers)
    keys, groups = scores.buckets.split_groups()
    slice_results = []
    for group in groups:
        intervals, baselines = [NULL_INTERVAL] * metric_count, [math.nan] * metric_count
        if group is not None:
            unit_design = scores.build_unit_design(group)
            intervals = [
                evaluator.compute_score_interval(metric.estimate_metric(group, unit_design))
                for metric in scores.metrics[:metric_count]
            ]
            baselines = [metric.compute_score(group) for metric in scores.metrics[metric_count:]]
        row_count = 0 if group is None else int(group.row_counts.sum())
        slice_results.append(evaluator.build_result(intervals, baselines, row_count))
    return concat_results(keys, slice_results)
