"""A seeded subset of the coverage benchmark, and its summary statistics."""

import numpy as np
import polars as pl
import pytest
from scipy import stats

from benchmarks.coverage_cases import Case
from benchmarks.coverage_grid import DEVELOPMENT_SETTINGS, HELD_OUT_SETTINGS, Setting
from benchmarks.coverage_report import summarize_cells
from benchmarks.interval_coverage import simulate_setting


@pytest.mark.parametrize(
    "setting",
    [
        Setting("evaluate", Case("10% positive", 300), 400),
        Setting("evaluate", Case("noisy numbers", 500, 10), 400),
        Setting("oob_evaluate", Case("noisy labels", 300), 150),
        Setting("bootstrap", Case("noisy numbers", 300), 200),
    ],
    ids=str,
)
def test_default_intervals_cover_in_each_tail(setting):
    cells = summarize_cells(simulate_setting(setting, methods=("auto",)))
    assert (cells["runs"] == setting.run_count).all()
    assert (cells["null"] == 0).all()
    assert not cells["tail_fails"].any()
    assert 93.5 < cells["coverage"].mean() < 98
    # With 10 clusters, the t quantile has 9 degrees of freedom, which widens the interval.
    assert cells["width"].median() < (1.4 if setting.case.cluster_count else 1.25)


def test_summary_matches_normal_theory_and_counts_null_bounds():
    estimates = stats.norm.ppf((np.arange(4000) + 0.5) / 4000)
    key_columns = dict.fromkeys(["call", "condition", "case", "metric"], "")

    def make_runs(method, lower_margin, upper_margin):
        bounds = {"lower": estimates - lower_margin, "upper": estimates + upper_margin}
        return pl.DataFrame(
            key_columns | bounds | {"estimate": estimates, "truth": 0.0, "method": method}
        )

    is_dropped = np.arange(4000) % 10 == 0
    runs = [
        make_runs("bca", 1.96, 1.96),
        make_runs("asymmetric", 1.4, 3),
        make_runs("nulls", np.where(is_dropped, np.nan, 1.96), 1.96),
    ]
    exact_summary, asymmetric_summary, null_summary = summarize_cells(pl.concat(runs)).rows(
        named=True
    )
    assert [exact_summary[name] for name in ("too_high", "too_low", "width")] == pytest.approx(
        [2.5, 2.5, 1], abs=0.01
    )
    assert not exact_summary["tail_fails"]
    assert asymmetric_summary["too_high"] == pytest.approx(100 * stats.norm.sf(1.4), abs=0.05)
    assert asymmetric_summary["tail_fails"]
    expected_power = stats.norm.cdf(stats.norm.ppf(0.8) - (3 - 1.96)) / 0.8
    assert asymmetric_summary["relative_power"] == pytest.approx(expected_power, abs=0.02)
    assert (null_summary["null"], null_summary["coverage"]) == pytest.approx((10, 85.5), abs=0.1)


def test_development_and_held_out_settings_are_disjoint():
    assert not set(map(str, DEVELOPMENT_SETTINGS)) & set(map(str, HELD_OUT_SETTINGS))
