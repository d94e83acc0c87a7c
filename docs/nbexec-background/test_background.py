import pytest

from nbexec.testing import BackendSuite


class TestBackground(BackendSuite):
    @pytest.fixture
    def options(self):
        return {"backend": "background", "native": {"nice": 1}}
