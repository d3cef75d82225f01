"""Overshooting-bounded gradient descent, for an agent's eligibility traces."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass

import jax.numpy as jnp
import optax

from rtlr._util.checks import check_positive
from rtlr._util.trees import add
from rtlr.network.graph import Graph
from rtlr.network.params import Params
from rtlr.optimizers.base import as_optimizer
from rtlr.optimizers.interface import Evidence, Optimizer
from rtlr.optimizers.trainable import only_trainable


@dataclass(frozen=True)
class ObGD:
    """Overshooting-bounded gradient descent, the optimizer of an agent.

    For the TD error delta and each head's eligibility trace z, it shortens a step that could
    overshoot its target:

        weights += min(rate, 1 / (kappa * max(|delta|, 1) * sum(|z|))) * delta * z

    Args:
        rate: the largest step size. It is seldom reached, so tune the kappas.
        policy_kappa, value_kappa: how cautious each head's steps are. `QLambda` has only a value.

    References:
        Elsayed, Vasan and Mahmood (2024), Streaming deep reinforcement learning finally works.
    """

    rate: float = 1.0
    _: KW_ONLY
    policy_kappa: float = 3.0
    value_kappa: float = 2.0

    def __post_init__(self) -> None:
        for name in ("rate", "policy_kappa", "value_kappa"):
            check_positive(f"ObGD {name}", getattr(self, name))


@as_optimizer.register(ObGD)
class _Bounded(Optimizer):
    def __init__(self, settings: ObGD) -> None:
        self.settings = settings

    def check(self, graph: Graph, losses: Mapping[str, object], update_every: int | None) -> None:
        if losses:
            raise ValueError(
                "optimizer: ObGD learns from an ActorCritic's TD errors, and not from a loss. Use "
                "an optax optimizer such as optax.adam(1e-3)."
            )

    def init(self, graph: Graph, params: Params) -> None:
        return None

    def propose(
        self, graph: Graph, params: Params, state: None, evidence: Evidence
    ) -> tuple[Params, None]:
        assert evidence.td is not None
        (delta, z_policy, z_value), settings = evidence.td, self.settings

        def change(z: Params, kappa: float) -> Params:
            bound = float(kappa) * jnp.maximum(abs(delta), 1) * optax.tree.norm(z, ord=1)
            return optax.tree.scale(delta / jnp.maximum(1 / float(settings.rate), bound), z)

        step = change(z_value, settings.value_kappa)
        if z_policy is not None:
            step = add(change(z_policy, settings.policy_kappa), step)
        return only_trainable(graph, add(params, step), params), state
