"""Reads the files of one run, as they are at this moment."""

from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from stream_svc.formats.exports.merge import MAIN, PartMerger, by_key, complete_keys, to_activity
from stream_svc.formats.exports.metadata import Metadata
from stream_svc.formats.exports.parts import SHORT_KEYS, Contents, ParseContext, Part
from stream_svc.formats.exports.profiler_db import is_finished
from stream_svc.formats.exports.recognise import OP_SUMMARY, PROFILER_DB, ExportFormat
from stream_svc.model.activity import Activity
from stream_svc.model.columns import UNKNOWN
from stream_svc.model.errors import InputError
from stream_svc.model.job import Group, RankInfo
from stream_svc.model.ranks import mapped_rank, rank_in_name
from stream_svc.model.read_stats import InputNote, Notice, ReadStats
from stream_svc.sources.exports import identity
from stream_svc.sources.exports.files import open_database, read_text_file
from stream_svc.sources.exports.listing import ExportFile
from stream_svc.sources.files.names import display_path
from stream_svc.sources.reader import ReadOptions

# Seconds without a change after which a watched export is read, by what is amiss with it.
SETTLE_S = 1.0  # nothing
SUSPECT_S = 10.0  # a file ends abruptly or the rank is unknown, as while it is being copied
PROMISED_S = 120.0  # the profiler has yet to write communication.json, which alone tells groups apart
RECORDING_S = float("inf")  # msMonitor is still recording

_ADVICE = {
    "unknown_rank": "an export states no rank, so it is compared with no other; keep "
    "profiler_info_<rank>.json in or above its folder, or pass --rank-map",
    "level_0": "profiler_level=ProfilerLevel.Level1 would add traffic on links and, with export_type=Db, "
    "the peer that each collective waited for",
    "no_groups": "the export does not list the members of its groups; record `parallel_group_info` and "
    "`distributed_args` with the profiler's add_metadata_json() to compare ranks by stage",
    "no_steps": "the export has no steps; call the profiler's step() in each iteration, for several steps",
    "no_database": "text exports have no algorithms, sizes or waits on single peers; export_type=Db has them",
    "summary_only": "op_summary has no algorithms, sizes or waits on single peers; msprof --type=db has them",
}


@dataclass
class ExportResult:
    activities: dict[str, Activity] = field(default_factory=dict)  # by slot
    groups: list[Group] = field(default_factory=list)
    stats: ReadStats = field(default_factory=ReadStats)
    patience_s: float = SETTLE_S

    def wait(self, seconds: float) -> None:
        self.patience_s = max(self.patience_s, seconds)


def read_run(
    files: list[ExportFile],
    identity_files: list[ExportFile],
    origin: str,
    options: ReadOptions,
    *,
    final: bool,
) -> ExportResult:
    """`files` come from the richest to the poorest."""
    result, merger = ExportResult(), PartMerger()
    context = ParseContext(origin, result.stats, task_details=options.task_details)
    metadata = identity.read_identity(identity_files, result.stats)
    for file in files:
        context.path = display_path(file.path)
        _read_file(file, merger, context, result, final=final)
    result.groups = list(by_key(merger.groups).values())
    for slot, part in merger.parts.items():
        if not part.peers_are_ranks:
            _identify(part, metadata if slot == MAIN else None, files, options)
            complete_keys(part)
        activity = to_activity(part, f"{origin} {slot}".rstrip(), context.strings.values)
        result.activities[slot] = activity
        if slot == MAIN:
            _advise(part, activity, metadata, files, result)
    if result.stats.rejected["bad_file"]:
        result.wait(SUSPECT_S)
    return result


def refused(files: list[ExportFile], cause: str) -> ExportResult:
    result = ExportResult()
    for file in files:
        identity.skip_file(result.stats, display_path(file.path), file.format.name, InputError(cause))
    return result


def _read_file(
    file: ExportFile, merger: PartMerger, context: ParseContext, result: ExportResult, *, final: bool
) -> None:
    found, stats = file.format, context.stats
    if merger.has_all(found.gives):
        richer = ", ".join(dict.fromkeys(merger.taken_from[table] for table in found.gives))
        stats.inputs.append(
            InputNote(context.path, found.name, "skipped", f"the same data came from {richer}")
        )
        return
    rejected_before = stats.rejected.total()
    try:
        taken = merger.add(
            _parse(file.path, found, context, result, final=final), display_path(file.path.name)
        )
    except InputError as error:
        identity.skip_file(stats, context.path, found.name, error)
        return
    rejected = stats.rejected.total() - rejected_before
    detail = (taken or "nothing to add") + (f"; rows rejected: {rejected}" if rejected else "")
    stats.inputs.append(
        InputNote(context.path, found.name, "skipped" if rejected and not taken else "read", detail)
    )


def _parse(
    path: Path, found: ExportFormat, context: ParseContext, result: ExportResult, *, final: bool
) -> Contents:
    if found.parse_text:
        data = read_text_file(path)
        if not data[-4:].rstrip(b"\0").endswith((b"\n", b"\r", b"}")):
            result.wait(SUSPECT_S)
        return found.parse_text(data, context)
    assert found.parse_database is not None
    with open_database(path) as database:
        if found is PROFILER_DB and not final and not is_finished(database):
            result.wait(RECORDING_S)
            raise InputError("it is still being recorded, and will be read when the recording stops")
        return found.parse_database(database, context)


def _identify(part: Part, metadata: Metadata | None, files: list[ExportFile], options: ReadOptions) -> None:
    """`metadata` is that of the process, and so of its main device only."""
    folder = files[0].path.parent
    info = RankInfo(node=options.node).updated(part.info)
    ranks = [info.rank, identity.rank_of_capture(folder, info.device) if info.rank is None else None]
    if metadata is not None:
        named = [rank_in_name(file.path.name) for file in files]
        ranks = [metadata.info.rank, *named, *ranks, identity.rank_in_path(folder)]
        info, part.groups = info.updated(metadata.info), part.groups + metadata.groups
    ranks.insert(0, mapped_rank(options.rank_map, folder, info.device, info.node, options.node))
    part.info = msgspec.structs.replace(info, rank=next((rank for rank in ranks if rank is not None), None))


def _advise(
    part: Part, activity: Activity, metadata: Metadata, files: list[ExportFile], result: ExportResult
) -> None:
    """Say which setting would show more, and whether more is to be expected."""
    calls = activity.collectives
    has_level_1 = bool(metadata.level or len(part.links) or len(part.rough_links))
    of_pytorch = files[0].format is not OP_SUMMARY
    steps = [*activity.step_totals["step"], *activity.step_marks["step"]]
    has_database = any(file.format is PROFILER_DB for file in files)
    applies = {
        "unknown_rank": activity.info.rank is None,
        "level_0": of_pytorch and len(calls) and not has_level_1 and (metadata.level == 0 or len(part.tasks)),
        "no_groups": of_pytorch and len(calls) and not any(group.whole for group in activity.groups),
        "no_steps": of_pytorch and all(step == UNKNOWN for step in steps),
        "no_database": of_pytorch and len(calls) and not has_database,
        "summary_only": not of_pytorch and len(calls),
    }
    folder = display_path(files[0].path.parent)
    result.stats.notices += [
        Notice(folder, reason, _ADVICE[reason], "warning" if reason == "unknown_rank" else "advice")
        for reason in _ADVICE
        if applies[reason]
    ]
    if applies["unknown_rank"]:
        result.wait(SUSPECT_S)
    if (calls["group"] < SHORT_KEYS).any() and metadata.level != 0:
        result.wait(PROMISED_S if metadata.level else SUSPECT_S)
