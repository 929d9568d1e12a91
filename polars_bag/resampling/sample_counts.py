"""Random sample counts of bootstrap replicates, in batches of bounded memory."""

import numpy as np

from polars_bag.kernels.metrics.replicate_statistics import draw_replicates
from polars_bag.runtime.parallel import split_range
from polars_bag.runtime.types import Array

_MAX_COUNTS_PER_BATCH = 1 << 19


def compute_batch_ranges(n_replicates: int, n_rows: int) -> list[tuple[int, int]]:
    """Return (start, stop) replicate ranges that bound the memory of the sample counts."""
    return split_range(n_replicates, max(1, _MAX_COUNTS_PER_BATCH // max(n_rows, 1)))


def draw_unit_counts(stratum_starts: Array, seed: int, start: int, stop: int) -> Array:
    """Return each unit's sample count in the replicates from `start` to `stop`."""
    sample_counts = np.zeros((stop - start, int(stratum_starts.max(initial=0))), np.int32)
    draw_replicates(stratum_starts, np.uint64(seed), start, np.empty(1, np.uint64), sample_counts)
    return sample_counts
