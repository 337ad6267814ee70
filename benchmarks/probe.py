"""What the probe adds to a 100 ms step, as CPU time.

A real gloo process group of one rank runs steps that sleep, all-reduce and call an optimizer, after
Flight Recorder's ring has been filled. The probe's cost has two parts, which are added: the CPU clock of
its thread over the timed steps, and the time of its two optimizer hooks, measured in a tight loop. The
baseline is the training thread's CPU time in the same steps. PyTorch's own recording is not counted:
it is on without the probe.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import threading
import time

STEP_S = 0.1
TARGET = 0.005
# A DDP model of one bucket, and one of ten; then more than the ring holds between two readings.
COLLECTIVES_PER_STEP = (1, 10, 50)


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

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    weights = torch.nn.Parameter(torch.ones(1024))
    optimizer = torch.optim.SGD([weights], lr=0.1)
    (thread,) = (thread for thread in threading.enumerate() if thread.name == "stream-svc-probe")
    probe_clock = time.pthread_getcpuclockid(thread.ident)

    def train(collectives, duration_s):
        steps, end = 0, time.monotonic() + duration_s
        while (began := time.monotonic()) < end:
            for _ in range(collectives):
                dist.all_reduce(weights.data)
            optimizer.step()
            time.sleep(max(0, began + STEP_S - time.monotonic()))
            steps += 1
        return steps

    train(16, 4)
    results = []
    for collectives in COLLECTIVES_PER_STEP:
        train(collectives, 2)
        probe_start, own_start = time.clock_gettime(probe_clock), time.thread_time()
        steps = train(collectives, seconds)
        probe_s, own_s = time.clock_gettime(probe_clock) - probe_start, time.thread_time() - own_start
        results.append((collectives, probe_s / steps, own_s / steps))
    hooks_s = hook_seconds(optimizer)
    for collectives, thread_s, own_s in results:
        share = (thread_s + hooks_s) / STEP_S
        print(
            f"{collectives:3} collectives a step: {share:.2%} of 100 ms "
            f"(target under {TARGET:.1%}: {'met' if share < TARGET else 'MISSED'}); "
            f"thread {thread_s * 1e6:.0f} us + hooks {hooks_s * 1e6:.1f} us a step; "
            f"baseline, the training thread: {own_s * 1e6:.0f} us"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=10, help="of timed steps, for each figure")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.inside:
        measure(arguments.seconds)
        return
    with tempfile.TemporaryDirectory() as out:
        prefix = [sys.executable, "-m", "stream_svc", "exec", "--out", out, "--"]
        job = [sys.executable, "-m", "benchmarks.probe", "--inside", f"--seconds={arguments.seconds}"]
        subprocess.run([*prefix, *job], env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"}, check=True)


if __name__ == "__main__":
    main()
