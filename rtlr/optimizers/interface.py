"""The interface of an optimizer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import NamedTuple

from jaxtyping import Array, Float, PyTree

from rtlr.network.graph import Graph
from rtlr.network.params import Params


class Linearised(NamedTuple):
    """The outputs as linear in the parameters, with zeros where there is no target.

    Attributes:
        misses: target minus output.
        shares: each squared miss's factor in the loss.
    """

    jacobian: Float[Array, "outputs parameters"]
    misses: Float[Array, " outputs"]
    shares: Float[Array, " outputs"]


class TemporalDifference(NamedTuple):
    """An agent's TD error, and the eligibility trace of each of its heads."""

    error: Array
    policy: Params | None
    value: Params


class Evidence(NamedTuple):
    """What an optimizer may read of the steps since the last update.

    Attributes:
        linearised: online, if the optimizer `reads_jacobian`.
        curvature: offline, its Gauss-Newton matrix in the place of that, for the trainable weights.
        is_whole: whether the next update will be for the same loss.
        loss_at: the same loss at other parameters, if those steps can be run again.
        td: for an agent, what its gradient is made of.
    """

    loss: Array
    grads: Params
    linearised: Linearised | None = None
    loss_at: Callable[[Params], Array] | None = None
    td: TemporalDifference | None = None
    curvature: Float[Array, "trainable trainable"] | None = None
    is_whole: bool = False


class Optimizer(ABC):
    """What learning needs of an optimizer. `as_optimizer` makes one of a user's settings."""

    reads_jacobian = False
    usual_interval: int | None = None
    """The steps between its updates if nothing is said, where None is offline."""

    def check(self, graph: Graph, losses: Mapping[str, object], update_every: int | None) -> None:
        """Refuses a loss, by head, or a schedule that it cannot work with. An agent has no loss."""
        return

    @abstractmethod
    def init(self, graph: Graph, params: Params) -> PyTree: ...

    @abstractmethod
    def propose(
        self, graph: Graph, params: Params, state: PyTree, evidence: Evidence
    ) -> tuple[Params, PyTree]: ...

    def has_converged(self, state: PyTree) -> bool | Array:
        """Whether it will never move the weights again."""
        return False

    def averages(self, graph: Graph) -> bool:
        """Whether the weights `for_evaluation` are others than those that it learns with."""
        return False

    def for_evaluation(self, graph: Graph, params: Params, state: PyTree) -> Params:
        """The weights to predict with, to score and to keep."""
        return params
