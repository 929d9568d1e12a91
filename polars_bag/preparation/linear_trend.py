"""A ridge regression of one column on the others. A forest alone attenuates linear relations."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from polars_bag.data.feature_schema import Feature
from polars_bag.runtime.types import Array

_MIN_ROWS_PER_SLOPE = 10


class LinearTrend(NamedTuple):
    """Each array has one element per predictor."""

    feature_indices: Array
    centers: Array
    slopes: Array
    lower_bounds: Array  # predictors are clipped, so that an outlier is not extrapolated
    upper_bounds: Array

    @np.errstate(all="ignore")
    def predict(self, values: Array, row_indices: Array | slice) -> Array:
        """Return the trend at the rows `row_indices` of `values`. A missing predictor adds 0."""
        trend = np.zeros(len(values[0, row_indices]))
        for feature_index, center, slope, lower_bound, upper_bound in zip(*self, strict=True):
            predictor = np.clip(values[feature_index, row_indices], lower_bound, upper_bound)
            trend += np.where(np.isnan(predictor), 0, slope * (predictor - center))
        return np.asarray(np.nan_to_num(trend))


def find_bound_indices(values: Array, rank: int) -> Array:
    """Return the indices of the `rank`-th lowest and highest `values`, or of their median."""
    offset = min(rank - 1, (values.shape[-1] - 1) // 2)
    return np.argpartition(values, [offset, -1 - offset])[..., [offset, -1 - offset]]


@np.errstate(all="ignore")
def fit_linear_trend(
    features: Sequence[Feature],
    values: Array,
    target_index: int,
    row_indices: Array,
    penalty: float,
    bound_rank: int,
) -> LinearTrend | None:
    """Regress `values[target_index]` on the complete ordered columns, or return None if too many.

    `penalty` is in rows, for standardized predictors. `bound_rank` is as in `find_bound_indices`.
    """
    is_ordered = [feature.categories is None and feature.derivation is None for feature in features]
    feature_indices = np.array(
        [
            j
            for j in np.flatnonzero(is_ordered)
            if j != target_index and np.isfinite(values[j].sum())
        ]
    )
    if not 0 < len(feature_indices) * _MIN_ROWS_PER_SLOPE <= len(row_indices):
        return None
    design = values[np.ix_(feature_indices, row_indices)]
    bounds = np.take_along_axis(design, find_bound_indices(design, bound_rank), axis=1)
    design = np.clip(design, bounds[:, :1], bounds[:, 1:])
    centers, scales = design.mean(axis=1), design.std(axis=1)
    is_used = (bounds[:, 0] < bounds[:, 1]) & (scales > 0) & np.isfinite(scales)
    targets = values[target_index, row_indices]
    if not (is_used.any() and np.isfinite(targets.std())):
        return None
    design = (design[is_used] - centers[is_used, None]) / scales[is_used, None]
    # Unlike BLAS, `einsum` sums in an order that does not depend on the thread count.
    slopes = np.linalg.solve(
        np.einsum("ir,jr->ij", design, design) + penalty * np.eye(len(design)),
        np.einsum("ir,r->i", design, targets - targets.mean()),
    )
    slopes /= scales[is_used]
    if not np.isfinite(slopes).all():
        return None
    return LinearTrend(feature_indices[is_used], centers[is_used], slopes, *bounds[is_used].T)


@np.errstate(all="ignore")
def fit_blend_weight(differences: Array, residuals: Array) -> float:
    """Return the multiple of `differences`, from 0 to 1, that best predicts `residuals`."""
    weight = np.sum(differences * residuals) / np.sum(differences**2)
    return float(np.clip(np.nan_to_num(weight), 0, 1))
