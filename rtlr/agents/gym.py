"""Translates between an agent and the spaces of a Gymnasium environment."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, SupportsFloat

import numpy as np

from rtlr.network.arguments import Data
from rtlr.network.graph import Graph

if TYPE_CHECKING:
    import gymnasium

_UNBOUNDED = 1e30
"""Environments write the largest float for a bound that they do not have."""
_NARROWEST, _WIDEST = 0.2, 20.0
"""A range around 0 that is so wide suits the draws of a new policy as they are."""


class Gymnasium:
    """An environment whose choices and class ids count from 0, and whose actions are near 0.

    Attributes:
        actions: how many there are to choose from, or how many numbers make one.
    """

    def __init__(self, environment: "gymnasium.Env", graph: Graph) -> None:
        from gymnasium import spaces  # Whoever has such an environment has the package.

        self.environment, self.graph = environment, graph
        space: Any = environment.action_space
        self.space, self.is_continuous = space, isinstance(space, spaces.Box)
        if isinstance(space, spaces.Box):
            self.actions, (self._centre, self._scale) = space.low.size, _centre_and_scale(space)
        elif isinstance(space, spaces.Discrete):
            self.actions = int(space.n)
        else:
            raise ValueError(
                "environment: expected one stream whose actions are Discrete or a Box, "
                f"got {space}. Number its actions with a gymnasium.ActionWrapper."
            )
        seen: Any = getattr(environment, "observation_space", None)
        by_input: Any = seen.spaces if isinstance(seen, spaces.Dict) else {graph.names[0]: seen}
        self._first_ids = {
            name: int(by_input[name].start)
            for name, layer in graph.inputs.items()
            if layer.class_ids and isinstance(by_input.get(name), spaces.Discrete)
        }
        self._earned: float | None = None

    @contextmanager
    def counting_rewards(self) -> Iterator[None]:
        """Adds up what the innermost environment pays, which no wrapper has scaled or clipped."""
        inner: Any = getattr(self.environment, "unwrapped", self.environment)
        step, own = inner.step, vars(inner).get("step")

        def counted(action: object) -> tuple[Any, ...]:
            results = step(action)
            self._earned = (self._earned or 0.0) + float(np.sum(results[1]))
            return results

        inner.step = counted
        try:
            yield
        finally:
            del inner.step
            vars(inner).update({"step": own} if own else {})

    def take_earnings(self, reward: SupportsFloat) -> float:
        """What has been counted since the last call, or `reward` if no step reaches the count."""
        if self._earned is None:
            return float(reward)
        earned, self._earned = self._earned, 0.0
        return earned

    def reset(self, seed: int | None = None) -> Data:
        return self._from_zero(self.environment.reset(seed=seed)[0])

    def step(self, drawn: np.ndarray) -> tuple[Data, SupportsFloat, bool, bool]:
        observation, reward, terminated, truncated, _ = self.environment.step(self._action(drawn))
        return self._from_zero(observation), reward, terminated, truncated

    def _action(self, drawn: np.ndarray) -> int | np.ndarray:
        space = self.space
        if not self.is_continuous:
            return int(space.start) + int(drawn)
        action = self._centre + self._scale * drawn.reshape(space.shape)
        action = action if space.dtype.kind == "f" else np.rint(action)
        return np.asarray(np.clip(action, space.low, space.high), space.dtype)

    def _from_zero(self, observation: Any) -> Data:
        """A `Discrete` observation counts from its space's `start`."""
        if not any(self._first_ids.values()):
            return observation
        if not isinstance(observation, Mapping):
            return np.asarray(observation, int) - self._first_ids[self.graph.names[0]]
        ids = {k: np.asarray(observation[k], int) - first for k, first in self._first_ids.items()}
        return {**observation, **ids}


def _centre_and_scale(box: "gymnasium.spaces.Box") -> tuple[np.ndarray, np.ndarray]:
    """The map from a draw to an action, for each number.

    Draws from -1 to 1 span a range with two bounds, unless it suits them as they are. A range with
    one bound, and without 0, has its centre 1 from that bound.
    """
    is_whole = box.low.dtype.kind != "f"
    has_low = box.bounded_below & (box.low.astype(float) > -_UNBOUNDED)
    has_high = box.bounded_above & (box.high.astype(float) < _UNBOUNDED)
    # Rounding gives each whole number as much of the range as any other.
    low = np.where(has_low, box.low.astype(float) - is_whole / 2, -_UNBOUNDED)
    high = np.where(has_high, box.high.astype(float) + is_whole / 2, _UNBOUNDED)
    holds_zero, width = (low <= 0) & (high >= 0), high - low
    suits = holds_zero & (width >= _NARROWEST) & (width <= _WIDEST) & (not is_whole)
    is_spanned = has_low & has_high & ~suits
    beside_the_bound = np.where(holds_zero, 0, np.where(has_low, low + 1, high - 1))
    centre = np.where(is_spanned, (low + high) / 2, beside_the_bound)
    return centre, np.where(is_spanned, width / 2, 1)
