"""Keeps listings of the folders under the sources, and offers each to the kinds of input when it changes."""

import logging
import math
import os
import stat
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from stream_svc.model.read_stats import InputNote, Notice, ReadStats
from stream_svc.sources.files.content import cause_of
from stream_svc.sources.files.listing import FolderEntries, FolderLister, Stamp, stamp_of
from stream_svc.sources.files.names import display_path
from stream_svc.sources.files.unreadable import INPUT_NAME, read_error
from stream_svc.sources.poll_schedule import PollSchedule
from stream_svc.sources.reader import Claim, Folder, InputKind
from stream_svc.sources.unread import REPACKED_SUFFIXES, why_unclaimed

log = logging.getLogger(__name__)

# `stat` calls in one turn: the shallowest folders always, the next within a few turns, the rest slowly.
TIERS = ((64, 64), (1024, 160), (None, 64))
# An unclaimed file that has not been written to for this long is not expected to grow into an input.
GROWING_S = 3600.0
# Past this size, a growing file that no kind wants is most likely a log: offer it only now and then.
SMALL_FILE_BYTES = 64 << 10
LARGE_FILE_OFFER_S = 3.0
# A folder that one input keeps filling is listed only this often, since its reader lists it too.
FILLED_FOLDER_S = 30.0
# Bounds memory when a source is, by mistake, the root of a file system.
MAX_FOLDERS = 200_000
# Unrecognised files that are named in the report; a checkpoint folder can hold thousands.
MAX_SKIPPED_NOTES = 20


@dataclass(eq=False, slots=True)
class _WatchedFolder:
    path: str
    parent: "_WatchedFolder | None" = None
    real: str = ""  # the path without links
    depth: int = 0
    only: frozenset[str] | None = None  # the files that the user named, there yet or not
    covered: bool = False  # it lies inside an input
    lister: FolderLister = field(init=False)
    listing: Folder | None = None
    offered_s: float = 0.0
    rests_until_s: float = -math.inf
    folders: dict[str, "_WatchedFolder"] = field(default_factory=dict)
    growing: dict[str, "_GrowingFile"] = field(default_factory=dict)
    claims: dict[tuple[str, Path], tuple[str, ...]] = field(default_factory=dict)  # the names each covers
    noticed: set[str] = field(default_factory=set)  # the paths and reasons that were reported
    dropped: bool = False

    def __post_init__(self) -> None:
        self.lister = FolderLister(self.path, self.only)

    @property
    def claimed_names(self) -> set[str]:
        return {name for covers in self.claims.values() for name in covers}


@dataclass(eq=False, slots=True)
class _GrowingFile:
    """No kind has claimed it, but one may once more is written. That would not change its folder's stamp."""

    path: str
    parent: _WatchedFolder
    stamp: Stamp
    is_unreadable: bool = False


@dataclass
class WalkResult:
    found: list[tuple[InputKind, Claim]] = field(default_factory=list)
    vanished: list[tuple[str, Path]] = field(default_factory=list)  # kind and path
    stats: ReadStats = field(default_factory=ReadStats)


