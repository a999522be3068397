"""A file that is not as it was saved gives a ValueError that says why."""

import dataclasses
import hashlib
import io
import itertools
import json
import pickle
import struct
import tracemalloc
import zipfile

import jax
import numpy as np
import pytest
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

import jax_mkl
from tests.serving.support import drawn, free

ARRAYS, PROGRAM, HEADER = "jax_mkl.arrays", "program", "header.json"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    w, path = drawn(64, 64), tmp_path_factory.mktemp("saved") / "model"
    jax_mkl.freeze(lambda x: {"y": x @ w}, free("batch, 64")).save(path)
    return path.read_bytes()


@pytest.fixture
def load(tmp_path):
    def load_bytes(data):
        (tmp_path / "model").write_bytes(data)
        return jax_mkl.load(tmp_path / "model")

    return load_bytes


def member(data, name):
    return zipfile.ZipFile(io.BytesIO(data)).read(name)


def with_checksum(data):
    return data[:-64] + hashlib.sha256(data[:-64]).hexdigest().encode()


def zipped(data, changes, compression=zipfile.ZIP_STORED):
    """With the old checksum. A member that is changed to None is left out."""
    with zipfile.ZipFile(file := io.BytesIO(), "w", compression) as archive:
        for name in (ARRAYS, PROGRAM, HEADER):
            if (contents := changes.get(name, member(data, name))) is not None:
                archive.writestr(name, contents)
        archive.comment = data[-64:]
    return file.getvalue()


def with_header(data, **changes):
    header = {**json.loads(member(data, HEADER)), **changes}
    return with_checksum(zipped(data, {HEADER: json.dumps(header)}))


def positions(data):
    """Every byte of the zip's own records, and some of each member's."""
    starts = [entry.header_offset for entry in zipfile.ZipFile(io.BytesIO(data)).infolist()]
    records = [*(start + step for start in starts for step in range(70)), *range(-280, 0)]
    return sorted({place % len(data) for place in (*records, *range(0, len(data), 211))})


def test_file_that_is_written_as_the_reference_says_loads(saved, load):
    found = load(with_header(saved, added_later=1))(np.eye(64, dtype=np.float32))
    np.testing.assert_allclose(found["y"], drawn(64, 64), atol=1e-6)


def test_cut_anywhere(saved, load):
    for length in positions(saved):
        with pytest.raises(ValueError, match="cut short"):
            load(saved[:length])


def test_flipped_anywhere(saved, load):
    for place, bits in zip(positions(saved), itertools.cycle([0x01, 0x80, 0xFF])):
        with pytest.raises(ValueError, match="damaged"):
            load(saved[:place] + bytes([saved[place] ^ bits]) + saved[place + 1 :])


def test_bytes_added_or_taken_out(saved, load):
    middle = len(saved) // 2
    for data in (saved + b"\n", b"\n" + saved, saved * 2, saved[:middle] + saved[middle + 64 :]):
        with pytest.raises(ValueError, match="damaged"):
            load(data)


def test_member_that_a_zip_tool_has_changed(saved, load):
    with pytest.raises(ValueError, match="checksum does not match"):
        load(zipped(saved, {ARRAYS: bytes(len(member(saved, ARRAYS)))}))


def test_foreign_files(saved, load):
    np.savez(arrays := io.BytesIO(), w=drawn(3))
    other_headers = (zipped(saved, {HEADER: text}) for text in ("{}", "[]", '{"version": "1"}'))
    for data in (
        b"text",
        pickle.dumps(0),
        arrays.getvalue(),
        member(saved, PROGRAM),
        *other_headers,
    ):
        with pytest.raises(ValueError, match=r"not a file that Frozen\.save wrote"):
            load(data)


def test_later_version_is_named_whatever_else_it_has_changed(saved, load):
    with pytest.raises(ValueError, match=r"version 2 .* Upgrade jax_mkl"):
        load(zipped(saved, {HEADER: '{"version": 2}', PROGRAM: None}))


