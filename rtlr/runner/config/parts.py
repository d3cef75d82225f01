"""The task, the network and the method of a config."""

import dataclasses
import inspect

import jax

from rtlr._util.checks import check_choice
from rtlr._util.settings import Json
from rtlr.forecast.data.layout import Layout
from rtlr.forecast.data.table_task import TableTask
from rtlr.forecast.spec import Port
from rtlr.methods.base import Method
from rtlr.methods.wrapper import as_method
from rtlr.network.building.stack import Stack
from rtlr.network.connection import Connection, Dropout, Initializer, sparse_init
from rtlr.network.graph import graph_of
from rtlr.network.layers.activations import ADJUSTABLE
from rtlr.network.layers.base import Layer
from rtlr.network.layers.dense import Dense
from rtlr.network.layers.input import Input
from rtlr.network.layers.penalty import RatePenalty
from rtlr.network.network import Network
from rtlr.runner.config.build import (
    ConfigError,
    Kinds,
    Maker,
    at,
    build,
    call,
    check_keys,
    find,
    functions_of,
    imported,
    kinds_of,
    table,
    validated,
    with_kind,
)
from rtlr.runner.config.ports import ports_of
from rtlr.sensitivity.sharding import mesh_of
from rtlr.tables.read import read_table
from rtlr.tasks.task import Facts, Task

NETWORK_KEYS = ("layers", "connections", "outputs", "columns", "losses", "linear_path")
LINEAR_PATH = "linear_path"
Specs = dict[str, tuple[Maker, dict[str, Json]]]
"""Each layer's class and its arguments."""


def task_from(settings: dict[str, Json], split_keys: tuple[str, ...]) -> Task:
    settings = dict(settings)
    kinds = kinds_of(Task, "Task")
    if "task" not in settings and "file" not in settings:
        check_keys(settings, ["task", *inspect.signature(TableTask).parameters], "data")
        raise ConfigError("data", f"expected a file, or a task: one of {', '.join(kinds)}")
    maker = find(settings.pop("task", "Table"), kinds, "data.task")
    if maker is TableTask:
        check_read_options(table(settings.get("read", {}), "data.read"), "data.read")
    return call(maker, settings, "data", also_known=("task", *split_keys))


def check_read_options(read: dict[str, Json], path: str, also_known: tuple[str, ...] = ()) -> None:
    parameters = inspect.signature(read_table).parameters
    options = [name for name, p in parameters.items() if p.kind == p.KEYWORD_ONLY]
    check_keys(read, [*options, *also_known], path)
    for name, value in read.items():
        validated(value, parameters[name].annotation, f"{path}.{name}")


def network_from(
    settings: Json, facts: Facts, layout: Layout | None = None
) -> tuple[Network, dict[str, Port]]:
    """The network, and the data of each of its inputs and heads."""
    settings = table(settings, "network")
    check_keys(settings, NETWORK_KEYS, "network")
    specs = layer_specs(settings)
    inputs = {
        name: given.get("class_ids") for name, (maker, given) in specs.items() if maker is Input
    }
    outputs = validated(settings.get("outputs"), list[str] | None, "network.outputs")
    others = [name for name in specs if name not in inputs]
    for head in outputs or ():
        with at("network.outputs"):
            check_choice("layer", head, others)
    heads = [head for head in outputs or others[-1:] if specs[head][0] is not RatePenalty]
    if others and not heads:
        raise ConfigError("network.outputs", "expected a head that has targets, got only penalties")
    ports = ports_of(settings, facts, inputs, heads, layout)
    for name, (maker, arguments) in specs.items():
        if (
            (port := ports.get(name))
            and port.size
            and "size" in inspect.signature(maker).parameters
        ):
            arguments.setdefault("size", port.size)
        if port and maker is Input:
            arguments.setdefault("class_ids", port.is_classes)
    net = built_network(settings, specs, outputs)
    graph = graph_of(net)
    for name, port in ports.items():
        is_image_head = name in graph.heads and len(graph.shapes[name]) > 1
        if port.size not in (None, graph.size(name)) or is_image_head:
            raise ConfigError(
                f"network.layers.{name}",
                f"the data needs size {port.size} here, got shape {graph.shapes[name]}",
            )
    return net, ports


def layer_specs(settings: dict[str, Json]) -> Specs:
    kinds: Kinds = {"Input": Input, "Stack": Stack, **kinds_of(Layer)}
    return {
        name: with_kind(spec, kinds, f"network.layers.{name}")
        for name, spec in table(settings.get("layers"), "network.layers").items()
    }


