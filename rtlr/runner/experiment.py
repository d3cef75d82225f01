"""Runs an experiment."""

import json
import os
import platform
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax

from rtlr import files
from rtlr.checks import check_between
from rtlr.methods.memory import device_memory
from rtlr.progress import progress_bar
from rtlr.runner import config as configs
from rtlr.runner.build import at, call, table
from rtlr.runner.folder import Folder
from rtlr.runner.job import Job, total_steps
from rtlr.runner.plan import Plan, importing_from
from rtlr.runner.results import Results


@dataclass(frozen=True)
class Execution:
    """The [execution] table: how to run, which is no part of what an experiment is.

    Args:
        checkpoint_seconds: the time between the checkpoints of a run in progress.
    """

    checkpoint_seconds: float = 10.0

    def __post_init__(self) -> None:
        check_between("checkpoint_seconds", self.checkpoint_seconds, 0, float("inf"))


def run_experiment(
    config: configs.Source,
    out: str | os.PathLike[str] | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    progress: bool = True,
) -> Results:
    """Trains and scores every run of a config on every seed. This is `rtlr run`.

    All of the config is checked before any training. Called again, it goes on from where it was.

    Args:
        config: a TOML file, or a dict of the same form. In a dict, a layer or a method may
            stand for its table.
        out: the folder for the results. By default it is in `runs/`, and named after the file
            or after a hash of the dict.
        overrides: values by dotted key, like `--set`.
    """
    settings, seeds, beside, name = configs.load(config, overrides)
    variants = configs.variants_of(settings)
    execution = call(Execution, table(settings.get("execution", {}), "execution"), "execution")
    folder = Folder(Path("runs", name) if out is None else Path(out))

    with importing_from(beside):
        plans = [Plan(variant) for variant in variants]
        groups = [_groups(plan, seeds) for plan in plans]
        folder.claim({"config": settings, "seeds": seeds, "runs": list(map(_entry, plans))})
        work = [
            (plan, group)
            for plan, each in zip(plans, groups, strict=True)
            for group in each
            if not all(folder.record(plan.variant.label, seed).exists() for seed in group)
        ]
        total = sum(total_steps(plan) * len(group) for plan, group in work)
        with progress_bar(total, "step", show=progress and bool(work)) as bar:
            for plan, group in work:
                bar.set_description(plan.variant.label[:40])
                run_job(plan, group, folder, execution, bar.update)
    for finished in folder.path.glob("checkpoints/*.npz"):
        finished.unlink()
    results = Results.load(folder.path)
    results.write()
    return results


def _groups(plan: Plan, seeds: list[int]) -> list[list[int]]:
    """As many seeds together as fit in memory."""
    with at(f"run {plan.variant.label!r}"), plan.precision():
        each = Job(plan, seeds[:1]).rehearse()
    together = max(1, device_memory() // (6 * max(each, 1)))
    return [seeds[i : i + together] for i in range(0, len(seeds), together)]


def _entry(plan: Plan) -> dict[str, Any]:
    variant = plan.variant
    return {
        "run": variant.label,
        "name": variant.name,
        "method": plan.kind,
        "swept": {
            key if "." in key else f"{key}.table": configs.shown(value)
            for key, value in variant.swept.items()
        },
        "settings": plan.resolved(),
    }


def run_job(
    plan: Plan,
    seeds: list[int],
    folder: Folder,
    execution: Execution,
    on_progress: Callable[[int], Any],
) -> None:
    label, checkpoint = plan.variant.label, folder.checkpoint(plan.variant.label, seeds)
    with plan.precision():
        job = Job(plan, seeds)
        for seed, record, model in job.run(checkpoint, execution.checkpoint_seconds, on_progress):
            record["summary"] |= _environment()
            model.save(folder.model(label, seed))
            # The record comes last: that it exists says that the seed is finished.
            files.write_text(folder.record(label, seed), json.dumps(record))
    checkpoint.unlink(missing_ok=True)


def _environment() -> dict[str, str]:
    versions = {
        f"{name}_version": version(name) for name in ("rtlr", "jax", "jaxlib", "optax", "numpy")
    }
    device = next(iter(jax.numpy.zeros(()).devices())).device_kind
    return {"device": device, "python_version": platform.python_version(), **versions}
