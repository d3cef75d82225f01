"""`[budget]`: sizes a run, so that it is the largest within some memory or operations."""

import json
from bisect import bisect_right
from dataclasses import dataclass, replace

from rtlr._util.checks import check_positive
from rtlr._util.memory import in_units
from rtlr._util.settings import as_data
from rtlr.runner.config.build import ConfigError, call, table
from rtlr.runner.config.optimizer import without_rates
from rtlr.runner.config.settings import Variant, with_overrides
from rtlr.runner.data.linear_path import plan_of
from rtlr.runner.jobs.stage import Stage

_LARGEST = 2**20


@dataclass(frozen=True)
class Budget:
    """The [budget] table.

    Args:
        adjust: the dotted key of a whole number, with which the costs grow.
        memory: the most `state_bytes`.
        operations: the most for a step.
    """

    adjust: str
    memory: float | None = None
    operations: float | None = None

    def __post_init__(self) -> None:
        if not self.limits:
            raise ValueError("expected memory, operations or both")
        for name, limit in self.limits.items():
            check_positive(name, limit)

    @property
    def limits(self) -> dict[str, float]:
        given = {"memory": self.memory, "operations": self.operations}
        return {name: limit for name, limit in given.items() if limit is not None}


def within_budgets(variants: list[Variant]) -> list[Variant]:
    """`budget = false` lets a run do without the config's."""
    known: dict[str, dict[str, int]] = {}
    return [_sized(each, known) if each.settings.get("budget") else each for each in variants]


def _sized(variant: Variant, known: dict[str, dict[str, int]]) -> Variant:
    with variant.placing_faults():
        budget = call(Budget, table(variant.settings["budget"], "budget"), "budget")
        if "environment" in variant.settings or budget.adjust in variant.swept:
            raise ConfigError("budget", "expected a run on data, whose grid leaves that key alone")

    def at_size(size: int) -> Variant:
        return replace(variant, settings=with_overrides(variant.settings, {budget.adjust: size}))

    def costs(size: int) -> dict[str, int]:
        settings = at_size(size).settings | {"budget": None}
        settings["optimizer"] = "optimizer" in settings and without_rates(settings["optimizer"])
        if (key := json.dumps(as_data(settings))) not in known:
            plan = plan_of(at_size(size))
            with plan.variant.placing_faults(), plan.precision():
                own = Stage(plan, [0]).programs.costs
            known[key] = {"memory": own["state_bytes"], "operations": own["operations"]}
        return known[key]

    def share(size: int) -> float:
        return max(costs(size)[name] / limit for name, limit in budget.limits.items())

    if share(1) > 1:
        needs = f"{in_units(costs(1)['memory'])} and {in_units(costs(1)['operations'], '')}"
        problem = f"run {variant.label!r} needs {needs} operations, even at {budget.adjust} = 1"
        raise ConfigError("budget", problem)
    high = 2
    while share(high) <= 1:
        if high > _LARGEST or (high >= 64 and share(high) == share(1)):
            raise ConfigError("budget.adjust", f"the costs hardly grow with {budget.adjust}")
        high *= 2
    return at_size(bisect_right(range(high), 1.0, high // 2, key=share) - 1)
