"""Tree operations that depend on the leaf encoding: mean values or class votes."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from polars_bag.kernels.inspection.node_classes import compute_class_statistics
from polars_bag.kernels.inspection.tree_importance import write_node_means
from polars_bag.kernels.prediction.decision_rule import Calibration, DecisionRule
from polars_bag.kernels.prediction.scoring import compute_outputs
from polars_bag.kernels.tree import leaves
from polars_bag.kernels.tree.layout import LEAF, Trees, get_tree_nodes
from polars_bag.runtime.types import Array


class LeafEncoding(ABC):
    has_means: ClassVar[bool]  # whether leaves store means; passed to `pack_trees`
    has_vectors: ClassVar[bool] = False  # whether the task computes predictions from raw scores

    @abstractmethod
    def validate_leaves(self, trees: Trees) -> None:
        """Raise `ValueError` unless kernels can decode the leaves of structurally valid `trees`."""

    @abstractmethod
    def relabel_classes(self, nodes: Array, votes: Array, class_indices: Array) -> None:
        """Replace each class index k in `nodes` and `votes` with `class_indices[k]`, in place."""

    @abstractmethod
    def has_nonnegative_values(self, trees: Trees) -> bool:
        """Return whether all leaf values of `trees` are >= 0."""

    @abstractmethod
    def compute_node_means(self, trees: Trees, tree_index: int) -> Array:
        """Return each node's mean leaf value, with shape (nodes, outputs)."""

    @abstractmethod
    def predict_nodes(self, trees: Trees, tree_index: int, rule: DecisionRule) -> Array:
        """Return each node's uncalibrated prediction, as if the node were a leaf."""

    @abstractmethod
    def compute_impurity_decreases(self, trees: Trees, tree_index: int) -> Array:
        """Return each split's impurity decrease, times the fraction of the bag at its node."""


@dataclass(frozen=True)
class MeanLeaves(LeafEncoding):
    """Each leaf stores a mean response. The impurity is the variance."""

    has_means = True

    def validate_leaves(self, trees: Trees) -> None:
        if not (np.abs(leaves.decode_leaf_means(trees.nodes)) < leaves.MAX_LEAF_MEAN).all():
            raise ValueError(f"invalid leaf: a mean's magnitude must be < {leaves.MAX_LEAF_MEAN}")
        if len(trees.votes):
            raise ValueError(
                f"invalid class index: mean leaves must have no votes, got {len(trees.votes)}"
            )

    def relabel_classes(self, nodes: Array, votes: Array, class_indices: Array) -> None:
        """Do nothing: mean leaves have no classes."""

    def has_nonnegative_values(self, trees: Trees) -> bool:
        return bool((leaves.decode_leaf_means(trees.nodes) >= 0).all())

    def compute_node_means(self, trees: Trees, tree_index: int) -> Array:
        means = np.empty((len(get_tree_nodes(trees, tree_index)[0]), 1))
        write_node_means(trees, tree_index, 0, means)
        return means

    def predict_nodes(self, trees: Trees, tree_index: int, rule: DecisionRule) -> Array:
        return self.compute_node_means(trees, tree_index)[:, 0]

    def compute_impurity_decreases(self, trees: Trees, tree_index: int) -> Array:
        nodes, node_sizes = get_tree_nodes(trees, tree_index)
        parent_indices, left_indices, right_indices = _find_splits(nodes)
        means = self.compute_node_means(trees, tree_index)[:, 0]
        size_factors = (
            node_sizes[left_indices] / node_sizes[parent_indices] * node_sizes[right_indices]
        )
        with np.errstate(over="ignore"):
            impurity_decreases: Array = (
                size_factors / node_sizes[0] * (means[left_indices] - means[right_indices]) ** 2
            )
        return impurity_decreases


@dataclass(frozen=True)
class ClassVoteLeaves(LeafEncoding):
    """Each leaf stores its sample count per class. The impurity is the Gini impurity."""

    n_classes: int
    has_means = False

    def validate_leaves(self, trees: Trees) -> None:
        _, pure_classes = leaves.decode_pure_classes(trees.nodes)
        for labels in (pure_classes, trees.votes["label"]):
            if not ((labels >= 0) & (labels < self.n_classes)).all():
                raise ValueError(f"invalid class index: must be from 0 to {self.n_classes - 1}")
        votes, leaf_indices = leaves.decode_impure_leaves(trees)
        vote_totals = np.bincount(leaf_indices, votes["sample_count"])[leaf_indices]
        is_valid = vote_totals == trees.sizes[leaf_indices]
        if self.n_classes == 2:
            is_valid |= vote_totals == leaves.FIXED_POINT_VOTES
            is_valid &= np.bincount(leaf_indices)[leaf_indices] == 2
        if not is_valid.all():
            raise ValueError("invalid class probabilities: vote counts must sum to the leaf size")

    def relabel_classes(self, nodes: Array, votes: Array, class_indices: Array) -> None:
        leaf_indices, pure_classes = leaves.decode_pure_classes(nodes)
        leaves.write_pure_classes(nodes, leaf_indices, class_indices[pure_classes])
        votes["label"] = class_indices[votes["label"]]

    def has_nonnegative_values(self, trees: Trees) -> bool:
        return True

    def compute_node_means(self, trees: Trees, tree_index: int) -> Array:
        probabilities = np.empty((len(get_tree_nodes(trees, tree_index)[0]), self.n_classes))
        write_node_means(trees, tree_index, self.n_classes, probabilities)
        return probabilities

    def predict_nodes(self, trees: Trees, tree_index: int, rule: DecisionRule) -> Array:
        if not (len(rule.costs) or rule.has_threshold):  # avoids a (nodes, classes) array
            return compute_class_statistics(trees, tree_index, rule.class_factors).top_classes
        probabilities = self.compute_node_means(trees, tree_index)
        return compute_outputs(rule._replace(calibration=Calibration()), probabilities)[0]

    def compute_impurity_decreases(self, trees: Trees, tree_index: int) -> Array:
        nodes, node_sizes = get_tree_nodes(trees, tree_index)
        parent_indices, left_indices, right_indices = _find_splits(nodes)
        statistics = compute_class_statistics(trees, tree_index, np.ones(self.n_classes))
        purity = statistics.squared_count_sums / node_sizes
        impurity_decreases: Array = (
            np.maximum(purity[left_indices] + purity[right_indices] - purity[parent_indices], 0)
            / node_sizes[0]
        )
        return impurity_decreases


def _find_splits(nodes: Array) -> tuple[Array, Array, Array]:
    """Return the indices of one tree's split nodes, their left and their right children."""
    parent_indices = np.flatnonzero(nodes["kind"] != LEAF)
    left_indices = nodes["left"][parent_indices]
    return parent_indices, left_indices, left_indices + 1
