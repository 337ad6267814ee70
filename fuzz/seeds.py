"""Valid inputs that several targets share, and ways to fuzz a binary format as the JSON that describes it."""

import functools
import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import msgspec

from fuzz.case import Unsuitable, written_by
from stream_svc.simulator.capture.format import CaptureFormat
from stream_svc.simulator.events import EventFormat
from stream_svc.simulator.output import write_job
from stream_svc.simulator.spec import Fault, Job, Noise

PAIR = Job(dp=2, steps=2, microbatches=1, layers=1, kernels=1)
# The smallest that raise each kind of finding.
FAULTY_JOBS = {
    "rank": replace(PAIR, dp=4, steps=6, faults=(Fault("device", rank=1, factor=2),)),
    "stall": replace(PAIR, pp=2, steps=4, faults=(Fault("stall", rank=1, onset=3),)),
    "stage": replace(PAIR, dp=1, pp=3, steps=6, faults=(Fault("stage", stage=1, factor=2),)),
    "link": replace(PAIR, steps=20, faults=(Fault("link", rank=1, factor=8, onset=12),)),
    "load": replace(PAIR, dp=4, steps=8, noise=Noise(imbalance=0.4)),
}


@functools.cache
def simulated(job: Job, form: CaptureFormat | EventFormat) -> dict[str, bytes]:
    return written_by(lambda folder: write_job(job, folder, form))


def event_lines(job: Job) -> bytes:
    return b"".join(simulated(job, EventFormat()).values())


def as_json(value: Any) -> bytes:
    return json.dumps(value).encode()


def as_lines(values: list[Any]) -> bytes:
    return b"".join(as_json(value) + b"\n" for value in values)


def described(build: Callable[[Any], bytes]) -> Callable[[bytes], bytes]:
    """Changed bytes seldom leave a binary format valid, whereas changed values do."""

    def pack(data: bytes) -> bytes:
        try:
            return build(json.loads(data))
        except Exception as error:
            raise Unsuitable from error

    return pack


as_msgpack = described(msgspec.msgpack.encode)
