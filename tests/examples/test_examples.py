"""Runs all that a reader might run. It is slow, so it has its own command: `make examples`."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import nbclient
import nbformat
import numpy as np
import pandas as pd
import pytest

import rtlr

pytestmark = pytest.mark.examples
ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
INTEROP = ROOT / "docs/interop.md"  # It needs other libraries, so test_interop.py runs it.


def each(paths):
    return pytest.mark.parametrize("path", sorted(paths), ids=lambda path: path.name)


def blocks(path, language):
    return re.findall(rf"```{language}\n(.*?)```", path.read_text("utf-8"), re.DOTALL)


@each(ROOT.glob("notebooks/*.ipynb"))
def test_a_notebook_runs_and_has_its_outputs(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    assert all(cell.execution_count for cell in notebook.cells if cell.cell_type == "code")
    nbclient.execute(notebook, cwd=str(tmp_path))


@each(page for page in PAGES if blocks(page, "python") and page != INTEROP)
def test_the_code_of_a_page_runs(path, tmp_path):
    own = [block for block in blocks(path, "python") if "from flax" not in block]
    (tmp_path / "page.py").write_text("\n".join(own), "utf-8")
    assert subprocess.run([sys.executable, "page.py"], cwd=tmp_path).returncode == 0


@each(PAGES)
def test_the_links_of_a_page_lead_somewhere(path):
    for target, anchor in re.findall(r"]\(([\w./-]*)(?:#([\w-]+))?\)", path.read_text("utf-8")):
        linked = path.parent / target if target else path
        assert linked.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_the_config_in_the_manual_runs(tmp_path):
    config = tomllib.loads(blocks(ROOT / "docs/configs.md", "toml")[0])
    assert set(rtlr.run_experiment(config, tmp_path).summary["status"]) == {"ok"}


SHORTER = {
    "deep_copy_full": {"data.steps": 960, "network.layers.h.depth": 1},
    "ett": {"data.validation_from": 60, "data.test_from": 100, "data.test_until": 139},
    "bits_and_memory": {"budget.memory": 2000},
    "emps": {"data.inputs": ["uEst"], "data.targets": ["yEst"], "training.stages.1.epochs": 2},
    "evidence": {"data.cues": 1, "data.delay": 10, "data.steps": 6000},
}


def shortened(path, folder):
    """Overrides, with random files in the place of those that a user would fetch."""
    config, overrides = tomllib.loads(path.read_text("utf-8")), {"seeds": 2}
    if "grid" in config:
        overrides |= {
            key: values[0] for key, values in pd.json_normalize(config["grid"]).iloc[0].items()
        }
    if "environment" in config:
        return overrides | {"training.steps": 1000}
    days = pd.date_range("2016-10-01", periods=150)
    for key in {"file", "target_file", "test_file"} & set(config["data"]):
        columns = ["level"] if key == "target_file" else ["uEst", "yEst", "uVal", "yVal", *"abc"]
        values = np.random.default_rng(0).random((len(days), len(columns)))
        pd.DataFrame(values, days, columns).to_csv(folder / f"{key}.csv")
        overrides[f"data.{key}"] = str(folder / f"{key}.csv")
    if "file" not in config["data"]:
        overrides["data.steps"] = 500
    if "epochs" in config.get("training", {}):
        overrides["training.epochs"] = 3
    return overrides | SHORTER.get(path.stem, {})


def run_script(name, *arguments):
    subprocess.run([sys.executable, ROOT / "experiments" / name, *arguments], check=True)


@each(ROOT.glob("experiments/*.toml"))
def test_an_experiment_runs_shortened(path, tmp_path):
    out, config = tmp_path / "out", tomllib.loads(path.read_text("utf-8"))
    summary = rtlr.run_experiment(path, out, shortened(path, tmp_path)).summary
    assert len(summary) == (2 + config.get("ensemble", 0)) * len(config["runs"])
    assert set(summary["status"]) == {"ok"}
    assert (out / "curves.png").exists()
    if path.stem == "evidence":
        run_script("evidence.py", out)
        assert pd.read_csv(out / "alignment.csv")["cosine"].between(-1, 1.001).all()


def test_the_agent_holds_a_cue(tmp_path):
    run_script("memory_chain.py", "--length", "3", "--episodes", "1000", "--out", tmp_path)
    returns = pd.read_csv(tmp_path / "summary.csv").groupby("method")["return"].median()
    assert set(returns.index) == {"rtrl", "one-step"}
    assert returns["rtrl"] > 0.8
