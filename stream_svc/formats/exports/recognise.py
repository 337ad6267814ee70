"""The files of an export, and how to tell each by its content."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass

from stream_svc.formats.exports import analysis_db, communication, kernel_details, profiler_db, step_trace
from stream_svc.formats.exports.database import Database
from stream_svc.formats.exports.parts import Contents, ParseContext
from stream_svc.formats.exports.sheets import find_header
from stream_svc.formats.text import decode_text

# Bytes of a text file that decide what it is: room for a title and the widest header, in UTF-16.
HEAD_BYTES = 16 << 10
SQLITE_MAGIC = b"SQLite format 3\0"


@dataclass(frozen=True, eq=False)
class ExportFormat:
    name: str  # shown in the report, and kept in saved state
    usual_name: str  # a pattern. It only matters for a file that is empty or damaged
    gives: tuple[str, ...] = ()  # tables of a `Part`. Where the richer files gave them all, it is not read
    parse_text: Callable[[bytes, ParseContext], Contents] | None = None
    parse_database: Callable[[Database, ParseContext], Contents] | None = None


_CALLS_AND_STEPS = ("collectives", "step_totals", "links")

PROFILER_DB = ExportFormat(
    "profiler database",
    r"(ascend_(pytorch|mindspore)_profiler|msprof|msmonitor)[-_\d]*\.db",
    ("tasks", "collectives"),
    parse_database=profiler_db.parse_profiler_db,
)
STEP_TRACE = ExportFormat(
    "step trace", r"step_trace_time\.csv", ("step_totals",), step_trace.parse_step_trace
)
COMMUNICATION = ExportFormat(
    "communication times", r"communication\.json", ("collectives",), communication.parse_communication
)
MATRIX = ExportFormat(
    "communication matrix", r"communication_matrix\.json", ("links",), communication.parse_matrix
)
ANALYSIS_DB = ExportFormat(
    "analysis database", r"analysis\.db", _CALLS_AND_STEPS, parse_database=analysis_db.parse_analysis_db
)
KERNELS = ExportFormat(
    "kernel details", r"kernel_details\.csv", ("tasks", "collectives"), kernel_details.parse_kernel_details
)
OP_SUMMARY = ExportFormat("operator summary", r"op_summary[-_\w]*\.csv", parse_text=KERNELS.parse_text)
METADATA = ExportFormat("profiler metadata", r"profiler_metadata\.json")
PROFILER_INFO = ExportFormat("profiler settings", r"profiler_info(_\d+)?\.json")
TIMELINE = ExportFormat("timeline", r"trace_view\.json")

CLUSTER_DB = ExportFormat(
    "cluster database", r"cluster_analysis\.db", parse_database=analysis_db.parse_cluster_db
)
CLUSTER_STEPS = ExportFormat(
    "cluster step trace", r"cluster_step_trace_time\.csv", parse_text=step_trace.parse_cluster_step_trace
)
CLUSTER_COMMUNICATION = ExportFormat(
    "cluster communication times",
    r"cluster_communication\.json",
    parse_text=communication.parse_cluster_communication,
)
CLUSTER_MATRIX = ExportFormat(
    "cluster communication matrix",
    r"cluster_communication_matrix\.json",
    parse_text=functools.partial(communication.parse_matrix, of_cluster=True),
)
GROUPS = ExportFormat(
    "communication groups", r"communication_group\.json", parse_text=communication.parse_groups
)

# Each from the richest to the poorest.
RANK_FORMATS = (PROFILER_DB, STEP_TRACE, COMMUNICATION, MATRIX, ANALYSIS_DB, KERNELS)
CLUSTER_FORMATS = (CLUSTER_DB, CLUSTER_STEPS, CLUSTER_COMMUNICATION, CLUSTER_MATRIX, GROUPS)
SUMMARY_FORMATS = (OP_SUMMARY,)
IDENTITY_FORMATS = (METADATA, PROFILER_INFO)

_FIRST_KEY = re.compile(r'\s*\{\s*"\s*([^"]*)')


def text_format(head: bytes) -> ExportFormat | None:
    text = decode_text(head).lower()
    if opening := _FIRST_KEY.match(text):
        return _json_format(opening[1], text)
    if "free" not in text and "duration" not in text:
        return None
    for found, columns in (
        (CLUSTER_STEPS, step_trace.CLUSTER_COLUMNS),
        (STEP_TRACE, step_trace.COLUMNS),
        (KERNELS, kernel_details.COLUMNS),
    ):
        if find_header(text, columns):
            return OP_SUMMARY if found is KERNELS and re.search(r"task[ _]?duration", text) else found
    return None


def database_format(database: Database) -> ExportFormat | None:
    if database.has("TASK", "startNs", "globalTaskId") or database.has("COMMUNICATION_OP", "startNs"):
        return PROFILER_DB
    if any(map(database.has, ("StepTraceTime", "CommAnalyzerTime", "CommAnalyzerMatrix"))):
        return ANALYSIS_DB
    cluster_tables = ("ClusterStepTraceTime", "CommunicationGroupMapping", *analysis_db.CLUSTER_CALL_TABLES)
    return CLUSTER_DB if any(map(database.has, cluster_tables)) else None


def format_by_name(file_name: str) -> ExportFormat | None:
    known = (*RANK_FORMATS, *SUMMARY_FORMATS, *CLUSTER_FORMATS, *IDENTITY_FORMATS, TIMELINE)
    return next((found for found in known if re.fullmatch(found.usual_name, file_name, re.IGNORECASE)), None)


def _json_format(first_key: str, text: str) -> ExportFormat | None:
    of_rank = re.fullmatch(r"step\s*\d*", first_key)
    if of_rank or first_key == "p2p" or first_key.startswith("("):
        if re.search(r'"communication (time|bandwidth) info"', text):
            return COMMUNICATION if of_rank else CLUSTER_COMMUNICATION
        if '"transport type"' in text:
            return MATRIX if of_rank else CLUSTER_MATRIX
    if first_key == "comm_group_parallel_info" or re.match(r'\s*\{\s*"(collective|p2p)"\s*:\s*\[', text):
        return GROUPS
    if first_key in ("distributed_args", "env_variables", "parallel_group_info"):
        return METADATA
    if '"common_config"' in text and '"experimental_config"' in text and '"traceevents"' not in text:
        return PROFILER_INFO
    return None
