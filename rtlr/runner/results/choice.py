"""Which point of a grid is chosen, and whether the grid reaches far enough."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from rtlr._util.settings import Json
from rtlr.runner.config.settings import ASKING, SECTIONS


class Goal(NamedTuple):
    """The columns that runs are compared by and chosen by. Times `sign`, lower is better."""

    score: str
    validation: str
    sign: int


def goal_of(summary: pd.DataFrame) -> Goal:
    if "return" in summary:
        return Goal("return", "validation_return", -1)
    return Goal("test_loss", "validation_loss", 1)


def swept_keys(summary: pd.DataFrame) -> list[str]:
    return [name for name in summary if name.startswith(tuple(f"{s}." for s in SECTIONS))]


def chosen_in(summary: pd.DataFrame, runs: list[dict[str, Json]]) -> pd.Series:
    """Of a run's grid points, the one with the best median on validation, and then mean.

    Each question has its own choice. Without a validation part nothing is chosen, and every
    point counts.
    """
    goal = goal_of(summary)
    middles = goal.sign * summary.groupby("run")[goal.validation].agg(["median", "mean"])
    rivals: dict[str, list[str]] = {}
    for run in runs:
        question = {key: value for key, value in run["swept"].items() if key.startswith(ASKING)}
        rivals.setdefault(repr((run["name"], question)), []).append(run["run"])
    chosen: list[str] = []
    for labels in rivals.values():
        scores = middles.loc[labels].dropna().sort_values(["median", "mean"], kind="stable")
        chosen += list(scores.index[:1]) or labels
    return summary["run"].isin(chosen)


def best_in(summary: pd.DataFrame) -> tuple[str, int] | None:
    """The run and seed with the lowest validation loss, if one is finite."""
    losses = summary.get("validation_loss", pd.Series()).astype(float)
    if not np.isfinite(losses).any():
        return None
    best = summary.loc[losses.idxmin()]
    return str(best["run"]), int(best["seed"])  # type: ignore[arg-type]


def choices_at_an_edge(summary: pd.DataFrame) -> Iterator[str]:
    """In words. Zero is an edge that nothing lies beyond."""
    keys = [key for key in swept_keys(summary) if not key.startswith(ASKING)]
    for name, rows in summary[summary["seed"] >= 0].groupby("name", sort=False):
        for key in keys:
            values = rows[key].dropna().infer_objects()
            if values.dtype.kind not in "iuf" or values.nunique() < 2 or rows["chosen"].all():
                continue
            for value in rows.loc[rows["chosen"], key].unique():
                if value and value in (values.min(), values.max()):
                    side = "higher" if value == values.max() else "lower"
                    yield (
                        f"run {name!r}: the chosen {key}, {value:g}, is at the edge of its grid. "
                        f"A {side} one may do better."
                    )
