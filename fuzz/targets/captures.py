"""The data streams of a raw capture, fed straight to the matcher."""

import copy
import functools
from collections.abc import Iterator, Mapping
from pathlib import PurePath

from fuzz.case import Case, folder_of
from fuzz.pipeline import parser_case
from fuzz.seeds import CAPTURE_FORMATS, capture_of, spread
from stream_svc.formats.capture.control import Control
from stream_svc.formats.capture.streams import STREAMS, parse_slice_name
from stream_svc.matching.capture import CaptureMatcher, CaptureMatcherState
from stream_svc.model.job import RankInfo
from stream_svc.model.reading import Reading
from stream_svc.sources.capture.control import ControlFiles


def cases() -> Iterator[Case]:
    for variant, form in CAPTURE_FORMATS.items():
        files = capture_of(form)
        control = _control(files)
        slices = {path: found[0] for path in files if (found := parse_slice_name(PurePath(path).name))}
        streams = {stream: files[path] for path, stream in slices.items() if stream in STREAMS}
        for side in ("device", "host"):
            varied = [name for path, name in slices.items() if f"/{side}" in path and name in streams]
            seed = b"".join(streams[name] for name in varied)
            yield parser_case(f"{variant}_{side}", seed, functools.partial(_match, control, streams, varied))


def _control(files: Mapping[str, bytes]) -> Control:
    with folder_of(files) as folder:
        [device] = folder.rglob("device_*")
        found = ControlFiles(device, int(device.name.removeprefix("device_")))
        control = found.read(settled=True)[0]
        control.expanded = bool(found.expands_streams())
        return control


def _match(
    control: Control, streams: Mapping[str, bytes], varied: list[str], data: bytes
) -> Iterator[Reading]:
    state = CaptureMatcherState()
    matcher = CaptureMatcher(copy.deepcopy(control), state, "capture", RankInfo(rank=0), [control.device])
    for stream, piece in spread(data, streams, varied).items():
        matcher.feed(stream, piece)
    yield matcher.advance(0, ended=True)
    while not state.finished:
        yield matcher.advance(0, ended=True)
