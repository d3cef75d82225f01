"""A model with a linear path, and an agent that normalises, open as they were stored."""

from pathlib import Path

import numpy as np

import rtlr
from tests.agents.test_parts import AGENT
from tests.cases import assert_close
from tests.runner.test_linear_path import daily

FOLDER = Path(__file__).with_name("format_3") / "paths-and-agents"


def outputs():
    state = AGENT.act(rtlr.load_state(FOLDER / "agent.npz", AGENT), [0.3, -0.2])[0]
    state, delta = AGENT.learn(state, [0.1, 0.4], 2.0)
    forecasts = rtlr.Model.load(FOLDER / "model.npz").predict(daily(100).to_numpy())
    return {"delta": delta, "weights": state.params.weights["a", "h"], "forecasts": forecasts}


def test_they_go_on_as_they_did():
    with np.load(FOLDER / "expected.npz") as expected:
        assert_close(outputs(), dict(expected), 1e-5)
