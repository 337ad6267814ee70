"""Compares a reported algorithm with the configured one. What cannot be known is never a mismatch."""

from typing import Literal, NamedTuple

from stream_svc.topology.hccl.communicator import Communicator, asks_for_ahc
from stream_svc.topology.hccl.configurator import Choice, ConfigurationError, configure
from stream_svc.topology.hccl.names import AlgoRequest, Device, HcclOp, Outer, Triple, parse_reported
from stream_svc.topology.hccl.prediction import possible_triples
from stream_svc.topology.hccl.situation import Situation

Result = Literal["match", "runtime_override", "unknown", "mismatch"]
_KINDEST_FIRST: tuple[Result, ...] = ("match", "runtime_override", "unknown", "mismatch")


class Verdict(NamedTuple):
    result: Result
    reason: str
    view: Communicator | None = None  # the one that the expectation comes from
    expected: Triple | None = None


def judge(situation: Situation, op: HcclOp, reported: str | None) -> Verdict:
    if missing := _missing(situation):
        return Verdict("unknown", missing)
    levels = parse_reported(reported or "")
    verdicts = [
        _against(view, op, levels, situation.cards_known)
        for chip in situation.chips or ()
        for view in situation.views(chip)
    ]
    if levels is None and len({str(verdict.expected) for verdict in verdicts}) > 1:
        return Verdict("unknown", "the chip may be a 910B or a 910_93; give --chip")
    return min(verdicts, key=lambda verdict: _KINDEST_FIRST.index(verdict.result))


def explain(view: Communicator, choice: Choice) -> str:
    """The reasons for the levels in use."""
    if len(choice.reasons) == 1:
        return choice.reasons[0]
    return "; ".join(choice.reasons[level] for level in levels_in_use(view) or [0])


def levels_in_use(view: Communicator) -> list[int]:
    sizes = view.inputs.per_module, view.inputs.modules, view.pods
    return [level for level, size in enumerate(sizes) if size > 1]


def _missing(situation: Situation) -> str | None:
    if situation.chips is None:
        return "the chip is not known; give --chip"
    if not situation.chips:
        return "there is no model of the choice on these chips"
    if situation.shape is None:
        return "the servers of some members are not known; give --rank-table"
    if situation.requests is None:
        return "HCCL_ALGO is not known, or differs between the members; give --hccl-algo ('' if it is unset)"
    return None


def _against(view: Communicator, op: HcclOp, levels: tuple[str, ...] | None, cards_known: bool) -> Verdict:
    try:
        choice = configure(view.inputs).get(op)
    except ConfigurationError as error:
        return Verdict("unknown", f"HCCL would refuse this group as it is described: {error}")
    result: Result
    if levels is None:
        result, reason = "unknown", "no algorithm of HCCL's was reported"
    elif _agrees(view, op, choice.triple, levels):
        result, reason = "match", explain(view, choice)
    elif view.inputs.device is Device.A3 and any(
        _agrees(view, op, triple, levels) for triple in possible_triples(view, op)
    ):
        result, reason = "runtime_override", "the AI CPU reports what a call ran, and the operator chose this"
    elif not cards_known:
        result, reason = "unknown", "the cards of some members are not known; give --rank-table"
    elif _depends_on_unseen_pods(view):
        result, reason = "unknown", "the choice depends on the super pods; give --rank-table"
    else:
        result, reason = "mismatch", explain(view, choice)
    return Verdict(result, reason, view, choice.triple)


def _agrees(view: Communicator, op: HcclOp, triple: Triple, levels: tuple[str, ...]) -> bool:
    accepted = [{name} for name in triple.profile_names]
    if triple.level2 is Outer.NHR and view.inputs.requests.of(op).level2 is not AlgoRequest.NHR:
        accepted[2].add("RING" if view.pods in (1, 3, 5, 6, 7) else "HD")  # the default of older releases
    return all(levels[level] in accepted[level] for level in levels_in_use(view) if level < len(levels))


def _depends_on_unseen_pods(view: Communicator) -> bool:
    inputs = view.inputs
    unseen = inputs.device is Device.A3 and view.pods == 0 and view.servers > 1
    return unseen and (inputs.module_asym or asks_for_ahc(inputs.requests))
