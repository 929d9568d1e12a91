"""Assignment of rows to replicates and folds. A sampling unit is a cluster, or else a row."""

import hashlib
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from polars_bag.data.column_access import (
    AnyFrame,
    ColumnNames,
    PerRowInput,
    evaluate_per_row,
    resolve_column_names,
    resolve_input_columns,
)
from polars_bag.data.groups import (
    encode_group_ids,
    find_first_occurrences,
    partition_rows,
    take_optional_rows,
)
from polars_bag.metrics.confidence_intervals import SamplingDesign
from polars_bag.resampling.sample_counts import draw_unit_counts
from polars_bag.resampling.shared_clusters import SharedClusters, find_shared_clusters
from polars_bag.resampling.time_blocks import assign_time_blocks, compute_time_steps
from polars_bag.runtime.checks import (
    MAX_REPLICATES,
    InputError,
    to_array,
    validate_cell_count,
    validate_integer,
)
from polars_bag.runtime.parallel import Workers
from polars_bag.runtime.seeds import derive_seed, resolve_seed
from polars_bag.runtime.types import Array


@dataclass(frozen=True)
class SamplingUnits:
    """The sampling units of one group, and the seed of their bootstrap draws."""

    n_rows: int
    unit_of_row: Array | None  # None if row i is unit i
    stratum_starts: Array  # the first unit index of each stratum; units are sorted by stratum
    seed: int
    shared_clusters: SharedClusters | None = None  # if set, the sample counts are drawn from it

    @classmethod
    def from_labels(
        cls, n_rows: int, strata: Array | None, clusters: Array | None, seed: int
    ) -> "SamplingUnits":
        if strata is None and clusters is None:
            return cls(n_rows, None, np.array([0, n_rows]), seed)
        strata = np.zeros(n_rows, np.int64) if strata is None else find_first_occurrences(strata)
        first_row_of_cluster = (
            np.arange(n_rows) if clusters is None else find_first_occurrences(clusters)
        )
        if (strata != strata[first_row_of_cluster]).any():
            raise InputError(
                "each `cluster` must have a single `strata` value, but a cluster spans multiple "
                "strata"
            )
        unit_keys, unit_of_row = np.unique(
            strata * n_rows + first_row_of_cluster, return_inverse=True
        )
        stratum_starts = np.flatnonzero(np.diff(unit_keys // max(n_rows, 1), prepend=-1, append=-1))
        return cls(n_rows, unit_of_row, stratum_starts, seed)

    @property
    def n_units(self) -> int:
        return int(self.stratum_starts.max(initial=0))

    @property
    def stratum_of_unit(self) -> Array:
        return np.repeat(np.arange(len(self.stratum_starts) - 1), np.diff(self.stratum_starts))

    def expand_to_rows(self, unit_values: Array) -> Array:
        return (
            unit_values if self.unit_of_row is None else unit_values.take(self.unit_of_row, axis=-1)
        )

    def build_unit_design(self, weights: Array) -> SamplingDesign:
        return SamplingDesign.from_units(weights, self.unit_of_row, self.stratum_of_unit)

    def compute_fingerprint(self, *extra_arrays: Array) -> str:
        """Return a hash of the seed, the unit layout and `extra_arrays`, to identify the draws."""
        digest = hashlib.sha256(repr(self.seed).encode())
        shared_clusters = self.shared_clusters
        shared_arrays = (
            ()
            if shared_clusters is None
            else (shared_clusters.stratum_starts, shared_clusters.cluster_of_row)
        )
        for array in (self.stratum_starts, self.unit_of_row, *shared_arrays, *extra_arrays):
            digest.update(b"" if array is None else np.ascontiguousarray(array).data)
        return digest.hexdigest()[:12]

    def has_split_cluster(self, sample_counts: Array) -> bool:
        """Return whether the per-row `sample_counts` differ within any cluster."""
        unit_counts = np.empty(self.n_units, sample_counts.dtype)
        unit_counts[self.expand_to_rows(np.arange(self.n_units))] = sample_counts
        return bool((self.expand_to_rows(unit_counts) != sample_counts).any())

    def create_rng(self, *seed_keys: object) -> np.random.Generator:
        return np.random.default_rng(derive_seed(self.seed, *seed_keys))

    def draw_sample_counts(self, start: int, stop: int) -> Array:
        """Return each row's sample count in the replicates from `start` to `stop`."""
        if self.shared_clusters is not None:
            return self.shared_clusters.draw_row_counts(start, stop)
        return self.expand_to_rows(draw_unit_counts(self.stratum_starts, self.seed, start, stop))

    def assign_folds(self, n_folds: int, class_indices: Array | None = None) -> Array:
        """Return each unit's fold index, assigned round-robin to balance strata and classes."""
        class_of_unit = np.zeros(self.n_units)
        if class_indices is not None:  # a cluster is sorted by its mean class index
            unit_of_row = self.expand_to_rows(np.arange(self.n_units))
            class_of_unit = np.bincount(unit_of_row, class_indices) / np.bincount(unit_of_row)
        permutation = self.create_rng("folds").permutation(self.n_units)
        sorted_unit_indices = permutation[
            np.lexsort((class_of_unit[permutation], self.stratum_of_unit[permutation]))
        ]
        fold_of_unit = np.empty(self.n_units, np.int64)
        fold_of_unit[sorted_unit_indices] = np.arange(self.n_units) % n_folds
        return fold_of_unit


@dataclass(frozen=True)
class ResamplingDesign:
    """Resampling settings, fixed when a query is built and before any row is read."""

    n_replicates: int
    strata: PerRowInput | None
    cluster: PerRowInput | None
    time: PerRowInput | None
    by: list[str]
    input_columns: list[str]  # the columns that `by`, `strata`, `cluster` and `time` read
    seed: int
    workers: Workers

    @classmethod
    def from_arguments(
        cls,
        frame: AnyFrame,
        n_replicates: int,
        strata: PerRowInput | None,
        cluster: PerRowInput | None,
        by: ColumnNames | None,
        seed: int | None,
        n_threads: int | None = None,
        progress: bool | None = None,
        time: PerRowInput | None = None,
    ) -> "ResamplingDesign":
        key_columns = resolve_column_names(frame, "by", by)
        if time is not None and not (strata is None and cluster is None):
            raise InputError(
                "`time` cannot be combined with `strata` or `cluster`, because it resamples "
                "blocks of consecutive rows instead"
            )
        return cls(
            validate_integer("n_replicates", n_replicates, 1, MAX_REPLICATES),
            strata,
            cluster,
            time,
            key_columns,
            [
                *key_columns,
                *resolve_input_columns(frame, strata=strata, cluster=cluster, time=time),
            ],
            resolve_seed(seed),
            Workers.from_arguments(n_threads, progress),
        )

    def validate_result_size(self, n_runs: int) -> None:
        validate_cell_count(
            "the replicates", 16.0 * n_runs * self.n_replicates, "decrease `n_replicates`"
        )

    def build_units_by_group(
        self,
        frame: pl.DataFrame,
        row_indices: Array,
        group_keys: pl.DataFrame,
        rows_by_group: list[Array],
    ) -> list[SamplingUnits]:
        """Return each group's sampling units. `rows_by_group` contains indices into `row_indices`.

        Groups that share clusters draw them jointly, so that their replicates have the same
        correlation as their estimates.
        """
        strata, clusters = (
            None
            if per_row_input is None
            else encode_group_ids(
                parameter_name, evaluate_per_row(frame, parameter_name, per_row_input)[row_indices]
            )
            for parameter_name, per_row_input in (
                ("strata", self.strata),
                ("cluster", self.cluster),
            )
        )
        units_by_group = []
        for group_key, group_row_indices, shared_clusters in zip(
            group_keys.rows() if self.by else [()],
            rows_by_group,
            find_shared_clusters(rows_by_group, strata, clusters, self.seed),
            strict=True,
        ):
            seed = int(derive_seed(self.seed, "bootstrap", *group_key))
            # This also validates that each cluster lies in one of the group's strata.
            units = SamplingUnits.from_labels(
                len(group_row_indices),
                take_optional_rows(strata, group_row_indices),
                take_optional_rows(clusters, group_row_indices),
                seed,
            )
            if shared_clusters is not None:
                units = SamplingUnits.from_labels(
                    len(group_row_indices),
                    shared_clusters.stratum_of_row,
                    shared_clusters.cluster_of_row,
                    seed,
                )
            units_by_group.append(replace(units, shared_clusters=shared_clusters))
        return units_by_group

    def apply_time_blocks(
        self,
        frame: pl.DataFrame,
        row_indices: Array,
        units: SamplingUnits,
        time_series: Iterable[Array],
    ) -> tuple[SamplingUnits, float]:
        """Return time-block units and the block length, from the autocorrelation of `time_series`.

        If `time` is None, return `units` unchanged and NaN.
        """
        if self.time is None:
            return units, math.nan
        block_indices, block_length = assign_time_blocks(
            compute_time_steps(evaluate_per_row(frame, "time", self.time)[row_indices]), time_series
        )
        return SamplingUnits.from_labels(
            units.n_rows, None, block_indices, units.seed
        ), block_length

    def split_groups(
        self, frame: pl.DataFrame
    ) -> tuple[pl.DataFrame, list[Array], list[SamplingUnits]]:
        """Return each group's key, row indices and sampling units."""
        group_keys, rows_by_group = partition_rows(frame, self.by)
        return (
            group_keys,
            rows_by_group,
            self.build_units_by_group(frame, np.arange(frame.height), group_keys, rows_by_group),
        )


def validate_draws(draws: Any) -> Array:
    draws_array: Array = to_array(draws)
    if draws_array.ndim != 2 or draws_array.dtype.kind not in "iu" or not draws_array.size:
        raise InputError(
            "`draws` must be a non-empty integer array of shape (replicates, rows); got "
            f"{draws_array.dtype} with shape {draws_array.shape}"
        )
    return draws_array
