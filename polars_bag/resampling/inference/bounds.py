"""The point estimate and confidence bounds for the replicates of one run."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from polars_bag.metrics.confidence_intervals import TOO_FEW_UNITS_MESSAGE, compute_score_bounds
from polars_bag.resampling.inference.bca import (
    MIN_REPLICATES_FOR_BIAS,
    adjust_critical_values,
    compute_expanded_bca_bounds,
    estimate_bias_correction,
)
from polars_bag.resampling.inference.schema import EXPANDED_BCA, IntervalDetails
from polars_bag.runtime.checks import InputError
from polars_bag.runtime.types import Array

IntervalMethod = Literal["auto", "t", "percentile", "basic", "bca"]

_UNDEFINED_STATISTIC_REASON = "the statistic is undefined in too many replicates"
_CONSTANT_REPLICATES_REASON = (
    "all replicates are equal, e.g. for a ratio with no event in one group"
)
_ONE_SIDED_REPLICATES_REASON = (
    "all replicates are on the same side of the estimate, e.g. for a distinct count"
)


class Interval(NamedTuple):
    estimate: float
    lower: float
    upper: float
    std_error: float
    method: str
    failure_reason: str = ""  # why the bounds are null; empty otherwise


def compute_interval(
    replicates: Array, details: IntervalDetails, confidence_level: float, method: str
) -> Interval:
    if method in ("basic", "bca") and details.is_refitted:
        raise InputError(
            f"`method={method!r}` requires the full-sample value, which only "
            '`bootstrap_predictions` and `bootstrap_statistic` return; use "auto", "t" or '
            '"percentile"'
        )
    # Sorting makes rounding independent of row order.
    sorted_values = np.sort(replicates[~np.isnan(replicates)])
    estimate = _compute_point_estimate(sorted_values, details)
    std_error = compute_std(sorted_values) * details.inflation
    if math.isfinite(std_error + details.jackknife_error):
        std_error = details.jackknife_error
    if method == "auto" or (std_error == 0 and details.method in ("wilson", "score")):
        # Replicates stored by version 0.2.0 have the method "fisher" for a correlation.
        method = EXPANDED_BCA if details.method == "fisher" else details.method
    is_analytic = method in ("wilson", "score") and math.isfinite(details.known_error)
    null_interval = Interval(estimate, math.nan, math.nan, math.nan, method)
    if details.df == 0:
        return null_interval._replace(failure_reason=TOO_FEW_UNITS_MESSAGE)
    if (
        not (is_analytic or details.is_refitted)
        and np.isnan(replicates).mean() > (1 - confidence_level) / 2
    ):
        return null_interval._replace(failure_reason=_UNDEFINED_STATISTIC_REASON)
    if len(sorted_values) < 2 or math.isnan(estimate):
        return null_interval
    if method == EXPANDED_BCA:
        if details.influence_df == 0 or (
            math.isinf(estimate) and sorted_values[0] == sorted_values[-1]
        ):
            return null_interval._replace(failure_reason=_CONSTANT_REPLICATES_REASON)
        tolerance = 1e-9 * min(abs(estimate), np.finfo(float).max)
        is_within_range = sorted_values[0] - tolerance <= estimate <= sorted_values[-1] + tolerance
        if not is_within_range and len(sorted_values) >= MIN_REPLICATES_FOR_BIAS:
            return null_interval._replace(
                std_error=std_error, failure_reason=_ONE_SIDED_REPLICATES_REASON
            )
    elif not is_analytic and not math.isfinite(std_error + estimate):
        method = "percentile"
    lower, upper = _compute_bounds(
        sorted_values, estimate, std_error, details, confidence_level, method
    )
    lower, upper = np.clip([lower, upper], details.lowest, details.highest)
    return Interval(estimate, lower, upper, std_error, method)


def _compute_point_estimate(sorted_values: Array, details: IntervalDetails) -> float:
    estimate = details.full_sample
    if details.is_refitted and len(sorted_values):
        offset = sorted_values[0] if np.isfinite(sorted_values).all() else 0
        estimate = offset + np.mean(sorted_values - offset)
    return float(np.clip(estimate, details.lowest, details.highest))


def compute_std(values: Array) -> float:
    if len(values) < 2 or not np.isfinite(values).all():
        return math.nan if len(values) < 2 else math.inf
    scale = np.ldexp(1.0, np.frexp(np.ptp(values))[1] - 1)  # avoids overflow and underflow
    return float(np.std((values - values[0]) / scale, ddof=1) * scale)


def _compute_bounds(
    sorted_values: Array,
    estimate: float,
    std_error: float,
    details: IntervalDetails,
    confidence_level: float,
    method: str,
) -> Sequence[float]:
    from scipy.special import ndtr, ndtri, stdtrit

    uncertainty = details.uncertainty
    tail_probabilities = np.array([1 - confidence_level, 1 + confidence_level]) / 2
    if method in ("wilson", "score"):
        if math.isfinite(details.known_error):
            return compute_score_bounds(
                estimate, details.known_error, uncertainty, confidence_level
            )
        return compute_score_bounds(
            estimate,
            std_error,
            uncertainty._replace(df=min(uncertainty.df, len(sorted_values) - 1)),
            confidence_level,
        )
    if method == EXPANDED_BCA:
        return compute_expanded_bca_bounds(sorted_values, details, confidence_level)
    # `inflation` is 1 for independent rows, which require no small-sample `df` correction.
    df = math.inf if details.inflation == 1 else uncertainty.df
    if method == "t":
        return list(
            estimate + stdtrit(min(df, len(sorted_values) - 1), tail_probabilities) * std_error
        )
    expansion_factor = (
        details.inflation * stdtrit(df, tail_probabilities[1]) / ndtri(tail_probabilities[1])
    )
    if not math.isfinite(std_error + estimate):
        tail_probabilities = ndtr(expansion_factor * ndtri(tail_probabilities)) * (
            len(sorted_values) - 1
        )
        return sorted_values[math.floor(tail_probabilities[0])], sorted_values[
            math.ceil(tail_probabilities[1])
        ]
    if method == "bca":
        bias = estimate_bias_correction(sorted_values, estimate)
        tail_probabilities = ndtr(
            adjust_critical_values(ndtri(tail_probabilities), bias, details.acceleration)
        )
    endpoints = np.quantile(sorted_values, tail_probabilities)
    endpoints = 2 * estimate - endpoints[::-1] if method == "basic" else endpoints
    return list(
        endpoints
        if details.inflation == 1
        else estimate + expansion_factor * (endpoints - estimate)
    )
