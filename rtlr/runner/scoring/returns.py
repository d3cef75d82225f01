"""Sums up agents' returns as they run, in arrays that do not grow."""

import numpy as np
from numpy.typing import ArrayLike

from rtlr.runner.scoring.metrics import CURVE_POINTS

LAST_EPISODES = 100


class Returns:
    """`arrays` is all of its state. An episode counts in the stretch of steps where it ends."""

    def __init__(self, agents: int, steps: int) -> None:
        self._steps, self._points = steps, min(CURVE_POINTS, steps)
        self.arrays = {
            **{name: np.zeros((agents, self._points)) for name in ("counts", "sums", "seconds")},
            "last": np.full((agents, LAST_EPISODES), np.nan),
            "unfinished": np.zeros(agents),
            "compile_seconds": np.zeros(()),
        }

    def add(self, i: int, start: int, rewards: ArrayLike, ended: ArrayLike, seconds: float) -> None:
        """Takes the next steps of one agent."""
        arrays, ends = self.arrays, np.flatnonzero(ended)
        totals = arrays["unfinished"][i] + np.cumsum(rewards, dtype=float)
        stretches = (start + np.arange(len(totals))) * self._points // self._steps
        returns = np.diff(totals[ends], prepend=0)
        arrays["unfinished"][i] = totals[-1] - returns.sum()
        arrays["last"][i] = np.append(arrays["last"][i], returns)[-LAST_EPISODES:]
        np.add.at(arrays["counts"][i], stretches[ends], 1)
        np.add.at(arrays["sums"][i], stretches[ends], returns)
        np.add.at(arrays["seconds"][i], stretches, seconds / len(totals))

    def of_the_last(self, i: int) -> float:
        last = self.arrays["last"][i]
        return np.nan if np.isnan(last).all() else float(np.nanmean(last))

    def curve(self, i: int) -> dict[str, np.ndarray]:
        counts, sums, seconds = (self.arrays[name][i] for name in ("counts", "sums", "seconds"))
        return {
            "step": -(-np.arange(1, self._points + 1) * self._steps // self._points),
            "seconds": seconds.cumsum(),
            "return": sums / np.where(counts > 0, counts, np.nan),
            "count": counts.astype(int),
        }
