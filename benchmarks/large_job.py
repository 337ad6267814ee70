"""What the sidecars of a simulated job send, window by window, made without reading any file.

Nodes have 8 ranks (tp=8, one replica a node). Each rank makes 50 collectives and one step a second, 46 of
them within its node, and one rank is slow. The job has run for a while when the aggregator connects.
"""

import functools

import numpy as np

from stream_svc.analysis.calls.batch import CallTables
from stream_svc.analysis.node.settling import MIN_WORLD_SIZE, settle
from stream_svc.model.activity import Exit
from stream_svc.model.job import Group, LayoutHint, RankInfo, group_key
from stream_svc.model.ops import Op
from stream_svc.model.summary import (
    CALLS,
    POSITIONS,
    STEP_HISTORY,
    STEPS,
    TABLES,
    CollectiveTotal,
    RankProgress,
    Summary,
    Totals,
)
from stream_svc.service.sidecar.worker import SNAPSHOT_S
from stream_svc.transport import messages
from stream_svc.transport.codec import encode_summary
from stream_svc.transport.topics import MessageKind, Topics

CARDS, CALLS_PER_S, DP_CALLS_PER_S, WINDOW_S = 8, 50, 4, 5
TP_CALLS_PER_S = CALLS_PER_S - DP_CALLS_PER_S
SLOW_RANK, SLOWDOWN = 13, 1.4
DRAWN_NODES = 64  # the slow rank is in the first half, and the second half is repeated
SECOND, MS = 10**9, 10**6
COMPUTE_NS, JITTER = 12 * MS, 0.02
STARTED_NS = 1_790_000_000 * SECOND
TOPICS = Topics()


class LargeJob:
    """Without `settles`, its sidecars send every call, as those of the first release do."""

    def __init__(self, nodes, name="large", *, window_s=WINDOW_S, settles=True, has_finished=False):
        self.nodes, self.name, self.window_s = nodes, name, window_s
        self.first_window = STEP_HISTORY // window_s + 1
        self._exit = Exit(code=0) if has_finished else None
        self._settles = settles and nodes * CARDS >= MIN_WORLD_SIZE
        self._drawn = {}

    def calls_until(self, window):
        return (window + 1) * CALLS_PER_S * self.window_s * CARDS * self.nodes

    def introductions(self):
        """Topics and payloads: the snapshots that answer a new aggregator."""
        return [self._snapshot(node, self.first_window - 1) for node in range(self.nodes)]

    def window(self, window):
        """Each node sends a heartbeat and a summary, and a snapshot once a minute."""
        sent, every = [], int(SNAPSHOT_S / self.window_s)
        for node in range(self.nodes):
            sent += [self.heartbeat(node, window - 1), self._summary(node, window)]
            if node % every == window % every:
                sent.append(self._snapshot(node, window))
        return sent

    def heartbeat(self, node, window):
        beat = messages.Heartbeat(v=messages.VERSION, epoch=1, sequence=window + 1)
        return self._topic(MessageKind.HEARTBEAT, node), messages.encode(beat)

    def _topic(self, kind, node):
        return TOPICS.of_job(kind, f"{self.name}-node{node}", self.name)

    def _summary(self, node, window):
        summary = self._state(node, window, self.window_s)
        summary.strings = ["MESH-RING-NHR"]
        for name, rows in self._call_tables(node, window).items():
            setattr(summary, name, rows)
        return self._topic(MessageKind.SUMMARY, node), encode_summary(summary)

    def _call_tables(self, node, window):
        """Drawn for a few nodes, and relabelled for the others."""
        like = node if node < DRAWN_NODES else DRAWN_NODES // 2 + node % (DRAWN_NODES // 2)
        if (like, window) not in self._drawn:
            groups = self._groups(like)
            calls = _calls(like, window, self.window_s, groups)
            tables = (
                settle(calls, {group.key: group for group in groups}, _steps(like, 1, 1))[:3]
                if self._settles
                else [calls]
            )
            self._drawn[like, window] = dict(zip(CallTables._fields, tables, strict=False))
        tables = {name: TABLES[name].copy(rows) for name, rows in self._drawn[like, window].items()}
        for rows in tables.values():
            rows["rank"] += (node - like) * CARDS
            rows["group"][rows["group"] == group_key(f"tp{like}")] = group_key(f"tp{node}")
        return tables

    def _snapshot(self, node, window):
        summary = self._state(node, window, STEP_HISTORY)
        stated = {"world_size": self.nodes * CARDS, "layout": LayoutHint(tp=CARDS, dp=self.nodes)}
        summary.ranks = [
            RankInfo(rank=rank, node=summary.node, device=rank % CARDS, **stated)
            for rank in _ranks(node).tolist()
        ]
        summary.groups = self._groups(node)
        return self._topic(MessageKind.SNAPSHOT, node), encode_summary(summary)

    def _groups(self, node):
        return [_group(f"tp{node}", _ranks(node).tolist()), *self._dp_groups]

    @functools.cached_property
    def _dp_groups(self):
        return [_group(f"dp{card}", range(card, self.nodes * CARDS, CARDS)) for card in range(CARDS)]

    def _state(self, node, window, step_count):
        """What summaries and snapshots both hold."""
        ranks, steps_done = _ranks(node), (window + 1) * self.window_s
        end_ns, total = STARTED_NS + steps_done * SECOND, (window + 1) * CALLS_PER_S * self.window_s * CARDS
        buckets = [0, 0, 0, total, 0, 0, 0, 0, 0, 0]
        sums = CollectiveTotal(
            "all_reduce", "MESH-RING-NHR", "tp", total, total << 24, total * 8 * MS, buckets
        )
        keys = np.array([group.key for group in self._groups(node)], np.uint64)
        return Summary(
            job=self.name,
            node=f"{self.name}-node{node}",
            epoch=1,
            sequence=window + 1,
            totals=Totals(records={"task_start": 40 * total, "task_end": 40 * total}, collectives=[sums]),
            last_data_s=end_ns / SECOND,
            progress=[
                RankProgress(rank=rank, progress_ns=end_ns, exit=self._exit) for rank in ranks.tolist()
            ],
            steps=_steps(node, steps_done, step_count),
            positions=POSITIONS.rows(
                2 * CARDS,
                rank=np.tile(ranks, 2),
                group=np.concatenate([keys[1:], keys[:1].repeat(CARDS)]),
                seq=np.repeat([steps_done * DP_CALLS_PER_S - 1, steps_done * TP_CALLS_PER_S - 1], CARDS),
            ),
        )


