"""Uses much of `torch.distributed` on two ranks; fails on its first attempt, so that torchrun restarts it."""

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

restarts = os.environ["TORCHELASTIC_RESTART_COUNT"]
store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
rank = int(os.environ["RANK"])
# torchrun's store outlives an attempt, and gloo would find the addresses of the first one in it.
dist.init_process_group("gloo", store=dist.PrefixStore(restarts, store), rank=rank, world_size=2)
if restarts == "0":
    dist.barrier()
    sys.exit(3)

init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))
pair = dist.new_group([0, 1])
weights = [torch.nn.Parameter(torch.ones(100)) for _ in range(2)]
optimizers = [torch.optim.SGD(weights[:1], lr=0.1), torch.optim.AdamW(weights[1:])]
data = torch.ones(100, dtype=torch.float64)
for _ in range(3):
    dist.all_gather([data.clone(), data.clone()], data, group=pair)
    dist.all_reduce(data)
    sum(weight.sum() for weight in weights).backward()
    for optimizer in optimizers:
        optimizer.step()

compiled = torch.compile(optimizers[0].step, backend="eager")
compiled()
compiled()
dist.destroy_process_group()
