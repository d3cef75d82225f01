"""One stage of a run's training, for a group of seeds: its data and its programs."""

from collections.abc import Sequence
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from rtlr._util.memory import bytes_of
from rtlr._util.trees import at_index
from rtlr.forecast.learners import State, Steps
from rtlr.optimizers.base import as_optimizer
from rtlr.runner.data.feed import Feed, Window
from rtlr.runner.jobs.programs import WINDOW, programs_of, steps_at_once
from rtlr.runner.plan.plan import Plan

_MOST_VALIDATED = 2**14


class Stage:
    """`keys` has one for each seed and learner."""

    def __init__(self, plan: Plan, seeds: Sequence[int]) -> None:
        self.plan, self.feed = plan, Feed(plan, seeds)
        self.is_online = plan.training.mode == "online"
        self._sequences: PyTree = (
            None if self.is_online else jax.device_put(self.feed.training_sequences())
        )
        self._streams = self.feed.training_streams() if plan.training.streams else None
        self.keys = jnp.stack(
            [jnp.stack([_key(seed, start) for start in plan.mixture.starts]) for seed in seeds]
        )
        # Weakly typed, like the numbers that they stand for.
        self._rates = {
            name: jnp.stack([jnp.stack([jnp.asarray(value) for value in each])] * len(seeds))
            for name, each in plan.mixture.rates(plan.optimizer_spec).items()
        }
        spec = self.feed.scalings[0].scaler.spec
        self.programs = programs_of(plan, spec, self._sequences and self._sequences.shape[1:3])

    def arguments(
        self, work: str, epoch: int, start: int, stop: int
    ) -> tuple[tuple[PyTree, ...], Window | None]:
        """Those of a chunk's work, for all seeds, and its window."""
        if work == "epoch":
            epochs = np.full(len(self.keys), epoch, np.int32)
            return (self._rates, self._sequences, self.keys, epochs), None
        if self._streams is not None and work == "streams":
            count, length = self._streams.shape[2], self._streams.shape[1]
            times = (start + np.arange(0, steps_at_once(self.plan), count)) // count
            steps = np.full(len(self.keys), (stop - start) // count, np.int32)
            return (
                self._rates,
                at_index(self._streams, np.s_[:, times.clip(max=length - 1)]),
                steps,
            ), None
        learns = work == "learn"
        window = self.feed.window(
            start, stop, WINDOW if learns else self.programs.scoring[0], epoch
        )
        return (*[self._rates] * learns, self.feed.steps(window, learns)), window

    @cached_property
    def validation(self) -> list[tuple[Steps, Window]]:
        """The start of the validation part, after a run-in from rest."""
        plan, length = self.plan, self.programs.scoring[0]
        start, stop = (
            max(plan.train_end - WINDOW, 0),
            min(plan.test_start, plan.train_end + _MOST_VALIDATED),
        )
        windows = [
            self.feed.window(t, min(t + length, stop), length) for t in range(start, stop, length)
        ]
        windows[0].now.resets[:, 0] = windows[0].due.resets[:, 0] = True
        return [(self.feed.steps(window, learns=False), window) for window in windows]

    def rehearse(self, work: str) -> int:
        """Traces the work. Gives the bytes of the states, and of a chunk's data and outputs."""
        graph = self.plan.graph
        arguments, window = self.arguments(work, 0, 0, min(WINDOW, self.plan.train_end))
        self.programs.rehearse(work, self.keys, *arguments)
        outputs = WINDOW * self.keys.size * sum(map(graph.size, graph.heads))
        held = self.programs.bytes_of_one * len(self.keys) + outputs * self.plan.dtype.itemsize
        return held + bytes_of((arguments, window and window.now))

    def has_converged(self, state: State) -> np.ndarray:
        """For each seed."""
        each = as_optimizer(self.plan.optimizer).has_converged(state.learning.opt_state)
        return np.asarray(np.broadcast_to(each, self.keys.shape).all(axis=1))

    def steps_in(self, ticks: int) -> int:
        """The steps of data that a learner has seen. Offline, its clock counts minibatches."""
        if self.is_online:
            return ticks * (self.plan.training.streams or 1)
        per_epoch = -(-self._sequences.shape[1] // self.programs.epochs({}).batch_size)
        return ticks * self.plan.train_end // per_epoch


def _key(seed: int, start: int) -> jax.Array:
    key = jax.random.key(seed)
    return jax.random.fold_in(key, 2**30 + start) if start else key
