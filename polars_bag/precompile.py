"""`python -m polars_bag.precompile` compiles and caches all kernels, e.g. for a container image."""

import numpy as np
import polars as pl

from polars_bag.api.forest import merge
from polars_bag.api.namespace import Bag
from polars_bag.forest.settings import Bagging
from polars_bag.resampling.streaming.chunks import MAX_COLLECTED_ROWS


def precompile_kernels() -> None:
    """Compile every kernel by calling each kind of API method once on a small table."""
    x, z, noise = np.random.default_rng(0).normal(size=(3, 1000))
    categories = pl.Series(["a", "b", "c"]).gather(np.arange(len(x)) % 3)
    sample_frame = pl.DataFrame(
        {"x": x, "z": z, "level": categories, "serial": 2**60 + np.arange(len(x)) % 9}
    )
    for response in (pl.Series("y", x + noise), pl.Series("y", x + noise > 0)):
        bag = Bag(sample_frame.with_columns(response))
        is_classification = response.dtype == pl.Boolean
        model = bag.fit("y", n_trees=5, seed=0)
        merge([model.calibrate().compact(), bag.fit("y", n_trees=1, max_depth=1, seed=1)]).nodes()
        model.oob_evaluate(seed=0)
        for method in ("permutation", "per_tree", "impurity"):
            model.importance(method)
        bag.predict(model, std=True, interval=0.9)
        for bag_method in (bag.error, bag.drift, bag.neighbors, bag.embed):
            bag_method(model)
        bag.explain(bag.fit("y", n_trees=1, class_prior="uniform") if is_classification else model)
        Bag(sample_frame.with_columns(response, z=-z)).importance(model)
        bag.partial_dependence(model, "x")
        model.predict_row(dict.fromkeys(model.features))
        bag.outlier_score(model)
        bag.outlier_score(bag.fit("y", n_trees=100, min_leaf_size=1, seed=0))
        metrics = ["f1", "roc_auc", "pr_auc", "log_loss"] if is_classification else ["r2"]
        bag.bootstrap("y", learner=Bagging(n_trees=2), metrics=metrics, n_replicates=3, seed=0)
        if not is_classification:
            bag.predict(model, quantiles=0.5)
            bag.quantile_error(model)
    Bag(sample_frame.with_columns(y=(x > 0) * 1)).fit("y", task="poisson", n_trees=1, seed=0)
    Bag(pl.concat([sample_frame] * 2)).fit("x", n_trees=1, seed=0)  # duplicate row detection
    Bag(sample_frame).anomaly_score(top=1, seed=0)
    Bag(sample_frame).fit("x", boost=True, n_trees=1, seed=0)
    survival_bag = Bag(sample_frame.with_columns(y=np.exp(x), event=noise > 0))
    survival_model = survival_bag.fit("y", event="event", n_trees=5, seed=0)
    survival_model.oob_evaluate(seed=0)
    survival_model.nodes()
    causal_bag = Bag(sample_frame.with_columns(y=x + noise, treated=noise > 0))
    causal_bag.fit("y", treatment="treated", n_trees=4, seed=0).oob_predict(interval=0.9)
    multiclass_bag = Bag(
        sample_frame.with_columns(y=pl.format("c{}", pl.int_range(pl.len()) % 100))
    )
    multiclass_bag.fit("y", n_trees=3, seed=0).oob_evaluate(seed=0)
    for statistic in (pl.col("x").median(), pl.col("x").std(), pl.col("x").max()):
        Bag(sample_frame).bootstrap_statistic(statistic, n_replicates=3, seed=0)
    large_frame = pl.DataFrame({"x": np.resize(x, MAX_COLLECTED_ROWS + 1), "key": 0})
    Bag(large_frame).bootstrap_statistic(pl.median("x"), by="key", n_replicates=3, seed=0)


if __name__ == "__main__":
    precompile_kernels()
