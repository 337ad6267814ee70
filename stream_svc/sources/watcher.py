"""Finds the inputs under some sources and polls their readers. It blocks: keep it off the event loop."""

import heapq
import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote_to_bytes

from stream_svc.model.arrays import keep_freed_memory
from stream_svc.model.errors import InputError
from stream_svc.model.read_stats import InputNote
from stream_svc.sources.communication import mark_communication
from stream_svc.sources.files.names import display_path
from stream_svc.sources.poll_schedule import PollSchedule
from stream_svc.sources.reader import Claim, InputKind, Reader, ReadOptions, ReadResult
from stream_svc.sources.walker import Walker
from stream_svc.state.parts import STATE_LOST, load_part, loss_notice, pack_part
from stream_svc.state.store import Changes

log = logging.getLogger(__name__)

# The pause between looks at idle sources.
TICK_S = 0.3
# A round ends after this many polls of a backlog or, live, after this long, so that results flow meanwhile.
ROUND_POLLS = 32
ROUND_S = 0.3
# It also ends after this many tasks and calls, which are held until a summary closes their steps.
ROUND_ROWS = 1 << 17
# Live, a new input waits at most this long for those of higher priority to catch up.
YIELD_S = 10.0
# Quiet inputs are polled in turns. Each tick takes the 32 that were active last, and 32 of the others.
TIERS = ((32, 32), (None, 32))
# Guards against a reader that is told that its input is complete and neither advances nor finishes.
MAX_IDLE_FINAL_POLLS = 100

# Stored for an input from which nothing more will come.
_FINISHED = b"finished"


@dataclass(frozen=True)
class InputUpdate:
    """What one poll gave. `key` names the input across restarts. A notice from the search has no input."""

    key: str | None
    path: Path | None
    poll: ReadResult
    job: str | None = None  # where the source itself names it


@dataclass(eq=False)
class _Input:
    key: str
    kind: InputKind
    claim: Claim
    found_s: float
    saved: bytes | None  # from before a restart; it holds until the reader has advanced
    reader: Reader | None = None
    behind_bytes: int = 0
    position_ns: int | None = None
    polled_s: float = 0.0
    active_s: float = 0.0
    idle_polls: int = 0
    vanished: bool = False
    finished: bool = False

    def order(self) -> tuple[int, int, str]:
        return -self.kind.priority, self.position_ns or 0, self.key


