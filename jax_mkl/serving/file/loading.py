"""``load``: checks that a file's parts agree with each other, and makes a model of them."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np

from jax_mkl._version import __version__
from jax_mkl.core import native
from jax_mkl.serving.file import array_types, container, program, rows
from jax_mkl.serving.file.container import Refusal
from jax_mkl.serving.file.loaded import Interface, Loaded
from jax_mkl.serving.file.saving import Contents, Path, parse_path
from jax_mkl.serving.frozen import Frozen
from jax_mkl.serving.known import is_key


def load(path: Path) -> Frozen:
    """Open a file that ``Frozen.save`` wrote. It needs none of the model's source.

    The model takes arguments of the shapes that were saved. No Python in the file is run, but its
    program is: see the reference for what a file from a stranger can do.

    Raises:
        ValueError: The file is cut short, altered, from a later release, or not a saved model.

    Example:
        >>> import pathlib, tempfile, jax, jax.numpy as jnp, jax_mkl
        >>> w = jnp.ones((64, 32))
        >>> x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 64"), "float32")
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     jax_mkl.freeze(lambda x: x @ w, x).save(path := pathlib.Path(folder, "model.zip"))
        ...     model = jax_mkl.load(path)
        >>> model(jnp.ones((5, 64))).shape
        (5, 32)
    """
    name = parse_path("load", path)
    try:
        members = container.read(name)
        with _refusing("has a header that does not describe its contents"), jax.core.eval_context():
            return _model(members)
    except Refusal as refusal:
        raise ValueError(f"load: {name!r} {refusal}") from refusal.__cause__


@contextmanager
def _refusing(reason: str) -> Iterator[None]:
    """What is malformed can raise anything, in JAX's readers as in ours."""
    try:
        yield
    except (Refusal, MemoryError):
        raise
    except Exception as error:
        raise Refusal(f"{reason} ({type(error).__name__}: {error})") from error


def _model(members: container.Members) -> Loaded:
    header = members.header
    exported = _program(members.program, header["saved_with"])
    array_type = array_types.Decoder(header["constraints"])
    weights, inputs = (list(map(array_type, header[key])) for key in ("weights", "inputs"))
    _check_types([*weights, *inputs], exported)
    interface = Interface(
        _with_constraints(exported, [*weights, *inputs], array_type),
        inputs,
        array_types.constraints_on(inputs),
        header["arguments"],
        header["results"],
    )
    explanation = rows.decoded(header["explanation"], array_type)
    contents = Contents(header, members.program, _weights(members.arrays, weights))
    return Loaded(contents, interface, explanation)


def _program(serialised: bytes, versions: Mapping[str, str]) -> jax.export.Exported:
    origin = (
        f"It was saved with jax_mkl {versions['jax_mkl']} and JAX {versions['jax']}, and these are "
        f"{__version__} and {jax.__version__}"
    )
    with _refusing(f"has a program that this JAX cannot read. {origin}"):
        exported, forbidden = program.deserialised(serialised)
    if forbidden and "jax_mkl_" in forbidden and not native.extension:
        raise Refusal(f"needs {forbidden}, and jax_mkl was built without its extension")
    if forbidden:
        raise Refusal(
            f"uses {forbidden}, which is not among those of jax_mkl or those that jax.export "
            f"allows. {origin}"
        )
    return exported


def _check_types(inputs: Sequence[jax.ShapeDtypeStruct], exported: jax.export.Exported) -> None:
    avals = (*exported.in_avals, *exported.out_avals)
    for dtype in {aval.dtype for aval in avals if not is_key(aval)}:
        if jax.dtypes.canonicalize_dtype(dtype) != dtype:
            raise Refusal(
                f'has {dtype} arrays. Call jax.config.update("jax_enable_x64", True) before load.'
            )
    for ours, programs in zip(inputs, exported.in_avals, strict=True):
        if array_types.encoded(ours) != array_types.encoded(programs):
            raise ValueError(
                f"it has {array_types.as_text(ours)} for {array_types.as_text(programs)}"
            )
    flat: Any = jax.tree.structure((tuple(inputs), {}))
    if flat != exported.in_tree:
        raise ValueError(f"the program takes {exported.in_tree}")


def _with_constraints(
    exported: jax.export.Exported,
    inputs: Sequence[jax.ShapeDtypeStruct],
    array_type: array_types.Decoder,
) -> jax.export.Exported:
    """JAX then checks them while it traces a call, and not only while it compiles one."""
    outputs = (array_type(array_types.encoded(aval)) for aval in exported.out_avals)
    ins, outs = (
        tuple(old.update(shape=new.shape) for old, new in zip(olds, news, strict=True))
        for olds, news in ((exported.in_avals, inputs), (exported.out_avals, outputs))
    )
    return dataclasses.replace(exported, in_avals=ins, out_avals=outs)


def _weights(data: np.ndarray, types: Sequence[jax.ShapeDtypeStruct]) -> tuple[jax.Array, ...]:
    """They stay in the memory that the file was read into."""
    sizes = [math.prod(each.shape) * each.dtype.itemsize for each in types]
    starts = [0]
    for size in sizes:
        starts.append(starts[-1] + size + -size % container.ALIGNMENT)
    if (total := starts.pop()) != data.size:
        raise ValueError(f"its weights take {total} bytes, and the file has {data.size} for them")
    arrays = [
        data[start : start + size].view(each.dtype).reshape(each.shape)
        for each, start, size in zip(types, starts, sizes, strict=True)
    ]
    # Weights that are tied to a CPU take each call there, from whichever device is the default.
    device = None if jax.default_backend() == "cpu" else jax.local_devices(backend="cpu")[0]
    return tuple(jax.device_put(arrays, device, may_alias=True))
