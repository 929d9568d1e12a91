"""Bootstrap samples as polars frames."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from polars_bag.data.column_access import (
    Frame,
    PerRowInput,
    get_aliased_column,
    get_column_names,
    select_columns,
    select_literal_column,
    validate_no_name_conflicts,
)
from polars_bag.data.groups import compute_occurrence_indices
from polars_bag.kernels.metrics.replicate_statistics import expand_sample_counts
from polars_bag.resampling.design import ResamplingDesign
from polars_bag.resampling.sample_counts import compute_batch_ranges
from polars_bag.runtime.checks import validate_byte_count
from polars_bag.runtime.types import Array

_MAX_RESULT_BYTES = 2**33
_MIN_ROWS_PER_CHUNK = 2000
_REPLICATE_SCHEMA = {"replicate": pl.Int64(), "count": pl.Int64()}


def _repeat_frame(frame: pl.DataFrame, repeat_count: int) -> pl.DataFrame:
    if frame.height < _MIN_ROWS_PER_CHUNK:
        return frame[np.tile(np.arange(frame.height), repeat_count)]
    return pl.concat([frame] * repeat_count, rechunk=False)  # the chunks share one buffer


def _iter_batches(design: ResamplingDesign, frame: pl.DataFrame) -> Iterator[pl.DataFrame]:
    _, rows_by_group, units_by_group = design.split_groups(frame)
    for start, stop in compute_batch_ranges(design.n_replicates, frame.height):
        sample_counts = np.empty((stop - start, frame.height), np.int64)
        for row_indices, units in zip(rows_by_group, units_by_group, strict=True):
            sample_counts[:, row_indices] = units.draw_sample_counts(start, stop)
        replicate_indices = np.repeat(np.arange(start, stop), frame.height)
        yield _repeat_frame(frame, stop - start).hstack(
            [pl.Series("replicate", replicate_indices), pl.Series("count", sample_counts.ravel())]
        )


def expand_counts(resampled_frame: Frame, cluster: PerRowInput | None) -> Frame:
    """Repeat each row of `resampled_frame` `count` times, with a string id per `cluster` copy."""
    copy_index = pl.col("count")
    expanded_frame = resampled_frame.with_columns(pl.int_ranges(copy_index).alias("count")).explode(
        "count", empty_as_null=False
    )
    if isinstance(cluster, pl.Expr) and cluster.meta.is_column():
        cluster = cluster.meta.output_name()
    if isinstance(cluster, str):
        expanded_frame = expanded_frame.with_columns(
            pl.format("{}#{}", select_literal_column(cluster), copy_index).alias(cluster)
        )
    return expanded_frame.rename({"count": "copy"})


def resample_frame(design: ResamplingDesign, frame: Frame) -> Frame:
    validate_no_name_conflicts(get_column_names(frame), _REPLICATE_SCHEMA, "drop or rename it")
    if isinstance(frame, pl.DataFrame):
        n_bytes = 8 * design.n_replicates * frame.height * (frame.width + 2)
        validate_byte_count(
            "the resampled rows", n_bytes, _MAX_RESULT_BYTES, "resample a LazyFrame, which streams"
        )
        return pl.concat(_iter_batches(design, frame))
    return _scan_replicates(design, frame)


def _scan_replicates(design: ResamplingDesign, frame: pl.LazyFrame) -> pl.LazyFrame:
    schema = frame.collect_schema()

    def read_batches(
        columns: list[str] | None, predicate: pl.Expr | None, n_rows: int | None, _: int | None
    ) -> Iterator[pl.DataFrame]:
        assert predicate is None  # predicate pushdown is disabled below
        required_columns = {*design.input_columns, *(schema if columns is None else columns)}
        # At least one column must be read to get the row count.
        column_names = [name for name in schema if name in required_columns] or schema.names()[:1]
        for full_batch in _iter_batches(design, select_columns(frame, column_names).collect()):
            batch = full_batch if n_rows is None else full_batch.head(n_rows)
            yield batch if columns is None else batch[columns]
            if n_rows is not None and (n_rows := n_rows - batch.height) == 0:
                return

    # With predicate pushdown, each filtered branch of a query would get a separate scan. Those
    # scans could read the input in different orders, and so produce different samples.
    from polars.io.plugins import register_io_source  # polars marks this API as unstable

    return register_io_source(
        read_batches, schema=schema | _REPLICATE_SCHEMA, is_pure=True
    ).map_batches(
        lambda batch: batch,
        predicate_pushdown=False,
        projection_pushdown=True,
        slice_pushdown=True,
        streamable=True,
        validate_output_schema=False,
    )


def build_sample(
    frame: pl.DataFrame, sample_counts: Array, cluster_column: str | None
) -> pl.DataFrame:
    """Return the rows of `frame` repeated by `sample_counts`, with the replicates concatenated."""
    sample = frame[pl.Series(expand_sample_counts(sample_counts))]
    if cluster_column is None:
        return sample
    copy_indices = compute_occurrence_indices(expand_sample_counts(sample_counts.reshape(1, -1)))
    cluster_ids = _build_copy_ids(
        get_aliased_column(frame, cluster_column),
        get_aliased_column(sample, cluster_column),
        pl.Series(copy_indices),
    )
    return sample.with_columns(cluster_ids.alias(cluster_column))


def _build_copy_ids(original_ids: pl.Series, ids: pl.Series, copy_indices: pl.Series) -> pl.Series:
    """Return a distinct id per copy of a cluster, changing numeric and temporal `ids` minimally."""
    if ids.dtype.is_numeric() and original_ids.cast(pl.Float64).abs().max() < 2**32:  # type: ignore[operator]
        numeric_ids = ids.cast(pl.Float64).to_numpy()
        return pl.Series(
            numeric_ids + copy_indices.to_numpy() * np.spacing(2 * np.abs(numeric_ids) + 1)
        )
    if isinstance(ids.dtype, pl.Date | pl.Datetime):
        timestamps = ids.cast(pl.Datetime("us")) if ids.dtype == pl.Date else ids
        return (timestamps.to_physical() + copy_indices).cast(timestamps.dtype)
    string_ids = ids.cast(pl.String)
    return string_ids.zip_with(copy_indices == 0, string_ids + "#" + copy_indices.cast(pl.String))
