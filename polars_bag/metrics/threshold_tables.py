"""Threshold tables, and reliability tables for checking probability calibration."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from polars_bag.data.column_access import PerRowInput, evaluate_per_row
from polars_bag.data.groups import concat_group_results
from polars_bag.data.roles import Roles
from polars_bag.data.weights import get_weights_or_ones, rescale_extreme_weights
from polars_bag.metrics.confidence_intervals import Uncertainty, compute_score_bounds
from polars_bag.metrics.target import resolve_positive_class, with_both_classes
from polars_bag.runtime.checks import InputError, format_list
from polars_bag.runtime.types import Array
from polars_bag.tasks.dataset import build_dataset
from polars_bag.tasks.response import Response

THRESHOLDS_SCHEMA: dict[str, Any] = {"threshold": pl.Float64, "flagged": pl.Int64} | dict.fromkeys(
    ("precision", "recall", "false_positive_rate"), pl.Float64
)
RELIABILITY_SCHEMA: dict[str, Any] = {
    "bin": pl.Int64,
    **dict.fromkeys(("predicted", "observed", "lower", "upper"), pl.Float64),
    "n_rows": pl.Int64,
}


class ScoreHistogram(NamedTuple):
    """Row counts and weight sums for each distinct score, in ascending score order."""

    response: Response
    positive: int
    scores: Array
    row_counts: Array
    positive_weights: Array  # the sum of weights; the next two fields are also sums over rows
    negative_weights: Array
    squared_weights: Array


@dataclass(frozen=True)
class ScoreTabulator:
    roles: Roles
    score: PerRowInput
    positive: Any

    def tabulate_groups(
        self, build_table: Callable[[ScoreHistogram], pl.DataFrame], frame: pl.DataFrame
    ) -> pl.DataFrame:
        dataset = with_both_classes(build_dataset(frame, self.roles, "classification"))
        response = dataset.response
        weights = get_weights_or_ones(
            rescale_extreme_weights(dataset.weights), len(dataset.targets)
        )
        positive_index = (
            resolve_positive_class(response, None)
            if self.positive is None
            else response.get_class_index("positive", self.positive)
        )
        if positive_index is None:
            raise InputError(
                "pass `positive=` to select the class that `score` refers to, from "
                f"{format_list(response.class_labels)}"
            )
        scores = _read_scores(
            evaluate_per_row(frame, "score", self.score)[dataset.row_indices],
            response.class_names[positive_index],
        )
        group_tables = []
        for row_indices in dataset.groups:
            distinct_scores, score_indices, row_counts = np.unique(
                scores[row_indices], return_inverse=True, return_counts=True
            )
            group_weights = weights[row_indices]
            is_positive = dataset.targets[row_indices] == positive_index
            weight_sums = (
                np.bincount(score_indices, row_weights)
                for row_weights in (
                    group_weights * is_positive,
                    group_weights * ~is_positive,
                    group_weights**2,
                )
            )
            group_tables.append(
                build_table(
                    ScoreHistogram(
                        response, positive_index, distinct_scores, row_counts, *weight_sums
                    )
                )
            )
        return concat_group_results(dataset.keys, group_tables)


def _read_scores(score: pl.Series, class_name: str) -> Array:
    if score.dtype == pl.Struct and class_name in score.struct.fields:
        score = score.alias("score").struct.unnest().get_column(class_name)
    if not score.dtype.is_numeric():
        raise InputError(
            f"`score` must be numeric, or a struct with a field {class_name!r}; got {score.dtype}"
        )
    score_values = score.alias("score").cast(pl.Float64).to_numpy()
    if n_missing := np.isnan(score_values).sum():
        raise InputError(f"`score` is missing in {n_missing} rows; fill or drop those rows")
    return score_values


@np.errstate(invalid="ignore")  # a rate with a zero denominator becomes null
def build_threshold_table(
    get_costs: Callable[[Response], Array] | None, histogram: ScoreHistogram
) -> pl.DataFrame:
    # The first row, at an infinite threshold, predicts no positives. Omit it if a score is inf.
    start_index = int(histogram.scores[-1] == np.inf)
    true_positives, false_positives, predicted_positive_counts = (
        np.cumsum(np.append(0, totals[::-1]))[start_index:]
        for totals in (histogram.positive_weights, histogram.negative_weights, histogram.row_counts)
    )
    columns = (
        np.append(np.inf, histogram.scores[::-1])[start_index:],
        predicted_positive_counts,
        true_positives / (true_positives + false_positives),
        true_positives / true_positives[-1],
        false_positives / false_positives[-1],
    )
    table = pl.DataFrame(dict(zip(THRESHOLDS_SCHEMA, columns, strict=True)), nan_to_null=True)
    if get_costs is None:
        return table
    if histogram.response.n_classes != 2:
        raise InputError(
            f"`cost` requires a binary response, got {histogram.response.n_classes} classes"
        )
    costs = get_costs(histogram.response)
    positive_index = histogram.positive
    negative_index = 1 - histogram.positive
    predicted_positive_cost = (
        true_positives * costs[positive_index, positive_index]
        + false_positives * costs[negative_index, positive_index]
    )
    predicted_negative_cost = (true_positives[-1] - true_positives) * costs[
        positive_index, negative_index
    ] + (false_positives[-1] - false_positives) * costs[negative_index, negative_index]
    return table.with_columns(
        cost=(predicted_positive_cost + predicted_negative_cost)
        / (true_positives[-1] + false_positives[-1])
    )


def build_reliability_table(n_bins: int, histogram: ScoreHistogram) -> pl.DataFrame:
    """Return a reliability table with Wilson bounds. Tied scores can reduce `n_bins`."""
    if histogram.scores[0] < 0 or histogram.scores[-1] > 1 + 1e-9:
        raise InputError(
            f"`score` must be a probability in [0, 1], but ranges from {histogram.scores[0]} to "
            f"{histogram.scores[-1]}"
        )
    midpoint_ranks = np.cumsum(histogram.row_counts) - histogram.row_counts / 2
    bin_indices = np.unique(
        midpoint_ranks * n_bins // histogram.row_counts.sum(), return_inverse=True
    )[1]
    weights = histogram.positive_weights + histogram.negative_weights
    bin_weights, score_sums, positive_weights, squared_weights, row_counts = (
        np.bincount(bin_indices, values)
        for values in (
            weights,
            weights * histogram.scores,
            histogram.positive_weights,
            histogram.squared_weights,
            histogram.row_counts,
        )
    )
    observed_rates = positive_weights / bin_weights
    effective_sizes = bin_weights**2 / squared_weights
    bounds = [
        _compute_wilson_bounds(*rate_and_size)
        for rate_and_size in zip(observed_rates, effective_sizes, strict=True)
    ]
    columns = (
        np.arange(len(bin_weights)),
        score_sums / bin_weights,
        observed_rates,
        *np.transpose(bounds),
        row_counts.astype(np.int64),
    )
    return pl.DataFrame(dict(zip(RELIABILITY_SCHEMA, columns, strict=True)))


def _compute_wilson_bounds(proportion: float, n: float) -> tuple[float, float]:
    # A proportion of 0 or 1 has a standard error of 0, so the step of one row sets its interval.
    step_down, step_up = (proportion == 1) / n, (proportion == 0) / n
    uncertainty = Uncertainty(0, 1, np.inf, n, (1 - 2 * proportion) / n, step_down, step_up)
    return compute_score_bounds(
        proportion, np.sqrt(max(proportion * (1 - proportion), 0) / n), uncertainty, 0.95
    )
