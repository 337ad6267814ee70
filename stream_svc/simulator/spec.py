"""What to simulate. The same `Job` always plays the same way."""

import math
from dataclasses import dataclass, field
from typing import Literal, get_args

from stream_svc.model.errors import InputError

SlowKind = Literal["device", "host", "loader", "throttle", "link", "stage"]
StopKind = Literal[
    "stall", "exception", "kill", "exit", "other_op", "other_size", "extra_call", "deadlock", "lone_work"
]
JobStopKind = Literal["preempt", "requeue"]
FaultKind = Literal[SlowKind, StopKind, JobStopKind, "algorithm"]
Phase = Literal["startup", "checkpoint"]
Batches = Literal["even", "packed", "padded"]
Role = Literal["tp", "cp", "dp", "ep", "pp", "world"]
Order = Literal["tp-cp-ep-dp-pp", "tp-cp-pp-ep-dp"]
Chip = Literal["910B", "910_93", "910"]

MAX_RANKS = 65_536  # each rank is a file or a folder
MAX_CARDS_PER_NODE = 16  # the largest Ascend server
MAX_OPERATIONS_PER_STEP = 30_000_000  # over all ranks; a step is held whole, at about 60 bytes each
MAX_FACTOR = 1000  # keeps simulated times far inside 64 bits
MAX_SECONDS = 86_400  # of any one pause or offset, for the same reason


def require_range(name: str, value: float, low: float, high: float = math.inf) -> None:
    if not low <= value <= high:
        bounds = f"at least {low}" if high == math.inf else f"between {low} and {high}"
        raise InputError(f"{name} must be {bounds}, not {value}")


def require_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(map(str, choices))}, not {value!r}")


@dataclass(frozen=True)
class Fault:
    """One thing wrong, in the steps from `onset` up to but not including `end`.

    docs/dev/simulator.md describes each kind. Steps are counted as they are played, on through restarts.
    """

    kind: FaultKind
    rank: int | None = None
    node: int | None = None
    stage: int | None = None
    role: Role | None = None
    factor: float = 1.25
    onset: int = 0
    end: int | None = None
    seconds: float | None = None  # after which a stalled rank goes on
    hccl_algo: str = "level0:NA;level1:NB"
    whole_job: bool = False  # a slowdown's target, in place of a rank or node
    every: int = 1  # a slowdown comes back after this many steps,
    lasts: int = 1  # for this many,
    chance: float = 1.0  # and then strikes each with this chance
    ramp: int = 1  # steps in which a slowdown grows to its factor
    phase: Phase | None = None  # in which a stalled rank stops, in place of a step

    def __post_init__(self) -> None:
        require_choice("a fault's kind", self.kind, get_args(FaultKind))
        self._check_target()
        require_range("a fault's factor", self.factor, 1, MAX_FACTOR)
        require_range("a fault's onset", self.onset, 0)
        require_range("a fault's every", self.every, 1)
        require_range("a fault's lasts", self.lasts, 1, self.every)
        require_range("a fault's chance", self.chance, 0, 1)
        require_range("a fault's ramp", self.ramp, 1)
        if self.end is not None:
            require_range("a fault's end", self.end, self.onset + 1)
        if self.seconds is not None:
            require_range("a stall's seconds", self.seconds, 0, MAX_SECONDS)
        if self.role is not None:
            require_choice("a fault's role", self.role, get_args(Role))
        if self.phase is not None:
            require_choice("a stall's phase", self.phase, get_args(Phase))
        if self.phase == "startup" and (self.onset or self.seconds is not None):
            raise InputError("a stall in start-up has no onset and no seconds")

    def _check_target(self) -> None:
        targets = [name for name in ("rank", "node", "stage") if getattr(self, name) is not None]
        if self.kind in get_args(JobStopKind):
            if targets:
                raise InputError(f"a {self.kind} fault ends the whole job, and takes no target")
            return
        allowed = ["stage"] if self.kind == "stage" else ["rank", "node"]
        if self.whole_job:
            if targets or not self.slows or self.kind == "stage":
                raise InputError("only a slowdown with no other target can be aimed at all")
        elif len(targets) != 1 or targets[0] not in allowed:
            raise InputError(f"a {self.kind} fault needs one target: {'= or '.join(allowed)}=")

    @property
    def slows(self) -> bool:
        return self.kind in get_args(SlowKind)

    @property
    def ends_attempt(self) -> bool:
        return not self.slows and self.kind != "algorithm" and self.seconds is None

    def spans(self, step: int) -> bool:
        """Whether the step lies between its onset and its end, be it in a burst or between two."""
        if not self.slows:
            return step == self.onset
        return self.onset <= step and (self.end is None or step < self.end)


