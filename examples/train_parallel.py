"""A job of four CPU ranks in any parallelism, with faults to try. It sleeps in place of computing.

    stream-svc exec --out events --serve -- torchrun --master-addr 127.0.0.1 --nproc-per-node 4 \
        examples/train_parallel.py --parallelism fsdp --fault slow --rank 2

The script knows nothing of the probe.
"""

import argparse
import contextlib
import datetime
import gc
import os
import signal
import tempfile
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader

WIDTH, TOKENS, LAYERS, MICROBATCHES = 32, 64, 2, 4
FAULTS = {
    "none": "a healthy job",
    "slow": "the rank computes 40% slower",
    "hot-expert": "with experts: the rank's expert gets more tokens than the others",
    "long-batches": "with ddp: the rank's batches hold 50% more tokens",
    "loader": "the rank's data loader is slow, and a barrier follows it",
    "garbage": "the rank collects garbage in every step",
    "save": "at --at-step the rank takes --save-seconds in torch.save",
    "hang": "at --at-step the rank stops for good",
    "hang-at-start": "the rank never reaches init_process_group",
    "exception": "at --at-step the rank raises",
    "kill": "at --at-step the rank gets SIGKILL",
    "short-shard": "the rank runs out of data at --at-step, and leaves",
    "mismatch": "at --at-step the rank calls a broadcast where the others call an all-reduce",
    "mismatch-size": "at --at-step the rank all-reduces a larger tensor than the others",
}


class Card:
    """Stands for the accelerator: work takes time in proportion to its tokens."""

    seconds_per_pass = 0.0

    @classmethod
    def compute(cls, tensor):
        time.sleep(cls.seconds_per_pass * len(tensor) / TOKENS)


class Compute(torch.autograd.Function):
    @staticmethod
    def forward(_context, tensor):
        Card.compute(tensor)
        return tensor.clone()

    @staticmethod
    def backward(_context, gradient):
        Card.compute(gradient)
        return gradient


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, tensor):
        return self.down(Compute.apply(self.up(tensor).relu()))


def blocks(count=LAYERS):
    return nn.Sequential(*(Block() for _ in range(count)))


def plain_step(model):
    return lambda batch: model(batch).square().mean().backward()


def average_gradients(model, group=None):
    gradients = [parameter.grad for parameter in model.parameters()]
    gradients = [each.to_local() if hasattr(each, "to_local") else each for each in gradients]
    for work in [dist.all_reduce(each, group=group, async_op=True) for each in gradients]:
        work.wait()


def ddp(_arguments):
    """Accumulates two batches, and all-reduces the loss before the backward pass."""
    model = nn.parallel.DistributedDataParallel(blocks(1))

    def step(batch):
        for context in (model.no_sync, contextlib.nullcontext):
            with context():
                loss = model(batch).square().mean()
                dist.all_reduce(loss.detach().clone())
                loss.backward()

    return model, step


def fsdp(_arguments, shape=(-1,), names=("dp_shard",)):
    from torch.distributed.fsdp import fully_shard

    mesh, model = make_mesh(shape, names), blocks()
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model, plain_step(model)


def hsdp(arguments):
    return fsdp(arguments, (2, -1), ("dp_replicate", "dp_shard"))


def tp(_arguments, replicas=1):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    mesh, model = make_mesh((replicas, -1), ("dp", "tp")), blocks()
    for block in model:
        parallelize_module(block, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})

    def step(batch):
        plain_step(model)(batch)
        if replicas > 1:
            average_gradients(model, mesh.get_group("dp"))

    return model, step


def tp_dp(arguments):
    return tp(arguments, replicas=2)


def pp(_arguments, replicas=1):
    """A 1F1B pipeline."""
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    mesh, model = make_mesh((-1, replicas), ("pp", "dp")), blocks(1)
    place, stages = mesh.get_local_rank("pp"), mesh["pp"].size()
    stage = PipelineStage(model, place, stages, torch.device("cpu"), group=mesh.get_group("pp"))
    schedule = Schedule1F1B(stage, MICROBATCHES, loss_fn=nn.functional.mse_loss)
    Card.seconds_per_pass *= LAYERS

    def step(batch):
        schedule.step(*[batch] * (place == 0), **({"target": batch} if place == stages - 1 else {}))
        if replicas > 1:
            average_gradients(model, mesh.get_group("dp"))

    return model, step


