"""Small tools for pytrees and for jit's static arguments."""

import dataclasses
import itertools
import math
from collections.abc import Mapping
from typing import Any, Self, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PyTree

Shape = tuple[int, ...]
T = TypeVar("T")


@dataclass_transform(frozen_default=True)
class Struct:
    """Subclasses are frozen dataclasses and pytrees."""

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]


class Packing:
    """Lays the leaves of a pytree side by side on one last axis, behind any leading axes.

    Compiled loops pay for every array they carry, so small arrays travel packed.
    """

    def __init__(self, template: PyTree) -> None:
        self._structure: Any
        leaves, self._structure = jax.tree.flatten(template)
        self._shapes = [tuple(leaf.shape) for leaf in leaves]
        self._sizes = [math.prod(shape) for shape in self._shapes]
        self.size = sum(self._sizes)

    def pack(self, tree: PyTree, leading: Shape, dtype: Any) -> Array:
        leaves = self._structure.flatten_up_to(tree)
        flat = [
            jnp.asarray(leaf, dtype).reshape(*leading, size)
            for leaf, size in zip(leaves, self._sizes, strict=True)
        ]
        return jnp.concatenate(flat, axis=-1) if flat else jnp.zeros((*leading, 0), dtype)

    def unpack(self, packed: Array) -> PyTree:
        pieces = jnp.split(packed, list(itertools.accumulate(self._sizes[:-1])), axis=-1)
        return self._structure.unflatten(
            piece.reshape(*packed.shape[:-1], *shape)
            for piece, shape in zip(pieces, self._shapes, strict=False)
        )


def shaped(*shape: int) -> jax.ShapeDtypeStruct:
    """A leaf that stands for an array of this shape."""
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def zeros_like(tree: T, dtype: Any, leading: Shape = ()) -> T:
    return jax.tree.map(lambda leaf: jnp.zeros((*leading, *leaf.shape), dtype), tree)


def add(first: T, second: T) -> T:
    return jax.tree.map(jnp.add, first, second)


def select(condition: ArrayLike, chosen: T, otherwise: T) -> T:
    """`where` over pytrees. The condition's axes are the leaves' leading axes."""
    if isinstance(condition, bool):
        return chosen if condition else otherwise

    def where(a: Array, b: Array) -> Array:
        extra = (1,) * (jnp.ndim(a) - jnp.ndim(condition))
        return jnp.where(jnp.reshape(condition, jnp.shape(condition) + extra), a, b)

    return jax.tree.map(where, chosen, otherwise)


def count_numbers(tree: PyTree) -> int:
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(tree))


def fingerprint(value: Any) -> Any:
    """A key under which equal settings share compiled code, whatever a user put in them."""
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype.str, value.tobytes()
    if isinstance(value, Mapping):
        return tuple((key, fingerprint(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return type(value), *map(fingerprint, value)
    if dataclasses.is_dataclass(value) and hasattr(value, "__dict__"):
        return type(value), fingerprint(vars(value))
    try:
        hash(value)
    except TypeError:
        return _Identity(value)
    return type(value), value


class _Identity:
    """Holds its value, so that the value's id cannot pass to another object."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


class Static:
    """Base of the objects that pass through jit as settings: equal settings compile once."""

    def _identify_by(self, *settings: Any) -> None:
        self._key = fingerprint(settings)
        self._hash = hash(self._key)

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_static(cls)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, type(self)) and self._key == other._key)
