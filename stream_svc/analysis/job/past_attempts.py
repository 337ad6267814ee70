"""Where the ranks of earlier attempts stood at the end, kept until that has been explained.

A job can fail and start again between two summaries. Ranks need not agree on the name of an attempt, so
their last states are put together by the time that they cover.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from stream_svc.analysis import thresholds
from stream_svc.model.summary import LastState

MAX_PAST_ATTEMPTS = 16


@dataclass
class PastAttempt:
    first_ns: int
    last_ns: int
    changed_s: float | None = None  # since when it has had news that nobody has looked at
    states: dict[int, LastState] = field(default_factory=dict)


class PastAttempts:
    def __init__(self) -> None:
        self._attempts: deque[PastAttempt] = deque(maxlen=MAX_PAST_ATTEMPTS)

    def add(self, states: Iterable[LastState], now_s: float) -> None:
        for state in states:
            progress = state.progress
            last_ns = max(progress.progress_ns or 0, progress.alive_ns)
            first_ns = progress.started_ns or progress.progress_ns or last_ns
            if not last_ns:
                continue
            attempt = self._attempt_of(state, first_ns, last_ns)
            attempt.first_ns, attempt.last_ns = min(attempt.first_ns, first_ns), max(attempt.last_ns, last_ns)
            if attempt.states.get(progress.rank) != state:
                attempt.states[progress.rank], attempt.changed_s = state, attempt.changed_s or now_s

    def _attempt_of(self, state: LastState, first_ns: int, last_ns: int) -> PastAttempt:
        best, best_overlap_ns = None, -thresholds.CLOCK_SKEW_S * 10**9
        for attempt in self._attempts:
            known = attempt.states.get(state.progress.rank)
            if known and _is_same_process(known, state):
                return attempt
            overlap_ns = min(last_ns, attempt.last_ns) - max(first_ns, attempt.first_ns)
            if not known and overlap_ns > best_overlap_ns:
                best, best_overlap_ns = attempt, overlap_ns
        if best is None:
            self._attempts.append(best := PastAttempt(first_ns, last_ns))
        return best

    def generations(self) -> Iterator[tuple[int, int]]:
        """The rank of each process, and the generation of its last steps."""
        for attempt in self._attempts:
            yield from ((rank, state.progress.generation) for rank, state in attempt.states.items())

    def state_at(self, rank: int, time_ns: int) -> LastState | None:
        """How the rank's process of that time ended."""
        states = (each.states[rank] for each in self._attempts if rank in each.states)
        return next(
            (s for s in states if (s.progress.started_ns or 0) <= time_ns <= (s.progress.progress_ns or 0)),
            None,
        )

    @property
    def has_changed(self) -> bool:
        return any(each.changed_s is not None for each in self._attempts)

    def take_changed(self, before_s: float) -> list[PastAttempt]:
        """Those that have had news since before this time, the earliest first."""
        due = [each for each in self._attempts if each.changed_s is not None and each.changed_s <= before_s]
        for attempt in due:
            attempt.changed_s = None
        return sorted(due, key=lambda attempt: attempt.first_ns)


def _is_same_process(known: LastState, state: LastState) -> bool:
    same_start = known.progress.started_ns in (None, state.progress.started_ns)
    return same_start and known.info.attempt == state.info.attempt
