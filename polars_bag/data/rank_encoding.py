"""Rank encoding of a training table, computed once and shared by all trees."""

from collections.abc import Sequence
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from polars_bag.data.column_reader import Columns, stack_columns
from polars_bag.data.feature_schema import Feature
from polars_bag.kernels.data.ranks import collect_distinct_values, compute_ranks
from polars_bag.kernels.tree.layout import COLUMN, RankedTable
from polars_bag.runtime.memory import allocate_scratch, trim_heap
from polars_bag.runtime.parallel import Workers, split_range
from polars_bag.runtime.types import Array

_CELLS_PER_TASK = 1 << 16
_SECONDS_PER_CELL = 1e-8
_RANK_DTYPES = {dtype.itemsize: dtype for dtype in map(np.dtype, ("u1", "u2", "u4"))}


def rank_table(arrays: Columns, features: Sequence[Feature], workers: Workers) -> RankedTable:
    n_rows = len(arrays[0])
    column_ranges = split_range(len(arrays), max(1, _CELLS_PER_TASK // n_rows))
    estimated_seconds = n_rows * len(arrays) * _SECONDS_PER_CELL
    # Unwritten pages use no physical memory, and writing each chunk on arrival avoids a copy.
    ranks = np.empty(4 * n_rows * len(arrays), np.uint8)
    distinct_values = np.empty((n_rows + 1) * len(arrays))
    column_records = np.zeros(len(arrays), COLUMN)
    n_bytes = n_values = 0
    with closing(
        workers.map(partial(_rank_columns, arrays), column_ranges, estimated_seconds)
    ) as chunks:
        for chunk, (start, stop) in zip(chunks, column_ranges, strict=True):
            chunk.columns["first_byte"] += n_bytes
            chunk.columns["first_value"] += n_values
            column_records[start:stop] = chunk.columns
            ranks[n_bytes : n_bytes + len(chunk.ranks)] = chunk.ranks
            distinct_values[n_values : n_values + len(chunk.values)] = chunk.values
            n_bytes += len(chunk.ranks) + -len(chunk.ranks) % 4  # aligned for the widest ranks
            n_values += len(chunk.values)
    ranks.resize(n_bytes + 4, refcheck=False)  # every rank is read as four bytes
    distinct_values.resize(n_values, refcheck=False)
    if n_rows > _CELLS_PER_TASK:
        trim_heap()  # return the threads' scratch memory to the OS before trees are allocated
    column_records["n_categories"] = [feature.n_categories for feature in features]
    column_records["is_exact"] = [feature.exact_thresholds is not None for feature in features]
    return RankedTable(ranks, column_records, distinct_values, n_rows)


def get_values_and_ranks(table: RankedTable, column_record: Any) -> tuple[Array, Array]:
    """Return views of the distinct values of a column and of each row's rank among them."""
    rank_dtype = _RANK_DTYPES[column_record["width"]]
    ranks = np.frombuffer(table.ranks, rank_dtype, table.n_rows, column_record["first_byte"])
    return table.values[column_record["first_value"] + 1 :][: column_record["n_values"]], ranks


def _rank_columns(arrays: Columns, column_range: tuple[int, int]) -> RankedTable:
    n_columns = column_range[1] - column_range[0]
    n_rows = len(arrays[0])
    column_matrix, sorted_matrix = (
        allocate_scratch(n_columns, n_rows, dtype=np.float64) for _ in range(2)
    )
    stack_columns(arrays[slice(*column_range)], column_matrix)
    sorted_matrix[:] = column_matrix
    sorted_matrix.sort()
    column_records = np.zeros(n_columns, COLUMN)
    distinct_values = allocate_scratch(column_matrix.size + n_columns, dtype=np.float64)
    distinct_values = distinct_values[
        : collect_distinct_values(sorted_matrix, column_records, distinct_values)
    ]
    del sorted_matrix
    max_distinct_count = int(column_records["n_values"].max())
    ranks = allocate_scratch(n_columns, n_rows, dtype=np.uint32)
    compute_ranks(
        column_matrix,
        column_records,
        distinct_values,
        allocate_scratch(max(4 << max_distinct_count.bit_length(), 256), dtype=np.uint32),
        ranks,
    )
    narrow_ranks = ranks.astype(np.min_scalar_type(max_distinct_count), copy=False)
    column_records["width"] = narrow_ranks.itemsize
    column_records["first_byte"] = np.arange(n_columns) * n_rows * narrow_ranks.itemsize
    column_records["first_value"][1:] = np.cumsum(column_records["n_values"][:-1] + 1)
    return RankedTable(narrow_ranks.view(np.uint8).ravel(), column_records, distinct_values, n_rows)
