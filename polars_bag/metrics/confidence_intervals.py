"""Standard errors and confidence intervals. docs/coverage.md derives and tests the method.

An estimate's error is approximated by a sum of influence values, one per sampling unit (a cluster
or a row).
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from polars_bag.runtime.checks import InputError, is_finite_number
from polars_bag.runtime.messages import emit_warning
from polars_bag.runtime.types import Array

_UNOBSERVED_UNIT_WEIGHT = 2.0  # the pseudo-count of an extreme sampling unit absent from the sample
_UNOBSERVED_STEP_FACTOR, _STEP_DECAY_UNIT_COUNT = 3.0, 100  # see `compute_unobserved_step`
_MIN_INFLUENCE_DF = 6  # limits the t quantile when a single outlier dominates the variance
# Inflates standard errors: cross-validation folds share training rows, so errors are correlated.
DEPENDENCE_INFLATION = 1.2
_MIN_DF = 4  # for a rare class; with fewer rows, `step_down` and `step_up` determine the interval
_SKEW_SHRINKAGE_DF = 50
_MAX_SINGLETON_FRACTION = 0.2  # limits the fraction of sampling units in single-unit strata
# A cluster's variance grows between linearly and quadratically with its size.
_CLUSTER_SIZE_EXPONENT = 1.5

TOO_FEW_UNITS_MESSAGE = (
    "the sampling variance cannot be estimated from a single row or cluster, or from `strata` "
    "that each contain a single row or cluster"
)


class Uncertainty(NamedTuple):
    """The parameters of a confidence interval other than the standard error. NaN means unknown."""

    lower_limit: float = -math.inf
    upper_limit: float = math.inf
    df: float = math.inf  # 0 if the variance cannot be estimated from the sampling units
    effective_n: float = math.inf
    skew: float = 0  # the third moment of the influence values divided by the second
    step_down: float = 0  # the decrease in the estimate that one additional unit could cause
    step_up: float = 0
    scale: str = "linear"  # or "log": the logarithm of the distance from the finite limit
    influence_df: float = math.inf  # see `estimate_variance_df`

    def limit_df(self) -> "Uncertainty":
        """Cap `df` at `influence_df`, for influence values with two heavy tails."""
        return self._replace(df=min(self.df, max(self.influence_df, _MIN_INFLUENCE_DF)))


def validate_confidence_level(confidence_level: float) -> float:
    if not (is_finite_number(confidence_level) and 0 < confidence_level < 1):
        raise InputError(f"`level` must be between 0 and 1, such as 0.95; got {confidence_level!r}")
    return float(confidence_level)


def compute_score_bounds(
    estimate: float,
    std_error: float,
    uncertainty: Uncertainty,
    confidence_level: float,
    inflation: float = 1,
) -> tuple[float, float]:
    """Return the bounds of the score interval around `estimate` at `confidence_level`.

    Each bound is t standard errors from `estimate`, using the variance at that bound. For a
    proportion this is the Wilson interval. `inflation` multiplies `std_error`.
    """
    from scipy.special import stdtrit

    if not (uncertainty.df > 0 and math.isfinite(estimate + std_error)):
        return math.nan, math.nan
    t = float(stdtrit(uncertainty.df, (1 + confidence_level) / 2))
    # Inflating `std_error` has no effect if it is 0. Inflating `t` acts like a design effect, but
    # has little effect on the shorter side of a skewed interval. A bounded metric uses the maximum.
    t_std_error_pairs = [(t, inflation * std_error)]
    if math.isfinite(uncertainty.effective_n):
        t_std_error_pairs.append((inflation * t, std_error))
    # A skew estimated from few units or from outliers is unreliable, so it is multiplied by
    # `shrinkage` for the bound that it would move toward `estimate`.
    shrinkage = 1 / (1 + _SKEW_SHRINKAGE_DF / min(uncertainty.df, uncertainty.influence_df))
    lower_distance, upper_distance = (
        max(
            _compute_bound_distance(
                *t_and_std_error, max(skew, shrinkage * skew), step, uncertainty.effective_n
            )
            for t_and_std_error in t_std_error_pairs
        )
        for skew, step in (
            (-uncertainty.skew, uncertainty.step_down),
            (uncertainty.skew, uncertainty.step_up),
        )
    )
    lower = estimate - lower_distance
    upper = estimate + upper_distance
    origin = (
        uncertainty.lower_limit
        if math.isfinite(uncertainty.lower_limit)
        else uncertainty.upper_limit
    )
    if uncertainty.scale == "log" and estimate != origin:
        distance = estimate - origin
        with np.errstate(over="ignore"):
            lower, upper = (
                origin + distance * np.exp(np.array([-lower_distance, upper_distance]) / distance)
            ).tolist()
    return max(lower, uncertainty.lower_limit), min(upper, uncertainty.upper_limit)


def _compute_bound_distance(
    t: float, std_error: float, skew: float, step: float, effective_n: float
) -> float:
    """Return the distance d to a bound, solving d^2 = t^2 (variance + slope d - d^2 / n)."""
    if not (scale := max(std_error, step)):
        return 0.0
    variance = (std_error / scale) ** 2
    skew = skew / scale
    step = step / scale
    # The slope is a variance-weighted mean of the sample skew and that of one extreme unit.
    unobserved_variance = _UNOBSERVED_UNIT_WEIGHT * step**2
    slope = (
        variance * skew
        + unobserved_variance * step
        - _UNOBSERVED_UNIT_WEIGHT * step * variance / effective_n
    ) / (variance + unobserved_variance)
    half_linear_term = t * t * slope / 2
    return (
        scale
        * (
            half_linear_term
            + math.sqrt(half_linear_term**2 + t * t * variance * (1 + t * t / effective_n))
        )
        / (1 + t * t / effective_n)
    )


class SamplingDesign(NamedTuple):
    """The mapping of rows to sampling units and strata, with the resulting variance corrections."""

    unit_indices: Array | None  # None if each row is a sampling unit
    strata: Array  # the stratum index of each unit
    inflation: float  # corrects the standard error for centering on the sample mean
    df: float

    @classmethod
    def from_units(
        cls, weights: Array, unit_indices: Array | None, strata: Array | None = None
    ) -> "SamplingDesign":
        unit_sizes = weights if unit_indices is None else np.bincount(unit_indices, weights)
        strata = np.zeros(len(unit_sizes), np.intp) if strata is None else strata
        if len(np.bincount(strata)) == 1 and len(unit_sizes) == len(weights):
            return cls(unit_indices, strata, 1, len(unit_sizes) - 1)
        return cls.from_unit_sizes(unit_sizes, unit_indices, strata)

    @classmethod
    def from_unit_sizes(
        cls, unit_sizes: Array, unit_indices: Array | None, strata: Array
    ) -> "SamplingDesign":
        """Return the design of clustered or stratified units with total weights `unit_sizes`."""
        stratum_counts = np.bincount(strata)
        if np.sum(stratum_counts == 1) > _MAX_SINGLETON_FRACTION * len(unit_sizes):
            return cls(unit_indices, strata, 1, 0)
        unit_sizes = unit_sizes / unit_sizes.max()
        variances = unit_sizes**_CLUSTER_SIZE_EXPONENT
        size_fractions = unit_sizes / np.bincount(strata, unit_sizes)[strata]
        residual_variances = (
            variances * (1 - 2 * size_fractions)
            + size_fractions**2 * np.bincount(strata, variances)[strata]
        )
        effective_fraction = variances.sum() ** 2 / np.sum(variances**2) / len(unit_sizes)
        df = max((len(unit_sizes) - len(stratum_counts)) * effective_fraction, 1)
        return cls(
            unit_indices,
            strata,
            math.sqrt(variances.sum() / max(residual_variances.sum(), 1e-12)),
            df,
        )

    @classmethod
    def from_clusters(cls, weights: Array, clusters: Array | None) -> "SamplingDesign":
        return cls.from_units(
            weights, None if clusters is None else np.unique(clusters, return_inverse=True)[1]
        )

    def sum_by_unit(self, row_influence: Array) -> Array:
        """Sum `row_influence` per sampling unit and subtract each stratum's mean."""
        unit_totals = (
            row_influence
            if self.unit_indices is None
            else np.bincount(self.unit_indices, row_influence)
        )
        if not self.strata.any():
            return unit_totals
        centered_totals: Array = (
            unit_totals
            - (np.bincount(self.strata, unit_totals) / np.bincount(self.strata))[self.strata]
        )
        return centered_totals


