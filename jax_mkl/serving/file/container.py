"""The zip file round a saved model: its members, its version and its checksum."""

import errno
import hashlib
import json
import os
import secrets
import shutil
import struct
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from io import BufferedRandom, BufferedReader
from typing import Any, NamedTuple

import numpy as np

from jax_mkl._version import __version__

VERSION = 1
# XLA uses an array where it lies if its address is a multiple of this.
ALIGNMENT = 64

# The arrays come first. With a name of this length they start at byte 64.
_ARRAYS, _PROGRAM, _HEADER = "jax_mkl.arrays", "program", "header.json"
# The start of a member in a zip file: a signature, and the lengths of its name and extra field.
_MEMBER_START = struct.Struct("<4s22xHH")
_CHECKSUM_LENGTH = 64
_CHUNK = 1 << 20


class Refusal(ValueError):
    """Why a file cannot be loaded, as the rest of a sentence that starts with its name."""


class Members(NamedTuple):
    header: dict[str, Any]
    program: bytes
    arrays: np.ndarray  # Of bytes. Each array is padded to a multiple of ALIGNMENT.


def write(path: str, header: dict[str, Any], program: bytes, arrays: Iterable[np.ndarray]) -> None:
    text = json.dumps({**header, "version": VERSION}, separators=(",", ":"), sort_keys=True)
    with _replacing(path) as file:
        with zipfile.ZipFile(file, "w") as archive:
            with archive.open(_entry(_ARRAYS), "w", force_zip64=True) as member:
                for array in arrays:
                    member.write(array.reshape(-1).view(np.uint8).data)
                    member.write(bytes(-array.nbytes % ALIGNMENT))
            archive.writestr(_entry(_PROGRAM), program)
            archive.writestr(_entry(_HEADER), text)
            archive.comment = bytes(_CHECKSUM_LENGTH)
        # The comment ends the file, and is the checksum of all that comes before it.
        file.truncate(file.seek(-_CHECKSUM_LENGTH, os.SEEK_END))
        file.seek(0)
        file.write(hashlib.file_digest(file, "sha256").hexdigest().encode())


def _entry(name: str) -> zipfile.ZipInfo:
    """It has no date, so that equal models give equal files."""
    entry = zipfile.ZipInfo(name)
    entry.external_attr = 0o644 << 16
    return entry


@contextmanager
def _replacing(path: str) -> Iterator[BufferedRandom]:
    """A new file, which takes the place of ``path`` once it is whole and on the disk."""
    target = os.path.realpath(path)
    if os.path.isdir(target) or path.endswith(os.sep):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    temporary = os.path.join(os.path.dirname(target), f".jax_mkl-{secrets.token_hex(8)}")
    try:
        # The files that `tempfile` makes can be read only by their owner.
        with open(temporary, "x+b") as file:
            with suppress(OSError):
                shutil.copymode(target, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except BaseException as error:
        with suppress(OSError):
            os.unlink(temporary)
        if isinstance(error, OSError) and error.filename == temporary:
            raise type(error)(error.errno, error.strerror, path) from None
        raise


def read(path: str) -> Members:
    with open(path, "rb") as file:
        size = file.seek(0, os.SEEK_END)
        with _opened(file, size) as archive:
            # A later version may have other members, and another checksum.
            header = _header(archive, size)
            image = _checked_image(file, size)
            program, arrays = (_member(archive, image, name) for name in (_PROGRAM, _ARRAYS))
    return Members(header, program.tobytes(), arrays)


def _opened(file: BufferedReader, size: int) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(file)
    except Exception as error:  # Its class depends on which byte is wrong.
        file.seek(0)
        start = file.read(ALIGNMENT)
        name = start[_MEMBER_START.size :][: len(_ARRAYS)]
        if not (b"PK\3\4".startswith(start[:4]) and _ARRAYS.encode().startswith(name)):
            raise Refusal("is not a file that Frozen.save wrote") from None
        raise Refusal(
            f"is cut short or damaged: its {size} bytes do not end with a table of contents"
        ) from error


def _stored(archive: zipfile.ZipFile, name: str, size: int) -> zipfile.ZipInfo:
    """A member that takes no more memory than the file's own size."""
    if name not in archive.namelist():
        raise Refusal(f"is damaged, or is not a file that Frozen.save wrote: it has no {name}")
    entry = archive.getinfo(name)
    if entry.compress_type != zipfile.ZIP_STORED:
        raise Refusal(f"is damaged or altered: its member {name} is compressed")
    room = size - entry.header_offset - _MEMBER_START.size
    if entry.header_offset < 0 or not entry.file_size == entry.compress_size <= room:
        raise Refusal(
            f"is cut short or damaged: its member {name} of {entry.file_size} bytes does not fit "
            f"in its {size} bytes"
        )
    return entry


def _header(archive: zipfile.ZipFile, size: int) -> dict[str, Any]:
    entry = _stored(archive, _HEADER, size)
    try:
        header = json.loads(archive.read(entry))
    except Exception as error:
        raise Refusal(f"is damaged or altered: its header cannot be read ({error})") from error
    version = header.get("version") if isinstance(header, dict) else None
    if type(version) is not int or version < 1:
        raise Refusal(f"is not a file that Frozen.save wrote: its version is {version!r}")
    if version > VERSION:
        raise Refusal(
            f"has version {version} of the format, which is later than the version {VERSION} that "
            f"jax_mkl {__version__} reads. Upgrade jax_mkl."
        )
    return header


def _checked_image(file: BufferedReader, size: int) -> np.ndarray:
    """The whole file. It is not mapped, since the model must outlive changes to it."""
    memory = np.zeros(size + ALIGNMENT, np.uint8)
    image = memory[-memory.ctypes.data % ALIGNMENT :][:size]
    checked, checksum = image[:-_CHECKSUM_LENGTH].data, hashlib.sha256()
    file.seek(0)
    for start in range(0, len(checked), _CHUNK):
        chunk = checked[start : start + _CHUNK]
        file.readinto(chunk)
        checksum.update(chunk)  # While it is in cache.
    if file.read(_CHECKSUM_LENGTH) != checksum.hexdigest().encode():
        raise Refusal("is damaged, altered or cut short: its checksum does not match its contents")
    return image


def _member(archive: zipfile.ZipFile, image: np.ndarray, name: str) -> np.ndarray:
    """A view of the image, where ``zipfile`` would give a copy."""
    entry = _stored(archive, name, image.size)
    signature, *lengths = _MEMBER_START.unpack_from(image.data, entry.header_offset)
    start = entry.header_offset + _MEMBER_START.size + sum(lengths)
    if signature != b"PK\3\4" or start + entry.file_size > image.size:
        raise Refusal(f"is damaged: its member {name} is not where its table of contents says")
    return image[start : start + entry.file_size]
