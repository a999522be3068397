"""A network written with jax_mkl's ops, fused as far as they allow."""

import jax_mkl
from benchmarks.suites._models.networks import EPSILON, MOMENTUM


def apply(network, weights, statistics, x):
    updated = {}

    def convolve(layer, x, residual=None):
        x = jax_mkl.conv(
            x,
            weights[layer.name]["kernel"],
            weights[layer.name].get("bias"),
            strides=layer.stride,
            padding=layer.size // 2,
            groups=layer.groups,
        )
        if not layer.norm:
            return x
        name = layer.norm_name
        x, mean, var = jax_mkl.batch_norm(
            x, **weights[name], epsilon=EPSILON, residual=residual, activation=layer.activation
        )
        updated[name] = {
            key: MOMENTUM * statistics[name][key] + (1 - MOMENTUM) * value
            for key, value in {"mean": mean, "var": var}.items()
        }
        return x

    for block in network.blocks:
        *first, last = block.layers
        skipped = convolve(block.shortcut, x) if block.shortcut else x
        for layer in first:
            x = convolve(layer, x)
        x = convolve(last, x, skipped if block.residual else None)
        if block.pool:
            # A ReLU commutes with the maximum, and its gradient costs nothing there.
            x = jax_mkl.max_pool(x, *block.pool, activation=None if last.norm else last.activation)
    return x.mean((1, 2)) @ weights["head"]["kernel"] + weights["head"]["bias"], updated
