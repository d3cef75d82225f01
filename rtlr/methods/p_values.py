"""The matrix P = d(state)/d(parameters), stored only where the graph lets it be nonzero.

P has one array for each block of parameters that can reach the state, with a row for each
state value that it reaches. A readout has none, and a stack is block triangular.
"""

import math
from abc import ABC, abstractmethod
from functools import lru_cache
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from rtlr.methods.blocks import Block, MatrixBlock, blocks_of
from rtlr.methods.pull_back import Errors
from rtlr.network.forward import Record, full_precision
from rtlr.network.graph import Graph
from rtlr.trees import Shape, select

_CHUNK = 2**19
"""Numbers in a chunk of P: few enough for the fold's temporaries to stay in cache."""


def _take(array: Array, pieces: list[slice], axis: int) -> Array:
    index = (slice(None),) * (axis % array.ndim)
    return jnp.concatenate([array[(*index, piece)] for piece in pieces], axis)


def _unless_zero(factor: Array, product: Array) -> Array:
    """After a reset the factor is zero, and must clear even p-values that have overflowed."""
    matters = (factor != 0).reshape(len(factor), -1).any(axis=1)
    return select(matters, product, jnp.zeros_like(product))


class Columns(ABC):
    """The columns of P for one block.

    Args:
        reached: the pieces of the state that the block reaches.
        seeds: which of the seeds of a fold give its rows.
    """

    def __init__(self, block: Block, reached: list[slice], seeds: list[slice]) -> None:
        self.block, self.reached, self.seeds = block, reached, seeds
        self.rows = sum(piece.stop - piece.start for piece in seeds)

    @abstractmethod
    def shape(self, streams: int) -> Shape:
        """The shape in which they are stored."""

    @abstractmethod
    def times(self, v: Float[Array, "streams state"], p: Array) -> Float[Array, "streams size"]:
        """v @ P, for each stream."""

    @abstractmethod
    def fold(self, p: Array, records: Record, walked: Errors, coupled: bool = False) -> Array:
        """A @ P + inputs.T @ U, from a walk for each seed.

        Where streams are coupled, `walked` has a second axis, for the stream of the seed.
        """

    def on_rows(self, v: Float[Array, "*leading state"]) -> Float[Array, "*leading reached"]:
        return _take(v, self.reached, -1)

    def jacobian(self, walked: Errors) -> Float[Array, "streams rows *streams reached"]:
        """A."""
        return jnp.swapaxes(self.on_rows(_take(walked.values, self.seeds, 0)), 0, 1)

    def net_errors(self, walked: Errors) -> Float[Array, "rows *streams steps streams where units"]:
        """U."""
        assert isinstance(self.block, MatrixBlock)
        return _take(self.block.errors(walked.probed), self.seeds, 0)

    def _direct(self, walked: Errors) -> Float[Array, "streams rows size"]:
        return jnp.swapaxes(_take(walked.direct[self.block.layer], self.seeds, 0), 0, 1)


class DenseColumns(Columns):
    """Stored as (chunks, streams, rows, columns), with a few of the block's units in each chunk.

    The fold rewrites a chunk at a time, in place, so it needs little memory beside P.
    """

    def __init__(self, block: Block, reached: list[slice], seeds: list[slice]) -> None:
        super().__init__(block, reached, seeds)
        self.units = block.units if isinstance(block, MatrixBlock) else block.size
        self.fan_in = block.size // self.units

    def shape(self, streams: int) -> Shape:
        wanted = math.ceil(streams * self.rows * self.block.size / _CHUNK)
        width = math.ceil(self.units / min(wanted, self.units))
        width = next((w for w in range(width, 2 * width) if self.units % w == 0), width)
        return math.ceil(self.units / width), streams, self.rows, width * self.fan_in

    def times(self, v: Array, p: Array) -> Array:
        v = self.on_rows(v)
        with full_precision():
            product = jnp.einsum("cbs,cbsn->cbn", lax.broadcast(v, p.shape[:1]), p)
        by_unit = jnp.swapaxes(product, 0, 1).reshape(len(v), -1, self.fan_in)[:, : self.units]
        return _unless_zero(v, jnp.swapaxes(by_unit, 1, 2).reshape(len(v), self.block.size))

    def fold(self, p: Array, records: Record, walked: Errors, coupled: bool = False) -> Array:
        a, block, width = self.jacobian(walked), self.block, p.shape[-1] // self.fan_in
        is_matrix = isinstance(block, MatrixBlock)
        if isinstance(block, MatrixBlock):
            inputs, u = block.inputs(records), self.net_errors(walked)
        else:
            u = self._direct(walked)
        u = jnp.pad(u, [(0, 0)] * (u.ndim - 1) + [(0, len(p) * width - self.units)])

        def fold_chunk(chunk: Any, p: Array) -> Array:
            added = lax.dynamic_slice_in_dim(u, chunk * width, width, axis=-1)
            if is_matrix:
                equation = "rctbpu,tbpi->crui" if coupled else "rtbpu,tbpi->brui"
                added = jnp.einsum(equation, added, inputs).reshape(p.shape[1:])
            if coupled:
                carried = jnp.einsum(
                    "crbs,bsn->crn", a, _unless_zero(jnp.moveaxis(a, 2, 0), p[chunk])
                )
            else:
                carried = _unless_zero(a, a @ p[chunk])
            return p.at[chunk].set(carried + added)

        with full_precision():
            return fold_chunk(0, p) if len(p) == 1 else lax.fori_loop(0, len(p), fold_chunk, p)


