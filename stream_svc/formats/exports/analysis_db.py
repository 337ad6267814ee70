"""`analysis.db` and `cluster_analysis.db`: the text exports as tables."""

from collections.abc import Callable
from typing import Any

import msgspec

from stream_svc.formats.exports import step_trace
from stream_svc.formats.exports.builder import Builders, PartBuilder, hash_key, is_total, step_number
from stream_svc.formats.exports.communication import add_matrix_link, mapped_groups
from stream_svc.formats.exports.database import Database
from stream_svc.formats.exports.metadata import metadata_from_rows
from stream_svc.formats.exports.numbers import counter, scaled, timestamp_ns
from stream_svc.formats.exports.parts import Contents, Source
from stream_svc.formats.values import device_number, label, rank_number
from stream_svc.model.job import MAX_RANKS, Group, RankInfo

_CALL = ("step", "rankid", "hcclopname", "groupname", "starttimestamp", "elapsetime", "elapsedtime")
_LINK = ("hcclopname", "groupname", "srcrank", "dstrank", "transporttype", "transitsize", "transittime")
_GROUP = ("rankset", "groupname", "groupid", "pgname")

_Row = dict[str, Any]


def parse_analysis_db(database: Database, source: Source) -> Contents:
    builders = Builders(source.strings)
    database.each_row(
        "StepTraceTime",
        (*step_trace.COLUMNS, *step_trace.OPTIONAL_COLUMNS),
        source,
        lambda row: builders[device_number(row["deviceid"])].add_totals(row),
    )
    # The other tables name no device.
    builder = builders[next(iter(builders)) if len(builders) == 1 else None]
    database.each_row("CommAnalyzerTime", _CALL, source, lambda row: _add_call(lambda: builder, row))
    database.each_row("CommAnalyzerMatrix", _LINK, source, lambda row: _add_link(lambda _: builder, row))
    return Contents(builders.by_device())


def parse_cluster_db(database: Database, source: Source) -> Contents:
    builders = Builders(source.strings)
    steps = step_trace.ClusterSteps(builders)
    groups: list[Group] = []

    def add_call(row: _Row) -> None:
        _add_call(lambda: builders[counter(row["rankid"], MAX_RANKS)], row)

    columns = (*step_trace.CLUSTER_COLUMNS, *step_trace.OPTIONAL_COLUMNS)
    database.each_row("ClusterStepTraceTime", columns, source, steps.add)
    database.each_row("ClusterCommunicationTime", _CALL, source, add_call)
    database.each_row(
        "ClusterCommunicationMatrix", _LINK, source, lambda row: _add_link(builders.__getitem__, row)
    )
    database.each_row(
        "CommunicationGroupMapping", _GROUP, source, lambda row: groups.extend(mapped_groups(row))
    )
    parts = builders.by_rank()
    job, placements = _job_info(database), _placements(database)
    for part in parts:
        part.info = job.updated(placements.get(part.info.rank, part.info))
    return Contents(parts, groups + steps.stages())


def _add_call(builder: Callable[[], PartBuilder], row: _Row) -> None:
    name = str(row["hcclopname"])
    if is_total(name):
        return
    start_ns = timestamp_ns(row["starttimestamp"])
    elapsed_ns = scaled(row["elapsedtime"] if row["elapsetime"] is None else row["elapsetime"], 10**6)
    builder().add_call(
        step_number(row["step"]), (start_ns, start_ns + elapsed_ns), name, hash_key(row["groupname"])
    )


def _add_link(builder_of: Callable[[int], PartBuilder], row: _Row) -> None:
    name = str(row["hcclopname"])
    if not is_total(name):
        ends, amounts = (row["srcrank"], row["dstrank"]), (row["transitsize"], row["transittime"])
        add_matrix_link(builder_of, name, hash_key(row["groupname"]), ends, row["transporttype"], amounts)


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
