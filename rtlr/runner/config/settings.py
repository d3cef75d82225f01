"""A config as plain data: reading it, overriding it, and unfolding its runs and grids."""

import copy
import hashlib
import itertools
import json
import os
import tomllib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from rtlr._util.checks import check_count
from rtlr._util.settings import Json, as_data, simplified
from rtlr.runner.config.build import ConfigError, at, check_keys, table, validated

SECTIONS = (
    "data",
    "network",
    "method",
    "optimizer",
    "training",
    "mixture",
    "budget",
    "environment",
    "agent",
)
ASKING = ("data", "environment", "budget", "training.class_weights")
"""Settings that change the question and not the answer. A grid does not choose among them."""
_TOP_LEVEL = (*SECTIONS, "seeds", "ensemble", "runs", "grid", "execution")
FILE_KEYS = ("file", "test_file", "target_file")
_PATHS = (*(f"data.{key}" for key in FILE_KEYS), "training.start_from")
Source = str | os.PathLike[str] | Mapping[str, Json]


class Loaded(NamedTuple):
    """A config with its overrides. `beside` is where its modules lie, and `name` its folder's."""

    settings: dict[str, Json]
    seeds: list[int]
    beside: Path
    name: str


@dataclass(frozen=True)
class Variant:
    """One point of one run's grid.

    Attributes:
        swept: the grid's values at this point, by dotted key.
        overridden: the part of `settings` that the run's own table gave.
        began_in_format_2: whether it goes on in a folder of that format, and so scales and cuts
            its data as it did then.
    """

    name: str
    swept: dict[str, Json]
    settings: dict[str, Json]
    overridden: dict[str, Json]
    began_in_format_2: bool = False

    @property
    def label(self) -> str:
        last = [key.rpartition(".")[2] for key in self.swept]
        keys = last if len(set(last)) == len(last) else list(self.swept)
        values = ", ".join(
            f"{k}={shown(v)}" for k, v in zip(keys, self.swept.values(), strict=True)
        )
        return f"{self.name} ({values})" if values else self.name

    @contextmanager
    def placing_faults(self) -> Iterator[None]:
        """A fault in a setting is named by where in the config that was written."""
        try:
            yield
        except ConfigError as error:
            raise ConfigError(self._place_of(error.path), error.problem) from error

    def _place_of(self, path: str) -> str:
        if any(f"{path}.".startswith(f"{key}.") for key in self.swept):
            return f"grid: {path}"
        node: Json = self.overridden
        for key in path.partition("[")[0].split("."):
            if isinstance(node, dict) and key not in node and "kind" not in node:
                return path
            node = node.get(key) if isinstance(node, dict) else node
        return f"runs.{self.name}.{path}"


def shown(value: Json) -> Json:
    """A swept value as one cell of a table."""
    if isinstance(value, dict):
        return " ".join(str(v) if k == "kind" else f"{k}={shown(v)}" for k, v in value.items())
    return str(value) if isinstance(value, list) else value


def read_config(path: Path) -> dict[str, Json]:
    """A relative path is found beside the config."""
    with at(str(path)):
        config = as_data(tomllib.loads(path.read_text("utf-8-sig")))
    return with_paths(config, lambda given: str(path.parent / Path(given).expanduser()))


def with_paths(node: Json, change: Callable[[str], str], key: str = "") -> Json:
    """A copy of a config in which each file's path is changed, in its runs and grids too."""
    if isinstance(node, dict):
        return {name: with_paths(each, change, f"{key}.{name}") for name, each in node.items()}
    if isinstance(node, list):
        return [with_paths(each, change, key) for each in node]
    is_path = isinstance(node, str) and key.endswith(tuple(f".{each}" for each in _PATHS))
    return change(node) if is_path else node


def load(config: Source, overrides: Mapping[str, Json] | None) -> Loaded:
    if isinstance(config, Mapping):
        settings, beside = as_data(config), Path.cwd()
        name = hashlib.sha256(json.dumps([settings, as_data(overrides)]).encode()).hexdigest()[:12]
    else:
        path = Path(config)
        settings, beside, name = read_config(path), path.parent, path.stem
    settings = with_overrides(settings, as_data(overrides or {}))
    check_keys(settings, _TOP_LEVEL, "")
    return Loaded(settings, seeds_of(settings), beside, name)


def parse_override(text: str) -> tuple[str, Json]:
    """`dotted.key=value`, where a value that is not TOML is a string."""
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise ConfigError("--set", f"expected dotted.key=value, got {text!r}")
    try:
        return key.strip(), tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key.strip(), value.strip()


