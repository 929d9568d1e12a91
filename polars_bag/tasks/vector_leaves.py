"""Leaves that store several numbers, from whose mean over the trees the prediction is computed."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from polars_bag.kernels.prediction.decision_rule import DecisionRule
from polars_bag.kernels.tree import leaves
from polars_bag.kernels.tree.layout import LEAF, Trees, encode_keys, get_tree_nodes
from polars_bag.runtime.types import Array
from polars_bag.tasks.leaf_encodings import LeafEncoding


@dataclass(frozen=True)
class VectorLeaves(LeafEncoding):
    """Each leaf stores a sparse vector of sums, which is divided by the leaf's size."""

    n_outputs: int
    is_nonnegative: bool
    # Maps a rule and raw scores of shape (rows, n_outputs) to predictions.
    decide_predictions: Callable[[DecisionRule, Array], Array]
    has_means = False
    has_vectors = True

    def validate_leaves(self, trees: Trees) -> None:
        entries, _ = leaves.decode_impure_leaves(trees)
        if len(leaves.decode_pure_classes(trees.nodes)[0]):
            raise ValueError("invalid leaf: each leaf must have at least one entry")
        if (entries["label"] >= self.n_outputs).any():
            raise ValueError(f"invalid leaf: an output index must be below {self.n_outputs}")
        values = leaves.get_vector_values(entries)
        if not np.isfinite(values).all() or (self.is_nonnegative and (values < 0).any()):
            raise ValueError("invalid leaf: a value is not finite, or is a negative count")

    def relabel_classes(self, nodes: Array, votes: Array, class_indices: Array) -> None:
        """Do nothing: vector leaves have no classes."""

    def has_nonnegative_values(self, trees: Trees) -> bool:
        return self.is_nonnegative

    def compute_node_means(self, trees: Trees, tree_index: int) -> Array:
        nodes, node_sizes = get_tree_nodes(trees, tree_index)
        sums = np.zeros((len(nodes), self.n_outputs))
        leaves.write_node_vectors(trees, tree_index, sums)
        return np.asarray(sums / node_sizes[:, None])

    def predict_nodes(self, trees: Trees, tree_index: int, rule: DecisionRule) -> Array:
        return self.decide_predictions(rule, self.compute_node_means(trees, tree_index))

    def compute_impurity_decreases(self, trees: Trees, tree_index: int) -> Array:
        raise NotImplementedError("tasks with vector leaves do not support impurity importance")

    def build_mean_trees(self, trees: Trees, rule: DecisionRule) -> Trees:
        """Return `trees` with mean leaves, each of which stores that leaf's own prediction."""
        predictions = np.concatenate(
            [self.predict_nodes(trees, tree_index, rule) for tree_index in range(trees.n_members)]
        )
        nodes = trees.nodes.copy()
        is_leaf = nodes["kind"] == LEAF
        nodes["payload"][is_leaf] = encode_keys(predictions[is_leaf])
        return trees._replace(nodes=nodes)
