"""Tells when a file or folder has changed, by polling: network file systems send no notifications."""

import contextlib
import os
import time
from pathlib import Path
from typing import NamedTuple

# A change within one tick of a coarse file-system clock leaves a time stamp as it was.
CLOCK_TICK_S = 2.0

Version = tuple[int, int]


class Stamp(NamedTuple):
    """Differs once anything has happened to the file."""

    inode: int
    size: int
    changed_ns: int  # Unix time of the last write, rename or change of rights
    written_ns: int  # a copy may inherit this one

    @property
    def version(self) -> Version:
        """Differs once the content has changed, and stays when the file is moved."""
        return self.size, self.written_ns

    @property
    def age_s(self) -> float:
        """Since the last change. Negative if the file server's clock is ahead of ours."""
        return time.time() - self.changed_ns / 1e9


def stamp_of(path: str | Path) -> Stamp | None:
    """None if the file is gone or out of reach."""
    try:
        return as_stamp(os.stat(path))
    except OSError:
        return None


def as_stamp(status: os.stat_result) -> Stamp:
    return Stamp(status.st_ino, status.st_size, status.st_ctime_ns, status.st_mtime_ns)


class FolderEntries(NamedTuple):
    """By name, in no order. Pipes and devices are left out, since they would block a read."""

    files: dict[str, int]  # the inode of each
    folders: dict[str, bool]  # whether each is a link


def list_folder(path: str | Path) -> FolderEntries:
    """Raises OSError."""
    entries = FolderEntries({}, {})
    with os.scandir(path) as listed:
        for entry in listed:
            try:
                if entry.is_file():
                    entries.files[entry.name] = entry.inode()
                elif entry.is_dir():
                    entries.folders[entry.name] = entry.is_symlink()
            except OSError:
                continue  # a link that leads to itself
    return entries


class FolderLister:
    """Lists a folder only when it may have changed. Any other look costs one `stat`."""

    __slots__ = ("_only", "_path", "is_current", "stamp")

    def __init__(self, path: str | Path, only: frozenset[str] | None = None) -> None:
        """`only` names the files to look for, which needs no right to list the folder."""
        self._path, self._only = os.fspath(path), only
        self.stamp: Stamp | None = None  # of the folder, at the last listing
        self.is_current = False  # the last listing holds while the stamp does; clear it to list again

    def list_if_changed(self, *, final: bool = False) -> FolderEntries | None:
        """The entries may be the same as last time. With `final`, nobody is writing. Raises OSError."""
        try:
            status = os.stat(self._path)
        except OSError:
            self.is_current = False
            raise
        # Field by field: this is most of an idle sidecar's work, and making a stamp would add a third.
        last = self.stamp
        if self.is_current and last and last[:3] == (status.st_ino, status.st_size, status.st_ctime_ns):
            return None
        self.stamp, self.is_current = as_stamp(status), False
        entries = list_folder(self._path) if self._only is None else self._find(self._only)
        self.is_current = final or abs(self.stamp.age_s) > CLOCK_TICK_S
        return entries

    def _find(self, names: frozenset[str]) -> FolderEntries:
        entries = FolderEntries({}, {})
        for name in names:
            if os.path.isfile(path := os.path.join(self._path, name)):
                with contextlib.suppress(OSError):
                    entries.files[name] = os.lstat(path).st_ino
        return entries
