"""All that a node keeps about one rank."""

import copy
from typing import Annotated

import numpy as np

from stream_svc.analysis.node.coverage import Coverage
from stream_svc.analysis.node.in_flight import InFlight, InFlightState
from stream_svc.analysis.node.phase_times import phase_flags, with_phases
from stream_svc.analysis.node.recording import StepCutter, StepCutterState
from stream_svc.model.activity import IN_FLIGHT, Activity, Phase, Stack
from stream_svc.model.arrays import find
from stream_svc.model.columns import UNKNOWN, Floats, Ints, Mask, Rows
from stream_svc.model.job import RankInfo
from stream_svc.model.state import Shape
from stream_svc.model.summary import STEP_HISTORY, STEPS, LastState, RankProgress, StepFlag

# Recordings of one rank that are open at once. One that never ended is closed by the fifth.
MAX_RECORDINGS = 4
MAX_PHASES = 64
PROFILED_OPERATORS = 16
# Of earlier attempts. Each is sent when it ends, and again in every snapshot.
MAX_ENDINGS = 8
FRAMES_OF_AN_ENDING = 16


class RankTrackerState(Shape, kw_only=True):
    info: RankInfo
    progress: RankProgress
    in_flight: InFlightState
    history: Annotated[Rows, STEPS]
    operators: list[tuple[int, int]]
    coverage: dict[str, dict[str, tuple[int, int]]]  # by kind of row, then by origin
    recordings: dict[str, StepCutterState]
    phases: list[Phase]
    unsent_steps: Annotated[Rows, STEPS]
    serial: int
    endings: list[LastState] = []


