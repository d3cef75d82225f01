"""Several learners side by side in one run, so that no one rate has to suit all of the data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from rtlr._util.checks import check_between, check_count
from rtlr._util.settings import Json
from rtlr.runner.config.build import ConfigError, call, table
from rtlr.runner.config.optimizer import rates_of

MOST_MEMBERS = 256


@dataclass(frozen=True)
class Mixture:
    """The [mixture] table. There is a learner for each combination of the first three.

    Args:
        learning_rate: the rates, in the place of the optimizer's. At 0, a learner stays as it is.
        seeds: how many sets of starting weights.
        linear_path: whether a learner uses the network's linear path, if that has one.
        memory: the number of outcomes over which a learner's errors fade.
    """

    learning_rate: Sequence[float] = ()
    seeds: int = 1
    linear_path: Sequence[bool] = (True,)
    memory: int = 500

    def __post_init__(self) -> None:
        for rate in self.learning_rate:
            check_between("learning_rate", rate, 0, math.inf, "[)")
        if self.learning_rate and not any(self.learning_rate):
            raise ValueError("learning_rate: expected one above 0")
        if sorted(self.linear_path) not in ([True], [False, True]):
            raise ValueError("linear_path: expected [true], or [true, false]")
        check_count("seeds", self.seeds)
        check_count("memory", self.memory)
        if self.size > MOST_MEMBERS:
            raise ValueError(f"expected at most {MOST_MEMBERS} learners, got {self.size}")

    @classmethod
    def of(cls, settings: dict[str, Json]) -> "Mixture":
        """`mixture = false` lets a run do without the config's."""
        return call(cls, table(settings.get("mixture") or {}, "mixture"), "mixture")

    @property
    def size(self) -> int:
        return self.seeds * len(self.linear_path) * max(len(self.learning_rate), 1)

    @property
    def learning_rates(self) -> tuple[float, ...]:
        """Each learner's, or none."""
        return tuple(map(float, self.learning_rate)) * self.seeds * len(self.linear_path)

    def shares_in_path(self, fitted: Array) -> Array:
        """For each learner. One that never moves takes the better filter, as the baseline does."""
        is_still = np.array(self.learning_rates or [1])[:, None] == 0
        is_used = np.repeat([*self.linear_path] * self.seeds, max(len(self.learning_rate), 1))
        return (
            jnp.where(is_still, jnp.eye(2)[fitted.argmax(axis=1)], fitted).astype(fitted.dtype)
            * is_used[:, None]
        )

    @property
    def starts(self) -> list[int]:
        """Which starting weights each learner has."""
        return sorted(list(range(self.seeds)) * (self.size // self.seeds))

    def optimizer(self, spec: Json) -> Json:
        """With a rate, so that the config need not give one that is never used."""
        if not self.learning_rate:
            return spec
        spec = {"kind": spec} if isinstance(spec, str) else table(spec, "optimizer")
        spec = {"learning_rate": next(filter(None, self.learning_rate))} | spec
        if "learning_rate" not in rates_of(spec):
            raise ConfigError(
                "mixture.learning_rate",
                "expected an optimizer with a constant rate, such as adam, rmsprop or sgd. Any "
                "other can be mixed over mixture.seeds",
            )
        return spec

    def rates(self, spec: Json) -> dict[str, list[float]]:
        """Each learner's traced settings."""
        rates = {name: [float(value)] * self.size for name, value in rates_of(spec).items()}
        own = list(self.learning_rates)
        return rates | ({"learning_rate": own} if own else {})
