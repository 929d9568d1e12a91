"""The per-column metadata that a model stores, and its inference from a training frame."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import polars.selectors as cs

from polars_bag.data import dtypes, exact_encoding
from polars_bag.data.column_access import get_aliased_column, replace_missing_with_null
from polars_bag.data.derived_features import Derivation, DerivationType
from polars_bag.runtime.checks import InputError
from polars_bag.runtime.types import Array


@dataclass(frozen=True, eq=False)
class Feature:
    """A model input. It is encoded as floats: NaN if missing, and a 1-based code for a category."""

    name: str
    dtype: pl.DataType
    categories: pl.Series | None = None  # String for all string-like dtypes; None if ordered
    exact_thresholds: Array | None = None  # see `exact_encoding`
    derivation: Derivation | None = None  # derived features follow all other features

    @property
    def source_name(self) -> str:
        """The name of the input column that the feature is read from and reported as."""
        return self.name if self.derivation is None else self.derivation.source_name

    @property
    def display_name(self) -> str:
        return self.name if self.derivation is None else self.derivation.display_name

    @cached_property
    def n_categories(self) -> int:
        return 0 if self.categories is None else len(self.categories)

    @property
    def is_string(self) -> bool:
        return self.categories is not None and isinstance(self.categories.dtype, pl.String)


def compute_distinct_values(columns: Sequence[pl.Series]) -> list[pl.Series]:
    """Return the sorted distinct values of each of `columns`, with string-like dtypes as String.

    All columns share one query, to amortize the per-query overhead.
    """
    if not columns:
        return []
    if len(columns) == 1 and columns[0].dtype == pl.String:
        distinct_strings = set(columns[0].alias("level").unique().to_list()) - {None}
        return [pl.Series("level", sorted(distinct_strings), pl.String)]
    frame = pl.DataFrame([values.alias(str(i)) for i, values in enumerate(columns)])
    string_selector = cs.string(include_categorical=True) | cs.enum()
    float_selector = cs.float()
    distinct_expressions = [
        string_selector.unique().cast(pl.String),
        float_selector.unique().drop_nans(),
        (~string_selector - float_selector).unique(),
    ]
    value_lists = frame.select(
        values.drop_nulls().sort().implode() for values in distinct_expressions
    )
    return [value_lists[name][0].alias("level") for name in frame.columns]


class InferredFeatures(NamedTuple):
    features: tuple[Feature, ...]
    distinct_strings: dict[str, list[str]]  # per String column; sorted, and including blank strings


def infer_features(
    frame: pl.DataFrame, names: Sequence[str], categorical: Collection[str]
) -> InferredFeatures:
    """Infer a `Feature` for each of the columns `names` of `frame`."""
    frame = frame[:, list(names)]
    dtypes_by_name = dict(zip(names, frame.dtypes, strict=True))
    # Skip per-column inspection of these columns: on wide tables it is slower than the fit.
    float64_exact_names = _find_nonempty_float64_exact_columns(frame, dtypes_by_name).difference(
        categorical
    )
    columns = {
        name: get_aliased_column(frame, name) for name in names if name not in float64_exact_names
    }
    for name in columns:
        if dtypes.get_dtype_family(dtypes_by_name[name]) is None:
            raise InputError(
                f"column {name!r} has the unsupported dtype {dtypes_by_name[name]}, which trees "
                "cannot split; drop it, or list the columns to use in `features=`"
            )
    categorical_names = [
        name for name in columns if name in categorical or dtypes.is_string(dtypes_by_name[name])
    ]
    categories_by_name = dict(
        zip(
            categorical_names,
            compute_distinct_values([columns[name] for name in categorical_names]),
            strict=True,
        )
    )
    distinct_strings = {}
    for name in categorical_names:
        strings = (
            categories_by_name[name].to_list() if dtypes.is_string(dtypes_by_name[name]) else []
        )
        if dtypes_by_name[name] == pl.String:
            distinct_strings[name] = strings
        if not all(map(str.strip, strings)):
            categories_by_name[name] = (
                replace_missing_with_null(categories_by_name[name]).drop_nulls().alias("level")
            )
    features = []
    for name, dtype in dtypes_by_name.items():
        if name in float64_exact_names:
            features.append(Feature(name, dtype))
        elif name in categories_by_name and len(categories_by_name[name]):
            features.append(Feature(name, dtype, categories_by_name[name]))
        else:
            features.append(_build_ordered_feature(name, columns[name], dtype))
    return InferredFeatures(tuple(features), distinct_strings)


def infer_derived_features(
    frame: pl.DataFrame, features: Sequence[Feature], derivation_type: DerivationType
) -> tuple[Feature, ...]:
    """Return the features of `derivation_type` for the ordered `features` of `frame`."""
    return tuple(
        build_derived_feature(derivation)
        for feature in features
        if feature.categories is None and derivation_type.accepts_dtype(feature.dtype)
        for derivation in derivation_type.find_derivations(
            feature.name, get_aliased_column(frame, feature.name)
        )
    )


def build_derived_feature(derivation: Derivation) -> Feature:
    return Feature(derivation.name, pl.Float64(), derivation=derivation)


def _find_nonempty_float64_exact_columns(
    frame: pl.DataFrame, dtypes_by_name: Mapping[str, Any]
) -> set[str]:
    """Return the names of the `FLOAT64_EXACT_DTYPES` columns whose first value is not missing."""
    names = [
        name for name, dtype in dtypes_by_name.items() if type(dtype) in dtypes.FLOAT64_EXACT_DTYPES
    ]
    first_values = np.array(frame[:, names].row(0) if names else (), np.float64)
    return set(compress(names, ~np.isnan(first_values)))


def _build_ordered_feature(name: str, values: pl.Series, dtype: pl.DataType) -> Feature:
    if dtypes.is_all_missing(values):
        return Feature(name, pl.Null())
    if dtypes.is_float_representable(values):
        return Feature(name, dtype)
    return Feature(
        name,
        dtype,
        exact_thresholds=np.unique(exact_encoding.to_half_ticks(values.drop_nulls(), dtype)),
    )


def compute_value_union(columns: Sequence[pl.Series]) -> pl.Series:
    frames = [compute_distinct_values([values])[0].to_frame() for values in columns]
    return compute_distinct_values([pl.concat(frames, how="vertical_relaxed").to_series()])[0]
