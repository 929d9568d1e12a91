"""Selection of the scale (linear, log or atanh) on which confidence bounds are extrapolated."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from polars_bag.resampling.design import SamplingUnits
from polars_bag.resampling.jackknife import StatisticsFunction
from polars_bag.resampling.sample_counts import compute_batch_ranges
from polars_bag.runtime.types import Array

# Below this `df`, the replicates of a difference may all have the same sign by chance.
_MIN_DF_FOR_SIGN = 10
_SUBSAMPLE_COUNT = 200


def select_scales(
    expressions: Sequence[pl.Expr],
    compute_statistics: StatisticsFunction,
    units: SamplingUnits,
    df: float,
    replicates: Array,
) -> list[str]:
    """Return "atanh" for a correlation, "log" for a statistic of constant sign, or "linear".

    `replicates` has shape (statistics, replicates).
    """
    has_constant_sign = _has_constant_sign(replicates)
    if 0 < df < _MIN_DF_FOR_SIGN and has_constant_sign.any():
        try:
            has_constant_sign = _has_constant_sign(
                np.hstack([replicates, _evaluate_on_subsamples(compute_statistics, units)])
            )
        except pl.exceptions.PolarsError:  # the expressions require more distinct rows
            has_constant_sign[:] = False
    scales = ["log" if is_sign_constant else "linear" for is_sign_constant in has_constant_sign]
    # A selector expands to several statistics, so expression and statistic indices differ.
    for index, expression in enumerate(expressions if len(expressions) == len(replicates) else ()):
        if _is_correlation(expression):
            scales[index] = "atanh"
    return scales


def _has_constant_sign(replicates: Array) -> Array:
    return np.asarray(~((replicates < 0).any(axis=1) & (replicates > 0).any(axis=1)))


def _evaluate_on_subsamples(compute_statistics: StatisticsFunction, units: SamplingUnits) -> Array:
    """Return the statistics of subsamples with 1 to `units.n_rows` distinct rows.

    These have a higher variance than the bootstrap replicates.
    """
    rng = units.create_rng("subsamples")
    row_count = units.n_rows
    subsample_sizes = np.geomspace(1, row_count, _SUBSAMPLE_COUNT).round().astype(int)

    def draw_counts(subsample_size: int) -> Array:
        row_indices = rng.choice(row_count, subsample_size, replace=False)
        return np.bincount(np.resize(row_indices, row_count), minlength=row_count)

    return np.hstack(
        [
            compute_statistics(
                np.array(
                    [draw_counts(subsample_size) for subsample_size in subsample_sizes[start:stop]],
                    np.int32,
                )
            )
            for start, stop in compute_batch_ranges(len(subsample_sizes), row_count)
        ]
    )


def _is_correlation(expression: pl.Expr) -> bool:
    unaliased_expression = expression.meta.undo_aliases()
    input_expressions = unaliased_expression.meta.pop()
    return len(input_expressions) == 2 and any(
        unaliased_expression.meta.eq(pl.corr(a, b, method=method))
        for method in ("pearson", "spearman")
        for a, b in (input_expressions, input_expressions[::-1])
    )
