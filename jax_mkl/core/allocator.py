"""The opt-in that stops each step from paying for fresh memory."""

import ctypes
import platform

# glibc's parameters of `mallopt`, with the values that keep memory.
_SETTINGS = (
    (-1, -1),  # M_TRIM_THRESHOLD: never shrink the heap.
    (-4, 0),  # M_MMAP_MAX: take even the largest blocks from the heap.
    (-8, 1),  # M_ARENA_MAX: new threads share the one heap that can hold such blocks.
)


def keep_freed_memory() -> bool:
    """Make ``malloc`` keep freed memory for reuse, in the whole process and for good.

    XLA allocates a step's temporaries anew at each call. By default glibc hands such large blocks
    back to the system, which must then clear them again, page by page. With this the process never
    shrinks, and can settle at several times the memory that one step needs. It is best called at
    the start of the program.

    Returns:
        Whether the settings were taken. Without glibc nothing changes, and this is False.

    Example:
        >>> import jax_mkl
        >>> jax_mkl.keep_freed_memory()  # doctest: +SKIP
        True
    """
    if platform.libc_ver()[0] != "glibc":
        return False
    mallopt = ctypes.CDLL(None).mallopt
    return all(mallopt(parameter, value) == 1 for parameter, value in _SETTINGS)
