"""`network.linear_path`: the baseline's linear models, as a layer that the network adds to."""

import logging

import numpy as np

from rtlr.native.backend import Backend
from rtlr.network.layers.autoregression import Autoregression
from rtlr.runner.config.settings import Variant
from rtlr.runner.data.examples import Source
from rtlr.runner.data.linear import Models, data_of, fitted
from rtlr.runner.plan.plan import Plan


def plan_of(variant: Variant, backend: Backend = "xla") -> Plan:
    """A run's plan, with its linear path fitted."""
    plan = Plan(variant, backend)
    if not plan.has_linear_path or plan.start_model is not None:
        return plan
    with variant.placing_faults(), plan.precision():
        # Seeds run together on one network, so a task that draws its data is fitted on seed 0.
        source, (head,) = Source(plan, 0), plan.heads
        if not (data := data_of(source, [head], inputs_alone=True)):
            logging.getLogger("rtlr").warning(
                "network.linear_path is left out, since the data is too large to fit it"
            )
            return plan
    models = fitted(plan, data, learns=False, may_simulate=False)
    units = np.ones(plan.graph.size(head)) / source.scaling.ratios.get(head, 1)
    return Plan(variant, backend, _layer(models, data.own, units, plan.predicts_change))


def _layer(models: Models, own: np.ndarray, units: np.ndarray, is_change: bool) -> Autoregression:
    """`units` turns each output from the units of the scores into those of the head."""
    lags, (intercept, past) = models.lags, np.split(models.fits[0].weights * units, [1])
    past = past.reshape(-1, len(lags.limits), len(units))
    return Autoregression(
        intercept=intercept[0],
        past=past,
        spans=tuple(lags.spans[: max(len(past) - lags.lags, 0)]),
        own=tuple(own.tolist()),
        seasonal=models.fits[1].weights if own.size else (),
        gains=units.reshape(len(own), -1) if own.size else (),
        limits=lags.limits,
        share=_share_of_first(models.held_errors),
        adds_newest=not is_change,
        bias=False,
        frozen=True,
    )


def _share_of_first(errors: np.ndarray) -> float:
    """A mean of two forecasts is often better than either. This one is best on validation."""
    gap = errors[-1] - errors[0]
    return float(np.clip(errors[-1] @ gap / (gap @ gap), 0, 1)) if gap.any() else 1.0
