"""What a job's logs say of how its ranks ended. None means that no line told."""

import msgspec

from stream_svc.model.activity import Exit

# PyTorch's name for the group of all ranks.
DEFAULT_GROUP = "0"


class LoggedCall(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The oldest call in which a rank ran into a timeout."""

    group: str | None = None  # only a name that is the same on all members
    seq: int | None = None
    op: int = 0  # `ops.Op`
    elements: int | None = None  # of the larger of its input and output
    start_ns: int | None = None
    peer: int | None = None  # whom it waited for: a place in `group`, or a rank without one. Itself: its card


class LoggedRank(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One log's word on one rank. A later one from the same log replaces it."""

    path: str
    rank: int
    written_ns: int  # when the file last changed. The lines' own times are local, in an unknown zone
    is_guessed: bool = False  # the lines give a place in some group, which was taken for the rank
    is_withdrawn: bool = False  # the log has gone on to another run
    is_abridged: bool = False  # the log leaves out repeated lines, so a rank's silence means nothing
    node: str | None = None
    device: int | None = None
    world_size: int | None = None
    places: dict[str, int] = {}  # its own, by group
    call: LoggedCall | None = None
    launched: int | None = None  # the last call that it launched in the default group
    completed: int | None = None
    exit: Exit | None = None
