"""Writes a job as event lines, one file for each rank."""

import json
from bisect import bisect_right
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path

import numpy as np

from stream_svc.simulator.algorithms import Algorithms
from stream_svc.simulator.cluster import Cluster
from stream_svc.simulator.engine import Step, Timeline
from stream_svc.simulator.program import COMPUTE_STREAM, Op, Program
from stream_svc.simulator.recorder import Losses

Line = tuple[float, str]  # when it is due, and its text


@dataclass(frozen=True, kw_only=True)
class EventFormat:
    exit_lines: bool = True
    step_lines: bool = True
    phase_lines: bool = True  # whether checkpoints are declared
    layout: bool = True  # in the rank lines, and roles in the group lines
    in_flight_after_s: float = 1.0  # a collective that lasts longer is first reported without its end


class EventWriter:
    def __init__(self, out: Path, algorithms: Algorithms, rank: int, options: EventFormat) -> None:
        self._cluster: Cluster = algorithms.cluster
        self._algorithms, self._rank, self._options = algorithms, rank, options
        self._path = out / self._cluster.node_name(rank) / f"rank-{rank}.jsonl"
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._losses = Losses(self._cluster, rank)
        self._heads: dict[Program, list[str]] = {}
        self._pending: list[Line] = [(0.0, text) for text in self._introduction()]

    def queue(self, step: Step) -> float:
        line = step.timeline(self._rank)
        first = self._losses.first_row(step, line.program.step_length)
        self._pending += self._operations(line, first)
        self._pending += self._step_and_phase(step, line, whole=first == 0)
        self._pending.sort(key=itemgetter(0))  # stable: a step's line stays after its last operation
        return self._pending[-1][0] if self._pending else 0.0

    def flush(self, until: float) -> None:
        due = bisect_right(self._pending, until, key=itemgetter(0))
        if due:
            self._append("".join([text for _, text in self._pending[:due]]))
            del self._pending[:due]

    def finish(self, now: float) -> None:
        if self._options.exit_lines:
            self._append(self._line("exit", code=0, time_ns=self._clock(now)))

    def _append(self, text: str) -> None:
        # Opened for each write, as a job can have more ranks than a process has file descriptors.
        with self._path.open("a", encoding="utf-8") as file:
            file.write(text)

    def _line(self, kind: str, **fields: object) -> str:
        return _encode({"kind": kind, "rank": self._rank, **fields})

    def _clock(self, time: float) -> int:
        return self._cluster.clock_origin_ns(self._rank) + int(
            self._cluster.drifted(self._rank, np.array(time))
        )

    def _introduction(self) -> list[str]:
        cluster, job, rank = self._cluster, self._cluster.job, self._rank
        layout = {"tp": job.tp, "cp": job.cp, "dp": job.dp, "pp": job.pp, "ep": job.ep, "order": job.order}
        lines = [
            self._line(
                "rank",
                v=1,
                job=job.name,
                world_size=job.world_size,
                node=cluster.node_name(rank),
                device=int(cluster.device[rank]),
                chip=job.chip,
                hccl_algo=self._algorithms.setting(rank),
                **({"layout": layout} if self._options.layout else {}),
            )
        ]
        for groups in cluster.groups.values():
            role = {"role": groups.label} if self._options.layout else {}
            members = groups.ranks(rank).tolist()
            lines.append(_encode({"kind": "group", "group": groups.name(rank), **role, "ranks": members}))
        return lines

    def _head(self, op: Op) -> str:
        """The part of an operation's line that is the same in every step, left open."""
        cluster, rank = self._cluster, self._rank
        if op.role is None:
            return self._line("task", name=op.name, stream=COMPUTE_STREAM)[:-2]
        fields = {"group": cluster.groups[op.role].name(rank), "op": op.name, "bytes": op.bytes}
        fields["algorithm"] = self._algorithms.reported(rank, op)
        if op.peer:
            fields["peer"] = int(cluster.stage_ranks[cluster.stage[rank] + op.peer, cluster.column[rank]])
        return self._line("collective", **fields)[:-2]

    def _operations(self, line: Timeline, first: int) -> list[Line]:
        program, cluster = line.program, self._cluster
        if program not in self._heads:
            texts = {op: self._head(op) for op in set(program.ops)}
            self._heads[program] = [texts[op] for op in program.ops]
        heads, seq, due = self._heads[program], line.seq.tolist(), line.end.tolist()
        origin = cluster.clock_origin_ns(self._rank)
        start = (origin + cluster.drifted(self._rank, line.start)).tolist()
        end = (origin + cluster.drifted(self._rank, line.end)).tolist()

        kept = self._losses.kept(len(heads))
        kept[:first] = False
        ended = kept & np.isfinite(line.end)
        noticed = line.start + self._options.in_flight_after_s * 1e9
        lines = [
            (due[i], f'{heads[i]},"start_ns":{start[i]},"end_ns":{end[i]}}}\n')
            for i in np.flatnonzero(ended & program.is_kernel).tolist()
        ]
        lines += [
            (due[i], f'{heads[i]},"seq":{seq[i]},"start_ns":{start[i]},"end_ns":{end[i]}}}\n')
            for i in np.flatnonzero(ended & ~program.is_kernel).tolist()
        ]
        lines += [
            (float(noticed[i]), f'{heads[i]},"seq":{seq[i]},"start_ns":{start[i]}}}\n')
            for i in np.flatnonzero(kept & ~program.is_kernel & (noticed < line.end)).tolist()
        ]
        return lines

    def _step_and_phase(self, step: Step, line: Timeline, *, whole: bool) -> list[Line]:
        if step.stalled:
            return []
        lines = []
        end, after = float(line.end[line.program.step_length - 1]), float(line.end[-1])
        if self._options.step_lines and whole:
            start_ns = self._clock(step.start[self._rank])
            lines.append(
                (end, self._line("step", step=step.number, start_ns=start_ns, end_ns=self._clock(end)))
            )
        if self._options.phase_lines and after > end:
            phase = {"name": "checkpoint", "start_ns": self._clock(end)}
            lines.append((end, self._line("phase", **phase)))
            lines.append((after, self._line("phase", **phase, end_ns=self._clock(after))))
        return lines


def _encode(event: dict[str, object]) -> str:
    return json.dumps(event, separators=(",", ":")) + "\n"
