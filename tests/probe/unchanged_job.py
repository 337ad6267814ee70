"""Prints what the probe must not change: results, gradients, errors, and the compiler's graphs and breaks."""

import os
import time

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters
from torch._functorch.aot_autograd import make_boxed_compiler
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
torch.manual_seed(0)
world, batch = dist.group.WORLD, torch.randn(4, 8)


def show_graph(graph, _inputs):
    print(graph.code)
    return graph


def compiled(function):
    return torch.compile(function, backend=aot_autograd(fw_compiler=make_boxed_compiler(show_graph)))


def layers():
    return nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8))


def train(model, run):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        loss = run(batch).square().sum()
        loss.backward()
        print(loss.item(), [parameter.grad.sum().item() for parameter in model.parameters()])
        optimizer.step()


def communicates(tensor):
    tensor = functional.all_reduce(tensor * 2, "sum", world) + 1
    dist.all_reduce(tensor)
    dist.all_reduce(tensor, async_op=True).wait()  # breaks the graph
    for loaded in torch.utils.data.DataLoader([1.0]):
        tensor = tensor + loaded
    torch.save(tensor, os.devnull)
    return tensor.sin()


print(compiled(communicates)(batch).sum().item())
ddp = nn.parallel.DistributedDataParallel(layers())
train(ddp, compiled(ddp))
sharded = parallelize_module(
    layers(), init_device_mesh("cpu", (1,)), {"0": ColwiseParallel(), "2": RowwiseParallel()}
)
train(sharded, compiled(sharded))
print(dict(counters["stats"]))


class Checkpointed(nn.Linear):
    def forward(self, tensor):
        return checkpoint(super().forward, tensor.clone().requires_grad_(), use_reentrant=True)


ddp = nn.parallel.DistributedDataParallel(Checkpointed(8, 8))
train(ddp, ddp)


class OwnGroup(dist.ProcessGroup):
    pass


for bad in (lambda: OwnGroup(0, 1).allreduce([batch]), lambda: dist.all_gather([], batch)):
    try:
        bad()
    except (RuntimeError, ValueError) as error:
        print(type(error), error)
dist.barrier()
time.sleep(0.2)  # PyTorch can deadlock when it drops a gloo group that has just been used
dist.destroy_process_group()
