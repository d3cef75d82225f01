"""What a layer is: shapes and a forward step."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import TYPE_CHECKING, Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from rtlr._util.checks import check_count
from rtlr._util.trees import Shape

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

STREAMS = "streams"
"""The name of the mapped axis over streams, for a layer that couples them."""


@dataclass(frozen=True)
class Now:
    """What a layer sees at one step of one stream.

    Attributes:
        net: the net value, which is the sum of `products` and the bias.
        products: each incoming connection's product, by source layer.
        previous: the layer's own output at the step before.
        memory: what its last step kept.
        params: its own parameters.
        train: whether the network runs in training mode.
        key: a random key, new for each step, stream and layer, and the same for its gradient. It
            comes from the caller's `key`, which training needs. Evaluation without one has seed 0.

    What a layer does not read costs nothing: `previous` joins the state, a product gets an error
    of its own, and a key is drawn, only if the step uses it.
    """

    net: Array
    products: Mapping[str, Array]
    previous: Array
    memory: PyTree
    params: PyTree
    train: bool
    name: str
    statistics: PyTree
    is_padding: Array
    key: PRNGKeyArray = None  # type: ignore[assignment]

    @property
    def recurrent(self) -> Array:
        """The product of the layer's connection to itself, or zeros without one."""
        return self.products.get(self.name, jnp.zeros_like(self.net))


@dataclass(frozen=True, eq=False)
class Layer(ABC):
    """Base of all layers. Subclass it as a frozen dataclass with a `size` and a `step`.

    Every method gets its derivatives from `step` by autodiff.

    Args:
        bias: whether a bias is added to the net value.
        frozen: whether learning leaves the bias and the layer's own parameters alone.
        learn_initial_state: learn the memory and the past outputs that a sequence starts from.
            They are `params.initial[name]`.
    """

    _: KW_ONLY
    bias: bool = True
    frozen: bool = False
    learn_initial_state: bool = False

    gates: ClassVar[int] = 1
    """The net value is this many blocks of `size` numbers."""

    couples_streams: ClassVar[bool] = False
    """Whether, in training, one stream's output depends on the other streams."""

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    @property
    def elementwise(self) -> bool:
        """A claim that its `size` units do not affect one another, which `check_gradients` tests.

        No gradient rests on it: the units are found from the step's derivative.
        """
        return False

    @abstractmethod
    def step(self, now: Now) -> tuple[Array, PyTree]:
        """The output, and the memory to keep for the next step (`None` for none)."""

    def init_params(self, key: PRNGKeyArray) -> PyTree:
        """The layer's own parameters: any pytree of float arrays."""
        return {}

    def init_memory(self) -> PyTree:
        """The memory that a sequence starts from: any pytree.

        Its integers and booleans stay exact and have no gradient. What is no number is constant.
        """
        return None

    def init_bias(self, units: int) -> Array:
        return jnp.zeros(units)

    def init_statistics(self) -> PyTree:
        """Running statistics, which learning updates but the optimizer does not."""
        return None

    def update_statistics(self, now: Now, statistics: PyTree) -> PyTree:
        return statistics

    def shapes(self, sources: Mapping[str, Shape]) -> tuple[Shape, Shape]:
        """The shapes of the net value and the output, given those of the earlier sources."""
        *positions, units = as_shape(f"{type(self).__name__} size", self.size)
        return (*positions, self.gates * units), (*positions, units)

    def weight_shape(self, source: Shape, net: Shape, taps: int, recurrent: bool) -> Shape:
        """The shape of a full connection's weight. Raises ValueError if it cannot be made."""
        if len(net) > 1:
            raise ValueError(f'a net value of shape {net} needs a connection of kind "identity"')
        return taps * math.prod(source), net[0]

    def patches(self, source: Array, recurrent: bool) -> Array:
        """From (count, taps, *source shape) to the (count, positions, rows) that meet a weight."""
        return source.reshape(len(source), 1, math.prod(source.shape[1:]))


def as_shape(name: str, size: int | Sequence[int]) -> Shape:
    shape: tuple[Any, ...] = tuple(size) if isinstance(size, list | tuple) and size else (size,)
    for length in shape:
        check_count(name, length)
    return tuple(int(length) for length in shape)


def describe(layer: "DataclassInstance") -> str:
    """The call that makes a layer, without the arguments left at their defaults."""
    if "__dataclass_fields__" not in vars(type(layer)):
        return f"{type(layer).__name__}(...)"
    arguments = []
    for field in sorted(fields(layer), key=lambda field: field.kw_only is True):
        value: Any = getattr(layer, field.name)
        default: Any = field.default
        if field.repr and not np.array_equal(value, default):
            text = getattr(value, "__name__", None) or repr(value)
            text = f"<array of {value.shape}>" if isinstance(value, np.ndarray) else text
            positional = field.name in ("size", "channels")
            arguments.append(text if positional else f"{field.name}={text}")
    return f"{type(layer).__name__}({', '.join(arguments)})"
