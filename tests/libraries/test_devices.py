"""No GPU runs here. A job stands in for one with a GPU by recording "cuda:0" as its tensors' device."""

from tests.support.kernels import own_kernel, prelude  # noqa: F401
from tests.support.rigs import need_torch


def setup_module():
    need_torch()


RECORD = """\
def on_gpu(*tensors):
    from nbexec.libraries.torch.devices import set_home
    for each in tensors: each.data = each.data.clone(); set_home(each, "cuda:0")
def devices(*tensors):
    from nbexec.libraries.torch.devices import home_of
    return [home_of(each) for each in tensors]
import nbexec, torch
"""


def test_results_arrive_on_the_cpu_and_remember_their_device(own_kernel):  # noqa: F811
    kernel = own_kernel
    kernel.run(RECORD + "model = torch.nn.Linear(1, 1); opt = torch.optim.SGD(model.parameters(), 1)")
    kernel.run("%%submit\nmodel.bias.data.fill_(3); pred = torch.ones(2); on_gpu(pred, *model.parameters())")
    (said,) = kernel.run("pred").stderr.splitlines()
    assert "cuda:0" in said and "on the CPU" in said
    here = "pred.is_cpu, pred.tolist(), model.bias.item(), opt.param_groups[0]['params'][1] is model.bias"
    assert kernel.value(here) == (True, [1, 1], 3, True)
    kernel.run("%%submit\nsent = devices(pred, model.weight, pred + 1); twice = pred * 2; on_gpu(twice)")
    assert not kernel.run("twice").stderr
    assert kernel.value("sent") == ["cuda:0", "cuda:0", "cpu"]


def test_a_functions_result_says_so_too(own_kernel):  # noqa: F811
    own_kernel.run(RECORD + "def make():\n    on_gpu(t := torch.ones(1))\n    return t")
    assert "on the CPU" in own_kernel.run("t = nbexec.submit(make).result()").stderr


def test_a_graph_that_stayed_in_its_job_is_named_when_it_is_used(own_kernel):  # noqa: F811
    kernel = own_kernel
    kernel.run("import torch; w = torch.ones(1, requires_grad=True)")
    kernel.run("%%submit\nloss = (w * 2).sum(); other = w * 3; n = 1")
    assert kernel.value("loss.item(), n") == (2, 1)
    assert "`loss` was computed in another process" in kernel.run("loss.backward()", check=False).error
    assert "`loss` came from its job without" in kernel.run("torch.autograd.grad(loss + w.sum(), w)").stderr
