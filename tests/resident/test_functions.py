"""`Executor(on=NAME)`, from a script and from a notebook."""

import os
import pickle

import pytest

import nbexec
from nbexec.client import callbacks
from tests.resident.test_values import BIG, ON, held
from tests.support.clusters import client


@pytest.fixture
def executor(store_dir):
    return nbexec.Executor(on="r")


def test_calls_share_one_process_and_run_in_order(executor, gate):
    first, second = executor.submit(gate.block, 1), executor.submit(os.getpid)
    gate.await_entered()
    assert second.wait("running", 0.3) == "queued"
    gate.open()
    assert {*executor.sweep(lambda _: os.getpid(), range(5)).results(), second.result()} == {*gate.entered}
    assert list(executor.map(abs, range(-50, 0))) == list(range(50, 0, -1))
    assert executor.submit(sum, [first, nbexec.submit(abs, -2)]).result() == 3
    (resident,) = nbexec.residents()
    assert (resident.name, resident.backend, resident.state, resident.variables) == (
        "r",
        "local",
        "running",
        {},
    )
    assert pickle.loads(pickle.dumps(resident)) is resident is nbexec.get_resident(resident.id[:8])
    assert nbexec.pilots() == [] and resident.id not in [job.id for job in nbexec.jobs()]


def test_it_reports_its_states_as_a_pilot_does(executor):
    assert executor.submit(abs, -1).result() == 1
    resident, seen = nbexec.get_resident("r"), []
    assert resident.wait("running") == resident.as_dict()["state"] == "running"
    resident.add_state_callback(lambda *heard: seen.append(heard))
    resident.add_state_callback(unwanted := lambda *heard: seen.append("removed"))
    resident.remove_state_callback(unwanted)
    assert resident.cancel()
    callbacks.drain()
    assert seen == [(resident, "cancelled")]


def test_each_call_has_its_own_output_error_and_progress(executor):
    jobs = [executor.submit(lambda n: print(n) or nbexec.progress(n, 9) or 1 / n, n) for n in range(3)]
    assert [type(job.exception()) for job in jobs] == [ZeroDivisionError, type(None), type(None)]
    assert [(job.stdout, job.progress) for job in jobs] == [(f"{n}\n", (n, 9)) for n in range(3)]


def test_a_crash_fails_its_call_and_the_next_one_starts_another(executor):
    with pytest.raises(nbexec.JobFailed, match=r"its resident 'r' ended.*code 3"):
        executor.submit(os._exit, 3).result()
    assert executor.submit(abs, -1).result() == 1 and len(nbexec.residents()) == 2


def test_what_has_no_meaning_there_is_refused(executor):
    with pytest.raises(nbexec.NbexecError, match="--on and --cache"):
        executor.options(cache=True)
    with pytest.raises(nbexec.SubmitError, match="cells and functions"):
        executor.command(["true"])
    with pytest.raises(nbexec.NbexecError, match="submit its function, again"):
        executor.submit(int).resubmit()
    with pytest.raises(nbexec.NbexecError, match=r"No resident 'rr'.*'r'"):
        nbexec.get_resident("rr")


def test_globals_last_from_call_to_call_from_script_to_script_and_across_an_end(store_dir):
    script = """
        model, cache, scale = None, {{}}, {}
        def load():
            global model, extra
            model, extra, cache["n"] = [1], 2, 3
        executor = nbexec.Executor(on="r")
        {}
        print(executor.submit(lambda: scale * (model[0] + extra + cache["n"])).result())
    """
    assert client(script.format(1, "executor.submit(load)")) == ["6"]
    assert client(script.format(10, "")) == ["60"]
    assert client(script.format(100, "nbexec.get_resident('r').cancel()")) == ["600"]
    assert nbexec.get_resident("r").cancel()


def test_a_function_finds_held_values_there_and_leaves_the_notebooks_names_alone(kernel):
    kernel.run("class Scale:\n  by = 2\nk = [1]")
    kernel.run(f"{ON}\nbig = {BIG}; k.append(Scale.by)")
    kernel.run(
        "executor = nbexec.Executor(on=on)\ndef at(i):\n  k.append(0)\n  return float(big[i]) * Scale.by"
    )
    assert kernel.value("executor.submit(at, 3).result()") == 6
    kernel.run("Scale.by = 3")
    assert kernel.value("list(executor.map(at, [1, 2]))") == [3, 6] and "big" in held(kernel)
    kernel.run(f"{ON}\nseen = k[:]")
    assert kernel.value("seen, k") == ([1, 2], [1, 2])
