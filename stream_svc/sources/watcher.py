"""Finds the inputs under some sources and polls their readers. It blocks: keep it off the event loop."""

import heapq
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote_to_bytes

from stream_svc.model.arrays import keep_freed_memory
from stream_svc.model.read_stats import Notice
from stream_svc.sources.files.unreadable import UnreadableFiles
from stream_svc.sources.poll_schedule import PollSchedule
from stream_svc.sources.reader import Claim, InputKind, ReadOptions, ReadResult
from stream_svc.sources.walker import Walker
from stream_svc.sources.watched_input import WatchedInput, has_content
from stream_svc.state.store import Changes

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
# An input that gives this many tasks at once may rest until results are next published, but only so long.
BULK_TASKS = 4096
MAX_REST_S = 8.0
# Polls that it then gets to catch up, which is enough for 20,000 tasks a second.
WAKING_POLLS = 4
# Guards against a reader that is told that its input is complete and neither advances nor finishes.
MAX_IDLE_FINAL_POLLS = 100
# An input that has vanished may be on a mount that will return. After the first time it gives what it held
# back. Its place is kept for the second, for so many inputs.
ABSENCE_S = 300.0
FORGET_S = 24 * 3600
MAX_ABSENT = 4096
# Precedes the state of such an input, with the Unix time at which it left: a restart must not renew its day.
_ABSENT = re.compile(rb"absent (\d+) ")


@dataclass(frozen=True)
class InputUpdate:
    """What one poll gave. `key` names the input across restarts. A notice from the search has no input."""

    key: str | None
    path: Path | None
    result: ReadResult
    job: str | None = None  # where the source itself names it


