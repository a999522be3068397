"""Convolution, its gradients, and the dense layer: a convolution with no spatial axes."""

from jax_mkl.ops.conv.api import conv, conv_filter_grad, conv_input_grad, conv_transpose, dense
from jax_mkl.ops.conv.lax_api import conv_general_dilated
from jax_mkl.ops.conv.weights import pack_weights

__all__ = [
    "conv",
    "conv_filter_grad",
    "conv_general_dilated",
    "conv_input_grad",
    "conv_transpose",
    "dense",
    "pack_weights",
]
