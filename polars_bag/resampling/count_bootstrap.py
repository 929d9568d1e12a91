"""Bootstrap without refitting, for any function of the rows' sample counts."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from polars_bag.metrics.confidence_intervals import (
    MetricEstimate,
    SamplingDesign,
    compute_acceleration,
    compute_moments,
    estimate_variance_df,
)
from polars_bag.metrics.scorers import ReplicateScorer
from polars_bag.resampling.design import SamplingUnits
from polars_bag.resampling.inference.schema import EXPANDED_BCA, IntervalDetails
from polars_bag.resampling.jackknife import StatisticsFunction, run_jackknife
from polars_bag.resampling.sample_counts import compute_batch_ranges
from polars_bag.runtime.parallel import Workers
from polars_bag.runtime.types import Array

_SECONDS_PER_COUNT = 2e-9


class ConfusionCells(NamedTuple):
    """Rows grouped by stratum and confusion-matrix cell, so that one count is drawn per cell."""

    cell_of_row: Array
    cell_sizes: Array
    cells_by_stratum: list[Array]  # the cell indices of each stratum

    def get_representative_rows(self) -> Array:
        """Return the index of one row of each cell."""
        row_indices = np.empty(len(self.cell_sizes), np.intp)
        row_indices[self.cell_of_row] = np.arange(len(self.cell_of_row))
        return row_indices

    def draw_counts(self, units: SamplingUnits, start: int, stop: int) -> Array:
        if units.shared_clusters is not None:
            row_sample_counts = units.draw_sample_counts(start, stop)
            cell_count = len(self.cell_sizes)
            return np.array(
                [
                    np.bincount(self.cell_of_row, replicate_counts, cell_count)
                    for replicate_counts in row_sample_counts
                ],
                np.int32,
            )
        rng = units.create_rng("cells", start, self.cell_sizes.tolist())
        cell_sample_counts = np.empty((stop - start, len(self.cell_sizes)), np.int32)
        for cell_indices in self.cells_by_stratum:
            stratum_size = self.cell_sizes[cell_indices].sum()
            cell_sample_counts[:, cell_indices] = rng.multinomial(
                stratum_size, self.cell_sizes[cell_indices] / stratum_size, stop - start
            )
        return cell_sample_counts


def resample_statistics(
    compute_statistics: StatisticsFunction,
    units: SamplingUnits,
    n_replicates: int,
    workers: Workers,
    cells: ConfusionCells | None = None,
) -> tuple[Array, Array]:
    """Return the replicate values from `compute_statistics`, and each replicate's row count."""
    column_count = units.n_rows if cells is None or units.shared_clusters else len(cells.cell_sizes)

    def evaluate_batch(batch_range: tuple[int, int]) -> tuple[Array, Array]:
        sample_counts = (
            units.draw_sample_counts(*batch_range)
            if cells is None
            else cells.draw_counts(units, *batch_range)
        )
        if units.n_units == units.n_rows and units.shared_clusters is None:
            return compute_statistics(sample_counts), np.full(len(sample_counts), units.n_rows)
        return compute_statistics(sample_counts), sample_counts.sum(axis=1)

    estimated_seconds = _SECONDS_PER_COUNT * column_count * n_replicates
    batch_results = workers.map(
        evaluate_batch,
        compute_batch_ranges(n_replicates, column_count),
        estimated_seconds,
        "resampling",
    )
    replicate_values, n_rows = (
        np.concatenate(arrays, axis=-1) for arrays in zip(*batch_results, strict=True)
    )
    return replicate_values, n_rows


def compute_jackknife_details(
    compute_statistics: StatisticsFunction,
    units: SamplingUnits,
    design: SamplingDesign,
    replicates: Array,
) -> list[IntervalDetails]:
    """Return the `IntervalDetails` of each statistic. `replicates` has one row per statistic."""
    estimates = compute_statistics(np.ones((1, units.n_rows), np.int32))[:, 0]
    influences = [np.zeros(1)] * len(replicates)
    unit_count = 1
    if units.n_units > 1:
        influences, unit_count = run_jackknife(compute_statistics, units)
    return [
        build_bca_details(estimate, influence, design, unit_count)
        for estimate, influence in zip(estimates, influences, strict=True)
    ]


def build_bca_details(
    estimate: float, influence: Array, design: SamplingDesign, unit_count: int
) -> IntervalDetails:
    """Return `IntervalDetails` for expanded BCa from `influence`, one value per subset of units.

    The subsets contain `unit_count` units in total.
    """
    unit_fraction = unit_count / len(design.strata)
    return IntervalDetails(
        df=design.df,
        effective_n=len(design.strata),
        influence_df=estimate_variance_df(influence, unit_count) / unit_fraction,
        method=EXPANDED_BCA,
        inflation=design.inflation,
        full_sample=estimate,
        acceleration=compute_acceleration(*compute_moments(influence)) * math.sqrt(unit_fraction),
        is_refitted=False,
    )


def build_analytic_details(
    metric_estimate: MetricEstimate, design: SamplingDesign, is_proportion: bool
) -> IntervalDetails:
    acceleration = compute_acceleration(
        metric_estimate.std_error / design.inflation, metric_estimate.uncertainty.skew
    )
    return IntervalDetails.from_metric_estimate(metric_estimate, design, is_proportion)._replace(
        acceleration=acceleration, is_refitted=False
    )


def evaluate_statistics(count_functions: Sequence[ReplicateScorer], sample_counts: Array) -> Array:
    return np.array([count_function(sample_counts) for count_function in count_functions])
