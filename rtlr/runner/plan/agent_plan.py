"""One run of an agent, built and checked."""

import inspect
import math
import typing
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal

import jax

from rtlr._util.checks import check_count
from rtlr._util.settings import Json, as_settings, simplified
from rtlr.agents.actor_critic import ActorCritic
from rtlr.agents.agent import Agent, Options
from rtlr.agents.environments import Environment
from rtlr.agents.q_lambda import QLambda
from rtlr.native.backend import Backend
from rtlr.network.layers.input import Input
from rtlr.network.network import Network
from rtlr.optimizers.obgd import ObGD
from rtlr.runner.config import parts
from rtlr.runner.config.build import (
    ConfigError,
    at,
    build,
    call,
    check_keys,
    kinds_of,
    table,
    validated,
    with_kind,
)
from rtlr.runner.config.optimizer import optimizer_from, schedule_from
from rtlr.runner.config.settings import ASKING, Variant
from rtlr.storage.description import description_of

_SECTIONS = ("environment", "network", "method", "training", "agent", "optimizer")
_USUAL = {"normalise_observations": True, "normalise_rewards": True}


@dataclass(frozen=True)
class AgentTraining:
    """The [training] table of an agent."""

    steps: int
    dtype: Literal["float32", "float64"] = "float32"

    def __post_init__(self) -> None:
        check_count("steps", self.steps)
        if self.steps >= 2**31:
            raise ValueError(f"steps: expected fewer than {2**31:,}, got {self.steps:,}")


def _gymnasium(name: str, **options: Json) -> object:
    try:
        import gymnasium
    except ImportError:
        raise ValueError('it needs Gymnasium: install the extra "gymnasium"') from None
    try:
        return gymnasium.make(name, **options)
    except gymnasium.error.Error as error:
        raise ValueError(str(error)) from None


class AgentPlan:
    """
    Attributes:
        is_chosen_among: whether the run is a point of a grid, and so needs a validation score.
    """

    keeps_outputs = False

    def __init__(self, variant: Variant, backend: Backend = "auto") -> None:
        self.variant, self.backend, settings = variant, backend, variant.settings
        self.is_chosen_among = any(not key.startswith(ASKING) for key in variant.swept)
        with variant.placing_faults():
            for section in settings.keys() - set(_SECTIONS):
                raise ConfigError(section, "it has no meaning for a run with an [environment]")
            for section in _SECTIONS[:4]:
                if section not in settings:
                    raise ConfigError(section, f"run {variant.name!r} needs this table")
            self.training = call(AgentTraining, table(settings["training"], "training"), "training")
            kinds = kinds_of(Environment) | {"Gymnasium": _gymnasium}
            self.environment = build(settings["environment"], kinds, "environment")
            self.method, self.kind = parts.method_from(settings["method"])
            self.optimizer = _optimizer_from(settings.get("optimizer", "ObGD"))
            self._build_agent(settings.get("agent", {}), table(settings["network"], "network"))

    def _build_agent(self, written: Json, network: dict[str, Json]) -> None:
        written = {"kind": written} if isinstance(written, str) else table(written, "agent")
        kinds = {"ActorCritic": ActorCritic, "QLambda": QLambda}
        maker, given = with_kind({"kind": "ActorCritic"} | written, kinds, "agent")
        with at("environment"):
            shapes, actions, is_continuous = self._spaces()
        own = inspect.signature(maker).parameters
        usual = {
            name: each.default
            for name, each in {**inspect.signature(Agent).parameters, **own}.items()
            if each.kind == each.KEYWORD_ONLY and name != "backend"
        }
        check_keys(given, usual, "agent")
        hints = typing.get_type_hints(Options) | typing.get_type_hints(maker.__init__)  # type: ignore[misc]
        found = {"continuous": bool(is_continuous)} if "continuous" in own else {}
        options: dict[str, Json] = usual | _USUAL | found | given
        self._options = {"kind": maker.__name__} | options
        for name, value in given.items():
            if name == "epsilon" and isinstance(value, dict):
                options[name] = schedule_from(name, value, f"agent.{name}", (0, 1, "[]"))
            else:
                validated(value, hints[name], f"agent.{name}")
        sizes = {options["previous_action"]: actions, options["previous_reward"]: 1}
        if "policy" in own:
            heads = {options["policy"]: actions * (1 + options["continuous"]), options["value"]: 1}
        else:
            last = next(reversed(table(network.get("layers"), "network.layers")), None)
            heads = {options["value"] or last: actions}
        self.net = _network_from(network, shapes, sizes, heads)
        with at("agent"):
            self.agent: Agent = maker(
                self.net, self.method, self.optimizer, **options, backend=self.backend
            )

    def _spaces(self) -> tuple[Any, int, bool | None]:
        """The sizes of an observation, the actions, and whether those are continuous."""
        world = self.environment
        if isinstance(world, Environment):
            seen = jax.eval_shape(world.reset, jax.random.key(0))[1]
            return _sizes(seen), world.actions, world.is_continuous
        if not hasattr(world, "action_space"):
            raise ValueError(f"expected an rtlr.Environment or one of Gymnasium, got {world!r}")
        space, is_continuous = world.action_space, not hasattr(world.action_space, "n")
        actions = math.prod(space.shape or ()) if is_continuous else int(space.n)
        return _sizes(getattr(world, "observation_space", None)), actions, is_continuous

    @property
    def code(self) -> list[object]:
        return [self.environment, self.method, self.optimizer, *self.net.layers.values()]

    def precision(self) -> AbstractContextManager[None]:
        return jax.enable_x64(self.training.dtype == "float64")

    def resolved(self) -> dict[str, Json]:
        settings = self.variant.settings
        world = settings["environment"]
        return {
            "environment": {"kind": world} if isinstance(world, str) else world,
            "agent": self._options,
            "network": description_of(self.net) | {"written": settings["network"]["connections"]},
            "method": as_settings(self.method),
            "optimizer": settings.get("optimizer", "ObGD"),
            "training": as_settings(vars(self.training)),
        }


def _sizes(seen: Any) -> Any:
    """The arguments of an `Input` for an array or a space, or a dict of those under "parts"."""
    if hasattr(seen, "items"):
        return {"parts": {name: _sizes(part) for name, part in seen.items()}}
    if hasattr(seen, "n") and not seen.shape:
        return {"size": int(seen.n), "class_ids": True}
    shape = getattr(seen, "shape", None)
    return {} if shape is None else {"size": shape if len(shape) > 1 else math.prod(shape)}


def _network_from(
    settings: dict[str, Json], seen: Json, previous: dict[str, int], heads: dict[str, int]
) -> Network:
    check_keys(settings, parts.NETWORK_KEYS[:3], "network")
    specs, sizes = parts.layer_specs(settings), previous | heads
    for name, (maker, arguments) in specs.items():
        if name in sizes and "size" in inspect.signature(maker).parameters:
            arguments.setdefault("size", sizes[name])
        elif maker is Input:
            usual = seen["parts"].get(name, {}) if "parts" in seen else seen
            arguments |= usual | arguments
    return parts.built_network(settings, specs, settings.get("outputs", list(heads)))


def _optimizer_from(spec: Json) -> Any:
    kind = spec.get("kind") if isinstance(spec, dict) else spec
    is_bounded = simplified(kind) == "obgd"
    return build(spec, {"ObGD": ObGD}, "optimizer") if is_bounded else optimizer_from(spec)
