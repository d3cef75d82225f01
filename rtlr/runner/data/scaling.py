"""Fits a run's scaling to its training part."""

import copy
from dataclasses import replace
from functools import cached_property

import numpy as np

from rtlr.forecast.model import scaler_of, spec_of
from rtlr.forecast.outliers import without_extremes
from rtlr.forecast.scaling import Scaler, Scaling, is_constant
from rtlr.forecast.series import ages_of
from rtlr.runner.config.build import ConfigError
from rtlr.runner.data.baseline import Baseline
from rtlr.runner.plan.plan import Plan
from rtlr.tasks.task import Series


class RunScaling:
    """One seed's.

    Attributes:
        scaler: between the data's own units and the network's.
        scores: by head, the scaling of the targets' values, in which losses are reported.
        ratios: for a head that predicts changes, the size of its unit in those.
        baseline: one that has seen no step yet, if the run has one.
    """

    def __init__(self, plan: Plan, seed: int) -> None:
        self._plan, self._seed = plan, seed
        # A file may hold a wild value, or an input that never changed.
        self._is_guarded = bool(plan.table) and not plan.variant.began_in_format_2
        self.baseline, spec = self._baseline(), plan.spec
        if self.baseline and not plan.table:
            spec = replace(spec, echoes=self.baseline.echoes)
        scalings: dict[str, Scaling | None] = dict.fromkeys(plan.ports)
        if plan.is_scaled:
            scalings |= {layer: self._fitted(layer) for layer in plan.ports}
            spec = replace(spec, idle=self._idle())
        # Weights mean something only in the units in which they were learned.
        model = plan.start_model
        given = scaler_of(model, spec_of(model)).scalings if model else {}
        is_kept = plan.graph.inputs if plan.predicts_change else plan.ports
        scalings |= {layer: each for layer, each in given.items() if layer in is_kept}
        self.scores = {head: scalings[head] for head in plan.heads}
        self.ratios: dict[str, np.ndarray] = {}
        if plan.predicts_change:
            means, deviations = np.zeros(plan.facts.outputs), np.ones(plan.facts.outputs)
            for head, port in plan.heads.items():
                self.ratios[head] = np.ones(1)
                if own := self.scores[head]:
                    means[port.places], deviations[port.places] = own.mean, own.deviation
                    kept = given.get(head)
                    spread = kept.deviation if kept else self._spread_of_changes(head, own)
                    scalings[head] = Scaling(0 * own.mean, spread)
                    self.ratios[head] = spread / own.deviation
            spec = replace(spec, means=tuple(means.tolist()), deviations=tuple(deviations.tolist()))
        self.scaler = Scaler(plan.graph, spec, scalings)
        if self._is_guarded and plan.is_scaled:
            self.scaler.spec = spec.with_learning(peaks=self._peaks())
        vars(self).pop("_training", None)

    @cached_property
    def _training(self) -> Series:
        return self._plan.training_sample(self._seed)

    def _baseline(self) -> Baseline | None:
        plan = self._plan
        is_told = plan.predicts_change or plan.losses.forced
        if plan.facts.loss != "mse" or not (plan.facts.horizon or is_told):
            return None
        baseline = Baseline(plan.facts, self._training, plan.table and plan.table.layout)
        # A network that is told nothing of its targets has no last value to repeat.
        return baseline if baseline.echoes or is_told or plan.learns_test else None

    def _fitted(self, layer: str) -> Scaling | None:
        plan, port = self._plan, self._plan.ports[layer]
        if port.is_classes or port.is_bits:
            return None
        key = "targets" if layer in plan.heads else "inputs"
        values = getattr(self._training, key)
        if plan.table and key == "targets" and len(plan.horizons) > 1:
            # A column has one scale, at every horizon.
            steps = np.arange(min(plan.train_end + min(plan.horizons[0], 1), plan.facts.steps))
            values = plan.table.layout.by_output(plan.parts.timeline(steps).measured)
        try:
            scaling = Scaling.of(self._tame(port.take(values)))
        except ValueError as error:
            raise ConfigError(f"data.{key}", f"in the training part, {error}") from error
        if not plan.table or key == "targets":
            return scaling
        is_idle = np.isin(np.arange(plan.facts.inputs), self._idle())[port.places]
        is_made = plan.table.layout.is_made[port.places] & ~is_idle
        deviation = np.where(is_idle, np.maximum(abs(scaling.mean), 1), scaling.deviation)
        return Scaling(np.where(is_made, 0, scaling.mean), np.where(is_made, 1, deviation))

    def _idle(self) -> tuple[int, ...]:
        if not self._is_guarded:
            return ()
        return tuple(np.flatnonzero(is_constant(self._training.inputs)).tolist())

    def _changes(self) -> np.ndarray:
        """Of the training part, as (steps, outputs)."""
        plan, training = self._plan, self._training
        if plan.table:
            steps = plan.parts.steps_of(np.arange(plan.parts.read_until(plan.train_end)))
            known = plan.parts.timeline(steps[steps < plan.train_end]).known
            return training.targets - plan.table.layout.by_output(known)
        assert self.baseline is not None
        ages = ages_of(training.resets)
        return training.targets - copy.copy(self.baseline).forecast(*training[:2], ages)

    def _spread_of_changes(self, head: str, of_values: Scaling) -> np.ndarray:
        """Their root mean square. No change stays at 0, so a network at rest repeats the value."""
        if self._plan.variant.began_in_format_2:
            return of_values.deviation
        changes = np.ma.masked_invalid(self._tame(self._plan.heads[head].take(self._changes())))
        spread = np.sqrt((changes**2).mean(axis=0).filled(0))
        is_rounding = spread <= 16 * np.finfo(float).eps * abs(of_values.mean)
        return np.where(is_rounding, of_values.deviation, spread)

    def _peaks(self) -> dict[str, np.ndarray]:
        plan, scaler = self._plan, self.scaler
        targets = self._changes() if plan.predicts_change else self._training.targets
        scaled = scaler.inputs(self._training.inputs) | scaler.targets(targets)
        return {
            layer: np.fmax.reduce(abs(self._tame(values.reshape(len(values), -1))), initial=1)
            for layer, values in scaled.items()
            if scaler.scalings[layer]
        }

    def _tame(self, rows: np.ndarray) -> np.ndarray:
        return without_extremes(rows) if self._is_guarded else rows
