"""Arrays in oneDNN's blocked layouts, and the form in which they are stored."""

import copy
import functools
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar, NoReturn, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

# Stored arrays must open in every later release. A change to the fields of the two classes below,
# or to their meaning, needs a new version here and a reader for the old one in `_read`.
FORMAT_VERSION = 1

# oneDNN's name for each layout -> the channels in a block, and the spatial axes.
BLOCKED_LAYOUTS = {
    f"nC{axes.lower()}{block}c": (block, axes) for axes in ("W", "HW", "DHW") for block in (8, 16)
}


@dataclass(frozen=True)
class ChannelBlocks:
    """Data of shape ``(*batch, blocks, *spatial, block)``, with zeros past the last channel.

    It says nothing of the batch axes, which ``vmap`` and ``scan`` add and remove.
    """

    kind: ClassVar[str] = "channel_blocks"

    layout: str
    # The layout that it came from, such as "NHWC". N is the last batch axis, if there is any.
    plain: str
    channels: int
    spatial: tuple[int, ...]

    def __post_init__(self) -> None:
        axes = BLOCKED_LAYOUTS[self.layout][1]
        if sorted(self.plain) != sorted(f"NC{axes}") or len(self.spatial) != len(axes):
            raise ValueError(f"{self} does not have the axes of its layout")

    @property
    def block(self) -> int:
        return BLOCKED_LAYOUTS[self.layout][0]

    @property
    def data_shape(self) -> tuple[int, ...]:
        return (-(-self.channels // self.block), *self.spatial, self.block)

    def plain_axes(self, batch_rank: int) -> tuple[int, ...]:
        """For each axis of the plain array, its place in ``(*batch, channels, *spatial)``."""
        letters = f"NC{BLOCKED_LAYOUTS[self.layout][1]}"
        named = (batch_rank - 1 + letters.index(letter) for letter in self.plain)
        return (*range(batch_rank - 1), *(axis for axis in named if axis >= 0))

    def plain_shape(self, batch: Sequence[int]) -> tuple[int, ...]:
        sizes = (*batch, self.channels, *self.spatial)
        return tuple(sizes[axis] for axis in self.plain_axes(len(batch)))

    def zero_padding(self, data: jax.Array) -> jax.Array:
        """``data`` with zeros past the last channel, and likewise its derivatives."""
        if self.channels % self.block == 0:
            return data
        blocks = self.data_shape[0]
        channel = jnp.arange(blocks * self.block).reshape(blocks, *[1] * len(self.spatial), -1)
        return jnp.where(channel < self.channels, data, np.zeros((), data.dtype))


@dataclass(frozen=True)
class PackedWeights:
    """Weights in an order that only the kernel that reads ``descriptor`` understands."""

    kind: ClassVar[str] = "packed_weights"

    layout: str
    # The layout and shape that they came from, such as "HWIO".
    plain: str
    shape: tuple[int, ...]
    # Any axes that the data has before these are batch axes.
    data_shape: tuple[int, ...]
    # Must mean the same on every machine and in every release.
    descriptor: tuple[int, ...]

    def plain_shape(self, batch: Sequence[int]) -> tuple[int, ...]:
        return (*batch, *self.shape)


Arrangement: TypeAlias = ChannelBlocks | PackedWeights


@functools.lru_cache(maxsize=4096)
def _write(arrangement: Arrangement) -> str:
    fields = {"version": FORMAT_VERSION, "kind": arrangement.kind, **asdict(arrangement)}
    return json.dumps(fields, default=int)


def _field(name: str, value: Any) -> Any:
    if name in ("layout", "plain"):
        valid = isinstance(value, str)
    else:
        entries = [value] if name == "channels" else value
        valid = all(type(n) is int and (n >= 0 or name == "descriptor") for n in entries)
    if not valid:
        raise ValueError(name)
    return tuple(value) if isinstance(value, list) else value


@functools.lru_cache(maxsize=4096)
def _read(text: str) -> Arrangement:
    kinds: dict[str, Any] = {cls.kind: cls for cls in (ChannelBlocks, PackedWeights)}
    try:
        fields = dict(json.loads(text))
        version = fields.pop("version")
        if version <= FORMAT_VERSION:
            cls = kinds[fields.pop("kind")]
            return cls(**{name: _field(name, value) for name, value in fields.items()})
    except (KeyError, TypeError, ValueError, RecursionError):
        raise ValueError(f"Blocked: format must be a Blocked's .format, got {text!r}") from None
    raise ValueError(f"Blocked: format version {version} needs a newer jax_mkl, got {text!r}")


class Blocked:
    """An array in a blocked layout, as ``reorder`` and ``pack_weights`` give it.

    It is a pytree whose one leaf is ``data``. The leading axes of ``data`` are the batch axes, so
    ``vmap`` and ``scan`` can take them away and add more, and ``shape`` follows. All else is
    static, and ``format`` spells it as text that every later release reads.

    Example:
        >>> import jax.numpy as jnp, jax_mkl
        >>> x = jax_mkl.reorder(jnp.ones((2, 5, 5, 20)), "NHWC", "nChw16c")
        >>> x.shape, x.layout, x.data.shape
        ((2, 5, 5, 20), 'nChw16c', (2, 2, 5, 5, 16))
        >>> jax_mkl.Blocked(x.data, x.format)
        Blocked(float32[2,5,5,20], nChw16c from NHWC)
    """

    __slots__ = ("_arrangement", "_data")
    # Pickles hold this path, so it is the public one.
    __module__ = "jax_mkl"

    def __init__(self, data: Any, format: str | Arrangement) -> None:
        # JAX puts any object in a pytree's leaves, so `data` is checked only when it is used.
        if not isinstance(format, str | Arrangement):
            raise TypeError(f"Blocked: format must be a Blocked's .format, got {format!r}")
        self._data = data
        self._arrangement = _read(format) if isinstance(format, str) else format

    @property
    def data(self) -> jax.Array:
        """The elements as they lie in memory."""
        return self._data

    @property
    def format(self) -> str:
        return _write(self._arrangement)

    @property
    def layout(self) -> str:
        return self._arrangement.layout

    @property
    def dtype(self) -> np.dtype:
        return self.data.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of ``to_plain(self)``."""
        return self._arrangement.plain_shape(batch_shape(self))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __repr__(self) -> str:
        try:
            contents = f"{self.dtype}[{','.join(map(str, self.shape))}]"
        except (AttributeError, ValueError):
            contents = repr(self.data)
        return f"Blocked({contents}, {self.layout} from {self._arrangement.plain})"

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(f"{self!r} is not a plain array: call jax_mkl.to_plain on it first")

    __jax_array__ = __array__
    # Python's own error for an operator would not say what to do.
    __add__ = __radd__ = __sub__ = __rsub__ = __neg__ = __pow__ = __array__
    __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __matmul__ = __rmatmul__ = __array__

    def __getstate__(self) -> dict[str, Any]:
        # A pickled jax.Array names functions that are private to one version of JAX.
        on_device = isinstance(self.data, jax.Array)
        data = np.asarray(self.data) if on_device else self.data
        return {"format": self.format, "data": data, "on_device": on_device}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._arrangement = _read(state["format"])
        self._data = jnp.asarray(state["data"]) if state["on_device"] else state["data"]

    def __copy__(self) -> "Blocked":
        return Blocked(self.data, self._arrangement)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Blocked":
        return Blocked(copy.deepcopy(self.data, memo), self._arrangement)


def arrangement_of(x: Blocked) -> Arrangement:
    return x._arrangement


def batch_shape(x: Blocked, op: str = "Blocked") -> tuple[int, ...]:
    """The leading axes of the data, once the others are seen to be what the format says."""
    shape, expected = tuple(x.data.shape), arrangement_of(x).data_shape
    if shape[len(shape) - len(expected) :] != expected:
        raise ValueError(
            f"{op}: the data of this {x.layout} array must end in axes of {expected}, got shape "
            f"{shape}. Only batch axes can be mapped, scanned or split; for others use to_plain"
        )
    return shape[: len(shape) - len(expected)]


def is_real_dtype(dtype: Any) -> bool:
    return any(jnp.issubdtype(dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_))


def channel_blocks(op: str, name: str, x: Blocked) -> tuple[jax.Array, ChannelBlocks]:
    """The checked data and arrangement of an argument that must not be packed weights."""
    blocks = arrangement_of(x)
    if not isinstance(blocks, ChannelBlocks):
        raise TypeError(f"{op}: {name} cannot be packed weights, got {x!r}: use to_plain({name})")
    if not isinstance(x.data, jax.Array | np.ndarray) or not is_real_dtype(x.dtype):
        raise TypeError(f"{op}: {name} must hold an array of a real dtype, got {x!r}")
    batch_shape(x, op)
    return jnp.asarray(x.data), blocks


def with_data(blocks: ChannelBlocks, data: jax.Array) -> Blocked:
    """The result of an op that keeps the channels. Whatever it made of the padding is cleared."""
    blocks = replace(blocks, spatial=data.shape[-1 - len(blocks.spatial) : -1])
    return Blocked(blocks.zero_padding(data), blocks)


# The static data is the text, so a pickled or exported tree structure holds no class of ours but
# Blocked. Checkpoints name the leaf by its key.
jax.tree_util.register_pytree_with_keys(
    Blocked,
    lambda x: ([(jax.tree_util.GetAttrKey("data"), x.data)], x.format),
    lambda text, leaves: Blocked(next(iter(leaves)), text),
    lambda x: ([x.data], x.format),
)
jax.export.register_pytree_node_serialization(
    Blocked,
    serialized_name="jax_mkl.Blocked",
    serialize_auxdata=lambda text: text.encode(),
    deserialize_auxdata=lambda stored: _write(_read(bytes(stored).decode())),
)
