"""Real and synthetic datasets for the benchmarks."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import polars as pl

# Response column of each public dataset, read as NAME.parquet from the directory argument.
RESPONSES = {
    "iris": "species",
    "imports85": "price",
    "penguins": "species",
    "ionosphere": "Class",
    "breast_cancer": "Class",
    "vehicle": "Class",
    "ames": "Sale_Price",
    "churn": "churn",
    "stackoverflow": "Salary",
    "check_times": "check_time",
    "spam": "type",
    "letter": "lettr",
    "adult": "income",
    "diamonds": "price",
    "flights": "arr_delay",
}
# No kernel was tuned on these.
HELD_OUT_RESPONSES = {
    "california": "median_house_value",
    "bank_marketing": "y",
    "car_claims": "numclaims",
    "mammography": "calcification",
    "support": "death",
    "rotterdam": "dtime",
    "hillstrom": "visit",
    "airline": "Passengers",
}
TIMING_DATASETS = (
    "vehicle",
    "ames",
    "spam",
    "churn",
    "stackoverflow",
    "check_times",
    "letter",
    "adult",
    "diamonds",
    "flights",
)
BUNDLED_DATA_DIRECTORY = Path(__file__).parent.parent / "examples" / "data"


@dataclass
class Dataset:
    """A dataset whose first 75% of rows are the training set and the rest the test set."""

    name: str
    frame: pl.DataFrame
    response: str = "y"

    @property
    def is_regression(self) -> bool:
        return self.frame[self.response].dtype.is_numeric()

    @property
    def n_train(self) -> int:
        return self.frame.height * 3 // 4

    @cached_property
    def train(self) -> pl.DataFrame:
        return self.frame[: self.n_train].rechunk()

    @cached_property
    def test(self) -> pl.DataFrame:
        return self.frame[self.n_train :].rechunk()

    def to_numpy_splits(self, *, keep_nan: bool = False) -> tuple[np.ndarray, ...]:
        """Return `(X_train, y_train, X_test, y_test)`, with float32 features.

        Strings become ordinal codes. Unless `keep_nan`, missing values become the column minimum
        minus 1.
        """
        encoded_frame = self.frame.select(
            (pl.col(name) if dtype.is_numeric() else pl.col(name).rank("dense") - 1).cast(
                pl.Float64
            )
            for name, dtype in self.frame.schema.items()
        )
        X = encoded_frame.drop(self.response).to_numpy().astype(np.float32, order="C")
        if not keep_nan:
            X = np.where(np.isnan(X), np.nanmin(X, axis=0) - 1, X)
        y = (
            encoded_frame[self.response]
            .to_numpy()
            .astype(np.float64 if self.is_regression else np.int64)
        )
        return X[: self.n_train], y[: self.n_train], X[self.n_train :], y[self.n_train :]


def load_real_datasets(data_directory: Path | None, names: tuple[str, ...]) -> Iterator[Dataset]:
    """Yield each dataset in `names` that exists in `data_directory` or in examples/data."""
    for name in names:
        if data_directory and (data_directory / f"{name}.parquet").exists():
            frame = pl.read_parquet(data_directory / f"{name}.parquet")
        elif (BUNDLED_DATA_DIRECTORY / f"{name}.csv").exists():
            frame = pl.read_csv(BUNDLED_DATA_DIRECTORY / f"{name}.csv")
        else:
            continue
        if name in ("iris", "imports85"):  # these files are sorted
            frame = frame[np.random.default_rng(0).permutation(frame.height)]
        frame = frame.drop("package", strict=False)  # the ID column of check_times
        response = (RESPONSES | HELD_OUT_RESPONSES)[name]
        yield Dataset(name, frame.drop_nulls(response), response)


def make_friedman(
    n_rows: int, n_columns: int = 20, n_classes: int = 0, seed: int = 0
) -> pl.DataFrame:
    """Generate Friedman #1 data. If `n_classes` is nonzero, bin `y` into equal-sized classes."""
    rng = np.random.default_rng(seed)
    x = [rng.random(n_rows) for _ in range(n_columns)]
    y = 10 * np.sin(np.pi * x[0] * x[1]) + 20 * (x[2] - 0.5) ** 2 + 10 * x[3] + 5 * x[4]
    y += rng.normal(size=n_rows)
    response = pl.Series(y)
    if n_classes:
        bin_edges = np.quantile(y, np.linspace(0, 1, n_classes + 1)[1:-1])
        response = "class " + pl.Series(np.searchsorted(bin_edges, y)).cast(pl.String)
    return pl.DataFrame({f"x{j}": values for j, values in enumerate(x)} | {"y": response})


