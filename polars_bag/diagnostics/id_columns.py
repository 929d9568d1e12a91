"""Detection of row identifier columns, which do not generalize and may leak the response."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl

from polars_bag.data import dtypes
from polars_bag.data.column_access import Schema, replace_missing_with_null
from polars_bag.data.feature_schema import Feature
from polars_bag.data.rank_encoding import get_values_and_ranks
from polars_bag.data.rare_categories import TableCounter
from polars_bag.kernels.tree.layout import RankedTable
from polars_bag.runtime.checks import InputError, format_list
from polars_bag.runtime.messages import emit_warning
from polars_bag.runtime.types import Array

MIN_ID_COUNT = 21  # fewer values can be distinct by chance
_MIN_DISTINCT_FRACTION = 0.9
_ID_NAME_PATTERN = re.compile(
    r"(?i:|#|id|idx|index|key|nr|no\.?|level_0|unnamed:? ?\d+|__index_level_\d+__|\.\.\.1"
    r"|(row|record|line|serial)[-_. ]?(id|idx|index|nr|no\.?|num|number|names?)?"
    r"|.*[-_. ]id|id[-_. ].*)|.*[a-z]I[dD]"
)
_BLOCK_COUNT = 10
_MIN_EXPLAINED_FRACTION = 0.05
_MIN_F_STATISTIC = 6.0  # the false positive rate is below 1e-6 for 200 rows or more


def find_id_columns(
    frame: pl.DataFrame, schema: Schema, count_table_rows: TableCounter | None = None
) -> list[str]:
    """Return the nearly all-distinct columns of strings, or of integers that are named as ids."""
    id_names = []
    for name, dtype in schema.items():
        if not (dtypes.is_string(dtype) or _is_integer_id(frame, name)):
            continue
        series = replace_missing_with_null(frame.get_column(name)).drop_nulls()
        distinct_count: float = series.n_unique()
        if distinct_count < max(MIN_ID_COUNT, _MIN_DISTINCT_FRACTION * len(series)):
            continue
        if count_table_rows is not None:
            values, counts = series.value_counts()
            distinct_count = np.sum(counts.to_numpy() / count_table_rows(name, values))
        if distinct_count >= _MIN_DISTINCT_FRACTION * len(series):
            id_names.append(name)
    return id_names


def _is_integer_id(frame: pl.DataFrame, name: str) -> bool:
    if not _ID_NAME_PATTERN.fullmatch(name):
        return False
    series = replace_missing_with_null(frame.get_column(name))
    # pandas stores integers as floats once a value is missing.
    return series.dtype.is_integer() or (series.dtype.is_float() and series.floor().equals(series))


def report_id_columns(id_names: Sequence[str], feature_count: int) -> None:
    """Warn that `id_names` are excluded, or raise if no other feature remains."""
    if id_names:
        cause = (
            f"column {format_list(id_names)}, a probable identifier (nearly all values are unique)"
        )
        hint = "to use it, list it in `features=` or `categorical=`"
        if len(id_names) == feature_count:
            raise InputError(f"no feature remains after excluding the {cause}; {hint}")
        emit_warning(f"excluded the {cause}; {hint}")


@np.errstate(all="ignore")  # differences of values near the largest float overflow
def is_counter(distinct_values: Array, row_count: int) -> bool:
    """Return whether all rows are distinct integers that fill at least 1/3 of a regular grid."""
    if not MIN_ID_COUNT <= len(distinct_values) == row_count:
        return False
    value_differences = np.diff(distinct_values)
    is_integral = (distinct_values == np.floor(distinct_values)).all()
    return bool(
        is_integral and value_differences.sum() <= 3 * row_count * value_differences.min() < np.inf
    )


def find_counters(table: RankedTable, features: Sequence[Feature]) -> list[int]:
    """Return the indices of the numeric columns that are row counters."""
    columns = table.columns
    minima = table.values.take(columns["first_value"] + 1, mode="clip")
    is_candidate = (columns["n_values"] == table.n_rows) & (minima == np.floor(minima))
    is_candidate &= (columns["n_categories"] == 0) & (columns["is_exact"] == 0)
    return [
        column_index
        for column_index in np.flatnonzero(is_candidate).tolist()
        if features[column_index].dtype.is_numeric()
        and features[column_index].derivation is None
        and is_counter(get_values_and_ranks(table, columns[column_index])[0], table.n_rows)
    ]


def warn_on_predictive_counters(
    ranks_by_name: Mapping[str, Array], targets: Array, strata: Array | None
) -> None:
    """Warn if a row counter predicts `targets`, as it does in a table sorted by the response.

    `strata` is the class index of each row, or None if the targets are not classes.
    """
    if names := [
        name for name, ranks in ranks_by_name.items() if _predicts_targets(ranks, targets, strata)
    ]:
        emit_warning(
            f"the model depends on the column {format_list(names)}, which is a row counter. If the "
            "table is sorted by the response, the column leaks it and must be dropped. If it is a "
            "valid predictor, such as a time step, list it in `features=`"
        )


@np.errstate(all="ignore")
def _predicts_targets(ranks: Array, targets: Array, strata: Array | None) -> bool:
    """Return whether an ANOVA of `targets` or class indicators on binned `ranks` is significant."""
    row_count = len(targets)
    block_indices = (ranks.astype(np.int64) - 1) * _BLOCK_COUNT // row_count
    block_sizes = np.bincount(block_indices)
    if strata is not None:
        class_count = int(strata.max()) + 1
        contingency_table = np.bincount(
            block_indices * class_count + strata, minlength=_BLOCK_COUNT * class_count
        ).reshape(_BLOCK_COUNT, class_count)
        correction_term = np.sum(contingency_table.sum(axis=0) ** 2.0) / row_count
        explained_fraction = (
            np.sum(contingency_table**2.0 / block_sizes[:, None]) - correction_term
        ) / (row_count - correction_term)
    else:
        centered_targets = targets - targets.mean()
        explained_fraction = np.sum(
            np.bincount(block_indices, centered_targets) ** 2 / block_sizes
        ) / np.sum(centered_targets**2)
    f_statistic = explained_fraction / (_BLOCK_COUNT - 1) / (max(1 - explained_fraction, 1e-12))
    f_statistic *= row_count - _BLOCK_COUNT
    return bool(explained_fraction > _MIN_EXPLAINED_FRACTION and f_statistic > _MIN_F_STATISTIC)
