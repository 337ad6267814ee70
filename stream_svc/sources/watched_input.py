"""One input of the watcher: its reader, its saved state, and what follows when reading fails."""

import contextlib
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from stream_svc.model.errors import InputError
from stream_svc.model.read_stats import InputNote
from stream_svc.sources.communication import mark_communication
from stream_svc.sources.files.content import cause_of, read_head
from stream_svc.sources.files.names import display_path
from stream_svc.sources.read_ahead import Parse
from stream_svc.sources.reader import Claim, InputKind, Reader, ReadOptions, ReadResult
from stream_svc.state.parts import STATE_LOST, load_part, loss_notice, pack_part

log = logging.getLogger(__name__)

# Live, a failed input is tried again after the first. That doubles, up to the second, unless a file is
# only out of reach.
RETRY_S = 1.0
MAX_RETRY_S = 300.0

# Stored for an input from which nothing more will come.
_FINISHED = b"finished"
# Precedes the state of a reader that fails on its data, so that a restart does not blame the state.
_FAILING = b"failing "
_BIRTHMARK_BYTES = 512


@dataclass(eq=False)
class WatchedInput:
    key: str
    kind: InputKind
    claim: Claim
    found_s: float
    saved: bytes | None  # from before a restart or an absence; it holds until the reader has advanced
    reader: Reader | None = None
    behind_bytes: int = 0
    position_ns: int | None = None
    polled_s: float = 0.0
    active_s: float = 0.0
    idle_polls: int = 0
    finished: bool = False
    retry_s: float = 0.0  # it is not polled before then
    _failures: int = 0  # on its data, since it last advanced
    _birthmark: bytes = b""

    def __post_init__(self) -> None:
        if self.saved and self.saved.startswith(_FAILING):
            self.saved, self._failures = self.saved.removeprefix(_FAILING), 1

    def order(self) -> tuple[int, int, str]:
        return -self.kind.priority, self.position_ns or 0, self.key

    def is_same_as(self, claim: Claim) -> bool:
        """Whether what has appeared in its place is this input, back again."""
        return not self._birthmark or self._birthmark == _birthmark(claim)

    def parses(self, options: ReadOptions) -> Iterator[Parse[Any]]:
        with contextlib.suppress(Exception):  # its reader meets the same error, and reports it
            yield from self.claim.parses(options)

    def read(self, options: ReadOptions, now_s: float, *, final: bool) -> ReadResult:
        try:
            result = self._poll(options, final)
        except Exception as error:  # a failure spoils only its own input
            log.debug("%s: reading", self.claim.path, exc_info=True)
            if self.saved is None or self._failures or _is_fault_of_file(error):
                return self._failed(error, now_s, final)
            # Only the state knew what is new, and counting twice is better than ignoring a live job.
            self.saved = self.reader = None
            result = self.read(options, now_s, final=final)
            consequence = "it is read again from its start, so what was read before may count twice"
            result.stats.notices.append(loss_notice(display_path(self.claim.path), error, consequence))
            return result
        if result.finished or result.behind_bytes or has_content(result):
            self._birthmark = b"" if final else _birthmark(self.claim) or self._birthmark
            self.saved, self._failures = None, 0
        return result

    def _poll(self, options: ReadOptions, final: bool) -> ReadResult:
        if self.saved == _FINISHED:
            return ReadResult(finished=True)
        if self.reader is None:
            reader = self.claim.open(options)
            if self.saved is not None:
                try:
                    load_part(self.kind.name, self.saved, reader)
                except InputError:
                    self._failures = 0
                    raise
            self.reader = reader
        result = self.reader.poll(final=final)
        for activity in result.activities:
            mark_communication(activity, options.communication_kernels)
        return result

    def _failed(self, error: Exception, now_s: float, final: bool) -> ReadResult:
        """Live, the reader goes on later from where it stands, which is mostly past the fault."""
        path, reason = display_path(self.claim.path), "unreadable"
        self.retry_s = now_s + RETRY_S
        if isinstance(error, OSError):
            path = display_path(os.fsdecode(error.filename)) if error.filename else path
            cause = cause_of(error)
        else:
            self.retry_s = now_s + min(RETRY_S * 2 ** min(self._failures, 16), MAX_RETRY_S)
            self._failures += 1
            if isinstance(error, InputError):
                cause = display_path(str(error))
            else:
                outcome = "given up" if final else "some of it may be lost"
                reason, cause = "reader_failed", f"{outcome} after an error in stream-svc: {error!r}"
        result = ReadResult(finished=final)
        result.stats.reject(path, reason, display_path(cause))
        if final:
            note = InputNote(display_path(self.claim.path), self.kind.name, "skipped", display_path(cause))
            result.stats.inputs.append(note)
        return result

    def save(self) -> bytes | None:
        state = self._pack()
        return _FAILING + state if state and self._failures else state

    def put_away(self) -> None:
        """Keep only what it takes to go on, should it return."""
        self.saved, self.reader = self._pack(), None

    def _pack(self) -> bytes | None:
        if self.reader is not None:
            return pack_part(self.kind.name, self.reader.save, display_path(self.claim.path))
        return self.saved or (_FINISHED if self.finished else None)


def has_content(result: ReadResult) -> bool:
    return bool(result.activities or result.groups or result.findings or any(vars(result.stats).values()))


def _is_fault_of_file(error: Exception) -> bool:
    return isinstance(error, OSError) or (isinstance(error, InputError) and error.reason != STATE_LOST)


def _birthmark(claim: Claim) -> bytes:
    with contextlib.suppress(OSError):
        return read_head(claim.birthmark, _BIRTHMARK_BYTES) if claim.birthmark else b""
    return b""
