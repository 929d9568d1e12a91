"""`bootstrap_predictions` on a streamed table."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl

from polars_bag.data.column_access import Frame, Schema, replace_missing_with_null
from polars_bag.data.execution import map_frame
from polars_bag.data.weights import get_weights_or_ones, read_weights
from polars_bag.metrics.custom import Metric
from polars_bag.resampling.count_bootstrap import build_analytic_details
from polars_bag.resampling.inference.schema import ReplicateRun, build_replicate_frame
from polars_bag.resampling.prediction_bootstrap import (
    PredictionBootstrapConfig,
    PredictionScorers,
    bootstrap_predictions,
    read_test_set,
)
from polars_bag.resampling.streaming import chunks
from polars_bag.resampling.streaming.buckets import Buckets
from polars_bag.resampling.streaming.chunks import (
    ChunkedTable,
    RowsRequiredError,
    StreamableCall,
    get_chunk_column,
)
from polars_bag.resampling.streaming.group_buckets import GroupBuckets
from polars_bag.resampling.streaming.scores import StreamedScores
from polars_bag.runtime.types import Array
from polars_bag.tasks.dataset import warn_on_excluded_rows

_MAX_EXAMPLE_VALUES = 1024  # per column


def map_predictions(frame: Frame, config: PredictionBootstrapConfig, schema: Schema) -> Frame:
    design, roles = config.design, config.roles
    compute_collected = partial(bootstrap_predictions, config)
    per_row_inputs = {"truth": roles.response, "weights": roles.weights}
    per_row_inputs |= {"strata": design.strata, "cluster": design.cluster}
    for name, prediction in config.predictions.items():
        per_row_inputs[config.get_argument_name(name)] = prediction
    if design.time is not None or any(isinstance(metric, Metric) for metric in config.metrics):
        return map_frame(frame, roles.columns, compute_collected, schema)
    chunk_config = replace(
        config,
        roles=replace(
            roles,
            response=get_chunk_column("truth", roles.response),
            weights=None if roles.weights is None else get_chunk_column("weights", roles.weights),
            cluster=None,
            by=[],
        ),
        predictions={
            name: get_chunk_column(config.get_argument_name(name), prediction)
            for name, prediction in config.predictions.items()
        },
    )
    compute_streamed = partial(_compute_streamed, chunk_config)
    call = StreamableCall(
        compute_collected, compute_streamed, per_row_inputs, chunks.MAX_COLLECTED_ROWS
    )
    return call.apply(frame, roles.columns, schema)


def _select_usable_rows(
    config: PredictionBootstrapConfig, frame: pl.DataFrame
) -> tuple[Array, pl.DataFrame, pl.Series, Array]:
    """Return the indices, rows and weights of rows with a label and a weight, and all labels."""
    labels = replace_missing_with_null(frame.get_column(str(config.roles.response)))
    weights = get_weights_or_ones(read_weights(frame, config.roles.weights, labels), frame.height)
    row_indices = np.flatnonzero((weights > 0) & labels.is_not_null().to_numpy())
    if len(row_indices) == frame.height:
        return row_indices, frame, labels, weights
    return row_indices, frame[row_indices], labels, weights[row_indices]


def _get_max_example_count(dtype: pl.DataType, is_response: bool) -> int:
    """Return the number of distinct values beyond which more values reveal nothing new."""
    if dtype == pl.Boolean:
        return 2
    # Struct fields are in the schema, and 3 distinct floats and a null cannot be two class labels.
    has_labels = not dtype.is_nested() and (is_response or not dtype.is_float())
    return _MAX_EXAMPLE_VALUES if has_labels else 4


def _find_examples(config: PredictionBootstrapConfig, table: ChunkedTable) -> pl.DataFrame:
    """Return rows that have every distinct label and prediction, unless those are many.

    They determine the task, the classes and whether predictions are scores, as all rows would.
    """
    open_names = dict.fromkeys(map(str, [config.roles.response, *config.predictions.values()]))
    examples = None
    for chunk in table:
        with chunk.locate_errors():
            _, frame, _, _ = _select_usable_rows(config, chunk.frame)
        if examples is None:
            examples = frame.clear()
        for name in list(open_names):
            values = pl.concat(
                [rows.get_column(name).alias("values") for rows in (examples, frame)]
            )
            if values.dtype == pl.Object:
                raise RowsRequiredError
            if isinstance(values.dtype, pl.Struct) and "prediction" in values.struct.fields:
                values = values.struct.field("prediction")
            max_count = _get_max_example_count(values.dtype, name == config.roles.response)
            first_rows = values.head(examples.height + 16 * max_count).arg_unique()
            if len(first_rows) < max_count:
                first_rows = values.arg_unique()
            first_rows = first_rows.sort().head(max_count)
            new_rows = first_rows.filter(first_rows >= examples.height) - examples.height
            examples = examples.vstack(frame[new_rows])
            if len(first_rows) == max_count:
                del open_names[name]
        if not open_names:
            break
    if examples is None or examples.is_empty():
        raise RowsRequiredError  # which raises the error that names the cause
    return examples.rechunk()


@np.errstate(all="ignore")
def _compute_streamed(config: PredictionBootstrapConfig, table: ChunkedTable) -> pl.DataFrame:
    examples = _find_examples(config, table)
    # Labels that occur once each would be rejected as identifiers.
    scorers = PredictionScorers.from_dataset(
        config, *read_test_set(config, examples.vstack(examples))
    )
    response = scorers.target.response
    if response.n_classes >= _MAX_EXAMPLE_VALUES:
        raise RowsRequiredError
    buckets = Buckets(table, config.design)
    scores = StreamedScores([scorer for _, scorer in scorers.iter_scorers()], buckets)
    row_count = missing_count = 0
    for chunk in table:
        with chunk.locate_errors():
            row_indices, frame, labels, weights = _select_usable_rows(config, chunk.frame)
            row_count += len(labels)
            missing_count += labels.null_count()
            metric_inputs = []
            if len(row_indices):
                targets = response.encode_labels(labels)[row_indices]
                predictions = [frame.get_column(str(name)) for name in config.predictions.values()]
                metric_inputs = scorers.read_metric_inputs(targets, predictions, weights)
            scores.add_chunk(chunk, row_indices, [item.scored_rows for item in metric_inputs])
    scores.finish()
    keys, groups = buckets.split_groups()
    config.design.validate_result_size(buckets.group_count * len(scores.metrics))
    runs: list[ReplicateRun] = []
    has_rows = []
    for group_index, group in enumerate(groups):
        has_rows.append(group is not None)
        if group is not None:
            runs += _resample_group(config, scorers, scores, group_index, group)
    warn_on_excluded_rows(missing_count, row_count, keys, np.array(has_rows))
    return build_replicate_frame(keys, runs)


def _resample_group(
    config: PredictionBootstrapConfig,
    scorers: PredictionScorers,
    scores: StreamedScores,
    group_index: int,
    group: GroupBuckets,
) -> Iterator[ReplicateRun]:
    totals_by_metric, row_counts = group.resample_totals(
        [metric.sums.values[:, group.slots] for metric in scores.metrics], config.design
    )
    unit_design = scores.build_unit_design(group)
    draws = scores.compute_fingerprint(group)
    for (learner_labels, scorer), metric, totals in zip(
        scorers.iter_scorers(), scores.metrics, totals_by_metric, strict=True
    ):
        details = build_analytic_details(
            metric.estimate_metric(group, unit_design), unit_design, scorer.is_proportion
        )
        yield ReplicateRun(
            group_index,
            learner_labels | {"metric": scorer.name, "estimator": "predictions"},
            metric.compute_scores(group.group, totals),
            row_counts,
            details._replace(draws=draws, jackknife_error=metric.compute_jackknife_error(group)),
        )