def pp_dp(arguments):
    return pp(arguments, replicas=2)


class Exchange(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, received, sent):
        context.splits = sent, received
        output = tensor.new_empty(sum(received), WIDTH)
        dist.all_to_all_single(output, tensor.contiguous(), received, sent)
        return output

    @staticmethod
    def backward(context, gradient):
        return Exchange.apply(gradient, *context.splits), None, None


def experts(arguments):
    """One expert on each rank, behind a dense block."""
    model, size = blocks(), dist.get_world_size()
    sent = [TOKENS // size] * size
    if arguments.fault == "hot-expert":
        sent = [TOKENS // size * 2 // 3] * size
        sent[arguments.rank] += TOKENS - sum(sent)
    received = [sent[dist.get_rank()]] * size

    def step(batch):
        routed = Exchange.apply(model[0](batch), received, sent)
        Exchange.apply(model[1](routed), sent, received).square().mean().backward()
        average_gradients(model[0])

    return model, step


PARALLELISMS = {
    each.__name__.replace("_", "-"): each for each in (ddp, fsdp, hsdp, tp, tp_dp, pp, pp_dp, experts)
}


def make_mesh(shape, names):
    known = max(*shape, 1)
    sizes = tuple(dist.get_world_size() // known if size < 0 else size for size in shape)
    return init_device_mesh("cpu", sizes, mesh_dim_names=names)


class Batches(torch.utils.data.Dataset):
    def __init__(self, count, tokens, seconds):
        self.count, self.tokens, self.seconds = count, tokens, seconds

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return torch.randn(self.tokens, WIDTH)


class SlowToSave:
    def __init__(self, seconds):
        self.seconds = seconds

    def __getstate__(self):
        time.sleep(self.seconds)
        return {}


def strike(fault, arguments):
    """The faults of one moment."""
    if fault == "hang":
        time.sleep(3600)  # as on a dead file server
    elif fault == "exception":
        raise ValueError("the batch holds a token that is not in the vocabulary")
    elif fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault == "save":
        with tempfile.TemporaryFile() as file:
            torch.save(SlowToSave(arguments.save_seconds), file)
    elif fault == "mismatch":
        dist.broadcast(torch.ones(256), src=0)
    elif arguments.fault.startswith("mismatch"):
        dist.all_reduce(torch.ones(512 if fault == "mismatch-size" else 256))


def parse_arguments():
    faults = "\n".join(f"  {name:14} {text}" for name, text in FAULTS.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=f"faults:\n{faults}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--parallelism", choices=PARALLELISMS, default="ddp")
    parser.add_argument("--fault", choices=FAULTS, default="none")
    parser.add_argument("--rank", type=int, default=2, help="the one with the fault")
    parser.add_argument("--at-step", type=int, default=40)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--step-seconds", type=float, default=0.2, help="of compute on a sound rank")
    parser.add_argument("--save-seconds", type=float, default=20)
    parser.add_argument("--timeout", type=float, default=1800, help="of the process group, in seconds")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    fault = arguments.fault if int(os.environ["RANK"]) == arguments.rank else "none"
    if fault == "hang-at-start":
        time.sleep(3600)
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=arguments.timeout))
    Card.seconds_per_pass = arguments.step_seconds / (2 * LAYERS) * (1.4 if fault == "slow" else 1)
    model, train_step = PARALLELISMS[arguments.parallelism](arguments)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    batches = Batches(
        count=arguments.at_step if fault == "short-shard" else arguments.steps,
        tokens=TOKENS * 3 // 2 if fault == "long-batches" else TOKENS,
        seconds=arguments.step_seconds * 0.4 if fault == "loader" else 0,
    )
    for step, batch in enumerate(DataLoader(batches, batch_size=None)):
        if arguments.fault == "loader":
            dist.barrier()
        if fault == "garbage":
            gc.collect()
        if step == arguments.at_step:
            strike(fault, arguments)
        optimizer.zero_grad()
        train_step(batch)
        optimizer.step()
    time.sleep(0.5)  # PyTorch can deadlock when it drops a gloo group that has just been used
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
