"""Refuses a run that would end with the weights that it started with."""

import math
from collections.abc import Mapping

import jax
import numpy as np
import optax
from jaxtyping import PyTree

from rtlr._util.trees import nodes_of
from rtlr.learning.checks import check_accumulation, check_trainable
from rtlr.learning.loss.targets import Targets
from rtlr.network.params import Params
from rtlr.optimizers.base import as_optimizer
from rtlr.runner.config.build import ConfigError, at
from rtlr.runner.data.feed import Feed
from rtlr.runner.plan.plan import Plan
from rtlr.tasks.task import CHUNK


def check_updates(feed: Feed) -> None:
    plan = feed.plan
    try:
        check_trainable(plan.graph)
    except ValueError as error:
        raise ConfigError("network", str(error).removeprefix("net: ")) from error
    most = _online_updates(feed) if plan.training.mode == "online" else _offline_updates(feed)
    optimizer = as_optimizer(plan.optimizer)

    def start() -> tuple[Params, PyTree]:
        params = plan.net.init(jax.random.key(0), plan.dtype)
        return params, optimizer.init(plan.graph, params)

    if nodes_of(jax.eval_shape(start), optax.MultiStepsState):
        with at("optimizer"):
            check_accumulation(plan.graph, optimizer, *start(), most)


def _offline_updates(feed: Feed) -> int:
    """At most so many."""
    training, sequences = feed.plan.training, feed.training_sequences()
    if not _has_target({head: sequences.targets[head] for head in feed.plan.heads}).any():
        raise _no_target(feed.plan)
    count = sequences.shape[1]
    return training.epochs * math.ceil(count / (training.batch_size or count))


def _online_updates(feed: Feed) -> int:
    """At most so many."""
    plan = feed.plan
    every = plan.loop().update_every * (plan.training.streams or 1)
    if plan.losses.class_weights and every == 1:
        raise ConfigError(
            "training.class_weights",
            "expected several targets in an update, since it is a mean over their weights, and the "
            'weight of a single one cancels. Set training.update_every, or mode = "offline"',
        )
    end = plan.facts.steps if plan.training.test == "learning" else plan.train_end
    earlier_epochs = (plan.training.epochs - 1) * plan.train_end
    first = _first_arrival(feed, end)
    first += earlier_epochs if first >= plan.train_end else 0
    # An interval goes on from one epoch into the next, and one that never ends is not used.
    if (update := (first // every + 1) * every) > earlier_epochs + end:
        key = "training.update_every" if plan.training.update_every else "method.stride"
        raise ConfigError(
            key,
            f"expected an update within the {earlier_epochs + end} steps of training, but with "
            f"one every {every} steps the first would come after {update}. Make it smaller"
            + " (by default it is the window)"
            * (key == "method.stride"),
        )
    return (earlier_epochs + end) // every


def _first_arrival(feed: Feed, end: int) -> int:
    for start in range(0, end, CHUNK):
        stop = min(start + CHUNK, end)
        arrived = feed.targets(feed.window(start, stop, stop - start).due.targets, feed.plan.dtype)
        if (has_target := _has_target(arrived)).any():
            return start + int(has_target.argmax())
    raise _no_target(feed.plan)


def _has_target(targets: Mapping[str, Targets]) -> np.ndarray:
    """Along the axis after the seeds'."""
    each = (own.present.swapaxes(0, 1) for own in targets.values())
    return np.any([present.reshape(len(present), -1).any(axis=1) for present in each], axis=0)


def _no_target(plan: Plan) -> ConfigError:
    if not plan.split.warmup:
        return ConfigError("data.targets", "expected a target in the training part, got none")
    sequence = "piece of training.sequence_length" if plan.training.sequence_length else "sequence"
    return ConfigError(
        "data.warmup",
        f"expected a target in the training part after the first {plan.split.warmup} steps of a "
        f"{sequence}, got none",
    )
