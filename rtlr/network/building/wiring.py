"""Checks a list of layers and connections, and works out every shape."""

import math
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from rtlr._util.checks import unknown
from rtlr._util.trees import Shape
from rtlr.network.building.node import Link, Node, traced_node
from rtlr.network.connection import Connection, Pair
from rtlr.network.layers.base import Layer
from rtlr.network.layers.input import Input

Layers = Mapping[str, Input | Layer]


def check_layers(layers: object) -> None:
    if not isinstance(layers, Mapping) or len(layers) < 2:
        raise ValueError(f"layers: expected a dict of an Input and more layers, got {layers!r}")
    for position, (name, layer) in enumerate(layers.items()):
        if not isinstance(name, str):
            raise ValueError(f"layers: expected names that are strings, got {name!r}")
        if position == 0 and not isinstance(layer, Input):
            raise ValueError(f"layer {name!r}: expected the first to be an Input, got {layer!r}")
        if not isinstance(layer, Input | Layer):
            raise ValueError(f"layer {name!r}: expected a layer such as Dense, got {layer!r}")
    if all(isinstance(layer, Input) for layer in layers.values()):
        raise ValueError("layers: expected a layer such as Dense after the inputs, got none")


def in_order(layers: Layers) -> list[str]:
    """The order of evaluation. The data is there before any layer runs."""
    return sorted(layers, key=lambda name: not isinstance(layers[name], Input))


def check_outputs(layers: Layers, given: str | Iterable[str] | None) -> tuple[str, ...] | None:
    if given is None:
        return None
    outputs = (
        (given,) if isinstance(given, str) or not isinstance(given, Iterable) else tuple(given)
    )
    for name in outputs:
        if not isinstance(name, str) or not isinstance(layers.get(name), Layer):
            known = [name for name, layer in layers.items() if isinstance(layer, Layer)]
            raise ValueError(f"outputs: {unknown('layer', name, known)}")
    if not outputs or len(set(outputs)) < len(outputs):
        raise ValueError(f"outputs: expected one or more layers, all different, got {given!r}")
    return outputs


def as_connection(item: object) -> Connection:
    if isinstance(item, tuple | list) and len(item) == 2:
        return Connection(*item)
    if not isinstance(item, Connection):
        raise ValueError(f"connections: expected (source, target) or a Connection, got {item!r}")
    return item


def check_connections(layers: Layers, given: Iterable[Connection]) -> tuple[Connection, ...]:
    """The connections in the order of evaluation, so that the order given changes nothing."""
    connections: dict[Pair, Connection] = {}
    names = in_order(layers)
    for connection in given:
        pair = connection.pair
        for name in pair:
            if name not in names:
                raise ValueError(f"connection {pair}: {unknown('layer', name, names)}")
        if isinstance(layers[connection.target], Input):
            raise ValueError(
                f"connection {pair}: the input {connection.target!r} cannot be a target"
            )
        if pair in connections:
            raise ValueError(
                f"connection {pair} is given twice. To read several steps, give it once with "
                "delays=(...)."
            )
        connections[pair] = connection
    fed = {target for source, target in connections if source != target}
    for name in names:
        if name not in fed and not isinstance(layers[name], Input):
            raise ValueError(
                f"layer {name!r}: nothing feeds it. Expected a connection from another layer."
            )
    order = sorted(connections, key=lambda pair: (names.index(pair[1]), names.index(pair[0])))
    return tuple(connections[pair] for pair in order)


def wire(layers: Layers, connections: tuple[Connection, ...]) -> dict[str, Node]:
    """A node for every layer but the inputs."""
    names = in_order(layers)
    shapes = {name: layer.shape for name, layer in layers.items() if isinstance(layer, Input)}
    computed = {name: layer for name, layer in layers.items() if isinstance(layer, Layer)}
    net_shapes = {}
    for name, layer in computed.items():
        earlier = {
            c.source: shapes[c.source]
            for c in connections
            if c.target == name and c.source in shapes and c.kind == "full"
        }
        try:
            net_shapes[name], shapes[name] = layer.shapes(earlier)
        except ValueError as error:
            raise ValueError(f"layer {name!r}: {error}") from None
    nodes = {}
    for name, layer in computed.items():
        links = tuple(
            _link(c, layer, shapes, net_shapes[name], names)
            for c in connections
            if c.target == name
        )
        nodes[name] = traced_node(name, layer, links, net_shapes[name], shapes[name])
    return nodes


def delays_of(connection: Connection, names: list[str]) -> tuple[int, ...]:
    """A connection's delays. By default, 0 from an earlier layer and 1 from any other."""
    usual = int(names.index(connection.source) >= names.index(connection.target))
    return tuple(np.atleast_1d(connection.delays or usual).tolist())


def _link(
    connection: Connection, layer: Layer, shapes: dict[str, Shape], net: Shape, names: list[str]
) -> Link:
    source, target = connection.pair
    backward = names.index(source) >= names.index(target)
    delays = delays_of(connection, names)
    try:
        if backward and 0 in delays:
            raise ValueError(
                f"delay 0 makes a loop with no delay, as {source!r} is not evaluated before "
                f"{target!r}. Expected delays of 1 or more, got {delays}."
            )
        weight_shape = _weight_shape(connection, layer, shapes[source], net, len(delays))
        if connection.mask is not None and connection.mask.shape != weight_shape:
            raise ValueError(
                f"expected a mask of shape {weight_shape}, got {connection.mask.shape}"
            )
    except ValueError as error:
        raise ValueError(f"connection {connection.pair}: {error}") from None
    if connection.density is not None and weight_shape:
        connection = replace(connection, mask=_drawn_mask(connection, weight_shape), density=None)
    return Link(connection, delays, backward, shapes[source], weight_shape)


def _drawn_mask(connection: Connection, shape: Shape) -> np.ndarray:
    # NumPy never changes the draws of a RandomState, so a stored state keeps its network.
    random, size = (
        np.random.RandomState(zlib.crc32(repr(connection.pair).encode())),
        math.prod(shape),
    )
    return random.permutation(size).reshape(shape) < max(round((connection.density or 1) * size), 1)


def _weight_shape(
    connection: Connection, layer: Layer, source: Shape, net: Shape, taps: int
) -> Shape | None:
    if connection.kind == "full":
        return layer.weight_shape(source, net, taps, connection.source == connection.target)
    if connection.kind == "identity":
        if source != net and (math.prod(source),) != net:
            raise ValueError(
                f"an identity connection needs an output of shape {net} from "
                f"{connection.source!r}, like the net value of {connection.target!r}, got {source}"
            )
        return None
    expected = (net[-1] // layer.gates,)
    if len(net) > 1 or source != expected:
        raise ValueError(
            f"an elementwise connection needs flat layers of one size, but {connection.target!r} "
            f"has shape {net[:-1] + expected} and {connection.source!r} has shape {source}"
        )
    return (taps * net[0],)
