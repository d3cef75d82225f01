"""Stages, starts, windows and test files, on plants whose equations are known."""

import tomllib

import numpy as np
import pandas as pd
import pytest
from scipy.signal import butter, cheby1, cheby2, lfilter

import rtlr
from rtlr.cli import main
from rtlr.runner.config.settings import load, variants_of
from rtlr.runner.data.feed import Feed
from rtlr.runner.data.linear import linear_forecasts
from rtlr.runner.jobs.job import Job
from rtlr.runner.plan.plan import Plan
from tests.cases import assert_close

ARX = {
    "layers": {"x": "Input", "y": "Dense"},
    "connections": [
        {"source": "x", "target": "y", "delays": [1, 2]},
        {"source": "y", "target": "y", "delays": [1, 2]},
    ],
}
STATE_SPACE = {
    "layers": {"x": "Input", "s": {"kind": "Dense", "size": 2}, "y": "Dense"},
    "connections": [{"source": "x", "target": "s", "delays": [1]}, *map(list, ("ss", "ys", "sy"))],
}
STILL = {"kind": "sgd", "learning_rate": 0.0}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    record("plant.csv", 400)
    if "plots" not in request.node.name:
        monkeypatch.setattr(rtlr.Results, "write", lambda self: None)


def record(name, rows, seed=0, noise=0.0):
    """Of a plant that rings for long, and is not at rest when the record starts."""
    u, e = np.random.default_rng(seed).normal(size=(2, rows + 200))
    y = 5 + lfilter([0, 1, 0.5], [1, -1.8, 0.98], u) + noise * e
    (table := pd.DataFrame({"u": u, "y": y})[200:].reset_index(drop=True)).to_csv(name, index=False)
    return table


def config(network=ARX, optimizer=STILL, data=(), **training):
    usual = {"mode": "offline", "dtype": "float64", "teacher_forcing": "warmup"}
    return {
        "data": {"file": "plant.csv", "inputs": ["u"], "targets": ["y"], "warmup": 20}
        | {"validation": 0.2, **dict(data)},
        "network": network,
        "method": "RTRL",
        "optimizer": optimizer,
        "training": usual | training,
    }


def run(settings, out="out", **overrides):
    return rtlr.run_experiment(settings, out, overrides, progress=False)


def plan_of(settings):
    return Plan(variants_of(load(settings, None).settings)[0])


def test_windows_overlap_so_that_each_target_counts_once():
    feed = Feed(plan_of(config(sequence_length=70, data={"scale": False})), [0])
    windows, y = feed.training_sequences(), pd.read_csv("plant.csv")["y"].to_numpy()
    values, present = windows.targets["y"][:2]
    assert_close(values[present].ravel(), y[20:240])
    measured = windows.measured["y"][0, :, :, 0]
    assert_close(measured[:, :20], np.stack([y[t : t + 20] for t in range(0, 220, 50)]))
    assert np.isnan(measured[:, 20:]).all()


@pytest.mark.parametrize("network", [ARX, STATE_SPACE])
def test_a_linear_start_simulates_a_linear_plant_before_any_training(network):
    summary = run(config(network, linear_start=True)).summary
    assert summary["test_nmse"][0] < 1e-6 and summary["linear_nmse"][0] < 1e-6


def test_a_frozen_connection_keeps_its_linear_fit_unless_it_has_an_init():
    fitted = {"source": "y", "target": "y", "delays": [1, 2], "frozen": True}
    given = {"source": "x", "target": "y", "delays": [1, 2], "frozen": True, "init": "zeros"}
    adam = {"kind": "adam", "learning_rate": 0.1}
    network = ARX | {"connections": [ARX["connections"][0], fitted]}
    weights = run(config(network, adam, linear_start=True)).best().params.weights
    assert_close(weights["y", "y"].ravel(), np.array([1.8, -0.98]), 1e-4)
    network = ARX | {"connections": [given, fitted]}
    weights = run(config(network, adam, linear_start=True), "given").best().params.weights
    assert not weights["x", "y"].any()


@pytest.mark.slow
def test_the_draft_for_a_long_record_keeps_its_linear_loop_stable():
    """Between two filters, tanh units can hide an unstable pole until a larger input comes."""
    u = lfilter(*butter(6, 0.4), np.random.default_rng(0).normal(size=10_000))
    inner = lfilter(*cheby1(3, 0.5, 0.17), u)
    y = lfilter(*cheby2(3, 40, 0.2), np.minimum(inner, 0.3))
    pd.DataFrame({"u": u, "y": y}).to_csv("plant.csv", index=False)
    assert main(["new", "plant.csv", "--simulate", "--inputs", "u", "--targets", "y"]) == 0
    with open("plant.toml", "rb") as file:
        settings = tomllib.load(file)
    del settings["runs"]["output-feedback"]
    del settings["training"]["stages"]

    def loop_of(results):
        w = {pair: np.asarray(each) for pair, each in results.best().params.weights.items()}
        return w["state", "state"] + w["state", "y"] @ w["y", "state"]

    start = loop_of(run(settings | {"optimizer": STILL}, "start"))
    results = run(settings, **{"training.epochs": 30})
    assert_close(loop_of(results), start, 1e-12)
    assert abs(np.linalg.eigvals(start)).max() < 1
    assert results.summary["test_nmse"][0] < results.summary["linear_nmse"][0] / 10


def test_a_simulation_that_overflows_is_scored_without_a_warning():
    record("plant.csv", 12_000)
    growing = {"source": "y", "target": "y", "init": {"kind": "constant", "value": 1.2}}
    network = ARX | {"connections": [ARX["connections"][0], growing]}
    results = run(config(network, sequence_length=30))
    assert np.isposinf(results.curves["validation_loss"].dropna()).all()
    assert not np.isfinite(results.summary["validation_loss"][0])


