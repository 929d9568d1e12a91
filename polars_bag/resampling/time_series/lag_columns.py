"""Detection of features that are lags of the response, too short to be known in advance."""

from collections.abc import Iterable, Iterator
from itertools import chain, combinations, islice
from typing import NamedTuple

import numpy as np
import polars as pl

from polars_bag.data import dtypes
from polars_bag.data.column_access import replace_missing_with_null
from polars_bag.data.roles import Roles
from polars_bag.diagnostics.duplicate_rows import encode_column, hash_rows
from polars_bag.resampling.time_series.periods import Periods, cast_times, format_tick_count
from polars_bag.runtime.checks import format_list
from polars_bag.runtime.messages import emit_warning
from polars_bag.runtime.types import Array

# Of the rows that confirm a lag, this many must differ from their own response. Even a binary
# column does that by chance with a probability of about 1e-6.
_MIN_CHANGE_COUNT = 20
# These limit the search. They cannot cause a false warning, since every lag is then verified.
_MAX_KEY_COLUMNS, _MAX_COMBINATIONS, _MAX_KEY_SETS = 4, 2000, 8
_KEY_SAMPLE_SIZE, _MIN_DISTINCT_FRACTION = 2000, 0.95
_PROBE_COUNT, _MAX_CANDIDATE_LAGS = 200, 3


class ResponseLag(NamedTuple):
    step_count: int
    tick_count: float

    def format_length(self, time_dtype: pl.DataType) -> str:
        steps = f"{self.step_count} step" + "s" * (self.step_count > 1)
        if not time_dtype.is_temporal():
            return steps
        return f"{steps} ({format_tick_count(self.tick_count, time_dtype)})"


class _SortedRows(NamedTuple):
    """A table's rows, sorted by series and time."""

    order: Array
    series: Array
    time_codes: Array  # indices into the table's distinct times
    ticks: Array
    max_lags: Array  # per row, the longest lag that leaks


def warn_on_short_lags(
    frame: pl.DataFrame, roles: Roles, labels: pl.Series, times: pl.Series, periods: Periods
) -> None:
    """Warn if a feature of a tested row is a response from after that row's training window."""
    distinct_ticks, time_codes = np.unique(periods.ticks, return_inverse=True)
    period_indices = np.searchsorted(periods.starts, periods.ticks, "right") - 1
    max_lags = time_codes - np.searchsorted(distinct_ticks, periods.cutoffs)[period_indices]
    max_lags[period_indices < periods.warm_up_period_count] = 0
    features = map(frame.get_column, roles.features if max_lags.any() else [])
    if not (candidates := encode_lag_candidates(features, labels)):
        return
    for key_names, series in islice(_iter_series_keys(frame, roles, time_codes), _MAX_KEY_SETS):
        if lags := find_short_lags(candidates, series, periods.ticks, max_lags):
            name, *other_names = lags
            length = lags[name].format_length(cast_times(times[:0]).dtype)
            other_lags_clause = (
                f", as are the lags {format_list(other_names, 12)}" if other_names else ""
            )
            series_hint = f" and `series={key_names!r}`" if key_names else ""
            emit_warning(
                f"the feature {name!r} is the response at a lag of {length}, which is shorter than "
                f"`gap` + `every`{other_lags_clause}. Tested rows therefore read responses from "
                "after their training window, and the errors are valid only for forecasts up to "
                f"{length} ahead. To score a forecast of the whole period, pass "
                f"`horizon=`{series_hint}, which builds lags that do not leak"
            )
            return


def encode_lag_candidates(columns: Iterable[pl.Series], labels: pl.Series) -> dict[str, Array]:
    """Return, per column that may be a lag, its codes above those of `labels`. Null is 0."""
    return {
        column.name: encode_column(pl.concat(_to_comparable(column, labels))).codes.reshape(2, -1)
        for column in columns
        if _can_be_lag(column, labels)
    }


def find_short_lags(
    candidates: dict[str, Array], series: Array, ticks: Array, max_lags: Array
) -> dict[str, ResponseLag]:
    """Return the `candidates` that are lags of at most `max_lags` in some row, shortest first."""
    order = np.lexsort((ticks, series))
    columns = series, np.unique(ticks, return_inverse=True)[1], ticks, max_lags
    rows = _SortedRows(order, *(column[order] for column in columns))
    lags = {
        name: lag for name, codes in candidates.items() if (lag := _find_short_lag(codes, rows))
    }
    return dict(sorted(lags.items(), key=lambda item: item[1]))


