"""Reading the Dask backend's native options, which needs no cluster."""

import pytest

from nbexec.backends.dask.backend import _by_address, _resources
from nbexec.errors import OptionError


@pytest.mark.parametrize("text", ["GPU=1,MEMORY=4e9", "GPU=1, MEMORY=4e9", "GPU=1 MEMORY=4e9"])
def test_resources_are_read_as_dask_worker_reads_them(text):
    assert _resources({"resources": text}) == {"GPU": 1, "MEMORY": 4e9}


@pytest.mark.parametrize("text", ["GPU", "GPU=one", "GPU=1=2"])
def test_others_are_refused_with_an_example(text):
    with pytest.raises(OptionError, match="GPU=1,MEMORY"):
        _resources({"resources": text})


def test_each_job_is_asked_of_its_own_cluster():
    found = _by_address(["a@tcp://one:1", "b@tcp://two:1", "c@tcp://one:1"])
    assert found == {"tcp://one:1": ["a", "c"], "tcp://two:1": ["b"]}
