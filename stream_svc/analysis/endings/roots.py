"""The smallest explanation of a job's waits.

Whatever could hold up a wait without being held up itself is a possible root: a rank that is in no call, a
call whose members disagree, a cycle. A root that the data proves is always named. Of the others, only those
that are needed are: a rank that seems absent may merely have lost a line, or its dump.
"""

import enum
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass, field, replace

from stream_svc.analysis import thresholds
from stream_svc.analysis.endings.fates import Fate
from stream_svc.analysis.endings.standings import OpenCall, Standing, StoppedJob
from stream_svc.analysis.endings.wait_graph import Wait, WaitGraph, reach_of
from stream_svc.model.findings import Cause
from stream_svc.model.ops import Op

# In the other ops, such as an all-to-all or a gather, members may bring different amounts.
_EQUAL_SIZES = (Op.ALL_REDUCE, Op.ALL_GATHER, Op.REDUCE_SCATTER, Op.BROADCAST, Op.REDUCE)


class Proof(enum.IntEnum):
    """How well the data shows that a root is one."""

    NONE = 0  # it looks like those who wait
    UNRECORDED = 1
    UNLOGGED = 2  # the logs cover it and hold no timeout of it, but it may have been killed before its own
    ABSENT = 3  # its recording shows no call
    SHORT = 4  # and has less work than those who arrived
    ELSEWHERE = 5  # and its stack, its work or its silence show where it is
    CERTAIN = 6


@dataclass(frozen=True, kw_only=True)
class Root:
    ranks: frozenset[int]  # empty where the data cannot tell whose fault it is
    cause: Cause
    proof: Proof
    explains: int  # waits, as bits
    sides: list[list[int]] = field(default_factory=list)  # the ranks in each of the calls that disagree
    is_sure: bool = True


@dataclass(frozen=True)
class Explanation:
    graph: WaitGraph
    roots: list[Root]  # the one that explains most comes first
    is_sure: bool

    @property
    def ranks(self) -> list[int]:
        return sorted({rank for root in self.roots for rank in root.ranks})


def explain(job: StoppedJob, waiters: Mapping[int, Standing], working: Set[int] = frozenset()) -> Explanation:
    """`working` is the ranks that are seen to advance."""
    graph = WaitGraph(job, waiters)
    possible = [*_in_calls(job, graph), *_Absences(job, graph, working).roots()]
    possible += _cycles(job, graph, possible)
    possible.sort(key=lambda root: (-root.explains.bit_count(), -root.proof))
    chosen = [root for root in possible if root.proof == Proof.CERTAIN]
    unexplained = reach_of(graph.waits)
    for root in chosen:
        unexplained &= ~root.explains
    while len(chosen) < thresholds.MAX_ROOTS and (needed := _best(possible, unexplained)):
        chosen += needed
        unexplained &= ~needed[0].explains
    # A rank of which little is known may itself wait for one of which more is.
    enough = min(max((root.proof for root in chosen), default=Proof.NONE), Proof.ELSEWHERE)
    kept = sorted((root for root in chosen if root.proof >= enough), key=lambda r: -r.explains.bit_count())
    return Explanation(graph, kept, _is_sure(job, graph, kept, possible))


def _best(possible: list[Root], unexplained: int) -> list[Root]:
    """The root that explains most, with any that the data cannot tell from it."""
    best = max(
        possible, key=lambda root: ((root.explains & unexplained).bit_count(), root.proof), default=None
    )
    if best is None or not best.explains & unexplained:
        return []
    gain = best.explains & unexplained
    return [root for root in possible if root.explains & unexplained == gain and root.proof == best.proof]


