"""Checks of a source: that it holds inputs, and that they are readable, fresh and detailed enough."""

import contextlib
import grp
import itertools
import os
import stat
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import timedelta
from pathlib import Path

from stream_svc.formats.capture.control import MAX_CONTROL_BYTES, parse_detailed
from stream_svc.model.errors import InputError
from stream_svc.model.read_stats import Notice, ReadStats
from stream_svc.service.doctor.local import Check
from stream_svc.sources.capture import reader as capture
from stream_svc.sources.kinds import KINDS
from stream_svc.sources.lines import reader as lines
from stream_svc.sources.reader import Claim, InputKind, ReadOptions
from stream_svc.sources.walker import Walker

# Device data comes in bursts that can be a minute or more apart.
FRESH_S = 300.0
# Files and folders that are looked at under a source, and under each of its inputs.
MAX_ENTRIES = 100_000
# Only the newest inputs are read, and only their start, so that a large source is checked in seconds.
MAX_SAMPLED = 16
MAX_POLLS = 8

# A file that is being written ends inside a record, and a capture that ages lacks its first slices.
_NORMAL_WHILE_WRITING = ("cut_record", "cut_file", "incomplete_check", "missing_slice")
_POINT_AT_DATA = (
    "Name the folder that the profiler or `stream-svc exec --out` writes to, as this process sees it. "
    "If the job has yet to start, a service will wait for it."
)


def check_source(source: Path, options: ReadOptions) -> Iterator[Check]:
    try:
        source.stat()
    except PermissionError:
        yield _denied([next(path for path in source.absolute().parents if os.path.exists(path))])
        return
    except OSError as error:
        yield Check("failed", "source", f"{source}: {error.strerror}", _POINT_AT_DATA)
        return
    denied = [path for path in itertools.islice(_entries(source), MAX_ENTRIES) if _is_denied(path)]
    search = Walker([source], KINDS, live=False).walk(0.0)
    found = list({(kind.name, claim.path): (kind, claim) for kind, claim in search.found}.values())
    if denied:
        yield _denied(denied)
    if not found:
        if not denied:
            yield Check("failed", "source", f"{source}: {_why_empty(search.stats)}", _POINT_AT_DATA)
        return
    kinds = ", ".join(f"{count} {name}" for name, count in Counter(kind.name for kind, _ in found).items())
    yield Check("ok", "source", f"{source}: found {kinds}")
    written_s = {claim.path: _last_write_s(kind, claim) for kind, claim in found}
    age_s = time.time() - max(written_s.values())
    yield _freshness(source, age_s)
    newest = sorted(found, key=lambda each: -written_s[each[1].path])[:MAX_SAMPLED]
    if not denied:
        yield from _contents(source, newest, options, is_fresh=age_s <= FRESH_S)


def _entries(top: Path) -> Iterator[Path]:
    yield top
    for folder, folders, files in os.walk(top):
        yield from (Path(folder, name) for name in (*folders, *files))


def _is_denied(path: Path) -> bool:
    needed = os.R_OK | os.X_OK if os.path.isdir(path) else os.R_OK
    return path.name != "lost+found" and os.path.exists(path) and not os.access(path, needed)


def _denied(paths: list[Path]) -> Check:
    status = paths[0].stat()
    group = str(status.st_gid)
    with contextlib.suppress(KeyError):
        group = f"{grp.getgrgid(status.st_gid).gr_name} ({group})"
    more = f", nor {len(paths) - 1} more" if len(paths) > 1 else ""
    message = f"user {os.getuid()} cannot read {paths[0]} (mode {stat.S_IMODE(status.st_mode):04o}){more}"
    if status.st_mode & stat.S_IRGRP:
        remedy = (
            f"Add group {group} to the service: SupplementaryGroups= in systemd, supplementalGroups or "
            "runAsGroup in Kubernetes, group_add in Compose."
        )
    else:
        remedy = (
            f"Run the service as user {status.st_uid}, or start the job with umask 027 and join its group."
        )
    return Check("failed", "source", message, remedy)


def _why_empty(stats: ReadStats) -> str:
    if stats.inputs:
        return f"no input was found; {Path(stats.inputs[0].path).name}: {stats.inputs[0].detail}"
    return stats.notices[0].message if stats.notices else "no input was found; it holds no files"


