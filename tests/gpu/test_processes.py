"""What a GPU asks of the processes that run jobs: forks, residents and ranks."""

import pytest

from tests.ranks import test_sharding as sharding

MODEL = """\
import torch
model = torch.nn.Linear(512, 512)
opt = torch.optim.Adam(model.parameters(), 1e-5)
def step(net, opt=opt):
    opt.zero_grad()
    loss = net(torch.ones(512, device=next(net.parameters()).device)).square().mean()
    loss.backward()
    opt.step()
    return loss.item()
"""
LOOK = """\
def look(library):
    import sys
    if library in sys.modules:
        return sys.modules["torch"].ones(2, device="cuda").sum().item()
"""


@pytest.mark.parametrize("imports", ["torch", "torchvision", "torch.utils.cpp_extension, torch._dynamo"])
def test_a_fork_of_the_server_can_use_cuda(own_kernel, imports):
    """A job that finds a library without importing it is such a fork."""
    own_kernel.run(f"import nbexec, torch, {imports}\ntorch.ones(1, device='cuda')\n{LOOK}")
    look = f"nbexec.submit(look, {imports.partition('.')[0]!r}).result()"
    assert own_kernel.until(lambda: own_kernel.value(look)) == 2
    assert own_kernel.value(look) == 2


def test_a_job_without_a_gpu_computes_on_the_cpu_and_gives_the_model_back(own_kernel):
    own_kernel.run(MODEL + "model.cuda(); first = step(model)")
    own_kernel.run("%%submit --env CUDA_VISIBLE_DEVICES=\nsecond = step(model); there = model.bias.is_cpu")
    assert own_kernel.value("there, model.bias.is_cuda, first > second > step(model)") == (True, True, True)
    own_kernel.shows("on cuda:0, which this job does not have")


def test_a_result_that_does_not_fit_the_kernels_gpu_is_on_the_cpu(own_kernel):
    own_kernel.run(MODEL + "total = torch.cuda.mem_get_info()[1]")
    own_kernel.run("torch.cuda.set_per_process_memory_fraction((3 << 20) / total)")
    own_kernel.run("%%submit --gpus 1\nfirst = step(model.cuda())")
    assert own_kernel.value("model.bias.is_cpu, model.weight.is_cpu, step(model) < first") == (True,) * 3
    own_kernel.shows("on the CPU")
    own_kernel.run("%%submit --gpus 1\nthere = model.weight.is_cuda, model.weight.grad.device.type")
    assert own_kernel.value("there[0]")


def test_a_resident_keeps_a_model_on_the_gpu(own_kernel):
    own_kernel.run(MODEL)
    cell = "%%submit --on gpu --gpus 1\nlosses += [step(model.cuda())]; places += [model.weight.data_ptr()]"
    own_kernel.run("losses, places = [], []")
    for _ in range(3):
        own_kernel.run(cell)
    assert own_kernel.value("len(set(places)), losses == sorted(losses, reverse=True)") == (1, True)
    assert not own_kernel.value("torch.cuda.is_initialized()")
    own_kernel.run("%jobs cancel gpu")
    assert own_kernel.value("model.weight.is_cuda, step(model) < losses[-1]") == (True, True)


@pytest.mark.parametrize("flags", ["", "--on gpu"])
def test_an_assert_on_the_gpu_is_the_cells_error_and_spares_the_notebook(own_kernel, flags):
    """CUDA then fails every call of that process, so no tensor can be read."""
    own_kernel.run("import torch; x = torch.ones(3, device='cuda')")
    own_kernel.run(f"%%submit -n bad {flags}\nn = 1; y = x + 1\nx[torch.tensor([7], device='cuda')].item()")
    assert "device-side assert" in own_kernel.run("%jobs wait bad", check=False).error
    if flags:
        own_kernel.run("%jobs cancel gpu")
    own_kernel.run(f"%%submit {flags}\ntotal = x.sum().item()")
    assert own_kernel.value("total") == 3


def test_one_rank_trains_with_nccl_twice(kernel_without_gpu):
    kernel = kernel_without_gpu
    kernel.run(MODEL + "import torch.distributed as dist\nlosses = []")
    cell = (
        "%%submit --ranks 1 --gpus 1\ndist.init_process_group('nccl')\n{}\nlosses += [step(ddp), step(ddp)]"
    )
    wrap = "ddp = torch.nn.parallel.DistributedDataParallel(model.cuda(), device_ids=[0])"
    kernel.run(cell.format(wrap))
    kernel.run(cell.format("") + "\ndist.destroy_process_group()")
    losses = kernel.value("[*losses, step(ddp)]")
    assert len(losses) == 5 and losses == sorted(set(losses), reverse=True)


BUSY = """\
import os, torch
x = torch.ones(8192, 8192, device="cuda")
while not os.path.exists("go"):
    (x @ x).sum().item()
del x
"""


@pytest.mark.parametrize("flags", ["--gpus 1", "", "--gpus 1 --ranks 2"])
def test_the_card_shows_the_use_of_the_gpu(own_kernel, flags):
    own_kernel.run(f"%%submit -n busy {flags}\n{BUSY}")
    own_kernel.shows(r"GPU [1-9]\d+% \([\d.]+ [MG]iB\)")
    (own_kernel.folder / "go").touch()
    own_kernel.run("%jobs wait")
    own_kernel.shows(r"GPU \d+% \(peak [\d.]+ [MG]iB\)")
    (used,) = own_kernel.value("__import__('nbexec').get_job('busy').as_dict()['gpus_used']")
    assert used["name"] and 0 < used["mean_use"] <= 1 and 512 << 20 < used["peak_memory"] < 8 << 30
    assert "did not use" not in own_kernel.text


def test_a_model_that_fsdp_shards_with_nccl_comes_back_whole(kernel_without_gpu):
    sharding.trains_on_after_sharding(kernel_without_gpu, "--ranks 1 --gpus 1", "--ranks 1 --gpus 1")


def test_so_does_one_of_the_older_kind(kernel_without_gpu):
    sharding.older_kind_comes_back(kernel_without_gpu, "--ranks 1 --gpus 1", True)
