"""The default `min_leaf_size` of tasks whose precision depends on the number of events."""

import math

_MIN_LEAF_COUNT = 4  # so that a table with few events can still be split


def compute_rows_per_leaf(row_count: int, event_count: float, events_per_leaf: int) -> int:
    """Return the number of rows that have `events_per_leaf` events on average."""
    event_count = max(event_count, events_per_leaf * _MIN_LEAF_COUNT)
    return math.ceil(row_count * events_per_leaf / event_count)
