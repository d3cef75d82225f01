"""Where an experiment's jobs run: in this process, or on Dask workers."""

import dataclasses
import logging
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from platform import python_version
from typing import NamedTuple

import jax
from tqdm import tqdm

from rtlr._util.capacity import device_memory
from rtlr._util.checks import check_between, check_count
from rtlr._util.memory import TooLargeError
from rtlr._util.settings import Json
from rtlr.native.backend import Backend
from rtlr.runner.config.build import ConfigError, call, table
from rtlr.runner.config.settings import Variant, with_paths
from rtlr.runner.jobs.cache import cache_variables
from rtlr.runner.jobs.job import Outcome
from rtlr.runner.jobs.kinds import AnyPlan, job_of, planned, total_steps
from rtlr.runner.plan.plan import importing_from

Finished = list[Outcome]
_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
_HEADROOM = 6
"""The memory that a group is given, over the bytes that its seeds hold between steps."""


class Seat(NamedTuple):
    """A worker's number among the workers of its machine, and their count."""

    number: int = 0
    workers: int = 1

    @classmethod
    def among(cls, own: str, addresses: Iterable[str]) -> "Seat":
        host = own.rpartition(":")[0]
        neighbours = sorted({own, *(a for a in addresses if a.rpartition(":")[0] == host)})
        return cls(neighbours.index(own), len(neighbours))


@dataclass(frozen=True)
class Execution:
    """The [execution] table: how to run. It may change when an experiment is resumed.

    Args:
        checkpoint_seconds: the time between the checkpoints of a run in progress.
        device: "cpu", "gpu" or "tpu", or one of them by number, as in "gpu:1". By default, JAX's.
            Workers share out the devices of a kind.
        workers: run the jobs on so many local Dask workers.
        address: run them on the Dask cluster that has this scheduler.
        backend: for online training, as for a `Learner`.
    """

    checkpoint_seconds: float = 10.0
    device: str | None = None
    workers: int | None = None
    address: str | None = None
    backend: Backend = "auto"

    def __post_init__(self) -> None:
        check_between("checkpoint_seconds", self.checkpoint_seconds, 0, float("inf"))
        check_count("workers", self.workers, optional=True)
        if self.workers and self.address:
            raise ValueError("expected workers or an address, got both")

    @classmethod
    def of(cls, config: dict[str, Json]) -> "Execution":
        return call(cls, table(config.get("execution", {}), "execution"), "execution")

    @property
    def has_workers(self) -> bool:
        return bool(self.workers or self.address)

    @contextmanager
    def in_the_parent(self) -> Iterator[None]:
        """For the process that plans and stores. It leaves the accelerators to any workers."""
        if not self.has_workers:
            with self.on_device():
                yield
            return
        # JAX starts all its backends at once, and reads this only then.
        with _variable_set(_PREALLOCATE, "false"):
            jax.local_devices()
        if self.workers:  # A cluster's devices need not be on this machine.
            self._device_of(0)
        has_cpu = "cpu" in (jax.config.values["jax_platforms"] or "cpu")
        with jax.default_device("cpu" if has_cpu else None):
            yield

    def on_device(self, worker: int = 0) -> AbstractContextManager[None]:
        return jax.default_device(self._device_of(worker))

    def sharers(self, seat: Seat) -> int:
        """How many workers use the memory that this one does."""
        own = self._device_of(seat.number)
        if own.platform == "cpu":
            return seat.workers
        return sum(self._device_of(worker) == own for worker in range(seat.workers))

    def _device_of(self, worker: int) -> jax.Device:
        kind, _, number = (self.device or "").lower().partition(":")
        try:
            devices = jax.local_devices(backend=kind or None)
            return devices[int(number) if number else worker % len(devices)]
        except (RuntimeError, ValueError, IndexError):
            here = ", ".join(f"{d.platform}:{i}" for i, d in enumerate(jax.local_devices()))
            raise ConfigError(
                "execution.device",
                f"expected one that JAX has here ({here}), got {self.device!r}. A GPU needs the "
                'extra "cuda" installed, and a TPU the extra "tpu".',
            ) from None


@contextmanager
def _variable_set(name: str, value: str) -> Iterator[None]:
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before


class Work(NamedTuple):
    plan: AnyPlan
    seeds: list[int]
    checkpoint: Path
    bytes_of_seed: int


def finish(
    works: Sequence[Work], execution: Execution, beside: Path, bar: tqdm
) -> Generator[tuple[Work, Finished], None, None]:
    """Each piece of work as it ends, to be stored before the next is asked for."""
    if works and execution.has_workers:
        yield from _on_dask(works, execution, beside, bar)
        return
    for work in works:
        bar.set_description(work.plan.variant.label[:40])
        yield work, _run(work, execution, Seat(), bar.update)


