"""What a model of a plant has left unexplained, as system identification shows it."""

import numpy as np
import pandas as pd
from jaxtyping import ArrayLike
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.signal import correlate, welch

from rtlr.network.arrays import as_array
from rtlr.plots import style

_LAGS, _SHOWN, _FEWEST = 50, 1000, 16
_RESIDUAL = "#D55E00"


def plot_residuals(
    predictions: ArrayLike, targets: ArrayLike, inputs: ArrayLike | None = None
) -> Figure:
    """One output's simulation beside its measurement, and the residual's spectrum and correlations.

    If the model has explained all that the inputs can, the residual's correlation with them stays
    within the grey band at about 99% of the lags. If it is white too, so does that with itself.

    Args:
        predictions, targets: one number for each step. NaN is a gap.
        inputs: (time, features). A DataFrame gives their names.
    """
    ys, wanted = _series("predictions", predictions), _series("targets", targets)
    us = np.zeros((len(ys), 0)) if inputs is None else _series("inputs", inputs)
    if not ys.shape == wanted.shape == (len(us), 1):
        raise ValueError(
            "expected one prediction, one target and a row of inputs for each step, got shapes "
            f"{ys.shape}, {wanted.shape} and {us.shape}"
        )
    ys, wanted = ys[:, 0].clip(-1e30, 1e30), wanted[:, 0]
    if (count := np.isfinite(residual := wanted - ys).sum()) < _FEWEST:
        raise ValueError(f"expected {_FEWEST} or more steps with a finite residual, got {count}")
    figure = style.new_figure((10, 6))
    axes = figure.subplot_mosaic([["time"] * 3, ["spectrum", "itself", "inputs"]])
    for ax in axes.values():
        style.axes(ax)

    ax = axes["time"]
    lines = [
        ax.plot(values[:_SHOWN], c=colour, lw=lw)[0]
        for values, colour, lw in (
            (wanted, "#BBBBBB", 2.5),
            (ys, "black", 0.7),
            (residual, _RESIDUAL, 0.7),
        )
    ]
    ax.set(xlabel="step", ylabel="output")
    ax.set_title(f"RMSE {np.sqrt(np.nanmean(residual**2)):.3g}", loc="left", fontsize="medium")
    style.legend(ax, lines, ["measured", "simulated", "residual"])

    ax = axes["spectrum"]
    for values, colour in ((wanted, "#999999"), (residual, _RESIDUAL)):
        frequencies, power = welch(_centred(values), nperseg=min(512, len(values) // 4))
        ax.plot(frequencies[1:], 10 * np.log10(power[1:] + 1e-300), c=colour, lw=1)
    ax.set(xlabel="cycles a step", ylabel="power density, dB")
    ax.set_title("Spectra", loc="left", fontsize="medium")

    lags = np.arange(-min(_LAGS, len(ys) // 4), min(_LAGS, len(ys) // 4) + 1)
    own = _correlation(residual, residual, lags)
    axes["itself"].plot(lags[lags >= 0], own[lags >= 0], c=_RESIDUAL, lw=1)
    _frame(axes["itself"], "The residual with itself", 1 / count)
    names = inputs.columns if isinstance(inputs, pd.DataFrame) else range(us.shape[1])
    lines = [axes["inputs"].plot(lags, _correlation(residual, u, lags), lw=1)[0] for u in us.T]
    # Bartlett's variance, which allows for both series being coloured.
    variance = max((own @ _correlation(u, u, lags) for u in us.T), default=0) / count
    _frame(axes["inputs"], "The residual with earlier inputs", max(variance, 0))
    style.legend(axes["inputs"], lines, [f"input {name}" for name in names])
    return figure


def _series(name: str, given: ArrayLike) -> np.ndarray:
    values = np.atleast_1d(np.asarray(as_array(name, given), float))
    return values.reshape(len(values), -1)


def _centred(values: np.ndarray) -> np.ndarray:
    """A gap counts as the mean."""
    return np.nan_to_num(values - np.nanmean(values))


def _correlation(later: np.ndarray, earlier: np.ndarray, lags: np.ndarray) -> np.ndarray:
    a, b = _centred(later), _centred(earlier)
    return correlate(a, b)[len(a) - 1 + lags] / (np.linalg.norm(a) * np.linalg.norm(b) or 1)


def _frame(ax: Axes, title: str, variance: float) -> None:
    ax.axhspan(-2.58 * variance**0.5, 2.58 * variance**0.5, color="#DDDDDD", lw=0, zorder=0)
    ax.set(xlabel="lag", ylabel="correlation")
    ax.set_title(title, loc="left", fontsize="medium")
