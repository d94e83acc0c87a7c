"""A model that FSDP shards over the ranks comes back whole, and trains on as it would have alone."""

import re

import pytest

from tests.support.rigs import need_torch

ON_CPUS = "--env CUDA_VISIBLE_DEVICES="
# Five rows do not divide among two or three ranks, and the last rank's share of one row is empty.
NOTEBOOK = """\
import copy, os, warnings, torch, torch.distributed as dist
warnings.filterwarnings("ignore", "The job asks")
torch.manual_seed(0)
X = torch.randn(12, 4)
model = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Tanh(), torch.nn.Linear(5, 1))
twin = copy.deepcopy(model)
adam = lambda net: torch.optim.Adam(net.parameters(), 0.1)
twins_opt = adam(twin)
def train(net, opt):
    own = X[int(os.getenv("RANK", 0)) :: int(os.getenv("WORLD_SIZE", 1))].to(next(net.parameters()).device)
    for _ in range(3):
        opt.zero_grad()
        (net(own) - 1).square().mean().backward()
        opt.step()
def shard():
    from torch.distributed.fsdp import fully_shard
    dist.init_process_group()
    fully_shard(model[0]), fully_shard(model)
def is_like_twin(state):
    expected = twin.state_dict()
    return [*state] == [*expected] and all(state[k].cpu().allclose(expected[k], atol=1e-4) for k in state)
"""
FIRST = """\
shard()
opt = adam(model)
train(model, opt)
state = copy.deepcopy(model.state_dict())
model(X.to(model[0].bias.device))  # which leaves the outermost module's parameters gathered
dist.destroy_process_group()
"""
OLDER_KIND = """\
from torch.distributed.fsdp import FullyShardedDataParallel as Wrapper
dist.init_process_group()
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
model[0] = Wrapper(model[0], device_id=device, use_orig_params={0})
wrapped = Wrapper(model, device_id=device, use_orig_params={0})
opt = adam(wrapped)
train(wrapped, opt)
"""


def setup_module():
    need_torch()


def trains_on_after_sharding(kernel, first, second):
    kernel.run(NOTEBOOK)
    kernel.run(f"%%submit {first}\n{FIRST}")
    kernel.run("train(twin, twins_opt)")
    assert kernel.value("is_like_twin(state), is_like_twin(model.state_dict())") == (True, True)
    kernel.run("train(model, opt), train(twin, twins_opt), train(twin, twins_opt)")
    kernel.run(f"%%submit {second}\nshard()\ntrain(model, opt)")
    assert kernel.value("is_like_twin(model.state_dict()), type(model) is type(twin)") == (True, True)
    assert kernel.value("[*map(id, opt.param_groups[0]['params'])] == [*map(id, model.parameters())]")
    assert not re.findall("nbexec: (?!The job's tensors|The job asks this machine for).*", kernel.text)


def older_kind_comes_back(kernel, flags, keeps_parameters):
    kernel.run(NOTEBOOK)
    kernel.run(f"%%submit {flags}\n{OLDER_KIND.format(keeps_parameters)}")
    kernel.run("train(twin, twins_opt)")
    assert kernel.value("is_like_twin(model.state_dict()), wrapped is model") == (True, True)
    kernel.shows("comes back without its state")
    kernel.run("train(model, opt), train(twin, adam(twin))")
    assert kernel.value("is_like_twin(model.state_dict())")


def test_what_cannot_be_made_whole_is_named(kernel):
    kernel.run(NOTEBOOK)
    kernel.run(
        f"%%submit --ranks 2 {ON_CPUS}\nshard()\nopt = adam(model)\n"
        "if not dist.get_rank():\n    lonely = model[0].weight.detach().clone()\n"
        "else:\n    import time; time.sleep(1)"
    )
    assert "full_tensor()" in kernel.run("lonely", check=False).error
    kernel.run(f"%%submit --ranks 2 {ON_CPUS}\ntrain(model, opt)")
    kernel.shows("each rank trains a copy of its own")
    assert not [*kernel.folder.parent.glob("**/*.shards")]


@pytest.mark.parametrize("keeps_parameters", [False, True])
def test_the_older_kind_comes_back_too(kernel, keeps_parameters):
    older_kind_comes_back(kernel, f"--ranks 2 {ON_CPUS}", keeps_parameters)
