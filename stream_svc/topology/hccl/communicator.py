"""What HCCL learns about a communicator from the places of its own members.

HCCL asks the driver which link joins each pair of local cards. An observer cannot, so the links are
modelled from the device ids.
"""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from stream_svc.topology.hccl.configurator import CACHED_SHAPES, Inputs
from stream_svc.topology.hccl.names import BIG3, AlgoRequest, Device
from stream_svc.topology.hccl.requests import NO_REQUESTS, Requests


class Place(NamedTuple):
    """Where a rank runs."""

    server: str
    device: int
    pod: str | None = None
    networked: bool = True


class Server(NamedTuple):
    devices: tuple[int, ...]
    pod: int  # numbered in order of appearance; -1 for none
    nics: int


# How many servers of each kind. It has no names, so like communicators share one.
Shape = tuple[tuple[Server, int], ...]


@dataclass(frozen=True, kw_only=True)
class Setting:
    """What HCCL reads from the machine and the environment, apart from the members."""

    device: Device
    requests: Requests = NO_REQUESTS
    pcie_cards: bool = False  # a machine with no HCCS between its cards
    mixed_devices: bool = False
    op_base: bool = True
    deterministic: int = 0
    aiv: bool = False  # HCCL_OP_EXPANSION_MODE=AIV
    buffer_mib: int = 200  # HCCL_BUFFSIZE
    link_speeds: tuple[tuple[str, float], ...] = ()  # GB/s, in place of those that HCCL plans with


@dataclass(frozen=True)
class Communicator:
    """As the ranks of one server see it."""

    setting: Setting
    inputs: Inputs
    ranks: int
    servers: int
    pods: int  # 0 unless every member is in a super pod


def shape_of(places: Iterable[Place]) -> Shape:
    pods: dict[str | None, int] = {None: -1}
    kinds: Counter[Server] = Counter()
    for _, local in groupby(sorted(places), key=lambda place: place.server):
        _, devices, pod, networked = zip(*local, strict=True)
        kinds[Server(devices, pods.setdefault(pod[0], len(pods) - 1), sum(networked))] += 1
    return tuple(sorted(kinds.items()))


def describe(shape: Shape) -> str:
    """Such as `2 x 8 + 4`: two servers with eight members each, and one with four."""
    sizes: Counter[int] = Counter()
    for server, count in shape:
        sizes[len(server.devices)] += count
    ordered = sorted(sizes.items(), reverse=True)
    return " + ".join(f"{n} x {size}" if n > 1 or len(sizes) == 1 else str(size) for size, n in ordered)


@lru_cache(CACHED_SHAPES)
def views(shape: Shape, setting: Setting) -> tuple[Communicator, ...]:
    """The distinct views that members have, the fullest server's first. An even placement has one."""
    kinds = {(server.devices, server.nics): server for server, _ in shape}.values()
    ordered = sorted(kinds, key=lambda server: -len(server.devices))
    return tuple(dict.fromkeys(_view(shape, local, setting) for local in ordered))


def _view(shape: Shape, local: Server, setting: Setting) -> Communicator:
    servers = sum(count for _, count in shape)
    links = _links(local.devices, setting)
    standard_card = setting.device is Device.P3 or not (links["hccs"] or links["sio"] or links["hccs_sw"])
    standard_card &= not setting.mixed_devices
    modules = _module_sizes(shape, setting.device is Device.A2 and not standard_card)
    module_asym = len(modules) > 1 and not setting.mixed_devices
    pods, pod_server_asym, pod_device_asym = _pods(shape, module_asym, setting)
    per_module = len(local.devices) // (2 if setting.device is Device.A2 and links["pcie"] else 1)
    nics = len(local.devices) if servers == 1 or pods == 1 else local.nics
    single_mesh = servers == 1 and not links["pcie"]
    if setting.mixed_devices:
        per_module = math.gcd(*modules)
        links, nics = _links(local.devices[:per_module], setting), min(nics, per_module)
    inputs = Inputs(
        device=setting.device,
        modules=modules.total(),
        per_module=per_module,
        nics=nics,
        hccs=links["hccs"],
        sio=links["sio"],
        hccs_sw=links["hccs_sw"],
        module_asym=module_asym,
        pod_server_asym=pod_server_asym,
        pod_device_asym=pod_device_asym,
        standard_card=standard_card,
        mixed_devices=setting.mixed_devices,
        single_mesh=single_mesh,
        op_base=setting.op_base,
        deterministic=setting.deterministic,
        requests=setting.requests,
    )
    return Communicator(setting, inputs, sum(size * count for size, count in modules.items()), servers, pods)


def _links(devices: tuple[int, ...], setting: Setting) -> Counter[str]:
    """Ordered pairs by link type. Cards whose ids fall in one block have the nearer link."""
    pairs = len(devices) * (len(devices) - 1)
    blocks = {
        Device.A1: (4, "hccs", "pcie"),
        Device.A2: (8, "hccs", "pcie"),
        Device.A3: (2, "sio", "hccs_sw"),
    }
    if setting.pcie_cards or setting.device not in blocks:
        return Counter(pcie=pairs)
    block, near, far = blocks[setting.device]
    near_pairs = sum(n * (n - 1) for n in Counter(device // block for device in devices).values())
    return Counter({near: near_pairs, far: pairs - near_pairs})


def _module_sizes(shape: Shape, halves: bool) -> Counter[int]:
    """How many modules there are of each size."""
    sizes: Counter[int] = Counter()
    for server, count in shape:
        for size in Counter(device // 8 if halves else 0 for device in server.devices).values():
            sizes[size] += count
    return sizes


def _pods(shape: Shape, module_asym: bool, setting: Setting) -> tuple[int, bool, bool]:
    """The number of super pods, and whether they differ in servers and in ranks."""
    servers: Counter[int] = Counter()
    ranks: Counter[int] = Counter()
    for server, count in shape:
        servers[server.pod] += count
        ranks[server.pod] += count * len(server.devices)
    if -1 in servers or setting.device is not Device.A3:
        return 0, False, False
    server_asym = len(set(servers.values())) > 1 and not setting.mixed_devices
    if server_asym and not module_asym and not asks_for_ahc(setting.requests):
        # HCCL cuts the pods into equal pieces.
        return servers.total() // math.gcd(*servers.values()), False, False
    return len(servers), server_asym, len(set(ranks.values())) > 1


def asks_for_ahc(requests: Requests) -> bool:
    return any(requests.of(op).level1 in (AlgoRequest.AHC, AlgoRequest.AHC_BROKE) for op in BIG3)
