"""Makes one finding of the accounts that a run's report, record log and buffer give of one error.

They may come in any order. Only the report names the source file, and a buffer does not even name the kernel.
"""

from collections.abc import Container, Iterable

from msgspec.structs import replace

from stream_svc.model.findings import Finding

# Accounts of one error agree in these, where both state them.
_TELLING = ("line", "space", "source_pipe", "target_pipe", "event")


def fuller(known: Finding | None, new: Finding) -> Finding:
    """Of two accounts with one id, the surer; then the one that names the source file; then the newer."""
    if known is None:
        return new
    return max(new, known, key=lambda each: (each.confidence == "high", "source" in each.evidence))


def distinct(findings: Iterable[Finding], published: Container[str] = ()) -> list[Finding]:
    """An account that names no kernel joins one that does, under whichever id is `published` already."""
    kept = {each.id: each for each in findings}
    named = [each for each in kept.values() if each.kind == "kernel_error" and each.evidence.get("kernel")]
    for each in list(kept.values()):
        if each.kind != "kernel_error" or each.evidence.get("kernel"):
            continue
        twins = [other for other in named if _is_same_error(each, other)]
        if len(twins) != 1:
            continue
        twin = kept[twins[0].id]
        del kept[each.id]
        paths = [*twin.evidence.get("also_in", ()), each.evidence.get("path")]
        kept[twins[0].id] = replace(
            twin,
            id=each.id if each.id in published and twin.id not in published else twin.id,
            confidence="high" if each.confidence == "high" else twin.confidence,
            evidence=twin.evidence | {"also_in": paths},
        )
    return list(kept.values())


def _is_same_error(one: Finding, other: Finding) -> bool:
    ours, theirs = one.evidence, other.evidence
    if ours.get("pc") in (None, "0x0") or any(ours.get(key) != theirs.get(key) for key in ("error", "pc")):
        return False
    return all(ours[key] == theirs[key] for key in _TELLING if key in ours and key in theirs)
