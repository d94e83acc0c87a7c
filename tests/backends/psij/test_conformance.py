import pytest

from tests.support.suite import SuiteWithKernel

pytestmark = pytest.mark.filterwarnings("ignore:The job store")


class TestLocal(SuiteWithKernel):
    @pytest.fixture
    def options(self, psij_installed):
        return {"backend": "psij:local"}


@pytest.mark.slurm
class TestSlurm(SuiteWithKernel):
    @pytest.fixture
    def options(self, psij_installed, slurm):
        return {"backend": "psij:slurm"}
