"""The models of the benchmarks and the examples are the ones that they claim to be."""

import jax

from benchmarks.suites import mixed_models
from tests.libraries import library

in_flax = library("benchmarks.suites._mixed.in_flax")


def test_the_vision_transformer_has_the_published_number_of_weights():
    row = mixed_models.SUITE.rows[0]
    one, two = (
        sum(w.size for w in jax.tree.leaves(in_flax.variables(model, row.batch(row.shape))))
        for model in (in_flax.ViT(depth=1), in_flax.ViT(depth=2))
    )
    assert one + (in_flax.ViT.depth - 1) * (two - one) == 5_717_416