@pytest.mark.parametrize(
    "changes",
    [
        {"weights": []},
        {"weights": [["float32", 2**40, 2**40]]},
        {"weights": [["float32", -64, -64]]},
        {"weights": [["object", 4096]]},
        {"weights": None},
        {"inputs": [["int32", "batch", 64]]},
        {"inputs": [["float32", "__import__('os')", 64]]},
        {"inputs": [["float32", "batch", 64]] * 2},
        {"constraints": ["batch"]},
        {"constraints": ["other >= 2"]},
        {"arguments": {"kind": "tuple", "items": [1]}},
        {"arguments": {"kind": "tuple", "items": [0, 0]}},
        {"arguments": {"kind": "dict", "keys": ["x"], "items": [0]}},
        {"arguments": 0},
        {"results": None},
        {"results": -1},
        {"results": {"kind": "os.system", "items": [0]}},
        {"results": {"kind": "dict", "keys": [], "items": [0]}},
        {"results": {"kind": "tuple", "items": [0, {"kind": "static", "static": "1"}]}},
        {"explanation": {"rows": [{"op": 1}], "advice": []}},
        {"explanation": {"rows": [], "advice": 0}},
        {"saved_with": 0},
    ],
    ids=str,
)
def test_header_that_is_wrong_under_a_right_checksum(saved, load, changes):
    with pytest.raises(ValueError, match="header that does not describe its contents"):
        load(with_header(saved, **changes))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({ARRAYS: bytes(64)}, "the file has 64 for them"),
        ({ARRAYS: None}, "has no jax_mkl.arrays"),
        ({PROGRAM: b""}, "program that this JAX cannot read"),
        ({PROGRAM: bytes(range(256))}, "program that this JAX cannot read"),
        ({HEADER: "[" * 100_000}, "header cannot be read"),
    ],
    ids=["short arrays", "no arrays", "empty program", "other program", "deep header"],
)
def test_member_that_is_wrong_under_a_right_checksum(saved, load, changes, cause):
    with pytest.raises(ValueError, match=cause):
        load(with_checksum(zipped(saved, changes)))


def claiming(data, name, size):
    """The table of contents gives the member this size."""
    entry = data.rindex(name.encode()) - 46
    return with_checksum(data[: entry + 20] + struct.pack("<II", size, size) + data[entry + 28 :])


@pytest.mark.parametrize("name", [ARRAYS, PROGRAM, HEADER])
def test_sizes_are_checked_before_memory_is_taken(saved, load, name):
    bomb = with_checksum(zipped(saved, {name: bytes(4 << 20)}, zipfile.ZIP_DEFLATED))
    tracemalloc.start()
    try:
        for data, cause in [(bomb, "is compressed"), (claiming(saved, name, 2**31), "not fit")]:
            with pytest.raises(ValueError, match=cause):
                load(data)
        assert tracemalloc.get_traced_memory()[1] < 2 << 20
    finally:
        tracemalloc.stop()


def with_module(data, change):
    exported = jax.export.deserialize(bytearray(member(data, PROGRAM)))
    changed = dataclasses.replace(exported, mlir_module_serialized=change(exported))
    return with_checksum(zipped(data, {PROGRAM: bytes(changed.serialize())}))


def with_text(data, change):
    def changed(exported):
        text = change(exported.mlir_module())
        with mlir.make_ir_context():
            version = stablehlo.get_current_version()
            return stablehlo.serialize_portable_artifact(ir.Module.parse(text), version, True)

    return with_module(data, changed)


@pytest.mark.parametrize("target", ["xla_ffi_python_cpu_callback", "jax_mkl_of_a_later_release"])
def test_custom_call_that_is_not_allowed(saved, load, target):
    with pytest.raises(ValueError, match=f"uses the custom call {target}"):
        load(with_text(saved, lambda text: text.replace("jax_mkl_packed_conv", target)))


WITH_A_TRANSFER = """
func.func @main(%x: tensor<f32>, %token: !stablehlo.token) -> !stablehlo.token {
  %0 = "stablehlo.outfeed"(%x, %token) : (tensor<f32>, !stablehlo.token) -> !stablehlo.token
  return %0 : !stablehlo.token
}
"""


def test_transfer_to_the_host(saved, load):
    with pytest.raises(ValueError, match=r"uses the op stablehlo\.outfeed"):
        load(with_text(saved, lambda _: WITH_A_TRANSFER))


@pytest.mark.parametrize("kept", [0, 3, 40, -40])
def test_module_that_is_cut_under_a_right_checksum(saved, load, kept):
    with pytest.raises(ValueError, match="program that this JAX cannot read"):
        load(with_module(saved, lambda exported: exported.mlir_module_serialized[:kept]))


def test_stablehlo_is_the_oldest_jaxs_and_a_later_one_is_named(saved, load):
    def later(exported):
        assert b"StableHLO_v1.17.0" in exported.mlir_module_serialized
        return exported.mlir_module_serialized.replace(b"_v1.17.0", b"_v9.17.0").replace(
            b"custom_call_v", b"custom_call_w"
        )

    with pytest.raises(ValueError, match=f"cannot read. It was saved with .* {jax.__version__}"):
        load(with_module(saved, later))
