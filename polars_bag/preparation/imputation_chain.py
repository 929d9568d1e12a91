"""The working table of chained imputation, on which each column's forest is trained in turn."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from polars_bag.data.column_reader import ColumnReader
from polars_bag.data.feature_schema import Feature
from polars_bag.data.rank_encoding import get_values_and_ranks, rank_table
from polars_bag.forest.prediction.oob_masks import build_oob_row_source
from polars_bag.forest.prediction.prediction import Predictions, compute_predictions
from polars_bag.forest.prediction.tree_selection import select_trees
from polars_bag.forest.settings import Bagging, compute_fraction_count
from polars_bag.forest.state import GroupForest, TrainingData, TrainingState
from polars_bag.forest.training.trainer import Trainer
from polars_bag.kernels.tree.layout import MISSING, RankedTable
from polars_bag.preparation.imputer import build_column_response, read_value_matrix
from polars_bag.runtime.checks import MAX_CLASSES
from polars_bag.runtime.parallel import Workers
from polars_bag.runtime.types import Array

# These bound the time and the size of a forest on a long table.
MAX_DRAWS_PER_TREE = 30_000
_MAX_LEAVES_PER_TREE = 5_000
_MAX_TARGET = 1e299  # as in regression


class ImputedColumn(NamedTuple):
    feature_index: int
    missing_rows: Array
    training_rows: Array  # the observed rows, without infinities and pooled categories


class ImputationChain:
    """The encoded values of a table and their ranks, including the latest imputed values.

    The table is ranked once. An imputed value takes the rank of the nearest observed value.
    """

    def __init__(self, features: tuple[Feature, ...], values: Array, table: RankedTable) -> None:
        self.features = features
        self.values = values
        self._table = table

    @classmethod
    def from_frame(
        cls, frame: pl.DataFrame, features: tuple[Feature, ...], workers: Workers
    ) -> "ImputationChain":
        values = read_value_matrix(ColumnReader(features), frame)
        return cls(features, values, rank_table(values, features, workers))

    def copy(self) -> "ImputationChain":
        table = self._table._replace(ranks=self._table.ranks.copy())
        return ImputationChain(self.features, self.values.copy(), table)

    def describe_column(self, feature_index: int) -> ImputedColumn | None:
        """Return the rows of a column before imputation, or None if no forest can predict it."""
        values = self.values[feature_index]
        n_categories = self.features[feature_index].n_categories
        training_rows = np.flatnonzero(np.abs(values) <= (n_categories or _MAX_TARGET))
        if not len(training_rows) or n_categories > MAX_CLASSES:
            return None
        return ImputedColumn(feature_index, np.flatnonzero(np.isnan(values)), training_rows)

    def write_cells(self, column: ImputedColumn, fill_values: Array) -> None:
        self.values[column.feature_index, column.missing_rows] = fill_values
        distinct_values, ranks = get_values_and_ranks(
            self._table, self._table.columns[column.feature_index]
        )
        with np.errstate(invalid="ignore"):
            midpoints = distinct_values[:-1] / 2 + distinct_values[1:] / 2
        ranks[column.missing_rows] = np.searchsorted(midpoints, fill_values) + 1

    def train_forest(
        self,
        column: ImputedColumn,
        row_indices: Array,
        settings: Bagging,
        seed: np.uint64,
        workers: Workers,
        dropout_rate: float = 0,
        offsets: Array | None = None,
    ) -> GroupForest:
        """Return a forest that predicts `column` from the others, trained on `row_indices`.

        At least the fraction `dropout_rate` of each predictor is masked as missing. `offsets`, one
        per row of the table, are subtracted from the targets.
        """
        feature_index = column.feature_index
        feature = self.features[feature_index]
        n_rows = self._table.n_rows
        # The trainer never samples an empty column, which excludes these without a copy of ranks.
        column_records = self._table.columns.copy()
        column_records["n_values"][
            [predictor.source_name == feature.name for predictor in self.features]
        ] = 0
        table = self._mask_predictors(column, dropout_rate, seed)._replace(columns=column_records)
        observed_targets = self.values[feature_index, row_indices] - (feature.n_categories > 0)
        if offsets is not None:
            observed_targets -= offsets[row_indices]
        targets = np.full(n_rows, observed_targets[0])
        targets[row_indices] = observed_targets
        training_data = TrainingData(
            features=self.features,
            table=table,
            targets=targets,
            weights=None,
            exposures=None,
            clusters=None,
            row_indices=np.arange(n_rows),
            excluded_row_indices=np.empty(0, np.int64),
            n_input_rows=n_rows,
        )
        n_draws = min(
            compute_fraction_count(len(row_indices), settings.sample_fraction), MAX_DRAWS_PER_TREE
        )
        leaf_size = max(settings.min_leaf_size or 1, n_draws // _MAX_LEAVES_PER_TREE)
        trainer = Trainer(
            [training_data],
            build_column_response(feature),
            replace(settings, sample_fraction=n_draws / len(row_indices), min_leaf_size=leaf_size),
        )
        return trainer.train_forests([trainer.build_sample(0, row_indices, seed)], workers)[1][0]

    def _mask_predictors(
        self, column: ImputedColumn, dropout_rate: float, seed: np.uint64
    ) -> RankedTable:
        """Return the table with each predictor missing as often as in `column.missing_rows`.

        If two columns are always missing together, a forest would otherwise predict one from the
        other, and ignore the columns that are observed where it is needed.
        """
        is_missing = np.isnan(self.values[:, column.missing_rows])
        is_missing[column.feature_index] = False
        if not (dropout_rate or is_missing.any()):
            return self._table
        table = self._table._replace(ranks=self._table.ranks.copy())
        target_rates = is_missing.sum(axis=1) / max(len(column.missing_rows), 1)
        rng = np.random.default_rng([int(seed), 0])
        row_uniforms = rng.random(table.n_rows)  # shared, so that columns are masked together
        for feature_index, target_rate in enumerate(target_rates):
            ranks = get_values_and_ranks(table, table.columns[feature_index])[1]
            observed_rate = np.mean(ranks[column.training_rows] > 0) if target_rate else 1
            if observed_rate > 1 - target_rate:
                ranks[row_uniforms >= (1 - target_rate) / observed_rate] = MISSING
            if dropout_rate:
                ranks[rng.random(table.n_rows) < dropout_rate] = MISSING
        return table

    def predict_out_of_bag(
        self, forest: GroupForest, row_indices: Array, workers: Workers
    ) -> Predictions:
        """Predict the sorted, distinct `row_indices` with a `forest` from `train_forest`."""
        assert isinstance(forest.source, TrainingState)
        row_source = build_oob_row_source(
            forest, self.features, forest.source, row_indices, workers
        )
        selection = select_trees(forest.trees.n_members)
        return compute_predictions([row_source], len(row_indices), selection, [], workers)
