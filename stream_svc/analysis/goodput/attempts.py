"""A job's time from its first attempt to its last, with start-ups, checkpoints and the gaps between attempts.

Ranks need not agree on an attempt's name, so it is known by the time that it covers. Its lowest rank gives
its times, which keeps to one clock unless the job moves. The same progress may be added any number of times.
"""

from itertools import zip_longest

from msgspec.structs import replace

from stream_svc.model.state import Shape
from stream_svc.model.summary import PhaseTimes, RankProgress

# Earlier ones are added up, and can no longer be corrected.
MAX_ATTEMPTS = 32
# Another rank gives the times when it is this far ahead, as it is once the lowest has fallen silent.
TAKEOVER_S = 15.0
# After a longer gap it is a new run under an old name, and the gap is nobody's time.
LONGEST_RESTART_S = 6 * 3600

_NO_PHASES = PhaseTimes(began_ns=0, until_ns=0)


class AttemptTimes(Shape, kw_only=True):
    rank: int
    began_s: float
    worked_until_s: float
    startup_s: float
    checkpoint_s: float
    stop: tuple[float, float] = (0, 0)  # its latest stall or crash, from and until

    @property
    def worked_s(self) -> float:
        return self.worked_until_s - self.began_s

    @property
    def stopped_s(self) -> float:
        """After its last work."""
        since_s, until_s = self.stop
        # A finding's `since` is cut to the second.
        return until_s - since_s if self.worked_until_s < (since_s + until_s) / 2 + 1 else 0

    def is_same(self, other: "AttemptTimes") -> bool:
        overlap_s = min(self.worked_until_s, other.worked_until_s) - max(self.began_s, other.began_s)
        return overlap_s >= min(self.worked_s, other.worked_s) / 2

    def merge(self, other: "AttemptTimes") -> None:
        lead_s = other.worked_until_s - self.worked_until_s
        if lead_s > (0 if other.rank == self.rank else -TAKEOVER_S if other.rank < self.rank else TAKEOVER_S):
            self.rank, self.worked_until_s = other.rank, other.worked_until_s
            if other.began_s < self.began_s + TAKEOVER_S:  # or else it has missed the beginning
                self.began_s, self.startup_s = other.began_s, other.startup_s
        elif other.rank == self.rank and other.began_s == self.began_s:
            self.startup_s = max(self.startup_s, other.startup_s)
        # Often one rank saves, and the others wait for it in their next step.
        self.checkpoint_s = max(self.checkpoint_s, other.checkpoint_s)
        self.stop = max(self.stop, other.stop)


class AttemptLog(Shape):
    attempts: list[AttemptTimes] = []
    earlier_s: dict[str, float] = {}  # as `seconds`, of those that have been added up
    earlier_until_s: float = 0.0

    @property
    def worked_until_s(self) -> float:
        return self.attempts[-1].worked_until_s if self.attempts else 0

    def add(self, *ranks: RankProgress) -> None:
        """Ranks of one attempt, the lowest first."""
        known = list(filter(None, map(_times_of, ranks)))
        for each in known:
            # One that has worked as long as the lowest differs from it only by its clock.
            if abs(each.worked_s - known[0].worked_s) <= TAKEOVER_S:
                self._add(replace(known[0], checkpoint_s=each.checkpoint_s))
            else:
                self._add(each)

    def _add(self, new: AttemptTimes) -> None:
        if new.began_s < self.earlier_until_s:
            return
        same = [each for each in self.attempts if each.is_same(new)]
        if same:
            for other in (new, *same[1:]):
                same[0].merge(other)
        others = [each for each in self.attempts if not any(each is one for one in same)]
        self.attempts = sorted([*others, same[0] if same else new], key=lambda each: each.began_s)
        if len(self.attempts) > MAX_ATTEMPTS:
            oldest = self.attempts.pop(0)
            self.earlier_s = _plus(self.earlier_s, oldest, self.attempts[0])
            self.earlier_until_s = (oldest.began_s + oldest.worked_until_s) / 2

    def add_stop(self, since_s: float, until_s: float) -> None:
        if attempt := next((each for each in self.attempts[::-1] if each.began_s < since_s + 1), None):
            former_since_s, former_until_s = attempt.stop
            if since_s <= former_until_s and former_since_s < since_s:  # a stall that ends in a crash
                attempt.stop = (former_since_s, max(until_s, former_until_s))
            elif until_s >= former_since_s:
                attempt.stop = (since_s, max(until_s, former_until_s))

    def seconds(self) -> dict[str, float]:
        """`all`, `startup`, `checkpoint` and `restart`."""
        total = self.earlier_s
        for attempt, following in zip_longest(self.attempts, self.attempts[1:]):
            total = _plus(total, attempt, following)
        return total


def _times_of(progress: RankProgress) -> AttemptTimes | None:
    phases = progress.phase_times or _NO_PHASES
    began_ns = min(filter(None, (phases.began_ns, progress.started_ns)), default=0)
    if not began_ns or (progress.progress_ns or 0) < began_ns:
        return None
    return AttemptTimes(
        rank=progress.rank,
        began_s=began_ns / 1e9,
        worked_until_s=(progress.progress_ns or 0) / 1e9,
        startup_s=phases.startup_ns / 1e9,
        checkpoint_s=phases.checkpoint_ns / 1e9,
    )


def _plus(total: dict[str, float], attempt: AttemptTimes, following: AttemptTimes | None) -> dict[str, float]:
    gap_s = following.began_s - attempt.worked_until_s if following else 0
    restart_s = max(gap_s - attempt.stopped_s, 0) if gap_s < LONGEST_RESTART_S else 0
    seconds = {"startup": attempt.startup_s, "checkpoint": attempt.checkpoint_s, "restart": restart_s}
    seconds["all"] = attempt.worked_s + attempt.stopped_s + restart_s
    return {name: total.get(name, 0) + each for name, each in seconds.items()}
