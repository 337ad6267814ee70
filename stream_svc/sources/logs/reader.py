"""Follows one log, or the plog files of one machine, as they grow."""

import contextlib
import re
from dataclasses import dataclass
from pathlib import Path

import msgspec

from stream_svc.formats.logs.plog import HcclProcess, PlogParser, hccl_ranks
from stream_svc.formats.logs.pytorch import PytorchLogParser
from stream_svc.formats.logs.scanner import LogScanner
from stream_svc.model.logs import LoggedRank
from stream_svc.model.ranks import mapped_rank, rank_in_name
from stream_svc.model.read_stats import InputNote, Notice, ReadStats
from stream_svc.model.state import Shape
from stream_svc.sources.files.listing import FolderLister, stamp_of
from stream_svc.sources.files.names import display_path
from stream_svc.sources.files.tail import LineTail, TailState
from stream_svc.sources.reader import Folder, ReadOptions, ReadResult

KIND_NAME = "logs"
NOTHING_FOUND = "as a log, it has no line about a timeout or a failed rank"
PLOG_NAME = re.compile(r"plog-(?:[a-z]+-)?(\d{1,9})[-_].*\.log(?:\.gz)?$", re.IGNORECASE)
# Logs are only searched, so a piece can be larger than one that is parsed.
PIECE_BYTES = 2 << 20
# Of one machine, by name. CANN keeps ten of each process, and those of earlier runs.
MAX_PLOG_FILES = 4096

_STOPPED = "the job was stopped from outside, and no rank had failed or timed out before"
_RANK_UNTOLD = "this process is not in the job's largest communicator, so its rank is unknown; use --rank-map"


@dataclass(frozen=True)
class PlogFolders:
    """CANN writes a process's start to `run/plog` and its errors to `debug/plog`. They are read together."""

    root: Path
    folders: tuple[Path, ...]
    only: frozenset[str] | None

    @classmethod
    def around(cls, folder: Folder) -> "PlogFolders":
        path = folder.path
        if folder.whole and path.name == "plog" and path.parent.name in ("run", "debug"):
            root = path.parent.parent
            return cls(root, (root / "run" / "plog", root / "debug" / "plog"), None)
        return cls(path, (path,), folder.named)


class LogFileState(Shape):
    tail: TailState
    scanner: LogScanner
    lines: int
    written_ns: int


class LogReaderState(Shape):
    files: dict[str, LogFileState]
    sent: list[LoggedRank]


@dataclass
class _LogFile:
    tail: LineTail
    scanner: LogScanner
    lines: int = 0
    written_ns: int = 0  # when it last told something

    @classmethod
    def at(cls, path: Path) -> "_LogFile":
        named = PLOG_NAME.match(path.name)
        return cls(LineTail(path), LogScanner(PytorchLogParser(), PlogParser(named and int(named[1]))))

    def read(self, stats: ReadStats, *, final: bool) -> int:
        """One piece. Returns how many bytes are left."""
        stamp, problems = stamp_of(self.tail.path), ReadStats()
        if stamp is None or not (final or self.tail.may_have_more(stamp)):
            return 0
        chunk = self.tail.read(problems, final=final, max_bytes=PIECE_BYTES)
        # A progress bar without line ends is no fault of a log, and neither is its rotation.
        stats.notices += [n for n in problems.notices if n.reason not in ("line_too_long", "file_replaced")]
        if chunk.restarted:
            self.scanner = _LogFile.at(self.tail.path).scanner
            self.scanner.pytorch.has_news = True
        self.scanner.feed(chunk.text, chunk.first_line, stamp.written_ns)
        self.lines = chunk.first_line + chunk.text.count(b"\n")
        if self.has_news:
            self.written_ns = max(stamp.written_ns, 0)
        return chunk.behind_bytes

    @property
    def has_news(self) -> bool:
        return self.scanner.pytorch.has_news or self.scanner.plog.has_news


