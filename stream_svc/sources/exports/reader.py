"""The Ascend profiler's exports: a rank's databases and text files, and the analysis of a whole cluster."""

import copy
import functools
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from stream_svc.formats.exports.merge import MergeProgress, drop_reported
from stream_svc.formats.exports.recognise import (
    CLUSTER_FORMATS,
    IDENTITY_FORMATS,
    RANK_FORMATS,
    SUMMARY_FORMATS,
    TIMELINE,
    ExportFormat,
)
from stream_svc.model.activity import Activity
from stream_svc.model.ranks import rank_in_name
from stream_svc.model.read_stats import InputNote
from stream_svc.model.state import Shape
from stream_svc.sources.exports import run as export_run
from stream_svc.sources.exports.files import journals_of, recognise
from stream_svc.sources.exports.identity import identity_files, profile_of, read_identity
from stream_svc.sources.exports.listing import ExportFile, ExportListing, version_of
from stream_svc.sources.files.names import LINES_NAME, display_path, is_temporary
from stream_svc.sources.files.unreadable import check_readable
from stream_svc.sources.read_ahead import Parse
from stream_svc.sources.read_profiles import ReadProfiles
from stream_svc.sources.reader import Claim, Folder, InputKind, ReadOptions, ReadResult
from stream_svc.sources.unread import BRING_ASCEND_EXPORT

_TIMELINE_SKIPPED = "the timeline is not read; the database or the CSV and JSON files beside it hold the same"
_SUMMARY_SKIPPED = "the same data came from the capture or the database that it was made from"


class ExportRunState(Shape, kw_only=True):
    """The files in a folder that hold one recording. Names are bytes, since they need not be UTF-8."""

    origin: str
    named_rank: int | None
    files: dict[str, bytes] = {}  # by format
    version: list[int] = []  # of the files when they were last read
    read_files: list[bytes] = []
    progress: dict[str, MergeProgress] = {}  # by slot
    rejected: dict[str, int] = {}


class ExportReaderState(Shape):
    runs: list[ExportRunState]


