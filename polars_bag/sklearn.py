"""scikit-learn estimators that wrap `Forest`. Requires the `sklearn` extra."""

from __future__ import annotations  # so that `help` shows type aliases unexpanded

import dataclasses
import math
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, Literal, Self

import numpy as np
import polars as pl
from numpy.typing import ArrayLike, NDArray

from polars_bag.api.forest import Forest, get_model_state
from polars_bag.api.namespace import Bag
from polars_bag.data.column_access import replace_missing_with_null, to_polars_frame, to_series
from polars_bag.forest.settings import Bagging
from polars_bag.forest.training import model_fitting
from polars_bag.runtime.checks import InputError
from polars_bag.runtime.parallel import Workers, count_threads
from polars_bag.runtime.seeds import resolve_seed
from polars_bag.tasks.base import TaskName
from polars_bag.tasks.response_source import with_response_source
from polars_bag.tasks.role_assignment import assign_roles

try:
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
    from sklearn.metrics import accuracy_score, r2_score
    from sklearn.utils import check_array, check_random_state, column_or_1d
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError as error:
    raise ImportError(
        "`polars_bag.sklearn` requires scikit-learn 1.9 or later; install it with "
        "`pip install --upgrade scikit-learn`"
    ) from error

__all__ = ["BagClassifier", "BagRegressor"]


# scikit-learn reads the parameters from the signature of `__init__`, which `dataclass` generates.
# It also defines `__repr__`, and requires estimators to be hashable.
@dataclasses.dataclass(repr=False, eq=False)
class _BagEstimator(BaseEstimator):  # type: ignore[misc]
    n_trees: int | None = None
    _: dataclasses.KW_ONLY
    boost: bool = False
    n_rounds: int | None = None
    learning_rate: float | None = None
    max_features: int | float | Literal["all", "sqrt", "log2"] | None = None
    min_leaf_size: int | None = None
    max_depth: int | None = None
    split_rule: Literal["best", "random"] | None = None
    sample_fraction: float = 1.0
    replace: bool = True
    categorical: str | Sequence[str] | None = None
    monotone: Mapping[str, int] | None = None
    calendar: bool = True
    tune: bool | str = False
    n_threads: int | None = None
    random_state: int | np.random.RandomState | None = None
    _oob_score: float | None = dataclasses.field(default=None, init=False)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.categorical = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "forest_")

    def __getstate__(self) -> Any:
        """Return the pickle state, with `oob_score_` cached since pickles omit training data."""
        cached_score = {"_oob_score": self.oob_score_} if hasattr(self, "forest_") else {}
        return super().__getstate__() | cached_score

    @property
    def oob_score_(self) -> float:
        """The score on rows that are out-of-bag for at least one tree. Computed on first access."""
        check_is_fitted(self)
        if self._oob_score is None:
            self._oob_score = _compute_oob_score(self.forest_)
        return self._oob_score

    @property
    def feature_importances_(self) -> NDArray[np.float64]:
        """Mean decrease in impurity (MDI) per feature, in column order, normalized to sum to 1."""
        check_is_fitted(self)
        importance_by_feature = dict(
            self.forest_.importance("impurity").select("feature", "importance").rows()
        )
        impurity_decreases = np.array(
            [importance_by_feature.get(name, 0.0) for name in self._column_names], np.float64
        )
        return impurity_decreases / (float(impurity_decreases.sum()) or 1.0)

    def _fit_forest(
        self, X: Any, y: pl.Series, sample_weight: ArrayLike | None, task: TaskName
    ) -> None:
        validated_input = self._validate_input(X, reset=True)
        params = self.get_params()
        seed = self.random_state
        if not isinstance(seed, Integral):
            seed = check_random_state(seed).randint(2**31 - 1)
        settings = {
            field.name: params[field.name]
            for field in dataclasses.fields(Bagging)
            if field.name in params
        }
        frame = to_polars_frame(validated_input)
        is_array = isinstance(validated_input, np.ndarray)
        # Set `weights` after `assign_roles`, which could exclude a matching column of `X`.
        roles = assign_roles(frame, y, None, None, is_array=is_array)
        roles = dataclasses.replace(
            roles, weights=None if sample_weight is None else _validate_sample_weight(sample_weight)
        )
        if max_features_function := {"sqrt": math.sqrt, "log2": math.log2}.get(
            str(self.max_features)
        ):
            settings["max_features"] = max(int(max_features_function(len(roles.features))), 1)
        n_threads = self.n_threads
        if isinstance(n_threads, int) and n_threads < 0:
            n_threads = max(count_threads() + 1 + n_threads, 1)
        workers = Workers.from_arguments(n_threads, None)
        array_width = frame.width if is_array else None
        learner = Bagging(**settings)
        positive = params.get("positive")
        model_state = model_fitting.fit_model(
            frame, roles, task, learner, resolve_seed(int(seed)), workers, array_width, positive
        )
        response = with_response_source(model_state.response, y, frame)
        self.forest_: Forest = Forest(dataclasses.replace(model_state, response=response))
        self._column_names: list[str] = frame.columns
        self._oob_score = None

    def _predict_series(self, X: Any, *, probabilities: bool = False) -> pl.Series:
        check_is_fitted(self)
        input_frame = to_polars_frame(self._validate_input(X, reset=False))
        # `validate_data` has checked the feature names, if any, so match columns by position.
        frame = pl.DataFrame(dict(zip(self._column_names, input_frame, strict=True)))
        if not isinstance(X, pl.LazyFrame) and not hasattr(X, "columns"):
            frame = _restore_dtypes(frame, self.forest_.schema)
        prefix = "_" * max(map(len, self._column_names))  # too long to collide with any column name
        predictions = Bag(frame).predict(self.forest_, probabilities=probabilities, prefix=prefix)
        return predictions.to_series(-1).alias("prediction")

    def _validate_input(self, X: Any, *, reset: bool) -> Any:
        """Return `X` as a polars DataFrame or an array, validated against the training columns."""
        X = X.collect() if isinstance(X, pl.LazyFrame) else X
        is_dataframe = hasattr(X, "columns")
        converted_input = to_polars_frame(X) if is_dataframe else _to_array(X)
        # Only pandas allows non-string column names, which scikit-learn matches by position.
        validate_data(
            self, X if hasattr(X, "iloc") else converted_input, reset=reset, skip_check_array=True
        )
        return converted_input


