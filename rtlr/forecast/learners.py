"""The compiled part of a forecast: a model's learners and their mixture, over a block of steps."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree

from rtlr._util.control_flow import largest, scan_between, when
from rtlr._util.trees import Struct, at_index, select
from rtlr.forecast import series
from rtlr.forecast.data.arrays import Values
from rtlr.forecast.mixture import Mixer, MixtureState
from rtlr.forecast.outliers import Peaks
from rtlr.learning.examples import Examples
from rtlr.learning.loss.targets import ByHead, Targets
from rtlr.learning.online.loop import Loop
from rtlr.learning.online.state import LearnerState
from rtlr.learning.online.train_step import Carry, StepData, predict_step
from rtlr.learning.stepping import heads_of
from rtlr.methods.base import network_state_in
from rtlr.native import scan
from rtlr.native.backend import Backend
from rtlr.network.network import Network
from rtlr.network.params import NetworkState, Params

Rates = Mapping[str, Array]


class Steps(NamedTuple):
    """Scaled steps, with time first. Only the first `count` of them are taken.

    Attributes:
        now: the step to forecast.
        due: the earlier step of the same series whose targets have just arrived, if one `is_due`.
        series: the place of each step's series, if several take turns.
    """

    now: Examples
    due: Examples
    count: Values
    is_due: Values = None
    series: Values = None


class Parked(Struct):
    """Each series' own state, in tables that have the series behind any axis of learners.

    The state of the `active` series is in use, and goes back to its place when another has a row.
    """

    active: Values
    learning: series.Own | None
    forecasting: NetworkState
    mixture: MixtureState | None


class State(Struct):
    """`learning` and `forecasting` have the learners first.

    Attributes:
        forecasting: forecasts come from a network state of their own, in evaluation mode.
    """

    learning: PyTree
    forecasting: NetworkState
    mixture: MixtureState | None = None
    peaks: Peaks | None = None
    parked: Parked | None = None


class Outputs(NamedTuple):
    """By head, the forecasts and the widths of their bands. `diagnostics` are each learner's."""

    forecasts: dict[str, Values]
    widths: dict[str, Values]
    diagnostics: dict[str, Values]


