"""The HCCL_ALGO variable.

value  = levels | entry { "/" entry }
entry  = op "=" levels
levels = item { ";" item }
item   = ("level0" | "level1" | "level2" | "level3") ":" word
"""

from collections.abc import Collection
from typing import NamedTuple

from stream_svc.model.errors import InputError
from stream_svc.model.text import clipped
from stream_svc.topology.hccl.names import AlgoRequest, HcclOp


class Levels(NamedTuple):
    level0: AlgoRequest = AlgoRequest.DEFAULT
    level1: AlgoRequest = AlgoRequest.DEFAULT
    level2: AlgoRequest = AlgoRequest.DEFAULT
    level3: AlgoRequest = AlgoRequest.DEFAULT  # HCCL accepts it and uses it nowhere

    def __str__(self) -> str:
        return ";".join(f"{level}:{word}" for level, word in self._asdict().items() if word)

    @property
    def effective(self) -> tuple[AlgoRequest, ...]:
        """Without what asks for nothing: `NA`, and level 3."""
        return tuple(AlgoRequest.DEFAULT if word is AlgoRequest.NA else word for word in self[:3])


# `allgather` and `reducescatter` do not reach the _V ops, whatever the user guide says.
OP_WORDS = {
    "broadcast": (HcclOp.BROADCAST,),
    "allreduce": (HcclOp.ALLREDUCE,),
    "reduce": (HcclOp.REDUCE,),
    "send": (HcclOp.SEND,),
    "receive": (HcclOp.RECEIVE,),
    "allgather": (HcclOp.ALLGATHER,),
    "reducescatter": (HcclOp.REDUCE_SCATTER,),
    "alltoall": (HcclOp.ALLTOALL, HcclOp.ALLTOALLV, HcclOp.ALLTOALLVC),
    "gather": (HcclOp.GATHER,),
    "scatter": (HcclOp.SCATTER,),
    "sendrecv": (HcclOp.BATCH_SEND_RECV,),
}
_WORDS = [request.value for request in AlgoRequest if request]
_MAX_QUOTED_CHARS = 60  # keeps an error to one readable line


class Requests(NamedTuple):
    others: Levels = Levels()
    by_op: tuple[tuple[HcclOp, Levels], ...] = ()

    def __str__(self) -> str:
        """As a value of HCCL_ALGO, which cannot mix its two forms."""
        if not self.by_op:
            return str(self.others)
        entries = {word: str(self.of(ops[0])) for word, ops in OP_WORDS.items()}
        return "/".join(f"{word}={levels}" for word, levels in entries.items() if levels)

    def of(self, op: int) -> Levels:
        return next((levels for named, levels in self.by_op if named == op), self.others)

    def replacing(self, op: HcclOp, levels: Levels) -> "Requests":
        return Requests(self.others, tuple(sorted({**dict(self.by_op), op: levels}.items())))


NO_REQUESTS = Requests()


def parse_hccl_algo(value: str) -> Requests:
    """Accepts exactly what HCCL does. HCCL refuses to start a job on anything else."""
    value = value.replace(" ", "")
    if not value:
        return NO_REQUESTS
    entries = _pieces(value, "/")
    if "=" not in value and len(entries) == 1:
        return Requests(_levels(value))
    requests = NO_REQUESTS
    for entry in entries:
        if "=" not in entry:
            raise _fault(entry, "a setting for all ops must stand alone; name an op, as in `allreduce=`")
        word, text = _pair(entry, "=", "op=levels")
        _require_known(word, "op", OP_WORDS)
        levels = _levels(text)
        if levels.level0 is AlgoRequest.NULL:
            raise _fault(entry, "`level0:null` can only be set for all ops")
        for op in OP_WORDS[word]:
            requests = requests.replacing(op, levels)
    return requests


def _levels(text: str) -> Levels:
    found: dict[str, AlgoRequest] = {}
    for item in _pieces(text, ";"):
        level, word = _pair(item, ":", "levelN:algorithm")
        _require_known(level, "level", Levels._fields)
        _require_known(word, "algorithm", _WORDS)
        if level in found:
            raise _fault(item, f"{level} is given twice")
        found[level] = AlgoRequest(word)
    return Levels(**found)


def _pieces(text: str, separator: str) -> list[str]:
    pieces = text.split(separator)
    if "" in pieces:
        raise _fault(text, f"there is nothing on one side of a `{separator}`")
    return pieces


def _pair(text: str, separator: str, form: str) -> list[str]:
    pieces = _pieces(text, separator)
    if len(pieces) != 2:
        raise _fault(text, f"expected {form}")
    return pieces


def _require_known(word: str, kind: str, known: Collection[str]) -> None:
    if word not in known:
        raise _fault(word, f"unknown {kind}; use one of {', '.join(known)} (case matters)")


def _fault(piece: str, cause: str) -> InputError:
    return InputError(f"HCCL_ALGO: `{clipped(piece, _MAX_QUOTED_CHARS)}`: {cause}")
