"""The cost of waiting: `python -m benchmarks.idle`.

A real sidecar, connected to Mosquitto, follows 1,000 finished captures while nothing happens; its CPU time
is read from /proc. The baseline is a sidecar on an empty folder, over the same seconds. Then one more
capture is moved into the folder, and the time until the sidecar has found it is taken.
"""

import os
import shutil
import tempfile
import time
from pathlib import Path

from stream_svc.simulator.capture.format import CaptureFormat
from stream_svc.simulator.output import write_job
from stream_svc.simulator.spec import Job
from stream_svc.sources.poll_schedule import WARM_S
from tests.support.mosquitto import Mosquitto
from tests.support.needs import eventually
from tests.support.services import Service

CAPTURES = 1000
MEASURED_S = 15


def inputs(sidecar):
    return sidecar.metrics().total("sidecar_inputs")


def main():
    with tempfile.TemporaryDirectory() as name, Mosquitto(name) as broker:
        folder = Path(name)
        write_job(Job(steps=1, dp=2, microbatches=1, layers=1), folder / "one", CaptureFormat())
        capture = min((folder / "one").rglob("PROF_*"))
        (folder / "empty").mkdir()
        for number in range(CAPTURES):
            shutil.copytree(capture, folder / "many" / f"{capture.name}{number}", copy_function=os.link)
        with (
            Service("sidecar", folder / "many", "--broker", broker.url, "--node", "a") as many,
            Service("sidecar", folder / "empty", "--broker", broker.url, "--node", "b") as empty,
        ):
            eventually(lambda: inputs(many) == CAPTURES, "the captures to be found")
            eventually(lambda: many.metrics().total("sidecar_inputs_behind") == 0, "the captures to be read")
            time.sleep(WARM_S)
            before = many.cpu_seconds(), empty.cpu_seconds()
            time.sleep(MEASURED_S)
            share = (many.cpu_seconds() - before[0]) / MEASURED_S
            baseline = (empty.cpu_seconds() - before[1]) / MEASURED_S
            started_s = time.monotonic()
            capture.rename(folder / "many" / capture.name)
            eventually(lambda: inputs(many) > CAPTURES, "the new capture to be found")
            found_s = time.monotonic() - started_s
    print(f"idle, {CAPTURES:,} captures: {share:.2%} of a core (target: under 1%; with none: {baseline:.2%})")
    print(f"a new capture is found after {found_s:.2f} s (target: about 0.5 s)")


if __name__ == "__main__":
    main()
