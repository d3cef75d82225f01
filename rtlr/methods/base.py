"""The interface of a gradient method."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PRNGKeyArray, PyTree

from rtlr.network import arguments
from rtlr.network.forward import Forced, Record, advance
from rtlr.network.network import Network
from rtlr.network.params import NetworkState, Params
from rtlr.trees import Struct, add, zeros_like


class Totals(Struct):
    """The summed gradient since the last update, and the count of targets behind it."""

    grads: Params
    count: Array

    @classmethod
    def empty(cls, params: Params) -> "Totals":
        return cls(zeros_like(params, params.dtype), jnp.zeros((), jnp.int32))

    def plus(self, grads: Params, count: ArrayLike) -> "Totals":
        return Totals(add(self.grads, grads), self.count + count)

    def mean(self) -> Params:
        divisor = jnp.maximum(self.count, 1)
        return jax.tree.map(lambda leaf: leaf / divisor.astype(leaf.dtype), self.grads)


class Method(ABC):
    """A way to get gradients from a stream. Subclass it as a frozen dataclass.

    A method holds settings only. What it remembers is its *trace*: any pytree of arrays that
    keeps its shapes from step to step and has the network's state somewhere in it.
    """

    @abstractmethod
    def init(
        self,
        net: Network,
        params: Params,
        batch_size: int | None = None,
        key: PRNGKeyArray | None = None,
    ) -> Any:
        """The trace before the first step."""

    @abstractmethod
    def step(
        self, net: Network, params: Params, trace: Any, x: ArrayLike, reset: ArrayLike = False
    ) -> tuple[Any, Array]:
        """Runs the network one step in training mode. Gives the new trace and the output."""

    @abstractmethod
    def gradient(self, net: Network, trace: Any, dy: ArrayLike) -> Params:
        """`dy` times d(last output)/d(params) as this method sees it, summed over streams."""

    def observe(self, net: Network, trace: Any, dy: ArrayLike) -> Any:
        """Shows the method the last step's error, once, after its gradient has been taken.

        Only a method that learns from the errors themselves needs to define it.
        """
        return trace

    def _unlearned(self, net: Network, params: Params) -> PyTree:
        """What `trace.learned` starts as, if the method learns. It outlasts a minibatch."""
        return None

    def _placed(self, net: Network, tree: PyTree) -> PyTree:
        """A tree that holds a trace, with each array on the devices where it belongs."""
        return tree

    # The rest lets the taped methods gather errors and send them back together.

    @property
    def _stride(self) -> int:
        """Updates come at multiples of this many steps."""
        return 1

    def _for_sequences_of(self, steps: int, update_every: int | None) -> "Method":
        """The same method, told that no stream will be longer than `steps`."""
        return self

    def _accumulate(
        self, net: Network, trace: Any, totals: Totals, dy: Array, count: Array, closing: Any
    ) -> tuple[Any, Totals]:
        """Takes the last step's error. The totals must be complete when `closing` is true."""
        return self.observe(net, trace, dy), totals.plus(self.gradient(net, trace, dy), count)

    def _sensitivities(self, net: Network, trace: Any) -> dict[str, Params]:
        raise ValueError(
            f"sensitivities: expected a learner whose method is RTRL, got {self!r}, "
            "which keeps no p-values"
        )

    def _output_slopes(self, net: Network, trace: Any, y: Array) -> Params:
        """d(y)/d(params) as this method sees it, with the axes of the last output in front."""
        seeds = jnp.eye(y.size, dtype=y.dtype).reshape(y.size, *y.shape)
        rows = jax.vmap(lambda dy: self.gradient(net, trace, dy))(seeds)
        return jax.tree.map(lambda leaf: leaf.reshape(*y.shape, *leaf.shape[1:]), rows)

    def _operations(self, net: Network, streams: int) -> int | None:
        """For a step and its gradient, where loops keep the compiler from counting them."""
        return None


@dataclass(frozen=True)
class _Foreign(Method):
    """An object that has a method's three functions but not its base class."""

    inner: Any

    def init(self, net: Network, params: Params, batch_size: Any = None, key: Any = None) -> Any:
        return self.inner.init(net, params, batch_size=batch_size, key=key)

    def step(self, net: Network, params: Params, trace: Any, x: Any, reset: Any = False) -> Any:
        return self.inner.step(net, params, trace, x, reset=reset)

    def gradient(self, net: Network, trace: Any, dy: ArrayLike) -> Params:
        return self.inner.gradient(net, trace, dy)

    def observe(self, net: Network, trace: Any, dy: ArrayLike) -> Any:
        return getattr(self.inner, "observe", super().observe)(net, trace, dy)

    def __repr__(self) -> str:
        return repr(self.inner)


def as_method(method: Any) -> Method:
    if isinstance(method, Method):
        return method
    if isinstance(method, type) or not all(
        callable(getattr(method, name, None)) for name in ("init", "step", "gradient")
    ):
        raise ValueError(
            "method: expected an object with init, step and gradient, such as rtlr.RTRL(), "
            f"got {method!r}"
        )
    return _Foreign(method)


def network_state_in(trace: PyTree) -> NetworkState:
    def is_state(node: Any) -> bool:
        return isinstance(node, NetworkState)

    for node in jax.tree.leaves(trace, is_leaf=is_state):
        if is_state(node):
            return node
    raise ValueError("method: expected its trace to hold a state from net.init_state, got none")


def recorded_step(
    net: Network, params: Params, state: NetworkState, x: Any, reset: Any
) -> tuple[NetworkState, Array, Record]:
    """A training step, with its arguments checked."""
    graph = net._graph
    arguments.check_params(graph, params)
    arguments.check_state(graph, params, state)
    x, measured = x if isinstance(x, Forced) else (x, None)
    x, leading = arguments.check_inputs(graph, "x", x, state.batch_size, params.dtype, timed=False)
    if getattr(reset, "dtype", None) != jnp.int8:  # int8 may mark padding
        reset = arguments.check_resets("reset", reset, leading, timed=False)
    return advance(graph, params, state, Forced(x, measured), reset)


def output_error(net: Network, state: NetworkState, dy: Any) -> Array:
    """`dy`, checked, with an axis of streams."""
    shape = net._graph.shapes[net._graph.output]
    dy = jnp.asarray(dy, state.values.dtype)
    if dy.shape != (expected := (*state.values.shape[:-1], *shape)):
        raise ValueError(f"dy: expected the output's shape {expected}, got {dy.shape}")
    return dy.reshape(-1, *shape)
