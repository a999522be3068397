"""From a frozen program to the contents of its file."""

import itertools
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jax_mkl._version import __version__
from jax_mkl.serving.file import array_types, container, outline, program, rows
from jax_mkl.serving.known import is_key
from jax_mkl.serving.prepared import Prepared
from jax_mkl.serving.signature import Signature, Static, as_structs

Path = str | os.PathLike[str]


@dataclass(frozen=True, eq=False)
class Contents:
    header: dict[str, Any]
    program: bytes
    weights: Sequence[jax.Array]

    def write(self, path: str) -> None:
        container.write(path, self.header, self.program, map(np.asarray, self.weights))


def parse_path(op: str, path: Any) -> str:
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"{op}: path must be a str or an os.PathLike, got {path!r}")
    name = os.fsdecode(path)
    # A pipe would hang `load`, and `save` would put a file in a device's place.
    if os.path.exists(name) and not (os.path.isfile(name) or os.path.isdir(name)):
        raise ValueError(f"{op}: path must name a regular file, got {name!r}")
    return name


def outline_of_call(signature: Signature) -> list[outline.Outline]:
    """Of the positional arguments, and of the keywords."""
    indices = itertools.count()
    leaves = [leaf if isinstance(leaf, Static) else next(indices) for leaf in signature.leaves]
    return list(outline.outline_of(signature.structure, leaves)["items"])


def contents_of(prepared: Prepared, signature: Signature) -> Contents:
    arguments, _ = outline_of_call(signature)
    structure = prepared.result_structure
    results = outline.outline_of(structure, range(structure.num_leaves))
    outline.check_storable(arguments, "args", is_argument=True)
    outline.check_storable(results, "the result", is_argument=False)

    # PRNG keys have no bytes of their own to store, so they stay in the program.
    weights = [weight for weight in prepared.weights if not is_key(weight)]

    def frozen(*inputs: Any) -> list[Any]:
        each = iter(inputs)
        given = [w if is_key(w) else next(each) for w in prepared.weights]
        return prepared.function(given, list(each))

    inputs = as_structs([*map(jax.typeof, weights), *signature.avals])
    header = {
        "saved_with": {"jax": jax.__version__, "jax_mkl": __version__},
        "weights": list(map(array_types.encoded, weights)),
        "inputs": list(map(array_types.encoded, signature.avals)),
        "constraints": array_types.constraints_on(signature.avals),
        "arguments": arguments,
        "results": results,
        "explanation": rows.encoded(prepared.explain()),
    }
    serialised = program.serialised(frozen, inputs)
    _check_readable(header, structure.num_leaves)
    return Contents(header, serialised, weights)


def _check_readable(header: dict[str, Any], results: int) -> None:
    """So that the error comes while the model is at hand, and not on the day that it is served."""
    try:
        header = json.loads(json.dumps(header))
        array_type = array_types.Decoder(header["constraints"])
        for entry in (*header["weights"], *header["inputs"]):
            array_type(entry)
        outline.flattened(header["arguments"], len(header["inputs"]))
        outline.flattened(header["results"], results)
        rows.decoded(header["explanation"], array_type)
    except (TypeError, ValueError) as error:
        raise TypeError(f"save: load could not read this model's file: {error}") from error
