"""The baselines: RTRL and BPTT as one would write them by hand in JAX."""

from collections.abc import Callable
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


def textbook_rtrl(kind: str, params: Any) -> tuple[Callable[..., Any], Any]:
    """A jitted scan of jacrev and D @ P + M, with SGD at every step, and its first carry."""
    cell, readout = split(params)
    flat, unravel = ravel_pytree(cell)
    units = len(cell[1])
    size, advance = (2 * units, lstm_cell) if kind == "lstm" else (units, tanh_cell)

    def next_state(flat: jax.Array, state: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        state = advance(unravel(flat), state, x)
        return state, state

    def loss(readout: Any, state: jax.Array, target: jax.Array) -> jax.Array:
        return jnp.mean((state[:units] @ readout[0] + readout[1] - target) ** 2)

    def step(carry: Any, data: Any) -> tuple[Any, jax.Array]:
        (flat, readout, state, p), (x, target) = carry, data
        (m, d), state = jax.jacrev(next_state, (0, 1), has_aux=True)(flat, state, x)
        p = d @ p + m
        value, (d_readout, d_state) = jax.value_and_grad(loss, (0, 1))(readout, state, target)
        readout = jax.tree.map(lambda w, g: w - RATE * g, readout, d_readout)
        return (flat - RATE * (d_state @ p), readout, state, p), value

    run = jax.jit(lambda carry, xs, ys: lax.scan(step, carry, (xs, ys)))
    return run, (flat, readout, jnp.zeros(size), jnp.zeros((size, len(flat))))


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
