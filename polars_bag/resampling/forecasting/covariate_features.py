"""Features from the calendar and from the table's other columns."""

from collections.abc import Iterator, Sequence

import polars as pl

from polars_bag.data.calendar import (
    PERIOD_DAYS,
    extract_calendar_component,
    find_calendar_components,
)
from polars_bag.data.column_access import replace_missing_with_null
from polars_bag.resampling.forecasting.history import ORIGIN, TARGET, RollingMeans
from polars_bag.resampling.forecasting.lags import Lag
from polars_bag.resampling.forecasting.panel import Panel, look_up_values
from polars_bag.resampling.forecasting.time_grid import TimeGrid
from polars_bag.runtime.types import Array


def build_calendar_features(grid: TimeGrid, targets: Array) -> list[pl.Series]:
    """Return the calendar components of `targets` whose period is two steps or longer."""
    if grid.local_microseconds is None:
        return []
    return [
        pl.Series(kind, extract_calendar_component(grid.local_microseconds, kind)[targets])
        for _, kind, _ in find_calendar_components("time", grid.times[: grid.origin_index + 1])
        if PERIOD_DAYS[kind] >= 2 * grid.step_days
    ]


def iter_covariate_features(
    panel: Panel, future: pl.DataFrame, lags: Sequence[Lag], cases: pl.DataFrame, cycle_length: int
) -> Iterator[pl.Series]:
    """Yield the features of each covariate. Only those in `future` are read after the origin.

    `future` has a row per series and step, in that order.
    """
    grid, table_rows = panel.grid, pl.col("covariate_row")
    future_rows = pl.col("series").cast(pl.Int64) * grid.horizon + TARGET - grid.origin_index - 1
    past_rows = look_up_values(panel.rows["covariate_row"], pl.min_horizontal(TARGET, "last_index"))
    target_rows = (
        pl.when(grid.origin_index < TARGET)
        .then(panel.covariates.height + future_rows)
        .otherwise(past_rows)
    )
    lagged_indices = {lag.step_count: pl.lit(lag.find_known_indices(cases)) for lag in lags[:1]}
    for name in panel.covariates.columns:
        column = replace_missing_with_null(panel.covariates.get_column(name)).alias("value")
        rows = panel.rows.select("series", value=pl.lit(column).gather(table_rows))
        filled_values = rows.select(pl.col("value").forward_fill().over("series")).to_series()
        current_values = latest_values = look_up_values(filled_values, ORIGIN)
        if name in future.columns:
            future_column = replace_missing_with_null(future.get_column(name))
            current_values = pl.lit(pl.concat([column, future_column])).gather(target_rows)
            yield cases.select(current_values).to_series().alias(name)
        elif _is_static(rows):
            yield cases.select(latest_values).to_series().alias(name)
            continue
        features = {f"{name}_at_origin": latest_values}
        for step_count, indices in lagged_indices.items():
            lagged_values = look_up_values(filled_values, indices)
            features[f"{name}_lag_{step_count}"] = lagged_values.fill_null(latest_values)
        if column.dtype.is_numeric() or column.dtype == pl.Boolean:
            # The level already reflects the covariate's recent mean, so subtract that mean.
            means = RollingMeans(panel, _to_finite_numbers(pl.lit(rows["value"])))
            changes = _to_finite_numbers(current_values) - means.compute_means(ORIGIN, cycle_length)
            features[f"{name}_change"] = changes.fill_null(0)
        yield from cases.select(**features)


def _to_finite_numbers(values: pl.Expr) -> pl.Expr:
    numbers = values.cast(pl.Float64)
    return pl.when(numbers.is_finite()).then(numbers)


def _is_static(rows: pl.DataFrame) -> bool:
    """Return whether no series has two distinct non-null values."""
    series, values = rows.drop_nulls()
    return not ((series == series.shift()) & (values != values.shift())).any()
