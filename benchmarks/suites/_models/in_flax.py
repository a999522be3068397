"""A network in stock Flax linen."""

import flax.linen as nn

from benchmarks.suites._models.networks import EPSILON, MOMENTUM, Network


class Model(nn.Module):
    network: Network

    @nn.compact
    def __call__(self, x):
        for block in self.network.blocks:
            skipped = x
            for layer in block.layers:
                x = self.convolve(layer, x)
                if block.residual and layer is block.layers[-1]:
                    x += self.convolve(block.shortcut, skipped) if block.shortcut else skipped
                if layer.activation:
                    x = getattr(nn, layer.activation)(x)
            if block.pool:
                size, stride, padding = block.pool
                x = nn.max_pool(x, (size, size), (stride, stride), [(padding, padding)] * 2)
        return nn.Dense(self.network.classes, name="head")(x.mean((1, 2)))

    @nn.nowrap
    def convolve(self, layer, x):
        x = nn.Conv(
            layer.outputs,
            (layer.size, layer.size),
            layer.stride,
            layer.size // 2,
            feature_group_count=layer.groups,
            use_bias=not layer.norm,
            name=layer.name,
        )(x)
        if layer.norm:
            x = nn.BatchNorm(False, momentum=MOMENTUM, epsilon=EPSILON, name=layer.norm_name)(x)
        return x


def apply(network, weights, statistics, images):
    variables = {"params": weights, "batch_stats": statistics}
    return Model(network).apply(variables, images, mutable=["batch_stats"])
