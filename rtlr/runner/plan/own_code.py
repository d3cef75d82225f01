"""Hashes the user's own code, so that results are not reused once it has changed.

A digest covers a class or function as it is loaded, every value that it refers to, and the source
of the user's modules that it lies in or imports. rtlr and installed libraries count by name only.

Hashing source files alone would not do. A notebook has no file, most of a script has nothing to do
with a run, and neither shows a value that was computed when it ran. Pickles differ between
processes, and hold only the name of what can be imported.

Folders store these digests. If the text that is hashed changes, their runs cannot be resumed.
"""

import ast
import dataclasses
import dis
import hashlib
import importlib.util
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType

import jax
import numpy as np

from rtlr._util.settings import Json
from rtlr.runner.plan.agent_plan import AgentPlan
from rtlr.runner.plan.plan import Plan

_LIBRARIES = [
    Path(folder).resolve()
    for folder in (
        str(Path(__file__).parents[2]),
        sysconfig.get_path("stdlib"),
        site.getusersitepackages(),
        *site.getsitepackages(),
    )
]
_PLAIN = (str, bytes, int, float, complex, range, slice, Path, np.dtype, type(None), type(...))
_WRAPPED = ("__wrapped__", "fun", "jvp", "jvps", "fwd", "bwd")
"""Where a library's decorator keeps the user's functions: those of `jit` and custom derivatives."""


def own_code(plans: Sequence[Plan | AgentPlan]) -> dict[str, str]:
    """A digest for each of the runs' own classes and functions, by its name."""
    named: dict[str, object] = {}
    for plan in plans:
        named |= {type(part).__qualname__: type(part) for part in _with_settings(plan.code)}
        named |= _imported(plan.variant.settings)
    return {
        name: hashlib.sha256("\n".join(_Describer().of(code)).encode()).hexdigest()
        for name, code in named.items()
        if _is_own(getattr(code, "__module__", None))
    }


def _with_settings(parts: list[object]) -> Iterator[object]:
    """Yields each part and its settings, such as an inner method or an activation."""
    for part in parts:
        yield part
        if dataclasses.is_dataclass(part) and not isinstance(part, type):
            yield from _with_settings(
                [getattr(part, f.name, None) for f in dataclasses.fields(part)]
            )


def _imported(settings: Json) -> Iterator[tuple[str, object]]:
    """Yields the objects that the config names as "module:name"."""
    for text in jax.tree.leaves(settings):
        module, _, name = str(text).partition(":")
        if name and module in sys.modules and hasattr(sys.modules[module], name):
            yield text, getattr(sys.modules[module], name)


def _file_of(module: str | None) -> Path | None:
    file = getattr(sys.modules.get(module or ""), "__file__", None)
    return Path(file).resolve() if file else None


def _is_installed(file: Path) -> bool:
    return any(map(file.is_relative_to, _LIBRARIES))


def _is_own(module: str | None) -> bool:
    if file := _file_of(module):
        return module == "__main__" or not _is_installed(file)
    return str(module).partition(".")[0] not in sys.stdlib_module_names


class _Describer:
    """Describes a value and all that it refers to, as text that is the same in every process."""

    def __init__(self) -> None:
        self._seen: dict[int, object] = {}
        self._sources: set[Path] = set()

    def of(self, value: object) -> Iterator[str]:
        if isinstance(value, _PLAIN):
            yield repr(value)
        elif isinstance(value, set | frozenset):
            yield from sorted("".join(_Describer().of(item)) for item in value)
        elif isinstance(value, tuple):
            yield f"{len(value)} items"
            for item in value:
                yield from self.of(item)
        elif id(value) not in self._seen:
            self._seen[id(value)] = value
            yield from self._of_object(value)

    def _of_object(self, value: object) -> Iterator[str]:
        if isinstance(value, ModuleType):
            yield value.__name__
            yield from self._of_source(value.__name__)
        elif isinstance(value, type | FunctionType):
            yield value.__qualname__
            if _is_own(value.__module__):
                yield from self._of_source(value.__module__)
            yield from self.of(_of_class(value) if isinstance(value, type) else _of_function(value))
        elif isinstance(value, jax.Array) and jax.dtypes.issubdtype(
            value.dtype, jax.dtypes.prng_key
        ):
            yield from self.of(jax.random.key_data(value))
        elif hasattr(value, "__array__"):
            array = np.asarray(value)
            data = repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
            yield f"{array.shape} {hashlib.sha256(data).hexdigest()}"
        else:
            yield from self.of((type(value), _of_instance(value)))

    def _of_source(self, module: str) -> Iterator[str]:
        """Yields the syntax trees of a module and its imports, as they are on disk now."""
        with suppress(ImportError, ValueError, OSError, SyntaxError):  # Then it has no source.
            spec = None if module == "__main__" else _spec_of(module)
            if not spec or not spec.has_location or not spec.origin:
                return
            file = Path(spec.origin).resolve()
            if file in self._sources or _is_installed(file):
                return
            self._sources.add(file)
            yield ast.dump(tree := ast.parse(file.read_bytes()))
            for imported in _imports(tree, spec.parent):
                yield from self._of_source(imported)


def _spec_of(module: str) -> ModuleSpec | None:
    """Finds a module without importing its packages, as `find_spec` alone would."""
    package = module.rpartition(".")[0]
    if not package:
        return importlib.util.find_spec(module)
    folders = getattr(_spec_of(package), "submodule_search_locations", None)
    return PathFinder.find_spec(module, list(folders)) if folders else None


def _imports(tree: ast.AST, package: str | None) -> Iterator[str]:
    """Yields the full name of everything imported that may be a module."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield (
                base := importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            )
            yield from (f"{base}.{alias.name}" for alias in node.names)


def _of_class(cls: type) -> tuple[object, ...]:
    if not _is_own(cls.__module__):
        return ()
    # Python adds data of its own to a class as it is used, under names like `__slotnames__`.
    members = [(k, v) for k, v in vars(cls).items() if callable(v) or not k.startswith("__")]
    return *cls.__bases__, *members


def _of_function(function: FunctionType) -> tuple[object, ...]:
    cells = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # An empty one.
            cells.append(cell.cell_contents)
    if not _is_own(function.__module__):
        return tuple(filter(callable, cells))
    found = function.__globals__
    used = [(name, found[name]) for name in _globals_in(function.__code__) if name in found]
    if function.__module__ != "__main__" and _file_of(function.__module__):
        # The source says how a module's containers start. Later they may be caches or logs.
        used = [(name, value) for name, value in used if not isinstance(value, list | dict | set)]
    return function.__code__, function.__defaults__, function.__kwdefaults__, *cells, *used


def _globals_in(code: CodeType) -> Iterator[str]:
    """Yields the globals that the code reads. `co_names` would include attributes too."""
    loads = ("LOAD_GLOBAL", "LOAD_NAME")
    yield from (step.argval for step in dis.get_instructions(code) if step.opname in loads)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals_in(constant)


def _of_instance(value: object) -> tuple[object, ...]:
    if isinstance(value, CodeType):
        return value.co_code, value.co_consts, value.co_names
    if isinstance(value, Mapping | list):
        return tuple(value.items() if isinstance(value, Mapping) else value)
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, property | cached_property):
        return (value.fget if isinstance(value, property) else value.func,)
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if dataclasses.is_dataclass(value):
        return tuple(getattr(value, field.name, None) for field in dataclasses.fields(value))
    if _is_own(type(value).__module__):
        return (getattr(value, "__dict__", None),)
    return getattr(value, "__name__", None), *(getattr(value, name, None) for name in _WRAPPED)
