"""The methods of `Bag` that prepare a table for modeling."""

from __future__ import annotations  # so that `help` shows type aliases unexpanded

from functools import partial
from typing import Any, Literal

import polars as pl

from polars_bag.api.base_mixin import FrameMixin
from polars_bag.api.table_models import AnomalyForest, Imputer
from polars_bag.data.column_access import (
    ColumnNames,
    Frame,
    PerRowInput,
    resolve_column_names,
    validate_no_name_conflicts,
)
from polars_bag.data.execution import (
    append_columns,
    append_full_frame_columns,
    map_frame,
    map_frame_batches,
)
from polars_bag.forest.settings import Bagging
from polars_bag.preparation.anomaly import (
    DEFAULT_ISOLATION_TREE_COUNT,
    AnomalyTraining,
    get_score_schema,
    score_rows,
)
from polars_bag.preparation.feature_selection import (
    MAX_LEVEL,
    MIN_LEVEL,
    SELECTION_SCHEMA,
    FeatureSelection,
)
from polars_bag.preparation.imputation import IMPUTATION_COLUMN, IMPUTATION_DTYPE, Imputation
from polars_bag.preparation.imputer import ImputerState, apply_imputer, get_output_schema
from polars_bag.preparation.table_features import TableColumns
from polars_bag.runtime.checks import (
    MAX_REPLICATES,
    InputError,
    format_list,
    is_finite_number,
    validate_choice,
    validate_integer,
)
from polars_bag.runtime.parallel import Workers
from polars_bag.runtime.seeds import resolve_seed
from polars_bag.tasks.role_assignment import assign_roles


