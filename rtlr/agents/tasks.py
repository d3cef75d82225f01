"""Standard tests of an agent's memory, as JAX environments."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree

from rtlr._util.checks import check_count
from rtlr.agents.environments import Environment

Stepped = tuple[PyTree, Array, Array | float, Array | bool, Array | bool]
_GRAVITY, _FORCE, _SECONDS = 9.8, 10.0, 0.02
_MASS, _POLE_MASS, _HALF_POLE = 1.1, 0.1, 0.5
_FURTHEST, _STEEPEST, _LONGEST = 2.4, math.radians(12), 500


@dataclass(frozen=True)
class CartPole(Environment):
    """Push a cart left or right to keep its pole up. Each of up to 500 steps earns 1.

    It behaves as Gymnasium's CartPole-v1.

    Args:
        velocities: whether it shows those too, or only the cart's position and the pole's angle.

    References:
        Barto, Sutton and Anderson (1983), Neuronlike adaptive elements that can solve difficult
        learning control problems.
    """

    velocities: bool = True
    actions = 2
    is_continuous = False

    def reset(self, key: PRNGKeyArray) -> tuple[PyTree, Array]:
        state = jax.random.uniform(key, (4,), minval=-0.05, maxval=0.05)
        return (state, jnp.int32(0)), self._shown(state)

    def step(self, world: PyTree, action: Array, key: PRNGKeyArray) -> Stepped:
        (_, speed, angle, spin), t = world[0], world[1] + 1
        sin, cos, moment = jnp.sin(angle), jnp.cos(angle), _POLE_MASS * _HALF_POLE
        push = (jnp.where(action == 1, _FORCE, -_FORCE) + moment * spin**2 * sin) / _MASS
        turn = (_GRAVITY * sin - push * cos) / (_HALF_POLE * (4 / 3 - _POLE_MASS * cos**2 / _MASS))
        slopes = jnp.stack([speed, push - moment * turn * cos / _MASS, spin, turn])
        state = world[0] + _SECONDS * slopes
        has_failed = (abs(state[0]) > _FURTHEST) | (abs(state[2]) > _STEEPEST)
        return (state, t), self._shown(state), 1.0, has_failed, t >= _LONGEST

    def _shown(self, state: Array) -> Array:
        return state if self.velocities else state[::2]


@dataclass(frozen=True)
class MemoryChain(Environment):
    """It shows the time that is left, and at first a cue of 1 or -1.

    `length` steps later, the action earns 1 if it names the cue, and -1 if not.

    References:
        The task with one bit, of Osband and colleagues (2020), Behaviour suite for reinforcement
        learning.
    """

    length: int
    actions = 2
    is_continuous = False

    def __post_init__(self) -> None:
        check_count("length", self.length)

    def reset(self, key: PRNGKeyArray) -> tuple[PyTree, Array]:
        cue = jax.random.bernoulli(key)
        return (cue, jnp.int32(0)), jnp.array([1, 2.0 * cue - 1])

    def step(self, world: PyTree, action: Array, key: PRNGKeyArray) -> Stepped:
        cue, t = world
        is_last = t == self.length
        reward = is_last * jnp.where(action == cue, 1, -1)
        return (cue, t + 1), jnp.array([1 - (t + 1) / self.length, 0]), reward, is_last, False


@dataclass(frozen=True)
class RepeatFirst(Environment):
    """It deals shuffled cards and shows each one's suit, one-hot. Nothing marks the first card.

    An action earns a reward if it names the first card's suit, and loses as much if not. A return
    is from -1 to 1, and chance gives -0.5.

    Args:
        decks: of 52 cards. The easy task has 1, the medium one 8 and the hard one 16.

    References:
        Morad, Kortvelesy, Bettini, Liwicki and Prorok (2023), POPGym: benchmarking partially
        observable reinforcement learning.
    """

    decks: int = 1
    actions = 4
    is_continuous = False

    def __post_init__(self) -> None:
        check_count("decks", self.decks)

    def reset(self, key: PRNGKeyArray) -> tuple[PyTree, Array]:
        left, shown = _dealt(jnp.full(4, 13 * self.decks, jnp.int32), key)
        return (shown, left), shown.astype(float)

    def step(self, world: PyTree, action: Array, key: PRNGKeyArray) -> Stepped:
        first, (left, shown) = world[0], _dealt(world[1], key)
        reward = jnp.where(first[action], 1, -1) / (52 * self.decks - 1)
        return (first, left), shown.astype(float), reward, ~left.any(), False


def _dealt(left: Array, key: PRNGKeyArray) -> tuple[Array, Array]:
    """The cards that are left of each suit after one is drawn, and its suit."""
    ends, place = left.cumsum(), jnp.floor(jax.random.uniform(key) * left.sum())
    is_drawn = (ends - left <= place) & (place < ends)
    return left - is_drawn, is_drawn
