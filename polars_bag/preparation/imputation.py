"""Chained imputation of a table: each column is predicted from the others, for several rounds."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import TypeVar

import numpy as np
import polars as pl

from polars_bag.data.column_access import get_aliased_column, replace_missing_with_null
from polars_bag.data.feature_schema import Feature
from polars_bag.preparation.cell_filling import fill_cells, replace_columns
from polars_bag.preparation.imputation_chain import ImputationChain, ImputedColumn
from polars_bag.preparation.imputation_draws import draw_donor_rows
from polars_bag.preparation.imputation_models import MIN_SUPPORT_ROWS, train_column_model
from polars_bag.preparation.imputer import (
    ColumnImputer,
    ColumnModel,
    ImputerState,
    fill_column,
    predict_cells,
)
from polars_bag.preparation.linear_trend import find_bound_indices
from polars_bag.preparation.table_features import (
    TableColumns,
    add_calendar_features,
    drop_rare_values,
    infer_table_features,
)
from polars_bag.runtime.checks import MAX_CLASSES, InputError, format_list, validate_cell_count
from polars_bag.runtime.messages import emit_warning
from polars_bag.runtime.parallel import Workers
from polars_bag.runtime.seeds import derive_seed

Step = TypeVar("Step")

IMPUTATION_COLUMN = "imputation"
IMPUTATION_DTYPE = pl.Int64()
_TREES_PER_ROUND = (30, 60, 140)
_DRAW_ROUNDS = 5
_UNLEARNABLE_CAUSES = (
    "a column needs finite observed values, a scalar dtype, at most "
    f"{MAX_CLASSES:,} categories and another column to learn from, and must not be an identifier"
)
_STORED_COLUMN_CAUSE = (
    f"; an imputer also needs {MIN_SUPPORT_ROWS} observed values in a column, which for categories "
    "must be equal"
)


@dataclass(frozen=True)
class Imputation:
    """The validated arguments of `impute` and `fit_imputer`."""

    columns: TableColumns  # the columns to learn from
    target_names: list[str]  # the columns to fill
    seed: int
    workers: Workers

    def impute_frame(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Fill each missing cell with its prediction."""
        names = self._find_incomplete_names(frame)
        # No model is stored, so a column with too few rows for an `Imputer` is still filled.
        features = tuple(
            drop_rare_values(frame, feature, MIN_SUPPORT_ROWS) or feature
            for feature in self._infer_features(frame, names)
        )
        chain, columns = self._start_chain(frame, features, names)
        if chain is None:
            return frame.clone()
        for _ in self._run_rounds(chain, columns):
            pass
        return replace_columns(
            frame,
            [
                fill_column(
                    frame.get_column(chain.features[column.feature_index].name),
                    chain.features[column.feature_index],
                    _find_domain(frame, chain, column),
                    column.missing_rows,
                    chain.values[column.feature_index, column.missing_rows],
                )
                for column in columns
            ],
        )

    def fit_imputer(self, frame: pl.DataFrame, array_width: int | None) -> ImputerState:
        """Fit forests for all target columns, including those that are complete in `frame`."""
        features = tuple(
            frequent_feature
            for feature in self._infer_features(frame, self.target_names)
            if (frequent_feature := drop_rare_values(frame, feature, MIN_SUPPORT_ROWS))
        )
        chain, columns = self._start_chain(frame, features, self.target_names, is_stored=True)
        assert chain is not None
        models: dict[int, list[ColumnModel]] = {column.feature_index: [] for column in columns}
        for feature_index, model in self._run_rounds(chain, columns):
            models[feature_index].append(model)
        column_imputers = tuple(
            ColumnImputer(
                column.feature_index,
                _find_domain(frame, chain, column),
                tuple(models[column.feature_index]),
            )
            for column in columns
        )
        return ImputerState(
            chain.features, self.seed, array_width, column_imputers, len(_TREES_PER_ROUND)
        )

    def draw_imputations(self, n_imputations: int, frame: pl.DataFrame) -> pl.DataFrame:
        """Return `n_imputations` stacked copies of `frame`, each filled by an independent chain."""
        validate_cell_count(
            f"{n_imputations:,} imputations",
            n_imputations * frame.height * (frame.width + 1),
            "decrease `n_imputations`",
        )
        names = self._find_incomplete_names(frame)
        chain, columns = self._start_chain(frame, self._infer_features(frame, names), names)
        imputed_frames = []
        for index in self._track_progress(range(n_imputations)):
            filled_columns = (
                [] if chain is None else self._draw_columns(frame, chain, columns, index)
            )
            labels = pl.Series(IMPUTATION_COLUMN, np.full(frame.height, index), IMPUTATION_DTYPE)
            imputed_frames.append(replace_columns(frame, filled_columns).insert_column(0, labels))
        return pl.concat(imputed_frames)

    def _find_incomplete_names(self, frame: pl.DataFrame) -> list[str]:
        return [
            name
            for name in self.target_names
            if replace_missing_with_null(frame.get_column(name)).has_nulls()
        ]

    def _infer_features(self, frame: pl.DataFrame, names: list[str]) -> tuple[Feature, ...]:
        return infer_table_features(frame, self.columns) if names else ()

    def _start_chain(
        self,
        frame: pl.DataFrame,
        features: tuple[Feature, ...],
        names: list[str],
        is_stored: bool = False,
    ) -> tuple[ImputationChain | None, list[ImputedColumn]]:
        """Return the chain, and the learnable columns of `names` from fewest to most missing."""
        chain = None
        columns = {}
        if len(features) > 1:
            chain = ImputationChain.from_frame(
                frame, add_calendar_features(frame, features), self.workers
            )
            name_set = set(names)
            columns = {
                feature.name: column
                for j, feature in enumerate(features)
                if feature.name in name_set and (column := chain.describe_column(j))
            }
        causes = _UNLEARNABLE_CAUSES + (_STORED_COLUMN_CAUSE if is_stored else "")
        if is_stored and not columns:
            raise InputError(
                f"`fit_imputer` found no column to learn in {frame.height:,} rows: {causes}"
            )
        # A complete identifier needs no message.
        if skipped_names := [
            name for name in self._find_incomplete_names(frame) if name not in columns
        ]:
            emit_warning(
                f"the column {format_list(skipped_names)} keeps its missing values: {causes}"
            )
        return chain, sorted(columns.values(), key=lambda column: len(column.missing_rows))

    def _run_rounds(
        self, chain: ImputationChain, columns: Sequence[ImputedColumn]
    ) -> Iterator[tuple[int, ColumnModel]]:
        """Impute `columns` in `chain`, and yield the feature index and the model of each step."""
        incomplete_columns = [column for column in columns if len(column.missing_rows)]
        last_round = len(_TREES_PER_ROUND) - 1
        # A single incomplete column has constant predictors, so it needs no intermediate round.
        outer_rounds = (0, last_round)
        round_indices = range(last_round + 1) if len(incomplete_columns) > 1 else outer_rounds
        complete_columns = [column for column in columns if not len(column.missing_rows)]
        steps = [
            *product(round_indices, incomplete_columns),
            *product(outer_rounds, complete_columns),
        ]
        workers = replace(self.workers, progress=False)
        for round_index, column in self._track_progress(steps):
            name = chain.features[column.feature_index].name
            seed = derive_seed(self.seed, "impute", round_index, name)
            model = train_column_model(
                chain, column, _TREES_PER_ROUND[round_index], round_index == 0, seed, workers
            )
            chain.write_cells(
                column,
                predict_cells(model, chain.features, chain.values, column.missing_rows, workers),
            )
            yield column.feature_index, model

    def _draw_columns(
        self,
        frame: pl.DataFrame,
        initial_chain: ImputationChain,
        columns: Sequence[ImputedColumn],
        imputation_index: int,
    ) -> list[pl.Series]:
        chain = initial_chain.copy()
        workers = replace(self.workers, progress=False)
        donors_by_name = {}
        for round_index, column in product(range(_DRAW_ROUNDS if len(columns) > 1 else 1), columns):
            name = chain.features[column.feature_index].name
            seed = derive_seed(self.seed, "draw", imputation_index, round_index, name)
            donor_rows = draw_donor_rows(chain, column, seed, workers)
            chain.write_cells(column, chain.values[column.feature_index, donor_rows])
            donors_by_name[name] = column.missing_rows, donor_rows
        return [
            fill_cells(
                frame.get_column(name),
                missing_rows,
                get_aliased_column(frame, name).gather(donor_rows),
            )
            for name, (missing_rows, donor_rows) in donors_by_name.items()
        ]

    def _track_progress(self, steps: Sequence[Step]) -> Generator[Step, None, None]:
        return self.workers.track_progress((step for step in steps), len(steps), "imputing")


def _find_domain(
    frame: pl.DataFrame, chain: ImputationChain, column: ImputedColumn
) -> pl.Series | None:
    """Return the bounds of an ordered column, in its own dtype. They omit its extreme rows."""
    feature = chain.features[column.feature_index]
    if feature.categories is not None:
        return None
    values = chain.values[column.feature_index, column.training_rows]
    row_indices = column.training_rows[find_bound_indices(values, MIN_SUPPORT_ROWS)]
    return get_aliased_column(frame, feature.name).gather(row_indices)
