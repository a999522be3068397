import pytest

from tests.pool.conftest import quick_compiles  # noqa: F401


@pytest.fixture(autouse=True)
def _always_quick(quick_compiles):  # noqa: F811
    pass
