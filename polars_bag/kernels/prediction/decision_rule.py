"""The parameters that map raw scores to outputs."""

from typing import NamedTuple

import numpy as np

from polars_bag.runtime.types import Array


class Calibration(NamedTuple):
    """Maps a probability p to bias * (p + floor) ** power, and a mean m to offset + slope * m."""

    is_active: bool = False
    power: float = 1.0
    floor: float = 0.0
    biases: Array = np.empty(0)
    offset: float = 0.0
    slope: float = 1.0
    lowest: float = 0.0  # a calibrated mean is clipped to [lowest, highest]
    highest: float = 0.0


class DecisionRule(NamedTuple):
    """Parameters that map raw scores to outputs, by calibration, class prior and decision.

    A raw score is the trees' mean leaf value, times the row's exposure if it has one. Only
    `rule_evaluation.py` applies the later stages, unless the task has vector leaves.
    """

    n_classes: int  # 0 for regression
    default_prediction: float  # prediction for a row that no tree scores: a mean or a class index
    default_probabilities: Array
    baseline: Array  # weighted mean of the training responses, or the class frequencies
    class_factors: Array  # class prior divided by observed class frequency
    costs: Array  # true x predicted class, with a last row for unknown classes; may be empty
    calibration: Calibration = Calibration()
    has_threshold: bool = False  # if True, `threshold` replaces `costs` for binary classification
    threshold: float = 0.0
    positive_class: int = 0
