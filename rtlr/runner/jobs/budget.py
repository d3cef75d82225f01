"""`[budget]`: sizes a run, so that it is the largest within some memory or operations."""

import json
import math
from bisect import bisect_right
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache

from rtlr._util.checks import check_positive
from rtlr._util.memory import in_units
from rtlr._util.settings import as_data
from rtlr.runner.config.build import ConfigError, at, call, table
from rtlr.runner.config.optimizer import without_rates
from rtlr.runner.config.settings import Variant, with_overrides
from rtlr.runner.data.linear_path import plan_of
from rtlr.runner.jobs.job import Job

_LARGEST, _WIDEST_GAP = 2**20, 64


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
            with plan.variant.placing_faults(), at(f"run {variant.label!r}"), plan.precision():
                own = Job(plan, [0]).costs
            known[key] = {"memory": own["state_bytes"], "operations": own["operations"]}
        return known[key]

    @cache
    def allowed(most: int) -> int:
        """The largest size up to this one that the other settings allow, as a stride may not."""
        for size in range(most, max(most - _WIDEST_GAP, 0), -1):
            with suppress(ConfigError):
                costs(size)
                return size
        return 0

    def share(most: int) -> float:
        if not (size := allowed(most)):
            return 0 if most <= _WIDEST_GAP else math.inf
        return max(costs(size)[name] / limit for name, limit in budget.limits.items())

    least = next(filter(allowed, (2**k for k in range(_WIDEST_GAP.bit_length()))), 1)
    needs, high = costs(allowed(least) or 1), least  # If no size is allowed, this says why.
    while share(high) <= 1:
        if high > _LARGEST or (high >= 64 * least and share(high) == share(least)):
            raise ConfigError("budget.adjust", f"the costs hardly grow with {budget.adjust}")
        high *= 2
    if not (size := allowed(bisect_right(range(high), 1.0, max(high // 2, 1), key=share) - 1)):
        raise ConfigError(
            "budget",
            f"run {variant.label!r} needs {in_units(needs['memory'])} and "
            f"{in_units(needs['operations'], '')} operations, "
            f"even at {budget.adjust} = {allowed(least)}",
        )
    return at_size(size)