def iter_standard_datasets(data_directory: Path | None) -> Iterator[Dataset]:
    yield from load_real_datasets(data_directory, TIMING_DATASETS)
    if data_directory is None:
        yield Dataset("Friedman", make_friedman(200_000))
        yield Dataset("Friedman, 2 classes", make_friedman(200_000, n_classes=2))


def iter_held_out_datasets(data_directory: Path | None) -> Iterator[Dataset]:
    for dataset in load_real_datasets(data_directory, tuple(HELD_OUT_RESPONSES)):
        # hillstrom's other outcomes leak its response, and airline's rows are in time order.
        frame = dataset.frame.drop("conversion", "spend", strict=False)
        frame = frame.sample(fraction=1, shuffle=True, seed=0)
        if frame[dataset.response].n_unique() == 2:
            frame = frame.with_columns(pl.col(dataset.response).rank("dense") == 2)
        else:  # small counts would leave the task ambiguous
            frame = frame.cast({dataset.response: pl.Float64})
        yield Dataset(dataset.name, frame, dataset.response)


def make_binary_features(n_rows: int, n_columns: int) -> pl.DataFrame:
    """Generate 0/1 columns, of which the first 20 and noise determine two balanced classes."""
    rng = np.random.default_rng(0)
    X = rng.random((n_rows, n_columns)) < rng.uniform(0.05, 0.5, n_columns)
    scores = X[:, :20] @ rng.normal(size=20) + rng.normal(size=n_rows)
    return pl.DataFrame(X.astype(np.int8)).with_columns(y=scores > np.median(scores))


def iter_small_datasets(data_directory: Path | None) -> Iterator[Dataset]:
    yield Dataset("800 rows, two classes", make_friedman(1067, 8, 2))
    yield Dataset("800 rows, numeric", make_friedman(1067, 8))
    yield Dataset("200 binary columns", make_binary_features(4000, 200))
    for dataset in iter_held_out_datasets(data_directory):
        if dataset.name == "airline":  # without calendar components, like the baselines
            frame = dataset.frame.cast({pl.Date: pl.Int32})
            yield Dataset("airline, dates as integers", frame, dataset.response)


def iter_edge_case_datasets() -> Iterator[Dataset]:
    """Yield synthetic datasets with edge cases that the real datasets do not cover."""
    x = pl.exclude("y")
    yield Dataset("Friedman, 200,000 rows", make_friedman(200_000))
    yield Dataset("1,000 columns", make_friedman(8000, 1000, 2))
    yield Dataset("5,000 columns, 200 rows", make_friedman(200, 5000, 2))
    yield Dataset("100 classes", make_friedman(30_000, n_classes=100))
    yield Dataset(
        "mostly zeros",
        make_friedman(50_000, 100, 2).with_columns(pl.when(x > 0.9).then(x).otherwise(0)),
    )
    for n_categories in (500, 5000):
        # Hash the codes, or the baselines' ordinal encoding would leak the order of the values.
        category_codes = (
            (pl.col("x0", "x3", "x7") * n_categories).cast(pl.Int64).hash().cast(pl.String)
        )
        frame = make_friedman(100_000, 10).with_columns(("k" + category_codes).name.keep())
        yield Dataset(f"strings, {n_categories:,} categories", frame)
    category_names = ("k" + (x * 8).cast(pl.Int64).cast(pl.String)).cast(pl.Categorical)
    yield Dataset(
        "30 Categoricals", make_friedman(30_000, 30, 2).with_columns(category_names.name.keep())
    )
    yield Dataset(
        "a third nulls", make_friedman(50_000).with_columns(pl.when(x * 1e6 % 3 >= 1).then(x))
    )
    friedman_frame = make_friedman(100_000)
    yield Dataset(
        "sorted rows",
        pl.concat([friedman_frame[:75_000].sort("y"), friedman_frame[75_000:].sort("x3")]),
    )
    yield Dataset("1 million rows", make_friedman(1_333_334, n_classes=2))
