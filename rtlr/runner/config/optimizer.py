"""The optimizer of a config. optax checks none of its settings, so their ranges are kept here."""

import inspect
import math
from collections.abc import Callable
from functools import partial, wraps

import jax
import numpy as np
import optax

from rtlr._util.checks import check_between
from rtlr._util.settings import Json, simplified
from rtlr.forecast.learners import Rates
from rtlr.optimizers.base import OptimizerSpec, SecondOrder
from rtlr.runner.config.build import (
    ConfigError,
    at,
    build,
    call,
    functions_of,
    kinds_of,
    table,
    with_kind,
)

Maker = Callable[..., object]
Range = tuple[float, float, str]

_OTHERS = {
    name: maker
    for module in (optax, optax.contrib)
    for name, maker in vars(module).items()
    if callable(maker)
}
"""All that optax offers, to tell a misspelling from what is no optimizer."""
_WRAPPERS = ("lookahead", "MultiSteps", "mechanize", "sam", "schedule_free", "apply_if_finite")
_OPTIMIZERS = {"adam": optax.adam, "nadam": optax.nadam, "nadamw": optax.nadamw} | {
    name: maker
    for name, maker in (functions_of(optax) | functions_of(optax.contrib)).items()
    if {"learning_rate", "max_learning_rate"} & set(inspect.signature(maker).parameters)
    and not name.startswith("scale_by")
    and name not in _WRAPPERS
}
_SCHEDULES = {n: f for n, f in functions_of(optax.schedules).items() if "inject" not in n}

_AVERAGING = ("b1", "b2", "b3", "beta", "beta3", "adam_b1", "adam_b2", "momentum", "decay", "rho")
_POSITIVE = ("clip", "clipping_threshold", "clip_threshold", "memory_size", "rank", "estim_lr0")
_SIGNED = ("f_min", "lower_bound", "ns_coeffs", "decay_offset", "key", "seed")
_ANY: Range = (-math.inf, math.inf, "()")
_NOT_NEGATIVE: Range = (0, math.inf, "[)")
_RANGES: dict[str, Range] = {
    **dict.fromkeys((*_AVERAGING, "betas"), (0, 1, "[)")),
    **dict.fromkeys((*_POSITIVE, "ns_steps", "update_proj_gap"), (0, math.inf, "()")),
    **dict.fromkeys(("learning_rate", "weight_decay", "eps", "eps_root"), _NOT_NEGATIVE),
}
_READ_AT_EACH_UPDATE = (*_AVERAGING, "eps", "eps_root", "weight_decay", "clip")
_WRONGLY_ANNOTATED = {
    (optax.novograd, "weight_decay"),
    (optax.optimistic_gradient_descent, "alpha"),
    (optax.optimistic_gradient_descent, "beta"),
    (optax.contrib.schedule_free_sgd, "learning_rate"),
    (optax.contrib.schedule_free_adamw, "learning_rate"),
}
_PLAIN = (
    *(optax.sgd, optax.adam, optax.adamw, optax.nadam, optax.nadamw, optax.adamax, optax.amsgrad),
    *(optax.radam, optax.adabelief, optax.adagrad, optax.rmsprop, optax.lion),
)
# Not b1 or b2: 1 - b2 would round differently in float32.
_RATES = ("learning_rate", "weight_decay", "clip", "momentum", "eps")
_UPDATES = np.union1d(np.arange(1000), np.geomspace(1000, 2e9, 5000)).astype(np.int32)
"""Those at which a schedule is checked."""


def rates_of(spec: Json) -> dict[str, float]:
    """The settings that may be traced: this optimizer only computes with them, and keeps none."""
    maker, settings = _maker(spec)
    if maker not in _PLAIN:
        return {}
    return {name: settings[name] for name in _RATES if type(settings.get(name)) in (int, float)}


def without_rates(spec: Json) -> Json:
    """What the optimizers have in common that share a compiled program."""
    return spec | dict.fromkeys(rates, "traced") if (rates := rates_of(spec)) else spec


def optimizer_from(spec: Json, rates: Rates | None = None) -> OptimizerSpec:
    """`rates` stand in for the written values of those names."""
    maker, settings = _maker(spec)
    if isinstance(maker, type) and issubclass(maker, SecondOrder):
        return call(maker, settings, "optimizer")
    before = []
    extras = {"clip": _clipping, "weight_decay": _coupled_decay}
    for name, extra in extras.items():
        if name in settings and name not in inspect.signature(maker).parameters:
            before.append(_made(extra, {name: settings.pop(name)}, rates))
    if maker in _OPTIMIZERS.values():
        optimizer = _made(maker, settings, rates, tuple(extras))
    else:
        optimizer = call(maker, settings, "optimizer", _users_argument, tuple(extras))
    return optax.chain(*before, optimizer) if before else optimizer


