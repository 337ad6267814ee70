"""Keeps track of the files of lines in one folder, through rotation, renaming and packing."""

import filecmp
import os
import re
import time
from collections.abc import Collection, Sequence
from pathlib import Path

from stream_svc.formats.lines.json_lines import is_object
from stream_svc.formats.lines.parser import LineParser
from stream_svc.model.read_stats import InputNote, ReadStats
from stream_svc.model.state import Shape
from stream_svc.sources.files.content import cause_of
from stream_svc.sources.files.listing import FolderLister, stamp_of
from stream_svc.sources.files.names import LINES_NAME, TEXT_NAME, display_path
from stream_svc.sources.files.rotation import follow_rotation
from stream_svc.sources.files.tail import LineTail, TailState
from stream_svc.sources.files.unreadable import read_error
from stream_svc.sources.lines.file import LineFile, recognise

# A day of msMonitor's rotation on a node. Each costs about a kilobyte of memory.
MAX_FILES = 200_000
# Files that were last written this long ago are checked in turns, only so many in each look.
COLD_NS = 60 * 10**9
COLD_FILES_A_LOOK = 64
# A file that has gone keeps its place this long, and for as long as all have gone, as with their mount.
MISSING_S = 60.0

# What file managers and browsers add to the name of a copy.
_COPY_MARK = re.compile(r"(( -)? ?(copy|副本)( ?\(?\d+\)?)?| ?\(\d+\))(?=\.)", re.IGNORECASE)


class LineFileState(Shape):
    name: bytes  # since it need not be UTF-8
    format: str
    tail: TailState


