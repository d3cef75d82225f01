"""The linear baseline: the best of a few linear models, told no more than the network is."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rtlr.forecast.scaling import ByLayer
from rtlr.forecast.series import ages_of
from rtlr.runner.data.arx import Arx
from rtlr.runner.data.examples import Source
from rtlr.runner.data.lags import MOST_FEATURES, Lags, limits_of
from rtlr.runner.data.ridge import Cuts, Fit, ridge
from rtlr.runner.plan.plan import Plan

_MOST_NUMBERS, _MOST_SIMULATED = 2**25, 8
_last: dict[str, "Models"] = {}
"""Runs and seeds with the same data follow one another, so one fit is kept."""


class Data(NamedTuple):
    """Arrays that run a sequence at a time. `order` has each step's place in them.

    Attributes:
        columns: the inputs, and then the told targets that are no input.
        own: for each target column, where among those it is. Empty unless all are there.
        start: what the models forecast the change from.
        shown: the targets that a simulation may read, or NaN.
    """

    columns: np.ndarray
    own: np.ndarray
    start: np.ndarray
    targets: np.ndarray
    shown: np.ndarray
    ages: np.ndarray
    order: np.ndarray


class Models(NamedTuple):
    """`fits` has that on all columns, then that on each target's own past, and then any ARX."""

    lags: Lags
    fits: list[Fit]
    held_errors: np.ndarray


def linear_forecasts(plan: Plan, seed: int) -> tuple[ByLayer, ByLayer]:
    """For the test part, by head: its forecasts, and their targets. Empty if it has no place."""
    heads, facts = [head for head, port in plan.heads.items() if port.loss == "mse"], plan.facts
    is_measured = plan.table or facts.in_own_units or facts.horizon or plan.losses.forced
    if not (heads and is_measured and (data := data_of(Source(plan, seed), heads))):
        return {}, {}
    models = fitted(plan, data, plan.learns_test, may_simulate=not data.own.size)
    best = models.fits[np.square(models.held_errors).sum(axis=1).argmin()]
    edges = np.cumsum([plan.graph.size(head) for head in heads])[:-1]
    forecasts, outcomes = (
        dict(zip(heads, np.hsplit(each[plan.scored_from :], edges), strict=True))
        for each in (data.start[data.order] + best.forecasts, data.targets[data.order])
    )
    return forecasts, outcomes


def data_of(source: Source, heads: Sequence[str], inputs_alone: bool = False) -> Data | None:
    """In the units of the scores. None if there is too much of it."""
    plan, horizons = source.plan, len(source.plan.horizons)
    if plan.facts.steps * sum(map(plan.graph.size, [*plan.graph.inputs, *heads])) > _MOST_NUMBERS:
        return None
    rows = source.take(count := plan.parts.read_until(plan.facts.steps))
    inputs = [
        x[:, None] == np.arange(plan.graph.size(layer)) if plan.ports[layer].is_classes else x
        for layer, x in rows.inputs.items()
    ]
    columns = np.hstack([x.reshape(count, -1) for x in inputs]).astype(float)
    targets, own = np.hstack([rows.values[h] for h in heads]), _echoes(source, rows.inputs, heads)
    start = np.zeros_like(targets)
    if inputs_alone:
        own = own[: len(own) * (own >= 0).all()]
        if plan.predicts_change:
            start = np.hstack([rows.anchors[head] for head in heads])
        elif own.size:
            start = columns[:, own].repeat(horizons, axis=1)
    elif rows.baseline and not (plan.losses.forced and plan.training.free_run):
        start, is_new = np.hstack([rows.baseline[head] for head in heads]), own < 0
        own[is_new] = columns.shape[1] + np.arange(is_new.sum())
        columns = np.hstack([columns, start[:, ::horizons][:, is_new]])
    else:  # In a free run the last value is not told, so nothing may be built on it.
        own = own[:0]
    if columns.shape[1] > MOST_FEATURES:
        return None
    return Data(
        *(columns, own, start, targets),
        np.hstack([rows.shown.get(h, rows.values[h] * np.nan) for h in heads]).astype(float),
        ages_of(rows.resets),
        np.argsort(plan.parts.steps_of(np.arange(count)))[: plan.facts.steps],
    )


def _echoes(source: Source, layers: ByLayer, heads: Sequence[str]) -> np.ndarray:
    """For each target column, its place among the columns of these inputs, or -1."""
    places: dict[int, int] = {}
    plan, first = source.plan, 0
    for layer in layers:
        port, size = plan.ports[layer], plan.graph.size(layer)
        if not port.is_classes:
            places |= {at: first + i for i, at in enumerate(port.columns or range(size))}
        first += size
    outputs = np.hstack([np.arange(plan.facts.outputs)[plan.ports[h].places] for h in heads])
    echoes, horizons = source.scaling.scaler.spec.echoes, len(plan.horizons)
    return np.array([places.get(echoes.get(i, -1), -1) for i in outputs[::horizons] // horizons])


def fitted(plan: Plan, data: Data, learns: bool, may_simulate: bool) -> Models:
    """Their forecasts are of the change from `data.start`."""
    known_at, horizons = plan.parts.known_at(np.arange(plan.facts.steps)), len(plan.horizons)
    cuts = Cuts(known_at, plan.train_end, plan.test_start, learns)
    may_simulate &= horizons == 1 and data.targets.shape[1] <= _MOST_SIMULATED
    settings = repr((cuts[1:], horizons, may_simulate)).encode()
    key = hashlib.sha256(b"".join([settings, *(a.tobytes() for a in (*data, known_at))]))
    if (digest := key.hexdigest()) not in _last:
        _last.clear()
        _last[digest] = _models(data, cuts, may_simulate)
    return _last[digest]


def _models(data: Data, cuts: Cuts, may_simulate: bool) -> Models:
    is_known = np.isin(np.arange(len(data.ages)), data.order[: cuts.train_end])
    lags = Lags(data.columns, data.ages, data.order, is_known)
    changes = (data.targets - data.start)[data.order]
    limits = limits_of(changes[cuts.known_at <= cuts.train_end])
    changes[(abs(changes) > limits).any(axis=1) | lags.is_wild] = np.nan
    fits = [ridge(lags.of_all(), changes, cuts)]
    if count := len(data.own):
        # Each column is a row of its own, so all share their weights.
        by_column = Cuts(
            np.repeat(cuts.known_at * count, count),
            *(cuts.train_end * count, cuts.test_start * count, cuts.learns),
        )
        features, rows = lags.of_each(data.own), changes.reshape(len(changes) * count, -1).copy()
        rows[: (features.sizes[-1] - 1) * count] = np.nan  # These steps have too short a past.
        weights, forecasts = ridge(features, rows, by_column)
        fits.append(Fit(weights, forecasts.reshape(changes.shape)))
    if may_simulate:
        simulated = [_simulated(data, output, cuts) for output in range(changes.shape[1])]
        if all(each is not None for each in simulated):
            fits.append(Fit(np.zeros(0), np.column_stack(simulated)[data.order]))  # type: ignore[arg-type]
    errors = np.stack([(fit.forecasts - changes)[: cuts.test_start] for fit in fits])
    return Models(lags, fits, errors[:, ~np.isnan(errors).any(axis=0)])


def _simulated(data: Data, output: int, cuts: Cuts) -> np.ndarray | None:
    y = data.targets[:, output]
    _, known, held = (data.order[s] for s in cuts.parts(np.flatnonzero(~np.isnan(y[data.order]))))
    return Arx(data.columns, y, data.ages).simulation(known, held, data.shown[:, output])
