"""The rank that the user's `--rank-map`, or a file's name, gives to an input of any kind."""

import re
from collections.abc import Mapping
from pathlib import PurePath

from stream_svc.model.job import MAX_RANKS

_RANK_IN_NAME = [
    re.compile(pattern, re.IGNORECASE | re.ASCII)
    for pattern in (
        # As Ascend's tools name files. The number in `msprof_<n>.db` is a time, and msMonitor's -1 no rank.
        r"(?:^profiler_info|^msmonitor_\d+_\d+)_(\d{1,9})\.",
        r"_profiler_(\d{1,9})\.(?:db|sqlite)",
        # The word, but not the end of another, as in `crank7`.
        r"(?<![a-z])(?:global|world)?rank[-_ ]?(\d{1,9})(?!\d)",
    )
]


def mapped_rank(
    rank_map: Mapping[str, int], path: PurePath, device: int | str | None = None, *nodes: str | None
) -> int | None:
    """The most specific key wins: `NODE:DEVICE`, then a name in the path from its end, then `DEVICE`.

    `nodes` are the names that the machine goes by, the preferred one first.
    """
    keys = list(reversed(path.parts))
    if device is not None:
        keys = [*(f"{node}:{device}" for node in nodes if node), *keys, str(device)]
    return next((rank_map[key] for key in keys if key in rank_map), None)


def rank_in_name(name: str) -> int | None:
    """Of a file or a folder."""
    match = next(filter(None, (pattern.search(name) for pattern in _RANK_IN_NAME)), None)
    return int(match[1]) if match and int(match[1]) < MAX_RANKS else None
