"""`export_c`: a bare learner or an agent as C."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from rtlr._util.trees import Packing
from rtlr.agents import live
from rtlr.agents.agent import Agent
from rtlr.agents.algorithm import Outcome
from rtlr.agents.checks import checked_state
from rtlr.agents.state import AgentState
from rtlr.export.library import Exported, Library, by_row, comment, copied_in, copied_out, listed
from rtlr.learning.online.learner import Learner
from rtlr.learning.online.live import blank_inputs, blank_targets, raw_step
from rtlr.learning.online.state import LearnerState
from rtlr.native.machine import one_of
from rtlr.network.graph import graph_of
from rtlr.storage.archive import FilePath


def export_c(
    learner: Learner | Agent,
    state: LearnerState | AgentState,
    folder: FilePath,
    name: str = "model",
) -> Exported:
    """Writes `NAME.h` and `NAME.c`, which go on learning from this state. They are C99 and libm.

    For a learner, a row holds the inputs and then the targets, and NaN is a missing target. An
    agent has the functions `NAME_act` and `NAME_learn`. The header says what each number is.
    """
    if isinstance(learner, Agent):
        return _of_an_agent(learner, checked_state(state), name).written(folder)
    if not isinstance(learner, Learner) or not isinstance(state, LearnerState):
        raise ValueError(
            "expected a Learner or an agent, and its state. For a model, use export_model."
        )
    if state.network.batch_size is not None or state.clock.ndim != 1:
        raise ValueError("state: expected that of one stream, with no batch")
    return _of_a_learner(learner, state, name).written(folder)


def _names(arrays: dict[str, np.ndarray], prefix: str = "") -> list[str]:
    return [
        f"{prefix}{k}" + (f"[{i}]" if x.ndim else "")
        for k, x in arrays.items()
        for i in range(x.size)
    ]


def _unpacked(like: dict[str, np.ndarray], row: Array) -> dict[str, Array]:
    """In the order of the layers, where a pytree would sort them."""
    return dict(zip(like, Packing(list(like.values())).unpack(row), strict=True))


def _of_a_learner(learner: Learner, state: LearnerState, name: str) -> Library:
    loop, graph, dtype = learner._loop.on("xla"), graph_of(learner.net), state.params.dtype
    inputs, targets = blank_inputs(graph, (), dtype), blank_targets(loop, (), dtype)
    columns, outputs = _names(inputs), {head: np.zeros(graph.shapes[head]) for head in graph.heads}

    def step(held: PyTree, row: Array) -> PyTree:
        given = (
            _unpacked(inputs, row[: len(columns)]),
            _unpacked(targets, row[len(columns) :]),
            held[1],
        )
        state, predictions = raw_step(loop, held[0], given)
        return (state, jnp.array(False)), jnp.concatenate([predictions[h].ravel() for h in outputs])

    names = columns + _names(targets, "target ")
    library = Library(name, step, (state, np.False_), np.zeros(len(names), dtype))
    library.macro(
        "COLUMNS",
        len(names),
        comment("The numbers in a row. A class is its index.") + listed(names),
    )
    library.macro(
        "FORECASTS",
        len(_names(outputs)),
        comment("The numbers in a prediction.") + listed(_names(outputs)),
    )
    by_row(
        library,
        "Predicts from the row's inputs, and learns from its targets. NaN is a missing one.",
    )
    return library


def _of_an_agent(agent: Agent, state: AgentState, name: str) -> Library:
    algorithm, blank = agent._algorithm, live.blank_outcome(agent._algorithm, state.params.dtype)
    like: PyTree = blank.observation

    def step(function: PyTree, state: AgentState, given: Outcome) -> PyTree:
        return function(
            algorithm,
            state,
            given._replace(observation=_unpacked(like, jnp.asarray(given.observation))),
        )

    names, steps = _names(like), [partial(step, live.act), partial(step, live.learn)]
    given = blank._replace(observation=np.zeros(len(names), state.params.dtype)), np.int32(0)
    library = Library(name, one_of(steps), state, given)
    (seen, reward, ended, cut, which), (action, figure) = (
        library.program.inputs,
        library.program.outputs,
    )
    library.macro(
        "OBSERVATIONS", len(names), comment("The numbers in an observation.") + listed(names)
    )
    kind = "The numbers in an action." if algorithm.rule.continuous else "An action is one index."
    library.macro("ACTIONS", action.size, comment(kind))
    observed = copied_in(seen, "observation")
    library.function(
        "act",
        "Draws an action. It starts from rest if the last outcome ended an episode.",
        ["const float *observation", "float *action"],
        [
            *observed,
            f"*({ended.in_c}) = 0;",
            f"*({which.in_c}) = 0;",
            "step(m);",
            *copied_out(action, "action"),
        ],
    )
    outcome = zip(
        (reward, ended, cut, which), ("reward", "terminated != 0", "truncated != 0", 1), strict=True
    )
    library.function(
        "learn",
        "Learns from what the last action led to, and gives the TD error.",
        ["const float *observation", "float reward", "int terminated", "int truncated"],
        [
            *observed,
            *(f"*({slot.in_c}) = {value};" for slot, value in outcome),
            "step(m);",
            f"return (float)*({figure.in_c});",
        ],
        gives="float",
    )
    return library
