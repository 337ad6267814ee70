"""Which rank an export is of. Its data files seldom say."""

import contextlib
from pathlib import Path

from stream_svc.formats.exports.metadata import (
    MAX_METADATA_BYTES,
    Metadata,
    parse_metadata,
    parse_profiler_info,
)
from stream_svc.formats.exports.recognise import IDENTITY_FORMATS, METADATA
from stream_svc.formats.text import load_json
from stream_svc.formats.values import fields, rank_number
from stream_svc.model.errors import InputError
from stream_svc.model.ranks import rank_in_name
from stream_svc.model.read_stats import InputNote, ReadStats
from stream_svc.sources.exports.files import read_text_file
from stream_svc.sources.exports.listing import ExportFile
from stream_svc.sources.files.names import display_path


def identity_files(
    beside: list[ExportFile], above: list[ExportFile], only_rank: int | None
) -> list[ExportFile]:
    """At most one of each format. `only_rank` is set where several ranks' files share a folder."""
    chosen = []
    for wanted in IDENTITY_FORMATS:
        for files in (beside, above):
            fitting = [file for file in files if file.format is wanted]
            if only_rank is not None:
                fitting = [file for file in fitting if rank_in_name(file.path.name) == only_rank]
            if len(fitting) == 1:
                chosen += fitting
            if fitting:
                break
    return chosen


def read_identity(files: list[ExportFile], stats: ReadStats) -> Metadata:
    """Later files win."""
    merged = Metadata()
    for file in files:
        path = display_path(file.path)
        try:
            data = read_text_file(file.path, MAX_METADATA_BYTES)
            found = (
                parse_metadata(data) if file.format is METADATA else parse_profiler_info(data, file.path.name)
            )
        except InputError as error:
            skip_file(stats, path, file.format.name, error)
            continue
        level = merged.level if found.level is None else found.level
        merged = Metadata(
            info=merged.info.updated(found.info), groups=merged.groups + found.groups, level=level
        )
        facts = {"rank": found.info.rank, "level": found.level, "groups": len(found.groups) or None}
        detail = ", ".join(f"{name}: {value}" for name, value in facts.items() if value is not None)
        stats.inputs.append(InputNote(path, file.format.name, detail=detail or "no rank and no groups"))
    return merged


def skip_file(stats: ReadStats, path: str, kind: str, error: InputError) -> None:
    stats.reject(path, "bad_file", str(error))
    stats.inputs.append(InputNote(path, kind, "skipped", str(error)))


def profile_of(folder: Path) -> Path | None:
    """The `PROF_*` folder, if this is where msprof puts its CSV files, today or in older releases."""
    if folder.name == "summary" and folder.parent.name.startswith("device_"):
        return folder.parent.parent
    return folder.parent if folder.name == "mindstudio_profiler_output" else None


def rank_of_capture(folder: Path, device: int | None) -> int | None:
    """From the raw capture that `msprof` leaves beside its exports."""
    with contextlib.suppress(InputError):
        path = (profile_of(folder) or folder) / f"device_{device}" / f"info.json.{device}"
        data = read_text_file(path, MAX_METADATA_BYTES)
        return rank_number(fields(load_json(data)).get("rank_id"))
    return None


def rank_in_path(folder: Path) -> int | None:
    ranks = (rank_in_name(name) for name in (folder.name, (profile_of(folder) or folder).parent.name))
    return next((rank for rank in ranks if rank is not None), None)
