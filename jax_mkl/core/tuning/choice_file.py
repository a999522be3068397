"""The JSON file that carries autotuning's choices from one process to another.

    {"format": "jax_mkl autotune", "version": 1,
     "machines": {machine: {problem: {"backend": ..., "kernel": ...}}}}

This is a stored format. To change it, raise the version and keep reading the old one.
"""

import json
import os
import shutil
import time
import uuid
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

_FORMAT = "jax_mkl autotune"
_VERSION = 1
_LARGEST_FILE = 256 << 20
# A file of ours names its format within this many bytes, which tells a damaged one from another's.
_HEAD = 64
_LOCK_SECONDS = 5


class Choice(NamedTuple):
    backend: str
    kernel: str  # What that backend gave when it was timed.


# By machine, and then by problem.
Choices = dict[str, dict[str, Choice]]


class _DamagedError(Exception):
    """The file is ours, so it may be replaced."""


class _ForeignError(Exception):
    """The file is not ours to replace."""


class ChoiceFile:
    """Whatever is wrong with the file, its methods warn once and do not raise."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._has_warned = False

    def read(self) -> Choices:
        try:
            return self._load()
        except _DamagedError:
            self._warn("is damaged. Its choices are not used, and it will be written afresh")
        except _ForeignError as error:
            self._warn(f"{error}. It is neither used nor changed")
        except OSError as error:
            self._warn(f"cannot be read ({error.strerror}). Choices last only for this process")
        return {}

    def add(self, machine: str, choices: Mapping[str, Choice]) -> None:
        """Keeps all that the file holds by now, from whichever process or machine."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with _locked(self.path.parent):
                stored: Choices = {}
                with suppress(_DamagedError):
                    stored = self._load()
                stored.setdefault(machine, {}).update(choices)
                self._replace(stored)
        except _ForeignError:
            self.read()  # For its warning.
        except OSError as error:
            self._warn(f"cannot be written ({error.strerror}). Choices last only for this process")

    def _load(self) -> Choices:
        if not self.path.exists():
            return {}
        if not self.path.is_file() or self.path.stat().st_size > _LARGEST_FILE:
            raise _ForeignError("is not a cache of jax_mkl's")
        content = self.path.read_bytes()
        # An empty file is what `mktemp` leaves for us to fill.
        return _parsed(content) if content else {}

    def _replace(self, choices: Choices) -> None:
        machines = {
            machine: {problem: choice._asdict() for problem, choice in sorted(own.items())}
            for machine, own in sorted(choices.items())
        }
        document = {"format": _FORMAT, "version": _VERSION, "machines": machines}
        draft = self.path.with_name(f".jax_mkl-{uuid.uuid4().hex}")
        try:
            draft.write_text(json.dumps(document, indent=1) + "\n", "utf-8")
            with suppress(FileNotFoundError):
                # Renaming over a read-only file would succeed, against its owner's wish.
                os.close(os.open(self.path, os.O_WRONLY))
                shutil.copymode(self.path, draft)
            draft.replace(self.path)
        finally:
            draft.unlink(missing_ok=True)

    def _warn(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"autotune: {self.path} {message}.", RuntimeWarning, stacklevel=2)


def _parsed(content: bytes) -> Choices:
    document: Any = None
    try:
        document = json.loads(content)
    except (ValueError, RecursionError):
        if json.dumps(_FORMAT).encode() in content[:_HEAD]:
            raise _DamagedError from None
    if not isinstance(document, dict) or document.get("format") != _FORMAT:
        raise _ForeignError("is not a cache of jax_mkl's")
    version = document.get("version")
    if isinstance(version, int) and version > _VERSION:
        raise _ForeignError(f"is in format {version}, which needs a newer jax_mkl")
    try:
        choices = {
            machine: {problem: Choice(**fields) for problem, fields in own.items()}
            for machine, own in document["machines"].items()
        }
    except (AttributeError, KeyError, TypeError):
        raise _DamagedError from None
    fields = (field for own in choices.values() for choice in own.values() for field in choice)
    if version != _VERSION or not all(isinstance(field, str) for field in fields):
        raise _DamagedError
    return choices


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The file itself is replaced, so the lock is on its folder.

    Without the lock a writer can lose another's last choice, but cannot damage the file. So we go
    on where the file system has no locks, or where someone holds this one for long.
    """
    import fcntl  # Windows has none, and needs none: it has no kernels to choose among.

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        deadline = time.monotonic() + _LOCK_SECONDS
        with suppress(OSError):
            while time.monotonic() < deadline:
                with suppress(BlockingIOError):
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(0.01)
        yield
    finally:
        os.close(descriptor)
