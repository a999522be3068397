"""``jax.export`` for programs that hold our custom calls."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jax_mkl.core import native


def export(
    function: Callable[..., Any],
    *,
    platforms: Sequence[str] | None = None,
    disabled_checks: Sequence[jax.export.DisabledSafetyCheck] = (),
) -> Callable[..., jax.export.Exported]:
    """``jax.export.export``, with ``jax_mkl``'s custom calls allowed. ``function`` may be jitted.

    The program runs in any process that has imported this or a later ``jax_mkl``, on x86-64 or
    Arm. For one that runs without ``jax_mkl``, export under ``backend("xla")``.

    Example:
        >>> import jax, jax.numpy as jnp, jax_mkl
        >>> images = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 8, 8, 16"), "float32")
        >>> stored = jax_mkl.export(lambda x: jax_mkl.max_pool(x, 2, 2))(images).serialize()
        >>> jax.export.deserialize(stored).call(jnp.ones((5, 8, 8, 16))).shape
        (5, 4, 4, 16)
    """
    if not callable(function):
        raise TypeError(f"export: function must be callable, got {function!r}")
    targets = native.extension.targets() if native.extension else ()
    return jax.export.export(
        function if isinstance(function, jax.stages.Wrapped) else jax.jit(function),
        platforms=platforms,
        disabled_checks=[
            *disabled_checks,
            *map(jax.export.DisabledSafetyCheck.custom_call, targets),
        ],
    )
