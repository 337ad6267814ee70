"""Keeps track of which files of a folder belong to an export, at the cost of a `stat` for each."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from stream_svc.formats.exports.recognise import HEAD_BYTES, ExportFormat
from stream_svc.sources.exports.files import journal_stamps, recognise
from stream_svc.sources.files.listing import FolderEntries, FolderLister, Stamp, stamp_of


@dataclass(frozen=True)
class ExportFile:
    path: Path
    format: ExportFormat
    stamps: list[Stamp]  # its own, and those of a database's journals
    seen_s: float  # monotonic time at which it was first seen in this version

    @property
    def quiet_s(self) -> float:
        """For how long it has not changed. A file server's clock may be ahead of ours."""
        return max(min(stamp.age_s for stamp in self.stamps), time.monotonic() - self.seen_s)


class ExportListing:
    def __init__(self, folder: Path, wanted: Callable[[str], bool]) -> None:
        self._folder, self._wanted, self._lister = folder, wanted, FolderLister(folder)
        self.has_subfolders = False
        self._watched: list[str] = []  # names of files that are of an export, or may yet turn out to be
        self._files: dict[str, ExportFile] = {}

    def files(self) -> list[ExportFile]:
        """Those that are recognised, as they are now."""
        try:
            entries = self._lister.list_if_changed()
        except OSError:
            entries, self._lister.is_current = FolderEntries({}, {}), False
        if entries is not None:
            self.has_subfolders, self._watched = (
                bool(entries.folders),
                sorted(filter(self._wanted, entries.files)),
            )
        before, self._files = self._files, {}
        self._watched = [name for name in self._watched if self._look_at(name, before.get(name))]
        return list(self._files.values())

    def _look_at(self, name: str, known: ExportFile | None) -> bool:
        """Returns whether to look again before the folder changes."""
        path = self._folder / name
        if (stamp := stamp_of(path)) is None:
            return False
        stamps = [stamp] if known and known.format.parse_text else [stamp, *journal_stamps(path).values()]
        if known and version_of(known.stamps) == version_of(stamps):
            self._files[name] = known
        elif found := recognise(path):
            self._files[name] = ExportFile(path, found, stamps, time.monotonic())
        # A database can be large before it has the tables that tell what it is.
        return name in self._files or stamp.size < HEAD_BYTES or path.suffix.lower() in (".db", ".sqlite")


def version_of(stamps: list[Stamp]) -> list[int]:
    return [number for stamp in stamps for number in stamp.version]
