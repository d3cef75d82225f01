"""What an agent does to its observations and rewards before the network sees them."""

from dataclasses import dataclass, field

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from rtlr._util.trees import Numbers, Struct
from rtlr.network.graph import Graph

_EPSILON = 1e-8


class Moments(Struct):
    """The mean and the variance of all values so far, by Welford's method."""

    count: Array
    mean: Array
    variance: Array

    @classmethod
    def of_none(cls, shape: tuple[int, ...], dtype: DTypeLike) -> "Moments":
        return cls(*(jnp.zeros(each, dtype) for each in ((), shape, shape)))

    def after(self, x: Numbers) -> "Moments":
        count, miss = self.count + 1, x - self.mean
        mean = self.mean + miss / count
        return Moments(count, mean, self.variance + (miss * (x - mean) - self.variance) / count)


class Statistics(Struct):
    """What preprocessing keeps. A part that the agent does not use is empty.

    Attributes:
        observations: by input, of those that the agent has learned from.
        awaited: the same with the newest observation. They count once that is learned from.
        returns: of `discounted`, the episode's rewards in a sum where older ones fade.
        reward: the last one, as it was learned from. It is 0 until it is known.
    """

    observations: dict[str, Moments] = field(default_factory=dict)
    awaited: dict[str, Moments] = field(default_factory=dict)
    returns: Moments | None = None
    discounted: Array | None = None
    reward: Array | None = None


@dataclass(frozen=True)
class Preprocessing:
    """`Agent` says what the settings mean."""

    normalise_observations: bool
    normalise_rewards: bool
    previous_action: str | None
    previous_reward: str | None

    def observed(self, graph: Graph) -> list[str]:
        """The inputs that the environment feeds."""
        return [n for n in graph.inputs if n not in (self.previous_action, self.previous_reward)]

    def init(self, graph: Graph, dtype: DTypeLike) -> Statistics:
        def moments() -> dict[str, Moments]:
            return {
                name: Moments.of_none(graph.shapes[name], dtype)
                for name in self.observed(graph)
                if self.normalise_observations and not graph.inputs[name].class_ids
            }

        return Statistics(
            moments(),
            moments(),
            Moments.of_none((), dtype) if self.normalise_rewards else None,
            jnp.zeros((), dtype) if self.normalise_rewards else None,
            jnp.zeros((), dtype) if self.previous_reward else None,
        )

    def inputs(
        self, old: Statistics, observation: dict[str, Array], action: Array, reset: Numbers | bool
    ) -> tuple[Statistics, dict[str, Array]]:
        """`action` is the last one, as a vector."""
        awaited = {name: each.after(observation[name]) for name, each in old.observations.items()}
        inputs = observation | {
            name: (observation[name] - each.mean) / jnp.sqrt(each.variance + _EPSILON)
            for name, each in awaited.items()
        }
        if self.previous_action:
            inputs[self.previous_action] = jnp.where(reset, 0, action)
        if self.previous_reward and old.reward is not None:
            inputs[self.previous_reward] = jnp.where(reset, 0, old.reward)[None]
        discounted = None if old.discounted is None else jnp.where(reset, 0, old.discounted)
        unknown = None if old.reward is None else jnp.zeros_like(old.reward)
        return old.replace(awaited=awaited, discounted=discounted, reward=unknown), inputs

    def reward(
        self, old: Statistics, reward: Numbers, discount: float
    ) -> tuple[Statistics, Numbers]:
        new = old.replace(observations=old.awaited)
        if old.returns is not None and old.discounted is not None:
            discounted = discount * old.discounted + reward
            returns = old.returns.after(discounted)
            # Not by the variance alone, which is 0 while all returns are the same.
            reward = reward / jnp.sqrt(returns.variance + returns.mean**2 + _EPSILON**2)
            new = new.replace(returns=returns, discounted=discounted)
        return new.replace(reward=None if old.reward is None else jnp.asarray(reward)), reward
