"""A network's parameters and its state."""

from dataclasses import field
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from rtlr.network.connection import Pair
from rtlr.trees import Struct


class Params(Struct):
    """A network's parameters. Gradients and sensitivities have the same form.

    Attributes:
        weights: by (input layer, layer).
        biases: by layer.
        layers: each layer's own parameters.
        statistics: running statistics, for the layers that keep them.
    """

    weights: dict[Pair, Array]
    biases: dict[str, Array]
    layers: dict[str, PyTree] = field(default_factory=dict)
    statistics: dict[str, PyTree] = field(default_factory=dict)

    @property
    def dtype(self) -> Any:
        leaves = jax.tree.leaves(self)
        return jax.dtypes.canonicalize_dtype(leaves[0].dtype) if leaves else jnp.dtype("float32")


class NetworkState(Struct):
    """All that a network's next step reads.

    Attributes:
        values: the delayed outputs and the memories of all layers, as one vector a stream.
        masks: the dropout masks that are held for a sequence, negative until drawn.
        key: the data of the random key for the next masks.
        statistics: the running statistics, as training has updated them so far.
    """

    values: Float[Array, "*batch state"]
    masks: dict[Pair, Array]
    key: Array | None
    statistics: dict[str, PyTree]

    @property
    def batch_size(self) -> int | None:
        return self.values.shape[0] if self.values.ndim > 1 else None
