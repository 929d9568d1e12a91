"""Features that are computed from a source column, and reported as that column.

A new type of derived feature requires a module, a `DERIVATION_TYPES` entry and an ONNX translation.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple, Protocol

import polars as pl

from polars_bag.data import calendar, dtypes
from polars_bag.runtime.types import Array


class Derivation(Protocol):
    """The definition of one derived feature. It is a named tuple of JSON scalars, saved as a list.

    Its first two fields are the source column's name and `kind`.
    """

    @property
    def source_name(self) -> str: ...

    @property
    def kind(self) -> str:
        """The key in `DERIVATION_TYPES`, and the value of `part` in `nodes()`."""

    @property
    def name(self) -> str:
        """The internal feature name, which is unique and not exposed to users."""

    @property
    def display_name(self) -> str: ...

    def validate(self) -> None:
        """Raise if the fields that were loaded from a file are invalid."""


class DerivationType(NamedTuple):
    """The operations shared by the derivations whose `kind` is in `kinds`."""

    kinds: Collection[str]
    build_derivation: Callable[..., Derivation]  # builds a derivation from its serialized fields
    accepts_dtype: Callable[[pl.DataType], bool]  # tests the source column's dtype
    # Returns the derivations that apply to a training column, given its name and values.
    find_derivations: Callable[[str, pl.Series], Sequence[Derivation]]
    # One call per source column, so that its derivations can share intermediate results.
    compute_arrays: Callable[[pl.Series, Sequence[Any]], list[Array]]


CALENDAR = DerivationType(
    kinds=tuple(calendar.PERIOD_DAYS),
    build_derivation=calendar.CalendarComponent,
    accepts_dtype=dtypes.is_timestamp,
    find_derivations=calendar.find_calendar_components,
    compute_arrays=calendar.read_calendar_components,
)
DERIVATION_TYPES = {
    kind: derivation_type for derivation_type in [CALENDAR] for kind in derivation_type.kinds
}


def compute_derived_arrays(
    derivations: Sequence[Derivation], get_column: Callable[[str], pl.Series]
) -> Iterator[Array]:
    """Yield the values of each of `derivations`, with NaN for missing values."""
    for (source_name, derivation_type), source_derivations in groupby(
        derivations, lambda derivation: (derivation.source_name, DERIVATION_TYPES[derivation.kind])
    ):
        source_column = get_column(source_name).alias("source")
        yield from derivation_type.compute_arrays(source_column, list(source_derivations))


def deserialize_derivation(
    fields: Sequence[Any], source_dtypes: Mapping[str, pl.DataType]
) -> Derivation:
    """Return the validated derivation with `fields`, whose source must be in `source_dtypes`."""
    source_name, kind, *_ = fields
    derivation_type = DERIVATION_TYPES.get(kind)
    if (
        derivation_type is None
        or source_name not in source_dtypes
        or not derivation_type.accepts_dtype(source_dtypes[source_name])
    ):
        raise ValueError(f"invalid derived features: kind {kind!r} of column {source_name!r}")
    derivation = derivation_type.build_derivation(*fields)
    derivation.validate()
    return derivation
