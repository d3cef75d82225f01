"""The system and the task of influence_balancing.toml, as a user's own layer and task."""

from collections.abc import Iterator
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

import rtlr


@dataclass(frozen=True)
class Chain(rtlr.Layer):
    """Each unit passes half of its value on towards the first one, which is the output.

    The one parameter is added to the `near` first units and taken from the others. Its effect
    on the output is positive at first, and negative in the long run.
    """

    size: int = 1
    units: int = 23
    near: int = 10

    def init_params(self, key: jax.Array) -> jax.Array:
        return jax.random.uniform(key, (1,), minval=-0.5, maxval=0.5)

    def init_memory(self) -> jax.Array:
        return jnp.zeros(self.units)

    def step(self, now: rtlr.Now) -> tuple[jax.Array, jax.Array]:
        signs = jnp.where(jnp.arange(self.units) < self.near, 1, -1)
        state = (now.memory + jnp.pad(now.memory[1:], (0, 1))) / 2 + signs * now.params
        return state[:1], state


@dataclass(frozen=True)
class ReachOne(rtlr.Task):
    """There is no input, and the target is always 1."""

    steps: int

    @property
    def facts(self) -> rtlr.Facts:
        return rtlr.Facts(self.steps, inputs=1, outputs=1, optimum=0.0)

    def chunks(self, seed: int) -> Iterator[rtlr.Series]:
        while True:
            yield rtlr.Series.unbroken(np.zeros((1000, 1)), np.ones((1000, 1)))


def decaying(rate: float) -> object:
    """The paper's schedule."""
    return lambda step: rate / (1 + jnp.sqrt(step))
