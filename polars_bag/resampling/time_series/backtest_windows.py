"""Each group's training windows and test periods in a backtest."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from polars_bag.data.column_access import replace_missing_with_null
from polars_bag.resampling.design import SamplingUnits
from polars_bag.resampling.plans import TimeWindowPlan
from polars_bag.resampling.time_series.backtest_intervals import MIN_RECENT_ROWS
from polars_bag.resampling.time_series.periods import Periods
from polars_bag.runtime.checks import InputError, format_list
from polars_bag.runtime.types import Array
from polars_bag.tasks.dataset import Dataset

_WARM_UP_PERIODS = 2
_LOW_MISSING_RATE = 0.05
# For the binomial test of the missing rate in future versus observed rows.
_SIGNIFICANCE_LEVEL = 1e-3


def find_first_future_row(sorted_ticks: Array, is_usable: Array) -> int:
    """Return the index of the first row that is later than every row with a response."""
    if not is_usable.any():
        return 0
    return int(np.searchsorted(sorted_ticks, sorted_ticks[is_usable][-1], side="right"))


def plan_windows(
    dataset: Dataset,
    is_usable: Array,
    periods: Periods,
    times: pl.Series,
    units_by_group: Sequence[SamplingUnits],
) -> list[TimeWindowPlan]:
    """Return each group's splits, skipping periods in which the group has no training rows.

    Raise if test rows are skipped without `by`, or if no group has a predicted test row.
    """
    plans = [
        _plan_group_windows(
            group_index, group_units, periods, periods.ticks[row_indices], is_usable[row_indices]
        )
        for group_index, (group_units, row_indices) in enumerate(
            zip(units_by_group, dataset.groups, strict=True)
        )
    ]
    is_predicted = np.zeros(len(times), np.bool_)
    for plan, row_indices in zip(plans, dataset.groups, strict=True):
        for start, stop in plan.split_bounds[:, 2:]:
            is_predicted[row_indices[plan.order[start:stop]]] = True
    is_tested = periods.ticks >= periods.starts[periods.warm_up_period_count]
    is_skipped = is_tested & ~is_predicted
    if is_skipped.any() and not (dataset.keys.width and (is_tested & is_predicted).any()):
        raise InputError(
            f"the test rows from {times.filter(is_skipped).min()!s} have an empty training window; "
            "choose a later `start`, a longer `window` or a shorter `gap`"
        )
    return plans


def _plan_group_windows(
    group_index: int, units: SamplingUnits, periods: Periods, ticks: Array, is_usable: Array
) -> TimeWindowPlan:
    time_order = np.argsort(ticks, kind="stable")
    ticks = ticks[time_order]
    is_usable = is_usable[time_order]
    first_future_row = find_first_future_row(ticks, is_usable)
    # Start a period at the first future row, so that its model trains on all rows `gap` allows.
    if first_future_row < len(ticks):
        periods = periods.with_start(ticks[first_future_row])
    train_starts, cutoffs, test_starts = (
        np.searchsorted(ticks, boundaries)
        for boundaries in (periods.train_starts, periods.cutoffs, periods.starts)
    )
    test_stops = np.append(test_starts[1:], len(ticks))
    cumulative_usable_counts = np.append(0, np.cumsum(is_usable))
    # Include only the warm-up periods whose residuals calibrate the first prediction interval.
    later_row_counts = np.maximum(cutoffs[periods.warm_up_period_count] - test_stops, 0)
    observed_period_count = np.searchsorted(
        periods.starts, periods.cutoffs[periods.warm_up_period_count]
    )
    is_required = (later_row_counts < MIN_RECENT_ROWS) | (
        observed_period_count - np.arange(len(test_starts)) <= _WARM_UP_PERIODS
    )
    is_planned = (
        is_required
        & (test_stops > test_starts)
        & (cumulative_usable_counts[cutoffs] > cumulative_usable_counts[train_starts])
    )
    split_bounds = np.column_stack([train_starts, cutoffs, test_starts, test_stops])[is_planned]
    return TimeWindowPlan(
        group_index, units, len(split_bounds), time_order, is_usable, split_bounds
    )


def validate_future_rows(
    dataset: Dataset, plans: Sequence[TimeWindowPlan], ticks: Array, feature_names: Sequence[str]
) -> None:
    """Raise if `features` are missing much more often in future rows than in observed rows."""
    from scipy.special import bdtrc

    is_future = np.zeros(len(ticks), np.bool_)
    for plan, group_rows in zip(plans, dataset.groups, strict=True):
        row_indices = group_rows[plan.order]
        if plan.is_usable.any():
            is_future[row_indices[find_first_future_row(ticks[row_indices], plan.is_usable) :]] = (
                True
            )
    if not (future_row_count := int(is_future.sum())):
        return
    missing_features = []
    for name in feature_names:
        is_missing = replace_missing_with_null(dataset.frame.get_column(name)).is_null().to_numpy()
        missing_count = int(is_missing[is_future].sum())
        observed_missing_rate = is_missing[~is_future].mean()
        is_anomalous = (
            observed_missing_rate < _LOW_MISSING_RATE and 2 * missing_count >= future_row_count
        )
        # In a mostly null column, nulls are informative and autocorrelated, so skip the test.
        if missing_count and observed_missing_rate < 0.5:
            is_anomalous |= (
                bdtrc(missing_count - 1, future_row_count, observed_missing_rate)
                < _SIGNIFICANCE_LEVEL
            )
        if is_anomalous:
            missing_features.append(name)
    if missing_features:
        raise InputError(
            f"the future rows have missing values in {format_list(missing_features, 12)}, unlike "
            "the observed rows, so the backtest would not estimate their forecast error; fill the "
            "values that are known in advance, and exclude the other columns from `features=`"
        )
