"""One rank's reporting, from its call of `init_process_group` until the next one or the exit.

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
from stream_svc.probe.last_call import FOLDER_VARIABLE, LastCall
from stream_svc.probe.marks import MarkedStep, Marks
from stream_svc.probe.sampling import Sampler
from stream_svc.probe.settings import Settings
from stream_svc.probe.stack import StackWatch
from stream_svc.probe.waits import Waits

# Seconds between wake-ups: seldom enough to cost little, often enough to show a stall in time.
TICK_S = 2.0
# Seconds that an exit waits for the last lines.
MAX_EXIT_WAIT_S = 5.0
_NO_GROUPS = "collectives are not reported"


class Session:
    def __init__(
        self, settings: Settings, c10d: Any, rank: int, marks: Marks, waits: Waits, capture: CaptureWatch
    ) -> None:
        now_ns = time.time_ns()
        self.rank = rank
        self._settings, self._c10d = settings, c10d
        self._marks, self._waits, self._capture = marks, waits, capture
        self._groups = Groups(c10d)
        self._collector: Collector | None = None  # once the rank has joined
        self._sampler = Sampler(now_ns)
        self._samples_all = False  # mspti reports every step
        self._identity: dict[str, Any] = {
            "kind": "rank",
            "v": 1,
            "rank": rank,
            "job": settings.job,
            "node": settings.node or socket.gethostname(),
            "device": identity.expected_card(os.environ, accelerated=False),
        }
        self._rank_line_written = ""
        self._stacks = StackWatch(rank, threading.get_ident(), now_ns)
        self._files = EventFiles(settings.out, rank, int(settings.max_disk_mib * 2**20), self._header)
        self._last_call: LastCall | None = None
        self._wake = threading.Event()
        self._has_attempt = threading.Event()
        self._farewell: list[str] | None = None  # the last lines, once the session is to end
        self._clean = self._urgent = False
        self._thread = threading.Thread(target=self._run, name="stream-svc-probe", daemon=True)

    @property
    def has_joined(self) -> bool:
        return self._collector is not None

    def start(self, world_size: int | None) -> None:
        self._identity["world_size"] = world_size
        self._waits.restart(None, lambda: None)
        self._marks.restart(lambda _ended, _next: None, self._wake.set)
        if os.path.isdir(os.environ.get(FOLDER_VARIABLE, "")):
            with harmless("a death by a signal is not reported"):
                self._last_call = LastCall(os.environ[FOLDER_VARIABLE])
        self._thread.start()

    def note_store(self, store: Any) -> None:
        if not self._has_attempt.is_set():
            self._identity = {**self._identity, "attempt": identity.agree_on_attempt(store, self.rank)}
            self._has_attempt.set()

    def join(self, group: Any) -> None:
        now_ns = time.time_ns()
        collector = Collector(self.rank, self._groups, self._marks, self._waits, self._capture, now_ns)
        with harmless(_NO_GROUPS):
            collector.accelerated = is_accelerated(self._c10d, group)
        self._identity = {
            **self._identity,
            "world_size": int(group.size()),
            "device": identity.expected_card(os.environ, accelerated=collector.accelerated),
            "hccl_algo": os.environ.get("HCCL_ALGO", "" if "torch_npu" in sys.modules else None),
        }
        self._waits.restart(self._groups, self._hurry, self._last_call)
        has_mspti = self._settings.mspti and collector.start_mspti()
        self._waits.clock.wanted = self._settings.wants_timing() and not has_mspti
        self._samples_all = has_mspti
        self._marks.restart(self._step_ended, self._wake.set)
        self._collector = collector

    def note_groups(self) -> None:
        with harmless(_NO_GROUPS):
            self._groups.refresh()

    def stop(self) -> None:
        self._end([], clean=True)

    def exit(self, fields: dict[str, Any]) -> None:
        self._end([line({"kind": "exit", "rank": self.rank, **fields})], clean=fields["code"] == 0)

    def _end(self, farewell: list[str], *, clean: bool) -> None:
        self._clean, self._farewell = clean, farewell
        self._has_attempt.set()
        self._wake.set()
        self._thread.join(MAX_EXIT_WAIT_S)

    def _hurry(self) -> None:
        """A call has failed, so the launcher may be about to kill this process."""
        self._urgent = True
        self._wake.set()

    def _step_ended(self, ended: MarkedStep, following: MarkedStep) -> None:
        """Runs on the training thread, which by its first step has chosen its card."""
        waits = self._waits
        if ended.number == 0 and self._collector is not None:
            self._stacks.thread = threading.get_ident()
            with harmless("the card is not reported"):
                card = identity.card_in_use()
                self._identity = {**self._identity, **card}
                self._collector.accelerated = self._collector.accelerated or bool(card)
        taken = self._sampler.takes(following.number, waits.count, ended.end_ns, timed=waits.clock.running)
        following.sampled = taken or self._samples_all
        ended.timed = waits.clock.step_ended(time_next=following.sampled)
        waits.step_ended()

    def _run(self) -> None:
        # The attempt is known as soon as the job's store is, which as a rule is at once.
        self._has_attempt.wait(TICK_S)
        with harmless("this rank is no longer reported"):
            self._report_until_stopped()
        with harmless("the exit is not reported"):
            if self._farewell is not None:
                lines = self._progress(final=True)
                self._write(self._phases() + lines + self._farewell)
                if self._last_call is not None:
                    self._last_call.remove()
        if self._collector is not None:
            self._collector.stop_mspti()
        self._files.close()

    def _report_until_stopped(self) -> None:
        tick_at = 0.0
        while self._farewell is None:
            now = time.time()
            # The last test is for a wall clock that was set back.
            if now >= tick_at or self._urgent or tick_at - now > TICK_S:
                self._urgent = False
                self.tick()
                # Ranks wake at the same moments, so a job pays once for the pause, not once for each rank.
                tick_at = (now // TICK_S + 1) * TICK_S
            else:
                self._write(self._phases())
            if self._wake.wait(min(tick_at - time.time(), TICK_S)):
                self._wake.clear()

    def tick(self) -> None:
        # Phases come first in the file, but are taken last, so that none ends unseen within a written step.
        lines = self._progress(final=False) + self._signs_of_life()
        self._write(self._phases() + lines)

    def _progress(self, *, final: bool) -> list[str]:
        if self._collector is None:
            return []
        return self._collector.lines(time.time_ns(), final=final, clean=final and self._clean)

    def _signs_of_life(self) -> list[str]:
        now_ns = time.time_ns()
        if self._collector is not None:
            self.note_groups()
            self._stacks.progressed(self._collector.progress_ns)
        heartbeat = f'{{"kind":"heartbeat","rank":{self.rank},"time_ns":{now_ns}}}\n'
        return [*self._stacks.lines(now_ns), heartbeat]

    def _phases(self) -> list[str]:
        return [line({**phase, "rank": self.rank}) for phase in self._marks.take_phases(time.time_ns())]

    def _rank_line(self) -> str:
        clock = self._collector.clock if self._collector else None
        return line({**self._identity, "clock": clock, "layout": self._groups.layout})

    def _header(self) -> list[str]:
        """What a reader that begins with this file needs to know."""
        phases = [line({**phase, "rank": self.rank}) for phase in list(self._marks.open_phases.values())]
        blind_spots = self._waits.blind_spots.all_lines(self.rank)
        return [self._rank_line(), *self._groups.all_lines(), *blind_spots, *phases]

    def _write(self, lines: list[str]) -> None:
        rank_line = self._rank_line()
        changes = [rank_line] * (rank_line != self._rank_line_written) + self._groups.new_lines()
        changes += self._waits.blind_spots.new_lines(self.rank)
        # The first file's header has the changes, and the phases that are open.
        header = [] if self._rank_line_written else [*changes, *self._header()]
        self._files.write(
            [text for text in changes + lines if text not in header] if header else changes + lines
        )
        self._rank_line_written = rank_line
        if self._last_call is not None and self._files.path is not None:
            self._last_call.note_file(self.rank, self._files.path)
