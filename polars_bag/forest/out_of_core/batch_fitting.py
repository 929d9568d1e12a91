"""Out-of-core fitting: each batch of trees is grown on a separate sample of a query."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from polars_bag.data.column_access import (
    evaluate_per_row,
    get_input_name,
    select_columns,
    select_literal_column,
    select_missing_as_null,
)
from polars_bag.data.dtypes import get_dtype_family, is_string
from polars_bag.data.roles import Roles, get_value_name
from polars_bag.data.weights import build_zero_weights_error, read_weights
from polars_bag.forest.editing.compact import compact_model
from polars_bag.forest.editing.merge import merge_models
from polars_bag.forest.out_of_core.query_sampling import QuerySampler
from polars_bag.forest.settings import Bagging, infer_task_from_settings
from polars_bag.forest.state import CompactState, ConformityScores, GroupForest, ModelState
from polars_bag.forest.training.forest_calibration import with_calibration
from polars_bag.forest.training.model_fitting import fit_model
from polars_bag.kernels.prediction.leaf_responses import LeafResponses
from polars_bag.runtime.checks import MAX_CLASSES, InputError
from polars_bag.runtime.memory import allocate_zeros, trim_heap
from polars_bag.runtime.messages import emit_warning
from polars_bag.runtime.parallel import Workers, split_range
from polars_bag.runtime.seeds import derive_seed
from polars_bag.runtime.types import Array
from polars_bag.tasks.base import TaskName
from polars_bag.tasks.registry import TASKS, infer_task, validate_task

_MAX_BATCHES = 10  # each batch scans the source once
_MAX_DISTINCT_RESPONSES = 1 << 16  # distinct response values stored per sample, for quantiles
# A numeric response with a higher estimated cardinality is a regression.
_REGRESSION_CARDINALITY = 1000


@dataclass(frozen=True)
class _BatchFitter:
    sampler: QuerySampler
    roles: Roles
    task: TaskName
    settings: Bagging
    workers: Workers
    positive: Any

    def fit_batches(
        self, batches: Sequence[tuple[int, int]], workers: Workers, progress_label: str
    ) -> list[ModelState]:
        fields_by_model = workers.with_polars_calls().distribute_tasks(
            self._fit_batch, batches, 0, progress_label
        )
        return [ModelState(**model_fields) for model_fields in fields_by_model]

    def _fit_batch(self, batch: tuple[int, int]) -> dict[str, Any]:
        """Fit `batch` and return the model's fields, because pickling a model drops quantiles."""
        batch_index, n_trees = batch
        roles = self.roles
        frame, weights = self.sampler.draw_sample(batch_index)
        if weights is not None:
            user_weights = read_weights(
                frame, roles.weights, evaluate_per_row(frame, "response", roles.response)
            )
            roles = replace(
                roles, weights=weights if user_weights is None else weights * user_weights
            )
        settings = replace(self.settings, n_trees=n_trees)
        seed = int(derive_seed(self.sampler.seed, "batch", batch_index))
        count_in_table = partial(_count_values, self.sampler.query)
        batch_model = fit_model(
            frame,
            roles,
            self.task,
            settings,
            seed,
            self.workers,
            None,
            self.positive,
            count_in_table,
        )
        del frame
        trim_heap()
        # Merging discards the scores, so skip computing them.
        empty_scores = ConformityScores(np.empty(0))
        batch_model = compact_model(
            replace(
                batch_model,
                forests=tuple(
                    replace(forest, conformity_scores=empty_scores)
                    for forest in batch_model.forests
                ),
            ),
            True,
        )
        batch_model = replace(
            batch_model, forests=tuple(map(_quantize_leaf_responses, batch_model.forests))
        )
        trim_heap()
        return {field.name: getattr(batch_model, field.name) for field in fields(batch_model)}


def _count_values(query: pl.LazyFrame, column_name: str, values: pl.Series) -> Array:
    """Return the row count in `query` of each of the distinct `values` of `column_name`."""
    keys = values.alias("key").cast(pl.String) if is_string(values.dtype) else values.alias("key")
    value_counts = (
        query.select(select_literal_column(column_name).cast(keys.dtype).alias("key"))
        .filter(pl.col("key").is_in(keys.implode()))
        .group_by("key")
        .len()
        .collect(engine="streaming")
    )
    return keys.replace_strict(value_counts["key"], value_counts["len"]).to_numpy()


def _quantize_leaf_responses(forest: GroupForest) -> GroupForest:
    """Round the leaf responses down to at most `_MAX_DISTINCT_RESPONSES` weighted quantiles.

    Frequent values are preserved.
    """
    source = forest.source
    assert isinstance(source, CompactState)
    if (leaf_responses := source.leaf_responses) is None or len(
        leaf_responses.values
    ) <= _MAX_DISTINCT_RESPONSES:
        return forest
    cumulative_weights = np.cumsum(leaf_responses.value_weights)
    quantile_bins = np.floor(
        (cumulative_weights - leaf_responses.value_weights / 2)
        / cumulative_weights[-1]
        * (_MAX_DISTINCT_RESPONSES - 1)
    )
    is_bin_start = np.diff(quantile_bins, prepend=-1) > 0
    bin_starts = np.flatnonzero(is_bin_start)
    bin_indices = (np.cumsum(is_bin_start) - 1).astype(np.uint16)
    ranks = allocate_zeros(len(leaf_responses.ranks), np.uint16)
    for index_range in split_range(len(ranks), _MAX_DISTINCT_RESPONSES):
        ranks[slice(*index_range)] = bin_indices[leaf_responses.ranks[slice(*index_range)]]
    quantized_responses = LeafResponses(
        leaf_responses.values[bin_starts],
        np.add.reduceat(leaf_responses.value_weights, bin_starts),
        ranks,
    )
    return replace(forest, source=replace(source, leaf_responses=quantized_responses))


