"""Finished runs of collectives, as the model's rows."""

import numpy as np

from stream_svc.matching.collectives.details import transfers
from stream_svc.matching.collectives.rank_resolver import Places, RankResolver
from stream_svc.matching.collectives.runs import RunUpdate
from stream_svc.matching.naming.string_table import StringTable
from stream_svc.model.activity import COLLECTIVES, TRANSFERS, Activity
from stream_svc.model.arrays import distinct
from stream_svc.model.columns import UNKNOWN, Columns, Rows, run_starts
from stream_svc.model.ops import DATA_TYPES, IS_POINT_TO_POINT, Op, full_buffer_bytes, parse_op
from stream_svc.model.text import clipped

# Elements of one call; more is damage, and would overflow as bytes.
_MAX_COUNT = 1 << 40

_ELEMENT_BYTES = np.zeros(256, np.int64)
_ELEMENT_BYTES[list(DATA_TYPES)] = [size for _, size in DATA_TYPES.values()]


def add_runs(
    activity: Activity, runs: RunUpdate, names: StringTable, places: Places, resolver: RankResolver
) -> None:
    """Fills in the activity's collectives, their groups and their transfers."""
    done = runs.finished
    keys, group_of_run = distinct(done["group"])
    activity.groups = [
        resolver.group(key, clipped(names.text(key) or "") or None, places[key][1] if key in places else None)
        for key in keys.tolist()
    ]
    sizes = np.array([group.size or UNKNOWN for group in activity.groups])[group_of_run]
    op_types, type_of_run = distinct(done["op_type"])
    spelled = [parse_op(names.values[number]) if number >= 0 else Op.OTHER for number in op_types.tolist()]
    ops = np.array(spelled, np.uint8)[type_of_run]
    counts = np.where((done["count"] >= 0) & (done["count"] <= _MAX_COUNT), done["count"], UNKNOWN)
    element_bytes = _ELEMENT_BYTES[done["data_type"]]
    has_one_peer = (ops == Op.SEND) | (ops == Op.RECEIVE)
    activity.collectives = COLLECTIVES.rows(
        done.size,
        start_ns=done["start"],
        end_ns=done["end"],
        group=done["group"],
        bytes=full_buffer_bytes(ops, np.where(element_bytes > 0, counts * element_bytes, UNKNOWN), sizes),
        count=counts,
        wait_ns=done["wait"],
        wait_peer=resolver.ranks(done["group"], done["wait_peer"]),
        peer=resolver.ranks(done["group"], np.where(has_one_peer, done["peer"], UNKNOWN)),
        algorithm=done["algorithm"],
        data_type=names.data_types[done["data_type"]],
        op_type=done["op_type"],
        index=done["index"],
        run=done["run"],
        op=ops,
        is_partial=done["is_partial"],
    )
    moved = transfers(runs.members, IS_POINT_TO_POINT[ops])
    if moved.size:
        activity.transfers = _summed(moved, keys, group_of_run[moved["run"]], resolver)


def _summed(moved: Columns, keys: Rows, groups: Rows, resolver: RankResolver) -> Rows:
    """One row for each group, peer, link and direction."""
    routes = groups << 40 | (moved["peer"].astype(np.int64) + 1) << 8 | moved["link"] << 1 | moved["inbound"]
    order = routes.argsort(kind="stable")
    starts = run_starts(routes[order])
    sample = moved.take(order[starts])
    peers = resolver.ranks(keys[groups[order[starts]]], sample["peer"])
    own = UNKNOWN if resolver.info.rank is None else resolver.info.rank
    return TRANSFERS.rows(
        len(starts),
        source=np.where(sample["inbound"], peers, own),
        target=np.where(sample["inbound"], own, peers),
        bytes=np.add.reduceat(moved["bytes"][order], starts),
        duration_ns=np.add.reduceat((moved["end"] - moved["start"])[order], starts),
        link=sample["link"],
    )
