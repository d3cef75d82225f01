"""Sums up a group of seeds' errors as it runs, in arrays that do not grow."""

import numpy as np
from jaxtyping import PyTree

from rtlr.forecast.learners import Outputs
from rtlr.learning.offline import scores
from rtlr.learning.online.state import Output
from rtlr.runner.data.feed import Feed, Window
from rtlr.runner.plan.plan import Plan
from rtlr.runner.scoring import predictions
from rtlr.runner.scoring.decisions import decision_terms, no_votes

GRADIENT_ERROR = "gradient_error"
CURVE_POINTS = 100
_MOST_CONFUSED = 50
PARTS = ("test", "validation", "baseline")


class Metrics:
    """`arrays` is all of its state. The curve spans `span` steps, or epochs when offline."""

    def __init__(self, plan: Plan, feed: Feed, span: int, with_gradient_error: bool) -> None:
        self.plan, self.feed, self.span, self.ports = plan, feed, span, plan.heads
        seeds, points = len(feed.seeds), min(CURVE_POINTS, span)
        steps = min(predictions.STEPS, plan.facts.steps - plan.scored_from)
        self._sampled = {head: predictions.sampled_outputs(plan, head) for head in self.ports}
        sizes = {head: plan.graph.size(head) for head in self.ports}

        def of_head(head: str) -> dict[str, np.ndarray]:
            columns = 1 if self.ports[head].is_classes else sizes[head]
            return {part: np.zeros((seeds, columns, 4)) for part in PARTS} | {
                "curve": np.zeros((seeds, points, 2)),
                "predictions": np.zeros((seeds, steps, len(self._sampled[head]), 2)),
            }

        self.arrays: PyTree = {
            "heads": {head: of_head(head) for head in self.ports},
            "curve_seconds": np.zeros(points),
            "compile_seconds": np.zeros(()),
            "run_seconds": np.zeros(()),
            "confusion": {
                head: np.zeros((seeds, size, size), int)
                for head, size in sizes.items()
                if self.ports[head].is_classes and size <= _MOST_CONFUSED
                if not plan.facts.one_decision
            },
        }
        if plan.learners(plan.mixture.size).mixer:
            self.arrays["widths"] = {
                head: np.full((seeds, steps, len(self._sampled[head])), np.nan)
                for head, port in self.ports.items()
                if port.loss == "mse"
            }
        if plan.table and len(plan.table.test_files) > 1:
            count = len(plan.table.test_files)
            self.arrays["files"] = {
                head: np.zeros((seeds, count, *each["test"].shape[1:]))
                for head, each in self.arrays["heads"].items()
            }
        if plan.keeps_outputs:
            self.arrays["outputs"] = {
                head: np.full((seeds, plan.facts.steps, size), np.nan, plan.dtype)
                for head, size in sizes.items()
            }
        if plan.facts.one_decision:
            heads = [head for head, port in self.ports.items() if port.is_classes]
            self.arrays["votes"] = {head: no_votes(seeds, plan.graph.size(head)) for head in heads}
        if plan.validation_points:
            self.arrays["validation_curve"] = np.full((seeds, points), np.nan)
        if with_gradient_error:
            self.arrays[GRADIENT_ERROR] = np.zeros((seeds, points, 2))

    def add_epoch(
        self, position: int, losses: np.ndarray, counts: np.ndarray, seconds: float
    ) -> None:
        """Each seed's loss, which is that of all heads, counts as an error of the first, or not."""
        terms = np.stack([counts, np.where(counts, losses, 0)], axis=-1)[:, None]
        self.add_to_curve(position, {self.plan.graph.supervised[0]: terms}, seconds)

    def add_streams(self, position: int, output: Output, streams: int, seconds: float) -> None:
        """As for an epoch, but by step. Each stands for one step of the data in every stream."""
        counts = np.asarray(output.count)
        terms = np.stack([counts, np.where(counts, counts * output.loss, 0)], axis=-1) / streams
        self.add_to_curve(
            position, {self.plan.graph.supervised[0]: terms.repeat(streams, 1)}, seconds
        )
        if (errors := output.diagnostics.get(GRADIENT_ERROR)) is not None:
            self.add_gradient_errors(position, np.repeat(errors, streams, axis=1))

    @np.errstate(over="ignore")  # An unstable simulation scores infinity.
    def add_validation(self, position: int, results: list[tuple[Window, Outputs]]) -> None:
        """Scores one pass over the validation part, with the weights of that time."""
        curve, loss = self.arrays["validation_curve"], 0
        for head in self.ports:
            sums = np.zeros((len(curve), 4))
            for window, outputs in results:
                terms = self.terms(head, *self._in_scores(head, window, outputs)[:2])
                sums += terms[:, self._is_validation(window)].sum(axis=(1, 2))
            counts, errors = sums.T[:2]
            loss += errors / np.where(counts > 0, counts, np.nan)
        curve[:, position * curve.shape[1] // self.span] = np.where(np.isnan(errors), np.inf, loss)

    def add_to_curve(self, position: int, by_head: dict[str, np.ndarray], seconds: float) -> None:
        """Takes counts and errors, as (seeds, steps, 2), for steps that took `seconds` together."""
        for head, terms in by_head.items():
            bins = self._add_by_stretch(self.arrays["heads"][head]["curve"], position, terms)
        elapsed = self.arrays["run_seconds"] + seconds * np.arange(1, len(bins) + 1) / len(bins)
        np.maximum.at(self.arrays["curve_seconds"], bins, elapsed)

    def add_gradient_errors(self, position: int, errors: np.ndarray) -> None:
        """Takes (seeds, steps), with NaN at a step that had no gradient."""
        terms = np.stack([~np.isnan(errors), np.nan_to_num(errors)], axis=-1)
        self._add_by_stretch(self.arrays[GRADIENT_ERROR], position, terms)

    def _add_by_stretch(self, sums: np.ndarray, position: int, terms: np.ndarray) -> np.ndarray:
        bins = (position + np.arange(terms.shape[1])) * sums.shape[1] // self.span
        np.add.at(sums.swapaxes(0, 1), bins, terms.swapaxes(0, 1))
        return bins

    @np.errstate(over="ignore")
    def add_predictions(self, window: Window, outputs: Outputs) -> dict[str, np.ndarray]:
        """Scores the held-out steps among these. Gives each step's count and error, by head."""
        plan, steps, curves = self.plan, np.arange(window.start, window.stop), {}
        validation = self._is_validation(window)
        test, places = steps >= plan.scored_from, steps - plan.scored_from
        shown = np.flatnonzero((places >= 0) & (places < predictions.STEPS))
        for head, port in self.ports.items():
            ys, values, widths = self._in_scores(head, window, outputs)
            if "outputs" in self.arrays:
                self.arrays["outputs"][head][:, steps] = outputs.forecasts[head][:, : len(steps)]
            arrays, terms = self.arrays["heads"][head], self.terms(head, ys, values)
            if votes := self.arrays.get("votes", {}).get(head):
                is_cut = np.isin(steps, (plan.train_end, plan.scored_from))
                starts = window.now.resets[:, : len(steps)] | is_cut
                terms[:, :, 0, 2:] = decision_terms(votes, ys, values, starts)
            arrays["validation"] += terms[:, validation].sum(axis=1)
            arrays["test"] += terms[:, test].sum(axis=1)
            if "files" in self.arrays:
                files = plan.parts.timeline(steps[test]).files - 1
                np.add.at(
                    self.arrays["files"][head].swapaxes(0, 1), files, terms[:, test].swapaxes(0, 1)
                )
            if head in window.now.baseline:
                repeated = window.now.baseline[head][:, : len(steps)]
                arrays["baseline"] += self.terms(head, repeated, values)[:, test].sum(axis=1)
            pairs = predictions.as_shown(port, ys[:, shown], values[:, shown])
            arrays["predictions"][:, places[shown]] = pairs[:, :, self._sampled[head]]
            if widths is not None and head in self.arrays.get("widths", ()):
                own = widths[:, shown]
                self.arrays["widths"][head][:, places[shown]] = own[:, :, self._sampled[head]]
            if head in self.arrays["confusion"] and values.ndim == 2:
                at = np.nonzero((values >= 0) & test[None])
                np.add.at(self.arrays["confusion"][head], (at[0], values[at], ys[at].argmax(-1)), 1)
            curves[head] = terms[..., :2].sum(axis=2)
        return curves

    def _is_validation(self, window: Window) -> np.ndarray:
        """Its last targets arrive after the first test forecast, so they choose nothing."""
        plan, steps = self.plan, np.arange(window.start, window.stop)
        return (steps >= plan.train_end) & (plan.parts.known_at(steps) <= plan.test_start)

    def _in_scores(self, head: str, window: Window, outputs: Outputs) -> PyTree:
        """A head's forecasts, their targets and their bands' widths, in the units of the scores."""
        count, widths = window.stop - window.start, outputs.widths.get(head)
        ys, values = (v[head][:, :count] for v in (outputs.forecasts, window.now.values))
        if head in window.now.anchors:
            ratio = np.stack([each.ratios[head] for each in self.feed.scalings])[:, None]
            ys = ys * ratio + window.now.anchors[head][:, :count]
            widths = None if widths is None else widths * ratio
        return ys, values, widths

    def terms(self, head: str, ys: np.ndarray, values: np.ndarray) -> np.ndarray:
        targets = self.feed.targets({head: values}, np.float64)[head]
        return scores.terms(self.ports[head].loss, ys, targets)
