"""AC(lambda): a policy, and a critic that judges its actions."""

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
from rtlr.agents.policies import Gaussian, Softmax
from rtlr.agents.state import Choice
from rtlr.methods.base import Method
from rtlr.native.backend import Backend
from rtlr.network.network import Network
from rtlr.optimizers.obgd import ObGD


class ActorCritic(Agent):
    """An actor-critic with eligibility traces.

    After action a has earned a reward, with a trace z for each head:

        delta = reward + discount * v(next observation) - v          the next v is 0 if terminated
        z_policy = discount * trace_decay * z_policy + grad(log pi(a) + entropy * sign(delta) * H)
        z_value = discount * trace_decay * z_value + grad(v)
        weights += step size * delta * z

    H is the policy's entropy. `Agent` has the methods, and the other arguments.

    Args:
        net: it has the two heads among its `outputs`. They may share any layers, or none.
        policy: the head that has a logit for each action.
        value: the head of one number, v.
        continuous: actions are vectors from a Gaussian. The first half of the policy head is then
            the means, and the softplus of its second half is the deviations.
        entropy: the weight of the bonus that keeps it exploring.

    Example:
        >>> layers = {"x": rtlr.Input(2), "h": rtlr.RTU(8), "pi": rtlr.Dense(3), "v": rtlr.Dense(1)}
        >>> net = rtlr.Network(layers, [("x", "h"), ("h", "pi"), ("h", "v")], outputs=("pi", "v"))
        >>> agent = rtlr.ActorCritic(net, rtlr.RTRL())
        >>> state = agent.init(net.init(jax.random.key(0)))
        >>> state, action = agent.act(state, [0.0, 1.0])
        >>> state, td_error = agent.learn(state, [0.1, 0.9], reward=1.0)

    References:
        Stream AC(lambda) of Elsayed, Vasan and Mahmood (2024), Streaming deep reinforcement
        learning finally works. Their agent normalises observations and rewards, and has two
        separate networks, with `LayerNorm` and `sparse_init`. Farr, Reddi, D'Eramo and Peters
        (2026), Streaming reinforcement learning under partial observability with real-time
        recurrent learning, join it to RTRL.
    """

    def __init__(
        self,
        net: Network,
        method: Method,
        optimizer: ObGD | optax.GradientTransformation = OBGD,
        *,
        policy: str = "pi",
        value: str = "v",
        continuous: bool = False,
        entropy: float = 0.01,
        discount: float = 0.99,
        trace_decay: float = 0.8,
        backend: Backend = "auto",
        **options: Unpack[Options],
    ) -> None:
        check_between("entropy", entropy, 0, float("inf"), "[)")
        checks.check_actor_and_critic(net, policy, value, continuous)
        rule = _Rule(policy, value, bool(continuous), float(entropy))
        super().__init__(net, method, optimizer, rule, discount, trace_decay, backend, **options)


@dataclass(frozen=True)
class _Rule(Rule):
    head: str
    value: str
    continuous: bool
    entropy: float

    has_actor: ClassVar[bool] = True

    def choose(self, heads: Heads, key: PRNGKeyArray, steps: Numbers) -> tuple[Array, Array]:
        return self._distribution(heads[self.head]).sample(key), self.future(heads)

    def future(self, heads: Heads) -> Array:
        return heads[self.value][0]

    def slopes(self, choice: Choice, delta: Array) -> tuple[Heads, Heads]:
        def preference(head: Array) -> Array:
            """log pi(a) plus the entropy bonus, signed so that any update raises the entropy."""
            policy = self._distribution(head)
            bonus = self.entropy * jnp.sign(delta) * policy.entropy()
            return policy.log_probability(choice.action) + bonus

        actor = {self.head: jax.grad(preference)(choice.policy)}
        return actor, {self.value: jnp.ones(1, delta.dtype)}

    def meaning(self) -> dict[str, object]:
        return {"policy": self.head, "value": self.value, "continuous": self.continuous}

    def _distribution(self, head: Array) -> Softmax | Gaussian:
        return Gaussian(head) if self.continuous else Softmax(head)
