"""Clustering of duplicate rows, so that no train/test split separates them."""

from dataclasses import replace

import numpy as np
import polars as pl

from polars_bag.data.column_access import evaluate_per_row
from polars_bag.data.roles import Roles
from polars_bag.diagnostics.duplicate_rows import encode_column, find_duplicate_clusters
from polars_bag.diagnostics.id_columns import find_id_columns, is_counter
from polars_bag.resampling.design import ResamplingDesign
from polars_bag.runtime.messages import emit_warning
from polars_bag.runtime.types import Array
from polars_bag.tasks.dataset import Dataset


def cluster_duplicate_rows(
    frame: pl.DataFrame,
    dataset: Dataset,
    roles: Roles,
    design: ResamplingDesign,
    split_parameter: str | None,
) -> tuple[Dataset, ResamplingDesign]:
    """Make each set of duplicate rows a cluster, unless the caller passed `cluster`.

    `split_parameter` names the parameter, if any, by which the caller specified the splits. In that
    case the splits are unchanged and duplicates cause a warning.
    """
    if dataset.clusters is not None:
        return dataset, design
    strata = [] if design.strata is None else [evaluate_per_row(frame, "strata", design.strata)]
    clusters = _find_clusters(dataset, roles, [series[dataset.row_indices] for series in strata])
    if clusters is None:
        return dataset, design
    if split_parameter is not None:
        emit_warning(
            "some rows are duplicates of each other, so scores are optimistically biased wherever "
            f"`{split_parameter}` separates them; assign duplicates to the same side of each "
            "split, or drop them with `unique`"
        )
        return dataset, design
    cluster_of_input_row = np.zeros(frame.height, np.int64)
    cluster_of_input_row[dataset.row_indices] = clusters
    return replace(dataset, clusters=clusters), replace(design, cluster=cluster_of_input_row)


def _find_clusters(dataset: Dataset, roles: Roles, design_strata: list[pl.Series]) -> Array | None:
    schema = dataset.frame.schema
    id_column_names = []
    if not roles.has_explicit_features:
        id_column_names = find_id_columns(
            dataset.frame, {name: schema[name] for name in roles.features}
        )
    features = []
    for series in (
        dataset.frame.get_column(name) for name in roles.features if name not in id_column_names
    ):
        distinct_numbers = _find_distinct_numbers(series)
        if is_counter(distinct_numbers, len(series)):
            continue
        if len(distinct_numbers) == len(series):
            return None
        features.append(series)
    if dataset.exposures is not None:
        features.append(pl.Series(dataset.exposures))
    clusters = np.arange(dataset.frame.height)
    for row_indices in dataset.groups:
        encoded_columns = [
            encode_column(series.alias("values")[row_indices])
            for series in (*features, *design_strata)
        ]
        targets = dataset.targets[row_indices]
        strata = dataset.response.task.get_strata(targets)
        group_clusters = find_duplicate_clusters(encoded_columns, targets, strata)
        if group_clusters is not None:
            clusters[row_indices] = row_indices[group_clusters]
    return None if (clusters == np.arange(len(clusters))).all() else clusters


def _find_distinct_numbers(series: pl.Series) -> Array:
    if not series.dtype.is_numeric():
        return np.empty(0)
    return np.unique(series.alias("values").cast(pl.Float64).to_numpy())
