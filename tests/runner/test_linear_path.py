"""The linear path: a layer that gives what its fit gave, from the training part alone."""

import jax
import numpy as np
import pandas as pd
import pytest

import rtlr
from rtlr.runner.config.settings import load, variants_of
from rtlr.runner.data.examples import Source
from rtlr.runner.data.linear import data_of, fitted
from rtlr.runner.data.linear_path import plan_of
from tests.cases import assert_close

NETWORK = {
    "linear_path": True,
    "layers": {"x": "Input", "y": "Dense"},
    "connections": [{"source": "x", "target": "y", "init": "zeros"}],
}


def daily(steps=1500):
    """Two cycles of 24 rows, of any shape, in noise of deviation 0.1."""
    random = np.random.default_rng(0)
    cycles = random.normal(size=(24, 2))[np.arange(steps) % 24]
    return pd.DataFrame(cycles + [50, 0] + 0.1 * random.normal(size=(steps, 2)), columns=["a", "b"])


def config_of(folder, rows, **data):
    rows.to_csv(folder / "rows.csv", index=False)
    data = {"file": str(folder / "rows.csv"), "targets": ["a", "b"], "validation": 0.1} | data
    optimizer = {"kind": "adam", "learning_rate": 1e-4}
    return {"data": data, "network": NETWORK, "method": "RTRL", "optimizer": optimizer}


def planned(config, overrides=None):
    return plan_of(variants_of(load(config, overrides).settings)[0])


@pytest.mark.parametrize("predict", ["value", "change"])
def test_the_layer_gives_the_forecasts_of_its_fit(tmp_path, predict):
    rows = daily().assign(a=lambda rows: rows["a"] + np.sin(rows.index / 90))
    rows.loc[1300, "b"] = 1e4
    plan = planned(config_of(tmp_path, rows, horizon=[1, 5], predict=predict))
    data = data_of(source := Source(plan, 0), ["y"], inputs_alone=True)
    first, second = (fit.forecasts for fit in fitted(plan, data, False, False).fits)
    layer, test = plan.net.layers["linear_path"], slice(plan.test_start, None)
    assert 0 < layer.share < 1
    ys = np.asarray(plan.net.predict(plan.net.init(jax.random.key(0), float), data.columns))
    ys = ys * source.scaling.ratios["y"] if predict == "change" else ys - data.start
    assert_close(ys[test], (layer.share * first + (1 - layer.share) * second)[test], 1e-7)


def test_the_test_part_and_a_wild_value_leave_the_fit_alone(tmp_path):
    def layer_for(rows):
        return planned(config_of(tmp_path, rows)).net.layers["linear_path"]

    rows = daily()
    usual, later = layer_for(rows), layer_for(rows.assign(a=rows["a"] + (rows.index > 1200)))
    assert np.array_equal(usual.past, later.past) and usual.share == later.share
    rows.loc[500, "b"] = 1e9
    assert abs(layer_for(rows).seasonal - usual.seasonal).max() < 0.3


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"network.layers.y.activation": "tanh"}, "network.linear_path: expected one head"),
        ({"network.linear_path": "yes"}, "network.linear_path: expected a valid boolean"),
        ({"mixture.learning_rate": [0]}, "expected one above 0"),
        ({"mixture.linear_path": [False]}, r"expected \[true\], or"),
    ],
)
def test_refusals(tmp_path, overrides, message):
    with pytest.raises(ValueError, match=message):
        planned(config_of(tmp_path, daily(200)), overrides)


@pytest.mark.slow
@pytest.mark.usefixtures("no_pictures")
def test_a_saved_model_keeps_its_path_and_forecasts_a_cycle_to_its_noise(tmp_path):
    config = config_of(tmp_path, rows := daily(), horizon=6, predict="change")
    config["mixture"] = {"learning_rate": [0, 1e-4], "linear_path": [True, False]}
    results = rtlr.run_experiment(config, tmp_path / "out", progress=False)
    assert results.summary["test_rmse"][0] < 0.125
    model = rtlr.Model.load(best := tmp_path / "out/models/best.npz")
    shares = [member.layers["linear_path"]["shares"].tolist() for member in model.members]
    assert sorted(shares[0]) == [0, 1] and shares[2:] == [[0, 0]] * 2
    misses = model.predict(rows.to_numpy())[1200:-6] - rows.to_numpy()[1206:]
    assert np.sqrt(np.mean(misses**2)) < 0.125
    later = planned(config, {"training.start_from": str(best), "data.test": 0.5}).net
    assert np.array_equal(*(net.layers["linear_path"].past for net in (later, model.net)))
