"""What an exit says of its rank: whether it broke the job, or only suffered from it."""

import enum
import functools
import re
from signal import Signals

from stream_svc.model.activity import Exit
from stream_svc.model.job import MAX_RANKS
from stream_svc.model.text import MAX_ERROR_CHARS


class Fate(enum.Enum):
    NO_EXIT = enum.auto()  # it runs, hangs, or was killed without a word
    LEFT = enum.auto()  # without an error
    STOPPED = enum.auto()  # by a user, a scheduler or its launcher
    FAILED = enum.auto()  # of its own error, or of a fatal signal
    TIMED_OUT = enum.auto()  # while it waited for others
    DISCONNECTED = enum.auto()  # a peer had gone
    UNEXPLAINED = enum.auto()  # with an error that may be its own or a victim's


# The signals that ask a process to end. Schedulers announce a preemption with the last two.
_REQUESTS = {"SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2"}
_COMMUNICATION = r"(?:[nhrx]ccl|gloo|c10d|tcpstore|rendezvous|collective|watchdog|barrier|\bDist\w*Error)"
_TIMEOUT = r"(?:timed?[ _-]?out)"
_CONNECTION = (
    r"(?:connection (?:was )?(?:closed|reset|refused|likely closed)|broken pipe|socket closed|failed to recv)"
)
# The first that fits decides. A timeout or a lost connection is a victim's only where it is the job's own
# communication that failed: a data loader or a storage client can raise the same words.
_ERRORS = [
    (fate, re.compile(pattern, re.IGNORECASE | re.DOTALL))
    for fate, pattern in (
        (Fate.STOPPED, r"KeyboardInterrupt|SignalException|killed by signal: (?:Terminated|Interrupt)"),
        (Fate.FAILED, r"CUDA (?:error|failure)|out of memory|\bECC\b|DataLoader"),
        (Fate.TIMED_OUT, rf"^(?=.*{_COMMUNICATION}).*{_TIMEOUT}|timed out (?:waiting|after .* waiting)"),
        (Fate.TIMED_OUT, r"wait timeout|store based barrier|failed to pass monitoredBarrier"),
        # CANN's codes for a wait, or a task that holds one, that ran out of time.
        (Fate.TIMED_OUT, r"\b(?:107020|507048|EI0002|EI0006)\b"),
        (Fate.DISCONNECTED, rf"^(?=RuntimeError|.*{_COMMUNICATION}).*{_CONNECTION}|closed by peer"),
        (Fate.DISCONNECTED, r"ncclRemoteError|remote process exit|communicator was aborted|DistNetworkError"),
        (Fate.UNEXPLAINED, rf"{_COMMUNICATION}|{_CONNECTION}|^TimeoutError|^SystemExit"),
    )
]
# As gloo and TORCH_DISTRIBUTED_DEBUG put it. The rank that notices need not be the odd one.
_MISMATCH = re.compile(r"preamble\.length|collective mismatch|mismatch between collectives")
# As `monitored_barrier` and HCCL put it.
_AWAITED = re.compile(r"Ranks? ([\d, ]+) failed to pass monitoredBarrier|from remote rank:? ?\[(\d+)\]")
_SET_UP = re.compile(r"waiting for clients|store based barrier|is setting up \w{4} communicator")
_PLACE = re.compile(r" \([^()]*:\d+\)$")


def fate_of(end: Exit | None) -> Fate:
    if end is None:
        return Fate.NO_EXIT
    if end.error and end.code != 0:
        return _fate_of_error(end.error[:MAX_ERROR_CHARS])
    if name := signal_name(end):
        return Fate.STOPPED if end.by_launcher or name in _REQUESTS else Fate.FAILED
    return Fate.UNEXPLAINED if end.code else Fate.LEFT


@functools.lru_cache(maxsize=1024)  # thousands of victims say the same, in every window
def _fate_of_error(error: str) -> Fate:
    message = without_place(error)
    return next((fate for fate, pattern in _ERRORS if pattern.search(message)), Fate.FAILED)


def signal_name(end: Exit) -> str | None:
    """Python reports death by a signal as a negative code, and a shell adds the signal to 128."""
    code = end.code or 0
    number = end.signal or (-code if code < 0 else code - 128 if 128 < code < 160 else 0)
    try:
        return Signals(number).name
    except ValueError:
        return f"signal {number}" if number else None


def tells_of_mismatch(end: Exit | None) -> bool:
    return bool(end and end.error and _MISMATCH.search(end.error))


def tells_of_set_up(end: Exit | None) -> bool:
    return bool(end and end.error and _SET_UP.search(end.error))


def awaited_ranks(end: Exit | None) -> set[int]:
    """Those that a timeout's text names. They are places in a group, and ranks only in the default one."""
    named = _AWAITED.search(end.error) if end and end.error else None
    numbers = re.findall(r"\b\d{1,6}\b", named[1] or named[2]) if named else []
    return {rank for rank in map(int, numbers) if rank < MAX_RANKS}


def without_place(error: str) -> str:
    return _PLACE.sub("", error)


def how_it_ended(end: Exit | None) -> str:
    """To follow the rank's name in a sentence."""
    if end is None:
        return "vanished without an exit"
    if end.error:
        return f"raised {end.error}"
    if name := signal_name(end):
        return f"was killed by {name}"
    return f"exited with code {end.code}" if end.code is not None else "exited"
