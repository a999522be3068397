"""Random layers of bytes with all that surrounds their products: rounding, residuals and clamps."""

import math
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jax_mkl.core.activation import parse_activation
from jax_mkl.ops.conv.formulas import Epilogue
from jax_mkl.ops.int8.groups import arranged
from jax_mkl.ops.int8.primitive import Terms, quantized_conv
from jax_mkl.sweep import draws
from jax_mkl.sweep.conv import draw_problem, geometry_of
from jax_mkl.sweep.draws import chance, pick
from jax_mkl.sweep.experiment import Case, Expected, Experiment
from jax_mkl.sweep.oracles import int8
from jax_mkl.sweep.oracles.conv import Convolution
from jax_mkl.sweep.oracles.norm import ACTIVATIONS

# The last two are float32, whose range the layer is given or finds.
SOURCES = ("uint8", "int8", "given", "found")
# Powers of two keep the arithmetic exact, so that bytes must match bit for bit.
_X_SCALE, _OUT_SCALE, _RESIDUAL_SCALE = np.float32(2**-5), np.float32(2**-4), np.float32(2**-7)


def draw(random: np.random.Generator, scale: float) -> Case:
    problem = draw_problem(random, scale)
    if chance(random, 0.3):
        groups = min(pick(random, (*draws.CHANNELS, 600)), problem.shapes[0][-1] * 4)
        problem = replace(problem, inputs=1, outputs=1, groups=groups)
    elif chance(random, 0.3):
        rows = min(problem.batch * math.prod(problem.spatial), 600)
        problem = Convolution(rows, (), (), problem.inputs, problem.outputs)
    source, activation = pick(random, SOURCES), pick(random, [None, "relu", *ACTIVATIONS])
    exact = source != "found" and parse_activation("sweep", activation, np.float32).is_clamp
    result = pick(random, ("float32", "uint8", "uint8", "int8")) if exact else "float32"
    residual = pick(random, (None, None, "float32", "uint8", "int8"))
    return QuantizedLayer(problem, source, result, residual, activation)


def _zero_point(random: np.random.Generator, dtype: Any) -> np.int32:
    if np.dtype(dtype).kind == "f":
        return np.int32(0)
    return np.int32(np.iinfo(dtype).min + pick(random, (0, 3, 128, 131, 255)))


@dataclass(frozen=True)
class QuantizedLayer:
    """A dense layer has no spatial axes."""

    problem: Convolution
    source: str = "uint8"
    result: str = "float32"
    residual: str | None = None
    activation: Any = None

    def experiment(self, random: np.random.Generator) -> Experiment:
        x_shape, w_shape, y_shape = self.problem.shapes
        rounds = self.source in ("given", "found")
        size = math.ceil(math.log2(math.prod(w_shape[:-1])) / 2)
        terms = Terms(
            draws.any_bits(random, w_shape[-1:], np.int8).astype(np.float32) / 128,
            (2.0 ** -random.integers(7 + size, 10 + size, w_shape[-1])).astype(np.float32),
            _X_SCALE,
            _zero_point(random, np.uint8 if rounds else self.source),
            _OUT_SCALE,
            _zero_point(random, self.result),
            _RESIDUAL_SCALE,
            _zero_point(random, self.residual or np.float32),
        )
        w = draws.any_bits(random, w_shape, np.int8)
        rest: list[np.ndarray] = []
        if rounds:
            # Each example has a size and a centre of its own, and some are all zero.
            each = (x_shape[0], *[1] * (len(x_shape) - 1))
            x = draws.uniform(random, x_shape, np.float32) + draws.uniform(random, each, np.float32)
            x *= random.choice([0, 0.1, 1, 1, 3], each).astype(np.float32)
            rest.append(random.uniform(0.5, 2, x_shape[-1]).astype(np.float32))
            coding = (_X_SCALE, terms.x_zero_point) if self.source == "given" else None
            units, scales = int8.rounded(x * rest[0], coding)
        else:
            x = draws.any_bits(random, x_shape, self.source)
            units, scales = x - np.float64(terms.x_zero_point), _X_SCALE
        sums = self.problem.expected(units, w, np.zeros(y_shape))[0]
        y = sums.astype(np.float32) * (terms.w_scale * scales) + terms.bias
        if self.residual == "float32":
            rest.append(draws.uniform(random, y_shape, np.float32))
            y += rest[-1]
        elif self.residual:
            rest.append(draws.any_bits(random, y_shape, self.residual))
            y += (
                rest[-1].astype(np.float32) - np.float32(terms.residual_zero_point)
            ) * _RESIDUAL_SCALE
        y = ACTIVATIONS[self.activation](y.astype(np.float64))
        if self.result != "float32":
            y = int8.to_bytes(y / _OUT_SCALE, terms.out_zero_point, self.result)
        expected = {"y": Expected(y, examples=0)}
        return Experiment(self._layer, [x, w, *terms, *rest], expected, {0: 0} if rounds else {})

    def _layer(self, x: jax.Array, w: jax.Array, *rest: jax.Array) -> dict[str, jax.Array]:
        w, geometry = arranged(w, geometry_of(self.problem))
        activation = parse_activation("sweep", self.activation, np.float32)
        (y,) = quantized_conv(
            x,
            w,
            *rest,
            geometry=geometry,
            epilogue=Epilogue(True, bool(self.residual), activation),
            dtype=np.dtype(self.result),
            finds_ranges=self.source == "found",
        )
        return {"y": y}
