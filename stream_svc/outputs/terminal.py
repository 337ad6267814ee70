"""The report for a person: verdict, cost, evidence, and what to check next."""

from collections import Counter
from collections.abc import Iterator

from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from stream_svc.model.findings import Finding
from stream_svc.model.report import Report
from stream_svc.model.text import printable

MAX_FINDINGS = 8
MAX_LINES = 6
MAX_EPISODES = 20
MAX_RANKS_LISTED = 16

_STATUS_STYLES = {
    "healthy": "bold green",
    "degraded": "bold yellow",
    "stalled": "bold red",
    "failed": "bold red",
}


def print_report(report: Report) -> None:
    console = Console(highlight=False)

    def say(text: str, style: str = "", indent: int = 0) -> None:
        line = Text(printable(text), style)
        if console.is_terminal:
            console.print(Padding(line, (0, 0, 0, indent), expand=False))
        else:
            console.print(" " * indent, line, sep="", soft_wrap=True)

    def section(title: str, lines: list[str], limit: int = MAX_LINES) -> None:
        if lines:
            console.print()
            say(title, "bold")
            for line in lines[:limit]:
                say(line, indent=2)
            if len(lines) > limit:
                say(f"... and {len(lines) - limit} more; --json has them all", indent=2)

    say(f"{report.job}: {report.status.replace('_', ' ')}", _STATUS_STYLES.get(report.status, "bold"))
    say(_scope(report))
    if not report.findings:
        say(report.verdict)
    for number, finding in enumerate(report.findings[:MAX_FINDINGS], 1):
        console.print()
        say(f"{number}. {finding.summary}", "bold")
        for line in _details(finding):
            say(line, indent=3)
    if len(report.findings) > MAX_FINDINGS:
        say(f"... and {len(report.findings) - MAX_FINDINGS} more findings; --json has them all")
    section("Earlier, and now over", [_episode(item) for item in report.cleared_findings], MAX_EPISODES)
    section("Goodput", _goodput(report))
    section("Where the step goes", _budget(report))
    section(
        "Each rank's step" if len(report.ranks.rank) <= MAX_RANKS_LISTED else "The extremes among the ranks",
        _ranks(report),
        MAX_RANKS_LISTED + 1,
    )
    section(
        "Blind spots",
        [f"{spot.what} {spot.remedy}" for spot in report.blind_spots if spot.what not in report.verdict],
    )
    waits = ", ".join(f"rank {each.rank}: {_duration(each.seconds)}" for each in report.waited_for[:4])
    section("Others waited for (evidence, not a verdict)", [waits] if waits else [])
    section("Collectives, by transfer time", _bandwidth(report))
    advice = dict.fromkeys(notice.message for notice in report.notices if notice.level == "advice")
    section("Advice", [*report.advice, *advice])
    section(
        "Problems with the input", [f"{n.path}: {n.message}" for n in report.notices if n.level == "warning"]
    )
    read = Counter(note.kind for note in report.inputs if note.state == "read")
    section("Read", [", ".join(f"{kind} ({count})" for kind, count in read.items())] if read else [])
    section("Skipped", [f"{note.path}: {note.detail}" for note in report.inputs if note.state == "skipped"])


def _scope(report: Report) -> str:
    counts = report.counts
    parts = [f"{report.ranks_seen} of {report.world_size or 'an unknown number of'} ranks"]
    if layout := report.layout:
        sizes = {axis: f"{axis} {layout[axis]}" for axis in ("tp", "cp", "dp", "pp")}
        guessed = ", ".join(sizes.pop(axis) for axis in layout["guessed"])
        parts[0] += f" ({', '.join(sizes.values())}{guessed and '; guessed: '}{guessed})"
    if report.step_seconds:
        parts.append(
            f"{report.steps_seen} step{'s' * (report.steps_seen != 1)} of {_duration(report.step_seconds)}"
        )
    parts += [f"{counts.tasks:,} tasks", f"{counts.collectives:,} collectives"]
    unmatched = counts.unmatched_starts + counts.unmatched_ends
    parts += [
        f"{count:,} {what}"
        for count, what in ((unmatched, "unmatched"), (counts.rejected, "rejected"))
        if count
    ]
    return ", ".join(parts) + "."