def _to_comparable(column: pl.Series, labels: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Return `column` and `labels` in one dtype."""
    dtype = (
        pl.String
        if dtypes.is_string(labels.dtype)
        else (pl.Float32 if pl.Float32 in (column.dtype, labels.dtype) else pl.Float64)
    )
    values, responses = (
        replace_missing_with_null(series).cast(dtype).alias("value") for series in (column, labels)
    )
    return values, responses


def _can_be_lag(column: pl.Series, labels: pl.Series) -> bool:
    """Return whether most values of `column` occur in `labels`, which rules out most features."""
    pair = column.dtype, labels.dtype
    is_numeric = all(dtype.is_numeric() or dtype == pl.Boolean for dtype in pair)
    if not (is_numeric or all(map(dtypes.is_string, pair))):
        return False
    values, responses = _to_comparable(column, labels)
    values = values.gather_every(len(values) // _PROBE_COUNT + 1).drop_nulls()
    shared_values = responses.filter(responses.is_in(values.implode())).unique()
    return 2 * values.is_in(shared_values.implode()).sum() > len(values)


def _iter_series_keys(
    frame: pl.DataFrame, roles: Roles, time_codes: Array
) -> Iterator[tuple[list[str], Array]]:
    """Yield the sets of columns that distinguish the rows of a time, and each row's series."""
    sample_rows = np.argsort(time_codes, kind="stable")
    # Whole times, from the middle of the table.
    first_code, last_code = time_codes[
        sample_rows[len(sample_rows) // 2 :][:_KEY_SAMPLE_SIZE][[0, -1]]
    ]
    sample_rows = np.flatnonzero((time_codes >= first_code) & (time_codes <= last_code))
    distinct_counts = {
        column.name: column.n_unique()
        for column in frame.iter_columns()
        if dtypes.get_dtype_family(column.dtype) is not None and column.name not in roles.by
    }
    # A series needs two rows. Strings are the most likely keys.
    names = sorted(
        (name for name, count in distinct_counts.items() if 1 < count <= frame.height / 2),
        key=lambda name: (
            not dtypes.is_string(frame.get_column(name).dtype),
            distinct_counts[name],
        ),
    )
    sample_codes = {
        name: encode_column(frame.get_column(name)[sample_rows]).codes for name in names + roles.by
    }
    time_hashes = hash_rows([time_codes[sample_rows]], np.zeros(len(sample_rows), np.uint64))
    subsets = chain.from_iterable(combinations(names, size) for size in range(_MAX_KEY_COLUMNS + 1))
    key_sets: list[set[str]] = []
    for subset in islice(subsets, _MAX_COMBINATIONS):
        if any(keys.issubset(subset) for keys in key_sets):
            continue
        key_names = [*roles.by, *subset]
        cell_count = len(
            np.unique(hash_rows(map(sample_codes.__getitem__, key_names), time_hashes))
        )
        if cell_count == len(sample_rows):
            key_sets.append(set(subset))
        if cell_count >= _MIN_DISTINCT_FRACTION * len(sample_rows):
            codes = (encode_column(frame.get_column(name)).codes for name in key_names)
            yield key_names, hash_rows(codes, np.zeros(frame.height, np.uint64))


def _find_short_lag(codes: Array, rows: _SortedRows) -> ResponseLag | None:
    values, responses = codes[:, rows.order]
    for lag in _list_candidate_lags(values, responses, int(rows.max_lags.max())):
        # A lag by rows and a lag by time agree on the pairs of rows that no gap separates.
        later_rows = lag + np.flatnonzero(
            (rows.series[lag:] == rows.series[:-lag])
            & (rows.time_codes[lag:] - rows.time_codes[:-lag] == lag)
            & (values[lag:] > 0)
            & (responses[:-lag] > 0)
        )
        if len(later_rows) < _MIN_CHANGE_COUNT:
            continue
        distances = rows.ticks[later_rows] - rows.ticks[later_rows - lag]
        tick_count = np.sort(distances)[len(distances) // 2]
        is_leaked = lag <= rows.max_lags[later_rows]
        is_equal = values[later_rows] == responses[later_rows - lag]
        is_changed = (values[later_rows] != responses[later_rows]) & (responses[later_rows] > 0)
        # A holiday is a gap in all series, which only the distance in ticks reveals.
        for is_used in (slice(None), distances == tick_count):
            is_lag = is_equal[is_used].all() and is_changed[is_used].sum() >= _MIN_CHANGE_COUNT
            if is_lag and is_leaked[is_used].any():
                return ResponseLag(lag, float(tick_count))
    return None


def _list_candidate_lags(values: Array, responses: Array, max_lag: int) -> list[int]:
    """Return the lags at which a sample of `values` most often equals `responses`."""
    # The most common value, such as 0, would match at every lag.
    probe_rows = np.flatnonzero((values > 0) & (values != np.bincount(values, values > 0).argmax()))
    match_counts = np.zeros(max_lag, np.int64)
    for row in probe_rows[:: len(probe_rows) // _PROBE_COUNT + 1]:
        earlier_responses = responses[:row][::-1][:max_lag]
        match_counts[: len(earlier_responses)] += earlier_responses == values[row]
    indices = np.argsort(-match_counts, kind="stable")[:_MAX_CANDIDATE_LAGS]
    return [int(index) + 1 for index in indices if match_counts[index]]
