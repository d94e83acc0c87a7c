import pytest

from nbexec.testing import BackendSuite
from tests.support.sites import leave_store

pytestmark = pytest.mark.ssh


class TestOverSsh(BackendSuite):
    @pytest.fixture
    def scratch(self, shared):
        return shared

    @pytest.fixture
    def home(self, sshd, tmp_path):
        yield tmp_path / "store"
        leave_store(tmp_path / "store")

    @pytest.fixture
    def options(self, sshd):
        return {"backend": "local", "host": "cluster"}
