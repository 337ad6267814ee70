"""One module for each detector. A later one sees the findings of those before it."""

from stream_svc.analysis.detectors import ending, slow_link, slow_rank, slow_stage, uneven_load, unseen_rank
from stream_svc.analysis.detectors.view import Detector

# These read only the steps, so they can also judge a window that has passed.
STEP_DETECTORS: tuple[Detector, ...] = (slow_rank.detect, slow_stage.detect, uneven_load.detect)
STEP_KINDS = ("slow_rank", "slow_stage", "uneven_load")
DETECTORS: tuple[Detector, ...] = (*STEP_DETECTORS, unseen_rank.detect, slow_link.detect, ending.detect)
