"""The config that `rtlr new --simulate` writes: two structures, for validation to choose from."""

import math

_WARMUP, _WINDOW, _BATCH = 50, 500, 16
_SHORT = 10_000
"""A record of fewer rows is easily overfitted, and quickly trained on."""
_TEMPLATE = """\
# Simulates a plant from its inputs. Any key can be changed here, or with `rtlr run --set`.
# The run and seed that simulate the validation part best are saved as models/best.npz.
seeds = {seeds}
method = "RTRL"

[data]
{data}
gaps = "previous"  # A gap in an input repeats its last value. A gap in a target is not scored.
warmup = {warmup}  # So many measured outputs set the state. The model then runs free.
validation = {validation}  # A share of the rows. Without a test_file, the last 20% are the test.

[optimizer]
kind = "LevenbergMarquardt"
damping = 0.01
{decay}

[training]
mode = "offline"
dtype = "float64"
linear_start = true
teacher_forcing = "warmup"
sequence_length = {window}  # Windows that overlap by the warm-up.
{stages}
# A linear difference equation, beside tanh units that read the same inputs and outputs.
[runs.output-feedback.network]
layers.x = "Input"
layers.h = {{ kind = "Dense", size = {units}, activation = "tanh" }}
layers.y = "Dense"
connections = [
    {{ source = "x", target = "y", delays = [0, 1, 2, 3, 4, 5] }},
    {{ source = "y", target = "y", delays = [1, 2, 3, 4] }},
    {{ source = "x", target = "h", delays = [0, 1, 2, 3, 4, 5] }},
    {{ source = "y", target = "h", delays = [1, 2, 3, 4] }},
    {{ source = "h", target = "y", init = "zeros" }},
]

# A linear state-space model, beside tanh units that read its state. It suits a plant with filters
# on both sides of its nonlinearity. The connection from y lets measured outputs set the state.
[runs.state-space.network]
layers.x = "Input"
layers.state = {{ kind = "Dense", size = {states} }}
layers.h = {{ kind = "Dense", size = {units}, activation = "tanh" }}
layers.y = "Dense"
connections = [
    {{ source = "x", target = "state", delays = [1] }},
{loop}
    ["x", "y"],
    ["x", "h"],
    ["state", "h"],
    {{ source = "h", target = "state", init = "zeros" }},
    {{ source = "h", target = "y", init = "zeros" }},
]
"""
_FREE_LOOP = """\
    ["state", "state"],
    ["y", "state"],
    ["state", "y"],"""
_FROZEN_LOOP = """\
    # The linear loop keeps its fit. Trained on a few windows at a time, it turns unstable.
    { source = "state", target = "state", frozen = true },
    { source = "y", target = "state", frozen = true },
    { source = "state", target = "y", frozen = true },"""
_FORCED = """
[[training.stages]]  # Predicts one step ahead, which is stable wherever the weights are.
teacher_forcing = true
epochs = {epochs}
"""
_IN_BATCHES = """
[[training.stages]]  # Runs free. A few windows at a time give many cheap steps.
batch_size = {batch}
epochs = {epochs}
"""
_WHOLE = """
[[training.stages]]  # Runs free, on all windows at once.
epochs = {epochs}
"""


def simulation_config(data: str, rows: int, outputs: int) -> str:
    """`data` has the lines that name the file and its columns."""
    is_short = rows < _SHORT

    def epochs_for(batches: int) -> int:
        return math.ceil(batches * _BATCH * _WINDOW / rows)

    if is_short:
        decay = "\n[grid]\noptimizer.weight_decay = [1e-5, 1e-4, 1e-3]"
        stages = _FORCED.format(epochs=10) + _WHOLE.format(epochs=100)
    else:
        decay = "weight_decay = 1e-8  # Keeps weights that the data leaves open from drifting."
        stages = _FORCED.format(epochs=epochs_for(20)) + f"batch_size = {_BATCH}\n"
        stages += _IN_BATCHES.format(batch=_BATCH, epochs=epochs_for(300))
        stages += _WHOLE.format(epochs=epochs_for(100))
    return _TEMPLATE.format(
        data=data,
        seeds=4 if is_short else 1,
        warmup=min(_WARMUP, rows // 20),
        validation=0.2 if is_short else 0.1,
        decay=decay,
        window=_WINDOW,
        stages=stages,
        loop=_FREE_LOOP if is_short else _FROZEN_LOOP,
        units=4 if is_short else 8,
        states=(2 if is_short else 6) + outputs,
    )
