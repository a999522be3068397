"""The layers in TensorFlow's own ops, which its graph optimiser hands to oneDNN."""

import tensorflow as tf

from benchmarks.suites._models.layers import EPSILON, MOMENTUM, Layers, padding


def _activate(x, activation):
    if activation == "gelu":
        return tf.nn.gelu(x, approximate=True)
    return getattr(tf.nn, activation)(x) if activation else x


def _spatial(x):
    return list(range(1, x.shape.rank - 1))


class TensorFlow(Layers):
    """Works on mirrored images, with mirrored kernels (`mirrored`).

    TensorFlow leaves oneDNN when given explicit padding, and `"SAME"` pads a strided layer at the
    high end where the networks pad the low end. Mirrored, the two are the same problem.
    """

    def __init__(self, weights, statistics):
        self.weights, self.statistics = weights, dict(statistics)

    def conv(self, name, x, outputs, size, stride=1, *, depthwise=False, bias=False):
        kernel = self.weights[name]["kernel"]
        mode = "SAME" if padding(size) else "VALID"
        if size < stride:
            x = x[:, stride - size :, stride - size :]  # Mirrored, the unread pixels come first.
        if depthwise:
            kernel = tf.reshape(kernel, (size, size, outputs, 1))
            x = tf.nn.depthwise_conv2d(x, kernel, (1, stride, stride, 1), mode)
        else:
            x = tf.nn.convolution(x, kernel, stride, mode)
        return tf.nn.bias_add(x, self.weights[name]["bias"]) if bias else x

    def upsample(self, name, x, outputs):
        own = self.weights[name]
        # `lax` reads a transposed convolution's window the other way round.
        window = [axis - 1 for axis in _spatial(x)]
        kernel = tf.linalg.matrix_transpose(tf.reverse(own["kernel"], window))
        shape = (x.shape[0], *(2 * size for size in x.shape[1:-1]), outputs)
        return tf.nn.bias_add(tf.nn.conv_transpose(x, kernel, shape, 2, "VALID"), own["bias"])

    def dense(self, name, x, outputs, activation=None):
        own = self.weights[name]
        rows = tf.nn.bias_add(tf.reshape(x, (-1, x.shape[-1])) @ own["kernel"], own["bias"])
        return tf.reshape(_activate(rows, activation), (*x.shape[:-1], outputs))

    def batch_norm(self, name, x, activation=None, residual=None):
        own, running = self.weights[name], self.statistics[name]
        x, mean, var = tf.compat.v1.nn.fused_batch_norm(
            x,
            own["scale"],
            own["bias"],
            running["mean"],
            running["var"],
            EPSILON,
            "NHWC" if x.shape.rank == 4 else "NDHWC",
            exponential_avg_factor=1 - MOMENTUM,
        )
        self.statistics[name] = {"mean": mean, "var": var}
        return _activate(x if residual is None else x + residual, activation)

    def layer_norm(self, name, x):
        own = self.weights[name]
        mean, var = tf.nn.moments(x, [-1], keepdims=True)
        return tf.nn.batch_normalization(x, mean, var, own["bias"], own["scale"], EPSILON)

    def scale(self, name, x):
        return x * self.weights[name]["scale"]

    def max_pool(self, x, size, activation=None):
        mode = "SAME" if padding(size) else "VALID"
        return tf.nn.max_pool(_activate(x, activation), size, 2, mode)

    def avg_pool(self, x):
        return tf.nn.avg_pool(x, 2, 2, "VALID")

    def mean(self, x):
        return tf.reduce_mean(x, _spatial(x))

    def gate(self, x, gates):
        return x * gates[:, None, None, :]

    def join(self, x, y):
        return tf.concat([x, y], -1)


def mirrored(weights):
    """Reverse the window of every kernel, or of its gradient."""

    def mirror(array):
        return array[(slice(None, None, -1),) * (array.ndim - 2)].copy()

    return tf.nest.map_structure(mirror, weights)


def step(network, weights, statistics, images, labels):
    layers = TensorFlow(weights, statistics)
    with tf.GradientTape() as tape:
        tape.watch(weights)
        logits = network(layers, images)
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
    return loss, tape.gradient(loss, weights), layers.statistics
