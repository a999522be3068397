import pytest


@pytest.fixture(autouse=True)
def _quickly(quick_compiles):
    """Also for what the libraries compile while they build a model."""
