"""Classification: class labels, the Gini criterion, and class votes in each leaf."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from polars_bag.data.feature_schema import compute_distinct_values, compute_value_union
from polars_bag.diagnostics.string_parsing import (
    diagnose_unparsed_strings,
    is_missing_marker,
    warn_on_spelling_variants,
)
from polars_bag.kernels.criteria import gini
from polars_bag.kernels.criteria.interface import Criterion
from polars_bag.kernels.prediction.decision_rule import Calibration, DecisionRule
from polars_bag.kernels.prediction.scoring import compute_outputs
from polars_bag.kernels.tree.members import SOFTMAX_LINK
from polars_bag.runtime.checks import MAX_CLASSES, InputError, format_list
from polars_bag.runtime.messages import emit_warning
from polars_bag.runtime.types import Array
from polars_bag.tasks.base import ForestTask
from polars_bag.tasks.calibration import fit_probability_calibration
from polars_bag.tasks.leaf_encodings import ClassVoteLeaves, LeafEncoding
from polars_bag.tasks.objectives import Objective, build_softmax_objective

_MAX_UNIQUE_LABELS = 100


class Classification(ForestTask):
    name = "classification"
    capabilities = frozenset(
        {"class_prior", "cost", "label", "margin", "probabilities", "probability"}
    )
    interval_kind = "set"
    is_stratified = True
    links = (SOFTMAX_LINK,)
    min_raw_score = 0.0
    normalizes_scores = True
    recalibrates_on_held_out_rows = True

    prediction_types = ("labels", "scores", "probabilities")
    default_loss = "error_rate"
    default_metric = "accuracy"
    evaluation_metrics = ("accuracy", "brier", "roc_auc")
    tuning_metric = "brier"
    importance_metric = "roc_auc"

    def infer_classes(
        self, description: str, values: pl.Series, is_task_explicit: bool, is_validated: bool
    ) -> pl.Series:
        dtype = values.dtype
        classes = (
            dtype.categories if isinstance(dtype, pl.Enum) else compute_distinct_values([values])[0]
        )
        if not is_validated:
            _validate_classes(description, classes, values, is_task_explicit)
        return (classes if classes.dtype == dtype else classes.cast(dtype)).alias("class")

    def get_placeholder_classes(self, dtype: pl.DataType) -> pl.Series:
        return pl.Series(dtype=dtype)

    def merge_classes(self, classes_by_model: Sequence[Any]) -> pl.Series:
        dtypes = [classes.dtype for classes in classes_by_model]
        if all(isinstance(dtype, pl.Enum) for dtype in dtypes):
            class_names = list(
                dict.fromkeys(name for classes in classes_by_model for name in classes)
            )
            merged_classes = pl.Series(class_names, dtype=pl.Enum(class_names))
        else:
            merged_classes = compute_value_union(classes_by_model)
            if all(dtype == dtypes[0] for dtype in dtypes):
                merged_classes = merged_classes.cast(dtypes[0])
        if len(merged_classes) > MAX_CLASSES:
            raise InputError(
                f"cannot merge: {len(merged_classes):,} classes exceed the limit of {MAX_CLASSES:,}"
            )
        return merged_classes.alias("class")

    def encode_targets(self, description: str, values: Array) -> Array:
        return values - 1

    def are_valid_targets(self, targets: Array, n_classes: int) -> bool:
        return bool(np.isin(targets, np.arange(n_classes)).all())

    def build_criterion(
        self, targets: Array, auxiliary_values: Array | None, n_classes: int
    ) -> Criterion:
        return gini.build_criterion(targets, n_classes)

    def build_objective(
        self,
        targets: Array,
        weights: Array,
        exposures: Array | None,
        n_classes: int,
        member_index: int,
    ) -> Objective:
        return build_softmax_objective(targets, weights, n_classes)

    def get_leaf_encoding(self, n_classes: int) -> LeafEncoding:
        return ClassVoteLeaves(n_classes)

    def get_default_max_features(self, n_features: int) -> int:
        return math.ceil(math.sqrt(n_features))

    def get_default_leaf_size(self, targets: Array) -> int:
        return 1

    def get_leaf_size_grid(self, targets: Array) -> tuple[int, ...]:
        return 1, 3, 10, 30, 100

    def compute_baseline(
        self, targets: Array, weights: Array | None, auxiliary_values: Array | None, n_classes: int
    ) -> Array:
        weights = None if weights is None else weights / weights.max()
        class_weights = np.bincount(targets.astype(np.intp), weights, n_classes)
        return class_weights / float(class_weights.sum())

    def select_outputs(self, predictions: Array, probabilities: Array) -> Array:
        return probabilities

    def decide_predictions(self, rule: DecisionRule, outputs: Array) -> Array:
        """Return the predicted classes of `outputs`, using only `rule`'s costs or threshold."""
        rule = rule._replace(calibration=Calibration(), class_factors=np.ones(rule.n_classes))
        return compute_outputs(rule, outputs)[0]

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
        return fit_probability_calibration(
            targets.astype(np.intp), raw_scores, weights, baseline > 0, is_approximate, has_biases
        )

    def is_valid_rule(self, rule: DecisionRule) -> bool:
        calibration = rule.calibration
        is_valid_calibration = not calibration.is_active or (
            0 < calibration.power <= 10
            and 1e-9 < calibration.floor <= 1
            and calibration.biases.min() >= 0
            and 1e-100 < calibration.biases.max() < 1e100
        )
        are_probabilities = all(
            values.min() >= 0 and abs(values.sum() - 1) < 1e-9
            for values in (rule.baseline, rule.default_probabilities)
        )
        is_class = rule.default_prediction in range(rule.n_classes)
        return is_valid_calibration and are_probabilities and is_class


def _validate_classes(
    description: str, classes: pl.Series, values: pl.Series, is_task_explicit: bool
) -> None:
    """Validate `classes`. Unless `is_task_explicit`, also report unparsed numbers and nulls."""
    dtype = values.dtype
    should_check_parsing = dtype == pl.String and not is_task_explicit
    if should_check_parsing and (diagnosis := diagnose_unparsed_strings(classes.to_list(), values)):
        raise InputError(
            f'{description} {diagnosis}; if the values are labels, pass `task="classification"` or '
            "list it in `categorical=`"
        )
    may_be_ids = len(classes) >= len(values) > _MAX_UNIQUE_LABELS
    if len(classes) > MAX_CLASSES or (may_be_ids and values.n_unique() == len(values)):
        raise InputError(
            f"{description} has {len(classes):,} classes in {len(values):,} rows, so it may be an "
            f"identifier. The limit is {MAX_CLASSES:,} classes, or {_MAX_UNIQUE_LABELS} if all "
            "labels are unique; choose another response, or cast it to a number for regression"
        )
    if dtype.is_float() and not classes.is_finite().all():
        raise InputError(
            f"{description} must be finite; drop the infinite values or set them to null"
        )
    if should_check_parsing and (
        missing_markers := list(filter(is_missing_marker, classes.to_list()))
    ):
        emit_warning(
            f"{description} has the class {format_list(missing_markers)}. If that is a "
            "missing-value marker, read the file with `null_values=`; if it is a label, pass "
            '`task="classification"`'
        )
    if dtype == pl.String:
        warn_on_spelling_variants(description, classes.to_list())
