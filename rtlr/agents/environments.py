"""The base class of environments that are written in JAX."""

from abc import ABC, abstractmethod

from jaxtyping import Array, ArrayLike, PRNGKeyArray, PyTree

from rtlr.network.arguments import Data


class Environment(ABC):
    """A task in pure JAX functions, which is compiled together with the agent.

    Subclass it as a frozen dataclass. A *world* is its state: any pytree that keeps its shapes.

    Attributes:
        actions: how many there are to choose from or, if they are continuous, how many numbers
            make one.
        is_continuous: whether they are, if the environment says so.
    """

    actions: int
    is_continuous: bool | None = None

    @abstractmethod
    def reset(self, key: PRNGKeyArray) -> tuple[PyTree, Data]:
        """The world at the start of an episode, and the first observation."""

    @abstractmethod
    def step(
        self, world: PyTree, action: Array, key: PRNGKeyArray
    ) -> tuple[PyTree, Data, ArrayLike, ArrayLike, ArrayLike]:
        """`(world, observation, reward, terminated, truncated)` after the action."""
