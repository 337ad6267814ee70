import pickle
import time
from collections import deque
from types import SimpleNamespace

ring = deque(maxlen=256)


def record(backend, op):
    number = ring[-1]["record_id"] + 1 if ring else 0
    ring.append(
        {
            "record_id": number,
            "process_group": ("0", "default_pg"),
            "collective_seq_id": number + 1,
            "profiling_name": f"{backend}:{op}",
            "time_created_ns": time.time_ns(),
            "input_sizes": [[1024]],
            "input_dtypes": ["Float"],
            "state": "scheduled" if backend == "gloo" else "completed",
            "retired": True,
        }
    )


def dump(includeStackTraces=True):
    return pickle.dumps({"entries": list(ring)})


_distributed_c10d = SimpleNamespace(_dump_fr_trace=dump)
