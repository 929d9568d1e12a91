"""Encoding of one row of Python values without polars, for the common types.

Each function equals `ColumnReader` on a one-row frame, or raises `FrameRequiredError`.
"""

import datetime
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from polars_bag.data import calendar, dtypes
from polars_bag.data.feature_schema import Feature

ValueEncoder = Callable[[Any], float]

_NUMBER_TYPES = frozenset([float, int, np.float64, np.float32, np.int64, np.int32])
_EPOCH = datetime.datetime(1970, 1, 1)
_MICROSECOND = datetime.timedelta(microseconds=1)


class FrameRequiredError(Exception):
    """A value needs the conversions, errors or warnings of `ColumnReader`."""


def encode_number(value: Any) -> Any:
    if type(value) in _NUMBER_TYPES:
        return value
    return _encode_null(value)


def _encode_null(value: Any) -> float:
    if value is None:
        return math.nan
    raise FrameRequiredError


def _encode_boolean(value: Any) -> float:
    return value if type(value) is bool else _encode_null(value)


def _encode_timestamp(value: Any) -> float:
    """Return a date or a naive datetime as microseconds since 1970."""
    if type(value) is datetime.date:
        return (value.toordinal() - _EPOCH.toordinal()) * calendar.MICROSECONDS_PER_DAY
    if type(value) is datetime.datetime and value.tzinfo is None:
        return (value - _EPOCH) // _MICROSECOND
    return _encode_null(value)


def _make_calendar_encoder(kind: str) -> ValueEncoder:
    def encode_component(value: Any) -> float:
        if value is None:
            return math.nan
        microseconds: Any = np.int64(_encode_timestamp(value))
        return float(calendar.extract_calendar_component(microseconds, kind))

    return encode_component


def _make_category_encoder(categories: pl.Series) -> ValueEncoder:
    labels = categories.to_list()
    label_type = type(labels[0])
    codes = dict(zip(labels, range(1, len(labels) + 1), strict=True))

    def encode_category(value: Any) -> float:
        return (type(value) is label_type and codes.get(value)) or _encode_null(value)

    return encode_category


def _make_encoder(feature: Feature) -> ValueEncoder:
    dtype = feature.dtype
    if isinstance(feature.derivation, calendar.CalendarComponent):
        is_naive = feature.derivation.time_zone is None
        return _make_calendar_encoder(feature.derivation.kind) if is_naive else _encode_null
    if feature.derivation is not None or feature.exact_thresholds is not None:
        return _encode_null
    if feature.categories is not None:
        is_supported = feature.n_categories and (feature.is_string or dtype.is_integer())
        return _make_category_encoder(feature.categories) if is_supported else _encode_null
    if dtype.is_numeric():
        return encode_number
    if dtypes.is_timestamp(dtype) and getattr(dtype, "time_zone", None) is None:
        return _encode_timestamp
    return _encode_boolean if dtype == pl.Boolean else _encode_null


class RowEncoder:
    def __init__(self, features: Sequence[Feature]) -> None:
        self._encoders = [(feature.source_name, _make_encoder(feature)) for feature in features]

    def encode_row(self, row: Mapping[str, Any]) -> list[float]:
        return [encode(row[name]) for name, encode in self._encoders]
