"""Collecting the class probabilities of blocks, in dense or sparse form, for metrics."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from polars_bag.forest.prediction.outputs import BlockResult, predict_block
from polars_bag.forest.prediction.row_blocks import read_block
from polars_bag.forest.prediction.row_sources import RowSource
from polars_bag.forest.prediction.tree_selection import TreeSelection
from polars_bag.kernels.prediction.rule_evaluation import write_sparse_class_scores
from polars_bag.metrics.sparse_probabilities import (
    MAX_DENSE_CLASSES,
    ProbabilityMatrix,
    SparseProbabilities,
)
from polars_bag.runtime.checks import validate_cell_count
from polars_bag.runtime.types import Array

_SPARSITY_SAMPLE_ROWS = 64
_FLOATS_PER_VOTE = 5  # a class index and an unnormalized probability, including temporary copies


class _SparseBlock(NamedTuple):
    group_index: int
    row_indices: Array
    csr_arrays: tuple[Array, Array, Array]  # (data, indices, indptr) of a CSR matrix
    zero_vote_scores: Array
    row_sums: Array


class ProbabilityStore:
    """Accepts blocks in any order, from any thread. Probabilities of unscored rows are invalid."""

    def __init__(self, n_rows: int, n_classes: int, floats_per_row: int) -> None:
        """Allocate the store, which is dense if the estimate `floats_per_row` is `n_classes`."""
        validate_cell_count(
            "the probabilities", n_rows * floats_per_row, "take a sample of the rows"
        )
        self._shape = (n_rows, n_classes)
        self.floats_per_row = floats_per_row
        self.is_dense = floats_per_row == n_classes
        self._dense_probabilities: Array = np.full((n_rows, n_classes * self.is_dense), np.nan)
        self._blocks: list[_SparseBlock] = []

    @classmethod
    def from_sources(
        cls, row_sources: Sequence[RowSource], n_rows: int, selection: TreeSelection, n_classes: int
    ) -> "ProbabilityStore":
        """Return a sparse store if `n_classes` is large and the first rows' votes are sparse.

        Otherwise return a dense store, which holds nothing if `n_classes` is 0.
        """
        if n_classes <= MAX_DENSE_CLASSES or not any(
            len(source.row_indices) for source in row_sources
        ):
            return cls(n_rows, n_classes, n_classes)
        largest_source = max(row_sources, key=lambda source: len(source.row_indices))
        block = read_block(
            largest_source,
            slice(0, min(len(largest_source.row_indices), _SPARSITY_SAMPLE_ROWS)),
            selection,
        )
        votes_per_row = (
            np.count_nonzero(predict_block(largest_source, block, False).accumulator.totals)
            // block.n_rows
        )
        return cls(n_rows, n_classes, min(_FLOATS_PER_VOTE * (int(votes_per_row) + 1), n_classes))

    def create_empty_copy(self) -> "ProbabilityStore":
        return ProbabilityStore(*self._shape, self.floats_per_row)

    @property
    def needs_probabilities(self) -> bool:
        """Whether `add_block` requires the block's probabilities in addition to its accumulator."""
        return self.is_dense and self.floats_per_row > 0

    def add_block(self, row_indices: Array, block_result: BlockResult) -> None:
        if self.is_dense:
            self._dense_probabilities[row_indices] = block_result.probabilities[
                :, : self.floats_per_row
            ]
            return
        row_offsets = np.append(
            0, np.count_nonzero(block_result.accumulator.totals, axis=1)
        ).cumsum(dtype=np.int32)
        class_indices = np.empty(row_offsets[-1], np.int32)
        unnormalized_probabilities = np.empty(row_offsets[-1])
        zero_vote_scores = np.empty(self._shape[1])
        row_sums = np.empty(len(row_indices))
        write_sparse_class_scores(
            block_result.accumulator,
            block_result.row_source.forest.rule,
            zero_vote_scores,
            class_indices,
            unnormalized_probabilities,
            row_sums,
        )
        csr_arrays = (unnormalized_probabilities, class_indices, row_offsets)
        self._blocks.append(
            _SparseBlock(
                block_result.row_source.group_index,
                row_indices,
                csr_arrays,
                zero_vote_scores,
                row_sums,
            )
        )

    def take_probabilities(self) -> ProbabilityMatrix:
        """Return the collected probabilities and release them from the store. Call only once."""
        if self.is_dense:
            probabilities = self._dense_probabilities
            self._dense_probabilities = np.empty(0)
            return probabilities
        from scipy.sparse import csr_array, vstack

        n_rows, n_classes = self._shape
        blocks = self._blocks
        self._blocks = []
        zero_vote_scores = np.zeros(
            (max((block.group_index for block in blocks), default=0) + 1, n_classes)
        )
        matrix_row_indices, group_indices = np.zeros((2, n_rows), np.intp)
        row_sums = np.full(n_rows, np.nan)
        # Matrix row 0 is an empty placeholder for the rows that are in no block.
        block_matrices, row_offset = [csr_array((1, n_classes))], 1
        for block in blocks:
            row_indices = block.row_indices
            zero_vote_scores[block.group_index] = block.zero_vote_scores
            group_indices[row_indices] = block.group_index
            row_sums[row_indices] = block.row_sums
            matrix_row_indices[row_indices] = row_offset + np.arange(len(row_indices))
            row_offset = row_offset + len(row_indices)
            block_matrices.append(csr_array(block.csr_arrays, (len(row_indices), n_classes)))
        return SparseProbabilities(
            vstack(block_matrices, "csr"),
            zero_vote_scores,
            matrix_row_indices,
            group_indices,
            row_sums,
        )
