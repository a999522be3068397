"""What a model keeps when it is saved and loaded."""

import collections
import dataclasses
import enum
import os
import stat
import zipfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_mkl
from jax_mkl.serving.file import program
from tests.serving.support import (
    assert_close,
    block,
    block_weights,
    counting_new_bytes,
    drawn,
    free,
    images,
    packed_layers,
)
from tests.support import ROOT, run_python

WEIGHTS = block_weights()
stock = jax.jit(partial(block, WEIGHTS))
Pair = collections.namedtuple("Pair", "second first")


@partial(jax.tree_util.register_dataclass, data_fields=["logits", "hidden"], meta_fields=["power"])
@dataclasses.dataclass
class Output:
    logits: object
    hidden: object
    power: int = 1


@jax.tree_util.register_pytree_node_class
class Table(collections.UserDict):
    """JAX knows its values only by their positions."""

    def tree_flatten(self):
        return list(self.values()), tuple(self)

    @classmethod
    def tree_unflatten(cls, keys, values):
        return cls(zip(keys, values, strict=True))


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass
class Signed:
    x: object
    sign: object

    def tree_flatten(self):
        return [self.x], self.sign

    @classmethod
    def tree_unflatten(cls, sign, children):
        return cls(*children, sign)


@dataclasses.dataclass(frozen=True)
class Settings:
    names: frozenset
    scale: int = dataclasses.field(repr=False)


class Mode(enum.Enum):
    ADD = 0
    NEGATE = 1


@pytest.fixture(scope="module")
def frozen():
    return jax_mkl.freeze(partial(block, WEIGHTS), free("batch, 8, 8, 32"))


@pytest.fixture(scope="module")
def path(frozen, tmp_path_factory):
    frozen.save(path := tmp_path_factory.mktemp("saved") / "block.zip")
    return path


@pytest.fixture(scope="module")
def loaded(path):
    return jax_mkl.load(path)


@pytest.fixture
def reloaded(tmp_path):
    def through_a_file(fn, *args, **options):
        jax_mkl.freeze(fn, *args, **options).save(str(tmp_path / "model"))
        return jax_mkl.load(str(tmp_path / "model"))

    return through_a_file


def test_free_batch_runs_on_packed_kernels(loaded):
    assert isinstance(loaded, jax_mkl.Frozen)
    for batch in (1, 3):
        assert_close(loaded(images(batch)), stock(images(batch)))
    assert packed_layers(loaded, images(1)) == 2


def test_inside_jit_and_vmap(loaded):
    x = images(6).reshape(3, 2, 1, 8, 8, 32)
    found = jax.jit(jax.vmap(jax.vmap(loaded), in_axes=1))(x)
    assert_close(found, stock(images(6)).reshape(3, 2, 1, 256).swapaxes(0, 1))


def test_threads_make_their_first_calls_at_once(path):
    model, inputs = jax_mkl.load(path), [images(3, seed=seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(model, inputs)), list(map(stock, inputs)))


def test_grad_is_refused_as_before_saving(frozen, loaded):
    def refusal(model):
        with pytest.raises(TypeError, match="has no derivative") as caught:
            jax.grad(lambda x: model(x).sum())(images(1))
        return str(caught.value)

    assert refusal(loaded) == refusal(frozen)


def test_explain_has_the_saved_rows(frozen, loaded):
    before, after = frozen.explain(), loaded.explain()
    assert [(row.op, row.layer, row.dtype) for row in after if row.dtype] == [
        ("conv", 0, np.float32),
        ("dense", 1, np.float32),
    ]
    assert repr(after).startswith(repr(before))
    assert loaded.explain(images(1)).rows == after.rows
    with pytest.raises(ValueError, match="before saving"):
        after.profile()


