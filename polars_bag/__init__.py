"""Random forests (bagged decision trees) and the bootstrap, as the polars namespace `bag`."""

from polars_bag import plot
from polars_bag.api.forest import Forest, load, merge
from polars_bag.api.namespace import Bag
from polars_bag.api.table_models import AnomalyForest, Imputer
from polars_bag.forest.settings import Bagging
from polars_bag.metrics.custom import Metric
from polars_bag.runtime.checks import InputError

__version__ = "0.3.0"
__all__ = [
    "AnomalyForest",
    "Bag",
    "Bagging",
    "Forest",
    "Imputer",
    "InputError",
    "Metric",
    "load",
    "merge",
    "plot",
]
