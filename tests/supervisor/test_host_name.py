import os

from tests.support.clusters import client
from tests.support.rigs import installed, require


def test_jobs_run_after_the_machine_has_got_another_name():
    """A laptop takes its name from each network that it joins."""
    require(os.geteuid() == 0 and installed("unshare"), "only root can give a process a host name of its own")
    code = """
        import socket
        from nbexec.system import processes
        socket.sethostname("renamed")
        jobs = [nbexec.Executor(**more).submit(abs, -1) for more in ({}, {"env": {"A": "1"}}, {"ranks": 1})]
        print(*(job.result(30) for job in jobs), {job.as_dict()["host"] for job in jobs} == {processes.HOST})
    """
    assert client(code, under=["unshare", "--uts"]) == ["1", "1", "1", "True"]
