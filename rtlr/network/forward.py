"""One step of a network, for a batch of streams. Every method differentiates this code."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from rtlr.network.connection import Pair
from rtlr.network.graph import Graph, Probe
from rtlr.network.layers.base import STREAMS, Now
from rtlr.network.params import NetworkState, Params
from rtlr.network.wiring import Link, Node
from rtlr.precision import full_precision, matmul
from rtlr.trees import Struct, select

PADDING = 2
"""A reset of this value also says that the step only fills up a short sequence."""


class Record(Struct):
    """What a step leaves behind: with the weights, it is all that its pull-back needs.

    Attributes:
        values: the state before the step.
        reset: whether the step began a sequence.
        masks: the scaled dropout masks.
        probed: the net values, and the products that a layer reads apart.
        sources: what each trainable full connection read.
        x: the input, if the gradient of an elementwise weight needs it.
        measured: where a measured output took the output's place, if the state holds it.
    """

    values: Float[Array, "streams state"]
    reset: Array
    masks: dict[Pair, Array]
    probed: dict[Probe, Array]
    sources: dict[Pair, Array]
    x: Array | None
    measured: Array | None


class Forced(NamedTuple):
    """An input, with the measured outputs that are fed back: (values, where they are present)."""

    x: Any
    measured: Any


class Given(NamedTuple):
    """All that a step takes beside the parameters and the state, with the streams first."""

    x: Array
    reset: Int[Array, " streams"]
    masks: dict[Pair, Array]
    measured: Any


OnRead = Callable[[Link, int, Array], Array]
"""Sees, and may change, what a connection reads at a delay."""


class Evaluation(NamedTuple):
    values: Float[Array, "streams state"]
    outputs: dict[str, Array]
    record: Record
    views: dict[str, dict[str, Any]]
    """What each layer saw, for all streams."""


def advance(
    graph: Graph, params: Params, state: NetworkState, x: Any, reset: Any, train: bool = True
) -> tuple[NetworkState, Array, Record]:
    """Takes a step. `state`, `x` and the output have a batch axis or not; the record always has."""
    batched = state.batch_size is not None
    fed = x if isinstance(x, Forced) else Forced(x, None)
    values, held, (x, measured) = jax.tree.map(
        lambda leaf: leaf if batched else leaf[None], (state.values, state.masks, fed)
    )
    reset = jnp.broadcast_to(jnp.asarray(0 if reset is None else reset, jnp.int8), (len(values),))
    masks: dict[Pair, Array] = {}
    key, statistics = state.key, state.statistics
    if train:
        _check_can_train(graph, state)
        key, masks = _draw_masks(graph, key, held, reset, values.dtype)
        held = {pair: masks[pair] for pair in held}
    given = Given(_encode(graph, x, values.dtype), reset, masks, measured)
    now = evaluate(graph, params, values, given, train)
    if train:
        statistics = {
            name: _updated_statistics(graph.nodes[name], params, now.views[name], running)
            for name, running in statistics.items()
        }
    values, held, y = jax.tree.map(
        lambda leaf: leaf if batched else leaf[0], (now.values, held, now.outputs[graph.output])
    )
    return NetworkState(values, held, key, statistics), y, now.record


def evaluate(
    graph: Graph,
    params: Params,
    values: Float[Array, "streams state"],
    given: Given,
    train: bool,
    replay: dict[Probe, Array] | None = None,
    on_read: OnRead | None = None,
) -> Evaluation:
    """The layers in order.

    With `replay`, the probed values are taken from it instead of being computed. Its
    cotangents are then the errors, and the products themselves are never formed.
    A layer's own parameters and an elementwise weight may have a leading axis of streams.
    """
    (x, reset, masks, measured), streams, dtype = given, len(values), values.dtype
    cleared = select(reset != 0, jnp.zeros_like(values), values)
    pieces = dict(zip(graph.names, graph.state.unpack(cleared), strict=True))
    outputs = {graph.input: x}
    memories: dict[str, PyTree] = {graph.input: None}
    probed, sources, views = {}, {}, {}

    def read(link: Link) -> Array:
        past, _ = pieces[link.source]
        taps = [past[delay - 1] if delay else outputs[link.source] for delay in link.delays]
        if on_read is not None:
            taps = [on_read(link, *tap) for tap in zip(link.delays, taps, strict=True)]
        source = jnp.stack(taps, axis=1)
        if link.pair in masks:
            source = source * masks[link.pair]
        if link.trainable and link.connection.kind == "full":
            sources[link.pair] = source
        return source

    def probe(name: Probe, value: Array) -> Array:
        probed[name] = value if replay is None else _replayed(value, replay[name])
        return probed[name]

    with full_precision():
        for name, node in graph.nodes.items():
            products = {
                link.source: _product(node, link, read(link), params.weights.get(link.pair))
                if link.pair in params.weights or link.weight_shape is None
                else jnp.zeros((streams, *node.net_shape), dtype)
                for link in node.links
            }
            shared = [value for source, value in products.items() if source not in node.apart]
            products |= {source: probe((source, name), products[source]) for source in node.apart}
            bias = _held_if(node.layer.frozen, params.biases.get(name, jnp.zeros((), dtype)))
            net = probe((name,), sum(shared, jnp.broadcast_to(bias, (streams, *node.net_shape))))
            past, memory = pieces[name]
            views[name] = {
                "net": sum((products[source] for source in sorted(node.apart)), net),
                "products": products,
                "previous": past[0] if past else jnp.zeros((streams, *node.shape), dtype),
                "memory": memory,
                "is_padding": reset == PADDING,
            }
            result = _over_streams(node.layer.step, node, params, views[name], train)
            outputs[name], memories[name] = jax.tree.map(lambda leaf: leaf.astype(dtype), result)

    y = outputs[graph.output]
    instead, is_measured = measured or (y, jnp.zeros(y.shape, bool))
    fed_back = outputs | {graph.output: jnp.where(is_measured, instead, y) if measured else y}
    shifted = [([fed_back[name], *pieces[name][0]][:-1], memories[name]) for name in graph.names]
    record = Record(
        values,
        reset,
        masks,
        probed,
        sources,
        x if graph.pull_back_reads_input else None,
        is_measured if graph.depth(graph.output) else None,
    )
    return Evaluation(graph.state.pack(shifted, (streams,), dtype), outputs, record, views)


def _encode(graph: Graph, x: Array, dtype: Any) -> Array:
    if graph.input_layer.class_ids:
        return jax.nn.one_hot(x, graph.size(graph.input), dtype=dtype)
    return x.astype(dtype)


def _product(node: Node, link: Link, source: Array, weight: Any) -> Array:
    streams, taps = source.shape[:2]
    if link.connection.kind == "identity":
        return source.sum(axis=1).reshape(streams, *node.net_shape)
    weight = _held_if(link.connection.frozen, weight)
    if link.connection.mask is not None:
        weight = jnp.where(jnp.broadcast_to(link.connection.mask, weight.shape), weight, 0)
    if link.connection.kind == "elementwise":
        gated = weight.reshape(-1, taps, node.layer.gates, source.shape[-1]) * source[:, :, None]
        return gated.sum(axis=1).reshape(streams, *node.net_shape)
    patches = node.layer.patches(source, link.recurrent)
    matrix = weight.reshape(-1, node.net_shape[-1])
    rows = patches.reshape(streams * math.prod(node.net_shape[:-1]), len(matrix))
    return matmul(rows, matrix).reshape(streams, *node.net_shape)


def _over_streams(function: Any, node: Node, params: Params, view: Any, train: bool) -> Any:
    own = _held_if(node.layer.frozen, params.layers.get(node.name, node.params))
    statistics = lax.stop_gradient(params.statistics.get(node.name))
    axes = jax.tree.map(lambda a, b: 0 if a.ndim > b.ndim else None, own, node.params)

    def one_stream(view: Any, own: PyTree) -> Any:
        return function(Now(**view, params=own, train=train, name=node.name, statistics=statistics))

    return jax.vmap(one_stream, in_axes=(0, axes), axis_name=STREAMS)(view, own)


def _updated_statistics(node: Node, params: Params, view: Any, running: PyTree) -> PyTree:
    def update(now: Now) -> PyTree:
        return node.layer.update_statistics(now, running)

    copies = _over_streams(update, node, params, view, train=True)
    return jax.tree.map(lambda leaf: lax.stop_gradient(leaf[0]), copies)


def _held_if(frozen: bool, tree: PyTree) -> PyTree:
    return lax.stop_gradient(tree) if frozen else tree


@jax.custom_jvp
def _replayed(computed: Array, recorded: Array) -> Array:
    """Has the recorded value, and the derivative of their sum."""
    return recorded


_replayed.defjvp(lambda primals, tangents: (primals[1], tangents[0] + tangents[1]))


def _check_can_train(graph: Graph, state: NetworkState) -> None:
    if graph.dropped and state.key is None:
        raise ValueError(
            f"key: connection {graph.dropped[0].pair} has dropout, so training expects a key "
            "such as jax.random.key(0), got None"
        )
    if graph.coupling and (state.batch_size or 1) == 1:
        raise ValueError(
            f"layer {graph.coupling[0]!r} takes statistics over the batch, so training expects "
            "a batch of 2 or more streams, got one. LayerNorm works on a single stream."
        )


def _draw_masks(
    graph: Graph, key: Any, held: dict[Pair, Array], reset: Array, dtype: Any
) -> tuple[Array | None, dict[Pair, Array]]:
    masks = {}
    for link in graph.dropped:
        assert link.dropout is not None
        key, draw = jax.random.split(key)
        keep = 1 - float(link.dropout.rate)
        drawn_for = 1 if link.dropout.shared else len(reset)
        kept = jax.random.uniform(draw, (drawn_for, *link.read_shape), jnp.float32) < keep
        mask = jnp.broadcast_to(kept.astype(dtype) / keep, (len(reset), *link.read_shape))
        if link.dropout.hold:
            undrawn = held[link.pair].reshape(len(reset), -1)[:, 0] < 0
            mask = select((reset != 0) | undrawn, mask, held[link.pair])
        masks[link.pair] = mask
    return key, masks
