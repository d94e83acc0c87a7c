import pytest

from nbexec.testing import BackendSuite

pytestmark = [pytest.mark.slurm, pytest.mark.filterwarnings("ignore:The job store")]


class TestSlurm(BackendSuite):
    @pytest.fixture
    def options(self, slurm):
        return {"backend": "slurm"}
