"""Pooling against TensorFlow Lite's interpreter."""

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import jax_mkl
from tests.support import run

POOLS = {
    "AVERAGE_POOL_2D": lambda *args, **options: jax_mkl.avg_pool(
        *args, **options, count_include_pad=False
    ),
    "MAX_POOL_2D": jax_mkl.max_pool,
    "L2_POOL_2D": jax_mkl.l2_pool,
}
RANGES = {"NONE": None, "RELU": (0, np.inf), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1)}
GEOMETRIES = [((2, 2), (2, 2), "VALID"), ((3, 2), (2, 1), "SAME")]
SCALE = 0.125


def _filled(table, **fields):
    made = getattr(schema, f"{table}T")()
    for name, value in fields.items():
        assert hasattr(made, name)
        setattr(made, name, value)
    return made


def _interpret(operator, x, zero_point, activation, window, strides, padding):
    quantization = _filled("QuantizationParameters", scale=[SCALE], zeroPoint=[zero_point])
    tensor = _filled(
        "Tensor",
        shape=list(x.shape),  # The interpreter resizes the output.
        type=getattr(schema.TensorType, x.dtype.name.upper()),
        quantization=None if x.dtype == np.float32 else quantization,
    )
    options = _filled(
        "Pool2DOptions",
        padding=getattr(schema.Padding, padding),
        filterHeight=window[0],
        filterWidth=window[1],
        strideH=strides[0],
        strideW=strides[1],
        fusedActivationFunction=getattr(schema.ActivationFunctionType, activation),
    )
    ends = {"inputs": [0], "outputs": [1]}
    kind = schema.BuiltinOptions.Pool2DOptions
    node = _filled("Operator", builtinOptionsType=kind, builtinOptions=options, **ends)
    code = getattr(schema.BuiltinOperator, operator)
    model = _filled(
        "Model",
        version=3,
        operatorCodes=[_filled("OperatorCode", builtinCode=code, deprecatedBuiltinCode=code)],
        subgraphs=[_filled("SubGraph", tensors=[tensor, tensor], operators=[node], **ends)],
        buffers=[_filled("Buffer")],
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    interpreter = Interpreter(
        model_content=bytes(builder.Output()),
        experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    )
    interpreter.allocate_tensors()
    interpreter.set_tensor(0, x)
    interpreter.invoke()
    return interpreter.get_tensor(1)


@pytest.mark.usefixtures("quick_compiles")
@pytest.mark.parametrize("backend", ["onednn", "native", "xla"], indirect=True)
@pytest.mark.parametrize(("dtype", "zero_point"), [("float32", 0), ("int8", -5), ("uint8", 120)])
def test_pools_agree_with_tensorflow_lite(dtype, zero_point, backend):
    codes = np.random.default_rng(0).integers(-120, 128, (2, 6, 7, 17))
    floats = dtype == "float32"
    x = (codes * SCALE if floats else codes + zero_point).astype(dtype)
    # TensorFlow Lite has no L2 pool of integers.
    cases = [
        (operator, activation, GEOMETRIES[(index + turn) % 2])
        for turn, operator in enumerate(list(POOLS)[: 2 + floats])
        for index, activation in enumerate(RANGES)
    ]

    def clamp(activation):
        if RANGES[activation] is None:
            return None
        return activation.lower() if floats else np.divide(RANGES[activation], SCALE) + zero_point

    results = run(lambda a: [POOLS[op](a, *at, activation=clamp(f)) for op, f, at in cases], x)
    for actual, (operator, activation, geometry) in zip(results, cases, strict=True):
        expected = _interpret(operator, x, zero_point, activation, *geometry)
        np.testing.assert_allclose(actual, expected, rtol=1e-6, strict=True)
