"""PyPTO's rule that no two ASSEMBLE ops write the same element, and what its verdict leaves unsaid."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Literal

import msgspec
import numpy as np

from stream_svc.kernels.boxes import Integers, first_pair, overlapping_pairs

# Pairs listed for one tensor. One wrong offset in a loop makes thousands that all say the same.
MAX_PAIRS = 20
DYNAMIC = -1

Scalar = int | None  # None: a symbol or an expression, known only at run time
Failure = Literal["overlap", "missing_attribute", "rank_mismatch"]
Skip = Literal["other_producer", "symbolic_offset", "partial_valid_shape", "symbolic_valid_shape"]
Doubt = Literal["symbolic_offset", "partial_valid_shape"]


class Producer(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    """An op that writes a tensor. `shape` and `valid_shape` are those of its input."""

    opmagic: int
    is_assemble: bool = True
    shape: tuple[int, ...] = ()
    offset: tuple[int, ...] | None = None  # None: the op has no attribute
    dynamic_offset: tuple[Scalar, ...] = ()
    valid_shape: tuple[Scalar, ...] = ()
    source: str | None = None

    @property
    def doubt(self) -> Doubt | None:
        """Why the static box may not be what the op writes.

        A symbolic valid shape is no such reason. Nearly every real piece has one, to clip the last tile, and
        it writes its whole box whenever the tile is full.
        """
        if None in self.dynamic_offset:
            return "symbolic_offset"
        if not self.valid_shape:
            return None
        is_full = len(self.valid_shape) == len(self.shape) and all(
            valid in (None, size) for valid, size in zip(self.valid_shape, self.shape, strict=True)
        )
        return None if is_full else "partial_valid_shape"


class Tensor(msgspec.Struct, frozen=True):
    magic: int
    producers: list[Producer]  # in ascending opmagic


class Piece(msgspec.Struct, frozen=True, omit_defaults=True):
    opmagic: int
    shape: tuple[int, ...]
    offset: tuple[int, ...] | None
    source: str | None = None
    doubt: Doubt | None = None


class Pair(msgspec.Struct, frozen=True):
    earlier: Piece
    later: Piece
    uncertain: bool


class AssembleVerdict(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the compiler says. `later` is the op at which it stops."""

    ok: bool
    reason: Failure | None = None
    tensor: int | None = None
    earlier: Piece | None = None
    later: Piece | None = None


class AssembleFault(msgspec.Struct, frozen=True):
    """A tensor that fails the rule, whether or not the compiler gets as far as it."""

    verdict: AssembleVerdict
    pairs: list[Pair]
    more_pairs: bool

    @property
    def uncertain(self) -> bool:
        return self.verdict.reason == "overlap" and all(pair.uncertain for pair in self.pairs)


class FunctionCheck(msgspec.Struct):
    name: str
    assemble_ops: int = 0
    assembled_tensors: int = 0
    multi_piece_tensors: int = 0
    faults: list[AssembleFault] = []
    skipped: dict[int, Skip] = {}  # assembled tensors that the compiler does not judge
    uncertain: dict[int, Doubt] = {}  # those that it judges by a box that may not be the real one

    @property
    def verdict(self) -> AssembleVerdict:
        return self.faults[0].verdict if self.faults else AssembleVerdict(ok=True)


def check_function(name: str, tensors: Sequence[Tensor]) -> FunctionCheck:
    check = FunctionCheck(name)
    for tensor in sorted(tensors, key=lambda tensor: tensor.magic):
        pieces = [producer for producer in tensor.producers if producer.is_assemble]
        if not pieces:
            continue
        check.assemble_ops += len(pieces)
        check.assembled_tensors += 1
        check.multi_piece_tensors += len(pieces) > 1
        if skip := _reason_to_skip(tensor.producers):
            check.skipped[tensor.magic] = skip
            continue
        if len(pieces) > 1 and (doubt := next(filter(None, (piece.doubt for piece in pieces)), None)):
            check.uncertain[tensor.magic] = doubt
        if fault := _judge(tensor.magic, pieces):
            check.faults.append(fault)
    return check