def _is_sure(job: StoppedJob, graph: WaitGraph, kept: list[Root], possible: list[Root]) -> bool:
    if not kept or not all(root.is_sure for root in kept) or any(r.is_guessed for r in job.ranks.values()):
        return False
    proof = min(root.proof for root in kept)
    has_losses = any(each.progress.lost_calls for each in job.ranks.values())
    ranks = sorted(rank for root in kept for rank in root.ranks)
    if proof == Proof.CERTAIN or not ranks:
        return True
    if len(kept) > 1:
        if proof == Proof.UNRECORDED:  # a node's ranks are consecutive; files lost by chance are not
            return ranks[-1] - ranks[0] + 1 == len(ranks) >= thresholds.SMALLEST_NODE
        side_by_side = len({root.explains for root in kept}) == 1
        if side_by_side and proof == Proof.ELSEWHERE:
            return True
        return proof >= (Proof.SHORT if side_by_side else Proof.ELSEWHERE) and not has_losses
    [root] = kept
    if root.explains.bit_count() < possible[0].explains.bit_count() and (has_losses or proof < Proof.SHORT):
        return False
    if proof >= Proof.ABSENT and not has_losses:
        return True
    # What is missing of this rank may be a call: in which it waits for another, or in which all are stuck.
    rivals = {rank for each in possible if each.proof > Proof.NONE for rank in each.ranks}.difference(ranks)
    waits = [wait for rank in ranks for wait in graph.awaiting.get(rank, ())]
    if _shares_group(job, graph, ranks, rivals) or (rivals and not waits):
        return False
    # A rank that waits alone, or beside one that disagrees, may be the one in the wrong call.
    witnesses = [max(map(len, _sides(job, wait)), default=len(wait.ranks)) for wait in waits]
    if proof in (Proof.NONE, Proof.ABSENT) and has_losses:
        # One lost line makes any rank seem absent. Had it waited, it would have failed as the others did.
        all_failed = all(job.ranks[rank].is_victim for wait in waits for rank in wait.ranks)
        has_rival = any(wait.missing & rivals for wait in waits)
        return proof == Proof.ABSENT and max(witnesses, default=2) > 1 and all_failed and not has_rival
    # A rank that hangs often writes no dump, so among dumps its absence is a sign in itself.
    is_of_dumps = all(each.progress.is_dump for each in job.ranks.values())
    return proof != Proof.UNRECORDED or is_of_dumps or min(witnesses, default=len(graph.wait_of)) > 1


def _shares_group(job: StoppedJob, graph: WaitGraph, ranks: list[int], others: set[int]) -> bool:
    """Other than one of all ranks, where a call would have been seen on many."""
    for key in job.groups if others else ():
        members = graph.members(key)
        if len(members) < job.size and members & others and not members.isdisjoint(ranks):
            return True
    return False


def _in_calls(job: StoppedJob, graph: WaitGraph) -> Iterator[Root]:
    """The calls that cannot end, whoever may still come."""
    for wait in graph.waits:
        if wait.call is None:
            continue
        ranks, first = frozenset(wait.ranks), job.ranks[wait.ranks[0]]
        root = Root(
            ranks=frozenset(), cause="unknown", proof=Proof.NONE, explains=wait.reach | graph.open_ended
        )
        # A dump or a log says that the call is unfinished. A recording may have lost the line that ends it.
        stated = Proof.CERTAIN if first.progress.is_dump or not first.is_recorded else Proof.ABSENT
        if len(sides := _sides(job, wait)) > 1:
            yield _mismatch(job, wait, replace(root, cause="mismatch", proof=Proof.CERTAIN, sides=sides))
        elif wait.missing or wait.is_open_ended:
            continue
        elif 0 < len(wait.passed) < len(ranks):
            # A few got through a call that holds most: probably they made a smaller one.
            sides, ranks = [wait.ranks, sorted(wait.passed)], frozenset(wait.passed)
            yield replace(root, ranks=ranks, cause="mismatch", proof=stated, sides=sides, is_sure=False)
        elif wait.passed or wait.call.peer == first.rank:
            yield replace(root, ranks=ranks, cause="device", proof=stated)
        else:
            yield root


def _sides(job: StoppedJob, wait: Wait) -> list[list[int]]:
    """The ranks in a call by op and size, the most first. What is unknown agrees with the most."""
    calls: dict[int, OpenCall] = {rank: job.ranks[rank].calls[0] for rank in wait.ranks}
    if wait.call is None or wait.call.seq < 0:
        return []
    for column in ("op", "bytes", "elements"):
        sides: dict[int, list[int]] = defaultdict(list)
        for rank, call in calls.items():
            if getattr(call, column) > 0 and (column == "op" or call.op in _EQUAL_SIZES):
                sides[getattr(call, column)].append(rank)
        if len(sides) > 1:
            return sorted(sides.values(), key=len, reverse=True)
    return []


