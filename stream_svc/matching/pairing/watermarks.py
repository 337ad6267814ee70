"""How far each stream is known to be whole.

The files of a capture grow in no fixed order, and a stream may never appear. So a task is held until the
streams that describe it have come far enough, and only for so long. Then they are given up on: nothing
waits for them until they grow again.
"""

from collections.abc import Collection

import numpy as np

from stream_svc.formats.capture import streams
from stream_svc.model.arrays import MAX_TIME, MIN_TIME
from stream_svc.model.columns import Ints, Mask
from stream_svc.model.state import Shape

_AWAITABLE = (*streams.HOST_STREAMS, streams.DICTIONARY, streams.AICPU)


class WatermarksState(Shape):
    stamps: dict[str, int] = {}  # of each stream's latest record
    given_up: set[str] = set()  # streams that are not waited for until they grow


class Watermarks:
    def __init__(self, state: WatermarksState) -> None:
        self.state, self.stamps = state, state.stamps
        self.unread: Collection[str] = ()  # streams of which more is ready to be fed

    def grew(self, stream: str, stamp: int | None = None) -> None:
        self.state.given_up.discard(stream)
        if stamp is not None:
            self.stamps[stream] = stamp

    def give_up(self) -> None:
        self.state.given_up = set(_AWAITABLE).difference(self.unread)

    def is_given_up(self, stream: str) -> bool:
        return stream in self.state.given_up and stream not in self.unread

    def has_come(self, kind: str) -> bool:
        return any(stream in self.stamps for stream in streams.both(kind))

    def through(self, stream: str) -> int:
        return MAX_TIME if self.is_given_up(stream) else self.stamps.get(stream, MIN_TIME)

    def through_each(self, kind: str, lasting: Mask) -> Ints | int:
        """For each record, how far its own stream of that kind has come: a graph's, or the other."""
        eager, graph = map(self.through, streams.both(kind))
        return np.where(lasting, graph, eager) if lasting.any() else eager

    @property
    def host_is_read(self) -> bool:
        return not any(stream in self.unread for stream in streams.HOST_STREAMS)

    def host_tasks_through(self) -> int:
        """The stamp up to which host tasks have come, and no stream has records that are yet to be fed."""
        eager, graph = streams.both(streams.HOST_TASKS)
        only_graphs = eager not in self.stamps and not self.is_given_up(eager) and graph in self.stamps
        unread = [self.through(stream) - 1 for stream in streams.HOST_STREAMS if stream in self.unread]
        return min([self.stamps[graph] if only_graphs else self.through(eager), *unread])
