import jax
import pytest

from rtlr.cli import main
from rtlr.runner.config import settings as configs
from rtlr.runner.config.optimizer import optimizer_from


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("sedes=3", "sedes: unknown key 'sedes'. Did you mean 'seeds'?"),
        ("seeds=0", "seeds: expected a whole number of at least 1, got 0"),
        ("method=RTLR", "method.kind: unknown kind 'RTLR'. Did you mean 'RTRL'?"),
        (
            "method.fold_evry=3",
            "method.fold_evry: unknown key 'fold_evry'. Did you mean 'fold_every'?",
        ),
        (
            "runs.a.method={kind='BPTT', window='4'}",
            "runs.a.method.window: expected a valid integer, got '4'",
        ),
        ("method=BPTT", "a stream has no end"),
        ("network.layers.h.size=true", "network.layers.h.size: expected a valid integer, got True"),
        (
            "network.layers.h.activation=tahn",
            "network.layers.h: unknown activation 'tahn'. Did you mean 'tanh'?",
        ),
        ("network.layers.y.size=3", "network.layers.y: the data needs size 1"),
        (
            "network.connections.0={source='x', target='h', delay=1}",
            "connections[0].delay: unknown key 'delay'. Did you mean 'delays'?",
        ),
        ("network.layers.h.size=50000", "bytes"),
        ("optimizer.kind=adma", "optimizer.kind: unknown kind 'adma'. Did you mean 'adam'?"),
        ("optimizer.kind=rprop", "one update late"),
        ("optimizer.learning_rate=fast", "optimizer.learning_rate: expected a number"),
        ("optimizer.clipp=1", "Did you mean 'clip'?"),
        (
            "grid.optimizer.learning_rate=[0.1, -1]",
            "grid: optimizer.learning_rate: expected a number",
        ),
        ("grid.optimizer.learning_rate=0.1", "expected a list"),
        ("training.test=frozn", "training.test: unknown value 'frozn'. Did you mean 'frozen'?"),
        ("training.sequence_length=4", 'sequence_length expects mode = "offline"'),
        ("data.file=nowhere.csv", "data.file: [Errno 2] No such file"),
        ("data.targets=['levle']", "unknown column 'levle'. Did you mean 'level'?"),
        ("data.validaton=0.1", "Did you mean 'validation'?"),
        ("data.read.decimals=','", "Did you mean 'decimal'?"),
        ("data.validation=0.9", "none is left for the training part"),
        ("seeds", "expected dotted.key=value"),
    ],
)
def test_a_fault_is_named_before_anything_runs(config, capsys, override, message):
    assert main(["run", str(config), "--out", str(config.parent / "out"), "--set", override]) == 2
    assert message in capsys.readouterr().err
    assert not (config.parent / "out").exists()


def test_runs_merge_and_grids_multiply():
    config = {
        "method": {"kind": "BPTT", "window": 5},
        "optimizer": {"kind": "sgd", "learning_rate": 1},
        "grid": {"optimizer": {"learning_rate": [2, 3]}},
        "runs": {
            "a": {"method": {"stride": 1}, "grid": {"method.window": [7, 8]}},
            "b": {"method": "RTRL", "optimizer": {"learning_rate": 4}},
        },
    }
    variants = configs.variants_of(configs.with_overrides(config, {}))
    labels = [f"a (learning_rate={rate}, window={window})" for rate in (2, 3) for window in (7, 8)]
    assert [variant.label for variant in variants] == [*labels, "b"]
    assert variants[1].settings["method"] == {"kind": "BPTT", "window": 8, "stride": 1}
    assert variants[-1].settings == {
        "method": "RTRL",
        "optimizer": {"kind": "sgd", "learning_rate": 4},
    }
    fixed = configs.variants_of(configs.with_overrides(config, {"optimizer.learning_rate": 9}))
    assert [variant.settings["optimizer"]["learning_rate"] for variant in fixed] == [9, 9, 4]


def test_a_schedule_may_miss_zero_by_rounding():
    rate = {"kind": "linear_schedule", "init_value": 3e-4, "end_value": 0}
    with jax.enable_x64(False):
        assert optimizer_from(
            {"kind": "sgd", "learning_rate": rate | {"transition_steps": 516_000}}
        )
