"""Buffer allocation for `grow_trees`. A buffer's capacity is doubled when it is full."""

from typing import Any

import numpy as np

from polars_bag.kernels.compiler.simd import SIMD_WIDTH
from polars_bag.kernels.criteria.interface import BufferSizes, NodeRows
from polars_bag.kernels.training.bags import BagSampler, allocate_bag
from polars_bag.kernels.training.monotone import allocate_ordered_leaves
from polars_bag.kernels.training.splits import SplitBuffers
from polars_bag.kernels.training.tree import (
    NODE_BUFFER,
    PENDING_NODE,
    SET_BUFFER,
    STACK_BUFFER,
    VOTE_BUFFER,
    GrowBuffers,
    TreeGrowerConfig,
)
from polars_bag.kernels.tree.layout import NODE, VOTE, Trees
from polars_bag.runtime.memory import allocate_scratch, allocate_zeros
from polars_bag.runtime.types import Array

_PADDING = 4 * SIMD_WIDTH
_INITIAL_STACK_CAPACITY = 64
_ROWS_PER_NODE = 3  # estimated training rows per node, for the initial node capacity


def allocate_grow_buffers(config: TreeGrowerConfig, sampler: BagSampler) -> GrowBuffers:
    columns = config.table.columns
    n_rows = len(sampler.rows) + _PADDING
    n_values = int(columns["n_values"].max()) + _PADDING
    n_categories = int(columns["n_values"][columns["n_categories"] > 0].max(initial=0)) + _PADDING
    split_buffers = SplitBuffers(
        columns=np.empty(len(config.column_order), np.uint32),
        constant_end_offsets=np.empty(len(columns), np.int64),
        ranks=allocate_scratch(2, n_rows, dtype=np.int32),
        category_order=np.empty((2, n_categories), np.uint32),
        sorted_indices=np.empty(n_categories, np.int32),
    )
    return GrowBuffers(
        bag=allocate_bag(sampler, config.table.n_rows),
        rows=NodeRows(
            *(
                allocate_zeros(2 * n_rows, dtype).reshape(2, -1)
                for dtype in (np.uint32, np.int32, np.float64)
            )
        ),
        node_stack=np.empty(_INITIAL_STACK_CAPACITY, PENDING_NODE),
        progress=np.zeros(2, np.int64),
        split_buffers=split_buffers,
        splitter=config.criterion.allocate_splitter(BufferSizes(n_rows, n_values, n_categories)),
        ordered_leaves=allocate_ordered_leaves(n_rows if config.is_constrained else 0),
    )


def allocate_trees(config: TreeGrowerConfig, sampler: BagSampler, n_trees: int) -> Trees:
    n_nodes = n_trees * (len(sampler.rows) // _ROWS_PER_NODE + 3)
    return Trees(
        nodes=allocate_zeros(n_nodes, NODE),
        sizes=allocate_zeros(n_nodes, np.uint32),
        sets=allocate_zeros(n_nodes // 2 + config.max_set_words, np.uint32),
        votes=allocate_zeros(n_nodes // 8 + config.criterion.max_leaf_votes, VOTE),
        starts=np.zeros((n_trees + 1, 3), np.int64),
    )


def resize_buffer(buffer_id: int, buffers: GrowBuffers, out: Trees) -> tuple[GrowBuffers, Trees]:
    if buffer_id == STACK_BUFFER:
        return buffers._replace(node_stack=_double_capacity(buffers.node_stack)), out
    field_names = {NODE_BUFFER: ("nodes", "sizes"), SET_BUFFER: ("sets",), VOTE_BUFFER: ("votes",)}[
        buffer_id
    ]
    arrays: dict[str, Any] = {name: _double_capacity(getattr(out, name)) for name in field_names}
    return buffers, out._replace(**arrays)


def _double_capacity(array: Array) -> Array:
    resized_array = allocate_zeros(2 * len(array), array.dtype)
    # Copy bytes, because NumPy copies structured arrays field by field.
    resized_array.view(np.uint8)[: array.nbytes] = array.view(np.uint8)
    return resized_array
