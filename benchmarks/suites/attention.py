"""`jax.nn.dot_product_attention` with its gradients, against PyTorch's fused kernel."""

from benchmarks.suite import Suite
from benchmarks.suites._attention import PEERS, Attention
from benchmarks.suites._one_line import ENABLE

SUITE = Suite(
    "Attention with its gradients: batch, length, heads and size",
    [
        Attention(16, 197, 12, 64),
        Attention(4, 512, 12, 64, padded=True),
        Attention(1, 2048, 8, 64, causal=True),
        Attention(1, 4096, 4, 40),
        Attention(128, 64, 4, 32),
        Attention(2, 512, 32, 64, key_heads=8),
    ],
    peers=PEERS,
    ours=ENABLE,
)
