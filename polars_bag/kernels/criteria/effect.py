"""The criterion of a causal forest (Athey, Tibshirani and Wager, 2019).

With W and Y centered on the node's means and τ = cov(W, Y) / var(W), a row's score is W (Y - τ W),
and its information is its weight. The counts are those of the treated and of the control rows.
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

N_MOMENTS = 5  # the weighted means of 1, W, Y, WY and WW
# A child has at least this fraction of each arm. Otherwise, splits on noise peel off a few rows.
_MIN_CHILD_FRACTION = 0.05
_MIN_DENOMINATOR = 1e-200


class EffectSplitter(NamedTuple):
    observations: Array  # per row of the table: its weight, and the residuals W and Y
    scores: Array  # per row of the node
    buffers: ScoreBuffers

    def compute_node_statistics(
        self, node_rows: NodeRows, summary: NodeSummary, min_leaf_size: int
    ) -> ScoreNode:
        rows = self.buffers.rows
        total_weight, mean_w, mean_y, effect = _fit_effect(
            self.observations, node_rows, summary.n_rows
        )
        absolute_sum = _MIN_DENOMINATOR
        treated_count = to_int64(0)
        for i in range(summary.n_rows):
            weight, w, y = _get_observation(self.observations, node_rows, i)
            self.scores[i] = weight * (w - mean_w) * (y - mean_y - effect * (w - mean_w))
            absolute_sum += abs(self.scores[i])
            row_count = to_int64(node_rows.sample_counts[i])
            rows.counts[i] = score_search.pack_integers(row_count * (w > 0), row_count * (w < 0))
            treated_count += row_count * (w > 0)
        score_scale = score_search.QUANTIZED_TOTAL / absolute_sum
        weight_scale = score_search.QUANTIZED_TOTAL / total_weight
        for i in range(summary.n_rows):
            weight = _get_observation(self.observations, node_rows, i)[0]
            rows.moments[i] = score_search.pack_moments(
                self.scores[i] * score_scale, weight * weight_scale
            )
        min_counts = score_search.pack_integers(
            max(min_leaf_size, int(_MIN_CHILD_FRACTION * treated_count)),
            max(min_leaf_size, int(_MIN_CHILD_FRACTION * (summary.weight - treated_count))),
        )
        return score_search.summarize_rows(rows, summary.n_rows, min_counts)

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
        """Write zero moments. The trainer fills them from rows that did not choose the splits."""
        for j in range(N_MOMENTS):
            write_vector_entry(tree.votes[n_votes + j], j, np.float64(0))
        tree.nodes[node_index].payload = encode_impure_leaf(n_votes, n_votes + N_MOMENTS)
        return n_votes + N_MOMENTS

    def finalize_leaves(self, nodes: Array) -> None:
        pass

    def get_leaf_weight(self, tree: Tree, node_index: int) -> float:
        return float(tree.sizes[node_index])


class EffectCriterion(NamedTuple):
    targets: Array
    row_order: Array
    observations: Array
    max_leaf_votes: int = N_MOMENTS

    def allocate_splitter(self, buffer_sizes: BufferSizes) -> EffectSplitter:
        return EffectSplitter(
            self.observations,
            allocate_scratch(buffer_sizes.n_rows, dtype=np.float64),
            score_search.allocate_score_buffers(buffer_sizes),
        )


def build_criterion(targets: Array, observations: Array) -> EffectCriterion:
    return EffectCriterion(targets, np.arange(len(targets), dtype=np.uint32), observations)


@inline_kernel
def _get_observation(
    observations: Array, node_rows: NodeRows, i: int
) -> tuple[float, float, float]:
    row = node_rows.indices[i]
    weight = observations[row, 0] * node_rows.sample_counts[i]
    return weight, observations[row, 1], observations[row, 2]


@inline_kernel
def _fit_effect(
    observations: Array, node_rows: NodeRows, n_rows: int
) -> tuple[float, float, float, float]:
    """Return the node's total weight, its means of W and Y, and the slope of Y on W."""
    total_weight = _MIN_DENOMINATOR
    sum_w = sum_y = sum_wy = sum_ww = 0.0
    for i in range(n_rows):
        weight, w, y = _get_observation(observations, node_rows, i)
        total_weight += weight
        sum_w += weight * w
        sum_y += weight * y
        sum_wy += weight * w * y
        sum_ww += weight * w * w
    mean_w = sum_w / total_weight
    squared_deviations = sum_ww - mean_w * sum_w
    effect = (sum_wy - mean_w * sum_y) / squared_deviations if squared_deviations > 0 else 0.0
    return total_weight, mean_w, sum_y / total_weight, effect
