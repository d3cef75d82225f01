"""Trains one run's agents for a group of seeds."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from rtlr._util.memory import bytes_of
from rtlr._util.settings import Json, as_data
from rtlr._util.trees import at_index, stacked
from rtlr.agents import runs
from rtlr.agents.environments import Environment
from rtlr.agents.state import AgentState
from rtlr.analysis.costs import cost_of
from rtlr.native.tracing import plain
from rtlr.native.tracing import restored as with_keys
from rtlr.network.graph import graph_of
from rtlr.optimizers.trainable import trainable_positions
from rtlr.runner.jobs.job import Outcome
from rtlr.runner.plan.agent_plan import AgentPlan
from rtlr.runner.scoring.returns import Returns
from rtlr.storage.archive import read_archive, write_archive
from rtlr.storage.checkpoints import save_state
from rtlr.storage.meaning import arrays_of, restored
from rtlr.storage.names import Unread

_CHUNK, _HOLDS = 2**14, "agents in progress"


class AgentJob:
    """A point of a grid is chosen by a twin of each seed, which has random keys of its own."""

    def __init__(self, plan: AgentPlan, seeds: Sequence[int]) -> None:
        self.plan, self.seeds, self._algorithm = plan, list(seeds), plan.agent._algorithm
        keys = [jax.random.key(seed) for seed in seeds]
        twins = [jax.random.fold_in(key, 2**30) for key in keys] * plan.is_chosen_among
        self._keys = jnp.stack(keys + twins)
        self._returns = Returns(len(self._keys), plan.training.steps)

    def _init(self, key: Array) -> AgentState:
        weights_key, agent_key = jax.random.split(key)
        params = self.plan.net.init(weights_key, jnp.dtype(self.plan.training.dtype))
        return self.plan.agent.init(params, agent_key)

    def rehearse(self) -> int:
        """Meets the errors of training now, and gives the bytes that the job holds."""
        plan, key = self.plan, self._keys[0]
        if isinstance(plan.environment, Environment):
            jax.eval_shape(
                lambda: runs.run_compiled(
                    self._algorithm, "xla", self._init(key), plan.environment, 1
                )
            )
            return len(self._keys) * (bytes_of(jax.eval_shape(self._init, key)) + 32 * _CHUNK)
        runs.run_step_by_step(self._algorithm, "xla", self._init(key), plan.environment, 1)
        return 2**62  # Its seeds gain nothing by running together.

    def run(
        self, checkpoint: Path, every: float, on_progress: Callable[[int], object]
    ) -> Iterator[Outcome]:
        if isinstance(self.plan.environment, Environment):
            states = self._compiled_runs(checkpoint, every, on_progress)
        else:
            states = [self._run_beside_gymnasium(i) for i in range(len(self._keys))]
            on_progress(self.plan.training.steps * len(self.seeds))
        for i, seed in enumerate(self.seeds):
            save = partial(save_state, learner=self.plan.agent, state=states[i])
            yield Outcome(seed, as_data(self._record(i, states)), save, None)

    def _run_beside_gymnasium(self, i: int) -> AgentState:
        """Such an environment cannot be stored, so there is no checkpoint within a seed."""
        plan, began = self.plan, time.perf_counter()
        state, seen = plan.agent.run(
            self._init(self._keys[i]), plan.environment, plan.training.steps
        )
        self._returns.add(
            i, 0, np.asarray(seen.raw_reward), seen.ended, time.perf_counter() - began
        )
        return state

    def _compiled_runs(
        self, checkpoint: Path, every: float, on_progress: Callable[[int], object]
    ) -> list[AgentState]:
        plan, lanes, steps = self.plan, range(len(self._keys)), self.plan.training.steps
        given, times = (self._algorithm, plan.environment), np.arange(_CHUNK, dtype=np.int32)
        both = jax.jit(jax.vmap(lambda key: runs.begun(*given, self._init(key))))(self._keys)
        done = 0
        if checkpoint.exists():
            both, done = self._resumed(checkpoint, both)
        began, one = time.perf_counter(), partial(runs.go_on, *given, plan.backend)
        go_on = jax.jit(jax.vmap(one, (0, None, None))).lower(both, times, times[0]).compile()
        self._returns.arrays["compile_seconds"] += time.perf_counter() - began
        on_progress(done * len(self.seeds))
        next_save = time.monotonic() + every
        for start in range(done, steps, _CHUNK):
            began, count = time.perf_counter(), min(_CHUNK, steps - start)
            both, seen = go_on(both, start + times, np.int32(count))
            rewards, ended = (np.asarray(each)[:, :count] for each in (seen.reward, seen.ended))
            seconds = (time.perf_counter() - began) / len(lanes)
            for i in lanes:
                self._returns.add(i, start, rewards[i], ended[i], seconds)
            if time.monotonic() >= next_save:
                arrays = arrays_of(plan.net, self._stored(both))
                write_archive(checkpoint, _HOLDS, {"done": start + count}, arrays)
                next_save = time.monotonic() + every
            on_progress(count * len(self.seeds))
        return self._stored(both)["agents"]

    def _stored(self, both: PyTree) -> PyTree:
        states = jax.device_get(both[0])
        agents = [at_index(states, i) for i in range(len(self._keys))]
        return {"agents": agents, "episodes": plain(both[1]), "returns": self._returns.arrays}

    def _resumed(self, checkpoint: Path, first: PyTree) -> tuple[PyTree, int]:
        archive = read_archive(checkpoint, _HOLDS)
        stored = restored(self.plan.net, self._stored(first), Unread(checkpoint, archive.arrays))
        self._returns.arrays = jax.tree.map(np.array, stored["returns"])
        both = stacked(stored["agents"]), with_keys(first[1], stored["episodes"])
        return both, archive.about["done"]

    def _record(self, i: int, states: list[AgentState]) -> dict[str, Json]:
        plan, returns, twin = self.plan, self._returns, i + len(self.seeds)

        def score(i: int) -> float:
            return returns.of_the_last(i) if states[i].diverged_at < 0 else -np.inf

        status = "no episode ended" if np.isnan(score(i)) else "ok"
        if (step := int(states[i].diverged_at)) >= 0:
            status = f"diverged at step {step}"
        dtype, curve = jnp.dtype(plan.training.dtype), returns.curve(i)
        summary = {
            "status": status,
            "return": score(i),
            "validation_return": score(twin) if plan.is_chosen_among else np.nan,
            "episodes": curve["count"].sum(),
            "compile_seconds": returns.arrays["compile_seconds"],
            "run_seconds": curve["seconds"][-1],
            "seeds_together": len(self.seeds),
            "state_bytes": bytes_of(states[i]),
            "operations": cost_of(plan.net, self._algorithm.method, None, dtype).operations,
            "parameters": len(trainable_positions(graph_of(plan.net))),
            "update_every": 1,
        }
        return {"summary": summary, "curve": curve, "predictions": {}}
