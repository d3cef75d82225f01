"""Saving and loading a learner's whole state."""

import dataclasses
from typing import overload

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from rtlr._util.settings import Json, Usual, as_settings
from rtlr._util.trees import map_nodes, nodes_of
from rtlr.agents.agent import Agent
from rtlr.agents.checks import checked_state
from rtlr.agents.state import AgentState
from rtlr.learning.online.learner import Learner
from rtlr.learning.online.loop import Loop
from rtlr.learning.online.skipping import Skips
from rtlr.learning.online.state import LearnerState
from rtlr.methods.rtrl import RTRLTrace
from rtlr.network.graph import graph_of
from rtlr.network.network import Network
from rtlr.sensitivity.sharding import gathered
from rtlr.storage.archive import FilePath, read_archive, write_archive
from rtlr.storage.description import description_of
from rtlr.storage.meaning import arrays_of, restored
from rtlr.storage.migrations import format_1, one_hot, own_matrices
from rtlr.storage.names import Unread, joined


def save_state(path: FilePath, learner: Learner | Agent, state: LearnerState | AgentState) -> None:
    """Writes the weights, the optimizer's state, the tape and the sensitivities, atomically.

    If a mesh spans several processes, all of them call this, and each writes the whole state.
    An agent is saved as a learner is, without its environment.
    """
    if isinstance(learner, Agent):
        return _save_agent(path, learner, state)
    if not isinstance(state, LearnerState):
        raise ValueError(f"state: expected one from learner.init, got {type(state).__name__}")
    if state.clock.ndim != 1:
        raise ValueError("state: expected one LearnerState, not mapped over by vmap")
    about = {"batch_size": state.network.batch_size, "dtype": state.params.dtype.name}
    arrays = arrays_of(learner.net, gathered(state))
    write_archive(path, "learner state", _settings(learner._loop) | about, arrays)


@overload
def load_state(path: FilePath, learner: Learner) -> LearnerState: ...
@overload
def load_state(path: FilePath, learner: Agent) -> AgentState: ...
def load_state(path: FilePath, learner: Learner | Agent) -> LearnerState | AgentState:
    """Reads what `save_state` wrote. The stream goes on from it bit for bit.

    The learner is built in code, as it was for saving. Its network, method, loss, `class_weights`,
    `update_every` and `target_delay` are checked against the file; of its optimizer, only the
    state's shapes are. It may have another `fold_every`, mesh or `record`, which change only the
    rounding, and another policy for `bad_steps`. Of an agent, the network, the method, the
    meaning of the heads and what it does to observations and rewards are checked.
    """
    if isinstance(learner, Agent):
        return _load_agent(path, learner)
    archive, loop = read_archive(path, "learner state"), learner._loop
    if archive.format == 1:
        archive = dataclasses.replace(archive, about=format_1.settings(archive.about))
    archive.check_same(_settings(loop))
    dtype, batch_size = archive.check_dtype(), archive.about["batch_size"]
    template = jax.eval_shape(
        lambda: learner.init(learner.net.init(jax.random.key(0), dtype), batch_size)
    )
    file = Unread(path, archive.arrays)
    if archive.format == 1:
        format_1.migrate(loop.net, template, file)
    if archive.format < 3:
        one_hot.to_ids(graph_of(loop.net), file.arrays)
        own_matrices.migrate(graph_of(loop.net), file.arrays)
    state = restored_state(loop, template, file)
    file.check_all_taken()
    return jax.tree.map(jnp.asarray, loop.placed(state))


def _settings(loop: Loop) -> dict[str, Json]:
    return {
        "network": description_of(loop.net),
        "method": as_settings(loop.method),
        "loss": as_settings(graph_of(loop.net).as_outputs(loop.losses.specs)),
        "teacher_forcing": bool(loop.losses.forced),
        "update_every": loop.update_every,
        "target_delay": loop.delay or Usual(0),
        "class_weights": as_settings(loop.losses.class_weights) or Usual(None),
    }


def _save_agent(path: FilePath, agent: Agent, state: object) -> None:
    checked = checked_state(state)
    about = _agent_settings(agent) | {"dtype": checked.params.dtype.name}
    write_archive(path, "agent state", about, arrays_of(agent.net, gathered(checked)))


