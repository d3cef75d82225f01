"""Runs cartpole.toml: an agent balances a pole without seeing any velocity.

python experiments/cartpole.py --out runs/cartpole
"""

import argparse
from pathlib import Path

import rtlr


def run(config, out, overrides=None):
    """As `rtlr run`, but in summary.csv each chosen run's name stands for its method."""
    results = rtlr.run_experiment(Path(__file__).with_name(config), out, overrides)
    chosen = results.summary.query("chosen")
    chosen.assign(method=chosen["name"]).to_csv(out / "summary.csv", index=False)
    print(results)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("runs/cartpole"))
    run("cartpole.toml", parser.parse_args().out)
