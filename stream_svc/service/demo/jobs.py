"""The simulated jobs of the demo, and the threads that write them."""

import threading
from collections.abc import Callable
from pathlib import Path

from stream_svc.simulator.capture.format import CaptureFormat
from stream_svc.simulator.events import EventFormat
from stream_svc.simulator.output import write_job
from stream_svc.simulator.spec import Fault, Job
from stream_svc.simulator.steps import Step

# The fault comes back in every cycle, so that a demo left running has something to show. All in steps.
SLOW_FROM, SLOW_UNTIL, CYCLE, CYCLES = 9, 27, 60, 1000
SLOW_RANK, SLOW_FACTOR = 13, 1.3

PRETRAIN = Job(
    name="pretrain",
    steps=None,
    tp=2,
    dp=8,
    pp=2,
    microbatches=2,
    layers=1,
    kernels=2,
    compute_ms=480,
    faults=tuple(
        Fault("device", rank=SLOW_RANK, factor=SLOW_FACTOR, onset=start + SLOW_FROM, end=start + SLOW_UNTIL)
        for start in range(0, CYCLE * CYCLES, CYCLE)
    ),
)
# On servers of 8 and 4 cards HCCL falls back to one flat ring.
UNEVEN = Job(
    name="uneven-servers", steps=None, dp=12, cards=(8, 4), microbatches=1, layers=1, compute_ms=1000
)
STALL = Fault("stall", rank=22, onset=8)
FINETUNE = Job(name="finetune", seed=1, steps=None, tp=4, dp=8, microbatches=2, layers=1, faults=(STALL,))
# A short job on the same servers, in which the same card is slow.
DISTILL = Job(
    name="distill",
    seed=2,
    steps=14,
    dp=16,
    microbatches=1,
    layers=1,
    compute_ms=500,
    faults=(Fault("device", rank=SLOW_RANK, factor=SLOW_FACTOR),),
)
CANARY = "kernel-canary"

# Aging bounds the folder: each stream of each rank keeps its last few slices.
CAPTURES = CaptureFormat(burst_bytes=4096, slice_bytes=128 << 10, keep_slices=4, rank_id=True, metadata=True)
# A capture cannot tell a stall from a burst that is late. These files end with the stall.
EVENTS = EventFormat()


class Players:
    """Each job is written to the subfolder of its name, paced by the wall clock."""

    def __init__(self, folder: Path, on_failure: Callable[[], object]) -> None:
        self.failure: Exception | None = None
        self.folder, self._on_failure = folder, on_failure
        self._stop = threading.Event()
        self._threads: list[threading.Thread] = []

    def start(
        self, job: Job, form: CaptureFormat | EventFormat, on_step: Callable[[Step], None] | None = None
    ) -> None:
        def play() -> None:
            try:
                write_job(job, self.folder / job.name, form, live=True, stop=self._stop, on_step=on_step)
            except Exception as error:
                self.failure = error
                self._on_failure()

        self._threads.append(threading.Thread(target=play, name=job.name, daemon=True))
        self._threads[-1].start()

    def close(self) -> None:
        self._stop.set()
        for thread in self._threads:
            thread.join()