class LineFolder:
    def __init__(self, path: Path, only: Collection[str] | None, parsers: Sequence[LineParser]) -> None:
        self._path, self._only = path, only
        self._parsers = {parser.name: parser for parser in parsers}
        self.files: dict[str, LineFile] = {}
        self._lister = FolderLister(path)
        self._cold_turn = 0
        self._missing_since_s: dict[str, float] = {}

    def look(self, stats: ReadStats, *, thorough: bool) -> None:
        """Find new files, and mark as busy those with unread lines."""
        self._list(stats)
        self._forget_missing(stats, at_once=thorough)
        cold_before = time.time_ns() - COLD_NS
        cold: list[LineFile] = []
        for file in self.files.values():
            if 0 < file.written_ns < cold_before and not thorough:
                cold.append(file)
            else:
                self._check(file, stats, final=thorough)
        self._cold_turn = self._cold_turn if self._cold_turn < len(cold) else 0
        for file in cold[self._cold_turn : self._cold_turn + COLD_FILES_A_LOOK]:
            self._check(file, stats)
        self._cold_turn += COLD_FILES_A_LOOK

    def _check(self, file: LineFile, stats: ReadStats, *, final: bool = False) -> None:
        if file.is_foreign or not (stamp := stamp_of(file.tail.path)):
            return
        file.size, file.written_ns = stamp.size, stamp.written_ns
        if file.parser is None and file.size != file.recognised_size:
            if final or not (error := read_error(file.tail.path)):
                self._recognise(file, stats)
            elif self._only or LINES_NAME.search(file.tail.path.name):
                stats.reject(file.source, "unreadable", cause_of(error))
        if file.parser:
            file.notice_growth(stamp)

    def _recognise(self, file: LineFile, stats: ReadStats) -> None:
        file.recognised_size = file.size
        if original := self._original_of(file):
            stats.inputs.append(_skipped(file, f"a copy of {display_path(original)}"))
            return
        trouble = ReadStats()
        format, undecided = recognise(file.tail.path, trouble)
        file.parser = self._parsers[format.name] if format else None
        file.is_foreign = not (format or undecided)
        if file.is_foreign and LINES_NAME.search(file.tail.path.name):
            stats.add(trouble)

    def _original_of(self, file: LineFile) -> str | None:
        path = file.tail.path
        name = _COPY_MARK.sub("", path.name)
        try:
            is_copy = (
                name != path.name and name in self.files and filecmp.cmp(path, path.with_name(name), False)
            )
        except OSError:
            return None
        return name if is_copy else None

    def explain_unread(self, stats: ReadStats) -> None:
        """Say why each file that is named like one of lines gave nothing."""
        for name, file in self.files.items():
            if file.parser is None and LINES_NAME.search(name) and not self._original_of(file):
                trouble = ReadStats()
                recognise(file.tail.path, trouble)
                if not file.is_foreign:  # else it was reported when that was found
                    stats.add(trouble)
                cause = (
                    "no line is an event line or an msMonitor record" if file.size else "the file is empty"
                )
                cause = trouble.notices[0].message if trouble.notices else cause
                stats.inputs.append(_skipped(file, cause))

    def _list(self, stats: ReadStats) -> None:
        try:
            if (entries := self._lister.list_if_changed()) is None:
                return
            inodes = entries.files
        except FileNotFoundError:
            inodes = {}
        except OSError as error:
            stats.reject(display_path(self._path), "unreadable", cause_of(error))
            return
        self._follow_moves(inodes, stats)
        for name in sorted(inodes.keys() - self.files.keys()):
            wanted = TEXT_NAME.search(name) if self._only is None else name in self._only
            if not wanted or (name.endswith(".gz") and name.removesuffix(".gz") in self.files):
                continue  # a packed copy is read only once the original is gone
            if len(self.files) >= MAX_FILES:
                stats.reject(
                    display_path(self._path), "too_many_files", f"only {MAX_FILES} files of lines are read"
                )
                return
            self.files[name] = LineFile(LineTail(self._path / name, inodes[name], is_whole=is_object))

    def _follow_moves(self, inodes: dict[str, int], stats: ReadStats) -> None:
        moves = follow_rotation({name: file.tail for name, file in self.files.items()}, inodes)
        displaced = {name: self.files.pop(name) for name in moves}
        for name in self._missing_since_s.keys() - moves.keys():
            del self._missing_since_s[name]
        renames = []
        for name, file in displaced.items():
            if file.parser is None:
                continue  # whatever is there now is recognised anew
            source, target = display_path(self._path / name), moves[name]
            file.drop_scan()
            if target is None and name not in inodes:
                self.files[name] = file
                self._missing_since_s.setdefault(name, time.monotonic())
                continue
            was_missing = self._missing_since_s.pop(name, None) is not None
            is_another = was_missing and target == name and not _holds(file)
            if target is None or is_another:
                file.parser.forget(source)
                continue
            file.written_ns, self.files[target] = 0, file
            if target != name:
                renames.append((file.parser, source, file.source))
        # By way of a name that no file has, since one file may have taken the name of another.
        for parser, old, new in renames:
            parser.rename(old, new + "\0")
        for parser, _, new in renames:
            parser.rename(new + "\0", new)

    def _forget_missing(self, stats: ReadStats, *, at_once: bool) -> None:
        missing, before_s = self._missing_since_s, time.monotonic() - MISSING_S
        overdue = [name for name, since_s in missing.items() if at_once or since_s <= before_s]
        if overdue and (at_once or sum(bool(file.parser) for file in self.files.values()) > len(missing)):
            for name in overdue:
                del missing[name]
                file = self.files.pop(name)
                assert file.parser
                file.parser.forget(file.source)
                if file.behind_bytes:
                    stats.reject(file.source, "file_lost", "was deleted before all of it was read")

    def save(self) -> list[LineFileState]:
        return [
            LineFileState(os.fsencode(name), file.parser.name, file.tail.save())
            for name, file in self.files.items()
            if file.parser
        ]

    def load(self, state: list[LineFileState]) -> None:
        for saved in state:
            name = os.fsdecode(saved.name)
            tail = LineTail(self._path / name, is_whole=is_object)
            tail.load(saved.tail)
            self.files[name] = LineFile(tail, self._parsers[saved.format])


def _holds(file: LineFile) -> bool:
    """Whether what was read is still there, for all that can be seen."""
    return file.tail.is_in(file.tail.path) or read_error(file.tail.path) is not None


def _skipped(file: LineFile, cause: str) -> InputNote:
    return InputNote(file.source, "lines", "skipped", cause)
