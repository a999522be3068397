"""``freeze``: its arguments, and the first program."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_mkl.core import arguments
from jax_mkl.rewrite.accelerate import original
from jax_mkl.serving.frozen import Frozen
from jax_mkl.serving.int8.calibration import check_calibration
from jax_mkl.serving.int8.keeping import parse_keep_float
from jax_mkl.serving.int8.layers import Int8Layers
from jax_mkl.serving.int8.workflow import quantised
from jax_mkl.serving.layers import FloatLayers
from jax_mkl.serving.model import Model
from jax_mkl.serving.signature import split_call

_SYMBOLIC_ADVICE = (
    "freeze traced the model with symbolic sizes. It must then write x.shape[0] for len(x), and a "
    "size that slices a table needs a bound, as in "
    'jax.export.symbolic_shape("batch, length", constraints=["length <= 512"]).'
)


def freeze(
    fn: Callable[..., Any],
    *example_args: Any,
    dtype: DTypeLike | None = None,
    calibration: Iterable[Sequence[Any]] | None = None,
    winograd: bool = True,
    keep_float: Iterable[int | str] | int | str | None = None,
) -> Frozen:
    """Prepare a model for inference: fold its norms, pack its weights, and run it on our kernels.

    All that does not depend on the arguments is computed once. Later changes to the weights do not
    reach the result.

    Args:
        fn: A module, or a function that closes over its weights.
        *example_args: Arguments of a typical call. A ``jax.ShapeDtypeStruct`` can stand for an
            array. A call with other shapes compiles again, and shares the weights.
        dtype: ``bfloat16`` or ``int8``, for the convolutions and dense layers. Arguments and
            results keep their own dtypes. A layer that int8 would make slower stays in floating
            point, and ``explain()`` says so.
        calibration: For ``int8``, tuples of arguments from which to take the activations' scales.
            They are read once. Without them, scales are found at each call, for each example alone.
        winograd: Allows Winograd's F(4x4, 3x3), which is faster and has a larger rounding error.
        keep_float: For ``int8``, layers that stay in floating point. Each entry is a layer's number
            in ``explain()``, which may count from the end, or a pattern such as ``"block*/conv1"``
            for some of the scopes in its ``where``. ``explain()`` also gives each layer's error.

    Example:
        >>> import jax, jax.numpy as jnp, jax_mkl
        >>> w, x = jnp.ones((64, 32)), jnp.ones((1, 64))
        >>> frozen = jax_mkl.freeze(lambda x: jax.nn.relu(x @ w), x)
        >>> frozen(jnp.ones((5, 64))).shape
        (5, 32)
        >>> wide = jnp.ones((64, 512))
        >>> quantised = jax_mkl.freeze(lambda x: x @ wide, x, dtype=jnp.int8, calibration=[(x,)])
        >>> round(quantised(x)[0, 0].item())
        64
    """
    if not callable(fn):
        raise TypeError(f"freeze: fn must be callable, got {fn!r}")
    winograd = arguments.flag("freeze", "winograd", winograd)
    narrow = _parse_dtype(dtype)
    kept = parse_keep_float(keep_float)
    for name, is_given in ("calibration", calibration is not None), ("keep_float", bool(kept)):
        if is_given and narrow != np.int8:
            raise ValueError(f"freeze: {name} needs dtype=int8, got dtype={dtype!r}")
    check_calibration(calibration)
    example, arrays = split_call(example_args, {})
    try:
        model = Model(original(fn)[0], example, winograd)
    except Exception as error:
        if any(jax.export.is_symbolic_dim(size) for aval in example.avals for size in aval.shape):
            error.add_note(_SYMBOLIC_ADVICE)
        raise
    layers: Callable[[], FloatLayers] = partial(FloatLayers, narrow)
    if narrow == np.int8:
        with jax.core.eval_context():
            layers = partial(Int8Layers, quantised(model, example, arrays, calibration, kept))
    frozen = Frozen(lambda signature: model.prepared(signature, layers()), example)
    frozen._program(example)
    return frozen


def _parse_dtype(dtype: Any) -> np.dtype | None:
    try:
        parsed = None if dtype is None else jnp.dtype(dtype)
    except TypeError:
        parsed = np.dtype(object)
    if parsed is not None and parsed not in (jnp.bfloat16, np.int8):
        raise ValueError(f"freeze: dtype must be None, bfloat16 or int8, got {dtype!r}")
    return parsed
