"""Summaries of each series' past, as expressions on a frame of cases.

A case predicts one `series` at the grid index `target`, from an earlier `origin` at which it has a
response. A summary at an index reads no later index.
"""

import numpy as np
import polars as pl

from polars_bag.resampling.forecasting.panel import Panel, look_up_values
from polars_bag.runtime.types import Array

ALL_HISTORY = 2**30  # a window length
ORIGIN, TARGET, STEP = pl.col("origin"), pl.col("target"), pl.col("step")
LEVEL, SCALE = pl.col("level"), pl.col("scale")
VALUE = pl.col("value")  # of `Panel.rows`

_MIN_SCALE_WINDOW = 28
_RECENT_SCALE_WEIGHT = 0.7
_MIN_CHANGE_COUNT = 3  # with fewer changes, a scale is shrunk toward the panel's median


class RollingMeans:
    """Means of the non-null `values` of a panel's rows, in any window of a case's series.

    Cumulative sums serve windows of every length, and those that end in a gap.
    """

    def __init__(self, panel: Panel, values: pl.Expr | pl.Series) -> None:
        rows = panel.rows.select("series", value=values)
        # Centered on the first value, so that the sums of large values keep their precision.
        offsets = rows.group_by("series").agg(VALUE.drop_nulls().first()).sort("series")["value"]
        self._offsets = pl.lit(offsets).gather(pl.col("series"))
        self._sums, self._counts = rows.with_columns((VALUE - self._offsets).fill_null(0)).select(
            sums=VALUE.cum_sum().over("series"), counts=rows["value"].is_not_null().cum_sum()
        )

    def count_values(self, ends: pl.Expr, length: int | pl.Expr) -> pl.Expr:
        return look_up_values(self._counts, ends) - look_up_values(self._counts, ends - length)

    def compute_means(self, ends: pl.Expr, length: int | pl.Expr) -> pl.Expr:
        """Return the means of the `length` times up to and including `ends`; null if empty."""
        sums = look_up_values(self._sums, ends) - look_up_values(self._sums, ends - length)
        return self._offsets + sums / self.count_values(ends, length).replace(0, None)


class History:
    """The responses of a panel, with the level and scale of each series at any origin."""

    def __init__(self, panel: Panel, cycle_length: int) -> None:
        self.panel = panel
        self.cycle_length = cycle_length
        self.means = RollingMeans(panel, VALUE)
        self.changes = self.summarize_changes(1)
        self._latest_indices, self._ranges = panel.rows.select(
            pl.when(VALUE.is_not_null()).then("index").forward_fill().over("series"),
            (VALUE.cum_max() - VALUE.cum_min()).over("series"),
        )
        self._median_scale, self._median_relative_scale = self._compute_median_scales()

    def get_values(self, indices: pl.Expr) -> pl.Expr:
        return look_up_values(self.panel.rows["value"], indices)

    def get_ranges(self) -> pl.Expr:
        """Return the maximum minus the minimum of the responses up to the origin."""
        return look_up_values(self._ranges, ORIGIN)

    def summarize_changes(self, step_count: int) -> RollingMeans:
        """Summarize the absolute changes from the latest response `step_count` or more before."""
        earlier_values = VALUE.forward_fill().shift(step_count).over("series")
        return RollingMeans(self.panel, (VALUE - earlier_values).abs())

    def compute_typical_changes(self, changes: RollingMeans) -> pl.Expr:
        """Return a mean of `changes` that favors recent ones, and is 0 only if all are."""
        recent_means = changes.compute_means(ORIGIN, max(2 * self.cycle_length, _MIN_SCALE_WINDOW))
        overall_means = changes.compute_means(ORIGIN, ALL_HISTORY)
        return _RECENT_SCALE_WEIGHT * recent_means + (1 - _RECENT_SCALE_WEIGHT) * overall_means

    def build_cases(self, series: Array, nominal_origins: Array, targets: Array) -> pl.DataFrame:
        """Return the cases whose series has a response up to `nominal_origins`.

        `scale` is the typical change per step. It is 0 for a series that has been constant.
        """
        series_scales = self.compute_typical_changes(self.changes).fill_null(0)
        series_weights = (self.changes.count_values(ORIGIN, ALL_HISTORY) / _MIN_CHANGE_COUNT).clip(
            0, 1
        )
        pooled_scales = (
            pl.when(LEVEL != 0)
            .then(self._median_relative_scale * LEVEL.abs())
            .otherwise(self._median_scale)
        )
        return (
            self._locate_origins(series, nominal_origins)
            .with_columns(target=pl.Series(targets).cast(pl.Int32))
            .drop_nulls("origin")
            .with_columns(
                step=TARGET - ORIGIN,
                scale=series_weights * series_scales + (1 - series_weights) * pooled_scales,
            )
        )

    def _locate_origins(self, series: Array, nominal_origins: Array) -> pl.DataFrame:
        indices = pl.min_horizontal(pl.lit(pl.Series(nominal_origins)), "last_index")
        origins = look_up_values(self._latest_indices, indices)
        return (
            self.panel.spans[series]
            .with_columns(origin=origins)
            .with_columns(level=self.means.compute_means(ORIGIN, self.cycle_length))
        )

    def _compute_median_scales(self) -> tuple[float, ...]:
        """Return the median over series of the scale, and of its ratio to the absolute level."""
        series = np.arange(self.panel.spans.height)
        return (
            self._locate_origins(series, np.full(len(series), self.panel.grid.origin_index))
            .with_columns(scale=self.compute_typical_changes(self.changes))
            .select(
                scale=SCALE.filter(SCALE > 0).median(),
                ratio=(SCALE / LEVEL.abs()).filter(SCALE > 0, LEVEL != 0).median(),
            )
            .fill_null(0)
            .row(0)
        )

    def draw_cases(self, count: int, seed: np.uint64) -> pl.DataFrame:
        """Draw up to `count` distinct cases that have a response, recent ones more often."""
        horizon = self.panel.grid.horizon
        is_target = VALUE.is_not_null() & (pl.col("index") > 0)
        series, targets = map(
            pl.Series.to_numpy, self.panel.rows.select(pl.col("series", "index").filter(is_target))
        )
        rng = np.random.default_rng(int(seed))
        cumulative_weights = np.cumsum(targets, dtype=np.int64)
        cells = np.searchsorted(
            cumulative_weights, np.sort(rng.integers(cumulative_weights[-1], size=count)), "right"
        )
        pairs = np.unique(cells * horizon + rng.integers(horizon, size=count))
        cells, step_indices = np.divmod(pairs, horizon)
        series, targets = series[cells], targets[cells]
        cases = self.build_cases(series, targets - 1 - step_indices, targets)
        return cases.filter(SCALE > 0)
