"""The heavy ops that XLA keeps, each with the reason."""

from collections.abc import Callable, Iterator
from typing import Any

from jax_mkl.core import compat
from jax_mkl.core.backend import Backend
from jax_mkl.core.routing import element_count
from jax_mkl.rewrite import calls, labels
from jax_mkl.rewrite.graph import IDENTITIES, VIEWS, Node, Refusal, Value
from jax_mkl.rewrite.patterns import attention, dense, logsumexp, norms, pool, single
from jax_mkl.rewrite.patterns.reader import SUMS
from jax_mkl.rewrite.report.row import Row, row_of
from jax_mkl.rewrite.rules import RULES

_NOT_ENTERED = "accelerate does not enter this primitive, so the program in it runs as it is"
_LEFT_WITH_ITS_LAYER = "its layer was left to XLA, with its gradients, before those were taken"
_MOVING_RESIZE = "its scale or translation is an array, whose values are not known while tracing"
_NO_KERNEL = "jax_mkl has no kernel for it"
_SOFTMAX = "a stock softmax is not replaced"
_FROZEN_NORM = "its statistics are given and it is not folded, so XLA applies it in one pass"
_ROUNDED_NORM = "it rounds its statistics to 16 bits, where a kernel keeps them in float32"
_ALWAYS_HEAVY = frozenset(
    {"fft", "sort", "top_k", "approx_top_k", "ragged_dot_general"}
    | {"reduce_window", "select_and_scatter", "select_and_gather_add"}
    | {"cholesky", "eig", "eigh", "geqrf", "geqp3", "hessenberg", "householder_product", "lu"}
    | {"qr", "schur", "svd", "triangular_solve", "tridiagonal", "tridiagonal_solve"}
)
# These cost no more than a pass over what they move, and most move a few labels or counters.
_HEAVY_IF_LARGE = frozenset(
    {"gather", "scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max"}
    | {"cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"}
)
_LARGE = 2**16
_SQUARES = ("square", "integer_pow", "mul")
_SAME_ELEMENTS = VIEWS | IDENTITIES | {"convert_element_type"}


def kept_row(node: Node, backend: Backend) -> Row | None:
    """For a node that no kernel has replaced."""
    backend = labels.backend_of(node.scope) or backend
    if node.is_settled and _would_be_taken_alone(node, backend):
        op = product_name(node) if node.name == "dot_general" else node.name
        return row_of(op, node.inputs, node.outputs, reason=_LEFT_WITH_ITS_LAYER)
    if refusal := node.declined:
        if refusal.op == "norm" and not _is_a_spread(node.output):
            return None
        outputs = refusal.inputs if refusal.op.endswith("norm") else node.outputs
        return row_of(refusal.op, refusal.inputs, outputs, reason=refusal.reason)
    if node.name == "dot_general":
        return _product(node, backend)
    if node.name == "exp" and (name := _softmax_name(node)):
        reason = _SOFTMAX if name == "softmax" else logsumexp.WHAT_IS_TAKEN
        return row_of(name, node.inputs, node.outputs, reason=reason)
    if node.name in ("rsqrt", "sqrt") and (x := _normalised_by_given_spread(node)):
        return row_of("batch_norm", [x], [x], reason=_FROZEN_NORM)
    if node.name in ("rsqrt", "sqrt") and (x := _normalised_by_rounded_spread(node)):
        return row_of("norm", [x], [x], reason=_ROUNDED_NORM)
    if node.name in _ALWAYS_HEAVY or (node.name in _HEAVY_IF_LARGE and _moves_much(node)):
        return row_of(node.name, node.inputs, node.outputs, reason=_NO_KERNEL)
    if _hides_a_program(node):
        return row_of(node.name, node.inputs, node.outputs, reason=_NOT_ENTERED)
    return None


def _would_be_taken_alone(node: Node, backend: Backend) -> bool:
    """No pattern has looked at a node that an earlier rewrite left. This notes their refusals."""
    if node.name in norms.ANCHORS:
        if norm := norms.ask(node, backend):
            node.declined = Refusal(norm.op, norm.inputs[:1], _LEFT_WITH_ITS_LAYER)
        return False
    if node.name == "dot_general":
        if match := attention.ask(node, backend):
            node.declined = Refusal(match.op, node.inputs, _LEFT_WITH_ITS_LAYER)
        return backend != "xla" and dense.product_of(node) is not None
    # A sum of ones only counts an average's elements.
    counts = node.name in pool.REDUCTIONS and node.inputs[0].constant is not None
    return node.eqn.primitive in RULES and not counts and single.ask(node, backend) is not None


def is_in_a_resize(eqn: Any) -> bool:
    """A transposed equation has the traceback of the one that it is the gradient of."""
    traceback = eqn.source_info.traceback
    files = (code.co_filename for code in traceback.raw_frames()[0]) if traceback else ()
    return any(file.replace("\\", "/").endswith("jax/_src/image/scale.py") for file in files)


