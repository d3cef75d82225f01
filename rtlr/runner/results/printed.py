"""What `rtlr run` prints."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from rtlr.plots.comparison import guides
from rtlr.runner.results.choice import best_in
from rtlr.runner.results.differences import verdict
from rtlr.runner.results.table import costs_of, readable


def comparison_of(
    chosen: pd.DataFrame, scores: pd.DataFrame, differing: pd.DataFrame, score: str
) -> Iterator[str]:
    yield _text(scores, "{:.4g}")
    yield f"The mean {score} has its 95% interval from low to high. The other scores are medians.\n"
    settings = differing.join(readable(costs_of(chosen)))
    is_wide = len(settings.columns) > 2 * len(settings) + 2
    yield _text(settings.T.rename_axis("") if is_wide else settings, "{:.10g}") + "\n"
    if words := verdict(chosen, list(differing)):
        yield words
    for name, value in guides(chosen, score).items():
        yield f"{name.capitalize()}: {score} {value:.4g}"


def notes_on(summary: pd.DataFrame, test_files: pd.DataFrame) -> Iterator[str]:
    if best := best_in(summary):
        yield "Lowest validation loss, in models/best.npz: {}, seed {}".format(*best)
        for row in test_files.to_dict("records"):
            if (row["run"], row["seed"]) == best:
                score = "test_rmse" if np.isfinite(row["test_rmse"]) else "test_loss"
                yield f"  on {row['file']}: {score} {row[score]:.4g}"
    for run, seed, status in summary.query("status != 'ok'")[["run", "seed", "status"]][:10].values:
        yield f"{run}, seed {seed}: {status}"


def _text(table: pd.DataFrame, number: str) -> str:
    return table.reset_index().to_string(index=False, float_format=number.format)
