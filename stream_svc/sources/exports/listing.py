"""Keeps track of which files of a folder belong to an export, at the cost of a `stat` for each."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from stream_svc.formats.exports.recognise import HEAD_BYTES, Format
from stream_svc.sources.exports.files import Stamp, is_temporary, recognise, stamp_of

# A change within one tick of a coarse file-system clock leaves a folder's time stamp as it was.
_CLOCK_TICK_S = 2.0


@dataclass(frozen=True)
class File:
    path: Path
    format: Format | None
    stamp: Stamp
    seen_s: float  # monotonic time at which it was first seen with this stamp

    @property
    def quiet_s(self) -> float:
        """For how long it has not changed. A file server's clock may be ahead of ours."""
        return max(time.time() - self.stamp.changed_s, time.monotonic() - self.seen_s)


class Listing:
    def __init__(self, folder: Path, wanted: Callable[[str], bool]) -> None:
        self._folder, self._wanted = folder, wanted
        self.has_subfolders = False
        self._stamp: Stamp | None = None
        self._files: dict[str, File] = {}

    def files(self) -> list[File]:
        """Those that are recognised, as they are now."""
        stamp = stamp_of(self._folder)
        if stamp != self._stamp or (stamp and abs(time.time() - stamp.changed_s) < _CLOCK_TICK_S):
            self._stamp = stamp
            names = self._names()
            self._files = {name: self._files[name] for name in names if name in self._files}
        else:
            names = [name for name, file in self._files.items() if file.format or _may_become_one(file)]
        for name in names:
            self._look_at(name)
        return [file for _, file in sorted(self._files.items()) if file.format]

    def _names(self) -> list[str]:
        try:
            with os.scandir(self._folder) as listed:
                entries = list(listed)
            self.has_subfolders = any(entry.is_dir() for entry in entries)
            return [entry.name for entry in entries if self._wanted(entry.name) and entry.is_file()]
        except OSError:
            return []

    def _look_at(self, name: str) -> None:
        known, path = self._files.get(name), self._folder / name
        is_text = known is not None and known.format is not None and known.format.parse_database is None
        stamp = stamp_of(path, with_journals=not is_text)
        if stamp is None:
            self._files.pop(name, None)
        elif known is None or known.stamp.version != stamp.version:
            self._files[name] = File(path, recognise(path), stamp, time.monotonic())


def whole_folder(folder: Path) -> Listing:
    return Listing(folder, lambda name: not is_temporary(name))


def _may_become_one(file: File) -> bool:
    # A database can be large before it has the tables that tell what it is.
    return file.stamp.version[0] < HEAD_BYTES or file.path.suffix.lower() in (".db", ".sqlite")
