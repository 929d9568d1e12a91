"""The time bins of a survival model, and the evaluation of curves between their edges.

Leaves count rows per *cell*: the events of one bin, or the censored rows of consecutive bins.
Cells are few and large, since a rare cell would recur in a row's leaves and identify that row.
Within a bin, a curve is a cubic function of the *baseline curve*: the Kaplan-Meier curve of all
training rows, which has a *step* at each event time.
"""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import NamedTuple

import numpy as np

from polars_bag.kernels.prediction.survival_curves import fill_survival_curves
from polars_bag.runtime.types import Array

# The split criterion stores a node's cells, up to 2 * _MAX_BINS + 1, in a 64-bit mask.
_MAX_BINS = 24
_MIN_ROWS_PER_CELL = 20
_MIN_BIN_FRACTION = 1e-6  # of the total probability; limits cancellation in cumulative sums
_FRACTION_TOLERANCE = 1e-10
# Later times have few rows under observation, and so unstable censoring weights.
_EVALUATION_QUANTILES = np.arange(1, 19) / 20


class RiskTable(NamedTuple):
    """The weights of the events, of the censored rows and of all later rows, per distinct time."""

    times: Array
    events: Array
    censored: Array
    later: Array

    @classmethod
    def from_rows(cls, times: Array, is_event: Array, weights: Array) -> "RiskTable":
        distinct_times, time_indices = np.unique(times, return_inverse=True)
        events, censored = (
            np.bincount(time_indices, weights * mask) for mask in (is_event, ~is_event)
        )
        later = np.append(np.cumsum((events + censored)[:0:-1])[::-1], 0)
        return cls(distinct_times, events, censored, later[: len(events)])


class Curves(NamedTuple):
    """Survival curves, as piecewise cubic functions of the baseline curve."""

    edge_values: Array  # rows x (bins + 1): at the start, and at the end of each bin
    coefficients: Array  # 3 x rows x bins: of `_evaluate_basis`


