"""Joins the files of one export, taking each kind of data from the richest that has it."""

from collections.abc import Iterable

import msgspec
import numpy as np

from stream_svc.formats.exports.parts import LINKS, Contents, Part, look_up
from stream_svc.formats.exports.places import lengthen_keys, resolve_places
from stream_svc.model.activity import STEP_MARKS, Activity
from stream_svc.model.columns import UNKNOWN, Rows
from stream_svc.model.job import Group
from stream_svc.model.state import Shape

# The slot of the device that did most of a rank's work. A process can also touch other devices.
MAIN = ""

_TITLES = {
    "tasks": "tasks",
    "collectives": "collectives",
    "step_totals": "step totals",
    "step_marks": "",
    "links": "link entries",
    "rough_links": "",
}
# Two files of one run differ by some microseconds in their times.
_SLACK_NS = 100_000


class PartMerger:
    """Takes files from the richest to the poorest, and keeps a part for each rank or device."""

    def __init__(self) -> None:
        self.parts: dict[str, Part] = {}
        self.groups: list[Group] = []
        self.taken_from: dict[str, str] = {}  # the file that each table came from first

    def has_all(self, tables: Iterable[str]) -> bool:
        return bool(tables) and all(table in self.taken_from for table in tables)

    def add(self, contents: Contents, file_name: str) -> str:
        """Returns what was taken, in words; nothing if the file added nothing."""
        taken = dict.fromkeys(_TITLES, 0)
        busiest = max(contents.parts, key=_work, default=None)
        for part in contents.parts:
            if part.peers_are_ranks:
                slot = f"rank {part.info.rank}"
            else:
                slot = MAIN if part is busiest or part.info.device is None else f"device {part.info.device}"
            for table in _fill(self.parts.setdefault(slot, Part(peers_are_ranks=part.peers_are_ranks)), part):
                taken[table] += len(getattr(part, table))
                self.taken_from.setdefault(table, file_name)
        self.groups += contents.groups
        counts = {_TITLES[table]: count for table, count in taken.items() if _TITLES[table]}
        counts["groups"] = len({group.key for group in contents.groups})
        return ", ".join(f"{title}: {count}" for title, count in counts.items() if count)


class MergeProgress(Shape, kw_only=True):
    """What has been reported of one part, so that a file that comes or grows later repeats nothing."""

    latest_starts_ns: dict[str, int] = {}
    steps: set[int] = set()
    has_transfers: bool = False


def by_key(groups: Iterable[Group]) -> dict[int, Group]:
    merged: dict[int, Group] = {}
    for group in groups:
        merged[group.key] = merged[group.key].updated(group) if group.key in merged else group
    return merged


def complete_keys(part: Part) -> None:
    lengthen_keys(part.collectives, by_key(part.groups), LINKS.join([part.links, part.rough_links]))


def to_activity(part: Part, origin: str, strings: list[str]) -> Activity:
    groups = by_key(part.groups)
    transfers = resolve_places(part, groups, strings)
    totals = part.step_totals
    if len(part.tasks):  # collectives alone do not show when a step began
        totals["start_ns"] = look_up(totals["step"], part.step_marks["step"], part.step_marks["start_ns"])
        work = np.concatenate([part.tasks["start_ns"], part.collectives["start_ns"]])
        totals["start_ns"][totals["step"] == UNKNOWN] = work.min()
    return Activity(
        info=msgspec.structs.replace(part.info, clock="device"),
        origin=origin,
        strings=strings,
        groups=list(groups.values()),
        tasks=_in_order(part.tasks),
        collectives=_in_order(part.collectives),
        step_marks=STEP_MARKS.rows() if len(totals) else part.step_marks,
        step_totals=totals,
        transfers=transfers,
        ended=True,
    )


def drop_reported(activity: Activity, progress: MergeProgress, *, same_files: bool) -> None:
    """Leave only what is new, and note it in `progress`."""
    calls = len(activity.collectives)
    for table in ("tasks", "collectives"):
        rows: Rows = getattr(activity, table)
        if table in progress.latest_starts_ns:
            rows = rows[
                rows["start_ns"] > progress.latest_starts_ns[table] + (0 if same_files else _SLACK_NS)
            ]
            setattr(activity, table, rows)
        if len(rows):
            progress.latest_starts_ns[table] = int(rows["start_ns"].max())
    if calls and len(activity.collectives) == calls and progress.steps and same_files:
        progress.steps, progress.has_transfers = set(), False  # a later capture was saved over the last
    for table in ("step_totals", "step_marks"):
        rows = getattr(activity, table)
        setattr(activity, table, rows[~np.isin(rows["step"], list(progress.steps))])
        progress.steps.update(rows["step"].tolist())
    if progress.has_transfers:
        activity.transfers = activity.transfers[:0]
    progress.has_transfers |= bool(len(activity.transfers))


def _work(part: Part) -> tuple[int, int]:
    return len(part.tasks) + len(part.collectives), int(part.step_totals["compute_ns"].sum())


def _fill(merged: Part, poorer: Part) -> list[str]:
    # Steps that are cut around all tasks are better than steps that are cut around collectives alone.
    if len(poorer.tasks) and len(poorer.step_marks) and not len(merged.tasks):
        merged.step_marks = STEP_MARKS.rows()
    taken = [table for table in _TITLES if len(getattr(poorer, table)) and not len(getattr(merged, table))]
    for table in taken:
        setattr(merged, table, getattr(poorer, table))
    merged.info = poorer.info.updated(merged.info)
    merged.groups += poorer.groups
    return taken


def _in_order(rows: Rows) -> Rows:
    starts = rows["start_ns"]
    return rows.take(starts.argsort(kind="stable")) if np.count_nonzero(starts[1:] < starts[:-1]) else rows
