"""Causal forests against direct computations and known effects, and their input validation."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import polars_bag as pb
from polars_bag.api.forest import get_model_state
from polars_bag.kernels.training import bags
from polars_bag.storage import container
from tests.interfaces import save_and_load

FEATURES = ["x", "z", "plan"]


def make_trial(seed, row_count=1500, effect_size=2.0, is_confounded=True):
    """Return a table in which `x` modifies the effect, and `z` confounds it."""
    rng = np.random.default_rng(seed)
    x, z = rng.random((2, row_count))
    propensities = 0.2 + 0.6 * z if is_confounded else np.full(row_count, 0.5)
    is_treated = rng.random(row_count) < propensities
    effects = effect_size * (x > 0.5)
    return pl.DataFrame(
        {
            "x": x,
            "z": z,
            "plan": rng.choice(["a", "b", "c"], row_count),
            "treated": is_treated,
            "y": 4 * z + effects * is_treated + rng.normal(size=row_count),
            "effect": effects,
            "propensity": propensities,
        }
    )


def fit_trial(table, **options):
    defaults = {"treatment": "treated", "features": FEATURES, "n_trees": 100, "seed": 0}
    return table.bag.fit("y", **defaults | options)


def get_residuals(model):
    """Return the centered treatment and response."""
    training_data = get_model_state(model).forests[0].source.training_data
    residuals = training_data.treatment_residuals
    return residuals, training_data.targets * residuals


def draw_subsample(model, tree_index, subsample):
    training_state = get_model_state(model).forests[0].source
    sampler = training_state.runs[0].sampler._replace(subsample=subsample)
    bag = bags.allocate_bag(sampler, len(training_state.training_data.targets))
    bags.draw_bag(sampler, tree_index, bag)
    return bag.sample_counts > 0


def find_leaves(model, table, tree_index):
    """Route the rows through a tree's `nodes`, which must split only on numeric features."""
    nodes = model.nodes([tree_index]).to_dicts()
    leaf_indices = []
    for row in table.to_dicts():
        node = nodes[0]
        while node["feature"] is not None:
            node = nodes[node["left" if row[node["feature"]] < node["cut"] else "right"]]
        leaf_indices.append(node["node"])
    return np.array(leaf_indices)


@pytest.fixture(scope="module")
def trial():
    return make_trial(0)


@pytest.fixture(scope="module")
def model(trial):
    return fit_trial(trial, n_trees=400)


def test_pairs_share_a_half_sample_that_each_tree_splits_by_cluster(trial):
    clusters = np.arange(trial.height) // 5
    model = fit_trial(trial, cluster=clusters, n_trees=4)
    in_bag = ~model.oob_mask().T
    assert (in_bag[0] == in_bag[1]).all()
    assert (in_bag[1] != in_bag[2]).any()
    splitting, estimation = (
        np.array([draw_subsample(model, tree_index, half) for tree_index in range(4)])
        for half in (bags.SPLITTING_HALF, bags.ESTIMATION_HALF)
    )
    assert (splitting.astype(int) + estimation == in_bag).all()
    assert (splitting[0] != splitting[1]).any()
    assert (splitting.sum(axis=1) == trial.height / 4).all()
    assert not np.ptp(splitting.reshape(4, -1, 5).astype(int), axis=2).any()


@pytest.mark.parametrize("weights", [None, "w"])
def test_effect_is_slope_under_weights_of_estimation_rows(weights):
    table = make_trial(1, 300).with_columns(w=pl.col("z") + 0.5 if weights else 1.0)
    model = fit_trial(table, features=["x", "z"], weights=weights, n_trees=6)
    forest_weights = np.zeros((table.height, table.height))
    for tree_index in range(model.n_trees):
        leaf_indices = find_leaves(model, table, tree_index)
        is_neighbor = leaf_indices[:, None] == leaf_indices
        is_neighbor &= draw_subsample(model, tree_index, bags.ESTIMATION_HALF)
        for is_in_arm in (table["treated"].to_numpy(), ~table["treated"].to_numpy()):
            is_neighbor[(is_neighbor & is_in_arm).sum(axis=1) < 3] = False
        forest_weights += is_neighbor / np.maximum(is_neighbor.sum(axis=1, keepdims=True), 1)
    expected = [
        np.polyfit(*get_residuals(model), 1, w=np.sqrt(row_weights * table["w"].to_numpy()))[0]
        for row_weights in forest_weights
    ]
    assert_allclose(table.bag.predict(model)["prediction"], expected, atol=1e-5)


