"""The data structures of a fitted model."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import polars as pl

from polars_bag.data.column_reader import ColumnReader
from polars_bag.data.feature_schema import Feature, compute_distinct_values
from polars_bag.data.profile import Profile, build_profile
from polars_bag.data.weights import get_weights_or_ones
from polars_bag.forest.error_model import ErrorModel
from polars_bag.forest.settings import Bagging
from polars_bag.kernels.prediction.decision_rule import DecisionRule
from polars_bag.kernels.prediction.leaf_responses import LeafIndex, LeafResponses
from polars_bag.kernels.prediction.packed_nodes import PackedNodes, pack_trees
from polars_bag.kernels.training.bags import BagSampler
from polars_bag.kernels.tree.layout import RankedTable, Trees
from polars_bag.kernels.tree.members import count_rounds
from polars_bag.runtime.checks import InputError
from polars_bag.runtime.types import Array
from polars_bag.tasks.base import ForestTask
from polars_bag.tasks.leaf_encodings import LeafEncoding, MeanLeaves
from polars_bag.tasks.response import Response

Value = TypeVar("Value")


class LazyValue(Generic[Value]):
    """A thread-safe value that is computed on first access. The value is not pickled."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._value: Value | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return LazyValue, ()

    def get_or_compute(self, compute: Callable[[], Value]) -> Value:
        if self._value is None:
            with self._lock:
                self._value = compute() if self._value is None else self._value
        return self._value


@dataclass(frozen=True, eq=False)
class TrainingData:
    """The training rows of one group, with rank-encoded feature values."""

    features: tuple[Feature, ...]  # for encoding; exact columns have a threshold for every value
    table: RankedTable
    targets: Array
    weights: Array | None
    exposures: Array | None
    clusters: Array | None
    row_indices: Array  # indices into the input frame
    excluded_row_indices: Array  # the group's rows with a missing response or zero weight
    n_input_rows: int  # the height of the input frame
    treatment_residuals: Array | None = None  # each row's treatment minus its propensity

    @property
    def is_honest(self) -> bool:
        """Whether a tree's leaves are filled from other rows than those that chose its splits."""
        return self.treatment_residuals is not None

    @property
    def auxiliary_values(self) -> Array | None:
        """What a task needs of each row besides its target: an exposure, or as in `Causal`."""
        if (residuals := self.treatment_residuals) is None:
            return self.exposures
        return np.column_stack([get_weights_or_ones(self.weights, len(residuals)), residuals])

    @property
    def loss_weights(self) -> Array | None:
        """The weight of each row's loss in out-of-bag metrics."""
        if (residuals := self.treatment_residuals) is None:
            return self.weights
        return np.asarray(get_weights_or_ones(self.weights, len(residuals)) * residuals**2)


class TreeRun(NamedTuple):
    """Consecutive trees whose bags came from one sampler. A merged forest has several."""

    sampler: BagSampler
    n_trees: int


class RunFingerprint(NamedTuple):
    """Identifies a `TreeRun` after its rows are dropped, without revealing feature values."""

    response_digest: str  # see `compute_response_digest`
    seed: int
    n_trees: int


class ConformityScores(NamedTuple):
    """Out-of-bag or held-out conformity scores, from which prediction intervals are computed.

    A score is a residual standardized by `error_model`, or the probability of the true class.
    """

    scores: Array  # sorted and equally weighted
    error_model: ErrorModel = ErrorModel(0.0)
    is_held_out: bool = False  # False for out-of-bag scores
    uses_prior: bool = False  # whether the probabilities in `scores` include `class_prior`
    is_nonnegative: bool = False  # whether all observed targets are >= 0


class Trial(NamedTuple):
    max_features: int
    min_leaf_size: int
    split_rule: str
    n_trees: int
    metric: str
    value: float | None
    chosen: bool


def build_trials_frame(trials: Sequence[Trial]) -> pl.DataFrame:
    dtypes = (pl.Int64, pl.Int64, pl.String, pl.Int64, pl.String, pl.Float64, pl.Boolean)
    return pl.DataFrame(trials, dict(zip(Trial._fields, dtypes, strict=True)), orient="row")


@dataclass(frozen=True, eq=False)
class TrainingState:
    """The training data of a forest, and the samplers that generated its bags."""

    training_data: TrainingData
    runs: tuple[TreeRun, ...]
    conformity_scores: LazyValue[ConformityScores] = field(default_factory=LazyValue, init=False)
    row_hashes: LazyValue[Array] = field(default_factory=LazyValue, init=False)  # sorted
    _profile: LazyValue[Profile] = field(default_factory=LazyValue, init=False)

    @property
    def profile(self) -> Profile:
        training_data = self.training_data
        return self._profile.get_or_compute(
            lambda: build_profile(
                training_data.table, training_data.features, training_data.weights
            )
        )


@dataclass(frozen=True, eq=False)
class CompactState:
    """The summary that replaces a `TrainingState` when the training rows are dropped."""

    runs: tuple[RunFingerprint, ...]
    leaf_responses: LeafResponses | None
    profile: Profile  # empty if loaded from file format version 1


