"""Unix time that does not jump. A service judges silence by it, so a jump would fake a stall or hide one."""

import logging
import time

log = logging.getLogger(__name__)

# A step of the system's clock is made up by running this much fast or slow.
SLEW = 0.1
# A clock that was further off had never been set, and making that up would take weeks.
MAX_STEP_S = 24 * 3600
# Less than this is followed at once.
MIN_STEP_S = 2.0


class SteadyClock:
    def __init__(self) -> None:
        self._last: tuple[float, float] | None = None
        self.offset_s = 0.0  # from the system's clock

    def __call__(self) -> float:
        system_s, ticks_s = time.time(), time.monotonic()
        before_s, ticks_before_s = self._last or (system_s, ticks_s)
        elapsed_s = ticks_s - ticks_before_s
        offset_s = before_s + elapsed_s - system_s
        if abs(offset_s) > MAX_STEP_S or (abs(offset_s) < MIN_STEP_S and not self.offset_s):
            offset_s = 0.0
        elif abs(offset_s - self.offset_s) >= MIN_STEP_S:
            log.warning(
                "the system's clock has jumped by %+.0f s; catching up slowly", self.offset_s - offset_s
            )
        self.offset_s = offset_s - max(-SLEW * elapsed_s, min(offset_s, SLEW * elapsed_s))
        self._last = system_s + self.offset_s, ticks_s
        return self._last[0]


steady_time = SteadyClock()
