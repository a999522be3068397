"""The label by which ``freeze`` says that an operand of a product is the same at each call.

Such weights cost nothing to scale or to pack, so their layer is worth a kernel at any size.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from jax.extend import source_info_util

from jax_mkl.core.compat import hooks

_LABELS = ("frozen=0", "frozen=1")
# On arithmetic with no such operand, which must not be folded into frozen weights.
_VARYING = "varying="


def labelled(eqn: Any, operand: int) -> Any:
    return _with_label(eqn, _LABELS[operand])


def on_the_right(eqn: Any) -> AbstractContextManager[Any]:
    """For tracing this product again with its weights as the second operand."""
    if operand_of(eqn) is None:
        return nullcontext()
    return hooks.named_as(hooks.with_label(source_info_util.current_name_stack(), _LABELS[1]))


def labelled_as_varying(eqn: Any) -> Any:
    return _with_label(eqn, _VARYING)


def varies(eqn: Any) -> bool:
    return _VARYING in hooks.labels(eqn.source_info.name_stack)


def _with_label(eqn: Any, label: str) -> Any:
    name_stack = hooks.with_label(eqn.source_info.name_stack, label)
    return eqn.replace(source_info=eqn.source_info.replace(name_stack=name_stack))


def operand_of(eqn: Any) -> int | None:
    found = hooks.labels(eqn.source_info.name_stack)
    return next((_LABELS.index(label) for label in found if label in _LABELS), None)
