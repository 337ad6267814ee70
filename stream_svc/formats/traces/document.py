"""A whole file, as its parser is given it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PurePath

from stream_svc.formats.text import to_utf8
from stream_svc.model.ranks import mapped_rank, rank_in_name


@dataclass(frozen=True, kw_only=True)
class Document:
    path: str
    data: bytes  # unpacked
    origin: str
    rank_map: Mapping[str, int] = field(default_factory=dict)

    def rank(self, device: str | None = None, node: str | None = None) -> int | None:
        """For a file that states none: from its name, else from the rank map."""
        path = PurePath(self.path)
        named = rank_in_name(path.name)
        return mapped_rank(self.rank_map, path, device, node) if named is None else named


def object_keys(head: bytes) -> set[bytes]:
    """The keys, at any depth and in lower case, in the beginning of a JSON object; none for other data."""
    if b"{" not in head[:256]:
        return set()
    text = to_utf8(head).lstrip()
    return set(re.findall(rb'"(\w{1,40})"\s*:', text.lower())) if text.startswith(b"{") else set()