def _last_write_s(kind: InputKind, claim: Claim) -> float:
    if kind is capture.KIND:
        # The host's records are written long before the first burst of device data.
        tops = [claim.path, claim.path.parent / "host"]
    else:
        # Not the whole folder, where a log may be growing beside inputs that are not.
        tops = [claim.path / name for name in claim.covers if os.path.exists(claim.path / name)]
    latest_s = 0.0
    for path in itertools.islice(itertools.chain(*map(_entries, tops or [claim.path])), MAX_ENTRIES):
        with contextlib.suppress(OSError):
            latest_s = max(latest_s, path.stat().st_mtime)
    return latest_s


def _freshness(source: Path, age_s: float) -> Check:
    message = f"{source}: last written {timedelta(seconds=max(round(age_s), 0))} ago"
    if age_s <= FRESH_S:
        return Check("ok", "source", message)
    remedy = "If a job is running, check that it records, and to this folder. For old files, use `analyze`."
    return Check("warning", "source", message, remedy)


def _contents(
    source: Path, inputs: list[tuple[InputKind, Claim]], options: ReadOptions, *, is_fresh: bool
) -> Iterator[Check]:
    stats, has_data = _sample(inputs, options, is_fresh=is_fresh)
    levels = {_is_detailed(claim.path) for kind, claim in inputs if kind is capture.KIND} - {None}
    ignored = {*(_NORMAL_WHILE_WRITING if is_fresh else ()), *(["profiler_level"] if False in levels else [])}
    notices = [notice for notice in stats.notices if notice.reason not in ignored]
    is_refused = not has_data and any(notice.level == "warning" for notice in notices)
    if has_data:
        yield Check("ok", "source", f"{source}: the newest inputs are readable")
    elif not is_refused:
        remedy = "If they are being written, check again in a minute: writers hold their data back."
        yield Check("warning", "source", f"{source}: the inputs hold no records yet", remedy)
    yield from _notices(notices, is_refused)
    if False in levels:
        message = f"{source}: the profiler runs at level 0, which records no algorithms, peers or links"
        yield Check("warning", "source", message, "Profile with profiler_level=ProfilerLevel.Level1.")
    elif levels:
        yield Check("ok", "source", f"{source}: the profiler runs at level 1 or above")


def _sample(
    inputs: list[tuple[InputKind, Claim]], options: ReadOptions, *, is_fresh: bool
) -> tuple[ReadStats, bool]:
    """The inputs' start. Readers take turns, since captures learn their ranks from each other."""
    stats, has_data = ReadStats(), False
    # Taken as finished, an input gives its problems without waiting; but half a line would be one of them.
    readings = [
        _read(claim, options, stats, final=not (is_fresh and kind is lines.KIND)) for kind, claim in inputs
    ]
    for turn in itertools.islice(itertools.zip_longest(*readings), MAX_POLLS):
        has_data = has_data or any(turn)
    return stats, has_data


def _read(claim: Claim, options: ReadOptions, stats: ReadStats, *, final: bool) -> Iterator[bool]:
    """For each poll, whether it gave anything."""
    try:
        reader = claim.open(options)
        yield False
        while True:
            result = reader.poll(final=final)
            stats.add(result.stats)
            records = (+result.stats.records).keys() - {"skipped"}
            yield bool(records or result.findings or result.stats.kernel_checks)
            if result.finished:
                return
    except Exception as error:  # as in a service, a failure spoils only its own input
        stats.reject(str(claim.path), "unreadable", str(error))


def _notices(notices: Iterable[Notice], is_refused: bool) -> Iterator[Check]:
    """One for each reason, since the ranks of a job tend to have the same problem."""
    by_reason: dict[str, list[Notice]] = {}
    for notice in notices:
        by_reason.setdefault(notice.reason, []).append(notice)
    for first, *others in by_reason.values():
        message = f"{first.path}: {first.message}" + (f" (and {len(others)} more)" if others else "")
        if first.level == "advice" or "--rank-map" in first.message:  # these state their own remedy
            yield Check("warning", "source", message)
        else:
            remedy = "That part is left out. If new recordings show it too, check the writer and its disk."
            yield Check("failed" if is_refused else "warning", "source", message, remedy)


def _is_detailed(device_folder: Path) -> bool | None:
    try:
        with (device_folder / "sample.json").open("rb") as file:
            return parse_detailed(file.read(MAX_CONTROL_BYTES))
    except (OSError, InputError):
        return None
