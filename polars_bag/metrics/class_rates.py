"""Precision, recall, F1 and balanced accuracy."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from polars_bag.kernels.metrics.replicate_statistics import add_class_totals
from polars_bag.metrics.confidence_intervals import MetricEstimate, SamplingDesign
from polars_bag.metrics.scorers import (
    MetricScorer,
    ReplicateScorer,
    ScoredRows,
    combine_effective_sizes,
    compute_class_fractions,
    compute_kish_size,
    divide_or_nan,
    find_observed_classes,
)
from polars_bag.runtime.types import Array


@dataclass(frozen=True)
class ClassRateScorer(MetricScorer):
    """Precision, recall or F1: true positives divided by the predicted or actual count.

    `recall_weight` weights the true count in the denominator: 0 is precision, 1 recall and 0.5 F1.
    """

    recall_weight: float = 1
    positive: int | None = None  # None selects the macro average
    counts_predicted_classes: bool = True  # include classes that occur only in the predictions

    def _compute_denominators(self, actual_totals: Array, predicted_totals: Array) -> Array:
        return self.recall_weight * actual_totals + (1 - self.recall_weight) * predicted_totals

    def compute_rate(
        self, true_positives: Array, actual_totals: Array, predicted_totals: Array
    ) -> Array:
        denominators = self._compute_denominators(actual_totals, predicted_totals)
        rates = divide_or_nan(true_positives, denominators)
        if self.positive is not None:
            return rates[..., self.positive]
        present_class_count = (
            actual_totals + predicted_totals * self.counts_predicted_classes > 0
        ).sum(axis=-1)
        return divide_or_nan(np.nansum(rates, axis=-1), present_class_count)

    def build_replicate_scorer(self, scored_rows: ScoredRows) -> ReplicateScorer:
        y_true = scored_rows.y_true.astype(np.uint32)
        y_pred = scored_rows.predictions.astype(np.uint32)

        def score_replicates(sample_counts: Array) -> Array:
            class_totals = np.zeros((3, len(sample_counts), self.response.n_classes + 1))
            add_class_totals(sample_counts, y_true, y_pred, scored_rows.weights, class_totals)
            return self.compute_rate(*class_totals)

        return score_replicates

    def compute_no_information_score(self, scored_rows: ScoredRows) -> float:
        actual_totals, predicted_totals = (
            compute_class_fractions(labels, scored_rows.weights, self.response.n_classes)
            for labels in scored_rows[:2]
        )
        return float(
            self.compute_rate(actual_totals * predicted_totals, actual_totals, predicted_totals)
        )

    def _compute_class_totals(self, scored_rows: ScoredRows) -> Array:
        """Return the weighted true positive, actual and predicted counts of each class."""
        y_true, y_pred, _, weights = scored_rows
        label_weight_pairs = (
            (y_true, weights * (y_true == y_pred)),
            (y_true, weights),
            (y_pred, weights),
        )
        return np.array(
            [
                np.bincount(labels.astype(np.intp), row_weights, self.response.n_classes + 1)
                for labels, row_weights in label_weight_pairs
            ]
        )

    def estimate_metric(self, scored_rows: ScoredRows, design: SamplingDesign) -> MetricEstimate:
        class_sizes = (
            self._compute_class_totals(scored_rows)
            * compute_kish_size(scored_rows.weights, None)
            / scored_rows.weights.sum()
        )
        return self.add_class_steps(super().estimate_metric(scored_rows, design), class_sizes)

    def add_class_steps(
        self, metric_estimate: MetricEstimate, class_sizes: Array
    ) -> MetricEstimate:
        """Raise a macro average's steps to the largest change that one row of a class can cause.

        `class_sizes` has the class totals, in effective numbers of rows.
        """
        true_positives, actual_totals, predicted_totals = class_sizes
        denominators = self._compute_denominators(actual_totals, predicted_totals)
        if self.positive is not None or not denominators.any():
            return metric_estimate
        rates = true_positives[denominators > 0] / denominators[denominators > 0]
        denominators = np.maximum(denominators[denominators > 0], 1)
        step_down, step_up = (
            float(np.max(max_change / (denominators + 1))) / len(denominators)
            for max_change in (rates, 1 - rates)
        )
        uncertainty = metric_estimate.uncertainty
        return metric_estimate._replace(
            uncertainty=uncertainty._replace(
                step_down=max(uncertainty.step_down, step_down),
                step_up=max(uncertainty.step_up, step_up),
            )
        )

    def compute_influence(self, scored_rows: ScoredRows, design: SamplingDesign) -> Array:
        y_true = scored_rows.y_true.astype(np.intp)
        y_pred = scored_rows.predictions.astype(np.intp)
        recall_weight = self.recall_weight
        weights = scored_rows.weights
        is_correct = y_true == y_pred
        true_positives, actual_totals, predicted_totals = self._compute_class_totals(scored_rows)
        is_counted = actual_totals + predicted_totals * self.counts_predicted_classes > 0
        if self.positive is not None:
            is_counted = np.arange(len(actual_totals)) == self.positive
        denominators = self._compute_denominators(actual_totals, predicted_totals)
        numerator_gradients = np.nan_to_num(
            divide_or_nan(is_counted / is_counted.sum(), denominators)
        )
        denominator_gradients = numerator_gradients * np.nan_to_num(
            divide_or_nan(true_positives, denominators)
        )
        influence: Array = (
            is_correct * numerator_gradients[y_true]
            - recall_weight * denominator_gradients[y_true]
            - (1 - recall_weight) * denominator_gradients[y_pred]
        )
        return influence * weights

    def compute_effective_size(self, scored_rows: ScoredRows, clusters: Array | None) -> float:
        effective_sizes = []
        observed_classes = find_observed_classes(self.response, np.concatenate(scored_rows[:2]))
        for class_index in observed_classes if self.positive is None else [self.positive]:
            is_actual = scored_rows.y_true == class_index
            is_predicted = scored_rows.predictions == class_index
            weights = scored_rows.weights * (
                is_actual & (self.recall_weight > 0) | is_predicted & (self.recall_weight < 1)
            )
            effective_size = compute_kish_size(weights, clusters)
            if weights.any():
                correct_fraction = np.average(is_actual & is_predicted, weights=weights)
                effective_size *= self.compute_size_factor(correct_fraction)
            effective_sizes.append(effective_size)
        return combine_effective_sizes(effective_sizes)

    def compute_size_factor(self, correct_fraction: Any) -> Any:
        """Return a class's effective size per row of its denominator."""
        # F1 is 2J / (1 + J), where the Jaccard index J is a proportion of these rows.
        return (1 + correct_fraction) ** 2 / 2 if 0 < self.recall_weight < 1 else 1
