"""What each method would need on a network, worked out without running it."""

import math
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import PyTree

from rtlr._util.memory import bytes_of, in_units, without_limit
from rtlr._util.trees import count_numbers
from rtlr.autodiff.structure import units_of
from rtlr.autodiff.units import why_not_by_unit
from rtlr.learning.loss.losses import Losses
from rtlr.learning.online.loop import Loop
from rtlr.methods.base import Method
from rtlr.methods.bptt import BPTT, BPTTTrace
from rtlr.methods.layerwise_rtrl import LayerwiseTrace
from rtlr.methods.low_rank_rtrl import PROBES, LowRankTrace
from rtlr.methods.rtrl import RTRL, RTRLTrace
from rtlr.methods.wrapper import as_method
from rtlr.network.arguments import Data
from rtlr.network.graph import Graph, graph_of
from rtlr.network.network import Network
from rtlr.network.params import Params
from rtlr.network.stepping.initial import blank_inputs
from rtlr.optimizers.base import OptimizerSpec
from rtlr.sensitivity.layouts import Seeds, exact_seeds, layerwise_seeds


class Cost(NamedTuple):
    """The memory and the arithmetic that one method needs.

    Attributes:
        bytes: the size of its trace or, with an optimizer, of a learner's whole state.
        operations: floating-point operations for a step and its gradient, on average.
    """

    method: Method
    bytes: int
    operations: int


class Costs(tuple[Cost, ...]):
    """A `Cost` for each method. It prints as a table.

    Attributes:
        layers: how `RTRL` holds the sensitivities to each trainable layer's parameters, and why.
    """

    layers: Mapping[str, str] = MappingProxyType({})

    def __repr__(self) -> str:
        width = max(len(repr(cost.method)) for cost in self)
        lines = [f"{'method':<{width}}  {'memory':>9}  operations a step"]
        for method, size, operations in self:
            lines.append(
                f"{method!r:<{width}}  {in_units(size):>9}  {in_units(operations, ''):>17}"
            )
        lines += ["", "The exact sensitivities to each layer's parameters:"] * bool(self.layers)
        return "\n".join(lines + [f"  {name}: {how}" for name, how in self.layers.items()])


def costs(
    net: Network,
    methods: Sequence[Method] = (RTRL(), BPTT(25)),
    batch_size: int | None = None,
    dtype: DTypeLike = jnp.float32,
    *,
    optimizer: OptimizerSpec | None = None,
    update_every: int | None = None,
) -> Costs:
    """The memory and the arithmetic that each method needs. Nothing is allocated.

    By default the methods are `RTRL()` and `BPTT(25)`, in float32. For a method with a tape the
    operations are those of its matrix products. For others they are the compiler's count, in which
    a loop's body counts once.

    With an `optimizer`, the memory also has the weights, that optimizer's state and the gradients
    that wait for an update. It is then the `state_bytes` of an online run with these settings.
    """
    params, key = jax.eval_shape(lambda: net.init(jax.random.key(0), dtype)), jax.random.key(0)

    def cost(method: Method) -> Cost:
        own = cost_of(net, method, batch_size, dtype)
        if optimizer is None:
            return own
        loop = Loop(net, method, optimizer, Losses(net, "mse"), update_every)
        with without_limit():
            return own._replace(
                bytes=bytes_of(jax.eval_shape(lambda p: loop.init(p, batch_size, key), params))
            )

    found = Costs(cost(as_method(method)) for method in methods)
    graph = graph_of(net)
    found.layers = {
        name: _held(graph, name) for name, node in graph.nodes.items() if node.is_trainable
    }
    return found


def _held(graph: Graph, layer: str) -> str:
    patterns = [each for each in exact_seeds(graph).patterns if each.block.layer == layer]
    if not patterns:
        return "none, as they reach no state"
    reached, units = graph.state_reached_by(layer), units_of(graph, layer)
    if not graph.feeds_only_itself(layer) or graph.state_is_coupled:
        carried = f"connections carry each unit's to the state of {', '.join(reached)}"
        return f"dense: {carried}" if units.mixed_by is None else _dense(graph, layer)
    by_height: dict[int, dict[str, None]] = {}
    for block, _, rows, _ in patterns:
        places = jax.tree.leaves_with_path(block.places())
        named = {_called(path): None for path, at in places if (at >= 0).any()}
        by_height.setdefault(int((rows >= 0).sum(axis=0).max()), {}).update(named)
    size = graph.state_size([layer])
    if min(by_height) == size > 1 and units.mixed_by:
        return _dense(graph, layer)
    if not why_not_by_unit(graph, layer):
        return f"elementwise, for {units.count:,} separate units"
    parts = [f"{height:,} for {', '.join(names)}" for height, names in sorted(by_height.items())]
    cause = f" (all, as {units.mixed_by})" if max(by_height) == size and units.mixed_by else ""
    return f"sparse: of {size:,} state values, a weight reaches {'; '.join(parts)}{cause}"


