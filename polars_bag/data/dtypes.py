"""Dtype compatibility, and conversion of ordered dtypes to floats."""

from fractions import Fraction
from typing import Any

import numpy as np
import polars as pl

from polars_bag.data.column_access import replace_missing_with_null
from polars_bag.runtime.checks import InputError
from polars_bag.runtime.types import Array

_MICROSECONDS_PER_UNIT = {"ms": Fraction(1000), "us": Fraction(1), "ns": Fraction(1, 1000)}
# Up to this magnitude, float64 represents the midpoint of any two integers.
_MAX_EXACT_MIDPOINT = 2**51
_MAX_EXACT_DIGITS = 15
# The dtypes whose values all convert to float64 without rounding.
FLOAT64_EXACT_DTYPES = frozenset(
    [
        pl.Float32,
        pl.Float64,
        pl.Boolean,
        pl.Int8,
        pl.Int16,
        pl.Int32,
        pl.UInt8,
        pl.UInt16,
        pl.UInt32,
    ]
)
STRING_DTYPES = frozenset([pl.String, pl.Categorical, pl.Enum])
NUMPY_DTYPES = frozenset(
    [
        pl.Float32,
        pl.Float64,
        pl.Int8,
        pl.Int16,
        pl.Int32,
        pl.Int64,
        pl.UInt8,
        pl.UInt16,
        pl.UInt32,
        pl.UInt64,
    ]
)


def is_string(dtype: Any) -> bool:
    return type(dtype) in STRING_DTYPES


def is_timestamp(dtype: Any) -> bool:
    return isinstance(dtype, pl.Date | pl.Datetime)


def get_dtype_family(dtype: Any) -> str | None:
    """Return the family of mutually comparable dtypes of `dtype`, or None if it is unsupported."""
    if dtype.is_numeric():
        return "number"
    if is_string(dtype):
        return "string"
    if is_timestamp(dtype):
        return "timestamp"
    if isinstance(dtype, pl.Boolean | pl.Duration | pl.Time | pl.Null):
        return type(dtype).__name__
    return None


def are_compatible(first_dtype: Any, second_dtype: Any) -> bool:
    # A naive timestamp could be in any time zone; only in UTC do both interpretations agree.
    time_zones = {getattr(dtype, "time_zone", None) for dtype in (first_dtype, second_dtype)} - {
        "UTC"
    }
    return get_dtype_family(first_dtype) == get_dtype_family(second_dtype) and not (
        None in time_zones and len(time_zones) > 1
    )


def is_all_missing(values: pl.Series) -> bool:
    dtype = values.dtype
    if dtype.is_float():
        return bool(np.isnan(values.to_numpy()).all())
    return (replace_missing_with_null(values) if is_string(dtype) else values).null_count() == len(
        values
    )


def build_dtype_error(description: str, actual_dtype: Any, training_dtype: Any) -> InputError:
    hint = f"cast it to {training_dtype}"
    if get_dtype_family(actual_dtype) == get_dtype_family(training_dtype):
        hint = "set or remove its time zone with `dt.replace_time_zone`"
    elif actual_dtype == pl.String and training_dtype == pl.Boolean:  # polars has no such cast
        hint = "convert it with a string comparison, or read the file with `null_values=`"
    elif actual_dtype == pl.String:
        hint += (
            ", or parse it when reading the file (`null_values`, `decimal_comma`, "
            "`try_parse_dates`)"
        )
    return InputError(
        f"{description} is {actual_dtype}, but the model was trained on {training_dtype}; {hint}"
    )


def get_tick_size(dtype: Any) -> Fraction:
    """Return the value of one physical unit of `dtype`; microseconds for dates and durations."""
    if isinstance(dtype, pl.Datetime | pl.Duration):
        return _MICROSECONDS_PER_UNIT[dtype.time_unit]
    if isinstance(dtype, pl.Decimal):
        return Fraction(1, 10**dtype.scale)
    return Fraction(86_400_000_000 if isinstance(dtype, pl.Date) else 1)


def is_float_representable(values: pl.Series) -> bool:
    """Return whether `values`, and the midpoints between them, remain distinct as float64."""
    dtype = values.dtype
    if (
        dtype.is_float()
        or type(dtype) in FLOAT64_EXACT_DTYPES
        or values.null_count() == len(values)
    ):
        return True
    if getattr(dtype, "time_unit", None) == "ns":
        return False
    ticks: Any = values if dtype.is_integer() else values.to_physical()
    max_magnitude = max(-ticks.min(), ticks.max())
    if isinstance(dtype, pl.Decimal):
        # Digits beyond float64 precision are not lost if they are all 0.
        n_excess_digits = len(str(max_magnitude)) - _MAX_EXACT_DIGITS
        return (
            n_excess_digits <= 0
            or not (ticks % pl.Series([10**n_excess_digits], dtype=pl.Int128)).abs().max()
        )
    tick_size = 1 if dtype.is_integer() else int(get_tick_size(dtype))
    return bool(max_magnitude * tick_size <= _MAX_EXACT_MIDPOINT)


def to_numeric_array(values: pl.Series, dtype: Any) -> Array:
    """Return ordered `values` as an array castable to float64, with NaN for missing values."""
    if type(dtype) in NUMPY_DTYPES or (type(dtype) is pl.Boolean and not values.has_nulls()):
        return values.to_numpy()
    if isinstance(dtype, pl.Date | pl.Datetime | pl.Duration):
        ticks = values.to_numpy().view(np.int64)
        tick_size = float(get_tick_size(dtype))
        if tick_size < 1:  # floor to half microseconds, since rounding up could cross a threshold
            ticks = ticks // 500
            tick_size = 0.5
        numbers: Array = ticks * tick_size
        if values.has_nulls():
            numbers[values.alias("times").is_null().to_numpy()] = np.nan
        return numbers
    return values.cast(pl.Float64).to_numpy()


def to_strings(values: pl.Series) -> list[Any]:
    values = values.alias("values")
    if values.dtype == pl.Duration:
        return values.dt.to_string("polars").to_list()
    return (
        values.dt.to_string("iso") if values.dtype.is_temporal() else values.cast(pl.String)
    ).to_list()
