"""The [training] table of a config."""

from dataclasses import dataclass
from typing import Literal

from rtlr._util.checks import check_between, check_count, check_positive
from rtlr.runner.config.weights import Written


@dataclass(frozen=True)
class Training:
    """The [training] table.

    Args:
        mode: "online" updates along the stream; "offline" updates once a minibatch.
        epochs: passes over the training part.
        test: whether the weights are "frozen" after those, or go on "learning" (online only).
        update_every: online, the steps between updates.
        batch_size: offline, the sequences in a minibatch. Online, the training part is cut into
            so many streams, which are learned from side by side.
        sequence_length: offline, cuts longer sequences into pieces that each start from rest.
        teacher_forcing: learning feeds back the targets in the outputs' place. With "warmup",
            it does so only during each warm-up, and the network then runs free.
        free_run: with teacher forcing, whether the scored parts feed back the network's own
            outputs, after a measured history. If not, they are forecast one step ahead.
        class_weights: one for each class, a table of those by head, or "balanced".
        bad_steps, limit: online, as for a `Learner`.
        start_from: a saved model, whose weights and scaling the run starts from.
        validation_points: how often the validation part is scored during training. By default
            10 times if there is one, unless it is learned from.
        linear_start: whether the linear layers start from a linear model of the training part.
    """

    mode: Literal["online", "offline"] = "online"
    epochs: int = 1
    test: Literal["frozen", "learning"] = "frozen"
    update_every: int | None = None
    batch_size: int | None = None
    sequence_length: int | None = None
    dtype: Literal["float32", "float64"] = "float32"
    teacher_forcing: bool | Literal["warmup"] = False
    free_run: bool = True
    class_weights: Written | None = None
    bad_steps: Literal["stop", "skip"] = "stop"
    limit: float = 1e6
    start_from: str | None = None
    linear_start: bool = False
    validation_points: int | None = None

    def __post_init__(self) -> None:
        check_count("epochs", self.epochs)
        check_count("batch_size", self.batch_size, optional=True)
        check_between("validation_points", self.validation_points or 0, 0, 100)
        if self.streams and self.test == "learning":
            raise ValueError('batch_size expects test = "frozen": a forecast follows one stream')
        modes = {"update_every": "online", "sequence_length": "offline"}
        for name, mode in modes.items():
            check_count(name, getattr(self, name), optional=True)
            if getattr(self, name) and self.mode != mode:
                raise ValueError(f'{name} expects mode = "{mode}", got "{self.mode}"')
        if not (self.free_run or self.teacher_forcing):
            raise ValueError("free_run = false expects teacher_forcing = true")
        if self.start_from and self.linear_start:
            raise ValueError("expected start_from or linear_start, got both")
        check_positive("limit", self.limit)
        for name, value in (("test", "learning"), ("bad_steps", "skip")):
            if getattr(self, name) == value and self.mode != "online":
                raise ValueError(f'{name} = "{value}" expects mode = "online", got "offline"')

    @property
    def streams(self) -> int | None:
        return self.batch_size if self.mode == "online" else None
