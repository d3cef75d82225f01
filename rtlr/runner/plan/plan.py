"""One run, built and checked: all that is needed to train it."""

import hashlib
import json
import sys
from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from rtlr._util.settings import Json, Usual, as_data, as_settings, subclasses
from rtlr.forecast.data.layout import Layout
from rtlr.forecast.data.table_task import table_of
from rtlr.forecast.learners import Learners, Rates
from rtlr.forecast.mixture import Mixer
from rtlr.forecast.model import Model, spec_of
from rtlr.forecast.model_file import layer_in
from rtlr.forecast.spec import Learning, Spec
from rtlr.learning.loss.losses import Losses
from rtlr.learning.online.loop import Loop
from rtlr.native.backend import Backend
from rtlr.network.graph import graph_of
from rtlr.network.layers.base import Layer
from rtlr.runner.config import parts
from rtlr.runner.config.build import ConfigError, at, call, table, validated
from rtlr.runner.config.mixture import Mixture
from rtlr.runner.config.optimizer import optimizer_from
from rtlr.runner.config.settings import FILE_KEYS, Variant
from rtlr.runner.config.split import Split
from rtlr.runner.config.stages import stages_of
from rtlr.runner.config.training import Training
from rtlr.runner.config.weights import Written, class_weights_of
from rtlr.runner.plan.split import AcrossSeries, class_names, parts_of, without
from rtlr.sensitivity.sharding import mesh_in
from rtlr.storage.description import description_of
from rtlr.tables.read import check_size
from rtlr.tables.schema import Schema
from rtlr.tasks.task import Series, Task

_SAMPLE_STEPS = 100_000


@lru_cache(maxsize=8)
def _task(settings: str, *unchanged: Hashable) -> Task:
    """Runs with the same data read their file once, unless it or a task's class is new."""
    return parts.task_from(json.loads(settings), parts.field_names(Split))


def _digest(file: str) -> str:
    check_size(Path(file))
    with open(file, "rb") as opened:
        return "sha256:" + hashlib.file_digest(opened, "sha256").hexdigest()


@contextmanager
def importing_from(folder: Path) -> Iterator[None]:
    """Lets "module:name" in a config find a module that lies beside it."""
    sys.path.append(entry := str(folder.resolve()))
    try:
        yield
    finally:
        sys.path.remove(entry)


