"""All-relevant feature selection, by a permutation test against shadow features."""

import math
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
import polars as pl

from polars_bag.data.roles import Roles
from polars_bag.data.weights import get_weights_or_ones
from polars_bag.forest.prediction.oob_masks import build_oob_row_source
from polars_bag.forest.prediction.prediction import compute_predictions
from polars_bag.forest.prediction.row_sources import RowSource
from polars_bag.forest.prediction.tree_selection import select_trees
from polars_bag.forest.settings import Bagging, infer_task_from_settings
from polars_bag.forest.state import TrainingData, TrainingState
from polars_bag.forest.training.model_fitting import rank_groups
from polars_bag.forest.training.trainer import Trainer
from polars_bag.preparation.shadow_features import (
    append_shadows,
    build_shadow_features,
    draw_row_order,
)
from polars_bag.preparation.split_gains import compute_oob_gains
from polars_bag.runtime.parallel import Workers
from polars_bag.runtime.seeds import derive_seed
from polars_bag.runtime.types import Array
from polars_bag.tasks.base import TaskName
from polars_bag.tasks.dataset import build_dataset
from polars_bag.tasks.registry import TASKS
from polars_bag.tasks.response import Response

SELECTION_SCHEMA = {
    "feature": pl.String(),
    "decision": pl.String(),
    "importance": pl.Float64(),
    "p_value": pl.Float64(),
}
MIN_LEVEL, MAX_LEVEL = 0.5, 0.999
_MAX_TENTATIVE_P_VALUE = 0.25
_MIN_ROUNDS = 20
_TEST_SETTINGS = Bagging(n_trees=40, max_depth=5, min_leaf_size=5, sample_fraction=0.7)
# Residuals are mostly noise, for which many small trees with random thresholds have most power.
_RESIDUAL_TEST_SETTINGS = Bagging(
    n_trees=200,
    max_depth=2,
    min_leaf_size=5,
    split_rule="random",
    sample_fraction=0.5,
    replace=False,
)
_RESIDUAL_SETTINGS = Bagging(boost=True)
# These bound the time of a round on a long table.
_MAX_DRAWS_PER_TREE = 10_000
_MAX_SCORED_ROWS = 20_000
_MAX_SCORED_LEAVES = 800_000  # rows times trees
_NUMERIC_RESPONSE = Response(None, TASKS["regression"], None)


