"""Trains and scores one run for a group of seeds, together under vmap, a chunk at a time.

The chunks depend on the config alone, so a job that goes on from a checkpoint does the same
arithmetic as one that was never stopped.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, islice
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from rtlr._util.memory import bytes_of
from rtlr._util.settings import Json, as_data
from rtlr._util.trees import at_index
from rtlr.forecast.learners import State
from rtlr.learning.online import clock
from rtlr.network.params import Params
from rtlr.runner.jobs.checkpoint import chunks_done, read_checkpoint, write_checkpoint
from rtlr.runner.jobs.checks import check_updates
from rtlr.runner.jobs.programs import WINDOW, steps_at_once
from rtlr.runner.jobs.saved import model_of
from rtlr.runner.jobs.stage import Stage
from rtlr.runner.plan.plan import Plan
from rtlr.runner.scoring.metrics import GRADIENT_ERROR, Metrics
from rtlr.runner.scoring.report import Report
from rtlr.storage.archive import Damaged


class Chunk(NamedTuple):
    """Steps from `start` to `stop`: to "learn" from, to learn from as "streams" side by side,
    to "predict", or one offline "epoch".

    Attributes:
        epoch: counted through all stages.
    """

    work: str
    epoch: int
    start: int
    stop: int
    stage: int


class Outcome(NamedTuple):
    """One seed's. `save` writes its model. `outputs` has all that it predicted, for an ensemble."""

    seed: int
    record: dict[str, Json]
    save: Callable[[Path], None]
    outputs: dict[str, np.ndarray] | None


def chunks(plan: Plan) -> Iterator[Chunk]:
    def windows(work: str, start: int, stop: int) -> Iterator[Chunk]:
        for t in range(start, stop, WINDOW):
            yield Chunk(work, epoch, t, min(t + WINDOW, stop), stage)

    end, epoch = plan.train_end, -1
    for stage, own in enumerate(plan.stages):
        for _ in range(own.training.epochs):
            epoch += 1
            if streams := own.training.streams:
                last, size = (end - plan.lag) // streams * streams, steps_at_once(own)
                for t in range(0, last, size):
                    yield Chunk("streams", epoch, t, min(t + size, last), stage)
            elif own.training.mode == "online":
                yield from windows("learn", 0, end)
            else:
                yield Chunk("epoch", epoch, 0, end, stage)
    start = end if plan.training.mode == "online" else 0
    start = max(end - WINDOW, 0) if plan.training.streams else start  # A run-in from rest.
    yield from windows("learn" if plan.learns_test else "predict", start, plan.facts.steps)


