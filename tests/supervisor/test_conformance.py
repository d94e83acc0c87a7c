import pytest

from nbexec.testing import BackendSuite
from tests.support.minimal import Minimal
from tests.support.suite import SuiteWithKernel


class TestLocal(SuiteWithKernel):
    @pytest.fixture
    def options(self, _isolated, store_dir):
        return {"backend": "local"}


class TestLocalSpawned(BackendSuite):
    """The path that macOS takes: a new interpreter for each job."""

    @pytest.fixture
    def options(self, _isolated, store_dir, monkeypatch):
        monkeypatch.setenv("NBEXEC_START_METHOD", "spawn")
        return {"backend": "local"}


class TestMinimal(BackendSuite):
    backend = Minimal
