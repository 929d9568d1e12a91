"""Survival forests against brute-force estimators, and their input validation."""

import itertools

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import polars_bag as pb
from polars_bag.api.forest import get_model_state
from polars_bag.kernels.tree import leaves
from polars_bag.storage import container
from tests.interfaces import save_and_load
from tests.tasks import survival_oracles as oracles
from tests.tasks.survival_oracles import make_survival_table

ONE_TREE = {"n_trees": 1, "replace": False, "max_features": "all", "seed": 0}
ONE_LEAF = ONE_TREE | {"min_leaf_size": 10**6}


def get_observations(table):
    return table["time"].to_numpy(), table["died"].to_numpy()


def predict_curves(table, model, times, **options):
    return np.array(table.bag.predict(model, times=times, **options)["survival"].to_list())


@pytest.fixture(scope="module")
def table():
    return make_survival_table(0)


@pytest.fixture(scope="module")
def model(table):
    return table.bag.fit("time", event="died", n_trees=20, seed=0)


@pytest.mark.parametrize(
    ("row_count", "is_discrete"), [(3, False), (40, False), (600, False), (300, True)]
)
def test_one_leaf_gives_kaplan_meier_curve_and_its_area(row_count, is_discrete):
    table = make_survival_table(1, row_count, is_discrete)
    model = table.bag.fit("time", event="died", **ONE_LEAF)
    observations = (*get_observations(table), np.ones(table.height))
    times = [*observations[0][:30], *np.linspace(0, model.horizon, 20)]
    expected = np.array([oracles.compute_kaplan_meier(*observations, time) for time in times])
    assert_allclose(predict_curves(table[:1], model, times)[0], expected, atol=1e-12)
    assert table.bag.predict(model)["prediction"][0] == pytest.approx(
        oracles.compute_restricted_mean(*observations)
    )
    given = model.horizon / 3
    assert_allclose(
        predict_curves(table[:1], model, times, given=given)[0],
        np.minimum(expected / oracles.compute_kaplan_meier(*observations, given), 1),
        atol=1e-12,
    )
    assert table.bag.predict(model, given=given)["prediction"][0] == pytest.approx(
        oracles.compute_restricted_mean(*observations, given)
    )


def test_interpolated_curves_are_monotone_and_integrate_to_the_prediction(table, model):
    times = [0, *get_model_state(model).response.task.grid.step_times, model.horizon]
    for given in (None, times[3]):
        curves = predict_curves(table, model, times, given=given)
        assert (np.diff(curves) <= 1e-15).all()
        predictions = table.bag.predict(model, given=given)["prediction"]
        assert_allclose(curves[:, :-1] @ np.diff(times), predictions)


def test_crossing_survival_curves_are_recovered():
    rng = np.random.default_rng(0)
    shapes = rng.choice([0.7, 3.0], 8000)
    table = pl.DataFrame({"shape": shapes, "time": rng.weibull(shapes)})
    model = table.bag.fit("time", event=np.ones(len(shapes), bool), n_trees=10, seed=0)
    times = np.linspace(0.05, 2, 40)
    curves = predict_curves(pl.DataFrame({"shape": [0.7, 3.0]}), model, times)
    assert_allclose(curves, np.exp(-(times ** np.array([[0.7], [3.0]]))), atol=0.03)


def test_curve_is_kaplan_meier_under_forest_row_weights():
    table = make_survival_table(2, 1200, is_discrete=True).with_columns(pl.col("time").clip(0, 2))
    table = table.with_columns(pl.col("died") & (pl.col("time") < 2))
    model = table.bag.fit(
        "time", event="died", n_trees=4, replace=False, seed=0, max_features=1, max_depth=2
    )
    weights = np.zeros((table.height, table.height))
    for tree_index in range(model.n_trees):
        # Within a tree, rows share a leaf exactly if they share a curve.
        curves = predict_curves(table, model, range(3), trees=[tree_index])
        shares_leaf = (curves[:, None] == curves).all(axis=2)
        assert len(np.unique(curves, axis=0)) == model.nodes([tree_index])["left"].null_count()
        weights += shares_leaf / shares_leaf.sum(axis=1, keepdims=True)
    expected = [
        [oracles.compute_kaplan_meier(*get_observations(table), row_weights, t) for t in range(3)]
        for row_weights in weights[:20]
    ]
    assert_allclose(predict_curves(table[:20], model, range(3)), expected, atol=1e-12)


@pytest.mark.parametrize(("row_count", "is_discrete"), [(14, False), (90, False), (90, True)])
@pytest.mark.parametrize("feature", ["x", "plan"])
def test_root_split_maximizes_log_rank_gain(feature, row_count, is_discrete):
    table = make_survival_table(3, row_count, is_discrete)
    table = table.with_columns(x=pl.when(pl.col("z") < 1).then("x"))
    model = table.bag.fit(
        "time", event="died", features=feature, max_depth=1, min_leaf_size=2, **ONE_TREE
    )
    values = table[feature].to_numpy()
    candidates = (
        [(values < x) | (np.isnan(values) & side) for x in [*values, 9] for side in (True, False)]
        if feature == "x"
        else [
            np.isin(values, subset)
            for subset in itertools.combinations_with_replacement("abcde", 4)
        ]
    )
    gains = [
        oracles.compute_log_rank_gain(*get_observations(table), goes_left)
        for goes_left in candidates
        if 2 <= goes_left.sum() <= row_count - 2
    ]
    predictions = table.bag.predict(model)["prediction"].to_numpy()
    actual = oracles.compute_log_rank_gain(*get_observations(table), predictions == predictions[0])
    assert actual == pytest.approx(max(gains), rel=1e-4)


