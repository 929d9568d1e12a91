"""The columns of replicate frames and interval frames."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, get_type_hints

import numpy as np
import polars as pl

from polars_bag.data.column_access import AnyFrame
from polars_bag.data.groups import build_keyed_schema, prepend_keys
from polars_bag.metrics.confidence_intervals import (
    MetricEstimate,
    SamplingDesign,
    Uncertainty,
    compute_moments,
)
from polars_bag.runtime.types import Array

EXPANDED_BCA = "expanded_bca"
P_VALUE = "p_value"


class IntervalDetails(NamedTuple):
    """The inputs of `intervals` other than the replicate values. NaN represents null."""

    lowest: float = -math.inf  # the first nine fields are those of `Uncertainty`
    highest: float = math.inf
    df: float = math.inf
    effective_n: float = math.inf
    skew: float = 0
    step_down: float = 0
    step_up: float = 0
    scale: str = "linear"  # the scale on which the bounds are computed or extrapolated
    influence_df: float = math.inf
    method: str = "t"  # the method that "auto" resolves to
    known_error: float = math.nan  # the analytic standard error, if one exists
    inflation: float = 1  # multiplies the replicates' standard deviation; see `SamplingDesign`
    jackknife_error: float = math.nan  # if finite, it is `std_error`; only streamed runs have one
    full_sample: float = math.nan
    acceleration: float = math.nan
    block_length: float = math.nan
    draws: str = ""  # a hash that is equal for runs that sampled the same rows
    gamma: float = math.nan
    R: float = math.nan
    is_refitted: bool = True  # if true, the estimate is the replicate mean, not `full_sample`

    @classmethod
    def from_dict(cls, fields: dict[str, Any] | None) -> "IntervalDetails":
        """Build `IntervalDetails` from `fields`, one value of the `details` struct column."""
        field_items = (fields or {}).items()
        field_values = {
            name: value for name, value in field_items if value is not None and name in cls._fields
        }
        # Version 0.2.0 stored no `is_refitted`, and stored `acceleration` only without refitting.
        field_values.setdefault("is_refitted", "acceleration" not in field_values)
        return cls(**field_values)

    @classmethod
    def from_metric_estimate(
        cls, metric_estimate: MetricEstimate, design: SamplingDesign, is_proportion: bool
    ) -> "IntervalDetails":
        return cls(
            *metric_estimate.uncertainty,
            method="wilson" if is_proportion else "score",
            known_error=metric_estimate.std_error,
            inflation=design.inflation,
            full_sample=metric_estimate.estimate,
        )

    @property
    def uncertainty(self) -> Uncertainty:
        return Uncertainty(*self[:9])


_DTYPE_BY_TYPE = {float: pl.Float64, str: pl.String, bool: pl.Boolean}
DETAILS_DTYPE = pl.Struct(
    {
        name: _DTYPE_BY_TYPE[field_type]
        for name, field_type in get_type_hints(IntervalDetails).items()
    }
)
MEASUREMENT_SCHEMA: dict[str, Any] = {
    "replicate": pl.Int64(),
    "value": pl.Float64(),
    "n_rows": pl.Int64(),
    "details": DETAILS_DTYPE,
}
INTERVAL_SCHEMA: dict[str, Any] = {
    **dict.fromkeys(("estimate", "lower", "upper", "std_error", "level"), pl.Float64()),
    "method": pl.String(),
    "n_replicates": pl.Int64(),
}


class ReplicateRun(NamedTuple):
    """The replicates of one group, learner, metric and estimator."""

    group_index: int
    labels: dict[str, str]
    values: Array
    n_rows: Array
    details: IntervalDetails
    jackknife_deviations: Array | None = None  # per bucket; their norm is `jackknife_error`

    def with_jackknife(self, deviations: Array) -> "ReplicateRun":
        details = self.details._replace(jackknife_error=compute_moments(deviations)[0])
        return self._replace(details=details, jackknife_deviations=deviations)


def build_replicate_schema(
    frame: AnyFrame, by: Sequence[str], *, has_learner: bool = False
) -> dict[str, Any]:
    input_schema = frame.collect_schema()
    label_columns = ["learner"] * has_learner + ["metric", "estimator"]
    key_schema = {name: input_schema[name] for name in by}
    # Raises on a column name collision before any fit runs.
    build_keyed_schema(key_schema, INTERVAL_SCHEMA)
    return build_keyed_schema(
        key_schema, dict.fromkeys(label_columns, pl.String()) | MEASUREMENT_SCHEMA
    )


def build_details_column(details: Sequence[IntervalDetails]) -> pl.Series:
    details_frame = pl.DataFrame(details, schema=DETAILS_DTYPE.to_schema(), orient="row")
    return details_frame.fill_nan(None).to_struct("details")


def build_replicate_frame(group_keys: pl.DataFrame, runs: Sequence[ReplicateRun]) -> pl.DataFrame:
    n_replicates = len(runs[0].values)
    run_of_row = np.repeat(np.arange(len(runs)), n_replicates)
    replicate_values = np.concatenate([run.values for run in runs])
    replicate_frame = pl.DataFrame([run.labels for run in runs])[run_of_row].hstack(
        [
            pl.Series("replicate", np.tile(np.arange(n_replicates), len(runs))),
            pl.Series("value", replicate_values, nan_to_null=True),
            pl.Series("n_rows", np.concatenate([run.n_rows for run in runs]), pl.Int64),
            build_details_column([run.details for run in runs])[run_of_row],
        ]
    )
    return prepend_keys(
        group_keys[[run.group_index for run in runs]] if group_keys.width else group_keys,
        n_replicates,
        replicate_frame,
    )
