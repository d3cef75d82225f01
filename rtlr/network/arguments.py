"""Checks what users hand to a network: parameters, states, inputs and resets.

Shapes are always checked. Values are checked when they are concrete, on the host.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rtlr.network.graph import Graph
from rtlr.network.params import NetworkState, Params
from rtlr.trees import Shape


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def as_array(name: str, value: Any) -> Any:
    """A NumPy array of real numbers, or a JAX array if the value is being traced."""
    if is_traced(value):
        return value
    if value is None or isinstance(value, Params):
        hint = "None. No target is written NaN" if value is None else "Params. Is it out of order?"
        raise ValueError(f"{name}: expected real numbers, got {hint}")
    try:
        array = np.asarray(value)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(value)
    except ValueError:
        raise ValueError(
            f"{name}: expected an array, got sequences of unequal length. Give them one at a time, "
            "or to fit or score."
        ) from None
    if array.dtype.kind not in "biuf" and not jnp.issubdtype(array.dtype, jnp.floating):
        raise ValueError(f"{name}: expected real numbers, got {array.dtype} ({value!r:.60})")
    return array


def as_floats(array: Any, dtype: Any) -> Any:
    with np.errstate(over="ignore"):
        return array.astype(dtype) if array.dtype != dtype else array


def first_index(flags: Any) -> tuple[int, ...]:
    return tuple(int(i) for i in np.unravel_index(np.argmax(flags), np.shape(flags)))


def dtype_of(params: Any) -> Any:
    if not isinstance(params, Params):
        raise ValueError(f"params: expected Params from net.init, got {type(params).__name__}")
    return params.dtype


def check_params(graph: Graph, params: Any) -> None:
    """Too slow for every step: compiled code calls it once, when it is traced."""
    dtype_of(params)
    expected, got = (
        {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}
        for tree in (graph.params, params)
    )
    for path in {**expected, **got}:
        want, have = (
            f"shape {np.shape(t[path])}" if path in t else "none" for t in (expected, got)
        )
        if want != have:
            raise ValueError(f"params{path}: this network expects {want}, got {have}")
        dtype = jax.dtypes.canonicalize_dtype(got[path].dtype)
        if dtype != params.dtype or not jnp.issubdtype(dtype, jnp.floating):
            raise ValueError(
                f"params{path}: expected one float dtype throughout, got {dtype} "
                f"where the first is {params.dtype}"
            )


def check_state(graph: Graph, params: Params, state: Any) -> None:
    if not isinstance(state, NetworkState):
        raise ValueError(f"state: expected one from net.init_state, got {type(state).__name__}")
    size, dtype = state.values.shape[-1], jax.dtypes.canonicalize_dtype(state.values.dtype)
    if (size, dtype) != (graph.state.size, params.dtype):
        raise ValueError(
            f"state: this network and its params expect {graph.state.size} {params.dtype} values "
            f"for each stream, got {size} {dtype} values"
        )


def feature_shape(graph: Graph) -> Shape:
    return () if graph.input_layer.class_ids else graph.shapes[graph.input]


def batch_size_of(graph: Graph, inputs: Any, name: str = "inputs") -> int | None:
    """The batch size of whole sequences, or None for a single one."""
    features = feature_shape(graph)
    axes = inputs.ndim - len(features)
    if axes not in (1, 2):
        rest = "".join(f", {n}" for n in features)
        raise ValueError(
            f"{name}: layer {graph.input!r} expects shape (time{rest}) or (batch, time{rest}), "
            f"got {inputs.shape}"
        )
    return inputs.shape[0] if axes == 2 else None


def check_inputs(
    graph: Graph,
    name: str,
    inputs: Any,
    batch_size: int | None,
    dtype: Any,
    *,
    timed: bool,
    finite: bool = False,
) -> tuple[Any, Shape]:
    """The inputs as the step takes them, and their leading shape: batch and time, if any."""
    inputs = as_array(name, inputs)
    batch = () if batch_size is None else (batch_size,)
    expected = (*batch, *["time"] * timed, *feature_shape(graph))
    if inputs.ndim != len(expected) or any(
        want not in ("time", have) for want, have in zip(expected, inputs.shape, strict=True)
    ):
        streams = f"a batch of {batch_size}" if batch else "a single stream (batch_size=None)"
        raise ValueError(
            f"{name}: for {streams}, layer {graph.input!r} expects shape "
            f"({', '.join(map(str, expected))}{',' * (len(expected) == 1)}), got {inputs.shape}"
        )
    leading = inputs.shape[: len(batch) + timed]
    if graph.input_layer.class_ids:
        return check_class_ids(name, inputs, graph.size(graph.input), allow_none=False), leading
    inputs = as_floats(inputs, dtype)
    if finite and not is_traced(inputs) and not np.isfinite(inputs).all():
        index = first_index(~np.isfinite(inputs))
        raise ValueError(
            f"{name}: expected finite numbers, got {inputs[index]} at index {index}. "
            "NaN marks a missing target; a gap in an input has to be filled."
        )
    return inputs, leading


def check_class_ids(name: str, ids: Any, classes: int, *, allow_none: bool) -> Any:
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise ValueError(f"{name}: expected class ids of an integer dtype, got {ids.dtype}")
    if not is_traced(ids):
        wrong = (ids >= classes) | ((ids < 0) & (not allow_none))
        if wrong.any():
            index = first_index(wrong)
            raise ValueError(
                f"{name}: expected class ids from 0 to {classes - 1}, "
                f"got {ids[index]} at index {index}"
            )
        ids = np.maximum(ids.astype(np.int64), -1)
    return ids.astype(np.int32)


def check_resets(name: str, resets: Any, leading: Shape, *, timed: bool) -> Any:
    """Booleans of the leading shape. A single step also takes one flag for all streams."""
    if resets is None:
        return None
    resets = as_array(name, resets)
    if resets.shape != leading and (timed or resets.shape != ()):
        raise ValueError(f"{name}: expected shape {leading}, like the inputs, got {resets.shape}")
    if resets.dtype != bool and not is_traced(resets) and not np.isin(resets, (0, 1)).all():
        raise ValueError(f"{name}: expected true or false for each step, got other numbers")
    return resets.astype(bool)


def check_feeds_back(graph: Graph, name: str) -> None:
    if not graph.depth(graph.output):
        raise ValueError(
            f"{name}: expected a network that reads its past outputs, but nothing reads those of "
            f"layer {graph.output!r}. Add a connection from it."
        )


def check_measured(graph: Graph, measured: Any, leading: Shape, dtype: Any) -> Any:
    """Measured outputs as (values with zeros for NaN, where they are present)."""
    if measured is None:
        return None
    check_feeds_back(graph, "measured")
    values = as_floats(as_array("measured", measured), dtype)
    if values.shape != (expected := (*leading, *graph.shapes[graph.output])):
        raise ValueError(f"measured: expected the outputs' shape {expected}, got {values.shape}")
    xp = jnp if is_traced(values) else np
    return xp.where(xp.isnan(values), xp.zeros((), dtype), values), ~xp.isnan(values)


def swap_time_and_batch(tree: Any, batch_size: int | None) -> Any:
    """Users put the batch first, and a scan puts time first."""
    if batch_size is None:
        return tree
    return jax.tree.map(lambda leaf: jnp.swapaxes(leaf, 0, 1), tree)
