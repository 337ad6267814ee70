"""Decode and match a device log: `python -m benchmarks.matching [--steps 10]`.

The log is one rank's of a simulated job, with swapped ids and FFTS+ sub-tasks. It is fed from memory in the
pieces that the sidecar reads, through framing, id decoding, the checks for lost records, and pairing.
The baseline is a plain `struct` and `dict` loop that decodes the same ids and collects each task as a tuple.
Each figure is the best CPU time of a few runs, and both sides must find the same tasks.
"""

import argparse
import struct
import tempfile
import time
from pathlib import Path

from stream_svc.formats.capture import streams
from stream_svc.formats.capture.framing import Framer
from stream_svc.matching.pairing.device_log import DeviceLog
from stream_svc.matching.stats import CaptureStats
from stream_svc.model.arrays import keep_freed_memory
from stream_svc.simulator.capture.format import CaptureFormat
from stream_svc.simulator.output import write_job
from stream_svc.simulator.spec import Job
from stream_svc.sources.capture.control import ControlFiles
from stream_svc.sources.capture.feed import LOG_PIECE_BYTES

TARGET_RATIO = 12


def plain_loop(data):
    waiting, tasks = {}, []
    for head, magic, stream, task, tick, _, context in struct.iter_unpack("<HHHHQHH44x", data):
        function, sqe_type = head & 0x3F, head >> 10
        if magic != 0x6BD3 or function not in (0, 1, 34, 35):
            continue
        if stream & 0x8000 and sqe_type not in (3, 4):
            stream, task = task, task & 0x8000 | stream & 0x7FFF
        key = (stream & 0x7FFF, task, context if function > 1 else 0xFFFFFFFF)
        if not function & 1:
            waiting[key] = (tick, sqe_type)
        elif key in waiting:
            tasks.append((*key, *waiting.pop(key), tick))
    return tasks


def matched(pieces, control):
    framer, log = (
        Framer(streams.framing(streams.TASK_LOG, v6=False)),
        DeviceLog(control, CaptureStats("benchmark")),
    )
    return [*(log.add(*framer.cut(piece)[:2]) for piece in pieces), log.flush(last=True)]


def read_files(paths):
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            while file.read(LOG_PIECE_BYTES):
                pass


def best_seconds(runs, work, *arguments):
    times = []
    for _ in range(runs):
        result = None  # freeing the last one is no part of the work
        started = time.process_time()
        result = work(*arguments)
        times.append(time.process_time() - started)
    return min(times), result


def main():
    keep_freed_memory()  # as the sidecar does
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10)
    job = Job(
        tp=2, dp=1, layers=32, microbatches=16, kernels=9, compute_ms=4000, steps=parser.parse_args().steps
    )
    with tempfile.TemporaryDirectory() as scratch:
        write_job(job, Path(scratch), CaptureFormat())
        folder = next(Path(scratch).rglob("device_0"))
        control = ControlFiles(folder, 0).read(settled=True)[0]
        control.expanded = True
        slices = [
            (streams.parse_slice_name(path.name), path) for path in folder.glob("data/stars_soc.data.*")
        ]
        paths = [path for _, path in sorted(each for each in slices if each[0])]
        reading_s, _ = best_seconds(3, read_files, paths)
        data = b"".join(path.read_bytes() for path in paths)
    pieces = [data[at : at + LOG_PIECE_BYTES] for at in range(0, len(data), LOG_PIECE_BYTES)]
    plain_s, expected = best_seconds(3, plain_loop, data)
    matching_s, found = best_seconds(7, matched, pieces, control)
    assert sum(tasks.size for tasks in found) == len(expected)
    assert sum(int((tasks["end"] - tasks["start"]).sum()) for tasks in found) == sum(
        t[5] - t[3] for t in expected
    )

    millions = len(data) / 64 / 1e6
    print(f"decode and match, {millions:.2f} million records")
    print(f"  matcher     {millions / matching_s:6.1f} million a second")
    print(f"  plain loop  {millions / plain_s:6.1f} million a second")
    print(f"  ratio       {plain_s / matching_s:6.1f} (target {TARGET_RATIO})")
    print(f"  {reading_s / matching_s:.0%} of the speed of reading the cached files")


if __name__ == "__main__":
    main()