@pytest.mark.parametrize("propensity", [None, "propensity"])
def test_adding_a_constant_effect_does_not_change_the_centering_error(propensity):
    table = make_trial(4, 400)
    shifted_table = table.with_columns(pl.col("y") + 50 * pl.col("treated"))
    (w, y), (_, shifted_y) = (
        get_residuals(fit_trial(frame, propensity=propensity, n_trees=2))
        for frame in (table, shifted_table)
    )
    assert_allclose(shifted_y, y + 50 * w, atol=1e-6)


def test_root_split_maximizes_variance_of_pseudo_outcomes():
    table = make_trial(2, 400)
    model = fit_trial(table, features="x", n_trees=1, max_depth=1, min_leaf_size=8)
    is_splitting = draw_subsample(model, 0, bags.SPLITTING_HALF)
    w, y = (values[is_splitting] for values in get_residuals(model))
    x = table["x"].to_numpy()[is_splitting]
    pseudo_outcomes = (w - w.mean()) * (y - np.polyval(np.polyfit(w, y, 1), w))

    def compute_gain(threshold):
        children = (x < threshold, x >= threshold)
        if min(np.sum(child & arm) for child in children for arm in (w > 0, w < 0)) < 8:
            return 0
        return sum(pseudo_outcomes[child].sum() ** 2 / child.sum() for child in children)

    assert compute_gain(model.nodes()["cut"][0]) == pytest.approx(max(map(compute_gain, x)))


def test_effects_are_recovered_despite_confounding(trial, model):
    test = make_trial(3).bag.predict(model, interval=0.95)
    assert np.sqrt(((test["prediction"] - test["effect"]) ** 2).mean()) < 0.35
    assert 0.85 < test["effect"].is_between(test["lower"], test["upper"]).mean() < 1
    assert (test["upper"] - test["lower"]).mean() < 1.6
    estimate, lower, upper = model.average_effect().row(0)
    naive_difference = trial.group_by("treated").agg(pl.mean("y")).sort("treated")["y"].diff()[1]
    assert lower < 1 < upper < naive_difference
    assert estimate == pytest.approx(1, abs=0.15)


def test_importance_finds_the_effect_modifier_and_not_the_confounder(model):
    importance = model.importance()
    assert importance["feature"][0] == "x"
    assert importance["importance"][0] > 10 * importance["importance"][1]
    w, y = get_residuals(model)
    expected = np.sum((y - model.oob_predict()["prediction"].to_numpy() * w) ** 2) / np.sum(w**2)
    assert model.oob_error(mode="ensemble")["error"].item() == pytest.approx(expected)
    scores = model.oob_evaluate()
    assert scores["estimate"].item() < scores["baseline"].item()


