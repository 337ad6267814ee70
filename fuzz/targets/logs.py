"""A job's logs: the watchdog's lines, tracebacks, torchrun's table and CANN's plog."""

from collections.abc import Iterator

from fuzz.case import Case
from fuzz.pipeline import file_case, resumed_case
from fuzz.seeds import as_lines
from tests.support import logs

HANG = "".join(
    [
        *(logs.timeout(version, rank) for rank, version in enumerate(logs.VERSIONS)),
        logs.timeout("2.5", 5, guid=7, place=1),
        logs.dump_signal(6, 0, launched=811, completed=811),
    ]
).encode()
CRASH = "".join(
    [
        logs.traceback(1, "ValueError: bad"),
        logs.traceback(0, logs.PEER_GONE),
        logs.traceback(None, "KeyError: 3"),
        logs.torchrun_end({1: 1, 0: 1, 2: -15}, signalled=[2]),
    ]
).encode()
PLOGS = {
    f"plog-{100 + rank}_1.log": (
        logs.plog_start(100 + rank, {"world": (rank, 4), "tp": (rank, 2)}, device=rank)
        + logs.plog_timeout(100 + rank, name, peer)
    ).encode()
    for rank, (name, peer) in enumerate((("tp", 1), ("world", "local")))
}

_STOP = b"""node0:7:7 [0] NCCL INFO comm 0x1 rank 0 nranks 8 cudaDev 0 - Init COMPLETE
  what():  std::exception [repeated 3x across cluster]
slurmstepd: error: *** JOB 7 ON node0 CANCELLED AT 2026-03-01T09:40:00 ***
Received 15 death signal, shutting down workers
"""
_NO_LINK = (
    b"[ERROR] HCCL(100,python3):2026-03-01-09:40:00.100.200 [hccl_socket_manager.cc:797][100]"
    b"|  10.1.0.2(1)  |  16666  |  10.1.0.1(0)  |  0  |  server  | no connect |\n"
)


def cases() -> Iterator[Case]:
    lines = (HANG + CRASH).decode().splitlines(keepends=True)
    for name, text in (
        ("watchdog", HANG),
        ("torchrun", CRASH),
        ("stopped", _STOP + CRASH),
        ("untabled", (logs.traceback(None, "KeyError: 3") + logs.torchrun_end({1: 1}, table=False)).encode()),
        ("labelled", "".join(f"3: {line}" for line in lines).encode()),
        ("docker", as_lines([{"log": line, "stream": "stderr"} for line in lines])),
    ):
        yield file_case(name, {"a.log": text}, "a.log")
    yield resumed_case("resumed", {"a.log": CRASH + HANG}, "a.log")
    path = next(iter(PLOGS))
    yield file_case("plog", PLOGS, path)
    yield file_case("plog_links", PLOGS | {path: PLOGS[path].splitlines(keepends=True)[0] + _NO_LINK}, path)
    yield resumed_case("plog_resumed", PLOGS, path)
