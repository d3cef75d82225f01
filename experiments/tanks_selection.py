"""Chooses the settings of tanks.toml by cross-validation on the training record alone.

    python experiments/tanks_selection.py dataBenchmark.csv

The network runs free over the whole record, and each quarter's targets are held out in turn.
"""

import itertools
import sys

import numpy as np

import rtlr

WARMUP, FOLDS, SEEDS, EPOCHS = 50, 4, 7, 100
FULL = 10.0  # Volts. The lower tank overflows here, and the record is flat.
GRID = {
    "sizes": ((4,), (6,), (3, 3)),
    "clipped": (False, True),
    "decay": (1e-4, 1e-3),
    "washout": (0, WARMUP),
}


def network(sizes: tuple[int, ...], limit: float | None) -> rtlr.Network:
    hidden = {f"h{i}": rtlr.Dense(size, "tanh", leak=0.1) for i, size in enumerate(sizes)}
    output = rtlr.Dense(1, rtlr.ClippedLinear(limit) if limit else "identity")
    layers = {"x": rtlr.Input(1), **hidden, "y": output}
    return rtlr.Network(layers, [*itertools.pairwise(layers), *((h, h) for h in hidden)])


def held_out_rmse(
    record: np.ndarray, seed: int, sizes: tuple[int, ...], clipped: bool, decay: float, washout: int
) -> float:
    scaling = rtlr.Scaling.of(record)
    u, y = np.hsplit(scaling.apply(record), 2)
    net = network(sizes, float(scaling.apply([0, FULL])[1]) if clipped else None)
    optimizer, misses = rtlr.LevenbergMarquardt(decay), []
    for held_out in np.array_split(np.arange(WARMUP, len(y)), FOLDS):
        seen = y.copy()
        seen[held_out] = seen[:washout] = np.nan
        params = rtlr.fit(net, u, seen, None, optimizer, EPOCHS, seed, progress=False).params
        misses.append((np.array(net.predict(params, u)) - y)[held_out])
    return float(np.sqrt(np.mean(np.concatenate(misses) ** 2)) * scaling.deviation[1])


if __name__ == "__main__":
    record = rtlr.read_table(sys.argv[1], ["uEst", "yEst"]).to_numpy()
    for point in itertools.product(*GRID.values()):
        rmse = np.median([held_out_rmse(record, seed, *point) for seed in range(SEEDS)])
        print(dict(zip(GRID, point, strict=True)), f"{rmse:.3f} V", flush=True)
