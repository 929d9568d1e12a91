"""Selection and encoding of the columns of a table that has no response."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from polars_bag.data import dtypes
from polars_bag.data.column_access import AnyFrame, ColumnNames, resolve_column_names
from polars_bag.data.column_reader import ColumnReader
from polars_bag.data.derived_features import CALENDAR
from polars_bag.data.feature_schema import Feature, infer_derived_features, infer_features
from polars_bag.data.rare_categories import MAX_UNPOOLED_CATEGORIES, pool_rare_categories
from polars_bag.diagnostics.id_columns import find_id_columns
from polars_bag.runtime.checks import MAX_FEATURES, MAX_ROWS, InputError, format_list


@dataclass(frozen=True)
class TableColumns:
    """The columns that a call may use. They are resolved before a lazy query reads any row."""

    names: list[str]
    listed_names: frozenset[str]  # passed by name, and therefore used even if they are identifiers
    categorical_names: frozenset[str]

    @classmethod
    def from_arguments(
        cls, frame: AnyFrame, categorical: ColumnNames | None, **arguments: ColumnNames | pl.Expr
    ) -> "TableColumns":
        """Return the union of `arguments`. Selectors skip the dtypes that trees cannot split."""
        schema = frame.collect_schema()
        selected_names: set[str] = set()
        listed_names: set[str] = set()
        for argument, value in arguments.items():
            names = resolve_column_names(frame, argument, value)
            selected_names.update(names)
            listed_names.update(() if isinstance(value, pl.Expr) else names)
        names = [
            name
            for name, dtype in schema.items()
            if name in selected_names and dtypes.get_dtype_family(dtype) is not None
        ]
        for name in sorted(listed_names.difference(names)):
            raise InputError(
                f"column {name!r} has the unsupported dtype {schema[name]}, which trees cannot "
                f"split; omit it from {' and '.join(f'`{argument}`' for argument in arguments)}"
            )
        if len(names) > MAX_FEATURES:
            raise InputError(
                f"the number of `features`, {len(names):,}, exceeds the limit of {MAX_FEATURES:,}"
            )
        categorical_names = frozenset(resolve_column_names(frame, "categorical", categorical))
        if unused_names := categorical_names.difference(names):
            raise InputError(
                f"`categorical` must contain only features, got {format_list(sorted(unused_names))}"
            )
        return cls(names, frozenset(listed_names), categorical_names)


def infer_table_features(frame: pl.DataFrame, columns: TableColumns) -> tuple[Feature, ...]:
    """Return the features of `columns`, without empty columns and identifiers.

    The features are sorted by name, so that results do not depend on the column order.
    """
    if frame.height > MAX_ROWS:
        raise InputError(
            f"the row count {frame.height:,} exceeds the limit of {MAX_ROWS:,}; fit on a sample"
        )
    if not (frame.height and columns.names):
        return ()
    schema = frame.schema
    exempt_names = columns.listed_names | columns.categorical_names
    id_names = set(
        find_id_columns(
            frame, {name: schema[name] for name in columns.names if name not in exempt_names}
        )
    )
    names = sorted(set(columns.names) - id_names)
    boolean_names = {name for name in names if schema[name] == pl.Boolean}
    features = [
        _simplify_feature(feature, frame, columns.categorical_names)
        for feature in infer_features(
            frame, names, columns.categorical_names | boolean_names
        ).features
    ]
    return tuple(feature for feature in features if feature.dtype != pl.Null)


def add_calendar_features(
    frame: pl.DataFrame, features: tuple[Feature, ...]
) -> tuple[Feature, ...]:
    return (features + infer_derived_features(frame, features, CALENDAR))[:MAX_FEATURES]


def drop_rare_values(frame: pl.DataFrame, feature: Feature, min_row_count: int) -> Feature | None:
    """Return `feature` without its categories of fewer than `min_row_count` rows.

    Return None if no category remains, or if an ordered column has fewer finite values.
    """
    (values,) = ColumnReader([feature]).read_frame(frame)
    values = values[np.isfinite(values)]
    if feature.categories is None:
        return feature if len(values) >= min_row_count else None
    row_counts = np.bincount(values.astype(np.intp))[1 : feature.n_categories + 1]
    category_indices = np.flatnonzero(row_counts >= min_row_count)
    if not len(category_indices):
        return None
    return Feature(feature.name, feature.dtype, feature.categories[category_indices])


def _simplify_feature(
    feature: Feature, frame: pl.DataFrame, categorical_names: Collection[str]
) -> Feature:
    """Drop what would disclose single rows: exact thresholds, pooled categories and Enum lists."""
    if feature.categories is None or not feature.is_string:
        return replace(feature, exact_thresholds=None)
    if feature.n_categories <= MAX_UNPOOLED_CATEGORIES:
        return replace(feature, dtype=pl.String())
    code_arrays = ColumnReader([feature]).read_frame(frame)
    pool_rare_categories(code_arrays, [feature], categorical_names, None)
    codes = np.unique(code_arrays[0][code_arrays[0] <= feature.n_categories]).astype(np.int64)
    if not len(codes):
        return Feature(feature.name, pl.Null())
    return Feature(feature.name, pl.String(), feature.categories[codes - 1])
