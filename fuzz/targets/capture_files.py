"""A raw capture on disk: its control files, and a restart in the middle of a stream."""

import re
from collections.abc import Iterator
from pathlib import PurePath

from fuzz.case import Case
from fuzz.pipeline import file_case, resumed_case
from fuzz.seeds import CAPTURE_FORMATS, capture_of

_TEXT = re.compile(r"(device_\d+/[^/]+|host/info.json|_dic.slice_0)(?<!\.done)$")
_RESUMED = re.compile(r"(stars_soc|task_track)[^/]*slice_0$")


def cases() -> Iterator[Case]:
    files = capture_of(CAPTURE_FORMATS["v4"])
    yield from (file_case(PurePath(path).name, files, path) for path in files if _TEXT.search(path))
    for variant, form in CAPTURE_FORMATS.items():
        files = {
            path: data for path, data in capture_of(form).items() if not re.search("end_info|done$", path)
        }
        for path in filter(_RESUMED.search, files):
            yield resumed_case(f"{variant}_{PurePath(path).name}", files, path)
