"""The rarity of single values, in bits, which complements the path lengths of isolation trees.

A tree uses 256 rows and a few columns. It cannot distinguish a value 100 times too large from
its sample's maximum, or a category with 1 row in 100,000 from one with 1 in 300.
"""

from typing import NamedTuple

import numpy as np

from polars_bag.data.feature_schema import Feature
from polars_bag.runtime.types import Array

MAX_RARITY = 64.0
MAX_MAGNITUDE = 1e300  # larger values are clipped, so that their differences are finite
_TAIL_FRACTION = 0.05
_MAX_DISTANCE = 2.0**20  # in units of `ColumnRarity.scale`
_MIN_LOG_SCALE_RATIO = 1e-6  # replaces the ratio of a value <= 0 to the lower bound
_BITS_PER_DOUBLING = 2


class ColumnRarity(NamedTuple):
    """The training distribution of one column. A categorical column uses only `key_rarities`."""

    # Per category key; in an ordered column, for a value that is missing or outside the bounds.
    key_rarities: Array
    lower_bound: float = 0.0
    upper_bound: float = 0.0
    scale: float = 1.0  # the unit of distances from the bounds
    is_positive: bool = False  # if so, distances below `lower_bound` are measured on a log scale


def _compute_rarities(counts: Array, sort_keys: Array) -> Array:
    """Return each outcome's rarity, from the factor by which its tail is below `_TAIL_FRACTION`.

    The tail has all outcomes that are at most as frequent, so that no value is rare merely
    because its column has many values.
    """
    order = np.argsort(sort_keys)
    tail_counts = np.cumsum(counts[order])[
        np.searchsorted(sort_keys[order], sort_keys, "right") - 1
    ]
    ratios = _TAIL_FRACTION * (counts.sum() + 1) / (tail_counts + 1)
    return np.asarray(_BITS_PER_DOUBLING * np.log2(np.maximum(ratios, 1)))


def fit_column_rarity(feature: Feature, values: Array) -> ColumnRarity:
    if feature.n_categories:
        counts = np.bincount(_to_keys(values), minlength=feature.n_categories + 2)
        # The last key pools the rarest categories, so its count overstates the frequency of each.
        return ColumnRarity(_compute_rarities(counts, np.append(counts[:-1], 0)))
    sorted_values = np.sort(values.astype(np.float64, copy=False))
    sorted_values = sorted_values[: np.searchsorted(sorted_values, np.nan)]
    np.clip(sorted_values, -MAX_MAGNITUDE, MAX_MAGNITUDE, out=sorted_values)
    tail_count = int(_TAIL_FRACTION * len(sorted_values))
    lower_bound, upper_bound = sorted_values[[tail_count, -1 - tail_count]].tolist()
    counts = np.array([len(values) - len(sorted_values), len(sorted_values)])
    missing_rarity = _compute_rarities(counts, counts)[0]
    if lower_bound < upper_bound:
        is_positive = feature.dtype.is_numeric() and bool(sorted_values[0] > 0)
        key_rarities = np.array([missing_rarity, 0])
        scale = upper_bound - lower_bound
        return ColumnRarity(key_rarities, lower_bound, upper_bound, scale, is_positive)
    # In a nearly constant column, any other value is like a rare category.
    distances = np.abs(sorted_values[sorted_values != lower_bound] - lower_bound)
    counts = np.array([len(distances), len(sorted_values) - len(distances)])
    key_rarities = np.array([missing_rarity, _compute_rarities(counts, counts)[0]])
    scale = float(np.median(distances)) if len(distances) else MAX_MAGNITUDE
    return ColumnRarity(key_rarities, lower_bound, upper_bound, scale)


@np.errstate(over="ignore", divide="ignore")
def find_rare_values(feature: Feature, rarity: ColumnRarity, values: Array) -> tuple[Array, Array]:
    """Return the indices of the `values` that may be rare, and their rarities."""
    if feature.n_categories:
        rarities = rarity.key_rarities[_to_keys(values)]
        row_indices = np.flatnonzero(rarities)
        return row_indices, rarities[row_indices]
    key_rarities, lower_bound, upper_bound, scale, is_positive = rarity
    row_indices = np.flatnonzero(~((lower_bound <= values) & (values <= upper_bound)))
    values = np.clip(values[row_indices], -MAX_MAGNITUDE, MAX_MAGNITUDE)
    distances = np.maximum(lower_bound - values, values - upper_bound) / scale
    if is_positive:
        ratios = np.clip(values / lower_bound, _MIN_LOG_SCALE_RATIO, 1)
        distances = np.maximum(distances, -np.log(ratios) / np.log1p(scale / lower_bound))
    rarities = key_rarities[1] + _BITS_PER_DOUBLING * np.log2(
        1 + np.minimum(distances, _MAX_DISTANCE)
    )
    return row_indices, np.where(np.isnan(values), key_rarities[0], rarities)


def _to_keys(codes: Array) -> Array:
    return np.asarray(np.fmax(codes, 0).astype(np.intp))
