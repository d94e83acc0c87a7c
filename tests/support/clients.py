"""Fixtures for tests in which this process is the client. Import them into a folder's conftest.py."""

import pytest

from nbexec.client import registry
from tests.support.minimal import Minimal


@pytest.fixture(autouse=True)
def own_store(store_dir):
    registry.register("minimal", Minimal)


@pytest.fixture(params=["local", "minimal"])
def backend(request):
    return request.param
