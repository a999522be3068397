import pytest


@pytest.fixture(autouse=True)
def _compile_quickly(quick_compiles):
    pass
