"""`rtlr new`: a first config for a file, which says in its comments what it took for granted."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from rtlr._util import files
from rtlr._util.settings import Json
from rtlr.runner.config.build import check_keys, table
from rtlr.runner.config.parts import check_read_options
from rtlr.runner.config.settings import with_overrides
from rtlr.runner.config.simulation import simulation_config
from rtlr.tables.sheets.sheet import Column
from rtlr.tables.survey import Survey, surveyed
from rtlr.tables.time.days import DAY

_STEPS_TO_LEARN_FROM, _MOST_EPOCHS = 10_000, 20
_PATH = "linear_path = true  # A linear model of recent and seasonal values, which y adds to.\n"
_TEMPLATE = """\
# Forecasts from a file, learned online. Any key can be changed here, or with `rtlr run --set`.
seeds = 3

[data]
{data}
horizon = 1  # How many rows ahead. A list, such as [1, 2, 3], gives several.
gaps = "previous"  # A gap in an input repeats its last value. A gap in a target is not scored.
validation = 0.1  # Shares of the rows, in order: training, then validation, then the test.
test = 0.2

[network]
{linear_path}\
layers.x = "Input"
layers.h = {{ kind = "GRU", size = 16 }}
layers.y = "Dense"
# The weights into the output start at 0, so the network adds nothing until it has learned.
connections = [
    ["x", "h"],
    ["h", "h"],
    {{ source = "h", target = "y", init = "zeros" }},
    {{ source = "x", target = "y", init = "zeros" }},
]

[optimizer]
kind = "adam"
clip = 1.0

# A learner for each rate. The forecast follows those whose recent errors are smallest.
[mixture]
learning_rate = [0, 0.00003, 0.0001, 0.0003, 0.001, 0.003]
memory = 5000  # In outcomes. With fewer, a learner takes over after a mere run of luck.

[training]
epochs = {epochs}  # Passes over the training part.
test = "learning"  # Each row is forecast and then learned from, as in `rtlr stream`.

[runs.rtrl]
method = "RTRL"
"""


def write_draft(
    file: Path,
    out: Path,
    targets: Sequence[Column] | None,
    overrides: Mapping[str, Json],
    inputs: Sequence[Column] | None = None,
    simulates: bool = False,
) -> None:
    """`overrides` are the keys of [data] that say how the file is read."""
    if out.is_file() and not files.is_standard_output(out):
        raise ValueError(f"{out} is there already, and would be lost. Choose another with --out")
    check_keys(given := with_overrides({}, overrides), ["data"], "")
    given = table(given.get("data", {}), "data")
    check_keys(given, ["read", "missing", "time", "day_first", "sequence"], "data")
    check_read_options(given.get("read", {}), "data.read")
    if simulates and not targets:
        raise ValueError("--simulate: expected the plant's outputs too, as --targets")
    survey = surveyed(file, targets, inputs, reads_targets=not simulates, **given)
    if simulates and survey.is_class:
        raise ValueError("--simulate: expected targets that are numbers, got a column of text")
    folder = Path.cwd() if files.is_standard_output(out) else out.resolve().parent
    path = file if file.is_absolute() else Path(os.path.relpath(file.resolve(), folder))
    about = _about(survey, given, targets is None, simulates)
    data = "\n".join([_line("file", path.as_posix()), *about])
    if simulates:
        text = simulation_config(data, survey.rows, len(survey.targets))
    else:
        epochs = min(max(round(_STEPS_TO_LEARN_FROM / survey.rows), 1), _MOST_EPOCHS)
        text = _TEMPLATE.format(data=data, epochs=epochs, linear_path=_PATH * (not survey.is_class))
    files.write_text(out, text)


def _about(
    survey: Survey, given: dict[str, Json], has_guessed_targets: bool, simulates: bool
) -> list[str]:
    lines = [_line(key, given[key]) for key in ("read", "day_first") if key in given]
    if timing := survey.timing:
        lines.append(
            _line("time", timing.columns if len(timing.columns) > 1 else timing.columns[0])
        )
        if not simulates and timing.has_dates and timing.step and timing.step.span < 100 * DAY:
            parts = ["hour", "weekday"] if timing.step.span < 0.9 * DAY else ["year"]
            parts = [part for part in parts if part not in survey.inputs]
            lines.append(_line("calendar", parts, "Inputs made from the time."))
    if survey.sequence is not None:
        note = "Each of its names is a series with a state of its own. They share the weights."
        lines.append(_line("sequence", survey.sequence, note))
    guessed = "Every column that looks like a measurement. Keep those that you need."
    lines.append(_line("targets", survey.targets, guessed * has_guessed_targets))
    lines.append(_line("inputs", survey.inputs))
    lines += [
        f"# Left out: {_toml(column)}, which {why}." for column, why in survey.left_out.items()
    ]
    if survey.missing:
        note = "These look like codes for a gap. Take out any that is a real value."
        lines.append(
            _line("missing", survey.missing, note * (survey.missing != given.get("missing")))
        )
    if not survey.is_class and not simulates:
        lines.append('predict = "change"  # From the last measured value. Or "value".')
    return lines


def _line(key: str, value: Json, comment: str = "") -> str:
    return f"# {comment}\n" * bool(comment) + f"{key} = {_toml(value)}"


def _toml(value: Json) -> str:
    if isinstance(value, dict):
        return f"{{ {', '.join(f'{_toml(str(k))} = {_toml(v)}' for k, v in value.items())} }}"
    return json.dumps(value, ensure_ascii=False)
