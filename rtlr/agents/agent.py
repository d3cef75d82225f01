"""An agent that learns from one stream, as it acts."""

from typing import TYPE_CHECKING, SupportsFloat, TypedDict

import jax
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from rtlr._util.checks import check_between, check_count
from rtlr._util.memory import KEEP_LESS, jit_if_it_fits, made_if_it_fits
from rtlr._util.static import Static
from rtlr._util.trees import Numbers, is_traced
from rtlr.agents import checks
from rtlr.agents.algorithm import Algorithm, Rule
from rtlr.agents.environments import Environment
from rtlr.agents.live import LiveAgent
from rtlr.agents.preprocessing import Preprocessing
from rtlr.agents.runs import run_compiled, run_step_by_step
from rtlr.agents.state import AgentState, Experience
from rtlr.methods.base import Method
from rtlr.native.backend import Backend, check_backend
from rtlr.network import arguments
from rtlr.network.arguments import Data
from rtlr.network.graph import graph_of
from rtlr.network.network import Network
from rtlr.network.params import Params
from rtlr.optimizers.obgd import ObGD

if TYPE_CHECKING:
    import gymnasium

OBGD = ObGD()


class Options(TypedDict, total=False):
    """The keywords of `Agent` that say what its network is fed."""

    normalise_observations: bool
    normalise_rewards: bool
    previous_action: str | None
    previous_reward: str | None


class Agent(Static):
    """What `ActorCritic` and `QLambda` share. Each learns at every step, with no replay or batch.

    Its eligibility traces carry a reward back to earlier actions. The `method` gives each gradient,
    and so carries an action back to the observations that it rested on.

    Args:
        method: any that gives a gradient at every step, such as `RTRL()` or `BPTT(8, stride=1)`.
        optimizer: `ObGD`, or an optax optimizer, whose gradient is -delta times the traces.
        discount, trace_decay: gamma and lambda.
        normalise_observations: standardise each number by its mean and deviation so far.
        normalise_rewards: divide them by the root mean square of their discounted sums so far.
        previous_action: an `Input` that gets the last action, one-hot or as it was drawn.
        previous_reward: an `Input(1)` that gets the last reward, after any normalisation. Both are
            0 at an episode's start, and are no part of an observation.
        backend: as for a `Learner`. It holds for `live` and `run`.
    """

    def __init__(
        self,
        net: Network,
        method: Method,
        optimizer: ObGD | optax.GradientTransformation,
        rule: Rule,
        discount: float,
        trace_decay: float,
        backend: Backend,
        *,
        normalise_observations: bool = False,
        normalise_rewards: bool = False,
        previous_action: str | None = None,
        previous_reward: str | None = None,
    ) -> None:
        check_backend(backend)
        check_between("discount", discount, 0, 1)
        check_between("trace_decay", trace_decay, 0, 1)
        method = checks.online(method, net, rule.head)
        checks.check_optimizer(net, optimizer)
        preprocessing = Preprocessing(
            bool(normalise_observations), bool(normalise_rewards), previous_action, previous_reward
        )
        numbers = float(discount), float(trace_decay)
        self._algorithm = Algorithm(net, method, optimizer, rule, preprocessing, *numbers)
        checks.check_previous(self._algorithm)
        self._backend = backend
        super().__init__(net, method, optimizer, rule, preprocessing, numbers, backend)

    @property
    def net(self) -> Network:
        return self._algorithm.net

    def init(self, params: Params, key: PRNGKeyArray | None = None) -> AgentState:
        """The state before the first episode. It shares no array with `params`.

        `key` seeds the actions, and the environment of a `run`; without one, the seed is 0.
        """
        arguments.check_params(graph_of(self.net), params)
        key = jax.random.key(0) if key is None else key
        return made_if_it_fits(
            "The agent's state", lambda: self._algorithm.init(params, key), KEEP_LESS
        )

    def act(
        self, state: AgentState, observation: Data, reset: ArrayLike = False
    ) -> tuple[AgentState, Numbers]:
        """Draws an action, as a NumPy value that an environment can take.

        The network starts from rest if `learn` was told that the episode ended, or if `reset` is
        true. To watch an agent without changing it, call only this. It then
        keeps its statistics as they are, and any `previous_reward` is 0.
        """
        state = checks.checked_state(state)
        observation = checks.as_observation(
            self._algorithm.observer, observation, state.params.dtype
        )
        state = _act(self._algorithm, state, observation, checks.as_flag("reset", reset))
        action = state.choice.action
        return state, action if is_traced(action) else np.array(action)[()]

    def learn(
        self,
        state: AgentState,
        observation: Data,
        reward: ArrayLike | SupportsFloat,
        terminated: ArrayLike = False,
        truncated: ArrayLike = False,
    ) -> tuple[AgentState, Array]:
        """Learns from what the last action led to, and gives the TD error.

        Either flag ends the episode. Only one that has `terminated` has no future: the value of
        the last observation stands in for the rest of one that was `truncated`.
        """
        state = checks.checked_state(state)
        if not is_traced(state.choice.is_open) and not state.choice.is_open:
            raise ValueError("state: expected one from agent.act, whose action has an outcome")
        given = observation, reward, terminated, truncated
        outcome = checks.as_outcome(self._algorithm.observer, state.params.dtype, *given)
        return _learn(self._algorithm, state, outcome)

    def live(self, state: AgentState) -> LiveAgent:
        """For a loop of your own, with far less overhead than `act` and `learn`."""
        return LiveAgent(self._algorithm, self._backend, checks.checked_state(state))

    def run(
        self, state: AgentState, environment: "Environment | gymnasium.Env", steps: int
    ) -> tuple[AgentState, Experience]:
        """Acts and learns for so many steps, from the start of a new episode.

        With an `Environment` it is one compiled loop, which `jax.vmap` can map over seeds. A
        Gymnasium environment is seeded from the state, and gets actions within its space. A range
        of floats that holds 0 and is 0.2 to 20 wide takes the draws as they are. Any other with two
        bounds is spanned by the draws from -1 to 1. All are clipped, and integers are rounded.
        """
        state = checks.checked_state(state)
        check_count("steps", steps)
        if isinstance(environment, Environment):
            return run_compiled(self._algorithm, self._backend, state, environment, int(steps))
        if not hasattr(environment, "action_space"):
            raise ValueError(
                "environment: expected an rtlr.Environment, or one from gymnasium.make, "
                f"got {environment!r}"
            )
        return run_step_by_step(self._algorithm, self._backend, state, environment, int(steps))

    def __repr__(self) -> str:
        settings = self._algorithm
        return (
            f"{type(self).__name__}({settings.method!r}, discount={settings.discount}, "
            f"trace_decay={settings.trace_decay})"
        )


_act = jit_if_it_fits("agent.act", KEEP_LESS)(Algorithm.act)
_learn = jit_if_it_fits("agent.learn", KEEP_LESS)(Algorithm.learn)
