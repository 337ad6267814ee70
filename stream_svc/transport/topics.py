"""MQTT topics, as proto/README.md defines them."""

import enum
import functools
import re
import zlib
from dataclasses import dataclass
from urllib.parse import quote, unquote

from stream_svc.model.errors import InputError
from stream_svc.model.text import MAX_NAME_CHARS

DEFAULT_PREFIX = "stream-svc"
# Jobs are spread over this many buckets, which is also the most shards.
BUCKETS = 256
# Topics that need not be parsed again: three for each node of the largest job.
KNOWN_TOPICS = 3 << 15


class MessageKind(enum.StrEnum):
    SUMMARY = "summary"
    SNAPSHOT = "snapshot"
    HEARTBEAT = "heartbeat"
    OFFLINE = "offline"


@dataclass(frozen=True)
class NodeTopic:
    kind: MessageKind
    node: str
    job: str = ""  # `OFFLINE` is about all the node's jobs


@dataclass(frozen=True)
class JobShare:
    """The jobs that an aggregator serves: those named, or all, that fall in its shard."""

    jobs: tuple[str, ...] = ()
    shard: int = 0
    shards: int = 1

    @property
    def buckets(self) -> list[int]:
        wanted = {bucket(job) for job in self.jobs} or set(range(BUCKETS))
        return sorted(number for number in wanted if number % self.shards == self.shard)


def parse_shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,3})/([0-9]{1,3})", text)
    if match is None or not int(match[1]) < int(match[2]) <= BUCKETS:
        raise InputError(f"`{text}` is not I/N with I from 0 to N-1 and N at most {BUCKETS}")
    return int(match[1]), int(match[2])


def bucket(job: str) -> int:
    return zlib.crc32(job.encode()) % BUCKETS


def escape(name: str) -> str:
    """A name as one topic level. Ordinary names stay as they are, so that an ACL can match a user name."""
    return "".join(quote(char, safe="") if _needs_escape(char) else char for char in name)


@functools.lru_cache(maxsize=1 << 14)
def unescape(level: str) -> str:
    """Each name has one spelling; a second would let a node pose as another."""
    name = unquote(level)
    if not 0 < len(name) <= MAX_NAME_CHARS or escape(name) != level:
        raise InputError("the topic holds a name that is empty, too long or wrongly escaped")
    return name


def _needs_escape(char: str) -> bool:
    code = ord(char)
    is_control = code < 0x20 or 0x7F <= code <= 0x9F
    is_noncharacter = 0xFDD0 <= code <= 0xFDEF or code & 0xFFFE == 0xFFFE
    return char in "%/+#" or is_control or is_noncharacter


class Topics:
    def __init__(self, prefix: str = DEFAULT_PREFIX) -> None:
        self._root = f"{prefix}/v1"
        self.hello = f"{self._root}/hello"
        self.parse_node_topic = functools.lru_cache(KNOWN_TOPICS)(self._parse_node_topic)

    def of_job(self, kind: MessageKind, node: str, job: str) -> str:
        return f"{self._root}/nodes/{escape(node)}/{bucket(job)}/{escape(job)}/{kind}"

    def offline(self, node: str) -> str:
        return f"{self._root}/nodes/{escape(node)}/{MessageKind.OFFLINE}"

    def requests(self, node: str) -> str:
        return f"{self._root}/requests/{escape(node)}"

    def records(self, node: str | None) -> str:
        return f"{self._root}/records/{escape(node) if node else '+'}/#"

    def filters(self, share: JobShare) -> list[str]:
        buckets = share.buckets
        if share.jobs:
            levels = [f"{bucket(job)}/{escape(job)}" for job in set(share.jobs) if bucket(job) in buckets]
        else:
            levels = [f"{number}/+" for number in buckets] if share.shards > 1 else ["+/+"]
        return [
            f"{self._root}/nodes/+/{MessageKind.OFFLINE}",
            *(f"{self._root}/nodes/+/{two}/+" for two in levels),
        ]

    def _parse_node_topic(self, topic: str) -> NodeTopic:
        match topic.removeprefix(f"{self._root}/nodes/").split("/"):
            case [node, MessageKind.OFFLINE]:
                return NodeTopic(MessageKind.OFFLINE, unescape(node))
            case [
                node,
                number,
                job,
                MessageKind.SUMMARY | MessageKind.SNAPSHOT | MessageKind.HEARTBEAT as kind,
            ]:
                parsed = NodeTopic(MessageKind(kind), unescape(node), unescape(job))
                if number != str(bucket(parsed.job)):
                    raise InputError(f"the topic's bucket is not that of its job, {bucket(parsed.job)}")
                return parsed
        raise InputError("the topic names no known kind of message")

    def parse_records_topic(self, topic: str) -> tuple[str, str, list[str]]:
        """The node, the job, and the levels after them."""
        match topic.removeprefix(f"{self._root}/records/").split("/"):
            case [node, job, *rest] if rest:
                return unescape(node), unescape(job), rest
        raise InputError("the topic is not records/<node>/<job>/...")
