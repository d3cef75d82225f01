"""Activation functions."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array

from rtlr.checks import check_positive, unknown

Activation = str | Callable[[Array], Array]


@dataclass(frozen=True)
class Elliott:
    """Elliott's sigmoid, `alpha*x / (1 + |alpha*x|)`."""

    alpha: float = 1.75

    def __post_init__(self) -> None:
        check_positive("Elliott alpha", self.alpha)

    def __call__(self, x: Array) -> Array:
        return jax.nn.soft_sign(float(self.alpha) * x)


@dataclass(frozen=True)
class ClippedLinear:
    """`clip(alpha*x, -alpha, alpha)`, whose slope is zero where it clips."""

    alpha: float = 1.0

    def __post_init__(self) -> None:
        check_positive("ClippedLinear alpha", self.alpha)

    def __call__(self, x: Array) -> Array:
        # jnp.clip would give half the slope at the corners.
        return float(self.alpha) * jnp.where(jnp.abs(x) >= 1, jnp.sign(x), x)


NAMED: dict[str, Callable[[Array], Array]] = {
    "identity": lambda x: x,
    "tanh": jnp.tanh,
    "relu": jax.nn.relu,
    "sigmoid": jax.nn.sigmoid,
    "softmax": jax.nn.softmax,
}
_ALSO_ELEMENTWISE = (
    jax.nn.elu,
    jax.nn.gelu,
    jax.nn.leaky_relu,
    jax.nn.silu,
    jax.nn.softplus,
    jnp.sin,
)


def resolve(activation: Activation) -> Callable[[Array], Array]:
    if isinstance(activation, type):
        name = activation.__name__
        raise ValueError(f"activation: expected an instance, {name}(), got the class {name}")
    if callable(activation):
        return activation
    if not isinstance(activation, str) or activation not in NAMED:
        raise ValueError(unknown("activation", activation, NAMED) + " Any callable works too.")
    return NAMED[activation]


def is_softmax(activation: Activation) -> bool:
    return resolve(activation) is jax.nn.softmax


def is_elementwise(activation: Activation) -> bool:
    """Whether it is known to keep units apart. A user's callable might mix them."""
    function = resolve(activation)
    known = function in (*NAMED.values(), *_ALSO_ELEMENTWISE) or isinstance(
        function, Elliott | ClippedLinear
    )
    return known and not is_softmax(function)
