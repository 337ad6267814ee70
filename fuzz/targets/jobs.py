"""Event lines of whole jobs, which reach every detector."""

from collections.abc import Iterator

from fuzz.case import Case
from fuzz.pipeline import file_case
from fuzz.seeds import FAULTY_JOBS, event_lines


def cases() -> Iterator[Case]:
    for name, job in FAULTY_JOBS.items():
        yield file_case(name, {"events.jsonl": event_lines(job)}, "events.jsonl")