def _compute_oob_score(forest: Forest) -> float:
    model_state = get_model_state(forest)
    if not model_state.has_training_data or not (
        forest.settings.replace or forest.settings.sample_fraction < 1
    ):
        return math.nan
    training_data = model_state.require_training_states("`oob_score_`")[0].training_data
    oob_predictions = model_state.response.encode_labels(forest.oob_predict()["prediction"])[
        training_data.row_indices
    ]
    is_scored = ~np.isnan(oob_predictions)
    score_function = accuracy_score if forest.classes else r2_score
    return (
        float(score_function(training_data.targets[is_scored], oob_predictions[is_scored]))
        if is_scored.sum() > 1
        else math.nan
    )


def _to_array(X: Any) -> Any:
    if np.ma.isMaskedArray(X):
        return X
    if isinstance(X, list | tuple) and np.asarray(X).dtype.kind == "U":
        X = np.array(X, object)  # otherwise NumPy casts the numbers in mixed rows to strings
    array = check_array(X, dtype=None, ensure_all_finite=False, input_name="X")
    if array.dtype == object and any(isinstance(element, Mapping | list) for element in array.flat):
        raise InputError(
            "each element of the `X` argument must be a string, a number or missing, "
            "got a mapping or list"
        )
    return array


def _restore_dtypes(frame: pl.DataFrame, schema: pl.Schema) -> pl.DataFrame:
    """Restore the Boolean and temporal dtypes in `schema`, which scikit-learn's arrays lose."""
    columns = frame.to_dict()
    for name, dtype in schema.items():
        if (dtype == pl.Boolean or dtype.is_temporal()) and columns[name].dtype.is_numeric():
            numeric_values = replace_missing_with_null(columns[name])
            if (
                dtype != pl.Boolean
                or numeric_values.drop_nulls().cast(pl.Float64).is_in([0.0, 1.0]).all()
            ):
                columns[name] = numeric_values.cast(pl.Int64).cast(dtype)
        elif getattr(dtype, "time_zone", None) and columns[name].dtype == pl.Datetime("us"):
            columns[name] = columns[name].alias("time").dt.replace_time_zone("UTC")
    return pl.DataFrame(columns)


def _to_target_series(y: Any) -> pl.Series:
    """Convert `y` to a Series, preserving its name so that a same-named column is not a feature."""
    if y is None:
        raise InputError("`fit` requires y to be passed, but the target y is None")
    if isinstance(y, pl.DataFrame) and y.width == 1:
        y = y.to_series()
    if isinstance(y, pl.Series):
        return y
    if hasattr(y, "iloc") and y.ndim == 1:
        return to_series("`y`", y).alias(y.name if isinstance(y.name, str) else "")
    return to_series("`y`", column_or_1d(y, warn=True))


