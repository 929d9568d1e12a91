"""Bootstrap replicates and influence values of one group, from its sums per bucket."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np

from polars_bag.metrics.confidence_intervals import SamplingDesign
from polars_bag.metrics.scorers import sum_by_replicate
from polars_bag.resampling.count_bootstrap import resample_statistics
from polars_bag.resampling.design import ResamplingDesign, SamplingUnits
from polars_bag.resampling.jackknife import compute_jackknife_influences
from polars_bag.runtime.types import Array

_DERIVATIVE_STEP = 2.0**-8  # the fraction of a bucket that is deleted for a difference quotient


@dataclass(frozen=True)
class GroupBuckets:
    """The non-empty buckets of a group. Sums have shape (terms, buckets).

    The *pool* is the buckets that a replicate draws from: the group's own, or with shared clusters
    those of all groups. Buckets differ in size, whereas the bootstrap draws a fixed number of units
    per stratum. So the sums of each stratum are rescaled to that number.
    """

    group: int
    slots: Array
    row_counts: Array
    unit_count: int  # of rows or clusters; approximate if the clusters were not counted
    is_clustered: bool  # whether a cluster may have several rows
    units: SamplingUnits  # one unit per bucket
    pool_unit_counts: Array | None  # None if unknown; the statistic must then be scale-invariant

    @property
    def pool(self) -> SamplingUnits:
        if (shared := self.units.shared_clusters) is None:
            return self.units
        return SamplingUnits(
            int(shared.stratum_starts[-1]), None, shared.stratum_starts, shared.seed
        )

    @property
    def pool_indices(self) -> Array | slice:
        shared = self.units.shared_clusters
        return slice(None) if shared is None else shared.cluster_of_row

    def build_unit_design(self, bucket_weights: Array) -> SamplingDesign:
        strata = self.units.stratum_of_unit
        if self.is_clustered:
            return SamplingDesign.from_unit_sizes(bucket_weights, None, strata)
        return SamplingDesign.from_units(bucket_weights, None, strata)

    def _split_strata(self, sums: Array) -> list[tuple[slice, Array]]:
        """Return each stratum's range in the pool, and its sums with the unit counts appended."""
        pool = self.pool
        pool_sums = np.zeros((len(sums) + 1, pool.n_units))
        pool_sums[:-1, self.pool_indices] = sums
        pool_sums[-1] = 1 if self.pool_unit_counts is None else self.pool_unit_counts
        return [
            (slice(start, stop), pool_sums[:, start:stop].copy())
            for start, stop in pairwise(pool.stratum_starts)
        ]

    def build_sum_function(self, sums: Array) -> Callable[[Array], Array]:
        """Return a function from sample counts of the pool to totals, (terms, replicates)."""
        return partial(_sum_strata, self._split_strata(sums))

    def compute_totals(self, sums: Array) -> Array:
        """Return the full-sample totals, with shape (terms, 1)."""
        return self.build_sum_function(sums)(np.ones((1, self.pool.n_units), np.int32))

    def resample_totals(
        self, sum_arrays: Sequence[Array], design: ResamplingDesign
    ) -> tuple[list[Array], Array]:
        """Return the replicates' totals for each of `sum_arrays`, and their row counts."""
        compute_totals = self.build_sum_function(np.vstack([*sum_arrays, self.row_counts]))
        totals, _ = resample_statistics(
            compute_totals, self.pool, design.n_replicates, design.workers
        )
        *total_arrays, row_counts = np.split(totals, np.cumsum(list(map(len, sum_arrays))))
        return total_arrays, np.rint(row_counts[0]).astype(np.int64)

    @np.errstate(all="ignore")
    def compute_jackknife_totals(self, sums: Array, deleted_fraction: float = 1) -> Array:
        """Return the totals without `deleted_fraction` of each of the pool's buckets in turn."""
        strata = [stratum_sums for _, stratum_sums in self._split_strata(sums)]
        stratum_totals = [stratum_sums.sum(axis=1, keepdims=True) for stratum_sums in strata]
        totals = np.sum(stratum_totals, axis=0)
        jackknife_totals = []
        for stratum_sums, stratum_total in zip(strata, stratum_totals, strict=True):
            remainders = stratum_total - deleted_fraction * stratum_sums
            rescaled_remainders = remainders * stratum_total[-1] / remainders[-1]
            jackknife_totals.append(totals - stratum_total + rescaled_remainders)
        return np.hstack(jackknife_totals)[:-1]

    def compute_jackknife_deviations(self, jackknife_values: Array) -> Array:
        """Return one value per bucket of the pool, whose norm is the jackknife standard error.

        Unlike the replicates' standard deviation, that has no Monte Carlo error, and it corrects
        each bucket for its own leverage. It is NaN if a deletion makes the statistic undefined.
        """
        strata = self.pool.stratum_of_unit
        stratum_sizes = np.bincount(strata)[strata]
        if not np.isfinite(jackknife_values[stratum_sizes > 1]).all():
            return np.full(len(strata), np.nan)
        influences = compute_jackknife_influences(jackknife_values, strata)
        return np.asarray(influences * np.sqrt(stratum_sizes / np.maximum(stratum_sizes - 1, 1)))

    def compute_influence(self, sums: Array, compute_values: Callable[[Array], Array]) -> Array:
        """Return the derivative of a smooth function of the totals by each bucket's weight."""
        totals = self.compute_jackknife_totals(sums, _DERIVATIVE_STEP)
        values = compute_values(totals[:, self.pool_indices])
        if not np.isfinite(values).all():
            return np.zeros(len(values))
        deviations = values - values[0]  # exactly 0 if all values are equal
        estimate = compute_values(self.compute_totals(sums))[0]
        return np.asarray((estimate - values) / _DERIVATIVE_STEP * deviations.any())


@np.errstate(all="ignore")
def _sum_strata(strata: list[tuple[slice, Array]], sample_counts: Array) -> Array:
    totals = np.zeros((len(strata[0][1]) - 1, len(sample_counts)))
    for pool_range, sums in strata:
        stratum_totals = sum_by_replicate(np.ascontiguousarray(sample_counts[:, pool_range]), sums)
        unit_count, sampled_counts = sums[-1].sum(), stratum_totals[-1]
        # Multiplying first keeps integer totals, such as the row count, exact.
        rescaled_totals = stratum_totals[:-1] * unit_count / sampled_counts
        totals += np.where(sampled_counts == unit_count, stratum_totals[:-1], rescaled_totals)
    return totals