def with_overrides(config: dict[str, Json], overrides: Mapping[str, Json]) -> dict[str, Json]:
    """A key that is set is no longer swept."""
    config = copy.deepcopy(config)
    runs = table(config.get("runs", {}), "runs")
    for holder in (config, *runs.values()):
        if isinstance(holder, dict) and "grid" in holder:
            holder["grid"] = dict(_dotted(table(holder["grid"], "grid")))
    for key, value in overrides.items():
        parts = _parts(key)
        if "grid" in parts[:-1]:
            depth = parts.index("grid") + 1
            parts = [*parts[:depth], ".".join(parts[depth:])]
        if (
            parts[0] == "runs"
            and len(parts) > 2
            and parts[1] not in runs
            and "method" not in parts[2:3]
        ):
            check_keys({parts[1]: None}, runs, "runs")
        _set(config, parts, value)
        for name, holder in [(None, config), *runs.items()]:
            own = parts[2:] if parts[:2] == ["runs", name] else parts
            if isinstance(holder, dict) and isinstance(holder.get("grid"), dict):
                holder["grid"].pop(".".join(own), None)
    return config


def _parts(key: str) -> list[str]:
    try:
        node: Json = tomllib.loads(f"{key} = 0")
    except tomllib.TOMLDecodeError:
        return key.split(".")
    parts = []
    while isinstance(node, dict):
        ((part, node),) = node.items()
        parts.append(part)
    return parts


def _set(node: Json, parts: list[str], value: Json) -> None:
    for depth, part in enumerate(parts):
        key: Json = part
        if isinstance(node, list) and part.isdigit() and int(part) < len(node):
            key = int(part)
        elif not isinstance(node, dict):
            raise ConfigError(
                ".".join(parts[:depth]), f"expected a table to set {part!r} in, got {node!r}"
            )
        if depth == len(parts) - 1:
            node[key] = copy.deepcopy(value)
            return
        child = node[key] if isinstance(node, list) else node.get(key, {})
        node[key] = {"kind": child} if isinstance(child, str) else child
        node = node[key]


def _dotted(nested: dict[str, Json], prefix: str = "") -> Iterator[tuple[str, Json]]:
    for key, value in nested.items():
        if isinstance(value, dict):
            yield from _dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def merged(base: Json, change: Json, key: str = "") -> Json:
    """Tables merge, unless the change is of another kind or has other layers."""
    if isinstance(base, str) and isinstance(change, dict) and "kind" not in change:
        base = {"kind": base}
    if not isinstance(base, dict) or not isinstance(change, dict):
        return copy.deepcopy(change)
    for kind in ("kind", "task"):
        if kind in change and simplified(change[kind]) != simplified(base.get(kind, change[kind])):
            return copy.deepcopy(change)
    if key == "layers" and not change.keys() <= base.keys():
        return copy.deepcopy(change)
    return copy.deepcopy(base) | {k: merged(base.get(k), v, k) for k, v in change.items()}


def seeds_of(config: dict[str, Json]) -> list[int]:
    seeds = validated(config.get("seeds", 1), int | list[int], "seeds")
    with at(""):
        for seed in seeds if isinstance(seeds, list) else ():
            check_count("seeds", seed, minimum=0)
        check_count("seeds", len(seeds) if isinstance(seeds, list) else seeds)
    if isinstance(seeds, list) and len(set(seeds)) < len(seeds):
        raise ConfigError("seeds", f"expected different seeds, got {seeds}")
    if (len(seeds) if isinstance(seeds, list) else seeds) > 10_000:
        raise ConfigError("seeds", "expected at most 10,000 seeds. A single seed is written [n]")
    return seeds if isinstance(seeds, list) else list(range(seeds))


def variants_of(config: dict[str, Json]) -> list[Variant]:
    shared = {key: config[key] for key in SECTIONS if key in config}
    shared |= (
        {"ensemble": True} if validated(config.get("ensemble", False), bool, "ensemble") else {}
    )
    method = config.get("method", {})
    kind = method.get("kind", "run") if isinstance(method, dict) else method
    variants = []
    for name, run in (config.get("runs") or {str(kind).rpartition(":")[2].lower(): {}}).items():
        run = table(run, f"runs.{name}")
        check_keys(run, (*SECTIONS, "grid"), f"runs.{name}")
        own_grid = table(run.pop("grid", {}), f"runs.{name}.grid")
        # What a run sets for itself is not swept by the shared grid.
        fixed = dict(_dotted(run))
        grid = {
            k: v
            for k, v in table(config.get("grid", {}), "grid").items()
            if k not in fixed and run.get(_parts(k)[0]) is not False
        } | own_grid
        for key, values in grid.items():
            check_keys({_parts(key)[0]: None}, SECTIONS, "grid")
            if (
                not isinstance(values, list)
                or not values
                or any(values.count(v) > 1 for v in values)
            ):
                raise ConfigError(
                    f"grid.{key}", f"expected a list of different values, got {values!r}"
                )
        for point in itertools.product(*grid.values()):
            settings, swept = merged(shared, run), dict(zip(grid, point, strict=True))
            for key, value in swept.items():
                _set(settings, _parts(key), value)
            variants.append(Variant(name, swept, settings, run))
            if len(variants) > 10_000:
                raise ConfigError("grid", "expected at most 10,000 points in all")
    return variants
