"""Compiles a run's work. Runs that differ only in rates share it, so a sweep compiles once."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from rtlr._util.control_flow import largest
from rtlr._util.memory import KEEP_LESS, bytes_of, check_fits, check_plan
from rtlr._util.settings import as_data
from rtlr._util.trees import Shape, at_index
from rtlr.analysis.costs import cost_of
from rtlr.forecast.learners import Outputs, Rates, State, Steps
from rtlr.forecast.outliers import Peaks
from rtlr.forecast.series import batch_size_for
from rtlr.forecast.spec import Spec
from rtlr.learning.examples import Examples
from rtlr.learning.offline.epochs import Epochs
from rtlr.learning.offline.gradients import Objective
from rtlr.learning.online.state import Output
from rtlr.network.params import Params
from rtlr.optimizers.base import as_optimizer
from rtlr.optimizers.trainable import trainable_positions
from rtlr.runner.config.optimizer import optimizer_from, without_rates
from rtlr.runner.config.parts import LINEAR_PATH
from rtlr.runner.plan.plan import Plan
from rtlr.runner.scoring.metrics import GRADIENT_ERROR
from rtlr.sensitivity.sharding import mesh_in

WINDOW = 1024
"""The steps in a chunk."""
_SMALLER_PIECES = "Set a smaller training.batch_size or training.sequence_length."
_MOST_SHARED, _MOST_WINDOWS, _MOST_NUMBERS = 16, 16, 2**20
_SHARED: ContextVar[dict[str, "Programs"]] = ContextVar("shared")


@contextmanager
def sharing_programs() -> Iterator[None]:
    """Lasts one experiment, since the user's code may change before the next."""
    token = _SHARED.set({})
    try:
        yield
    finally:
        _SHARED.reset(token)


