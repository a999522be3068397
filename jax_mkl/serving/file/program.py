"""A frozen program as ``jax.export``'s bytes, and back."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import jax
from jax.interpreters import mlir
from jaxlib.mlir import ir, passmanager
from jaxlib.mlir.dialects import stablehlo

from jax_mkl.core import native
from jax_mkl.core.compat import exporting
from jax_mkl.core.export import export

# The latest that the oldest supported JAX reads. JAX itself writes one that is four weeks old.
_STABLEHLO_VERSION = "1.17.0"
_DIALECTS = ("builtin", "func", "sdy", "stablehlo")
_HOST_TRANSFERS = ("stablehlo.infeed", "stablehlo.outfeed", "stablehlo.recv", "stablehlo.send")


def serialised(function: Callable[..., Any], inputs: Sequence[jax.ShapeDtypeStruct]) -> bytes:
    """For one CPU, whatever devices this process has."""
    try:
        with jax.core.eval_context(), jax.set_mesh(None):
            exported = export(function, platforms=["cpu"])(*inputs)
    except (NotImplementedError, ValueError) as error:
        if "callback" not in str(error):
            raise
        raise ValueError(
            "save: the model calls back into Python, through jax.debug, pure_callback, io_callback "
            "or a check such as equinox.error_if, and a file holds no Python. Freeze it without."
        ) from error
    with _module_of(exported) as module:
        if op := _forbidden_op(module):
            raise ValueError(f"save: the model uses {op}, which load does not allow")
        # Locations hold this machine's paths, and are most of a program's size.
        passmanager.PassManager.parse("builtin.module(strip-debuginfo)").run(module.operation)
        exported = dataclasses.replace(exported, mlir_module_serialized=_oldest(module))
    try:
        return bytes(exported.serialize())
    except KeyError as error:
        raise TypeError(f"save: jax.export cannot store arrays of {error.args[0]}") from error


def _oldest(module: Any) -> bytes:
    with suppress(ValueError):  # It has a newer op, and so only a newer JAX will read it.
        return stablehlo.serialize_portable_artifact(
            ir.Module.parse(mlir.module_to_bytecode(module)), _STABLEHLO_VERSION, True
        )
    return stablehlo.serialize_portable_artifact(module, stablehlo.get_current_version(), True)


def deserialised(program: bytes) -> tuple[jax.export.Exported, str | None]:
    """Also gives an op of the program's that must not run, if it has one."""
    exported = jax.export.deserialize(bytearray(program))
    has_effects = exported.ordered_effects or exported.unordered_effects
    if exported.platforms != ("cpu",) or exported.nr_devices != 1 or has_effects:
        raise ValueError("it is not a pure function for one CPU")
    with _module_of(exported) as module:
        if "main" not in ir.SymbolTable(module.operation):
            raise ValueError("it has no main function")
        return exported, _forbidden_op(module)


@contextmanager
def _module_of(exported: jax.export.Exported) -> Iterator[Any]:
    with mlir.make_ir_context() as context, ir.Location.unknown():
        # Errors are raised too, and would otherwise be printed.
        handler = context.attach_diagnostic_handler(lambda _: True)
        try:
            # `exported.mlir_module` crashes JAX 0.10 on bytes that it cannot read.
            yield stablehlo.deserialize_portable_artifact(context, exported.mlir_module_serialized)
        finally:
            handler.detach()


def _forbidden_op(module: Any) -> str | None:
    ours = native.extension.targets() if native.extension else ()
    allowed = {*exporting.stable_targets(), *ours}
    waiting = [module.operation]
    while waiting:
        op = waiting.pop()
        if op.name == "stablehlo.custom_call":
            if (target := op.attributes["call_target_name"].value) not in allowed:
                return f"the custom call {target}"
        elif op.name in _HOST_TRANSFERS or op.name.partition(".")[0] not in _DIALECTS:
            return f"the op {op.name}"
        waiting += (inner.operation for part in op.regions for block in part for inner in block)
    return None
