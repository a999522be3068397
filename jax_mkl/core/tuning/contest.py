"""The ways to run one problem, their times, and which of them to keep."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jax_mkl.core.backend import PREFERENCES, Backend, using
from jax_mkl.core.custom_call import Shaped
from jax_mkl.core.routing import Route
from jax_mkl.core.tuning import stopwatch
from jax_mkl.core.tuning.stopwatch import Times

if TYPE_CHECKING:
    from jax_mkl.core.primitive import Op

# The name that XLA's formula has among the kernels.
XLA = "xla"

_SECONDS = 0.15
# XLA can be 500 times as slow as a kernel. So it challenges only a kernel that takes less than
# this, where the cost of the call itself may decide.
_SHORT_CALL = 500e-6
# A challenger must take less than this part of the default's time, less what the clock cannot tell.
_CLEARLY_FASTER = 0.95
_JITTER = 3e-6
# An op that is timed alone hides what XLA would gain by fusing it with its neighbours.
_CLEARLY_FASTER_THAN_XLA = 0.8


@dataclass(frozen=True)
class Problem:
    """An op with the types of its operands, and its parameters other than the backend."""

    op: "Op"
    operands: Sequence[Shaped]
    params: Mapping[str, Any]

    def key(self) -> str:
        """The same in every process, since parameters are plain values."""
        types = (f"{np.dtype(x.dtype).name}{list(x.shape)}" for x in self.operands)
        params = (f"{name}={value!r}" for name, value in sorted(self.params.items()))
        return f"{self.op.name}({', '.join([*types, *params])})"

    def route(self, backend: Backend) -> Route | None:
        route = self.op.choose(*self.operands, backend=backend, **self.params)
        return route if isinstance(route, Route) else None

    def kernel(self, backend: Backend) -> str:
        route = self.route(backend)
        return route.kernel if route else XLA


@dataclass(frozen=True)
class Contest:
    """Every mapping is by the kernel's name."""

    backends: Mapping[str, Backend]  # One that gives the kernel.
    times: Mapping[str, Times]
    default: str  # What "auto" takes without autotuning.

    @property
    def winner(self) -> str:
        """The default, unless another is clearly faster."""
        usual = self.times[self.default]
        part = _CLEARLY_FASTER_THAN_XLA if self.default == XLA else _CLEARLY_FASTER
        faster = [
            kernel
            for kernel, times in self.times.items()
            if times.least < part * usual.least - _JITTER and times.median < usual.median
        ]
        return min(faster, key=lambda kernel: self.times[kernel].least, default=self.default)


def measure(problem: Problem, seconds: float = _SECONDS, xla: bool | None = None) -> Contest:
    """Times each distinct way to run the problem, for about ``seconds`` in all. Keeps nothing.

    ``xla`` says whether XLA's formula is timed where it is not the default. None times it where it
    has a chance.
    """
    usual = problem.route("any")
    default = usual.kernel if usual and not usual.objection else XLA
    backends = _distinct_kernels(problem, usual) if usual else {}

    def run() -> Contest:
        operands = list(map(stopwatch.synthetic, problem.operands))
        compiled = partial(_compiled, problem, operands)
        programs = {kernel: compiled(backend) for kernel, backend in backends.items()}
        with_xla = xla or default == XLA
        if xla is None and not with_xla:
            glance = stopwatch.race({default: programs[default]}, operands, seconds)
            with_xla = glance[default].least < _SHORT_CALL
        if with_xla:
            backends[XLA], programs[XLA] = "xla", compiled("xla")
        return Contest(backends, stopwatch.race(programs, operands, seconds), default)

    return stopwatch.apart(run)


def _distinct_kernels(problem: Problem, usual: Route) -> dict[str, Backend]:
    backends: dict[str, Backend] = {}
    for backend in PREFERENCES:
        route = problem.route(backend)
        # Winograd's algorithm rounds differently, so speed alone must not bring it in.
        if route and ("winograd" in usual.kernel or "winograd" not in route.kernel):
            backends.setdefault(route.kernel, backend)
    return backends


def _compiled(
    problem: Problem, operands: Sequence[jax.Array], backend: Backend
) -> Callable[..., Any]:
    def candidate(*arrays: jax.Array) -> list[jax.Array]:
        return problem.op(*arrays, **problem.params)

    with using(backend):
        return jax.jit(candidate).lower(*operands).compile()
