"""The loop of acting and learning: all compiled, or a step at a time beside Gymnasium."""

from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from rtlr._util.memory import jit_if_it_fits
from rtlr._util.static import Static
from rtlr._util.trees import select
from rtlr.agents import checks
from rtlr.agents.algorithm import Algorithm, Outcome
from rtlr.agents.environments import Environment
from rtlr.agents.gym import Gymnasium
from rtlr.agents.live import LiveAgent
from rtlr.agents.state import AgentState, Experience
from rtlr.native.backend import Backend
from rtlr.native.scan import scan_between
from rtlr.network.arguments import Data
from rtlr.network.graph import graph_of

if TYPE_CHECKING:
    import gymnasium


class Episode(NamedTuple):
    """Where a compiled run is, beside the agent's state. `key` and the step seed the world."""

    world: PyTree
    observation: Data
    key: Array


def run_compiled(
    algorithm: Algorithm, backend: Backend, state: AgentState, environment: Environment, steps: int
) -> tuple[AgentState, Experience]:
    checks.check_actions(algorithm, getattr(environment, "actions", 0), environment.is_continuous)
    return _from_the_start(algorithm, _Functions(environment), state, steps=steps, backend=backend)


class _Functions(Static):
    """Equal environments share compiled code."""

    def __init__(self, environment: Environment) -> None:
        self.reset, self.step = environment.reset, environment.step
        # By its attributes, or one that was changed in place would get the old code.
        super().__init__(environment, vars(environment))


@jit_if_it_fits("agent.run", "Take fewer steps at a time.", ("steps", "backend"))
def _from_the_start(
    algorithm: Algorithm, environment: Any, state: AgentState, steps: int, backend: Backend
) -> tuple[AgentState, Experience]:
    first = begun(algorithm, environment, state)
    (state, _), experience = go_on(algorithm, environment, backend, first, jnp.arange(steps), steps)
    return state, experience


def begun(
    algorithm: Algorithm, environment: Environment, state: AgentState
) -> tuple[AgentState, Episode]:
    key, first_key, worlds_key = jax.random.split(jax.random.wrap_key_data(state.key), 3)
    state = state.replace(key=jax.random.key_data(key), has_ended=jnp.array(True))
    start = _start(algorithm, environment, state, first_key)
    return state, Episode(*start, jax.random.key_data(worlds_key))


def _start(
    algorithm: Algorithm, environment: Environment, state: AgentState, key: PRNGKeyArray
) -> tuple[PyTree, Data]:
    world, observation = checks.results(environment.reset(key), "reset", "world", "observation")
    return world, checks.as_observation(algorithm.observer, observation, state.params.dtype)


def go_on(
    algorithm: Algorithm,
    environment: Environment,
    backend: Backend,
    first: tuple[AgentState, Episode],
    times: Array,
    count: int | Array,
) -> tuple[tuple[AgentState, Episode], Experience]:
    """Takes the first `count` of these steps."""

    def step(carry: PyTree, t: Array) -> tuple[PyTree, Experience]:
        state, (world, observation, key) = carry
        step_key, reset_key = jax.random.split(jax.random.fold_in(jax.random.wrap_key_data(key), t))
        state = algorithm.act(state, observation, False)
        choice = state.choice
        results = environment.step(world, choice.action, step_key)
        new_world, *given = checks.results(results, "step", "world", *Outcome._fields)
        checks.check_same_form(world, new_world)
        outcome = checks.as_outcome(algorithm.observer, state.params.dtype, *given)
        state, td_error = algorithm.learn(state, outcome)
        start = _start(algorithm, environment, state, reset_key)
        going_on = select(state.has_ended, start, (new_world, outcome.observation))
        shown = Experience(choice.action, outcome.reward, state.has_ended, choice.value, td_error)
        return (state, Episode(*going_on, key)), shown

    return scan_between(backend, step, first, times, 0, count)


def run_step_by_step(
    algorithm: Algorithm, backend: Backend, state: AgentState, given: "gymnasium.Env", steps: int
) -> tuple[AgentState, Experience]:
    environment = Gymnasium(given, graph_of(algorithm.observer))
    checks.check_actions(algorithm, environment.actions, environment.is_continuous)
    dtype, (key, seed) = state.params.dtype, jax.random.split(state.key)
    live = LiveAgent(algorithm, backend, state.replace(key=key))
    actions = np.zeros((steps, *state.choice.action.shape), state.choice.action.dtype)
    rewards, values, td_errors = np.zeros((3, steps), dtype)
    ended, earned = np.zeros(steps, bool), np.zeros(steps)
    with environment.counting_rewards():
        seen = environment.reset(int(seed[0]))
        for t in range(steps):
            actions[t] = action = live.act(seen, t == 0)
            seen, reward, terminated, truncated = environment.step(np.asarray(action))
            td_errors[t] = live.learn(seen, reward, terminated, truncated)
            rewards[t], values[t] = np.asarray(reward).item(), live.value
            ended[t], earned[t] = (
                bool(terminated or truncated),
                environment.take_earnings(rewards[t]),
            )
            seen = environment.reset() if ended[t] else seen
    return live.state, Experience(actions, rewards, ended, values, td_errors, earned)
