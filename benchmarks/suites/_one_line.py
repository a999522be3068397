"""The peers that run a row's stock JAX code under `enable()`."""

from abc import ABC, abstractmethod

from benchmarks.suite import Peer, Task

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
