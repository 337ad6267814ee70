"""`ascend_pytorch_profiler_<rank>.db`, `msprof_*.db` and `msmonitor_*.db`, which share a schema."""

import numpy as np

from stream_svc.formats.exports.database import Database
from stream_svc.formats.exports.metadata import metadata_from_rows
from stream_svc.formats.exports.parts import Contents, ParseContext, Part, distinct, look_up
from stream_svc.formats.exports.profiler_calls import add_calls
from stream_svc.formats.exports.profiler_tables import load_tables, within
from stream_svc.formats.exports.profiler_tasks import step_marks, task_rows
from stream_svc.formats.values import MAX_DEVICES, device_number, label, rank_number
from stream_svc.model.columns import UNKNOWN, Ints
from stream_svc.model.job import RankInfo
from stream_svc.model.read_stats import Notice

# By the start of the name in NPU_INFO. The profiler calls both Atlas A2 and A3 `Ascend910B`.
_CHIPS = (
    ("Ascend910_93", "910_93"),
    ("Ascend910_95", "950"),
    ("Ascend950", "950"),
    ("Ascend910B", "910B|910_93"),
    ("Ascend910A", "910"),
    ("Ascend310P", "310P3"),
)


def is_finished(database: Database) -> bool:
    """msMonitor writes the names of everything when it stops."""
    return database.has("STRING_IDS")


def parse_profiler_db(database: Database, context: ParseContext) -> Contents:
    if not is_finished(database):
        message = (
            "it has no STRING_IDS, so its calls have no names and cannot be compared with other ranks'; "
            "msMonitor writes that table when it is stopped, and never if it is killed"
        )
        context.stats.notices.append(Notice(context.path, "unnamed_records", message))
    tables = load_tables(database, context)
    metadata = metadata_from_rows(database.rows("META_DATA", "name", "value"))
    ranks = {
        device_number(device): rank_number(rank)
        for rank, device in database.rows("RANK_DEVICE_MAP", "rankId", "deviceId")
    }
    host = _host_info(database)
    task_devices = within(tables.tasks["deviceId"], MAX_DEVICES)
    call_devices = within(tables.calls["deviceId"], MAX_DEVICES)
    launched_on = look_up(tables.calls["connectionId"], tables.tasks["connectionId"], task_devices)
    call_devices = np.where(call_devices == UNKNOWN, launched_on, call_devices)
    usual = _most_common(np.concatenate([task_devices, call_devices]))
    task_devices[task_devices == UNKNOWN] = call_devices[call_devices == UNKNOWN] = usual

    parts = []
    for device in distinct(np.concatenate([task_devices, call_devices, [usual]])).tolist():
        tasks = tables.tasks.where(task_devices == device)
        calls = tables.calls.where(call_devices == device)
        placed = RankInfo(device=device_number(device), rank=ranks.get(device))
        if device == usual:
            only_rank = RankInfo(rank=next(iter(ranks.values())) if len(ranks) == 1 else None)
            placed = only_rank.updated(placed).updated(metadata.info if len(ranks) < 2 else RankInfo())
        part = Part(
            info=host.updated(placed),
            groups=list(metadata.groups),
            tasks=task_rows(tables, tasks, with_details=context.task_details),
            step_marks=step_marks(tables, tasks, calls),
        )
        add_calls(part, tables, tasks, calls, context)
        parts.append(part)
    return Contents(parts)


def _most_common(devices: Ints) -> int:
    known = devices[devices != UNKNOWN]
    return int(np.bincount(known).argmax()) if len(known) else UNKNOWN


def _host_info(database: Database) -> RankInfo:
    node = next((label(name) for (name,) in database.rows("HOST_INFO", "hostName")), None)
    chip = next((str(name) for (name,) in database.rows("NPU_INFO", "name")), "")
    return RankInfo(node=node, chip=next((known for start, known in _CHIPS if chip.startswith(start)), None))
