"""Runs memory_chain.toml at any length: an agent holds a cue until an episode's last step.

python experiments/memory_chain.py --length 16 --out runs/memory_chain
"""

import argparse
from pathlib import Path

from cartpole import run

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--length", type=int, default=16, help="steps from the cue to the answer")
    parser.add_argument("--episodes", type=int, default=4000)
    parser.add_argument("--out", type=Path, default=Path("runs/memory_chain"))
    given = parser.parse_args()
    steps = given.episodes * (given.length + 1)
    lengths = dict.fromkeys(["training.steps", "optimizer.learning_rate.transition_steps"], steps)
    run("memory_chain.toml", given.out, lengths | {"environment.length": given.length})