def built_network(settings: dict[str, Json], specs: Specs, outputs: list[str] | None) -> Network:
    layers = {}
    for name, (maker, arguments) in specs.items():
        convert = _stack_argument if maker is Stack else _layer_argument
        layers[name] = call(maker, arguments, f"network.layers.{name}", convert)
    listed = validated(settings.get("connections"), list[Json], "network.connections")
    connections = [
        call(Connection, spec, f"network.connections[{i}]", _connection_argument)
        if isinstance(spec, dict)
        else spec
        for i, spec in enumerate(listed)
    ]
    with at("network"):
        return Network(layers, connections, outputs)


def with_linear_path(net: Network, ports: dict[str, Port], path: Layer | None) -> Network:
    """Adds the layer between the input and the head. Without one, only checks that it fits."""
    graph = graph_of(net)
    x, y = next(iter(graph.inputs)), next(iter(graph.supervised))
    if len(graph.inputs) > 1 or ports[x].is_classes or len(graph.shapes[x]) > 1:
        raise ValueError("expected one Input, which reads columns of numbers")
    if len(graph.supervised) > 1 or ports[y].loss != "mse" or not is_linear(net.layers[y]):
        raise ValueError(
            "expected one head, which predicts numbers and is Dense with no activation"
        )
    if LINEAR_PATH in net.layers:
        raise ValueError("expected no layer of the same name")
    if path is None:
        return net
    # The head learns a gain for each output, which starts at 1.
    through = [
        Connection(x, LINEAR_PATH, kind="identity"),
        Connection(LINEAR_PATH, y, kind="elementwise"),
    ]
    layers = {x: net.layers[x], LINEAR_PATH: path, **net.layers}
    return Network(layers, [*net.connections, *through], net.outputs)


def is_linear(layer: Input | Layer) -> bool:
    return type(layer) is Dense and layer.activation == "identity" and layer.leak == 1


def _layer_argument(name: str, value: Json, path: str) -> object:
    if isinstance(value, dict) and "kind" in value:
        return build(value, {kind.__name__: kind for kind in ADJUSTABLE}, path, _layer_argument)
    return imported(value, path) if isinstance(value, str) and ":" in value else value


def _stack_argument(name: str, value: Json, path: str) -> object:
    if name == "layer":
        return build(value, kinds_of(Layer), path, _layer_argument)
    return _connection_argument(name, value, path)


def _constant(value: float) -> Initializer:
    return jax.nn.initializers.constant(value)


def _normal(scale: float = 1.0) -> Initializer:
    return jax.nn.initializers.normal(scale)


def _uniform(scale: float = 1.0) -> Initializer:
    """On (-scale, scale). JAX's own is on (0, scale), which is seldom wanted for weights."""
    return lambda key, shape, dtype: jax.random.uniform(key, shape, dtype, -scale, scale)


def _orthogonal(gain: float = 1.0) -> Initializer:
    return jax.nn.initializers.orthogonal(gain)


_INITIALIZERS = {
    **functions_of(jax.nn.initializers, "Initializer"),
    "zeros": lambda: _constant(0),
    "ones": lambda: _constant(1),
    "constant": _constant,
    "normal": _normal,
    "uniform": _uniform,
    "orthogonal": _orthogonal,
    "sparse": sparse_init,
    "he": jax.nn.initializers.he_normal,
    "glorot": jax.nn.initializers.glorot_uniform,
}


def _connection_argument(name: str, value: Json, path: str) -> object:
    if name == "init":
        return build(value, _INITIALIZERS, path)
    return call(Dropout, value, path) if name == "dropout" and isinstance(value, dict) else value


def method_from(spec: Json) -> tuple[Method, str]:
    """The method, and its kind as results name it."""
    maker, settings = with_kind(spec, kinds_of(Method), "method")
    with at("method"):
        return as_method(call(maker, settings, "method", _method_argument)), maker.__name__.lower()


def _method_argument(name: str, value: Json, path: str) -> object:
    if name == "mesh" and value is not None:
        with at(path):
            return mesh_of(table(value, path))
    return build(value, kinds_of(Method), path, _method_argument) if name == "inner" else value


def asks_for_a_mesh(method: Json) -> bool:
    return isinstance(method, dict) and bool(
        method.get("mesh") or asks_for_a_mesh(method.get("inner"))
    )


def field_names(cls: type) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(cls))
