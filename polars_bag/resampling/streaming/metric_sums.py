"""Built-in metrics as functions of sums per bucket."""

import math
from abc import ABC, abstractmethod
from functools import partial

import numpy as np

from polars_bag.metrics.class_rates import ClassRateScorer
from polars_bag.metrics.confidence_intervals import MetricEstimate, SamplingDesign, compute_moments
from polars_bag.metrics.mean_losses import MeanLossScorer, RSquaredScorer
from polars_bag.metrics.scorers import (
    MetricScorer,
    ScoredRows,
    combine_effective_sizes,
    compute_kish_size,
    divide_or_nan,
)
from polars_bag.resampling.streaming.buckets import BucketedRows, Buckets, GroupOrigins, SlotSums
from polars_bag.resampling.streaming.group_buckets import GroupBuckets
from polars_bag.runtime.types import Array


class MetricSums(ABC):
    """The sums of one metric. `sums` are resampled; `square_sums` give effective sample sizes."""

    def __init__(
        self, scorer: MetricScorer, buckets: Buckets, term_count: int, square_term_count: int
    ) -> None:
        self.scorer = scorer
        self.sums: SlotSums = buckets.create_sums(term_count)
        self._square_sums = buckets.create_sums(square_term_count)
        self._bounds = scorer.range

    @abstractmethod
    def add_rows(self, scored_rows: ScoredRows, rows: BucketedRows) -> None: ...

    def finish(self) -> None:  # noqa: B027
        """Complete the sums, after the last chunk."""

    @abstractmethod
    def compute_scores(self, group: int, totals: Array) -> Array:
        """Return the metric for each column of `totals`, or NaN if it is undefined."""

    @abstractmethod
    def _compute_effective_size(self, sums: Array, square_totals: Array | None) -> float:
        """Return `compute_effective_size` of the rows, or of buckets if `square_totals` is None."""

    @abstractmethod
    def _compute_row_variance(self, estimate: float, sums: Array, square_totals: Array) -> float:
        """Return the variance that `estimate` would have if the rows were independent."""

    def compute_score(self, group: GroupBuckets) -> float:
        totals = group.compute_totals(self.sums.values[:, group.slots])
        return float(self.compute_scores(group.group, totals)[0])

    def compute_jackknife_error(self, group: GroupBuckets) -> float:
        totals = group.compute_jackknife_totals(self.sums.values[:, group.slots])
        deviations = group.compute_jackknife_deviations(self.compute_scores(group.group, totals))
        return compute_moments(deviations)[0]

    def estimate_metric(self, group: GroupBuckets, design: SamplingDesign) -> MetricEstimate:
        estimate = self.compute_score(group)
        if math.isnan(estimate):
            return self.scorer.build_undefined_estimate(design)
        sums = self.sums.values[:, group.slots]
        square_totals = self._square_sums.values[:, group.slots].sum(axis=1)
        effective_n = self._compute_effective_size(sums, square_totals)
        return self.scorer.build_estimate(
            estimate,
            group.compute_influence(sums, partial(self.compute_scores, group.group)),
            design,
            (
                effective_n,
                self._compute_effective_size(sums, None) if group.is_clustered else effective_n,
            ),
            self._bounds,
            math.sqrt(max(self._compute_row_variance(estimate, sums, square_totals), 0)),
        )


def compute_kish_sizes(bucket_weights: Array, square_totals: Array | None) -> Array:
    """Return Kish's size for each row of `bucket_weights`, by default with buckets as units."""
    if square_totals is None:
        return np.array([compute_kish_size(weights, None) for weights in bucket_weights])
    return divide_or_nan(bucket_weights.sum(axis=1) ** 2, square_totals)


