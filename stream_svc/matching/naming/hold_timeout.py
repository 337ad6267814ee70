"""How long tasks are held for records that may never come. Times are of the caller's steady clock."""

from collections import deque

from stream_svc.model.columns import Ints

# Tasks are held until no stream has grown for this long: a copy of a capture can pause between files.
QUIET_S = 6.0
# While other streams keep growing, a task is held this long at most.
MAX_HOLD_S = 30.0
# Held tasks beyond which none waits, should a source feed what is not wanted.
MAX_HELD_TASKS = 1 << 19
# The last records of the log wait this long for others that are out of order.
REORDER_S = 0.25
# After a burst they wait for the next, if it comes soon: naming a few tasks costs nearly as much as many.
# They wait as long for the rest of a record that is half written.
BURST_BYTES, BURST_REORDER_S = 1 << 20, 2.5


class HoldTimeout:
    """It is not saved, since the clock means nothing after a restart."""

    def __init__(self) -> None:
        self._fed = True
        self._log_bytes = 0
        self._grew_s = 0.0
        self._held_since: deque[tuple[float, int]] = deque()  # when the held tasks reached each end time
        self.flush_s = 0.0  # when the log counts as paused

    def note_bytes(self, count: int, *, of_log: bool) -> None:
        self._fed = True
        self._log_bytes += count * of_log

    def tick(self, now_s: float, *, log_is_cut: bool) -> bool:
        """Returns whether anything was fed since the last tick."""
        fed, self._fed = self._fed, False
        if fed:
            self._grew_s = now_s
        if self._log_bytes:
            expects_more = log_is_cut or self._log_bytes >= BURST_BYTES
            self.flush_s, self._log_bytes = now_s + (BURST_REORDER_S if expects_more else REORDER_S), 0
        return fed

    def has_run_out(self, now_s: float, held_ends: Ints) -> bool:
        since = self._held_since
        if not len(held_ends):
            since.clear()
            return False
        while since and since[0][1] < held_ends[0]:
            since.popleft()
        if not since or (since[-1][1] < held_ends[-1] and now_s - since[-1][0] >= 1):
            since.append((now_s, int(held_ends[-1])))
        is_quiet = now_s - self._grew_s >= QUIET_S
        return is_quiet or now_s - since[0][0] >= MAX_HOLD_S or len(held_ends) > MAX_HELD_TASKS
