"""The single-op rules that ``enable`` and ``accelerate`` share.

``RULES[primitive](*operand_types, backend=..., **equation.params)`` gives a ``Replacement``, or
``Declined`` wherever the replacement would not be a custom call. No rule raises, even under a
forced backend: the model's author did not ask for our ops. Rules take more keywords:

    differentiated   The program also holds this op's derivative. A max-pool then makes the same
                     call as its derivative does, and XLA merges the two.
    lowering         No transformation will follow. An op that is only worth taking for the sake
                     of its derivative is then declined.
"""

from collections.abc import Callable, Mapping
from functools import partial

from jax import lax
from jax.extend.core import Primitive

from jax_mkl.core.routing import Declined
from jax_mkl.ops.pool.geometry import Reduction
from jax_mkl.rewrite.rules import conv, pool, product
from jax_mkl.rewrite.rules.replacement import Replacement

__all__ = ["RULES", "Declined", "Replacement", "Rule"]

Rule = Callable[..., Replacement | Declined]

RULES: Mapping[Primitive, Rule] = {
    lax.conv_general_dilated_p: conv.conv_general_dilated,
    lax.dot_general_p: product.dot_general,
    lax.reduce_window_max_p: partial(pool.reduce_window, Reduction.MAX),
    lax.reduce_window_min_p: partial(pool.reduce_window, Reduction.MIN),
    lax.reduce_window_sum_p: partial(pool.reduce_window, Reduction.SUM),
    lax.select_and_scatter_add_p: pool.select_and_scatter_add,
    # Forward mode's select_and_gather_add has no rule: XLA breaks its ties in another order.
}
