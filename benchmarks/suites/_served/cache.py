"""Files that are slow to make, and so are kept between runs."""

import os
import tempfile
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np


def cached(name: str, make: Callable[[Path], object]) -> Path:
    """The file of this name, which `make(path)` writes if it is missing.

    A name has to tell apart all that the file depends on, except the benchmarks' own source: empty
    the folder after changing a model or a conversion.
    """
    default = Path(__file__).resolve().parents[3] / "build/benchmarks/cache"
    folder = Path(os.environ.get("BENCHMARKS_CACHE", default))
    path = folder / name
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        # So that a run which is interrupted leaves no part of a file under its name.
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            make(Path(scratch, name))
            Path(scratch, name).replace(path)
    return path


def checksum(arrays: Iterable[np.ndarray]) -> str:
    total = 0
    for array in arrays:
        total = zlib.crc32(
            np.ascontiguousarray(array), zlib.crc32(repr(array.shape).encode(), total)
        )
    return f"{total:08x}"
