"""Ridge regression on a stream's steps, with its size and its penalty chosen on held-out ones."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

_PENALTIES = 10.0 ** np.arange(2, -8, -1)
_MOST_ROWS, _BLOCK = 100_000, 4096
_FEWEST_REFITS, _MOST_REFITS, _MOST_WORK = 32, 512, 2e9


class Features(NamedTuple):
    """
    Attributes:
        at: gives a row for each of some steps. Its first column is a constant.
        sizes: the numbers of first columns to choose from, in rising order.
    """

    at: Callable[[np.ndarray], np.ndarray]
    sizes: Sequence[int]


class Cuts(NamedTuple):
    """`known_at` has, for each step, the first whose forecast may rest on its targets."""

    known_at: np.ndarray
    train_end: int
    test_start: int
    learns: bool

    def parts(self, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Of these steps: the training ones, those to fit when choosing, and those to choose by."""
        arrivals = self.known_at[steps]
        training = steps[arrivals <= self.train_end][-_MOST_ROWS:]
        held = steps[(steps >= self.train_end) & (arrivals <= self.test_start)]
        last_fifth = len(training) * 4 // 5
        if not len(held):
            return training, training[:last_fifth], training[last_fifth:]
        return training, training, held


class Moments:
    """The normal equations of the steps so far."""

    def __init__(self, features: Features, targets: np.ndarray) -> None:
        self.features, self.targets, size = features, targets, features.sizes[-1]
        self.xx, self.xy = np.zeros((size, size)), np.zeros((size, targets.shape[1]))

    def add(self, steps: np.ndarray) -> "Moments":
        for block in in_blocks(steps):
            x = self.features.at(block)[:, : len(self.xx)]
            self.xx += x.T @ x
            self.xy += x.T @ self.targets[block]
        return self

    def weights(self, size: int, penalty: float) -> np.ndarray:
        added = np.diag(np.append(1e-9, np.full(size - 1, penalty))) * max(self.xx[0, 0], 1)
        return np.linalg.solve(self.xx[:size, :size] + added, self.xy[:size])

    def error(self, weights: np.ndarray) -> float:
        """Squared, less a constant."""
        size = len(weights)
        return float(np.sum(weights * (self.xx[:size, :size] @ weights - 2 * self.xy[:size])))


def in_blocks(steps: np.ndarray) -> list[np.ndarray]:
    return np.split(steps, range(_BLOCK, len(steps), _BLOCK))


class Fit(NamedTuple):
    """
    Attributes:
        weights: those of the training part, as (features, outputs).
        forecasts: for the steps that chose the settings, and for the test part. The rest is NaN.
    """

    weights: np.ndarray
    forecasts: np.ndarray


def ridge(features: Features, targets: np.ndarray, cuts: Cuts) -> Fit:
    forecasts, used = np.full(targets.shape, np.nan), 0
    weights = np.zeros((features.sizes[-1], targets.shape[1]))
    groups: dict[bytes, list[int]] = {}
    for output, column in enumerate(np.isnan(targets).T):
        groups.setdefault(column.tobytes(), []).append(output)
    for outputs in groups.values():
        own, forecasts[:, outputs] = _of_group(features, targets[:, outputs], cuts)
        weights[: len(own), outputs], used = own, max(used, len(own))
    return Fit(weights[:used], forecasts)


def _of_group(features: Features, targets: np.ndarray, cuts: Cuts) -> Fit:
    """For outputs whose targets are missing in the same rows."""
    forecasts, steps = np.full(targets.shape, np.nan), np.flatnonzero(~np.isnan(targets[:, 0]))
    (training, fitted, held), arrivals = cuts.parts(steps), cuts.known_at[steps]
    moments, check = (Moments(features, targets).add(each) for each in (fitted, held))
    size, penalty = min(
        ((size, penalty) for size in features.sizes for penalty in _PENALTIES),
        key=lambda choice: check.error(moments.weights(*choice)),
    )

    def forecast(steps: np.ndarray) -> None:
        weights = moments.weights(size, penalty)
        for block in in_blocks(steps):
            forecasts[block] = features.at(block)[:, :size] @ weights

    moments.xx, moments.xy = moments.xx[:size, :size], moments.xy[:size]
    forecast(held)
    moments.add(training[len(fitted) :])
    trained = moments.weights(size, penalty)
    known, test = cuts.train_end, np.arange(cuts.test_start, len(targets))
    refits = int(np.clip(_MOST_WORK / size**3, _FEWEST_REFITS, _MOST_REFITS)) if cuts.learns else 1
    for block in np.array_split(test, min(len(test), refits)):
        if cuts.learns:
            moments.add(steps[(arrivals > known) & (arrivals <= block[0])])
            known = block[0]
        forecast(block)
    return Fit(trained, forecasts)
