"""Parsing of external predictions: labels, numbers, scores or probabilities."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from polars_bag.data import dtypes
from polars_bag.data.column_access import to_series
from polars_bag.metrics.scorers import MetricScorer
from polars_bag.metrics.target import MetricTarget
from polars_bag.runtime.checks import InputError, format_list
from polars_bag.runtime.types import Array
from polars_bag.tasks.base import PredictionType
from polars_bag.tasks.response import Response

_PROBABILITY_SUM_TOLERANCE = 0.02  # on the row sum; allows for rounded probabilities
# The prefix avoids a collision with a class name, which would mark a column of probabilities.
_UNNAMED_COLUMN = "\1values"


@dataclass(frozen=True)
class PredictionReader:
    target: MetricTarget
    # Maps each required prediction type to a metric that requires it.
    required_types: dict[PredictionType, str]
    source: str  # the argument that supplied the predictions, for error messages
    has_scores: bool | None = None  # the result of `is_score`; None to infer it on each call

    @classmethod
    def from_scorers(
        cls, scorers: Sequence[MetricScorer], target: MetricTarget, source: str
    ) -> "PredictionReader":
        required_types = {scorer.needs: scorer.name for scorer in scorers}
        if target.threshold is not None:  # labels are then derived from scores of any scale
            required_types = {
                prediction_type: name
                for prediction_type, name in required_types.items()
                if prediction_type != "labels"
            }
            required_types.setdefault("scores", "threshold")
        return cls(target, required_types, source)

    def with_column_type(self, predictions: pl.Series) -> "PredictionReader":
        """Return a reader that treats any subset of `predictions` as scores or labels alike."""
        table = self._to_table(predictions)
        if not table.width:
            return self
        values = table["prediction"] if "prediction" in table else table.to_series().alias("values")
        return replace(self, has_scores=self.is_score(values))

    @property
    def response(self) -> Response:
        return self.target.response

    @property
    def probability_metric(self) -> str | None:
        """The name of a metric that requires scores or probabilities, or None."""
        get_metric = self.required_types.get
        return get_metric("probabilities") or get_metric("scores") or get_metric("curves")

    def read_predictions(self, raw_predictions: Any, n_rows: int) -> tuple[Array, Array]:
        """Parse `raw_predictions` and return the predictions and the class probabilities."""
        table = self._to_table(raw_predictions)
        class_names = self.response.class_names
        if table.height != n_rows:
            raise InputError(
                f"{self.source} must produce one prediction per row ({n_rows} rows), got "
                f"{table.height} predictions"
            )
        # This is the output format of `predict`.
        if "prediction" in table and "prediction" not in class_names:
            if "probabilities" not in table:
                return self._read_column(table["prediction"])
            probabilities = self._read_probabilities(table["probabilities"].struct.unnest())
            return self.read_labels(table["prediction"]), probabilities
        if table.width == 1 and table.columns[0] not in class_names:
            return self._read_column(table.to_series().alias("values"))
        return _with_argmax_labels(self._read_probabilities(table))

    def read_labels(self, values: pl.Series) -> Array:
        """Return `values` as class indices, or as floats for regression."""
        response = self.response
        values = _align_boolean_dtype(values, response.dtype)
        self._validate_no_missing(values.null_count())
        if not dtypes.are_compatible(values.dtype, response.dtype):
            raise InputError(
                f"{self.source} produces {values.dtype} values, but the response dtype is "
                f"{response.dtype}; cast them to the same dtype, or pass probabilities as a struct "
                "with one field per class"
            )
        encoded_values = response.encode_predictions(
            values, f"the prediction from {self.source} for"
        )
        self._validate_no_missing(np.isnan(encoded_values).sum())
        # An unknown string may be an abstention, but an unknown float indicates a regressor.
        if response.find_unknown_labels(encoded_values).any() and is_fractional(values):
            raise InputError(
                f"{self.source} produces the value {values[int(encoded_values.argmax())]}, but the "
                f"classes are {format_list(response.class_labels)}; provide class labels, or one "
                "probability per class"
            )
        return encoded_values

    def _to_table(self, raw_predictions: Any) -> pl.DataFrame:
        if isinstance(raw_predictions, pl.DataFrame):
            return raw_predictions
        if getattr(raw_predictions, "ndim", 1) == 2:
            return pl.DataFrame(
                raw_predictions, orient="row" if isinstance(raw_predictions, np.ndarray) else None
            )
        series = to_series(f"the prediction from {self.source}", raw_predictions)
        return (
            series.struct.unnest()
            if series.dtype == pl.Struct
            else series.to_frame(_UNNAMED_COLUMN)
        )

    def _read_column(self, values: pl.Series) -> tuple[Array, Array]:
        if self.is_score(values) if self.has_scores is None else self.has_scores:
            positive_index = self.target.require_positive(f"the score from {self.source}")
            return _with_argmax_labels(
                self._validate_probabilities(_to_binary_probabilities(values, positive_index))
            )
        if self.probability_metric:
            raise InputError(
                f"{self.probability_metric!r} requires one probability per class, but "
                f"{self.source} produces a single label or number per row"
            )
        return self.read_labels(values), np.empty((len(values), 0))

    def is_score(self, values: pl.Series) -> bool:
        """Return whether `values` holds scores of the positive class rather than labels."""
        labels = self.response.class_labels
        if len(labels) != 2 or not values.dtype.is_numeric():
            return False
        if not is_fractional(values) and self.probability_metric is None:
            return False
        if is_fractional(values) and labels == [0, 1] and self.target.positive == 1:
            return True  # 0.0 and 1.0 are equivalent as labels and as scores
        # The first rows usually decide, which avoids hashing every score.
        return any(
            not set(sample.drop_nulls().unique().head(3)) <= set(labels)
            for sample in (values.head(100), values)
        )

    def _read_probabilities(self, table: pl.DataFrame) -> Array:
        """Return `table` as a probability matrix.

        Named columns are matched by class name, and a class without a column has probability 0.
        Unnamed columns are assigned to the classes in sorted order.
        """
        class_names = self.response.class_names
        labels = self.response.class_labels
        class_order = self.target.sorted_classes
        class_order = (
            class_order
            if table.width == len(class_order)
            else class_order[self.target.is_present[class_order]]
        )
        if table.columns == [f"column_{k}" for k in range(len(class_order))]:
            class_indices = dict(zip(table.columns, class_order.tolist(), strict=True))
        else:
            class_indices = {
                str(name): k
                for class_keys in (labels, class_names)
                for k, name in enumerate(class_keys)
            }
        if not all(values.name in class_indices and values.dtype.is_numeric() for values in table):
            expected_columns = (
                f"a probability column named after each class ({format_list(class_names)})"
            )
            raise InputError(
                f"{self.source} must produce {expected_columns if class_names else 'one column'}, "
                f"got the columns {format_list(table.columns)}"
            )
        if len(class_names) == 2 and table.width == 1:
            return self._validate_probabilities(
                _to_binary_probabilities(table.to_series(), class_indices[table.columns[0]])
            )
        probabilities = np.zeros((table.height, len(class_names)))
        for values in table:
            probabilities[:, class_indices[values.name]] = _to_floats(values)
        return self._validate_probabilities(probabilities)

    def _validate_probabilities(self, probabilities: Array) -> Array:
        self._validate_no_missing(np.isnan(probabilities).any(axis=1).sum())
        metric = self.required_types.get("probabilities") or self.required_types.get("labels")
        if metric and (
            probabilities.min() < -1e-9
            or abs(probabilities.sum(1) - 1).max() > _PROBABILITY_SUM_TOLERANCE
        ):
            raise InputError(
                f"{metric!r} requires probabilities in [0, 1] that sum to 1 in each row, but the "
                f"values from {self.source} are out of range or do not sum to 1"
            )
        return probabilities

    def _validate_no_missing(self, n_missing: int) -> None:
        if n_missing:
            raise InputError(
                f"the prediction from {self.source} is missing in {n_missing} rows; fill or drop "
                "those rows"
            )


def is_fractional(values: pl.Series) -> bool:
    return values.dtype.is_float() or values.dtype.is_decimal()


def _to_floats(values: pl.Series) -> Array:
    return (values if values.dtype == pl.Float64 else values.alias("x").cast(pl.Float64)).to_numpy()


def _align_boolean_dtype(values: pl.Series, dtype: pl.DataType) -> pl.Series:
    """Cast `values` between Boolean and 0/1 to match the response `dtype`."""
    if values.dtype == pl.Boolean and dtype.is_numeric():
        return values.cast(pl.Int8)
    if dtype == pl.Boolean and values.dtype.is_numeric() and set(values.unique().head(3)) <= {0, 1}:
        return values != 0
    return values


def _to_binary_probabilities(scores: pl.Series, class_index: int) -> Array:
    """Return a two-column probability matrix from the `scores` of class `class_index`."""
    class_scores = _to_floats(scores)
    return np.column_stack(
        [1 - class_scores, class_scores] if class_index else [class_scores, 1 - class_scores]
    )


def _with_argmax_labels(probabilities: Array) -> tuple[Array, Array]:
    return probabilities.argmax(axis=1).astype(np.float64), probabilities
