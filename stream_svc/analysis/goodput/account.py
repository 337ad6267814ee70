"""One job's goodput, kept over its restarts and those of the aggregator."""

from collections.abc import Collection, Sequence

import msgspec
import numpy as np

from stream_svc.analysis.detectors.uneven_load import WORK_KEY
from stream_svc.analysis.detectors.view import JobView
from stream_svc.analysis.goodput.attempts import AttemptLog
from stream_svc.analysis.goodput.checkpoints import undeclared_checkpoints
from stream_svc.analysis.goodput.losses import KINDS, STOP_KINDS, LossLog
from stream_svc.analysis.goodput.unevenness import uneven_work_ns
from stream_svc.analysis.robust import median
from stream_svc.analysis.steps.comparison import Comparison
from stream_svc.analysis.thresholds import SLOWDOWN_STEPS
from stream_svc.model.findings import Finding, unix_seconds
from stream_svc.model.report import Goodput
from stream_svc.model.state import Shape
from stream_svc.model.summary import RankProgress


class GoodputAccount(Shape):
    attempts: AttemptLog = msgspec.field(default_factory=AttemptLog)
    losses: LossLog = msgspec.field(default_factory=LossLog)
    is_known: bool = False  # without steps or phases, nobody knows what trained
    # The most that each cause has reached. An estimate may be corrected downwards, and a counter may not.
    counters_s: dict[str, float] = {}
    checkpoints_until_s: float = 0.0  # the end of the last undeclared one that was counted
    uneven_until_s: float = 0.0  # the end of the last step whose uneven work is settled

    def add_steps(self, view: JobView) -> None:
        """Once they have been judged. The same steps may be added any number of times."""
        self.add_checkpoints(view.comparison)
        if (lost_ns := uneven_work_ns(view)) is None:
            return
        ends_ns = view.comparison.grid.end_ns[view.usual_rows]
        ends_s = median(np.where(ends_ns > 0, ends_ns / 1e9, np.nan), axis=0)
        starts_s = ends_s - view.stretch.replay.span / 1e9
        new = np.flatnonzero((starts_s + ends_s) / 2 > self.uneven_until_s)
        # The latest steps may yet prove to be a slow rank's, so they are noted again under the same key.
        is_settled = new < view.end - SLOWDOWN_STEPS * (not view.is_over)
        for columns, settles in ((new[is_settled], True), (new[~is_settled], False)):
            if len(columns):
                key, until_s = f"uneven_load {self.uneven_until_s}", float(ends_s[columns[-1]])
                self.losses.spans.pop(key, None)
                if lost_s := float(lost_ns[columns].sum()) / 1e9:
                    self.losses.note(key, "uneven_load", float(starts_s[columns[0]]), until_s, lost_s)
                self.uneven_until_s = until_s if settles else self.uneven_until_s

    def add_checkpoints(self, comparison: Comparison) -> None:
        for start_s, end_s, idle_s in undeclared_checkpoints(comparison):
            if (start_s + end_s) / 2 > self.checkpoints_until_s:
                self.losses.note(f"checkpoint {end_s}", "checkpoint", start_s, end_s, idle_s)
                self.checkpoints_until_s = end_s

    def update(
        self, ranks: Collection[RankProgress], findings: Sequence[Finding], *, has_steps: bool
    ) -> Goodput | None:
        """`findings` are the open ones, and those that have just closed."""
        self.is_known = self.is_known or has_steps or any(each.phase_times for each in ranks)
        self._add_ranks(ranks)
        self._add_findings(findings)
        return self._goodput()

    def _add_ranks(self, ranks: Collection[RankProgress]) -> None:
        """Of one attempt. Only those that can decide its times are looked at."""
        if working := [each for each in ranks if each.progress_ns]:
            lowest = min(working, key=lambda each: each.rank)
            furthest = max(working, key=lambda each: each.progress_ns or 0)
            self.attempts.add(lowest, furthest, max(working, key=_checkpoint_ns))

    def _add_findings(self, findings: Sequence[Finding]) -> None:
        open_keys = set()
        for finding in findings:
            since_s, lost_s = (
                unix_seconds(finding.since),
                finding.evidence.get("lost_seconds_alone", finding.lost_seconds),
            )
            # Uneven work is counted step by step.
            is_counted = finding.kind in KINDS and finding.id != WORK_KEY
            if not is_counted or not since_s or not lost_s or not 0 < lost_s < since_s:
                continue
            if finding.detail == "checkpoint":  # counted with the declared phases
                continue
            until_s = unix_seconds(finding.until) or self.attempts.worked_until_s
            if finding.kind in STOP_KINDS:
                until_s = since_s + lost_s
                self.attempts.add_stop(since_s, until_s)
            key = f"{finding.id} {finding.since}"
            self.losses.note(key, finding.kind, since_s, until_s, lost_s)
            if not finding.until:
                open_keys.add(key)
        self.losses.settle(open_keys)

    def _goodput(self) -> Goodput | None:
        lost = self.losses.seconds()
        lost |= {cause: each + lost.get(cause, 0) for cause, each in self.attempts.seconds().items()}
        all_s = max(lost.pop("all", 0), sum(lost.values()))
        if not (self.is_known and all_s):
            return None
        lost = {cause: round(seconds, 3) for cause, seconds in lost.items() if seconds >= 0.001}
        self.counters_s |= {cause: max(each, self.counters_s.get(cause, 0)) for cause, each in lost.items()}
        ratio = max(1 - sum(lost.values()) / all_s, 0)
        costliest_first = dict(sorted(lost.items(), key=lambda item: -item[1]))
        return Goodput(ratio=round(ratio, 4), seconds=round(all_s, 3), lost_seconds=costliest_first)


def _checkpoint_ns(progress: RankProgress) -> int:
    return progress.phase_times.checkpoint_ns if progress.phase_times else 0
