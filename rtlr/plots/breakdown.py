"""Plots of a run's errors by horizon and by class."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from rtlr.plots import style
from rtlr.plots.comparison import BASELINES, GUIDE_DASHES, looks


def plot_horizons(table: pd.DataFrame, summary: pd.DataFrame, ax: Axes | None) -> Figure:
    """Plots each run's test loss against the forecast horizon."""
    figure, ax = style.axes(ax, (8.0, 4.2))
    handles, look_of = {}, looks(summary)
    table = table[table["run"].isin(summary["run"])]
    for run, own in table.groupby("run", sort=False):
        losses = own.groupby("horizon")["test_loss"].mean()
        (handles[str(run)],) = ax.plot(losses.where(np.isfinite(losses)), ms=3, **look_of[str(run)])
    style.uncover(list(handles.values()))
    for prefix, name in BASELINES.items():
        if (losses := table.groupby("horizon")[f"{prefix}_loss"].median()).notna().any():
            (handles[name],) = ax.plot(losses, c=style.GUIDE, lw=1, ls=GUIDE_DASHES[name])
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="horizon, in steps", ylabel="test loss", ylim=(0, None))
    ax.set_title("Mean of the seeds", loc="left", fontsize="medium")
    style.legend(ax, list(handles.values()), list(handles))
    return figure


def plot_confusion(rows: pd.DataFrame, ax: Axes | None) -> Figure:
    """Plots the confusion matrix of the first head with classes, coloured by share of the row."""
    rows = rows[rows["head"] == rows["head"].iloc[0]]
    names = list(rows["target"].unique())
    counts = rows.groupby(["target", "predicted"])["count"].sum().unstack().loc[names, names]
    shares = counts.to_numpy() / counts.to_numpy().sum(axis=1, keepdims=True).clip(1)
    side = min(3.5 + 0.25 * len(names), 12)
    figure, ax = style.axes(ax, (side + 1, side))
    figure.colorbar(ax.imshow(shares, cmap="Blues", vmin=0, vmax=1), label="share of the row")
    for (row, column), count in np.ndenumerate(counts.to_numpy()) if len(names) <= 12 else ():
        colour = "white" if shares[row, column] > 0.6 else "black"
        ax.text(column, row, f"{count:,}", ha="center", va="center", c=colour, size="small")
    labels, turned = list(map(style.literal, names)), max(map(len, names)) > 4
    ax.set_xticks(
        range(len(names)), labels, rotation=45 * turned, ha="right" if turned else "center"
    )
    ax.set_yticks(range(len(names)), labels)
    ax.set(xlabel="predicted", ylabel="target")
    title = f"{rows['run'].iloc[0]}: the test part, all seeds"
    ax.set_title(style.literal(title), loc="left", fontsize="medium")
    return figure
