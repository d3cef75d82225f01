"""Plots that compare the runs of an experiment, drawn from its result tables."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, StrMethodFormatter
from numpy.typing import ArrayLike

from rtlr._util.intervals import interval_of
from rtlr.plots import style

_DASHES = ("-", "--", ":", "-.", (0, (6, 1, 1, 1, 1, 1)), (0, (8, 3)))
_MARKERS = "os^DvP*X<>h"
COSTS = {
    "run_seconds": "seconds for one seed",
    "state_bytes": "memory",
    "operations": "operations a step",
}
_ACRONYMS = {"nmse": "NMSE", "rmse": "RMSE"}
BASELINES = {"baseline": "repeating the last value", "linear": "a linear model"}
GUIDE_DASHES = {"repeating the last value": "--", "a linear model": "-.", "optimum": ":"}


def looks(summary: pd.DataFrame, key: str = "run") -> dict[str, style.Look]:
    """Returns each run's line style. Its dashes and its marker tell it apart in grey too."""
    methods = summary.groupby(key, sort=False)["method"].first()
    return {
        str(run): {
            "color": style.colour_of(method),
            "linestyle": _DASHES[i % len(_DASHES)],
            "marker": _MARKERS[i % len(_MARKERS)],
        }
        for i, (run, method) in enumerate(methods.items())
    }


def guides(summary: pd.DataFrame, score: str) -> dict[str, float]:
    """Returns the baselines' scores and the optimum, where they are the same for all runs."""
    part, _, measure = score.partition("_")
    # The baselines are scored on the test part.
    columns = {name: f"{k}_{measure}" for k, name in BASELINES.items() if part != "validation"}
    columns["optimum"], found = "optimum", {}
    for name, column in columns.items():
        if column in summary and (column != "optimum" or measure in ("loss", "bits")):
            medians = summary.groupby("run")[column].median() / (
                np.log(2) if measure == "bits" else 1
            )
            if medians.notna().all() and np.allclose(medians, medians.iloc[0]):
                found[name] = float(medians.iloc[0])
    return found


def _draw_guides(
    ax: Axes, summary: pd.DataFrame, score: str, vertical: bool = False
) -> dict[str, Line2D]:
    draw = ax.axvline if vertical else ax.axhline
    return {
        f"{name} ({value:.4g})": draw(value, c=style.GUIDE, lw=1, ls=GUIDE_DASHES[name])
        for name, value in guides(summary, score).items()
        if value > 0
    }


def _choose_scale(
    ax: Axes,
    values: ArrayLike,
    summary: pd.DataFrame,
    score: str,
    axis: str = "y",
    may_be_log: bool = True,
) -> None:
    values = np.append(np.asarray(values, float), list(guides(summary, score).values()))
    values = values[np.isfinite(values)]
    if may_be_log and (values > 0).any() and "accuracy" not in score and "return" not in score:
        style.log_if_wide(ax, values[values > 0].min(), values.max(), axis)
    # The interval of a few seeds can be so wide that it would flatten all else.
    own = ax.yaxis if axis == "y" else ax.xaxis
    values = values[values > 0] if own.get_scale() == "log" else values
    if values.size and np.ptp(values):
        ends = (scale := own.get_transform()).transform(np.array([values.min(), values.max()]))
        limits = scale.inverted().transform(ends + np.ptp(ends) * np.array([-0.08, 0.08]))
        ax.set(**{f"{axis}lim": limits})


def _title(ax: Axes, summary: pd.DataFrame) -> None:
    seeds = summary["seed"][summary["seed"] >= 0].nunique()
    ax.set_title(
        f"Mean of {seeds} seeds, with its 95% interval" * (seeds > 1), loc="left", fontsize="medium"
    )


def axis_label(column: str) -> str:
    return " ".join(_ACRONYMS.get(word, word) for word in column.split("_"))


def _run_label(run: str, rows: pd.DataFrame) -> str:
    failed = int((rows["status"] != "ok").sum())
    return f"{run}\n{failed} of {len(rows)} failed" if failed else run


def _finite(values: ArrayLike) -> np.ndarray:
    return np.where(np.isfinite(values), values, np.nan)


def _mean_and_interval(values: pd.DataFrame) -> tuple[np.ndarray, ...]:
    """Of each row. One in which a seed has diverged has neither."""
    return tuple(map(_finite, interval_of(values)))


