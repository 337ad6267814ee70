"""One rank's reporting, from joining a process group until the next one or the exit.

All reading and writing happens on the probe's own thread, so a hung disk cannot hold up training.
"""

from __future__ import annotations

import os
import socket
import sys
import threading
import time
from typing import Any

from stream_svc.probe import identity
from stream_svc.probe.capture import CaptureWatch
from stream_svc.probe.collector import Collector
from stream_svc.probe.files import EventFiles, line
from stream_svc.probe.groups import Groups, is_accelerated
from stream_svc.probe.guard import harmless
from stream_svc.probe.marks import Marks, drain
from stream_svc.probe.pace import TICK_S, next_multiple
from stream_svc.probe.settings import Settings
from stream_svc.probe.stack import StackWatch

# Seconds that an exit waits for the last lines.
MAX_EXIT_WAIT_S = 5.0
_NO_GROUPS = "collectives are not reported"


class Session:
    def __init__(
        self, settings: Settings, c10d: Any, group: Any, marks: Marks, capture: CaptureWatch, *, late: bool
    ) -> None:
        now_ns = time.time_ns()
        self._settings = settings
        self._marks = marks
        self._capture = capture
        self._rank = rank = int(group.rank())
        self._groups = Groups(c10d)
        # The ring outlives a process group, so it may hold the calls of an earlier one.
        self._collector = Collector(rank, self._groups, now_ns, 0 if late else now_ns)
        with harmless(_NO_GROUPS):
            self._collector.accelerated = is_accelerated(c10d, group)
        self._identity: dict[str, Any] = {
            "kind": "rank",
            "v": 1,
            "rank": rank,
            "job": settings.job,
            "attempt": identity.agree_on_attempt(c10d, rank),
            "world_size": int(group.size()),
            "node": settings.node or socket.gethostname(),
            "device": identity.expected_card(os.environ, accelerated=self._collector.accelerated),
            "hccl_algo": os.environ.get("HCCL_ALGO", "" if "torch_npu" in sys.modules else None),
        }
        self._rank_line_written = ""
        self._stacks = StackWatch(rank, threading.get_ident(), now_ns)
        self._files = EventFiles(settings.out, rank, int(settings.max_disk_mib * 2**20), self._header)
        self._wake = threading.Event()
        self._farewell: list[str] | None = None  # the last lines, once the session is to end
        self._clean = False
        self._thread = threading.Thread(target=self._run, name="stream-svc-probe", daemon=True)

    def start(self) -> None:
        self._marks.restart(self._note_card, self._wake.set)
        if self._settings.mspti:
            self._collector.start_mspti()
        self._thread.start()

    def note_groups(self) -> None:
        with harmless(_NO_GROUPS):
            self._groups.refresh()

    def stop(self) -> None:
        self._end([], clean=True)

    def exit(self, code: int | None) -> None:
        farewell = line({"kind": "exit", "rank": self._rank, "code": code, "time_ns": time.time_ns()})
        self._end([farewell], clean=code == 0)

    def _end(self, farewell: list[str], *, clean: bool) -> None:
        self._clean, self._farewell = clean, farewell
        self._wake.set()
        self._thread.join(MAX_EXIT_WAIT_S)

    def _note_card(self) -> None:
        """Runs on the training thread, which by its first step has chosen its card."""
        self._stacks.thread = threading.get_ident()
        with harmless("the card is not reported"):
            card = identity.card_in_use()
            self._identity = {**self._identity, **card}
            self._collector.accelerated = self._collector.accelerated or bool(card)

    def _run(self) -> None:
        with harmless("this rank is no longer reported"):
            self._report_until_stopped()
        with harmless("the exit is not reported"):
            if self._farewell is not None:
                self._write(self._progress(final=True) + self._phases() + self._farewell)
        self._collector.stop_mspti()
        self._files.close()

    def _report_until_stopped(self) -> None:
        tick_at = read_at = 0.0
        while self._farewell is None:
            now = time.time()
            lines = self._phases()
            # The second test of each pair is for a wall clock that was set back.
            if now >= read_at or read_at - now > 2 * TICK_S:
                lines += self._progress(final=False)
                read_at = next_multiple(now, self._collector.pace.interval_s)
            if now >= tick_at or tick_at - now > TICK_S:
                lines += self._signs_of_life()
                tick_at = next_multiple(now, TICK_S)
            self._write(lines)
            if self._wake.wait(min(min(read_at, tick_at) - time.time(), TICK_S)):
                self._wake.clear()

    def _progress(self, *, final: bool) -> list[str]:
        with self._capture.reading:
            if self._capture.active:
                return []
            now_ns = time.time_ns()
            return self._collector.lines(drain(self._marks.steps), now_ns, final=final, clean=self._clean)

    def _signs_of_life(self) -> list[str]:
        now_ns = time.time_ns()
        self.note_groups()
        waiting_steps = self._marks.steps
        self._stacks.progressed(waiting_steps[-1][1] if waiting_steps else self._collector.progress_ns)
        heartbeat = f'{{"kind":"heartbeat","rank":{self._rank},"time_ns":{now_ns}}}\n'
        return [*self._stacks.lines(now_ns), heartbeat]

    def _phases(self) -> list[str]:
        return [line({**phase, "rank": self._rank}) for phase in drain(self._marks.phases)]

    def _rank_line(self) -> str:
        return line({**self._identity, "clock": self._collector.clock, "layout": self._groups.layout})

    def _header(self) -> list[str]:
        """What a reader that begins with this file needs to know."""
        phases = [line({**phase, "rank": self._rank}) for phase in list(self._marks.open_phases.values())]
        return [self._rank_line(), *self._groups.all_lines(), *phases]

    def _write(self, lines: list[str]) -> None:
        rank_line = self._rank_line()
        changes = [rank_line] * (rank_line != self._rank_line_written) + self._groups.new_lines()
        # The first file's header has them all.
        self._files.write(changes + lines if self._rank_line_written else lines)
        self._rank_line_written = rank_line
