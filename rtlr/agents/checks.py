"""Checks what users hand to an agent. Values are checked when they are concrete, on the host."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import PyTree

from rtlr._util.checks import check_count, unknown
from rtlr._util.memory import without_limit
from rtlr._util.trees import Numbers
from rtlr.agents.algorithm import Algorithm, Outcome
from rtlr.agents.state import AgentState
from rtlr.methods.base import Method
from rtlr.methods.wrapper import as_method
from rtlr.network import arguments
from rtlr.network.arguments import Data
from rtlr.network.arrays import as_array, as_floats, refuse
from rtlr.network.graph import Graph, graph_of
from rtlr.network.layers.activations import is_softmax
from rtlr.network.network import Network
from rtlr.network.params import Params
from rtlr.optimizers.base import SecondOrder, as_optimizer
from rtlr.optimizers.obgd import ObGD

_EVERY_STEP = "Use RTRL(), or a sliding window such as BPTT(8, stride=1)."


def _graph(net: object) -> Graph:
    if not isinstance(net, Network):
        raise ValueError(f"net: expected an rtlr.Network, got {type(net).__name__}")
    return graph_of(net)


def head_of_values(net: Network, head: str | None) -> str:
    graph = _graph(net)
    head = graph.heads[0] if head is None and len(graph.heads) == 1 else head
    if head is None or head not in graph.heads:
        raise ValueError(f"value: {unknown('head', head, graph.heads)} Name it as value=.")
    if len(graph.shapes[head]) > 1 or graph.size(head) < 2:
        raise ValueError(
            f"value: expected head {head!r} to have a number for each of two or more actions, "
            f"got shape {graph.shapes[head]}"
        )
    return head


def check_previous(algorithm: Algorithm) -> None:
    graph, named = graph_of(algorithm.net), algorithm.preprocessing
    for role, size in (("previous_action", algorithm.actions), ("previous_reward", 1)):
        if (name := getattr(named, role)) is None:
            continue
        if name not in graph.inputs:
            raise ValueError(f"{role}: {unknown('input', name, graph.inputs)}")
        if graph.shapes[name] != (size,) or graph.inputs[name].class_ids:
            raise ValueError(f"{role}: expected Input({size}), got {graph.inputs[name]}")
    if not named.observed(graph):
        raise ValueError("net: expected an Input for the observation too")


def check_actor_and_critic(net: Network, policy: str, value: str, continuous: bool) -> None:
    graph = _graph(net)
    if len(graph.heads) < 2:
        raise ValueError(
            f"net: expected two heads, a policy and a value, got only {graph.heads[0]!r}. Name "
            f"them in the network, as in outputs={(policy, value)}."
        )
    for role, head in (("policy", policy), ("value", value)):
        if head not in graph.heads:
            raise ValueError(f"{role}: {unknown('head', head, graph.heads)} Name it as {role}=.")
    if graph.shapes[value] != (1,):
        raise ValueError(
            f"value: expected head {value!r} to have one number, got shape {graph.shapes[value]}"
        )
    shape, size = graph.shapes[policy], graph.size(policy)
    if len(shape) > 1 or size < 2 or (continuous and size % 2):
        each = "a mean and a deviation for each number" if continuous else "two or more logits"
        raise ValueError(f"policy: expected head {policy!r} to have {each}, got shape {shape}")
    if is_softmax(getattr(net.layers[policy], "activation", "identity")):
        raise ValueError(f"policy: expected logits from head {policy!r}, got a softmax. Remove it.")


def online(given: object, net: Network, head: str) -> Method:
    """The method, ready to give a head's Jacobian at every step."""
    try:
        method, stride, _ = as_method(given).scheduled(net, None, 1)
    except ValueError as error:
        if not isinstance(given, Method):
            raise
        raise ValueError(
            f"method: expected one that learns online, got {given}. {_EVERY_STEP}"
        ) from error
    if stride > 1:
        raise ValueError(
            f"method: expected a gradient at every step, but {given} gives one in {stride}. "
            + _EVERY_STEP
        )

    def init(params: Params) -> PyTree:
        return method.init(net, params, None, jax.random.key(0))

    with without_limit():
        trace = jax.eval_shape(init, graph_of(net).params)
    try:
        jax.eval_shape(lambda trace: method.output_jacobian(net, trace, head), trace)
    except ValueError as error:
        raise ValueError(
            f"method: {given} gives no Jacobian of the outputs, which eligibility traces add up. "
            + _EVERY_STEP
        ) from error
    return method


