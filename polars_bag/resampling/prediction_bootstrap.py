"""Bootstrap of existing predictions on a test set."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from polars_bag.data import dtypes
from polars_bag.data.column_access import PerRowInput, evaluate_per_row
from polars_bag.data.feature_schema import compute_distinct_values
from polars_bag.data.roles import Roles
from polars_bag.data.weights import get_weights_or_ones, rescale_extreme_weights
from polars_bag.forest.decision import build_cost_matrix
from polars_bag.metrics.catalog import build_scorers, get_metric_task, get_prediction_type
from polars_bag.metrics.confidence_intervals import SamplingDesign
from polars_bag.metrics.custom import CustomScorer, Metric
from polars_bag.metrics.prediction_reader import PredictionReader, is_fractional
from polars_bag.metrics.scorers import MetricScorer, ScoredRows
from polars_bag.metrics.target import MetricTarget, with_both_classes
from polars_bag.resampling.count_bootstrap import (
    ConfusionCells,
    build_analytic_details,
    compute_jackknife_details,
    evaluate_statistics,
    resample_statistics,
)
from polars_bag.resampling.design import ResamplingDesign, SamplingUnits
from polars_bag.resampling.inference.schema import ReplicateRun, build_replicate_frame
from polars_bag.runtime.types import Array
from polars_bag.tasks.base import TaskName
from polars_bag.tasks.dataset import Dataset, build_dataset
from polars_bag.tasks.response import Response

_MIN_ROWS_PER_CELL = 32  # at or above this, sampling cell counts is faster than sampling rows


@dataclass(frozen=True)
class PredictionBootstrapConfig:
    design: ResamplingDesign
    roles: Roles
    predictions: Mapping[str, PerRowInput]
    has_learner_names: bool
    task: TaskName | None
    metrics: list[str | Metric]
    positive: Any
    threshold: float | None
    cost: Mapping[tuple[Any, Any], float] | None

    def get_argument_name(self, learner_name: str) -> str:
        return f"prediction[{learner_name!r}]" if self.has_learner_names else "prediction"


class MetricInput(NamedTuple):
    """A metric's scorer and the predictions to score, with their result labels."""

    labels: dict[str, str]
    scorer: MetricScorer
    scored_rows: ScoredRows

    def take_rows(self, row_indices: Array) -> "MetricInput":
        return self._replace(scored_rows=self.scored_rows.take_rows(row_indices))

    def compute_row_influences(self) -> Array:
        """Return each row's influence on the metric, or its absolute or 0-1 loss if custom."""
        targets, predictions, _, weights = self.scored_rows
        if isinstance(self.scorer, CustomScorer):
            absolute_errors: Array = np.abs(targets - predictions)
            return absolute_errors if self.scorer.needs == "numbers" else np.sign(absolute_errors)
        return self.scorer.compute_influence(
            self.scored_rows, SamplingDesign.from_units(weights, None)
        )


class _Learner(NamedTuple):
    labels: dict[str, str]
    scorers: list[MetricScorer]
    reader: PredictionReader


@dataclass(frozen=True)
class PredictionScorers:
    """The scorers and the reader of each prediction column."""

    target: MetricTarget
    learners: list[_Learner]

    @classmethod
    def from_dataset(
        cls,
        config: PredictionBootstrapConfig,
        dataset: Dataset,
        prediction_columns: Sequence[pl.Series],
    ) -> "PredictionScorers":
        response = dataset.response
        for predictions in prediction_columns:
            response = _add_absent_classes(response, predictions, config)
        target = MetricTarget.from_response(
            response,
            _encode_targets(dataset, response),
            config.positive,
            dataset.weights is not None,
            build_cost_matrix(config.cost, response),
            config.threshold,
        )
        learners = []
        for learner_name, predictions in zip(config.predictions, prediction_columns, strict=True):
            scorers = build_scorers(
                [_resolve_metric_needs(metric, target, predictions) for metric in config.metrics],
                target,
            )
            source = f"`{config.get_argument_name(learner_name)}`"
            reader = PredictionReader.from_scorers(scorers, target, source)
            labels = {"learner": learner_name} if config.has_learner_names else {}
            learners.append(_Learner(labels, scorers, reader.with_column_type(predictions)))
        return cls(target, learners)

    def iter_scorers(self) -> Iterator[tuple[dict[str, str], MetricScorer]]:
        """Yield the labels and the scorer of each result of `read_metric_inputs`."""
        return ((labels, scorer) for labels, scorers, _ in self.learners for scorer in scorers)

    def read_metric_inputs(
        self, targets: Array, prediction_columns: Sequence[pl.Series], weights: Array
    ) -> list[MetricInput]:
        metric_inputs = []
        for learner, predictions in zip(self.learners, prediction_columns, strict=True):
            labels, probabilities = learner.reader.read_predictions(predictions, len(predictions))
            scored_rows = ScoredRows(
                targets, self.target.apply_threshold(labels, probabilities), probabilities, weights
            )
            metric_inputs += [
                MetricInput(learner.labels, scorer, scored_rows) for scorer in learner.scorers
            ]
        return metric_inputs


