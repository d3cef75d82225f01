"""A network as JSON data, and back. Rebuilding never imports or runs what a file names."""

import base64
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rtlr._util.settings import Json, Usual, as_settings, subclasses
from rtlr.network.connection import Connection, Dropout
from rtlr.network.graph import graph_of
from rtlr.network.layers.activations import ADJUSTABLE
from rtlr.network.layers.autoregression import Autoregression
from rtlr.network.layers.base import Layer
from rtlr.network.layers.input import Input
from rtlr.network.network import Network

_MODULES = {"jax.nn": jax.nn, "jax.numpy": jnp}


def description_of(net: Network) -> dict[str, Json]:
    layers = []
    for name, layer in net.layers.items():
        settings = as_settings(layer)
        if name_in_jax := _name_in_jax(getattr(layer, "activation", None)):
            settings["activation"] = {"jax": name_in_jax}
        layers.append({"name": name, "own": not _is_ours(type(layer)), "settings": settings})
    connections = [
        {
            "source": link.source,
            "target": link.connection.target,
            "delays": list(link.delays),
            "kind": link.connection.kind,
            "frozen": bool(link.connection.frozen),
            "mask": _packed(link.connection.mask),
            "dropout": as_settings(link.connection.dropout),
        }
        for link in graph_of(net).links.values()
    ]
    return {
        "layers": layers,
        "connections": connections,
        "outputs": as_settings(net.outputs or Usual(None)),
    }


def network_from(description: dict[str, Json]) -> Network:
    layers = {entry["name"]: layer_from(entry) for entry in description["layers"]}
    connections = [
        Connection(
            **entry
            | {
                "mask": _unpacked(entry["mask"]),
                "dropout": _rebuilt(entry["dropout"], {"Dropout": Dropout}, entry["target"]),
            }
        )
        for entry in description["connections"]
    ]
    return Network(layers, connections, description.get("outputs"))


def layer_from(entry: dict[str, Json]) -> Any:
    known = [Input, Autoregression, *ADJUSTABLE, *subclasses(Layer)]
    classes = {cls.__name__: cls for cls in known if _is_ours(cls)}
    if entry["own"]:
        classes |= {cls.__name__: cls for cls in known if not _is_ours(cls)}
    return _rebuilt(entry["settings"], classes, entry["name"])


def _is_ours(cls: type) -> bool:
    return cls.__module__.startswith("rtlr.")


def _name_in_jax(function: object) -> list[str] | None:
    name = getattr(function, "__name__", "")
    found = [
        [k, name] for k, module in _MODULES.items() if name and vars(module).get(name) is function
    ]
    return found[0] if found else None


def _rebuilt(data: Json, classes: dict[str, type], layer: str) -> Any:
    if isinstance(data, list):
        return tuple(_rebuilt(item, classes, layer) for item in data)
    if not isinstance(data, dict):
        return data
    if "jax" in data and _is_activation(
        function := vars(_MODULES[data["jax"][0]]).get(data["jax"][1])
    ):
        return function
    if data.get("kind") not in classes:
        raise ValueError(
            f"layer {layer!r} needs {data.get('kind') or data.get('code') or data!r}, and a file "
            "holds no code. Import the module that defines the class first, or pass the network "
            "as net="
        )
    settings = {
        key: _rebuilt(value, classes, layer) for key, value in data.items() if key != "kind"
    }
    return classes[data["kind"]](**settings)


def _is_activation(function: object) -> bool:
    """Compiled functions are pure, which `jnp.load` and its like are not."""
    pure = (type(jnp.tanh), jnp.ufunc, jax.custom_jvp)
    return isinstance(function, pure) or getattr(function, "__module__", "").endswith(
        "nn.functions"
    )


def _packed(mask: np.ndarray | None) -> dict[str, Json] | None:
    if mask is None:
        return None
    return {
        "shape": list(mask.shape),
        "bits": base64.b64encode(np.packbits(mask).tobytes()).decode(),
    }


def _unpacked(mask: dict[str, Json] | None) -> np.ndarray | None:
    if mask is None:
        return None
    bits = np.unpackbits(np.frombuffer(base64.b64decode(mask["bits"]), np.uint8))
    return bits[: np.prod(mask["shape"])].reshape(mask["shape"])
