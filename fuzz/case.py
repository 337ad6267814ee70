"""One way into the product, with a valid input to start from, and the rules that any input must keep."""

import contextlib
import logging
import re
import signal
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

from stream_svc.model.errors import InputError

# CPU time for one input. Seeds take milliseconds; the largest job that an input may declare takes seconds.
MAX_CPU_S = 20
# libFuzzer's flag to run each input of the corpus once, and no other.
CORPUS_ONLY = "-runs=0"


class Unsuitable(Exception):
    """The input no longer describes a file or a message, so nothing was given to the product."""


class Hang(BaseException):
    """No `except Exception` of the product can swallow it."""


@dataclass(frozen=True)
class Case:
    name: str
    seed: bytes
    feed: Callable[[bytes], object]  # raises on a fault; a refusal is none
    parse: Callable[[bytes], object] | None = None  # the first part of `feed`, where the rest costs far more

    def run(self, data: bytes, *, whole: bool = True) -> None:
        with _cpu_limit(), _nothing_swallowed(), warnings.catch_warnings(), contextlib.suppress(Unsuitable):
            warnings.simplefilter("error", RuntimeWarning)
            (self.feed if whole or self.parse is None else self.parse)(data)


def refusing(parse: Callable[[bytes], object]) -> Callable[[bytes], None]:
    """For a parser that refuses by raising `InputError`."""

    def feed(data: bytes) -> None:
        try:
            parse(data)
        except InputError as error:
            assert str(error), "a refusal gives no cause"

    return feed


@contextlib.contextmanager
def folder_of(files: Mapping[str, bytes]) -> Iterator[Path]:
    """A new path each time, since what a file holds is remembered by its path."""
    with tempfile.TemporaryDirectory(prefix="fuzz-") as name:
        for relative, data in files.items():
            path = Path(name, relative)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        yield Path(name)


def without_folders(text: str) -> str:
    """The same text in every run, though it names files of `folder_of`."""
    return re.sub(r"/fuzz-\w+", "", text)


def written_by(write: Callable[[Path], object]) -> dict[str, bytes]:
    with folder_of({}) as folder:
        write(folder)
        paths = sorted(path for path in folder.rglob("*") if path.is_file() and path.name != "truth.json")
        return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


@contextlib.contextmanager
def _cpu_limit() -> Iterator[None]:
    def give_up(_signal: int, _frame: FrameType | None) -> None:
        raise Hang(f"over {MAX_CPU_S} s of CPU time")

    signal.signal(signal.SIGPROF, give_up)
    signal.setitimer(signal.ITIMER_PROF, MAX_CPU_S)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


class _Reraise(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        arguments = record.args if isinstance(record.args, tuple) else ()
        for error in (record.exc_info and record.exc_info[1], *arguments):
            if isinstance(error, Exception) and type(error).__name__ != "InputError":
                raise error


@contextlib.contextmanager
def _nothing_swallowed() -> Iterator[None]:
    """A service logs an unforeseen exception and goes on without the input. Here it is a fault."""
    logger = logging.getLogger("stream_svc")
    before = logger.handlers, logger.level, logger.propagate
    logger.handlers, logger.propagate = [_Reraise()], False
    logger.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        logger.handlers, level, logger.propagate = before
        logger.setLevel(level)
