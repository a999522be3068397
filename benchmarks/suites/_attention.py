"""One attention problem, with the gradients of its query, key and value."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from benchmarks import tasks
from benchmarks.suite import JAX_MKL, PYTORCH, XLA, Task
from benchmarks.suites._one_line import ENABLE, StockRow

PEERS = (ENABLE, replace(JAX_MKL, label="jax_mkl's op"), PYTORCH, XLA)


@dataclass(frozen=True)
class Attention(StockRow):
    batch: int
    length: int
    heads: int
    size: int
    causal: bool = False
    padded: bool = False
    key_heads: int | None = None

    tolerance = 1e-4

    @property
    def name(self) -> str:
        grouped = f", on {self.key_heads} key heads" * bool(self.key_heads)
        options = ", causal" * self.causal + ", padded" * self.padded + grouped
        return f"{self.batch}x{self.length}x{self.heads}x{self.size}{options}"

    def arrays(self) -> list[np.ndarray]:
        """The cotangent, the query, the key and the value."""
        heads = [self.heads] * 2 + [self.key_heads or self.heads] * 2
        shapes = [(self.batch, self.length, count, self.size) for count in heads]
        return [tasks.random_array(shape, seed) for seed, shape in enumerate(shapes)]

    def mask(self) -> np.ndarray | None:
        """The keys that are not padding. The examples keep from all of theirs down to half."""
        if not self.padded:
            return None
        lengths = np.linspace(self.length, self.length // 2, self.batch).astype(int)
        return (np.arange(self.length) < lengths[:, None])[:, None, None, :]

    def _jax_tasks(self, attention: Callable[..., Any]) -> list[Task]:
        def step(mask: Any, *arrays: Any) -> Any:
            function = partial(attention, mask=mask, is_causal=self.causal)
            return tasks.jax_with_gradients(function)(*arrays)

        return [tasks.jax_task(step, self.mask(), *self.arrays())]

    def xla(self) -> list[Task]:
        import jax

        return self._jax_tasks(jax.nn.dot_product_attention)

    def jax_mkl(self) -> list[Task]:
        import jax_mkl

        return self._jax_tasks(jax_mkl.dot_product_attention)

    def pytorch(self) -> list[Task]:
        import torch
        from torch.nn.attention import SDPBackend, sdpa_kernel
        from torch.nn.functional import scaled_dot_product_attention

        mask = torch.tensor(self.mask()) if self.padded else None

        def attention(repeats: bool, query: Any, *others: Any) -> Any:
            if repeats:
                others = tuple(t.repeat_interleave(self.heads // t.shape[1], 1) for t in others)
            is_grouped = bool(self.key_heads) and not repeats
            # Raises where PyTorch would otherwise fall back to its unfused formula.
            with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
                return scaled_dot_product_attention(
                    query, *others, mask, is_causal=self.causal, enable_gqa=is_grouped
                )

        def export(result: Any) -> list[np.ndarray]:
            return [tensor.detach().transpose(1, 2).numpy() for tensor in result]

        def task(heads_first: bool, repeats: bool) -> Task:
            tensors = [torch.from_numpy(array).clone().transpose(1, 2) for array in self.arrays()]
            if heads_first:
                tensors = [tensor.contiguous() for tensor in tensors]
            step = tasks.pytorch_with_gradients(partial(attention, repeats))
            detail = ("heads first" if heads_first else "tokens first") + ", repeated" * repeats
            return Task(lambda: step(*tensors), export, detail)

        repeating = (False, True) if self.key_heads else (False,)
        return [task(*choices) for choices in product((True, False), repeating)]
