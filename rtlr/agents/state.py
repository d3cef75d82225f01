"""What an agent keeps, and what it shows."""

from dataclasses import field

import numpy as np
from jaxtyping import Array, PyTree

from rtlr._util.trees import Numbers, Struct
from rtlr.agents.preprocessing import Statistics
from rtlr.learning.online import clock
from rtlr.network.params import Params


class Eligibility(Struct):
    """The eligibility traces: fading sums of the gradients of the log policy and of the value."""

    policy: Params | None
    value: Params


class Choice(Struct):
    """The last action, the heads that it came from, and whether its outcome is still to come."""

    action: Array
    policy: Array
    value: Array
    is_open: Array


class AgentState(Struct):
    """All that an agent needs to go on. Its size does not depend on the steps taken.

    Attributes:
        params: the weights.
        opt_state: the optimizer's state.
        trace: what the method keeps.
        statistics: those of the observations and the rewards, if the agent normalises them.

    The other fields are the agent's own.
    """

    params: Params
    opt_state: PyTree
    trace: PyTree
    eligibility: Eligibility
    choice: Choice
    has_ended: Array
    key: Array
    clock: Array
    divergence: Array
    statistics: Statistics = field(default_factory=Statistics)

    @property
    def steps(self) -> Numbers:
        """How many steps it has learned from."""
        return clock.read(self.clock)

    @property
    def diverged_at(self) -> Numbers:
        """The step, from 0, whose update was not finite, or -1. No update follows it."""
        return clock.read(self.divergence)


class Experience(Struct):
    """What happened at each step of an agent's run.

    Attributes:
        action: the one that it drew.
        reward: what that earned, as the agent was told it.
        ended: whether the episode then terminated or was truncated.
        value: the return that it expected, in units of the normalised rewards if it has those.
        td_error: the reward plus the discounted next value, less that.
        raw_reward: in a Gymnasium environment, the reward before any wrapper changed it.
    """

    action: Numbers
    reward: Numbers
    ended: Numbers
    value: Numbers
    td_error: Numbers
    raw_reward: Numbers | None = None

    @property
    def returns(self) -> np.ndarray:
        """The sum of the environment's own rewards in each episode that ended."""
        if np.ndim(self.reward) != 1:
            raise ValueError(
                "returns: expected one run, got several mapped over by vmap. Take one first, "
                "with jax.tree.map(lambda leaf: leaf[0], experience)."
            )
        ended = np.asarray(self.ended)
        rewards = np.asarray(self.reward if self.raw_reward is None else self.raw_reward)
        return np.bincount(np.cumsum(ended) - ended, rewards)[: ended.sum()]
