"""What a communication task does, and the traffic that follows from it."""

import numpy as np

from stream_svc.formats.capture import host
from stream_svc.model.activity import LinkType
from stream_svc.model.columns import UNKNOWN, Columns, Ints, Mask, run_starts

WAIT = 1
COPY = 2
RDMA = 3

# `peer` is a place in the group. `inbound`: the data comes from the peer.
NO_DETAIL = {"kind": 0, "peer": UNKNOWN, "link": 0, "bytes": 0, "plane": 0, "inbound": False}
DETAIL_COLUMNS = {"kind": "u1", "peer": "i4", "link": "u1", "bytes": "i8", "plane": "u2", "inbound": "?"}

# Tasks of a handshake that follow the last RDMA payload, up to the wait that confirms its delivery.
_HANDSHAKE_TASKS = 4
_POINT_TO_POINT_HANDSHAKE_TASKS = 2
_MAX_TASK_BYTES = 1 << 40

_LINKS = np.full(256, LinkType.OTHER, np.uint8)
_LINKS[[1, 5]] = LinkType.HCCS
_LINKS[2] = LinkType.PCIE
_LINKS[[3, 6]] = LinkType.RDMA
_LINKS[4] = LinkType.SIO
_LINKS[[7, 8]] = LinkType.UB


def describe(records: Columns) -> Columns:
    """From records of communication tasks, the host's or the AICPU's."""
    names, transports, link = records["name"], records["transport"], _LINKS.take(records["link"])
    copies = (names == host.COPIES[0]) | (names == host.COPIES[1])
    copies &= (transports == host.SDMA_TRANSPORT) | (transports == host.UB_TRANSPORT)
    copies &= link != LinkType.OTHER
    waits = names == host.NOTIFY_WAIT
    payloads = (records["rdma_type"] == host.RDMA_PAYLOAD) & ~waits & ~copies
    remote = (
        (records["peer"] != records["place"]) & (records["peer"] >= 0) & (records["peer"] < records["size"])
    )
    return Columns(
        kind=waits * np.uint8(WAIT) + copies * np.uint8(COPY) + payloads * np.uint8(RDMA),
        peer=np.where(remote, records["peer"], UNKNOWN),
        link=np.where(payloads, np.uint8(LinkType.RDMA), link),
        bytes=np.minimum(np.maximum(records["bytes"], 0), _MAX_TASK_BYTES),
        plane=records["plane"],
        inbound=copies & (records["role"] == host.DESTINATION_ROLE),
    )


def pick_details(details: Columns, rows: Ints) -> Columns:
    return Columns({name: details.pick(name, rows, missing) for name, missing in NO_DETAIL.items()})


def transfers(members: Columns, point_to_point: Mask) -> Columns:
    """The tasks that moved data over a link, with `end` at its arrival.

    `members` are those of whole runs, numbered by `run`, which also indexes `point_to_point`.
    """
    copies = members.where(members["kind"] == COPY)
    if not (members["kind"] == RDMA).any():
        return copies
    # An RDMA task only rings a doorbell: the transfer lasts until a later task of its plane has ended.
    tasks = members.where(members["described"])
    tasks = tasks.take(np.lexsort((tasks["start"], tasks["plane"], tasks["run"])))
    lanes = tasks["run"] << 16 | tasks["plane"]
    starts = run_starts(lanes, tasks["kind"], tasks["peer"])
    sends = Columns(tasks.take(starts), bytes=np.add.reduceat(tasks["bytes"], starts))
    handshakes = np.where(point_to_point[sends["run"]], _POINT_TO_POINT_HANDSHAKE_TASKS, _HANDSHAKE_TASKS)
    closing = np.append(starts[1:], tasks.size) - 1 + handshakes
    closed = closing < tasks.size
    closing[~closed] = 0
    sends["end"] = tasks["end"][closing]
    return copies.plus(sends.where((sends["kind"] == RDMA) & closed & (lanes[closing] == lanes[starts])))
