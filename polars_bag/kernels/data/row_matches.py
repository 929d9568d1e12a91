"""Grouping of equal rows, and the number of matches that a row is expected to have by chance.

The estimates process one column per call. Its `codes` and `occurrence_counts` have an element per
distinct row, and `value_counts` is scratch memory with an element per code.
"""

import numpy as np

from polars_bag.kernels.compiler.decorators import inline_kernel, kernel
from polars_bag.kernels.numerics.random import mix_bits
from polars_bag.runtime.types import Array


@kernel
def find_first_matches(keys: Array, buckets: Array, first_indices: Array) -> None:
    """Write the index of the first occurrence of each of the uint64 `keys` to `first_indices`.

    `buckets` is the hash table. Its length is a power of two above the number of `keys`.
    """
    mask = np.uint64(len(buckets) - 1)
    for bucket in range(len(buckets)):
        buckets[bucket] = len(keys)
    for i in range(len(keys)):
        bucket_index = mix_bits(keys[i]) & mask
        while buckets[bucket_index] < i and keys[buckets[bucket_index]] != keys[i]:
            bucket_index = (bucket_index + np.uint64(1)) & mask
        first_indices[i] = buckets[bucket_index] = min(buckets[bucket_index], i)


@inline_kernel
def _sum_by_code(codes: Array, counts: Array, out: Array) -> None:
    for code in range(len(out)):
        out[code] = 0
    for i in range(len(codes)):
        out[codes[i]] += counts[i]


@kernel
def scale_by_match_probability(
    codes: Array,
    occurrence_counts: Array,
    row_count: int,
    is_continuous: bool,
    value_counts: Array,
    out: Array,
) -> None:
    """Multiply `out` by the probability that another row has the same code."""
    tied_fraction = 1.0
    if is_continuous:
        # A continuous value's own repeats count only to the extent that distinct rows tie.
        for code in range(len(value_counts)):
            value_counts[code] = 0
        value_count = tied_value_count = 1
        for code in codes:
            value_counts[code] += 1
            value_count += value_counts[code] == 1
            tied_value_count += value_counts[code] == 2
        tied_fraction = tied_value_count / value_count
    _sum_by_code(codes, occurrence_counts, value_counts)
    for i in range(len(codes)):
        own_repeats = (occurrence_counts[i] - 1) * (1 - tied_fraction)
        out[i] *= (value_counts[codes[i]] - 1 - own_repeats) / (row_count - 1)


@kernel
def add_neighbor_matches(
    codes: Array,
    occurrence_counts: Array,
    row_count: int,
    first_neighbors: Array,
    neighborhood_sizes: Array,
    value_counts: Array,
    out: Array,
) -> None:
    """Add each row's neighbor count, times the odds that another row has its code, to `out`.

    Rows with equal `first_neighbors` differ in this column alone.
    """
    _sum_by_code(codes, occurrence_counts, value_counts)
    _sum_by_code(first_neighbors, occurrence_counts, neighborhood_sizes)
    for i in range(len(codes)):
        value_count = value_counts[codes[i]]
        odds = (value_count - occurrence_counts[i]) / max(row_count - value_count, 1)
        out[i] += (neighborhood_sizes[first_neighbors[i]] - occurrence_counts[i]) * odds
