"""XLA's FFI headers, which come from a release of jaxlib.

XLA refuses a handler that was built against a newer FFI than its own. So the oldest jaxlib that
installs on this Python gives an extension that runs with the most releases.
"""

import importlib.metadata
import re
import shutil
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from packaging.version import Version

from build_support.tools import BuildError, run, unpack_wheels

OLDEST_JAXLIB = "0.10.2"
JAXLIB_VARIABLE = "JAX_MKL_JAXLIB"


def choose(environment: Mapping[str, str]) -> str:
    """The release of jaxlib to take the headers from."""
    if asked := environment.get(JAXLIB_VARIABLE):
        if not re.fullmatch(r"\d+(\.\w+)+", asked):
            raise BuildError(f"{JAXLIB_VARIABLE} must be a version of jaxlib, got {asked!r}")
        return asked
    installed = _installed_version()
    if installed == OLDEST_JAXLIB:  # The usual case, which needs no network.
        return installed
    try:
        return _oldest_on_the_index()
    except BuildError as error:
        if installed is None or not _is_supported(installed):
            raise BuildError(
                f"XLA's headers need jaxlib {OLDEST_JAXLIB} or later: install it. {error}"
            ) from error
        print(f"warning: took XLA's headers from jaxlib {installed}: {error}", file=sys.stderr)
        return installed


def obtain(version: str, destination: Path) -> None:
    """Copy the headers, since pip's build environment is gone by the next rebuild."""
    headers = "jaxlib/include/xla/ffi"
    with tempfile.TemporaryDirectory() as scratch:
        if version == _installed_version():
            source = Path(str(importlib.metadata.distribution("jaxlib").locate_file(headers)))
        else:
            unpack_wheels([f"jaxlib=={version}"], Path(scratch), only=headers)
            source = Path(scratch, headers)
        shutil.copytree(source, destination / "include/xla/ffi", copy_function=shutil.copyfile)


def _installed_version() -> str | None:
    try:
        return importlib.metadata.version("jaxlib")
    except importlib.metadata.PackageNotFoundError:
        return None


def _is_supported(version: str) -> bool:
    return Version(version) >= Version(OLDEST_JAXLIB)


def _oldest_on_the_index() -> str:
    """pip lists only the releases that have a wheel for this Python and platform."""
    # An offline build gets here too, and should not wait long to learn that it is offline.
    options = ["--only-binary=:all:", "--timeout=20", "--retries=1"]
    listing = run(sys.executable, "-m", "pip", "index", "versions", "jaxlib", *options)
    line = re.search(r"^Available versions: (.*)", listing, re.MULTILINE)
    versions = list(filter(_is_supported, line[1].split(", "))) if line else []
    if not versions:
        raise BuildError(f"pip finds no wheel of jaxlib {OLDEST_JAXLIB} or later for this Python")
    return min(versions, key=Version)
