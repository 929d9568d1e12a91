"""The log-rank criterion for right-censored times. A leaf stores its sample count per cell.

With H as the node's Nelson-Aalen cumulative hazard at a row's time, the row's score is its event
flag minus H, and its information is H (Sverdrup, Yang and LeBlanc, 2025). The only count is that of
the samples.
"""

from typing import NamedTuple

import numpy as np

from polars_bag.kernels.compiler.decorators import inline_kernel, to_int64
from polars_bag.kernels.criteria import score_search
from polars_bag.kernels.criteria.interface import BufferSizes, NodeRows, NodeSummary, ThresholdRange
from polars_bag.kernels.criteria.score_search import ScoreBuffers, ScoreNode
from polars_bag.kernels.tree.layout import Tree
from polars_bag.kernels.tree.leaves import encode_impure_leaf, write_vector_entry
from polars_bag.runtime.memory import allocate_scratch
from polars_bag.runtime.types import Array

# A child has this many samples per cell of its node. Each count in a leaf then summarizes several
# rows, as a leaf mean does. A `min_leaf_size` below the square of this value lowers it.
_SAMPLES_PER_CELL = 3


class LogRankSplitter(NamedTuple):
    time_keys: Array  # per row of the table: twice its time rank, plus 1 for an event
    cells: Array  # per row of the table
    hazards: Array  # per row of the node, quantized
    cell_counts: Array  # all zeros between uses
    buffers: ScoreBuffers

    def compute_node_statistics(
        self, node_rows: NodeRows, summary: NodeSummary, min_leaf_size: int
    ) -> ScoreNode:
        node_keys = self.buffers.bins
        rows = self.buffers.rows
        event_count, cell_count = _gather_keys(self, node_rows, summary.n_rows, node_keys)
        samples_per_cell = min(min_leaf_size // _SAMPLES_PER_CELL, _SAMPLES_PER_CELL)
        min_child_size = to_int64(max(min_leaf_size, samples_per_cell * cell_count))
        if summary.weight < 2 * min_child_size:
            return score_search.build_unsplittable_node()
        scale = to_int64(score_search.QUANTIZED_TOTAL / (2 * event_count))
        _accumulate_hazards(node_keys, node_rows, summary, scale, self.hazards)
        hazard = to_int64(0)
        next_rank = -1
        for offset in range(summary.n_rows):
            i = np.uint64(summary.n_rows - 1 - offset)
            # Rows with equal times share the hazard of the last of them.
            hazard = hazard if node_keys[i] >> 1 == next_rank else to_int64(self.hazards[i])
            next_rank = node_keys[i] >> 1
            sample_count = to_int64(node_rows.sample_counts[i])
            score = (node_keys[i] & 1) * scale - hazard
            rows.moments[i] = sample_count * score_search.pack_integers(score, hazard)
            rows.counts[i] = sample_count
        return score_search.summarize_rows(rows, summary.n_rows, min_child_size)

    def find_best_threshold(
        self, node: ScoreNode, ranks: Array, threshold_range: ThresholdRange
    ) -> tuple[float, int]:
        return score_search.find_best_threshold(self.buffers, node, ranks, threshold_range)

    def find_best_subset(
        self, node: ScoreNode, ranks: Array, min_rank: int, max_rank: int, category_order: Array
    ) -> tuple[float, int, int]:
        return score_search.find_best_subset(self.buffers, node, ranks, max_rank, category_order)

    def write_leaf(
        self, tree: Tree, node_index: int, node_rows: NodeRows, summary: NodeSummary, n_votes: int
    ) -> int:
        first_cell = len(self.cell_counts)
        last_cell = 0
        for i in range(summary.n_rows):
            cell = to_int64(self.cells[node_rows.indices[i]])
            self.cell_counts[cell] += node_rows.sample_counts[i]
            first_cell = min(first_cell, cell)
            last_cell = max(last_cell, cell)
        vote_offset = n_votes
        # In cell order, since the rows' order would reveal the order of the times within a bin.
        for cell in range(first_cell, last_cell + 1):
            write_vector_entry(tree.votes[n_votes], cell, self.cell_counts[cell])
            n_votes += self.cell_counts[cell] > 0
            self.cell_counts[cell] = 0
        tree.nodes[node_index].payload = encode_impure_leaf(vote_offset, n_votes)
        return n_votes

    def finalize_leaves(self, nodes: Array) -> None:
        pass

    def get_leaf_weight(self, tree: Tree, node_index: int) -> float:
        return float(tree.sizes[node_index])


class LogRankCriterion(NamedTuple):
    targets: Array  # the time rank of an event, or 0 if censored: a node without events is pure
    row_order: Array  # by time
    time_keys: Array
    cells: Array
    max_leaf_votes: int

    def allocate_splitter(self, buffer_sizes: BufferSizes) -> LogRankSplitter:
        return LogRankSplitter(
            time_keys=self.time_keys,
            cells=self.cells,
            hazards=allocate_scratch(buffer_sizes.n_rows, dtype=np.int64),
            cell_counts=np.zeros(self.max_leaf_votes, np.int64),
            buffers=score_search.allocate_score_buffers(buffer_sizes),
        )


def build_criterion(times: Array, is_event: Array, cells: Array, n_cells: int) -> LogRankCriterion:
    """Return the criterion. Leaves count the rows by `cells`, which are below `n_cells` < 64."""
    time_ranks = np.unique(times, return_inverse=True)[1] + 1
    return LogRankCriterion(
        np.where(is_event, time_ranks, 0.0),
        np.argsort(time_ranks, kind="stable").astype(np.uint32),
        (2 * time_ranks + is_event).astype(np.int32),
        cells.astype(np.uint8),
        n_cells,
    )


@inline_kernel
def _gather_keys(
    splitter: LogRankSplitter, node_rows: NodeRows, n_rows: int, node_keys: Array
) -> tuple[int, int]:
    """Write each row's time key; return the node's numbers of events and of distinct cells."""
    event_count = cell_mask = cell_count = to_int64(0)
    for i in range(n_rows):
        row = node_rows.indices[i]
        node_keys[i] = splitter.time_keys[row]
        event_count += node_rows.sample_counts[i] * (node_keys[i] & 1)
        cell_mask |= to_int64(1) << splitter.cells[row]
    while cell_mask:
        cell_mask &= cell_mask - 1
        cell_count += 1
    return event_count, cell_count


@inline_kernel
def _accumulate_hazards(
    node_keys: Array, node_rows: NodeRows, summary: NodeSummary, scale: int, hazards: Array
) -> None:
    """Write the cumulative hazard up to each row, times `scale`."""
    remaining_count = at_risk_count = to_int64(summary.weight)
    hazard = 0.0
    previous_rank = -1
    for i in range(summary.n_rows):
        at_risk_count = at_risk_count if node_keys[i] >> 1 == previous_rank else remaining_count
        previous_rank = node_keys[i] >> 1
        # A mask, since a product with the flag compiles to an unpredictable branch.
        hazard += (node_rows.sample_counts[i] & -(node_keys[i] & 1)) / at_risk_count
        hazards[i] = to_int64(hazard * scale + 0.5)
        remaining_count -= node_rows.sample_counts[i]
