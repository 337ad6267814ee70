"""Where calls travel: the nodes of each lane, and the links between ranks that are slow."""

from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from stream_svc.analysis.detectors.view import JobView
from stream_svc.analysis.robust import median_of_others
from stream_svc.model.activity import LinkType
from stream_svc.model.columns import UNKNOWN, Ints, ranges

MAX_SLOW_LINKS = 256


class Places:
    def __init__(self, view: JobView) -> None:
        self._view = view
        self._groups = [view.groups.get(key) for key in view.lanes["group"].tolist()]
        ends = zip(view.lanes["source"].tolist(), view.lanes["target"].tolist(), strict=True)
        members = [
            pair if pair[0] >= 0 else group.ranks if group else ()
            for pair, group in zip(ends, self._groups, strict=True)
        ]
        self._sizes = np.fromiter(map(len, members), np.int64, len(members))
        self._ranks = ranks = np.fromiter(chain.from_iterable(members), np.int64, self._sizes.sum())
        lanes = np.repeat(np.arange(len(members)), self._sizes)
        nodes = view.node_numbers.take(ranks, mode="clip")
        self._has_unplaced = np.bincount(lanes, nodes < 0, len(members)) > 0
        # Each lane beside each of its nodes, once.
        pairs = np.sort((lanes << 32 | nodes)[nodes >= 0])
        self._lanes, self._nodes = np.divmod(pairs[np.diff(pairs, prepend=-1) != 0], 1 << 32)
        self._node_counts = np.bincount(self._lanes, minlength=len(members))

    def members(self, lanes: Ints) -> tuple[Ints, Ints]:
        """For each member of these lanes: its lane's place among them, and its rank."""
        sizes, firsts = self._sizes[lanes], (np.cumsum(self._sizes) - self._sizes)[lanes]
        return np.repeat(np.arange(len(lanes)), sizes), self._ranks[ranges(firsts, sizes)]

    @cached_property
    def shapes(self) -> Ints:
        """Equal for lanes with as many members on as many nodes or, with no node known, of one role.

        UNKNOWN for a lane that cannot be compared: one pair of stages may share a node and the next not.
        """
        shapes = np.where(self._has_unplaced, UNKNOWN, self._node_counts)
        roles: dict[str, int] = {}
        for lane in np.flatnonzero((self._node_counts == 0) & (self._view.lanes["source"] < 0)).tolist():
            group = self._groups[lane]
            if group and group.role and group.role != "pp":
                shapes[lane] = (1 << 21) + roles.setdefault(group.role, len(roles))
        return np.where((shapes > 0) & (self._sizes > 0), shapes << 21 | self._sizes, UNKNOWN)

    def suspicion(self, slow_lanes: Ints, sound_lanes: Ints) -> Ints:
        """For each node, the slow lanes that it is in; 0 if one that leaves the node is sound."""
        counts = np.bincount(
            self._nodes[np.isin(self._lanes, slow_lanes)], minlength=len(self._view.node_names)
        )
        clears = np.isin(self._lanes, np.setdiff1d(sound_lanes, slow_lanes)) & (
            self._node_counts[self._lanes] > 1
        )
        counts[self._nodes[clears]] = 0
        return counts

    def narrowed(self, lane: int, suspicion: Ints) -> list[str]:
        """The lane's most suspect nodes, or none if all are alike."""
        nodes = self._nodes[self._lanes == lane]
        if len(nodes) > 1:
            worst = nodes[suspicion[nodes] == suspicion[nodes].max()]
            nodes = worst if len(worst) < len(nodes) else worst[:0]
        return [] if self._has_unplaced[lane] else [self._view.node_names[node] for node in nodes]


def slow_links(view: JobView, ratio: float) -> list[dict[str, Any]]:
    """Links that are slower by `ratio` than the others of their type, the slowest first."""
    totals = {key: size / time for key, (size, time) in view.link_totals.items() if time > 0 and size > 0}
    keys, speeds = list(totals), np.array(list(totals.values()))
    usual = median_of_others(speeds[:, None], np.array([key[2] for key in keys], np.int64))[:, 0]
    slow = np.flatnonzero(speeds * ratio < usual)
    slowest = [keys[row] for row in slow[np.argsort(speeds[slow] / usual[slow])][:MAX_SLOW_LINKS]]
    return [
        {
            "source": key[0],
            "target": key[1],
            "link": LinkType(key[2]).name,
            "gb_per_second": round(totals[key], 2),
        }
        for key in slowest
    ]
