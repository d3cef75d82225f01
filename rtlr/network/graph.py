"""What follows from the wiring: the layout of the state, and what can reach what."""

import math
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import jax

from rtlr.network.connection import Connection
from rtlr.network.layers.input import Input
from rtlr.network.params import Params
from rtlr.network.wiring import Link, Node, wire
from rtlr.trees import Packing, Shape, count_numbers, shaped

Probe = tuple[str, ...]
"""Names a value whose error is kept: (layer,) for a net value, (source, layer) for a product."""


class Graph:
    """The static facts about a network that its forward step and the methods work from."""

    def __init__(self, layers: Mapping[str, Any], connections: tuple[Connection, ...]) -> None:
        self.names = list(layers)
        self.input, self.output = self.names[0], self.names[-1]
        self.input_layer: Input = layers[self.input]
        self.nodes = wire(layers, connections)
        self.links = {link.pair: link for node in self.nodes.values() for link in node.links}
        self.shapes: dict[str, Shape] = {self.input: self.input_layer.shape}
        self.shapes |= {name: node.shape for name, node in self.nodes.items()}

        # For each layer in turn, the state holds its past outputs, newest first, then its memory.
        pieces = [self._state_of(name) for name in self.names]
        self.state = Packing(pieces)
        self.rows: dict[str, slice] = {}
        start = 0
        for name, piece in zip(self.names, pieces, strict=True):
            self.rows[name] = slice(start, start := start + count_numbers(piece))

    def _state_of(self, name: str) -> tuple[list[Any], Any]:
        node = self.nodes.get(name)
        return [shaped(*self.shapes[name])] * self.depth(name), node.memory if node else None

    def depth(self, name: str) -> int:
        """How many of a layer's past outputs the state holds."""
        delays = [max(link.delays) for link in self.links.values() if link.source == name]
        return max([int(name in self.nodes and self.nodes[name].reads_previous), *delays])

    def newest_rows(self, name: str) -> range:
        """Where the state holds the layer's last output, if its depth is not 0."""
        return range(self.rows[name].start, self.rows[name].start + self.size(name))

    def has_local_memory(self, name: str) -> bool:
        """Whether its state still matters with the backward paths between units cut."""
        node, links = self.nodes[name], [k for k in self.links.values() if k.source == name]
        is_read = any(link.delays != (0,) and not link.crosses_units_backward for link in links)
        return is_read or node.reads_previous or bool(count_numbers(node.memory))

    def state_size(self, names: Iterable[str]) -> int:
        return sum(self.rows[name].stop - self.rows[name].start for name in names)

    def size(self, name: str) -> int:
        return math.prod(self.shapes[name])

    @cached_property
    def params(self) -> Params:
        """The shapes of the parameters."""
        nodes = self.nodes.values()
        return Params(
            {k: shaped(*v.weight_shape) for k, v in self.links.items() if v.weight_shape},  # type: ignore[misc]
            {node.name: shaped(node.net_shape[-1]) for node in nodes if node.layer.bias},  # type: ignore[misc]
            {node.name: node.params for node in nodes},
            {node.name: node.statistics for node in nodes if node.statistics is not None},
        )

    @cached_property
    def probes(self) -> dict[Probe, Shape]:
        return {
            probe: node.net_shape
            for name, node in self.nodes.items()
            for probe in [(name,), *((source, name) for source in sorted(node.apart))]
        }

    def probe_of(self, link: Link) -> Probe:
        source, target = link.pair
        return link.pair if source in self.nodes[target].apart else (target,)

    def downstream(self, names: Iterable[str]) -> set[str]:
        """These layers, and all that they feed at any remove and any delay."""
        reached = set(names)
        while more := {target for source, target in self.links if source in reached} - reached:
            reached |= more
        return reached

    def state_reached_by(self, name: str) -> tuple[str, ...]:
        """The layers whose state depends on the parameters of this one."""
        reached = self.downstream([name])
        return tuple(n for n in self.names if n in reached and self.state_size([n]))

    @cached_property
    def learned(self) -> set[str]:
        """The layers whose outputs depend on a trainable parameter. Errors stop at the rest."""
        return self.downstream(name for name, node in self.nodes.items() if _trainable(node))

    @cached_property
    def pull_back_reads_input(self) -> bool:
        return any(
            link.source == self.input and link.trainable and link.connection.kind == "elementwise"
            for link in self.links.values()
        )

    def is_diagonal(self, name: str) -> bool:
        """Whether a parameter of unit j of this layer reaches the state of that unit alone."""
        node = self.nodes[name]
        fed = {target for source, target in self.links if source == name != target}
        return (
            node.is_by_unit
            and self.state_reached_by(name) == (name,)
            and name not in self.downstream(fed)
            and all(link.connection.kind != "full" for link in node.links if link.recurrent)
        )

    @cached_property
    def coupling(self) -> list[str]:
        """The layers through which one stream's error reaches another stream."""
        return [name for name, node in self.nodes.items() if node.layer.couples_streams]

    @cached_property
    def state_is_coupled(self) -> bool:
        return any(self.state_reached_by(name) for name in self.coupling)

    @cached_property
    def dropped(self) -> list[Link]:
        return [link for link in self.links.values() if link.dropout]


def _trainable(node: Node) -> bool:
    owns = not node.layer.frozen and bool(node.layer.bias or jax.tree.leaves(node.params))
    return owns or any(link.trainable for link in node.links)
