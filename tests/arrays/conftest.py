import pytest


@pytest.fixture(autouse=True)
def _always_quick(quick_compiles):
    pass