def fit_on_samples(
    query: pl.LazyFrame,
    roles: Roles,
    task: TaskName | None,
    settings: Bagging,
    seed: int,
    workers: Workers,
    max_rows: int,
    positive: Any,
) -> ModelState:
    # `select_columns` evaluates a response expression into a column named `response_name`.
    response_name = str(get_input_name("response", roles.response))
    query = select_columns(query, roles.columns)
    response = select_missing_as_null(response_name, query.collect_schema()[response_name])
    has_nonzero_weight = _has_nonzero_weight(query, roles)
    is_labeled = response.is_not_null()
    count_query = query.select(
        # UInt64 sums, because `pl.len` and `count` are UInt32.
        (~is_labeled).cast(pl.UInt64).sum().alias("unlabeled"),
        is_labeled.cast(pl.UInt64).sum().alias("labeled"),
        (is_labeled & has_nonzero_weight).cast(pl.UInt64).sum().alias("usable"),
        # This estimate varies with the polars version, so it must not affect the samples.
        response.hash().approx_n_unique().alias("distinct"),
    )
    n_unlabeled_rows, n_labeled_rows, n_rows, distinct_response_count = count_query.collect(
        engine="streaming"
    ).row(0)
    total_row_count = n_unlabeled_rows + n_labeled_rows
    if total_row_count <= max_rows:
        return fit_model(
            query.collect(engine="streaming"), roles, task, settings, seed, workers, None, positive
        )
    if n_labeled_rows and not n_rows:
        raise build_zero_weights_error("weights")
    labeled_query = query.filter(response.is_not_null(), has_nonzero_weight)
    if n_labeled_rows < total_row_count:
        emit_warning(
            f"excluded {total_row_count - n_labeled_rows} of {total_row_count} rows with a missing "
            "response"
        )
    if n_rows <= max_rows:
        return fit_model(
            labeled_query.collect(engine="streaming"),
            roles,
            task,
            settings,
            seed,
            workers,
            None,
            positive,
        )
    task = (
        validate_task(task)
        or infer_task_from_settings(settings, roles.response)
        or _infer_task(labeled_query.select(response), distinct_response_count)
    )
    is_stratified = TASKS[task].is_stratified
    if is_stratified and distinct_response_count > 2 * MAX_CLASSES:
        raise InputError(
            f"the response {get_value_name(roles.response)!r} has about "
            f"{distinct_response_count:,} classes, which exceeds the limit of {MAX_CLASSES:,}"
        )
    label_column = response_name if is_stratified else None
    cluster_column = (
        None if roles.cluster is None else str(get_input_name("cluster", roles.cluster))
    )
    sampler = QuerySampler.from_query(
        labeled_query,
        roles.by,
        label_column,
        cluster_column,
        n_rows,
        max_rows,
        seed,
        replace=settings.replace,
    )
    batch_fitter = _BatchFitter(
        sampler, roles, task, settings, replace(workers, backend=None, progress=False), positive
    )
    n_batches = min(math.ceil(1 / sampler.rate), _MAX_BATCHES, settings.n_trees)
    tasks = [
        (batch_index, len(range(batch_index, settings.n_trees, n_batches)))
        for batch_index in range(n_batches)
    ]
    # The first sample determines the ID columns and the tuned hyperparameters.
    first_task = (0, settings.n_trees) if settings.tune else tasks.pop(0)
    (first_model,) = batch_fitter.fit_batches([first_task], workers, "")
    resolved_roles = replace(
        roles, features=first_model.feature_names, has_explicit_features=True, is_validated=True
    )
    batch_fitter = replace(batch_fitter, roles=resolved_roles, settings=first_model.settings)
    batch_models = batch_fitter.fit_batches(tasks, workers, "fitting samples") if tasks else []
    batch_models[:0] = [] if settings.tune else [first_model]
    trials = first_model.trials
    class_labels = first_model.response.class_labels
    calibrations = [forest.rule.calibration for forest in first_model.forests]
    del first_model  # so that merging frees it
    merged_model = replace(merge_models(batch_models), trials=trials)
    if not settings.tune or merged_model.response.class_labels != class_labels:
        return merged_model
    return replace(
        merged_model, forests=tuple(map(with_calibration, merged_model.forests, calibrations))
    )


def _has_nonzero_weight(query: pl.LazyFrame, roles: Roles) -> pl.Expr:
    """Return an expression that is False for a weight of 0. Invalid weights raise later."""
    if roles.weights is not None:
        column_name = str(get_input_name("weights", roles.weights))
        if get_dtype_family(query.collect_schema()[column_name]) in ("number", "Boolean"):
            return select_literal_column(column_name).cast(pl.Float64).ne_missing(0)
    return pl.lit(True)


def _infer_task(response_query: pl.LazyFrame, distinct_response_count: int) -> TaskName:
    response_sample = (
        response_query.head(_REGRESSION_CARDINALITY)
        if distinct_response_count > _REGRESSION_CARDINALITY
        else response_query.unique()
    )
    values = response_sample.collect(engine="streaming").to_series()
    if distinct_response_count > _REGRESSION_CARDINALITY and values.dtype.is_numeric():
        return "regression"
    return infer_task(values.name, values)
