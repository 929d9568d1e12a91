"""The difference or ratio of two groups' replicates, with the details of its interval."""

import math
from typing import Literal

import numpy as np

from polars_bag.metrics.confidence_intervals import compute_acceleration, compute_moments
from polars_bag.resampling.inference.bounds import compute_std
from polars_bag.resampling.inference.comparison import estimate_replicate_moments
from polars_bag.resampling.inference.schema import EXPANDED_BCA, IntervalDetails, ReplicateRun
from polars_bag.runtime.types import Array

Contrast = Literal["difference", "ratio"]
NO_EFFECT_BY_CONTRAST = {"difference": 0.0, "ratio": 1.0}
_PRIOR_DF = 2  # the degrees of freedom of a variance that comes from a single event


@np.errstate(all="ignore")
def contrast_runs(
    run: ReplicateRun,
    baseline_run: ReplicateRun,
    contrast: Contrast,
    is_paired: bool,
    is_total: bool,
) -> tuple[Array, IntervalDetails]:
    """Return the replicates of `run` against `baseline_run`, and their details.

    `is_paired` is true if the two groups share clusters, so that their replicates are correlated.
    `is_total` is true if the statistic grows with the number of rows.
    """
    estimate = np.float64(run.details.full_sample)
    baseline_estimate = np.float64(baseline_run.details.full_sample)
    if contrast == "difference":
        contrast_estimate = estimate - baseline_estimate
        values = run.values - baseline_run.values
        gradient = np.array([1.0, -1.0])
    else:
        contrast_estimate = estimate / baseline_estimate
        # Past a denominator of 0 the ratio changes sign, and no finite interval can cover it.
        denominators = baseline_run.values * np.sign(baseline_estimate)
        numerators = run.values * np.sign(baseline_estimate)
        values = np.where(denominators >= 0, numerators / np.abs(denominators), np.nan)
        gradient = np.array([1, -contrast_estimate]) / baseline_estimate
    group_details = (run.details, baseline_run.details)
    stds = np.array([compute_std(v[np.isfinite(v)]) for v in (run.values, baseline_run.values)])
    details = _combine_independent_groups(group_details, gradient * stds)
    if is_paired:
        details = details._replace(
            df=min(group.df for group in group_details),
            inflation=max(group.inflation for group in group_details),
            acceleration=compute_acceleration(*estimate_replicate_moments(values)),
        )
    if contrast == "ratio" and not (values < 0).any():
        details = details._replace(scale="log")
    are_proportions = all(group.method == "wilson" for group in group_details)
    # A proportion's variance follows from its value, so it requires no moderation.
    moderation_factor = (
        1 if are_proportions else _compute_moderation_factor(group_details, stds, is_total)
    )
    jackknife_error = _compute_jackknife_error(run, baseline_run, gradient, is_paired)
    details = details._replace(
        inflation=details.inflation * moderation_factor,
        jackknife_error=jackknife_error * moderation_factor,
    )
    if contrast == "difference" and are_proportions:
        details = _with_score_rule(
            details, run.details, baseline_run.details, compute_std(values[~np.isnan(values)])
        )
    elif (values[~np.isnan(values)] == contrast_estimate).all():
        details = details._replace(influence_df=0)  # such as with no event in a numerator
    return values, details._replace(full_sample=float(contrast_estimate))


def _compute_moderation_factor(
    group_details: tuple[IntervalDetails, IntervalDetails], stds: Array, is_total: bool
) -> float:
    """Return the factor by which moderated variances increase the standard error of a difference.

    A sample that lacks rare large values has both a low mean and a low variance. So the lower
    variance per unit is shrunk toward the higher, which it equals if there is no effect. It has the
    weight of its own degrees of freedom, which are 0 without variation, against `_PRIOR_DF`.
    """
    if not (0 < stds.max() < math.inf and all(group.df for group in group_details)):
        return 1.0
    variances = (stds / stds.max()) ** 2
    # The variance of a total is proportional to the unit count; that of a mean, to its inverse.
    size_factors = np.power(
        [group.effective_n for group in group_details], 1.0 if is_total else -1.0
    )
    dfs = np.array([min(group.df, group.influence_df) for group in group_details])
    # A two-valued sample has no `influence_df`, but kurtosis >= skewness ** 2 + 1 bounds it.
    accelerations = np.array([group.acceleration for group in group_details])
    dfs = np.where(stds > 0, np.fmin(dfs, 2 / (6 * accelerations) ** 2), 0)
    deficits = (variances / size_factors).max() * size_factors - variances
    return math.sqrt(1 + np.sum(deficits * _PRIOR_DF / (dfs + _PRIOR_DF)) / variances.sum())


def _compute_jackknife_error(
    run: ReplicateRun, baseline_run: ReplicateRun, gradient: Array, is_paired: bool
) -> float:
    """Return the contrast's standard error from the groups' jackknives, or NaN without them."""
    if run.jackknife_deviations is None or baseline_run.jackknife_deviations is None:
        return math.nan
    terms = gradient[0] * run.jackknife_deviations, gradient[1] * baseline_run.jackknife_deviations
    return compute_moments(np.add(*terms) if is_paired else np.concatenate(terms))[0]


def _with_score_rule(
    details: IntervalDetails, group: IntervalDetails, baseline: IntervalDetails, std: float
) -> IntervalDetails:
    """For a difference of proportions, allow for events in a group whose sample has none."""
    return details._replace(
        method="score",
        lowest=-1,
        highest=1,
        skew=6 * details.acceleration * std,
        step_down=max(group.step_down, baseline.step_up),
        step_up=max(group.step_up, baseline.step_down),
    )


def _combine_independent_groups(
    group_details: tuple[IntervalDetails, IntervalDetails], signed_stds: Array
) -> IntervalDetails:
    """Return the details of a sum of two independent terms, by the delta method.

    `signed_stds` has each group's replicate standard deviation times the contrast's derivative.
    """
    # The variance of a group with one unit cannot be estimated, nor that of the contrast.
    if not all(group.df for group in group_details):
        return IntervalDetails(df=0, method=EXPANDED_BCA, is_refitted=False)
    norm = math.hypot(*signed_stds)
    loadings = signed_stds / norm if 0 < norm < math.inf else np.full(2, math.sqrt(0.5))
    # Replicates of n independent rows have (n - 1) / n of the variance.
    inflations = np.array(
        [max(group.inflation, math.sqrt(1 + 1 / group.df)) for group in group_details]
    )
    variances = (loadings * inflations) ** 2

    def combine_dfs(dfs: list[float]) -> float:
        """Apply the Welch-Satterthwaite equation. A group without variation contributes nothing."""
        terms = np.where(variances > 0, variances**2 / np.array(dfs), 0)
        return float(variances.sum() ** 2 / terms.sum())

    return IntervalDetails(
        df=combine_dfs([group.df for group in group_details]),
        effective_n=sum(group.effective_n for group in group_details),
        influence_df=combine_dfs([group.influence_df for group in group_details]),
        method=EXPANDED_BCA,
        inflation=math.sqrt(variances.sum()),
        # Third cumulants add.
        acceleration=float(loadings**3 @ [group.acceleration for group in group_details]),
        is_refitted=False,
    )
