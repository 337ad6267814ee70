"""`analysis.db` and `cluster_analysis.db`: the text exports as tables."""

import contextlib
from typing import Any

import msgspec

from stream_svc.formats.exports import step_trace
from stream_svc.formats.exports.builder import Builders, PartBuilder, hash_key, is_total, step_number
from stream_svc.formats.exports.communication import mapped_groups
from stream_svc.formats.exports.database import Database
from stream_svc.formats.exports.metadata import metadata_from_rows
from stream_svc.formats.exports.numbers import counter, scaled, timestamp_ns
from stream_svc.formats.exports.parts import Contents, ParseContext
from stream_svc.formats.exports.sheets import column_name
from stream_svc.formats.values import device_number, label, rank_number
from stream_svc.model.errors import InputError
from stream_svc.model.job import MAX_RANKS, Group, RankInfo
from stream_svc.model.read_stats import Notice
from stream_svc.model.text import clipped

# Each under its present name, then under that of msprof-analyze's older releases.
CLUSTER_CALL_TABLES = ("ClusterCommunicationTime", "ClusterCommAnalyzerTime")
_CLUSTER_LINK_TABLES = ("ClusterCommunicationMatrix", "ClusterCommAnalyzerMatrix")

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
    filled = database.tables_with("hcclopname")
    calls, links = (
        next((name for name in filled if column_name(name) in map(column_name, names)), "")
        for names in (CLUSTER_CALL_TABLES, _CLUSTER_LINK_TABLES)
    )
    columns = (*step_trace.CLUSTER_COLUMNS, *step_trace.OPTIONAL_COLUMNS)
    database.each_row("ClusterStepTraceTime", columns, context, steps.add)
    database.each_row(calls, _CALL, context, lambda row: _add_call(builders, row))
    database.each_row(links, _LINK, context, lambda row: _add_link(builders, row))
    database.each_row(
        "CommunicationGroupMapping", _GROUP, context, lambda row: groups.extend(mapped_groups(row))
    )
    # The older tables list a group's members in each of its rows.
    for key, members in dict.fromkeys(database.rows(calls, "groupname", "rankset")) if not groups else ():
        with contextlib.suppress(InputError):  # reported with the row
            groups += [
                group for group in mapped_groups({"groupname": key, "rankset": members}) if group.ranks
            ]
    if not calls and (unread := database.tables_with("hcclopname", "starttimestamp")):
        message = f"its table {clipped(unread[0])} is not known; for collectives, bring the ranks' exports"
        context.stats.notices.append(Notice(context.path, "unknown_table", message))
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
