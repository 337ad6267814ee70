"""Valid inputs that several targets share, and ways to fuzz a binary format as the JSON that describes it."""

import functools
import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import PurePath
from typing import Any

import msgspec

from fuzz.case import Unsuitable, written_by
from stream_svc.simulator.capture.format import CaptureFormat
from stream_svc.simulator.events import EventFormat
from stream_svc.simulator.output import write_job
from stream_svc.simulator.spec import Fault, Job, Noise
from tests.support.lines import EPOCH, MS, steps_events

PAIR = Job(dp=2, steps=2, microbatches=1, layers=1, kernels=1)
# The smallest that raise each kind of finding.
FAULTY_JOBS = {
    "rank": replace(PAIR, dp=4, steps=6, faults=(Fault("device", rank=1, factor=2),)),
    "stall": replace(PAIR, pp=2, steps=4, faults=(Fault("stall", rank=1, onset=3),)),
    "stage": replace(PAIR, dp=1, pp=3, steps=6, faults=(Fault("stage", stage=1, factor=2),)),
    "link": replace(PAIR, steps=20, faults=(Fault("link", rank=1, factor=8, onset=12),)),
    "load": replace(PAIR, dp=4, steps=8, noise=Noise(imbalance=0.4)),
}
# Those that have parsers of their own.
CAPTURE_FORMATS = {
    "v4": CaptureFormat(step_marks=True, metadata=True),
    "v6": CaptureFormat(stars="v6", rank_id=True),
    "aicpu": CaptureFormat(dispatch="aicpu", ids="split", rank_id=True),
    "level0": CaptureFormat(level=0, ids="plain", first_task_id=65_532, rank_id=True),
}

_LATE = EPOCH + 300 * MS
_RANK = {"kind": "rank", "rank": 0, "v": 1, "job": "j", "attempt": "1", "world_size": 2, "node": "n"}
_CALL = {"kind": "collective", "rank": 0, "group": "dp", "start_ns": _LATE, "seq": 3, "bytes": 64}
_STEP = {"kind": "step", "rank": 1, "step": 3, "start_ns": _LATE, "end_ns": _LATE + 9 * MS}
EVENTS = [
    _RANK | {"device": 0, "clock": "device", "chip": "910B", "hccl_algo": "level0:NA;level1:ring"},
    _RANK | {"rank": 1, "device": 1, "layout": {"tp": 1, "dp": 2, "ep": 1, "order": "tp-cp-ep-dp-pp"}},
    {"kind": "group", "group": "dp", "ranks": [0, 1], "role": "dp"},
    *steps_events(0, range(3)),
    *steps_events(1, range(3)),
    _CALL | {"op": "send", "peer": 1, "end_ns": _LATE + MS, "algorithm": "MESH-RING"},
    _CALL | {"op": "broadcast", "seq": 4, "finished": True},
    _CALL | {"op": "all_gather", "seq": 5},
    _CALL | {"op": "all_to_all", "seq": 6, "end_ns": _LATE + MS, "received_bytes": 32, "overlapped": True},
    _STEP | {"work": 4096.5, "loader_ns": MS, "gc_ns": MS},
    {"kind": "phase", "rank": 0, "name": "startup", "start_ns": EPOCH - 50 * MS, "end_ns": EPOCH},
    {"Kind": "Task", "Rank": "1", "name": 7, "startNs": f"{_LATE}", "end_ns": _LATE + MS},
    {"kind": "phase", "rank": 1, "name": "checkpoint", "start_ns": EPOCH, "end_ns": EPOCH + MS},
    {"kind": "phase", "rank": 0, "name": "evaluation", "start_ns": _LATE},
    {"kind": "stack", "rank": 1, "time_ns": _LATE + 90_000 * MS, "frames": ["train.py:1 in main"]},
    {"kind": "heartbeat", "rank": 0, "time_ns": _LATE + 90_000 * MS},
    {"kind": "blind_spot", "rank": 1, "what": "Sends are not recorded.", "remedy": "", "hides_waits": True},
    {"kind": "exit", "rank": 1, "code": 1, "time_ns": _LATE + 91_000 * MS, "error": "ValueError: bad"},
    {"kind": "exit", "rank": 0, "signal": 15, "by_launcher": True},
]
RERUNS = [
    _RANK | {"attempt": "2"},
    *steps_events(0, range(2), base=EPOCH + 200_000 * MS),
    _CALL | {"op": "all_gather", "start_ns": EPOCH + 200_300 * MS},
    _RANK | {"attempt": "3"},
    *steps_events(0, range(2), base=EPOCH + 300_000 * MS),
    *({"kind": "rank", "rank": 1}, *steps_events(1, range(2))),
    *({"kind": "rank", "rank": 1}, *steps_events(1, range(2), base=EPOCH + 300_000 * MS)),
]
CLOCK_SET_BACK = [*steps_events(0, range(3)), *steps_events(0, range(3, 8), base=EPOCH - 3_600_000 * MS)]


@functools.cache
def simulated(job: Job, form: CaptureFormat | EventFormat) -> dict[str, bytes]:
    return written_by(lambda folder: write_job(job, folder, form))


def capture_of(form: CaptureFormat) -> dict[str, bytes]:
    """The files of one rank."""
    both = simulated(PAIR, form)
    capture = PurePath(next(iter(both))).parts[:2]
    return {path: data for path, data in both.items() if PurePath(path).parts[:2] == capture}


def spread(data: bytes, files: Mapping[str, bytes], varied: list[str]) -> dict[str, bytes]:
    """`data` is the `varied` files end to end, so that records which refer to each other change together."""
    changed = dict(files)
    for name in varied:
        changed[name], data = data[: len(files[name])], data[len(files[name]) :]
    changed[varied[-1]] += data
    return changed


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
