"""Encoding of columns as numeric arrays, according to a model's features."""

import os
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from polars_bag.data import dtypes, exact_encoding
from polars_bag.data.column_access import hstack_columns, replace_missing_with_null
from polars_bag.data.derived_features import compute_derived_arrays
from polars_bag.data.feature_schema import Feature
from polars_bag.data.spelling import is_case_significant, normalize_string, strip_period
from polars_bag.kernels.data.category_hash_tables import (
    CategoryHashTables,
    build_hash_tables,
    convert_hashes_to_codes,
)
from polars_bag.runtime.parallel import split_range
from polars_bag.runtime.types import Array

Columns = Sequence[Array] | Array


class AmbiguousSpelling(NamedTuple):
    column_name: str
    value: str
    category: str
    is_matched: bool  # if False, the value is encoded as an unknown category


Ambiguities = list[AmbiguousSpelling]

# Approximate size thresholds at which the fastest encoding method changes.
_MAX_ROWS_FOR_ROWWISE_READ = 8
_MAX_LOOKUP_STRINGS = 800
_CALL_COST_IN_STRINGS = 50
_MAX_STACKED_ROWS = 4096
_MIN_WIDE_COLUMNS = 200
_IMPORT_PID = os.getpid()
_STRINGS_PER_CHUNK = 1 << 18  # hashing copies the strings; a chunk has at least one column
_NULL_STRING_SERIES = pl.Series("text", [None], pl.String)


