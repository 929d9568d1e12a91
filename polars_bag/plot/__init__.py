"""Altair charts of result frames. Requires the `plot` extra.

Each function takes a result as a DataFrame or LazyFrame. Columns other than the result's value
columns are keys: groups, slices, or a column added to concatenate several results. Non-constant
keys are mapped to colors, rows and facets.
"""

from polars_bag.plot.contribution_charts import contributions
from polars_bag.plot.curve_charts import error_curve, precision_recall, reliability, roc
from polars_bag.plot.dependence_charts import partial_dependence
from polars_bag.plot.effect_charts import uplift_curve
from polars_bag.plot.feature_charts import drift, importance
from polars_bag.plot.forecast_chart import forecast
from polars_bag.plot.survival_charts import survival_curves
from polars_bag.plot.uncertainty_charts import intervals, replicates

__all__ = [
    "contributions",
    "drift",
    "error_curve",
    "forecast",
    "importance",
    "intervals",
    "partial_dependence",
    "precision_recall",
    "reliability",
    "replicates",
    "roc",
    "survival_curves",
    "uplift_curve",
]
