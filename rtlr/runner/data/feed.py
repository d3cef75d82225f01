"""Cuts a run's data for a group of seeds into the shapes that compiled code takes."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike

from rtlr._util.trees import at_index, stacked
from rtlr.forecast.learners import Steps
from rtlr.forecast.outliers import without_wild
from rtlr.forecast.scaling import ByLayer
from rtlr.learning.examples import Examples
from rtlr.learning.loss.targets import Targets
from rtlr.network.params import Params
from rtlr.runner.data.examples import Scaled, Source, with_gaps
from rtlr.runner.data.scaling import RunScaling
from rtlr.runner.data.start import start_of
from rtlr.runner.plan.plan import Plan
from rtlr.runner.plan.split import AcrossSeries


class Window(NamedTuple):
    """The steps from `start` to `stop` as (seeds, time, ...), filled up with blank ones.

    Attributes:
        now: the steps to forecast.
        due: for each, the step whose targets arrive with it.
    """

    start: int
    stop: int
    now: Scaled
    due: Scaled


class Feed:
    """`training_sequences` finds `last_start`: every seed starts a sequence there or later."""

    def __init__(self, plan: Plan, seeds: Sequence[int]) -> None:
        self.plan, self.seeds = plan, seeds
        shared = RunScaling(plan, 0) if plan.table else None
        self._sources = [Source(plan, seed, shared) for seed in seeds]
        self.scalings = [source.scaling for source in self._sources]
        self._position: tuple[int, int] | None = None
        self._past: list[Scaled | None] = []
        self.last_start = 0

    def window(self, start: int, stop: int, length: int, epoch: int = 0) -> Window:
        parts = self.plan.parts
        if isinstance(parts, AcrossSeries):
            due = parts.due[start:stop]
            now, late = (at_index(self._whole, parts.order[at]) for at in (slice(start, stop), due))
            late = late._replace(targets=with_gaps(late.targets, due < 0))
            pairs = [(now, late)] * len(self.seeds)
        else:
            pairs = self._next(start, stop, epoch)
        room = length - (stop - start)
        filled_up = [[part.then(part.blank(room)) for part in pair] for pair in pairs]
        return Window(start, stop, *stacked(filled_up))

    @cached_property
    def _whole(self) -> Scaled:
        self._sources[0].seek(0, 0)
        return self._sources[0].take(self.plan.parts.read_until(self.plan.facts.steps))

    def _next(self, start: int, stop: int, epoch: int) -> list[tuple[Scaled, Scaled]]:
        """Learning runs `lag` steps behind, and so starts with that many blank ones."""
        lag, steps, pairs = self.plan.lag, stop - start, []
        known = 0 if (epoch, start) == self._position else min(start, lag)
        if (epoch, start) != self._position:
            self._past = [None] * len(self._sources)
            for source in self._sources:
                source.seek(start - known, epoch)
        for i, source in enumerate(self._sources):
            new = source.take(known + steps)
            span = (self._past[i] or new.blank(lag - known)).then(new)
            pairs.append((at_index(span, np.s_[lag:]), at_index(span, np.s_[:steps])))
            self._past[i] = at_index(span, np.s_[steps:])
        self._position = epoch, stop
        return pairs

    def steps(self, window: Window, learns: bool) -> Steps:
        """The window as learners take it. A frozen test tells the mixture no target."""
        plan, now, due, shape = self.plan, window.now, window.due, window.now.resets.shape
        at = np.broadcast_to(np.minimum(window.start + np.arange(shape[1]), window.stop - 1), shape)
        told = with_gaps(due.targets, (at >= plan.test_start) & (not plan.learns_test))
        targets = self.targets(told, plan.dtype) | plan.losses.penalised(shape)
        measured = due.measured if learns else due.shown
        if learns and plan.training.teacher_forcing == "warmup":
            measured = with_gaps(measured, ~due.is_warmup)
        steps = Steps(
            Examples(dict(now.inputs), {}, now.resets, measured=now.shown or None),
            Examples(dict(due.inputs), targets, due.resets, measured=measured or None),
            np.full(shape[0], window.stop - window.start, np.int32),
        )
        if not isinstance(parts := plan.parts, AcrossSeries):
            return steps
        is_due = parts.due[at] >= 0 if plan.learns_first else None
        return steps._replace(is_due=is_due, series=parts.series[at].astype(np.int32))

    def targets(self, by_head: ByLayer, dtype: DTypeLike) -> dict[str, Targets]:
        of = self.plan.losses.of
        return {
            h: of[h].targets(f"targets of {h!r}", y, y.shape[:2], dtype) for h, y in by_head.items()
        }

    def training_sequences(self) -> Examples:
        """The training part as (seeds, sequences, time, ...), cut at its resets."""
        plan = self.plan
        overlap = 0 if plan.variant.began_in_format_2 else plan.split.warmup
        return self._training(
            lambda resets: _windows(resets, plan.training.sequence_length, overlap)
        )

    def training_streams(self) -> Examples:
        """The training part as (seeds, time, streams, ...). Each stream is one stretch of it."""
        count = self.plan.training.streams or 1
        streams = self._training(
            lambda resets: np.arange(len(resets) // count * count).reshape(count, -1), True
        )
        return jax.tree.map(lambda values: np.swapaxes(values, 1, 2), streams)

    def _training(
        self, places_of: Callable[[np.ndarray], np.ndarray], keeps_resets: bool = False
    ) -> Examples:
        """`places_of` the resets are the steps of each window, with -1 for padding."""
        plan, self._position = self.plan, None
        whole = stacked([source.training_steps() for source in self._sources])
        if plan.parts.series_count == 1 and not keeps_resets:
            self.last_start = min(np.flatnonzero(resets)[-1] for resets in whole.resets)
        each = list(map(places_of, whole.resets))
        shape = np.max([places.shape for places in each], axis=0)
        places = np.stack(
            [np.pad(p, [(0, n) for n in shape - p.shape], constant_values=-1) for p in each]
        )
        targets = self.targets(whole.targets, plan.dtype) | plan.losses.penalised(
            whole.resets.shape
        )
        peaks = self.scalings[0].scaler.spec.learning.peaks
        examples = without_wild(
            Examples(dict(whole.inputs), targets, whole.resets, measured=whole.measured),
            {layer: np.array(each, plan.dtype) for layer, each in peaks.items()},
        )

        def cut(values: np.ndarray) -> np.ndarray:
            windows = np.asarray(values)[np.arange(len(places))[:, None, None], places]
            windows[places < 0] = 0
            return windows

        # A window starts from rest too, and so needs a warm-up of its own.
        examples = jax.tree.map(cut, examples)
        is_warmup = np.broadcast_to(np.arange(shape[1]) < plan.split.warmup, places.shape)
        targets = {h: y.without(is_warmup) for h, y in examples.targets.items() if h in plan.heads}
        if plan.training.teacher_forcing == "warmup":
            examples = examples._replace(measured=with_gaps(examples.measured, ~is_warmup))
        padding = places < 0 if (places < 0).any() else None
        resets = examples.resets | (np.arange(shape[1]) == 0) if keeps_resets else padding
        return examples._replace(targets=examples.targets | targets, resets=resets, padding=padding)

    def start(self) -> Params | None:
        """Each seed's starting weights, with NaN for those that are drawn."""
        self._position, count = None, 1 if self.plan.table else len(self.seeds)
        starts = [start_of(self.plan, source) for source in self._sources[:count]]
        return stacked(starts * (len(self.seeds) // count))


def _windows(resets: np.ndarray, length: int | None, overlap: int) -> np.ndarray:
    """The steps of each window, or -1 for padding. No window reaches into another sequence."""
    starts = np.flatnonzero(resets)
    ends = np.append(starts[1:], len(resets))
    length = min(length or len(resets), int((ends - starts).max()))
    overlap *= overlap < length
    firsts, lasts = np.array(
        [
            (first, end)
            for start, end in zip(starts, ends, strict=True)
            for first in range(start, max(end - overlap, start + 1), length - overlap)
        ]
    ).T
    places = firsts[:, None] + np.arange(length)
    return np.where(places < lasts[:, None], places, -1)