class Watcher:
    """Unless it is `live`, it searches the sources once and reads each input to its end.

    With `rests`, busy inputs wait for `wake`: reading them sooner would cost more, and show nothing sooner.
    """

    def __init__(
        self,
        sources: Iterable[Path],
        kinds: Sequence[InputKind],
        options: ReadOptions,
        *,
        live: bool,
        rests: bool = False,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        keep_freed_memory()
        self._sources = list(sources)
        self._walker = Walker(self._sources, kinds, live=live)
        self._options = options
        self._live, self._rests = live, rests
        self._clock = clock
        self._inputs: dict[str, WatchedInput] = {}
        self._keys: dict[tuple[str, Path], str] = {}
        self._backlog: dict[str, WatchedInput] = {}
        self._quiet: PollSchedule[WatchedInput] = PollSchedule(TIERS, lambda input: -input.active_s)
        self._resting: dict[str, float] = {}  # until when
        self._saved: dict[str, bytes] = {}
        self._absent_since_s: dict[str, float] = {}
        self._just_left: dict[str, WatchedInput] = {}
        self._unreadable = UnreadableFiles()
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
        return len(self._keys)

    @property
    def unreadable(self) -> list[Notice]:
        """Live, what cannot be read now. The polls' own notices leave these out."""
        return [*self._walker.away.values(), *self._unreadable.notices.values()]

    @property
    def inputs_behind(self) -> int:
        return len(self._backlog)

    @property
    def has_changes(self) -> bool:
        return bool(self._changed)

    @property
    def has_resting(self) -> bool:
        return bool(self._resting)

    def hurry(self) -> None:
        """Make the next round look for news, however recent the last look was."""
        self._resting.clear()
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
            self._resting = {key: until_s for key, until_s in self._resting.items() if until_s > now_s}
            for input in self._quiet.turn(now_s):
                if input.key not in self._backlog and input.key not in self._resting:
                    yield from self._poll(input, now_s)
        if self._live and self._backlog:
            yield from self._relieve_starved(now_s)
        yield from self._catch_up()

    def wake(self) -> Iterator[InputUpdate]:
        """Read what the resting inputs have gathered."""
        keys, self._resting = self._resting, {}
        for key in keys:
            for _ in range(0 if key in self._backlog else WAKING_POLLS):
                yield from self._poll(self._inputs[key], self._clock())
                if key not in self._backlog:
                    break

    def take_changes(self, *, pack: bool = True) -> Changes:
        """The state of each input that has advanced since the last call; None for one that is forgotten.

        Where nothing is stored, `pack=False` saves the work, and gives empty states.
        """
        keys, self._changed = self._changed, set()
        return {key: self._state_of(key, pack) for key in keys}

    def _state_of(self, key: str, pack: bool) -> bytes | None:
        if key not in self._inputs and key not in self._saved:
            return None
        if not pack:
            return b""
        state = self._inputs[key].save() if key in self._inputs else self._saved[key]
        if state is None or key not in self._absent_since_s:
            return state
        return b"absent %d " % (time.time() - (self._clock() - self._absent_since_s[key])) + state

    def load(self, saved: Mapping[str, bytes]) -> None:
        """Go on from the latest state that `take_changes` gave for each key. Call it before any round."""
        self._saved = dict(saved)
        for key, state in saved.items():
            if mark := _ABSENT.match(state):
                self._saved[key] = state[mark.end() :]
                self._absent_since_s[key] = self._clock() - max(time.time() - int(mark[1]), 0)
        self._absent_since_s = dict(sorted(self._absent_since_s.items(), key=lambda each: each[1]))

    def _search(self, now_s: float) -> Iterator[InputUpdate]:
        changes = self._walker.walk(now_s)
        if self._live:
            self._unreadable.drop_readable()
            self._unreadable.take_from(changes.stats)
        if self._walked_s is None:
            self._look_for_saved(now_s)
        self._walked_s = now_s
        for kind_and_path in changes.vanished:
            if (key := self._keys.pop(kind_and_path, None)) is not None:
                self._note_absent(key, now_s)
                self._just_left[key] = input = self._inputs[key]
                self._backlog.pop(key, None)
                self._resting.pop(key, None)
                self._quiet.discard(input)
        for kind, claim in changes.found:
            self._add(kind, claim, now_s)
        if not self._live:
            inputs = sorted(self._backlog.values(), key=WatchedInput.order)
            self._options.read_ahead.start(each for input in inputs for each in input.parses(self._options))
        yield from self._give_up_on_absent(now_s)
        if changes.stats.notices or changes.stats.inputs:
            yield InputUpdate(None, None, ReadResult(stats=changes.stats))

    def _look_for_saved(self, now_s: float) -> None:
        """Inputs may have left or returned while the service was down."""
        for key in self._saved:
            is_there, was_absent = os.path.lexists(path_of(key)), key in self._absent_since_s
            if is_there and was_absent:
                del self._absent_since_s[key]
                self._changed.add(key)
            elif not is_there and not was_absent:
                self._note_absent(key, now_s)

    def _note_absent(self, key: str, now_s: float) -> None:
        self._absent_since_s[key] = now_s
        self._changed.add(key)

    def _add(self, kind: InputKind, claim: Claim, now_s: float) -> None:
        key = f"{kind.name}:{quote(os.fsencode(os.path.realpath(claim.path)))}"
        input, was_absent = self._inputs.get(key), self._absent_since_s.pop(key, None) is not None
        if input is not None and not was_absent:
            return
        if was_absent:
            self._changed.add(key)
        if input is None or not input.is_same_as(claim):
            input = self._inputs[key] = WatchedInput(key, kind, claim, now_s, self._saved.pop(key, None))
        if self._just_left.pop(key, None) is input:
            input.put_away()  # a new reader, whose timeouts have not run meanwhile
        self._keys[kind.name, claim.path] = key
        input.claim, input.found_s = claim, now_s
        if not input.finished:
            self._backlog[key] = input
            if self._live:
                self._quiet.add(input)

    def _give_up_on_absent(self, now_s: float) -> Iterator[InputUpdate]:
        since_s = self._absent_since_s  # the oldest first
        for key, input in list(self._just_left.items()):
            if now_s - since_s[key] >= ABSENCE_S or len(since_s) > MAX_ABSENT:
                if input.reader is not None and has_content(result := self._read(input, now_s)):
                    self._changed.add(key)
                    yield InputUpdate(key, input.claim.path, result)
                self._just_left.pop(key).put_away()
        while since_s and (len(since_s) > MAX_ABSENT or now_s - next(iter(since_s.values())) > FORGET_S):
            key = next(iter(since_s))
            for table in (since_s, self._inputs, self._saved):
                table.pop(key, None)
            self._changed.add(key)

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
                rows += sum(len(each.tasks) + len(each.collectives) for each in update.result.activities)
                yield update
            if input.key in self._backlog:
                heapq.heappush(queue, input.order())

    def _poll(self, input: WatchedInput, now_s: float) -> Iterator[InputUpdate]:
        final, is_new = not self._live, input.reader is None
        result = ReadResult() if self._live and now_s < input.retry_s else self._read(input, now_s)
        advanced = has_content(result) or result.behind_bytes != input.behind_bytes
        input.idle_polls = 0 if advanced else input.idle_polls + 1
        input.behind_bytes, input.polled_s = result.behind_bytes, now_s
        input.position_ns = result.position_ns or input.position_ns
        if result.finished or (
            final and not result.behind_bytes and input.idle_polls >= MAX_IDLE_FINAL_POLLS
        ):
            input.finished, input.reader = True, None
            self._quiet.discard(input)
            self._resting.pop(input.key, None)
        elif self._live and (advanced or is_new):
            input.active_s = now_s
            self._quiet.add(input)
            if advanced:
                self._quiet.warm(input, now_s)
            tasks = sum(len(each.tasks) for each in result.activities)
            if self._rests and input.kind.may_rest and tasks >= BULK_TASKS:
                self._resting[input.key] = now_s + MAX_REST_S
        if not input.finished and (final or result.behind_bytes):
            self._backlog[input.key] = input
        else:
            self._backlog.pop(input.key, None)
        if advanced or input.finished:
            self._changed.add(input.key)
            yield InputUpdate(input.key, input.claim.path, result)

    def _read(self, input: WatchedInput, now_s: float) -> ReadResult:
        result = input.read(self._options, now_s, final=not self._live)
        if self._live:
            self._unreadable.take_from(result.stats)
        return result


def path_of(key: str) -> str:
    """Of the input with this key, without links."""
    return os.fsdecode(unquote_to_bytes(key.partition(":")[2]))
