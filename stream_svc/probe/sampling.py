"""Which steps of a busy job are written, so that the probe's cost has a bound.

The choice goes by a step's number, and a smaller sample lies within every larger one. So ranks whose
rates differ, such as the stages of a pipeline, still have steps in common.
"""

from __future__ import annotations

# Calls a second that are written, and that are timed on the device. Each costs about 0.1% of a core.
WRITTEN_PER_S = 400
TIMED_PER_S = 100
# At least one step in so many is taken, whatever it costs.
MAX_STRIDE = 16
# The first steps are all taken, so that a short job gets a verdict.
FIRST_STEPS = 16
# A step's own line or events, counted in calls.
_STEP_COST = 4
# The weight of the past in the means: about ten steps.
_MEMORY = 0.9
# Multiples of the golden ratio spread evenly, and follow no period of the job.
_GOLDEN = 0.6180339887498949


class Sampler:
    def __init__(self, now_ns: int) -> None:
        self._count, self._end_ns = 0, now_ns
        self._calls = self._seconds = 0.0

    def takes(self, number: int, count: int, now_ns: int, *, timed: bool) -> bool:
        """Asked as step `number` begins. `count` is the calls made so far."""
        if number > 1:  # step 0 holds the start-up
            self._calls = self._calls * _MEMORY + count - self._count + _STEP_COST
            self._seconds = self._seconds * _MEMORY + max(now_ns - self._end_ns, 0) / 1e9
        self._count, self._end_ns = count, now_ns
        allowed = self._seconds * (TIMED_PER_S if timed else WRITTEN_PER_S)
        stride = 1
        while stride < MAX_STRIDE and self._calls > allowed * stride:
            stride *= 2
        return number < FIRST_STEPS or number * _GOLDEN % 1 * stride < 1
