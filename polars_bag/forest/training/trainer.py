"""The `Trainer`, which grows the trees for `fit`, `grow` and all refits."""

import math
import threading
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from polars_bag.data.feature_schema import Feature
from polars_bag.data.groups import take_optional_rows
from polars_bag.data.weights import get_weights_or_ones
from polars_bag.forest.decision import build_decision_parameters
from polars_bag.forest.settings import (
    Bagging,
    resolve_leaf_size,
    resolve_max_features,
    resolve_split_rule,
    validate_max_features_limit,
    validate_task_settings,
)
from polars_bag.forest.state import GroupForest, TrainingData, TrainingState, TreeRun
from polars_bag.forest.training.bag_sampling import build_bag_sampler
from polars_bag.forest.training.boosted_member import BoostingJob
from polars_bag.forest.training.boosting import boost_bags
from polars_bag.forest.training.boosting_plan import BoostingPlan, build_boosting_plan
from polars_bag.forest.training.honest_leaves import fill_honest_leaves
from polars_bag.forest.training.monotone import resolve_directions
from polars_bag.forest.trees import concatenate_trees, finalize_exact_thresholds, slice_trees
from polars_bag.kernels.training.bags import SPLITTING_HALF, BagSampler
from polars_bag.kernels.training.buffers import allocate_grow_buffers, allocate_trees, resize_buffer
from polars_bag.kernels.training.splits import NO_COLUMN
from polars_bag.kernels.training.tree import GrowBuffers, TreeGrowerConfig, grow_trees
from polars_bag.kernels.tree.layout import Trees
from polars_bag.runtime.checks import validate_cell_count
from polars_bag.runtime.parallel import Workers, get_stop_flag, split_range_evenly
from polars_bag.runtime.types import Array
from polars_bag.tasks.response import Response

_MAX_EXACT_VALUES = 1024
# A node that samples its columns does not find its optimal split anyway.
_MAX_EXACT_VALUES_IF_SAMPLED = 256
_SECONDS_PER_BATCH = 0.02
_SECONDS_PER_CELL_SCAN = 1.5e-9  # per row, column and tree depth


class TrainingSample(NamedTuple):
    """The training rows and bag sampler of one group's forest. `row_indices` may repeat."""

    group_index: int
    row_indices: Array
    sampler: BagSampler
    n_rounds: int | None = None  # the boosting rounds of the existing members, if any