def _maker(spec: Json) -> tuple[Maker, dict[str, Json]]:
    kinds = _OPTIMIZERS | kinds_of(SecondOrder)
    kind = spec if isinstance(spec, str) else table(spec, "optimizer").get("kind")
    named = {n: maker for n, maker in _OTHERS.items() if simplified(n) == simplified(kind)}
    maker, settings = with_kind(spec, kinds | named | kinds, "optimizer")
    if maker is optax.rprop:
        raise ConfigError("optimizer.kind", "optax's rprop applies each step one update late")
    if maker in kinds.values() or maker not in _OTHERS.values():
        return maker, settings
    is_wrapper = maker in map(_OTHERS.get, _WRAPPERS)
    raise ConfigError(
        "optimizer.kind",
        f"expected an optimizer such as 'adam', got {kind!r}, which "
        f"{'needs another inside it' if is_wrapper else 'is not one by itself'}. To combine "
        'parts of optax, write a function that does, and name it as "module:function".',
    )


def _clipping(clip: float) -> optax.GradientTransformation:
    return optax.clip_by_global_norm(clip)


def _coupled_decay(weight_decay: optax.ScalarOrSchedule) -> optax.GradientTransformation:
    return optax.add_decayed_weights(weight_decay)


def _made(
    maker: Maker, settings: dict[str, Json], rates: Rates | None, also_known: tuple[str, ...] = ()
) -> optax.GradientTransformation:
    """With a schedule that the maker does not take itself, it is made anew for each update."""
    parameters = inspect.signature(maker).parameters
    injected = [
        name
        for name, value in settings.items()
        if _is_schedule(value)
        and name in parameters
        and not _takes_a_schedule(maker, parameters[name])
    ]
    for name in injected:
        if name not in _READ_AT_EACH_UPDATE or (name == "b1" and _is_schedule_free(maker)):
            raise ConfigError(f"optimizer.{name}", "expected one value for the run, got a schedule")
    convert, traced = (
        partial(_argument, maker),
        {n: v for n, v in (rates or {}).items() if n in settings},
    )
    if injected:
        maker = optax.inject_hyperparams(maker, static_args=set(parameters) - set(injected))
    with_rates = wraps(maker)(lambda **written: maker(**written | traced))
    return call(with_rates if traced else maker, settings, "optimizer", convert, also_known)


def _takes_a_schedule(maker: Maker, parameter: inspect.Parameter) -> bool:
    says_so = "Callable" in str(parameter.annotation)
    return says_so != ((maker, parameter.name) in _WRONGLY_ANNOTATED)


def _is_schedule(value: Json) -> bool:
    return isinstance(value, dict) and "kind" in value


def _is_schedule_free(maker: Maker) -> bool:
    return maker in (optax.contrib.schedule_free_sgd, optax.contrib.schedule_free_adamw)


def _range_of(maker: Maker, name: str) -> Range:
    is_optimistic = maker in (optax.optimistic_gradient_descent, optax.optimistic_adam_v2)
    if name in _SIGNED or (is_optimistic and name in ("alpha", "beta")):
        return _ANY
    if name == "b1" and _is_schedule_free(maker):
        return 0, 1, "(]"
    return _RANGES.get(name, _NOT_NEGATIVE)


def _argument(maker: Maker, name: str, value: Json, path: str) -> object:
    limits = _range_of(maker, name)
    if _is_schedule(value):
        return schedule_from(name, value, path, limits)
    for each in value if isinstance(value, list) and name != "learning_rate" else [value]:
        if type(each) in (int, float) or (name in _RANGES and each is not None):
            with at(path):
                check_between(name, each, *limits)
    return value


def _users_argument(name: str, value: Json, path: str) -> object:
    if name in ("learning_rate", "weight_decay"):
        return _argument(optax.sgd, name, value, path)
    return _schedule_argument(name, value, path)


def schedule_from(name: str, spec: Json, path: str, limits: Range) -> optax.Schedule:
    with jax.core.eval_context():  # An optimizer with traced rates is made inside a trace.
        schedule = build(spec, _SCHEDULES, path, _schedule_argument)
        with at(path):
            values = np.array(jax.jit(jax.vmap(schedule))(_UPDATES), float)
    rounding = 1e-6 * np.max(values[:1000], where=np.isfinite(values[:1000]), initial=0)
    values[(values < 0) & (values > -rounding)] = 0  # One that ends at 0 may just miss it.
    for update, value in zip(_UPDATES, values, strict=True):
        try:
            # One that grows overflows in the end, long after any run.
            if value != math.inf:
                check_between(name, float(value), *limits)
        except ValueError as error:
            problem = str(error).removeprefix(f"{name}: ")
            raise ConfigError(path, f"{problem} from its schedule at update {update}") from None
    return schedule


def _schedule_argument(name: str, value: Json, path: str) -> object:
    if _is_schedule(value):
        return build(value, _SCHEDULES, path, _schedule_argument)
    if name == "boundaries_and_scales":
        with at(path):
            return {int(step): scale for step, scale in table(value, path).items()}
    return value
