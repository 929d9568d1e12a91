"""Merging of models that were fitted on the same or on different rows."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations, compress

import numpy as np

from polars_bag.data.profile import merge_profiles
from polars_bag.data.rank_encoding import get_values_and_ranks
from polars_bag.forest.decision import build_decision_parameters, override_threshold
from polars_bag.forest.editing.compact import compute_fingerprints
from polars_bag.forest.editing.distribution_shift import warn_on_distribution_shift
from polars_bag.forest.editing.recode import (
    merge_features,
    merge_responses,
    recode_models,
)
from polars_bag.forest.prediction import leaf_quantiles
from polars_bag.forest.state import (
    CompactState,
    GroupForest,
    ModelState,
    TrainingData,
    TrainingState,
)
from polars_bag.forest.training.forest_calibration import recalibrate_out_of_bag
from polars_bag.forest.trees import concatenate_trees, slice_trees
from polars_bag.kernels.prediction.decision_rule import Calibration
from polars_bag.kernels.prediction.leaf_responses import LeafResponses
from polars_bag.kernels.tree.category_sets import get_set_members
from polars_bag.kernels.tree.layout import BITSET, LEAF, SORTED_LIST, Trees
from polars_bag.runtime.checks import MAX_TREES, InputError
from polars_bag.runtime.memory import trim_heap
from polars_bag.runtime.parallel import split_range
from polars_bag.runtime.types import Array
from polars_bag.tasks.calibration import average_calibrations
from polars_bag.tasks.response import Response

_RANKS_PER_CHUNK = 1 << 20
_RunLocation = tuple[bytes | None, int, int]  # row digest, first tree index, tree count


def merge_models(models: list[ModelState]) -> ModelState:
    """Merge `models`. The list is emptied, so that each model can be freed once it is consumed."""
    first_model = models[0]
    if len(models) == 1:
        return models.pop()
    total_tree_count = sum(model.n_trees for model in models)
    if total_tree_count > MAX_TREES:
        raise InputError(
            f"cannot merge: {total_tree_count:,} trees exceed the limit of {MAX_TREES:,}"
        )
    for option_name in ("boost", "class_prior", "cost", "monotone"):
        if len({getattr(model.settings, option_name) for model in models}) > 1:
            raise InputError(f"cannot merge: the models have different values of `{option_name}`")
    if len({model.threshold for model in models}) > 1:
        raise InputError("cannot merge: the models have different decision `threshold` values")
    response = merge_responses([model.response for model in models])
    models[:] = [_align_groups(first_model, model) for model in models]
    target_features = merge_features(models)
    row_digests = list(map(_compute_row_digest, models))
    candidate_groups = _find_duplicate_candidates(models, row_digests)
    if row_digests[0] is not None and len(set(row_digests)) == 1:
        training_states = zip(
            *(model.require_training_states("`merge`") for model in models), strict=True
        )
        forests = list(map(_merge_same_row_forests, first_model.forests, training_states))
        leaf_responses_by_model = []
    else:
        leaf_responses_by_model = list(map(leaf_quantiles.collect_leaf_responses, models))
        warn_on_distribution_shift(models, leaf_responses_by_model, response)
        forests = [
            _merge_different_row_forests(models, row_digests, group_index, response)
            for group_index in range(len(first_model.forests))
        ]
    first_occurrence_masks = [
        _find_distinct_training_sets(models, row_digests, group_index)
        for group_index in range(len(forests))
    ]
    has_leaf_responses = all(leaf_responses_by_model)
    calibrations = [
        _pool_calibrations(models, group_index, response) for group_index in range(len(forests))
    ]
    trials = [trial for model in models for trial in model.trials]
    features, trees_by_model = recode_models(models, target_features, response)
    merged_trees = [
        concatenate_trees(model_trees.pop(0) for model_trees in trees_by_model) for _ in forests
    ]
    _validate_distinct_runs(
        candidate_groups, merged_trees, np.array([feature.n_categories for feature in features])
    )
    trim_heap()
    for group_index, trees in enumerate(merged_trees):
        source = forests[group_index].source
        if isinstance(source, CompactState) and has_leaf_responses:
            source = replace(
                source,
                leaf_responses=_concatenate_leaf_responses(
                    [model_responses.pop(0) for model_responses in leaf_responses_by_model],
                    first_occurrence_masks[group_index],
                ),
            )
        rule = forests[group_index].rule._replace(calibration=calibrations[group_index])
        forests[group_index] = replace(forests[group_index], trees=trees, source=source, rule=rule)
    settings = replace(first_model.settings, n_trees=total_tree_count)
    merged_model = replace(
        first_model,
        features=features,
        response=response,
        settings=settings,
        seed=None,
        trials=(),
        forests=tuple(forests),
    )
    if merged_model.has_training_data:
        merged_model = recalibrate_out_of_bag(merged_model, trials)
    return override_threshold(merged_model, first_model.threshold, None)


def _pool_calibrations(
    models: Sequence[ModelState], group_index: int, response: Response
) -> Calibration:
    calibrations = []
    for model in models:
        calibration = model.forests[group_index].rule.calibration
        if len(calibration.biases):
            biases = np.ones(response.n_classes)
            biases[response.map_output_indices(model.response)] = calibration.biases
            calibration = calibration._replace(biases=biases)
        calibrations.append(calibration)
    return average_calibrations(calibrations, np.array([model.n_trees for model in models]))


def _align_groups(reference_model: ModelState, model: ModelState) -> ModelState:
    """Return `model` with its forests in the group order of `reference_model`."""
    has_same_keys = set(model.by) == set(reference_model.by)
    group_indices = (
        model.find_group_indices(reference_model.keys)
        if reference_model.by and has_same_keys
        else [0]
    )
    if not has_same_keys or None in group_indices or len(group_indices) != len(model.forests):
        raise InputError(
            "cannot merge: the models must have the same `by` columns and the same groups; "
            "merge the forests `model[key]` separately for each group instead"
        )
    forests = tuple(
        model.forests[group_index] for group_index in group_indices if group_index is not None
    )
    return replace(model, keys=reference_model.keys, forests=forests)


def _compute_row_digest(model_state: ModelState) -> bytes | None:
    """Return a digest of the training rows that ignores column order, or None if compact."""
    if not model_state.has_training_data:
        return None
    column_order = sorted(
        range(len(model_state.features)), key=lambda j: model_state.features[j].name
    )
    groups = [
        training_state.training_data
        for training_state in model_state.require_training_states("`merge`")
    ]
    digest = hashlib.sha256(
        repr((model_state.response.class_labels, groups[0].n_input_rows)).encode()
    )
    for feature in (groups[0].features[j] for j in column_order):
        categories = (
            [] if feature.categories is None else feature.categories.to_physical().to_list()
        )
        exact_thresholds = (
            [] if feature.exact_thresholds is None else feature.exact_thresholds.tolist()
        )
        digest.update(repr([feature.name, categories, exact_thresholds]).encode())
    for training_data in groups:
        for array in _iter_training_arrays(training_data, column_order):
            digest.update(b"none" if array is None else np.ascontiguousarray(array).data)
    return digest.digest()


def _iter_training_arrays(
    training_data: TrainingData, column_order: Sequence[int]
) -> Iterator[Array | None]:
    yield from (
        training_data.targets,
        training_data.weights,
        training_data.exposures,
        training_data.clusters,
        training_data.row_indices,
    )
    table = training_data.table
    for column in table.columns[column_order]:
        values, ranks = get_values_and_ranks(table, column)
        yield from (values + 0.0, ranks.astype(np.uint32))


def _find_duplicate_candidates(
    models: Sequence[ModelState], row_digests: Sequence[bytes | None]
) -> list[list[_RunLocation]]:
    """Group the tree runs of `models` by seed and response digest."""
    candidate_groups = defaultdict(list)
    first_tree_index = 0
    for model, digest in zip(models, row_digests, strict=True):
        for group_runs in zip(
            *(compute_fingerprints(model, forest) for forest in model.forests), strict=True
        ):
            n_trees = group_runs[0].n_trees
            candidate_groups[tuple(run[:2] for run in group_runs)].append(
                (digest, first_tree_index, n_trees)
            )
            first_tree_index += n_trees
    return list(candidate_groups.values())


def _validate_distinct_runs(
    candidate_groups: Sequence[Sequence[_RunLocation]],
    merged_trees: Sequence[Trees],
    category_counts: Array,
) -> None:
    """Raise if two runs in a group of `candidate_groups` have equal row digests.

    Runs without a row digest are compared by their splits.
    """
    for candidates in candidate_groups:
        for (digest_a, start_a, n_trees_a), (digest_b, start_b, n_trees_b) in combinations(
            candidates, 2
        ):
            has_digests = digest_a is not None and digest_b is not None
            if (
                digest_a == digest_b
                if has_digests
                else _has_identical_splits(
                    merged_trees, category_counts, start_a, start_b, min(n_trees_a, n_trees_b)
                )
            ):
                raise InputError(
                    "cannot merge: two of the models have the same rows and `seed`, and therefore "
                    "identical trees; fit each model with a different `seed`"
                )


def _has_identical_splits(
    forests: Sequence[Trees], category_counts: Array, start_a: int, start_b: int, n_trees: int
) -> bool:
    """Return whether two runs of `n_trees` trees are equal and contain at least one split."""

    def get_run_arrays(trees: Trees, start: int) -> list[Array]:
        run_trees = slice_trees(trees, *map(trees.get_member_offset, (start, start + n_trees)))
        nodes = run_trees.nodes.copy()
        # Ignore category set offsets.
        nodes["payload"][np.isin(nodes["kind"], (BITSET, SORTED_LIST))] = 0
        return [nodes, run_trees.sizes, *get_set_members(run_trees, category_counts)]

    return any(
        (get_run_arrays(trees, start_a)[0]["kind"] != LEAF).any() for trees in forests
    ) and all(
        all(map(np.array_equal, get_run_arrays(trees, start_a), get_run_arrays(trees, start_b)))
        for trees in forests
    )


def _merge_same_row_forests(
    first_forest: GroupForest, training_states: Sequence[TrainingState]
) -> GroupForest:
    """Merge forests that share their training rows. The caller replaces `trees`."""
    runs = tuple(run for training_state in training_states for run in training_state.runs)
    return GroupForest(
        first_forest.task,
        first_forest.trees,
        first_forest.rule,
        first_forest.total_weight,
        TrainingState(training_states[0].training_data, runs),
    )


def _merge_different_row_forests(
    models: Sequence[ModelState],
    row_digests: Sequence[bytes | None],
    group_index: int,
    response: Response,
) -> GroupForest:
    """Merge forests with different training rows. The caller sets the trees and leaf responses."""
    is_first_occurrence = _find_distinct_training_sets(models, row_digests, group_index)
    baseline, total_weight = _pool_baselines(models, group_index, is_first_occurrence, response)
    runs = tuple(
        run for model in models for run in compute_fingerprints(model, model.forests[group_index])
    )
    profile = merge_profiles(
        [
            model.forests[group_index].source.profile
            for model in compress(models, is_first_occurrence)
        ]
    )
    rule = build_decision_parameters(models[0].settings, response).build_rule(baseline)
    return GroupForest(
        response.task,
        models[0].forests[group_index].trees,
        rule,
        total_weight,
        CompactState(runs, None, profile),
    )


def _find_distinct_training_sets(
    models: Sequence[ModelState], row_digests: Sequence[bytes | None], group_index: int
) -> Array:
    """Return a mask of the first model for each training set, so that no set is counted twice."""
    dataset_keys: list[object] = [*row_digests]
    if None in row_digests:
        dataset_keys = [
            {run.response_digest for run in compute_fingerprints(model, model.forests[group_index])}
            for model in models
        ]
    return np.array([dataset_keys.index(key) == i for i, key in enumerate(dataset_keys)])


def _pool_baselines(
    models: Sequence[ModelState], group_index: int, is_first_occurrence: Array, response: Response
) -> tuple[Array, float]:
    weights = (
        np.array([model.forests[group_index].total_weight for model in models])
        * is_first_occurrence
    )
    baselines = np.zeros((len(models), response.n_outputs))
    for baseline, model in zip(baselines, models, strict=True):
        baseline[response.map_output_indices(model.response)] = model.forests[
            group_index
        ].rule.baseline
    return (baselines * (weights / weights.sum())[:, None]).sum(axis=0), float(weights.sum())


def _concatenate_leaf_responses(
    responses_by_model: list[LeafResponses], is_first_occurrence: Array
) -> LeafResponses:
    values = np.concatenate([model_responses.values for model_responses in responses_by_model])
    values.sort()  # in place, unlike `np.unique`
    values = values[np.append(True, values[1:] != values[:-1])]
    weights = np.zeros(len(values))
    ranks = np.empty(
        sum(len(model_responses.ranks) for model_responses in responses_by_model), np.uint32
    )
    rank_offset = 0
    for is_first_model in is_first_occurrence:
        model_responses = responses_by_model.pop(0)
        value_indices = np.searchsorted(values, model_responses.values).astype(np.uint32)
        weights[value_indices] += model_responses.value_weights * is_first_model
        for chunk_start, chunk_stop in split_range(len(model_responses.ranks), _RANKS_PER_CHUNK):
            ranks[rank_offset + chunk_start : rank_offset + chunk_stop] = value_indices[
                model_responses.ranks[chunk_start:chunk_stop]
            ]
        rank_offset += len(model_responses.ranks)
    return LeafResponses(values, weights, ranks)