@dataclass(frozen=True, kw_only=True)
class Load:
    """How the data and the model share the work out unevenly, on sound cards."""

    # Packed batches hold equal tokens in documents of any length; padded ones grow with their longest.
    batches: Batches = "even"
    length_spread: float = 0.2  # of a replica's sequence lengths: a standard deviation, as a share
    linger: int = 0  # steps for which a replica's lengths stay alike, as with sorted shards
    hot_expert: float = 0.0  # the extra tokens that the most popular experts draw, as a share
    drift: int = 0  # steps in which routing moves on to other experts; 0 is never
    causal: bool = False  # each context rank attends to all the tokens before its own

    def __post_init__(self) -> None:
        require_choice("batches", self.batches, get_args(Batches))
        require_range("length_spread", self.length_spread, 0, 1)
        require_range("hot_expert", self.hot_expert, 0, MAX_FACTOR)
        for name in ("linger", "drift"):
            require_range(name, getattr(self, name), 0)


@dataclass(frozen=True, kw_only=True)
class Lifecycle:
    """How the job's processes start, and what becomes of the others when one stops."""

    startup_s: float = 0.0  # before the first step of each attempt
    timeout_s: float | None = None  # after which a waiting rank gives up; None waits for ever
    connection_errors: bool = False  # waiting ranks fail as soon as a peer is gone, as on gloo
    launcher: bool = False  # like torchrun, it ends a node's workers when one fails, and notes their signals
    restart_s: float | None = None  # from one attempt's end to the next one's start; None is no restart

    def __post_init__(self) -> None:
        for name in ("startup_s", "timeout_s", "restart_s"):
            require_range(name, getattr(self, name) or 0, 0, MAX_SECONDS)


@dataclass(frozen=True)
class Noise:
    """What a healthy job does too. Spreads are standard deviations, as shares."""

    kernel: float = 0.02  # from one run of a kernel or transfer to the next
    card: float = 0.01  # fixed for each card, and cut off at two deviations
    imbalance: float = 0.01  # of a replica's batch, drawn anew each step; 0.1 and more is uneven load
    last_stage: float = 0.05  # extra work of the last pipeline stage
    pause_chance: float = 0.01  # that a rank's garbage collector pauses it in a step
    pause: float = 0.1  # a pause's mean length, as a share of the step's compute time
    clock_skew_s: float = 2.0  # largest offset of a node's clock
    clock_drift_ppm: float = 30.0  # largest drift of a node's clock

    def __post_init__(self) -> None:
        for name in ("kernel", "card", "imbalance", "pause_chance"):
            require_range(name, getattr(self, name), 0, 1)
        for name in ("last_stage", "pause", "clock_drift_ppm"):
            require_range(name, getattr(self, name), 0, MAX_FACTOR)
        require_range("clock_skew_s", self.clock_skew_s, 0, MAX_SECONDS)


QUIET = Noise(0, 0, 0, 0, 0, 0, 0, 0)


@dataclass(frozen=True)
class Recording:
    """How much of the job reaches the files."""

    lost: float = 0.0  # share of task and collective lines, or of raw device and host records
    missing_ranks: tuple[int, ...] = ()
    staggered: bool = False  # each rank starts recording at an operation of its own in the first step

    def __post_init__(self) -> None:
        require_range("the share of lost records", self.lost, 0, 1)


