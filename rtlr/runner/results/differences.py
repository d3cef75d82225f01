"""How runs differ: in their settings, and in their scores."""

import hashlib
from collections.abc import Sequence
from itertools import combinations

import numpy as np
import pandas as pd

from rtlr._util.intervals import interval_of
from rtlr._util.settings import Json
from rtlr.runner.results.choice import goal_of

_DIGEST = len("sha256:") + 8
_IDLE = None, False
_OTHER_QUESTIONS = (
    "data",
    "environment",
    "network.losses",
    "training.class_weights",
    "training.free_run",
)


def paired_differences(chosen: pd.DataFrame) -> pd.DataFrame:
    """For each pair of runs, over the seeds that both have. An ensemble has no seeds to pair."""
    own = chosen[chosen["seed"] >= 0]
    scores, rows = own.pivot(index="seed", columns="run", values=goal_of(own).score), []
    for run, other in combinations(own["run"].unique(), 2):
        both = scores[[run, other]].dropna()
        gaps = both[run] - both[other]
        # A seed on which both diverged has no difference, and must not vanish from the mean.
        figures = np.full(3, np.nan) if gaps.isna().any() else interval_of(gaps)
        rows.append((run, other, *map(float, figures), len(gaps)))
    return pd.DataFrame(rows, columns=["run", "against", "difference", "low", "high", "seeds"])


def verdict(chosen: pd.DataFrame, differing: Sequence[str]) -> str:
    """Names a winner only if its interval against each other run lies on its own side of zero."""
    goal, pairs = goal_of(chosen), paired_differences(chosen)
    if pairs.empty:
        return ""
    scores = goal.sign * chosen[chosen["seed"] >= 0].pivot(
        index="seed", columns="run", values=goal.score
    )
    obstacles = {
        "the runs are not scored on the same thing": any(
            key.startswith(_OTHER_QUESTIONS) and key != "data.predict" for key in differing
        ),
        "some seeds have no score": scores.isna().any(axis=None),
        "an interval needs two or more seeds": len(scores) < 2,
        "a run with a seed that diverged has no interval": np.isinf(scores).any(axis=None),
    }
    if reason := next(filter(obstacles.get, obstacles), None):
        return f"No winner is named, since {reason}."
    first = scores.mean().idxmin()
    rivals = [
        run
        for run in scores
        if run != first and not interval_of(scores[run] - scores[first]).low > 0
    ]
    if not rivals:
        return f"The winner is {first}: each 95% interval of its paired differences leaves out 0."
    named = " or ".join(rivals) if len(rivals) < 3 else f"{len(rivals)} other runs"
    return f"No winner is named, since these seeds cannot tell {first} from {named}."


def differing_settings(settings: Sequence[dict[str, Json]]) -> dict[str, list[str]]:
    """By dotted key, each run's value as text, wherever those are not all the same."""
    return _differing([_by_name(each) for each in settings], "")


def _by_name(settings: dict[str, Json]) -> dict[str, Json]:
    """Resolved settings, with layers and connections under their names."""
    network = dict(settings["network"])
    written = [each for each in network.pop("written", []) if isinstance(each, dict)]
    inits = {(each.get("source"), each.get("target")): each.get("init") for each in written}
    densities = {(each.get("source"), each.get("target")): each.get("density") for each in written}
    connections = {}
    for each in map(dict, network["connections"]):
        pair = each.pop("source"), each.pop("target")
        if each["mask"]:
            each["mask"] = densities.get(pair) or f"sha256:{_digest(each['mask'])}"
        connections["{}->{}".format(*pair)] = each | {"init": inits.get(pair)}
    network["layers"] = {each["name"]: each["settings"] for each in network["layers"]}
    optimizer = settings["optimizer"]
    return settings | {
        "network": network | {"connections": connections},
        "optimizer": {"kind": optimizer} if isinstance(optimizer, str) else optimizer,
    }


def _digest(value: Json) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()


def _differing(values: Sequence[Json], path: str) -> dict[str, list[str]]:
    if len(set(map(repr, values))) == 1 or all(value == values[0] for value in values):
        return {}
    are_tables = all(isinstance(value, dict) for value in values)
    if not are_tables or len({str(value.get("kind")) for value in values}) > 1:
        short, whole = ([_text(value, omitted) for value in values] for omitted in (_IDLE, ()))
        return {path: short if len(set(short)) == len(set(whole)) else whole}
    found: dict[str, list[str]] = {}
    for key in {key: None for value in values for key in value}:
        found |= _differing([value.get(key) for value in values], f"{path}.{key}".lstrip("."))
    return found


def _text(value: Json, omitted: tuple[Json, ...]) -> str:
    if isinstance(value, list):
        return f"[{', '.join(_text(each, omitted) for each in value)}]"
    if isinstance(value, dict):
        given = {k: v for k, v in value.items() if k != "kind" and all(v is not x for x in omitted)}
        arguments = ", ".join(f"{key}={_text(each, omitted)}" for key, each in given.items())
        return value.get("kind", "") + f"({arguments})" * bool(arguments)
    text = "" if value is None else str(value)
    return text[:_DIGEST] if text.startswith("sha256:") else text