def _validate_sample_weight(sample_weight: ArrayLike) -> NDArray[Any]:
    weights = np.asarray(sample_weight)
    if not weights.any():
        raise InputError("`sample_weight` is all zero; at least one weight must be positive")
    return weights


@dataclasses.dataclass(repr=False, eq=False, kw_only=True)
class BagClassifier(ClassifierMixin, _BagEstimator):  # type: ignore[misc]
    """A random forest classifier for scikit-learn's `Pipeline`, `GridSearchCV` and other tools.

    `X` is a polars or pandas DataFrame, or an array. Categorical (string) features need no
    encoding, and missing values need no imputation.

    Parameters
    ----------
    n_trees, max_features, min_leaf_size, max_depth, sample_fraction, replace, categorical
        As in `Bagging`. The columns of an array are named "column_0", "column_1", ...
        `max_features` may also be "sqrt" or "log2".
    boost, n_rounds, learning_rate, split_rule, class_prior, cost, monotone, calendar, tune
        As in `Bagging`.
    positive
        As in `Bag.fit`.
    n_threads
        The number of threads for `fit`. None or -1 uses the size of the polars thread pool.
    random_state
        An integer produces the same forest as the same `seed` in `Bag.fit`.

    Attributes
    ----------
    forest_
        The fitted `Forest`, for out-of-bag error, feature importance, serialization and so on.
    oob_score_
        The out-of-bag accuracy, or R squared for a regressor. As in scikit-learn, it ignores
        `sample_weight` and `class_prior`.
    classes_
        The sorted class labels, in the column order of `predict_proba`.

    Examples
    --------
    >>> from polars_bag.sklearn import BagClassifier
    >>> classifier = BagClassifier(50, random_state=0).fit(iris.drop("species"), iris["species"])
    >>> classifier.predict(iris.drop("species"))[0]
    'setosa'
    >>> classifier.forest_
    Forest(classification of 'species', 50 trees, 4 features, 3 classes)
    """

    class_prior: Literal["uniform"] | Mapping[Any, float] | None = None
    cost: Mapping[tuple[Any, Any], float] | None = None
    positive: Any = None

    def fit(self, X: Any, y: Any, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the forest to `X` and `y`. `sample_weight` sets relative sampling probabilities."""
        labels = _to_target_series(y)
        non_null_labels = replace_missing_with_null(labels).drop_nulls()
        if non_null_labels.dtype.is_float():
            check_classification_targets(
                non_null_labels.filter(non_null_labels.is_finite()).to_numpy()
            )
        self._fit_forest(X, labels, sample_weight, "classification")
        # scikit-learn's metrics assume that probability columns are in sorted label order.
        unique_labels = non_null_labels.unique()
        self.classes_, sort_indices = np.unique(unique_labels.to_numpy(), return_index=True)
        # The same Python values as `Forest.classes`.
        self._class_labels = unique_labels[sort_indices].to_list()
        return self

    def predict(self, X: Any) -> NDArray[Any]:
        """Predict the most probable class for `X`, or with `cost`, minimize the expected cost."""
        return self._predict_series(X).to_numpy(writable=True)

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        """Predict class probabilities for `X`: the mean over trees, in the order of `classes_`."""
        probabilities = self._predict_series(X, probabilities=True).struct.unnest()
        probabilities_by_label = dict(zip(self.forest_.classes or [], probabilities, strict=True))
        # `forest_` omits a class whose rows all had weight 0, so its probability is 0.
        zero_probabilities = np.zeros(probabilities.height)
        return np.column_stack(
            [probabilities_by_label.get(label, zero_probabilities) for label in self._class_labels]
        )


class BagRegressor(RegressorMixin, _BagEstimator):  # type: ignore[misc]
    """A random forest regressor. Takes the parameters of `BagClassifier`, except class options.

    Attributes
    ----------
    forest_
        The fitted `Forest`, for quantiles, out-of-bag error, feature importance and serialization.

    Examples
    --------
    >>> from sklearn.model_selection import GridSearchCV
    >>> from polars_bag.sklearn import BagRegressor
    >>> search = GridSearchCV(BagRegressor(20, random_state=0), {"min_leaf_size": [5, 50]})
    >>> search.fit(iris.drop("petal_width"), iris["petal_width"]).best_params_
    {'min_leaf_size': 5}
    """

    def fit(self, X: Any, y: Any, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the forest to `X` and `y`. `sample_weight` sets relative sampling probabilities."""
        self._fit_forest(X, _to_target_series(y), sample_weight, "regression")
        return self

    def predict(self, X: Any) -> NDArray[np.float64]:
        """Predict the target for each row of `X`, as the mean over trees."""
        return self._predict_series(X).to_numpy(writable=True)
