"""A small data-parallel job for a CPU, with faults to try. It sleeps in place of computing.

    stream-svc exec --out events --serve -- \
        torchrun --master-addr 127.0.0.1 --nproc-per-node 4 examples/train_ddp.py --slow-rank 2

Only the checkpoint knows about the probe; all else is an ordinary script.
"""

import argparse
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1200)
    parser.add_argument("--step-seconds", type=float, default=0.1)
    parser.add_argument("--slow-rank", type=int, help="this rank takes 40%% longer")
    parser.add_argument("--stop-rank", type=int, help="this rank stops for good at --stop-step")
    parser.add_argument("--stop-step", type=int, default=100)
    parser.add_argument("--checkpoint-step", type=int, help="rank 0 saves here, while the others wait")
    parser.add_argument("--checkpoint-seconds", type=float, default=15)
    return parser.parse_args()


def load_batch(arguments, rank, step):
    if rank == arguments.stop_rank and step == arguments.stop_step:
        time.sleep(3600)  # as on a dead file server
    time.sleep(arguments.step_seconds * (1.4 if rank == arguments.slow_rank else 1))
    return torch.randn(8, 128)


def save_checkpoint(seconds):
    from stream_svc import probe

    with probe.phase("checkpoint"):
        time.sleep(seconds)


def main():
    arguments = parse_arguments()
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    model = DistributedDataParallel(torch.nn.Linear(128, 128))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(arguments.steps):
        batch = load_batch(arguments, rank, step)
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(batch), batch).backward()
        optimizer.step()
        if rank == 0 and step == arguments.checkpoint_step:
            save_checkpoint(arguments.checkpoint_seconds)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
