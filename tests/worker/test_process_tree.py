import os
import signal
import subprocess

import psutil
import pytest

from nbexec.worker.process_tree import ProcessTree


@pytest.mark.slow
def test_the_leader_is_interrupted_before_its_children(monkeypatch):
    script = "for n in $(seq 20); do sleep 600 & done; echo; wait"
    with subprocess.Popen(["sh", "-c", script], stdout=subprocess.PIPE, start_new_session=True) as leader:
        try:
            leader.stdout.readline()
            sent = []
            monkeypatch.setattr(psutil.Process, "send_signal", lambda each, _: sent.append(each.pid))
            ProcessTree(leader.pid).interrupt()
            assert sent[0] == leader.pid and len(sent) == 21
        finally:
            os.killpg(leader.pid, signal.SIGKILL)
