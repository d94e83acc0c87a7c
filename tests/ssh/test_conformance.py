import pytest

from tests.support.sites import leave_store
from tests.support.suite import SuiteWithKernel

pytestmark = pytest.mark.ssh


class TestOverSsh(SuiteWithKernel):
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