def _mismatch(job: StoppedJob, wait: Wait, root: Root) -> Root:
    most, *others = root.sides
    odd = frozenset(rank for side in others for rank in side)
    if len(most) > len(others[0]) and 2 * len(most) >= len(most) + len(odd):
        # The members that were not seen could still turn the count.
        return replace(root, ranks=odd, is_sure=len(most) > len(others[0]) + len(wait.missing) // 2)
    unusual = [side for side in root.sides if not job.is_usual(job.ranks[side[0]].calls[0])]
    if len(root.sides) == 2 and len(unusual) == 1:
        return replace(root, ranks=frozenset(unusual[0]), is_sure=False)
    # Sizes that all differ may be the shares of an uneven gather, which waits for a rank yet to come.
    ops = {job.ranks[side[0]].calls[0].op for side in root.sides}
    may_be_uneven = ops in ({Op.ALL_GATHER}, {Op.REDUCE_SCATTER})
    return replace(root, proof=Proof.NONE) if may_be_uneven and wait.missing else root


def _cycles(job: StoppedJob, graph: WaitGraph, others: list[Root]) -> Iterator[Root]:
    for waits in graph.cycles():
        # A rank that is in several calls at once can make a cycle seem, so a clear root comes first.
        if any(root.proof >= Proof.ELSEWHERE and root.explains & waits[0].bit for root in others):
            continue
        ranks = [job.ranks[rank] for wait in waits for rank in wait.ranks]
        may_be_over = any(
            each.calls[0].start_ns < (each.progress.progress_ns or 0) and not each.progress.is_dump
            for each in ranks
        )
        root = Root(
            ranks=frozenset(each.rank for each in ranks),
            cause="deadlock",
            proof=Proof.ABSENT if may_be_over else Proof.CERTAIN,
            explains=waits[0].reach | graph.open_ended,
            sides=sorted((wait.ranks for wait in waits), key=len, reverse=True),
            is_sure=not (may_be_over and any(each.progress.lost_calls for each in job.ranks.values())),
        )
        if len(sides := _sides_by_op(graph, waits[0])) > 1 and len(sides[0]) > len(sides[1]):
            odd = frozenset(rank for side in sides[1:] for rank in side)
            yield replace(root, ranks=odd, cause="mismatch", sides=sides)
        elif stray := _stray_call(graph, waits):
            yield replace(root, ranks=frozenset(stray.ranks), cause="mismatch")
        else:
            yield replace(root, is_sure=root.is_sure and all(len(wait.missing) == 1 for wait in waits))


def _sides_by_op(graph: WaitGraph, one: Wait) -> list[list[int]]:
    """HCCL's log numbers no call, so each member has a wait of its own, on one peer within the collective."""
    sides: dict[int, list[int]] = defaultdict(list)
    for wait in graph.waits:
        call = wait.call
        if (
            call
            and one.call
            and call.group == one.call.group
            and call.peer >= 0
            and call.op
            and not call.is_send
        ):
            sides[call.op] += wait.ranks
    return sorted(sides.values(), key=len, reverse=True)


def _stray_call(graph: WaitGraph, cycle: list[Wait]) -> Wait | None:
    """The call that most of its own group is not in, and without which nobody would wait in a circle."""

    def share(wait: Wait) -> float:
        return len(wait.ranks) / (len(wait.ranks) + len(wait.missing))

    least, *others = sorted(cycle, key=share)
    is_alone = share(least) < min(0.5, *map(share, others))
    return least if is_alone and not graph.has_cycle(others) else None


class _Absences:
    """The ranks that are in no known call, as roots."""

    def __init__(self, job: StoppedJob, graph: WaitGraph, working: Set[int]) -> None:
        self._job, self._graph, self._working = job, graph, working
        waiters = [job.ranks[rank] for rank in graph.wait_of]
        self._waiting_stacks = {each.frames for each in waiters if each.frames}
        self._waiting_phases = {None, *(each.progress.phase for each in waiters)}
        self._longest_s = max((each.still_s for each in waiters), default=0)
        self._only_logs = job.has_only_logs
        self._logged = range(min(job.ranks), max(job.ranks)) if self._only_logs else range(0)
        self._least_work_s = {
            wait: min(job.ranks[rank].worked_s for rank in wait.ranks) for wait in graph.waits
        }

    def roots(self) -> Iterator[Root]:
        job, graph = self._job, self._graph
        absent = {*range(job.size), *graph.awaiting} - graph.wait_of.keys()
        left = {rank for rank in absent if rank in job.ranks and job.ranks[rank].fate == Fate.LEFT}
        if left and (root := self._leavers(left)):
            yield root
        absent -= left
        # Many ranks of a node fall silent for one reason.
        on_node = Counter(each.info.node for each in job.ranks.values())
        together: dict[str | int, list[int]] = defaultdict(list)
        for rank in sorted(absent):
            node = job.ranks[rank].info.node if rank in job.ranks else None
            together[job.unreachable.get(rank) or node or rank].append(rank)
        for place, ranks in together.items():
            if ranks[0] in job.unreachable:
                yield self._root(ranks, "unreachable", Proof.UNLOGGED)
            elif isinstance(place, str) and len(ranks) == on_node[place] < len(job.ranks):
                yield from self._whole_node(ranks)
            else:
                yield from map(self._single, ranks)
        for rank in graph.wait_of.keys() & graph.awaiting.keys():
            if graph.wait_of[rank].is_open_ended:  # it waits, but perhaps not where the others do
                yield replace(self._root([rank], "unknown", Proof.NONE), is_sure=False)

    def _root(self, ranks: list[int], cause: Cause, proof: Proof) -> Root:
        explains = self._graph.held_up_by(ranks) | self._graph.open_ended
        return Root(ranks=frozenset(ranks), cause=cause, proof=proof, explains=explains)

    def _leavers(self, left: set[int]) -> Root | None:
        root, waiters = self._root(sorted(left), "exited", Proof.CERTAIN), sorted(self._graph.wait_of)
        if not root.explains:
            return None
        if len(left) <= len(waiters):
            return root
        # Most ranks were done, so it is the others that made a call too many.
        sides, is_sure = [sorted(left), waiters], bool(self._graph.held_up_by(left))
        return replace(root, ranks=frozenset(waiters), cause="mismatch", sides=sides, is_sure=is_sure)

    def _whole_node(self, ranks: list[int]) -> list[Root]:
        """On a shared file system, a dead node shows as ranks whose heartbeats stop."""
        if all(self._fell_silent(self._job.ranks[rank]) for rank in ranks):
            return [self._root(ranks, "unreachable", Proof.ELSEWHERE)]
        parts = sorted(map(self._single, ranks), key=lambda root: root.proof)
        weakest = parts[0]
        if weakest.proof != parts[-1].proof and (weakest.proof < Proof.ABSENT or len(parts) == 2):
            return parts  # some of them may only have lost a line
        return [replace(self._root(ranks, weakest.cause, weakest.proof), is_sure=weakest.is_sure)]

    def _fell_silent(self, rank: Standing) -> bool:
        return bool(rank.progress.heartbeat_ns) and not rank.exit and rank.still_s < self._longest_s / 2

    def _single(self, rank: int) -> Root:
        standing, waits = self._job.ranks.get(rank), self._graph.awaiting.get(rank, [])
        if standing is None:
            proof = Proof.UNLOGGED if rank in self._logged else Proof.UNRECORDED
            cause: Cause = "unknown" if self._only_logs else "unreachable"
            return replace(self._root([rank], cause, proof), is_sure=not self._only_logs)
        if not standing.is_recorded:
            if any(wait.call and wait.call.group in standing.positions for wait in waits):
                return self._root([rank], "host", Proof.SHORT)
            is_named = any(wait.call and wait.call.peer == rank for wait in waits)
            return replace(
                self._root([rank], "unknown", Proof.UNLOGGED), is_sure=is_named or not self._only_logs
            )
        if standing.progress.is_dump:
            return self._root([rank], "host", Proof.CERTAIN if waits else Proof.ABSENT)
        if rank in self._working or standing.worked_s - self._work_before(waits) >= self._job.long_s:
            return self._root([rank], "host", Proof.ELSEWHERE)
        cause = "host" if standing.frames else "unknown"
        if standing.frames in self._waiting_stacks or standing.progress.phase == "startup":
            return self._root([rank], cause, Proof.NONE)
        if (
            (standing.frames and self._waiting_stacks)
            or standing.progress.phase not in self._waiting_phases
            or self._fell_silent(standing)
        ):
            return self._root([rank], cause, Proof.ELSEWHERE)
        is_short = standing.worked_s < thresholds.WORK_BEFORE_ARRIVAL * self._work_before(waits)
        return self._root([rank], cause, Proof.SHORT if is_short else Proof.ABSENT)

    def _work_before(self, waits: list[Wait]) -> float:
        return min((self._least_work_s[wait] for wait in waits), default=0)
