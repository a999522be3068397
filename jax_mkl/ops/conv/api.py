"""The public functions: they check their arguments and bind a primitive."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_mkl.core import arguments
from jax_mkl.core.activation import Activation, ActivationLike, parse_activation
from jax_mkl.core.arguments import Ints, Layout
from jax_mkl.core.primitive import Op
from jax_mkl.core.window import Padding, Pads, Window, parse_window
from jax_mkl.ops.conv import primitives
from jax_mkl.ops.conv.formulas import Epilogue
from jax_mkl.ops.conv.geometry import Geometry, Shape, transposed_window


def conv(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    strides: Ints = 1,
    padding: Padding = "SAME",
    dilation: Ints = 1,
    groups: int = 1,
    residual: ArrayLike | None = None,
    activation: ActivationLike = None,
    data_format: str = "channels_last",
) -> jax.Array:
    """``activation(conv(x, w) + bias + residual)``, over 1 to 3 spatial axes.

    Args:
        x: The input, with any number of leading batch axes.
        w: ``(*window, in // groups, out)``, or ``(out, in // groups, *window)`` for
            channels-first.
        bias: One value for each output channel, or a scalar.
        strides: An int, or one for each spatial axis.
        padding: ``"SAME"``, ``"SAME_LOWER"``, ``"VALID"``, an int, or an int or a ``(low, high)``
            pair for each spatial axis. Negative padding crops.
        dilation: The spacing of the window's taps.
        groups: Channels are split into this many independent groups. As many groups as input
            channels make a depthwise convolution.
        residual: Anything that broadcasts to the result.
        activation: A name such as ``"relu"`` or ``"gelu"``, or a ``(low, high)`` clamp.
        data_format: ``"channels_last"``, ``"channels_first"``, or a layout such as ``"NCHW"``.

    Example:
        >>> import jax.numpy as jnp, jax_mkl
        >>> x, w = jnp.ones((8, 32, 32, 3)), jnp.ones((3, 3, 3, 16))
        >>> jax_mkl.conv(x, w, jnp.zeros(16), strides=2, activation="relu").shape
        (8, 16, 16, 16)
    """
    layer = _Layer.parse("conv", x, w, bias, residual, activation)
    shapes = _Shapes.parse("conv", layer.x.shape, layer.w.shape, groups, data_format)
    geometry = shapes.geometry(strides, padding, dilation)
    return layer.apply(primitives.forward, geometry, shapes.layout)


def conv_transpose(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    strides: Ints = 1,
    padding: Padding = "SAME",
    dilation: Ints = 1,
    groups: int = 1,
    activation: ActivationLike = None,
    transpose_kernel: bool = False,
    use_consistent_padding: bool = False,
    output_padding: Ints = 0,
    data_format: str = "channels_last",
) -> jax.Array:
    """``jax.lax.conv_transpose``, with groups, a bias and an activation as in ``conv``.

    Args:
        transpose_kernel: ``w`` is the filter of the convolution that this is the gradient of, so
            its ``out`` is the channels of ``x``. PyTorch's weights are like that.
        use_consistent_padding: Integer padding is that convolution's padding, as in PyTorch.
            Otherwise it is added around the dilated input.
        output_padding: Lengthens each spatial axis of the result at its high end.

    Example:
        >>> import jax.numpy as jnp, jax_mkl
        >>> x, w = jnp.ones((2, 8, 8, 16)), jnp.ones((4, 4, 16, 3))
        >>> jax_mkl.conv_transpose(x, w, strides=2).shape
        (2, 16, 16, 3)
    """
    op = "conv_transpose"
    layer = _Layer.parse(op, x, w, bias, None, activation)
    adjoint = arguments.flag(op, "transpose_kernel", transpose_kernel)
    consistent = arguments.flag(op, "use_consistent_padding", use_consistent_padding)
    shapes = _Shapes.parse(op, layer.x.shape, layer.w.shape, groups, data_format, adjoint=adjoint)
    geometry = shapes.geometry(strides, padding, dilation)
    extra = arguments.per_axis(op, "output_padding", output_padding, geometry.rank, minimum=0)
    pads = _dilated_input_padding(geometry.window, padding, consistent)
    pads = tuple((low, high + more) for (low, high), more in zip(pads, extra, strict=True))
    window, sizes = transposed_window(
        replace(geometry.window, padding=pads), geometry.input_spatial
    )
    geometry = replace(geometry, window=window, input_spatial=sizes)
    if not adjoint:
        layer = replace(layer, w=geometry.adjoint_filter(layer.w))
    return layer.apply(primitives.input_grad, geometry, shapes.layout)


def conv_input_grad(
    dy: ArrayLike,
    w: ArrayLike,
    input_shape: Sequence[int],
    *,
    strides: Ints = 1,
    padding: Padding = "SAME",
    dilation: Ints = 1,
    groups: int = 1,
    data_format: str = "channels_last",
) -> jax.Array:
    """The gradient of ``conv`` for an input of ``input_shape``, given that of its result.

    Example:
        >>> import jax.numpy as jnp, jax_mkl
        >>> dy, w = jnp.ones((1, 2, 1)), jnp.ones((3, 1, 1))
        >>> jax_mkl.conv_input_grad(dy, w, (1, 4, 1), padding="VALID").ravel().tolist()
        [1.0, 2.0, 2.0, 1.0]
    """
    op = "conv_input_grad"
    dy, w = _promote(op, dy=dy, w=w)
    shapes = _Shapes.parse(op, _shape(op, "input_shape", input_shape), w.shape, groups, data_format)
    geometry = shapes.geometry(strides, padding, dilation)
    shapes.check_cotangent(dy, geometry)
    return _Layer(op, dy, w).apply(primitives.input_grad, geometry, shapes.layout)


def conv_filter_grad(
    x: ArrayLike,
    dy: ArrayLike,
    filter_shape: Sequence[int],
    *,
    strides: Ints = 1,
    padding: Padding = "SAME",
    dilation: Ints = 1,
    groups: int = 1,
    data_format: str = "channels_last",
) -> jax.Array:
    """The gradient of ``conv`` for weights of ``filter_shape``, given that of its result.

    Example:
        >>> import jax.numpy as jnp, jax_mkl
        >>> x, dy = jnp.arange(4.0).reshape(1, 4, 1), jnp.ones((1, 2, 1))
        >>> jax_mkl.conv_filter_grad(x, dy, (3, 1, 1), padding="VALID").ravel().tolist()
        [1.0, 3.0, 5.0]
    """
    op = "conv_filter_grad"
    x, dy = _promote(op, x=x, dy=dy)
    shapes = _Shapes.parse(
        op, x.shape, _shape(op, "filter_shape", filter_shape), groups, data_format
    )
    geometry = shapes.geometry(strides, padding, dilation)
    shapes.check_cotangent(dy, geometry)
    x, dy = (_channels_last(array, shapes.layout) for array in (x, dy))
    return primitives.filter_grad(x, dy, geometry=geometry, bias=False)[0]


def dense(
    x: ArrayLike, w: ArrayLike, bias: ArrayLike | None = None, *, activation: ActivationLike = None
) -> jax.Array:
    """``activation(x @ w + bias)``, where ``w`` is ``(in, out)``.

    Example:
        >>> import jax.numpy as jnp, jax_mkl
        >>> w = jnp.array([[1.0, -1.0], [2.0, -2.0]])
        >>> jax_mkl.dense(jnp.ones(2), w, activation="relu").tolist()
        [3.0, 0.0]
    """
    layer = _Layer.parse("dense", x, w, bias, None, activation)
    if layer.w.ndim != 2 or layer.x.shape[-1:] != layer.w.shape[:1]:
        raise ValueError(
            "dense: w must be (in, out), where in is the last axis of x, but x has shape "
            f"{layer.x.shape} and w has shape {layer.w.shape}"
        )
    geometry = Geometry(Window((), (), (), ()), ())
    return layer.apply(primitives.forward, geometry, Layout(channels_last=True, spatial_rank=0))


def _promote(op: str, **named: Any) -> list[Any]:
    """The arrays in their common dtype. None stays None, except for the two factors."""
    arrays = [
        None if value is None and index > 1 else arguments.real_array(op, name, value)
        for index, (name, value) in enumerate(named.items())
    ]
    dtype = jnp.result_type(*(array for array in arrays if array is not None))
    return [None if array is None else array.astype(dtype) for array in arrays]


def _shape(op: str, name: str, value: Any) -> Shape:
    if not arguments.is_sequence(value):
        raise TypeError(f"{op}: {name} must be a sequence of integers, got {value!r}")
    return tuple(
        n if jax.export.is_symbolic_dim(n) else arguments.integer(op, name, n, 0, within=value)
        for n in value
    )


def _channels_last(x: jax.Array, layout: Layout) -> jax.Array:
    return jnp.moveaxis(x, layout.channel_axis(x.ndim), -1)


def _in_layout(shape: Shape, layout: Layout) -> Shape:
    """A channels-last shape as the caller would see it."""
    axis = layout.channel_axis(len(shape))
    return (*shape[:axis], shape[-1], *shape[axis:-1])


def _dilated_input_padding(window: Window, padding: Padding, consistent: bool) -> Pads:
    """The padding that lax's transposed convolution puts around its dilated input."""
    name = padding.upper() if isinstance(padding, str) else None
    pads = []
    for extent, stride, pair in zip(window.extent, window.strides, window.padding, strict=True):
        if name == "VALID":
            pair = (extent - 1, max(extent, stride) - 1)
        elif name:
            total = extent + stride - 2
            low = extent - 1 if stride >= extent else (total + 1) // 2
            pair = (low, total - low) if name == "SAME" else (total - low, low)
        elif consistent:
            pair = (extent - 1 - pair[0], extent - 1 - pair[1])
        pads.append(pair)
    return tuple(pads)


@dataclass(frozen=True)
class _Shapes:
    """The shapes of an input and a filter that fit each other."""

    op: str
    x: Shape
    w: Shape
    groups: int
    layout: Layout

    @staticmethod
    def parse(
        op: str, x: Shape, w: Shape, groups: Any, data_format: Any, *, adjoint: bool = False
    ) -> "_Shapes":
        channels_last, spelled_rank = arguments.parse_data_format(op, data_format)
        groups = arguments.integer(op, "groups", groups, 1)
        rank = len(w) - 2
        form = "(*window, in // groups, out)" if channels_last else "(out, in // groups, *window)"

        def require(condition: bool, problem: str) -> None:
            if not condition:
                raise ValueError(
                    f"{op}: {problem}: the input has shape {x} and the filter {w}, read as {form} "
                    f"with groups={groups} and data_format={data_format!r}"
                )

        require(1 <= rank <= 3, "the filter must have 1 to 3 spatial axes")
        require(spelled_rank in (None, rank), f"data_format must have {rank} spatial axes")
        require(len(x) > rank, f"the input must have {rank} spatial axes and a channel axis")
        layout = Layout(channels_last, rank)
        inputs, outputs = w[-2:] if channels_last else w[1::-1]
        require(outputs % groups == 0, "groups must divide the filter's out")
        channels = outputs if adjoint else inputs * groups
        require(x[layout.channel_axis(len(x))] == channels, f"the input needs {channels} channels")
        shapes = _Shapes(op, x, w, groups, layout)
        require(0 not in shapes.window, "the window must not be empty")
        return shapes

    @property
    def window(self) -> Shape:
        return self.w[:-2] if self.layout.channels_last else self.w[2:]

    def geometry(self, strides: Ints, padding: Padding, dilation: Ints) -> Geometry:
        spatial = self.layout.spatial_shape(self.x)
        window = parse_window(self.op, spatial, self.window, strides, padding, dilation)
        return Geometry(window, spatial, self.groups, not self.layout.channels_last)

    def check_cotangent(self, dy: jax.Array, geometry: Geometry) -> None:
        result = (*geometry.leading(self.x), *geometry.output_spatial, geometry.channels(self.w)[1])
        if dy.shape != _in_layout(result, self.layout):
            raise ValueError(
                f"{self.op}: dy has shape {dy.shape}, but an input of shape {self.x} and a filter "
                f"of shape {self.w} give a result of shape {_in_layout(result, self.layout)}"
            )


@dataclass(frozen=True)
class _Layer:
    """Operands of one dtype, with their epilogue."""

    op: str
    x: jax.Array
    w: jax.Array
    bias: jax.Array | None = None
    residual: jax.Array | None = None
    activation: Activation | None = None

    @staticmethod
    def parse(op: str, x: Any, w: Any, bias: Any, residual: Any, activation: Any) -> "_Layer":
        arrays = _promote(op, x=x, w=w, bias=bias, residual=residual)
        parsed = parse_activation(op, activation, arrays[0].dtype)
        if not parsed.is_clamp:
            arrays = [None if array is None else arguments.inexact(array) for array in arrays]
        return _Layer(op, arrays[0], arrays[1], arrays[2], arrays[3], parsed)

    def apply(self, primitive: Op, geometry: Geometry, layout: Layout) -> jax.Array:
        x, bias, residual = _channels_last(self.x, layout), self.bias, self.residual
        (result,) = primitive.results(x, self.w, geometry=geometry, epilogue=Epilogue())
        if bias is not None:
            if bias.shape not in ((), (1,), result.shape[-1:]):
                raise ValueError(
                    f"{self.op}: bias must have shape {result.shape[-1:]} for a filter of shape "
                    f"{self.w.shape}, got {bias.shape}"
                )
            bias = arguments.broadcast_to(bias, result.shape[-1:])
        if residual is not None:
            shape = _in_layout(result.shape, layout)
            pairs = zip(residual.shape[::-1], shape[::-1], strict=False)
            if residual.ndim > len(shape) or any(size not in (1, full) for size, full in pairs):
                raise ValueError(
                    f"{self.op}: residual has shape {residual.shape}, which does not broadcast to "
                    f"the result's {shape}"
                )
            residual = _channels_last(arguments.broadcast_to(residual, shape), layout)
        y = primitives.apply_filter(
            primitive, x, self.w, bias, residual, self.activation, geometry=geometry
        )
        return jnp.moveaxis(y, -1, layout.channel_axis(y.ndim))
