"""Turns places within a group, which is all that a rank's files give, into global ranks."""

import numpy as np

from stream_svc.formats.exports.parts import LINKS, SHORT_KEYS, Part, distinct
from stream_svc.model.activity import TRANSFERS, LinkType
from stream_svc.model.columns import UNKNOWN, Rows, run_starts
from stream_svc.model.job import Group, RankInfo
from stream_svc.model.ops import ELEMENT_BYTES, IS_POINT_TO_POINT, Op, full_buffer_bytes, op_table

# In these every member hears from every other, if need be through a third.
_IS_SYMMETRIC = op_table(Op.ALL_REDUCE, Op.ALL_GATHER, Op.REDUCE_SCATTER, Op.ALL_TO_ALL)
# A group this large that holds rank 0 and stays off the network is its whole server.
_CARDS_IN_SERVER = 8


def lengthen_keys(calls: Rows, groups: dict[int, Group], links: Rows) -> None:
    """Replace three digits of a hash by the whole, where just one known group has them."""
    known = [key for key in {*groups, *links["group"].tolist()} if key >= SHORT_KEYS]
    for digits in distinct(calls["group"][calls["group"] < SHORT_KEYS]).tolist():
        fitting = [key for key in known if key % SHORT_KEYS == digits]
        if len(fitting) == 1:
            calls["group"][calls["group"] == digits] = fitting[0]


def resolve_places(part: Part, groups: dict[int, Group], strings: list[str]) -> Rows:
    """Rewrite the part's peers, fill in its sizes, complete `groups`, and return its transfers."""
    calls, rank = part.collectives, part.info.rank
    links = part.links if len(part.links) else part.rough_links
    evidence = LINKS.join([part.links, part.rough_links])
    _peers_from_links(calls, part.links)
    links = links[(links["source"] != links["target"]) | (links["source"] == UNKNOWN)]
    links["source"] = UNKNOWN if rank is None else rank
    keys = distinct(np.concatenate([calls["group"], links["group"]])).tolist()
    sizes = np.zeros(len(calls), np.int64)
    for key in keys:
        group = groups.get(key, Group(key=key))
        in_group = calls["group"] == key
        if not part.peers_are_ranks:
            own_links = evidence[(evidence["group"] == key) & (evidence["source"] != UNKNOWN)]
            group, ranks = _ranks_by_place(group, own_links, part.info, is_only_group=len(keys) == 1)
            for column in ("peer", "wait_peer"):
                calls[column][in_group] = _at(ranks, calls[column][in_group])
            linked = links["group"] == key
            links["target"][linked] = _at(ranks, links["target"][linked])
        if rank is not None and rank not in group.ranks and not group.whole:
            group = group.updated(Group(key=key, ranks=(rank,)))
        if group.whole and group.size == 2 and rank in group.ranks:
            calls["peer"][in_group & IS_POINT_TO_POINT[calls["op"]]] = sum(group.ranks) - (rank or 0)
        groups[key], sizes[in_group] = group, group.size or 0
    calls["wait_ns"][calls["wait_peer"] == UNKNOWN] = UNKNOWN
    _fill_bytes(calls, sizes, strings)
    return _transfers(links)


def _ranks_by_place(
    group: Group, links: Rows, info: RankInfo, *, is_only_group: bool
) -> tuple[Group, tuple[int, ...]]:
    if group.whole:
        return group, group.ranks
    size = group.size or _size_from(links)
    group = group.updated(Group(key=group.key, size=size))
    if info.rank is None or set(links["source"].tolist()) != {info.rank}:
        return group, ()
    # Its place equals its rank. So it does in (0, 8) for rank 0, and in (0, 1, 4, 5) for rank 1, where the
    # other places are no ranks; a wrong guess would blame an innocent rank.
    reach = size or int(links["target"].max()) + 1
    fills_server = reach >= _CARDS_IN_SERVER and not (links["link"] == LinkType.RDMA).any()
    is_world = size == info.world_size if info.world_size else is_only_group
    return group, tuple(range(max(reach, info.rank + 1))) if is_world or fills_server else ()


def _size_from(links: Rows) -> int | None:
    """Only a mesh shows every place. A ring shows three, and a layered algorithm leaves holes."""
    symmetric = links[_IS_SYMMETRIC[links["op"]]]
    places = np.union1d(symmetric["source"], symmetric["target"])
    count = len(places)
    if count < 2 or places[-1] != count - 1:
        return None
    crosses_network = (symmetric["link"] == LinkType.RDMA).any()
    return count if count == 2 or (count > 3 and not crosses_network) else None


def _at(ranks: tuple[int, ...], places: Rows) -> Rows:
    table = np.array([*ranks, UNKNOWN])
    found: Rows = table[np.where((places >= 0) & (places < len(ranks)), places, len(ranks))]
    return found


def _peers_from_links(calls: Rows, links: Rows) -> None:
    """Older matrices list each operation, and so name the peer and the size of a send."""
    sent = links[(links["op"] == Op.SEND) & (links["index"] != UNKNOWN) & (links["link"] != LinkType.OTHER)]
    by_call = {
        (group, index): rest for group, index, *rest in sent[["group", "index", "target", "bytes"]].tolist()
    }
    for row in np.flatnonzero((calls["op"] == Op.SEND) & (calls["peer"] == UNKNOWN)) if by_call else ():
        if found := by_call.get((int(calls["group"][row]), int(calls["index"][row]))):
            calls["peer"][row], calls["bytes"][row] = found


def _fill_bytes(calls: Rows, group_sizes: Rows, strings: list[str]) -> None:
    for data_type in distinct(calls["data_type"][calls["data_type"] != UNKNOWN]).tolist():
        rows = (calls["data_type"] == data_type) & (calls["count"] != UNKNOWN)
        if element_bytes := ELEMENT_BYTES.get(strings[data_type]):
            counted = calls["count"][rows] * element_bytes
            calls["bytes"][rows] = full_buffer_bytes(calls["op"][rows], counted, group_sizes[rows])


def _transfers(links: Rows) -> Rows:
    """One row for each pair of ranks and type of link."""
    links = links[(links["link"] != LinkType.OTHER) & (links["bytes"] > 0) & (links["duration_ns"] > 0)]
    if not len(links):
        return TRANSFERS.rows()
    links = links[np.lexsort((links["link"], links["target"], links["source"]))]
    firsts = run_starts(links["source"], links["target"], links["link"])
    return TRANSFERS.rows(
        len(firsts),
        **{name: links[name][firsts] for name in ("source", "target", "link")},
        **{name: np.add.reduceat(links[name], firsts) for name in ("bytes", "duration_ns")},
    )
