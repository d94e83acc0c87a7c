import pytest

from tests.support.suite import SuiteWithKernel

pytestmark = [pytest.mark.slurm, pytest.mark.filterwarnings("ignore:The job store")]


class TestSlurm(SuiteWithKernel):
    @pytest.fixture
    def options(self, slurm):
        return {"backend": "slurm"}