def _dense(graph: Graph, layer: str) -> str:
    claim = ", though it declares itself elementwise" * bool(graph.nodes[layer].layer.elementwise)
    return f"dense: it has no separate units, as {units_of(graph, layer).mixed_by}{claim}"


def _called(path: PyTree) -> str:
    """A layer's own parameters go by their place in its tree."""
    is_own = path[0].name == "layers"
    return ("params" if is_own else path[0].name) + jax.tree_util.keystr(path[1 + is_own :])


def cost_of(net: Network, method: Method, batch_size: int | None, dtype: DTypeLike) -> Cost:
    params = jax.eval_shape(lambda: net.init(jax.random.key(0), dtype))
    graph, streams = graph_of(net), batch_size or 1
    with without_limit():
        trace = jax.eval_shape(lambda p: method.init(net, p, batch_size, jax.random.key(0)), params)
    # Loops keep the compiler from counting the operations of a method with a tape.
    if isinstance(trace, RTRLTrace):
        operations = streams * _of_rtrl(graph, trace.tape.capacity, streams)
    elif isinstance(trace, LayerwiseTrace):
        operations = streams * _of_layerwise(graph, trace.tape.capacity)
    elif isinstance(trace, LowRankTrace):
        operations = streams * _of_low_rank(
            graph, trace.tape.capacity // 2, len(trace.past.basis), streams
        )
    elif isinstance(trace, BPTTTrace):
        forward, back, outer = _of_a_step(graph)
        stride = method.scheduled(net, None, None).stride
        operations = streams * (forward + trace.tape.capacity * (back + outer) // stride)
    else:
        operations = _counted(net, params, method, trace, batch_size)
    return Cost(method, bytes_of(trace), operations)


def _of_a_step(graph: Graph) -> tuple[int, int, int]:
    """One stream's operations in the forward products, their pull-back and input times error."""
    forward = back = outer = 0
    for name, node in graph.nodes.items():
        own = 2 * count_numbers(node.params)
        forward, back = forward + own, back + 2 * own * (name in graph.learned)
        for link in node.links:
            product = 2 * math.prod(node.net_shape[:-1]) * math.prod(link.weight_shape or (0,))
            product //= graph.size(link.source) if link.source in graph.looked_up else 1
            forward += product
            back += product * (link.source in graph.learned)
            outer += product * link.trainable
    return forward, back, outer


def _of_rtrl(graph: Graph, k: int, streams: int) -> int:
    seeds, coupled = exact_seeds(graph), streams if graph.state_is_coupled else 1
    forward, back, outer = _of_a_step(graph)
    walk = (k + 1) * back // 2 + k * outer
    fold = float(coupled * seeds.count * back)
    read, folded = _of_sensitivities(seeds, k)
    return int(forward + walk + read + fold + coupled * folded)


def _of_sensitivities(seeds: Seeds, k: int) -> tuple[int, float]:
    """The operations of reading P, and a step's share of those of folding it."""
    read, fold = 0, 0.0
    for block, kind, rows, _ in seeds.patterns:
        read += (each := 2 * len(rows) * block.size)
        fold += each * (2 if kind == "forward" else 1 + len(rows) / k)
    return read, fold


def _of_layerwise(graph: Graph, k: int) -> int:
    seeds, (forward, back, outer) = layerwise_seeds(graph), _of_a_step(graph)
    loops = [link for link in graph.links.values() if link.recurrent]
    own = 2 * sum(math.prod(link.weight_shape or (0,)) for link in loops)
    walk, fold = back + (k - 1) * own // 2 + k * outer, float(seeds.count * own)
    return int(forward + walk + fold + sum(_of_sensitivities(seeds, k)))


def _of_low_rank(graph: Graph, k: int, rank: int, streams: int) -> int:
    forward, back, outer = _of_a_step(graph)
    read = 2 * rank * sum(block.size for block in exact_seeds(graph).blocks)
    walk, sketch = (3 * k + 1) * back // 2 + 2 * k * outer + read, (2 * rank + 3 * PROBES) * back
    fold = (streams if graph.state_is_coupled else 1) * (2 * rank * back + read * (1 + rank / k))
    return int(forward + walk + sketch + fold)


def _counted(
    net: Network, params: Params, method: Method, trace: PyTree, batch_size: int | None
) -> int:
    def step(params: Params, trace: PyTree, x: Data) -> tuple[PyTree, Params]:
        trace, y = method.step(net, params, trace, x)
        return trace, method.gradient(net, trace, y)

    graph, batch = graph_of(net), () if batch_size is None else (batch_size,)
    x = graph.as_inputs(blank_inputs(graph, batch, params.dtype))
    analysis: PyTree = jax.jit(step).lower(params, trace, x).cost_analysis()
    return int((analysis or {}).get("flops", 0))  # Not every device's compiler counts.
