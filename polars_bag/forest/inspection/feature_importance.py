"""Feature importance, by permutation or by impurity decrease."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
import polars as pl

from polars_bag.data.column_access import (
    ColumnNames,
    Frame,
    to_name_list,
    validate_no_name_conflicts,
)
from polars_bag.data.execution import map_frame
from polars_bag.data.groups import build_keyed_schema, concat_group_results
from polars_bag.forest.decision import compute_prior_weights
from polars_bag.forest.inspection.near_duplicates import build_group_name, group_near_duplicates
from polars_bag.forest.inspection.per_tree_importance import (
    compute_impurity_decreases,
    compute_tree_loss_increases,
    derive_permutation_seeds,
)
from polars_bag.forest.inspection.permutation_importance import compute_loss_increases
from polars_bag.forest.prediction.labeled_data import (
    LabeledDataReader,
    Observations,
    build_metric_target,
)
from polars_bag.forest.prediction.oob_masks import build_oob_rows, get_oob_hint
from polars_bag.forest.prediction.row_sources import RowSource, build_frame_row_source
from polars_bag.forest.prediction.training_overlap import has_training_rows, warn_training_overlap
from polars_bag.forest.prediction.tree_selection import select_trees
from polars_bag.forest.state import GroupForest, ModelState
from polars_bag.metrics.catalog import build_scorers, validate_metrics
from polars_bag.metrics.confidence_intervals import DEPENDENCE_INFLATION, validate_confidence_level
from polars_bag.metrics.custom import Metric
from polars_bag.metrics.scorers import MetricScorer
from polars_bag.runtime.checks import InputError, format_list, validate_choice
from polars_bag.runtime.messages import emit_warning
from polars_bag.runtime.types import Array
from polars_bag.tasks.registry import require_support

ImportanceMethod = Literal["permutation", "per_tree", "impurity"]
FeatureGroups: TypeAlias = Mapping[str, ColumnNames]

_IMPORTANCE_SCHEMA = {
    "feature": pl.String(),
    **dict.fromkeys(("importance", "std", "score"), pl.Float64()),
    "n_splits": pl.Int64(),
}
_BOUNDS_SCHEMA = dict.fromkeys(("lower", "upper"), pl.Float64())


@dataclass(frozen=True)
class PermutationImportance:
    """The feature sets to permute, and the metric that measures the loss increase."""

    model_state: ModelState
    scorer: MetricScorer
    column_sets: dict[str, Array]
    confidence_level: float
    ungrouped_names: list[str]  # features that are not listed in the `groups` argument

    @classmethod
    def from_arguments(
        cls,
        model_state: ModelState,
        metric: str | Metric | None,
        positive: Any,
        groups: FeatureGroups | None,
        confidence_level: float,
        is_weighted: bool,
    ) -> "PermutationImportance":
        scorers = build_scorers(
            validate_metrics(metric) or [model_state.response.task.importance_metric],
            build_metric_target(model_state, positive, is_weighted),
        )
        if len(scorers) > 1:
            raise InputError(f"`metric` must be one metric, got {metric!r}")
        column_sets = _build_column_sets(model_state, groups)
        ungrouped_names = [name for name in column_sets if name not in (groups or {})]
        return cls(
            model_state,
            scorers[0],
            column_sets,
            validate_confidence_level(confidence_level),
            ungrouped_names,
        )

    def compute_importance(
        self,
        row_source: RowSource,
        observations: Observations,
        seed: int,
        std_error_factor: float = 1,
    ) -> pl.DataFrame:
        """Return one importance row per feature or named group; permute near-duplicates jointly."""
        model_state = self.model_state
        members_by_group = {name: [name] for name in self.column_sets}
        for member_names in group_near_duplicates(model_state, row_source, self.ungrouped_names):
            for name in member_names:
                del members_by_group[name]
            members_by_group[build_group_name(member_names, members_by_group)] = member_names
        column_sets = {
            group_name: np.concatenate([self.column_sets[name] for name in member_names])
            for group_name, member_names in members_by_group.items()
        }
        feature_index_sets = list(column_sets.values())
        seeds = derive_permutation_seeds(seed, column_sets)
        estimates = compute_loss_increases(
            model_state,
            row_source,
            observations,
            self.scorer,
            feature_index_sets,
            seeds,
            self.confidence_level,
            std_error_factor,
        )
        group_names = [
            group_name
            for group_name, member_names in members_by_group.items()
            for _ in member_names
        ]
        column_sets_by_name = {
            name: self.column_sets[name]
            for member_names in members_by_group.values()
            for name in member_names
        }
        loss_increase, std_error, *confidence_bounds = np.repeat(
            estimates, list(map(len, members_by_group.values())), axis=0
        ).T
        return _build_importance_frame(
            model_state,
            row_source.forest,
            column_sets_by_name,
            group_names,
            loss_increase,
            std_error,
            confidence_bounds,
        ).with_columns(loss=pl.lit(_format_loss_name(self.scorer)))


def _format_loss_name(scorer: MetricScorer) -> str:
    """Return the metric as a quantity to minimize, such as "mse" or "1 - roc_auc"."""
    if not scorer.higher_is_better:
        return scorer.name
    return f"1 - {scorer.name}" if scorer.range[1] == 1 else f"-{scorer.name}"


def _build_column_sets(model_state: ModelState, groups: FeatureGroups | None) -> dict[str, Array]:
    """Return the feature indices of each entry of `groups`, and of each ungrouped column."""
    if not (
        groups is None
        or (isinstance(groups, Mapping) and all(isinstance(name, str) for name in groups))
    ):
        raise InputError(f"`groups` must be a dict from group name to column names, got {groups!r}")
    index_by_name = {name: j for j, name in enumerate(model_state.feature_names)}
    named_groups = {
        name: to_name_list("groups", columns) for name, columns in (groups or {}).items()
    }
    grouped_columns = {column for columns in named_groups.values() for column in columns}
    if not all(named_groups.values()) or not grouped_columns <= set(index_by_name):
        raise InputError(
            "each value of `groups` must be a non-empty subset of the model's features "
            f"({format_list(index_by_name, 12)}), got {groups!r}"
        )
    singleton_groups = {name: [name] for name in index_by_name if name not in grouped_columns}
    validate_no_name_conflicts(named_groups, singleton_groups, "rename that key of `groups`")
    return {
        name: model_state.append_derived_indices([index_by_name[column] for column in column_names])
        for name, column_names in (singleton_groups | named_groups).items()
    }


def compute_oob_importance(
    model_state: ModelState,
    method: ImportanceMethod,
    metric: str | Metric | None,
    positive: Any,
    groups: FeatureGroups | None,
    confidence_level: float,
) -> pl.DataFrame:
    validate_choice("method", method, ("permutation", "per_tree", "impurity"))
    require_support(model_state.response.task, f'importance("{method}")')
    if method != "permutation" and any(
        argument is not None for argument in (metric, positive, groups)
    ):
        raise InputError(
            f'`metric`, `positive` and `groups` require `method="permutation"`, got {method!r}'
        )
    if method == "per_tree":
        model_state.require_deep_trees('`importance("per_tree")`', 'use `method="permutation"`')
    if method == "impurity":
        group_results = [
            _aggregate_tree_importances(
                model_state, forest, compute_impurity_decreases(model_state, forest)
            )
            for forest in model_state.forests
        ]
        return concat_group_results(model_state.keys, group_results)
    operation_name = (
        'permutation importance (unlike `method="impurity"`, or `frame.bag.importance`)'
    )
    oob_groups = build_oob_rows(model_state, select_trees(model_state.n_trees), operation_name)
    if not all(oob_rows.packed_mask.any() for oob_rows in oob_groups):
        group_qualifier = " of a group" if model_state.by else ""
        emit_warning(
            f"no tree{group_qualifier} has out-of-bag rows, so importance is null; "
            f"{get_oob_hint(model_state)}"
        )
    if method == "per_tree":
        group_results = [
            _aggregate_tree_importances(
                model_state,
                oob_rows.row_source.forest,
                compute_tree_loss_increases(model_state, oob_rows),
            )
            for oob_rows in oob_groups
        ]
        return concat_group_results(model_state.keys, group_results)
    is_weighted = model_state.has_out_of_bag_weights
    permutation_importance = PermutationImportance.from_arguments(
        model_state, metric, positive, groups, confidence_level, is_weighted
    )
    group_results = []
    for row_source, training_state, _ in oob_groups:
        training_data = training_state.training_data
        weights = compute_prior_weights(
            training_data.targets, training_data.loss_weights, row_source.forest.rule
        )
        observations = Observations(training_data.targets, weights, training_data.clusters)
        group_results.append(
            permutation_importance.compute_importance(
                row_source,
                observations,
                int(training_state.runs[0].sampler.seed),
                DEPENDENCE_INFLATION,
            )
        )
    return concat_group_results(model_state.keys, group_results)


def compute_held_out_importance(
    permutation_importance: PermutationImportance,
    frame: Frame,
    labeled_reader: LabeledDataReader,
    seed: int,
) -> Frame:
    model_state = permutation_importance.model_state
    selection = select_trees(permutation_importance.model_state.n_trees)
    schema = build_keyed_schema(
        model_state.keys.schema,
        _IMPORTANCE_SCHEMA
        | _BOUNDS_SCHEMA
        | dict.fromkeys((_get_group_column(model_state), "loss"), pl.String()),
    )

    def compute_importance_frame(frame: pl.DataFrame) -> pl.DataFrame:
        feature_arrays, group_routes = labeled_reader.input_reader.read_features(frame)
        observations, is_included = labeled_reader.read_full_frame(frame)
        included_routes = [
            (group_index, row_indices[is_included[row_indices]])
            for group_index, row_indices in group_routes
            if is_included[row_indices].any()
        ]
        source_observation_pairs = [
            (
                build_frame_row_source(
                    model_state, group_index, feature_arrays, row_indices, selection
                ),
                observations.take_rows(row_indices),
            )
            for group_index, row_indices in included_routes
        ]
        if any(
            has_training_rows(model_state, row_source, group_observations.targets)
            for row_source, group_observations in source_observation_pairs
        ):
            warn_training_overlap("importance")
        group_results = [
            permutation_importance.compute_importance(row_source, group_observations, seed)
            for row_source, group_observations in source_observation_pairs
        ]
        group_keys = model_state.take_keys([group_index for group_index, _ in included_routes])
        return (
            concat_group_results(group_keys, group_results)
            if group_results
            else pl.DataFrame(schema=schema)
        )

    return map_frame(frame, labeled_reader.column_names, compute_importance_frame, schema)


def _get_group_column(model_state: ModelState) -> str:
    return "feature_group" if "group" in model_state.by else "group"


def _aggregate_tree_importances(
    model_state: ModelState, forest: GroupForest, tree_importances: Array
) -> pl.DataFrame:
    nan_values = np.full(len(model_state.feature_names), np.nan)
    with np.errstate(all="ignore"):  # squares of responses beyond 1e154 overflow to infinity
        mean = tree_importances.mean(axis=0) if len(tree_importances) else nan_values
        std = tree_importances.std(axis=0, ddof=1) if len(tree_importances) > 1 else nan_values
    return _build_importance_frame(
        model_state,
        forest,
        _build_column_sets(model_state, None),
        model_state.feature_names,
        mean,
        std,
        [],
    )


@np.errstate(all="ignore")
def _build_importance_frame(
    model_state: ModelState,
    forest: GroupForest,
    column_sets: dict[str, Array],
    group_names: Sequence[str],
    importance_means: Array,
    importance_stds: Array,
    confidence_bounds: Sequence[Array],
) -> pl.DataFrame:
    standardized_importances = np.where(
        importance_means == 0,
        0.0,
        np.where(importance_stds > 0, importance_means / importance_stds, np.nan),
    )
    split_counts = np.bincount(
        forest.trees.nodes["column_slot"], minlength=len(model_state.features) + 1
    )[1:]
    n_splits = np.array(
        [split_counts[feature_indices].sum() for feature_indices in column_sets.values()]
    )
    named_columns = zip(
        _IMPORTANCE_SCHEMA | _BOUNDS_SCHEMA,
        [
            list(column_sets),
            importance_means,
            importance_stds,
            standardized_importances,
            n_splits,
            *confidence_bounds,
        ],
        strict=False,
    )
    return pl.DataFrame(
        dict(named_columns) | {_get_group_column(model_state): group_names}, nan_to_null=True
    )[np.argsort(-importance_means, kind="stable")]
