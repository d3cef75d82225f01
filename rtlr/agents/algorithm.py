"""Temporal-difference learning with eligibility traces, on checked data."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PRNGKeyArray, PyTree

from rtlr._util.static import Static
from rtlr._util.trees import Numbers, add, select, zeros_like
from rtlr.agents.preprocessing import Preprocessing, Statistics
from rtlr.agents.state import AgentState, Choice, Eligibility
from rtlr.learning.online import clock
from rtlr.learning.stepping import with_statistics
from rtlr.methods.base import Method, network_state_in
from rtlr.network.arguments import Data, by_input
from rtlr.network.graph import graph_of
from rtlr.network.layers.dense import Dense
from rtlr.network.network import Network
from rtlr.network.params import Params
from rtlr.network.stepping.initial import key_data
from rtlr.optimizers.base import accept, as_optimizer
from rtlr.optimizers.interface import Evidence, TemporalDifference
from rtlr.optimizers.obgd import ObGD


class Outcome(NamedTuple):
    """What an action led to."""

    observation: Data
    reward: Numbers
    terminated: Numbers
    truncated: Numbers


Heads = dict[str, Array]


class Rule(ABC):
    """What sets one kind of agent apart. Its subclasses are frozen dataclasses.

    Attributes:
        head: the one from which actions are chosen.
    """

    head: str
    continuous: bool
    has_actor: ClassVar[bool]

    @abstractmethod
    def choose(self, heads: Heads, key: PRNGKeyArray, steps: Numbers) -> tuple[Array, Array]:
        """An action, and the return that is expected with it."""

    @abstractmethod
    def future(self, heads: Heads) -> Array:
        """The return that is expected from the next observation on."""

    @abstractmethod
    def slopes(self, choice: Choice, delta: Array) -> tuple[Heads | None, Heads]:
        """By head, the gradients that join the actor's eligibility trace and the critic's."""

    @abstractmethod
    def meaning(self) -> dict[str, object]:
        """The settings that a stored state must share with its agent."""

    def cuts_the_traces(self, choice: Choice) -> Array | bool:
        return False


@dataclass(eq=False)
class Algorithm(Static):
    net: Network
    method: Method
    optimizer: ObGD | optax.GradientTransformation
    rule: Rule
    preprocessing: Preprocessing
    discount: float
    trace_decay: float

    def __post_init__(self) -> None:
        super().__init__(*vars(self).values())

    @cached_property
    def observer(self) -> Network:
        """A network with only the inputs that the environment feeds, to check observations by."""
        names, head = self.preprocessing.observed(graph_of(self.net)), self.rule.head
        layers = {name: self.net.layers[name] for name in names} | {head: Dense(1)}
        return Network(layers, [(name, head) for name in names])

    @property
    def actions(self) -> int:
        """How many there are to choose from, or how many numbers make one."""
        return graph_of(self.net).size(self.rule.head) // (1 + self.rule.continuous)

    def init(self, params: Params, key: PRNGKeyArray) -> AgentState:
        graph, dtype, rule = graph_of(self.net), params.dtype, self.rule
        params = jax.tree.map(lambda leaf: jnp.array(leaf, dtype), params)
        key, methods_key = jax.random.split(key_data(key))
        head = jnp.zeros(graph.shapes[rule.head], dtype)
        action = jnp.zeros(self.actions, dtype) if rule.continuous else jnp.zeros((), jnp.int32)
        return AgentState(
            params=params,
            opt_state=as_optimizer(self.optimizer).init(graph, params),
            trace=self.method.init(self.net, params, None, methods_key),
            eligibility=zeros_like(Eligibility(params if rule.has_actor else None, params), dtype),
            choice=Choice(action, head, jnp.zeros((), dtype), is_open=jnp.array(False)),
            has_ended=jnp.array(True),
            key=key,
            clock=clock.at(0),
            divergence=clock.at(-1),
            statistics=self.preprocessing.init(graph, dtype),
        )

    def act(self, state: AgentState, observation: Data, reset: Numbers | bool) -> AgentState:
        reset, (key, drawn) = state.has_ended | reset, jax.random.split(state.key)
        statistics, inputs = self._inputs(state, observation, reset)
        trace, heads = self.method.step(self.net, state.params, state.trace, inputs, reset)
        heads = heads if isinstance(heads, dict) else {self.rule.head: heads}
        action, value = self.rule.choose(heads, drawn, clock.read(state.clock))
        choice, z = Choice(action, heads[self.rule.head], value, jnp.array(True)), state.eligibility
        is_cut = reset | self.rule.cuts_the_traces(choice)
        return state.replace(
            params=with_statistics(state.params, trace),
            trace=trace,
            eligibility=select(is_cut, zeros_like(z, value.dtype), z),
            choice=choice,
            has_ended=jnp.array(False),
            key=key,
            statistics=statistics,
        )

    def learn(self, state: AgentState, outcome: Outcome) -> tuple[AgentState, Array]:
        """The new state, and the TD error."""
        net, method, choice = self.net, self.method, state.choice
        statistics, reward = self.preprocessing.reward(
            state.statistics, outcome.reward, self.discount
        )
        state = state.replace(statistics=statistics)
        future = jnp.where(outcome.terminated, 0, self._future(state, outcome.observation))
        delta = reward + self.discount * future - choice.value

        actor, critic = self.rule.slopes(choice, delta)
        newest = Eligibility(
            actor and method.gradient(net, state.trace, self._as_outputs(actor)),  # type: ignore[arg-type]
            method.gradient(net, state.trace, self._as_outputs(critic)),
        )
        z = optax.tree.add_scale(newest, self.discount * self.trace_decay, state.eligibility)

        old = state.params, state.opt_state
        grads = optax.tree.scale(-delta, z.value if z.policy is None else add(z.policy, z.value))
        evidence = Evidence(delta**2 / 2, grads, td=TemporalDifference(delta, z.policy, z.value))
        new = as_optimizer(self.optimizer).propose(graph_of(net), *old, evidence)
        (params, opt_state), has_failed = accept(state.divergence[0] < 0, new, old)
        errors = optax.tree.scale(-delta, self._as_outputs((actor or {}) | critic))
        return state.replace(
            params=params,
            opt_state=opt_state,
            trace=method.observe(net, state.trace, errors),
            eligibility=z,
            choice=choice.replace(is_open=jnp.array(False)),
            has_ended=outcome.terminated | outcome.truncated,
            clock=clock.later(state.clock, 1),
            divergence=select(has_failed, state.clock, state.divergence),
        ), delta

    def _inputs(
        self, state: AgentState, observation: PyTree, reset: Numbers | bool
    ) -> tuple[Statistics, Data]:
        parts = by_input(graph_of(self.observer), "observation", observation)
        action = state.choice.action
        if not self.rule.continuous:
            action = jax.nn.one_hot(action, self.actions, dtype=state.params.dtype)
        statistics, inputs = self.preprocessing.inputs(
            state.statistics, {name: part.given for name, part in parts.items()}, action, reset
        )
        return statistics, graph_of(self.net).as_inputs(inputs)

    def _as_outputs(self, by_head: Heads) -> PyTree:
        return by_head if graph_of(self.net).names_its_heads else by_head[self.rule.head]

    def _future(self, state: AgentState, observation: Data) -> Array:
        """The step itself is taken after the update."""
        inputs, network = self._inputs(state, observation, False)[1], network_state_in(state.trace)
        _, heads = self.net.step(state.params, network, inputs, train=True)
        return self.rule.future(heads if isinstance(heads, dict) else {self.rule.head: heads})
