"""Every case of the fuzzer, on its seed and on a few changes of it. No coverage guides these."""

from random import Random

import pytest

from fuzz.case import Case, folder_of
from fuzz.mutate import mutate
from fuzz.targets import TARGETS, cases_of
from stream_svc.sources.reader import Claim, InputKind, ReadOptions
from stream_svc.sources.watcher import Watcher

CHANGES_PER_TARGET = 12


@pytest.mark.parametrize("target", TARGETS)
def test_any_input_gives_a_result_or_a_refusal(target):
    cases, random = cases_of(target), Random(1)
    assert len({case.name for case in cases}) == len(cases) > 0
    for case in cases:
        case.run(case.seed)
    for case in random.choices(cases, k=CHANGES_PER_TARGET):
        case.run(mutate(case.seed, random))


def test_an_exception_that_the_watcher_turns_into_a_notice_is_a_fault():
    def claim(folder):
        return [Claim(path=folder.path, open=lambda _: 1 // 0, covers=())]

    def feed(data):
        with folder_of({"a": data}) as folder:
            kind = InputKind(name="broken", priority=0, claim=claim)
            list(Watcher([folder], [kind], ReadOptions(), live=False).follow())

    with pytest.raises(ZeroDivisionError):
        Case("broken", b"", feed).run(b"x")