def _run(
    work: Work, execution: Execution, seat: Seat, progress: Callable[[int], object]
) -> Finished:
    with work.plan.precision(), execution.on_device(seat.number):
        room = device_memory() // execution.sharers(seat)
        finished = _in_groups_that_fit(work, room, execution.checkpoint_seconds, progress)
        device = next(iter(jax.numpy.zeros(()).devices())).device_kind
    names = ("rtlr", "jax", "jaxlib", "optax", "numpy")
    versions = {f"{name}_version": version(name) for name in names}
    for outcome in finished:
        outcome.record["summary"] |= {
            "device": device,
            "python_version": python_version(),
            **versions,
        }
    return finished


def _in_groups_that_fit(
    work: Work, room: int, every: float, progress: Callable[[int], object]
) -> Finished:
    plan, seeds, checkpoint, bytes_of_seed = work
    was_halved = any(checkpoint.parent.glob(f"{checkpoint.stem}[ab]*{checkpoint.suffix}"))
    is_likely_to_fit = len(seeds) == 1 or _HEADROOM * bytes_of_seed * len(seeds) <= room
    if not was_halved and (is_likely_to_fit or checkpoint.exists()):
        try:
            return list(job_of(plan, seeds).run(checkpoint, every, progress))
        except TooLargeError:
            if len(seeds) == 1:
                raise
    finished, middle = [], len(seeds) // 2
    for letter, half in (("a", seeds[:middle]), ("b", seeds[middle:])):
        part = work._replace(seeds=half, checkpoint=checkpoint.with_stem(checkpoint.stem + letter))
        finished += _in_groups_that_fit(part, room, every, progress)
    return finished


def _on_dask(
    works: Sequence[Work], execution: Execution, beside: Path, bar: tqdm
) -> Iterator[tuple[Work, Finished]]:
    try:
        import distributed
    except ImportError:
        raise ConfigError("execution", 'workers need Dask: install the extra "dask"') from None

    with ExitStack() as stack:
        cluster = execution.address or stack.enter_context(
            distributed.LocalCluster(
                n_workers=min(execution.workers or 1, len(works)),
                threads_per_worker=1,
                host="127.0.0.1",
                scheduler_port=0,
                dashboard_address=None,
                scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
                worker_dashboard_address="127.0.0.1:0",
                memory_limit=0,
                silence_logs=logging.ERROR,
                # Ctrl-C reaches them too, but it is for this process to end them.
                preload=["import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)"],
                # Each process would otherwise reserve most of every GPU.
                env={_PREALLOCATE: "false"} | cache_variables(),
            )
        )
        client = stack.enter_context(distributed.Client(cluster, set_as_default=False))
        futures = {
            client.submit(_on_a_worker, _Parcel.of(work, beside), execution, pure=False): work
            for work in works
        }
        # If a worker dies, Dask gives its job to another, which goes on from the checkpoint.
        for future in distributed.as_completed(futures, loop=client.loop):
            work = futures.pop(future)  # The worker keeps a result as long as its future lives.
            bar.update(total_steps(work.plan) * len(work.seeds))
            yield work, future.result()
            # A worker may have a disk of its own.
            client.run(Path.unlink, work.checkpoint.resolve(), True, on_error="ignore")


@dataclass(frozen=True)
class _Parcel:
    """Work as plain data. A script's or notebook's classes travel with it, to be found by name."""

    variant: Variant
    seeds: list[int]
    checkpoint: Path
    bytes_of_seed: int
    beside: Path
    classes: list[type]

    @classmethod
    def of(cls, work: Work, beside: Path) -> "_Parcel":
        plan = work.plan
        classes = [type(part) for part in plan.code if type(part).__module__ == "__main__"]
        settings = with_paths(plan.variant.settings, os.path.abspath)
        variant = dataclasses.replace(plan.variant, settings=settings)
        checkpoint = work.checkpoint.resolve()
        return cls(variant, work.seeds, checkpoint, work.bytes_of_seed, beside.resolve(), classes)


def _on_a_worker(parcel: _Parcel, execution: Execution) -> Finished:
    from distributed import Reschedule, get_client, get_worker

    worker = get_worker()
    task = worker.state.tasks[worker.get_current_task()]

    def end_if_abandoned(steps: int) -> None:
        """Dask cannot stop a thread, and this one would go on writing in the folder."""
        if task.state == "cancelled" or worker.status.name in ("closing", "closed"):
            raise Reschedule

    seat = Seat.among(worker.address, get_client().nthreads())
    with importing_from(parcel.beside):
        work = Work(
            planned(parcel.variant, execution.backend),
            parcel.seeds,
            parcel.checkpoint,
            parcel.bytes_of_seed,
        )
        return _run(work, execution, seat, end_if_abandoned)
