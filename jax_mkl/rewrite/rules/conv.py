"""The rule for a stock convolution, which may be the gradient of another."""

from functools import partial
from typing import Any

import jax
import numpy as np
from jax import lax

from jax_mkl.core.backend import Backend
from jax_mkl.core.custom_call import Shaped
from jax_mkl.core.routing import Declined
from jax_mkl.ops.conv.general import recognize
from jax_mkl.rewrite.rules.replacement import Replacement, Step, replace_with


def conv_general_dilated(
    lhs: Shaped,
    rhs: Shaped,
    *,
    backend: Backend,
    differentiated: bool = False,
    lowering: bool = False,
    **params: Any,
) -> Replacement | Declined:
    if lhs.dtype == rhs.dtype == np.complex64:
        return _complex(lhs, rhs, backend, params)
    found = recognize(lhs, rhs, **params)
    if isinstance(found, Declined):
        return found
    step = Step(found.op, found.operands, found.params)
    return replace_with(partial(found, backend=backend), [step], backend)


def _complex(lhs: Any, rhs: Any, backend: Backend, params: Any) -> Replacement | Declined:
    """Three real convolutions, combined as XLA's CPU program has them, so that both round alike."""
    if (wanted := params["preferred_element_type"]) is not None and wanted != np.complex64:
        return Declined(f"there is no kernel from complex64 to {np.dtype(wanted)}")
    parts = (operand.update(dtype=np.dtype(np.float32)) for operand in (lhs, rhs))
    params = {**params, "preferred_element_type": None}
    real = conv_general_dilated(*parts, backend=backend, **params)
    if isinstance(real, Declined):
        return real

    def convolve(x: jax.Array, w: jax.Array) -> jax.Array:
        shared = real.function(x.real + x.imag, w.real)
        return lax.complex(
            shared - real.function(x.imag, w.real + w.imag),
            shared + real.function(x.real, w.imag - w.real),
        )

    return Replacement(convolve, real.op)