class ColumnReader:
    """Encodes each column as an array castable to float64.

    An unknown category has the code `n_categories + 1`. Large batches of strings are matched by
    polars' 64-bit hash, which is several times faster than string comparison; the collision
    probability per category is 2**-64. Unmatched strings fall back to `_CategoryLookup`.
    """

    def __init__(self, features: Sequence[Feature]) -> None:
        self._all_features = features
        self._derivations = [feature.derivation for feature in features if feature.derivation]
        self._features = features = [feature for feature in features if feature.derivation is None]
        self._column_names = [feature.name for feature in features]
        self._fast_path_dtypes = list(map(_get_fast_path_dtypes, features))
        self._is_all_numeric = set(self._fast_path_dtypes) == {dtypes.NUMPY_DTYPES}

    def __reduce__(self) -> tuple[Any, ...]:
        # Omit the cached hashes, which differ between polars versions.
        return ColumnReader, (self._all_features,)

    def read_frame(self, frame: pl.DataFrame, ambiguities: Ambiguities | None = None) -> Columns:
        """Encode `frame`, and append ambiguous category spellings to `ambiguities`."""
        arrays = self._read_columns(
            frame[:, self._column_names], [] if ambiguities is None else ambiguities
        )
        if not self._derivations:
            return arrays
        derived_arrays = list(compute_derived_arrays(self._derivations, frame.get_column))
        if isinstance(arrays, np.ndarray):
            return np.concatenate([arrays, derived_arrays])
        return [*arrays, *derived_arrays]

    def _read_columns(self, frame: pl.DataFrame, ambiguities: Ambiguities) -> Columns:
        if frame.height <= _MAX_ROWS_FOR_ROWWISE_READ:
            return self._read_by_row(frame, ambiguities)
        column_dtypes = frame.dtypes
        if (
            frame.height <= _MAX_STACKED_ROWS
            and self._is_all_numeric
            and len(dtype_classes := set(map(type, column_dtypes))) == 1
            and dtype_classes <= dtypes.NUMPY_DTYPES
        ):
            return _read_uniform_frame(frame)
        return self._encode_columns(frame.get_columns(), column_dtypes, "column", ambiguities)

    def read_series(self, columns: Sequence[pl.Series], role: str = "column") -> list[Array]:
        arrays = self._encode_columns(columns, [values.dtype for values in columns], role, [])
        arrays += compute_derived_arrays(
            self._derivations, lambda name: columns[self._column_names.index(name)]
        )
        return arrays

    def _encode_columns(
        self,
        columns: Sequence[pl.Series],
        column_dtypes: Sequence[Any],
        role: str,
        ambiguities: Ambiguities,
    ) -> list[Array]:
        arrays: list[Any] = []
        string_indices = []
        for j, (values, dtype, fast_path_dtypes) in enumerate(
            zip(columns, column_dtypes, self._fast_path_dtypes, strict=True)
        ):
            if type(dtype) not in fast_path_dtypes:
                arrays.append(_convert_column(values, dtype, self._features[j], role))
            elif fast_path_dtypes is dtypes.STRING_DTYPES:
                arrays.append(None)
                string_indices.append(j)
            else:
                arrays.append(values.to_numpy())
        for chunk_range in split_range(
            len(string_indices), _STRINGS_PER_CHUNK // (len(columns[0]) + 1) + 1
        ):
            chunk_columns = {j: columns[j] for j in string_indices[slice(*chunk_range)]}
            for j, codes in zip(
                chunk_columns,
                self._encode_string_columns(chunk_columns, column_dtypes, ambiguities),
                strict=True,
            ):
                arrays[j] = codes
        return arrays

    def _read_by_row(self, frame: pl.DataFrame, ambiguities: Ambiguities) -> Array:
        out = np.empty((frame.width, frame.height))
        column_dtypes = frame.dtypes
        uses_fast_path = [
            type(dtype) in fast_path_dtypes
            for dtype, fast_path_dtypes in zip(column_dtypes, self._fast_path_dtypes, strict=True)
        ]
        if not all(uses_fast_path):
            for j in np.flatnonzero(np.logical_not(uses_fast_path)).tolist():
                out[j] = _convert_column(
                    frame.to_series(j), column_dtypes[j], self._features[j], "column"
                )
            frame = frame[:, list(compress(self._column_names, uses_fast_path))]
        lookups = list(compress(self._category_lookups, uses_fast_path))
        for i, row in enumerate(frame.rows() if lookups else ()):
            value_lookup_pairs = zip(row, lookups, strict=True)
            out[uses_fast_path, i] = [
                lookup.encode_value(value, ambiguities) if lookup else value
                for value, lookup in value_lookup_pairs
            ]
        return out

    def _encode_string_columns(
        self,
        string_columns: dict[int, pl.Series],
        column_dtypes: Sequence[Any],
        ambiguities: Ambiguities,
    ) -> Columns:
        if (
            sum(len(values) + _CALL_COST_IN_STRINGS for values in string_columns.values())
            <= _MAX_LOOKUP_STRINGS
        ):
            return [
                self._look_up_codes(j, values, ambiguities) for j, values in string_columns.items()
            ]
        if categorical_indices := [
            j for j in string_columns if type(column_dtypes[j]) is not pl.String
        ]:
            frame = hstack_columns(
                [string_columns[j].alias(str(j)) for j in categorical_indices]
            ).cast(pl.String)
            string_columns = string_columns | dict(
                zip(categorical_indices, frame.get_columns(), strict=True)
            )
        hashes = _hash_string_columns(string_columns.values()).reshape(len(string_columns), -1)
        convert_hashes_to_codes(self._hash_tables, np.array(list(string_columns)), hashes)
        codes: Array = hashes.view(np.float64)
        is_unknown = codes == self._hash_tables.category_counts[list(string_columns), None] + 1
        for i, j in compress(enumerate(string_columns), is_unknown.any(axis=1)):
            unmatched_row_indices = np.flatnonzero(is_unknown[i])
            if len(unmatched_row_indices) <= _MAX_LOOKUP_STRINGS:
                codes[i, unmatched_row_indices] = [
                    self._category_lookups[j].encode_value(
                        string_columns[j].item(row_index), ambiguities
                    )
                    for row_index in unmatched_row_indices.tolist()
                ]
            else:
                unmatched_strings = string_columns[j][unmatched_row_indices].alias("text")
                distinct_strings = unmatched_strings.unique()
                codes[i, unmatched_row_indices] = unmatched_strings.replace_strict(
                    distinct_strings, self._look_up_codes(j, distinct_strings, ambiguities)
                ).to_numpy()
        return codes

    def _look_up_codes(
        self, column_index: int, strings: pl.Series, ambiguities: Ambiguities
    ) -> Array:
        lookup = self._category_lookups[column_index]
        values = strings.to_list()
        codes = list(map(lookup.get, values))
        if None in codes:
            codes = [lookup.encode_value(value, ambiguities) for value in values]
        return np.array(codes, np.float64)

    @cached_property
    def _category_lookups(self) -> list[Any]:
        return [
            _CategoryLookup(feature.name, feature.categories) if feature.is_string else None
            for feature in self._features
        ]

    @cached_property
    def _hash_tables(self) -> CategoryHashTables:
        categories = [feature.categories for feature in self._features if feature.is_string]
        category_counts = [feature.n_categories * feature.is_string for feature in self._features]
        return build_hash_tables(
            _hash_string_columns([_NULL_STRING_SERIES, *categories]), np.array(category_counts)
        )