def check_optimizer(net: Network, optimizer: object) -> None:
    if isinstance(optimizer, SecondOrder) or optimizer is ObGD:
        raise ValueError(f"optimizer: expected rtlr.ObGD() or an optax one, got {optimizer!r}")
    as_optimizer(optimizer).check(graph_of(net), {}, update_every=1)


def check_actions(algorithm: Algorithm, actions: int, are_continuous: bool | None = None) -> None:
    """Refuses a policy head that does not suit the environment's actions."""
    check_count("the environment's actions", actions)
    rule, size = algorithm.rule, graph_of(algorithm.net).size
    if are_continuous not in (None, rule.continuous):
        kind = "continuous" if are_continuous else "discrete"
        raise ValueError(
            f"environment: its actions are {kind}, so expected an ActorCritic with "
            f"continuous={are_continuous}"
        )
    if size(rule.head) != (expected := (1 + rule.continuous) * actions):
        role, each = ("policy", "a logit") if rule.has_actor else ("value", "one")
        each = "a mean and a deviation" if rule.continuous else each
        raise ValueError(
            f"{role}: expected head {rule.head!r} to have {expected} numbers, {each} for "
            f"each of the environment's {actions} actions, got {size(rule.head)}"
        )


def checked_state(state: object) -> AgentState:
    if not isinstance(state, AgentState):
        raise ValueError(f"state: expected one from agent.init, got {type(state).__name__}")
    if state.clock.ndim != 1:
        raise ValueError(
            "state: expected one AgentState, got several. Map over them with jax.vmap."
        )
    return state


def as_observation(net: Network, given: object, dtype: DTypeLike) -> Data:
    graph = graph_of(net)
    if isinstance(given, tuple) and len(given) == 2 and isinstance(given[1], dict):
        raise ValueError("observation: expected the first of the two results of reset, got both")
    parts = arguments.by_input(graph, "observation", given)
    return graph.as_inputs(arguments.check_inputs(graph, parts, None, dtype, timed=False)[0])


def as_flag(name: str, given: object) -> Numbers:
    flag = _one_number(name, given)
    refuse(name, "true or false", flag, (flag != 0) & (flag != 1))
    return flag.astype(bool)


def as_outcome(
    net: Network,
    dtype: DTypeLike,
    observation: object,
    reward: object,
    terminated: object,
    truncated: object,
) -> Outcome:
    number = as_floats(_one_number("reward", reward), dtype)
    is_finite = (number > -jnp.inf) & (number < jnp.inf)
    refuse("reward", "a finite number", number, ~is_finite)
    flags = as_flag("terminated", terminated), as_flag("truncated", truncated)
    return Outcome(as_observation(net, observation, dtype), number, *flags)


def _one_number(name: str, given: object) -> Numbers:
    array = as_array(name, given)
    if array.size != 1:
        raise ValueError(f"{name}: expected one number, for one stream, got shape {array.shape}")
    return array.reshape(()).copy()  # An environment may write to its arrays again.


def results(given: PyTree, function: str, *names: str) -> PyTree:
    """What a function of an environment returned, if that is a tuple of these."""
    if not isinstance(given, tuple) or len(given) != len(names):
        got = f"{len(given)} results" if isinstance(given, tuple) else type(given).__name__
        raise ValueError(
            f"environment: expected its {function} to return ({', '.join(names)}), got {got}"
        )
    return given


def check_same_form(first: PyTree, later: PyTree) -> None:
    forms = [jax.tree.map(jnp.shape, world) for world in (first, later)]
    if forms[0] != forms[1]:
        raise ValueError(
            f"environment: expected its step to keep the world's shapes, {forms[0]}, got {forms[1]}"
        )
