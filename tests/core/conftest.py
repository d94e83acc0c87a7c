import pytest

from nbexec.client import registry
from tests.support.minimal import Minimal


@pytest.fixture(autouse=True)
def _own_store(store_dir):
    registry.register("minimal", Minimal)


@pytest.fixture(params=["local", "minimal"])
def backend(request):
    return request.param
