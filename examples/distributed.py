"""Data-parallel training over several processes, with `jax.distributed` and Gloo.

    python examples/distributed.py --processes 2

starts that many copies of itself on this machine. On a cluster, start one on each machine with its
own `--process-id`, and the first one's address as `--coordinator`. Needs scikit-learn.
"""

import argparse
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

import jax_mkl

BATCH = 128
LEARNING_RATE = 0.1
CHANNELS_LAST = ("NHWC", "HWIO", "NHWC")


def initial_weights() -> list[np.ndarray]:
    rng = np.random.default_rng(0)  # The same in every process.
    shapes = [(3, 3, 1, 32), (3, 3, 32, 64), (64, 10)]
    return [np.float32(rng.normal(0, np.prod(shape[:-1]) ** -0.5, shape)) for shape in shapes]


def loss(weights: list[Array], x: Array, labels: Array) -> Array:
    for w in weights[:-1]:
        x = lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=CHANNELS_LAST)
        # Batch norm's statistics are those of all processes' images.
        x = jax.nn.relu(jax.nn.standardize(x, (0, 1, 2)))
        x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    logits = x.mean((1, 2)) @ weights[-1]
    return -jnp.mean(jnp.sum(jax.nn.log_softmax(logits) * labels, axis=1))


@jax.jit
def step(weights: list[Array], x: Array, labels: Array) -> tuple[list[Array], Array]:
    value, gradients = jax.value_and_grad(loss)(weights, x, labels)
    return [w - LEARNING_RATE * g for w, g in zip(weights, gradients, strict=True)], value


def train(steps: int) -> None:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = np.float32(digits.images[..., None] / 16)
    labels = np.eye(10, dtype=np.float32)[digits.target]
    mesh = jax.make_mesh((jax.device_count(),), ("data",))
    split, whole = (NamedSharding(mesh, spec) for spec in (PartitionSpec("data"), PartitionSpec()))
    weights = [jax.make_array_from_process_local_data(whole, w) for w in initial_weights()]
    rng = np.random.default_rng(1)
    for index in range(steps):
        batch = rng.choice(len(images), BATCH, replace=False)
        mine = np.split(batch, jax.process_count())[jax.process_index()]
        shards = [jax.make_array_from_process_local_data(split, a[mine]) for a in (images, labels)]
        with jax.set_mesh(mesh):
            weights, value = step(weights, *shards)
        if jax.process_index() == 0:
            print(f"step {index} loss {float(value):.6f}", flush=True)
    jax.block_until_ready(weights)


def start_local_processes(count: int) -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, *sys.argv, "--coordinator", address, "--process-id"]
    processes = [subprocess.Popen([*command, str(index)]) for index in range(count)]
    return max(abs(process.wait()) for process in processes)


def main() -> None:
    parser = argparse.ArgumentParser(description="Data-parallel training over several processes.")
    parser.add_argument("--processes", type=int, default=2, help=f"must divide {BATCH}")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--process-id", type=int)
    parser.add_argument("--coordinator", metavar="HOST:PORT")
    options = parser.parse_args()
    if options.processes < 1 or BATCH % options.processes:
        parser.error(f"--processes must divide {BATCH}, got {options.processes}")
    if options.processes > 1:
        if options.process_id is None:
            sys.exit(start_local_processes(options.processes))
        jax.config.update("jax_cpu_collectives_implementation", "gloo")
        jax.distributed.initialize(
            options.coordinator,
            options.processes,
            options.process_id,
            cluster_detection_method="deactivate",
            coordinator_bind_address=options.coordinator,
        )
    train(options.steps)


if __name__ == "__main__":
    jax_mkl.enable()
    main()
