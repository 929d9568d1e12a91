"""Bootstrap of aggregate polars expressions."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from polars_bag.data import dtypes
from polars_bag.data.column_access import AnyFrame, get_column_names, select_literal_column
from polars_bag.data.roles import find_source_column
from polars_bag.diagnostics.total_rows import warn_on_total_rows
from polars_bag.kernels.metrics.replicate_statistics import expand_sample_counts
from polars_bag.metrics.confidence_intervals import SamplingDesign, build_metric_estimate
from polars_bag.metrics.scorers import build_mean_scorer, compute_kish_size
from polars_bag.resampling.contingency import adapt_to_contingency_table
from polars_bag.resampling.count_aggregates import build_count_aggregate
from polars_bag.resampling.count_bootstrap import (
    build_analytic_details,
    build_bca_details,
    compute_jackknife_details,
    evaluate_statistics,
    resample_statistics,
)
from polars_bag.resampling.design import ResamplingDesign, SamplingUnits
from polars_bag.resampling.function_statistic import FunctionStatistic
from polars_bag.resampling.inference.schema import (
    EXPANDED_BCA,
    IntervalDetails,
    ReplicateRun,
    build_replicate_frame,
)
from polars_bag.resampling.jackknife import StatisticsFunction
from polars_bag.resampling.resample import build_sample
from polars_bag.resampling.scales import select_scales
from polars_bag.runtime.checks import InputError
from polars_bag.runtime.types import Array


@dataclass(frozen=True)
class Aggregates:
    expressions: list[pl.Expr]
    output_names: list[str]
    input_columns: list[str]  # the columns that `expressions` read
    key_columns: list[str]  # the `by` columns among `input_columns`, which selectors must exclude

    @classmethod
    def from_arguments(cls, frame: AnyFrame, exprs: Iterable[Any], by: list[str]) -> "Aggregates":
        expressions = [
            expression
            for argument in exprs
            for expression in (argument if isinstance(argument, list | tuple) else [argument])
        ]
        if not expressions or not all(
            isinstance(expression, pl.Expr) for expression in expressions
        ):
            raise InputError(
                '`exprs` must be one or more polars expressions, such as `pl.col("x").mean()`'
            )
        input_names = [name for expression in expressions for name in expression.meta.root_names()]
        # The input columns of a selector are not available from `root_names`.
        if not input_names or any(
            expression.meta.has_multiple_outputs() for expression in expressions
        ):
            return cls(
                expressions,
                _resolve_output_names(frame, expressions, by),
                get_column_names(frame),
                by,
            )
        return cls(
            expressions,
            _resolve_output_names(frame, expressions, []),
            [*dict.fromkeys(input_names)],
            [],
        )


Statistics = Aggregates | FunctionStatistic


def resolve_statistics(
    frame: AnyFrame, exprs: Sequence[Any], named_exprs: Mapping[str, Any], by: list[str]
) -> Statistics:
    """Return the statistics that the positional and keyword arguments of a call specify."""
    if any(callable(item) for item in exprs):
        if len(exprs) > 1 or named_exprs:
            raise InputError(
                "a function must be the only statistic; return a dict from it for several"
            )
        return FunctionStatistic(exprs[0], get_column_names(frame))
    for name, expression in named_exprs.items():
        if not isinstance(expression, pl.Expr):
            raise InputError(
                f"`{name}` is not an option, so it must be a polars expression to name; got "
                f"{expression!r}"
            )
    aliased_expressions = [expression.alias(name) for name, expression in named_exprs.items()]
    return Aggregates.from_arguments(frame, [*exprs, *aliased_expressions], by)


def _resolve_output_names(
    frame: AnyFrame, expressions: list[pl.Expr], key_columns: list[str]
) -> list[str]:
    try:
        query = _aggregate_replicates(frame, pl.repeat(0, pl.len()), key_columns, expressions)
        output_fields = list(query.collect_schema().items())[1 + len(key_columns) :]
    except pl.exceptions.PolarsError as error:
        raise InputError(f"`exprs` cannot be evaluated on the frame's schema: {error}") from error
    for name, dtype in output_fields:
        if not (dtype.is_numeric() or dtype == pl.Boolean):
            raise InputError(
                f"`exprs` must each return a numeric scalar, but {name!r} has dtype {dtype}; "
                "aggregate it"
            )
    if not output_fields:
        raise InputError("`exprs` must select at least 1 column, got 0")
    return [name for name, _ in output_fields]


def _aggregate_replicates(
    frame: AnyFrame, replicate_index: pl.Expr, key_columns: list[str], expressions: list[pl.Expr]
) -> pl.LazyFrame:
    unused_name = "_" * (max(map(len, get_column_names(frame)), default=0) + 1)
    group_keys = [replicate_index.alias(unused_name), *map(select_literal_column, key_columns)]
    return frame.lazy().group_by(group_keys, maintain_order=True).agg(expressions)


class GroupRuns(NamedTuple):
    keys: pl.DataFrame
    units_by_group: list[SamplingUnits]
    runs: list[ReplicateRun]  # one per group and statistic

    def build_frame(self) -> pl.DataFrame:
        return build_replicate_frame(self.keys, self.runs)


def bootstrap_statistic(
    statistics: Statistics, design: ResamplingDesign, frame: pl.DataFrame
) -> pl.DataFrame:
    return resample_groups(statistics, design, frame).build_frame()


def resample_groups(
    statistics: Statistics, design: ResamplingDesign, frame: pl.DataFrame
) -> GroupRuns:
    if frame.is_empty():
        raise InputError("cannot resample an empty frame: at least 1 row is required")
    warn_on_total_rows(
        map(frame.get_column, statistics.input_columns), np.ones(frame.height, np.bool_)
    )
    keys, groups, units_by_group = design.split_groups(frame)
    group_frames = [frame[statistics.input_columns][row_indices] for row_indices in groups]
    mean_inputs_by_group: list[list[_MeanInput | None]] = [[None]] * len(groups)
    if isinstance(statistics, Aggregates):
        design.validate_result_size(len(groups) * len(statistics.output_names))
        mean_inputs_by_group = _extract_mean_inputs(statistics.expressions, group_frames)
    runs = []
    for group_index, (row_indices, units) in enumerate(zip(groups, units_by_group, strict=True)):
        group_frame = group_frames[group_index]
        mean_inputs = mean_inputs_by_group[group_index]
        units, block_length = design.apply_time_blocks(
            frame, row_indices, units, _iter_time_series(group_frame, mean_inputs)
        )
        if isinstance(statistics, Aggregates):
            names = statistics.output_names
            values, n_rows, details = _resample_group(
                statistics, group_frame, mean_inputs, units, design
            )
        else:
            names, values, n_rows, details = statistics.resample_frame(
                group_frame, units, design, _find_cluster_column(group_frame, design)
            )
        for name, replicates, run_details in zip(names, values, details, strict=True):
            labels = {"metric": name, "estimator": "statistic"}
            run_details = run_details._replace(
                block_length=block_length, draws=units.compute_fingerprint()
            )
            runs.append(ReplicateRun(group_index, labels, replicates, n_rows, run_details))
    return GroupRuns(keys, units_by_group, runs)


def _find_cluster_column(frame: pl.DataFrame, design: ResamplingDesign) -> str | None:
    """Return the column of `frame` with the cluster ids, which repeated clusters must not share."""
    if not isinstance(design.cluster, str | pl.Expr):
        return None
    name = find_source_column(frame, design.cluster)
    return name if name in frame.columns else None


class _MeanInput(NamedTuple):
    values: Array
    weights: Array  # 0 for null values
    is_column: bool  # if true, a row's value cannot depend on the other sampled rows
    is_proportion: bool


def _extract_mean_inputs(
    expressions: Sequence[pl.Expr], group_frames: Sequence[pl.DataFrame]
) -> list[list[_MeanInput | None]]:
    """Return the `_MeanInput` or None for each of `group_frames` and each of `expressions`.

    An expression's `is_proportion` is true only if its input is binary in every group.
    """
    mean_inputs_by_group = [
        [_extract_mean_input(expression, frame) for expression in expressions]
        for frame in group_frames
    ]
    proportion_flags = [
        all(mean_input.is_proportion for mean_input in mean_inputs if mean_input)
        for mean_inputs in zip(*mean_inputs_by_group, strict=True)
    ]
    return [
        [
            mean_input._replace(is_proportion=is_proportion) if mean_input else None
            for mean_input, is_proportion in zip(mean_inputs, proportion_flags, strict=True)
        ]
        for mean_inputs in mean_inputs_by_group
    ]


def _extract_mean_input(expression: pl.Expr, frame: pl.DataFrame) -> _MeanInput | None:
    """Return the input of `expression` if it is a mean of finite per-row values, else None."""
    unaliased_expression = expression.meta.undo_aliases()
    input_expressions = unaliased_expression.meta.pop()
    if (
        len(input_expressions) != 1
        or not unaliased_expression.meta.eq(input_expressions[0].mean())
        or unaliased_expression.meta.has_multiple_outputs()
    ):
        return None
    values = frame.select(input_expressions[0].cast(pl.Float64).alias("values")).to_series()
    filled_values = values.fill_null(0).to_numpy()
    if len(values) != frame.height or not values.count() or not np.isfinite(filled_values).all():
        return None
    weights = values.is_not_null().to_numpy().astype(np.float64)
    is_binary = bool(np.isin(filled_values, (0, 1)).all())
    return _MeanInput(filled_values, weights, input_expressions[0].meta.is_column(), is_binary)


def _iter_time_series(
    frame: pl.DataFrame, mean_inputs: Sequence[_MeanInput | None]
) -> Iterator[Array]:
    """Yield the series of `frame` whose autocorrelation determines the block length."""
    yield from (
        np.where(mean_input.weights > 0, mean_input.values, np.nan)
        for mean_input in mean_inputs
        if mean_input
    )
    for column in frame if None in mean_inputs else ():
        if column.dtype.is_numeric() or column.dtype == pl.Boolean:
            yield column.alias("values").cast(pl.Float64).to_numpy()
        elif dtypes.is_string(column.dtype):
            yield column.alias("values").rank("dense").to_numpy().astype(np.float64)


def _resample_group(
    aggregates: Aggregates,
    frame: pl.DataFrame,
    mean_inputs: Sequence[_MeanInput | None],
    units: SamplingUnits,
    design: ResamplingDesign,
) -> tuple[Array, Array, list[IntervalDetails]]:
    unit_design = units.build_unit_design(np.ones(frame.height))
    has_only_column_means = all(mean_input and mean_input.is_column for mean_input in mean_inputs)
    count_functions = [
        build_mean_scorer(mean_input.values, mean_input.weights)
        if mean_input and mean_input.is_column
        else build_count_aggregate(expression, frame)
        for mean_input, expression in zip(mean_inputs, aggregates.expressions, strict=True)
    ]
    cluster_column = _find_cluster_column(frame, design)
    # Resampling gives repeated clusters new ids, which the count-based path cannot reproduce.
    uses_count_functions = has_only_column_means or (
        all(count_functions) and cluster_column not in aggregates.input_columns
    )
    compute_statistics = (
        partial(evaluate_statistics, [*filter(None, count_functions)])
        if uses_count_functions
        else _build_polars_statistics(aggregates, frame, cluster_column)
    )
    workers = design.workers.with_polars_calls(not uses_count_functions)
    replicate_values, n_rows = resample_statistics(
        compute_statistics, units, design.n_replicates, workers
    )
    interval_details = (
        []
        if has_only_column_means
        else compute_jackknife_details(compute_statistics, units, unit_design, replicate_values)
    )
    for i, mean_input in enumerate(
        mean_inputs if len(mean_inputs) == len(replicate_values) else ()
    ):
        if mean_input and (mean_input.is_column or mean_input.is_proportion):
            interval_details[i : i + 1] = [_build_mean_details(mean_input, unit_design)]
    scales = select_scales(
        aggregates.expressions, compute_statistics, units, unit_design.df, replicate_values
    )
    for i, scale in enumerate(scales):
        if interval_details[i].method == EXPANDED_BCA:
            interval_details[i] = interval_details[i]._replace(scale=scale)
            if (
                len(mean_inputs) == len(replicate_values)
                and len(unit_design.strata) == frame.height
            ):
                expression = aggregates.expressions[i]
                interval_details[i] = adapt_to_contingency_table(
                    interval_details[i], expression, frame.get_column, replicate_values[i]
                )
    return replicate_values, n_rows, interval_details


def _build_mean_details(mean_input: _MeanInput, design: SamplingDesign) -> IntervalDetails:
    mean = float(
        build_mean_scorer(mean_input.values, mean_input.weights)(
            np.ones((1, len(mean_input.values)), np.int32)
        )[0]
    )
    influence = (
        (mean_input.values - mean)
        * mean_input.weights
        / mean_input.weights.sum()
        * bool(np.ptp(mean_input.values[mean_input.weights > 0]))
    )
    if not mean_input.is_proportion:
        return build_bca_details(mean, design.sum_by_unit(influence), design, len(design.strata))
    effective_sizes = (
        compute_kish_size(mean_input.weights, None),
        compute_kish_size(mean_input.weights, design.unit_indices),
    )
    return build_analytic_details(
        build_metric_estimate(mean, influence, design, effective_sizes, (0, 1), True), design, True
    )


def _build_polars_statistics(
    aggregates: Aggregates, frame: pl.DataFrame, cluster_column: str | None
) -> StatisticsFunction:
    def compute_statistics(sample_counts: Array) -> Array:
        resampled_frame = build_sample(frame, sample_counts, cluster_column)
        row_counts = sample_counts.sum(1, dtype=np.int32)
        # With sorted keys, the in-memory engine aggregates each replicate deterministically.
        replicate_index = pl.lit(pl.Series(expand_sample_counts(row_counts[None])).set_sorted())
        query = _aggregate_replicates(
            resampled_frame, replicate_index, aggregates.key_columns, aggregates.expressions
        )
        statistic_columns = query.collect(engine="in-memory").get_columns()[
            -len(aggregates.output_names) :
        ]
        # With shared clusters, a replicate may contain no rows of this group; its values stay NaN.
        statistic_values = np.full((len(statistic_columns), len(sample_counts)), np.nan)
        statistic_values[:, row_counts > 0] = [
            column.alias("value").cast(pl.Float64).to_numpy() for column in statistic_columns
        ]
        return statistic_values

    return compute_statistics
