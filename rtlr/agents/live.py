"""An agent that holds its own state, for one step of its environment at a time."""

import math
from typing import SupportsFloat

import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, PyTree

from rtlr.agents import checks
from rtlr.agents.algorithm import Algorithm, Outcome
from rtlr.agents.state import AgentState
from rtlr.learning.online.live import Field, blank_inputs, input_fields, taken
from rtlr.native.backend import Backend
from rtlr.native.machine import machine_of
from rtlr.network.arguments import Data
from rtlr.network.graph import graph_of

_FLAGS = bool, np.bool_


def blank_outcome(algorithm: Algorithm, dtype: np.dtype) -> Outcome:
    observation = blank_inputs(graph_of(algorithm.observer), (), dtype)
    return Outcome(observation, np.zeros((), dtype), np.zeros((), bool), np.zeros((), bool))


def act(algorithm: Algorithm, state: AgentState, given: Outcome) -> tuple[AgentState, PyTree]:
    """`terminated` stands for a reset. Gives the action and the observation's value."""
    observation = checks.as_observation(algorithm.observer, given.observation, state.params.dtype)
    state = algorithm.act(state, observation, given.terminated)
    return state, (state.choice.action, state.choice.value)


def learn(algorithm: Algorithm, state: AgentState, given: Outcome) -> tuple[AgentState, PyTree]:
    """Gives the last action and the TD error."""
    observation = checks.as_observation(algorithm.observer, given.observation, state.params.dtype)
    state, td_error = algorithm.learn(state, given._replace(observation=observation))
    return state, (state.choice.action, jnp.asarray(td_error, state.params.dtype))


class LiveAgent:
    """What `Agent.live` gives. It holds its own copy of the state, and changes it in place.

    Attributes:
        value: the estimated return from the observation of the last action.
    """

    def __init__(self, algorithm: Algorithm, backend: Backend, state: AgentState) -> None:
        self._net, self._dtype, self._is_open = (
            algorithm.observer,
            state.params.dtype,
            bool(state.choice.is_open),
        )
        self.value, blank = (
            np.asarray(state.choice.value)[()],
            blank_outcome(algorithm, self._dtype),
        )
        self._machine = machine_of(backend, (act, learn), algorithm, state, blank)
        (self._act, self._learn), self._given = self._machine.steps, self._machine.inputs
        self._observation = input_fields(graph_of(self._net), self._given.observation)
        self._reward = Field(self._given.reward, lambda reward: math.isfinite(reward))

    @property
    def state(self) -> AgentState:
        """An ordinary state, which later steps do not change."""
        return self._machine.state

    def act(self, observation: Data, reset: ArrayLike = False) -> np.ndarray | np.integer:
        """Draws an action, as `Agent.act` does."""
        self._take(observation)
        self._given.terminated[()] = (
            reset if type(reset) in _FLAGS else checks.as_flag("reset", reset)
        )
        self._act()
        action, value = self._machine.outputs
        self._is_open, self.value = True, value[()]
        return action.copy()[()]

    def learn(
        self,
        observation: Data,
        reward: ArrayLike | SupportsFloat,
        terminated: ArrayLike = False,
        truncated: ArrayLike = False,
    ) -> np.floating:
        """Learns from what the last action led to, and gives the TD error."""
        if not self._is_open:
            raise ValueError("learn: expected a call of act before it, whose action has an outcome")
        self._take(observation)
        given = self._given
        if type(terminated) in _FLAGS and type(truncated) in _FLAGS and self._reward.take(reward):
            given.terminated[()], given.truncated[()] = terminated, truncated
        else:
            outcome = checks.as_outcome(
                self._net, self._dtype, observation, reward, terminated, truncated
            )
            given.reward[()], given.terminated[()], given.truncated[()] = outcome[1:]
        self._learn()
        self._is_open = False
        return self._machine.outputs[1][()]

    def _take(self, observation: Data) -> None:
        if not taken(self._observation, observation):
            checked = checks.as_observation(self._net, observation, self._dtype)
            for name, field in self._observation.items():
                field.array[...] = checked[name] if isinstance(checked, dict) else checked
