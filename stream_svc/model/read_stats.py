"""What was read, what was not, and why."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

import msgspec

# The kinds that `counts.records` adds up. Others are `track`, `host`, `event`, `row`, `log` and `skipped`.
DEVICE_RECORD_KINDS = ("task_start", "task_end")


class Notice(msgspec.Struct, frozen=True):
    """Something the user should know about a file. It is shown once for each file and reason."""

    path: str
    reason: str  # snake case, from a fixed set
    message: str  # the cause and, where there is one, the remedy
    level: Literal["warning", "advice"] = "warning"  # advice: nothing is wrong, but a setting would show more


class InputNote(msgspec.Struct, frozen=True):
    """A line of the report's list of inputs. A later note for the same path replaces it."""

    path: str
    kind: str
    state: Literal["read", "skipped"] = "read"
    detail: str = ""  # what it gave, or why it was skipped


@dataclass
class ReadStats:
    """What happened since the last stats. Keys become labels, so they never come from the input."""

    records: Counter[str] = field(default_factory=Counter)  # by kind
    rejected: Counter[str] = field(default_factory=Counter)  # by reason
    unmatched: Counter[str] = field(default_factory=Counter)  # `start` or `end`
    kernel_checks: Counter[str] = field(default_factory=Counter)  # kernels and graphs checked, by result
    kernel_errors: Counter[str] = field(default_factory=Counter)  # by kind
    mishaps: Counter[str] = field(default_factory=Counter)  # by reason: trouble that cost no record
    notices: list[Notice] = field(default_factory=list)
    inputs: list[InputNote] = field(default_factory=list)

    def reject(self, path: str, reason: str, message: str, count: int = 1) -> None:
        self.rejected[reason] += count
        self._explain(path, reason, message)

    def mishap(self, path: str, reason: str, message: str) -> None:
        self.mishaps[reason] += 1
        self._explain(path, reason, message)

    def _explain(self, path: str, reason: str, message: str) -> None:
        if not any(notice.reason == reason and notice.path == path for notice in self.notices):
            self.notices.append(Notice(path, reason, message))

    def add(self, other: "ReadStats") -> None:
        self.records.update(other.records)
        self.rejected.update(other.rejected)
        self.unmatched.update(other.unmatched)
        self.kernel_checks.update(other.kernel_checks)
        self.kernel_errors.update(other.kernel_errors)
        self.mishaps.update(other.mishaps)
        self.notices += other.notices
        self.inputs += other.inputs