class MeanLossSums(MetricSums):
    scorer: MeanLossScorer

    def __init__(self, scorer: MeanLossScorer, buckets: Buckets, term_count: int = 2) -> None:
        super().__init__(scorer, buckets, term_count, 3)
        self._bounds = (scorer.range[0], -math.inf)

    def add_rows(self, scored_rows: ScoredRows, rows: BucketedRows) -> None:
        weights = scored_rows.weights
        losses = self.scorer.compute_row_losses(scored_rows) * weights
        self.sums.add_terms(rows.slots, weights, losses)
        self._square_sums.add_terms(rows.slots, weights**2, weights * losses, losses**2)
        lowest, highest = self.scorer.compute_metric_bounds(scored_rows)
        self._bounds = (lowest, max(highest, self._bounds[1]))

    def compute_scores(self, group: int, totals: Array) -> Array:
        return np.asarray(self.scorer.from_loss(divide_or_nan(totals[1], totals[0])))

    def _compute_effective_size(self, sums: Array, square_totals: Array | None) -> float:
        weight_squares = None if square_totals is None else square_totals[:1]
        return float(compute_kish_sizes(sums[:1], weight_squares)[0])

    def _compute_row_variance(self, estimate: float, sums: Array, square_totals: Array) -> float:
        total_weight, total_loss = sums[:2].sum(axis=1)
        mean_loss = total_loss / total_weight
        coefficients = np.array([mean_loss**2, -2 * mean_loss, 1])
        # This is the mean loss's variance. The intervals of RMSE and R squared do not use it.
        return float(np.sum(coefficients * square_totals) / total_weight**2)


class RSquaredSums(MeanLossSums):
    def __init__(self, scorer: RSquaredScorer, buckets: Buckets) -> None:
        super().__init__(scorer, buckets, 4)
        self._origins = GroupOrigins()

    def add_rows(self, scored_rows: ScoredRows, rows: BucketedRows) -> None:
        super().add_rows(scored_rows, rows)
        targets = self._origins.subtract_origins(scored_rows.y_true, rows.groups)
        weighted_targets = targets * scored_rows.weights
        self.sums.add_terms(rows.slots, weighted_targets, weighted_targets * targets, first_term=2)

    def compute_scores(self, group: int, totals: Array) -> Array:
        return RSquaredScorer.score_totals(*totals[[1, 2, 3, 0]])


class ClassRateSums(MetricSums):
    """Its terms are the true positive, the actual and the predicted weight of each class."""

    scorer: ClassRateScorer

    def __init__(self, scorer: ClassRateScorer, buckets: Buckets) -> None:
        self._label_count = scorer.response.n_classes + 1  # includes unknown labels
        super().__init__(scorer, buckets, 3 * self._label_count, 3 * self._label_count)

    def add_rows(self, scored_rows: ScoredRows, rows: BucketedRows) -> None:
        y_true, y_pred = (labels.astype(np.int64) for labels in scored_rows[:2])
        weights = scored_rows.weights
        for sums, values in ((self.sums, weights), (self._square_sums, weights**2)):
            sums.add_sparse_terms(rows.slots, y_true, values * (y_true == y_pred))
            sums.add_sparse_terms(rows.slots, y_true + self._label_count, values)
            sums.add_sparse_terms(rows.slots, y_pred + 2 * self._label_count, values)

    def compute_scores(self, group: int, totals: Array) -> Array:
        class_totals = totals.reshape(3, self._label_count, -1).transpose(0, 2, 1)
        return self.scorer.compute_rate(*class_totals)

    def _sum_denominator_rows(self, sums: Array) -> Array:
        """Return the sums over the rows that count in each class's denominator."""
        true_positives, actual, predicted = np.split(sums, 3)
        if self.scorer.recall_weight in (0, 1):
            return actual if self.scorer.recall_weight else predicted
        return np.asarray(actual + predicted - true_positives)

    def _compute_effective_size(self, sums: Array, square_totals: Array | None) -> float:
        weights = self._sum_denominator_rows(sums)
        sizes = compute_kish_sizes(
            weights, None if square_totals is None else self._sum_denominator_rows(square_totals)
        )
        true_positives = sums[: self._label_count].sum(axis=1)
        sizes *= self.scorer.compute_size_factor(divide_or_nan(true_positives, weights.sum(axis=1)))
        positive = self.scorer.positive
        return combine_effective_sizes(
            (sizes[:-1] if positive is None else sizes[[positive]]).tolist()
        )

    def _compute_row_variance(self, estimate: float, sums: Array, square_totals: Array) -> float:
        return estimate * (1 - estimate) / self._compute_effective_size(sums, square_totals)

    def estimate_metric(self, group: GroupBuckets, design: SamplingDesign) -> MetricEstimate:
        class_totals, square_totals = (
            sums.values[:, group.slots].sum(axis=1).reshape(3, -1)
            for sums in (self.sums, self._square_sums)
        )
        class_sizes = class_totals * class_totals[1].sum() / square_totals[1].sum()
        return self.scorer.add_class_steps(super().estimate_metric(group, design), class_sizes)
