"""What the probe adds to a 100 ms step, as CPU time.

A real gloo process group of one rank runs steps that all-reduce, call an optimizer and sleep, after Flight
Recorder's ring has been filled. The probe's cost has three parts, which are added:
- its thread's CPU clock over the timed steps;
- its taps: each step makes its calls twice, in changing order, with the taps and with PyTorch's plain
  methods, and the median difference of the training thread's CPU time counts;
- its two optimizer hooks, in a tight loop.
The baseline is the training thread's CPU time for the plain calls. PyTorch's own recording is not counted:
it is on without the probe.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time

from stream_svc.probe.last_call import FOLDER_VARIABLE

STEP_S = 0.1
TARGET = 0.005
# Collectives in a step, and whether they are functional ones, as DTensor makes them.
LOADS = ((1, False), (10, False), (50, False), (50, True))


def hook_seconds(optimizer, repeats=2000):
    from torch.optim import optimizer as hooks

    both = [*hooks._global_optimizer_pre_hooks.values(), *hooks._global_optimizer_post_hooks.values()]
    start = time.thread_time()
    for _ in range(repeats):
        for hook in both:
            hook(optimizer, (), {})
    return (time.thread_time() - start) / repeats


def measure(seconds):
    import torch
    import torch.distributed as dist

    operators = torch.ops._c10d_functional
    methods = [(dist.ProcessGroup, "allreduce"), (dist.Work, "wait")]
    methods += [(operators.all_reduce, "_op"), (operators.wait_tensor, "_op")]
    plain = [vars(owner)[name] for owner, name in methods]
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    tapped = [vars(owner)[name] for owner, name in methods]
    weights = torch.nn.Parameter(torch.ones(1024))
    optimizer = torch.optim.SGD([weights], lr=0.1)
    (thread,) = (thread for thread in threading.enumerate() if thread.name == "stream-svc-probe")
    probe_clock = time.pthread_getcpuclockid(thread.ident)
    # The plain calls would pass for calls from C++, so they go to a group that the probe cannot look up.
    groups = {True: dist.new_group([0]), False: dist.new_group([0])}
    del dist.distributed_c10d._world.pg_names[groups[False]]

    def calls_seconds(collectives, functional, with_taps):
        for (owner, name), method in zip(methods, tapped if with_taps else plain, strict=True):
            setattr(owner, name, method)
        group, start = groups[with_taps], time.thread_time()
        for _ in range(collectives):
            if functional:
                operators.wait_tensor(operators.all_reduce(weights.data, "sum", group.group_name))
            else:
                dist.all_reduce(weights.data, group=group)
        return time.thread_time() - start

    def train(load, duration_s):
        steps, end = [], time.monotonic() + duration_s
        while (began := time.monotonic()) < end:
            order = (True, False) if len(steps) % 2 else (False, True)
            steps.append({with_taps: calls_seconds(*load, with_taps) for with_taps in order})
            optimizer.step()
            time.sleep(max(0, began + STEP_S - time.monotonic()))
        return steps

    train((16, False), 4)
    results = []
    for load in LOADS:
        train(load, 2)
        start = time.clock_gettime(probe_clock)
        steps = train(load, seconds)
        thread_s = (time.clock_gettime(probe_clock) - start) / len(steps)
        # The calls that come first in a step find cold caches, so the two orders are averaged.
        taps_s = statistics.mean(
            statistics.median(step[True] - step[False] for step in steps[first::2]) for first in (0, 1)
        )
        results.append((load, thread_s, taps_s, statistics.median(step[False] for step in steps)))
    hooks_s = hook_seconds(optimizer)
    for (collectives, functional), thread_s, taps_s, plain_s in results:
        share = (thread_s + taps_s + hooks_s) / STEP_S
        print(
            f"{collectives:3} {'functional ' * functional}collectives a step: {share:.2%} of 100 ms "
            f"(target under {TARGET:.1%}: {'met' if share < TARGET else 'MISSED'}); "
            f"thread {thread_s * 1e6:.0f} + taps {taps_s * 1e6:.0f} + hooks {hooks_s * 1e6:.1f} us a step; "
            f"baseline, the plain calls: {plain_s * 1e6:.0f} us"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=30, help="of timed steps, for each figure")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.inside:
        measure(arguments.seconds)
        return
    with tempfile.TemporaryDirectory() as out, tempfile.TemporaryDirectory() as workers:
        prefix = [sys.executable, "-m", "stream_svc", "exec", "--out", out, "--"]
        job = [sys.executable, "-m", "benchmarks.probe", "--inside", f"--seconds={arguments.seconds}"]
        # As under torchrun, each call is also noted for the launcher.
        environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", FOLDER_VARIABLE: workers}
        subprocess.run([*prefix, *job], env=environment, check=True)


if __name__ == "__main__":
    main()