@dataclass(frozen=True)
class Learners:
    """Learners that run side by side on the same steps. Its methods are pure.

    Attributes:
        loop: makes a learner's settings from its traced rates. Without it, they only predict.
        mixer: without it there is one learner, and no band.
        learns_first: whether the targets that are due inform the step's own forecast.
        backend: for the loops of learning and mixing.
    """

    net: Network
    loop: Callable[[Rates], Loop] | None
    mixer: Mixer | None
    learns_first: bool
    backend: Backend = "xla"

    def init(
        self,
        params: Params,
        keys: PRNGKeyArray | None,
        peaks: Peaks | None = None,
        streams: int | None = None,
    ) -> State:
        """The state at rest, for each learner's weights. Without `keys`, it only predicts."""
        learning = None
        if keys is not None and self.loop is not None:
            loop = self.loop({})
            learning = jax.vmap(lambda params, key: loop.init(params, streams, key))(params, keys)
        mixture = self.mixer.init(params.dtype) if self.mixer else None
        return State(learning, jax.vmap(self.net.init_state)(params), mixture, peaks)

    def with_room_for(self, count: int, state: State) -> State:
        """Lets so many series take turns. Each starts as the one of this state is now."""
        if count == 1:
            return state
        is_online = isinstance(state.learning, LearnerState)

        def table(tree: PyTree) -> PyTree:
            return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (count, *leaf.shape)), tree)

        own = series.own_of(state.learning) if is_online else None, state.forecasting
        learning, forecasting = jax.vmap(table)(own)
        parked = Parked(jnp.zeros((), jnp.int32), learning, forecasting, table(state.mixture))
        return state.replace(parked=parked)

    def learn(self, state: State, rates: Rates, steps: Steps) -> tuple[State, Outputs]:
        """Forecasts each step, and learns from the targets that are due."""
        count, parked = largest(steps.count), state.parked
        if state.peaks is not None:
            peaks, due = scan.scan_between(
                self.backend, _screen, state.peaks, (steps.due, steps.is_due), 0, count
            )
            state, steps = state.replace(peaks=peaks), steps._replace(due=due)
        due_data = StepData.of(steps.due, state.learning.params.dtype)
        data = steps.now, due_data, steps.is_due, _turns(parked, steps)

        def run(
            rates: Rates, learner: LearnerState, network: NetworkState, tables: PyTree
        ) -> PyTree:
            assert self.loop is not None
            loop = self.loop(rates)

            def step(states: PyTree, row: PyTree) -> PyTree:
                (carry, network, tables), (*given, turn) = states, row
                if tables is not None:
                    own = series.own_of(carry), network
                    tables, (learning, network) = series.swap(tables, own, turn)
                    carry = series.with_own(carry, learning)
                carry, network, outputs = self._learn(loop, carry, network, *given)
                return (carry, network, tables), outputs

            first = loop.begin(learner), network, tables
            (carry, network, tables), outputs = scan.scan_between(
                self.backend, step, first, data, 0, count
            )
            return loop.end(learner, carry, count), network, tables, outputs

        tables: PyTree = parked and (parked.learning, parked.forecasting)
        learning, forecasting, tables, (ys, diagnostics) = jax.vmap(run)(
            rates, state.learning, state.forecasting, tables
        )
        parked = parked and parked.replace(learning=tables[0], forecasting=tables[1])
        state = state.replace(learning=learning, forecasting=forecasting, parked=parked)
        return self.mix(state, steps, ys, diagnostics)

    def predict(
        self, state: State, params: Params, steps: Steps, batch_size: int = 1
    ) -> tuple[State, Outputs]:
        """The same with learning off. Up to `batch_size` sequences run side by side."""
        count, parked, data = largest(steps.count), state.parked, steps._replace(count=None)

        def run(params: Params, network: NetworkState, table: NetworkState | None) -> PyTree:
            def step(states: PyTree, both: PyTree) -> PyTree:
                (network, table), (now, turn) = states, both
                if table is not None:
                    table, network = series.swap(table, network, turn)
                network, ys = self._predict(params, network, now)
                return (network, table), ys

            given = (network, table), (data, _turns(parked, steps))
            if batch_size > 1 and table is None:
                return series.scan_in_batches(step, *given, steps.now.resets, count, batch_size)
            return scan_between(step, *given, 0, count)

        (forecasting, table), ys = jax.vmap(run)(
            params, state.forecasting, parked.forecasting if parked else None
        )
        parked = parked and parked.replace(forecasting=table)
        return self.mix(state.replace(forecasting=forecasting, parked=parked), steps, ys, {})

    def forecast(
        self, params: Params, state: State, steps: Steps, batch_size: int = 1
    ) -> tuple[State, Outputs]:
        """`predict`, in which no outcome changes the learners' shares or the bands either."""
        none = {h: Targets(y.values, y.present & False) for h, y in steps.due.targets.items()}
        return self.predict(
            state, params, steps._replace(due=steps.due._replace(targets=none)), batch_size
        )

    def _learn(
        self,
        loop: Loop,
        carry: Carry,
        network: NetworkState,
        now: Examples,
        due: StepData,
        is_due: Array | None,
    ) -> tuple[Carry, NetworkState, tuple[ByHead, dict[str, Array]]]:
        """One learner's step."""

        def forecast(carry: Carry, network: NetworkState) -> tuple[NetworkState, ByHead]:
            weights = loop.trainer.weights(carry)
            network, activity = predict_step(self.net, loop.guard, weights, network, now)
            return network, heads_of(self.net, activity)

        if not self.learns_first:
            network, ys = forecast(carry, network)
        diagnostics = {}
        if is_due is None:
            carry, metrics = loop.trainer.train_step(carry, due)
            has_error = sum(due.sums.values()) > 0
            diagnostics = {
                k: jnp.where(has_error, v, jnp.nan) for k, v in metrics.diagnostics.items()
            }
        else:
            carry = when(is_due, lambda old: loop.trainer.train_step(old, due)[0], carry)
        if self.learns_first and loop.losses.forced:
            # Only the state that learns has had the target fed back. It is one step behind.
            behind = network_state_in(carry.trace)
            network = network.replace(**{name: getattr(behind, name) for name in series.MEMORY})
            ys = forecast(carry, network)[1]
        elif self.learns_first:
            network, ys = forecast(carry, network)
        return carry, network, (ys, diagnostics)

    def _predict(
        self, params: Params, network: NetworkState, step: Steps
    ) -> tuple[NetworkState, ByHead]:
        if self.learns_first and step.due.measured:  # As in learning, the state is a step behind.
            behind = predict_step(self.net, None, params, network, step.due)[0]
            network = select(step.is_due, behind, network)
            activity = predict_step(self.net, None, params, network, step.now)[1]
        else:
            network, activity = predict_step(self.net, None, params, network, step.now)
        return network, heads_of(self.net, activity)

    def mix(
        self, state: State, steps: Steps, ys: ByHead, diagnostics: dict[str, Array]
    ) -> tuple[State, Outputs]:
        """Makes forecasts and bands of the learners' outputs, which are (learners, time, ...)."""
        mixer, parked, count = self.mixer, state.parked, largest(steps.count)
        turns = _turns(parked, steps)
        if parked is not None:
            assert turns is not None
            state = state.replace(parked=(parked := parked.replace(active=turns[count - 1, 1])))
        if mixer is None:
            return state, Outputs(at_index(ys, 0), {}, diagnostics)

        def step(states: PyTree, now: PyTree) -> PyTree:
            (mixture, table), (ys, targets, turn) = states, now
            if table is not None:
                table, own = series.swap(table, mixture, turn)
                mixture = own.replace(errors=mixture.errors)
            mixture, outputs = mixer.step(mixture, ys, targets)
            return (mixture, table), outputs

        data = jax.tree.map(lambda y: y.swapaxes(0, 1), ys), steps.due.targets, turns
        (mixture, table), (forecasts, widths) = scan.scan_between(
            self.backend, step, (state.mixture, parked and parked.mixture), data, 0, count
        )
        state = state.replace(mixture=mixture, parked=parked and parked.replace(mixture=table))
        return state, Outputs(forecasts, widths, diagnostics)


def _screen(peaks: Peaks, step: tuple[Examples, Array | None]) -> tuple[Peaks, Examples]:
    due, is_due = step
    after, screened = peaks.screen(due)
    return (after if is_due is None else select(is_due, after, peaks)), screened


def _turns(parked: Parked | None, steps: Steps) -> Array | None:
    """For each step, the series that had the step before it, and its own."""
    if parked is None or steps.series is None:
        return None
    before = jnp.concatenate([parked.active[None], steps.series[:-1]])
    return jnp.stack([before, steps.series], axis=1)
