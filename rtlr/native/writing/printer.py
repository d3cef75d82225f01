"""Prints statements as the body of a C function, whose memory is the struct `m`."""

import textwrap
from collections.abc import Sequence

import numpy as np

from rtlr.native.reading.elementwise import TYPES
from rtlr.native.writing.blocks import in_blocks
from rtlr.native.writing.memory import Home, Memory
from rtlr.native.writing.nests import Nest, element_of, indented, literal
from rtlr.native.writing.statements import BreakUnless, Buffer, Loop, Statement, Store


def field_of(dtype: np.dtype) -> str:
    """The name of the struct's array for this dtype."""
    return f"{dtype.name}s"


def array_of(name: str, data: np.ndarray) -> list[str]:
    numbers = textwrap.wrap(", ".join(map(literal, data.ravel())), 96)
    return [f"static const {TYPES[data.dtype]} {name}[{data.size}] = {{", *indented(numbers), "};"]


class Printer:
    """`for_speed` uses vector types and OpenMP's pragmas. Without it the code is plain C99."""

    def __init__(self, memory: Memory, for_speed: bool) -> None:
        self._memory, self._for_speed = memory, for_speed
        self._constants: dict[Buffer, str] = {}
        self._variables: dict[Home, str] = {}

    def body(self, statements: list[Statement]) -> list[str]:
        lines = self._lines(statements)
        tables = [
            line
            for b, name in self._constants.items()
            for line in array_of(name, np.asarray(b.data))
        ]
        variables = [
            f"{TYPES[home.dtype]} {name}{f'[{home.size}]' if home.size > 1 else ' = 0'};"
            for home, name in self._variables.items()
        ]
        # A loop may carry a number that nothing reads, of which -Wall would complain.
        used = textwrap.wrap(" ".join(f"(void){name};" for name in self._variables.values()), 96)
        return [*tables, *variables, *lines, *used * (not self._for_speed)]

    def _element(self, buffer: Buffer, offset: int, terms: Sequence[str]) -> str:
        if buffer.data is not None:
            if not terms:
                return literal(buffer.data[offset])
            array = self._constants.setdefault(buffer, f"table{len(self._constants)}")
        elif (home := self._memory.homes[buffer]).offset is None:
            array = self._variables.setdefault(home, f"local{len(self._variables)}")
            if home.size == 1:
                return array
        else:
            array, offset = f"m->{field_of(home.dtype)}", offset + home.offset
        return f"{array}[{' + '.join([*[str(offset)] * bool(offset or not terms), *terms])}]"

    def _lines(self, statements: list[Statement]) -> list[str]:
        lines: list[str] = []
        for each in statements:
            if isinstance(each, Store):
                lines += self._store(each)
            elif isinstance(each, BreakUnless):
                lines.append(f"if (!{element_of(each.flag, self._element)}) break;")
            elif isinstance(each, Loop):
                lines += ["for (;;) {", *indented(self._lines(each.body)), "}"]
            else:
                which, last = element_of(each.which, self._element), len(each.branches) - 1
                for i, branch in enumerate(each.branches):
                    test = f"if ({which} <= {i}) " * (i < last)
                    lines += ["} else " * bool(i) + test + "{", *indented(self._lines(branch))]
                lines.append("}")
        return lines

    def _store(self, store: Store) -> list[str]:
        homes = self._memory.homes
        if store.is_copy and homes[store.target.buffer] is homes[store.value.buffer]:  # type: ignore[union-attr]
            return []
        nest = Nest(store, self._element)
        return (self._for_speed and in_blocks(nest)) or nest.lines(self._for_speed)
