"""A Blocked that any release stored must open. Add files to stored/, and never change one."""

import copy
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_mkl
from tests.arrays.checks import assert_blocked, assert_same, blocked

STORED = Path(__file__).parent / "stored"
X = np.arange(2 * 11 * 3, dtype=np.float32).reshape(2, 11, 3)
FORMAT = (
    '{"version": 1, "kind": "channel_blocks", "layout": "nCw8c", "plain": "NCW", '
    '"channels": 11, "spatial": [3]}'
)
PACKED = (
    '{"version": 1, "kind": "packed_weights", "layout": "packed", "plain": "IO", '
    '"shape": [2, 3], "data_shape": [8], "descriptor": [1, -2]}'
)


def test_a_stored_pickle_opens():
    x = pickle.loads((STORED / "blocked_v1.pickle").read_bytes())
    assert isinstance(x.data, jax.Array)
    assert_same(jax_mkl.to_plain(x), X)


def test_stored_leaves_open():
    with np.load(STORED / "blocked_v1.npz") as file:
        data, text = file[".data"], str(file["format"])
    template = jax.eval_shape(lambda: jax_mkl.reorder(X, "NCW", "nCw8c"))
    ((path, _),), structure = jax.tree.flatten_with_path(template)
    assert jax.tree_util.keystr(path) == ".data"
    for x in (structure.unflatten([data]), jax_mkl.Blocked(data, text)):
        assert_same(jax_mkl.to_plain(x), X)


def test_an_exported_program_takes_and_gives_a_blocked():
    x = blocked(X, "NCW", 8)
    with jax_mkl.backend("xla"):
        stored = jax.export.export(jax.jit(lambda a: jax_mkl.add(a, 1)))(x).serialize()
    # The name and the text are all that an older program holds of the class.
    assert b"jax_mkl.Blocked" in stored
    assert FORMAT.encode() in stored
    assert_blocked(jax.export.deserialize(stored).call(x), X + 1, "NCW", 8)


def test_pickles_name_nothing_private():
    x = jax_mkl.Blocked(jnp.asarray(blocked(X.astype(jnp.bfloat16), "NCW", 8).data), FORMAT)
    stored = pickle.dumps(x)
    assert b"jax_mkl.core" not in stored
    assert b"jax._src" not in stored
    for twin in (pickle.loads(stored), copy.copy(x), copy.deepcopy(x)):
        assert_blocked(twin, X.astype(jnp.bfloat16), "NCW", 8)
    assert pickle.loads(pickle.dumps(jax.tree.structure(x))) == jax.tree.structure(x)


def test_packed_weights_keep_their_descriptor():
    w = pickle.loads(pickle.dumps(jax_mkl.Blocked(np.ones((4, 8)), PACKED)))
    assert (w.format, w.shape) == (PACKED, (4, 2, 3))
    with pytest.raises(TypeError, match="max_pool: x cannot be packed weights"):
        jax_mkl.max_pool(w, 1)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "needs a newer jax_mkl"),
        ("nCw8c", "nChw8c", "format must be"),
        ("11", "-1", "format must be"),
        ("[3]", "3", "format must be"),
        ("channel_blocks", "other", "format must be"),
        ("{", "", "format must be"),
    ],
)
def test_other_formats_are_refused(old, new, message):
    with pytest.raises(ValueError, match=message):
        jax_mkl.Blocked(None, FORMAT.replace(old, new))
