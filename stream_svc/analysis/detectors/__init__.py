"""One module for each detector. A later one sees the findings of those before it."""

from stream_svc.analysis.detectors import (
    ending,
    job_slowdown,
    slow_link,
    slow_rank,
    slow_stage,
    uneven_load,
    unseen_rank,
)
from stream_svc.analysis.detectors.tracker import Episode
from stream_svc.analysis.detectors.view import Detector, JobView
from stream_svc.model.findings import Finding

# These read only the steps, so they can also judge a window that has passed.
STEP_DETECTORS: tuple[Detector, ...] = (
    slow_rank.detect,
    slow_stage.detect,
    uneven_load.detect,
    job_slowdown.detect,
)
STEP_KINDS = ("slow_rank", "slow_stage", "uneven_load", "job_slowdown")
DETECTORS: tuple[Detector, ...] = (*STEP_DETECTORS, unseen_rank.detect, slow_link.detect, ending.detect)


def detect(detectors: tuple[Detector, ...], view: JobView) -> list[Finding | Episode]:
    seen: list[Finding | Episode] = []
    for detector in detectors:
        findings = (each.finding if isinstance(each, Episode) else each for each in seen)
        seen += detector(view, [finding for finding in findings if not finding.until])
    return seen