class Watcher:
    """Unless it is `live`, it searches the sources once and reads each input to its end."""

    def __init__(
        self,
        sources: Iterable[Path],
        kinds: Sequence[InputKind],
        options: ReadOptions,
        *,
        live: bool,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        keep_freed_memory()
        self._sources = list(sources)
        self._walker = Walker(self._sources, kinds, live=live)
        self._options = options
        self._live = live
        self._clock = clock
        self._inputs: dict[str, _Input] = {}
        self._keys: dict[tuple[str, Path], str] = {}
        self._backlog: dict[str, _Input] = {}
        self._quiet: PollSchedule[_Input] = PollSchedule(TIERS, lambda input: -input.active_s)
        self._saved: dict[str, bytes] = {}
        self._changed: set[str] = set()
        self._walked_s: float | None = None

    @property
    def busy(self) -> bool:
        """More is waiting, so the next round should follow at once."""
        return self._walked_s is None or bool(self._backlog)

    @property
    def behind_bytes(self) -> int:
        """Known to be unread. An input counts from its first poll."""
        return sum(input.behind_bytes for input in list(self._backlog.values()))

    @property
    def inputs(self) -> int:
        return len(self._inputs)

    @property
    def inputs_behind(self) -> int:
        return len(self._backlog)

    @property
    def has_changes(self) -> bool:
        return bool(self._changed)

    def hurry(self) -> None:
        """Make the next round look for news, however recent the last look was."""
        if self._walked_s is not None:
            self._walked_s -= TICK_S

    def follow(self) -> Iterator[InputUpdate]:
        """Every poll: until all is read or, live, for ever."""
        while self._live or self.busy:
            yield from self.round()
            if self._live and not self.busy:
                time.sleep(TICK_S)

    def round(self) -> Iterator[InputUpdate]:
        """A bounded share of the work. Polls that found nothing are left out."""
        now_s = self._clock()
        if self._walked_s is None or (self._live and now_s - self._walked_s >= TICK_S * 0.9):
            yield from self._search(now_s)
            for input in self._quiet.turn(now_s):
                if input.key not in self._backlog:
                    yield from self._poll(input, now_s)
        if self._live and self._backlog:
            yield from self._relieve_starved(now_s)
        yield from self._catch_up()

    def take_changes(self, *, pack: bool = True) -> Changes:
        """The state of each input that has advanced since the last call; None for one that is forgotten.

        Where nothing is stored, `pack=False` saves the work, and gives empty states.
        """
        keys, self._changed = self._changed, set()
        return {
            key: (_save(self._inputs[key]) if pack else b"") if key in self._inputs else None for key in keys
        }

    def load(self, saved: Mapping[str, bytes]) -> None:
        """Go on from the latest state that `take_changes` gave for each key. Call it before any round."""
        self._saved = dict(saved)

    def _search(self, now_s: float) -> Iterator[InputUpdate]:
        changes = self._walker.walk(now_s)
        if self._walked_s is None:
            self._forget_saved_that_vanished()
        self._walked_s = now_s
        for kind_and_path in changes.vanished:
            if (key := self._keys.pop(kind_and_path, None)) is not None:
                yield from self._forget(self._inputs[key], now_s)
        for kind, claim in changes.found:
            key = f"{kind.name}:{quote(os.fsencode(os.path.realpath(claim.path)))}"
            if key not in self._inputs:
                self._keys[kind.name, claim.path] = key
                input = _Input(key, kind, claim, now_s, self._saved.pop(key, None))
                self._inputs[key] = self._backlog[key] = input
        if changes.stats.notices or changes.stats.inputs:
            yield InputUpdate(None, None, ReadResult(stats=changes.stats))

    def _forget_saved_that_vanished(self) -> None:
        if not all(os.path.exists(source) for source in self._sources):
            return  # perhaps a volume that is yet to be mounted: its files must not be read twice
        for key in list(self._saved):
            if not os.path.lexists(unquote_to_bytes(key.partition(":")[2])):
                del self._saved[key]
                self._changed.add(key)

    def _forget(self, input: _Input, now_s: float) -> Iterator[InputUpdate]:
        input.vanished = True
        while input.reader is not None:
            yield from self._poll(input, now_s)
        del self._inputs[input.key]
        self._backlog.pop(input.key, None)
        self._changed.add(input.key)

    def _relieve_starved(self, now_s: float) -> Iterator[InputUpdate]:
        """Poll the input that has waited longest, so that a backlog elsewhere cannot hide a live job."""
        waiting = [
            input
            for input in self._backlog.values()
            if input.reader is not None or now_s - input.found_s >= YIELD_S
        ]
        if waiting:
            yield from self._poll(min(waiting, key=lambda input: input.polled_s), now_s)

    def _catch_up(self) -> Iterator[InputUpdate]:
        queue = [input.order() for input in self._backlog.values()]
        heapq.heapify(queue)
        started_s, rows = self._clock(), 0
        for _ in range(ROUND_POLLS):
            now_s = self._clock()
            if not queue or rows >= ROUND_ROWS or (self._live and now_s - started_s > ROUND_S):
                return
            input = self._backlog[heapq.heappop(queue)[-1]]
            for update in self._poll(input, now_s):
                rows += sum(len(each.tasks) + len(each.collectives) for each in update.poll.activities)
                yield update
            if input.key in self._backlog:
                heapq.heappush(queue, input.order())

    def _poll(self, input: _Input, now_s: float) -> Iterator[InputUpdate]:
        final = input.vanished or not self._live
        is_new = input.reader is None
        poll = self._read(input, final)
        advanced = _has_news(poll) or poll.behind_bytes != input.behind_bytes
        input.idle_polls = 0 if advanced else input.idle_polls + 1
        input.behind_bytes, input.polled_s = poll.behind_bytes, now_s
        input.position_ns = poll.position_ns or input.position_ns
        if poll.finished or (final and not poll.behind_bytes and input.idle_polls >= MAX_IDLE_FINAL_POLLS):
            input.finished, input.reader = True, None
            self._quiet.discard(input)
        elif self._live and (advanced or is_new):
            input.active_s = now_s
            self._quiet.add(input)
            if advanced:
                self._quiet.warm(input, now_s)
        if not input.finished and (final or poll.behind_bytes):
            self._backlog[input.key] = input
        else:
            self._backlog.pop(input.key, None)
        if advanced or input.finished:
            self._changed.add(input.key)
            yield InputUpdate(input.key, input.claim.path, poll)

    def _read(self, input: _Input, final: bool) -> ReadResult:
        if input.saved == _FINISHED:
            return ReadResult(finished=True)
        try:
            if input.reader is None:
                input.reader = input.claim.open(self._options)
                if input.saved is not None:
                    load_part(input.kind.name, input.saved, input.reader)
            poll = input.reader.poll(final=final)
            for activity in poll.activities:
                mark_communication(activity, self._options.communication_kernels)
        except Exception as error:  # a failure spoils only its own input
            log.debug("%s: reading", input.claim.path, exc_info=True)
            if input.saved is None or _is_fault_of_file(error):
                return _failure(input, error)
            # Only the state knew what is new, and counting twice is better than ignoring a live job.
            input.saved = input.reader = None
            poll = self._read(input, final)
            consequence = "it is read again from its start, so what was read before may count twice"
            poll.stats.notices.append(loss_notice(display_path(input.claim.path), error, consequence))
        if poll.finished or poll.behind_bytes or _has_news(poll):
            input.saved = None
        return poll


def _save(input: _Input) -> bytes | None:
    if input.reader is not None:
        return pack_part(input.kind.name, input.reader.save, display_path(input.claim.path))
    return input.saved or (_FINISHED if input.finished else None)


def _is_fault_of_file(error: Exception) -> bool:
    return isinstance(error, OSError) or (isinstance(error, InputError) and error.reason != STATE_LOST)


def _has_news(poll: ReadResult) -> bool:
    return bool(poll.activities or poll.groups or poll.findings or any(vars(poll.stats).values()))


def _failure(input: _Input, error: Exception) -> ReadResult:
    if isinstance(error, InputError):
        reason, cause = "unreadable", str(error)
    elif isinstance(error, OSError):
        reason, cause = "unreadable", f"cannot be read: {error.strerror or error}"
    else:
        reason, cause = "reader_failed", f"given up after an error in stream-svc: {error!r}"
    poll = ReadResult(finished=True)
    poll.stats.reject(display_path(input.claim.path), reason, display_path(cause))
    poll.stats.inputs.append(
        InputNote(display_path(input.claim.path), input.kind.name, "skipped", display_path(cause))
    )
    return poll
