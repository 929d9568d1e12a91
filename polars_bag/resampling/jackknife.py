"""Jackknife influence values, for statistics that have no closed-form influence function."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from polars_bag.metrics.subset_deletion import compute_jackknife_replicates
from polars_bag.resampling.design import SamplingUnits
from polars_bag.resampling.sample_counts import compute_batch_ranges
from polars_bag.runtime.types import Array

_MAX_COUNT_MATRIX_SIZE = 2000**2
_MIN_SUBSET_COUNT = 100

# Maps sample counts of shape (replicates, rows) to values of shape (statistics, replicates).
StatisticsFunction = Callable[[Array], Array]


class JackknifeResult(NamedTuple):
    influences: list[Array]  # for each statistic, one value per deleted subset
    unit_count: int  # the total number of units in all deleted subsets


def run_jackknife(compute_statistics: StatisticsFunction, units: SamplingUnits) -> JackknifeResult:
    """Run a delete-one jackknife over `units`, or delete random subsets above about 2,000 rows."""
    subset_of_unit, stratum_of_subset = _partition_units(units)
    subset_of_row = units.expand_to_rows(subset_of_unit)
    batch_ranges = compute_batch_ranges(len(stratum_of_subset), units.n_rows)
    jackknife_values = compute_jackknife_replicates(compute_statistics, subset_of_row, batch_ranges)
    return JackknifeResult(
        [
            compute_jackknife_influences(statistic_values, stratum_of_subset)
            for statistic_values in jackknife_values
        ],
        int(np.count_nonzero(subset_of_unit >= 0)),
    )


def _partition_units(units: SamplingUnits) -> tuple[Array, Array]:
    """Return each unit's subset index (-1 if it is in none) and each subset's stratum.

    The subsets of a stratum have equal sizes; otherwise a sum statistic would vary with the size.
    """
    target_subset_count = max(_MAX_COUNT_MATRIX_SIZE // units.n_rows, _MIN_SUBSET_COUNT)
    subset_size = round(units.n_units / target_subset_count)
    strata = units.stratum_of_unit
    if subset_size <= 1:
        return np.arange(units.n_units), strata
    rng = units.create_rng("jackknife")
    stratum_sizes = np.diff(units.stratum_starts)
    subset_sizes = np.clip(stratum_sizes // 2, 1, subset_size)
    subset_counts = stratum_sizes // subset_sizes
    # If the strata would produce at least twice `target_subset_count` subsets, subsample them.
    stratum_order = rng.permutation(len(stratum_sizes))
    subset_offsets = np.cumsum(subset_counts[stratum_order]) - subset_counts[stratum_order]
    subset_counts[stratum_order[subset_offsets >= 2 * target_subset_count]] = 0
    permutation = np.lexsort((rng.random(units.n_units), strata))
    local_subset_index = (permutation - units.stratum_starts[strata]) // subset_sizes[strata]
    first_subset_index = np.cumsum(subset_counts) - subset_counts
    subset_of_unit = np.where(
        local_subset_index < subset_counts[strata],
        first_subset_index[strata] + local_subset_index,
        -1,
    )
    return subset_of_unit, np.repeat(np.arange(len(stratum_sizes)), subset_counts)


def compute_jackknife_influences(jackknife_values: Array, strata: Array) -> Array:
    """Return `jackknife_values` centered within `strata`, with 0 for non-finite values."""
    influences = np.zeros(len(jackknife_values))
    is_finite = np.isfinite(jackknife_values)
    jackknife_values = jackknife_values[is_finite]
    strata = strata[is_finite]
    if len(jackknife_values) < 2 or jackknife_values.min() == jackknife_values.max():
        return influences
    jackknife_values = jackknife_values - jackknife_values[0]
    stratum_sizes = np.bincount(strata)[strata]
    centered_values = (
        (np.bincount(strata, jackknife_values)[strata] / stratum_sizes - jackknife_values)
        * (stratum_sizes - 1)
        / stratum_sizes
    )
    influences[is_finite] = np.where(
        np.abs(centered_values) > 1e-9 * np.ptp(jackknife_values), centered_values, 0
    )
    return influences