def _load_agent(path: FilePath, agent: Agent) -> AgentState:
    archive, net = read_archive(path, "agent state"), agent.net
    archive.check_same(_agent_settings(agent))
    dtype, file = archive.check_dtype(), Unread(path, archive.arrays)
    template = jax.eval_shape(lambda: agent.init(net.init(jax.random.key(0), dtype)))
    if archive.format < 3:
        own_matrices.migrate(graph_of(net), file.arrays)
    state = restored(net, template, file)
    file.check_all_taken()
    trace = _with_tapes_like(net, state.trace, template.trace)
    return jax.tree.map(jnp.asarray, state.replace(trace=trace))


def _agent_settings(agent: Agent) -> dict[str, Json]:
    algorithm = agent._algorithm
    return {
        "network": description_of(algorithm.net),
        "method": as_settings(algorithm.method),
        **algorithm.rule.meaning(),
        **{name: value or Usual(value) for name, value in vars(algorithm.preprocessing).items()},
    }


def restored_state(
    loop: Loop, template: LearnerState, file: Unread, prefix: str = ""
) -> LearnerState:
    """In the template's shapes, however long a tape was, and whatever was being recorded."""
    has_grads = bool(file.under(joined(prefix, "latest_grads")))
    stored = template.replace(latest_grads=template.params if has_grads else None)
    no_skips = Skips.none(template.network.batch_size, jax.random.key(0))
    stored = stored.replace(skips=no_skips if file.under(joined(prefix, "skips")) else None)
    # Earlier releases kept no second state for a schedule-free optimizer.
    lacks_ahead = (
        bool(template.ahead) and not loop.delay and not file.under(joined(prefix, "ahead"))
    )
    state = restored(loop.net, stored.replace(ahead=None) if lacks_ahead else stored, file, prefix)
    if lacks_ahead:
        state = state.replace(ahead=state.network.replace(key=None))
    state = state.replace(skips=state.skips or (no_skips if loop.guard else None))
    no_grads = jax.tree.map(jnp.zeros_like, template.latest_grads)
    state = state.replace(latest_grads=no_grads and (state.latest_grads or no_grads))
    got, wanted = (nodes_of(each.trace, RTRLTrace) for each in (state, template))
    if any(
        trace.tape.has_waiting_errors()
        and (like.steady or trace.tape.capacity > like.tape.capacity)
        for trace, like in zip(got, wanted, strict=True)
    ):
        state = _with_errors_sent(loop, jax.device_put(state))
    return state.replace(trace=_with_tapes_like(loop.net, state.trace, template.trace))


def _with_tapes_like(net: Network, trace: PyTree, like: PyTree) -> PyTree:
    likes = iter(nodes_of(like, RTRLTrace))
    return map_nodes(lambda each: _refitted(net, each, next(likes)), trace, RTRLTrace)


@jax.jit
def _with_errors_sent(loop: Loop, state: LearnerState) -> LearnerState:
    assert state.interval is not None
    graph, values = graph_of(loop.net), state.network.values
    none = {h: jnp.zeros((*values.shape[:-1], *graph.shapes[h]), values.dtype) for h in graph.heads}
    trace, totals = loop.method.gather_errors(
        loop.net, state.trace, graph.as_outputs(none), state.interval.totals, True
    )
    return state.replace(trace=trace, interval=state.interval.replace(totals=totals))


def _refitted(net: Network, trace: RTRLTrace, like: RTRLTrace) -> RTRLTrace:
    """If the steps are too many for the tape, all but the newest are folded."""
    if trace.steady:
        return trace
    tape, p, length = trace.tape, trace.sensitivities, int(trace.tape.length)
    room = like.steady.block if like.steady else like.tape.capacity
    folded = length - 1 if length > room else 0
    if folded:
        p = jax.jit(type(p).after)(p, net, tape.part(0, folded, folded))
    tape = tape.part(folded, length, like.tape.capacity)
    if not like.steady:
        return RTRLTrace(trace.network, tape, p)
    # The steps become the newer block, behind an older one that is idle.
    tape = tape.replace(length=tape.length + room, oldest=jnp.array(room, jnp.int32))
    chunked = restored(net, like.sensitivities, Unread("", arrays_of(net, p)))
    return RTRLTrace(trace.network, tape, chunked, jax.tree.map(jnp.zeros_like, like.steady))
