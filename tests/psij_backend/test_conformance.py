import pytest

from nbexec.testing import BackendSuite

pytestmark = pytest.mark.filterwarnings("ignore:The job store")


class TestLocal(BackendSuite):
    @pytest.fixture
    def options(self, psij_installed):
        return {"backend": "psij:local"}


@pytest.mark.slurm
class TestSlurm(BackendSuite):
    @pytest.fixture
    def options(self, psij_installed, slurm):
        return {"backend": "psij:slurm"}