def _reason_to_skip(producers: list[Producer]) -> Skip | None:
    for producer in producers:
        if not producer.is_assemble:
            return "other_producer"
        if producer.offset is None:
            return None
        if producer.dynamic_offset and None not in producer.dynamic_offset:
            return None  # the compiler's early return: it examines nothing after this
        if producer.doubt:
            return producer.doubt
        if None in producer.valid_shape:
            return "symbolic_valid_shape"
    return None


def _judge(magic: int, pieces: list[Producer]) -> AssembleFault | None:
    boxes: list[Producer] = []
    malformed: AssembleVerdict | None = None
    reached = len(pieces)  # how many boxes the compiler sees before a malformed op stops it
    for piece in pieces:
        if piece.offset is not None and (DYNAMIC in piece.offset or DYNAMIC in piece.shape):
            continue
        if piece.offset is not None and len(piece.offset) == len(piece.shape):
            boxes.append(piece)
        elif malformed is None:
            reason: Failure = "missing_attribute" if piece.offset is None else "rank_mismatch"
            malformed = AssembleVerdict(False, reason, magic, later=_piece(piece))
            reached = 0 if _fails_on_admission(piece, pieces) else len(boxes)
    pairs = list(islice(_pairs(boxes), MAX_PAIRS + 1))
    verdict = (_first_overlap(magic, boxes[:reached]) if pairs else None) or malformed
    if verdict is None:
        return None
    listed = sorted(pairs[:MAX_PAIRS], key=lambda p: (p.uncertain, p.later.opmagic, p.earlier.opmagic))
    return AssembleFault(verdict, listed, len(pairs) > MAX_PAIRS)


def _fails_on_admission(piece: Producer, pieces: list[Producer]) -> bool:
    """Whether the compiler misses this attribute before it has compared any box."""
    return piece.offset is None and not any(each.dynamic_offset for each in pieces[: pieces.index(piece)])


def _first_overlap(magic: int, boxes: list[Producer]) -> AssembleVerdict | None:
    found = [
        (group[pair[0]], group[pair[1]]) for group in _by_rank(boxes) if (pair := first_pair(*_bounds(group)))
    ]
    if not found:
        return None
    earlier, later = min(found, key=lambda pair: pair[1].opmagic)
    return AssembleVerdict(False, "overlap", magic, _piece(earlier), _piece(later))


def _pairs(boxes: list[Producer]) -> Iterator[Pair]:
    """Certain pairs come first, so that placeholder offsets cannot crowd them out of a limited list."""
    certain = [box for box in boxes if not box.doubt]
    yield from _sweep(certain)
    if len(certain) < len(boxes):
        yield from (pair for pair in _sweep(boxes) if pair.uncertain)


def _sweep(boxes: list[Producer]) -> Iterator[Pair]:
    for group in _by_rank(boxes):
        for one, two in overlapping_pairs(*_bounds(group)):
            earlier, later = _piece(group[one]), _piece(group[two])
            yield Pair(earlier, later, bool(earlier.doubt or later.doubt))


def _by_rank(boxes: list[Producer]) -> list[list[Producer]]:
    """Boxes of different rank never overlap."""
    groups = defaultdict(list)
    for box in boxes:
        groups[len(box.shape)].append(box)
    return [group for group in groups.values() if len(group) > 1]


def _bounds(boxes: list[Producer]) -> tuple[Integers, Integers]:
    starts = np.array([box.offset for box in boxes], np.int64)
    return starts, starts + np.array([box.shape for box in boxes], np.int64) - 1


def _piece(producer: Producer) -> Piece:
    return Piece(producer.opmagic, producer.shape, producer.offset, producer.source, producer.doubt)