def test_saving_again_gives_the_same_bytes(loaded, path, tmp_path):
    loaded.save(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == path.read_bytes()


def test_file_is_a_zip_with_the_weights_once_and_no_paths(path):
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
        weights = archive.getinfo("jax_mkl.arrays").file_size
    assert weights >= WEIGHTS["conv"].nbytes + WEIGHTS["head"].nbytes
    assert path.stat().st_size < weights + 10_000
    assert os.fsencode(ROOT) not in path.read_bytes()


def test_loaded_model_holds_one_copy_and_outlives_its_file(path, tmp_path):
    (copy := tmp_path / "copy").write_bytes(path.read_bytes())
    with counting_new_bytes() as new_bytes:
        model = jax_mkl.load(copy)
        copy.write_bytes(b"")
        found = np.array(model(images(1)))
        assert new_bytes() < 1.2 * path.stat().st_size
    assert_close(found, stock(images(1)))


def test_containers_keep_their_structure(reloaded):
    def fn(inputs, pair, nothing):
        x, (y, z) = inputs["x"], inputs["rest"]
        ordered = collections.OrderedDict(b=x + y, a=z)
        return {"list": [x * pair.first, None], "by": {2: pair.second, 1: ()}, "ordered": ordered}

    args = {"x": drawn(3), "rest": [drawn(3, seed=1), drawn(2)]}, Pair(drawn(4), drawn(1)), None
    assert_close(reloaded(fn, *args)(*args), fn(*args))


def test_classes_become_named_tuples(reloaded):
    def fn(state):
        return Output(state.logits**state.power, Pair(state.hidden, -state.hidden))

    x, y = drawn(3), drawn(2)
    model = reloaded(fn, Output(x, y, power=2))
    stand_in = collections.namedtuple("Any", "hidden logits")(y, x)
    for state in (Output(x, y, power=2), {"logits": x, "hidden": y}, stand_in):
        found = model(state)
        assert (type(found).__name__, found._fields) == ("Output", ("logits", "hidden"))
        assert_close([found.logits, found.hidden.first, found.hidden[0]], [x**2, -y, y])
    with pytest.raises(ValueError, match=r"args\[0\] is .*\(3,\), and was saved as .*\(2,\)"):
        model(Output(x, y, power=3))


def test_mapping_that_hides_its_keys_from_jax_goes_by_them(reloaded):
    model = reloaded(lambda t: Table(difference=t["a"] - t["b"]), Table(a=0.0, b=0.0))
    assert model(Table(b=1.0, a=3.0)) == model({"a": 3.0, "b": 1.0}) == {"difference": 2}
    with pytest.raises(ValueError, match=r"the keys \['a', 'c'\]"):
        model(Table(a=3.0, c=1.0))


def test_static_field_that_has_become_none_is_refused(reloaded):
    model = reloaded(lambda signed: -signed.x if signed.sign else signed.x, Signed(0.0, "-"))
    assert model(Signed(2.0, "-")) == model((2.0,)) == -2
    with pytest.raises(ValueError, match=r"was saved as .* the static fields '-'"):
        model(Signed(2.0, None))


def test_static_value_is_known_by_all_its_fields_and_in_any_order(reloaded):
    # These collide in a small set, which then keeps them in the order of their arrival.
    one_way, other_way = frozenset([0, 8]), frozenset([8, 0])
    assert repr(one_way) != repr(other_way)
    model = reloaded(lambda x, settings: x * settings.scale, 0.0, Settings(one_way, 2))
    assert model(3.0, Settings(other_way, 2)) == 6
    with pytest.raises(ValueError, match=r"scale=3\), and was saved as .*scale=2"):
        model(3.0, Settings(one_way, 3))


def test_static_arguments_and_numbers(reloaded):
    def fn(x, scale, count, mode, name, flag):
        assert (name, flag) == ("name", True)
        return (-x if mode is Mode.NEGATE else x) * scale + count

    x = drawn(3)
    model = reloaded(fn, x, 0.5, 1, Mode.NEGATE, "name", True)
    assert_close(model(x, 2.0, 7, Mode.NEGATE, "name", True), 7 - 2 * x)
    assert_close(model(x, 3, np.int32(7), Mode.NEGATE, "name", True), 7 - 3 * x)
    for args, cause in [
        ((2.0, 7, Mode.ADD, "name", True), r"args\[3\] is <Mode.ADD: 0>"),
        ((2.0, 7, Mode.NEGATE, "name", False), "is False, and was saved as True"),
        ((2.0, 7, Mode.NEGATE, "name", 1), "is an array, and was saved as True"),
        ((2.0, 7.5, Mode.NEGATE, "name", True), r"args\[2\] is float32\[\]"),
    ]:
        with pytest.raises(ValueError, match=cause):
            model(x, *args)


def test_keys_and_ops_that_xla_expands(reloaded):
    keys = jax.random.split(jax.random.key(1), 4096)

    def fn(key, index, x):
        noise = jax.random.key_data(keys[index]) ^ jax.random.key_data(key)
        return key, noise, lax.erf(x), lax.top_k(x, 2)

    args = jax.random.key(2), 5, drawn(6)
    key, *found = reloaded(fn, *args)(*args)
    assert key == args[0]
    assert_close(found, list(jax.jit(fn)(*args)[1:]))


def test_program_with_an_op_that_the_oldest_stablehlo_lacks(reloaded, monkeypatch, tmp_path):
    monkeypatch.setattr(program, "_STABLEHLO_VERSION", "0.9.0")
    assert_close(reloaded(lax.erf, drawn(3))(drawn(3)), lax.erf(drawn(3)))
    assert b"StableHLO_v0.9.0" not in (tmp_path / "model").read_bytes()


def test_bfloat16_and_integer_weights(reloaded):
    w, table = drawn(64, 64), np.arange(8192).astype(np.int8).reshape(128, 64)

    def fn(ids):
        return (jnp.asarray(table)[ids].astype(np.float32) @ w).astype(jnp.bfloat16)

    ids = np.arange(0, 128, 9, dtype=np.int32)
    model = reloaded(fn, free("count", np.int32), dtype=jnp.bfloat16)
    assert_close(model(ids), (table[ids] @ w).astype(jnp.bfloat16), 2e-2)


def test_float64_needs_x64_where_it_is_loaded(reloaded, tmp_path, path):
    w, x = drawn(64, 64).astype(np.float64) / 3, drawn(2, 64).astype(np.float64)
    with jax.enable_x64(True):
        assert_close(reloaded(lambda x: x @ w, x)(x), x @ w, 1e-12)
        found = jax_mkl.load(path)(images(1))
    assert_close(found, stock(images(1)))
    with pytest.raises(ValueError, match=r"float64 arrays.*jax_enable_x64"):
        jax_mkl.load(tmp_path / "model")


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ((images(1, size=9),), r"args\[0\] is float32\[1, 9, 9, 32\].*symbolic_shape"),
        ((images(1)[0],), r"args\[0\] is float32\[8, 8, 32\]"),
        ((images(1).astype(np.float16),), r"args\[0\] is float16"),
        ((images(0),), r"its arrays are float32\[0, 8, 8, 32\]"),
        (([images(1)],), "is a list with length 1, and was saved as an array"),
        ((None,), "is None"),
        ((), "length 0, and was saved as a tuple with length 1"),
    ],
)
def test_call_that_does_not_fit_is_told_what_was_saved(loaded, args, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        loaded(*args)
    assert "(float32[batch, 8, 8, 32],)" in str(caught.value)


def test_keywords_are_refused(loaded):
    with pytest.raises(TypeError, match=r"\['x'\] must be given by position"):
        loaded(x=images(1))


def calls_back(x):
    return jax.pure_callback(np.sin, x, x)


def prints(x):
    jax.debug.print("{}", x)
    return x


def calls_a_stranger(x):
    return jax.ffi.ffi_call("not_ours", x)(x)


@pytest.mark.parametrize(
    ("fn", "args", "error", "cause"),
    [
        (calls_back, (), ValueError, "calls back into Python"),
        (prints, (), ValueError, "calls back into Python"),
        (calls_a_stranger, (), ValueError, "not_ours"),
        (lambda x, f: f(x), (lambda x: x,), TypeError, r"args\[1\] holds <function"),
        (lambda x: {(1, 2): x}, (), TypeError, "keys of the result must be strings or numbers"),
        (lambda x: Table({0: x, "a": x}), (), TypeError, "load could not read"),
    ],
)
def test_what_a_file_cannot_hold_is_refused(fn, args, error, cause, tmp_path):
    with pytest.raises(error, match=cause):
        jax_mkl.freeze(fn, drawn(3), *args).save(tmp_path / "model")
    assert not any(tmp_path.iterdir())


def test_dtype_that_jax_export_may_lack_is_kept_or_named(reloaded):
    try:
        outcome = reloaded(lambda x: x.astype(jnp.int2), 1)(1).dtype.name
    except TypeError as error:
        outcome = str(error)
    assert outcome in ("int2", "save: jax.export cannot store arrays of int2")


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_failed_save_leaves_the_old_file_and_nothing_else(loaded, tmp_path, monkeypatch, error):
    def fail(_):
        raise error

    (old := tmp_path / "model").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(error)):
        loaded.save(old)
    assert (list(tmp_path.iterdir()), old.read_bytes()) == ([old], b"old")


