"""Q(lambda): a value for each action."""

from dataclasses import dataclass
from typing import ClassVar, Unpack

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PRNGKeyArray

from rtlr._util.checks import check_between
from rtlr._util.trees import Numbers
from rtlr.agents import checks
from rtlr.agents.agent import OBGD, Agent, Options
from rtlr.agents.algorithm import Heads, Rule
from rtlr.agents.state import Choice
from rtlr.methods.base import Method
from rtlr.native.backend import Backend
from rtlr.network.network import Network
from rtlr.optimizers.obgd import ObGD


class QLambda(Agent):
    """Watkins's Q(lambda). It takes the action of highest value or, at times, any at random.

    After action a has earned a reward:

        delta = reward + discount * max q(next observation) - q(a)   the max is 0 if terminated
        z = discount * trace_decay * z + grad(q(a))                  the old z is 0 unless a is best
        weights += step size * delta * z

    `Agent` has the methods, and the other arguments.

    Args:
        value: the head that has a value for each action. By default, the network's only one.
        epsilon: the share of random actions, or an optax schedule of it that counts steps.

    Example:
        >>> layers = {"x": rtlr.Input(2), "h": rtlr.RTU(8), "q": rtlr.Dense(3)}
        >>> net = rtlr.Network(layers, [("x", "h"), ("h", "q")])
        >>> agent = rtlr.QLambda(net, rtlr.RTRL(), epsilon=optax.linear_schedule(1, 0.01, 10_000))
        >>> state, action = agent.act(agent.init(net.init(jax.random.key(0))), [0.0, 1.0])

    References:
        Stream Q(lambda) of Elsayed, Vasan and Mahmood (2024), Streaming deep reinforcement
        learning finally works.
    """

    def __init__(
        self,
        net: Network,
        method: Method,
        optimizer: ObGD | optax.GradientTransformation = OBGD,
        *,
        value: str | None = None,
        epsilon: optax.ScalarOrSchedule = 0.05,
        discount: float = 0.99,
        trace_decay: float = 0.8,
        backend: Backend = "auto",
        **options: Unpack[Options],
    ) -> None:
        if not callable(epsilon):
            check_between("epsilon", epsilon, 0, 1)
        rule = _Rule(checks.head_of_values(net, value), epsilon)
        super().__init__(net, method, optimizer, rule, discount, trace_decay, backend, **options)


@dataclass(frozen=True)
class _Rule(Rule):
    head: str
    epsilon: optax.ScalarOrSchedule
    continuous: bool = False

    has_actor: ClassVar[bool] = False

    def choose(self, heads: Heads, key: PRNGKeyArray, steps: Numbers) -> tuple[Array, Array]:
        q, (coin, die) = heads[self.head], jax.random.uniform(key, (2,))
        epsilon = self.epsilon(steps) if callable(self.epsilon) else self.epsilon
        action = jnp.where(coin < epsilon, (die * len(q)).astype(int), q.argmax())
        return action.astype(jnp.int32), q[action]

    def future(self, heads: Heads) -> Array:
        return heads[self.head].max()

    def slopes(self, choice: Choice, delta: Array) -> tuple[None, Heads]:
        chosen = jax.nn.one_hot(choice.action, len(choice.policy), dtype=delta.dtype)
        return None, {self.head: chosen}

    def meaning(self) -> dict[str, object]:
        return {"action values": self.head}

    def cuts_the_traces(self, choice: Choice) -> Array:
        return choice.value < choice.policy.max()
