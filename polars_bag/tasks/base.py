"""The `ForestTask` interface, which encapsulates all task-specific behavior of a forest."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import polars as pl

from polars_bag.kernels.criteria.interface import Criterion
from polars_bag.kernels.prediction.decision_rule import Calibration, DecisionRule
from polars_bag.kernels.prediction.scoring import compute_outputs
from polars_bag.runtime.types import Array
from polars_bag.tasks.leaf_encodings import LeafEncoding
from polars_bag.tasks.objectives import Objective

TaskName = Literal["classification", "regression", "poisson", "survival", "causal"]
IntervalKind = Literal["bounds", "set", "effect", "none"]  # only the first two are conformal
PredictionType = Literal[
    "numbers", "labels", "scores", "probabilities", "durations", "curves", "effects"
]


@dataclass(frozen=True)
class ForestTask(ABC):
    """An immutable strategy. A *target* is an encoded response, and a *raw score* the trees' mean.

    Raw scores have the shape (n_rows, n_outputs), with one output per class, one per element of a
    vector leaf, or a single one.
    """

    name: ClassVar[TaskName]
    # The public options and calls that only some tasks accept.
    capabilities: ClassVar[frozenset[str]]
    # The public options and calls that most tasks accept, but this one does not.
    unsupported: ClassVar[frozenset[str]] = frozenset()
    indicator_argument: ClassVar[str | None] = None  # the binary argument that the task requires
    interval_kind: ClassVar[IntervalKind]
    is_stratified: ClassVar[bool]  # whether folds, samples and data checks stratify by target
    links: ClassVar[tuple[int, ...]]  # the links that `build_objective` can return
    default_tree_count: ClassVar[int | None] = None  # if it differs from that of `Bagging`
    min_raw_score: ClassVar[float]
    normalizes_scores: ClassVar[bool]  # whether a row's outputs are rescaled to sum to 1
    # False if recalibrating on held-out rows would invalidate their conformal coverage guarantee.
    recalibrates_on_held_out_rows: ClassVar[bool]

    # The prediction types available to metrics. A custom `Metric` receives the first by default.
    prediction_types: ClassVar[tuple[PredictionType, ...]]
    default_loss: ClassVar[str]  # the default loss of `error`
    default_metric: ClassVar[str]  # the default metric of the bootstrap
    evaluation_metrics: ClassVar[tuple[str, ...]]
    tuning_metric: ClassVar[str]
    importance_metric: ClassVar[str]

    @abstractmethod
    def infer_classes(
        self, description: str, values: pl.Series, is_task_explicit: bool, is_validated: bool
    ) -> pl.Series | None:
        """Validate the response `values`, and return their classes if the task has any."""

    @abstractmethod
    def get_placeholder_classes(self, dtype: pl.DataType) -> pl.Series | None:
        """Return the classes for an empty response of `dtype`, to determine the output dtype."""

    @abstractmethod
    def merge_classes(self, classes_by_model: Sequence[Any]) -> pl.Series | None:
        """Return the classes of a merged model, from each model's `infer_classes` result."""

    @abstractmethod
    def encode_targets(self, description: str, values: Array) -> Array:
        """Return the targets for `values`, which are numbers or 1-based class codes."""

    def encode_predictions(self, description: str, values: Array) -> Array:
        return self.encode_targets(description, values)

    def attach_indicators(self, targets: Array, indicators: Array) -> Array:
        """Return `targets` combined with the rows' `indicator_argument`, which is 0, 1 or NaN."""
        return targets

    def fit_parameters(self, targets: Array, weights: Array | None) -> "ForestTask":
        """Return the task with the parameters that all forests of the training rows share."""
        return self

    def serialize_parameters(self) -> dict[str, Any]:
        return {}

    def deserialize_parameters(self, entry: Mapping[str, Any]) -> "ForestTask":
        """Return the task with the parameters in `entry`. Raises `ValueError` if invalid."""
        return self

    def count_outputs(self, n_classes: int) -> int:
        return n_classes or 1

    def count_probabilities(self, n_classes: int) -> int:
        """Return the number of probabilities per row that metrics receive."""
        return n_classes

    def compute_probabilities(self, outputs: Array) -> Array:
        """Return the probabilities that metrics receive for calibrated `outputs`."""
        return outputs

    def compute_outputs(self, rule: DecisionRule, raw_scores: Array) -> tuple[Array, Array]:
        """Return the predictions and probabilities that `rule` produces from `raw_scores`."""
        return compute_outputs(rule, raw_scores)

    @abstractmethod
    def are_valid_targets(self, targets: Array, n_classes: int) -> bool:
        """Return whether `targets`, loaded from a model file, are valid training targets."""

    def get_strata(self, targets: Array) -> Array | None:
        """Return each row's stratum index, or None if the task is not stratified."""
        return targets.astype(int) if self.is_stratified else None

    @abstractmethod
    def build_criterion(
        self, targets: Array, auxiliary_values: Array | None, n_classes: int
    ) -> Criterion:
        """Return the split criterion. See `TrainingData.auxiliary_values`."""

    @abstractmethod
    def build_objective(
        self,
        targets: Array,
        weights: Array,
        exposures: Array | None,
        n_classes: int,
        member_index: int,
    ) -> Objective:
        """Return the objective of a boosted member, whose out-of-bag `weights` are 0."""

    @abstractmethod
    def get_leaf_encoding(self, n_classes: int) -> LeafEncoding: ...

    @abstractmethod
    def get_default_max_features(self, n_features: int) -> int: ...

    @abstractmethod
    def get_default_leaf_size(self, targets: Array) -> int: ...

    @abstractmethod
    def get_leaf_size_grid(self, targets: Array) -> tuple[int, ...]:
        """Return the increasing values of `min_leaf_size` to tune over, including the default."""

    @abstractmethod
    def compute_baseline(
        self, targets: Array, weights: Array | None, auxiliary_values: Array | None, n_classes: int
    ) -> Array:
        """Return the raw score of a model without features."""

    @abstractmethod
    def select_outputs(self, predictions: Array, probabilities: Array) -> Array:
        """Return the calibrated counterpart of the raw scores."""

    @abstractmethod
    def decide_predictions(self, rule: DecisionRule, outputs: Array) -> Array:
        """Return the predictions for calibrated `outputs`."""

    @abstractmethod
    def fit_calibration(
        self,
        targets: Array,
        raw_scores: Array,
        weights: Array,
        baseline: Array,
        *,
        is_approximate: bool = False,
        has_biases: bool = True,
    ) -> Calibration:
        """Fit a calibration, which is inactive unless it significantly reduces the squared loss.

        `is_approximate`, for comparing hyperparameters, may use fewer rows and iterations.
        """

    @abstractmethod
    def is_valid_rule(self, rule: DecisionRule) -> bool:
        """Return whether the finite values of a `rule` from a model file are in range."""
