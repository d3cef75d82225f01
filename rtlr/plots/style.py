"""Shared style for all plots: axes, colours, legends and scales."""

import io
import textwrap
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogFormatter, LogLocator

_METHOD_COLOURS = {
    "rtrl": "#0072B2",
    "lowrankrtrl": "#003F5C",
    "layerwisertrl": "#00A0A0",
    "bptt": "#D55E00",
    "uoro": "#009E73",
    "kfrtrl": "#CC79A7",
    "snap": "#E69F00",
    "rflo": "#56B4E9",
    "eprop": "#6A3D9A",
    "kernl": "#8C564B",
    "syntheticgradients": "#9A9A00",
}
_OTHER_COLOURS = ("#000000", "#E7298A", "#1B1F8A", "#B30000", "#005A32", "#00C2C2", "#7FD13B")
GUIDE = "#555555"
COLUMN = 3.3
"""The inches of a column in a paper that has two."""
# Publishers refuse the Type 3 fonts that matplotlib embeds by default.
_PRINT: dict[Any, Any] = {
    "pdf.fonttype": 42,
    "font.size": 8,
    "axes.linewidth": 0.6,
    "legend.handlelength": 3.2,
}
_WIDTH: ContextVar[float | None] = ContextVar("width", default=None)
Look = dict[str, Any]
"""A line's style, as keyword arguments for matplotlib."""


class NotebookFigure(Figure):
    """A figure that a notebook displays as a cell's value. pyplot does not keep it alive."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=100)
        return buffer.getvalue()


@contextmanager
def for_print(width: float | None) -> Iterator[None]:
    """New figures are so many inches wide, with type of 8 points and the legend below."""
    token = _WIDTH.set(width)
    try:
        with matplotlib.rc_context(_PRINT if width else None):
            yield
    finally:
        _WIDTH.reset(token)


def new_figure(size: tuple[float, float]) -> Figure:
    """In print, one that is meant to be 10 inches wide or more spans two columns."""
    if width := _WIDTH.get():
        width *= 2 if size[0] >= 10 and width < 2 * COLUMN else 1
        size = width, max(0.6 * size[1], size[1] * width / size[0])
    return NotebookFigure(figsize=size, dpi=300 if width else 150, layout="constrained")


def axes(ax: Axes | None, size: tuple[float, float] = (7.0, 4.0)) -> tuple[Figure, Axes]:
    """Returns the figure and axes to draw on, which are new if `ax` is None."""
    if ax is None:
        ax = new_figure(size).add_subplot()
    ax.spines[["top", "right"]].set_visible(False)
    figure = ax.get_figure(root=True)
    assert figure is not None
    return figure, ax


def colour_of(method: str) -> str:
    """Returns a method's colour, which is the same in every plot."""
    other = _OTHER_COLOURS[zlib.crc32(method.encode()) % len(_OTHER_COLOURS)]
    return _METHOD_COLOURS.get(method.lower(), other)


def literal(text: object) -> str:
    """Escapes dollar signs, which matplotlib would read as the ends of a formula."""
    return str(text).replace("$", r"\$")


def wrapped(label: str, share: float = 1) -> str:
    """In print, breaks a label into lines that fill at most `share` halves of the width."""
    if not (width := _WIDTH.get()):
        return label
    return "\n".join(textwrap.fill(line, int(7 * share * width)) for line in label.splitlines())


def legend(ax: Axes, handles: Sequence[Any], labels: Sequence[str]) -> None:
    """Puts the legend beside the axes or, in print, below them. There it covers nothing."""
    blank, figure = [""] * len(labels), ax.get_figure(root=True)
    if (width := _WIDTH.get()) and figure is not None and len(figure.axes) == 1:
        labels = [wrapped(label, 2) for label in labels]
        longest = max(len(line) for label in labels for line in label.splitlines() or [""])
        columns = max(int(width / (0.55 + 0.055 * longest)), 1)
        box = figure.legend(
            handles, blank, loc="outside lower center", ncols=columns, frameon=False
        )
        figure.set_figheight(figure.get_figheight() + 0.14 * -(-_lines_in(labels) // columns))
    else:
        box = ax.legend(
            handles, blank, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, handlelength=3.2
        )
        if isinstance(figure, NotebookFigure):
            figure.set_figheight(max(figure.get_figheight(), 0.8 + 0.19 * _lines_in(labels)))
    # Set afterwards, since a label that starts with an underscore may be left out.
    for text, label in zip(box.get_texts(), labels, strict=True):
        text.set(text=literal(label), fontsize="small")


def _lines_in(labels: Sequence[str]) -> int:
    return sum(label.count("\n") + 1 for label in labels)


def uncover(lines: Sequence[Line2D]) -> None:
    """Widens each line that a later one would hide, so that it shows on both sides."""

    def covers(upper: Line2D, lower: Line2D) -> bool:
        a, b = (np.asarray(line.get_xydata(), float) for line in (upper, lower))
        if a.shape != b.shape or not np.allclose(a, b, rtol=2e-3, atol=0, equal_nan=True):
            return False
        # Far from zero, lines that differ by a small share may still lie well apart.
        a, b = (each[np.isfinite(b[:, 1]), 1] for each in (a, b))
        return not len(b) or not np.ptp(b) or bool(abs(a - b).max() <= 0.01 * np.ptp(b))

    for i, line in enumerate(lines):
        if above := sum(covers(later, line) for later in lines[i + 1 :]):
            extra = 3.5 * above
            line.set(lw=line.get_linewidth() + extra, ms=line.get_markersize() + extra, alpha=0.45)


class _PlainNumbers(LogFormatter):
    def __call__(self, x: float, pos: int | None = None) -> str:
        return f"{x:g}"


def is_wide(low: float, high: float) -> bool:
    return 10 * low < high


def log_if_wide(ax: Axes, low: float, high: float, axis: str = "y") -> None:
    """Switches to a log scale if the values are positive and span more than a factor of 10."""
    if not (low > 0 and is_wide(low, high)):
        return
    ax.set(**{f"{axis}scale": "log"})
    if high < 1000 * low:
        ticks = ax.yaxis if axis == "y" else ax.xaxis
        ticks.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 100 * low else (1, 3)))
        ticks.set_major_formatter(_PlainNumbers())
        ticks.set_minor_formatter("")