def test_censoring_does_not_bias_mean_survival_time():
    rng = np.random.default_rng(0)
    x = rng.random(4000)
    scales = np.where(x < 0.5, 20, 80)
    event_times, censoring_times = rng.exponential(scales), rng.uniform(0, 72, len(x))
    table = pl.DataFrame(
        {"x": x, "z": rng.random(len(x)), "time": np.minimum(event_times, censoring_times)}
    )
    model = table.bag.fit("time", event=event_times < censoring_times, n_trees=30, seed=0)
    predictions = model.oob_predict()["prediction"].to_numpy()
    for scale in (20, 80):
        expected = scale * (1 - np.exp(-72 / scale))
        assert predictions[scales == scale].mean() == pytest.approx(expected, rel=0.06)


@pytest.mark.parametrize("is_discrete", [False, True])
@pytest.mark.parametrize("weights", [None, "w"])
def test_metrics_match_brute_force(is_discrete, weights):
    train, test = (make_survival_table(seed, 200, is_discrete) for seed in (4, 5))
    model = train.bag.fit("time", event="died", n_trees=2, max_depth=2, seed=0)
    test = test.with_columns(w=pl.col("z").abs() if weights else 1.0)
    observations = get_observations(test)
    predictions = test.bag.predict(model)["prediction"].to_numpy()
    curves = predict_curves(test, model, model.evaluation_times)
    row_weights = test["w"].to_numpy()
    expected = [
        oracles.compute_concordance(*observations, predictions, row_weights),
        oracles.compute_integrated_brier(
            *observations, curves, model.evaluation_times, row_weights
        ),
    ]
    scores = test.bag.evaluate(model, weights=weights)
    assert_allclose(scores["estimate"], expected, rtol=1e-12)
    assert scores["baseline"][0] == pytest.approx(0.5)
    assert scores["baseline"][1] > scores["estimate"][1]


def test_concordance_interval_matches_jackknife_standard_error(model):
    test = make_survival_table(6, 150)
    predictions = test.bag.predict(model)["prediction"].to_numpy()
    replicates = [
        oracles.compute_concordance(*get_observations(test), predictions, weights)
        for weights in 1 - np.eye(test.height)
    ]
    _, _, lower, upper, *_ = test.bag.evaluate(model, metrics="concordance").row(0)
    expected = np.std(replicates) * np.sqrt(test.height - 1)
    assert (upper - lower) / 2 / 1.98 == pytest.approx(expected, rel=0.06)


def test_error_curves_match_evaluation_of_their_trees(model):
    test = make_survival_table(7, 100)
    for mode, trees in (("cumulative", [0, 1, 2]), ("individual", [2])):
        curves = predict_curves(test, model, model.evaluation_times, trees=trees)
        expected = oracles.compute_integrated_brier(
            *get_observations(test), curves, model.evaluation_times, np.ones(test.height)
        )
        assert test.bag.error(model, mode=mode)["error"][2] == pytest.approx(expected)
    errors = test.bag.error(model, mode="ensemble", by="plan")["error"]
    assert_allclose(
        errors, test.bag.evaluate(model, metrics="integrated_brier", by="plan")["estimate"]
    )


def test_per_row_given_matches_scalar_and_is_null_where_unknown(table, model):
    rows = table[:4].with_columns(tenure=pl.Series([2.0, 7.0, None, 1e3]))
    actual = rows.lazy().bag.predict(model, times=[5, 9], given="tenure").collect()
    for index in (0, 1):
        expected = rows.bag.predict(model, times=[5, 9], given=rows["tenure"][index])
        assert actual.row(index) == expected.row(index)
    assert actual[2:].select("prediction", "survival").null_count().row(0) == (2, 2)
    expression = model.expr(times=[5, 9], given=pl.col("tenure") + 0)
    assert rows.select(expression).unnest("prediction").equals(actual[:, -2:])
    assert model.oob_predict(given=table["time"]).equals(
        model.oob_predict(given=table["time"].to_numpy())
    )
    assert (model.oob_predict(given=table["time"])["prediction"] >= table["time"]).all()


def test_inspection_finds_the_informative_features(table, model):
    test = make_survival_table(8)
    for importance in (model.importance(), test.bag.importance(model, metric="integrated_brier")):
        assert importance["feature"].to_list() == ["x", "plan", "z"]
    contributions = test.bag.explain(model)["contributions"].struct.unnest()
    assert np.corrcoef(contributions["x"], test["x"])[0, 1] < -0.9
    assert contributions["z"].std() < contributions["x"].std() / 3
    root_prediction = table.bag.fit("time", event="died", **ONE_TREE).nodes()["prediction"][0]
    assert root_prediction == pytest.approx(
        oracles.compute_restricted_mean(*get_observations(table), np.ones(table.height))
    )


