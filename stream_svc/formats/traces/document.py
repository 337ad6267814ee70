"""A whole file, as its parser is given it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PurePath

from stream_svc.formats.text import to_utf8
from stream_svc.formats.values import rank_number

_RANK_IN_NAME = re.compile(r"rank[-_]?(\d{1,9})(?!\d)", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class Document:
    path: str
    data: bytes  # unpacked
    origin: str
    rank_map: Mapping[str, int] = field(default_factory=dict)

    def rank_from_path(self) -> int | None:
        """From `rank3` or the like in the file's name, else from a folder that the rank map names."""
        path = PurePath(self.path)
        if named := _RANK_IN_NAME.search(path.name):
            return rank_number(named[1])
        return next((self.rank_map[part] for part in reversed(path.parts) if part in self.rank_map), None)


def object_keys(head: bytes) -> set[bytes]:
    """The keys, at any depth and in lower case, in the beginning of a JSON object; none for other data."""
    if b"{" not in head[:256]:
        return set()
    text = to_utf8(head).lstrip()
    return set(re.findall(rb'"(\w{1,40})"\s*:', text.lower())) if text.startswith(b"{") else set()