@dataclass(frozen=True, eq=False)
class GroupForest:
    """The forest of one group. An ungrouped model has a single `GroupForest`."""

    task: ForestTask
    trees: Trees
    rule: DecisionRule
    total_weight: float
    source: TrainingState | CompactState
    conformity_scores: ConformityScores | None = None  # None if computed lazily, out of bag
    leaf_index: LazyValue[LeafIndex] = field(default_factory=LazyValue, init=False)  # for quantiles
    path_statistics: LazyValue[Any] = field(default_factory=LazyValue, init=False)  # for `explain`
    _packed_nodes: LazyValue[PackedNodes] = field(default_factory=LazyValue, init=False)

    @property
    def leaf_encoding(self) -> LeafEncoding:
        if self.trees.is_boosted:
            return MeanLeaves()
        return self.task.get_leaf_encoding(self.rule.n_classes)

    def with_rule(self, rule: DecisionRule) -> "GroupForest":
        """Return a copy with `rule` that shares the caches derived from the trees."""
        forest = replace(self, rule=rule)
        for cache_name in ("leaf_index", "path_statistics", "_packed_nodes"):
            object.__setattr__(forest, cache_name, getattr(self, cache_name))
        return forest

    def get_packed_nodes(self, category_counts: Array) -> PackedNodes:
        return self._packed_nodes.get_or_compute(
            lambda: pack_trees(self.trees, category_counts, self.leaf_encoding.has_means)
        )


@dataclass(frozen=True, eq=False)
class ModelState:
    features: tuple[Feature, ...]
    response: Response
    settings: Bagging
    seed: int | None  # None once merged
    keys: pl.DataFrame  # one row per group; no columns if ungrouped
    forests: tuple[GroupForest, ...]
    array_width: int | None  # None unless the training input was an array
    trials: tuple[Trial, ...] = ()  # empty unless tuned

    @property
    def n_trees(self) -> int:
        return self.settings.n_trees

    @property
    def n_rounds(self) -> int | None:
        return max(count_rounds(forest.trees.members) or 0 for forest in self.forests) or None

    @property
    def threshold(self) -> float | None:
        rule = self.forests[0].rule
        return rule.threshold if rule.has_threshold else None

    @property
    def has_training_data(self) -> bool:
        return isinstance(self.forests[0].source, TrainingState)

    @property
    def has_out_of_bag_weights(self) -> bool:
        """Whether `weights` or `class_prior` give the training rows non-uniform weights."""
        training_data = self.require_training_states("an out-of-bag call")[0].training_data
        return training_data.weights is not None or self.settings.class_prior is not None

    @cached_property
    def feature_names(self) -> list[str]:
        return [feature.name for feature in self.features if feature.derivation is None]

    @cached_property
    def input_column_indices(self) -> Array:
        """The input column index of each feature. A derived feature maps to its source column."""
        index_by_name = {name: j for j, name in enumerate(self.feature_names)}
        return np.array([index_by_name[feature.source_name] for feature in self.features])

    def append_derived_indices(self, column_indices: Sequence[int]) -> Array:
        """Return `column_indices`, followed by the indices of their derived features."""
        n_columns = len(self.feature_names)
        derived_indices = (
            np.flatnonzero(np.isin(self.input_column_indices[n_columns:], column_indices))
            if len(self.input_column_indices) > n_columns
            else np.arange(0)
        )
        return np.append(column_indices, n_columns + derived_indices)

    @cached_property
    def by(self) -> list[str]:
        return self.keys.columns

    @cached_property
    def input_names(self) -> list[str]:
        exposure = self.response.exposure
        exposure_names = [] if exposure is None else exposure.input_names
        return list(dict.fromkeys(self.feature_names + self.by + exposure_names))

    @cached_property
    def category_counts(self) -> Array:
        return np.array([feature.n_categories for feature in self.features])

    @cached_property
    def unknown_category_codes(self) -> Array:
        """The code of an unknown category for each feature; NaN for an ordered feature."""
        return np.where(self.category_counts > 0, self.category_counts + 1, np.nan)

    @cached_property
    def reader(self) -> ColumnReader:
        return ColumnReader(self.features)

    @cached_property
    def row_predictor(self) -> LazyValue[Any]:  # for `predict_row`
        return LazyValue()

    @cached_property
    def _key_reader(self) -> ColumnReader:
        key_columns = self.keys.get_columns()
        columns_with_categories = zip(
            key_columns, compute_distinct_values(key_columns), strict=True
        )
        return ColumnReader(
            [
                Feature(key_column.name, key_column.dtype, categories)
                for key_column, categories in columns_with_categories
            ]
        )

    def _encode_keys(self, keys: pl.DataFrame) -> list[tuple[float, ...]]:
        codes = np.nan_to_num(np.array(self._key_reader.read_frame(keys)))
        return [tuple(code) for code in codes.T.tolist()]

    @cached_property
    def _group_by_code(self) -> dict[tuple[float, ...], int]:
        return {code: group_index for group_index, code in enumerate(self._encode_keys(self.keys))}

    def take_keys(self, group_indices: Sequence[int] | Array) -> pl.DataFrame:
        """Return the keys of `group_indices`; a frame without columns if the model is ungrouped."""
        return self.keys[group_indices] if self.by else self.keys

    def find_group_indices(self, keys: pl.DataFrame) -> list[int | None]:
        """Return the group index of each row of `keys`, matched by value, or None if unknown."""
        return [self._group_by_code.get(code) for code in self._encode_keys(keys)]

    def require_deep_trees(self, operation_name: str, hint: str = "fit without `boost`") -> None:
        if self.settings.boost:
            raise InputError(
                f"{operation_name} requires the leaves of a forest's deep trees, but the model was "
                f"fitted with `boost=True`; {hint}"
            )

    def require_training_states(self, operation_name: str) -> list[TrainingState]:
        if not self.has_training_data:
            raise InputError(
                f"{operation_name} requires the training rows, but the model does not store them: "
                "it was compacted, pickled, merged from different training sets, or saved without "
                "`training_data=True`. Use the original fitted model, or score held-out rows"
            )
        return [
            forest.source for forest in self.forests if isinstance(forest.source, TrainingState)
        ]