def compute_moments(influence: Array) -> tuple[float, float]:
    """Return sqrt(sum(x^2)) and sum(x^3) / sum(x^2), where x is `influence`."""
    scale = float(np.abs(influence).max(initial=0))
    if not 0 < scale < math.inf:
        return scale, 0.0
    scaled_influence = influence / scale
    squared_influence = scaled_influence * scaled_influence
    return scale * math.sqrt(squared_influence.sum()), scale * float(
        (squared_influence * scaled_influence).sum() / squared_influence.sum()
    )


def estimate_variance_df(influence: Array, unit_count: int) -> float:
    """Return Satterthwaite's degrees of freedom for the sum of the squares of `influence`.

    The formula is 2n / (kurtosis - 1), where n is `unit_count`. Each element of `influence` may be
    the sum over several units.
    """
    std_error = compute_moments(influence)[0]
    if not 0 < std_error < math.inf:
        return math.inf
    # Fourth cumulants are additive over the terms of a sum; fourth moments are not.
    cumulant = float(np.sum((influence / std_error) ** 4)) - 3 / len(influence)
    relative_variance = cumulant + 2 / unit_count
    return 2 / relative_variance if relative_variance > 0 else math.inf


def compute_unobserved_step(influence: Array) -> float:
    """Return the increase that an unobserved unit above the maximum of `influence` would cause.

    The result is quadratic in max(influence) - |min(influence)|, so it is near 0 for light tails.
    It is capped at one standard error, and decays with the sample size.
    """
    std_error = compute_moments(influence)[0]
    tail_excess = float(influence.max() + influence.min())
    if not (tail_excess > 0 and 0 < std_error < math.inf):
        return 0.0
    decay = min(1, math.sqrt(_STEP_DECAY_UNIT_COUNT / len(influence)))
    return std_error * min(_UNOBSERVED_STEP_FACTOR * (tail_excess / std_error) ** 2 * decay, 1)


