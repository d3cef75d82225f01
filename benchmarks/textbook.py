"""The baselines: RTRL and BPTT as one would write them by hand in JAX."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree

INPUTS, OUTPUTS, RATE = 4, 2, 1e-3


def tanh_cell(cell: Any, state: jax.Array, x: jax.Array) -> jax.Array:
    w_x, w_h, bias = cell
    return jnp.tanh(x @ w_x + state @ w_h + bias)


def lstm_cell(cell: Any, state: jax.Array, x: jax.Array) -> jax.Array:
    w_x, w_h, bias = cell
    h, c = jnp.split(state, 2)
    i, f, g, o = jnp.split(x @ w_x + h @ w_h + bias, 4)
    c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
    return jnp.concatenate([jax.nn.sigmoid(o) * jnp.tanh(c), c])


def split(params: Any) -> tuple[Any, Any]:
    """The cell's and the readout's weights of an x -> h -> y network."""
    weights, biases = params.weights, params.biases
    return (weights["x", "h"], weights["h", "h"], biases["h"]), (weights["h", "y"], biases["y"])


def textbook_rtrl(kind: str, params: Any, streams: int | None = None) -> tuple[Any, Any]:
    """A scan of jacrev and D @ P + M, with SGD at every step, and its first carry."""
    cell, readout = split(params)
    flat, unravel = ravel_pytree(cell)
    units = len(cell[1])
    size, advance = (2 * units, lstm_cell) if kind == "lstm" else (units, tanh_cell)

    def next_state(flat: jax.Array, state: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        state = advance(unravel(flat), state, x)
        return state, state

    def loss(readout: Any, state: jax.Array, target: jax.Array) -> jax.Array:
        return jnp.mean((state[:units] @ readout[0] + readout[1] - target) ** 2)

    def one_stream(weights: Any, state: Any, p: Any, x: Any, target: Any) -> Any:
        (m, d), state = jax.jacrev(next_state, (0, 1), has_aux=True)(weights[0], state, x)
        p = d @ p + m
        value, (d_readout, d_state) = jax.value_and_grad(loss, (0, 1))(weights[1], state, target)
        return state, p, (value, (d_state @ p, d_readout))

    def step(carry: Any, data: Any) -> tuple[Any, jax.Array]:
        if streams is None:
            state, p, (value, grads) = one_stream(*carry, *data)
        else:
            state, p, each = jax.vmap(one_stream, (None, 0, 0, 0, 0))(*carry, *data)
            value, grads = jax.tree.map(lambda leaf: leaf.mean(axis=0), each)
        return (jax.tree.map(lambda w, g: w - RATE * g, carry[0], grads), state, p), value

    def run(carry: Any, xs: jax.Array, ys: jax.Array) -> Any:
        data = (xs, ys) if streams is None else (xs.swapaxes(0, 1), ys.swapaxes(0, 1))
        with jax.default_matmul_precision(None if jax.default_backend() == "cpu" else "highest"):
            return lax.scan(step, carry, data)

    rows = (size,) if streams is None else (streams, size)
    return run, ((flat, readout), jnp.zeros(rows), jnp.zeros((*rows, len(flat))))


@jax.jit
@jax.value_and_grad
def scan_gradient(weights: Any, xs: jax.Array, ys: jax.Array) -> jax.Array:
    """jax.grad over a hand-written scan, for (batch, time, features)."""
    (w_x, w_h, bias), (w_y, bias_y) = weights

    def step(h: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        h = jnp.tanh(x @ w_x + h @ w_h + bias)
        return h, h @ w_y + bias_y

    _, outputs = lax.scan(step, jnp.zeros((len(xs), len(w_h))), jnp.swapaxes(xs, 0, 1))
    return jnp.mean((jnp.swapaxes(outputs, 0, 1) - ys) ** 2)