def _downsample(curve: pd.DataFrame, points: int) -> pd.DataFrame:
    """Merges neighbouring points of a run's curves, weighted by their numbers of targets."""
    rank = curve["step"].rank(method="dense") - 1
    groups = curve.assign(error=curve["loss"] * curve["count"].replace(0, 1)).groupby(
        ["seed", rank * points // (rank.max() + 1)]
    )
    pooled = groups[["step", "seconds"]].max()
    loss = groups["error"].sum(min_count=1) / groups["count"].sum().replace(0, 1)
    return pooled.assign(loss=loss).reset_index("seed").reset_index(drop=True)


def plot_curves(
    curves: pd.DataFrame,
    summary: pd.DataFrame,
    x: str,
    points: int,
    ax: Axes | None,
    label: str,
    score: str,
) -> Figure:
    """Plots each run's loss against steps or seconds, in the unit of `score`."""
    figure, ax = style.axes(ax, (8.0, 4.2))
    handles, drawn, middles, look_of = {}, [], [], looks(summary)
    for run, rows in summary.groupby("run", sort=False):
        own = _downsample(curves[curves["run"] == run], points)
        losses = own.pivot(index="step", columns="seed", values="loss").dropna(how="all")
        places = own.groupby("step")[x].median()[losses.index]
        middle, low, high = _mean_and_interval(losses)
        look: style.Look = look_of[run] | {"markevery": max(len(places) // 6, 1), "ms": 4}
        ax.fill_between(places, low, high, color=look["color"], alpha=0.18, lw=0)
        (handles[_run_label(run, rows)],) = ax.plot(places, middle, lw=1.5, **look)
        drawn += [*_finite(losses.to_numpy()).ravel()]
        middles.append(middle)
    style.uncover(list(handles.values()))
    handles |= _draw_guides(ax, summary, score)
    means = [mean for middle in middles for mean in middle if np.isfinite(mean)]
    is_wide = "return" not in summary and style.is_wide(
        min(means, default=1), max(means, default=1)
    )
    # A run on its way to infinity would flatten all the others.
    starts = [middle[0] for middle in middles if len(middle)]
    ceiling = np.inf if "return" in summary else 100 * np.nanmin([*starts, np.inf])
    _choose_scale(ax, np.minimum(drawn, ceiling), summary, score, may_be_log=is_wide)
    if x == "step":
        ax.xaxis.set_major_formatter(EngFormatter(sep=""))
    ax.set_xlim(left=0)
    ax.set(xlabel="steps" if x == "step" else "seconds for one seed", ylabel=label)
    _title(ax, summary)
    style.legend(ax, list(handles.values()), list(handles))
    return figure


def plot_gradient_errors(curves: pd.DataFrame, summary: pd.DataFrame) -> Figure:
    """Plots the gradient error that each method reports, against steps."""
    figure, ax = style.axes(None, (8.0, 4.2))
    handles, look_of = {}, looks(summary)
    for run, own in curves.dropna(subset="gradient_error").groupby("run", sort=False):
        errors = own.pivot(index="step", columns="seed", values="gradient_error")
        middle, low, high = _mean_and_interval(errors)
        look: style.Look = look_of[str(run)] | {"marker": None}
        ax.fill_between(errors.index, low, high, color=look["color"], alpha=0.18, lw=0)
        (handles[str(run)],) = ax.plot(errors.index, middle, lw=1.5, **look)
    ax.xaxis.set_major_formatter(EngFormatter(sep=""))
    ax.set(xlim=(0, None), xlabel="steps", ylabel="gradient's error over its norm")
    ax.set_title("As each method reports it", loc="left", fontsize="medium")
    style.legend(ax, list(handles.values()), list(handles))
    return figure


def plot_scores(summary: pd.DataFrame, score: str, ax: Axes | None) -> Figure:
    """Plots each seed's score, with one row for each run."""
    runs = summary.groupby("run", sort=False)
    figure, ax = style.axes(ax, (8.0, min(1.5 + 0.45 * runs.ngroups, 40)))
    for place, (_, rows) in enumerate(runs):
        colour = style.colour_of(rows["method"].iloc[0])
        offsets = np.linspace(-0.15, 0.15, len(rows)) * (len(rows) > 1)
        ax.scatter(_finite(rows[score]), place + offsets, color=colour, s=22, alpha=0.7, lw=0)
        (mean,), (low,), (high,) = _mean_and_interval(rows[[score]].T)
        ax.plot([mean, mean], [place - 0.3, place + 0.3], c=colour, lw=2)
        ax.hlines(place, low, high, color=colour, lw=1)
    ax.set_yticks(
        range(runs.ngroups), [style.literal(style.wrapped(_run_label(*run))) for run in runs]
    )
    ax.set(ylim=(runs.ngroups - 0.5, -0.5), xlabel=axis_label(score))
    ax.set_title("Seeds, mean and 95% interval", loc="left", fontsize="medium")
    if handles := _draw_guides(ax, summary, score, vertical=True):
        style.legend(ax, list(handles.values()), list(handles))
    _choose_scale(ax, summary[score], summary, score, "x")
    return figure


def plot_sweep(
    summary: pd.DataFrame, by: str, swept: list[str], score: str, ax: Axes | None
) -> Figure:
    """Plots a score against the swept setting `by`, and circles the chosen runs."""
    figure, ax = style.axes(ax, (8.0, 4.2))
    summary = summary[summary["status"] != "not finished"].copy()
    others = [key for key in swept if key != by]
    summary["line"] = [
        ", ".join(
            [row["name"], *(f"{k.rpartition('.')[2]}={row[k]}" for k in others if pd.notna(row[k]))]
        )
        for _, row in summary.iterrows()
    ]
    is_number, tried = summary[by].dtype.kind in "iuf", summary[by].dropna().unique()
    values = sorted(tried) if is_number else list(tried)
    place_of = {value: value if is_number else i for i, value in enumerate(values)}
    handles, look_of = {}, looks(summary, "line")
    for line, rows in summary.groupby("line", sort=False):
        if rows[by].isna().all():  # A run that does not sweep this setting is a flat line.
            level = _finite(rows[score].mean())
            handles[_run_label(line, rows)] = guide = ax.axhline(float(level), **look_of[line])
            guide.set_marker("")
            continue
        scores = rows.assign(place=rows[by].map(place_of)).pivot(
            index="place", columns="seed", values=score
        )
        middle, low, high = _mean_and_interval(scores)
        ax.vlines(scores.index, low, high, color=look_of[line]["color"], alpha=0.5, lw=1.2)
        (handles[_run_label(line, rows)],) = ax.plot(scores.index, middle, ms=5, **look_of[line])
    style.uncover(list(handles.values()))
    swept_runs = summary[summary[by].notna()]
    if not swept_runs["chosen"].all():
        chosen = swept_runs[swept_runs["chosen"]].groupby("run").agg({by: "first", score: "mean"})
        places, ring = chosen[by].map(place_of), {"ms": 14, "mfc": "none", "c": "black", "ls": ""}
        (handles["chosen on validation"],) = ax.plot(places, _finite(chosen[score]), "o", **ring)  # type: ignore[arg-type]
    handles |= _draw_guides(ax, summary, score)
    _choose_scale(ax, summary[score], summary, score)
    if is_number and 0 < 10 * values[0] <= values[-1]:
        ax.set_xscale("log")
        ax.tick_params(axis="x", which="minor", bottom=False, labelbottom=False)
    ax.set_xticks(
        list(place_of.values()), [f"{v:g}" if is_number else style.literal(v) for v in values]
    )
    ax.set(xlabel=style.literal(by), ylabel=axis_label(score))
    _title(ax, summary)
    style.legend(ax, list(handles.values()), list(handles))
    return figure


def plot_costs(summary: pd.DataFrame, cost: str, score: str, ax: Axes | None) -> Figure:
    """Plots each run's score against a cost. A line joins the runs of one name."""
    figure, ax = style.axes(ax, (8.0, 4.2))
    handles, look_of = {}, looks(summary, "name")
    for name, rows in summary.groupby("name", sort=False):
        places = rows.groupby("run")[cost].median().sort_values()
        scores = rows.pivot(index="run", columns="seed", values=score).loc[places.index]
        middle, low, high = _mean_and_interval(scores)
        look: style.Look = look_of[name] | ({} if len(places) > 1 else {"linestyle": ""})
        ax.vlines(places, low, high, color=look["color"], alpha=0.5, lw=1.2)
        label = name if len(places) > 1 else places.index[0]
        (handles[_run_label(label, rows)],) = ax.plot(places.to_numpy(), middle, ms=5, **look)
    handles |= _draw_guides(ax, summary, score)
    _choose_scale(ax, summary[score], summary, score)
    style.log_if_wide(ax, summary[cost].min(), summary[cost].max(), "x")
    in_units = EngFormatter("B" * (cost == "state_bytes"))
    ax.xaxis.set_major_formatter(StrMethodFormatter("{x:g}") if cost == "run_seconds" else in_units)
    ax.set(xlabel=COSTS[cost], ylabel=axis_label(score))
    _title(ax, summary)
    style.legend(ax, list(handles.values()), list(handles))
    return figure
