"""`bootstrap_statistic` and `compare_groups` on a streamed table."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import polars as pl

from polars_bag.data.column_access import Frame
from polars_bag.data.execution import map_frame
from polars_bag.metrics.confidence_intervals import SamplingDesign, build_metric_estimate
from polars_bag.metrics.scorers import compute_kish_size, divide_or_nan
from polars_bag.resampling.contingency import adapt_to_contingency_table
from polars_bag.resampling.count_bootstrap import build_analytic_details, build_bca_details
from polars_bag.resampling.design import ResamplingDesign
from polars_bag.resampling.inference.schema import (
    IntervalDetails,
    ReplicateRun,
    build_replicate_schema,
)
from polars_bag.resampling.jackknife import compute_jackknife_influences
from polars_bag.resampling.scales import select_scales
from polars_bag.resampling.statistic import Aggregates, GroupRuns, Statistics
from polars_bag.resampling.streaming import chunks
from polars_bag.resampling.streaming.aggregates import Mean, create_aggregate_sums
from polars_bag.resampling.streaming.buckets import Buckets
from polars_bag.resampling.streaming.chunks import ChunkedTable, StreamableCall
from polars_bag.resampling.streaming.expressions import Decomposition, decompose_statistics
from polars_bag.resampling.streaming.group_buckets import GroupBuckets
from polars_bag.runtime.types import Array


def map_statistics(
    frame: Frame,
    statistics: Statistics,
    design: ResamplingDesign,
    compute_collected: Callable[[pl.DataFrame], pl.DataFrame],
    build_result: Callable[[GroupRuns], pl.DataFrame],
) -> Frame:
    """Return `build_result` of the streamed runs if possible, and otherwise `compute_collected`."""
    input_names = statistics.input_columns + design.input_columns
    schema = build_replicate_schema(frame, design.by)
    if isinstance(statistics, Aggregates) and design.time is None:
        cluster = design.cluster if isinstance(design.cluster, str) else None
        decomposition = decompose_statistics(
            statistics.expressions, frame.collect_schema(), design.by, cluster
        )
        names = statistics.output_names
        if decomposition is not None and len(decomposition.formulas) == len(names):
            call = StreamableCall(
                compute_collected,
                partial(_compute_streamed, decomposition, names, design, build_result),
                {"strata": design.strata, "cluster": design.cluster},
                chunks.MAX_COLLECTED_ROWS,
            )
            return call.apply(frame, input_names, schema)
    return map_frame(frame, input_names, compute_collected, schema)


@np.errstate(all="ignore")  # non-finite values propagate to the statistics, as in polars
def _compute_streamed(
    decomposition: Decomposition,
    names: list[str],
    design: ResamplingDesign,
    build_result: Callable[[GroupRuns], pl.DataFrame],
    table: ChunkedTable,
) -> pl.DataFrame:
    statistics = _StreamedStatistics(decomposition, table, design)
    statistics.read_table(table)
    keys, groups = statistics.buckets.split_groups()
    design.validate_result_size(statistics.buckets.group_count * len(names))
    units_by_group, runs = [], []
    for group_index, group in enumerate(filter(None, groups)):
        units_by_group.append(group.units)
        values, row_counts, details, jackknife_values = statistics.resample_group(group)
        draws = group.units.compute_fingerprint(group.row_counts)
        for i, name in enumerate(names):
            labels = {"metric": name, "estimator": "statistic"}
            run_details = details[i]._replace(draws=draws)
            run = ReplicateRun(group_index, labels, values[i], row_counts, run_details)
            if decomposition.is_smooth(i):  # otherwise the jackknife is inconsistent
                run = run.with_jackknife(group.compute_jackknife_deviations(jackknife_values[i]))
            runs.append(run)
    return build_result(GroupRuns(keys, units_by_group, runs))


class _StreamedStatistics:
    def __init__(
        self, decomposition: Decomposition, table: ChunkedTable, design: ResamplingDesign
    ) -> None:
        self._decomposition = decomposition
        self._design = design
        counts_clusters = not decomposition.is_scale_invariant or any(
            aggregate.kind == "cluster_count" for aggregate in decomposition.aggregates
        )
        self.buckets = Buckets(table, design, counts_clusters)
        self._aggregates = [
            create_aggregate_sums(aggregate, self.buckets) for aggregate in decomposition.aggregates
        ]
        # Up to 3 distinct values per input column, which show whether it is binary.
        self._distinct_values: dict[str, pl.Series] = {}

    def read_table(self, table: ChunkedTable) -> None:
        expressions = self._decomposition.expressions if self._design.cluster is None else []
        names = {name for expression in expressions for name in expression.meta.root_names()}
        for chunk in table:
            with chunk.locate_errors():
                rows = self.buckets.add_chunk(chunk)
            for aggregate in self._aggregates:
                aggregate.add_chunk(chunk.frame, rows)
            for name in names:
                column = chunk.frame.get_column(name).alias("values")
                known_values = self._distinct_values.setdefault(name, column.clear())
                if column.dtype.is_numeric() and len(known_values) < 3:
                    distinct_values = pl.concat([known_values, column]).unique().drop_nulls()
                    self._distinct_values[name] = distinct_values.head(3)
        for aggregate in self._aggregates:
            aggregate.finish()

    def _compute_statistics(self, group: int, totals: Array) -> Array:
        """Return the statistics of each column of `totals`, with shape (statistics, columns)."""
        term_counts = [len(aggregate.sums.values) for aggregate in self._aggregates]
        totals_by_aggregate = np.split(totals, np.cumsum(term_counts)[:-1])
        aggregate_values = pl.DataFrame(
            pl.Series(str(i), aggregate.compute_values(group, aggregate_totals), nan_to_null=True)
            for i, (aggregate, aggregate_totals) in enumerate(
                zip(self._aggregates, totals_by_aggregate, strict=True)
            )
        )
        statistic_values = aggregate_values.select(
            formula.cast(pl.Float64).alias(str(i))
            for i, formula in enumerate(self._decomposition.formulas)
        )
        return np.array([column.to_numpy() for column in statistic_values])

    def resample_group(
        self, group: GroupBuckets
    ) -> tuple[Array, Array, list[IntervalDetails], Array]:
        """Return the replicates' values and row counts, the details, and the jackknife values."""
        sums = np.vstack([aggregate.sums.values[:, group.slots] for aggregate in self._aggregates])
        compute_statistics = partial(self._compute_statistics, group.group)
        (totals,), row_counts = group.resample_totals([sums], self._design)
        values = compute_statistics(totals)
        values[:, row_counts == 0] = np.nan
        estimates = compute_statistics(group.compute_totals(sums))[:, 0]
        jackknife_values = compute_statistics(group.compute_jackknife_totals(sums))
        unit_design = group.build_unit_design(group.row_counts)
        compute_totals = group.build_sum_function(sums)
        scales = select_scales(
            self._decomposition.expressions,
            lambda sample_counts: compute_statistics(compute_totals(sample_counts)),
            group.pool,
            unit_design.df,
            values,
        )
        details = []
        for i, expression in enumerate(self._decomposition.expressions):
            mean_index = self._decomposition.find_plain_mean(i)
            mean = None if mean_index is None else self._aggregates[mean_index]
            if isinstance(mean, Mean) and mean.is_binary and not math.isnan(estimates[i]):
                details.append(_build_proportion_details(estimates[i], mean, group, unit_design))
                continue
            influence = compute_jackknife_influences(
                jackknife_values[i, group.pool_indices], unit_design.strata
            )
            run_details = build_bca_details(estimates[i], influence, unit_design, len(influence))
            run_details = run_details._replace(scale=scales[i], effective_n=group.unit_count)
            if self._design.cluster is None:
                run_details = adapt_to_contingency_table(
                    run_details, expression, self._distinct_values.__getitem__, values[i]
                )
            details.append(run_details)
        return values, row_counts, details, jackknife_values


def _build_proportion_details(
    estimate: float, mean: Mean, group: GroupBuckets, design: SamplingDesign
) -> IntervalDetails:
    sums = mean.sums.values[:, group.slots]
    row_count = sums[1].sum()
    metric_estimate = build_metric_estimate(
        estimate,
        group.compute_influence(sums, lambda totals: divide_or_nan(*totals)),
        design,
        (row_count, compute_kish_size(sums[1], None) if group.is_clustered else row_count),
        (0, 1),
        is_proportion=True,
        row_std_error=math.sqrt(estimate * (1 - estimate) / row_count),
    )
    return build_analytic_details(metric_estimate, design, True)
