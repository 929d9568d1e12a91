"""Per-row bias and scale of a regression's error, used to standardize the residuals."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from polars_bag.runtime.types import Array

_MAX_FIT_ROWS = 4096
_FLOOR_GRID_SIZE = 16
_DEFAULT_FLOOR_FRACTION = 0.25  # floor / mean tree std; needed because a row's std may be 0
_MIN_BIN_ROWS = 30
_MAX_BIN_DEPTH = 3
_MIN_DEVIANCE_GAIN = 25  # exceeded with probability below 0.001 under the null hypothesis
_MIN_SCALE_FACTOR = 0.05


class ErrorModel(NamedTuple):
    """A row's base scale is a weighted sum of the tree std and `abs(prediction)`, plus `floor`.

    `edges` divide the predictions into bins. Within a bin, the bias is linear in the prediction,
    and the scale is linear in the base scale.
    """

    floor: float
    std_weight: float = 1.0
    magnitude_weight: float = 0.0
    edges: Array = np.empty(0)
    bias_intercepts: Array = np.zeros(1)
    bias_slopes: Array = np.zeros(1)
    scale_intercepts: Array = np.zeros(1)
    scale_slopes: Array = np.ones(1)

    def compute_base_scales(self, tree_stds: Array, predictions: Array) -> Array:
        weighted_sums: Array = self.std_weight * tree_stds + self.magnitude_weight * np.abs(
            predictions
        )
        return weighted_sums + self.floor

    def compute_biases_and_scales(
        self, tree_stds: Array, predictions: Array
    ) -> tuple[Array, Array]:
        """Return each row's error bias and scale, given its `tree_stds` and `predictions` entry."""
        scales = self.compute_base_scales(tree_stds, predictions)
        bin_indices = np.searchsorted(self.edges, predictions)
        return (
            self.bias_intercepts[bin_indices] + self.bias_slopes[bin_indices] * predictions,
            self.scale_intercepts[bin_indices] + self.scale_slopes[bin_indices] * scales,
        )


def build_default_error_model(tree_stds: Array) -> ErrorModel:
    """Build an error model from `tree_stds` alone, so that it is independent of the targets."""
    return ErrorModel(_DEFAULT_FLOOR_FRACTION * float(np.sum(tree_stds / len(tree_stds))) or 1.0)


@np.errstate(all="ignore")
def fit_error_model(
    tree_stds: Array, predictions: Array, residuals: Array, is_single_series: bool = False
) -> ErrorModel:
    """Fit the error model. `is_single_series` fits a linear bias even if there is only one bin."""
    candidate_models = [build_default_error_model(tree_stds)]
    row_indices = select_fit_rows(len(residuals))
    tree_stds = tree_stds[row_indices]
    predictions = predictions[row_indices]
    residuals = residuals[row_indices]
    if not residuals.any():
        return candidate_models[0]
    candidate_models += _iter_candidate_models(tree_stds, predictions)
    candidate_scales = np.array(
        [candidate.compute_base_scales(tree_stds, predictions) for candidate in candidate_models]
    )
    best_index = select_best_scales(candidate_scales, residuals)
    return _with_bins(
        candidate_models[best_index],
        predictions,
        residuals,
        candidate_scales[best_index],
        is_single_series,
    )


def select_fit_rows(row_count: int) -> Array:
    """Return at most `_MAX_FIT_ROWS` row indices, at random to avoid aliasing in periodic data."""
    if row_count <= _MAX_FIT_ROWS:
        return np.arange(row_count)
    return np.random.default_rng(0).choice(row_count, _MAX_FIT_ROWS, replace=False)


@np.errstate(all="ignore")
def select_best_scales(candidate_scales: Array, residuals: Array) -> int:
    """Return the index of the row of `candidate_scales` with the highest profile likelihood.

    `residuals` are modeled as Laplace, with a scale proportional to the candidate's.
    """
    losses = np.log(candidate_scales).mean(axis=1) + np.log(
        (np.abs(residuals) / candidate_scales).mean(axis=1)
    )
    # Round, so that ties resolve to the first candidate on every processor.
    return int(np.nan_to_num(losses - losses[0], nan=np.inf).round(9).argmin())


def _iter_candidate_models(tree_stds: Array, predictions: Array) -> Iterator[ErrorModel]:
    balanced_weight = float(np.nan_to_num(tree_stds.mean() / np.abs(predictions).mean(), posinf=0))
    for weights in ((1.0, 0.0), (1.0, balanced_weight), (0.0, 1.0)):
        base_scales = ErrorModel(0.0, *weights).compute_base_scales(tree_stds, predictions)
        if base_scales.any():
            low_quantile, max_scale = np.quantile(base_scales[base_scales > 0], [0.05, 1])
            for floor in np.geomspace(
                max(low_quantile / 20, max_scale * 1e-9), 20 * max_scale, _FLOOR_GRID_SIZE
            ):
                yield ErrorModel(float(floor), *weights)


