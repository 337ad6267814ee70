"""Byte layouts of the device's logs, and the task ids in them."""

import struct
from typing import NamedTuple

import numpy as np

from stream_svc.simulator.capture.format import LAST_TASK_ID, CaptureFormat, IdMode
from stream_svc.simulator.capture.records import NONE
from stream_svc.simulator.capture.script import Tasks, Words
from stream_svc.simulator.cluster import Ints

STARS_MAGIC = 0x6BD3
FFTS_START = 34  # an ACSQ start is 0, and each end is its start plus 1
FFTS_PLUS_MODE = 4 << 13
STEP_START, STEP_END = 60_000, 60_001
MAX_STREAMS = 2048  # without stream expansion, a stream id has 11 bits


class Ids(NamedTuple):
    task: Ints
    batch: Ints
    flips: Ints  # indexes of the tasks that are the first after a wrap


class IdCounters:
    """V4 counts tasks on each stream, and a flip takes id 0 at each wrap. V6 counts them on the device."""

    def __init__(self, form: CaptureFormat) -> None:
        self._v6 = form.v6
        self._next = np.full(MAX_STREAMS, form.first_task_id - 1)
        self._places: dict[Tasks, tuple[Ints, Ints]] = {}

    def assign(self, tasks: Tasks) -> Ids:
        counter = np.zeros_like(tasks.stream) if self._v6 else tasks.stream
        if tasks not in self._places:
            self._places[tasks] = tasks.places(counter)
        place, total = self._places[tasks]
        first = self._next[counter]
        self._next[counter] = first + total
        if self._v6:
            return Ids((first + place + 1) & 0xFFFFFFFF, np.zeros_like(place), place[:0])
        batch, within = np.divmod(first + place, LAST_TASK_ID)
        return Ids(within + 1, batch & 0xFFFF, np.flatnonzero((within == 0) & (batch > 0) & tasks.takes_id))


def id_words(mode: IdMode, stream: Ints, task: Ints) -> tuple[Ints, Ints]:
    """The raw stream word and task word of a V4 record."""
    match mode:
        case "expanded":
            return 0x8000 | task & 0x7FFF, task & 0x8000 | stream
        case "split":
            return 0x1000 | task & 0xE000 | stream, task & 0x1FFF
        case "swapped":
            return 0x2000 | task & 0x0FFF, task & 0xF000 | stream
        case "plain":
            return stream, task


def stars_records(form: CaptureFormat, tasks: Tasks, ids: Ids, edges: Ints, ticks: Ints, first: int) -> Words:
    """A record for each edge: 2i is the start of task i, 2i + 1 its end. `first` counts earlier records."""
    id_word = ids.task
    if not form.v6:
        stream_word, task_word = id_words(form.ids, tasks.stream, ids.task)
        id_word = stream_word | task_word << 16
    head = np.where(tasks.takes_id, 0, FFTS_START) | tasks.sqe << 10 | STARS_MAGIC << 16 | id_word << 32
    detail = np.where(tasks.takes_id, 0, tasks.subtask | tasks.context << 16 | FFTS_PLUS_MODE << 32)

    task = edges >> 1
    rolling = (first + np.arange(len(edges))) & 15
    records = np.zeros((len(edges), 4 if form.v6 else 8), "<i8")
    records[:, 0] = head[task] | edges & 1 | rolling << 6
    records[:, 1] = ticks
    records[:, 2] = detail[task]
    return records.view("<u8")


def _ts_track(tag: int, tick: int, payload: bytes) -> bytes:
    return (struct.pack("<BBHIQ", 1, tag, 40, 0, tick) + payload).ljust(40, b"\0")


def flip_record(tick: int, stream: int, number: int) -> bytes:
    return _ts_track(14, tick, struct.pack("<4H", stream, number, 98, 0))


def step_mark(form: CaptureFormat, tick: int, step: int, mark: int, stream: int) -> bytes:
    place = struct.pack("<HHI", mark, stream, 0) if form.v6 else struct.pack("<3H", stream, 0, mark)
    return _ts_track(10, tick, struct.pack("<QQ", step, NONE) + place)
