"""Keeps a wild value out of learning. It is still forecast from, and its error is still shown."""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from rtlr._util.trees import Struct, select
from rtlr.forecast.data.arrays import Values, library_of
from rtlr.learning.examples import Examples

WILD = 4
"""A value is wild if it is so many times its column's peak."""
_FADING, _LEARNING_STEPS = 0.999, 20
_SPANS, _FEWEST = 10, 50


class Peaks(Struct):
    """The largest sizes of the scaled values of late, by layer.

    A wild value only doubles its peak, so that a step which lasts is soon learned from again.

    Attributes:
        least: what they fade back to, which is the peaks of training.
        unseen: the steps that a model which knows no peaks has yet to watch, to find those.
    """

    recent: dict[str, Values]
    least: dict[str, Values]
    unseen: Values

    @classmethod
    def of(
        cls, sizes: Mapping[str, int], known: Mapping[str, tuple[float, ...]], dtype: DTypeLike
    ) -> "Peaks":
        least = {k: np.maximum(known.get(k, np.ones(n)), 1).astype(dtype) for k, n in sizes.items()}
        return cls(least, least, np.array(0 if known else _LEARNING_STEPS, np.int32))

    def screen(self, example: Examples) -> tuple["Peaks", Examples]:
        """Gives the peaks after one step, and that step without its wild values."""
        is_watching, recent = self.unseen > 0, {}
        for layer, peak in self.recent.items():
            is_input = layer in example.inputs
            size = jnp.abs(
                example.inputs[layer] if is_input else example.targets[layer].values
            ).ravel()
            usual = jnp.maximum(jnp.maximum(_FADING * peak, self.least[layer]), size)
            recent[layer] = jnp.where((size <= WILD * peak) | is_watching, usual, 2 * peak)
        peaks = Peaks(recent, select(is_watching, recent, self.least), self.unseen - is_watching)
        return peaks, without_wild(example, select(is_watching, recent, self.recent))


def without_wild(examples: Examples, peaks: Mapping[str, Values]) -> Examples:
    """Clips each wild input and drops its step's targets, and drops each wild target."""
    assert examples.resets is not None
    xp, leading = library_of(examples), examples.resets.shape
    inputs, measured, is_spoiled = dict(examples.inputs), dict(examples.measured or {}), False

    def peak_of(layer: str, values: Values) -> Values:
        return peaks[layer].reshape((1,) * len(leading) + values.shape[len(leading) :])

    for layer in [layer for layer in inputs if layer in peaks]:
        x, peak = inputs[layer], peak_of(layer, inputs[layer])
        is_wild = abs(x) > WILD * peak
        inputs[layer] = xp.where(is_wild, xp.clip(x, -peak, peak), x)
        is_spoiled = is_spoiled | is_wild.reshape(*leading, -1).any(axis=-1)
    targets = {head: y.without(xp.asarray(is_spoiled)) for head, y in examples.targets.items()}
    for head in [head for head in targets if head in peaks]:
        y = targets[head]
        is_wild = abs(y.values) > WILD * peak_of(head, y.values)
        targets[head] = y.without(is_wild)._replace(values=xp.where(is_wild, 0, y.values))
        if head in measured:
            measured[head] = xp.where(is_wild, np.nan, measured[head])
    return examples._replace(inputs=inputs, targets=targets, measured=measured or None)


def without_extremes(rows: np.ndarray) -> np.ndarray:
    """Puts NaN for a column's few extreme values, if they lie many spans from all the rest."""
    rows = rows.copy()
    for column in rows.T:
        values = np.sort(column[~np.isnan(column)])
        if len(values) >= _FEWEST:
            few = 1 + len(values) // 2000
            low, high = values[few], values[-1 - few]
            reach = _SPANS * (high - low) or np.inf
            column[(column < low - reach) | (column > high + reach)] = np.nan
    return rows
