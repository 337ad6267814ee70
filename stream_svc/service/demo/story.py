"""Plays the demo's story through the pipeline of `run`, and tells what the pipeline concludes."""

import asyncio
import contextlib
import signal
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from stream_svc.model.errors import InputError
from stream_svc.model.findings import Finding
from stream_svc.model.incidents import CardRecord
from stream_svc.model.options import AnalysisOptions
from stream_svc.model.report import Report
from stream_svc.service.address import Address
from stream_svc.service.demo import jobs
from stream_svc.service.job_names import JobNaming, path_pattern
from stream_svc.service.node import NodeSettings
from stream_svc.service.run import RunSettings, serve
from stream_svc.simulator.kernels import FAULTS, write_canary
from stream_svc.simulator.steps import Step

# The kernel checks are a job that says nothing more after its first moment; keep it on the page.
EXPIRE_S = 10**9
EPILOGUE = (
    "\nThat was the story. The page stays up, with the incidents and cards, and the slow device will return. "
    "Ctrl-C stops.\n"
)

Say = Callable[[str], None]
Cue = Callable[[dict[str, Report]], bool]


class Narrator:
    """Knows nothing of the faults: it words the changes between one window's reports and the next."""

    def __init__(self) -> None:
        self._open: dict[str, dict[str, Finding]] = {}
        self._status: dict[str, str] = {}
        self._offenders: set[tuple[str, int | None]] = set()

    def news(self, report: Report) -> Iterator[str]:
        before = self._open.get(report.job, {})
        now = {finding.id: finding for finding in report.findings if finding.confidence == "high"}
        for key, finding in now.items():
            if key not in before:
                yield f"{report.job}: FOUND {finding.kind}. {finding.summary}"
        for key, finding in before.items():
            if key not in now:
                yield f"{report.job}: CLEARED {finding.kind} {finding.subject}."
        if report.status == "healthy" != self._status.get(report.job):
            yield f"{report.job}: healthy. {report.verdict}"
        self._open[report.job], self._status[report.job] = now, report.status

    def news_of_cards(self, cards: list[CardRecord]) -> Iterator[str]:
        for card in cards:
            if card.jobs > 1 and (card.node, card.device) not in self._offenders:
                self._offenders.add((card.node, card.device))
                yield (
                    f"cards: REPEAT OFFENDER. Device {card.device} on {card.node} has been slow in "
                    f"{' and '.join(card.recent_jobs)}, at {card.lost_card_seconds:.0f} card-seconds."
                )


class Story:
    """Each act begins when the pipeline has reported the one before, so a slow machine keeps the order."""

    def __init__(self, players: jobs.Players, say: Say) -> None:
        self._players, self._say = players, say
        self._acts = self._script()
        self._cue: Cue | None = None

    def begin(self) -> None:
        self._cue = next(self._acts)

    def advance(self, reports: list[Report]) -> bool:
        """Says whether these reports have ended the story."""
        if not (self._cue and self._cue({report.job: report for report in reports})):
            return False
        self._cue = next(self._acts, None)
        return self._cue is None

    def _script(self) -> Iterator[Cue]:
        main, again, stalling = jobs.PRETRAIN, jobs.DISTILL, jobs.FINETUNE
        self._direct(f"{main.name} starts: {main.world_size} ranks write raw profiler captures.")
        self._players.start(main, jobs.CAPTURES, self._on_step)
        yield lambda reports: _has(reports.get(main.name), "slow_rank")

        self._direct(f"{jobs.UNEVEN.name} starts on 8 + 4 cards, and {jobs.CANARY} checks a faulty kernel.")
        self._players.start(jobs.UNEVEN, jobs.CAPTURES)
        write_canary(self._players.folder / jobs.CANARY, FAULTS)
        yield lambda reports: not _has(reports.get(main.name), "slow_rank")

        self._direct(f"{again.name} starts on the same servers, and the same card is slow again.")
        self._players.start(again, jobs.EVENTS)
        self._direct(
            f"{stalling.name} starts: {stalling.world_size} ranks write event lines, "
            f"and rank {jobs.STALL.rank} will hang in step {jobs.STALL.onset}."
        )
        self._players.start(stalling, jobs.EVENTS)
        yield (
            lambda reports: (
                _has(reports.get(stalling.name), "stall") and _has_finished(reports.get(again.name))
            )
        )

    def _on_step(self, step: Step) -> None:
        cycle, upcoming = divmod(step.number + 1, jobs.CYCLE)
        if cycle < jobs.CYCLES and upcoming == jobs.SLOW_FROM:
            self._direct(f"the kernels of rank {jobs.SLOW_RANK} now take {jobs.SLOW_FACTOR} times as long.")
        elif cycle < jobs.CYCLES and upcoming == jobs.SLOW_UNTIL:
            self._direct(f"rank {jobs.SLOW_RANK} is back to full speed.")

    def _direct(self, text: str) -> None:
        self._say(f"(simulator: {text})")


def _has(report: Report | None, kind: str) -> bool:
    return report is not None and any(
        finding.kind == kind and finding.confidence == "high" for finding in report.findings
    )


def _has_finished(report: Report | None) -> bool:
    return report is not None and report.status == "finished"


async def play(
    stop: asyncio.Event, *, listen: Address, window_s: float, once: bool, duration_s: float | None, say: Say
) -> None:
    """Until `stop` is set, `duration_s` has passed or, with `once`, the story is over."""
    loop, started_s = asyncio.get_running_loop(), time.monotonic()
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as it is under nohup
        loop.add_signal_handler(signal.SIGHUP, stop.set)  # a closed terminal must not leave the files behind
    if duration_s is not None:
        loop.call_later(duration_s, stop.set)

    def tell(text: str) -> None:
        say(f"{time.monotonic() - started_s:4.0f} s  {text}")

    with _stage(on_failure=lambda: loop.call_soon_threadsafe(stop.set)) as players:
        story, narrator = Story(players, tell), Narrator()

        def on_listening(address: Address) -> None:
            say(f"Status page: http://{address}/\nMetrics:     http://{address}/metrics\n")
            story.begin()

        def on_reports(reports: list[Report]) -> None:
            for report in reports:
                for line in narrator.news(report):
                    tell(line)
            if story.advance(reports):
                if once:
                    stop.set()
                else:
                    say(EPILOGUE)

        def on_cards(cards: list[CardRecord]) -> None:
            for line in narrator.news_of_cards(cards):
                tell(line)

        settings = _settings(players.folder, listen, window_s)
        await serve(settings, stop, on_listening=on_listening, on_reports=on_reports, on_cards=on_cards)


@contextlib.contextmanager
def _stage(on_failure: Callable[[], object]) -> Iterator[jobs.Players]:
    try:
        with (
            tempfile.TemporaryDirectory(prefix="stream-svc-demo-") as folder,
            contextlib.closing(jobs.Players(Path(folder), on_failure)) as players,
        ):
            yield players
        if players.failure:
            raise players.failure
    except BrokenPipeError:
        raise  # of the narration, not of the files
    except OSError as error:
        raise InputError(f"cannot write the demo's files: {error}; set TMPDIR to another folder") from error


def _settings(folder: Path, listen: Address, window_s: float) -> RunSettings:
    naming = JobNaming(pattern=path_pattern(f"{folder.name}/{{job}}"))
    return RunSettings(
        # Under the name of this machine, captures keep the nodes that they state.
        node=NodeSettings(paths=(folder,), node=socket.gethostname(), naming=naming),
        listen=listen,
        analysis=AnalysisOptions(window_s=window_s, expire_s=EXPIRE_S),
    )
