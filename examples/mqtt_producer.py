"""Publishes records for an `mqtt://` source. It needs paho-mqtt and msgpack, and nothing of stream-svc.

stream-svc run mqtt://127.0.0.1:1883
python examples/mqtt_producer.py --job demo                     # made-up events; rank 2 is slow
python examples/mqtt_producer.py --job demo --capture PROF_...  # a finished raw capture
"""

import argparse
import re
import socket
import time
from pathlib import Path

import msgpack
import paho.mqtt.client as mqtt

RANKS, SLOW_RANK, STEPS = 4, 2, 60
MS = 1_000_000
CHUNK_BYTES = 256 * 1024


def level(name):
    """A name as one level of a topic."""
    return re.sub(r"[%/+#]", lambda match: f"%{ord(match[0]):02X}", name)


def event_messages():
    """One message for each step: the ranks compute, then wait for each other in an all-reduce."""
    ranks = list(range(RANKS))
    hello = [{"kind": "rank", "rank": rank, "world_size": RANKS, "device": rank} for rank in ranks]
    yield "events", [*hello, {"kind": "group", "group": "world", "role": "dp", "ranks": ranks}]
    step_ns = 150 * MS
    start = time.time_ns() - STEPS * step_ns
    for step in range(STEPS):
        end, events = start + step_ns, []
        for rank in ranks:
            computed = start + (140 if rank == SLOW_RANK else 100) * MS
            call = {"group": "world", "op": "all_reduce", "seq": step, "bytes": 1 << 26}
            events += [
                {"kind": "task", "rank": rank, "name": "MatMul", "start_ns": start, "end_ns": computed},
                {"kind": "collective", "rank": rank, "start_ns": computed, "end_ns": end, **call},
                {"kind": "step", "rank": rank, "step": step, "start_ns": start, "end_ns": end},
            ]
        yield "events", events
        start = end


def capture_messages(capture):
    """Each file in chunks, in the profiler's order: control files, then data, then the marks of the end."""

    def order(path):
        is_data = path.parent.name == "data" and "expand_stream_spec" not in path.name
        return path.name.startswith("end_info"), is_data, path.suffix == ".done", len(path.name), path.name

    patterns = ("host/*", "host/data/*", "device_*/*", "device_*/data/*")
    files = (path for pattern in patterns for path in capture.glob(pattern) if path.is_file())
    for path in sorted(files, key=order):
        topic = f"capture/{capture.name}/{path.relative_to(capture)}"
        data = path.read_bytes()
        for offset in range(0, len(data) or 1, CHUNK_BYTES):
            yield topic, {"v": 1, "offset": offset, "data": data[offset : offset + CHUNK_BYTES]}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=1883)
    parser.add_argument("--node", default=socket.gethostname())
    parser.add_argument("--job", required=True)
    parser.add_argument("--capture", type=Path, help="a PROF_* folder")
    options = parser.parse_args()

    client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2)
    client.connect(options.host, options.port)
    client.loop_start()
    root = f"stream-svc/v1/records/{level(options.node)}/{level(options.job)}"
    for topic, body in capture_messages(options.capture.resolve()) if options.capture else event_messages():
        client.publish(f"{root}/{topic}", msgpack.packb(body), qos=1).wait_for_publish()
    client.disconnect()
    client.loop_stop()


if __name__ == "__main__":
    main()
