"""Chooses the settings of tanks.toml by cross-validation on the training record alone.

    python experiments/tanks_selection.py dataBenchmark.csv

The network runs over the whole record, and each quarter's targets are held out in turn.
"""

import itertools
import sys

import numpy as np

import rtlr

WARMUP, FOLDS, SEEDS = 50, 4, 3
GRID = {"size": (3, 4, 6), "leak": (0.05, 0.1), "decay": (1e-4, 1e-3), "washout": (0, WARMUP)}


def held_out_rmse(
    record: np.ndarray, seed: int, size: int, leak: float, decay: float, washout: int
) -> float:
    hidden = rtlr.Dense(size, "tanh", leak=leak)
    layers = {"x": rtlr.Input(1), "h": hidden, "y": rtlr.Dense(1)}
    net = rtlr.Network(layers, [("x", "h"), ("h", "h"), ("h", "y")])
    scaling, misses = rtlr.Scaling.of(record), []
    u, y = np.hsplit(scaling.apply(record), 2)
    for fold in np.array_split(np.arange(WARMUP, len(y)), FOLDS):
        seen = y.copy()
        seen[fold] = seen[:washout] = np.nan
        optimizer = rtlr.LevenbergMarquardt(decay)
        params = rtlr.fit(net, u, seen, None, optimizer, 100, seed, progress=False).params
        misses.append((np.array(net.predict(params, u)) - y)[fold])
    return float(np.sqrt(np.mean(np.concatenate(misses) ** 2)) * scaling.deviation[1])


if __name__ == "__main__":
    record = rtlr.read_table(sys.argv[1], ["uEst", "yEst"]).to_numpy()
    for point in itertools.product(*GRID.values()):
        rmse = np.median([held_out_rmse(record, seed, *point) for seed in range(SEEDS)])
        print(dict(zip(GRID, point, strict=True)), f"{rmse:.3f} V", flush=True)
