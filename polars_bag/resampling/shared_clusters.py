"""Clusters with rows in several `by` groups, which must be drawn once for all of those groups."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from polars_bag.resampling.sample_counts import compute_batch_ranges, draw_unit_counts
from polars_bag.runtime.seeds import derive_seed
from polars_bag.runtime.types import Array


@dataclass(frozen=True)
class SharedClusters:
    """The clusters of all groups linked by common clusters, and one group's row mapping."""

    stratum_starts: Array  # the first cluster index of each stratum, over all linked groups
    cluster_of_row: Array  # the cluster index of each row of this group
    seed: int

    @property
    def stratum_of_row(self) -> Array:
        return np.searchsorted(self.stratum_starts, self.cluster_of_row, side="right") - 1

    def draw_row_counts(self, start: int, stop: int) -> Array:
        sample_counts = np.empty((stop - start, len(self.cluster_of_row)), np.int32)
        cluster_count = int(self.stratum_starts[-1])
        for batch_start, batch_stop in compute_batch_ranges(stop - start, cluster_count):
            cluster_counts = draw_unit_counts(
                self.stratum_starts, self.seed, start + batch_start, start + batch_stop
            )
            sample_counts[batch_start:batch_stop] = cluster_counts.take(self.cluster_of_row, axis=1)
        return sample_counts


def find_shared_clusters(
    rows_by_group: Sequence[Array], strata: Array | None, clusters: Array | None, seed: int
) -> list[SharedClusters | None]:
    """Return each group's `SharedClusters`, or None if it shares no cluster with another group.

    `rows_by_group` contains row indices into `strata` and `clusters`.
    """
    shared_by_group: list[SharedClusters | None] = [None] * len(rows_by_group)
    if clusters is None or len(rows_by_group) < 2:
        return shared_by_group
    group_sizes = [len(row_indices) for row_indices in rows_by_group]
    group_of_row = np.repeat(np.arange(len(rows_by_group)), group_sizes)
    component_of_group = _label_components(
        group_of_row, clusters[np.concatenate(rows_by_group)], len(rows_by_group)
    )
    for component in np.flatnonzero(np.bincount(component_of_group) > 1):
        group_indices = np.flatnonzero(component_of_group == component).tolist()
        row_indices = np.concatenate([rows_by_group[group_index] for group_index in group_indices])
        cluster_keys = clusters[row_indices]
        key_limit = int(cluster_keys.max()) + 1
        if strata is not None:
            # A cluster may lie in a different stratum in each group. Those strata are merged.
            stratum_codes = np.unique(strata[row_indices], return_inverse=True)[1]
            merged_strata = _label_components(
                stratum_codes, cluster_keys, int(stratum_codes.max()) + 1
            )
            cluster_keys = merged_strata[stratum_codes] * key_limit + cluster_keys
        unique_keys, cluster_of_row = np.unique(cluster_keys, return_inverse=True)
        stratum_starts = np.flatnonzero(np.diff(unique_keys // key_limit, prepend=-1, append=-1))
        shared_seed = int(derive_seed(seed, "shared clusters", group_indices[0]))
        group_offsets = np.cumsum([group_sizes[group_index] for group_index in group_indices])[:-1]
        for group_index, cluster_indices in zip(
            group_indices, np.split(cluster_of_row, group_offsets), strict=True
        ):
            shared_by_group[group_index] = SharedClusters(
                stratum_starts, cluster_indices, shared_seed
            )
    return shared_by_group


def _label_components(node_of_row: Array, clusters: Array, node_count: int) -> Array:
    """Return each node's connected component, where a cluster connects the nodes of its rows."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    node_of_cluster = np.empty(int(clusters.max(initial=0)) + 1, np.int64)
    node_of_cluster[clusters] = node_of_row
    edges = np.ones(len(clusters), bool), (node_of_row, node_of_cluster[clusters])
    graph = coo_array(edges, shape=(node_count, node_count))
    components: Array = connected_components(graph, directed=False)[1].astype(np.int64)
    return components
