"""Golden model files of each format version, and the outputs recorded when they were written.

Every release must load these files and reproduce the outputs, so they must never be regenerated.
`python -m tests.storage.frozen` writes the missing files of the current format version.
"""

import json
import warnings
from decimal import Decimal
from pathlib import Path

import numpy as np
import polars as pl

import polars_bag as pb
from tests.forest.model_comparison import predict_all_outputs

FORMAT_DIRECTORIES = {
    version: Path(__file__).with_name(f"format_{version}_files") for version in (1, 2, 3)
}
MODEL_NAMES = [
    "classification",
    "classification-whole",
    "regression",
    "regression-whole",
    "weighted-whole",
    "tuned",
    "calibrated-whole",
]
MODEL_PATHS = [FORMAT_DIRECTORIES[1] / name for name in MODEL_NAMES[:5]] + [
    FORMAT_DIRECTORIES[version] / name for version in (2, 3) for name in MODEL_NAMES
]


def make_rows(row_indices):
    """Build rows without an RNG, because NumPy's random streams may change between versions."""

    def make_periodic_series(step, period):
        return pl.Series([None if i * step % 11 == 3 else i * step % period for i in row_indices])

    return pl.DataFrame(
        {
            "float": (make_periodic_series(7, 23) / 4).replace(0.0, -np.inf),
            "huge": make_periodic_series(5, 31) + 2**60,
            "instant": (make_periodic_series(3, 29) + 17 * 10**17).cast(pl.Datetime("ns", "UTC")),
            "day": make_periodic_series(13, 37).cast(pl.Date),
            "money": [Decimal(i % 19) / 4 for i in row_indices],
            "flag": [i % 5 < 2 for i in row_indices],
            "text": "é" + make_periodic_series(2, 7).cast(pl.String),
            "code": make_periodic_series(9, 13),
            "name": [f"n{i % 1030}" for i in row_indices],
            "site": [["east", None][i % 2] for i in row_indices],
            "subject": [i // 6 for i in row_indices],
            "w": [float(i % 7) for i in row_indices],
            "y": [i * i % 17 / 8 + i % 5 for i in row_indices],
            "label": pl.Series(
                ["zam"[i * i % 17 % 3] for i in row_indices], dtype=pl.Enum(list("zuma"))
            ),
        }
    )


def make_test_rows():
    return make_rows(range(1020, 1044))


def compute_outputs(model, path):
    predictions = predict_all_outputs(model, make_test_rows())
    outputs = {
        "predictions": predictions.to_dicts(),
        "rules": model.nodes([0])["rule"].head(5).to_list(),
    }
    if path.parent != FORMAT_DIRECTORIES[1]:
        outputs["psi"] = make_test_rows().bag.drift(model)["psi"].to_list()
        outputs["trials"] = model.trials.to_dicts()
    if path.name in MODEL_NAMES[5:]:
        outputs["intervals"] = (
            make_test_rows()
            .bag.predict(model, interval=0.8)[:, make_test_rows().width :]
            .to_dicts()
        )
    if path.name.endswith("whole"):
        with warnings.catch_warnings(action="ignore"):
            outputs["error"] = model.oob_error(unscored="fill")["error"].to_list()
        outputs["mask"] = np.packbits(model.oob_mask()).tobytes().hex()
    return outputs


def fit_models():
    def fit_model(frame, response, extra_features=(), **options):
        features = [*frame.columns[:8], *extra_features]
        default_options = {
            "features": features,
            "categorical": "code",
            "n_trees": 3,
            "min_leaf_size": 2,
        }
        return frame.bag.fit(response, **default_options | options)

    small_frame = make_rows(range(70))
    subsample_options = {"replace": False, "sample_fraction": 0.5}
    decision_options = {"cost": {("z", "a"): 2.5}, "class_prior": {"z": 1, "a": 2, "m": 3}}
    yield fit_model(
        make_rows(range(1100)),
        "label",
        ["name"],
        max_depth=3,
        max_features=1,
        seed=1,
        **decision_options,
    )
    cluster_options = {"by": "site", "cluster": "subject", "weights": "w", "class_prior": "uniform"}
    yield pb.merge(
        [
            fit_model(small_frame, "label", seed=1, **cluster_options),
            fit_model(small_frame, "label", seed=2, **cluster_options, **subsample_options),
        ]
    )
    yield pb.merge(
        [fit_model(small_frame[i::3], "y", by="site", weights="w", seed=i) for i in (0, 1)]
    )
    yield fit_model(small_frame, "y", seed=3)
    yield pb.merge(
        [
            fit_model(small_frame, "y", weights="w", seed=5),
            fit_model(small_frame, "y", weights="w", seed=6, **subsample_options),
        ]
    )
    daily_frame = make_rows(range(600)).with_columns(pl.int_range(600).cast(pl.Date).alias("day"))
    seasonal_frame = daily_frame.with_columns(pl.col("y") + pl.col("day").dt.weekday())
    yield fit_model(seasonal_frame, "y", tune=True, n_trees=9, max_depth=2, max_features=2, seed=7)
    yield make_rows(range(1100, 1230)).bag.calibrate(
        fit_model(make_rows(range(1100)), "label", ["name"], max_depth=3, max_features=1, seed=1)
    )


if __name__ == "__main__":
    for name, model in zip(MODEL_NAMES, fit_models(), strict=True):
        path = FORMAT_DIRECTORIES[max(FORMAT_DIRECTORIES)] / name
        if not path.with_suffix(".bag").exists():
            path.parent.mkdir(exist_ok=True)
            model.save(
                path.with_suffix(".bag"), quantiles=True, training_data=name.endswith("whole")
            )
            path.with_suffix(".json").write_text(json.dumps(compute_outputs(model, path)) + "\n")
