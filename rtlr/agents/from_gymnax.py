"""The environments of gymnax."""

import math
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree

from rtlr.agents.environments import Environment


class Gymnax(Environment):
    """An environment of gymnax, which is compiled together with the agent. It needs that extra.

    A continuous action is the policy's draw, clipped to its space.

    Args:
        name: as for `gymnax.make`, such as "CartPole-v1". Or an environment of gymnax itself.
        options: the other arguments of `gymnax.make`.
        params: changes to its default parameters, such as `memory_length=16`.
    """

    def __init__(self, name: Any, options: dict[str, Any] | None = None, **params: Any) -> None:
        try:
            import gymnax
        except ImportError:
            raise ImportError('rtlr.Gymnax needs gymnax: install the extra "gymnax"') from None
        self.environment = gymnax.make(name, **options or {})[0] if isinstance(name, str) else name
        self.params = self.environment.default_params.replace(**params)
        self.space = self.environment.action_space(self.params)
        self.is_continuous = not hasattr(self.space, "n")
        self.actions = math.prod(self.space.shape) if self.is_continuous else int(self.space.n)

    def reset(self, key: PRNGKeyArray) -> tuple[PyTree, Array]:
        observation, world = self.environment.reset(key, self.params)
        return world, observation

    def step(self, world: PyTree, action: Array, key: PRNGKeyArray) -> PyTree:
        if self.is_continuous:
            action = jnp.clip(action.reshape(self.space.shape), self.space.low, self.space.high)
        _, world, *outcome, info = self.environment.step(key, world, action, self.params)
        # At an episode's end, gymnax's own observation is already the next one's first.
        return world, info["final_observation"], *outcome
