"""Reading a frame's features for prediction, with warnings about anomalous input columns."""

from collections.abc import Hashable

import numpy as np
import polars as pl

from polars_bag.data.column_access import get_aliased_column
from polars_bag.data.column_reader import Ambiguities, Columns
from polars_bag.data.dtypes import is_timestamp, to_numeric_array
from polars_bag.data.groups import partition_rows
from polars_bag.diagnostics import prediction_inputs
from polars_bag.forest.state import GroupForest, ModelState
from polars_bag.runtime.checks import InputError, format_list
from polars_bag.runtime.types import Array


class InputReader:
    """Reads the input batches of one call, and emits each warning at most once."""

    def __init__(self, model_state: ModelState, strict: bool) -> None:
        self.model_state = model_state
        self._is_strict = strict
        self._warning_tokens: dict[Hashable, object] = {}

    def read_features(self, frame: pl.DataFrame) -> tuple[Columns, list[tuple[int, Array]]]:
        """Return the feature arrays of `frame`, and (group index, row indices) for each group.

        If the model has an exposure, it is the last array.
        """
        ambiguities: Ambiguities = []
        feature_arrays = self.model_state.reader.read_frame(frame, ambiguities)
        routes = self.route_rows(frame)
        for ambiguity in ambiguities:
            if self._is_first_warning(("spelling", ambiguity.column_name)):
                prediction_inputs.warn_ambiguous_spelling(ambiguity)
        if frame.height > 1 and routes:
            self._warn_if_columns_empty(
                frame, feature_arrays, [group_index for group_index, _ in routes]
            )
        if (exposure := self.model_state.response.exposure) is None:
            return feature_arrays, routes
        # Rows with a missing exposure are not routed to a forest, so their predictions are null.
        exposures = exposure.read_exposures(frame)
        routes = [
            (group_index, row_indices[~np.isnan(exposures[row_indices])])
            for group_index, row_indices in routes
        ]
        return [*feature_arrays, exposures], [route for route in routes if len(route[1])]

    def route_rows(self, frame: pl.DataFrame) -> list[tuple[int, Array]]:
        model_state = self.model_state
        if not model_state.by:
            return [(0, np.arange(frame.height))]
        keys, row_indices_by_group = partition_rows(frame, model_state.by)
        group_indices = model_state.find_group_indices(keys)
        if self._is_strict and None in group_indices:
            unknown_keys = [
                key
                for key, group_index in zip(keys.rows(named=True), group_indices, strict=True)
                if group_index is None
            ]
            raise InputError(
                f"the model has no forest for the group {format_list(unknown_keys)}, which was "
                "absent from the training data or had no usable row; filter out its rows, or pass "
                "`strict=False`"
            )
        return [
            (group_index, row_indices)
            for group_index, row_indices in zip(group_indices, row_indices_by_group, strict=True)
            if group_index is not None
        ]

    def _is_first_warning(self, warning_key: Hashable) -> bool:
        # `setdefault` is atomic, so only one of several concurrent batches gets its token back.
        token = object()
        return self._warning_tokens.setdefault(warning_key, token) is token

    def warn_if_times_exceed_training_range(
        self, frame: pl.DataFrame, routes: list[tuple[int, Array]]
    ) -> None:
        """Warn if a date or datetime feature of `frame` exceeds its training range.

        Prediction intervals assume exchangeability, which fails for rows after the training range.
        """
        for j, feature in enumerate(self.model_state.features):
            if not is_timestamp(feature.dtype) or ("time", j) in self._warning_tokens:
                continue
            series = get_aliased_column(frame, feature.name)
            if not series.dtype.is_temporal():  # the column is all null
                continue
            times = to_numeric_array(series, series.dtype)
            if any(
                prediction_inputs.exceeds_training_range(
                    self.model_state.forests[group_index].source.profile.get(feature.name),
                    times[row_indices],
                )
                for group_index, row_indices in routes
            ) and self._is_first_warning(("time", j)):
                prediction_inputs.warn_time_range_exceeded(feature.name)

    def _warn_if_columns_empty(
        self, frame: pl.DataFrame, feature_arrays: Columns, group_indices: list[int]
    ) -> None:
        features = self.model_state.features
        unknown_codes = self.model_state.unknown_category_codes
        first_row = (
            feature_arrays[:, 0]
            if isinstance(feature_arrays, np.ndarray)
            else [array[0] for array in feature_arrays]
        )
        empty_column_names = []
        for j in np.flatnonzero(np.isnan(first_row) | (first_row == unknown_codes)).tolist():
            is_unknown = feature_arrays[j] == unknown_codes[j]
            if (
                features[j].derivation
                or j in self._warning_tokens
                or not (is_unknown | np.isnan(feature_arrays[j])).all()
            ):
                continue
            unknown_values = get_aliased_column(frame, features[j].name).filter(is_unknown).unique()
            forests = [self.model_state.forests[group_index] for group_index in group_indices]
            feature_indices = self.model_state.append_derived_indices([j])
            # The column is reported only if it is anomalous for the forest of every group.
            if all(
                _uses_any_feature(forest, feature_indices)
                and prediction_inputs.is_empty_column_anomalous(
                    forest.source.profile.get(features[j].name), unknown_values, frame.height
                )
                for forest in forests
            ) and self._is_first_warning(j):
                empty_column_names.append(features[j].name)
        if empty_column_names:
            prediction_inputs.warn_empty_columns(empty_column_names)


def _uses_any_feature(forest: GroupForest, feature_indices: Array) -> bool:
    return bool(np.isin(forest.trees.nodes["column_slot"], feature_indices + 1).any())