class _CategoryLookup(dict[str | None, float]):
    def __init__(self, column_name: str, categories: Any) -> None:
        super().__init__(zip(categories.to_list(), range(1, len(categories) + 1), strict=True))
        self[None] = np.nan
        self._column_name = column_name

    def encode_value(self, value: Any, ambiguities: Ambiguities) -> float:
        """Return the code of the one category that matches the normalized `value`; NaN if blank."""
        if (code := self.get(value)) is not None:
            return code
        if not (normalized_value := normalize_string(value)):
            return np.nan
        if (category := self._categories_by_normalized_form.get(normalized_value)) is not None:
            if is_case_significant(value, category):
                ambiguities.append(AmbiguousSpelling(self._column_name, value, category, True))
            return self[category]
        similar_category = self._categories_by_normalized_form.get(
            strip_period(normalized_value)
            if normalized_value[-1] == "."
            else normalized_value + "."
        )
        if similar_category is not None:
            ambiguities.append(AmbiguousSpelling(self._column_name, value, similar_category, False))
        return len(self)

    @cached_property
    def _categories_by_normalized_form(self) -> dict[str, str | None]:
        """A map from normalized string to category, or to None if several categories match."""
        categories_by_form: dict[str, str | None] = {}
        for category in filter(None, self):
            normalized_category = normalize_string(category)
            categories_by_form[normalized_category] = (
                None if normalized_category in categories_by_form else category
            )
        return categories_by_form


def _read_uniform_frame(frame: pl.DataFrame) -> Array:
    """Return `frame`, whose columns share one numeric dtype, as a matrix with a row per column."""
    # `to_numpy` uses polars' thread pool, which is unusable after a fork.
    if frame.width >= _MIN_WIDE_COLUMNS and os.getpid() == _IMPORT_PID:
        return frame.to_numpy().T
    return pl.concat(frame.get_columns(), rechunk=False).to_numpy().reshape(frame.width, -1)


def _get_fast_path_dtypes(feature: Feature) -> frozenset[Any]:
    """Return the dtypes that `feature` accepts without conversion, or with only a lookup."""
    if (
        feature.categories is None
        and feature.exact_thresholds is None
        and feature.dtype.is_numeric()
    ):
        return dtypes.NUMPY_DTYPES
    return dtypes.STRING_DTYPES if feature.is_string else frozenset()