class Job:
    def __init__(self, plan: Plan, seeds: Sequence[int]) -> None:
        self.plan, self.seeds = plan, list(seeds)
        self.stages = [Stage(own, seeds) for own in plan.stages]
        self._last, self.feed = self.stages[-1], self.stages[-1].feed
        # The curve counts epochs if all are offline, and otherwise steps.
        self._epoch = plan.train_end if any(each.is_online for each in self.stages) else 1
        span = self._epoch * sum(own.training.epochs for own in plan.stages)
        span += (plan.facts.steps - plan.train_end) * plan.learns_test
        has_errors = any(each.programs.reports_gradient_error for each in self.stages)
        self.metrics = Metrics(plan, self.feed, span, has_errors)

    @property
    def costs(self) -> dict[str, int]:
        """The last stage's, with the most memory and operations that any stage needs."""
        each = [stage.programs.costs for stage in self.stages]
        return each[-1] | {k: max(own[k] for own in each) for k in ("state_bytes", "operations")}

    def rehearse(self) -> int:
        """Traces all that training would do, to meet its errors now.

        Gives the bytes that the job holds: its states, a chunk's data and outputs, and the scores.
        """
        for stage in self.stages:
            check_updates(stage.feed)
        self.stages[0].feed.start()
        by_stage = groupby(chunks(self.plan), attrgetter("stage"))
        held = (self.stages[i].rehearse(next(own).work) for i, own in by_stage)
        return sum(held) + bytes_of(self.metrics.arrays)

    def run(
        self, checkpoint: Path, every: float, on_progress: Callable[[int], object]
    ) -> Iterator[Outcome]:
        """Gives each seed's record and model. Saves a checkpoint `every` so many seconds."""
        state, stage, done = self._resume(checkpoint)
        next_save, validated = time.monotonic() + every, self._validated()
        left = [(i, chunk) for i, chunk in enumerate(chunks(self.plan), 1) if i > done]
        left = [(i, chunk) for i, chunk in left if not self._is_forgotten(chunk)]
        passed = sum(c.stop - c.start for c in chunks(self.plan))
        passed -= sum(chunk.stop - chunk.start for _, chunk in left)
        on_progress(passed * len(self.seeds))
        for count, chunk in self._joined(left):
            if chunk.stage != stage:
                state, stage = self._handed_on(state, *self.stages[stage : stage + 2]), chunk.stage
            state = self._do(chunk, state)
            if count in validated:
                self._validate(chunk, state)
            if (began := time.monotonic()) >= next_save:
                write_checkpoint(checkpoint, self.plan.net, state, self.metrics.arrays, count)
                # A large state is saved less often, so that saving takes a small share.
                ended = time.monotonic()
                next_save = ended + (every and max(every, 10 * (ended - began)))
            on_progress((chunk.stop - chunk.start) * len(self.seeds))
        yield from self._results(state)

    def _joined(self, counted: list[tuple[int, Chunk]]) -> Iterator[tuple[int, Chunk]]:
        """Joins the chunks that predict, so that a batch has many sequences to score."""
        for work, group in groupby(counted, lambda each: each[1].work):
            own, size = (
                list(group),
                self._last.programs.scoring[0] // WINDOW if work == "predict" else 1,
            )
            for i in range(0, len(own), size):
                count, last = own[i : i + size][-1]
                yield count, last._replace(start=own[i][1].start)

    def _validated(self) -> set[int]:
        """The counts of the chunks after which the validation part is scored."""
        plan, points = self.plan, self.plan.validation_points
        total = sum(c.work != "predict" and c.start < plan.train_end for c in chunks(plan))
        return {-(-total * (point + 1) // points) for point in range(points)}

    def _validate(self, chunk: Chunk, state: State) -> None:
        stage, results = self.stages[chunk.stage], []
        state = jax.tree.map(jnp.copy, state)  # A program uses up the one that it is given.
        for steps, window in stage.validation:
            state, outputs = self._compiled(stage, "predict", state, steps)(state, steps)
            results.append((window, jax.device_get(outputs)))
        done = chunk.epoch * self.plan.train_end + chunk.stop
        self.metrics.add_validation((done - 1) * self._epoch // self.plan.train_end, results)

    def _is_forgotten(self, chunk: Chunk) -> bool:
        """Whether it predicts training steps that a reset parts from all that are scored."""
        # A skipped step would leave the random keys of later ones to depend on the other seeds.
        is_plain = chunk.work == "predict" and not self.plan.graph.drawing(train=False)
        return is_plain and chunk.stop <= self.feed.last_start

    def _resume(self, checkpoint: Path) -> tuple[State, int, int]:
        """Also gives the stage that the state is of, and how many chunks are done."""
        if not checkpoint.exists():
            first, start = self.stages[0], self.stages[0].feed.start()
            return self._begun(first, at_index(start, np.s_[:, None])), 0, 0
        try:
            done = chunks_done(checkpoint)
            stage = max((chunk.stage for chunk in islice(chunks(self.plan), done)), default=0)
            own = self.stages[stage]
            loop = own.plan.loop() if own.is_online else None
            state, self.metrics.arrays = read_checkpoint(
                checkpoint, self.plan.net, loop, self._begun(own, None), self.metrics.arrays
            )
        except Damaged as error:
            remedy = "Delete it, and the same command trains that run from its start"
            raise Damaged(checkpoint, remedy) from error
        return jax.tree.map(jnp.array, state), stage, done

    def _begun(self, stage: Stage, weights: Params | None) -> State:
        if weights is not None:
            shape = stage.keys.shape
            weights = jax.tree.map(lambda w: jnp.broadcast_to(w, shape + w.shape[2:]), weights)
        return self._compiled(stage, "init", stage.keys, weights)(stage.keys, weights)

    def _handed_on(self, state: State, earlier: Stage, later: Stage) -> State:
        """A learner that has diverged stays so, from the first step of the later stage."""
        new = self._begun(later, jax.vmap(earlier.programs.weights)(state))
        divergence = jnp.where(state.learning.divergence[..., :1] < 0, new.learning.divergence, 0)
        return new.replace(learning=new.learning.replace(divergence=divergence))

    def _compiled(self, stage: Stage, name: str, *arguments: PyTree) -> Callable[..., PyTree]:
        began = time.perf_counter()
        compiled = stage.programs.compiled(name, self.plan.variant.label, *arguments)
        self.metrics.arrays["compile_seconds"] += time.perf_counter() - began
        return compiled

    def _do(self, chunk: Chunk, state: State) -> State:
        stage = self.stages[chunk.stage]
        goes_on = ~stage.has_converged(state)
        if chunk.work == "epoch" and not goes_on.any():
            return state
        arguments, window = stage.arguments(*chunk[:4])
        compiled = self._compiled(stage, chunk.work, state, *arguments)
        began = time.perf_counter()
        state, result = jax.block_until_ready(compiled(state, *arguments))
        seconds, result = time.perf_counter() - began, jax.device_get(result)
        if chunk.work == "streams":
            position, streams = (
                chunk.epoch * self.plan.train_end + chunk.start,
                stage.plan.training.streams or 1,
            )
            result = at_index(result, np.s_[:, : (chunk.stop - chunk.start) // streams])
            self.metrics.add_streams(position, result, streams, seconds)
        elif window is None:
            self.metrics.add_epoch((chunk.epoch + 1) * self._epoch - 1, result, goes_on, seconds)
        else:
            terms = self.metrics.add_predictions(window, result)
            if chunk.work == "learn":
                position = chunk.epoch * self.plan.train_end + chunk.start
                self.metrics.add_to_curve(position, terms, seconds)
                if (errors := result.diagnostics.get(GRADIENT_ERROR)) is not None:
                    worst = errors.max(axis=1)[:, : chunk.stop - chunk.start]
                    self.metrics.add_gradient_errors(position, worst)
        self.metrics.arrays["run_seconds"] += seconds
        return state

    def _results(self, states: State) -> Iterator[Outcome]:
        plan, programs = self.plan, self._last.programs
        weights = jax.device_get(jax.vmap(programs.weights)(states))
        states = jax.device_get(states.replace(parked=None))
        for i, seed in enumerate(self.seeds):
            state = at_index(states, i)
            # A mixture goes on as long as any of its learners does.
            diverged_at = clock.read(state.learning.divergence)
            step = int(diverged_at.max()) if diverged_at.min() >= 0 else -1
            if step >= 0:
                earlier = sum(own.training.epochs for own in plan.stages[:-1])
                step = earlier * plan.train_end + self._last.steps_in(step)
            report = Report(self.metrics, i)
            record = report.record(step, plan.train_end // self._epoch)
            record["summary"] |= self.costs
            if plan.training.bad_steps == "skip":
                record["summary"]["skipped_steps"] = int(state.learning.skipped.max())
            model = model_of(plan, self.feed.scalings[i].scaler, at_index(weights, i), state)
            yield Outcome(seed, as_data(record), model.save, report.arrays.get("outputs"))
