"""Survival analysis of right-censored times. The prediction is the restricted mean survival time.

A target is the row's time, with the sign bit set if the row is censored.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from polars_bag.data.weights import get_weights_or_ones
from polars_bag.kernels.criteria import log_rank
from polars_bag.kernels.criteria.interface import Criterion
from polars_bag.kernels.prediction.decision_rule import DecisionRule
from polars_bag.runtime.checks import InputError
from polars_bag.runtime.types import Array
from polars_bag.tasks.base import ForestTask
from polars_bag.tasks.leaf_encodings import LeafEncoding
from polars_bag.tasks.leaf_size import compute_rows_per_leaf
from polars_bag.tasks.time_grid import TimeGrid
from polars_bag.tasks.vector_leaves import VectorLeaves
from polars_bag.tasks.vector_task import VectorTask

_MAX_TIME = 1e299
_EVENTS_PER_LEAF = 6
_MIN_DEFAULT_LEAF_SIZE = 10
_LEAF_SIZE_FACTORS = (0.3, 1, 3, 10)


def decode_targets(targets: Array) -> tuple[Array, Array]:
    """Return the times of `targets`, and a mask of those that are events."""
    return np.abs(targets), ~np.signbit(targets)


@dataclass(frozen=True)
class Survival(VectorTask):
    _grid: TimeGrid | None = None

    name = "survival"
    capabilities = frozenset({"event", "times", "given"})
    indicator_argument = "event"
    min_raw_score = 0.0

    prediction_types = ("durations", "curves")
    default_loss = "integrated_brier"
    default_metric = "concordance"
    evaluation_metrics = ("concordance", "integrated_brier")
    tuning_metric = "integrated_brier"
    importance_metric = "concordance"

    @property
    def grid(self) -> TimeGrid:
        assert self._grid is not None, "`fit_parameters` sets the grid"
        return self._grid

    def encode_targets(self, description: str, values: Array) -> Array:
        if (values < 0).any():
            raise InputError(
                f"{description} must contain times of at least 0, got {np.nanmin(values)}; measure "
                "each time from the start of its row's observation"
            )
        return super().encode_targets(description, values) + 0.0  # normalizes -0.0

    def attach_indicators(self, targets: Array, indicators: Array) -> Array:
        return np.where(np.isnan(indicators), np.nan, np.where(indicators, targets, -targets))

    def fit_parameters(self, targets: Array, weights: Array | None) -> ForestTask:
        times, is_event = decode_targets(targets)
        if not is_event.any():
            raise InputError(
                f"`event` marks no events: all {len(times):,} training rows are censored, so the "
                "time to an event cannot be estimated"
            )
        weights = get_weights_or_ones(weights, len(times))
        return replace(self, _grid=TimeGrid.from_rows(times, is_event, weights))

    def serialize_parameters(self) -> dict[str, Any]:
        return {field.name: getattr(self.grid, field.name) for field in fields(self.grid)}

    def deserialize_parameters(self, entry: Mapping[str, Any]) -> ForestTask:
        arrays: dict[str, Any] = {
            name: np.ravel(values).astype(
                np.int64 if name in ("bin_stops", "censored_cells") else np.float64, casting="no"
            )
            for name, values in entry.items()
            if name != "horizon"
        }
        grid = TimeGrid(**arrays, horizon=float(entry["horizon"]))
        if not (grid.horizon <= _MAX_TIME and grid.is_valid()):
            raise ValueError("invalid time grid")
        return replace(self, _grid=grid)

    def count_outputs(self, n_classes: int) -> int:
        return self.grid.n_cells

    def count_probabilities(self, n_classes: int) -> int:
        return len(self.grid.evaluation_times)

    def build_criterion(
        self, targets: Array, auxiliary_values: Array | None, n_classes: int
    ) -> Criterion:
        times, is_event = decode_targets(targets)
        cells = self.grid.assign_cells(times, is_event)
        return log_rank.build_criterion(times, is_event, cells, self.grid.n_cells)

    def get_leaf_encoding(self, n_classes: int) -> LeafEncoding:
        return VectorLeaves(self.grid.n_cells, True, self.decide_predictions)

    def get_default_max_features(self, n_features: int) -> int:
        return math.ceil(max(math.sqrt(n_features), n_features / 3))

    def get_default_leaf_size(self, targets: Array) -> int:
        event_count = int(decode_targets(targets)[1].sum())
        row_count = compute_rows_per_leaf(len(targets), event_count, _EVENTS_PER_LEAF)
        return max(row_count, _MIN_DEFAULT_LEAF_SIZE)

    def get_leaf_size_grid(self, targets: Array) -> tuple[int, ...]:
        default_size = self.get_default_leaf_size(targets)
        return tuple(math.ceil(default_size * factor) for factor in _LEAF_SIZE_FACTORS)

    def compute_baseline(
        self, targets: Array, weights: Array | None, auxiliary_values: Array | None, n_classes: int
    ) -> Array:
        """Return each cell's fraction of the weight."""
        cells = self.grid.assign_cells(*decode_targets(targets))
        cell_weights = np.bincount(cells, weights, self.grid.n_cells)
        return np.asarray(cell_weights / cell_weights.sum())

    def decide_predictions(self, rule: DecisionRule, outputs: Array) -> Array:
        return self.grid.compute_restricted_means(self.grid.compute_curves(outputs))

    def compute_probabilities(self, outputs: Array) -> Array:
        """Return the survival probabilities at the evaluation times."""
        grid = self.grid
        return grid.evaluate_curves(grid.compute_curves(outputs), grid.evaluation_times[None])


def get_time_grid(task: ForestTask) -> TimeGrid | None:
    return task.grid if isinstance(task, Survival) else None
