"""What default survival and causal model files reveal about their training rows.

python -m benchmarks.disclosure [--only guesses membership]

A control is the same measurement with a model of other rows from the same distribution.
"""

import itertools
from pathlib import Path
from unittest.mock import patch

import numpy as np
import polars as pl
from scipy.stats import mannwhitneyu

import polars_bag as pb
from benchmarks.harness import print_header, print_row, run_benchmarks
from polars_bag.api.forest import get_model_state
from polars_bag.forest.prediction.row_blocks import find_block_leaves, read_block
from polars_bag.forest.prediction.row_sources import build_frame_row_source
from polars_bag.forest.prediction.tree_selection import select_trees
from polars_bag.runtime.types import Array
from polars_bag.tasks.survival import get_time_grid
from polars_bag.tasks.time_grid import TimeGrid

RANGES = {"age": (20, 65), "grade": (1, 9), "children": (0, 4), "illness": (0, 2)}
FEATURES = list(RANGES)
CANDIDATES = pl.DataFrame(
    list(itertools.product(*itertools.starmap(range, RANGES.values()))), FEATURES, orient="row"
)
TASK_OPTIONS = {
    "regression": {},
    "survival": {"event": "flag"},
    "causal": {"treatment": "flag", "propensity": 0.7},
}
NOISE_SCALES = {"low": 4000, "high": 40_000}
TABLE_COUNT = 5
GUESS_COUNT = 10  # per regression model, and per arm of a causal model


def make_table(seed: int, noise_scale: float, row_count: int = 500) -> pl.DataFrame:
    """Return `FEATURES`, a positive response `y`, and a `flag` that is true in 70% of the rows."""
    rng = np.random.default_rng(seed)
    table = pl.DataFrame({name: rng.integers(*RANGES[name], row_count) for name in FEATURES})
    means = 250_000 + pl.col("grade") * 9000 + pl.col("age") * 300
    return table.with_columns(
        y=means + rng.normal(0, noise_scale, row_count), flag=rng.random(row_count) < 0.7
    )


def fit_model(table: pl.DataFrame, task: str) -> pb.Forest:
    return pb.Bag(table).fit("y", features=FEATURES, seed=0, **TASK_OPTIONS[task])  # type: ignore[arg-type]


def read_leaves(model: pb.Forest, frame: pl.DataFrame) -> tuple[Array, Array]:
    """Return the vector of each node, and per tree and row of `frame` the index of its leaf."""
    model_state = get_model_state(model)
    (forest,) = model_state.forests
    selection = select_trees(model.n_trees)
    columns = model_state.reader.read_frame(frame)
    row_source = build_frame_row_source(model_state, 0, columns, np.arange(len(frame)), selection)
    block = read_block(row_source, slice(0, len(frame)), selection)
    vectors = [
        forest.leaf_encoding.compute_node_means(forest.trees, i) for i in range(model.n_trees)
    ]
    return np.concatenate(vectors), find_block_leaves(row_source, block)


def get_grid(model: pb.Forest) -> TimeGrid:
    grid = get_time_grid(get_model_state(model).response.task)
    assert grid is not None
    return grid


def assign_cells(model: pb.Forest, table: pl.DataFrame) -> Array:
    return get_grid(model).assign_cells(table["y"].to_numpy(), table["flag"].to_numpy())


def check_guesses(
    candidate_indices: Array, labels: Array, table: pl.DataFrame, row_labels: Array
) -> list[bool]:
    """Return whether each candidate and its label are the features and label of a row."""
    rows = set(zip(table.select(FEATURES).rows(), row_labels, strict=True))
    guesses = zip(CANDIDATES[candidate_indices].rows(), labels, strict=True)
    return [guess in rows for guess in guesses]


def guess_survival_rows(model: pb.Forest, table: pl.DataFrame) -> list[bool]:
    """Per cell, guess the candidate whose leaves have that cell in the most trees."""
    vectors, leaf_indices = read_leaves(model, CANDIDATES)
    guesses = (vectors > 0)[leaf_indices].sum(axis=0).argmax(axis=0)
    return check_guesses(guesses, np.arange(len(guesses)), table, assign_cells(model, table))


def compute_arm_means(vectors: Array) -> Array:
    """Return each node's mean scaled Y in the control and in the treated arm; NaN without rows."""
    weight, w, y, wy, _ = vectors.T
    other_w = np.array([[0.3], [-0.7]])  # the other arm's W, which cancels that arm's terms
    denominators = w - other_w * weight
    return np.asarray((wy - other_w * y) / np.where(abs(denominators) > 1e-4, denominators, np.nan))