@dataclass(frozen=True, kw_only=True)
class Job:
    name: str = "simulated"
    seed: int = 0
    steps: int | None = 10  # None plays without end

    tp: int = 1
    cp: int = 1
    dp: int = 8
    pp: int = 1
    ep: int = 1
    order: Order = "tp-cp-ep-dp-pp"
    cards: tuple[int, ...] = (8,)  # on each node in turn; the last figure repeats
    chip: Chip = "910B"
    hccl_algo: str = ""

    microbatches: int = 4
    layers: int = 2  # in each stage; a layer is two blocks, attention and feed-forward
    kernels: int = 3  # in each block
    compute_ms: float = 200.0  # a rank's kernel time in a step
    activation_bytes: int = 16 << 20
    gradient_bytes: int = 128 << 20
    buckets: int = 2
    overlap: bool = False  # gradient buckets travel under the last backward pass
    sharded: bool = False  # reduce-scatter and all-gather take the place of all-reduce

    checkpoint_every: int = 0  # steps; 0 is never
    checkpoint_s: float = 2.0
    evaluate_every: int = 0  # steps; 0 is never
    evaluation_batches: tuple[int, ...] = (4,)  # of each evaluation in turn; the last figure repeats
    resize_at: int = 0  # the step from which the batch has `resized_microbatches`; 0 is never
    resized_microbatches: int = 8
    hidden_wait: bool = False  # rank 0 collects its replicas' losses, by a call that nothing records

    load: Load = field(default_factory=Load)
    lifecycle: Lifecycle = field(default_factory=Lifecycle)
    noise: Noise = field(default_factory=Noise)
    recording: Recording = field(default_factory=Recording)
    faults: tuple[Fault, ...] = ()

    @property
    def world_size(self) -> int:
        return self.tp * self.cp * self.dp * self.pp

    @property
    def most_microbatches(self) -> int:
        return max(self.microbatches, self.resized_microbatches if self.resize_at else 0)

    def __post_init__(self) -> None:
        for name in (
            "tp",
            "cp",
            "dp",
            "pp",
            "ep",
            "microbatches",
            "resized_microbatches",
            "layers",
            "kernels",
        ):
            require_range(name, getattr(self, name), 1)
        require_range("the number of ranks", self.world_size, 1, MAX_RANKS)
        if self.dp % self.ep:
            raise InputError(f"ep ({self.ep}) must divide dp ({self.dp})")
        require_choice("order", self.order, get_args(Order))
        require_choice("chip", self.chip, get_args(Chip))
        for cards in self.cards or (0,):
            require_range("cards on a node", cards, 1, 8 if self.chip == "910" else MAX_CARDS_PER_NODE)
        require_range("seed", self.seed, 0)
        if self.steps is not None:
            require_range("steps", self.steps, 1)
        require_range("compute_ms", self.compute_ms, 0.1, MAX_SECONDS * 1000)
        require_range("activation_bytes", self.activation_bytes, 1, 1 << 40)
        require_range("gradient_bytes", self.gradient_bytes, 1, 1 << 40)
        require_range("buckets", self.buckets, 1, 1000)
        require_range("checkpoint_s", self.checkpoint_s, 0, MAX_SECONDS)
        for rank in self.recording.missing_ranks:
            require_range("a missing rank", rank, 0, self.world_size - 1)
        if len(set(self.recording.missing_ranks)) == self.world_size:
            raise InputError("all ranks are missing, so nothing would be written")
        self._check_workload()

    def _check_workload(self) -> None:
        for name in ("checkpoint_every", "evaluate_every", "resize_at"):
            require_range(name, getattr(self, name), 0)
        for batches in self.evaluation_batches or (0,):
            require_range("an evaluation's batches", batches, 1)
        needs = {
            "hot_expert needs ep": self.load.hot_expert and self.ep == 1,
            "causal needs cp": self.load.causal and self.cp == 1,
            "hidden_wait needs dp": self.hidden_wait and self.dp == 1,
        }
        for need, unmet in needs.items():
            if unmet:
                raise InputError(f"{need} of 2 or more")
        passes = 2 * self.most_microbatches + (max(self.evaluation_batches) if self.evaluate_every else 0)
        operations = self.world_size * (passes * self.layers * 2 * (self.kernels + 2) + self.buckets)
        if operations > MAX_OPERATIONS_PER_STEP:
            raise InputError(
                f"a step would have about {operations:,} operations, over the limit of "
                f"{MAX_OPERATIONS_PER_STEP:,}: use fewer ranks, microbatches, layers or kernels"
            )
