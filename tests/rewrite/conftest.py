import pytest

import jax_mkl


@pytest.fixture
def lowered_calls(monkeypatch):
    """The targets of all that is lowered, also eagerly."""
    targets = []
    call = jax_mkl.core.custom_call.CustomCall.__call__

    def record(self, *operands):
        targets.append(self.target.removeprefix("jax_mkl_"))
        return call(self, *operands)

    monkeypatch.setattr(jax_mkl.core.custom_call.CustomCall, "__call__", record)
    return targets
