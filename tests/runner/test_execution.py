import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import distributed
import pandas as pd
import pytest

import rtlr
from rtlr.cli import main
from rtlr.runner.job import Job

SWEEP = {
    "data": {"task": "mackey_glass", "steps": 30_000},
    "grid.optimizer.learning_rate": [0.01, 0.003],
}


def run(config, name, **execution):
    overrides = SWEEP | {"execution": execution}
    return rtlr.run_experiment(config, config.parent / name, overrides, progress=False)


def assert_same_numbers(got, expected):
    pd.testing.assert_frame_equal(got.predictions, expected.predictions, check_exact=True)
    assert got.curves["loss"].tolist() == expected.curves["loss"].tolist()
    assert got.summary["test_loss"].tolist() == expected.summary["test_loss"].tolist()


def test_workers_give_the_same_numbers_even_if_one_is_killed(config, no_pictures):
    alone = run(config, "alone")
    assert_same_numbers(run(config, "by count", workers=2), alone)

    loopback = {"host": "127.0.0.1", "scheduler_port": 0, "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(n_workers=1, threads_per_worker=1, **loopback) as cluster,
        ThreadPoolExecutor(1) as thread,
    ):
        victim = cluster.workers[0].pid
        running = thread.submit(
            run, config, "by address", address=cluster.scheduler_address, checkpoint_seconds=0
        )
        while not running.done() and not list(config.parent.glob("by address/checkpoints/*.npz")):
            time.sleep(0.002)
        os.kill(victim, signal.SIGKILL)
        assert not running.done()
        assert_same_numbers(running.result(), alone)
        assert cluster.workers[0].pid != victim


def test_a_config_chooses_its_device(config, monkeypatch, no_pictures):
    used, do = set(), Job._do

    def watched(job, stage, state):
        state = do(job, stage, state)
        used.update(state.learning.clock.devices())
        return state

    monkeypatch.setattr(Job, "_do", watched)
    rtlr.run_experiment(config, config.parent / "out", {"execution.device": "cpu:2"})
    assert [(device.platform, device.id) for device in used] == [("cpu", 2)]


@pytest.mark.parametrize("device", ["cpu:9", "abacus"])
def test_a_missing_device_is_named(config, capsys, device):
    out = config.parent / "out"
    assert main(["run", str(config), "--out", str(out), f"--set=execution.device={device}"]) == 2
    assert "execution.device: expected one that JAX has here" in capsys.readouterr().err
    assert not out.exists()