def test_bootstrap_agrees_with_out_of_bag_evaluation(table):
    replicates = table.bag.bootstrap(
        "time",
        event="died",
        learner=pb.Bagging(n_trees=20),
        metrics=["concordance", "integrated_brier"],
        estimators=["debiased", ".632+"],
        n_replicates=10,
        seed=0,
    )
    # A row is out of bag for about 20 of these trees, as many as each replicate has.
    model = table.bag.fit("time", event="died", n_trees=54, seed=0)
    expected = np.repeat(model.oob_evaluate()["estimate"].to_numpy(), 2)
    assert_allclose(replicates.bag.intervals()["estimate"], expected, atol=0.03)


def test_tuning_prefers_large_leaves_on_noise(table):
    noise = table.with_columns(pl.col("x", "plan").shuffle(0))
    model = noise.bag.fit("time", event="died", tune=True, n_trees=30, seed=0)
    assert model.trials["metric"][0] == "integrated_brier"
    assert model.settings.min_leaf_size > model.trials["min_leaf_size"][0]


def test_event_column_is_never_a_feature(table):
    table = table.with_columns(status=pl.when("died").then(pl.lit("dead")).otherwise(pl.lit("ok")))
    model = table.drop("died").bag.fit("time", event=pl.col("status") == "dead", n_trees=3, seed=0)
    assert model.features == ["x", "z", "plan"]
    listed_model = table.bag.fit("time", event="died", features=["x", "died"], n_trees=1)
    assert listed_model.features == ["x"]
    test = make_survival_table(9)
    expected = test.with_columns(status=pl.col("died").replace_strict({True: "dead", False: "ok"}))
    loaded_model = save_and_load(model)
    assert test.bag.evaluate(loaded_model, event="died").equals(expected.bag.evaluate(model))
    with pytest.raises(pb.InputError, match="pass `event`"):
        test.bag.evaluate(loaded_model)


def test_rows_with_missing_event_are_excluded(table, model):
    padded = pl.concat([table, table[:3].with_columns(died=pl.lit(None, pl.Boolean))])
    with pytest.warns(UserWarning, match="excluded 3 of 303"):
        padded_model = padded.bag.fit("time", event="died", n_trees=20, seed=0)
    assert table.bag.predict(padded_model).equals(table.bag.predict(model))
    assert padded.bag.error(model)["n_rows"][0] == table.height


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"response": pl.col("time") - 1}, "times of at least 0"),
        ({"response": pl.duration(days=pl.col("time").cast(int))}, "numeric response"),
        ({"event": pl.col("time") < 0}, "no events"),
        ({"event": pl.col("died") + 1}, "`event` must be binary"),
        ({"event": "plan"}, "`event` must be binary"),
        ({"event": pl.lit(None)}, "`event` is missing in every row"),
        ({"event": None, "task": "survival"}, "requires the argument `event`"),
        ({"task": "regression"}, "`event` requires the task survival"),
        ({"exposure": "z"}, "`event` requires the task survival"),
    ],
)
def test_invalid_training_input_raises(table, arguments, message):
    with pytest.raises(pb.InputError, match=message):
        table.bag.fit(**{"response": "time", "event": "died"} | arguments)


@pytest.mark.parametrize(
    "options",
    [{"times": value} for value in ([], [-1], [31], ["a"], [np.nan], [[1]])]
    + [{"given": value} for value in (-1, "plan", True, "absent")],
)
def test_invalid_prediction_option_raises(table, model, options):
    with pytest.raises(pb.InputError, match=f"`{next(iter(options))}`"):
        table.bag.predict(model, **options)


def test_default_file_has_no_cell_with_fewer_than_twenty_rows(table):
    model = save_and_load(table.bag.fit("time", event="died", min_leaf_size=1, **ONE_TREE))
    entries = get_model_state(model).forests[0].trees.votes
    cell_counts = np.bincount(entries["label"], leaves.get_vector_values(entries))
    assert cell_counts.sum() == table.height
    assert cell_counts.min() >= 20


@pytest.mark.parametrize(
    "key",
    [
        "step_times",
        "step_probabilities",
        "bin_stops",
        "censored_cells",
        "at_risk_fractions",
        "label",
        "copies",
    ],
)
def test_load_rejects_invalid_grid_or_leaves(model, key, tmp_path):
    path = tmp_path / "model.bag"
    model.save(path)
    document = container.read_document(path)
    entry = (
        document["groves"][0]["votes"]
        if key in ("label", "copies")
        else document["task_parameters"]
    )
    entry[key] = np.full(len(entry[key]), -1).astype(entry[key].dtype)
    container.write_document(path, document)
    with pytest.raises(pb.InputError, match="damaged"):
        pb.load(path)