def product_name(node: Node) -> str:
    """What the ``dot_general`` that a node is, or replaces, is for."""
    (contracted, _), (batch, _) = node.params["dimension_numbers"]
    if is_in_a_resize(node.eqn):
        return "resize"
    if batch:
        return "batched_matmul"
    if node.kernel and len(node.inputs[1].shape) > 2:
        return "dense"  # Its weights have an axis for the heads.
    matrices = [value for value in node.inputs[:2] if len(value.shape) == 2]
    is_layer = len(contracted) == 1 and matrices and not any(map(_is_fixed, matrices))
    return "dense" if is_layer else "matmul"


def _is_fixed(matrix: Value) -> bool:
    """Whether the program makes it from nothing, as it does an interpolation or Fourier matrix."""
    return all(value.producer or value.literal is not None for value in _sources(matrix))


def _sources(value: Value, follows: Callable[[Value], bool] = lambda _: True) -> Iterator[Value]:
    """The value, and those that it is computed from by way of values that ``follows`` accepts."""
    seen, stack = {value}, [value]
    while stack:
        yield (value := stack.pop())
        fresh = set(filter(follows, value.producer.inputs if value.producer else ())) - seen
        seen |= fresh
        stack += fresh


def _product(node: Node, backend: Backend) -> Row | None:
    (contracted, _), _ = node.params["dimension_numbers"]
    if not contracted:
        return None  # It is an elementwise product.
    reason = dense.why_left(node, backend)
    if is_in_a_resize(node.eqn) and not any(map(_is_fixed, node.inputs)) and backend != "xla":
        reason = _MOVING_RESIZE
    return row_of(product_name(node), node.inputs, node.outputs, reason=reason)


def _readers(value: Value) -> Iterator[Node]:
    """Past whatever leaves the elements as they are."""
    for user in value.users:
        if user.name in _SAME_ELEMENTS:
            yield from _readers(user.output)
        else:
            yield user


def _softmax_name(exp: Node) -> str | None:
    """Exponentials are summed, and then divided by that sum, or its logarithm is taken."""
    readers = list(_readers(exp.output))
    for total in (node for node in readers if node.name == "reduce_sum"):
        for node in _readers(total.output):
            if node.name == "div" and node in readers:
                return "softmax"
            if node.name in ("log", "abs"):
                return "logsumexp"
    return None


def _is_a_spread(root: Value) -> bool:
    """An optimiser takes roots too: of one sum over all gradients, and of each element."""
    count = element_count(root.aval)
    sources = _sources(root, lambda value: element_count(value.aval) == count)
    return bool(root.shape) and any(v.producer and v.producer.name in SUMS for v in sources)


def _normalised_by_given_spread(root: Node) -> Value | None:
    """The array, if this is the root of a stored variance with one entry for each channel."""
    variance = root.inputs[0].producer
    if variance is None or variance.name != "add" or sum(n != 1 for n in root.output.shape) != 1:
        return None
    if not all(value.constant is not None or _is_given(value) for value in variance.inputs):
        return None
    channels, values = element_count(root.output.aval), [root.output]
    for value in values:
        for node in (node for node in _readers(value) if node.name in ("mul", "div")):
            if element_count(node.output.aval) == channels:
                values.append(node.output)
            elif node.output.shape in (operand.shape for operand in node.inputs):
                return node.output
    return None


def _normalised_by_rounded_spread(root: Node) -> Value | None:
    """The array, if this is a 16-bit root of a sum of its squares. No pattern reads such a cast."""
    if root.output.dtype.itemsize != 2 or not root.output.shape:
        return None
    count = element_count(root.output.aval)
    for value in _sources(root.output, lambda value: element_count(value.aval) == count):
        if value.producer and value.producer.name in SUMS:
            node = value.producer.inputs[0].producer
            while node and node.name in _SAME_ELEMENTS:
                node = node.inputs[0].producer
            if node and node.name in _SQUARES and len(set(node.inputs)) == 1:
                return node.inputs[0]
    return None


def _is_given(value: Value) -> bool:
    node = value.producer
    return node is None or (node.name in _SAME_ELEMENTS and _is_given(node.inputs[0]))


def _moves_much(node: Node) -> bool:
    moved = node.inputs[2] if node.name.startswith("scatter") else node.output
    return element_count(moved.aval) >= _LARGE


def _hides_a_program(node: Node) -> bool:
    is_entered = node.elementwise or calls.programs_in(node.name, node.params)
    return not is_entered and any(map(_works_on_arrays, compat.programs_among(node.params)))


def _works_on_arrays(jaxpr: Any) -> bool:
    """A function of scalars, such as the one that a scatter combines with, has nothing to miss."""
    made = (var for eqn in jaxpr.eqns for var in eqn.outvars)
    held = compat.programs_among([eqn.params for eqn in jaxpr.eqns])
    return any(
        getattr(var.aval, "shape", None) != () for var in (*jaxpr.constvars, *jaxpr.invars, *made)
    ) or any(map(_works_on_arrays, held))