class ExportReader:
    """Reads each run in one folder once its files are whole, and again for what is new when they change."""

    def __init__(self, folder: Folder, formats: tuple[ExportFormat, ...], options: ReadOptions) -> None:
        self._folder, self._formats, self._options = folder, formats, options
        self._beside = ExportListing(folder.path, self._is_wanted)
        self._profile = profile_of(folder.path) if formats is SUMMARY_FORMATS else None
        self._above = ExportListing((self._profile or folder.path).parent, _may_be_identity)
        self._runs: list[ExportRunState] = []
        self._patience: dict[str, tuple[list[int], float]] = {}  # by origin: for which version, how long
        self._noted: set[tuple[Path, tuple[int, ...]]] = set()

    def poll(self, *, final: bool) -> ReadResult:
        result = ReadResult()
        beside = self._beside.files()
        runs = self._runs_in(beside)
        if self._formats is RANK_FORMATS:
            self._note_others(beside, result, has_data=bool(runs), final=final)
        has_read = False
        for run, files, identities in runs:
            if not self._is_due(run, files + identities, final=final):
                continue
            if has_read:
                result.behind_bytes += 1 + sum(file.stamps[0].size for file in files)
            else:
                self._read(run, files, identities, result, final=final)
                has_read = True
        result.finished = final and not result.behind_bytes
        return result

    def parses(self) -> Iterator[Parse[export_run.ExportResult]]:
        """A database with journals is read from a copy, which a worker that is killed would leave behind."""
        for run, files, identities in self._runs_in(self._beside.files()):
            if all(len(file.stamps) == 1 for file in files):
                yield self._parse(run, files, identities, final=True)

    def save(self) -> ExportReaderState:
        return ExportReaderState(copy.deepcopy(self._runs))

    def load(self, state: ExportReaderState) -> None:
        self._runs = state.runs

    def _runs_in(
        self, beside: list[ExportFile]
    ) -> list[tuple[ExportRunState, list[ExportFile], list[ExportFile]]]:
        """Each run that has files, with those and the ones that say whose they are."""
        data = {os.fsencode(file.path.name): file for file in beside if file.format in self._formats}
        self._assign(data)
        above = self._above.files() if data and self._formats is not CLUSTER_FORMATS else []
        many = self._holds_many_ranks()
        return [
            (
                run,
                [data[run.files[found.name]] for found in self._formats if found.name in run.files],
                identity_files(beside, above, run.named_rank if many else None),
            )
            for run in self._runs
            if run.files
        ]

    def _parse(
        self, run: ExportRunState, files: list[ExportFile], identities: list[ExportFile], *, final: bool
    ) -> Parse[export_run.ExportResult]:
        return Parse(
            (run.origin, *_version(files + identities)),
            sum(stamp.size for file in files for stamp in file.stamps),
            functools.partial(export_run.read_run, files, identities, run.origin, self._options, final=final),
            functools.partial(export_run.refused, files),
        )

    def _is_wanted(self, name: str) -> bool:
        """A file that the user named is read alone, but for the neighbours that say whose it is."""
        named = self._folder.named
        return not is_temporary(name) if named is None else name in named or _may_be_identity(name)

    def _holds_many_ranks(self) -> bool:
        return len({run.named_rank for run in self._runs} - {None}) > 1

    def _assign(self, data: dict[bytes, ExportFile]) -> None:
        """A file joins the first run that lacks its format and is of its rank, as far as names tell."""
        formats = {name: file.format.name for name, file in data.items()}
        for run in self._runs:
            run.files = {found: name for found, name in run.files.items() if formats.get(name) == found}
        assigned = {name for run in self._runs for name in run.files.values()}
        ranks = {name: rank_in_name(data[name].path.name) for name in data if name not in assigned}
        for name in sorted(ranks, key=lambda name: (ranks[name] is None, len(name), name)):
            rank, exact = ranks[name], self._holds_many_ranks()
            fitting = (
                run
                for run in self._runs
                if formats[name] not in run.files
                and (run.named_rank == rank or (not exact and None in (run.named_rank, rank)))
            )
            joined = next(fitting, None)
            if joined is None:
                joined = ExportRunState(origin=display_path(data[name].path), named_rank=rank)
                self._runs.append(joined)
            joined.files[formats[name]] = name
            joined.named_rank = joined.named_rank if rank is None else rank

    def _is_due(self, run: ExportRunState, files: list[ExportFile], *, final: bool) -> bool:
        version = _version(files)
        if version == run.version:
            return False
        judged, patience_s = self._patience.get(run.origin, ([], 0.0))
        return final or _quiet_s(files) >= (patience_s if judged == version else export_run.SETTLE_S)

    def _read(
        self,
        run: ExportRunState,
        files: list[ExportFile],
        identities: list[ExportFile],
        result: ReadResult,
        *,
        final: bool,
    ) -> None:
        version, quiet_s = _version(files + identities), _quiet_s(files + identities)
        read_profiles = self._options.shared(ReadProfiles)
        if self._profile and read_profiles.has(self._profile):
            run.version, path = version, display_path(files[0].path)
            result.stats.inputs.append(InputNote(path, files[0].format.name, "skipped", _SUMMARY_SKIPPED))
            return
        for file in () if final else files + identities:
            check_readable(file.path)
        export = self._options.read_ahead.result(self._parse(run, files, identities, final=final))
        if not final and quiet_s < export.patience_s:
            self._patience[run.origin] = version, export.patience_s
            if export.patience_s == export_run.RECORDING_S:
                result.stats.inputs += export.stats.inputs
            return
        if self._formats is RANK_FORMATS and any(len(each.tasks) for each in export.activities.values()):
            read_profiles.add(self._folder.path)
        names = sorted(run.files.values())
        for slot, activity in export.activities.items():
            progress = run.progress.setdefault(slot, MergeProgress())
            drop_reported(activity, progress, same_files=names == run.read_files)
            result.activities.append(activity)
            result.stats.records["row"] += _rows(activity)
        result.groups += export.groups
        rejected = export.stats.rejected
        export.stats.rejected = rejected - Counter(run.rejected)
        run.version, run.read_files, run.rejected = version, names, dict(rejected | Counter(run.rejected))
        result.stats.add(export.stats)

    def _note_others(
        self, beside: list[ExportFile], result: ReadResult, *, has_data: bool, final: bool
    ) -> None:
        """Files of no run: the timeline, and metadata with no data beside it and no folder below it."""
        has_subfolders = self._folder.whole and self._beside.has_subfolders
        for file in beside:
            is_alone = file.format in IDENTITY_FORMATS and not has_data and not has_subfolders
            key = file.path, file.stamps[0].version if is_alone else ()
            if key in self._noted or not (final or file.quiet_s >= export_run.SUSPECT_S):
                continue
            path = display_path(file.path)
            if file.format is TIMELINE:
                cause = _TIMELINE_SKIPPED if has_data else f"a timeline is not read; {BRING_ASCEND_EXPORT}"
                result.stats.inputs.append(InputNote(path, TIMELINE.name, "skipped", cause))
                self._noted.add(key)
            elif is_alone:
                metadata = read_identity([file], result.stats)
                result.groups += metadata.groups
                if metadata.info.rank is not None:
                    result.activities.append(Activity(info=metadata.info, origin=path, ended=True))
                self._noted.add(key)


def _may_be_identity(name: str) -> bool:
    name = name.lower()
    return name.endswith(".json") and ("info" in name or "meta" in name) and not is_temporary(name)


def _version(files: list[ExportFile]) -> list[int]:
    return version_of([stamp for file in files for stamp in file.stamps])


def _quiet_s(files: list[ExportFile]) -> float:
    return min(file.quiet_s for file in files)


def _rows(activity: Activity) -> int:
    return len(activity.tasks) + len(activity.collectives) + len(activity.step_totals)


def _claim(
    formats: tuple[ExportFormat, ...], companions: tuple[ExportFormat, ...], folder: Folder
) -> Iterator[Claim]:
    names = [name for name in folder.lasting_files if not LINES_NAME.search(name)]  # they come in thousands
    found = {name: recognise(folder.path / name) for name in names}
    own = [name for name in names if found[name] in (*formats, *companions)]
    if any(found[name] is not TIMELINE for name in own):  # by its name alone, it could be another tool's
        journals = [journal for name in own for journal in journals_of(name) if journal in folder.files]
        yield Claim(
            path=folder.path / min(folder.named) if folder.named else folder.path,
            open=functools.partial(ExportReader, folder, formats),
            parses=lambda options: ExportReader(folder, formats, options).parses(),
            covers=(*own, *journals),
        )


KIND = InputKind(
    name="export", priority=50, claim=functools.partial(_claim, RANK_FORMATS, (*IDENTITY_FORMATS, TIMELINE))
)
# Read after the ranks' own files, so that it gives only what they lack.
CLUSTER_KIND = InputKind(
    name="cluster export", priority=45, claim=functools.partial(_claim, CLUSTER_FORMATS, ())
)
# Read after raw captures, which hold more.
SUMMARY_KIND = InputKind(
    name="operator summary", priority=35, claim=functools.partial(_claim, SUMMARY_FORMATS, ())
)
