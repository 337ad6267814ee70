"""Runs one target under atheris. A fault is saved and the run goes on, so that one cannot hide the next.

An input's first byte picks the case. `fuzz` starts `python -m fuzz.engine TARGET FOLDER LIMIT...`, where each
limit is a flag of libFuzzer's.
"""

import os
import resource
import sys
import time
import traceback
from pathlib import Path
from random import Random

import atheris  # type: ignore[import-untyped]

from fuzz.case import CORPUS_ONLY, Case, Hang
from fuzz.mutate import mutate
from fuzz.targets import PARSERS, cases_of

# Address space. Past it an allocation raises MemoryError, even one that is never touched.
MAX_MEMORY_BYTES = 2 << 30
MAX_INPUT_BYTES = 64 << 10
# Elapsed, for a hang in compiled code or one that uses no CPU. It ends the run.
MAX_ELAPSED_S = 120
# Where a case can stop after its parser, one input in so many goes on to the report.
WHOLE_EVERY = 64
_UNGUIDED = ("stream_svc.simulator", "stream_svc.outputs", "stream_svc.sources.walker")


class Engine:
    def __init__(self, cases: list[Case], folder: Path, whole_every: int) -> None:
        self._cases, self._folder, self._whole_every = cases, folder, whole_every
        self._seen: set[str] = set()
        self._began_s = time.process_time()
        self._executions = 0
        self._counts = os.open(folder / "counts", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)

    def execute(self, data: bytes) -> None:
        if not data:
            return
        case = self._cases[data[0] % len(self._cases)]
        try:
            case.run(data[1:], whole=self._executions % self._whole_every == 0)
        except (Exception, Hang) as error:
            self._save(case, data[1:], error)
        self._executions += 1
        # libFuzzer ends the process without returning, so the counts are kept up to date.
        os.pwrite(self._counts, b"%d %.1f\n" % (self._executions, time.process_time() - self._began_s), 0)

    def mutate(self, data: bytes, max_bytes: int, seed: int) -> bytes:
        random = Random(seed)
        if not data or random.random() < 0.5:  # damage piles up, so begin anew now and then
            number = random.randrange(len(self._cases))
            data = bytes([number]) + self._cases[number].seed
        if random.random() < 0.25 and len(data) > 1:
            return data[:1] + bytes(atheris.Mutate(data[1:max_bytes], max_bytes))[: max_bytes - 1]
        return (data[:1] + mutate(data[1:], random))[:max_bytes]

    def _save(self, case: Case, data: bytes, error: BaseException) -> None:
        frames = traceback.extract_tb(error.__traceback__)
        frame = [each for each in frames if "stream_svc" in each.filename or each is frames[0]][-1]
        place = f"{type(error).__name__}-{Path(frame.filename).stem}-{frame.lineno}"
        if (kind := place + str(error)[:12].strip("-0123456789")) not in self._seen:
            self._seen.add(kind)
            folder = self._folder / "faults" / f"{os.getpid()}-{len(self._seen)}-{place}"
            folder.mkdir(parents=True, exist_ok=True)
            (folder / case.name).write_bytes(data)
            (folder / "traceback").write_text("".join(traceback.format_exception(error)), errors="replace")


def main(target: str, folder: Path, limits: list[str]) -> None:
    with atheris.instrument_imports(include=PARSERS.get(target, ["stream_svc"]), exclude=_UNGUIDED):
        cases = cases_of(target)
    corpus = folder / "corpus"
    corpus.mkdir(parents=True, exist_ok=True)
    for number, case in enumerate(cases):
        (corpus / f"seed-{number}").write_bytes(bytes([number]) + case.seed)
    resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    flags = {
        "max_len": MAX_INPUT_BYTES,
        "timeout": MAX_ELAPSED_S,
        "mutate_depth": 2,
        "artifact_prefix": f"{folder}/",
    }
    engine = Engine(cases, folder, 1 if CORPUS_ONLY in limits else WHOLE_EVERY)
    arguments = [target, *limits, *(f"-{name}={value}" for name, value in flags.items()), str(corpus)]
    atheris.Setup(arguments, engine.execute, custom_mutator=engine.mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3:])
