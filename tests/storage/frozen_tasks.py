"""Golden files of the models that format 3 introduced, and the calls whose outputs are recorded.

They must never be regenerated. `python -m tests.storage.frozen_tasks` writes the missing ones.
"""

import json
import warnings

import polars as pl

import polars_bag as pb
from tests.storage.frozen import FORMAT_DIRECTORIES, make_rows

FEATURES = ["float", "huge", "day", "flag", "text"]
INCOMPLETE_COLUMNS = ["float", "day", "text", "y"]
OPTIONS = {"features": FEATURES, "n_trees": 4, "max_depth": 3, "seed": 0}
BOOSTING_OPTIONS = OPTIONS | {"boost": True, "n_rounds": 3}


def make_task_rows(row_indices):
    return make_rows(row_indices).with_columns(
        count=pl.col("y").floor(),
        exposure=pl.col("w") + 0.5,
        is_high=pl.col("y") > 3,
        indicator=pl.col("subject") % 3 > 0,
    )


def fit_task_models():
    bag = make_task_rows(range(400)).bag
    monotone_model = bag.fit("is_high", monotone={"float": 1}, **OPTIONS)
    return {
        "default-regression": bag.fit("y", **OPTIONS),
        "many-categories-whole": make_task_rows(range(2200)).bag.fit(
            "y", features="name", categorical="name", n_trees=2, max_depth=2, seed=0
        ),
        "monotone-threshold": monotone_model.with_threshold(0.3),
        "boosted-classes": bag.fit("label", **BOOSTING_OPTIONS),
        "boosted-whole": bag.fit("y", monotone={"float": -1}, **BOOSTING_OPTIONS),
        "boosted-poisson": bag.fit("count", exposure="exposure", **BOOSTING_OPTIONS),
        "poisson-whole": bag.fit("count", exposure="exposure", **OPTIONS),
        "survival": bag.fit("y", event="indicator", **OPTIONS),
        "survival-whole": bag.fit("y", event="indicator", by="site", **OPTIONS),
        "causal": bag.fit("y", treatment="indicator", **OPTIONS),
        "causal-whole": bag.fit("y", treatment="indicator", propensity=0.6, **OPTIONS),
        "imputer": make_rows(range(60)).select(INCOMPLETE_COLUMNS).bag.fit_imputer(seed=0),
        "anomaly": bag.fit(task="anomaly", features=["float", "day", "text"], n_trees=4, seed=0),
    }


def compute_task_outputs(model, name):
    """Return the results of `model` on fixed rows, as JSON values."""
    rows = make_task_rows(range(1020, 1044))
    with warnings.catch_warnings(action="ignore"):
        if isinstance(model, pb.Imputer):
            results = [rows.select(INCOMPLETE_COLUMNS).bag.impute(model)]
        elif isinstance(model, pb.AnomalyForest):
            results = [rows.bag.anomaly_score(model, top=2)[:, rows.width :]]
        else:
            options = {"times": [1, 3, 5]} if name.startswith("survival") else {"interval": 0.8}
            options |= {"probabilities": True} if model.classes else {}
            results = [rows.bag.predict(model, **options)[:, rows.width :]]
            if name.endswith("whole"):
                results.append(model.oob_predict().head(24))
    return [json.loads(result.write_json()) for result in results]


if __name__ == "__main__":
    for name, model in fit_task_models().items():
        path = FORMAT_DIRECTORIES[3] / f"task-{name}.bag"
        if not path.exists():
            model.save(path, **({"training_data": True} if name.endswith("whole") else {}))
            outputs = compute_task_outputs(model, name)
            path.with_suffix(".json").write_text(json.dumps(outputs) + "\n")
