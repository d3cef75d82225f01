"""Agents from a config."""

import jax
import numpy as np
import pytest

import rtlr
from rtlr.runner.scoring.returns import Returns
from tests.cases import assert_close, assert_same_bits

CONFIG = {
    "seeds": 2,
    "environment": {"kind": "CartPole", "velocities": False},
    "agent": {"previous_action": "a"},
    "network": {
        "layers": {"x": "Input", "a": "Input", "pi": "Dense", "v": "Dense"},
        "connections": [["x", "pi"], ["a", "pi"], ["x", "v"]],
    },
    "method": "RTRL",
    "training": {"steps": 700},
}
Q = {
    "agent": {
        "kind": "QLambda",
        "epsilon": {
            "kind": "linear_schedule",
            "init_value": 1,
            "end_value": 0,
            "transition_steps": 99,
        },
    },
    "network": {"layers": {"x": "Input", "q": "Dense"}, "connections": [["x", "q"]]},
}


@jax.enable_x64(False)
def by_hand(agent, environment, seed):
    weights_key, key = jax.random.split(jax.random.key(seed))
    return agent.run(agent.init(agent.net.init(weights_key), key), environment, 700)


def test_returns_do_not_depend_on_the_chunks():
    random, sums = np.random.default_rng(0), Returns(1, 1000)
    rewards, ended = random.normal(size=1000), random.random(1000) < 0.2
    for start in range(0, 1000, 7):
        sums.add(0, start, rewards[start : start + 7], ended[start : start + 7], 1)
    returns = np.array([each.sum() for each in np.split(rewards, np.flatnonzero(ended) + 1)[:-1]])
    assert sums.of_the_last(0) == pytest.approx(returns[-100:].mean())
    assert np.nansum(sums.curve(0)["return"] * sums.curve(0)["count"]) == pytest.approx(
        returns.sum()
    )


@pytest.mark.slow
def test_a_run_that_was_stopped_ends_as_one_call_of_the_agent_does(tmp_path, monkeypatch):
    monkeypatch.setattr("rtlr.runner.jobs.agent_job._CHUNK", 256)
    config, add = CONFIG | {"execution": {"checkpoint_seconds": 0}}, Returns.add
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Returns, "add", lambda *given: add(*given) or 1 / (given[2] - 512))
        rtlr.run_experiment(config, tmp_path, progress=False)
    assert list(tmp_path.glob("checkpoints/*.npz"))
    results = rtlr.run_experiment(config, tmp_path, progress=False)
    agent, state = results.agent("rtrl", 1)
    expected, seen = by_hand(agent, rtlr.CartPole(velocities=False), 1)
    assert_close(state.params, expected.params, 1e-3)
    assert results.summary["return"][1] == pytest.approx(seen.returns[-100:].mean())
    assert "mean return" in repr(results) and (tmp_path / "curves.png").exists()


@pytest.mark.slow
@pytest.mark.usefixtures("no_pictures")
def test_a_sweep_on_gymnasium_is_chosen_by_other_seeds(tmp_path):
    world = {"environment": {"kind": "Gymnasium", "name": "CartPole-v1"}, "seeds": 1}
    grid = {"grid": {"agent.discount": [0.0, 0.9]}}
    results = rtlr.run_experiment(CONFIG | Q | world | grid, tmp_path, progress=False)
    summary = results.summary
    assert summary["chosen"].tolist().index(True) == summary["validation_return"].idxmax()
    assert (summary["validation_return"] != summary["return"]).all()
    agent, state = results.agent(summary["run"][1])
    assert_same_bits(
        state.params,
        by_hand(agent, pytest.importorskip("gymnasium").make("CartPole-v1"), 0)[0].params,
    )


@pytest.mark.slow
def test_a_run_in_which_no_episode_ends_says_so(tmp_path):
    results = rtlr.run_experiment(CONFIG, tmp_path, {"training.steps": 3}, progress=False)
    assert "seed 0: no episode ended" in repr(results)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"agent.discont": 0.9}, "agent.discont: .*Did you mean 'discount'"),
        ({"agent.discount": "high"}, "agent.discount: expected a valid number"),
        ({"agent.previous_reward": "r"}, "previous_reward: .*'r'"),
        ({"data.task": "add"}, "data: it has no meaning"),
        ({"training.epochs": 2}, "training.epochs"),
        ({"environment": {"kind": "Gymnasium", "name": "None-v0"}}, "environment: .*None"),
        ({"network.layers.pi.size": 3}, "expected Input\\(3\\)"),
    ],
)
def test_faults_are_named(tmp_path, overrides, message):
    with pytest.raises(ValueError, match=message):
        rtlr.run_experiment(CONFIG, tmp_path, overrides)