class DiagonalColumns(Columns):
    """For a layer whose units feed only themselves. They are one chunk, in the block's order.

    Its state is a few vectors of `units` numbers, and parameter c reaches entry `c % units`
    of each. So one row stands for a whole vector, and one seed, of all ones, walks it.
    """

    def __init__(self, block: Block, reached: list[slice], seeds: list[slice], units: int) -> None:
        super().__init__(block, reached, seeds)
        self.units = units

    def shape(self, streams: int) -> Shape:
        return 1, streams, self.rows, self.block.size

    def times(self, v: Array, p: Array) -> Array:
        return self._mix(self.on_rows(v)[:, None], p)[0, :, 0]

    def fold(self, p: Array, records: Record, walked: Errors, coupled: bool = False) -> Array:
        block = self.block
        if not isinstance(block, MatrixBlock):
            return self._mix(self.jacobian(walked), p) + self._direct(walked)[None]
        u = self.net_errors(walked)
        with full_precision():
            added = jnp.einsum("tbpi,rtbpu->briu", block.inputs(records), u)
        return self._mix(self.jacobian(walked), p) + added.reshape(p.shape)

    def _mix(self, a: Float[Array, "streams new_rows reached"], p: Array) -> Array:
        streams, new_rows = a.shape[:2]
        a = a.reshape(streams, new_rows, self.rows, 1, self.units)
        p = p.reshape(streams, 1, self.rows, -1, self.units)
        mixed = sum(
            jnp.where(a[:, :, s] == 0, 0, a[:, :, s] * p[:, :, s]) for s in range(self.rows)
        )
        return jnp.reshape(mixed, (1, streams, new_rows, self.block.size))


class Layout:
    """Which p-values a network has, and the seeds that a fold walks back to update them.

    With `local`, only those of a unit's own state are kept, as the local learning rules do.
    """

    def __init__(self, graph: Graph, local: bool = False) -> None:
        self.graph = graph
        self.blocks = [
            block
            for block in blocks_of(graph)
            if (
                graph.has_local_memory(block.layer)
                if local
                else graph.state_reached_by(block.layer)
            )
        ]
        self._is_diagonal = {
            block: local
            or (graph.is_diagonal(block.layer) and block.is_by_unit and not graph.state_is_coupled)
            for block in self.blocks
        }
        self.diagonal = list(dict.fromkeys(b.layer for b in self.blocks if self._is_diagonal[b]))
        full = [block.layer for block in self.blocks if not self._is_diagonal[block]]
        reached = {name for layer in full for name in graph.state_reached_by(layer)}
        self.dense = [name for name in graph.names if name in reached]
        self.dense_rows = graph.state_size(self.dense)

        seeds, start = {}, 0
        for name in self.dense:
            seeds[name, False] = slice(start, start := start + graph.state_size([name]))
        for name in self.diagonal:
            vectors = graph.state_size([name]) // graph.nodes[name].layer.size
            seeds[name, True] = slice(start, start := start + vectors)
        self._seeds, self.seed_count = seeds, start
        self.columns = [self._columns(block) for block in self.blocks]

    def _columns(self, block: Block) -> Columns:
        graph, diagonal = self.graph, self._is_diagonal[block]
        reached = (block.layer,) if diagonal else graph.state_reached_by(block.layer)
        rows = [graph.rows[name] for name in reached]
        seeds = [self._seeds[name, diagonal] for name in reached]
        if diagonal:
            return DiagonalColumns(block, rows, seeds, graph.nodes[block.layer].layer.size)
        return DenseColumns(block, rows, seeds)

    def seeds(self, dtype: Any) -> Float[Array, "seeds state"]:
        """The identity, on the rows that have p-values."""
        seed_of = np.full((2, self.graph.state.size), -1)
        for (name, diagonal), seeds in self._seeds.items():
            share = self.graph.state_size([name]) // (seeds.stop - seeds.start)
            seed_of[int(diagonal), self.graph.rows[name]] = np.arange(
                seeds.start, seeds.stop
            ).repeat(share)
        numbers = jnp.arange(self.seed_count)[:, None]
        return ((numbers == seed_of[:1]) | (numbers == seed_of[1:])).astype(dtype)


@lru_cache(maxsize=64)
def layout_of(graph: Graph, local: bool = False) -> Layout:
    return Layout(graph, local)
