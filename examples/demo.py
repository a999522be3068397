"""Train a small CNN on handwritten digits, then time a ResNet's first max-pool against stock JAX.

All of it is stock JAX but for `jax_mkl.enable()`. Needs Optax, and scikit-learn for its images.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jax_mkl

EPOCHS = 12
BATCH = 32
OPTIMIZER = optax.adam(3e-3)
CHANNELS_LAST = ("NHWC", "HWIO", "NHWC")

Parameters = list[tuple[Array, Array]]  # each layer's weights and bias


def initial_parameters() -> Parameters:
    shapes = [(3, 3, 1, 32), (3, 3, 32, 64), (2 * 2 * 64, 10)]
    keys = jax.random.split(jax.random.key(0), len(shapes))
    he_normal = jax.nn.initializers.he_normal()
    return [(he_normal(k, s), jnp.zeros(s[-1])) for k, s in zip(keys, shapes, strict=True)]


def max_pool(x: Array, size: int, padding: int = 0) -> Array:
    sides = ((0, 0), (padding, padding), (padding, padding), (0, 0))
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, size, size, 1), (1, 2, 2, 1), sides)


def network(parameters: Parameters, x: Array) -> Array:
    """Logits of 8x8x1 images: twice convolution, layer norm, ReLU and pool, then a dense layer."""
    *convolutions, (dense_w, dense_b) = parameters
    for w, b in convolutions:
        x = lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=CHANNELS_LAST) + b
        x = max_pool(jax.nn.relu(jax.nn.standardize(x)), 2)
    return x.reshape(len(x), -1) @ dense_w + dense_b


def cross_entropy(parameters: Parameters, images: Array, labels: Array) -> Array:
    logits = network(parameters, images)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


@jax.jit
def step(parameters: Parameters, state: Any, images: Array, labels: Array) -> Any:
    loss, gradients = jax.value_and_grad(cross_entropy)(parameters, images, labels)
    updates, state = OPTIMIZER.update(gradients, state)
    return optax.apply_updates(parameters, updates), state, loss


def train() -> None:
    digits = load_digits()
    pixels = (digits.images[..., None] / 16).astype(np.float32)
    images, held_out_images, labels, held_out_labels = train_test_split(
        pixels, digits.target, test_size=0.2, stratify=digits.target, random_state=0
    )
    print(f"Training a CNN on {len(images):,} handwritten digits")
    parameters = initial_parameters()
    state = OPTIMIZER.init(parameters)
    rng = np.random.default_rng(0)
    for epoch in range(1, EPOCHS + 1):
        start = time.perf_counter()
        losses = []
        for batch in rng.choice(len(images), (len(images) // BATCH, BATCH), replace=False):
            parameters, state, loss = step(parameters, state, images[batch], labels[batch])
            losses.append(float(loss))
        seconds = time.perf_counter() - start
        print(
            f"  epoch {epoch:2}/{EPOCHS}  loss {np.mean(losses):.4f}  {seconds:.2f} s", flush=True
        )
    predictions = np.argmax(jax.jit(network)(parameters, held_out_images), axis=1)
    accuracy = np.mean(predictions == held_out_labels)
    print(f"Accuracy on {len(held_out_labels)} held-out digits: {accuracy:.1%}")


@jax.jit
def pool_with_gradient(x: Array, dy: Array) -> tuple[Array, Array]:
    y, pullback = jax.vjp(lambda x: max_pool(x, 3, padding=1), x)
    return y, pullback(dy)[0]


def median_milliseconds(function: Callable[..., Any], *arguments: Array) -> float:
    seconds = []
    for _ in range(7):
        start = time.perf_counter()
        jax.block_until_ready(function(*arguments))
        seconds.append(time.perf_counter() - start)
    return 1e3 * statistics.median(seconds)


def compare_with_stock_jax() -> None:
    print("\nA ResNet's first max-pool (32x112x112x64, window 3, stride 2) and its gradient")
    rng = np.random.default_rng(0)
    x = jnp.array(rng.standard_normal((32, 112, 112, 64), np.float32))
    dy = jnp.array(rng.standard_normal((32, 56, 56, 64), np.float32))
    ours = pool_with_gradient.lower(x, dy).compile()
    jax_mkl.disable()
    stock = pool_with_gradient.lower(x, dy).compile()

    (y, dx), (stock_y, stock_dx) = ours(x, dy), stock(x, dy)
    np.testing.assert_array_equal(y, stock_y)
    # Where windows overlap, their gradients may be added in another order.
    np.testing.assert_allclose(dx, stock_dx, rtol=0, atol=1e-5)
    print("  outputs and gradients agree", flush=True)

    stock_ms, our_ms = median_milliseconds(stock, x, dy), median_milliseconds(ours, x, dy)
    print(f"  stock JAX {stock_ms:7.1f} ms")
    print(f"  jax_mkl   {our_ms:7.1f} ms")
    print(f"Speed-up on this machine: {stock_ms / our_ms:.1f}x")


if __name__ == "__main__":
    jax_mkl.enable()
    train()
    compare_with_stock_jax()