def _reject_training_arguments(model_argument: str, **arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise InputError(
                f"`{name}` applies only when a model is fitted on this frame, so it cannot be "
                f"combined with `{model_argument}`; omit one of them"
            )


class PreparationMixin(FrameMixin[Frame]):
    def impute(
        self,
        imputer: Imputer | None = None,
        *,
        columns: ColumnNames | pl.Expr | None = None,
        features: ColumnNames | pl.Expr | None = None,
        categorical: ColumnNames | None = None,
        n_imputations: int | None = None,
        seed: int | None = None,
        n_threads: int | None = None,
        progress: bool | None = None,
    ) -> Frame:
        """Fill the missing values (null, NaN and blank strings), each from its row's other columns.

        The dtypes, the column order and the observed values are unchanged. A column that cannot be
        learned keeps its missing values, with one warning.

        Parameters
        ----------
        imputer
            The result of `fit_imputer`, which supports streaming on a LazyFrame. By default,
            forests are trained on this frame.
        columns
            The columns to fill, as names or a selector. Defaults to `features`.
        features
            The columns to learn from, besides `columns`. Defaults to all except ID columns.
            Exclude the response of a later predictive model, or the filled values leak it.
        categorical
            Additional columns to treat as categorical, such as integer codes.
        n_imputations
            For multiple imputation: return this many stacked copies, numbered from 0 in the first
            column, `imputation`. Their missing values are random draws from the observed values,
            which preserve each column's variance.
        seed, n_threads, progress
            As in `fit`.

        Examples
        --------
        >>> frame = pl.DataFrame({"x": [1, 1, 9, 9] * 10, "y": ["a", None, "b", "b"] * 10})
        >>> frame.bag.impute(seed=0)["y"].head(4).to_list()
        ['a', 'a', 'b', 'b']
        """
        frame = self._frame
        schema = frame.collect_schema()
        if imputer is not None:
            if not isinstance(imputer, Imputer):
                raise InputError(
                    "`impute` requires an Imputer from `fit_imputer` or `load` as `imputer`, got "
                    f"{type(imputer).__name__}; to name the columns to fill, pass `columns=`"
                )
            _reject_training_arguments(
                "imputer",
                features=features,
                categorical=categorical,
                n_imputations=n_imputations,
                seed=seed,
            )
            state: ImputerState = imputer._state
            self._validate_model_input(state.array_width, state.input_names)
            names = set(
                state.column_names
                if columns is None
                else resolve_column_names(frame, "columns", columns)
            )
            if not isinstance(columns, pl.Expr) and (unknown := names - {*state.column_names}):
                raise InputError(
                    f"`imputer` cannot fill the column {format_list(sorted(unknown))} of "
                    f"`columns`; it fills {format_list(imputer.columns, 12)}"
                )
            names &= {*state.column_names}
            workers = self._resolve_scoring_workers(n_threads, progress)
            return map_frame_batches(
                frame,
                schema.names(),
                partial(apply_imputer, state, names, workers),
                get_output_schema(state, schema, names),
            )
        imputation = self._build_imputation(
            columns, features, categorical, seed, n_threads, progress
        )
        if n_imputations is None:
            return map_frame(frame, schema.names(), imputation.impute_frame, schema)
        validate_no_name_conflicts(schema.names(), [IMPUTATION_COLUMN], "drop or rename it")
        imputation_count = validate_integer("n_imputations", n_imputations, 1, MAX_REPLICATES)
        return map_frame(
            frame,
            schema.names(),
            partial(imputation.draw_imputations, imputation_count),
            {IMPUTATION_COLUMN: IMPUTATION_DTYPE, **schema},
        )

    def fit_imputer(
        self,
        *,
        columns: ColumnNames | pl.Expr | None = None,
        features: ColumnNames | pl.Expr | None = None,
        categorical: ColumnNames | None = None,
        seed: int | None = None,
        n_threads: int | None = None,
        progress: bool | None = None,
    ) -> Imputer:
        """Fit an `Imputer` for new rows, with the parameters of `impute`. Runs eagerly.

        It also learns the `columns` that are complete in this frame. On this frame, it gives the
        result of `impute` with the same seed, except that it skips a column with fewer than 3
        observed values, or with no category of 3 rows, which its file would disclose.

        Examples
        --------
        >>> imputer = iris.bag.fit_imputer(seed=0)
        >>> iris.head(1).with_columns(species=None).bag.impute(imputer)["species"].item()
        'setosa'
        """
        imputation = self._build_imputation(
            columns, features, categorical, seed, n_threads, progress
        )
        frame = self._collect_columns(imputation.columns.names + imputation.target_names)
        return Imputer(imputation.fit_imputer(frame, self._array_width))

    def anomaly_score(
        self,
        model: AnomalyForest | None = None,
        *,
        top: int | None = None,
        features: ColumnNames | pl.Expr | None = None,
        categorical: ColumnNames | None = None,
        prefix: str = "",
        seed: int | None = None,
        n_threads: int | None = None,
        progress: bool | None = None,
    ) -> Frame:
        """Append `anomaly_score`, which is from 0 to 1 and higher for rarer rows.

        It combines an isolation forest with the rarity of each single value. Strings, dates and
        missing values count. A typical row scores 0.5 or less.

        Parameters
        ----------
        model
            The result of `fit(task="anomaly")`, which supports streaming on a LazyFrame. By
            default, one is fitted on this frame.
        top
            Also append the list `reasons`: at most `top` structs of `feature`, `value` as a string
            and `contribution`, for the columns that increase the score most.
        features, categorical, seed, n_threads, progress
            As in `fit`.
        prefix
            The prefix of the new column names.

        Examples
        --------
        >>> row = iris.head(1).with_columns(pl.col("petal_width") * 100)
        >>> scores = pl.concat([iris, row]).bag.anomaly_score(top=1, seed=0)
        >>> scores["anomaly_score"].arg_max(), scores["reasons"][150][0]["feature"]
        (150, 'petal_width')
        """
        top = None if top is None else validate_integer("top", top, 1)
        schema = get_score_schema(top)
        if model is None:
            training = self._build_anomaly_training(
                features, categorical, None, seed, n_threads, progress
            )
            compute_scores = partial(training.score_training_rows, top)
            return append_full_frame_columns(self._frame, compute_scores, schema, prefix)
        if not isinstance(model, AnomalyForest):
            raise InputError(
                '`anomaly_score` requires an AnomalyForest from `fit(task="anomaly")` or `load` as '
                f"`model`, got {type(model).__name__}; for a Forest, use `outlier_score`"
            )
        _reject_training_arguments("model", features=features, categorical=categorical, seed=seed)
        state = model._state
        self._validate_model_input(state.array_width, state.input_names)
        compute_scores = partial(
            score_rows, state, top, self._resolve_scoring_workers(n_threads, progress)
        )
        return append_columns(
            self._frame, state.input_names, compute_scores, schema, prefix, is_elementwise=True
        )

    def select_features(
        self,
        response: PerRowInput,
        *,
        level: float = 0.95,
        features: ColumnNames | pl.Expr | None = None,
        task: Literal["classification", "regression"] | None = None,
        categorical: ColumnNames | None = None,
        weights: PerRowInput | None = None,
        cluster: PerRowInput | None = None,
        seed: int | None = None,
        n_threads: int | None = None,
        progress: bool | None = None,
    ) -> Frame:
        """Test which features are relevant to `response`, against shuffled copies as in Boruta.

        Returns one row per `feature`, most significant first: `decision` ("confirmed", "tentative"
        or "rejected"), `importance` (the fraction of the variance or Gini impurity that its splits
        remove out of bag) and `p_value`, which is adjusted for the number of features.

        Parameters
        ----------
        level
            The confidence level. A feature is confirmed if `p_value` is at most 1 - `level`, the
            false discovery rate. If no feature is relevant, that is the probability to confirm any.
        response, features, task, categorical, weights, cluster, seed, n_threads, progress
            As in `fit`.

        Examples
        --------
        >>> frame = iris.with_columns(noise=pl.int_range(150) % 7)
        >>> selection = frame.bag.select_features("species", seed=0)
        >>> selection.filter(pl.col("decision") != "confirmed")["feature"].to_list()
        ['noise']
        """
        if not (is_finite_number(level) and MIN_LEVEL <= level <= MAX_LEVEL):
            raise InputError(
                f"`level` must be a confidence level from {MIN_LEVEL} to {MAX_LEVEL}, such as "
                f"0.95 for a false discovery rate of 5%; got {level!r}"
            )
        validate_choice("task", task, (None, "classification", "regression"))
        roles = assign_roles(
            self._frame,
            response,
            features,
            None,
            is_array=self._is_array,
            weights=weights,
            cluster=cluster,
        )
        selection = FeatureSelection(
            roles,
            task,
            Bagging(categorical=categorical),
            float(level),
            resolve_seed(seed),
            Workers.from_arguments(n_threads, progress),
        )
        return map_frame(self._frame, roles.columns, selection.select_features, SELECTION_SCHEMA)

    def _fit_anomaly_forest(
        self,
        features: ColumnNames | pl.Expr | None = None,
        categorical: ColumnNames | None = None,
        n_trees: int | None = None,
        seed: int | None = None,
        n_threads: int | None = None,
        progress: bool | None = None,
    ) -> AnomalyForest:
        training = self._build_anomaly_training(
            features, categorical, n_trees, seed, n_threads, progress
        )
        state, _ = training.fit_model(self._collect_columns(training.columns.names))
        return AnomalyForest(state)

    def _build_anomaly_training(
        self,
        features: ColumnNames | pl.Expr | None,
        categorical: ColumnNames | None,
        n_trees: int | None,
        seed: int | None,
        n_threads: int | None,
        progress: bool | None,
    ) -> AnomalyTraining:
        return AnomalyTraining(
            TableColumns.from_arguments(
                self._frame, categorical, features=pl.all() if features is None else features
            ),
            DEFAULT_ISOLATION_TREE_COUNT if n_trees is None else Bagging(n_trees=n_trees).n_trees,
            resolve_seed(seed),
            Workers.from_arguments(n_threads, progress),
            self._array_width,
        )

    def _build_imputation(
        self,
        columns: ColumnNames | pl.Expr | None,
        features: ColumnNames | pl.Expr | None,
        categorical: ColumnNames | None,
        seed: int | None,
        n_threads: int | None,
        progress: bool | None,
    ) -> Imputation:
        features = pl.all() if features is None else features
        columns = features if columns is None else columns
        return Imputation(
            TableColumns.from_arguments(
                self._frame, categorical, features=features, columns=columns
            ),
            resolve_column_names(self._frame, "columns", columns),
            resolve_seed(seed),
            Workers.from_arguments(n_threads, progress),
        )

    def _resolve_scoring_workers(
        self, n_threads: int | None, progress: bool | None
    ) -> Workers | None:
        """Return None by default, so that the batches of a streaming query share the threads."""
        workers = Workers.from_arguments(n_threads, progress)
        return None if n_threads is None and progress is None else workers
