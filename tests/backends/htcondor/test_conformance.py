import os

import pytest

from tests.support.sites import leave_store
from tests.support.suite import SuiteWithKernel

pytestmark = [
    pytest.mark.htcondor,
    pytest.mark.filterwarnings("ignore:The job store", "ignore:HTCondor runs root"),
]


class TestHTCondor(SuiteWithKernel):
    transfer = "NO"

    @pytest.fixture
    def scratch(self, shared):
        return shared

    @pytest.fixture
    def home(self, pool, tmp_path):
        yield tmp_path / "store"
        leave_store(tmp_path / "store")

    @pytest.fixture
    def options(self, pool, python):
        return {"backend": "htcondor", "python": python, "native": {"should_transfer_files": self.transfer}}


if os.geteuid():  # root's jobs go by file transfer in any case

    class TestFileTransfer(TestHTCondor):
        transfer = "YES"
