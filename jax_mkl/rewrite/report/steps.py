"""The steps of a compiled program, read from its text."""

import re
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jax_mkl.rewrite.report import marks

_COMPUTATION = re.compile(r"(?:ENTRY )?%?([\w.-]+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?([\w.-]+) = (.*?) ([a-z][\w-]*)\(")
_ARRAY = re.compile(r"(pred|bf16|[fsuc]\d+)\[([\d,]*)\]")
_DTYPES = {"pred": "bool", "bf": "bfloat", "f": "float", "s": "int", "u": "uint", "c": "complex"}
# A step that holds one of these is that op's, whatever else XLA has fused into it.
_HEAVY = frozenset({"convolution", "custom-call", "dot", "fft", "gather", "scatter", "sort"})
_OUR_TARGET = re.compile(r'custom_call_target="jax_mkl_(\w+)"')


@dataclass(frozen=True)
class Step:
    name: str
    where: str
    output: jax.ShapeDtypeStruct | None
    mark: int | None  # Of the op that it is the work of, if it is the work of one.
    target: str | None  # If it calls a kernel of ours.


def steps_in(text: str) -> dict[str, Step]:
    """By the names that the profiler gives them."""
    steps: dict[str, Step] = {}
    marks_by_computation: dict[str, int] = {}
    computation = ""
    # A computation is printed before those that call it.
    for line in text.splitlines():
        if heading := _COMPUTATION.match(line):
            computation = heading[1]
        elif instruction := _INSTRUCTION.match(line):
            name, result, opcode = instruction.groups()
            scopes = _found(r'op_name="((?:[^"\\]|\\.)*)"', line) or ""
            mark = marks.mark_in(scopes) if opcode in _HEAVY else None
            if opcode == "fusion":
                mark = marks_by_computation.get(_found(r"calls=%?([\w.-]+)", line) or "")
            if mark is not None:
                marks_by_computation.setdefault(computation, mark)
            where = marks.without_marks(scopes).partition("/")[2]  # The first is our own `jit`.
            steps[name] = Step(name, where, _first_array(result), mark, _found(_OUR_TARGET, line))
    return steps


def _found(pattern: str | re.Pattern[str], line: str) -> str | None:
    return match[1] if (match := re.search(pattern, line)) else None


def _first_array(result: str) -> jax.ShapeDtypeStruct | None:
    if (array := _ARRAY.search(result)) is None:
        return None
    family = array[1].rstrip("0123456789")
    shape = tuple(map(int, filter(None, array[2].split(","))))
    return jax.ShapeDtypeStruct(shape, jnp.dtype(array[1].replace(family, _DTYPES[family])))
