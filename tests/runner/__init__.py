"""A small config for the runner's tests to vary."""

import rtlr

CONFIG = """
seeds = 2
method = "RTRL"

[data]
file = "series.csv"
targets = ["level"]

[network]
connections = [["x", "h"], ["h", "h"], ["h", "y"]]
layers.x = "Input"
layers.h = { kind = "Dense", size = 3, activation = "tanh" }
layers.y = "Dense"

[optimizer]
kind = "sgd"
learning_rate = 0.01
"""


def run(config, out="out", **overrides):
    overrides = {key.replace("__", "."): value for key, value in overrides.items()}
    return rtlr.run_experiment(config, config.parent / out, overrides, progress=False)
