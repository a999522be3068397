"""Which hooks are in JAX. ``enable`` puts them in, and so does an accelerated call."""

import threading
import warnings
from collections.abc import Iterable
from pathlib import Path

import jax

from jax_mkl.core import compat
from jax_mkl.core.compat import hooks
from jax_mkl.core.tuning import stopwatch
from jax_mkl.rewrite import differentiation, labels, lowering, options, safety, single_ops
from jax_mkl.rewrite.hook import Hook

_lock = threading.RLock()
_installed: list[Hook] = []
# The arguments of the `enable` that is in force.
_enabled: tuple[bool, bool] | None = None
# Whether the hooks for whole programs are in, or None if they have not been tried.
_sees_programs: bool | None = None


def enable(winograd: bool, fuse: bool) -> None:
    global _enabled
    with _lock:
        if _enabled == (winograd, fuse):
            return
        disable()
        if fuse and _hook_programs():
            options.process.enabled = options.Options(winograd)
        else:
            _hook_single_ops(winograd)
        _enabled = winograd, fuse
        jax.clear_caches()


def disable() -> None:
    global _enabled, _sees_programs
    with _lock:
        options.process.enabled, options.process.replaces_single_ops = None, False
        _enabled = _sees_programs = None
        if _installed:
            _remove_down_to(0)
            jax.clear_caches()


def prepare_for_accelerate() -> None:
    """Without ``enable`` the hooks rewrite nothing outside an accelerated call."""
    if _sees_programs is None:
        with _lock:
            if _sees_programs is None:
                _hook_programs()


def sees_programs() -> bool:
    """If not, no program is rewritten before it is differentiated, nor fused when it is lowered."""
    return bool(_sees_programs)


def _hook_programs() -> bool:
    global _sees_programs
    count = len(_installed)
    try:
        _hide_our_frames()
        _install([*labels.backend_hooks(), *differentiation.find_hooks(), *lowering.find_hooks()])
        stopwatch.apart(_self_test)
    except BaseException as error:
        _remove_down_to(count)
        if not isinstance(error, Exception):
            raise
        _sees_programs = False
        warnings.warn(
            f"jax_mkl cannot see whole programs in JAX {jax.__version__}, so enable() replaces "
            "single ops only, and accelerate must stand inside grad to do more. Upgrade jax_mkl. "
            f"The cause: {safety.summary(error)}",
            RuntimeWarning,
            stacklevel=4,
        )
    else:
        _sees_programs = True
    return _sees_programs


def _self_test() -> None:
    with jax.no_tracing(False):
        differentiation.self_test()
        lowering.self_test()


def _hook_single_ops(winograd: bool) -> None:
    try:
        found = list(single_ops.find_hooks(winograd))
        _hide_our_frames()
    except (AttributeError, ImportError, LookupError, TypeError) as error:
        raise RuntimeError(
            f"enable: JAX {jax.__version__} has moved a hook that this needs ({error!r}). "
            "Upgrade jax_mkl, or use jax_mkl.accelerate, which does not need it."
        ) from error
    _install(found)
    options.process.replaces_single_ops = True


def _hide_our_frames() -> None:
    """Or error messages and profiles would give a line of ours as the user's."""
    for file in (__file__, compat.__file__):
        hooks.hide_frames(str(Path(file).parent))


def _install(found: Iterable[Hook]) -> None:
    for hook in found:
        _installed.append(hook)
        hook.install()


def _remove_down_to(count: int) -> None:
    while len(_installed) > count:
        _installed.pop().remove()