class RankTracker:
    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.info = RankInfo(rank=rank)
        self.progress = RankProgress(rank=rank)
        self.in_flight = InFlight()
        self.endings: list[LastState] = []
        self.history = STEPS.rows()
        self.operators: list[tuple[int, int]] = []  # name and time, the costliest first
        self._coverage = {kind: Coverage() for kind in ("tasks", "calls", "steps")}
        self._recordings: dict[str, StepCutter] = {}
        self._phases: dict[int, Phase] = {}  # by start
        self._unsent_steps: list[Rows] = []
        self._serial = 0

    def restarts_with(self, info: RankInfo) -> bool:
        return None not in (info.attempt, self.info.attempt) and info.attempt != self.info.attempt

    @property
    def open_origins(self) -> list[str]:
        return [origin for origin, recording in self._recordings.items() if not recording.ended]

    def note_rival(self, time_ns: int) -> None:
        """The numbers of calls may be either process's, so they are learnt anew."""
        self.progress.rival_ns, self.in_flight = max(time_ns, self.progress.rival_ns or 0), InFlight()

    def keep_ending(self) -> None:
        """Before a restart, which forgets where the rank stood."""
        progress = copy.copy(self.progress)
        if stack := progress.stack:
            progress.stack = Stack(stack.time_ns, stack.frames[:FRAMES_OF_AN_ENDING])
        pending, positions = self.in_flight.pending(self.rank), self.in_flight.positions(self.rank)
        state = LastState(
            info=self.info,
            progress=progress,
            pending=[row[1:] for row in pending],
            positions=[row[1:] for row in positions],
        )
        self.endings = [*self.endings, state][-MAX_ENDINGS:]

    def restart(self) -> None:
        """The steps of the attempt that ends are still sent: the job's past is a measure of the next."""
        for origin in self._recordings:
            self._close(origin, final=False)
        unsent = self._unsent_steps
        self._begin_anew()
        self._unsent_steps = unsent

    def _begin_anew(self) -> None:
        self._recordings.clear()
        self._phases.clear()
        self.in_flight = InFlight()
        former = self.progress
        self.progress = RankProgress(
            rank=self.rank,
            generation=former.generation,
            former_end_ns=former.progress_ns or former.former_end_ns,
        )
        self._new_generation()

    def disown(self, origin: str) -> bool:
        """Forget a recording that proved to be another rank's, and say whether any other is left."""
        others = {name: recording for name, recording in self._recordings.items() if name != origin}
        for coverage in self._coverage.values():
            coverage.spans.pop(origin, None)
        self._begin_anew()
        self._recordings, self.info = others, RankInfo(rank=self.rank)
        self.progress.former_end_ns, self.progress.withdrawn = None, not others
        return bool(others)

    def _new_generation(self) -> None:
        self.progress.generation += 1
        self.history, self._unsent_steps, self._serial, self.operators = STEPS.rows(), [], 0, []
        self._coverage["steps"] = Coverage()

    def fresh(self, kind: str, origin: str, starts: Ints, ends: Ints) -> Mask | None:
        """Which tasks or calls no other recording has given; None for all of them."""
        return self._coverage[kind].claim(origin, starts, np.maximum(ends, starts))

    def add(self, activity: Activity, kernels: Rows, finished_calls: Rows) -> None:
        last_call_ns = _latest(finished_calls["end_ns"], finished_calls["start_ns"])
        latest_ns = max(last_call_ns, _latest(activity.task_times[1], activity.step_marks["end_ns"]))
        if self.progress.started_ns is None:
            begun = [rows["start_ns"] for rows in (activity.tasks, activity.collectives, activity.step_marks)]
            self.progress.started_ns = min((int(each.min()) for each in begun if len(each)), default=None)
        self._note_progress(activity, latest_ns)
        if len(finished_calls):
            self.progress.last_call_ns = max(last_call_ns, self.progress.last_call_ns or 0)
            self.progress.lost_calls |= self.in_flight.has_skipped
        if len(activity.step_marks):
            self.in_flight.forget_before(int(activity.step_marks["start_ns"].max()))
        if activity.origin not in self._recordings:
            self._make_room()
        recording = self._recordings.get(activity.origin) or StepCutter()
        self._recordings[activity.origin] = recording
        recording.add(activity, kernels, finished_calls, latest_ns)
        if recording.held.is_full:
            self._close(activity.origin, final=False)

    def _make_room(self) -> None:
        over = [origin for origin, recording in self._recordings.items() if recording.ended]
        if not over and len(self._recordings) >= MAX_RECORDINGS:
            over = [next(iter(self._recordings))]
        for origin in over:
            self._close(origin, final=True)
            del self._recordings[origin]

    def _note_progress(self, activity: Activity, latest_ns: int) -> None:
        progress = self.progress
        for phase in activity.phases:
            self._phases[phase.start_ns] = phase
            latest_ns = max(latest_ns, phase.end_ns or phase.start_ns)
        if latest_ns > (progress.progress_ns or 0):
            progress.progress_ns = latest_ns
        if len(activity.step_marks):
            # A whole step has run since, so the line that ended the phase was lost.
            begun_ns = int(activity.step_marks["start_ns"].max())
            for phase in self._phases.values():
                if phase.end_ns is None and phase.start_ns < begun_ns and self._serial > 0:
                    self._phases[phase.start_ns] = Phase(phase.name, phase.start_ns, begun_ns)
        if self._phases:
            step_ns = int(activity.step_marks["start_ns"].min()) if len(activity.step_marks) else None
            progress.phase_times = with_phases(progress.phase_times, self._phases.values(), step_ns)
            self._phases = dict(sorted(self._phases.items())[-MAX_PHASES:])
        progress.phase = next((phase.name for phase in self._phases.values() if phase.end_ns is None), None)
        progress.heartbeat_ns = activity.heartbeat_ns or progress.heartbeat_ns
        progress.stack = activity.stack or progress.stack
        if progress.stack and progress.stack.time_ns < (progress.progress_ns or 0):
            progress.stack = None
        calls = activity.collectives
        if latest_ns or np.any(calls["end_ns"] == IN_FLIGHT):
            exit_ns = progress.exit.time_ns if progress.exit else None
            progress.exit = progress.exit if exit_ns and latest_ns <= exit_ns else None
        progress.exit = progress.exit.completed_by(activity.exit) if progress.exit else activity.exit
        progress.is_dump = activity.is_dump or (progress.is_dump and not latest_ns)
        progress.ended = activity.ended

    def take_steps(self, *, final: bool) -> Rows:
        """Close the steps that can be closed, and return those not yet sent."""
        final = final or self.progress.exit is not None
        for origin, recording in self._recordings.items():
            if final or recording.has_news:
                self._close(origin, final=final)
        steps, self._unsent_steps = STEPS.join(self._unsent_steps), []
        return steps

    def _close(self, origin: str, *, final: bool) -> None:
        recording = self._recordings[origin]
        steps = recording.close_steps(final=final)
        if recording.recut:
            recording.recut = False
            self._new_generation()
        if recording.profile is not None:
            self.operators, recording.profile = _costliest(recording.profile), None
        if len(steps):
            self._number(self._unseen(origin, steps))

    def _unseen(self, origin: str, steps: Rows) -> Rows:
        timed = steps["end_ns"] != UNKNOWN
        is_known = find(np.sort(self.history["step"], kind="stable"), steps["step"]) >= 0
        keep = ~(is_known & ((steps["step"] != UNKNOWN) | ~timed))
        ends = steps["end_ns"][timed]
        fresh = self._coverage["steps"].claim(origin, ends - steps["span_ns"][timed], ends)
        if fresh is not None:
            keep[timed] &= fresh
        # A counter that begins anew without a new attempt repeats numbers, at a later time.
        if len(self.history) and self.history["end_ns"][-1] != UNKNOWN:
            keep |= steps["end_ns"] - steps["span_ns"] // 2 > self.history["end_ns"].max()
        return steps.compress(keep)

    def _number(self, steps: Rows) -> None:
        if not len(steps):
            return
        steps["rank"], steps["generation"] = self.rank, self.progress.generation
        steps["serial"] = self._serial + np.arange(len(steps))
        self._serial += len(steps)
        if self.info.clock == "host":
            steps["flags"] |= np.uint8(StepFlag.HOST_CLOCK)
        if self._phases:
            steps["flags"] |= phase_flags(self._phases.values(), steps, self.history["end_ns"][-1:])
        self._unsent_steps.append(steps)
        self.history = STEPS.copy(STEPS.join([self.history, steps])[-STEP_HISTORY:])

    def save(self) -> RankTrackerState:
        return RankTrackerState(
            info=self.info,
            progress=self.progress,
            in_flight=self.in_flight.save(),
            history=self.history,
            operators=self.operators,
            coverage={kind: coverage.spans for kind, coverage in self._coverage.items()},
            recordings={origin: recording.save() for origin, recording in self._recordings.items()},
            phases=list(self._phases.values()),
            unsent_steps=STEPS.join(self._unsent_steps),
            serial=self._serial,
            endings=self.endings,
        )

    def load(self, state: RankTrackerState) -> None:
        self.info, self.progress, self.operators = state.info, state.progress, state.operators
        self.in_flight.load(state.in_flight)
        self.endings = state.endings
        self.history, self._unsent_steps, self._serial = state.history, [state.unsent_steps], state.serial
        self._coverage |= {kind: Coverage(spans) for kind, spans in state.coverage.items()}
        for origin, saved in state.recordings.items():
            self._recordings[origin] = StepCutter()
            self._recordings[origin].load(saved)
        self._phases = {phase.start_ns: phase for phase in state.phases}


def _latest(*times: Ints) -> int:
    return max((int(each.max(initial=0)) for each in times if len(each)), default=0)


def _costliest(profile: Floats) -> list[tuple[int, int]]:
    names = (-profile).argsort(kind="stable")[:PROFILED_OPERATORS]
    times = zip(names.tolist(), profile.take(names).tolist(), strict=True)
    return [(name, int(time)) for name, time in times if time > 0]
