"""The peers that run a row's stock JAX code under `enable()`."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks.suite import Peer, Results, Task

ENABLE = Peer("enable", "enable()", "enable", "jax_mkl")
UNFUSED = Peer("unfused", "enable(fuse=False)", "unfused", "jax_mkl")


class StockRow(ABC):
    """Each peer has a process of its own, so `enable()` need not be undone."""

    @abstractmethod
    def xla(self) -> list[Task]: ...

    def enable(self, **options: bool) -> list[Task]:
        import jax_mkl

        jax_mkl.enable(**options)
        return self.xla()

    def unfused(self) -> list[Task]:
        return self.enable(fuse=False)


def time_shares(step: Callable[..., Any], *arguments: Any) -> dict[str, float]:
    import jax

    import jax_mkl

    profile = jax_mkl.explain(step, *jax.device_put(arguments)).profile(3)
    return {row.kind: row.share for row in profile.by_kind()}


def time_by_kind(results: Results) -> Iterator[str]:
    for row, by_peer in results.items():
        if ENABLE.name in by_peer and (shares := by_peer[ENABLE.name].time_shares):
            totals: dict[str, float] = defaultdict(float)
            for kind, share in shares.items():
                # The gradients of convolutions and dense layers count with their layers.
                totals[kind.removesuffix("_input_grad").removesuffix("_filter_grad")] += share
            largest_first = sorted(totals.items(), key=lambda item: -item[1])
            parts = ", ".join(f"{kind} {share:.1%}" for kind, share in largest_first)
            yield f"{row}: the shares of the time under enable() are {parts}."
