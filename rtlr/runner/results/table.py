"""The table that compares an experiment's chosen runs."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from rtlr._util.intervals import interval_of
from rtlr._util.memory import in_units
from rtlr._util.settings import Json
from rtlr.plots.comparison import BASELINES, axis_label
from rtlr.runner.results.differences import differing_settings

_SCORES = "loss", "nmse", "rmse", "accuracy", "bits", "bits_per_character"
_DERIVED = "update_every", "parameters"
_COSTS = {"state_bytes": "memory", "operations": "operations a step"}


def scores_of(chosen: pd.DataFrame, score: str, seeds: pd.Series) -> pd.DataFrame:
    """`seeds` has how many each run will have, once all are finished."""
    runs = chosen.groupby("run", sort=False)
    others = [f"test_{name}" for name in _SCORES if f"test_{name}" in chosen]
    table = runs[list(dict.fromkeys([score, *others]))].median()
    table.insert(1, "lowest", runs[score].min())
    table.insert(2, "highest", runs[score].max())
    means = np.array([interval_of(own) for _, own in runs[score]])
    for i, name in enumerate(("mean", "low", "high")):
        table.insert(i, name, means[:, i])
    table = table.loc[:, table.notna().any() | (table.columns == "mean")]
    table.insert(0, "seeds ok", [f"{(s == 'ok').sum()}/{seeds[run]}" for run, s in runs["status"]])
    table, beaten = table.assign(seconds=runs["run_seconds"].median()), _beaten(chosen, score)
    return table.assign(**{"loses to": beaten}) if any(beaten.values()) else table


def _beaten(chosen: pd.DataFrame, score: str) -> dict[str, str]:
    """For each run, the baselines that do better than its median."""
    medians = chosen.groupby("run", sort=False).median(numeric_only=True)
    return {
        run: " and ".join(
            name
            for prefix, name in BASELINES.items()
            if own.get(prefix + score.removeprefix("test"), np.nan) < own[score]
        )
        for run, own in medians.iterrows()
    }


def costs_of(chosen: pd.DataFrame) -> pd.DataFrame:
    return chosen.groupby("run", sort=False)[[name for name in _COSTS if name in chosen]].max()


def settings_of(chosen: pd.DataFrame, settings: Mapping[str, dict[str, Json]]) -> pd.DataFrame:
    """Those in which the runs differ, whether they were written or follow from others."""
    runs = chosen.groupby("run", sort=False)
    derived = runs[[name for name in _DERIVED if name in chosen]].first()
    written = differing_settings([settings[run] for run in derived.index])
    if "update_every" in derived:
        written.pop("training.update_every", None)
    return pd.DataFrame(written, derived.index).join(derived.loc[:, derived.nunique() > 1])


def for_a_paper(table: pd.DataFrame, settings: pd.DataFrame, score: str) -> pd.DataFrame:
    """As text: the settings that differ, the costs, and the mean with its interval."""
    text = settings.map(lambda cell: f"{cell:.10g}" if isinstance(cell, float) else str(cell))
    text = text.join(readable(table.filter(list(_COSTS))))
    if (table["seeds ok"].str.partition("/")[0] != table["seeds ok"].str.partition("/")[2]).any():
        text["seeds ok"] = table["seeds ok"]
    text[f"mean {axis_label(score)}"] = table["mean"].map("{:.4g}".format)
    if "low" in table:
        text["95% interval"] = [
            f"{low:.4g} to {high:.4g}" * bool(np.isfinite(low))
            for low, high in zip(table["low"], table["high"], strict=True)
        ]
    return text.reset_index()


def readable(costs: pd.DataFrame) -> pd.DataFrame:
    units = {name: "B" * (name == "state_bytes") for name in costs}
    texts = {_COSTS[name]: costs[name].apply(in_units, unit=unit) for name, unit in units.items()}
    return pd.DataFrame(texts, costs.index)
