"""Concatenations that our ops read."""

from dataclasses import replace

from jax import lax

from jax_mkl.core.custom_call import nominal_shape
from jax_mkl.core.primitive import OPS
from jax_mkl.ops.conv import primitives
from jax_mkl.ops.layout.concatenate import concatenate
from jax_mkl.ops.norm import channel_passes as passes
from jax_mkl.rewrite.fusion.applications import Application, application_of, applications
from jax_mkl.rewrite.fusion.program import Program
from jax_mkl.rewrite.graph import Value

Moments = tuple[Value, ...]
_FEWEST_ROWS = 128


def share_moments(program: Program) -> None:
    """The statistics of concatenated channels are those of the parts, side by side.

    Where each layer normalises all that came before it, as in a DenseNet, a channel is then read
    once for its statistics, and not once for every later layer.
    """
    known: dict[tuple[Value, passes.Channels], Moments] = {}
    for node, moments in applications(program, passes.moments):
        (x,), channels = moments.operands, moments.params["channels"]
        joint = x.producer
        axis = len(x.shape) - 1 - channels.after
        if joint and joint.name == "concatenate" and joint.params["dimension"] == axis:
            parts = joint.inputs
            fresh = {
                part: _of_part(moments, part) for part in parts if (part, channels) not in known
            }
            gains = len(fresh) < len(parts) or any(map(_is_from_layer, parts))
            if gains and all(application.route() for application in fresh.values()):
                for part, application in fresh.items():
                    application.install(program, node)
                    known[part, channels] = application.results
                shared = (known[part, channels] for part in parts)
                for whole, *pieces in zip(moments.results, *shared, strict=True):
                    last = {"dimension": len(whole.shape) - 1}
                    program.define(node, lax.concatenate_p, last, pieces, [whole])
        known[x, channels] = moments.results


def take_copies(program: Program) -> None:
    """What a custom call reads must be stored, so XLA has no fusion to lose."""
    for node in program.named("concatenate"):
        readers = (application_of(user, *OPS.values()) for user in node.output.users)
        reader = next((found for found in readers if found and found.route()), None)
        axis = int(node.params["dimension"])
        # Threads share out the axes in front. A norm's statistics have none, or too few.
        shape = nominal_shape(node.output.aval)
        if reader and axis > 0 and (len(shape) > 2 or shape[0] >= _FEWEST_ROWS):
            parts = tuple(node.inputs)
            copy = Application(concatenate, parts, (node.output,), reader.backend, {"axis": axis})
            if copy.route():
                copy.install(program, node)


def _of_part(moments: Application, part: Value) -> Application:
    shape = moments.params["channels"].statistic(part.aval).shape
    results = tuple(Value(whole.aval.update(shape=shape)) for whole in moments.results)
    return replace(moments, operands=(part,), results=results)


def _is_from_layer(part: Value) -> bool:
    return bool(application_of(part.producer, primitives.forward, primitives.input_grad))
