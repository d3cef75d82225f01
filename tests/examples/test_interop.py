"""Runs docs/interop.md against the real libraries: `make interop`. Without them it fails."""

import runpy

import jax
import numpy as np
import pytest

import rtlr
from tests.examples.test_examples import INTEROP, ROOT, blocks

pytestmark = pytest.mark.interop


@pytest.fixture(autouse=True)
def _as_users_have_jax():
    with jax.enable_x64(False), jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture
def example(tmp_path):
    """Runs the example that imports a library, on its own, and gives the names it defines."""

    def run(library, page=INTEROP):
        (block,) = (block for block in blocks(page, "python") if f"import {library}" in block)
        (tmp_path / "example.py").write_text(block, "utf-8")
        return runpy.run_path(str(tmp_path / "example.py"))

    return run


def test_the_page_has_no_example_but_those_below():
    assert len(blocks(INTEROP, "python")) == 3


@pytest.mark.parametrize("library", ["flax", "equinox"])
def test_a_wrapped_cell_gives_its_own_outputs_and_exact_gradients(example, library):
    assert rtlr.check_gradients(example(library)["net"])


def test_the_readmes_cell_from_flax_learns_online(example, capsys):
    example("nnx", ROOT / "README.md")
    assert capsys.readouterr().out == "1.0\n"


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_from_torch_gives_torchs_outputs(example, kind, bias):
    names = example("torch")
    torch = names["torch"]
    module = getattr(torch.nn, kind)(3, 5, bias=bias, batch_first=True)
    xs = torch.randn(2, 15, 3)
    net, params = names["from_torch"](module)
    np.testing.assert_allclose(net.predict(params, xs.numpy()), module(xs)[0].detach(), atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("GRU", {"num_layers": 2}, "num_layers: expected 1, got 2"),
        ("LSTM", {"bidirectional": True}, "bidirectional: expected False, got True"),
        ("LSTM", {"proj_size": 2}, "proj_size: expected 0, got 2"),
        ("RNN", {}, "got RNN"),
        ("GRUCell", {}, "got GRUCell"),
    ],
)
def test_from_torch_refuses_what_it_does_not_cover(example, kind, options, message):
    names = example("torch")
    with pytest.raises(ValueError, match=message):
        names["from_torch"](getattr(names["torch"].nn, kind)(3, 5, **options))


def test_an_agent_learns_in_gymnax_on_several_seeds_at_once(tmp_path):
    config = {
        "seeds": 2,
        "environment": {"kind": "Gymnax", "name": "MemoryChain-bsuite", "memory_length": 3},
        "network": {
            "layers": {"x": "Input", "h": {"kind": "RTU", "size": 8}, "pi": "Dense", "v": "Dense"},
            "connections": [["x", "h"], ["h", "pi"], ["h", "v"]],
        },
        "method": "RTRL",
        "optimizer": {"kind": "rmsprop", "learning_rate": 3e-3},
        "training": {"steps": 8000},
    }
    summary = rtlr.run_experiment(config, tmp_path, progress=False).summary
    assert list(summary["episodes"]) == [2000, 2000] and summary["return"].min() > 0.8


def test_gymnax_truncates_and_takes_continuous_actions():
    layers = {"x": rtlr.Input(3), "pi": rtlr.Dense(2), "v": rtlr.Dense(1)}
    net = rtlr.Network(layers, [("x", "pi"), ("x", "v")], outputs=("pi", "v"))
    agent = rtlr.ActorCritic(net, rtlr.RTRL(), continuous=True)
    world = rtlr.Gymnax("Pendulum-v1", max_steps_in_episode=5)
    _, seen = agent.run(agent.init(net.init(jax.random.key(0))), world, 12)
    assert np.flatnonzero(seen.ended).tolist() == [4, 9] and (seen.returns < 0).all()
