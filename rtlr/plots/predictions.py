"""Predictions against targets."""

from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import ArrayLike
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.dates import ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from rtlr.network.arrays import as_array
from rtlr.plots import style
from rtlr.plots.comparison import looks


def plot_predictions(
    predictions: ArrayLike, targets: ArrayLike, column: int = 0, ax: Axes | None = None
) -> Figure:
    """One column of (time, features) predictions, over the targets."""
    predictions, targets = as_array("predictions", predictions), as_array("targets", targets)
    ys, wanted = (np.asarray(a, float).reshape(np.shape(a)[0], -1) for a in (predictions, targets))
    if ys.shape != wanted.shape or np.ndim(predictions) > 2 or not 0 <= column < ys.shape[1]:
        raise ValueError(
            "expected predictions and targets of one shape (time, features) with a column "
            f"{column}, got {np.shape(predictions)} and {np.shape(targets)}"
        )
    figure, ax = style.axes(ax, (8.0, 3.4))
    target = _draw_targets(ax, np.arange(len(ys)), wanted[:, column])
    (line,) = ax.plot(ys[:, column], c="black", lw=1)
    ax.set(xlabel="step", ylabel=f"output {column}")
    style.legend(ax, [target, line], ["target", "prediction"])
    return figure


def plot_runs(rows: pd.DataFrame, summary: pd.DataFrame, steps: int, ax: Axes | None) -> Figure:
    """Those of the runs that have the first one's targets, up to four."""
    figure, ax = style.axes(ax, (8.0, 3.4))
    column, seed = rows["column"].iloc[0], rows["seed"].iloc[0]
    runs = [
        (run, _with_places(_broken_at_holes(own.head(steps))))
        for run, own in _first_output(rows).groupby("run", sort=False)
    ]
    first, look_of = runs[0][1], looks(summary)
    handles: dict[str, Any] = {
        "target": _draw_targets(ax, first["place"], first["target"].to_numpy())
    }
    limits = ax.get_ylim()
    same = [
        (r, own)
        for r, own in runs
        if np.array_equal(own["target"], first["target"], equal_nan=True)
    ]
    for run, own in same[:4]:
        look: style.Look = look_of[run] | {"marker": None}
        (handles[f"{run} "],) = ax.plot(
            own["place"], own["prediction"].clip(-1e30, 1e30), lw=1, **look
        )
    style.uncover(list(handles.values())[1:])
    handles |= _draw_band(ax, first, look_of[runs[0][0]]["color"])
    # A run that diverged is cut off, so that the targets can still be seen.
    room, (low, high) = limits[1] - limits[0], ax.get_ylim()
    ax.set_ylim(max(low, limits[0] - room), min(high, limits[1] + room))
    _label(ax, first, column)
    ax.set_title(f"The start of the test part, seed {seed}", loc="left", fontsize="medium")
    style.legend(ax, list(handles.values()), list(handles))
    return figure


def plot_parts(
    overview: pd.DataFrame, rows: pd.DataFrame, summary: pd.DataFrame, ax: Axes | None
) -> Figure:
    figure, ax = style.axes(ax, (10.0, 3.6))
    overview, run = _with_places(overview), overview["run"].iloc[0]
    rows, colour = _with_places(_first_output(rows)), looks(summary)[run]["color"]
    handles: dict[str, Artist] = {}
    (handles["target"],) = ax.plot(overview["place"], overview["target"], c="#AAAAAA", lw=1)
    ax.margins(y=0.12)
    limits = ax.get_ylim()
    (handles[f"{run} "],) = ax.plot(rows["place"], rows["prediction"], c=colour, lw=0.8)
    handles |= _draw_band(ax, rows, colour)
    for i, (part, own) in enumerate(overview.groupby("part", sort=False)):
        start = own["place"].iloc[0]
        if i:
            ax.axvline(start, c=style.GUIDE, lw=1, ls="--")
        # The middle one may be narrow, so its name is a line lower.
        height = 0.92 if part == "validation" else 0.98
        ax.text(
            start, height, f" {part}", transform=ax.get_xaxis_transform(), va="top", size="small"
        )
    if rows["place"].iloc[-1] < overview["place"].iloc[-1]:
        title = f"Only the first {len(rows):,} predictions of the test part are kept"
        ax.set_title(title, loc="left", fontsize="medium")
    ax.set_ylim(*limits)
    _label(ax, overview, overview["column"].iloc[0])
    style.legend(ax, list(handles.values()), list(handles))
    return figure


def _first_output(rows: pd.DataFrame) -> pd.DataFrame:
    """The first column, at its nearest horizon. Of series that take turns, it is the first's."""
    own = rows[rows["column"] == rows["column"].iloc[0]]
    if "series" in own and (own.groupby(["run", "seed"])["step"].diff() < 0).any():
        own = own[own["series"] == own["series"].iloc[0]]
    return own.drop_duplicates(["run", "seed", "step"])


def _with_places(rows: pd.DataFrame) -> pd.DataFrame:
    """By time, if that runs on through all of them."""
    times = rows.get("time")
    if times is not None and not pd.api.types.is_numeric_dtype(times):
        times = pd.to_datetime(times.astype(object), format="ISO8601", errors="coerce", utc=True)
    is_timed = times is not None and times.notna().any() and times.dropna().is_monotonic_increasing
    return rows.assign(place=times.ffill().bfill() if is_timed else rows["step"], is_timed=is_timed)


def _draw_band(ax: Axes, rows: pd.DataFrame, colour: str) -> dict[str, Artist]:
    if "low" not in rows or rows["low"].isna().all():
        return {}
    low, high = (rows[end].astype(float).clip(-1e30, 1e30) for end in ("low", "high"))
    return {"90% band": ax.fill_between(rows["place"], low, high, color=colour, alpha=0.2, lw=0)}


def _label(ax: Axes, rows: pd.DataFrame, column: str) -> None:
    ax.set(xlabel="time" if rows["is_timed"].iloc[0] else "step", ylabel=style.literal(column))
    if pd.api.types.is_datetime64_any_dtype(rows["place"]):
        ax.xaxis.set_major_formatter(ConciseDateFormatter(ax.xaxis.get_major_locator()))
        ax.set_xlabel("")
    named = rows.get("target_class", pd.Series(dtype=object)).notna()
    if named.any():
        names = dict(zip(rows["target"][named], rows["target_class"][named], strict=True))
        ax.set_yticks(list(names), list(map(style.literal, names.values())))


def _broken_at_holes(rows: pd.DataFrame) -> pd.DataFrame:
    """With an empty row wherever steps are left out, as in a split by class."""
    steps = rows["step"].to_numpy()
    holes = steps[:-1][np.diff(steps) > 1] + 1
    return rows.set_index("step").reindex(np.union1d(steps, holes)).reset_index()


def _draw_targets(ax: Axes, steps: np.ndarray, targets: np.ndarray) -> Line2D:
    marker = "." if np.isnan(targets).any() else None
    return ax.plot(steps, targets, c="#BBBBBB", lw=3, marker=marker, ms=8)[0]
