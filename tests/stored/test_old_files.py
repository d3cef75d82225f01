"""Files that releases wrote must still open. Never rewrite them: migrate the reader.

`python -m tests.stored.test_old_files FOLDER` writes the files of a new format.
"""

import shutil
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pandas as pd
import pytest

import rtlr
from tests.cases import assert_close, simple

FOLDERS = sorted(Path(__file__).parent.glob("format_*"))
XS, YS = np.sin(np.arange(56.0)).reshape(2, 2, 7, 2)
LEAKY, ADAM = simple(3, leak=0.5), optax.adam(0.01)
MIXED = rtlr.Network(
    {
        "x": rtlr.Input(2),
        "a": rtlr.GRU(3),
        "b": rtlr.LSTM(3),
        "c": rtlr.LRU(2),
        "n": rtlr.BatchNorm(4, rtlr.Elliott(2.0)),
        "y": rtlr.Dense(2),
    },
    [
        ("x", "a"),
        rtlr.Connection("a", "a", mask=np.tri(3, 9)),
        rtlr.Connection("a", "b", (0, 1), dropout=rtlr.Dropout(0.2, hold=True)),
        rtlr.Connection("b", "b", kind="elementwise"),
        rtlr.Connection("b", "c", frozen=True),
        rtlr.Connection("c", "n", kind="identity"),
        ("n", "y"),
    ],
)
LEARNERS = {
    "mixed": rtlr.Learner(MIXED, rtlr.RTRL(), ADAM, update_every=3),
    "rtrl": rtlr.Learner(LEAKY, rtlr.RTRL(), ADAM),
    "bptt": rtlr.Learner(LEAKY, rtlr.BPTT(4, 2), ADAM),
    "kalman": rtlr.Learner(LEAKY, rtlr.RTRL(), rtlr.KalmanFilter(decoupled=True)),
} | {
    kind.__name__.lower(): rtlr.Learner(LEAKY, kind(), ADAM)
    for kind in (
        rtlr.UORO,
        rtlr.KFRTRL,
        rtlr.SnAp,
        rtlr.RFLO,
        rtlr.EProp,
        rtlr.KeRNL,
        rtlr.SyntheticGradients,
    )
}
CONFIG = {
    "method": "RTRL",
    "data": {"task": "laser", "steps": 30},
    "network": {
        "layers": {"x": "Input", "h": rtlr.Dense(2, "tanh"), "y": "Dense"},
        "connections": [["x", "h"], ["h", "h"], ["h", "y"]],
    },
    "optimizer": {"kind": "sgd", "learning_rate": 0.01},
}


@pytest.mark.parametrize("name", LEARNERS)
@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_stream_goes_on(folder, name):
    state = rtlr.load_state(folder / f"{name}.npz", LEARNERS[name])
    with np.load(folder / "expected.npz") as expected:
        assert_close(LEARNERS[name].run(state, XS, YS)[1].prediction, expected[name], 1e-7)


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_model_predicts(folder):
    with np.load(folder / "expected.npz") as expected:
        assert_close(rtlr.Model.load(folder / "model.npz").predict(XS), expected["model"])


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_results_open_and_are_not_run_again(folder, tmp_path, monkeypatch):
    shutil.copytree(folder / "experiment", tmp_path / "out")
    monkeypatch.delattr("rtlr.runner.job.Job.run")
    results = rtlr.run_experiment(CONFIG, tmp_path / "out", progress=False)
    for name in ("summary", "curves", "predictions"):
        stored = pd.read_csv(folder / f"experiment/{name}.csv", dtype={"rtlr_version": str})
        pd.testing.assert_frame_equal(getattr(results, name)[list(stored)], stored)
    assert results.model("rtrl").notes["horizon"] == 1


def write(folder):
    expected = {}
    for name, learner in LEARNERS.items():
        params = learner.net.init(jax.random.key(0), "float64")
        state, _ = learner.run(learner.init(params, 2), XS, YS)
        rtlr.save_state(folder / f"{name}.npz", learner, state)
        expected[name] = learner.run(state, XS, YS)[1].prediction
    params = rtlr.load_state(folder / "mixed.npz", LEARNERS["mixed"]).params
    model = rtlr.Model(MIXED, params, rtlr.Scaling.of(XS), rtlr.Scaling.of(YS))
    model.save(folder / "model.npz")
    np.savez(folder / "expected.npz", model=model.predict(XS), **expected)
    rtlr.run_experiment(CONFIG, folder / "experiment", progress=False)
    for picture in folder.glob("experiment/*.png"):
        picture.unlink()


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    write(Path(sys.argv[1]))
