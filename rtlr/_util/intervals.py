"""Confidence intervals of a mean."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

CONFIDENCE = 0.95


class Interval(NamedTuple):
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


def interval_of(values: ArrayLike) -> Interval:
    """Student's, along the last axis. NaN is left out. It needs two values, all finite."""
    values = np.asarray(values, float)
    count = (is_there := ~np.isnan(values)).sum(axis=-1)
    with np.errstate(all="ignore"):
        mean = np.where(is_there, values, 0).sum(axis=-1) / count
        squares = np.where(is_there, (values - mean[..., None]) ** 2, 0).sum(axis=-1)
        reach = stats.t.ppf(0.5 + CONFIDENCE / 2, count - 1) * np.sqrt(
            squares / count / (count - 1)
        )
        return Interval(mean, mean - reach, mean + reach)