@pytest.mark.slow
def test_stages_equal_runs_that_start_from_one_another(monkeypatch):
    first = {"teacher_forcing": True, "epochs": 2, "optimizer": "LevenbergMarquardt"}
    adam = {"kind": "adam", "learning_rate": 1e-4}
    staged = config(optimizer=adam, stages=[first, {"mode": "online", "epochs": 2}])
    whole = run(staged, "whole")
    run(config(optimizer="LevenbergMarquardt", teacher_forcing=True, epochs=2), "first")
    later = config(optimizer=adam, mode="online", epochs=2, start_from="first/models/best.npz")
    assert_close(run(later, "later").best().params, whole.best().params, 1e-12)
    assert whole.curves["step"].max() == 4 * 240

    done, do = [], Job._do

    def cut_off(job, chunk, state):
        done.append(chunk)
        if len(done) in (2, 4, 6):
            raise KeyboardInterrupt
        return do(job, chunk, state)

    monkeypatch.setattr(Job, "_do", cut_off)
    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            run(staged, **{"execution.checkpoint_seconds": 0})
    assert_close(run(staged).best().params, whole.best().params, 1e-12)
    assert [chunk.epoch for chunk in done[:7]] == [0, 1, 1, 2, 2, 3, 3]
    with pytest.raises(ValueError, match="another config"):
        run(staged, **{"training.stages.0.epochs": 3})


def test_a_saved_model_keeps_its_scaling_and_runs_free_on_several_files(capsys):
    tests = {
        name: record(name, 150, seed, noise=seed) for seed, name in enumerate(["a.csv", "b.csv"])
    }
    run(config(linear_start=True), "first")
    record("plant.csv", 300, seed=5)
    results = run(config(start_from="first/models/best.npz", data={"test_file": list(tests)}))
    assert "on b.csv: test_rmse" in repr(results)
    scores = results.test_files.set_index("file")["test_rmse"]
    assert scores["a.csv"] < 0.01 and scores["b.csv"] > 1
    for name, table in tests.items():
        assert main(["predict", "out/models/best.npz", name, "--free-run", "--out", "p.csv"]) == 0
        errors = (pd.read_csv("p.csv")["predicted y"] - table["y"])[20:]
        assert np.sqrt((errors**2).mean()) == pytest.approx(scores[name], rel=1e-6)


def test_training_stops_once_it_has_converged():
    results = run(config(optimizer="LevenbergMarquardt", teacher_forcing=True, epochs=60))
    assert results.summary["test_nmse"][0] < 1e-12 and results.curves["count"].sum() < 40


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (config(stages=[]), "training.stages: expected 1 to 100"),
        (config(stages=[{"epoch": 1}]), r"training.stages\[0\].*epochs"),
        (config(stages=[{"dtype": "float32"}]), "same for all stages"),
        (config(start_from="none.npz"), "start_from"),
        (config(data={"warmup": 0}), "expects a data.warmup"),
        (config(data={"test_file": []}), "number of test files"),
    ],
)
def test_a_fault_is_named(settings, message):
    with pytest.raises(ValueError, match=message):
        run(settings)


def test_the_baseline_shares_its_weights_among_columns_whose_levels_wander():
    """Each is a random walk plus a daily pattern, so the change of a day ago is all there is."""
    rng = np.random.default_rng(0)
    values = 0.1 * rng.normal(size=(1200, 12)).cumsum(axis=0) + np.tile(
        rng.normal(size=(24, 12)), (50, 1)
    )
    pd.DataFrame(values).add_prefix("c").to_csv("plant.csv", index=False)
    data = {"inputs": None, "targets": list(range(12)), "warmup": 0, "test": 0.4}
    plan = plan_of(
        config(
            {"layers": ARX["layers"], "connections": [["x", "y"]]}, data=data, teacher_forcing=False
        )
    )
    forecasts, targets = linear_forecasts(plan, 0)
    errors = (forecasts["y"] - targets["y"]) * values[: plan.train_end].std(axis=0)
    assert 0.09 < errors.std() < 0.15


@pytest.mark.slow
def test_a_draft_for_a_plant_runs_with_its_plots(tmp_path):
    record("plant.csv", 600, noise=0.01).assign(other=np.sin(np.arange(600))).to_csv(
        "plant.csv", index=False
    )
    assert main(["new", "plant.csv", "--simulate", "--inputs", "u", "--targets", "y"]) == 0
    assert tomllib.loads((tmp_path / "plant.toml").read_text())["data"]["inputs"] == ["u"]
    results = run("plant.toml", **{"seeds": 1, "optimizer.weight_decay": 1e-7})
    assert (results.summary["validation_rmse"] < 0.3).all() and len(results.summary) == 2
    assert (tmp_path / "out/residuals.png").exists()
    best = results.summary.loc[results.summary["validation_loss"].idxmin(), "run"]
    assert results.summary.set_index("run")["test_rmse"][best] < 0.3
    assert_close(rtlr.Model.load("out/models/best.npz").params, results.model(best).params)


def test_the_residual_is_correlated_with_the_input_at_the_lag_that_was_missed():
    u = np.random.default_rng(0).normal(size=2000)
    figure = rtlr.plot_residuals(u, u + np.roll(u, 7), u)
    lags, correlation = figure.axes[3].lines[0].get_data()
    assert lags[correlation.argmax()] == 7 and correlation.max() > 0.99
