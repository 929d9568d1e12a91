"""`compare_groups`: each group's statistics against those of a baseline group."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from polars_bag.data.column_access import AnyFrame
from polars_bag.data.groups import partition_rows
from polars_bag.resampling.design import ResamplingDesign, SamplingUnits
from polars_bag.resampling.inference.contrasts import Contrast, contrast_runs
from polars_bag.resampling.inference.schema import (
    EXPANDED_BCA,
    IntervalDetails,
    ReplicateRun,
    build_replicate_frame,
)
from polars_bag.resampling.statistic import Aggregates, GroupRuns, Statistics, resample_groups
from polars_bag.resampling.streaming.expressions import decompose_statistics
from polars_bag.runtime.checks import InputError, format_list
from polars_bag.runtime.messages import emit_warning
from polars_bag.runtime.types import Array


@dataclass(frozen=True)
class GroupComparison:
    """An *arm* is a value of the `group` column, and a *segment* a combination of `by` values."""

    statistics: Statistics
    design: ResamplingDesign  # its `by` has the segment columns, and then the arm column
    baseline: Any
    contrast: Contrast
    total_names: set[str]  # see `find_total_names`

    def compute_replicates(self, frame: pl.DataFrame) -> pl.DataFrame:
        # An invalid `baseline` raises before any resampling.
        self._find_baseline(partition_rows(frame, self.design.by[-1:])[0].to_series())
        return self.contrast_groups(resample_groups(self.statistics, self.design, frame))

    def contrast_groups(self, group_runs: GroupRuns) -> pl.DataFrame:
        *segment_columns, arm_column = self.design.by
        keys, units_by_group, runs = group_runs
        arm_keys = partition_rows(keys, [arm_column])[0]
        baseline_index = self._find_baseline(arm_keys.to_series())
        runs_by_group: dict[int, dict[str, ReplicateRun]] = defaultdict(dict)
        for group_run in runs:
            runs_by_group[group_run.group_index][group_run.labels["metric"]] = group_run
        metrics = list(dict.fromkeys(run.labels["metric"] for run in runs))
        segment_keys, group_matrix = _arrange_groups(keys, segment_columns, arm_column)
        pairs = [
            (segment_index, arm_index)
            for segment_index in range(len(group_matrix))
            for arm_index in range(arm_keys.height)
            if arm_index != baseline_index
        ]
        self.design.validate_result_size(len(pairs) * len(metrics))
        segment_indices, arm_indices = np.array(pairs).T
        result_keys = arm_keys[arm_indices]
        if segment_columns:
            result_keys = segment_keys[segment_indices].hstack(result_keys)
        result_runs = []
        pairs_by_cause = defaultdict(list)
        for pair_index, (segment_index, arm_index) in enumerate(pairs):
            group_indices = group_matrix[segment_index, [arm_index, baseline_index]].tolist()
            for metric in metrics:
                run, baseline_run = (runs_by_group[i].get(metric) for i in group_indices)
                labels = {"metric": metric, "estimator": self.contrast}
                if run is None or baseline_run is None:
                    cause = "the group or its baseline has no rows"
                elif self.contrast == "ratio" and baseline_run.details.full_sample == 0:
                    cause = f"the baseline's {metric!r}, which is the denominator, is 0"
                else:
                    is_paired = _share_clusters(*(units_by_group[i] for i in group_indices))
                    values, details = contrast_runs(
                        run, baseline_run, self.contrast, is_paired, metric in self.total_names
                    )
                    row_counts = run.n_rows + baseline_run.n_rows
                    result_runs.append(
                        ReplicateRun(pair_index, labels, values, row_counts, details)
                    )
                    continue
                pairs_by_cause[cause].append(pair_index)
                result_runs.append(self._build_null_run(pair_index, labels))
        for cause, pair_indices in pairs_by_cause.items():
            null_keys = result_keys[np.unique(pair_indices)].rows(named=True)
            emit_warning(f"the {self.contrast} is null for {format_list(null_keys)}: {cause}")
        return build_replicate_frame(result_keys, result_runs)

    def _find_baseline(self, arms: pl.Series) -> int:
        labels = arms.to_list()
        if self.baseline not in labels:
            raise InputError(
                f"`baseline` is {self.baseline!r}, but the values of the `group` column "
                f"{arms.name!r} are {format_list(labels, 10) or 'none: the frame is empty'}"
            )
        if len(labels) == 1:
            raise InputError(
                f"the `group` column {arms.name!r} has no value other than the `baseline` "
                f"{self.baseline!r}"
            )
        return labels.index(self.baseline)

    def _build_null_run(self, pair_index: int, labels: dict[str, str]) -> ReplicateRun:
        values = np.full(self.design.n_replicates, math.nan)
        details = IntervalDetails(method=EXPANDED_BCA, is_refitted=False)
        return ReplicateRun(pair_index, labels, values, np.zeros(len(values), np.int64), details)


def find_total_names(frame: AnyFrame, statistics: Statistics, by: list[str]) -> set[str]:
    """Return the names of the statistics that are known to change if every row is duplicated."""
    names: set[str] = set()
    for expression in statistics.expressions if isinstance(statistics, Aggregates) else ():
        decomposition = decompose_statistics([expression], frame.collect_schema(), by, None)
        if decomposition is not None and not decomposition.is_scale_invariant:
            names.update(Aggregates.from_arguments(frame, [expression], by).output_names)
    return names


def _arrange_groups(
    keys: pl.DataFrame, segment_columns: list[str], arm_column: str
) -> tuple[pl.DataFrame, Array]:
    """Return the segments' keys, and the index in `keys` of each segment and arm, or -1."""
    segment_keys, groups_by_segment = partition_rows(keys, segment_columns)
    groups_by_arm = partition_rows(keys, [arm_column])[1]
    arm_of_group = np.empty(keys.height, np.intp)
    for arm_index, group_indices in enumerate(groups_by_arm):
        arm_of_group[group_indices] = arm_index
    group_matrix = np.full((len(groups_by_segment), len(groups_by_arm)), -1)
    for segment_index, group_indices in enumerate(groups_by_segment):
        group_matrix[segment_index, arm_of_group[group_indices]] = group_indices
    return segment_keys, group_matrix


def _share_clusters(units: SamplingUnits, baseline_units: SamplingUnits) -> bool:
    clusters = units.shared_clusters
    baseline_clusters = baseline_units.shared_clusters
    if clusters is None or baseline_clusters is None or clusters.seed != baseline_clusters.seed:
        return False
    return bool(np.isin(clusters.cluster_of_row, baseline_clusters.cluster_of_row).any())
