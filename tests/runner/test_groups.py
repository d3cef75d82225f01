from types import SimpleNamespace

import jax
import pytest

from rtlr.runner import experiment
from rtlr.runner.jobs import execution
from rtlr.runner.jobs.execution import Execution, Seat, Work
from rtlr.runner.jobs.groups import MOST_BYTES, MOST_SEEDS, groups_of
from rtlr.runner.results.folder import Folder
from tests.runner import run


@pytest.mark.parametrize(
    ("bytes_of_seed", "size"), [(1, MOST_SEEDS), (MOST_BYTES // 3, 3), (2 * MOST_BYTES, 1)]
)
def test_a_group_does_not_grow_with_the_seeds(tmp_path, bytes_of_seed, size):
    for seeds in (list(range(100)), list(range(10_000))):
        groups = groups_of(Folder(tmp_path), "run", seeds, bytes_of_seed)
        assert max(map(len, groups)) == size
        assert [seed for group in groups for seed in group] == seeds


def test_a_seeds_data_counts_towards_its_group(config, monkeypatch):
    def stop(folder, works, *rest):
        raise InterruptedError([len(work.seeds) for work in works])

    monkeypatch.setattr(experiment, "_complete", stop)
    # The state takes under 10 kB, and 8,000 or so steps of an input and a target over 64 kB.
    monkeypatch.setattr("rtlr.runner.jobs.groups.MOST_BYTES", 100_000)
    data = {"task": "mackey_glass", "steps": 12_000}
    with pytest.raises(InterruptedError, match=r"\[1, 1\]"):
        run(config, data=data, training={"mode": "offline", "sequence_length": 10})


@pytest.mark.parametrize("half", ["", "ba"])
def test_a_run_keeps_the_groups_of_its_checkpoints(tmp_path, half):
    folder, seeds = Folder(tmp_path), list(range(200))
    checkpoint = folder.checkpoint("run", seeds[90:180])
    checkpoint.parent.mkdir()
    checkpoint.with_stem(checkpoint.stem + half).touch()
    assert groups_of(folder, "run", seeds, 1) == [seeds[:90], seeds[90:180], seeds[180:]]
    assert len(groups_of(folder, "another", seeds, 1)[0]) == MOST_SEEDS


@pytest.mark.parametrize(
    ("room", "checkpoint", "sizes"),
    [(24, "other", [4]), (23, "other", [2, 2]), (1, "group", [4]), (24, "groupab", [1, 1, 2])],
)
def test_a_group_is_halved_to_its_room_or_as_it_was(tmp_path, monkeypatch, room, checkpoint, sizes):
    def job(plan, seeds):
        return SimpleNamespace(run=lambda *arguments: [len(seeds)])

    monkeypatch.setattr(execution, "job_of", job)
    (tmp_path / f"{checkpoint}.npz").touch()
    work = Work(None, [0, 1, 2, 3], tmp_path / "group.npz", bytes_of_seed=1)
    assert execution._in_groups_that_fit(work, room, 0, None) == sizes


def test_the_workers_of_a_machine_share_out_its_devices(monkeypatch):
    gpus = [SimpleNamespace(platform="gpu", id=i) for i in range(2)]
    monkeypatch.setattr(jax, "local_devices", lambda backend: gpus)
    workers = ["tcp://b:7", "tcp://a:9", "tcp://a:7", "tcp://b:8", "tcp://a:8"]
    seats = [Seat.among(worker, workers) for worker in sorted(workers)]
    assert [Execution()._device_of(seat.number).id for seat in seats] == [0, 1, 0, 0, 1]
    assert [Execution().sharers(seat) for seat in seats] == [2, 1, 2, 1, 1]
    assert [Execution(device="gpu:1").sharers(seat) for seat in seats] == [3, 3, 3, 2, 2]
