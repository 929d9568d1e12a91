"""ROC AUC and average precision of a streamed table.

A histogram of the scores gives the metric and each row's influence on it. The influences are summed
per bucket, so a replicate is the metric's linear approximation.
"""

import numpy as np

from polars_bag.metrics.rank_metrics import RocAucScorer
from polars_bag.metrics.scorers import ScoredRows, combine_effective_sizes, divide_or_nan
from polars_bag.metrics.sparse_probabilities import MAX_DENSE_CLASSES, get_class_column
from polars_bag.resampling.streaming.buckets import BucketedRows, Buckets
from polars_bag.resampling.streaming.chunks import RowsRequiredError
from polars_bag.resampling.streaming.group_buckets import GroupBuckets
from polars_bag.resampling.streaming.histograms import ValueSpool
from polars_bag.resampling.streaming.metric_sums import MetricSums, compute_kish_sizes
from polars_bag.runtime.types import Array


class RankMetricSums(MetricSums):
    """Per scored class, its terms are the negative and positive rows' weights, then influences."""

    scorer: RocAucScorer

    def __init__(self, scorer: RocAucScorer, buckets: Buckets) -> None:
        class_count = len(scorer.classes)
        if class_count > MAX_DENSE_CLASSES:
            raise RowsRequiredError  # sparse probabilities are smaller than a file per class
        super().__init__(scorer, buckets, 4 * class_count, 4 * class_count)
        self._buckets = buckets
        self._spools = [ValueSpool(buckets) for _ in range(class_count)]

    def add_rows(self, scored_rows: ScoredRows, rows: BucketedRows) -> None:
        for class_index, spool in zip(self.scorer.classes, self._spools, strict=True):
            scores = get_class_column(scored_rows.probabilities, class_index)
            is_positive = scored_rows.y_true == class_index
            spool.add_values(scores, rows.slots, is_positive, scored_rows.weights)

    def finish(self) -> None:
        self._areas = np.full((self._buckets.group_count, len(self._spools)), np.nan)
        for i, spool in enumerate(self._spools):
            bins = spool.sample_bins()
            histogram = spool.compute_histogram(bins)
            influences = np.zeros(histogram.shape)
            for group, areas in enumerate(self._areas):
                bin_range = bins.get_range(group)
                areas[i], influences[bin_range] = self.scorer.score_histogram(histogram[bin_range])
            for batch in spool.iter_batches():
                classes = batch.classes.astype(np.int64)
                row_influences = influences.take(2 * bins.find_bins(batch) + classes)
                for first_term, values in enumerate(
                    (batch.weights, row_influences * batch.weights)
                ):
                    term_indices = 4 * i + 2 * first_term + classes
                    self.sums.add_sparse_terms(batch.slots, term_indices, values)
                    self._square_sums.add_sparse_terms(batch.slots, term_indices, values**2)
        self._spools.clear()
        self._class_weights = self._buckets.sum_by_group(self.sums).reshape(*self._areas.shape, 4)

    def compute_scores(self, group: int, totals: Array) -> Array:
        weights, influences = np.split(totals.reshape(-1, 4, totals.shape[1]), 2, axis=1)
        changes = self.scorer.sum_influences(
            influences, divide_or_nan(weights, self._class_weights[group, :, :2, None])
        )
        # A change this small is rounding error, as in the full sample, whose influences sum to 0.
        changes[np.abs(changes) < 1e-14] = 0
        areas = np.clip(self._areas[group, :, None] + changes, 0, 1)
        return divide_or_nan(np.nansum(areas, axis=0), (areas >= 0).sum(axis=0))

    def compute_jackknife_error(self, group: GroupBuckets) -> float:
        """Delete single rows if they are independent, which is DeLong's estimate for the AUC.

        A few rows of a rare class can dominate the variance, and two of them may share a bucket.
        """
        design = self._buckets.design
        if len(self.scorer.classes) > 1 or design.cluster is not None or design.strata is not None:
            return super().compute_jackknife_error(group)
        square_totals = self._square_sums.values[:, group.slots].sum(axis=1)
        class_sizes = compute_kish_sizes(self.sums.values[:2, group.slots], square_totals[:2])
        variances = divide_or_nan(square_totals[2:] * class_sizes, class_sizes - 1)
        return float(np.sqrt(variances.sum()))

    def _compute_effective_size(self, sums: Array, square_totals: Array | None) -> float:
        negative_sizes, positive_sizes = (
            compute_kish_sizes(sums[i::4], None if square_totals is None else square_totals[i::4])
            for i in (0, 1)
        )
        sizes = positive_sizes * negative_sizes / (positive_sizes + negative_sizes)
        return combine_effective_sizes(sizes.tolist())

    def _compute_row_variance(self, estimate: float, sums: Array, square_totals: Array) -> float:
        """Return the variance, without the covariances between the classes of a macro average."""
        class_count = np.count_nonzero(square_totals[1::4])
        return float(square_totals.reshape(-1, 4)[:, 2:].sum() / class_count**2)
