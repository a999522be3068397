"""A convolution together with passes of the norms around it, as one op.

A prologue is a pass that makes an operand, a part at a time, so that the operand is never stored.
A tally is a pass that sums over the result while that is in cache. The op is bound only in programs
that are about to be compiled, so it needs no derivative.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from jax_mkl.core.backend import Backend
from jax_mkl.core.custom_call import CustomCall, Shaped
from jax_mkl.core.primitive import Op
from jax_mkl.core.routing import Declined, Route, Run
from jax_mkl.ops.conv import primitives
from jax_mkl.ops.norm import channel_passes as passes

# Exported programs store positions in these tables.
LAYERS = (primitives.forward, primitives.input_grad, primitives.filter_grad)
_PASSES = (None, passes.moments, passes.affine, passes.grad_sums, passes.input_grad)
# Ends the name of a kernel that leaves the passes to run before and after it, and so gains nothing.
SEPARATE = "with separate passes"


@dataclass(frozen=True, repr=False)
class Stage:
    """One of the ops that are fused, and how many operands it takes."""

    op: Op
    arity: int
    params: tuple[tuple[str, Any], ...]

    @staticmethod
    def of(op: Op, arity: int, /, **params: Any) -> "Stage":
        return Stage(op, arity, tuple(sorted(params.items())))

    def __repr__(self) -> str:
        return f"{self.op.name}/{self.arity}{dict(self.params)}"

    def __getitem__(self, name: str) -> Any:
        return dict(self.params).get(name)

    def results(self, *operands: Shaped) -> Sequence[Shaped]:
        return self.op.results(*operands, **dict(self.params))

    def formula(self, *operands: Any) -> Sequence[Any]:
        return self.op.formula(*operands, **dict(self.params))

    def bind(self, *operands: Any, backend: Backend) -> Sequence[Any]:
        return self.op(*operands, backend=backend, **dict(self.params))


# (stage, *operands) -> results
_Apply = Callable[..., Sequence[Any]]


@dataclass(frozen=True)
class Stages:
    """A prologue's operands stand in place of the one that it makes, and a tally's come last.

    The results are the layer's and then the tally's two sums. A third result of the tally takes
    the place of the layer's.
    """

    layer: Stage
    source: Stage | None = None
    factor: Stage | None = None
    tally: Stage | None = None

    @property
    def factor_index(self) -> int:
        """Where the operands of the factor start."""
        return self.source.arity if self.source else 1

    def chain(self, apply: _Apply, *operands: Any) -> list[Any]:
        rest = list(operands)
        made: list[Any] = []
        for prologue in (self.source, self.factor):
            count = prologue.arity if prologue else 1
            made += apply(prologue, *rest[:count]) if prologue else rest[:1]
            del rest[:count]
        terms = self.layer.arity - 2
        results = list(apply(self.layer, *made, *rest[:terms]))
        if not self.tally:
            return results
        first, second, *replaced = apply(self.tally, *results, *rest[terms:])
        return [*(replaced or results), first, second]

    def describe(self) -> Iterator[str]:
        """What is done besides the layer's own op."""
        for prologue in filter(None, (self.source, self.factor)):
            what = "norm" if prologue.op is passes.affine else "norm's gradient"
            activation = prologue["activation"]
            yield f"{what} and {activation} on load" if activation else f"{what} on load"
        if self.tally:
            yield "norm's statistics" if self.tally.op is passes.moments else "norm's gradient sums"


def _results(*operands: Shaped, stages: Stages) -> list[Shaped]:
    return stages.chain(Stage.results, *operands)


def _formula(*operands: Any, stages: Stages) -> list[Any]:
    return stages.chain(Stage.formula, *operands)


def _split(_: Op, __: int, ___: Shaped, *, stages: Stages, backend: Backend) -> Run:
    """Each op knows how to keep the batch split. XLA merges a prologue that two layers repeat."""
    return partial(stages.chain, partial(Stage.bind, backend=backend))


def _batch_axes(*operands: Shaped, stages: Stages) -> list[int]:
    leading = len(stages.layer["geometry"].leading(operands[0].shape))
    is_gradient = stages.layer.op is primitives.filter_grad
    results = _results(*operands, stages=stages)
    # An array has the rank of the source, or is a norm's problems and then its channels.
    counts = [min(len(array.shape) - 1, leading) for array in (*operands, *results)]
    if is_gradient:
        counts[len(operands) :] = [0] * len(results)
    else:
        counts[stages.factor_index] = 0  # The weights.
    return counts


def _route(*operands: Shaped, stages: Stages) -> Route | Declined:
    routes: list[Route | Declined] = []

    def note(stage: Stage, *own: Shaped) -> Sequence[Shaped]:
        routes.append(stage.op.route(*own, **dict(stage.params)))
        return stage.results(*own)

    results = stages.chain(note, *operands)
    roles = [role for role in ("source", "factor", "layer", "tally") if getattr(stages, role)]
    attributes: dict[str, Any] = dict.fromkeys(("source", "factor", "tally"), (0, 0))
    objection = None
    for role, route in zip(roles, routes, strict=True):
        if isinstance(route, Declined):
            return route
        assert isinstance(route.run, CustomCall)
        stage, own = getattr(stages, role), route.run.attributes
        objection = objection or route.objection
        if role == "layer":
            attributes |= {**own, "direction": LAYERS.index(stage.op)}
        else:
            attributes |= {f"{role}_{name}": value for name, value in own.items()}
            attributes[role] = _PASSES.index(stage.op), stage.arity - (role == "tally")
    if stages.tally:
        attributes["tally_overwrites"] = bool(stages.tally["keeps_g"])
    call = CustomCall("jax_mkl_fused_conv", results, attributes)
    return Route(call, call.kernel(*operands), objection)


fused_conv = Op(
    name="fused_conv",
    results=_results,
    formula=_formula,
    route=_route,
    batch_axes=_batch_axes,
    split=_split,
)
