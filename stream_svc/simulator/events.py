"""Writes a job as event lines, one file for each rank."""

import json
import math
from bisect import bisect_right
from dataclasses import dataclass
from itertools import pairwise
from operator import itemgetter
from pathlib import Path

import numpy as np

from stream_svc.simulator.algorithms import Algorithms
from stream_svc.simulator.cluster import Cluster, Floats
from stream_svc.simulator.program import COMPUTE_STREAM, Instruction, Program
from stream_svc.simulator.recorder import Losses
from stream_svc.simulator.spec import require_range
from stream_svc.simulator.steps import FIRST_ATTEMPT, AttemptEnd, OpTimes, ProcessExit, Step

Line = tuple[float, str]  # when it is due, and its text

LONE_TASK_NS = 1e9
SIZE_UNIT = 256  # bytes; sizes that vary are whole tokens


@dataclass(frozen=True, kw_only=True)
class EventFormat:
    exit_lines: bool = True
    step_lines: bool = True
    phase_lines: bool = True  # whether start-up, evaluations and checkpoints are declared
    layout: bool = True  # in the rank lines, and roles in the group lines
    in_flight_after_s: float = 1.0  # a collective that lasts longer is first reported without its end
    work: bool = False  # tokens, in the step lines
    host_parts: bool = False  # the loader's and the garbage collector's time, in the step lines
    received_bytes: bool = True  # of all-to-alls whose sizes vary
    attempts: bool = True  # whether a job that may restart numbers its attempts
    heartbeat_s: float = 0.0  # between a living rank's signs of life once the job has stopped; 0 is none

    def __post_init__(self) -> None:
        if self.heartbeat_s:
            require_range("heartbeat_s", self.heartbeat_s, 0.1)


