import subprocess
import sys

import pytest

from nbexec.observing import system_calls

START = """
from nbexec.observing.system_calls import Observer
print(bool(Observer.start(print, with_looks=True)))
"""


@pytest.mark.kernel_matrix  # the import is in Python 3.15's `send_fds`
@pytest.mark.slow
def test_no_import_waits_for_an_observer_that_cannot_answer_yet():
    if not system_calls.is_available():
        pytest.skip("needs seccomp's notifications")
    assert subprocess.check_output([sys.executable, "-c", START], text=True, timeout=60) == "True\n"
