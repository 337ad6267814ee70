"""Parses whole files in other processes, ahead of the readers that will ask for them.

The readers still run one after the other in this process, and get what they would have worked out
themselves. So the result does not depend on the workers: what none of them delivers is parsed here.
Once a worker has died, any file may be the cause, so each is parsed alone in a worker of its own.
"""

import contextlib
import logging
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, cast

from stream_svc.sources.workers import WorkerDiedError, WorkerLostError, Workers

log = logging.getLogger(__name__)

# A worker costs as much to start as a fraction of this takes to parse.
BYTES_A_WORKER = 4 << 20
# Parsing takes up to about ten times a file's size, and the analysis needs room too.
MEMORY_FOR_A_BYTE = 16
# Results that are being made or wait to be asked for, for each worker.
PARSES_A_WORKER = 4

_FATAL = "the process that parsed it died, perhaps for lack of memory; record fewer steps"

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Parse(Generic[_Result]):
    key: Hashable  # names the files and their versions
    bytes: int  # of the files
    run: Callable[[], _Result]  # changes nothing, and depends on no other input
    refused: Callable[[str], _Result]  # the result that gives this cause for not reading the files


class ReadAhead:
    """With one core, which is what every live service has, it starts nothing."""

    def __init__(self, cores: int = 1, memory_bytes: int = 0) -> None:
        self._cores, self._max_bytes = cores, memory_bytes // MEMORY_FOR_A_BYTE
        self._workers: Workers | None = None
        self._has_died = False
        self._parses: list[Parse[Any]] = []
        self._numbers: dict[Hashable, int] = {}
        self._unstarted: deque[int] = deque()
        self._ahead: dict[int, Any] = {}  # started and not yet asked for; None until the result is there

    def start(self, parses: Iterable[Parse[Any]]) -> None:
        """In the order in which they will be asked for."""
        if self._cores < 2:
            return
        self._parses = [parse for parse in parses if parse.bytes <= self._max_bytes]
        total_bytes = sum(parse.bytes for parse in self._parses)
        count = min(self._cores, len(self._parses), total_bytes // BYTES_A_WORKER)
        if count < 2:
            return
        self._numbers = {parse.key: number for number, parse in enumerate(self._parses)}
        self._unstarted = deque(range(len(self._parses)))
        try:
            self._workers = Workers(count, [parse.run for parse in self._parses])
            self._hand_out(self._workers)
        except WorkerLostError as error:
            self._go_on_alone(error)

    def result(self, parse: Parse[_Result]) -> _Result:
        result, number = None, self._numbers.pop(parse.key, None)
        if self._workers and number is not None:
            try:
                result = self._wait_for(number, self._workers)
            except WorkerLostError as error:
                self._go_on_alone(error)
        if self._has_died and number is not None:
            result = _in_isolation(parse)
        return parse.run() if result is None else cast(_Result, result)

    def close(self) -> None:
        if self._workers:
            self._workers.close()
        self._workers, self._ahead = None, {}

    def _wait_for(self, number: int, workers: Workers) -> Any:
        # Its reader has passed over those before it.
        self._ahead = {later: result for later, result in self._ahead.items() if later >= number}
        while self._unstarted and self._unstarted[0] < number:
            self._unstarted.popleft()
        while True:
            self._hand_out(workers)
            is_due = number in workers.running or (bool(self._unstarted) and self._unstarted[0] == number)
            results = workers.finished(wait=is_due)
            self._ahead |= {each: results[each] for each in results.keys() & self._ahead.keys()}
            if not is_due:
                self._hand_out(workers)
                return self._ahead.pop(number, None)

    def _hand_out(self, workers: Workers) -> None:
        while self._unstarted and workers.has_room:
            held = {*self._ahead, *workers.running, self._unstarted[0]}
            is_too_much = sum(self._parses[number].bytes for number in held) > self._max_bytes
            if is_too_much or len(held) > PARSES_A_WORKER * workers.count:
                return
            number = self._unstarted.popleft()
            self._ahead[number] = None
            workers.begin(number)

    def _go_on_alone(self, error: WorkerLostError) -> None:
        log.warning("%s; the remaining files are parsed one at a time", error)
        self._has_died = isinstance(error, WorkerDiedError)
        self.close()


def _in_isolation(parse: Parse[_Result]) -> _Result | None:
    try:
        with contextlib.closing(Workers(1, [parse.run])) as worker:
            worker.begin(0)
            return cast(_Result | None, worker.finished(wait=True)[0])
    except WorkerDiedError:
        return parse.refused(_FATAL)
    except WorkerLostError:
        return None
