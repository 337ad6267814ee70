"""The files of a raw capture, in the variants that have parsers of their own."""

import re
from collections.abc import Iterator
from pathlib import PurePath

from fuzz.case import Case
from fuzz.pipeline import check, file_case, read, resumed_case
from fuzz.seeds import PAIR, simulated
from stream_svc.simulator.capture.format import CaptureFormat

_VARIANTS = {
    "v4": CaptureFormat(step_marks=True, metadata=True),
    "v6": CaptureFormat(stars="v6", rank_id=True),
    "aicpu": CaptureFormat(dispatch="aicpu", ids="split", rank_id=True),
    "level0": CaptureFormat(level=0, ids="plain", first_task_id=65_532, rank_id=True),
}
_TEXT = re.compile(r"(device_\d+/[^/]+|host/info.json|_dic.slice_0)$")


def cases() -> Iterator[Case]:
    for variant, form in _VARIANTS.items():
        both = simulated(PAIR, form)
        capture = PurePath(next(iter(both))).parts[:2]
        files = {path: data for path, data in both.items() if PurePath(path).parts[:2] == capture}
        texts = [path for path in files if _TEXT.search(path) and not path.endswith(".done")]
        streams = [path for path in files if path.endswith("slice_0") and path not in texts]
        for side in ("/device_", "/host/"):
            yield _streams_case(f"{variant}_{side.strip('/_')}", files, [p for p in streams if side in p])
        unfinished = {path: data for path, data in files.items() if not re.search(r"end_info|done$", path)}
        yield resumed_case(f"{variant}_resumed", unfinished, next(p for p in streams if "stars_soc" in p))
        if variant == "v4":
            yield from (file_case(PurePath(path).name, files, path) for path in texts)


def _streams_case(name: str, files: dict[str, bytes], paths: list[str]) -> Case:
    """The input is these files end to end, so that records which refer to each other change together."""

    def feed(data: bytes) -> None:
        changed = dict(files)
        for path in paths:
            changed[path], data = data[: len(files[path])], data[len(files[path]) :]
        changed[paths[-1]] += data
        check(read(changed))

    return Case(name, b"".join(files[path] for path in paths), feed)
