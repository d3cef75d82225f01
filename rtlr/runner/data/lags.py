"""What the linear models read of a series' past."""

from functools import cached_property

import numpy as np
from scipy.signal import lfilter

from rtlr.forecast.outliers import WILD, without_extremes
from rtlr.runner.data.ridge import Features

MOST_FEATURES = 600
_DEPTHS = (1, 2, 4, 8, 16, 32, 128, 1024)
_OWN_DEPTHS = (1, 2, 4, 8, 13, 25, 49, 96, 169, 384)


class Lags:
    """Columns that run a sequence at a time. Before its start, a sequence stood still.

    The layer `Autoregression` computes the same values, a step at a time.

    Args:
        order: each step's place in the arrays.
        is_known: which places are in the training part.

    Attributes:
        limits: by column, the largest change that is not wild. A larger one counts as this large.
        is_wild: the steps with such a change.
        lags, spans: `of_all` has so many lags, and then averages with these time constants.
    """

    def __init__(
        self, columns: np.ndarray, ages: np.ndarray, order: np.ndarray, is_known: np.ndarray
    ) -> None:
        self._columns, self._ages, self._order = columns, ages, order
        changes = np.where(ages[:, None] > 0, np.diff(columns, axis=0, prepend=0), 0)
        self.limits = limits_of(changes[is_known])
        self.is_wild = (abs(changes[order]) > self.limits).any(axis=1)
        self._tame = changes.clip(-self.limits, self.limits).cumsum(axis=0)
        self._longest = int(ages[is_known].max()) + 1
        room = MOST_FEATURES // columns.shape[1]
        self.lags = next((n for n in (32, 16, 8, 4, 2) if n + np.log2(1024 / n) <= room), 1)
        spans = [2**k for k in range(1, 11) if self.lags <= 2**k <= self._longest // 4]
        self.spans = spans[: room - self.lags]

    def of_all(self) -> Features:
        """Of every column, the newest values one by one, and then ever longer averages."""

        def at(steps: np.ndarray) -> np.ndarray:
            places = self._order[steps]
            past = [self._tame[self._earlier(places, lag)] for lag in range(self.lags)]
            past += [average[places] for average in self._averages]
            level = self._columns[places] - self._tame[places]
            return np.column_stack([np.ones(len(steps)), *(each + level for each in past)])

        counts = np.searchsorted([*range(self.lags), *np.array(self.spans) / 1], _DEPTHS, "right")
        counts = np.minimum(counts, _DEPTHS)
        return Features(at, sorted({1 + int(n) * self._columns.shape[1] for n in counts}))

    def of_each(self, columns: np.ndarray) -> Features:
        """The earlier values less the newest, in a row for each step and each of the columns."""
        sizes = [depth for depth in _OWN_DEPTHS if depth <= max(self._longest // 4, 1)]

        def at(rows: np.ndarray) -> np.ndarray:
            steps, which = np.divmod(rows[:, None], len(columns))
            places = self._earlier(self._order[steps], np.arange(sizes[-1]))
            x = self._tame[places, columns[which]]
            x = x - x[:, :1]
            x[:, 0] = 1
            return x

        return Features(at, sizes)

    def _earlier(self, places: np.ndarray, lags: np.ndarray | int) -> np.ndarray:
        return places - np.minimum(lags, self._ages[places])

    @cached_property
    def _averages(self) -> list[np.ndarray]:
        ages, starts = self._ages[:, None], np.arange(len(self._ages)) - self._ages
        averages = []
        for decay in 1 - 1 / np.array(self.spans):
            sums, left = lfilter([1 - decay], [1, -decay], self._tame, axis=0), decay ** (ages + 1)
            before = np.where(starts[:, None] > 0, sums[starts - 1], 0)
            averages.append((sums - left * before) / (1 - left))
        return averages


def limits_of(values: np.ndarray) -> np.ndarray:
    """By column, the size beyond which a value is wild."""
    peaks = np.fmax.reduce(abs(without_extremes(values)), initial=0)
    return np.where(peaks > 0, WILD * peaks, 1)
