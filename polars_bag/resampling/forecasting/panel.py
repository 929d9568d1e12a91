"""The history of all series, as a long frame on a regular time grid."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from polars_bag.resampling.forecasting.frequency import format_time, infer_frequency
from polars_bag.resampling.forecasting.time_grid import StepsOrDuration, TimeGrid, build_time_grid
from polars_bag.runtime.checks import InputError, validate_cell_count
from polars_bag.runtime.types import Array

_BYTES_PER_ROW = 96  # of the panel and of the cumulative sums that the features use


@dataclass(frozen=True)
class SeriesTable:
    """The rows of a frame, with the series, time and response of each."""

    keys: pl.DataFrame  # one row per series, sorted; without columns for a single series
    series_indices: Array
    times: pl.Series  # in the dtype that `cast_times` returns
    responses: Array  # NaN if missing
    covariates: pl.DataFrame

    @property
    def series_count(self) -> int:
        return max(self.keys.height, 1)

    @property
    def ticks(self) -> Array:
        return self.times.to_physical().to_numpy()

    def filter_rows(self, is_selected: Array) -> "SeriesTable":
        """Return the selected rows. `keys` keeps the series that have none."""
        if is_selected.all():
            return self
        return SeriesTable(
            self.keys,
            self.series_indices[is_selected],
            self.times.filter(is_selected),
            self.responses[is_selected],
            self.covariates.filter(is_selected) if self.covariates.width else self.covariates,
        )

    def describe_series(self, series_index: int) -> str:
        """Return a phrase that names a series in an error message, or "" for a single series."""
        if not self.keys.width:
            return ""
        return f" in the series {self.keys.row(series_index, named=True)}"


@dataclass(frozen=True)
class Panel:
    """The series that have a response, up to the origin."""

    grid: TimeGrid
    series_indices: Array  # into the keys of the `SeriesTable`
    # Each series has a row per grid time, from the one before its first row to its last row. The
    # columns are `series`, the grid `index`, the response `value` and `covariate_row`.
    rows: pl.DataFrame
    spans: pl.DataFrame  # a row per series, with the columns that `look_up_values` needs
    covariates: pl.DataFrame


def look_up_values(column: pl.Series, indices: pl.Expr) -> pl.Expr:
    """Return `column`, which is aligned with `Panel.rows`, at the grid `indices` of each series.

    It is evaluated on rows of `Panel.spans`. An index before a series' start reads its empty first
    row. None may exceed its `last_index`.
    """
    row_indices = pl.max_horizontal(pl.col("row_offset") + indices, "first_row")
    return pl.lit(column).gather(row_indices)


def take_columns(frame: pl.DataFrame, names: list[str]) -> pl.DataFrame:
    """Return the columns `names`. Unlike `frame[names]`, it has none if the list is empty."""
    return frame[names] if names else pl.DataFrame()


def to_nullable_indices(indices: Array) -> pl.Series:
    """Return `indices` for a gather, with null in place of -1."""
    return pl.Series(indices).cast(pl.UInt32, strict=False)


def encode_times(
    table: SeriesTable, description: str = "`time`"
) -> tuple[pl.Series, Array, Array, Array]:
    """Return the distinct times, and their indices per row and per pair of consecutive rows.

    Raise if a series has two rows with the same time.
    """
    distinct_times = table.times.unique().sort()
    time_codes = np.searchsorted(distinct_times.to_physical().to_numpy(), table.ticks)
    sorted_cells = np.sort(table.series_indices * len(distinct_times) + time_codes)
    sorted_series, sorted_codes = np.divmod(sorted_cells, len(distinct_times))
    if len(duplicates := np.flatnonzero(sorted_cells[1:] == sorted_cells[:-1])):
        time = format_time(distinct_times, int(sorted_codes[duplicates[0]]))
        raise InputError(
            f"{description} has the repeated value {time}"
            f"{table.describe_series(int(sorted_series[duplicates[0]]))}; list all the columns "
            "that identify a series in `series=`, or aggregate the rows of each time"
        )
    is_pair = sorted_series[1:] == sorted_series[:-1]
    return distinct_times, time_codes, sorted_codes[:-1][is_pair], sorted_codes[1:][is_pair]


def build_panel(table: SeriesTable, horizon: StepsOrDuration) -> Panel:
    """Arrange `table`, whose last time has a response and is the origin."""
    distinct_times, time_codes, earlier_codes, later_codes = encode_times(table)
    grid = build_time_grid(infer_frequency(distinct_times, earlier_codes, later_codes), horizon)
    has_response = np.zeros(table.series_count, np.bool_)
    has_response[table.series_indices[~np.isnan(table.responses)]] = True
    table_rows = np.flatnonzero(has_response[table.series_indices])
    cells = pl.DataFrame(
        {
            "series": (np.cumsum(has_response, dtype=np.int32) - 1)[table.series_indices],
            "index": grid.indices[time_codes],
            "has_response": ~np.isnan(table.responses),
        }
    )[table_rows]
    spans = _compute_spans(cells)
    lengths = spans.drop_in_place("length").to_numpy()
    row_count = int(lengths.sum())
    validate_cell_count(
        f"{spans.height:,} series of up to {lengths.max() - 1:,} times",
        row_count,
        "drop the oldest rows, or forecast fewer series per call",
        _BYTES_PER_ROW,
    )
    series = np.repeat(spans["series"].to_numpy(), lengths)
    row_offsets = spans["row_offset"].to_numpy()
    covariate_rows = np.full(row_count, -1, np.int32)
    covariate_rows[row_offsets[cells["series"]] + cells["index"].to_numpy()] = table_rows
    rows = pl.DataFrame(
        {
            "series": pl.Series(series).set_sorted(),
            "index": (np.arange(row_count) - row_offsets[series]).astype(np.int32),
            "value": np.append(table.responses, np.nan)[covariate_rows],
            "covariate_row": to_nullable_indices(covariate_rows),
        },
        nan_to_null=True,
    )
    return Panel(grid, np.flatnonzero(has_response), rows, spans.cast(pl.Int32), table.covariates)


def _compute_spans(cells: pl.DataFrame) -> pl.DataFrame:
    indices, lengths = pl.col("index"), pl.col("length")
    last_rows = lengths.cum_sum() - 1
    return (
        cells.group_by("series")
        .agg(
            length=indices.max() - indices.min() + 2,
            last_index=indices.max(),
            first_response_index=indices.filter("has_response").min(),
        )
        .sort("series")
        .select(
            "series",
            "length",
            "last_index",
            "first_response_index",
            first_row=last_rows - lengths + 1,
            row_offset=last_rows - pl.col("last_index"),
        )
    )
