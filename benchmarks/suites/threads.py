"""How the kernels scale from one of XLA's threads to all of them."""

from dataclasses import replace

from benchmarks.suite import JAX_MKL, Peer, Suite
from benchmarks.suites import convolution, normalisation
from benchmarks.suites._pool import TABLE

ONE_THREAD = Peer("one_thread", "jax_mkl, 1 thread", "jax_mkl", "jax_mkl", {"PJRT_NPROC": "1"})

SUITE = Suite(
    "Forward and gradients, on all cores and on one",
    [
        *(replace(row, gradient=True) for row in TABLE),
        *convolution.SUITE.rows,
        *normalisation.SUITE.rows,
    ],
    peers=(JAX_MKL, ONE_THREAD),
)
