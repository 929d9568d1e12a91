"""SHAP values: the contribution of each feature to each row's prediction."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, Literal, NamedTuple

import numpy as np
import polars as pl

from polars_bag.data.column_access import get_aliased_column, hstack_columns
from polars_bag.data.dtypes import to_strings
from polars_bag.data.groups import partition_by_key
from polars_bag.forest.inspection.member_contributions import average_member_contributions
from polars_bag.forest.inspection.shap_rescaling import (
    RawExplainer,
    compute_output_contributions,
    depends_on_all_classes,
)
from polars_bag.forest.inspection.vector_contributions import build_mean_model, match_predictions
from polars_bag.forest.prediction.input_reader import InputReader
from polars_bag.forest.prediction.outputs import Output
from polars_bag.forest.prediction.prediction import compute_predictions
from polars_bag.forest.prediction.row_sources import RowSource, build_frame_row_source
from polars_bag.forest.prediction.tree_selection import select_trees
from polars_bag.forest.state import ModelState
from polars_bag.kernels.inspection.shap import (
    EDGE_DTYPE,
    SHAP_BATCH_ROWS,
    ShapBuffers,
    add_forest_shap_values,
    compute_path_statistics,
)
from polars_bag.kernels.tree.layout import Trees
from polars_bag.kernels.tree.members import compute_score_indices
from polars_bag.runtime.checks import (
    InputError,
    validate_cell_count,
    validate_choice,
    validate_integer,
)
from polars_bag.runtime.memory import allocate_aligned
from polars_bag.runtime.parallel import Workers, get_stop_flag, split_range
from polars_bag.runtime.types import Array
from polars_bag.tasks.registry import require_capability, require_support

# Gauss-Legendre quadrature with n points is exact for a tree path with up to 2n features. More than
# 8 points change the result only by rounding error, unless paths have dozens of features.
_SUFFICIENT_QUADRATURE_POINTS = 8
_MAX_QUADRATURE_POINTS = 16
_SECONDS_PER_NODE = 2e-9  # per node and row
_MAX_NODE_VISITS = 1e12  # per eager call; about 30 minutes on one thread
REASON_DTYPE = pl.Struct({"feature": pl.String, "value": pl.String, "contribution": pl.Float64})

Direction = Literal["both", "positive", "negative"]
_SORT_KEYS: dict[str, Callable[[Array], Array]] = {
    "both": np.abs,
    "positive": np.positive,
    "negative": np.negative,
}


@cache
def _build_quadrature_table() -> Array:
    """Return Gauss-Legendre points t in [0, 1], weights and 1 / (1 - t), indexed by point count."""
    quadrature_table = np.zeros((_MAX_QUADRATURE_POINTS + 1, 3, _MAX_QUADRATURE_POINTS))
    for point_count in range(1, _MAX_QUADRATURE_POINTS + 1):
        quadrature_points, quadrature_weights = np.polynomial.legendre.leggauss(point_count)
        quadrature_table[point_count, :, :point_count] = (
            (quadrature_points + 1) / 2,
            quadrature_weights / 2,
            2 / (1 - quadrature_points),
        )
    return quadrature_table


class _PathStatistics(NamedTuple):
    point_counts: Array  # quadrature points per tree
    max_depth: int
    max_node_count: int  # node count of the largest tree
    score_indices: Array  # per tree: the score that it adds to


def _compute_path_statistics(trees: Trees, input_column_indices: Array) -> _PathStatistics:
    max_node_count = int(np.diff(trees.starts[:, 0]).max())
    path_sizes = np.empty((len(trees.starts) - 1, 2), np.int64)
    column_bitsets = np.empty(
        (max_node_count, min(input_column_indices.max() // 32 + 1, 4)), np.int64
    )
    compute_path_statistics(
        trees,
        input_column_indices,
        np.empty((max_node_count, 2), np.int64),
        column_bitsets,
        path_sizes,
    )
    path_column_counts = np.minimum(path_sizes[:, 1], input_column_indices.max() + 1)
    max_point_counts = np.clip(
        path_column_counts // 8 + 4, _SUFFICIENT_QUADRATURE_POINTS, _MAX_QUADRATURE_POINTS
    )
    return _PathStatistics(
        np.clip((path_column_counts + 1) // 2, 1, max_point_counts),
        int(path_sizes[:, 0].max()),
        max_node_count,
        compute_score_indices(trees.members)
        if trees.is_boosted
        else np.zeros(len(path_sizes), int),
    )


class Explainer:
    """Computes the SHAP values of a DataFrame, or of each batch of a lazy query."""

    def __init__(
        self,
        input_reader: InputReader,
        model_state: ModelState,
        label: Any,
        top: int | None,
        direction: Direction,
    ) -> None:
        """Validate the options. `model_state` may differ from the reader's only in `threshold`."""
        self._input_reader = input_reader
        self._model_state = model_state
        response = model_state.response
        require_support(response.task, "explain")
        self._mean_model = build_mean_model(model_state)
        if label is not None:
            require_capability(response.task, "label")
        validate_choice("direction", direction, _SORT_KEYS)
        self._class_index = None if label is None else response.get_class_index("label", label)
        self._direction = direction
        feature_count = len(model_state.feature_names)
        self._top_count = None if direction == "both" else feature_count
        if top is not None:
            self._top_count = min(validate_integer("top", top, 1), feature_count)

    @property
    def schema(self) -> dict[str, Any]:
        response = self._model_state.response
        contributions_dtype = pl.Struct(dict.fromkeys(self._model_state.feature_names, pl.Float64))
        return {
            **{f"explained_{name}": axis.dtype for name, axis in response.output_axes.items()},
            "baseline": pl.Float64(),
            **(
                {"reasons": pl.List(REASON_DTYPE)}
                if self._top_count
                else {"contributions": contributions_dtype}
            ),
        }

    def validate_cost(self, frame: pl.DataFrame) -> None:
        """Raise if explaining `frame` would exceed `_MAX_NODE_VISITS`.

        Each row visits every node of its forest, so the cost is row count times node count.
        """
        node_counts = [len(forest.trees.nodes) for forest in self._model_state.forests]
        if frame.height * max(node_counts) <= _MAX_NODE_VISITS:
            return
        n_visits = sum(
            node_counts[group_index] * len(row_indices)
            for group_index, row_indices in self._input_reader.route_rows(frame)
        )
        if n_visits > _MAX_NODE_VISITS:
            raise InputError(
                f"explaining {frame.height:,} rows would visit {n_visits:.1e} nodes, exceeding the "
                f"limit of {_MAX_NODE_VISITS:.0e}; take a sample of `frame`, or stream a LazyFrame"
            )

    def __call__(self, frame: pl.DataFrame) -> pl.DataFrame:
        model_state = self._model_state
        output_width = self._top_count or len(self._model_state.feature_names)
        validate_cell_count(
            "the result", frame.height * output_width, "pass a LazyFrame to stream it"
        )
        baselines = np.full(frame.height, np.nan)
        contribution_matrix = np.zeros((frame.height, output_width))
        top_column_indices = np.zeros(contribution_matrix.shape if self._top_count else 0, np.int32)

        class_indices, row_sources = self._build_row_sources(frame)

        def explain_task(task: tuple[RowSource, slice]) -> None:
            row_source, row_slice = task
            row_indices = row_source.row_indices[row_slice]
            forest = self._mean_model.forests[row_source.group_index]
            explain_raw_score = _make_raw_explainer(
                model_state, replace(row_source, forest=forest), row_slice
            )
            baselines[row_indices], contributions = compute_output_contributions(
                forest.task, forest.rule, explain_raw_score, class_indices[row_indices]
            )
            if row_source.forest.leaf_encoding.has_vectors:
                baselines[row_indices], contributions = match_predictions(
                    row_source, row_slice, contributions
                )
            if len(exposures := row_source.get_exposures(row_slice)):
                baselines[row_indices] *= exposures
                contributions = contributions * exposures[:, None]
            if self._top_count:
                sort_keys = _SORT_KEYS[self._direction](contributions)
                top_column_indices[row_indices] = sort_order = np.argsort(
                    -sort_keys, axis=1, kind="stable"
                )[:, :output_width]
                contributions = np.take_along_axis(contributions, sort_order, axis=1)
            contribution_matrix[row_indices] = contributions

        tasks = [
            (row_source, slice(*row_slice))
            for row_source in row_sources
            for row_slice in split_range(len(row_source.row_indices), SHAP_BATCH_ROWS)
        ]
        estimated_seconds = (
            _SECONDS_PER_NODE
            * SHAP_BATCH_ROWS
            * sum(len(row_source.forest.trees.nodes) for row_source, _ in tasks)
        )
        list(Workers.from_thread_pool().map(explain_task, tasks, estimated_seconds, "explaining"))
        is_null = np.isnan(baselines)
        if self._top_count:
            explanation_column = build_reasons_column(
                frame, model_state.feature_names, top_column_indices, contribution_matrix
            )
            if self._direction != "both":
                reason_counts = np.sum(_SORT_KEYS[self._direction](contribution_matrix) > 0, axis=1)
                explanation_column = explanation_column.list.head(pl.lit(pl.Series(reason_counts)))
            if is_null.any():
                explanation_column = pl.select(
                    pl.when(pl.Series(~is_null)).then(explanation_column)
                ).to_series()
        else:
            explanation_column = Output(
                "contributions", np.asarray, model_state.feature_names
            ).to_series(contribution_matrix, is_null)
        result_columns = [pl.Series("baseline", baselines, nan_to_null=True), explanation_column]
        for name in model_state.response.output_axes:
            class_labels = model_state.response.decode_labels(
                np.where(is_null, np.nan, class_indices)
            )
            result_columns.insert(0, class_labels.alias(f"explained_{name}"))
        return hstack_columns(result_columns)

    def _build_row_sources(self, frame: pl.DataFrame) -> tuple[Array, list[RowSource]]:
        """Return the class index to explain for each row of `frame`, and the row sources."""
        model_state = self._model_state
        feature_arrays, group_routes = self._input_reader.read_features(frame)
        selection = select_trees(model_state.n_trees)
        class_indices = np.full(frame.height, self._class_index or 0)
        if self._class_index is None and model_state.response.n_classes > 1:
            row_sources = [
                build_frame_row_source(
                    model_state, group_index, feature_arrays, row_indices, selection
                )
                for group_index, row_indices in group_routes
            ]
            predictions = compute_predictions(row_sources, frame.height, selection, []).values
            class_indices = np.nan_to_num(predictions).astype(np.intp)
        row_sources = []
        for group_index, row_indices in group_routes:
            partitions = [row_indices]
            if not depends_on_all_classes(model_state.forests[group_index].rule):
                # Partition by class, since rows of one class skip the same subtrees.
                partitions = partition_by_key(row_indices, class_indices[row_indices])
            row_sources += [
                build_frame_row_source(
                    model_state, group_index, feature_arrays, partition, selection
                )
                for partition in partitions
            ]
        return class_indices, row_sources


