"""What a process with no GPU does for those that have one. `tests/gpu` has the real thing.

A job stands in for one with a GPU by recording that as its tensors' home.
"""

import pytest

from tests.support.kernels import own_kernel  # noqa: F401
from tests.support.rigs import need_torch


def setup_module():
    need_torch()


@pytest.fixture
def prelude():
    return """\
import os, warnings, nbexec, torch
os.environ["CUDA_VISIBLE_DEVICES"] = "99"  # which `--gpus 1` can have, and PyTorch cannot
warnings.filterwarnings("ignore", "The job asks")
def on_gpu(*tensors):
    from nbexec.libraries.torch.devices import set_home
    for each in tensors:
        each.data = each.data.clone()
        set_home(each, "cuda:0")
def devices(*tensors):
    from nbexec.libraries.torch.devices import home_of
    return [home_of(each) for each in tensors]
"""


def test_results_arrive_on_the_cpu_and_remember_their_device(own_kernel):  # noqa: F811
    kernel = own_kernel
    kernel.run("model = torch.nn.Linear(1, 1); opt = torch.optim.SGD(model.parameters(), 1, momentum=0.5)")
    kernel.run("%%submit\nmodel.bias.data.fill_(3); pred = torch.ones(2); on_gpu(pred, *model.parameters())")
    (said,) = kernel.run("pred").stderr.splitlines()
    assert "cuda:0" in said and "on the CPU" in said
    here = "pred.is_cpu, pred.tolist(), model.bias.item(), opt.param_groups[0]['params'][1] is model.bias"
    assert kernel.value(here) == (True, [1, 1], 3, True)
    kernel.run("%%submit\nsent = devices(pred, model.weight, pred + 1); twice = pred * 2; on_gpu(twice)")
    assert not kernel.run("twice").stderr
    assert kernel.value("sent") == ["cuda:0", "cuda:0", "cpu"]
    kernel.shows("on cuda:0, which this job does not have")

    # What the kernel makes of those tensors goes where they go.
    kernel.run("model(pred[:1]).backward(); opt.step(); head = pred[:1]; pred = pred.cpu()")
    kernel.run("class Tagged(torch.Tensor): pass\ntagged = twice.as_subclass(Tagged)")
    made = "model.bias.grad, opt.state[model.bias]['momentum_buffer'], head, tagged, pred"
    kernel.run(f"%%submit\nsent = devices({made})")
    assert kernel.value("sent") == ["cuda:0"] * 5
    kernel.shows(r"is on cuda:0 again in a job that has that, since \.cpu\(\) did nothing here")

    kernel.run("device = torch.device('cuda:0')")
    kernel.run("%%submit --ranks 2 --gather own\nown = {*devices(model.bias, model.bias.grad), str(device)}")
    assert kernel.value("own") == [{"cuda:0"}, {"cuda:1"}]

    kernel.run("device = torch.device('cpu'); config = {'device': 'mps'}")
    kernel.run("%%submit --gpus 1\nn = len(config) + torch.ones(1, device=device)")
    kernel.shows(r"`config\['device'\]`, `device` says cpu, as another process chose")


START_CUDA = """\
class Philox:
    '''Stands in for a GPU's generator, whose state is its seed and how far it has got.'''
    def manual_seed(self, seed): self.state = torch.tensor([seed, 0])
    def initial_seed(self): return int(self.state[0])
    def get_state(self): return self.state.view(torch.uint8)
    def set_state(self, state): self.state = state.view(torch.int64).clone()
def draw():
    cuda = torch.cuda  # its own start-up runs, with only the driver left out
    cuda._queued_calls.clear()
    cuda._cudart, cuda.default_generators, cuda.device_count = True, (Philox(),), lambda: 1
    torch._C._cuda_init = torch._C._cuda_getDeviceCount = int
    cuda.init()
    cuda.default_generators[0].state[1] += 4
    return cuda.default_generators[0].state.tolist()
"""


def test_cudas_generator_goes_on_through_a_kernel_that_has_none(own_kernel):  # noqa: F811
    own_kernel.run(START_CUDA + "torch.manual_seed(7)")
    for expected in ([7, 4], [7, 8]):
        own_kernel.run("%%submit -o drawn\ntorch.rand(0); drawn = draw()")
        assert own_kernel.value("drawn") == expected
    own_kernel.run("torch.manual_seed(7)")
    own_kernel.run("%%submit -o drawn\ntorch.rand(0); drawn = draw()")
    assert own_kernel.value("drawn") == [7, 4]


def test_a_functions_result_says_so_too(own_kernel):  # noqa: F811
    own_kernel.run("def make():\n    on_gpu(t := torch.ones(1))\n    return t")
    assert "on the CPU" in own_kernel.run("t = nbexec.submit(make).result()").stderr


def test_a_graph_that_stayed_in_its_job_is_named_when_it_is_used(own_kernel):  # noqa: F811
    kernel = own_kernel
    kernel.run("import torch; w = torch.ones(1, requires_grad=True)")
    kernel.run("%%submit\nloss = (w * 2).sum(); other = w * 3; n = 1")
    assert kernel.value("loss.item(), n") == (2, 1)
    assert "`loss` was computed in another process" in kernel.run("loss.backward()", check=False).error
    assert "`loss` came from its job without" in kernel.run("torch.autograd.grad(loss + w.sum(), w)").stderr
