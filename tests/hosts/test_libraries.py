"""Users' libraries on two hosts, with the code that they would give to torchrun or srun."""

import os
import re
import subprocess
import sys

import nbformat
import pytest

from tests.install.test_examples import ROOT
from tests.ranks import test_sharding as sharding
from tests.support.kernel import Kernel
from tests.support.ranks import AS_ROOT
from tests.support.rigs import need_torch, require

SUBMIT = f"%%submit -b {os.environ.get('NBEXEC_TEST_BACKEND', 'slurm')} --nodes 2"
DATA = """
import os, torch
from torch.utils.data import DataLoader, TensorDataset
torch.manual_seed(0)
X = torch.randn(64, 3); y = X @ torch.tensor([[1.0], [2.0], [3.0]])
loader = DataLoader(TensorDataset(X, y), batch_size=8)
error = lambda net: ((net(X) - y) ** 2).mean().item()
"""


@pytest.fixture
def kernel(cached, tmp_path):
    python = os.environ.get("NBEXEC_TEST_LIBRARIES_PYTHON", sys.executable)
    found = subprocess.run([python, "-c", "import importlib.util as u; exit(not u.find_spec('lightning'))"])
    require(found.returncode == 0, "set NBEXEC_TEST_LIBRARIES_PYTHON to a Python with the extra `libraries`")
    with Kernel(cached, python=python, env={**AS_ROOT, "IPYTHONDIR": str(tmp_path)}) as kernel:
        yield kernel
        kernel.reset()


def no_complaints(kernel):
    complaint = "come back|The job changed|nbexec: (?!The job asks this machine for)"
    assert not re.findall(rf"[^\n]{{0,200}}(?:{complaint})[^\n]{{0,300}}", kernel.text)


def test_the_example_trains_one_model_on_two_hosts(cached):
    need_torch()
    cells = [
        cell.source
        for cell in nbformat.read(ROOT / "notebooks/ranks.ipynb", 4).cells
        if cell.cell_type == "code"
    ]
    with Kernel(cached, load=False) as kernel:
        printed = "".join(kernel.run(cell).stdout for cell in cells)
        before, after = map(float, re.findall(r"accuracy \w+: (\S+)", printed))
        assert (
            before < 0.6 and after > 0.9 and "hosts: 2, and all ranks have the same weights: True" in printed
        )
        assert kernel.value("ddp.module is model and torch.equal(ddp(X), model(X))")
        no_complaints(kernel)

        # The wrapper that came back averages gradients again, and a failure is not blamed on rank 0.
        kernel.run(
            f"{SUBMIT} --gather grad\ndist.init_process_group(); ddp.zero_grad()\n"
            "ddp(X[dist.get_rank()]).sum().backward(); grad = model[0].weight.grad.clone()\n"
            "if dist.get_rank(): raise KeyError('the cause')\ndist.barrier()"
        )
        cell = kernel.run("grad", check=False)
        assert "rank 1: KeyError" in cell.error and "Connection" not in cell.error
        assert kernel.value("torch.equal(*grad) and torch.equal(grad[0], model[0].weight.grad)")


def test_lightning(kernel):
    kernel.run(f"""{DATA}
import lightning as L
class Net(L.LightningModule):
    def __init__(self):
        super().__init__(); self.layer = torch.nn.Linear(3, 1)
    def forward(self, x): return self.layer(x)
    def training_step(self, batch, _): return torch.nn.functional.mse_loss(self(batch[0]), batch[1])
    def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 0.1)
net = Net()""")
    kernel.run(f"""{SUBMIT} --gather seen
trainer = L.Trainer(strategy="ddp", num_nodes=2, devices=1, max_epochs=10)
trainer.fit(net, loader)
seen = trainer.global_rank, trainer.world_size, trainer.global_step, net.layer.weight.tolist()""")
    first, second = kernel.value("seen")
    assert (first[:3], second[:3]) == ((0, 2, 40), (1, 2, 40))
    assert first[3] == second[3] == kernel.value("net.layer.weight.tolist()")
    assert kernel.value("error(net) < 0.01, len(os.listdir('lightning_logs')), trainer.global_step") == (
        True,
        1,
        40,
    )
    no_complaints(kernel)


def test_accelerate_twice_and_then_alone(kernel):
    kernel.run(f"{DATA}from accelerate import Accelerator\nnet = torch.nn.Linear(3, 1)")
    train = f"""{SUBMIT} --gather seen
accelerator = Accelerator()
model, optimizer, batches = accelerator.prepare(net, torch.optim.SGD(net.parameters(), 0.1), loader)
for _ in range(5):
    for a, b in batches:
        optimizer.zero_grad(); accelerator.backward(((model(a) - b) ** 2).mean()); optimizer.step()
seen = accelerator.process_index, accelerator.num_processes, len(batches), net.weight.tolist()"""
    for _ in range(2):
        kernel.run(train)
        first, second = kernel.value("seen")
        assert (first[:3], second[:3]) == ((0, 2, 4), (1, 2, 4)) and first[3] == second[3]
        assert kernel.value("Accelerator().num_processes, accelerator.unwrap_model(model) is net") == (
            1,
            True,
        )
        train = train.replace("accelerator = Accelerator()\n", "")  # it now comes from the notebook
        kernel.run("accelerator.free_memory()")
    assert kernel.value("error(model) < 0.01")
    no_complaints(kernel)


def test_jax_with_arrays_from_the_notebook_and_mpi4py(kernel):
    kernel.run("import os, jax, jax.numpy as jnp\nfrom mpi4py import MPI")
    kernel.run("weights, comm = jnp.arange(3.0), MPI.COMM_WORLD")
    kernel.run(f"""{SUBMIT} --gather total
jax.distributed.initialize()
from jax.experimental import multihost_utils
total = multihost_utils.process_allgather(weights * (jax.process_index() + 1)).sum(0).tolist()""")
    assert kernel.value("total, jax.process_count()") == ([[0.0, 3.0, 6.0]] * 2, 1)
    kernel.run(f"{SUBMIT} --mpi pmix\nnames = comm.gather(os.uname().nodename)")
    assert kernel.value("sorted(names)") == ["node1", "node2"]
    no_complaints(kernel)
    kernel.run(f"{SUBMIT}\nsize = comm.size")
    assert "--mpi" in kernel.run("size", check=False).error


def test_fsdp_trains_on_two_hosts_and_goes_on_in_a_plain_cell(kernel):
    flags = SUBMIT.removeprefix("%%submit ")
    sharding.trains_on_after_sharding(kernel, flags, f"--ranks 3 {sharding.ON_CPUS}")
    no_complaints(kernel)
