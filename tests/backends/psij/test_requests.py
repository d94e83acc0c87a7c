"""What PBS and LSF are asked for."""

from pathlib import Path

import pytest

from nbexec.backends import JobSpec
from nbexec.backends.psij import lsf, pbs
from nbexec.store.layout import Layout

# Two ranks on each of three nodes, with four CPUs a rank.
SPREAD = Layout(nodes=3, ranks=6)
SPEC = JobSpec("id", "job", [], {}, Path(), Path(), cpus=4, mem=2**30 + 1, gpus=2, layout=SPREAD)


@pytest.mark.parametrize(
    ("is_torque", "request_"),
    [
        (False, "-l select=3:ncpus=8:mpiprocs=8:ngpus=2:mem=1025mb -l place=scatter"),
        (True, "-l nodes=3:ppn=8:gpus=2,mem=3075mb"),
    ],
)
def test_pbs_counts_memory_by_the_node_and_torque_by_the_job(is_torque, request_):
    assert " ".join(pbs.flags(SPEC, "job", {}, is_torque=is_torque)) == f"-N job -r n {request_}"


def test_a_users_own_chunks_are_not_repeated():
    assert "-l" not in pbs.flags(SPEC, "job", {"l": "select=2:ncpus=1"}, is_torque=False)


def test_lsf_counts_the_slots_of_the_whole_job():
    request = "-J job -rn -n 24 -R span[ptile=8] -M 1025MB -R rusage[mem=1025MB/host] -gpu num=2"
    assert " ".join(lsf.flags(SPEC, "job", {})) == request
