"""Splits a rank's steps into device time, host gaps and waits for others."""

import numpy as np

from stream_svc.analysis.node.intervals import Intervals
from stream_svc.model.activity import UNTIMED
from stream_svc.model.arrays import MAX_TIME
from stream_svc.model.columns import UNKNOWN, Ints, Rows, Table, ranges
from stream_svc.model.ops import Op, op_table
from stream_svc.model.summary import STEP_OPERATORS, STEPS

KERNELS = Table(start_ns="i8", end_ns="i8", name="i4", elements="f4")
OWN_CALLS = Table(start_ns="i8", end_ns="i8", group="u8", bytes="i8", received_bytes="i8", op="u1")

# A pause between kernels, under a collective that runs on, is the host's. A longer one may be a wait
# that a kernel on a side stream happened to interrupt.
LONGEST_HOST_GAP_UNDER_A_CALL_NS = 10_000_000

_REDUCES = op_table(Op.ALL_REDUCE, Op.REDUCE_SCATTER, Op.REDUCE_SCATTER_V, Op.REDUCE)


def measure_steps(kernels: Rows, calls: Rows, starts: Ints, ends: Ints) -> Rows:
    """A row of `STEPS` for each span. `kernels` is in order of start."""
    calls = calls.take(calls["start_ns"].argsort(kind="stable"))
    bounds = np.array((starts, ends))
    first_call, last_call = call_bounds = calls["start_ns"].searchsorted(bounds)
    is_timed = calls["end_ns"] != UNTIMED
    call_starts, call_ends = calls["start_ns"].compress(is_timed), calls["end_ns"].compress(is_timed)
    kernel_starts = kernels["start_ns"].copy()
    first_kernel, last_kernel = kernel_starts.searchsorted(bounds)
    device, communication = (
        Intervals(kernel_starts, kernels["end_ns"].copy()),
        Intervals(call_starts, call_ends),
    )

    device_ns = device.within(starts, ends)
    overlapped_ns = communication.shared_within(device, starts, ends)
    wait_ns = communication.within(starts, ends) - overlapped_ns
    wait_ns -= _host_gaps_under_calls(device, communication, call_ends, starts, ends)
    bubble_ns: Ints | int = 0
    if len(receives := calls.compress(is_timed & (calls["op"] == Op.RECEIVE.value))):
        bubble_ns = Intervals(receives["start_ns"], receives["end_ns"]).within(starts, ends)
    steps = STEPS.rows(
        len(starts),
        end_ns=ends,
        span_ns=ends - starts,
        own_ns=ends - starts - wait_ns,
        device_ns=np.where(device_ns > 0, device_ns, UNKNOWN),
        overlapped_ns=overlapped_ns,
        bubble_ns=np.minimum(bubble_ns, wait_ns),
        gap_before_calls_ns=communication.gaps_before(device).within(starts, ends),
        tasks=last_kernel - first_kernel,
        calls=last_call - first_call,
        work=_sums(kernels["elements"], first_kernel, last_kernel),
        received_bytes=_sums(calls["received_bytes"], first_call, last_call),
    )
    op_bits = np.zeros(len(calls) + 1, np.uint32)
    op_bits[:-1] = np.uint32(1) << calls["op"].astype(np.uint32)
    mixes = np.bitwise_or.reduceat(op_bits, call_bounds.T.ravel())[::2]
    steps["mix"] = np.where(last_call > first_call, mixes, 0)
    if len(call_ends) < len(calls):
        for row, start, first, last in zip(steps, starts, first_call, last_call, strict=True):
            if 2 * np.count_nonzero(calls["end_ns"][first:last] == UNTIMED) > last - first:
                row["own_ns"] = _gradient_arrival(calls[first:last]) - start
                row["gap_before_calls_ns"] = row["overlapped_ns"] = UNKNOWN
    return steps


def _sums(values: Rows, firsts: Ints, lasts: Ints) -> Rows | int:
    """Of the values that are known in each stretch; UNKNOWN where none is."""
    if not values.max(initial=0) > 0:
        return UNKNOWN
    running = np.concatenate(([0], np.cumsum(np.maximum(values, 0), dtype=float)))
    sums = running[lasts] - running[firsts]
    return np.where((sums > 0) & (sums < MAX_TIME), sums, UNKNOWN)


def note_operators(steps: Rows, kernels: Rows, starts: Ints, ends: Ints) -> None:
    """Fill in each step's time in the operators that cost most in all of them. Keys are names plus 1."""
    firsts, lasts = kernels["start_ns"].searchsorted((starts, ends))
    if not (lasts > firsts).any():
        return
    inside = (
        slice(firsts[0], lasts[-1]) if (firsts[1:] == lasts[:-1]).all() else ranges(firsts, lasts - firsts)
    )
    keys = kernels["name"][inside].astype(np.intp) + 1
    times = (kernels["end_ns"][inside] - kernels["start_ns"][inside]).astype(float)
    totals = np.bincount(keys, times)
    totals[0] = 0  # unnamed
    costliest = (-totals).argsort(kind="stable")[: min(STEP_OPERATORS, np.count_nonzero(totals))]
    width = STEP_OPERATORS + 1
    places = np.full(len(totals), STEP_OPERATORS)
    places[costliest] = np.arange(len(costliest))
    cells = np.arange(0, len(steps) * width, width).repeat(lasts - firsts)
    cells += places.take(keys)
    steps["operator_keys"][:, : len(costliest)] = costliest
    steps["operator_ns"] = np.bincount(cells, times, len(steps) * width).reshape(-1, width)[:, :-1]


def _host_gaps_under_calls(
    device: Intervals, communication: Intervals, call_ends: Ints, step_starts: Ints, step_ends: Ints
) -> Ints | int:
    """Their time in each step."""
    starts, ends = device.ends[:-1], device.starts[1:]
    # A gap is under a call when the call has begun and not ended. Count those before looking closer.
    begun = starts.searchsorted(communication.starts)
    if not len(under := ranges(begun, starts.searchsorted(communication.ends) - begun)):
        return 0
    starts, ends = starts.take(under), ends.take(under)
    call_ends = np.sort(call_ends, kind="stable")
    # The kernel that a call releases can be stamped a little before the call's own end.
    latest = ends + (ends - starts) // 4
    released = call_ends.searchsorted(latest, "right") > call_ends.searchsorted(starts, "right")
    keep = ~released & (ends - starts < LONGEST_HOST_GAP_UNDER_A_CALL_NS)
    return Intervals(starts[keep], ends[keep]).within(step_starts, step_ends)


def _gradient_arrival(calls: Rows) -> int:
    """When a rank whose calls have no ends had done its own work: on reaching its last large reduction.

    Earlier calls, such as a broadcast of buffers, precede the work, and later ones follow a wait.
    """
    reductions = calls[_REDUCES[calls["op"]]]
    calls = reductions if len(reductions) else calls
    largest = calls["bytes"].max()
    if largest <= 0:
        return int(calls["start_ns"][0])
    return int(calls["start_ns"][calls["bytes"] >= largest // 10][-1])
