"""What a kind of input provides. Everything here blocks, and runs in one worker thread."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, TypeVar, cast

from stream_svc.model.communication_kernels import ExtraKernels
from stream_svc.model.reading import Reading
from stream_svc.model.state import Shape
from stream_svc.sources.files.names import is_temporary
from stream_svc.sources.read_ahead import Parse, ReadAhead

_Shared = TypeVar("_Shared")


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    rank_map: Mapping[str, int] = field(default_factory=dict)  # `--rank-map`, for `mapped_rank`
    communication_kernels: ExtraKernels = ()  # `--communication-kernels`
    node: str | None = None  # this machine, when the files are being written on it
    job_of: Callable[[Path], str | None] = lambda path: None  # where an input's path tells its job
    # Each task's type and ids, and the name of its collective. Only a listing needs them.
    task_details: bool = True
    read_ahead: ReadAhead = field(default_factory=ReadAhead)
    _shared: dict[type, object] = field(default_factory=dict, init=False, repr=False, compare=False)

    def shared(self, kind: type[_Shared]) -> _Shared:
        """The one instance of a class that all readers with these options have in common."""
        return cast(_Shared, self._shared.setdefault(kind, kind()))


@dataclass(kw_only=True)
class ReadResult(Reading):
    behind_bytes: int = 0  # on disk and not yet read; above 0, poll again at once
    position_ns: int | None = None  # how far the data has been read, so that ranks can advance together
    finished: bool = False  # nothing more will come


class Reader(Protocol):
    """Follows one input. It keeps no file open between polls, and writes to none."""

    def poll(self, *, final: bool) -> ReadResult:
        """Read a bounded piece of what is new; a poll that finds nothing costs a few `stat` calls.

        With `final` nobody is writing any more: on reaching the end, give up on what is incomplete,
        count it, and finish. Bad input goes into the stats and raises nothing. Without `final`, a file that
        cannot be opened may raise OSError, and the poll is then repeated until it can.
        """

    def save(self) -> Shape:
        """All that is needed to go on after the last poll, neither losing nor repeating a record."""

    def load(self, state: Any) -> None:
        """Takes the shape that `save` gives, and says which in its annotation."""


@dataclass(frozen=True)
class Folder:
    """A listing, made again whenever the folder changes."""

    path: Path
    files: tuple[str, ...]
    folders: tuple[str, ...]
    named: frozenset[str] | None = None  # by the user, there yet or not: leave their neighbours unread

    @property
    def whole(self) -> bool:
        return self.named is None

    @property
    def lasting_files(self) -> list[str]:
        """Without temporary files, which would be read again once renamed, unless the user named them."""
        return [name for name in self.files if not (self.whole and is_temporary(name))]


@dataclass(frozen=True, kw_only=True)
class Claim:
    """An input. A claim whose kind and path are already known is ignored."""

    path: Path
    open: Callable[[ReadOptions], Reader]
    covers: tuple[str, ...]  # entries of the folder that it reads; no other kind is offered these files
    # A file whose head tells this input from a later one at its path, where the reader itself cannot.
    birthmark: Path | None = None
    fills_folder: bool = False  # new files keep coming there, and all are its own
    # What its reader will ask of `ReadOptions.read_ahead`, if nobody is writing.
    parses: Callable[[ReadOptions], Iterable[Parse[Any]]] = lambda options: ()


@dataclass(frozen=True, kw_only=True)
class InputKind:
    """The walker offers every folder under a source to each kind, by falling priority.

    It descends into all folders, claimed or not, so that kinds can lie inside each other.
    """

    name: str
    priority: int  # where two inputs hold the same run, the higher is read first, and counts
    claim: Callable[[Folder], Iterable[Claim]]
    may_rest: bool = False  # it is read more cheaply in large pieces, and never has news that cannot wait
