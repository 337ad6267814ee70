"""Parts of the sentences in findings."""

from stream_svc.model.findings import Culprit


def where(culprit: Culprit) -> str:
    """`rank 5 (node0, device 5)`"""
    parts = [culprit.node, None if culprit.device is None else f"device {culprit.device}"]
    known = ", ".join(part for part in parts if part)
    return f"rank {culprit.rank} ({known})" if known else f"rank {culprit.rank}"


def listed(items: list[str], limit: int = 4) -> str:
    if len(items) > limit:
        return f"{', '.join(items[:limit])} and {len(items) - limit} more"
    return " and ".join([", ".join(items[:-1]), items[-1]] if len(items) > 1 else items)
