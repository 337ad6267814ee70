"""What the output of a PyTorch job says of each rank: the watchdog's lines, tracebacks, and torchrun's own.

One file may hold several runs, or several attempts of one. Only the last that failed is kept: once a rank
that had ended is heard of again, all that came before is forgotten.
"""

import re
import signal

import msgspec

from stream_svc.formats.logs.times import full_time_ns, glog_time_ns
from stream_svc.formats.logs.tracebacks import HEADER, Tracebacks
from stream_svc.formats.logs.watchdog import WatchdogLine, parse_watchdog
from stream_svc.model.activity import Exit
from stream_svc.model.job import MAX_RANKS
from stream_svc.model.logs import DEFAULT_GROUP, LoggedCall, LoggedRank
from stream_svc.model.ops import parse_op
from stream_svc.model.state import Shape
from stream_svc.model.text import clipped, clipped_error

_UNCAUGHT = "  what():  "  # a C++ exception, after which the process aborts
_REPEATED = "x across cluster]"  # Ray prints one line for all workers that say much the same
# Every line that is read holds one of these, or follows a traceback's header or a table's.
FAILURE_MARKS = (
    b"Watchdog caught collective",
    b", last completed ",
    b"thread terminated with exception",
    HEADER.encode(),
    b"failed (exitcode: ",
    b"Root Cause (first",
)
MARKS = (
    *FAILURE_MARKS,
    b" closing signal SIG",
    b" death signal, shutting",
    b" CANCELLED AT ",
    b"Setting OMP_NUM_THREADS environment",
    b" nranks ",
    _UNCAUGHT.encode(),
)
# A traceback or a table is over after so many lines that are not its own.
MAX_STRAY_LINES = 200
# An error this few lines after the job was told to stop is a result of that.
LINES_OF_A_STOP = 500
# Of launchers, of the workers that they signalled, and of errors that name no rank.
MAX_REMEMBERED = 4096

_RANK = re.compile(r"\[rank(\d{1,6})\]:")
_LABEL = re.compile(r" *(?:[\w.-]{1,64}: |\[\w{1,64}\]:)?")  # as `srun -l`, pdsh and `torchrun --tee` write
_ROW = re.compile(r"(?:^|  )(time|host|rank|exitcode|traceback) *: (.*)")
_ROW_RANK = re.compile(r"(\d{1,6}) \(local_rank: \d")
_ROW_EXIT = re.compile(r"(-?\d{1,9}) \(pid: (\d{1,9})\)")
_FAILED = re.compile(
    r"(?:\.\d+ (\d+) .*)?failed \(exitcode: (-?\d{1,9})\) local_rank: (\d{1,5}) \(pid: (\d{1,9})"
)
_SIGNALLED = re.compile(r"Sending process (\d{1,9}) closing signal")
_STOP = re.compile(r"Received \S{1,20} death signal|\*\*\* (?:JOB|STEP) .{1,200} CANCELLED AT")
_SIZE = re.compile(r"NCCL INFO .* nranks (\d{1,6})\b")
_REMOTE_RANK = re.compile(r"from remote rank:? ?\[\d{1,6}\]")
_HOST = re.compile(r"[\w.-]+")
_ABORT = "std::exception"
_LAUNCHERS_OWN = ("ChildFailedError", "SignalException", "CalledProcessError", "Rendezvous")


class RankLines(Shape):
    line: int  # the latest that spoke of it
    call: LoggedCall | None = None
    is_timeout: bool = False  # else the call may have ended in an error
    waited_ms: int = 0
    status: tuple[int, int] | None = None
    error: str | None = None
    code: int | None = None  # this and the following are from torchrun's table
    time_ns: int | None = None
    host: str | None = None
    by_launcher: bool = False
    is_guessed: bool = False


class TableRow(Shape):
    time_ns: int | None = None
    host: str | None = None
    rank: int | None = None