class Trainer:
    """Grows forests with fixed `settings` on pre-ranked `groups`.

    The constructor validates size limits. The methods do not call polars, so run on any thread.
    """

    def __init__(
        self, groups: Sequence[TrainingData], response: Response, settings: Bagging
    ) -> None:
        validate_task_settings(settings, response.task)
        self.groups = groups
        self.response = response
        self.settings = settings
        self._decision_parameters = build_decision_parameters(
            settings, response, [training_data.targets for training_data in groups]
        )
        self._grower_configs = [
            _build_grower_config(training_data, response, settings) for training_data in groups
        ]
        if settings.boost:
            for group_index, training_data in enumerate(groups):
                self._build_boosting_plan(group_index, training_data.table.n_rows).validate_size(
                    settings
                )
            return
        validate_cell_count(
            f"the leaves of {settings.n_trees:,} trees",
            settings.n_trees
            * sum(_compute_max_leaf_count(config, settings) for config in self._grower_configs),
            "decrease `n_trees` or increase `min_leaf_size`",
            cell_bytes=0,  # skip the memory check: the leaf count is a loose upper bound
        )

    def estimate_seconds_per_tree(self, group_index: int) -> float:
        """Return the estimated time for one tree, or for one member of a boosted bag."""
        n_rows = self.groups[group_index].table.n_rows
        if self.settings.boost:
            return self._build_boosting_plan(group_index, n_rows).estimate_seconds()
        n_columns = self._grower_configs[group_index].max_features
        return n_rows * n_rows.bit_length() * (n_columns + 2) * _SECONDS_PER_CELL_SCAN

    def build_sample(self, group_index: int, row_indices: Array, seed: np.uint64) -> TrainingSample:
        return TrainingSample(
            group_index,
            row_indices,
            build_bag_sampler(self.groups[group_index], row_indices, self.settings, seed),
        )

    def train_forests(
        self, samples: Sequence[TrainingSample], workers: Workers, first_tree_index: int = 0
    ) -> tuple[tuple[Feature, ...], list[GroupForest]]:
        """Return the features and one forest per sample, grown from `first_tree_index` onward."""
        grow_members = self._boost_members if self.settings.boost else self._grow_trees
        trees_by_sample = grow_members(samples, workers, first_tree_index)
        features = finalize_exact_thresholds(self.groups[0].features, trees_by_sample)
        forests = list(map(self._build_forest, samples, trees_by_sample))
        for forest in forests if self.groups[0].is_honest else ():
            fill_honest_leaves(forest, features, first_tree_index, workers)
        return features, forests

    def _build_boosting_plan(self, group_index: int, n_rows: int) -> BoostingPlan:
        config = self._grower_configs[group_index]
        return build_boosting_plan(config, self.settings, n_rows, self.response.n_classes)

    def _boost_members(
        self, samples: Sequence[TrainingSample], workers: Workers, first_member_index: int
    ) -> list[Trees]:
        jobs = [
            BoostingJob.from_sampler(
                self.groups[group_index],
                self.response,
                sampler,
                partial(self._build_boosting_plan, group_index),
            )
            for group_index, _, sampler, _ in samples
        ]
        round_counts = [sample.n_rounds or self.settings.n_rounds or 0 for sample in samples]
        member_indices = range(first_member_index, self.settings.n_trees)
        return boost_bags(
            jobs, round_counts if all(round_counts) else None, member_indices, workers
        )

    def _grow_trees(
        self, samples: Sequence[TrainingSample], workers: Workers, first_tree_index: int
    ) -> list[Trees]:
        n_trees = self.settings.n_trees - first_tree_index
        seconds_per_tree = [
            self.estimate_seconds_per_tree(sample.group_index) for sample in samples
        ]
        total_seconds = n_trees * sum(seconds_per_tree)
        # Use a multiple of the worker count, to balance the load.
        n_batches = workers.n_workers * math.ceil(
            total_seconds / _SECONDS_PER_BATCH / workers.n_workers
        )
        batch_counts = [
            math.ceil(n_batches * (tree_seconds / sum(seconds_per_tree)))
            for tree_seconds in seconds_per_tree
        ]
        tree_ranges_by_sample = [
            split_range_evenly(n_trees, batch_count) for batch_count in batch_counts
        ]
        tasks = [
            (i, first_tree_index + start, stop - start)
            for i, tree_ranges in enumerate(tree_ranges_by_sample)
            for start, stop in tree_ranges
        ]
        jobs = [(self._grower_configs[sample.group_index], sample.sampler) for sample in samples]
        tree_batches = workers.distribute_tasks(
            _BatchGrower(jobs), tasks, total_seconds, "growing trees"
        )
        with closing(tree_batches):
            return [
                concatenate_trees(islice(tree_batches, len(tree_ranges)), n_trees)
                for tree_ranges in tree_ranges_by_sample
            ]

    def _build_forest(self, sample: TrainingSample, trees: Trees) -> GroupForest:
        training_data = self.groups[sample.group_index]
        targets = training_data.targets[sample.row_indices]
        weights = take_optional_rows(training_data.weights, sample.row_indices)
        rule = self._decision_parameters.build_rule(
            self.response.task.compute_baseline(
                targets,
                weights,
                take_optional_rows(training_data.auxiliary_values, sample.row_indices),
                self.response.n_classes,
            )
        )
        training_state = TrainingState(
            training_data, (TreeRun(sample.sampler, self.settings.n_trees),)
        )
        return GroupForest(
            self.response.task,
            trees,
            rule,
            float(get_weights_or_ones(weights, len(targets)).sum()),
            training_state,
        )


