"""Disclosure of training rows through default survival and causal model files."""

import numpy as np
import polars as pl
import pytest

from benchmarks import disclosure
from polars_bag.api.forest import get_model_state
from polars_bag.storage import container
from tests.interfaces import save_and_load

TABLE = disclosure.make_table(0, 4000)


@pytest.mark.parametrize("noise_scale", disclosure.NOISE_SCALES.values())
def test_survival_leaves_reveal_membership_about_as_much_as_regression_leaves(noise_scale):
    survival_auc, regression_auc = (
        disclosure.compute_membership_auc(task, 0, noise_scale)
        for task in ("survival", "regression")
    )
    assert survival_auc < regression_auc + 0.05  # two standard errors of the difference


def test_survival_file_has_only_quantiles_of_the_censored_times(tmp_path):
    disclosure.fit_model(TABLE, "survival").save(tmp_path / "model.bag")
    parameters = container.read_document(tmp_path / "model.bag")["task_parameters"]
    stored_count = np.isin(
        TABLE.filter(~pl.col("flag"))["y"], np.hstack(list(parameters.values()))
    ).sum()
    assert 0 < stored_count <= 18 + 1  # the evaluation times and the horizon


def test_causal_leaves_have_no_centered_response_of_a_single_row():
    model = TABLE.bag.fit("y", treatment="flag", propensity=0.7, n_trees=200, seed=0)
    (forest,) = get_model_state(model).forests
    training_data = forest.source.training_data
    responses = training_data.targets * training_data.treatment_residuals / forest.task.scale
    vectors, leaf_indices = disclosure.read_leaves(save_and_load(model), TABLE)
    arm_means = disclosure.compute_arm_means(vectors[np.unique(leaf_indices)])
    distances = np.nanmin(np.abs(arm_means.reshape(-1, 1) - responses), axis=0)
    assert np.sum(distances < 3e-8) <= 5  # float32 values can match by chance
