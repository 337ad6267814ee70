"""Groups ranks by their stacks, so that the odd one stands out among thousands."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from stream_svc.model.summary import RankProgress

MAX_STACK_GROUPS = 8
MAX_FRAMES = 16
MAX_LISTED_RANKS = 16


def stack_groups(ranks: Iterable[RankProgress]) -> list[dict[str, Any]]:
    """The rarest stacks first. The last is always the commonest."""
    alike: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for each in ranks:
        if each.stack and each.stack.frames:
            alike[each.stack.frames[:MAX_FRAMES]].append(each.rank)
    groups = sorted(alike.items(), key=lambda item: (len(item[1]), item[1]))
    return [
        {"count": len(members), "ranks": sorted(members)[:MAX_LISTED_RANKS], "frames": list(frames)}
        for frames, members in groups[:-1][: MAX_STACK_GROUPS - 1] + groups[-1:]
    ]
