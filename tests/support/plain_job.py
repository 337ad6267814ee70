"""A job simple enough to work out by hand."""

import json

MS = 10**6
EPOCH = 1_800_000_000 * 10**9


def write_plain_job(folder, *, steps=6, node="node0"):
    """Four ranks compute for 100 ms, but rank 2 for 150; then all leave an all-reduce 10 ms later."""
    lines = [{"kind": "group", "group": "dp0", "role": "dp", "ranks": [0, 1, 2, 3]}]
    for rank in range(4):
        place = {"world_size": 4, "node": node, "device": rank + 4, "layout": {"dp": 4}}
        lines.append({"kind": "rank", "rank": rank, **place})
        for step in range(steps):
            start = EPOCH + step * 160 * MS
            done, end = start + (150 if rank == 2 else 100) * MS, start + 160 * MS
            call = {
                "group": "dp0",
                "op": "all_reduce",
                "seq": step,
                "bytes": 10**8,
                "algorithm": "MESH-RING-NHR",
            }
            lines += [
                {"kind": "task", "rank": rank, "name": "MatMul", "start_ns": start, "end_ns": done},
                {"kind": "collective", "rank": rank, "start_ns": done, "end_ns": end, **call},
                {"kind": "step", "rank": rank, "step": step, "start_ns": start, "end_ns": end},
            ]
    (folder / "job.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder
