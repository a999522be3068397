"""Whether a layer is faster in int8."""

from jax_mkl.serving.layers import FrozenLayer


def why_slower(layer: FrozenLayer, reads_bytes: bool, writes_bytes: bool) -> str | None:
    return None
