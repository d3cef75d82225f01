"""Writes and reads the checkpoint of a job in progress. Each array has the job's seeds first."""

from pathlib import Path

import jax
from jaxtyping import PyTree

from rtlr._util.trees import at_index, stacked
from rtlr.forecast.learners import State
from rtlr.forecast.state_file import read_state, state_arrays
from rtlr.learning.online.loop import Loop
from rtlr.network.network import Network
from rtlr.storage.archive import read_archive, write_archive
from rtlr.storage.meaning import arrays_of, restored
from rtlr.storage.migrations import format_2
from rtlr.storage.names import Unread

_HOLDS = "run in progress"


def write_checkpoint(path: Path, net: Network, states: State, metrics: PyTree, done: int) -> None:
    states = jax.device_get(states)
    seeds = range(len(states.learning.clock))
    each = stacked([state_arrays(net, at_index(states, i)) for i in seeds])
    arrays = {f"state/{name}": array for name, array in each.items()}
    write_archive(path, _HOLDS, {"done": done}, arrays | arrays_of(net, metrics, "metrics"))


def chunks_done(path: Path) -> int:
    return read_archive(path, _HOLDS).about["done"]


def read_checkpoint(
    path: Path, net: Network, loop: Loop | None, first: State, metrics: PyTree
) -> tuple[State, PyTree]:
    """Gives the states and the metrics. `first` has no step done."""
    archive, first = read_archive(path, _HOLDS), jax.device_get(first)
    seeds, file = range(len(first.learning.clock)), Unread(path, archive.arrays)
    if archive.format < 3:
        fresh = stacked([arrays_of(net, {"mixture": at_index(first.mixture, i)}) for i in seeds])
        fresh = {f"state/{name}": array for name, array in fresh.items()}
        one = {"learning": first.learning, "forecasting": first.forecasting}
        file = format_2.run_in_progress(
            archive, net, one, fresh | arrays_of(net, metrics, "metrics")
        )
    if "validation_curve" in metrics:  # A run may have begun without one.
        file.arrays.setdefault("metrics/validation_curve", metrics["validation_curve"])
    by_seed = {name.removeprefix("state/"): file.take(name) for name in file.under("state")}
    states = [
        read_state(net, loop, at_index(first, i), Unread(path, at_index(by_seed, i))) for i in seeds
    ]
    return stacked(states), restored(net, metrics, file, "metrics")
