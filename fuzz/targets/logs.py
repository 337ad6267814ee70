"""A job's logs: the watchdog's lines, tracebacks, torchrun's table and CANN's plog."""

from collections.abc import Iterator

from fuzz.case import Case
from fuzz.pipeline import file_case, resumed_case
from tests.support import logs


def cases() -> Iterator[Case]:
    hang = "".join(logs.timeout(version, rank) for rank, version in enumerate(logs.VERSIONS))
    hang += logs.timeout("2.5", 5, guid=7, place=1) + logs.dump_signal(6, 0, launched=811, completed=811)
    crash = logs.traceback(1, "ValueError: bad") + logs.traceback(0, logs.PEER_GONE)
    crash += logs.traceback(None, "KeyError: 3") + logs.torchrun_end({1: 1, 0: 1, 2: -15}, signalled=[2])
    for name, text in (("watchdog", hang), ("torchrun", crash)):
        yield file_case(name, {"a.log": text.encode()}, "a.log")
    yield resumed_case("resumed", {"a.log": (crash + hang).encode()}, "a.log")
    plogs = {
        f"plog-{100 + rank}_1.log": (
            logs.plog_start(100 + rank, {"world": (rank, 4), "tp": (rank, 2)}, device=rank)
            + logs.plog_timeout(100 + rank, name, peer)
        ).encode()
        for rank, (name, peer) in enumerate((("tp", 1), ("world", "local")))
    }
    yield file_case("plog", plogs, "plog-100_1.log")
