"""Why a file, or all that the user named, gave nothing."""

import re
from collections.abc import Sequence
from pathlib import Path

from stream_svc.formats.text import why_not_text
from stream_svc.model.read_stats import ReadStats
from stream_svc.sources.files.content import cause_of, read_head, unpack_head
from stream_svc.sources.logs.reader import NOTHING_FOUND
from stream_svc.sources.logs.recognise import LOG_NAME

# Such a file may be an input that was saved anew, so it is reported even where it lies beside others.
REPACKED_SUFFIXES = (".gz", ".zip", ".xls", ".xlsx")

_UNKNOWN = "not a format that stream-svc reads"
_HEAD_BYTES = 4096
_TAR_MARK = slice(257, 262)
_ARCHIVE_MARKS = (b"PK\x03\x04", b"7z\xbc\xaf", b"Rar!", b"\xfd7zXZ", b"BZh", b"\x28\xb5\x2f\xfd")
_EVENT_KEYS = re.compile(
    rb"""["']kind["']\s*:\s*["'](rank|group|task|coll|step|phase|stack|exit)|\bstart_ns\b"""
)

BRING_ASCEND_EXPORT = (
    "bring the same profile's ascend_pytorch_profiler_<rank>.db, kernel_details.csv or op_summary_*.csv, "
    "or its whole *_ascend_pt or PROF_* folder"
)
_BRING_TRACE = "bring a trace of torch.profiler for each rank, or record the job with `stream-svc exec`"
# Profiles that are known and not read: what each is, how its name or its head shows that, and what to bring.
_OTHER_PROFILES = (
    (
        "an Ascend timeline",
        r"(trace_view|msprof(_\w+)?|(step_trace|task_time|ascend_timeline_display)_\w+)\.json",
        rb'"(Ascend Hardware|Overlap Analysis|HostToDevice|torch_to_npu)"',
        BRING_ASCEND_EXPORT,
    ),
    (
        "this table of the Ascend profiler",
        r"((op|api|hccl|communication)_statistic|operator_(details|memory)|memory_record|npu_(module_)?mem"
        r"|task_time|step_trace|l2_cache|data_preprocess)(_\w+)?\.csv",
        rb"Host Self Duration|Total Reserved\(MB\)|OP Type,Core Type|kernel_name,kernel_type",
        BRING_ASCEND_EXPORT,
    ),
    ("the host's side of an Ascend profile", r"torch\.(op_range|op_mark)", None, BRING_ASCEND_EXPORT),
    (
        "a report of Nsight",
        r".+\.(nsys-rep|qdrep|qdstrm|ncu-rep)",
        rb"CREATE TABLE (StringIds|CUPTI_)",
        _BRING_TRACE,
    ),
    ("a profile of XLA or Perfetto", r".+\.(xplane\.pb|pftrace|perfetto-trace)", None, _BRING_TRACE),
    ("an execution trace", None, rb'"schema"\s*:\s*"[^"]*chakra', _BRING_TRACE),
    (
        "a timeline that is not as torch.profiler writes it",
        None,
        rb'"ph"\s*:\s*"',
        f"{_BRING_TRACE}; on Ascend, {BRING_ASCEND_EXPORT}",
    ),
)


def why_unclaimed(path: str) -> str:
    try:
        packed = read_head(path, _HEAD_BYTES)
    except OSError as error:
        return cause_of(error)
    if not packed:
        return "the file is empty"
    head = unpack_head(packed, _HEAD_BYTES)
    if path.lower().endswith((".xlsx", ".xls")):
        return "a workbook is not read; save the sheet as CSV"
    if head.startswith(_ARCHIVE_MARKS) or head[_TAR_MARK] == b"ustar":
        return "an archive is not read; unpack it first"
    if cause := why_not_text(head):
        return cause
    if _EVENT_KEYS.search(head):
        return "not event lines: each must be one JSON object alone, with a known `kind` and a `rank`"
    name = Path(path).name.removesuffix(".gz")
    for what, names, mark, remedy in _OTHER_PROFILES:
        if (names and re.fullmatch(names, name, re.IGNORECASE)) or (mark and re.search(mark, head)):
            return f"{what} is not read; {remedy}"
    if LOG_NAME.search(path):
        return f"not a format that stream-svc reads; {NOTHING_FOUND}"
    if head != packed:
        return "not a format that stream-svc reads gzipped; unpack it if it is a profiler's export"
    return _UNKNOWN


def nothing_readable(paths: Sequence[Path], problems: ReadStats) -> str:
    """The cause, in one line."""
    causes = [f"{notice.path}: {notice.message}" for notice in problems.notices if notice.level == "warning"]
    skipped = [f"{note.path}: {note.detail}" for note in problems.inputs if note.state == "skipped"]
    causes = causes or sorted(skipped, key=lambda cause: cause.endswith(_UNKNOWN))  # a remedy first
    if not causes:
        return (
            f"nothing readable in {', '.join(map(str, paths))}: no records of a format that stream-svc reads"
        )
    return f"nothing readable: {causes[0]}" + (f" (and {len(causes) - 1} more)" if len(causes) > 1 else "")
