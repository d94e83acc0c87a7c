"""The supervisor is started ahead of the first job, and user code does not notice."""

import subprocess

import nbexec
from nbexec.supervisor import backend


def test_it_is_spawned_before_user_code_can_open_a_file_that_it_would_share(store_dir, monkeypatch):
    spawned = []

    class Noting(subprocess.Popen):
        def __init__(self, argv, **options):
            super().__init__(argv, **options)
            spawned.append(" ".join(argv))

    monkeypatch.setattr(subprocess, "Popen", Noting)
    monkeypatch.setattr(backend, "_SPAWN_WAIT_S", 60)
    executor = nbexec.Executor()
    assert any("nbexec.supervisor.daemon" in argv for argv in spawned)
    assert executor.submit(abs, -1).result(60) == 1