def _make_raw_explainer(
    model_state: ModelState, row_source: RowSource, row_slice: slice
) -> RawExplainer:
    trees = row_source.forest.trees
    sum_shap_values = partial(_sum_shap_values, model_state, row_source, row_slice)
    if trees.is_boosted:
        baselines, contributions = average_member_contributions(trees.members, *sum_shap_values(0))
        return lambda class_index: (baselines[class_index], contributions[class_index])

    def explain_class(class_index: int) -> tuple[float, Array]:
        (baseline_sum,), (shap_sums,) = sum_shap_values(class_index)
        return baseline_sum / trees.n_members, shap_sums / trees.n_members

    return explain_class


def _sum_shap_values(
    model_state: ModelState, row_source: RowSource, row_slice: slice, class_index: int
) -> tuple[Array, Array]:
    """Return each score's sums over trees: its baseline, and SHAP values (rows, columns).

    A forest has one score, for `class_index`. A boosted bag has one per member and output.
    """
    forest = row_source.forest
    trees = forest.trees
    n_rows = row_slice.stop - row_slice.start
    path_statistics = forest.path_statistics.get_or_compute(
        partial(_compute_path_statistics, forest.trees, model_state.input_column_indices)
    )
    block_values = np.empty((len(model_state.features), n_rows))
    padded_values = np.zeros((len(model_state.features), SHAP_BATCH_ROWS))
    row_source.write_values(row_slice, block_values)
    padded_values[:, :n_rows] = block_values
    depth_count = path_statistics.max_depth + 1
    max_point_count = int(path_statistics.point_counts.max())
    path_products, subtree_sums, path_indicators = (
        allocate_aligned(depth_count * buffer_width * SHAP_BATCH_ROWS, np.float64).reshape(
            depth_count, -1
        )
        for buffer_width in (max_point_count, max_point_count, 1)
    )
    path_products[0] = 1
    subtree_sums[0] = 0
    path_indicators[0] = 1
    buffers = ShapBuffers(
        edges=np.ones(depth_count, EDGE_DTYPE),
        coefficients=np.empty((depth_count, 4, max_point_count)),
        is_satisfied=path_indicators,
        products=path_products,
        sums=subtree_sums,
        means=np.empty((path_statistics.max_node_count, 1)),
        node_stack=np.empty((depth_count + 2, 3), np.int64),
    )
    baselines = np.zeros(trees.members.has_output.size or 1)
    out = np.zeros((len(baselines), len(model_state.feature_names), SHAP_BATCH_ROWS))
    with get_stop_flag() as stop_flag:
        add_forest_shap_values(
            trees,
            0 if trees.is_boosted else forest.rule.n_classes,
            class_index,
            model_state.input_column_indices,
            _build_quadrature_table(),
            path_statistics.point_counts,
            padded_values,
            n_rows,
            buffers,
            path_statistics.score_indices,
            baselines,
            out,
            stop_flag,
        )
    return baselines, out[:, :, :n_rows].swapaxes(1, 2)


def build_reasons_column(
    frame: pl.DataFrame,
    feature_names: Sequence[str],
    top_column_indices: Array,
    contributions: Array,
) -> pl.Series:
    if not frame.height:
        return pl.Series("reasons", dtype=pl.List(REASON_DTYPE))
    column_indices = top_column_indices.ravel()
    value_strings = np.empty(top_column_indices.size, object)
    for cell_indices in partition_by_key(np.arange(len(column_indices)), column_indices):
        value_strings[cell_indices] = to_strings(
            get_aliased_column(frame, feature_names[column_indices[cell_indices[0]]])[
                cell_indices // top_column_indices.shape[1]
            ]
        )
    struct_fields = {
        "feature": pl.Series(feature_names)[column_indices],
        "value": pl.Series(value_strings.tolist(), dtype=pl.String),
        "contribution": contributions.ravel(),
    }
    return (
        pl.DataFrame(struct_fields)
        .to_struct("reasons")
        .reshape(top_column_indices.shape)
        .arr.to_list()
    )
