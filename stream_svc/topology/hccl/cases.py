"""Configurator inputs and outcomes as JSON, for `algo --input`."""

from typing import Annotated, Any, Literal

import msgspec

from stream_svc.model.errors import InputError
from stream_svc.topology.hccl.configurator import Choice, ConfigurationError, Inputs, configure
from stream_svc.topology.hccl.names import AlgoRequest, Device, HcclOp
from stream_svc.topology.hccl.requests import Levels, Requests

REPORTED_OPS = (
    HcclOp.BROADCAST,
    HcclOp.ALLREDUCE,
    HcclOp.REDUCE,
    HcclOp.SEND,
    HcclOp.ALLGATHER,
    HcclOp.REDUCE_SCATTER,
    HcclOp.ALLTOALLV,
    HcclOp.ALLTOALLVC,
    HcclOp.ALLTOALL,
    HcclOp.SCATTER,
    HcclOp.ALLGATHER_V,
    HcclOp.ALL,
    HcclOp.BARRIER,
)
_Count = Annotated[int, msgspec.Meta(ge=0, le=2**32)]
_Flag = Literal[
    "module_asym",
    "pod_server_asym",
    "pod_device_asym",
    "standard_card",
    "mixed_devices",
    "single_mesh",
    "cpu_rank",
    "on_310p_device",
    "heterogeneous",
]


class _Case(msgspec.Struct, forbid_unknown_fields=True):
    device: Device
    modules: _Count
    per_module: _Count
    nics: _Count
    hccs: _Count = 0
    sio: _Count = 0
    hccs_sw: _Count = 0
    flags: list[_Flag] = []
    op_base: bool = True
    deterministic: Literal[0, 1, 2] = 0
    config: dict[str, Annotated[list[str], msgspec.Meta(min_length=3, max_length=4)]] = {}


def parse_cases(text: str) -> list[Inputs]:
    try:
        cases = msgspec.json.decode(text, type=list[_Case])
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise InputError(f"not a JSON list of configurator inputs: {error}") from error
    return [_inputs(case, position) for position, case in enumerate(cases)]


def outcome(inputs: Inputs) -> dict[str, Any]:
    try:
        configuration = configure(inputs)
    except ConfigurationError as error:
        return {"error": error.name}
    choices = {op.name: configuration.direct_get(op) for op in REPORTED_OPS}
    return {
        "topo": configuration.topology,
        "det_optim": configuration.deterministic_optimisation,
        "ops": {name: _row(choice) for name, choice in choices.items()},
        "warnings": sorted({warning for choice in choices.values() for warning in choice.warnings}),
    }


def _row(choice: Choice) -> list[str | bool]:
    row: list[str | bool] = [*map(str, choice.triple), choice.auto]
    return [*row, "rejected"] if choice.triple.rejected else row


def _inputs(case: _Case, position: int) -> Inputs:
    fields = msgspec.structs.asdict(case)
    fields |= dict.fromkeys(fields.pop("flags"), True)
    try:
        asked = {
            key: Levels(*(AlgoRequest[word] for word in words)) for key, words in fields.pop("config").items()
        }
        others = asked.pop("*", Levels())
        by_op = tuple((HcclOp[name], levels) for key, levels in asked.items() for name in key.split())
    except KeyError as error:
        raise InputError(f"unknown op or request {error} - at `$[{position}].config`") from error
    return Inputs(**fields, requests=Requests(others, by_op))