@dataclass(frozen=True)
class FeatureSelection:
    """The validated arguments of `select_features`."""

    roles: Roles
    task: TaskName | None
    settings: Bagging  # only `categorical` applies
    confidence_level: float
    seed: int
    workers: Workers

    def select_features(self, frame: pl.DataFrame) -> pl.DataFrame:
        task = self.task or infer_task_from_settings(self.settings, self.roles.response)
        dataset = build_dataset(frame, self.roles, task)
        (training_data,) = rank_groups(dataset, self.roles, self.settings, self.workers)
        response = dataset.response
        if response.n_classes <= 2:  # the Gini impurity of two classes is a variance
            response = _NUMERIC_RESPONSE
            training_data = replace(training_data, targets=_normalize_range(training_data.targets))
        names = [feature.name for feature in training_data.features if not feature.derivation]
        gains, shadow_gains = self._compute_gains(
            training_data, response, _TEST_SETTINGS, "response"
        )
        importances = gains.mean(axis=0)
        p_values = compute_adjusted_p_values(gains, shadow_gains)
        is_confirmed = p_values <= 1 - self.confidence_level
        # Strong features mask weak ones, so the unconfirmed are tested again on the residuals.
        if is_confirmed.any() and not is_confirmed.all() and response is _NUMERIC_RESPONSE:
            residuals = self._compute_residuals(_take_columns(training_data, names, is_confirmed))
            remaining_data = _take_columns(training_data, names, ~is_confirmed)
            gains, shadow_gains = self._compute_gains(
                replace(remaining_data, targets=residuals),
                response,
                _RESIDUAL_TEST_SETTINGS,
                "residuals",
            )
            residual_p_values = compute_adjusted_p_values(
                gains, shadow_gains, int(is_confirmed.sum()), p_values[is_confirmed].max()
            )
            p_values[~is_confirmed] = np.minimum(p_values[~is_confirmed], residual_p_values)
        decisions = np.select(
            [p_values <= 1 - self.confidence_level, p_values < _MAX_TENTATIVE_P_VALUE],
            ["confirmed", "tentative"],
            "rejected",
        )
        importances /= _compute_impurity(training_data, response.n_classes) or 1
        rows = [
            (names[j], str(decisions[j]), importances[j], p_values[j])
            for j in np.lexsort((-importances, p_values))
        ]
        id_names = sorted(set(self.roles.features).difference(names))
        return pl.DataFrame(
            [*rows, *((name, "rejected", None, None) for name in id_names)],
            SELECTION_SCHEMA,
            orient="row",
        )

    def _compute_gains(
        self, training_data: TrainingData, response: Response, settings: Bagging, stage: str
    ) -> tuple[Array, Array]:
        """Return the gains of the input columns and of their shadows, both (rounds, columns)."""
        features = training_data.features
        shadow_features = build_shadow_features(features)
        index_by_name = {feature.name: j for j, feature in enumerate(features)}
        column_indices = np.array([index_by_name[feature.source_name] for feature in features])
        n_rows = training_data.table.n_rows
        weights = get_weights_or_ones(training_data.weights, n_rows)
        weights = weights / weights.max()
        workers = replace(self.workers, progress=False)
        # More than a forest's usual square root, so that each feature is tried often near a root.
        n_columns = 2 * (int(column_indices.max()) + 1)
        n_scored_rows = min(n_rows, _MAX_SCORED_ROWS)
        settings = replace(
            settings,
            n_trees=min(settings.n_trees, _MAX_SCORED_LEAVES // n_scored_rows),
            max_features=min(1 / 3, 4 / math.sqrt(n_columns)),
        )

        def run_round(round_index: int) -> list[Array]:
            rng = np.random.default_rng(derive_seed(self.seed, "shadows", stage, round_index))
            row_order = draw_row_order(n_rows, training_data.clusters, rng)
            scored_rows = np.sort(rng.choice(n_rows, n_scored_rows, replace=False))
            row_source = _train_oob_forest(
                append_shadows(training_data, shadow_features, row_order),
                response,
                settings,
                derive_seed(self.seed, "selection", stage, round_index),
                scored_rows,
                workers,
            )
            gains = compute_oob_gains(
                row_source, training_data.targets[scored_rows], weights[scored_rows], workers
            )
            return [np.bincount(column_indices, half) for half in np.split(gains, 2)]

        # The smallest p-value of a single feature is 1 / (n_rounds + 1).
        n_rounds = max(_MIN_ROUNDS, math.ceil(1 / (1 - self.confidence_level)))
        rounds = (run_round(round_index) for round_index in range(n_rounds))
        gains = np.array(list(self.workers.track_progress(rounds, n_rounds, "testing features")))
        return gains[:, 0], gains[:, 1]

    def _compute_residuals(self, training_data: TrainingData) -> Array:
        targets = training_data.targets
        row_source = _train_oob_forest(
            training_data,
            _NUMERIC_RESPONSE,
            _RESIDUAL_SETTINGS,
            derive_seed(self.seed, "residuals"),
            np.arange(len(targets)),
            self.workers,
        )
        selection = select_trees(_RESIDUAL_SETTINGS.n_trees)
        predictions = compute_predictions([row_source], len(targets), selection, [], self.workers)
        return np.asarray(targets - predictions.values)


def compute_adjusted_p_values(
    gains: Array, shadow_gains: Array, prior_count: int = 0, prior_rate: float = 0
) -> Array:
    """Return Benjamini-Hochberg adjusted p-values of the mean `gains`, both (rounds, features).

    The shadows that exceed a threshold in one round estimate the false discoveries at it. The table
    itself counts as one more round with one such feature, as in any permutation test. The rate
    includes `prior_count` earlier discoveries, whose false discovery rate is `prior_rate`.
    """
    n_rounds = len(gains)
    importances = gains.mean(axis=0)
    thresholds = np.unique(np.append(0, shadow_gains[shadow_gains > 0]))

    def count_exceedances(values: Array) -> Array:
        return values.size - np.searchsorted(np.sort(values, axis=None), thresholds, "right")

    # A mean can exceed a threshold through one round alone, which no shadow can match. So there
    # are only as many discoveries as could exceed it in half of the rounds.
    discovery_counts = np.minimum(
        count_exceedances(importances), 2 * count_exceedances(gains) / n_rounds
    )
    false_counts = (count_exceedances(shadow_gains) + 1) / (n_rounds + 1)
    false_counts += prior_count * prior_rate
    false_discovery_rates = false_counts / np.maximum(prior_count + discovery_counts, false_counts)
    p_values = np.append(1, np.minimum.accumulate(false_discovery_rates))
    return np.asarray(p_values[np.searchsorted(thresholds, importances)])


def _train_oob_forest(
    training_data: TrainingData,
    response: Response,
    settings: Bagging,
    seed: np.uint64,
    scored_rows: Array,
    workers: Workers,
) -> RowSource:
    """Train a forest on all rows, and return `scored_rows` masked to their out-of-bag trees."""
    n_rows = training_data.table.n_rows
    sample_fraction = min(settings.sample_fraction, _MAX_DRAWS_PER_TREE / n_rows)
    trainer = Trainer([training_data], response, replace(settings, sample_fraction=sample_fraction))
    sample = trainer.build_sample(0, np.arange(n_rows), seed)
    features, (forest,) = trainer.train_forests([sample], workers)
    assert isinstance(forest.source, TrainingState)
    return build_oob_row_source(forest, features, forest.source, scored_rows, workers)


def _take_columns(training_data: TrainingData, names: list[str], mask: Array) -> TrainingData:
    selected_names = set(compress(names, mask))
    is_selected = [feature.source_name in selected_names for feature in training_data.features]
    return replace(
        training_data,
        features=tuple(compress(training_data.features, is_selected)),
        table=training_data.table._replace(columns=training_data.table.columns[is_selected]),
    )


def _normalize_range(targets: Array) -> Array:
    """Map `targets` to [0, 1], so that their products neither overflow nor cancel."""
    return np.asarray((targets - targets.min()) / (np.ptp(targets) or 1))


def _compute_impurity(training_data: TrainingData, n_classes: int) -> float:
    """Return the weighted variance or Gini impurity of the targets."""
    targets = training_data.targets
    weights = get_weights_or_ones(training_data.weights, len(targets))
    weights = weights / weights.sum()
    if n_classes:
        return float(1 - np.sum(np.bincount(targets.astype(np.intp), weights) ** 2))
    return float(np.sum(weights * (targets - np.sum(weights * targets)) ** 2))
