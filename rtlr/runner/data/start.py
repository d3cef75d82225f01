"""The weights that a run starts from: those of a saved model, or of a linear fit."""

from collections.abc import Mapping

import jax
import numpy as np

from rtlr.forecast.series import ages_of
from rtlr.network.graph import Graph
from rtlr.network.params import Params
from rtlr.runner.config.build import at
from rtlr.runner.config.parts import is_linear
from rtlr.runner.data.arx import delayed
from rtlr.runner.data.examples import Source
from rtlr.runner.data.ridge import Features, Moments, in_blocks
from rtlr.runner.plan.plan import Plan

_PAST, _PENALTY = 20, 1e-7


def start_of(plan: Plan, source: Source) -> Params | None:
    """NaN stands for a weight that is drawn as usual."""
    if plan.start_model is not None:
        return jax.tree.map(lambda leaf: np.asarray(leaf, plan.dtype), plan.start_model.params)
    if not plan.training.linear_start:
        return None
    with at("training.linear_start"):
        return _linear_fit(plan, source)


def _linear_fit(plan: Plan, source: Source) -> Params:
    """Fits each linear layer by least squares, on those of its sources whose values are known."""
    graph, rows = plan.graph, source.training_steps()
    heads = [h for h in plan.heads if is_linear(graph.nodes[h].layer) and plan.loss[h] == "mse"]
    if not heads:
        raise ValueError("expected an output layer that is Dense, with no activation or leak")
    ages = ages_of(rows.resets)
    inputs = {k: x for k, x in rows.inputs.items() if x.ndim == 2 and x.dtype.kind == "f"}
    outputs = {head: rows.measured.get(head, rows.targets[head]) for head in heads}
    known = {name: np.asarray(values, float) for name, values in (inputs | outputs).items()}
    states = [
        name
        for name in graph.nodes
        if name not in graph.heads
        and (name, name) in graph.links
        and is_linear(graph.nodes[name].layer)
    ]
    for name in states[:1]:
        known[name] = _states(known, list(inputs), heads, ages, graph.size(name))
    params = jax.tree.map(lambda leaf: np.full(leaf.shape, np.nan, plan.dtype), graph.params)
    for name in (*states[:1], *heads):
        _fit_layer(graph, name, known, ages, params)
    return params


def _fit_layer(
    graph: Graph, name: str, known: Mapping[str, np.ndarray], ages: np.ndarray, params: Params
) -> None:
    links = [
        link
        for (source, target), link in graph.links.items()
        if target == name and source in known and link.connection.kind == "full"
        if link.connection.mask is None and (link.trainable or link.connection.init is None)
    ]
    if not links:
        raise ValueError(f"expected a plain connection into {name!r} from an input or the state")
    terms = [(known[link.source], delay) for link in links for delay in link.delays]
    weights = _least_squares(_regressors(terms, ages), known[name])
    if name in params.biases:
        params.biases[name][:] = weights[0]
    sizes = [len(link.delays) * graph.size(link.source) for link in links]
    for link, own in zip(links, np.split(weights[1:], np.cumsum(sizes)[:-1]), strict=True):
        params.weights[link.pair][:] = own.reshape(link.weight_shape or ())


def _regressors(terms: list[tuple[np.ndarray, int]], ages: np.ndarray) -> Features:
    """A constant, and then each term's values at its delay. What is not known yet is NaN."""

    def rows(steps: np.ndarray) -> np.ndarray:
        constant = np.where(ages[steps] >= max(delay for _, delay in terms), 1, np.nan)
        return np.column_stack([constant, *(delayed(x, ages, steps, d) for x, d in terms)])

    return Features(rows, [1 + sum(x.shape[1] for x, _ in terms)])


def _least_squares(features: Features, targets: np.ndarray) -> np.ndarray:
    moments, (size,) = Moments(features, targets), features.sizes
    for steps in in_blocks(np.flatnonzero(~np.isnan(targets).any(axis=1))):
        moments.add(steps[~np.isnan(features.at(steps)).any(axis=1)])
    if moments.xx[0, 0] < 2 * size:
        raise ValueError(
            f"expected {2 * size} or more training steps whose past has no gap, "
            f"got {moments.xx[0, 0]:.0f}"
        )
    return moments.weights(size, _PENALTY)


def _states(
    known: Mapping[str, np.ndarray], inputs: list[str], heads: list[str], ages: np.ndarray, n: int
) -> np.ndarray:
    """The n combinations of the past that best predict the future, with a deviation of 1.

    This is predictor-based subspace identification (Chiuso, 2007). A long ARX model gives the
    predictor's response to the past, and the states are the principal components of that.
    """
    y, both = (np.hstack([known[name] for name in names]) for names in (heads, inputs + heads))
    past, width = max(_PAST, n), both.shape[1]
    terms = [(both, delay) for delay in range(1, past + 1)] + [(known[k], 0) for k in inputs]
    features, size = _regressors(terms, ages), past * width
    markov = _least_squares(features, y)[1 : 1 + size]
    response = np.hstack(
        [np.pad(markov[k * width :], ((0, k * width), (0, 0))) for k in range(past)]
    )
    future = np.vstack(
        [
            features.at(steps)[:, : size + 1] @ np.vstack([0 * response[:1], response])
            for steps in in_blocks(np.arange(len(y)))
        ]
    )
    whole = future[~np.isnan(future).any(axis=1)]
    _, spreads, axes = np.linalg.svd(whole, full_matrices=False)
    return (
        future
        @ axes[:n].T
        * len(whole) ** 0.5
        / np.maximum(spreads[:n], 1e-9 * spreads[0] + 1e-300)
    )
