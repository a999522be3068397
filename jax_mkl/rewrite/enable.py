"""``enable``: every stock program in the process on our kernels."""

from jax_mkl.core import arguments
from jax_mkl.rewrite import installation


def enable(*, winograd: bool = False, fuse: bool = True) -> None:
    """Run every program's convolutions, pooling, norms, attention and dense layers on our kernels.

    Programs get the kernels and fusions of ``accelerate``, with their gradients, wherever they are
    defined. It applies on the CPU, in every thread, and to functions already jitted, which are
    compiled again. A program with nothing to replace compiles as before. If a rewrite fails, that
    program runs without our kernels and gives a warning. A later call's options replace these.

    Args:
        winograd: Gives ``conv``'s option of that name to every stock convolution. It is faster on
            3x3 layers, has a larger rounding error, and spreads a NaN further.
        fuse: If false, only convolutions, pooling and their gradients are replaced, one by one.

    Raises:
        RuntimeError: This version of JAX lacks even the hooks that single ops need.

    Example:
        >>> import jax, jax.numpy as jnp, jax_mkl
        >>> conv = jax.jit(lambda x, w: jax.lax.conv(x, w, (1, 1), "SAME"))
        >>> x, w = jnp.ones((8, 32, 28, 28)), jnp.ones((32, 32, 3, 3))
        >>> jax_mkl.enable()
        >>> "jax_mkl_conv" in conv.lower(x, w).as_text()
        True
        >>> jax_mkl.disable()
    """
    installation.enable(
        arguments.flag("enable", "winograd", winograd), arguments.flag("enable", "fuse", fuse)
    )


def disable() -> None:
    """Undo ``enable``, also for functions already jitted. A second call does nothing.

    Example:
        >>> import jax, jax.numpy as jnp, jax_mkl
        >>> conv = jax.jit(lambda x, w: jax.lax.conv(x, w, (1, 1), "SAME"))
        >>> x, w = jnp.ones((8, 32, 28, 28)), jnp.ones((32, 32, 3, 3))
        >>> jax_mkl.enable()
        >>> jax_mkl.disable()
        >>> "jax_mkl_conv" in conv.lower(x, w).as_text()
        False
    """
    installation.disable()
