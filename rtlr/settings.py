"""Settings as plain data: how objects are written down, found by name, and compared."""

import dataclasses
import inspect
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np


def simplified(name: object) -> str:
    """ "KF-RTRL", "kf_rtrl" and "KFRTRL" are one name."""
    return re.sub(r"[-_ ]", "", str(name)).lower()


def subclasses(base: type) -> list[type]:
    """All that can be built, the user's included, oldest first."""
    found: list[type] = []
    child: type
    for child in base.__subclasses__():
        if not inspect.isabstract(child) and not child.__name__.startswith("_"):
            found.append(child)
        found += subclasses(child)
    return found


def as_data(value: Any) -> Any:
    """JSON data: a dataclass is its `kind` and its fields, and code is only named."""
    if value is None or isinstance(value, str | bool | int | float):
        return value
    if isinstance(value, Mapping):
        return {str(key): as_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [as_data(item) for item in value]
    if hasattr(value, "__fspath__"):
        return str(value)
    if hasattr(value, "__array__"):
        return np.asarray(value).tolist()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = [field.name for field in dataclasses.fields(value) if field.init and field.repr]
        return {"kind": type(value).__name__} | {f: as_data(getattr(value, f)) for f in fields}
    return {"code": getattr(value, "__name__", type(value).__name__)}


def differences(stored: Any, given: Any, path: str = "") -> Iterator[str]:
    """Where two pieces of JSON data differ, in words."""
    if isinstance(stored, dict) and isinstance(given, dict):
        for key in {**stored, **given}:
            yield from differences(stored.get(key), given.get(key), f"{path}.{key}".lstrip("."))
    elif isinstance(stored, list) and isinstance(given, list) and len(stored) == len(given):
        for i, pair in enumerate(zip(stored, given, strict=True)):
            yield from differences(*pair, f"{path}[{i}]")  # type: ignore[call-arg]
    elif stored != given and (stored == stored or given == given):
        yield f"{path} is {stored!r:.80} there and {given!r:.80} here"
