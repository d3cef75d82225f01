"""Runs an experiment."""

import json
import logging
import os
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from itertools import chain
from pathlib import Path

from rtlr._util import files
from rtlr._util.progress import progress_bar
from rtlr._util.settings import Json
from rtlr.runner.config import settings as configs
from rtlr.runner.config.build import ConfigError, at
from rtlr.runner.config.parts import asks_for_a_mesh
from rtlr.runner.jobs.budget import within_budgets
from rtlr.runner.jobs.ensemble import check_ensemble, store_ensemble
from rtlr.runner.jobs.execution import Execution, Finished, Work, finish
from rtlr.runner.jobs.groups import groups_of
from rtlr.runner.jobs.kinds import AnyPlan, job_of, planned, total_steps
from rtlr.runner.jobs.programs import sharing_programs
from rtlr.runner.plan.own_code import own_code
from rtlr.runner.plan.plan import Plan, importing_from
from rtlr.runner.plan.split import absent_classes
from rtlr.runner.results.choice import best_in, choices_at_an_edge
from rtlr.runner.results.folder import Folder
from rtlr.runner.results.results import Results, model_path
from rtlr.runner.scoring.metrics import GRADIENT_ERROR
from rtlr.storage.archive import write_archive

_LARGE_ERROR = 0.25


@sharing_programs()
def run_experiment(
    config: configs.Source,
    out: str | os.PathLike[str] | None = None,
    overrides: Mapping[str, Json] | None = None,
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
    execution = Execution.of(settings)
    folder = Folder(Path("runs", name) if out is None else Path(out))
    is_old = folder.is_before_format_3
    variants = [replace(each, began_in_format_2=is_old) for each in configs.variants_of(settings)]

    if execution.has_workers and any(asks_for_a_mesh(v.settings.get("method")) for v in variants):
        raise ConfigError("execution", "expected workers or a method's mesh, got both")

    with importing_from(beside), execution.in_the_parent():
        plans = [planned(variant, execution.backend) for variant in within_budgets(variants)]
        on_data = [plan for plan in plans if isinstance(plan, Plan)]
        if 0 < len(on_data) < len(plans):
            raise ConfigError("runs", "expected an environment in all of them, or in none")
        code = own_code(plans)
        ensembles = [plan for plan in on_data if plan.keeps_outputs]
        for plan in ensembles:
            check_ensemble(plan, seeds)
        works = [work for plan in plans for work in _works(plan, seeds, folder)]
        _warn_of_absent_classes(on_data)
        with folder.locked():
            runs = list(map(_entry, plans))
            folder.claim({"config": settings, "seeds": seeds, "runs": runs, "code": code})
            _complete(folder, works, execution, beside, progress)
            for plan in ensembles:
                with plan.precision():
                    store_ensemble(folder, plan, seeds)
            results = Results.load(folder.path)
            if best := best_in(results.summary):
                files.write_bytes(folder.best_model, model_path(results, *best).read_bytes())
            results.write()
    _warn_of_wrong_gradients(results)
    for warning in choices_at_an_edge(results.summary):
        logging.getLogger("rtlr").warning("%s", warning)
    return results


def _complete(
    folder: Folder, works: list[Work], execution: Execution, beside: Path, progress: bool
) -> None:
    works = [
        work
        for work in works
        if not all(
            folder.is_finished(work.plan.variant.label, seed, work.plan.keeps_outputs)
            for seed in work.seeds
        )
    ]
    total = sum(total_steps(work.plan) * len(work.seeds) for work in works)
    with (
        progress_bar(total, "step", show=progress and bool(works)) as bar,
        closing(finish(works, execution, beside, bar)) as ended,  # No worker outlives the lock.
    ):
        for work, finished in ended:
            _store(folder, work, finished)
    for leftover in folder.checkpoints():
        leftover.unlink()


def _warn_of_absent_classes(plans: list[Plan]) -> None:
    each = (absent_classes(plan.task, plan.parts, plan.heads) for plan in plans)
    for warning in dict.fromkeys(chain.from_iterable(each)):
        logging.getLogger("rtlr").warning("data: %s", warning)


def _warn_of_wrong_gradients(results: Results) -> None:
    if GRADIENT_ERROR in results.summary:
        worst = results.summary.groupby("run", sort=False)[GRADIENT_ERROR].max()
        for run, error in worst[worst > _LARGE_ERROR].items():
            logging.getLogger("rtlr").warning(
                "run %r: gradient_error reached %.2g. Raise the method's rank or window.",
                run,
                error,
            )


def _works(plan: AnyPlan, seeds: list[int], folder: Folder) -> list[Work]:
    """Rehearses the run, and cuts its seeds into groups."""
    with plan.variant.placing_faults(), at(f"run {plan.variant.label!r}"), plan.precision():
        each = job_of(plan, seeds[:1]).rehearse()
    label = plan.variant.label
    groups = groups_of(folder, label, seeds, each)
    return [Work(plan, group, folder.checkpoint(label, group), each) for group in groups]


def _entry(plan: AnyPlan) -> dict[str, Json]:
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


def _store(folder: Folder, work: Work, finished: Finished) -> None:
    label = work.plan.variant.label
    for seed, record, save, outputs in finished:
        with work.plan.precision():
            save(folder.model(label, seed))
        if outputs:
            write_archive(folder.outputs(label, seed), "outputs", {}, outputs)
        # The record comes last: that it exists says that the seed is finished.
        files.write_text(folder.record(label, seed), json.dumps(record))
    work.checkpoint.unlink(missing_ok=True)