@dataclass(frozen=True, eq=False)
class TimeGrid:
    step_times: Array  # increasing
    step_probabilities: Array  # the decrease of the baseline curve at each of `step_times`
    bin_stops: Array  # per bin: the index in `step_times` after its last step
    # Per bin, and for the times after all bins: the cell of the rows that are censored in it.
    censored_cells: Array
    # Per bin: the fraction of its censored cell that counts as at risk. It is the value with which
    # the training rows' cells give their exact Kaplan-Meier curve.
    at_risk_fractions: Array
    evaluation_times: Array  # of the integrated Brier score
    horizon: float  # the longest training time

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TimeGrid) and all(
            np.array_equal(getattr(self, field.name), getattr(other, field.name))
            for field in fields(self)
        )

    def __hash__(self) -> int:
        return hash(self.horizon)

    @classmethod
    def from_rows(cls, times: Array, is_event: Array, weights: Array) -> "TimeGrid":
        """Return the grid of the training rows, at least one of which must be an event."""
        weights = weights / weights.max()
        table = RiskTable.from_rows(times, is_event, weights)
        event_times, event_counts = np.unique(times[is_event], return_counts=True)
        time_indices = np.searchsorted(table.times, event_times)
        events = table.events[time_indices]
        hazards = events / (events + (table.censored + table.later)[time_indices])
        probabilities = np.append(1, np.cumprod(1 - hazards)[:-1]) * hazards
        bin_stops = _find_bin_stops(probabilities, event_counts)
        bin_ends = event_times[bin_stops - 1]
        censored_cells = _pool_censored_bins(bin_ends, times[~is_event])
        cells = _assign_cells(bin_ends, censored_cells, times, is_event)
        at_risk_fractions = _solve_at_risk_fractions(
            np.bincount(cells, weights, censored_cells[-1] + 1),
            censored_cells,
            np.multiply.reduceat(1 - hazards, np.append(0, bin_stops[:-1])),
        )
        horizon = float(table.times[-1])
        quantiles = np.unique(np.quantile(times, _EVALUATION_QUANTILES, method="inverted_cdf"))
        return cls(
            event_times,
            probabilities,
            bin_stops,
            censored_cells,
            at_risk_fractions,
            quantiles[quantiles < horizon],
            horizon,
        )

    @property
    def n_cells(self) -> int:
        return int(self.censored_cells[-1]) + 1

    def assign_cells(self, times: Array, is_event: Array) -> Array:
        bin_ends = self.step_times[self.bin_stops - 1]
        return _assign_cells(bin_ends, self.censored_cells, times, is_event)

    def compute_curves(self, cell_weights: Array) -> Curves:
        """Return the Kaplan-Meier estimates at the bins' edges, and their interpolants."""
        edge_values = np.empty((len(cell_weights), len(self.bin_stops) + 1))
        cell_weights = np.require(cell_weights, np.float64, ["C", "W"])
        fill_survival_curves(
            cell_weights,
            np.array(self.censored_cells),
            np.array(self.at_risk_fractions),
            edge_values,
        )
        bin_widths = np.add.reduceat(self.step_probabilities, self._bin_starts)
        return Curves(edge_values, _fit_monotone_cubics(edge_values, bin_widths))

    @property
    def _bin_starts(self) -> Array:
        return np.append(0, self.bin_stops[:-1])

    @cached_property
    def _remaining_sums(self) -> tuple[Array, Array]:
        """Per basis function and step: its decrease from that step to the end of the bin, and the
        same sum with each step's term multiplied by its time. A final 0 follows the last step.
        """
        decreases, moments = np.zeros((2, 3, len(self.step_times) + 1))
        for start, stop in zip(self._bin_starts, self.bin_stops, strict=True):
            cumulative_sums = np.cumsum(self.step_probabilities[start:stop][::-1])
            values = _evaluate_basis(cumulative_sums / cumulative_sums[-1])
            terms = np.diff(values, prepend=0) * self.step_times[start:stop][::-1]
            decreases[:, start:stop] = values[:, ::-1]
            moments[:, start:stop] = np.cumsum(terms, axis=1)[:, ::-1]
        return decreases, moments

    def _find_next_steps(self, times: Array) -> tuple[Array, Array]:
        """Return the index of the first step after each of `times`, and of its bin."""
        step_indices = np.searchsorted(self.step_times, times, side="right")
        bin_indices = np.searchsorted(self.bin_stops[:-1], step_indices, side="right")
        return step_indices, bin_indices

    def evaluate_curves(self, curves: Curves, times: Array) -> Array:
        """Return the survival probabilities at `times`, which has one row or one per curve."""
        step_indices, bin_indices = self._find_next_steps(times)
        start_values, end_values = (
            np.take_along_axis(curves.edge_values, bin_indices + offset, axis=1)
            for offset in (0, 1)
        )
        decreases = self._remaining_sums[0][:, step_indices]
        coefficients = np.take_along_axis(curves.coefficients, bin_indices[None], axis=2)
        values = np.clip(end_values + sum(coefficients * decreases), end_values, start_values)
        return np.where(decreases[0] == 1, start_values, values)

    def compute_restricted_means(self, curves: Curves, given_times: Array | None = None) -> Array:
        """Return the mean of min(time, horizon), given survival beyond `given_times` if passed.

        The result is NaN where that condition has probability 0, or lies beyond the horizon.
        """
        moments = self._remaining_sums[1]
        bin_moments = moments[:, None, self._bin_starts]
        if given_times is not None:
            step_indices, bin_indices = self._find_next_steps(given_times[:, None])
            bin_offsets = np.arange(len(self.bin_stops)) - bin_indices
            bin_moments = np.where(
                bin_offsets == 0, moments[:, step_indices], bin_moments * (bin_offsets > 0)
            )
        means = np.sum(sum(curves.coefficients * bin_moments), axis=1)
        means += curves.edge_values[:, -1] * self.horizon
        if given_times is None:
            return np.asarray(np.clip(means, 0, self.horizon))
        means /= self.evaluate_conditions(curves, given_times)
        return np.asarray(np.clip(means, given_times, self.horizon))

    def evaluate_conditions(self, curves: Curves, given_times: Array) -> Array:
        """Return the survival probability at `given_times`; NaN if it is 0 or unknown."""
        probabilities = self.evaluate_curves(curves, given_times[:, None])[:, 0]
        return np.where((probabilities > 0) & (given_times <= self.horizon), probabilities, np.nan)

    def is_valid(self) -> bool:
        """Return whether the finite values of a grid from a model file are consistent."""
        return bool(
            0 < len(self.bin_stops) <= _MAX_BINS
            and len(self.bin_stops) == len(self.at_risk_fractions)
            and self.bin_stops[-1] == len(self.step_times) == len(self.step_probabilities)
            and len(self.censored_cells) - 1 == self.censored_cells[0] == len(self.bin_stops)
            and np.isin(np.diff(self.censored_cells), (0, 1)).all()
            and (self._bin_starts < self.bin_stops).all()
            and len(self.evaluation_times) <= len(_EVALUATION_QUANTILES)
            and all(
                (np.diff(times) > 0).all() and ((times >= 0) & (times <= self.horizon)).all()
                for times in (self.step_times, self.evaluation_times)
            )
            and all(
                ((values >= 0) & (values <= 1)).all()
                for values in (self.step_probabilities, self.at_risk_fractions)
            )
            and np.add.reduceat(self.step_probabilities, self._bin_starts).all()
        )


def _evaluate_basis(fractions: Array) -> Array:
    """Return the three basis functions at the remaining `fractions` of a bin's probability.

    The first is linear. The others are 0 at both edges, and set the slope at the start and the end.
    """
    products = fractions * (1 - fractions)
    return np.array([fractions, -products * fractions, products * (1 - fractions)])