class Walker:
    def __init__(self, sources: Iterable[Path], kinds: Sequence[InputKind], *, live: bool) -> None:
        self._awaited = list(dict.fromkeys(os.path.abspath(source) for source in sources))
        self._source_names: defaultdict[str, set[str]] = defaultdict(set)  # by parent; no folders
        for folder, name in (os.path.split(each) for each in self._awaited if not os.path.isdir(each)):
            self._source_names[folder].add(name)
        self._kinds = sorted(kinds, key=lambda kind: -kind.priority)
        self._live = live
        self._schedule: PollSchedule[_WatchedFolder | _GrowingFile] = PollSchedule(TIERS, _priority)
        self._by_real_path: dict[str, _WatchedFolder] = {}
        self._named_in: dict[str, _WatchedFolder] = {}
        self._new: deque[_WatchedFolder] = deque()
        self._new_links: deque[_WatchedFolder] = deque()
        self.away: dict[str, Notice] = {}  # sources that were there, and are now missing or empty
        self._sources_noticed: set[str] = set()
        self._seen_roots: set[str] = set()
        self._skipped_notes = 0
        self._walked = False
        self._changes = WalkResult()

    def walk(self, now_s: float) -> WalkResult:
        """Everything the first time; later, what has changed among the folders whose turn it is."""
        self._awaited = [source for source in self._awaited if not self._add_source(source)]
        for watched in self._schedule.turn(now_s):
            if isinstance(watched, _GrowingFile):
                self._check_file(watched, now_s)
            else:
                self._check_folder(watched, now_s)
        # Links come last, so that a folder is known by its own name where it has one under the sources.
        while self._new or self._new_links:
            self._enter((self._new or self._new_links).popleft(), now_s)
        self._walked = True
        changes, self._changes = self._changes, WalkResult()
        return changes

    def _add_source(self, source: str) -> bool:
        try:
            mode = os.stat(source).st_mode
        except OSError as error:
            self._notice_source(source, f"{error.strerror}{'; waiting for it' if self._live else ''}")
            return False
        if stat.S_ISDIR(mode):
            self._new.append(_WatchedFolder(source, real=os.path.realpath(source)))
        elif stat.S_ISREG(mode):
            folder, name = os.path.split(source)
            if folder not in self._named_in:
                only = frozenset({name, *self._source_names[folder]})
                self._named_in[folder] = _WatchedFolder(folder, only=only)
                self._new_links.append(self._named_in[folder])
            self._named_in[folder].lister.is_current = False
        else:
            self._notice_source(source, "neither a regular file nor a folder; save it to a file first")
            return False
        return True

    def _notice_source(self, source: str, message: str) -> None:
        if source not in self._sources_noticed and not {source, os.path.dirname(source)} & self._seen_roots:
            self._sources_noticed.add(source)
            notice = Notice(
                display_path(source), "missing_source", message, "advice" if self._live else "warning"
            )
            self._changes.stats.notices.append(notice)

    def _enter(self, folder: _WatchedFolder, now_s: float) -> None:
        if folder.dropped or folder.real in self._by_real_path:
            return
        if len(self._by_real_path) >= MAX_FOLDERS:
            root = next(iter(self._by_real_path.values()))
            self._reject(root, "too_many_folders", f"only {MAX_FOLDERS} folders are searched; name fewer")
            return
        if folder.only is None:
            self._by_real_path[folder.real] = folder
        self._schedule.add(folder)
        self._check_folder(folder, now_s)

    def _check_folder(self, folder: _WatchedFolder, now_s: float) -> None:
        if folder.dropped or now_s < folder.rests_until_s:
            return
        was_current = folder.lister.is_current
        try:
            entries = folder.lister.list_if_changed()
        except (FileNotFoundError, NotADirectoryError):
            self._lose(folder)
        except OSError as error:
            if os.path.basename(folder.path) != "lost+found":  # a file system's own, for root alone
                self._changes.stats.reject(display_path(folder.path), "unreadable", cause_of(error))
        else:
            if entries is not None:
                if was_current:
                    self._schedule.warm(folder, now_s)
                self._update(folder, entries, now_s)

    def _check_file(self, file: _GrowingFile, now_s: float) -> None:
        # A new group or a mended disk leaves the stamp as it was.
        has_opened = file.is_unreadable and not read_error(file.path)
        if (stamp := stamp_of(file.path)) == file.stamp and not has_opened:
            return
        folder, name = file.parent, os.path.basename(file.path)
        if folder.dropped or folder.growing.get(name) is not file:
            return  # claimed or dropped earlier in this turn
        if stamp is None:
            self._schedule.discard(folder.growing.pop(name))
            _list_again(folder)
            return
        self._schedule.warm(file, now_s)
        if file.stamp.size < SMALL_FILE_BYTES or now_s - folder.offered_s >= LARGE_FILE_OFFER_S:
            self._offer(folder, now_s)
            file.stamp = stamp

    def _update(self, folder: _WatchedFolder, entries: FolderEntries, now_s: float) -> None:
        files, folders = sorted(entries.files), dict(sorted(entries.folders.items()))
        listing = Folder(Path(folder.path), tuple(files), tuple(folders), folder.only)
        if listing == folder.listing:
            return
        if folder.parent is None:
            self._note_presence(folder, bool(files or folders))
        folder.listing = listing
        if self._walked:
            self._schedule.warm(folder, now_s)
        self._release(folder, present={*files, *folders})
        for name in folder.folders.keys() - folders.keys():
            self._drop(folder.folders.pop(name))
        for name, is_link in folders.items():
            if name not in folder.folders:
                self._add_folder(folder, name, is_link)
        self._offer(folder, now_s)

    def _note_presence(self, root: _WatchedFolder, has_entries: bool) -> None:
        if has_entries:
            self._seen_roots.add(root.path)
            self.away.pop(root.path, None)
        elif root.path in self._seen_roots:
            message = "its files have gone; if they return, as a mount does, reading goes on where it was"
            self.away[root.path] = Notice(display_path(root.path), "source_away", message)

    def _add_folder(self, parent: _WatchedFolder, name: str, is_link: bool) -> None:
        path = os.path.join(parent.path, name)
        real = os.path.realpath(path) if is_link else os.path.join(parent.real, name)
        child = parent.folders[name] = _WatchedFolder(path, parent, real, parent.depth + 1)
        if is_link and Path(parent.real).is_relative_to(real):
            message = "a link to a folder above it; not followed"
            self._changes.stats.notices.append(Notice(display_path(path), "symlink_loop", message, "advice"))
        else:
            (self._new_links if is_link else self._new).append(child)

    def _offer(self, folder: _WatchedFolder, now_s: float) -> None:
        listing = folder.listing
        assert listing is not None
        folder.offered_s = now_s
        # Stamped before the kinds look, so that a write between the two is seen in the next turn.
        stamps = self._stamp_unclaimed(folder, listing) if self._live else {}
        for kind in self._kinds_for(folder):
            taken = {name for (by, _), covers in folder.claims.items() if by != kind.name for name in covers}
            free = tuple(name for name in listing.files if name not in taken)
            for claim in self._claims(kind, replace(listing, files=free), folder):
                known = folder.claims.get((kind.name, claim.path))
                if known is None:
                    self._changes.found.append((kind, claim))
                folder.claims[kind.name, claim.path] = tuple({*claim.covers, *(known or ())})
                if claim.fills_folder and folder.covered:
                    folder.rests_until_s = now_s + FILLED_FOLDER_S
        covered = folder.claimed_names
        for name, child in folder.folders.items():
            child.covered = folder.covered or name in covered
        self._watch_growth(folder, {name: stamps[name] for name in stamps.keys() - covered}, now_s)
        unclaimed = (name for name in listing.files if name not in covered)
        if not self._live:
            for name in filter(INPUT_NAME.search, set(listing.files) - covered):
                self._is_unreadable(folder, name)
        if not listing.whole or not (self._live or folder.covered or folder.claims):
            self._note_skipped(folder, unclaimed)
        elif not self._live:
            self._note_skipped(folder, (name for name in unclaimed if name.endswith(REPACKED_SUFFIXES)))

    def _kinds_for(self, folder: _WatchedFolder) -> list[InputKind]:
        """The kind whose input the folder is part of goes first, so that no other opens its every file."""
        name, claims = os.path.basename(folder.path), folder.parent.claims if folder.parent else {}
        owners = {kind for (kind, _), covers in claims.items() if name in covers}
        return sorted(self._kinds, key=lambda kind: kind.name not in owners)

    def _claims(self, kind: InputKind, listing: Folder, folder: _WatchedFolder) -> Iterator[Claim]:
        try:
            yield from kind.claim(listing)
        except Exception as error:  # one folder must not stop the others
            log.debug("%s: looking for %s", folder.path, kind.name, exc_info=True)
            self._reject(folder, "unreadable", f"cannot be searched for {kind.name}: {error}")

    def _stamp_unclaimed(self, folder: _WatchedFolder, listing: Folder) -> dict[str, Stamp]:
        stamps = {}
        for name in set(listing.files) - folder.claimed_names:
            stamp = stamp_of(path := os.path.join(folder.path, name))
            may_grow = stamp and (not listing.whole or stamp.size == 0 or stamp.age_s < GROWING_S)
            if stamp and (may_grow or not os.access(path, os.R_OK, effective_ids=True)):
                stamps[name] = stamp
        return stamps

    def _watch_growth(self, folder: _WatchedFolder, stamps: dict[str, Stamp], now_s: float) -> None:
        for name in folder.growing.keys() - stamps.keys():
            self._schedule.discard(folder.growing.pop(name))
        for name, stamp in stamps.items():
            if is_new := name not in folder.growing:
                folder.growing[name] = _GrowingFile(os.path.join(folder.path, name), folder, stamp)
                self._schedule.add(folder.growing[name])
            file = folder.growing[name]
            if self._walked and (is_new or file.stamp != stamp):
                self._schedule.warm(file, now_s)
            if is_new or file.stamp != stamp or file.is_unreadable:
                file.is_unreadable = self._is_unreadable(folder, name)
            file.stamp = stamp

    def _is_unreadable(self, folder: _WatchedFolder, name: str) -> bool:
        """It is reported only where it looks like an input, since a checkpoint may well be private."""
        error = read_error(path := os.path.join(folder.path, name))
        if error and (folder.only is not None or INPUT_NAME.search(name)):
            self._changes.stats.reject(display_path(path), "unreadable", cause_of(error))
        return error is not None

    def _note_skipped(self, folder: _WatchedFolder, names: Iterable[str]) -> None:
        stats = self._changes.stats
        for name in names:
            path = os.path.join(folder.path, name)
            if path in folder.noticed or (folder.only is None and self._skipped_notes >= MAX_SKIPPED_NOTES):
                continue
            folder.noticed.add(path)
            self._skipped_notes += 1
            cause = why_unclaimed(path)
            if not self._live:
                stats.inputs.append(InputNote(display_path(path), "unknown", "skipped", cause))
            if folder.only is not None:
                stats.notices.append(Notice(display_path(path), "unrecognised", cause))

    def _release(self, folder: _WatchedFolder, present: set[str]) -> None:
        for (kind, path), covers in list(folder.claims.items()):
            folder.claims[kind, path] = tuple(present.intersection(covers))
            # Several folders may claim one input, which lasts as long as its own path does.
            went_with_folder = folder.dropped and path.is_relative_to(folder.path)
            if not folder.claims[kind, path] and (went_with_folder or not os.path.lexists(path)):
                del folder.claims[kind, path]
                self._changes.vanished.append((kind, path))

    def _lose(self, folder: _WatchedFolder) -> None:
        self._drop(folder)
        if folder.parent is not None:
            folder.parent.folders.pop(os.path.basename(folder.path), None)
            _list_again(folder.parent)
            return
        self._note_presence(folder, has_entries=False)
        if folder.only is None:
            self._awaited.append(folder.path)
        else:
            del self._named_in[folder.path]
            named = (os.path.join(folder.path, name) for name in folder.only)
            self._awaited = list(dict.fromkeys((*self._awaited, *named)))

    def _drop(self, top: _WatchedFolder) -> None:
        stack = [top]
        while stack:
            folder = stack.pop()
            folder.dropped = True
            self._schedule.discard(folder)
            for file in folder.growing.values():
                self._schedule.discard(file)
            self._release(folder, present=set())
            if self._by_real_path.get(folder.real) is folder:
                del self._by_real_path[folder.real]
            stack += folder.folders.values()

    def _reject(self, folder: _WatchedFolder, reason: str, message: str) -> None:
        if reason not in folder.noticed:
            folder.noticed.add(reason)
            self._changes.stats.reject(display_path(folder.path), reason, display_path(message))


def _list_again(folder: _WatchedFolder) -> None:
    """What has gone may be back by the next listing, which must not then be taken for unchanged."""
    folder.lister.is_current, folder.listing = False, None


def _priority(watched: _WatchedFolder | _GrowingFile) -> tuple[bool, bool, int]:
    """Lowest first. New inputs seldom appear inside others, and a file with content has had its chance."""
    if isinstance(watched, _GrowingFile):
        return watched.parent.covered, watched.stamp.size > 0, watched.parent.depth
    return watched.covered, False, watched.depth
