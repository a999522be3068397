"""``Frozen``, which ``freeze`` and ``load`` give."""

import threading
from collections.abc import Callable, Hashable
from typing import Any

from jax_mkl.serving.file.saving import Contents, Path, contents_of, parse_path
from jax_mkl.serving.prepared import Prepared
from jax_mkl.serving.report import FrozenExplanation
from jax_mkl.serving.signature import Signature, Static, quick_key, split_call


class Frozen:
    """A model whose weights are folded and packed. Call it as you would the model.

    It works inside ``jit`` and ``vmap``, and from many threads at once. It has no derivative.
    """

    def __init__(self, prepare: Callable[[Signature], Prepared], example: Signature) -> None:
        self._prepare, self._example = prepare, example
        self._programs: dict[Signature, Prepared] = {}
        self._by_quick_key: dict[Hashable, Prepared] = {}
        self._lock = threading.RLock()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        key = None if kwargs else quick_key(args)
        if program := self._by_quick_key.get(key):
            return program(list(args))
        signature, arrays = split_call(args, kwargs)
        program = self._program(signature)
        if key:
            self._by_quick_key[key] = program
        return program(arrays)

    def explain(self, *args: Any, **kwargs: Any) -> FrozenExplanation:
        """What runs each heavy op, for these arguments or else for the example arguments.

        Returns:
            A table like that of ``jax_mkl.explain``. The row of a convolution or a dense layer
            also has its number, ``layer``, and the ``dtype`` of its weights.
        """
        signature = split_call(args, kwargs)[0] if args or kwargs else self._example
        return self._program(signature).explain()

    def save(self, path: Path) -> None:
        """Write one file, which ``jax_mkl.load`` opens without the model's source.

        It holds the program for the example arguments, in whose shapes sizes may be symbolic. If
        saving fails, an earlier file of that name is left as it was.
        """
        name = parse_path("save", path)
        self._contents().write(name)

    def _contents(self) -> Contents:
        return contents_of(self._program(self._example), self._example)

    def _program(self, signature: Signature) -> Prepared:
        try:
            return self._programs[signature]
        except KeyError:
            pass
        except TypeError:
            statics = [leaf.value for leaf in signature.leaves if isinstance(leaf, Static)]
            raise TypeError(
                f"A frozen model's arguments must be arrays or hashable, got {statics!r}"
            ) from None
        with self._lock:
            if signature not in self._programs:
                self._programs[signature] = self._prepare(signature)
            return self._programs[signature]
