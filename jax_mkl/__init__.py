"""oneDNN kernels as JAX primitives, for neural networks on a CPU."""

from jax_mkl._version import __version__
from jax_mkl.core.allocator import keep_freed_memory
from jax_mkl.core.backend import backend
from jax_mkl.core.blocked import Blocked
from jax_mkl.core.export import export
from jax_mkl.core.info import info
from jax_mkl.core.tuning.tuner import autotune
from jax_mkl.ops.add import add
from jax_mkl.ops.attention.api import dot_product_attention
from jax_mkl.ops.conv import (
    conv,
    conv_filter_grad,
    conv_general_dilated,
    conv_input_grad,
    conv_transpose,
    dense,
    pack_weights,
)
from jax_mkl.ops.extrema.reduce import reduce_max, reduce_min
from jax_mkl.ops.int8.layers import quantized_conv, quantized_dense
from jax_mkl.ops.int8.scales import dequantize, quantize
from jax_mkl.ops.layout.reorder import reorder, to_plain
from jax_mkl.ops.layout.slice import slice
from jax_mkl.ops.norm.channel_norms import batch_norm, group_norm
from jax_mkl.ops.norm.row_norms import layer_norm, rms_norm
from jax_mkl.ops.norm.softmax import softmax
from jax_mkl.ops.pool.adaptive import adaptive_avg_pool, adaptive_max_pool
from jax_mkl.ops.pool.sliding import avg_pool, l2_pool, max_pool, min_pool
from jax_mkl.ops.pool.winners import (
    max_pool_backward,
    max_pool_forward,
    max_pool_with_argmax,
    max_unpool,
)
from jax_mkl.ops.recurrent.api import gru, lstm
from jax_mkl.ops.resize.api import resize
from jax_mkl.rewrite.accelerate import accelerate
from jax_mkl.rewrite.enable import disable, enable
from jax_mkl.rewrite.explain import explain
from jax_mkl.serving.file.loading import load
from jax_mkl.serving.freeze import freeze
from jax_mkl.serving.frozen import Frozen

__all__ = [
    "Blocked",
    "Frozen",
    "__version__",
    "accelerate",
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "add",
    "autotune",
    "avg_pool",
    "backend",
    "batch_norm",
    "conv",
    "conv_filter_grad",
    "conv_general_dilated",
    "conv_input_grad",
    "conv_transpose",
    "dense",
    "dequantize",
    "disable",
    "dot_product_attention",
    "enable",
    "explain",
    "export",
    "freeze",
    "group_norm",
    "gru",
    "info",
    "keep_freed_memory",
    "l2_pool",
    "layer_norm",
    "load",
    "lstm",
    "max_pool",
    "max_pool_backward",
    "max_pool_forward",
    "max_pool_with_argmax",
    "max_unpool",
    "min_pool",
    "pack_weights",
    "quantize",
    "quantized_conv",
    "quantized_dense",
    "reduce_max",
    "reduce_min",
    "reorder",
    "resize",
    "rms_norm",
    "slice",
    "softmax",
    "to_plain",
]