class PytorchLogParser(Shape):
    ranks: dict[int, RankLines] = {}
    places: dict[int, RankLines] = {}  # from lines that give only a place in some group
    unowned: list[tuple[int, str]] = []  # the line and text of errors that name no rank
    untabled: tuple[int, int] | None = None  # a failed worker's local rank and code, until a table lists it
    world_size: int | None = None
    tracebacks: Tracebacks = msgspec.field(default_factory=Tracebacks)
    rows: dict[str, TableRow] = {}  # being read, by the label before the line
    launchers: dict[str, int] = {}  # the line at which each last saw a worker fail
    signalled: set[int] = set()  # workers' pids
    has_marked_watchdog: bool = False  # then the lines without a rank only repeat the others
    stop_line: int | None = None
    is_abridged: bool = False
    follows_until: int = 0  # every line up to this one is wanted
    has_news: bool = False

    def feed(self, line: str, number: int, written_ns: int) -> None:
        self.has_news = True
        self.is_abridged |= _REPEATED in line
        before, *marked = _RANK.split(line)
        for rank, text in zip(map(int, marked[::2]), marked[1::2], strict=True):
            if rank < MAX_RANKS and not self._watchdog(rank, text, number, written_ns):
                self._marked_traceback(rank, text, number)
        if not marked and not self._watchdog(None, before, number, written_ns):
            self._unmarked(before, number)

    def _about(self, rank: int, number: int) -> RankLines:
        if rank in self.ranks and self.ranks[rank].code is not None:
            self._forget_through(self.ranks[rank].line)
        lines = self.ranks.setdefault(rank, RankLines(number))
        lines.line = number
        return lines

    def _forget_through(self, number: int) -> None:
        self.ranks = {rank: each for rank, each in self.ranks.items() if each.line > number}
        self.places = {place: each for place, each in self.places.items() if each.line > number}
        self.unowned = [each for each in self.unowned if each[0] > number]
        self.untabled = None

    def _watchdog(self, rank: int | None, text: str, number: int, written_ns: int) -> bool:
        said = parse_watchdog(text)
        if said is None:
            return False
        time_ns = glog_time_ns(text, written_ns)
        start_ns = time_ns - said.waited_ms * 10**6 if time_ns and said.waited_ms else None
        start_ns = start_ns if start_ns and start_ns > 0 else None
        if rank is None and said.group == DEFAULT_GROUP:
            rank = said.place
        if rank is not None and rank < MAX_RANKS:
            self._forget_earlier_run(self.ranks.get(rank), start_ns)
            lines, self.has_marked_watchdog = self._about(rank, number), True
        elif said.place is not None and said.place < MAX_RANKS:
            lines = self.places.setdefault(said.place, RankLines(number, is_guessed=True))
        else:
            return True
        if said.is_local_group or said.group is None:
            # Such a name holds for all members only where their places are their ranks.
            name = f"{said.group} (local)" if said.group else DEFAULT_GROUP
            said.group = name if rank in (None, said.place) else None
        _note_watchdog(lines, said, start_ns)
        if (
            said.signal_from is not None
            and said.signal_from not in self.ranks
            and said.signal_from < MAX_RANKS
        ):
            self.ranks[said.signal_from] = RankLines(number, LoggedCall())
        return True

    def _forget_earlier_run(self, lines: RankLines | None, start_ns: int | None) -> None:
        """A rank that has timed out launches no further call."""

        def ended_before(each: RankLines) -> bool:
            began_ns = each.call.start_ns if each.call else None
            return bool(began_ns and start_ns and began_ns + (each.waited_ms + 2000) * 10**6 < start_ns)

        if lines and ended_before(lines):
            self._forget_through(max(each.line for each in self.ranks.values() if ended_before(each)))

    def _marked_traceback(self, rank: int, text: str, number: int) -> None:
        """The mark is added by PyTorch's hook for uncaught exceptions, so the rank has died of this one."""
        writer = f"[rank{rank}]"
        if text.startswith((f" {HEADER}", f" Original {HEADER}")):
            self.tracebacks.begin(writer, 1, is_marked=True)
        if writer in self.tracebacks.open:
            self.follows_until = number + MAX_STRAY_LINES
        if (error := self.tracebacks.feed(writer, text)) and not self._is_stopping(number):
            self._about(rank, number).error = error
        elif peer := _REMOTE_RANK.search(text):  # CANN's reason comes some lines below the exception's first
            lines = self.ranks.get(rank)
            if lines and lines.error and not _REMOTE_RANK.search(lines.error):
                lines.error = clipped_error(f"{lines.error}; EI0002: no answer {peer[0]}")

    def _is_stopping(self, number: int) -> bool:
        return self.stop_line is not None and number - self.stop_line < LINES_OF_A_STOP

    def _unmarked(self, line: str, number: int) -> None:
        label = match[0].strip() if (match := _LABEL.match(line)) else ""
        # The name of an exception, or of a row, looks like a label.
        writer = label if label in self.tracebacks.open or label in self.rows else ""
        if error := self.tracebacks.feed(writer, line):
            self._unmarked_error(writer, error, number)
        elif (row := _ROW.search(line)) and number <= self.follows_until:
            self._table_row(label if row.start(1) >= len(match[0] if match else "") else "", row, number)
        elif HEADER in line:
            self.rows.pop(label, None)
            self.tracebacks.begin(label, line.index(HEADER), is_marked=False)
            self.follows_until = number + MAX_STRAY_LINES
        elif _UNCAUGHT in line:
            self._unmarked_error("", clipped_error(f"{_ABORT}: {line.rpartition(_UNCAUGHT)[2]}"), number)
        elif "Root Cause" in line or 'File "' in line:
            self.follows_until = number + MAX_STRAY_LINES
        else:
            self._launcher_line(label, line, number)

    def _unmarked_error(self, writer: str, error: str, number: int) -> None:
        row = self.rows.get(writer)
        if row and row.rank in self.ranks:
            self.ranks[row.rank].error = self.ranks[row.rank].error or error
        elif not error.startswith(_LAUNCHERS_OWN) and not self._is_stopping(number):
            self.unowned = [*self.unowned[-64:], (number, error)]

    def _table_row(self, label: str, match: re.Match[str], number: int) -> None:
        name, value = match.groups()
        if len(self.rows) >= MAX_REMEMBERED:
            self.rows.clear()
        row = self.rows[label] = TableRow() if name == "time" else self.rows.get(label, TableRow())
        self.follows_until = number + MAX_STRAY_LINES
        if name == "time":
            row.time_ns = full_time_ns(value)
        elif name == "host":
            row.host = clipped(host[0]) if (host := _HOST.search(value)) else None
        elif name == "rank":
            row.rank = int(rank[1]) if (rank := _ROW_RANK.match(value)) and int(rank[1]) < MAX_RANKS else None
        elif name == "traceback" and HEADER in value:
            self.tracebacks.begin(label, match.start(1), is_marked=False)
        elif name == "exitcode" and row.rank is not None and (end := _ROW_EXIT.match(value)):
            lines = self._about(row.rank, number)
            lines.code, lines.time_ns, lines.host = int(end[1]), row.time_ns, row.host
            lines.by_launcher = lines.code < 0 and (
                int(end[2]) in self.signalled or self._is_stopping(number)
            )
            self.untabled, self.launchers = None, {}

    def _launcher_line(self, label: str, line: str, number: int) -> None:
        if max(len(self.signalled), len(self.launchers)) >= MAX_REMEMBERED:
            self.signalled, self.launchers = set(), {}
        if "failed (exitcode" in line and (failed := _FAILED.search(line)):
            if failed[1]:  # a launcher that sees a second failure has restarted the job after the first
                launcher = f"{label}{failed[1][:20]}"
                self._forget_through(self.launchers.get(launcher, 0))
                self.launchers[launcher] = number
            # Pids repeat from node to node, and this worker was signalled by nobody.
            self.signalled.discard(int(failed[4]))
            self.untabled = int(failed[3]), int(failed[2])
            self.follows_until = number + MAX_STRAY_LINES
        elif signalled := _SIGNALLED.search(line):
            self.signalled.add(int(signalled[1]))
        elif _STOP.search(line):
            self.stop_line = number
        elif "Setting OMP_NUM_THREADS" in line:  # torchrun's first words
            self._forget_through(number)
            self.stop_line, self.signalled = None, set()
        elif " nranks " in line and (size := _SIZE.search(line)):
            self.world_size = min(max(int(size[1]), self.world_size or 0), MAX_RANKS) or None

    def logged_ranks(self, path: str, written_ns: int, own_rank: int | None, lines: int) -> list[LoggedRank]:
        """`own_rank` is the one in the file's name, and `lines` the number that it has."""
        ranks = {rank: msgspec.structs.replace(each) for rank, each in self.ranks.items()}
        if own_rank is not None and len(self.places) == 1 and not ranks:
            [(place, only)] = self.places.items()
            call = only.call if place == own_rank or not only.call else _without_group(only.call)
            ranks[own_rank] = msgspec.structs.replace(only, call=call, is_guessed=False)
        elif not self.has_marked_watchdog:
            for place, each in self.places.items():
                known = ranks.setdefault(place, RankLines(each.line))
                known.call, known.is_timeout, known.is_guessed = each.call, each.is_timeout, True
                known.error = known.error or each.error
        if self.untabled and (not ranks or self.untabled[1] in (-signal.SIGKILL, -signal.SIGSEGV)):
            ranks.setdefault(self.untabled[0], RankLines(lines, code=self.untabled[1], is_guessed=True))
        self._share_out_errors(ranks, own_rank, lines)
        blank = LoggedRank(
            path=path, rank=0, written_ns=written_ns, world_size=self.world_size, is_abridged=self.is_abridged
        )
        return [_logged(each, msgspec.structs.replace(blank, rank=rank)) for rank, each in ranks.items()]

    def _share_out_errors(self, ranks: dict[int, RankLines], own_rank: int | None, lines: int) -> None:
        """Before PyTorch 2.3, and before a process group exists, a traceback names no rank."""
        aborts = [error for _, error in self.unowned if error.startswith(_ABORT)]
        for each in ranks.values():
            if aborts and each.code == -signal.SIGABRT:
                each.error = each.error or aborts[0]
        silent = [each for each in ranks.values() if (each.code or 0) > 0 and not each.error]
        end = max((each.line for each in silent), default=lines)
        errors = [error for number, error in self.unowned if 0 <= end - number < 10 * MAX_STRAY_LINES]
        if len({error.partition(":")[0] for error in errors}) == 1 and silent:
            for each in silent:
                each.error = errors[-1]
        elif errors and silent:  # the table ends with the first failure that torchrun saw
            silent[-1].error, silent[-1].is_guessed = errors[0], True
        elif errors and not ranks and own_rank is not None and lines - self.unowned[-1][0] < 20:
            ranks[own_rank] = RankLines(lines, error=errors[-1], is_guessed=True)