def locate_frequent_values(node_values: Array, leaf_indices: Array) -> tuple[Array, Array]:
    """Return the leaves' most frequent values, and the candidate with each in the most trees."""
    leaf_values = node_values[np.flatnonzero(np.bincount(leaf_indices.ravel()))]
    values, counts = np.unique(leaf_values[~np.isnan(leaf_values)], return_counts=True)
    values = values[np.argsort(-counts, kind="stable")[:GUESS_COUNT]]
    guesses = [(node_values == value)[leaf_indices].sum(axis=0).argmax() for value in values]
    return values, np.array(guesses)


def guess_regression_rows(model: pb.Forest, table: pl.DataFrame) -> list[bool]:
    """Guess candidates, and the quintiles of their responses, from frequent leaf means."""
    vectors, leaf_indices = read_leaves(model, CANDIDATES)
    values, guesses = locate_frequent_values(vectors.ravel().round(4), leaf_indices)
    edges = np.quantile(table["y"], [0.2, 0.4, 0.6, 0.8])
    return check_guesses(guesses, edges.searchsorted(values), table, edges.searchsorted(table["y"]))


def guess_causal_rows(model: pb.Forest, table: pl.DataFrame) -> list[bool]:
    """Guess candidates and their arms from the frequent means of each arm."""
    vectors, leaf_indices = read_leaves(model, CANDIDATES)
    arm_means = compute_arm_means(vectors).round(6)
    guesses = np.concatenate(
        [locate_frequent_values(means, leaf_indices)[1] for means in arm_means]
    )
    arms = np.repeat([False, True], GUESS_COUNT)
    return check_guesses(guesses, arms, table, table["flag"].to_numpy())


def compute_membership_auc(task: str, seed: int, noise_scale: float) -> float:
    """Return the AUC for telling training rows from new ones by their fit relative to a control."""
    train, other, test = (make_table(seed + shift, noise_scale) for shift in (0, 1000, 2000))
    rows = pl.concat([train, test])
    model = fit_model(train, task)
    if task == "survival":
        with patch.object(TimeGrid, "from_rows", return_value=get_grid(model)):  # equal cells
            control = fit_model(other, task)
        cell_weights, control_weights = (
            vectors[leaf_indices, assign_cells(model, rows)].mean(axis=0)
            for vectors, leaf_indices in (read_leaves(model, rows), read_leaves(control, rows))
        )
        scores = (cell_weights + 0.01) / (control_weights + 0.01)
    else:
        predictions, control_predictions, control_means = (
            pb.Bag(rows).predict(forest)["prediction"].to_numpy()
            for forest in (model, fit_model(other, task), fit_model(other, "regression"))
        )
        targets = rows["y"].to_numpy()
        factors = rows["flag"].to_numpy() - 0.7 if task == "causal" else 1
        targets = targets - control_means if task == "causal" else targets
        scores = (targets - factors * control_predictions) ** 2 - (
            targets - factors * predictions
        ) ** 2
    statistic = mannwhitneyu(scores[: len(train)], scores[len(train) :]).statistic
    return float(statistic / len(train) / len(test))


def measure_precision(task: str, noise_scale: float, table_count: int) -> tuple[float, float]:
    """Return the fraction of correct guesses from the model, and from the control."""
    guess_rows = {
        "regression": guess_regression_rows,
        "survival": guess_survival_rows,
        "causal": guess_causal_rows,
    }[task]
    results: tuple[list[bool], list[bool]] = [], []
    for seed in range(table_count):
        tables = [make_table(seed + shift, noise_scale) for shift in (0, 1000)]
        for table, is_correct in zip(tables, results, strict=True):
            is_correct += guess_rows(fit_model(table, task), tables[0])
    return float(np.mean(results[0])), float(np.mean(results[1]))


def report_guesses(directory: Path | None) -> None:
    print_header("Task", "Noise", "Precision", "Control")
    for task, (name, noise_scale) in itertools.product(TASK_OPTIONS, NOISE_SCALES.items()):
        precisions = measure_precision(task, noise_scale, TABLE_COUNT)
        print_row(task, name, *(f"{precision:.2f}" for precision in precisions))


def report_membership(directory: Path | None) -> None:
    print_header("Noise", *TASK_OPTIONS)
    for name, noise_scale in NOISE_SCALES.items():
        aucs = (
            np.mean(
                [compute_membership_auc(task, seed, noise_scale) for seed in range(TABLE_COUNT)]
            )
            for task in TASK_OPTIONS
        )
        print_row(name, *(f"{auc:.3f}" for auc in aucs))


if __name__ == "__main__":
    run_benchmarks(__doc__, {"guesses": report_guesses, "membership": report_membership})