def test_permissions_and_links_are_as_for_any_file(loaded, path, tmp_path):
    (plain := tmp_path / "plain").touch()
    assert path.stat().st_mode == plain.stat().st_mode
    plain.chmod(0o640)
    (link := tmp_path / "link").symlink_to(plain)
    loaded.save(link)
    assert link.is_symlink()
    assert (stat.S_IMODE(plain.stat().st_mode), plain.read_bytes()) == (0o640, path.read_bytes())


def test_bad_paths(loaded, tmp_path):
    (folder := tmp_path / "folder").mkdir()
    os.mkfifo(pipe := tmp_path / "pipe")
    for use in (loaded.save, jax_mkl.load):
        with pytest.raises(FileNotFoundError, match="missing/model"):
            use(tmp_path / "missing/model")
        with pytest.raises(IsADirectoryError):
            use(folder)
        with pytest.raises(ValueError, match="regular file"):
            use(pipe)
        with pytest.raises(TypeError, match="path must be a str"):
            use(3)
    with pytest.raises(IsADirectoryError):
        loaded.save(f"{tmp_path}/missing/")
    assert sorted(tmp_path.iterdir()) == [folder, pipe]


ON_TWO_DEVICES = """
import sys, jax, numpy as np, jax_mkl
from functools import partial
from jax.sharding import NamedSharding, PartitionSpec
from tests.serving.support import assert_close, block, block_weights, images
jax.config.update("jax_num_cpu_devices", 2)
mesh = jax.make_mesh((2,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
x = jax.device_put(images(2), NamedSharding(mesh, PartitionSpec("data")))
with jax.set_mesh(mesh):
    frozen = jax_mkl.freeze(partial(block, block_weights()), x)
    with jax_mkl.backend("xla"):
        frozen.save(sys.argv[2])
model, expected = jax_mkl.load(sys.argv[1]), block(block_weights(), images(2))
assert_close([model(x), model(jax.device_put(x, jax.devices()[1]))], [expected] * 2)
"""


def test_files_pass_between_processes_with_other_devices(path, tmp_path):
    run_python("-c", ON_TWO_DEVICES, str(path), str(tmp_path / "model"))
    model = jax_mkl.load(tmp_path / "model")
    assert_close(model(images(2)), stock(images(2)))
    assert packed_layers(model, images(2))
