"""The messages of an `mqtt://` source. They are handed to it directly: it never connects."""

import re
from collections.abc import Callable, Iterator

from fuzz.case import Case, folder_of
from fuzz.pipeline import check
from fuzz.seeds import as_json, as_lines, as_msgpack
from fuzz.targets.lines import EVENTS
from stream_svc.sources.mqtt.source import MqttSource
from stream_svc.sources.reader import ReadOptions
from stream_svc.transport import messages
from stream_svc.transport.broker import Broker, Credentials
from stream_svc.transport.link import Message

_ROOT = "stream-svc/v1/records/"
_EVENTS = _ROOT + "node/job/events"
_SLICE = "no%2Fde/job/capture/PROF_1/device_0/data/stars_soc.data.0.slice_0"
_EXCEPTION = re.compile(r"\w+(Error|Warning)\(")  # how the source words an unforeseen one
_CHUNK = messages.encode(messages.Chunk(v=1, offset=64, data=bytes(range(128))))


def cases() -> Iterator[Case]:
    yield _case("events_json", as_lines(EVENTS), lambda data: (_EVENTS, data))
    yield _case("events_packed", messages.encode(EVENTS), lambda data: (_EVENTS, data))
    yield _case("events_values", as_json(EVENTS), lambda data: (_EVENTS, as_msgpack(data)))
    yield _case("chunk", _CHUNK, lambda data: (_ROOT + _SLICE, data))
    yield _case("topic", _SLICE.encode(), lambda data: (_ROOT + data.decode(errors="replace"), _CHUNK))


def _case(name: str, seed: bytes, message: Callable[[bytes], tuple[str, bytes]]) -> Case:
    def feed(data: bytes) -> None:
        with folder_of({}) as folder:
            source = MqttSource(Broker("mqtt://127.0.0.1", Credentials()), ReadOptions(), folder)
            source._inbox.put(Message(*message(data), retained=False))
            results = [update.result for update in source.round()]
            for notice in (notice for result in results for notice in result.stats.notices):
                assert not _EXCEPTION.match(notice.message), notice.message
            check(results)
            source.load({key: state for key, state in source.take_changes().items() if state})

    return Case(name, seed, feed)