class EventWriter:
    def __init__(self, out: Path, algorithms: Algorithms, rank: int, options: EventFormat) -> None:
        self._cluster: Cluster = algorithms.cluster
        self._algorithms, self._rank, self._options = algorithms, rank, options
        self._path = out / self._cluster.node_name(rank) / f"rank-{rank}.jsonl"
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._losses = Losses(self._cluster, rank)
        self._heads: dict[Program, list[str]] = {}
        self._attempt = FIRST_ATTEMPT
        self._pending: list[Line] = [(0.0, text) for text in self._introduction()]

    def queue(self, step: Step) -> float:
        line = step.timeline(self._rank)
        first = self._losses.first_row(step, line.program.step_length)
        lines = self._beginning(step) if step.number == step.attempt.first_step else []
        lines += self._operations(line, first, self._last_word(step.ending))
        lines += self._step_and_phases(step, line, whole=first == 0)
        if step.ending:
            lines += self._ending(step.ending, line, float(step.start[self._rank]))
        self._pending += sorted(lines, key=itemgetter(0))  # stable: a step's line follows its last operation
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
        numbered = self._options.attempts and job.lifecycle.restart_s is not None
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
                **({"attempt": str(self._attempt.number)} if numbered else {}),
            )
        ]
        for groups in cluster.groups.values():
            role = {"role": groups.label} if self._options.layout else {}
            members = groups.ranks(rank).tolist()
            lines.append(_encode({"kind": "group", "group": groups.name(rank), **role, "ranks": members}))
        return lines

    def _beginning(self, step: Step) -> list[Line]:
        self._attempt, ending = step.attempt, step.ending
        lines = [(step.attempt.began, text) for text in self._introduction()] if step.attempt.number else []
        if ending and ending.in_startup:
            return lines + ([] if self._rank in ending.absent else self._phase("startup", step.attempt.began))
        if step.start[self._rank] > step.attempt.began:
            lines += self._phase("startup", step.attempt.began, float(step.start[self._rank]))
        return lines

    def _phase(self, name: str, start: float, end: float = math.inf) -> list[Line]:
        if not self._options.phase_lines or start == math.inf:
            return []
        phase = {"name": name, "start_ns": self._clock(start)}
        closed = [(end, self._line("phase", **phase, end_ns=self._clock(end)))] if end < math.inf else []
        return [(start, self._line("phase", **phase)), *closed]

    def _head(self, op: Instruction, *, sized: bool = True) -> str:
        """The part of an operation's line that is the same in every step, left open."""
        cluster, rank = self._cluster, self._rank
        if op.role is None:
            return self._line("task", name=op.name, stream=COMPUTE_STREAM)[:-2]
        fields: dict[str, object] = {"group": cluster.groups[op.role].name(rank), "op": op.name}
        if sized:
            fields["bytes"] = op.bytes
        if algorithm := self._algorithms.reported(rank, op):
            fields["algorithm"] = algorithm
        if op.peer:
            fields["peer"] = cluster.neighbour(rank, op.peer)
        return self._line("collective", **fields)[:-2]

    def _sized_heads(self, line: OpTimes) -> list[str]:
        program = line.program
        if program not in self._heads:
            texts = {op: self._head(op, sized=line.sent is None) for op in set(program.ops)}
            self._heads[program] = [texts[op] for op in program.ops]
        if line.sent is None or line.received is None:
            return self._heads[program]
        heads, sent, received = (
            list(self._heads[program]),
            _sizes(line, line.sent),
            _sizes(line, line.received),
        )
        for row in np.flatnonzero(~program.is_kernel).tolist():
            heads[row] += f',"bytes":{sent[row]}'
            if self._options.received_bytes and program.ops[row].name == "all_to_all":
                heads[row] += f',"received_bytes":{received[row]}'
        return heads

    def _last_word(self, ending: AttemptEnd | None) -> ProcessExit:
        return ending.exits.get(self._rank, ProcessExit(math.inf)) if ending else ProcessExit(math.inf)

    def _noticed(self, start: Floats, last: ProcessExit) -> Floats:
        """When calls are reported in flight. A dying process reports its own, or its launcher does."""
        noticed = start + self._options.in_flight_after_s * 1e9
        late = np.where(np.isfinite(start), last.time if last.error or last.signal else math.inf, math.inf)
        return np.where(noticed <= last.time, noticed, late)

    def _operations(self, line: OpTimes, first: int, last: ProcessExit) -> list[Line]:
        program, cluster = line.program, self._cluster
        heads, seq, due = self._sized_heads(line), line.seq.tolist(), line.end.tolist()
        origin = cluster.clock_origin_ns(self._rank)
        start = (origin + cluster.drifted(self._rank, line.start)).tolist()
        end = (origin + cluster.drifted(self._rank, line.end)).tolist()

        kept = self._losses.kept(len(heads))
        kept[:first] = False
        ended = kept & np.isfinite(line.end)
        noticed = self._noticed(line.start, last)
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

    def _step_and_phases(self, step: Step, line: OpTimes, *, whole: bool) -> list[Line]:
        rank, options, lines = self._rank, self._options, []
        end = float(line.end[line.program.step_length - 1])
        if options.step_lines and whole and end < math.inf:
            fields = {
                "step": step.stated_number,
                "start_ns": self._clock(step.start[rank]),
                "end_ns": self._clock(end),
            }
            if options.work:
                fields["work"] = round(step.tokens[rank])
            if options.host_parts:
                fields |= {"loader_ns": round(step.loader_ns[rank]), "gc_ns": round(step.pause_ns[rank])}
            lines.append((end, self._line("step", **fields)))
        for name, rows in line.program.phases.items():
            lines += self._phase(name, float(line.end[rows[0] - 1]), float(line.end[rows[-1]]))
        return lines

    def _ending(self, ending: AttemptEnd, line: OpTimes, step_start: float) -> list[Line]:
        rank, last, lines = self._rank, self._last_word(ending), []
        until = min(last.time, ending.over)
        if stray := ending.strays.get(rank):
            noticed = float(self._noticed(np.array(stray.start), last))
            if noticed < math.inf and self._losses.kept(1)[0]:
                text = f'{self._head(stray.op)},"seq":{stray.seq},"start_ns":{self._clock(stray.start)}}}\n'
                lines.append((noticed, text))
        alone = np.arange(ending.works_alone_from.get(rank, until), until, LONE_TASK_NS).tolist()
        for start, end in pairwise(alone):
            times = {"start_ns": self._clock(start), "end_ns": self._clock(end)}
            lines.append((end, self._line("task", name="MatMulV3", stream=COMPUTE_STREAM, **times)))
        if every_ns := self._options.heartbeat_s * 1e9:
            idle_from = line.end.max(where=np.isfinite(line.end), initial=step_start)
            beats = np.arange(idle_from + every_ns, until, every_ns).tolist()
            lines += [(time, self._line("heartbeat", time_ns=self._clock(time))) for time in beats]
        if self._options.exit_lines and (last.code is not None or last.signal):
            how = {
                "code": last.code,
                "signal": last.signal,
                "error": last.error,
                "by_launcher": last.by_launcher or None,
            }
            stated = {key: value for key, value in how.items() if value is not None}
            lines.append((last.time, self._line("exit", **stated, time_ns=self._clock(last.time))))
        return lines


def _sizes(line: OpTimes, scale: Floats) -> list[int]:
    nominal = line.program.bytes
    scaled = np.maximum(nominal * scale // SIZE_UNIT, 1).astype(np.int64) * SIZE_UNIT
    sizes: list[int] = np.where(scale == 1, nominal, scaled).tolist()
    return sizes


def _encode(event: dict[str, object]) -> str:
    return json.dumps(event, separators=(",", ":")) + "\n"
