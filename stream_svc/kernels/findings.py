"""Words the results of the kernel checks as findings."""

from collections.abc import Iterator
from typing import Any

import msgspec

from stream_svc.kernels.assemble import AssembleFault, FunctionCheck, Piece
from stream_svc.kernels.defects import MAX_CACHE_MIB, DefectEntry, DefectLog, ErrorKind
from stream_svc.model.findings import Finding
from stream_svc.model.text import clipped

# Skipped tensors named in a finding; their number is always given.
MAX_SKIPPED_LISTED = 20

_BOUNDS = (
    "Check the offset and length of this access against the size of its buffer, above all in the last tile."
)
_ACTIONS: dict[ErrorKind, str] = {
    "illegal_read": _BOUNDS,
    "illegal_write": _BOUNDS,
    "misaligned_access": "Align the address as the instruction requires.",
    "uninitialized_read": "Write this memory before the kernel reads it.",
    "write_overlap": "Give each core or thread its own part of the output, or write atomically.",
    "race": "Order the two accesses with a flag or a barrier.",
    "missing_dcci": "Flush the data cache between the write on one core and the read on the other.",
    "unpaired_flag": "Add the wait_flag or remove the set_flag: left set, it misleads the next kernel.",
    "redundant_flag": "Remove the repeated instruction, or give it another event id.",
    "divergent_barrier": "Let every thread of the block reach each barrier equally often.",
    "deadlock": "Find the set that each stuck wait needs.",
    "simt_error": "The record log omits the kind of error: read the run's report.",
    "illegal_free": "Free each allocation once, by its first address.",
    "memory_leak": "Free the allocation.",
    "unused_memory": "Allocate less, or check that the kernel covers its whole output.",
    "register_not_reset": "Restore the register before the kernel ends.",
    "lost_records": "Run the canary again on a smaller input.",
    "open_fuse_scope": "End every fuse scope that the kernel begins.",
    "other": "Read the tool's full report.",
}


def kernel_findings(defects: DefectLog, path: str, fallback_name: str) -> Iterator[Finding]:
    """`fallback_name` stands in for the kernel's where the input has none, as a buffer never does."""
    for places in defects.entries.values():
        for entry in places.values():
            yield _kernel_finding(entry, path, entry.example.kernel or fallback_name)


def _kernel_finding(entry: DefectEntry, path: str, kernel: str) -> Finding:
    defect = entry.example
    details: dict[str, Any] = defect.details
    where = [
        details.get("source") or _labelled("line", details.get("line")) or _labelled("pc", details.get("pc"))
    ]
    where += [defect.core, _labelled("device", defect.device)]
    known = ", ".join(filter(None, where))
    return Finding(
        id=f"kernel_error/{kernel}/{defect.error}/{defect.place}",
        kind="kernel_error",
        subject=kernel,
        culprits=[],  # the fault is in the code: draining the card would not help
        confidence="high" if defect.certain else "low",
        summary=f"{kernel}: {defect.message}{f' ({known})' if known else ''}.",
        action=_cache_advice(details["cache_size"]) if "cache_size" in details else _ACTIONS[defect.error],
        evidence={
            "error": defect.error,
            "kernel": defect.kernel,
            "count": entry.count,
            "cores": list(entry.cores),
            "devices": list(entry.devices),
            "path": path,
            **details,
        },
    )


def _labelled(label: str, value: Any) -> str | None:
    return None if value is None else f"{label} {value}"


def _cache_advice(cache_mib: int) -> str:
    if cache_mib > MAX_CACHE_MIB:
        return f"It needs {cache_mib} MiB, above the tool's {MAX_CACHE_MIB}: run it on a smaller input."
    return f"Run it again with --cache-size={cache_mib}; add --block-id=N if all blocks would pass 24 GiB."


def assemble_finding(check: FunctionCheck, fault: AssembleFault, path: str) -> Finding:
    verdict = fault.verdict
    summary, action = _describe(fault)
    return Finding(
        id=f"assemble_overlap/{check.name}/{verdict.tensor}",
        kind="assemble_overlap",
        subject=check.name,
        culprits=[],
        confidence="low" if fault.uncertain else "high",
        summary=clipped(f"{check.name}: {summary}.", 1024),
        action=action,
        evidence=_plain(
            {
                "function": check.name,
                "tensor": verdict.tensor,
                "reason": verdict.reason,
                "uncertain": fault.uncertain,
                "pairs": fault.pairs,
                "more_pairs": fault.more_pairs,
                "compiler": check.verdict,
                "skipped_tensors": len(check.skipped),
                "skipped": _reasons(check.skipped),
                "path": path,
            }
        ),
    )


def function_summary(check: FunctionCheck, path: str) -> dict[str, Any]:
    """What was and was not judged in a function, whether or not it passes."""
    return _plain(
        {
            "path": path,
            "function": check.name,
            "compiler": check.verdict,
            "assemble_ops": check.assemble_ops,
            "assembled_tensors": check.assembled_tensors,
            "multi_piece_tensors": check.multi_piece_tensors,
            "skipped_tensors": len(check.skipped),
            "skipped": _reasons(check.skipped),
            "uncertain_tensors": len(check.uncertain),
            "uncertain": _reasons(check.uncertain),
        }
    )


def _describe(fault: AssembleFault) -> tuple[str, str]:
    verdict = fault.verdict
    if verdict.reason != "overlap" and verdict.later is not None:
        lacks = (
            "has no attribute" if verdict.later.offset is None else "has an offset and a shape of unlike rank"
        )
        summary = f"ASSEMBLE {_piece(verdict.later)} into tensor {verdict.tensor} {lacks}"
        return summary, "The graph is malformed: report it to PyPTO's maintainers, with the dump."
    pair, others = fault.pairs[0], len(fault.pairs) - 1
    verb = "may overlap" if fault.uncertain else "overlap"
    summary = f"{_piece(pair.earlier)} and {_piece(pair.later)} {verb} in tensor {verdict.tensor}"
    if others:
        summary += f", with {'over ' if fault.more_pairs else ''}{others} more such pairs"
    if fault.uncertain:
        return summary, "An offset is symbolic or a piece only partly valid: check what is written."
    return summary, "Correct the offset or the tile shape: the result depends on which write finishes last."


def _piece(piece: Piece) -> str:
    at = "" if piece.offset is None else f" at {list(piece.offset)}"
    return f"{list(piece.shape)}{at} ({piece.source or f'op {piece.opmagic}'})"


def _reasons(by_tensor: dict[int, Any]) -> list[dict[str, Any]]:
    return [{"tensor": magic, "reason": reason} for magic, reason in by_tensor.items()][:MAX_SKIPPED_LISTED]


def _plain(value: dict[str, Any]) -> dict[str, Any]:
    return msgspec.json.decode(msgspec.json.encode(value), type=dict[str, Any])