def _encode_targets(dataset: Dataset, response: Response) -> Array:
    is_encoded = response is dataset.response
    return dataset.targets if is_encoded else response.encode_labels(dataset.labels)


def read_test_set(
    config: PredictionBootstrapConfig, frame: pl.DataFrame
) -> tuple[Dataset, list[pl.Series]]:
    """Return the usable rows of `frame`, and their predictions."""
    implied_tasks = (
        get_metric_task(metric) for metric in config.metrics if isinstance(metric, str)
    )
    dataset = with_both_classes(
        build_dataset(frame, config.roles, config.task or next(implied_tasks, None))
    )
    prediction_columns = [
        evaluate_per_row(frame, "prediction", prediction).alias("values")
        for prediction in config.predictions.values()
    ]
    if len(dataset.row_indices) < frame.height:
        prediction_columns = [column[dataset.row_indices] for column in prediction_columns]
    return dataset, prediction_columns


def bootstrap_predictions(config: PredictionBootstrapConfig, frame: pl.DataFrame) -> pl.DataFrame:
    design = config.design
    dataset, prediction_columns = read_test_set(config, frame)
    scorers = PredictionScorers.from_dataset(config, dataset, prediction_columns)
    targets = _encode_targets(dataset, scorers.target.response)
    weights = get_weights_or_ones(rescale_extreme_weights(dataset.weights), len(targets))
    metric_inputs = scorers.read_metric_inputs(targets, prediction_columns, weights)
    design.validate_result_size(len(dataset.groups) * len(metric_inputs))
    runs = []
    for group_index, units in enumerate(
        design.build_units_by_group(frame, dataset.row_indices, dataset.keys, dataset.groups)
    ):
        row_indices = dataset.groups[group_index]
        group_metric_inputs = (
            metric_inputs
            if len(row_indices) == len(targets)
            else [metric_input.take_rows(row_indices) for metric_input in metric_inputs]
        )
        units, block_length = design.apply_time_blocks(
            frame,
            dataset.row_indices[row_indices],
            units,
            map(MetricInput.compute_row_influences, group_metric_inputs),
        )
        for run in resample_scores(group_index, group_metric_inputs, units, design):
            runs.append(run._replace(details=run.details._replace(block_length=block_length)))
    return build_replicate_frame(dataset.keys, runs)


def convert_probability_matrix(prediction: PerRowInput) -> PerRowInput:
    """Return a `predict_proba` matrix as a struct Series, and any other `prediction` unchanged."""
    if isinstance(prediction, np.ndarray) and prediction.ndim == 2:
        return pl.DataFrame(prediction, orient="row").to_struct()
    return prediction


def _resolve_metric_needs(
    metric: str | Metric, target: MetricTarget, predictions: pl.Series
) -> str | Metric:
    """Return `metric`, with `needs="scores"` if `needs` is unset and `predictions` are scores."""
    if isinstance(metric, Metric) and metric.needs is None:
        is_score = PredictionReader(target, {}, "").is_score(predictions)
        return replace(metric, needs="scores") if is_score else metric
    return metric


def _add_absent_classes(
    response: Response, predictions: pl.Series, config: PredictionBootstrapConfig
) -> Response:
    """Return `response` extended by predicted or positive classes absent from the test set.

    A class counts as predicted if `predictions` contains its label or a probability field for it.
    """
    if response.classes is None or isinstance(response.dtype, pl.Enum):
        return response
    dtype = response.dtype
    labels = response.class_labels
    classes = _merge_classes(
        [response.classes, _find_predicted_classes(response, predictions, config.metrics)], dtype
    )
    if len(classes) == 1 and dtypes.is_string(dtype) and isinstance(config.positive, str):
        complement_label = (
            f"not {config.positive}" if config.positive in labels else config.positive
        )
        classes = _merge_classes([classes, pl.Series([complement_label])], dtype)
    return response if len(classes) == len(labels) else replace(response, classes=classes)


