"""Benchmark calls for the tasks and options that need their own kind of table or model."""

from collections.abc import Callable
from functools import cache
from typing import Any, Literal

import polars as pl

import polars_bag as pb
from benchmarks.stress_cases import N_TREES, ROW_INDEX, Call, CallWithSetup, Y
from benchmarks.tables import make_friedman

Interface = Literal["eager", "lazy", "grouped"]

FEATURES = [f"x{j}" for j in range(6)]
N_GROUPS = 4
SERIES_LENGTH = 250
FIT_OPTIONS: dict[str, dict[str, Any]] = {
    "boost": {"response": "y", "boost": True, "n_trees": None},
    "monotone": {"response": "y", "monotone": {"x3": 1}},
    "exposure": {"response": "count", "exposure": "exposure"},
    "event": {"response": "y", "event": "flag"},
    "treatment": {"response": "y", "treatment": "flag"},
}


def collect_if_lazy(result: Any) -> Any:
    return result.collect() if isinstance(result, pl.LazyFrame) else result


class TaskWorkload:
    """A generated table with a column for every role, read through `interface`."""

    def __init__(self, n_rows: int, interface: Interface = "eager") -> None:
        self.interface = interface
        self.by = "part" if interface == "grouped" else None
        self.frame = make_friedman(n_rows, 8).with_columns(
            y=Y.abs(),
            exposure=pl.col("x6") + 0.5,
            count=(Y.abs() / 5 * (pl.col("x6") + 0.5)).floor(),
            flag=pl.col("x7") < 0.6,
            part=ROW_INDEX % N_GROUPS,
            user=ROW_INDEX // 5,
            series=ROW_INDEX // SERIES_LENGTH,
            day=(ROW_INDEX % SERIES_LENGTH).cast(pl.Date),
        )

    def to_bag(self, frame: pl.DataFrame) -> pb.Bag:
        return pb.Bag(frame.lazy() if self.interface == "lazy" else frame)

    def make_calls(self) -> dict[str, Call]:
        """Return the calls by label, without those that have no form for the interface."""
        calls = _make_experiment_calls(self)
        for option_name in FIT_OPTIONS:
            calls |= _make_model_calls(self, option_name)
        if self.by is None:
            calls |= _make_forecast_calls(self) | _make_preparation_calls(self)
        return calls


def _make_model_calls(workload: TaskWorkload, option_name: str) -> dict[str, Call]:
    bag = workload.to_bag(workload.frame)
    small_bag = workload.to_bag(workload.frame[:20])
    options = {"n_trees": N_TREES, "seed": 0, "features": FEATURES} | FIT_OPTIONS[option_name]

    def fit_model() -> pb.Forest:
        return bag.fit(by=workload.by, **options)

    functions: dict[str, Callable[[pb.Forest], Any]] = {
        "predict": bag.predict,
        "importance": pb.Forest.importance,
        "partial_dependence": lambda model: bag.partial_dependence(model, "x0"),
    }
    if option_name == "treatment":
        functions |= {
            "predict(interval=)": lambda model: bag.predict(model, interval=0.9),
            "average_effect": pb.Forest.average_effect,
            "uplift_curve": pb.Forest.uplift_curve,
        }
    else:
        functions |= {
            "evaluate": bag.evaluate,
            "error": bag.error,
            "oob_evaluate": pb.Forest.oob_evaluate,
            "explain, 20 rows": small_bag.explain,
        }
    if option_name == "event":
        functions["predict(times=)"] = lambda model: bag.predict(model, times=[5, 10, 15])
    if option_name == "monotone":
        functions |= {
            "partial_dependence(individual=)": lambda model: bag.partial_dependence(
                model, "x0", individual=True
            ),
            "neighbors(among=)": lambda model: small_bag.neighbors(model, among=workload.frame),
        }
    get_model = cache(fit_model)
    return {f"fit({option_name}=)": fit_model} | {
        f"{label}, after {option_name}=": CallWithSetup(
            get_model, lambda model, function=function: collect_if_lazy(function(model))
        )
        for label, function in functions.items()
    }


def _make_experiment_calls(workload: TaskWorkload) -> dict[str, Call]:
    bag = workload.to_bag(workload.frame)
    ratio = pl.sum("count") / pl.sum("exposure")
    options = {"by": workload.by, "n_replicates": 200, "seed": 0}

    def compare_groups() -> Any:
        return collect_if_lazy(
            bag.compare_groups(ratio, group="flag", baseline=False, cluster="user", **options)
        )

    return {
        "compare_groups(cluster=)": compare_groups,
        "intervals(null=, simultaneous=)": CallWithSetup(
            cache(compare_groups),
            lambda replicates: collect_if_lazy(
                workload.to_bag(replicates).intervals(null=0, simultaneous=True)
            ),
        ),
        "bootstrap_statistic(function)": lambda: collect_if_lazy(
            bag.bootstrap_statistic(lambda rows: rows["y"].std(), **options | {"n_replicates": 20})
        ),
    }


def _make_forecast_calls(workload: TaskWorkload) -> dict[str, Call]:
    bag = workload.to_bag(workload.frame.select("series", "day", "y"))
    options = {"time": "day", "series": "series", "horizon": "4w", "seed": 0}
    return {
        "forecast": lambda: collect_if_lazy(bag.forecast("y", **options)),
        "forecast(interval=)": lambda: collect_if_lazy(bag.forecast("y", interval=0.9, **options)),
        "backtest(horizon=)": lambda: collect_if_lazy(bag.backtest("y", every="9w", **options)),
    }


def _make_preparation_calls(workload: TaskWorkload) -> dict[str, Call]:
    frame = workload.frame.select(*FEATURES, "y")
    bag = workload.to_bag(frame)
    incomplete_bag = workload.to_bag(
        frame.with_columns(pl.when(pl.col(name) * 1e6 % 5 >= 1).then(name) for name in ("x3", "y"))
    )
    return {
        "impute": lambda: collect_if_lazy(incomplete_bag.impute(seed=0)),
        "impute(n_imputations=)": lambda: collect_if_lazy(
            incomplete_bag.impute(n_imputations=2, seed=0)
        ),
        "impute(imputer)": CallWithSetup(
            cache(lambda: incomplete_bag.fit_imputer(columns=["x3", "y"], seed=0)),
            lambda imputer: collect_if_lazy(incomplete_bag.impute(imputer)),
        ),
        "anomaly_score": lambda: collect_if_lazy(bag.anomaly_score(seed=0)),
        "anomaly_score(top=)": lambda: collect_if_lazy(bag.anomaly_score(top=2, seed=0)),
        "select_features": lambda: collect_if_lazy(bag.select_features("y", seed=0)),
    }
