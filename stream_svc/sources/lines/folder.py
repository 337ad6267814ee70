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
from stream_svc.model.state import State
from stream_svc.sources.files.listing import CLOCK_TICK_S
from stream_svc.sources.files.names import display_path
from stream_svc.sources.files.tail import LineTail
from stream_svc.sources.lines.file import LINES_NAME, TEXT_NAME, LineFile, recognise

# A day of msMonitor's rotation on a node. Each costs about a kilobyte of memory.
MAX_FILES = 200_000
# A file that was last written this long ago takes turns with the others like it, so many in a look.
COLD_NS = 60 * 10**9
COLD_FILES_A_LOOK = 64

# What file managers and browsers add to the name of a copy.
_COPY_MARK = re.compile(r"(( -)? ?(copy|副本)( ?\(?\d+\)?)?| ?\(\d+\))(?=\.)", re.IGNORECASE)


class LineFolder:
    def __init__(self, path: Path, only: Collection[str] | None, parsers: Sequence[LineParser]) -> None:
        self._path, self._only = path, only
        self._parsers = {parser.name: parser for parser in parsers}
        self.files: dict[str, LineFile] = {}
        self._listed_ns: int | None = None
        self._cold_turn = 0

    def look(self, stats: ReadStats, *, thorough: bool) -> None:
        """Find new files, and mark as busy those with unread lines."""
        self._list(stats)
        cold_before = time.time_ns() - COLD_NS
        cold: list[LineFile] = []
        for file in self.files.values():
            if 0 < file.written_ns < cold_before and not thorough:
                cold.append(file)
            else:
                self._check(file, stats)
        self._cold_turn = self._cold_turn if self._cold_turn < len(cold) else 0
        for file in cold[self._cold_turn : self._cold_turn + COLD_FILES_A_LOOK]:
            self._check(file, stats)
        self._cold_turn += COLD_FILES_A_LOOK

    def _check(self, file: LineFile, stats: ReadStats) -> None:
        if file.foreign:
            return
        try:
            status = file.tail.path.stat()
        except OSError:
            return
        file.size, file.written_ns = status.st_size, status.st_mtime_ns
        if file.parser is None and file.size != file.sniffed_size:
            file.sniffed_size = file.size
            if original := self._original_of(file):
                stats.inputs.append(
                    InputNote(file.source, "lines", "skipped", f"a copy of {display_path(original)}")
                )
                return
            format, undecided = recognise(file.tail.path, ReadStats())
            file.parser = self._parsers[format.name] if format else None
            file.foreign = not (format or undecided)
        if file.parser:
            file.look_for_news()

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
                stats.add(trouble)
                cause = (
                    "no line is an event line or an msMonitor record" if file.size else "the file is empty"
                )
                cause = trouble.notices[0].message if trouble.notices else cause
                stats.inputs.append(InputNote(file.source, "lines", "skipped", cause))

    def _list(self, stats: ReadStats) -> None:
        try:
            changed_ns = self._path.stat().st_ctime_ns
            if changed_ns == self._listed_ns:
                return
            with os.scandir(self._path) as entries:
                inodes = {entry.name: entry.inode() for entry in entries if _is_file(entry)}
        except FileNotFoundError:
            changed_ns, inodes = 0, {}
        except OSError as error:
            stats.reject(display_path(self._path), "unreadable", f"cannot be read: {error.strerror}")
            return
        self._listed_ns = changed_ns if abs(time.time() - changed_ns / 1e9) > CLOCK_TICK_S else None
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
            self.files[name] = LineFile(LineTail(self._path / name, is_whole=is_object), inodes[name])

    def _follow_moves(self, inodes: dict[str, int], stats: ReadStats) -> None:
        names = {inode: name for name, inode in inodes.items()}
        displaced = {name: file for name, file in self.files.items() if inodes.get(name) != file.inode}
        for name in displaced:
            del self.files[name]
        moved, stayed = [], []
        for name, file in displaced.items():
            file.drop_survey()
            file.written_ns = 0
            # A deleted file's inode is soon given to a new one.
            if (target := names.get(file.inode)) and file.tail.is_in(self._path / target):
                moved.append((file, file.source))
                file.tail.path = self._path / target
                self.files[target] = file
            else:
                stayed.append((name, file))
        for name, file in stayed:
            if not file.parser or name in self.files:
                continue
            if name in inodes:  # replaced: the tail tells whether by a longer copy
                file.inode, self.files[name] = inodes[name], file
            elif (packed := name + ".gz") in inodes and packed not in self.files:
                moved.append((file, file.source))
                file.tail.continue_in(self._path / packed)
                file.inode, self.files[packed] = inodes[packed], file
            else:
                file.parser.forget(file.source)
                if file.behind_bytes:
                    stats.reject(file.source, "file_lost", "was deleted before all of it was read")
        # In two passes, since one file may have taken the name of another.
        for file, source in moved:
            if file.parser:
                file.parser.rename(source, file.source + "\0")
        for file, _ in moved:
            if file.parser:
                file.parser.rename(file.source + "\0", file.source)

    def save(self) -> State:
        return {
            "files": [
                {"name": os.fsencode(name), "inode": file.inode, "format": file.parser.name}
                | file.tail.save()
                for name, file in self.files.items()
                if file.parser
            ]
        }

    def load(self, state: State) -> None:
        for saved in state["files"]:
            name = os.fsdecode(saved["name"])
            tail = LineTail(self._path / name, is_whole=is_object)
            tail.load(saved)
            self.files[name] = LineFile(tail, saved["inode"], self._parsers[saved["format"]])


def _is_file(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_file()
    except OSError:  # a link that leads to itself
        return False