def _merge_classes(class_series: Sequence[pl.Series], dtype: pl.DataType) -> pl.Series:
    all_classes = pl.concat(
        [series.alias("class").cast(dtype, strict=False) for series in class_series]
    )
    return compute_distinct_values([all_classes])[0].cast(dtype)


def _find_predicted_classes(
    response: Response, predictions: pl.Series, metrics: Sequence[str | Metric]
) -> pl.Series:
    empty_series = pl.Series(dtype=response.dtype)
    if isinstance(predictions.dtype, pl.Struct):
        fields = predictions.dtype.to_schema()
        if isinstance(nested_dtype := fields.get("probabilities"), pl.Struct):  # `predict` output
            fields = nested_dtype.to_schema()
        # If no field matches a class, the fields are misnamed and `PredictionReader` raises.
        has_class_fields = response.dtype != pl.Boolean and set(fields) & set(response.class_names)
        return pl.Series(list(fields)) if has_class_fields else empty_series
    may_be_scores = is_fractional(predictions) or any(
        get_prediction_type(metric) == "scores" for metric in metrics
    )
    has_labels = dtypes.are_compatible(predictions.dtype, response.dtype) and not may_be_scores
    return predictions.unique() if has_labels else empty_series


def _find_cells(
    metric_inputs: Sequence[MetricInput], units: SamplingUnits
) -> ConfusionCells | None:
    """Return the confusion-matrix cells per stratum, or None if a cell's rows are not equivalent.

    Also return None if there are too few rows per cell for a speedup.
    """
    scored_rows = metric_inputs[0].scored_rows
    n_labels = metric_inputs[0].scorer.response.n_classes + 1
    n_strata = len(units.stratum_starts) - 1
    cells_per_stratum = n_labels**2
    if (
        any(
            metric_input.labels
            or metric_input.scorer.needs != "labels"
            or isinstance(metric_input.scorer, CustomScorer)
            for metric_input in metric_inputs
        )
        or units.n_units < units.n_rows
        or n_strata * cells_per_stratum * _MIN_ROWS_PER_CELL > units.n_rows
        or np.ptp(scored_rows.weights)
    ):
        return None
    cell_codes = (scored_rows.y_true * n_labels + scored_rows.predictions).astype(np.intp)
    cell_codes += units.expand_to_rows(units.stratum_of_unit) * cells_per_stratum
    cell_sizes = np.bincount(cell_codes)
    nonempty_cells = np.flatnonzero(cell_sizes)
    cells_by_stratum = [
        np.flatnonzero(nonempty_cells // cells_per_stratum == stratum)
        for stratum in range(n_strata)
    ]
    return ConfusionCells(
        (np.cumsum(cell_sizes > 0) - 1)[cell_codes], cell_sizes[nonempty_cells], cells_by_stratum
    )


def resample_scores(
    group_index: int,
    metric_inputs: Sequence[MetricInput],
    units: SamplingUnits,
    design: ResamplingDesign,
) -> Iterator[ReplicateRun]:
    cells = _find_cells(metric_inputs, units)
    first_scored_rows = metric_inputs[0].scored_rows
    cell_inputs = (
        metric_inputs
        if cells is None
        else [
            metric_input.take_rows(cells.get_representative_rows())
            for metric_input in metric_inputs
        ]
    )
    score_functions = [
        scorer.build_replicate_scorer(scored_rows) for _, scorer, scored_rows in cell_inputs
    ]
    workers = design.workers.with_polars_calls(
        any(isinstance(metric_input.scorer, CustomScorer) for metric_input in metric_inputs)
    )
    replicate_values, n_rows = resample_statistics(
        partial(evaluate_statistics, score_functions), units, design.n_replicates, workers, cells
    )
    unit_design = units.build_unit_design(first_scored_rows.weights)
    fingerprint = units.compute_fingerprint(
        first_scored_rows.y_true, *([] if cells is None else [cells.cell_of_row])
    )
    for (learner_labels, scorer, scored_rows), score_function, replicates in zip(
        metric_inputs, score_functions, replicate_values, strict=True
    ):
        if isinstance(scorer, CustomScorer):
            (details,) = compute_jackknife_details(
                partial(evaluate_statistics, [score_function]), units, unit_design, replicates[None]
            )
            details = details._replace(lowest=scorer.range[0], highest=scorer.range[1])
        else:
            details = build_analytic_details(
                scorer.estimate_metric(scored_rows, unit_design), unit_design, scorer.is_proportion
            )
        run_labels = learner_labels | {"metric": scorer.name, "estimator": "predictions"}
        yield ReplicateRun(
            group_index, run_labels, replicates, n_rows, details._replace(draws=fingerprint)
        )
