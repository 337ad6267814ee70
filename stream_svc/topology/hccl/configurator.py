"""The algorithms that HCCL fixes for each op when it creates a communicator, each with its reason."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache

from stream_svc.topology.hccl.names import (
    ALL_TO_ALL,
    BIG3,
    OP_COUNT,
    AlgoRequest,
    Device,
    HcclOp,
    Inner,
    Outer,
    Triple,
)
from stream_svc.topology.hccl.requests import NO_REQUESTS, Levels, Requests

# Distinct communicator shapes remembered. A job has a few dozen.
CACHED_SHAPES = 1024


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """One rank's view of a communicator. A module is a server, or half of a 16-card 910B server."""

    device: Device
    modules: int
    per_module: int
    nics: int  # local ranks with a network port
    # Ordered pairs of local ranks, by the link that joins them.
    hccs: int = 0
    sio: int = 0
    hccs_sw: int = 0
    module_asym: bool = False
    pod_server_asym: bool = False
    pod_device_asym: bool = False
    standard_card: bool = False  # no fast link between local ranks
    mixed_devices: bool = False
    single_mesh: bool = False
    cpu_rank: bool = False
    on_310p_device: bool = False
    heterogeneous: bool = False
    op_base: bool = True  # eager calls, as from PyTorch; false is graph mode
    deterministic: int = 0
    requests: Requests = NO_REQUESTS

    @property
    def pods_uneven(self) -> bool:
        return self.pod_server_asym and not self.module_asym

    def stays_layered(self, op: int) -> bool:
        """Whether this op keeps its levels although the modules differ in size."""
        return op in BIG3 and self.device is Device.A3 and not self.pod_device_asym