def _ranks(node):
    return np.arange(node * CARDS, (node + 1) * CARDS)


def _group(name, ranks):
    return Group(key=group_key(name), name=name, role=name[:2], ranks=tuple(ranks), size=len(ranks))


def _compute_ns(node):
    return COMPUTE_NS * np.where(_ranks(node) == SLOW_RANK, SLOWDOWN, 1)


def _steps(node, until, count):
    """A step is the same in each message that holds it."""
    noise = np.random.default_rng(node).normal(1, JITTER / np.sqrt(CALLS_PER_S), (until, CARDS))[-count:]
    own = (CALLS_PER_S * _compute_ns(node) * noise).T.ravel()
    serial = np.tile(np.arange(until - count, until), CARDS)
    return STEPS.rows(
        len(own),
        rank=np.repeat(_ranks(node), count),
        serial=serial,
        step=serial,
        end_ns=STARTED_NS + (serial + 1) * SECOND,
        span_ns=SECOND,
        own_ns=own,
        device_ns=own * 0.95,
        overlapped_ns=0,
        gap_before_calls_ns=0,
        tasks=2000,
        calls=CALLS_PER_S,
        mix=1 << Op.ALL_REDUCE,
    )


def _calls(node, window, window_s, groups):
    """Every call ends on all its members at once, after the slow rank's arrival if that is one of them."""
    count = CALLS_PER_S * window_s
    chance, shape = np.random.default_rng([node, window]), (CARDS, count)
    keys = np.array([group.key for group in groups], np.uint64)
    number = np.arange(count) + window * count
    step, place = np.divmod(number, CALLS_PER_S)
    is_dp = place >= TP_CALLS_PER_S
    seq = np.where(is_dp, step * DP_CALLS_PER_S + place - TP_CALLS_PER_S, step * TP_CALLS_PER_S + place)
    compute, period_ns = _compute_ns(node)[:, None] * chance.normal(1, JITTER, shape), SECOND // CALLS_PER_S
    return CALLS.rows(
        compute.size,
        rank=np.repeat(_ranks(node), count),
        group=np.where(is_dp, keys[1:, None], keys[0]).ravel(),
        seq=np.tile(seq, CARDS),
        end_ns=(STARTED_NS + (number + 1) * period_ns + chance.integers(0, 20_000, shape)).ravel(),
        duration_ns=(period_ns - compute).ravel(),
        bytes=np.tile(np.where(is_dp, 1 << 28, 1 << 24), CARDS),
        algorithm=0,
        op=Op.ALL_REDUCE,
    )