def test_average_effect_matches_doubly_robust_formula(trial):
    table = trial.with_columns(w=pl.col("x") + 0.5, subject=pl.int_range(pl.len()) // 3)
    model = fit_trial(table, propensity="propensity", weights="w", cluster="subject")
    w, y = get_residuals(model)
    assert_allclose(w, table["treated"] - table["propensity"])
    effects, e = model.oob_predict()["prediction"].to_numpy(), table["propensity"].to_numpy()
    table = table.with_columns(score=effects + w / (e * (1 - e)) * (y - effects * w))
    mean_score = pl.col("score").dot("w") / pl.sum("w")
    influence = table.select((pl.col("score") - mean_score) * pl.col("w") / pl.sum("w")).to_numpy()
    std_error = np.linalg.norm(influence.reshape(-1, 3).sum(axis=1))
    estimate, lower, upper = model.average_effect().row(0)
    assert estimate == pytest.approx(table.select(mean_score).item())
    assert (upper - lower) / 2 == pytest.approx(1.96 * std_error, rel=0.02)
    expected = table.group_by("plan", high=pl.col("x") > 0.5).agg(mean_score).sort("plan", "high")
    for by in (
        ["plan", (pl.col("x") > 0.5).alias("high")],
        [table["plan"], (table["x"] > 0.5).alias("high")],
    ):
        actual = model.average_effect(by=by)
        assert actual[:, :2].equals(expected[:, :2])
        assert_allclose(actual["estimate"], expected["score"])
    with pytest.raises(pb.InputError, match=r"by=frame\['subject'\]"):
        model.average_effect(by="subject")


def test_slice_with_one_arm_has_no_estimate(trial, model):
    with pytest.warns(UserWarning, match="fewer than two rows"):
        assert model.average_effect(by=trial["treated"])["estimate"].null_count() == 2


def test_uplift_curve_matches_gain_of_true_ranking(model):
    curve = model.uplift_curve()
    expected = 2 * np.minimum(curve["fraction"], 0.5)
    assert ((curve["lower"] <= expected) & (expected <= curve["upper"])).all()
    assert curve["lower"][10] > curve["baseline"][10]
    assert curve["estimate"][-1] == pytest.approx(model.average_effect()["estimate"].item())
    assert save_and_load(model, training_data=True).uplift_curve().equals(curve)


def test_uplift_curve_is_unbiased_among_rows_with_equal_features():
    # Ranking by each row's own out-of-bag trees would put the lowest outcomes first.
    table = make_trial(4, effect_size=0, is_confounded=False)
    curve = fit_trial(table, features="plan", n_trees=400).uplift_curve()
    assert ((curve["lower"] <= 0) & (curve["upper"] >= 0)).all()


@pytest.mark.parametrize("scale", [1e-100, 1e100])
def test_effects_are_equivariant_to_the_response_scale(trial, scale):
    expected, actual = (
        fit_trial(trial.with_columns(pl.col("y") * factor), n_trees=20).average_effect().row(0)
        for factor in (1, scale)
    )
    assert_allclose(np.array(actual) / scale, expected, rtol=0.05)


def test_treatment_and_propensity_columns_are_not_features(trial):
    arm = pl.when("treated").then(pl.lit("email")).otherwise(pl.lit("none"))
    table = trial[:200].with_columns(arm=arm).drop("treated", "effect")
    model = table.bag.fit("y", treatment=pl.col("arm") == "email", propensity="propensity")
    assert (model.features, model.n_trees) == (FEATURES, 1000)
    model = fit_trial(table, treatment=pl.col("arm") == "email", features=["x", "arm"], n_trees=2)
    assert model.features == ["x"]
    with pytest.raises(pb.InputError, match="a copy or a consequence of the treatment"):
        table.bag.fit("y", treatment=trial["treated"][:200], propensity=0.5)


def test_groups_have_separate_average_effects_and_skip_missing_treatments(trial):
    table = trial.with_columns(
        high=pl.col("x") > 0.5, treated=pl.when(pl.int_range(pl.len()) > 2).then("treated")
    )
    with pytest.warns(UserWarning, match="excluded 3 of"):
        model = fit_trial(table, by="high")
    effects = model.average_effect()
    assert effects["high"].to_list() == [False, True]
    assert_allclose(effects["estimate"], [0, 2], atol=0.25)
    assert model[True].average_effect().row(0) == effects.row(1)[1:]
    assert model.uplift_curve()["high"].to_list() == [False] * 21 + [True] * 21


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"treatment": pl.col("x") < 2}, "two arms.* 0 control"),
        ({"treatment": pl.col("treated") & (pl.col("plan") != "a"), "by": "plan"}, "group.*'a'"),
        ({"cluster": "treated"}, "5 clusters each"),
        ({"treatment": "plan"}, "`treatment` must be binary.*filter"),
        ({"treatment": "x"}, "`treatment` must be binary"),
        ({"treatment": pl.col("propensity") > 0.5}, "estimated propensity is near 0 or 1"),
        ({"treatment": pl.col("treated") & (pl.col("z") > 0.2)}, "estimated propensity is near"),
        ({"propensity": pl.col("z").clip(1e-3, 0.9)}, "`propensity` is near 0 or 1"),
        ({"propensity": 1}, "strictly between 0 and 1"),
        ({"propensity": "plan"}, "`propensity` must be numeric"),
        ({"treatment": None, "propensity": 0.5}, "requires the argument `treatment`"),
        ({"event": "treated"}, "`treatment` requires the task causal"),
        ({"sample_fraction": 0.5}, "`sample_fraction`"),
        ({"replace": False}, "`replace`"),
    ],
)
def test_invalid_training_input_raises(trial, arguments, message):
    with pytest.raises(pb.InputError, match=message):
        fit_trial(trial, **arguments)


def test_sorted_table_and_small_holdout_have_overlap():
    table = make_trial(5, is_confounded=False)
    holdout = table.with_columns(treated=pl.int_range(pl.len()) % 50 > 0, y=pl.col("z"))
    for rows, expected in ((table.sort("treated"), 1), (holdout, 0)):
        _, lower, upper = fit_trial(rows, n_trees=20).average_effect(level=0.99).row(0)
        assert lower < expected < upper


@pytest.mark.parametrize("key", ["scale", "treatment_residuals"])
def test_load_rejects_invalid_parameters(model, key, tmp_path):
    path = tmp_path / "model.bag"
    model.save(path, training_data=True)
    document = container.read_document(path)
    entry = document["task_parameters"] if key == "scale" else document["groves"][0]["sample"]
    entry[key] = entry[key] * 0
    container.write_document(path, document)
    with pytest.raises(pb.InputError, match="damaged"):
        pb.load(path)