def steps_at_once(plan: Plan) -> int:
    """Those of a chunk of training, in all streams together."""
    streams = plan.training.streams or 1
    return max(WINDOW // streams, 16) * streams


def programs_of(plan: Plan, spec: Spec, sequences: Shape | None) -> "Programs":
    """Offline, `sequences` is the count and the length of those for training."""
    settings = plan.settings | {"optimizer": without_rates(plan.optimizer_spec), "budget": None}
    key, shared = json.dumps(as_data([settings, sequences, plan.backend])), _SHARED.get({})
    if key not in shared and len(shared) == _MOST_SHARED:
        del shared[next(iter(shared))]
    return shared.setdefault(key, Programs(plan, spec, sequences))


def _with_arguments_placed(compiled: jax.stages.Compiled, *arguments: PyTree) -> PyTree:
    """On a mesh, a program may give a state back split in another way than it takes one."""
    return compiled(*jax.device_put(arguments, compiled.input_shardings[0]))


class Programs:
    """`init` and each kind of work are for one seed, and are compiled for a group."""

    def __init__(self, plan: Plan, spec: Spec, sequences: Shape | None) -> None:
        self._plan, self._spec, self._sequences = plan, spec, sequences
        self._learners = plan.learners(plan.mixture.size)
        self._compiled: dict[tuple[str, int, bool], jax.stages.Compiled] = {}
        self._is_rehearsed = False

    @cached_property
    def template(self) -> State:
        keys = jax.eval_shape(lambda: jax.random.split(jax.random.key(0), self._plan.mixture.size))
        return jax.eval_shape(self.init, keys)

    @cached_property
    def bytes_of_one(self) -> int:
        """What one seed holds while it learns."""
        state = self.template
        held = bytes_of((state.learning, state.parked and state.parked.learning))
        if self._sequences is None:
            return held
        first_trace = jax.vmap(self.epochs({}).first_trace, (0, None))
        return held + bytes_of(
            jax.eval_shape(first_trace, state.learning.params, jax.random.key(0))
        )

    @cached_property
    def costs(self) -> dict[str, int]:
        """One seed's. Operations and updates are counted by the steps of the data."""
        plan, batch = self._plan, self._plan.training.streams
        if self._sequences is None:
            method, every = plan.loop().method, plan.loop().update_every
        else:
            epochs, every = self.epochs({}), self._sequences[1]
            method, batch = epochs.method, epochs.batch_size
        operations = cost_of(plan.net, method, batch, plan.dtype).operations
        return {
            "state_bytes": self.bytes_of_one,
            "operations": plan.mixture.size * operations // (batch or 1),
            "parameters": len(trainable_positions(plan.graph)),
            "update_every": every * (batch or 1),
        }

    @cached_property
    def reports_gradient_error(self) -> bool:
        if self._sequences is not None:
            return False
        plan, graph = self._plan, self._plan.graph
        batch = [plan.training.streams] if plan.training.streams else []
        dy = {head: np.zeros((*batch, *graph.shapes[head]), plan.dtype) for head in graph.heads}
        diagnose = partial(plan.loop().method.diagnose, plan.net, dy=graph.as_outputs(dy))
        return GRADIENT_ERROR in jax.eval_shape(jax.vmap(diagnose), self.template.learning.trace)

    @cached_property
    def scoring(self) -> tuple[int, int]:
        """How many steps `predict` takes at a time, and how many sequences side by side."""
        plan, graph = self._plan, self._plan.graph
        width = sum(map(graph.size, [*graph.inputs, *graph.heads]))
        length = WINDOW * int(np.clip(_MOST_NUMBERS // (WINDOW * width), 1, _MOST_WINDOWS))
        length = min(length, WINDOW * -(-plan.facts.steps // WINDOW))
        resets = plan.parts.reader(0, 0).take(min(length, plan.facts.steps)).resets
        is_one_stream = plan.parts.series_count == 1 and mesh_in(plan.method) is None
        batch_size = batch_size_for(graph, resets, length) if is_one_stream else 1
        return (length if batch_size > 1 else WINDOW), batch_size

    def rehearse(self, name: str, keys: Array, *arguments: PyTree) -> None:
        """Traces the work, to meet its errors now."""
        if not self._is_rehearsed:
            check_fits("The state of one seed", bytes_of(self.template), KEEP_LESS)
            state = jax.eval_shape(jax.vmap(self.init), keys)
            jax.eval_shape(jax.vmap(getattr(self, name)), state, *arguments)
            self._is_rehearsed = True

    def compiled(self, name: str, label: str, *arguments: PyTree) -> Callable[..., PyTree]:
        """The method of that name, for as many seeds as the arguments have."""
        key = name, len(jax.tree.leaves(arguments)[0]), arguments[-1] is None
        if key not in self._compiled:
            donated = () if name == "init" else 0
            jitted = jax.jit(jax.vmap(getattr(self, name)), donate_argnums=donated)
            compiled = jitted.lower(*arguments).compile()
            advice = KEEP_LESS if self._sequences is None else f"{_SMALLER_PIECES} {KEEP_LESS}"
            check_plan(f"run {label!r}", compiled, advice)
            self._compiled[key] = compiled
        if mesh_in(self._plan.method) is None:
            return self._compiled[key]
        return partial(_with_arguments_placed, self._compiled[key])

    def epochs(self, rates: Rates) -> Epochs:
        assert self._sequences is not None
        plan, (count, length) = self._plan, self._sequences
        optimizer = optimizer_from(plan.optimizer_spec, rates) if rates else plan.optimizer
        batch_size = min(plan.training.batch_size or count, count)
        return Epochs(
            Objective(plan.net, plan.method, plan.losses), optimizer, length, batch_size, None
        )

    def init(self, keys: Array, start: Params | None = None) -> State:
        """Takes a key for each learner, and each one's weights, with NaN for those to draw."""
        plan, learners = self._plan, self._learners
        params = jax.vmap(self._first_weights)(keys)
        if plan.net is not plan.written_net:
            path = params.layers[LINEAR_PATH]
            path["shares"] = plan.mixture.shares_in_path(path["shares"])
        if start is not None:
            params = jax.tree.map(lambda w, drawn: jnp.where(jnp.isnan(w), drawn, w), start, params)
        if self._sequences is None:
            known = self._spec.learning.peaks
            peaks = Peaks.of({k: len(v) for k, v in known.items()}, known, plan.dtype)
            keys = jax.vmap(jax.random.fold_in, (0, None))(keys, 2)
            state = learners.init(params, keys, peaks if known else None, plan.training.streams)
        else:
            progress = jax.vmap(self.epochs({}).init)(params, keys)
            state = learners.init(params, None).replace(learning=progress)
        return learners.with_room_for(plan.parts.series_count, state)

    def _first_weights(self, key: Array) -> Params:
        """An idle input's weights get no gradient, so they start at 0, where they do nothing."""
        plan, params = self._plan, self._plan.net.init(key, self._plan.dtype)
        for pair, link in plan.graph.links.items() if self._spec.idle else ():
            if link.source in plan.graph.inputs and link.connection.kind == "full":
                features = np.arange(plan.facts.inputs)[plan.ports[link.source].places]
                if len(features) == plan.graph.size(link.source):
                    is_used = np.tile(~np.isin(features, self._spec.idle), len(link.delays))
                    weight = params.weights[pair]
                    rows = weight.reshape(len(is_used), -1) * is_used[:, None]
                    params.weights[pair] = rows.reshape(weight.shape)
        return params

    def epoch(
        self, state: State, rates: Rates, data: Examples, keys: Array, epoch: Array
    ) -> tuple[State, Array]:
        key = jax.random.fold_in(keys[0], epoch + 2)
        learning, loss = self.epochs(at_index(rates, 0)).run(at_index(state.learning, 0), data, key)
        return state.replace(learning=at_index(learning, None)), loss

    def learn(self, state: State, rates: Rates, steps: Steps) -> tuple[State, Outputs]:
        return self._learners.learn(state, rates, steps)

    def streams(
        self, state: State, rates: Rates, data: Examples, count: Array
    ) -> tuple[State, Output]:
        loop = self._plan.loop(at_index(rates, 0), self._learners.backend)
        learning, output = loop.run(at_index(state.learning, 0), data, steps=largest(count))
        return state.replace(learning=at_index(learning, None)), output.replace(prediction=None)

    def predict(self, state: State, steps: Steps) -> tuple[State, Outputs]:
        return self._learners.predict(state, self.weights(state), steps, self.scoring[1])

    def weights(self, state: State) -> Params:
        """Each learner's, to predict with."""
        evaluated = partial(as_optimizer(self._plan.optimizer).for_evaluation, self._plan.graph)
        return jax.vmap(evaluated)(state.learning.params, state.learning.opt_state)
