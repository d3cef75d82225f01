"""The network."""

from collections.abc import Iterable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from rtlr.network import arguments, initial, wiring
from rtlr.network.connection import Connection, Pair
from rtlr.network.forward import Forced, advance
from rtlr.network.graph import Graph
from rtlr.network.layers.base import Layer, describe
from rtlr.network.layers.input import Input
from rtlr.network.params import NetworkState, Params
from rtlr.trees import Static, count_numbers


class Network(Static):
    """A graph of layers. It holds no numbers: parameters and state are passed in and out.

    Layers are evaluated in the order given, the first being the input and the last the
    output. A connection from an earlier layer reads this step's value; one from the layer
    itself or a later one reads the previous step's.

    Args:
        layers: by name.
        connections: (source, target) pairs, or `Connection`s for delays and other options.

    Example:
        >>> net = rtlr.Network(
        ...     layers={"x": rtlr.Input(1), "h": rtlr.Dense(32, "tanh"), "y": rtlr.Dense(1)},
        ...     connections=[("x", "h"), ("h", "h"), ("h", "y")],
        ... )
        >>> params = net.init(jax.random.key(0))
        >>> net.predict(params, jnp.ones((100, 1))).shape
        (100, 1)
    """

    def __init__(
        self, layers: Mapping[str, Input | Layer], connections: Iterable[Connection | Pair]
    ) -> None:
        wiring.check_layers(layers)
        self._layers = dict(layers)
        self._connections = wiring.check_connections(list(layers), connections)
        self._graph = Graph(self._layers, self._connections)
        self._identify_by(self._layers, self._connections)

    @property
    def layers(self) -> Mapping[str, Input | Layer]:
        return MappingProxyType(self._layers)

    @property
    def connections(self) -> tuple[Connection, ...]:
        return self._connections

    def init(self, key: PRNGKeyArray, dtype: Any = jnp.float32) -> Params:
        """Draws parameters. All later arithmetic follows their dtype."""
        return initial.initial_params(self._graph, key, dtype)

    def init_state(
        self, params: Params, batch_size: int | None = None, key: PRNGKeyArray | None = None
    ) -> NetworkState:
        """The state at rest. With a `key`, training steps draw their dropout masks from it."""
        arguments.check_params(self._graph, params)
        return initial.state_at_rest(self._graph, params, batch_size, key)

    def predict(
        self,
        params: Params,
        inputs: ArrayLike,
        resets: ArrayLike | None = None,
        *,
        train: bool = False,
        key: PRNGKeyArray | None = None,
        measured: ArrayLike | None = None,
    ) -> Array:
        """The outputs for (time, features) or (batch, time, features), starting from rest.

        Args:
            measured: outputs that later steps read in the place of the network's own. Where
                they are NaN it runs free, so a history followed by NaN gives a simulation.
        """
        inputs = arguments.as_array("inputs", inputs)
        state = self.init_state(params, arguments.batch_size_of(self._graph, inputs))
        fed = Forced(inputs, measured)
        return self._go(params, state, fed, resets, train, key, ("inputs", "resets"), True)[1]

    def step(
        self,
        params: Params,
        state: NetworkState,
        x: ArrayLike,
        reset: ArrayLike = False,
        *,
        train: bool = False,
        key: PRNGKeyArray | None = None,
        measured: ArrayLike | None = None,
    ) -> tuple[NetworkState, Array]:
        """One step, with no learning. Where `reset` is true, the state is cleared first."""
        return self._go(
            params, state, Forced(x, measured), reset, train, key, ("x", "reset"), False
        )

    def run(
        self,
        params: Params,
        state: NetworkState,
        xs: ArrayLike,
        resets: ArrayLike | None = None,
        *,
        train: bool = False,
        key: PRNGKeyArray | None = None,
        measured: ArrayLike | None = None,
    ) -> tuple[NetworkState, Array]:
        """Many steps from a given state."""
        return self._go(
            params, state, Forced(xs, measured), resets, train, key, ("xs", "resets"), True
        )

    def _go(
        self,
        params: Params,
        state: NetworkState,
        fed: Forced,
        resets: Any,
        train: bool,
        key: Any,
        names: tuple[str, str],
        timed: bool,
    ) -> tuple[NetworkState, Array]:
        if not isinstance(params, Params) or not isinstance(state, NetworkState):
            arguments.check_params(self._graph, params)
            arguments.check_state(self._graph, params, state)
        inputs, leading = arguments.check_inputs(
            self._graph, names[0], fed.x, state.batch_size, params.dtype, timed=timed
        )
        resets = arguments.check_resets(names[1], resets, leading, timed=timed)
        key = None if key is None else initial.key_data(key)
        measured = arguments.check_measured(self._graph, fed.measured, leading, params.dtype)
        return _go(self, params, state, Forced(inputs, measured), resets, key, bool(train), timed)

    def _repr_png_(self) -> bytes:
        """A notebook shows the diagram."""
        from rtlr.plots.diagram import plot_network

        return plot_network(self)._repr_png_()  # type: ignore[attr-defined]

    def __repr__(self) -> str:
        graph = self._graph
        width = max(map(len, graph.names))
        lines = [
            f"Network of {count_numbers(graph.params.replace(statistics={})):,} parameters "
            f"and {graph.state.size:,} state values"
        ]
        for name, layer in self._layers.items():
            links = graph.nodes[name].links if name in graph.nodes else ()
            reads = ", ".join(map(_describe_link, links))
            lines.append(f"  {name:<{width}}  {describe(layer)}" + (f" <- {reads}" * bool(links)))
        return "\n".join(lines)


def _describe_link(link: wiring.Link) -> str:
    times = ", ".join(f"t-{delay}" if delay else "t" for delay in link.delays)
    return f"{link.source}[{times}]" + (f" ({', '.join(link.notes)})" if link.notes else "")


@partial(jax.jit, static_argnames=("train", "timed"))
def _go(
    net: Network,
    params: Params,
    state: NetworkState,
    inputs: Forced,
    resets: Array | None,
    key: Array | None,
    train: bool,
    timed: bool,
) -> tuple[NetworkState, Array]:
    graph = net._graph
    arguments.check_params(graph, params)
    arguments.check_state(graph, params, state)
    start = state if key is None or not graph.dropped else state.replace(key=key)

    def step(state: NetworkState, data: tuple[Forced, Array | None]) -> tuple[NetworkState, Array]:
        return advance(graph, params, state, *data, train)[:2]

    if timed:
        end, ys = lax.scan(
            step, start, arguments.swap_time_and_batch((inputs, resets), state.batch_size)
        )
        ys = arguments.swap_time_and_batch(ys, state.batch_size)
    else:
        end, ys = step(start, (inputs, resets))
    # A state keeps its structure, so that a caller's own scan can carry it.
    return (end.replace(key=None) if state.key is None else end), ys
