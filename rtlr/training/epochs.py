"""One compiled epoch: a scan over minibatches, each of which starts from rest."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, PyTree

from rtlr.network.arguments import swap_time_and_batch
from rtlr.network.forward import PADDING
from rtlr.network.params import Params
from rtlr.training import clock, losses, updates
from rtlr.training.batches import Steps
from rtlr.training.gradients import Objective
from rtlr.training.learner import Learner, LearnerState, with_statistics
from rtlr.trees import Static, Struct, select


class Progress(Struct):
    """What lasts from one minibatch to the next.

    The clock counts time steps when online, and minibatches when offline.
    """

    params: Params
    opt_state: PyTree
    clock: Array
    divergence: Array


class Epochs(Static):
    """Training on sequences of `length` steps: online if `update_every` is given."""

    def __init__(
        self, objective: Objective, optimizer: Any, length: int, update_every: int | None
    ) -> None:
        self.objective, self.optimizer, self.learner = objective, optimizer, None
        updates.check_optimizer(optimizer)
        if update_every is not None:
            method = objective.method._for_sequences_of(length, update_every)
            self.learner = Learner(
                objective.net, method, optimizer, objective.loss.spec, update_every
            )
        self._identify_by(objective, optimizer, self.learner)

    def init(self, params: Params) -> Progress:
        opt_state = updates.init_optimizer(self.optimizer, params)
        return Progress(params, opt_state, clock.at(0), clock.at(-1))

    @partial(jax.jit, static_argnames="batch_size")
    def run(
        self, progress: Progress, data: Steps, key: Array, batch_size: int
    ) -> tuple[Progress, Array]:
        """One epoch over (sequences, time, ...), and the loss met on the way."""
        order_key, key = jax.random.split(key)
        chosen = _minibatches(len(data.inputs), batch_size, order_key)

        def minibatch(progress: Progress, drawn: tuple[Array, Array]) -> tuple[Progress, Array]:
            steps = data if len(chosen) == 1 else _take(data, drawn[0])
            learn = self._offline if self.learner is None else self._online
            return learn(progress, swap_time_and_batch(steps, batch_size), batch_size, drawn[1])

        progress, errors = lax.scan(
            minibatch, progress, (chosen, jax.random.split(key, len(chosen)))
        )
        return progress, losses.mean(errors.sum(), losses.count(data.targets), jnp.nan)

    @jax.jit
    def loss(self, params: Params, data: Steps) -> Array:
        """The loss in evaluation mode."""
        sequences = len(data.inputs)
        steps = swap_time_and_batch(data, sequences)
        return self.objective.value(params, steps, sequences, None, train=False)

    def _offline(
        self, progress: Progress, steps: Steps, batch_size: int, key: Array
    ) -> tuple[Progress, Array]:
        objective = self.objective
        error, totals, trace = objective.gradient(progress.params, steps, batch_size, key)
        old = with_statistics(progress.params, trace), progress.opt_state
        new = updates.propose(
            objective.net._graph,
            self.optimizer,
            *old,
            totals.mean(),
            value=losses.mean(error, totals.count, 0),
            value_fn=lambda params: objective.value(params, steps, batch_size, key, train=True),
        )
        (params, opt_state), failed = updates.accept(
            (totals.count > 0) & (progress.divergence[0] < 0), new, old
        )
        divergence = select(failed, progress.clock, progress.divergence)
        return Progress(params, opt_state, clock.later(progress.clock, 1), divergence), error

    def _online(
        self, progress: Progress, steps: Steps, batch_size: int, key: Array
    ) -> tuple[Progress, Array]:
        assert self.learner is not None
        state: LearnerState = self.learner.init(progress.params, batch_size, key).replace(
            opt_state=progress.opt_state, clock=progress.clock, divergence=progress.divergence
        )
        state, out = self.learner._scan(state, steps, close=True)
        error = jnp.where(out.count > 0, out.loss * out.count.astype(out.loss.dtype), 0).sum()
        return Progress(state.params, state.opt_state, state.clock, state.divergence), error


def _minibatches(sequences: int, batch_size: int, key: Array) -> Int[Array, "minibatches batch"]:
    """A shuffle of the sequences, where -1 fills up the last minibatch."""
    order = jax.random.permutation(key, sequences)
    return jnp.pad(order, (0, -sequences % batch_size), constant_values=-1).reshape(-1, batch_size)


def _take(data: Steps, chosen: Int[Array, " batch"]) -> Steps:
    steps = jax.tree.map(lambda leaf: leaf[chosen], data)
    if len(data.inputs) % len(chosen) == 0:
        return steps
    real, present = chosen >= 0, steps.targets.present
    resets = jnp.zeros(present.shape[:2], jnp.int8) if steps.resets is None else steps.resets
    return Steps(
        steps.inputs,
        steps.targets._replace(present=select(real, present, jnp.zeros_like(present))),
        select(real, resets, jnp.full_like(resets, PADDING)),
    )