class ConfigurationError(Exception):
    """HCCL would fail with E_PARA."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(reason)
        self.name = name


@dataclass(frozen=True)
class Choice:
    triple: Triple
    reasons: tuple[str, ...]  # one for each level, or one for all
    auto: bool = False  # each call picks its own level 1
    warnings: tuple[str, ...] = ()  # keys of WARNINGS


WARNINGS = {
    "forced_whole_ring": "the placement is uneven, so HCCL runs one flat ring whatever is asked for",
    "level0_ignored": "HCCL chooses level 0 from the links and ignores the request",
    "pipeline_unavailable": "`pipeline` needs a 910B or 910_93 chip and eager mode",
    "level1_ignored": "`fullmesh` and `pairwise` apply only to all-to-all",
}


@dataclass(frozen=True)
class Configuration:
    choices: Mapping[int, Choice]
    topology: str
    deterministic_optimisation: bool

    def direct_get(self, op: int) -> Choice:
        return self.choices.get(op, self.choices[HcclOp.INVALID])

    def get(self, op: int) -> Choice:
        choice = self.direct_get(op)
        _require_executable(choice.triple)
        return choice

    def set(self, op: int, triple: Triple) -> "Configuration":
        _require_executable(triple)
        choice = replace(self.direct_get(op), triple=triple, reasons=("the program set it",))
        return replace(self, choices={**self.choices, op: choice})


@lru_cache(CACHED_SHAPES)
def configure(inputs: Inputs) -> Configuration:
    optimised = (
        inputs.single_mesh
        and inputs.per_module > 2
        and inputs.device is Device.A2
        and inputs.deterministic > 0
    )
    if inputs.heterogeneous:
        flat = Choice(Triple(), ("a heterogeneous communicator is not configured",))
        return Configuration(dict.fromkeys(range(OP_COUNT), flat), "HETEROG", optimised)
    choices = {op: choose(inputs, op) for op in range(OP_COUNT)}
    whole = choices[HcclOp.ALL].triple
    _require_executable(whole)
    if inputs.device is Device.COUNT:
        raise ConfigurationError("device_type", "the chip type is not valid")
    renamed = {Inner.WHOLE_RING: "COMMON", Inner.RESERVED: "COMMON", Inner.STAR: "ES_MESH"}
    return Configuration(choices, renamed.get(whole.level0, whole.level0.value), optimised)


def choose(inputs: Inputs, op: int) -> Choice:
    """The first rule that applies decides."""
    asked = inputs.requests.of(op)
    nothing_asked = asked.level0 is asked.level1 is AlgoRequest.DEFAULT
    uneven_modules = inputs.module_asym and not inputs.stays_layered(op)

    if inputs.device is Device.P3 and not inputs.cpu_rank and not inputs.on_310p_device:
        return Choice(Triple(), ("310P3 cards always run one flat ring",))

    if inputs.pods_uneven and (op in BIG3 or op == HcclOp.ALL):
        level0, why, warnings = _level0(inputs, asked.level0)
        _require_nics(inputs, level0)
        reasons = why, "super pods differ in server count, which forces AHC", "AHC spans the super pods"
        return Choice(Triple(level0, Outer.AHC), reasons, warnings=warnings)

    if inputs.pods_uneven and inputs.device is Device.A3 and op in ALL_TO_ALL:
        layered = _layered(inputs, op, asked)
        if not nothing_asked:
            return layered
        return Choice(Triple(level2=layered.triple.level2), ("uneven super pods make all-to-all flat",))

    if asked.level0 is not AlgoRequest.NULL and (inputs.pods_uneven or uneven_modules):
        cause = "super pods differ in server count" if inputs.pods_uneven else "modules differ in rank count"
        warnings = () if nothing_asked else ("forced_whole_ring",)
        return Choice(Triple(), (f"{cause}, which forces one flat ring",), warnings=warnings)

    if inputs.cpu_rank:
        return Choice(Triple(Inner.STAR, Outer.STAR), ("a host CPU is a member, which needs a star",))

    layered = _layered(inputs, op, asked)
    _require_nics(inputs, layered.triple.level0)
    return layered


def _layered(inputs: Inputs, op: int, asked: Levels) -> Choice:
    level0, why0, warnings = _level0(inputs, asked.level0)
    level1, warning = _requested_level1(inputs, op, asked.level1)
    auto = level1 is None and inputs.device is Device.A2
    level1, why1 = _default_level1(inputs) if level1 is None else (level1, f"{level1} was asked for")
    level2, why2 = _level2(asked.level2)
    return Choice(Triple(level0, level1, level2), (why0, why1, why2), auto, warnings + warning)


def _level0(inputs: Inputs, asked: AlgoRequest) -> tuple[Inner, str, tuple[str, ...]]:
    if asked is AlgoRequest.NULL:
        return Inner.RESERVED, "`level0:null` turns level 0 off", ()
    warnings = () if asked in (AlgoRequest.DEFAULT, AlgoRequest.NA) else ("level0_ignored",)
    return *(_without_fast_links(inputs) if inputs.standard_card else _with_fast_links(inputs)), warnings


def _without_fast_links(inputs: Inputs) -> tuple[Inner, str]:
    size = inputs.per_module
    if not 1 <= size <= 8:
        reason = f"a module without fast links must have 1 to 8 ranks, not {size}"
        raise ConfigurationError("standard_card_size", reason)
    if size == 2 and inputs.device is not Device.A2:
        return Inner.MESH_2P, "two cards without a fast link pair up"
    return (
        Inner.SINGLE_RING,
        "each server has one rank" if size == 1 else "no fast link joins the local ranks",
    )


def _with_fast_links(inputs: Inputs) -> tuple[Inner, str]:
    size = inputs.per_module
    # A 16-card server has two full meshes.
    if inputs.device is Device.A2 and inputs.hccs in (size * (size - 1), 2 * size * (size - 1)):
        return Inner.MESH, f"HCCS joins every pair of the {size} ranks in a module"
    if inputs.device is Device.A3:
        if inputs.sio == size > 0 and inputs.hccs_sw == size * (size - 2) > 0:
            return Inner.DOUBLE_RING, "both dies of every card take part, which allows two rings"
        return Inner.SINGLE_RING, "two rings need both dies of two or more cards"
    by_size = {1: Inner.SINGLE_RING, 2: Inner.SINGLE_RING, 4: Inner.MESH_4P, 8: Inner.RING_8P}
    return by_size.get(size, Inner.WHOLE_RING), f"the choice is fixed for {size} ranks in a module"


def _requested_level1(inputs: Inputs, op: int, asked: AlgoRequest) -> tuple[Outer | None, tuple[str, ...]]:
    """The algorithm, or None to fall back on the default."""
    match asked:
        case AlgoRequest.HDR:
            return Outer.HD, ()
        case AlgoRequest.RING | AlgoRequest.NHR | AlgoRequest.NHR_V1 | AlgoRequest.NB:
            return Outer[asked.name], ()
        case AlgoRequest.AHC | AlgoRequest.AHC_BROKE if op in BIG3 or op >= HcclOp.ALL:
            return Outer[asked.name], ()
        case AlgoRequest.PIPELINE if inputs.device in (Device.A2, Device.A3) and inputs.op_base:
            return Outer.PIPELINE, ()
        case AlgoRequest.PIPELINE:
            return None, ("pipeline_unavailable",)
        case AlgoRequest.FULLMESH | AlgoRequest.PAIRWISE:
            return None, ("level1_ignored",)
    return None, ()


def _default_level1(inputs: Inputs) -> tuple[Outer, str]:
    fallback = Outer.NHR if inputs.device is Device.A3 else Outer.HD
    level1 = Outer.RING if inputs.modules in (1, 3, 5, 6, 7) else fallback
    return level1, f"{level1} is the default for {inputs.modules} module{'s' * (inputs.modules != 1)}"


def _level2(asked: AlgoRequest) -> tuple[Outer, str]:
    if asked not in (
        AlgoRequest.HDR,
        AlgoRequest.RING,
        AlgoRequest.NHR,
        AlgoRequest.NB,
        AlgoRequest.PIPELINE,
    ):
        return Outer.NHR, "NHR is the default between super pods"
    level2 = Outer.HD if asked is AlgoRequest.HDR else Outer[asked.name]
    return level2, f"{level2} was asked for between super pods"


def _require_nics(inputs: Inputs, level0: Inner) -> None:
    exempt = inputs.standard_card or inputs.device is Device.A2 or inputs.mixed_devices
    if not exempt and inputs.per_module == 8 and inputs.nics != 8 and level0 is not Inner.RING_8P:
        reason = f"a module of 8 ranks needs 8 network ports, and has {inputs.nics}"
        raise ConfigurationError("nic_count", reason)


def _require_executable(triple: Triple) -> None:
    if triple.rejected:
        reason = "a whole ring on level 0 cannot be combined with HD on level 1"
        raise ConfigurationError("whole_ring_with_hd", reason)