def _fit_monotone_cubics(edge_values: Array, bin_widths: Array) -> Array:
    """Return `Curves.coefficients`. A curve that equals the baseline at the edges stays equal.

    The slope at an inner edge is the harmonic mean of the adjacent secants, which keeps the cubics
    monotone (Fritsch and Butland, 1984). The outer bins are quadratic.
    """
    decreases = edge_values[:, :-1] - edge_values[:, 1:]
    coefficients = np.zeros((3, *decreases.shape))
    coefficients[0] = decreases
    # Per inner edge: the relative difference of the secants after and before it, in [-1, 1].
    left_secants = decreases[:, :-1] * bin_widths[1:]
    right_secants = decreases[:, 1:] * bin_widths[:-1]
    secant_sums = np.maximum(right_secants + left_secants, np.finfo(float).tiny)
    contrasts = (right_secants - left_secants) / secant_sums
    coefficients[1, :, 1:] = -contrasts * decreases[:, 1:]
    coefficients[2, :, :-1] = contrasts * decreases[:, :-1]
    coefficients[1, :, 0] = -coefficients[2, :, 0]
    coefficients[2, :, -1] = -coefficients[1, :, -1]
    return coefficients


def _assign_cells(bin_ends: Array, censored_cells: Array, times: Array, is_event: Array) -> Array:
    """Return the cell indices. A row that is censored at the end of a bin survived that bin."""
    censored_bins = np.searchsorted(bin_ends, times, side="right")
    return np.where(is_event, np.searchsorted(bin_ends, times), censored_cells[censored_bins])


def _find_group_stops(counts: Array, min_count: int) -> Array:
    """Return the stop indices of consecutive groups of `counts` that sum to at least `min_count`.

    The last group absorbs the remainder. There is one group if the total is below `min_count`.
    """
    cumulative_counts = np.append(0, np.cumsum(counts))
    next_stops = np.searchsorted(cumulative_counts, cumulative_counts + min_count).tolist()
    stops = [0]
    while (stop := next_stops[stops[-1]]) <= len(counts):
        stops.append(stop)
    return np.array([*stops[1:-1], len(counts)], np.int64)


def _pool_censored_bins(bin_ends: Array, censored_times: Array) -> Array:
    """Return `TimeGrid.censored_cells`. A cell spans bins until it has enough rows."""
    censored_bins = np.searchsorted(bin_ends, censored_times, side="right")
    row_counts = np.bincount(censored_bins, minlength=len(bin_ends) + 1)
    stops = _find_group_stops(row_counts, _MIN_ROWS_PER_CELL)
    return len(bin_ends) + np.searchsorted(stops, np.arange(len(row_counts)), side="right")


def _solve_at_risk_fractions(
    cell_weights: Array, censored_cells: Array, survival_ratios: Array
) -> Array:
    """Return the fractions with which `fill_survival_curves` has `survival_ratios` in its bins."""
    n_bins = len(survival_ratios)
    events = cell_weights[:n_bins]
    later_weights = [
        events[k + 1 :].sum() + cell_weights[censored_cells[k] + 1 :].sum() for k in range(n_bins)
    ]
    with np.errstate(all="ignore"):
        surviving_weights = events * survival_ratios / (1 - survival_ratios)
        fractions = (surviving_weights - later_weights) / cell_weights[censored_cells[:-1]]
    # A fraction of 0 must be exact, or a curve that ends at 0 would stay positive.
    return np.where(fractions > _FRACTION_TOLERANCE, np.minimum(fractions, 1), 0.0)


def _find_bin_stops(probabilities: Array, event_counts: Array) -> Array:
    """Split the steps into bins of about equal probability, each with enough events."""
    cumulative_probabilities = np.append(0, np.cumsum(probabilities))
    cumulative_counts = np.append(0, np.cumsum(event_counts))
    stops = [0]
    # More bins need larger leaves, so `bin_count` grows as log4 of the event count.
    bin_count = min(int(cumulative_counts[-1]).bit_length() // 2 + 1, _MAX_BINS)
    for remaining_bin_count in range(bin_count, 1, -1):
        start = stops[-1]
        width = (
            cumulative_probabilities[-1] - cumulative_probabilities[start]
        ) / remaining_bin_count
        stop = max(
            np.searchsorted(cumulative_probabilities, cumulative_probabilities[start] + width),
            np.searchsorted(cumulative_counts, cumulative_counts[start] + _MIN_ROWS_PER_CELL),
        )
        if (
            event_counts[stop:].sum() < _MIN_ROWS_PER_CELL
            or probabilities[stop:].sum() <= _MIN_BIN_FRACTION * cumulative_probabilities[-1]
        ):
            break
        stops.append(int(stop))
    return np.array([*stops[1:], len(probabilities)], np.int64)
