import importlib.util

import pytest

from tests.support.rigs import require


@pytest.fixture
def psij_installed():
    require(importlib.util.find_spec("psij"), "needs PSI/J: the extra `psij`")
