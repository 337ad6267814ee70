"""HCCL's lines in CANN's plog: which communicators a process is in, and whom it waited for in vain.

A process's rank is its place in the largest communicator of its run.
"""

import re
from collections.abc import Callable, Iterable

from stream_svc.formats.logs.times import full_time_ns
from stream_svc.model.job import MAX_RANKS
from stream_svc.model.logs import DEFAULT_GROUP, LoggedCall, LoggedRank
from stream_svc.model.ops import parse_op
from stream_svc.model.state import Shape
from stream_svc.model.text import clipped

TAG = b"HCCL("
MARKS = (
    b"SetupAgent rankNum",
    b"HcclCommInit",
    b"hcclCommInitInfo",
    b"run failed, ",
    b"no connect",
    b"| time out",
)
MAX_PROCESSES = 4096  # in one file
MAX_COMMUNICATORS = 64  # of one process; the first are kept

_HEAD = re.compile(r"\] HCCL\((\d{1,9}),")
_FIELD = re.compile(r"(?<![A-Za-z])([A-Za-z]{1,20}|remote rank):?\[([^][]{0,300})\]")
# A row of the links that could not be made: the peer's address and rank, then this process's.
_LINK = re.compile(r"\|[^|(]{1,64}\((\d{1,6})\)[^(]{1,100}\((\d{1,6})\).*(?:no connect|time out)")
_SIZES, _PLACES = ("rankNum", "ranks", "totalRanks", "rankSize"), ("rank", "rankId")


class FailedTask(Shape):
    time_ns: int | None
    tag: str = ""  # the op, then the communicator
    communicator: str | None = None
    peer: int | None = None  # its place in the communicator
    is_local: bool = False  # it waited for its own card, or failed in other work than waiting
    place: int | None = None  # its own, where only that tells the communicator


class HcclProcess(Shape):
    first_ns: int = 0
    last_ns: int = 0
    server: str | None = None
    device: int | None = None
    communicators: dict[str, tuple[int, int]] = {}  # its place and their size, by identifier
    saw_start: bool = False  # else only the communicator that failed is known
    failure: FailedTask | None = None

    def joined(self, other: "HcclProcess") -> "HcclProcess":
        """CANN keeps a process's start in one file, and its errors in another."""
        return HcclProcess(
            min(self.first_ns, other.first_ns),
            max(self.last_ns, other.last_ns),
            self.server or other.server,
            other.device if self.device is None else self.device,
            other.communicators | self.communicators,
            self.saw_start or other.saw_start,
            self.failure or other.failure,
        )


class PlogParser(Shape):
    pid: int | None = None  # of all lines, where the file's name gives it
    processes: dict[int, HcclProcess] = {}
    has_news: bool = False

    def feed(self, line: str) -> bool:
        """Whether it is one of HCCL's."""
        if not (head := _HEAD.search(line)):
            return False
        pid, time_ns = self.pid or int(head[1]), full_time_ns(line)
        if pid not in self.processes and len(self.processes) >= MAX_PROCESSES:
            del self.processes[next(iter(self.processes))]
        process = self.processes.setdefault(pid, HcclProcess(time_ns or 0))
        process.last_ns, self.has_news = max(process.last_ns, time_ns or 0), True
        fields = dict(_FIELD.findall(line))
        _note_communicator(process, fields)
        if "run failed, " in line:
            _note_task(process, fields, time_ns)
        elif process.failure is None and (link := _LINK.search(line)):
            process.failure = FailedTask(time_ns, peer=_small(link[1]), place=_small(link[2]))
        return True


def _small(text: str | None) -> int | None:
    return int(text) if text and re.fullmatch("[0-9]{1,6}", text) and int(text) < MAX_RANKS else None


def _note_communicator(process: HcclProcess, fields: dict[str, str]) -> None:
    size, place = (_small(next(filter(None, map(fields.get, names)), None)) for names in (_SIZES, _PLACES))
    name = fields.get("identifier") or fields.get("group")
    if (
        name
        and size
        and place is not None
        and place < size
        and len(process.communicators) < MAX_COMMUNICATORS
    ):
        process.communicators[clipped(name)] = place, size
        process.saw_start |= "identifier" in fields
    if server := fields.get("server") or fields.get("serverId"):
        process.server = clipped(server.partition("%")[0]) or process.server
    if (device := _small(fields.get("phydevId"))) is not None:
        process.device = device


def _note_task(process: HcclProcess, fields: dict[str, str], time_ns: int | None) -> None:
    """The first task that failed, which takes three lines. Later ones fail because of it."""
    task = process.failure
    if task is None and "tag" in fields:
        is_wait = "wait" in fields.get("taskType", "wait").lower()
        task = process.failure = FailedTask(time_ns, fields["tag"], is_local=not is_wait)
    if task and "remote rank" in fields and task.peer is None and not task.is_local:
        task.peer, task.is_local = _small(fields["remote rank"]), fields["remote rank"] == "local"
    if task and "group" in fields:
        task.communicator = task.communicator or clipped(fields["group"])


def hccl_ranks(
    processes: Iterable[tuple[str, HcclProcess]],
    written_ns: int,
    mapped: Callable[[str, HcclProcess], int | None],
) -> tuple[list[LoggedRank], list[str]]:
    """Those of the latest run, and the paths of its processes whose rank cannot be told."""
    known = [(path, each) for path, each in processes if each.communicators or each.failure]
    if not known:
        return [], []
    newest = max((each for _, each in known), key=lambda each: each.first_ns)
    # A log folder keeps the files of earlier runs, which share no communicator with this one.
    run = [
        (path, each)
        for path, each in known
        if each.last_ns >= newest.first_ns or each.communicators.keys() & newest.communicators.keys()
    ]
    sizes = {name: size for _, each in run for name, (_, size) in each.communicators.items()}
    world = max(sizes, key=sizes.__getitem__, default="")
    ranks, untold = [], []
    for path, each in sorted(run, key=lambda pair: pair[1].first_ns):
        place = next((at for at, size in each.communicators.values() if size == sizes[world]), None)
        if world in each.communicators:
            place = each.communicators[world][0]
        elif place is None and each.failure and not each.communicators:
            place = each.failure.place
        rank = stated if (stated := mapped(path, each)) is not None else place
        if rank is None:
            untold.append(path)
            continue
        places = {name: at for name, (at, _) in each.communicators.items()}
        is_world = rank == place
        ranks.append(
            LoggedRank(
                path=path,
                rank=rank,
                written_ns=written_ns,
                is_guessed=stated is None and not (each.saw_start and world in places),
                node=each.server,
                device=each.device,
                world_size=sizes.get(world) if is_world and each.saw_start else None,
                places=places,
                call=_call(each.failure, places, world if is_world else None, rank) if each.failure else None,
            )
        )
    return ranks, untold


def _call(task: FailedTask, places: dict[str, int], world: str | None, rank: int) -> LoggedCall:
    name = task.communicator or max((name for name in places if name in task.tag), key=len, default=None)
    if name is None and task.place is not None:
        name = world if task.place == rank else next((n for n in places if places[n] == task.place), None)
    peer = task.peer
    if task.is_local or (name is not None and name == world):
        name, peer = DEFAULT_GROUP if name == world else None, rank if task.is_local else peer
    elif name is None:
        peer = None
    return LoggedCall(
        group=name if peer is not None else None, op=parse_op(task.tag), start_ns=task.time_ns, peer=peer
    )
