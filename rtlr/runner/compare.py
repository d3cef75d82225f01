"""`rtlr compare`: compares the gradients of a config's methods along one of its runs."""

import os
from collections.abc import Mapping
from pathlib import Path

import jax

from rtlr._util import files
from rtlr._util.checks import check_choice, check_count
from rtlr.analysis.alignment import Alignment, compare_gradients
from rtlr.analysis.credit import credit_by_lag
from rtlr.learning.online.learner import Learner
from rtlr.plots.alignment import plot_credit
from rtlr.runner.config.settings import Source, load, variants_of
from rtlr.runner.data.examples import Source as Data
from rtlr.runner.data.linear_path import plan_of
from rtlr.runner.jobs.budget import within_budgets
from rtlr.runner.jobs.execution import Execution
from rtlr.runner.plan.plan import importing_from
from rtlr.runner.results.folder import Folder
from rtlr.tables.spreadsheet import write_csv


def compare_runs(
    config: Source,
    out: str | os.PathLike[str] | None = None,
    overrides: Mapping[str, object] | None = None,
    run: str | None = None,
    steps: int = 5000,
) -> tuple[Alignment, Path]:
    """`rtlr compare`. Each run takes part with the first point of its grid, on the first seed."""
    check_count("steps", steps)
    loaded = load(config, overrides)
    if "environment" in loaded.settings:
        raise ValueError("expected a config with data, got one of agents. Use `rtlr run`")
    first = {variant.name: variant for variant in reversed(variants_of(loaded.settings))}
    names = list(loaded.settings.get("runs") or first)
    check_choice("run", run or names[0], names)
    with importing_from(loaded.beside):
        plans = {
            each.name: plan_of(each) for each in within_budgets([first[name] for name in names])
        }
    plan, seed = plans[run or names[0]], loaded.seeds[0]
    execution = Execution.of(loaded.settings)
    with plan.precision(), execution.on_device():
        rows = Data(plan, seed).training_steps(steps)
        xs, ys, resets = rows.inputs, rows.targets | rows.measured, rows.resets
        warmup = plan.split.warmup
        key, methods = jax.random.key(seed), {name: p.method for name, p in plans.items()}
        params = plan.net.init(key, plan.dtype)
        every, is_forced = plan.training.update_every, bool(plan.training.teacher_forcing)
        learner = Learner(
            *(plan.net, plan.method, plan.optimizer, plan.loss, every),
            teacher_forcing=is_forced,
            class_weights={h: each for h, each in plan.losses.class_weights.items() if each},
        )
        alignment = compare_gradients(learner, params, xs, ys, methods, resets, key, warmup=warmup)
        learned, loss = alignment.state.params, plan.loss
        credit = credit_by_lag(
            plan.net, learned, xs, ys, loss=loss, resets=resets, key=key, warmup=warmup
        )

    folder = Path("runs", f"{loaded.name}-gradients") if out is None else Path(out)
    plots = {
        "cosine": alignment.plot(),
        "norm": alignment.plot("norm_ratio"),
        "by-connection": alignment.plot_connections(),
        "pairs": alignment.plot_pairs(),
        "by-lag": plot_credit(credit),
    }
    with Folder(folder).locked():
        write_csv(folder / "gradients.csv", alignment.table().reset_index())
        write_csv(folder / "gradients-by-lag.csv", credit)
        for name, figure in plots.items():
            files.write_figure(folder / f"gradients-{name}.png", figure)
    return alignment, folder
