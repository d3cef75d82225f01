"""Builds C into programs of their own, so that the sanitizers can watch them."""

import subprocess

import jax
import numpy as np

from rtlr.native.tracing import Traced

SANITIZERS = "-O1", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"
STRICT = "-std=c99", "-pedantic", "-Wall", "-Werror"
_MAIN = """
#include <stdio.h>
#include <stdlib.h>
int main(void) {
  memory *m = malloc(sizeof *m);
  if (!m || !fread(m, sizeof *m, 1, stdin)) return 1;
  step(m);
  fwrite(m, sizeof *m, 1, stdout);
  free(m);
  return 0;
}
"""


def run_c(folder, sources, flags, given):
    subprocess.run(["cc", *flags, *sources, "-o", "program", "-lm"], cwd=folder, check=True)
    options = {"ASAN_OPTIONS": "detect_leaks=0"}
    done = subprocess.run(folder / "program", input=given, stdout=subprocess.PIPE, env=options)
    assert done.returncode == 0
    return done.stdout


def in_c(function, arguments, folder, for_speed):
    """`function(*arguments)`, from memory that is full of NaN."""
    program = Traced.of(lambda _, given: ((), function(*given)), (), arguments, for_speed).program()
    lines = ["#include <stdint.h>", *program.struct("memory"), *program.function("memory"), _MAIN]
    (folder / "main.c").write_text("\n".join(lines))
    memory = np.full(program.bytes, 255, np.uint8)

    def at(slot, memory):
        return np.ndarray(slot.shape, slot.dtype, memory, program.offset_of(slot))

    for slot, value in zip(program.inputs, jax.tree.leaves(arguments), strict=True):
        at(slot, memory)[...] = value
    flags = ("-fopenmp-simd", "-Wno-psabi") if for_speed else STRICT
    memory = run_c(folder, ["main.c"], [*SANITIZERS, "-Werror=shadow", *flags], memory.tobytes())
    return [at(slot, memory) for slot in program.outputs]