class MetricEstimate(NamedTuple):
    estimate: float
    std_error: float
    uncertainty: Uncertainty


def compute_acceleration(std_error: float, skew: float) -> float:
    """Return the BCa acceleration constant from the results of `compute_moments`."""
    return skew / (6 * std_error) if std_error > 0 else 0.0


def build_metric_estimate(
    estimate: float,
    influence: Array,
    design: SamplingDesign,
    effective_sizes: tuple[float, float],
    extremes: tuple[float, float],
    is_proportion: bool,
    step_fraction: float = 1,
    row_std_error: float | None = None,
) -> MetricEstimate:
    """Return `estimate` with its standard error and interval parameters, from per-row `influence`.

    `effective_sizes` holds the effective numbers of rows and of sampling units. `step_down` and
    `step_up` model an unobserved unit at `step_fraction` of the distance to a finite value of
    `extremes`, or at the maximum absolute influence if that is larger. In very small samples the
    full distance is used. If `influence` is already summed over rows, `row_std_error` must be the
    standard error that independent rows would have.
    """
    unit_influence = design.sum_by_unit(influence)
    raw_std_error, skew = compute_moments(unit_influence)
    std_error = raw_std_error * design.inflation
    effective_n, effective_unit_count = effective_sizes
    # Apply the design effect. At zero variance, each cluster counts as one row.
    if effective_unit_count < effective_n:
        if row_std_error is None:
            row_std_error = compute_moments(influence)[0]
        effective_n = (
            max(
                effective_n * min(row_std_error / std_error, 1) ** 2,
                effective_unit_count,
            )
            if raw_std_error
            else effective_unit_count
        )
    max_influence = float(np.abs(unit_influence).max()) if raw_std_error else math.inf

    def compute_step(limit: float, sign: int) -> float:
        if not math.isfinite(limit):
            return compute_unobserved_step(sign * unit_influence)
        full_step = abs(limit - estimate) / effective_n
        return min(
            full_step,
            max(
                max(step_fraction, _UNOBSERVED_UNIT_WEIGHT / effective_n) * full_step, max_influence
            ),
        )

    step_down = compute_step(extremes[0], -1)
    step_up = compute_step(extremes[1], 1)
    # A proportion's variance is a function of its value, unless it depends on clusters or strata.
    is_variance_known = (
        is_proportion and design.df > 0 and (design.inflation == 1 or not raw_std_error)
    )
    df = math.inf if is_variance_known else min(design.df, max(effective_sizes[0] - 1, _MIN_DF))
    uncertainty = Uncertainty(*extremes, df, effective_n, skew, step_down, step_up)
    if not math.isfinite(extremes[1] - extremes[0]):
        # The variance does not decrease toward an infinite limit, and outliers can dominate it.
        influence_df = estimate_variance_df(unit_influence, len(unit_influence))
        uncertainty = uncertainty._replace(effective_n=math.inf, influence_df=influence_df)
    return MetricEstimate(estimate, std_error, uncertainty)


def warn_null_bounds(failure_reasons: Iterable[str]) -> None:
    for failure_reason in sorted(set(failure_reasons) - {""}):
        emit_warning(f"some bounds are null, because {failure_reason}")