def _details(finding: Finding) -> Iterator[str]:
    evidence = finding.evidence
    since = f", since {finding.since}" if finding.since else ""
    kind = f"{finding.kind} ({finding.detail})" if finding.detail else finding.kind
    lost = f", {_duration(finding.lost_seconds)} lost so far" if finding.lost_seconds else ""
    yield f"{kind}, {finding.confidence} confidence{since}{lost}"
    if "excess_seconds" in evidence:
        usual = evidence.get("peers_own_seconds") or evidence.get("past_own_seconds", 0)
        yield (
            f"Evidence: {_duration(usual + evidence['excess_seconds'])} of own work in a step, against "
            f"{_duration(usual)}; steps compared: {evidence['steps']}."
        )
    for operator in evidence.get("operators", [])[:3]:
        own, theirs = _duration(operator["seconds"]), _duration(operator["peers_seconds"])
        yield f"  {operator['name']}: {own} against {theirs}"
    for rank, frames in evidence.get("stacks", {}).items():
        yield f"Rank {rank} stands at:"
        yield from (f"  {frame}" for frame in frames[:4])
    for group in evidence.get("stack_groups", [])[-1:]:
        if str(group["ranks"][0]) not in evidence["stacks"]:
            yield f"The commonest stack, of {group['count']} of the ranks:"
            yield from (f"  {frame}" for frame in group["frames"][:4])
    if finding.action:
        yield f"Next: {finding.action}"


def _goodput(report: Report) -> list[str]:
    if not (goodput := report.goodput) or not goodput.lost_seconds:
        return []
    lost = ", ".join(f"{cause} {_duration(seconds)}" for cause, seconds in goodput.lost_seconds.items())
    return [f"{goodput.ratio:.0%} of {_duration(goodput.seconds)} trained. Lost: {lost}."]


def _episode(finding: Finding) -> str:
    lost = f" It lost {_duration(finding.lost_seconds)}." if finding.lost_seconds else ""
    return f"{finding.since} to {finding.until}: {finding.summary}{lost}"


def _budget(report: Report) -> list[str]:
    shares = [f"{part} {share:.0%}" for part, share in (report.time_budget or {}).items()]
    return [", ".join(shares)] if shares else []


def _ranks(report: Report) -> list[str]:
    """In a large job, the ranks with the most and the least of each time, and the median."""
    table = report.ranks
    columns = {"compute": table.device_seconds, "host": table.host_seconds}
    if not any(table.device_seconds):
        columns = {"own": table.own_seconds}
    columns["waiting"] = table.wait_seconds
    rows = [row for row, seconds in enumerate(table.wait_seconds) if seconds is not None]
    if not rows:
        return []
    lines = {str(table.rank[row]): [times[row] for times in columns.values()] for row in rows}
    if len(table.rank) > MAX_RANKS_LISTED:
        ordered = [sorted(rows, key=[each or 0 for each in times].__getitem__) for times in columns.values()]
        extremes = sorted({table.rank[order[end]] for order in ordered for end in (0, -1)})
        middles = [
            times[order[len(order) // 2]] for times, order in zip(columns.values(), ordered, strict=True)
        ]
        lines = {str(rank): lines[str(rank)] for rank in extremes} | {"median": middles}
    cells = [["rank", *columns]]
    cells += [
        [name, *("-" if each is None else _duration(each) for each in times)] for name, times in lines.items()
    ]
    return [f"{first:>6}" + "".join(f"{cell:>11}" for cell in rest) for first, *rest in cells]


def _bandwidth(report: Report) -> list[str]:
    return [
        f"{row.op} ({row.group_role} groups, {row.reported_algorithm}, size class {row.size_class}): "
        f"{row.calls:,} calls, {row.bus_gb_per_second:.3g} GB/s bus bandwidth"
        for row in sorted(report.bandwidth, key=lambda row: -row.transfer_seconds)[:3]
    ]


def _duration(seconds: float) -> str:
    return (
        f"{seconds:,.1f} s"
        if seconds >= 10
        else f"{seconds:.2f} s"
        if seconds >= 1
        else f"{seconds * 1e3:.3g} ms"
    )