def _with_bins(
    model: ErrorModel,
    predictions: Array,
    residuals: Array,
    scales: Array,
    requires_linear_bias: bool,
) -> ErrorModel:
    """Return `model` with a bin edge at each change point of the standardized residuals."""
    from scipy.special import ndtri

    order = np.argsort(predictions, kind="stable")
    predictions = predictions[order]
    residuals = residuals[order]
    scales = scales[order]
    scores = residuals / scales
    # Rank-based normal scores make the significance level independent of the error distribution.
    _, inverse_indices, tie_counts = np.unique(scores, return_inverse=True, return_counts=True)
    normal_scores = ndtri((np.cumsum(tie_counts) - tie_counts / 2) / len(scores))[inverse_indices]
    bin_starts = np.array(
        list(_find_bin_starts(predictions, normal_scores, _MAX_BIN_DEPTH)), np.intp
    )
    if not (len(bin_starts) or requires_linear_bias):
        return model
    edges = predictions[bin_starts - 1] / 2 + predictions[bin_starts] / 2
    min_scale_factor = _MIN_SCALE_FACTOR * float(np.abs(scores).mean())
    bin_coefficients = [
        _fit_bin(min_scale_factor, *bin_arrays)
        for bin_arrays in zip(
            *(np.split(array, bin_starts) for array in (predictions, residuals, scales)),
            strict=True,
        )
    ]
    return ErrorModel(*model[:3], edges, *np.array(bin_coefficients).T.copy())


def _fit_bin(
    min_scale_factor: float, predictions: Array, residuals: Array, scales: Array
) -> tuple[float, float, float, float]:
    """Return (bias intercept, bias slope, scale intercept, scale slope) fitted to `residuals`."""
    weights = (scales.min() / scales) ** 2
    mean_prediction = np.average(predictions, weights=weights)
    scaled_deviations = (predictions - mean_prediction) / scales
    # A slope of -1 means that the target is constant in the bin, regardless of the prediction.
    slope = float(
        np.clip(
            np.nan_to_num(
                scaled_deviations @ (residuals / scales) / (scaled_deviations @ scaled_deviations)
            ),
            -1,
            0,
        )
    )
    intercept = float(np.median(residuals - slope * predictions))
    absolute_errors = np.abs(residuals - intercept - slope * predictions)
    has_constant_scale = (
        select_best_scales(np.array([scales, np.ones(len(scales))]), absolute_errors) == 1
    )
    if has_constant_scale:
        return (
            intercept,
            slope,
            max(float(absolute_errors.mean()), min_scale_factor * float(scales.min())),
            0.0,
        )
    return intercept, slope, 0.0, max(float(np.mean(absolute_errors / scales)), min_scale_factor)


def _find_bin_starts(
    predictions: Array, normal_scores: Array, remaining_depth: int
) -> Iterator[int]:
    """Yield change points in the mean and variance of `normal_scores`, by binary segmentation."""
    row_count = len(normal_scores)
    left_sizes = np.arange(_MIN_BIN_ROWS, row_count - _MIN_BIN_ROWS + 1)
    left_sizes = left_sizes[predictions[left_sizes - 1] < predictions[left_sizes]]
    if not remaining_depth or not len(left_sizes):
        return

    def compute_deviances(ordered_scores: Array) -> Array:
        prefix_sizes = np.arange(1, row_count + 1)
        variances = (
            np.cumsum(ordered_scores**2) / prefix_sizes
            - (np.cumsum(ordered_scores) / prefix_sizes) ** 2
        )
        deviances: Array = prefix_sizes * np.log(variances + 0.01)  # tied scores have no variance
        return deviances

    left_deviances = compute_deviances(normal_scores)
    right_deviances = compute_deviances(normal_scores[::-1])
    deviance_gains = (
        left_deviances[-1]
        - left_deviances[left_sizes - 1]
        - right_deviances[row_count - left_sizes - 1]
    ).round(6)
    if deviance_gains.max() > _MIN_DEVIANCE_GAIN:
        split_index = int(left_sizes[deviance_gains.argmax()])
        yield from _find_bin_starts(
            predictions[:split_index], normal_scores[:split_index], remaining_depth - 1
        )
        yield split_index
        for relative_start in _find_bin_starts(
            predictions[split_index:], normal_scores[split_index:], remaining_depth - 1
        ):
            yield split_index + relative_start