class LogReader:
    def __init__(self, source: Path | PlogFolders, options: ReadOptions) -> None:
        self._options = options
        self._path = source if isinstance(source, Path) else source.root
        folders = () if isinstance(source, Path) else [(each, source.only) for each in source.folders]
        self._listers = {folder: FolderLister(folder, only) for folder, only in folders}
        self._files = {source: _LogFile.at(source)} if isinstance(source, Path) else {}
        self._sent: dict[tuple[str, int], LoggedRank] = {}
        self._unread: list[_LogFile] = []

    def poll(self, *, final: bool) -> ReadResult:
        result = ReadResult()
        if not self._unread:
            self._list(final)
            self._unread = list(self._files.values())
        while self._unread and not result.behind_bytes:
            result.behind_bytes = self._unread[-1].read(result.stats, final=final)
            if not result.behind_bytes:
                self._unread.pop()
        # A run's lines count only once it is known that no later run follows.
        if not result.behind_bytes and (final or any(file.has_news for file in self._files.values())):
            self._publish(result, final)
        result.finished = final and not result.behind_bytes
        return result

    def _list(self, final: bool) -> None:
        for folder, lister in self._listers.items():
            with contextlib.suppress(OSError):  # one of the two folders may not exist yet
                if entries := lister.list_if_changed(final=final):
                    names = sorted(filter(PLOG_NAME.match, entries.files))[-MAX_PLOG_FILES:]
                    paths = [folder / name for name in names]
                    others = {path: file for path, file in self._files.items() if path.parent != folder}
                    self._files = others | {
                        path: self._files.get(path) or _LogFile.at(path) for path in paths
                    }

    def _publish(self, result: ReadResult, final: bool) -> None:
        found = {(each.path, each.rank): each for each in self._logged_ranks(result.stats)}
        withdrawn = [each for key, each in self._sent.items() if key not in found]
        result.logs = [msgspec.structs.replace(each, is_withdrawn=True) for each in withdrawn]
        for key, each in found.items():
            before = self._sent.get(key)
            if before and msgspec.structs.replace(each, written_ns=before.written_ns) == before:
                found[key] = before  # later output does not make an old failure recent
            else:
                result.logs.append(each)
                result.stats.records.update(["log"] if each.call or each.exit else [])
        self._sent = found
        for file in self._files.values():
            file.scanner.pytorch.has_news = file.scanner.plog.has_news = False
        ended = sum(bool(each.call or each.exit) for each in found.values())
        path = display_path(self._path)
        if ended:
            result.stats.inputs.append(InputNote(path, KIND_NAME, detail=f"how {ended} of the ranks ended"))
        elif final:
            is_stopped = any(file.scanner.pytorch.stop_line for file in self._files.values())
            result.stats.records.update(["log"] if is_stopped else [])  # that is an answer too
            result.stats.inputs.append(
                InputNote(path, KIND_NAME, "skipped", _STOPPED if is_stopped else NOTHING_FOUND)
            )

    def _logged_ranks(self, stats: ReadStats) -> list[LoggedRank]:
        rank_map, ranks = self._options.rank_map, []
        processes: dict[int, tuple[str, HcclProcess]] = {}
        for path, file in self._files.items():
            own_rank = mapped_rank(rank_map, path)
            for name in (path.name, path.parent.name):
                own_rank = rank_in_name(name) if own_rank is None else own_rank
            ranks += file.scanner.pytorch.logged_ranks(
                display_path(path), file.written_ns, own_rank, file.lines
            )
            for pid, process in file.scanner.plog.processes.items():
                name, known = processes.get(pid, (f"{display_path(path)}#{pid}", process))
                processes[pid] = name, known.joined(process)

        def mapped(name: str, process: HcclProcess) -> int | None:
            path = Path(name.rpartition("#")[0])
            return mapped_rank(rank_map, path, process.device, process.server, self._options.node)

        written_ns = max((file.written_ns for file in self._files.values()), default=0)
        of_hccl, untold = hccl_ranks(processes.values(), written_ns, mapped)
        stats.notices += [Notice(name.rpartition("#")[0], "rank_unknown", _RANK_UNTOLD) for name in untold]
        return ranks + of_hccl

    def save(self) -> LogReaderState:
        files = {
            str(path): LogFileState(file.tail.save(), file.scanner, file.lines, file.written_ns)
            for path, file in self._files.items()
        }
        return LogReaderState(files, list(self._sent.values()))

    def load(self, state: LogReaderState) -> None:
        self._sent = {(each.path, each.rank): each for each in state.sent}
        for name, saved in state.files.items():
            tail = LineTail(Path(name))
            tail.load(saved.tail)
            self._files[tail.path] = _LogFile(tail, saved.scanner, saved.lines, saved.written_ns)
