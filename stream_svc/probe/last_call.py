"""A few bytes that outlive a worker: its newest event file, and the call that it is blocked in.

A signal ends a worker before the probe's thread can write. The launcher's process sees the death, and
finishes the file from these bytes. They lie in a mapped file, so noting a call needs no system call.
"""

from __future__ import annotations

import contextlib
import json
import mmap
import os
import struct
from typing import Any

from stream_svc.probe.files import line

# The launcher's private folder for these files, which are named by process id.
FOLDER_VARIABLE = "STREAM_SVC_PROBE_WORKERS"

# Places of the words that describe the call. The label stands for its group, op and peer; 0 is no call.
LABEL, SEQ, START, BYTES = range(4)
# The file holds the words, the rank and the path of its events, and the labels' texts.
_WORDS = struct.Struct("4q")
_OWNER = struct.Struct("q4096s")
_TEXT = struct.Struct("128p")
# Calls of further kinds are not noted.
MAX_LABELS = 512
_SIZE = _WORDS.size + _OWNER.size + MAX_LABELS * _TEXT.size


def _text_offset(label: int) -> int:
    return _WORDS.size + _OWNER.size + (label - 1) * _TEXT.size


class LastCall:
    def __init__(self, folder: str | None = None) -> None:
        """Without a folder nobody reads it, and the taps need not know."""
        self._path = folder and os.path.join(folder, str(os.getpid()))
        self._memory: Any = bytearray(_SIZE)
        self._labels = 0
        if self._path:
            self.remove()  # an earlier one may still be mapped, so it must not be cut short
            with open(self._path, "x+b") as file:
                # Written out, because touching a page for which the disk has no room would kill the process.
                file.write(self._memory)
                file.flush()
                self._memory = mmap.mmap(file.fileno(), _SIZE)
        self.words = memoryview(self._memory)[: _WORDS.size].cast("q")

    def label(self, fields: str) -> int:
        if self._labels == MAX_LABELS or len(fields) >= _TEXT.size:
            return 0
        self._labels += 1
        _TEXT.pack_into(self._memory, _text_offset(self._labels), fields.encode())
        return self._labels

    def note_file(self, rank: int, path: str) -> None:
        _OWNER.pack_into(self._memory, _WORDS.size, rank, os.fsencode(path))

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            os.remove(self._path or "")


def finish_file(path: str, ending: dict[str, Any]) -> None:
    """Appends a dead worker's last call and its `exit` to its events. `path` is its `LastCall`."""
    with open(path, "rb") as file:
        data = file.read()
    os.remove(path)
    label, seq, start_ns, size = _WORDS.unpack_from(data)
    rank, events_path = _OWNER.unpack_from(data, _WORDS.size)
    if not events_path[0]:
        return
    text = line({"kind": "exit", "rank": rank, **ending})
    if label:
        call = json.loads(b"{%s}" % _TEXT.unpack_from(data, _text_offset(label)))
        call |= {"seq": seq, "start_ns": start_ns, "bytes": size if size >= 0 else None}
        text = line({"kind": "collective", "rank": rank, **call}) + text
    with open(events_path.rstrip(b"\0"), "r+b") as events:
        events.seek(max(events.seek(0, os.SEEK_END) - 1, 0))
        was_cut = events.read() not in (b"", b"\n")
        events.write(b"\n" * was_cut + text.encode())