def _note_watchdog(lines: RankLines, said: WatchdogLine, start_ns: int | None) -> None:
    lines.error = lines.error or (said.error and clipped_error(said.error))
    if said.status and said.group == DEFAULT_GROUP:
        lines.status = said.status
    if said.seq is None and not said.is_timeout:
        return
    lines.is_timeout |= said.is_timeout
    call = lines.call
    # Of several calls that time out on one rank, the one that has waited longest holds the others up.
    is_older = (
        call and call.seq != said.seq and not start_ns and (said.waited_ms or 0) > lines.waited_ms + 500
    )
    if call is None or (call.seq is None and not call.op) or is_older:
        call = LoggedCall(seq=said.seq, group=said.group)
    if call.seq == said.seq:
        # The line with the op names no group, and the one after it does.
        changes = {} if said.op else {"group": said.group}
        call = msgspec.structs.replace(call, **changes)
        if said.op and not call.op:
            call = msgspec.structs.replace(
                call, op=parse_op(said.op), elements=said.elements, start_ns=start_ns
            )
            lines.waited_ms = said.waited_ms or 0
    lines.call = call


def _without_group(call: LoggedCall) -> LoggedCall:
    return msgspec.structs.replace(call, group=None)


def _logged(lines: RankLines, blank: LoggedRank) -> LoggedRank:
    number = -lines.code if lines.code and lines.code < 0 else None
    has_ended = lines.error or lines.code is not None
    # One that raised and then had to be ended failed earlier than the table says.
    time_ns = None if lines.error and lines.by_launcher else lines.time_ns
    launched, completed = lines.status or (None, None)
    return msgspec.structs.replace(
        blank,
        is_guessed=lines.is_guessed,
        node=lines.host,
        call=lines.call if lines.is_timeout or not lines.error else None,
        launched=launched,
        completed=completed,
        exit=Exit(lines.code, time_ns, lines.error, number, lines.by_launcher) if has_ended else None,
    )