def _convert_column(values: pl.Series, dtype: Any, feature: Feature, role: str) -> Array:
    if dtype != feature.dtype and not dtypes.are_compatible(dtype, feature.dtype):
        # No split uses a column that was all missing in training, so any dtype is accepted.
        if feature.dtype != pl.Null and not dtypes.is_all_missing(values):
            raise dtypes.build_dtype_error(f"{role} {feature.name!r}", dtype, feature.dtype)
        return np.full(len(values), np.nan)
    if feature.exact_thresholds is not None:
        return exact_encoding.encode_exact_values(values, feature.exact_thresholds, feature.dtype)
    if feature.categories is None:
        return dtypes.to_numeric_array(values, dtype)
    return _encode_categorical_values(values, feature.categories)


def _hash_string_columns(columns: Iterable[Any]) -> Array:
    """Return the hashes of the concatenated `columns`, to amortize the polars call overhead."""
    concatenated_strings: pl.Series = pl.concat(columns, rechunk=False)
    # Unlike `Series.hash`, this does not run a query.
    return concatenated_strings.to_frame().hash_rows().to_numpy(writable=True)


def _convert_indices_to_codes(
    category_indices: pl.Series, values: pl.Series, n_categories: int
) -> Array:
    """Convert `category_indices`, which are null for missing and unknown `values`, to codes."""
    codes: Array = category_indices.to_numpy().astype(np.float64)
    codes += 1
    if category_indices.null_count() > values.null_count():
        codes[np.isnan(codes) & values.alias("values").is_not_null().to_numpy()] = n_categories + 1
    return codes


def _encode_categorical_values(values: pl.Series, categories: pl.Series) -> Array:
    """Return the category codes of non-string `values`. The integer 3 matches 3.0, but not 3.5."""
    values = replace_missing_with_null(values)
    if categories.dtype == pl.Boolean:
        values = values.cast(pl.UInt8)
        categories = categories.cast(pl.UInt8)
    elif values.dtype != categories.dtype:
        values, categories = _cast_to_common_precision(values, categories)
    if (
        values.dtype == categories.dtype
        and type(values.dtype) in dtypes.NUMPY_DTYPES
        and not values.has_nulls()
        and len(categories)
    ):
        # A NumPy search avoids the overhead of two polars queries.
        return _search_categories(values.to_numpy(), categories.to_numpy())
    cast_values = values.cast(categories.dtype, strict=False)
    category_indices = cast_values.replace_strict(
        categories, pl.int_range(len(categories), eager=True), default=None
    )
    if values.dtype != categories.dtype:
        category_indices = category_indices.set(
            cast_values.cast(values.dtype, strict=False).ne_missing(values), None
        )
    return _convert_indices_to_codes(category_indices, values, len(categories))


def _search_categories(values: Array, categories: Array) -> Array:
    sort_order = categories.argsort()
    category_indices = sort_order.take(
        categories.searchsorted(values, sorter=sort_order), mode="clip"
    )
    return np.where(
        categories[category_indices] == values, category_indices + 1.0, len(categories) + 1.0
    )


def _cast_to_common_precision(
    values: pl.Series, categories: pl.Series
) -> tuple[pl.Series, pl.Series]:
    """Cast `values` and `categories` to the narrower float dtype, so that 0.1 matches in both."""
    input_dtypes = [values.dtype, categories.dtype]
    if not any(dtype.is_integer() for dtype in input_dtypes):
        for float_dtype in (pl.Float16, pl.Float32, pl.Float64):
            if float_dtype in input_dtypes and (
                rounded_categories := categories.cast(float_dtype)
            ).n_unique() == len(categories):
                return values.cast(float_dtype), rounded_categories
    return values, categories


def take_rows(columns: Columns, row_indices: Array | slice) -> Columns:
    if isinstance(columns, np.ndarray):
        return columns[:, row_indices]
    return [values[row_indices] for values in columns]


def stack_columns(columns: Columns, out: Array) -> None:
    """Copy `columns` to the rows of the contiguous matrix `out`."""
    if isinstance(columns, np.ndarray):
        out[:] = columns
    else:
        np.concatenate(columns, out=out.ravel())
