"""Residents under real schedulers."""

import pytest

from tests.resident.test_life import LOOP, assert_goes_on, began, start
from tests.resident.test_values import BIG, ON, held
from tests.support.kernel import Kernel
from tests.support.rigs import public_folder


@pytest.fixture
def kernel(slurm, prelude):
    with public_folder() as folder:
        env = {"XDG_CONFIG_HOME": str(folder), "NBEXEC_POLL_INTERVAL": "0.5s"}
        with Kernel(folder, env=env) as kernel:
            kernel.run(prelude)
            yield kernel


@pytest.mark.slurm
@pytest.mark.parametrize("backend", ["slurm", "psij:slurm"])
def test_it_holds_one_allocation_until_it_is_released(kernel, slurm, prelude, backend):
    kernel.until(lambda: not slurm.queue(), what="the jobs of earlier tests to leave the queue")
    start(kernel, f"-b {backend} --time 10m" + " --gpus 1" * (backend == "slurm"))
    kernel.run(
        f"{ON} -n slow\nwhere = os.environ['SLURM_JOB_ID'], os.environ.get('CUDA_VISIBLE_DEVICES')\n{LOOP}"
    )
    began(kernel)
    kernel.run("%jobs stop slow")
    native_id, gpu = kernel.value("where")
    assert slurm.queue() == [native_id] == [kernel.value("resident().native_id")]
    assert gpu == ("0" if backend == "slurm" else None)
    kernel.restart(kill=True)
    kernel.run(f"{prelude}\n%jobs attach $on")
    assert_goes_on(kernel, same_process=True)
    assert "It saved `big`" in kernel.run("%jobs cancel $on").stdout
    kernel.until(lambda: not slurm.queue())
    assert_goes_on(kernel, same_process=False)
    assert kernel.value("resident().backend") == backend and held(kernel) == ["big", "mine"]


@pytest.mark.slurm
def test_scancel_leaves_it_the_time_to_save(kernel, slurm):
    start(kernel, "-b slurm")
    kernel.run(f"{ON}\nlate = {BIG}\n{LOOP}")
    began(kernel)
    slurm.run("scancel", kernel.value("resident().native_id"))
    assert kernel.value("str(resident().wait())") == "cancelled"
    assert kernel.value("sorted(resident().variables)") == ["big", "late", "mine"]
    assert kernel.value("float(big[1]), float(mine[1])") == (1, 2)


@pytest.mark.slurm
def test_an_exit_handler_that_never_ends_does_not_keep_the_allocation(kernel, slurm):
    kernel.run(f"{ON} -b slurm --idle 1s\nimport atexit; atexit.register(time.sleep, 600)")
    assert kernel.value("str(resident().wait())") == "done"
    kernel.until(lambda: not slurm.queue())


@pytest.mark.slurm
def test_a_cell_says_that_its_resident_is_queued_and_ends_with_it(kernel):
    kernel.run(f"{ON} -b slurm --native begin=now+1hour -n early\nx = 1")
    kernel.shows("waits for its resident to start: .*")
    kernel.run("%jobs cancel $on")
    assert "did not start" in kernel.run("x", check=False).error
