"""A fixed linear forecast from recent and seasonal values."""

from dataclasses import dataclass, fields
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from rtlr._util.trees import Shape
from rtlr.network.layers.base import Layer, Now


@dataclass(frozen=True, eq=False)
class Autoregression(Layer):
    """A blend of two linear filters of its net value. The runner fits it, and nothing trains it.

    It remembers each earlier value less the newest one, and takes a sequence to have stood still
    before its start. So it needs no time to settle at a new level. The filters are constants and
    no parameters, so all learners share one copy and no optimizer keeps a state for them.

    Args:
        intercept: (outputs,), of the first filter, which reads all columns.
        past: (lags + spans, columns, outputs), its weights by lag from 0, and then by average.
        spans: the time constants of the exponential averages.
        own: the columns that are forecast, which the second filter reads one by one.
        seasonal: (lags, horizons), the second filter. In the place of lag 0 it has its intercept.
        gains: (own columns, horizons), which scale its results to the outputs.
        limits: (columns,). A larger change is remembered as only this large.
        share: that of the first filter in the blend. Both shares are frozen parameters, so that
            they can differ among the learners of a mixture.
        adds_newest: whether the filters give only the change of the `own` columns.
    """

    intercept: Any
    past: Any
    spans: tuple[int, ...]
    own: tuple[int, ...]
    seasonal: Any
    gains: Any
    limits: Any
    share: float
    adds_newest: bool

    def __post_init__(self) -> None:
        for name in (each.name for each in fields(self) if each.type is Any):
            object.__setattr__(self, name, np.array(getattr(self, name), float))

    @property
    def size(self) -> int:
        return len(self.intercept)

    def shapes(self, sources: object) -> tuple[Shape, Shape]:
        return self.limits.shape, self.intercept.shape

    def init_params(self, key: PRNGKeyArray) -> dict[str, Array]:
        return {"shares": jnp.array([self.share, 1 - self.share])}

    def init_memory(self) -> PyTree:
        return {
            "age": jnp.zeros(()),
            "last": jnp.zeros(self.limits.shape),
            "past": jnp.zeros(self.past.shape[:2]),
            "own": jnp.zeros((len(self.seasonal), len(self.own))) if self.own else None,
        }

    def step(self, now: Now) -> tuple[Array, PyTree]:
        x, old, lags = now.net, now.memory, len(self.past) - len(self.spans)

        def fixed(values: Any) -> Array:
            return jnp.asarray(values, x.dtype)

        change = jnp.clip(x - old["last"], -fixed(self.limits), fixed(self.limits))
        change, age = jnp.where(old["age"] > 0, change, 0), old["age"] + 1
        past = _older(old["past"][:lags], change)
        if self.spans:
            # An average is of the values so far, as in Adam's correction of its moments.
            rates = 1 / np.array(self.spans)[:, None]
            rate = fixed(rates) / (1 - jnp.exp(age * fixed(np.log1p(-rates))))
            past = jnp.concatenate([past, (1 - rate) * (old["past"][lags:] - change[None])])
        y = fixed(self.intercept) + x @ fixed(self.past.sum(axis=0))
        y += past.ravel() @ fixed(self.past.reshape(-1, self.size))
        y, own = now.params["shares"][0] * y, None
        if self.own:
            columns, seasonal = np.array(self.own), fixed(self.seasonal)
            own = _older(old["own"], change[columns])
            second = fixed(self.gains) * (seasonal[:1] + own.T @ seasonal)
            y += now.params["shares"][1] * second.ravel()
            y += jnp.repeat(x[columns], seasonal.shape[1]) if self.adds_newest else 0
        return y, {"age": age, "last": x, "past": past, "own": own}


def _older(offsets: Array, change: Array) -> Array:
    """The earlier values less the newest, by lag, once the newest has changed by so much."""
    return jnp.concatenate([jnp.zeros_like(offsets[:1]), offsets[:-1] - change[None]])
