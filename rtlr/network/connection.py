"""Connections between layers."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import jax
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from rtlr._util.checks import check_between, check_choice, check_count

Pair = tuple[str, str]
Initializer = Callable[..., Array]


@dataclass(frozen=True)
class Dropout:
    """Drops what a connection reads, in training, and scales the rest by `1 / (1 - rate)`.

    Args:
        rate: the share that is dropped.
        hold: keep one mask for a whole sequence, instead of drawing one at each step.
        shared: use one mask for the whole batch, instead of one for each stream.
    """

    rate: float
    _: KW_ONLY
    hold: bool = False
    shared: bool = False

    def __post_init__(self) -> None:
        check_between("dropout rate", self.rate, 0, 1, "[)")


@dataclass(frozen=True, eq=False)
class Connection:
    """Feeds the output of `source` to the net value of `target`.

    Args:
        delays: how many steps back to read, one block of weight rows for each. The default
            is 0 from an earlier layer, and 1 from the layer itself or a later one.
        kind: "full" (a matrix, or a kernel into a convolution), "elementwise" (unit j feeds
            only unit j) or "identity" (no weight).
        init: `init(key, shape, dtype)`, such as any of `jax.nn.initializers`.
        frozen: whether learning leaves the weight alone.
        mask: booleans in the weight's shape. Where false, the weight is and stays zero.
        density: in the place of a mask, the share of the weights that it keeps. Which they are is
            drawn from the names of the two layers, so it is the same for every seed.
        dropout: a rate, or a `Dropout`.
    """

    source: str
    target: str
    delays: Sequence[int] | int | None = None
    _: KW_ONLY
    kind: Literal["full", "elementwise", "identity"] = "full"
    init: Initializer | None = None
    frozen: bool = False
    mask: Any = None
    density: float | None = None
    dropout: Dropout | float | None = None

    def __post_init__(self) -> None:
        name = f"connection {self.pair}"
        check_choice(f"kind of {name}:", self.kind, ("full", "elementwise", "identity"))
        if self.init is not None and not callable(self.init):
            raise ValueError(f"{name}: expected init(key, shape, dtype), got {self.init!r}")
        if self.kind == "identity" and not (self.init is None and self.mask is None):
            raise ValueError(f"{name}: an identity connection has no weight to init or mask")
        if self.density is not None:
            check_between(f"density of {name}", self.density, 0, 1, "(]")
            if self.kind == "identity" or self.mask is not None:
                raise ValueError(f"{name}: a density expects a weight that has no mask")
        if self.delays is not None:
            object.__setattr__(self, "delays", _as_delays(name, self.delays))
        if self.mask is not None:
            if not np.isin(self.mask, (0, 1)).all():
                raise ValueError(f"{name}: expected a mask of booleans, got other values")
            object.__setattr__(self, "mask", np.array(self.mask, bool))
        if self.dropout is not None and not isinstance(self.dropout, Dropout):
            object.__setattr__(self, "dropout", Dropout(self.dropout))

    @property
    def pair(self) -> Pair:
        return self.source, self.target


def sparse_init(sparsity: float = 0.9) -> Initializer:
    """A connection's `init` that starts this share of each unit's weights at 0, but never all.

    The others are uniform within 1 / sqrt(fan in) of 0. All of them learn, unlike under a mask.

    References:
        Elsayed, Vasan and Mahmood (2024), Streaming deep reinforcement learning finally works.
    """
    check_between("sparsity", sparsity, 0, 1, "[)")

    def init(key: Array, shape: tuple[int, ...], dtype: DTypeLike = float) -> Array:
        fan_in, (sizes, places) = math.prod(shape[:-1]), jax.random.split(key)
        zeros, bound = min(math.ceil(sparsity * fan_in), fan_in - 1), fan_in**-0.5
        ranks = jax.random.uniform(places, (fan_in, shape[-1])).argsort(axis=0).reshape(shape)
        return jax.random.uniform(sizes, shape, dtype, -bound, bound) * (ranks >= zeros)

    return init


def _as_delays(name: str, given: Sequence[int] | int) -> tuple[int, ...]:
    delays = list(given) if isinstance(given, Iterable) and np.iterable(given) else [given]
    for delay in delays:
        check_count(f"delays of {name}", delay, minimum=0)
    if not delays or len(set(delays)) < len(delays):
        raise ValueError(f"delays of {name}: expected one or more, all different, got {given!r}")
    return tuple(int(delay) for delay in delays)
