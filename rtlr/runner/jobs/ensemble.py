"""The mean of a run's seeds, scored as one of them is."""

import dataclasses
import json

import jax
import numpy as np

from rtlr._util import files
from rtlr._util.settings import Json, as_data
from rtlr._util.trees import at_index
from rtlr.forecast.learners import State
from rtlr.forecast.model import Model, spec_of
from rtlr.runner.config.build import ConfigError
from rtlr.runner.data.feed import Feed
from rtlr.runner.jobs.programs import WINDOW
from rtlr.runner.plan.plan import Plan
from rtlr.runner.results.folder import ENSEMBLE, Folder
from rtlr.runner.scoring.metrics import Metrics
from rtlr.runner.scoring.report import Report
from rtlr.storage.archive import read_archive

_MOST_NUMBERS = 2**27


def check_ensemble(plan: Plan, seeds: list[int]) -> None:
    steps = plan.facts.steps
    if (numbers := steps * sum(map(plan.graph.size, plan.heads))) > _MOST_NUMBERS:
        raise ConfigError(
            "ensemble", f"expected at most {_MOST_NUMBERS:,} outputs in all, got {numbers:,}"
        )
    if plan.table is None and len(seeds) > 1:
        first, second = (plan.parts.reader(seed, 0).take(min(steps, WINDOW)) for seed in seeds[:2])
        if not all(
            np.array_equal(a, b, equal_nan=True) for a, b in zip(first, second, strict=True)
        ):
            raise ConfigError(
                "ensemble",
                "expected the same data for every seed, but this task draws its own for each. "
                "To average several starting weights on it, set mixture.seeds",
            )


def store_ensemble(folder: Folder, plan: Plan, seeds: list[int]) -> None:
    """Of the seeds that did not diverge. Its status says if any was left out."""
    label = plan.variant.label
    summaries = {seed: (folder.read_record(label, seed) or {})["summary"] for seed in seeds}
    sound = [
        seed for seed in seeds if not summaries[seed]["status"].startswith("diverged")
    ] or seeds
    record = _scored(plan, sound[0], _mean_outputs(folder, label, sound))
    own, each = record["summary"], list(summaries.values())
    own |= {
        key: sum(s[key] for s in each)
        for key in ("run_seconds", "state_bytes", "operations", "parameters")
        if all(key in s for s in each)
    }
    own |= {key: each[0][key] for key in ("compile_seconds", "seeds_together")}
    if len(sound) < len(seeds):
        own["status"] = f"the mean of only {len(sound)} seeds"
    record["summary"] = each[0] | own
    models = [Model.load(folder.model(label, seed), plan.net) for seed in sound]
    _together(models).save(folder.model(label, ENSEMBLE))
    files.write_text(folder.record(label, ENSEMBLE), json.dumps(as_data(record)))


def _mean_outputs(folder: Folder, label: str, seeds: list[int]) -> dict[str, np.ndarray]:
    mean: dict[str, np.ndarray] = {}
    for seed in seeds:
        for head, ys in read_archive(folder.outputs(label, seed), "outputs").arrays.items():
            mean[head] = mean.get(head, 0) + ys / len(seeds)
    return mean


def _scored(plan: Plan, seed: int, outputs: dict[str, np.ndarray]) -> dict[str, Json]:
    feed, learners = Feed(plan, [seed]), plan.learners(members=1)
    metrics, mix = Metrics(plan, feed, 1, with_gradient_error=False), jax.jit(learners.mix)
    state = State(None, None, learners.mixer and learners.mixer.init(plan.dtype))  # type: ignore[arg-type]
    state = learners.with_room_for(plan.parts.series_count, state)
    for start in range(0, plan.facts.steps, WINDOW):
        stop = min(start + WINDOW, plan.facts.steps)
        room, window = ((0, start + WINDOW - stop), (0, 0)), feed.window(start, stop, WINDOW)
        ys = {head: np.pad(each[start:stop], room)[None] for head, each in outputs.items()}
        state, mixed = mix(state, at_index(feed.steps(window, learns=False), 0), ys, {})
        metrics.add_predictions(window, at_index(jax.device_get(mixed), None))
    return Report(metrics, 0).record(-1, 1) | {"curve": {}}


def _together(models: list[Model]) -> Model:
    members = [member for model in models for member in model.members or [model.params]]
    shares = [share / len(models) for model in models for share in model.shares or [1]]
    states = [state for model in models for state in model.optimizer_states]
    specs = list(map(spec_of, models))
    errors = np.mean([spec.learning.errors for spec in specs], axis=0).tolist()
    rates = specs[0].learning.rates
    return dataclasses.replace(
        models[0],
        members=tuple(members),
        shares=tuple(shares),
        spec=specs[0].with_learning(rates=rates * len(models), errors=errors * len(models)),
        optimizer_states=tuple(states) * (len(states) == len(members)),
    )
