"""What ``jax.export`` keeps private, and a saved model needs."""

from collections.abc import Set
from typing import Any

from jax_mkl.core.compat import late


def stable_targets() -> Set[str]:
    """The custom calls that ``jax.export`` allows."""
    return frozenset(late("jax._src.export._export", "_CUSTOM_CALL_TARGETS_GUARANTEED_STABLE"))


def constraints_of(scope: Any) -> list[str]:
    return [constraint.debug_str for constraint in scope._explicit_constraints]