def _build_grower_config(
    training_data: TrainingData, response: Response, settings: Bagging
) -> TreeGrowerConfig:
    table = training_data.table
    # Sort by checksum first, so that reordering or renaming columns does not change the trees.
    feature_names = np.array([feature.name for feature in training_data.features])
    column_order = np.lexsort((feature_names, table.columns["checksum"]))
    # Exclude empty columns, such as one from a CSV's trailing comma, from feature sampling.
    if (is_nonempty := table.columns["n_values"][column_order] > 0).any():
        column_order = column_order[is_nonempty]
    is_derived = np.array([feature.derivation is not None for feature in training_data.features])
    validate_max_features_limit(settings, int(np.sum(~is_derived)))
    directions = resolve_directions(settings, training_data.features, response)
    date_columns = _find_date_columns(training_data.features)
    # Calendar components are periodic, so a split on one would violate its date's constraint.
    is_constrained_date = (date_columns != NO_COLUMN) & (directions[date_columns] != 0)
    date_columns[is_constrained_date] = NO_COLUMN
    column_order = column_order[~(is_constrained_date & is_derived)[column_order]]
    # `max_features` counts input columns. Their calendar components are drawn at the same rate.
    column_count = int(np.sum(~is_derived[column_order]))
    max_features = resolve_max_features(settings, column_count, response.task)
    return TreeGrowerConfig(
        table=table,
        criterion=response.task.build_criterion(
            training_data.targets, training_data.auxiliary_values, response.n_classes
        ),
        column_order=column_order,
        date_columns=date_columns,
        directions=directions,
        is_constrained=bool(directions.any()),
        max_features=math.ceil(max_features * len(column_order) / column_count),
        max_exact_values=(
            _MAX_EXACT_VALUES if max_features >= column_count else _MAX_EXACT_VALUES_IF_SAMPLED
        ),
        n_random_thresholds=int(resolve_split_rule(settings) == "random"),
        min_leaf_size=resolve_leaf_size(settings, training_data.targets, response.task),
        min_leaf_rows=1,
        max_depth=settings.max_depth or table.n_rows,
        max_set_words=int(table.columns["n_categories"].max()) + 1,
    )


def _find_date_columns(features: Sequence[Feature]) -> Array:
    date_column_indices = np.full(len(features), NO_COLUMN, np.int64)
    index_by_name = {feature.name: feature_index for feature_index, feature in enumerate(features)}
    for feature_index, feature in enumerate(features):
        if feature.derivation is not None:
            date_index = index_by_name[feature.derivation.source_name]
            date_column_indices[[feature_index, date_index]] = date_index
    return date_column_indices


def _compute_max_leaf_count(config: TreeGrowerConfig, settings: Bagging) -> float:
    leaves_per_row = min(settings.sample_fraction / config.min_leaf_size, 1)
    return min(config.table.n_rows * leaves_per_row, 2.0 ** min(config.max_depth, 64))


class _BatchGrower:
    """Grows batches of trees. Buffers are reused per thread, because page faults are slow."""

    def __init__(self, jobs: Sequence[tuple[TreeGrowerConfig, BagSampler]]) -> None:
        self._jobs = jobs
        # Maps a thread ID to (job index, buffers).
        self._buffers_by_thread: dict[int, tuple[int, GrowBuffers]] = {}

    def __call__(self, task: tuple[int, int, int]) -> Trees:
        job_index, first_tree_index, n_trees = task
        config, sampler = self._jobs[job_index]
        sampler = sampler._replace(subsample=SPLITTING_HALF) if sampler.subsample else sampler
        last_job_index, buffers = self._buffers_by_thread.pop(threading.get_ident(), (None, None))
        if buffers is None or last_job_index != job_index:
            buffers = allocate_grow_buffers(config, sampler)
        buffers.progress[:] = 0
        out = allocate_trees(config, sampler, n_trees)
        with get_stop_flag() as stop_flag:
            while full_buffer_id := grow_trees(
                config, sampler, first_tree_index, buffers, out, stop_flag
            ):
                buffers, out = resize_buffer(full_buffer_id, buffers, out)
        self._buffers_by_thread[threading.get_ident()] = job_index, buffers
        return slice_trees(out, 0, n_trees)