class Plan:
    """Steps before `train_end` are for training, and those from `test_start` for the test.

    Attributes:
        stages: a plan for each stage of training. This one is the last, and `settings` are its own.
        net: the `written_net`, with the layer `linear_path` once that has been fitted.
    """

    def __init__(
        self, variant: Variant, backend: Backend = "xla", linear_path: Layer | None = None
    ) -> None:
        self.variant, self.backend = variant, backend
        self.keeps_outputs = variant.settings.get("ensemble", False)
        with variant.placing_faults():
            *earlier, self.settings = stages_of(variant.settings)
        self.stages = [Plan(replace(variant, settings=s), backend, linear_path) for s in earlier]
        self.stages.append(self)
        with variant.placing_faults():
            settings = self.settings
            for section in ("data", "network", "method", "optimizer"):
                if section not in settings:
                    raise ConfigError(section, f"run {variant.name!r} needs this table")
            self.training: Training = call(
                Training, table(settings.get("training", {}), "training"), "training"
            )
            self.method, self.kind = parts.method_from(settings["method"])
            self.mixture = Mixture.of(settings)
            self.optimizer_spec = self.mixture.optimizer(settings["optimizer"])
            self.optimizer = optimizer_from(self.optimizer_spec)
            self._load_data(table(settings["data"], "data"))
            self._build_network(settings["network"], linear_path)
            self.graph = graph_of(self.net)
            self.heads = {head: self.ports[head] for head in self.graph.supervised}
            self.loss = {head: port.loss for head, port in self.heads.items()}
            with at("data"):
                self._cut()
            with at("network"):
                self.losses = Losses(self.net, self.loss, bool(self.training.teacher_forcing))
            if self.training.class_weights is not None:
                with at("training.class_weights"):
                    self.losses = self._weighted(self.training.class_weights)
            self._check_together()
            with at("training.start_from"):
                self.start_model = self._model_in(self.training.start_from)

    def _build_network(self, written: Json, path: Layer | None) -> None:
        self.net, self.ports = parts.network_from(
            written, self.facts, self.table and self.table.layout
        )
        self.written_net, key = self.net, f"network.{parts.LINEAR_PATH}"
        self.has_linear_path = validated(written.get(parts.LINEAR_PATH, False), bool, key)
        if self.has_linear_path and self.training.start_from:
            with at("training.start_from"):
                path = layer_in(self.training.start_from, parts.LINEAR_PATH)
        if self.has_linear_path:
            with at(key):
                self.net = parts.with_linear_path(self.net, self.ports, path)

    def _model_in(self, path: str | None) -> Model | None:
        if path is None:
            return None
        with jax.enable_x64(True):
            model = Model.load(path, self.net)
        if (predicts := spec_of(model).predict) != self.split.predict:
            raise ValueError(
                f"expected a model of the {self.split.predict}, got one of the {predicts}"
            )
        return model

    def _check_together(self) -> None:
        if self.losses.forced and self.lag:
            raise ConfigError(
                "training.teacher_forcing",
                f"expected a horizon of 0 or 1, got {self.facts.horizon}: a target would be "
                "fed back before it has arrived",
            )
        if self.predicts_change and (self.losses.forced or set(self.loss.values()) != {"mse"}):
            got = "teacher forcing" if self.losses.forced else "classes"
            raise ConfigError(
                "data.predict", f'"change" expects plain numbers to forecast, got {got}'
            )
        training = self.training
        if self.learns_first and self.losses.forced and training.free_run and self.learns_test:
            raise ConfigError(
                "training.test",
                '"learning" feeds the targets back to series that take turns, so expected '
                "free_run = false",
            )
        if training.teacher_forcing == "warmup" and not self.split.warmup:
            raise ConfigError("training.teacher_forcing", '"warmup" expects a data.warmup above 0')
        if training.streams and (self.mixture.size > 1 or self.parts.name != "in time"):
            raise ConfigError(
                "training.batch_size", "online, it expects one learner and one stream to cut up"
            )
        if training.streams and training.streams > self.train_end - self.lag:
            raise ConfigError(
                "training.batch_size",
                f"expected at most the {self.train_end - self.lag} training steps",
            )
        if training.validation_points and not self.split.validates:
            raise ConfigError("training.validation_points", "expected a data.validation part")
        if self.mixture.size > 1 and self.training.mode != "online":
            raise ConfigError("mixture", 'expected mode = "online". Offline, set ensemble = true')

    def _load_data(self, data: dict[str, Json]) -> None:
        keys = [key for key in parts.field_names(Split) if key in data]
        self.split: Split = call(Split, {key: data.pop(key) for key in keys}, "data")
        self._digests: dict[str, Json] = {}
        if "task" not in data and any(isinstance(c, str) for c in self.split.places.values()):
            data.setdefault("time", True)
        for key in FILE_KEYS:
            with at(f"data.{key}"):
                if isinstance(given := data.get(key), str):
                    self._digests[key] = _digest(given)
                elif isinstance(given, list) and all(isinstance(each, str) for each in given):
                    self._digests[key] = list(map(_digest, given))
        with at("data"):
            make = _task if self._digests else _task.__wrapped__
            self.task = make(json.dumps(data), str(self._digests), *subclasses(Task))
            self.facts, self.table = self.task.facts, table_of(self.task)
        self.horizons = list(self.table.layout.horizons) if self.table else [self.facts.horizon]
        self.predicts_change = self.split.predict == "change"

    def _cut(self) -> None:
        self.parts = parts_of(self.task, self.split, self.heads, self.variant.began_in_format_2)
        self.facts = replace(self.facts, steps=self.parts.end)
        facts, split = self.facts, self.split
        self.train_end, self.test_start = self.parts.train_end, self.parts.test_start
        self.scored_from = self.parts.after(self.test_start, split.warmup)
        # A forecast may rest only on targets that have arrived, so learning runs this far behind.
        self.lag = max(facts.horizon - 1, 0)
        # Where series take turns, a target arrives only with its own row, as in a stream.
        self.learns_first = isinstance(self.parts, AcrossSeries) and facts.horizon > 0
        lengths = {
            "training": self.train_end - self.lag,
            "test": facts.steps - self.scored_from,
        }
        if split.validates:
            lengths["validation"] = self.test_start - self.lag - self.train_end
        for part, length in lengths.items():
            if length < 1:
                raise ValueError(
                    f"of {facts.steps} steps, with a horizon of {facts.horizon} and a warmup of "
                    f"{split.warmup}, none is left for the {part} part"
                )

    def _weighted(self, written: Written) -> Losses:
        # Seeds run together under one loss, so a task that draws its data is judged by seed 0.
        sample, warmup = self.training_sample(0), self.split.warmup
        weights = class_weights_of(written, self.graph, self.heads, sample, warmup)
        return Losses(self.net, self.loss, bool(self.training.teacher_forcing), weights)

    @property
    def dtype(self) -> np.dtype:
        return jnp.dtype(self.training.dtype)

    def precision(self) -> AbstractContextManager[None]:
        return jax.enable_x64(self.training.dtype == "float64")

    def is_measured(self, steps: np.ndarray) -> np.ndarray:
        """Whether forecasts after these steps may read their targets: all but the scored ones."""
        is_warmup = (steps >= self.test_start) & (steps < self.scored_from)
        return (steps < self.train_end) | is_warmup | (not self.training.free_run)

    @property
    def learns_test(self) -> bool:
        return self.training.test == "learning"

    @property
    def validation_points(self) -> int:
        given = self.training.validation_points
        return 10 * (self.split.validates and not self.learns_test) if given is None else given

    @property
    def code(self) -> list[object]:
        """The objects that may be the user's own."""
        optimizers = (stage.optimizer for stage in self.stages)
        return [self.task, self.method, *optimizers, *self.net.layers.values()]

    def loop(self, rates: Rates | None = None, backend: Backend = "xla") -> Loop:
        """`rates` stand in for the optimizer's settings of those names."""
        optimizer = optimizer_from(self.optimizer_spec, rates) if rates else self.optimizer
        limit = self.training.limit if self.training.bad_steps == "skip" else None
        every = self.training.update_every
        return Loop(
            self.net,
            self.method,
            optimizer,
            self.losses,
            every,
            skips_beyond=limit,
            backend=backend,
        )

    def learners(self, members: int) -> Learners:
        """A forecast of numbers gets a band, and several learners a mixture."""
        has_band = (self.table or self.facts.horizon) and "mse" in self.loss.values()
        delay, memory = self.lag + self.learns_first, self.mixture.memory
        mixer = Mixer(self.losses, tuple(self.heads), members, delay, memory)
        has_mesh = mesh_in(self.method) is not None
        if has_mesh and self.backend == "native":
            raise ConfigError("execution.backend", "expected a method without a mesh")
        used = mixer if has_band or members > 1 else None
        return Learners(
            self.net, self.loop, used, self.learns_first, "xla" if has_mesh else self.backend
        )

    @cached_property
    def spec(self) -> Spec:
        """All that the config and the data settle, apart from scaling."""
        facts, training = self.facts, self.training
        named = Layout(Schema(facts.input_names, facts.target_names), (facts.horizon,))
        learning = Learning(
            as_data(self.settings["method"]),
            as_data(self.optimizer_spec),
            training.update_every,
            bool(self.losses.forced),
            {head: each for head, each in self.losses.class_weights.items() if each},
            self.split.warmup,
            training.limit,
            self.mixture.learning_rates,
            self.mixture.memory,
        )
        layout = self.table.layout if self.table else named
        return Spec(
            *(layout, facts.loss, self.ports, self.split.predict),
            echoes=layout.echoes,
            series=self.parts.series_count,
            learning=learning,
        )

    def class_names(self, head: str) -> Sequence[str]:
        return class_names(self.task, self.heads[head])

    @property
    def is_scaled(self) -> bool:
        return self.facts.in_own_units if self.split.scale is None else self.split.scale

    def training_sample(self, seed: int) -> Series:
        """What is known at the end of training, when the last targets have yet to arrive."""
        # A file is in memory already. Of an endless task, the start is sample enough.
        count = self.train_end if self._digests else min(self.train_end, _SAMPLE_STEPS)
        steps = self.parts.steps_of(np.arange(self.parts.read_until(count)))
        sample = self.parts.reader(seed, 0).take(len(steps))
        targets = without(sample.targets, self.parts.known_at(steps) > self.train_end)
        return Series(*(each[steps < count] for each in sample._replace(targets=targets)))

    def resolved(self) -> dict[str, Json]:
        """The settings with their defaults filled in, and files named by their contents."""
        written = self.settings["network"]
        return {
            "data": as_settings(self.task)
            | as_settings(self.split)
            | {"kind": type(self.task).__name__}
            | {"revision": self.facts.revision or Usual("")}
            # Results from before these rules must not be mixed with new ones.
            | {"split": self.parts.name if self.parts.name != "in time" else Usual("in time")}
            | {"warmup_of": "each sequence" if self.split.warmup else Usual(None)}
            | self._digests,
            "network": description_of(self.written_net)
            | {"written": written["connections"]}
            | {key: written.get(key) or Usual({}) for key in ("columns", "losses")}
            | {parts.LINEAR_PATH: self.has_linear_path or Usual(False)},
            "method": as_settings(self.method),
            "optimizer": self.settings["optimizer"],
            "mixture": as_settings(self.mixture) if self.mixture != Mixture() else Usual(None),
            "ensemble": self.keeps_outputs or Usual(False),
            "training": self.resolved_training(),
        }

    def resolved_training(self) -> dict[str, Json]:
        training = {k: v for k, v in as_settings(self.training).items() if k != "kind"}
        if self.training.start_from:
            training["start_from"] = _digest(self.training.start_from)
        earlier = [
            stage.resolved_training() | {"optimizer": stage.settings["optimizer"]}
            for stage in self.stages[:-1]
        ]
        return training | {"earlier_stages": earlier or Usual([])}
