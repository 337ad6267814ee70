"""`analysis.db` and `cluster_analysis.db`: the text exports as tables."""

from collections.abc import Callable
from typing import Any

import msgspec

from stream_svc.formats.exports import step_trace
from stream_svc.formats.exports.builder import Builders, PartBuilder, hash_key, is_total, step_number
from stream_svc.formats.exports.communication import mapped_groups
from stream_svc.formats.exports.database import Database
from stream_svc.formats.exports.metadata import metadata_from_rows
from stream_svc.formats.exports.numbers import counter, scaled, timestamp_ns
from stream_svc.formats.exports.parts import Contents, ParseContext
from stream_svc.formats.values import device_number, label, rank_number
from stream_svc.model.job import MAX_RANKS, Group, RankInfo

_CALL = ("step", "rankid", "hcclopname", "groupname", "starttimestamp", "elapsetime", "elapsedtime")
_LINK = ("hcclopname", "groupname", "srcrank", "dstrank", "transporttype", "transitsize", "transittime")
_GROUP = ("rankset", "groupname", "groupid", "pgname")

_Row = dict[str, Any]


def parse_analysis_db(database: Database, context: ParseContext) -> Contents:
    builders = Builders(context.strings)
    columns = (*step_trace.COLUMNS, *step_trace.OPTIONAL_COLUMNS)
    database.each_row("StepTraceTime", columns, context, builders.add_device_totals)
    main = builders.main()
    database.each_row("CommAnalyzerTime", _CALL, context, lambda row: _add_call(builders, row, main))
    database.each_row("CommAnalyzerMatrix", _LINK, context, lambda row: _add_link(builders, row))
    return Contents(builders.parts())


def parse_cluster_db(database: Database, context: ParseContext) -> Contents:
    builders = Builders(context.strings, of_cluster=True)
    steps = step_trace.ClusterSteps(builders)
    groups: list[Group] = []
    tables: dict[str, tuple[tuple[str, ...], Callable[[_Row], None]]] = {
        "ClusterStepTraceTime": ((*step_trace.CLUSTER_COLUMNS, *step_trace.OPTIONAL_COLUMNS), steps.add),
        "ClusterCommunicationTime": (_CALL, lambda row: _add_call(builders, row)),
        "ClusterCommunicationMatrix": (_LINK, lambda row: _add_link(builders, row)),
        "CommunicationGroupMapping": (_GROUP, lambda row: groups.extend(mapped_groups(row))),
    }
    for table, (columns, add) in tables.items():
        database.each_row(table, columns, context, add)
    parts = builders.parts()
    job, placements = _job_info(database), _placements(database)
    for part in parts:
        part.info = job.updated(placements.get(part.info.rank, part.info))
    return Contents(parts, groups + steps.stages())


def _add_call(builders: Builders, row: _Row, main: PartBuilder | None = None) -> None:
    name = str(row["hcclopname"])
    if is_total(name):
        return
    start_ns = timestamp_ns(row["starttimestamp"])
    elapsed_ns = scaled(row["elapsedtime"] if row["elapsetime"] is None else row["elapsetime"], 10**6)
    builder = main or builders[counter(row["rankid"], MAX_RANKS)]
    builder.add_call(
        step_number(row["step"]), (start_ns, start_ns + elapsed_ns), name, hash_key(row["groupname"])
    )


def _add_link(builders: Builders, row: _Row) -> None:
    name = str(row["hcclopname"])
    if not is_total(name):
        traffic = row["transporttype"], row["transitsize"], row["transittime"]
        builders.add_link(name, hash_key(row["groupname"]), (row["srcrank"], row["dstrank"]), *traffic)


def _job_info(database: Database) -> RankInfo:
    rows = database.rows("ClusterBaseInfo", "key", "value", "distributed_args")
    stated = metadata_from_rows((key or "distributed_args", value or older) for key, value, older in rows)
    return msgspec.structs.replace(stated.info, rank=None)


def _placements(database: Database) -> dict[int | None, RankInfo]:
    hosts = {str(uid): label(name) for uid, name in database.rows("HostInfo", "hostUid", "hostName")}
    placed = [
        RankInfo(rank=rank_number(rank), device=device_number(device), node=hosts.get(str(uid)))
        for rank, device, uid in database.rows("RankDeviceMap", "rankId", "deviceId", "hostUid")
    ]
    return {info.rank: info for info in placed}
