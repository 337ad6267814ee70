"""Options and the files that they name: layouts, HCCL's settings, rank maps, URLs and topics."""

import contextlib
import functools
import io
from collections.abc import Callable, Iterator

import click

from fuzz.case import Case, folder_of, refusing
from fuzz.seeds import as_json
from stream_svc.cli.main import main
from stream_svc.cli.options import parse_rank_map
from stream_svc.model.communication_kernels import parse_extra_kernels
from stream_svc.model.ops import parse_op
from stream_svc.service.address import parse_address
from stream_svc.service.job_names import path_pattern
from stream_svc.simulator.fault_text import parse_fault
from stream_svc.topology.hccl.names import parse_reported
from stream_svc.topology.parallel.hints import parse_hint
from stream_svc.transport.broker import Broker, Credentials
from stream_svc.transport.topics import MessageKind, Topics, parse_shard
from tests.support.rank_tables import rank_table

_INPUTS = {"device": "910B", "modules": 2, "per_module": 8, "nics": 16, "hccs": 56, "flags": ["module_asym"]}
_CONFIG = b'window = 2.5\nlayout = "tp=2"\n[run]\nstate_dir = "s"\n'
_ALGO = "algo --chip=910B --servers=2"


def _parse_topic(topic: str) -> None:
    Topics().parse_node_topic(topic.encode(errors="replace").decode())  # MQTT allows only valid UTF-8


# The seed, and the parser.
_TEXTS: dict[str, tuple[str, Callable[[str], object]]] = {
    "hint": ("tp=4,pp=2,cp=4,ep=2,cp_algo=hybrid_cp_algo,ulysses=2,window=2,tp2d,nd1=2,nd2=2", parse_hint),
    "broker": ("mqtts://us%40er:pw@[::1]:8883/a/b?node=n", lambda url: Broker(url, Credentials())),
    "node_topic": (Topics().of_job(MessageKind.SUMMARY, "n/1", "作业"), _parse_topic),
    "shard": ("1/4", parse_shard),
    "address": ("[::1]:9847", parse_address),
    "job_pattern": ("/logs/*/run-{job}/", path_pattern),
    "fault": ("link:node=1,role=dp,factor=1.25,onset=4", parse_fault),
    "reported": ("MESH-NHR-RING", parse_reported),
    "kernels": ("my_kernel,fused=all_reduce", parse_extra_kernels),
    "op": ("hcom_allReduce__123_4_1", parse_op),
}
# The seed, and a command that ends in the option for it.
_OPTIONS = {
    "layout": ("tp=2,pp=2,dp=4,ep=2,order=tp-cp-ep-dp-pp", f"{_ALGO} --layout"),
    "hccl_algo": ("allreduce=level0:NA;level1:NHR/allgather=level0:NA;level1:ring", f"{_ALGO} --hccl-algo"),
    "chip": ("Ascend910_93", "algo --servers=2 --chip"),
    "devices": ("8,4", f"{_ALGO} --devices"),
    "size": ("1.5MiB", f"{_ALGO} --size"),
    "link_speeds": ("hccs=28,rdma=12.5", f"{_ALGO} --link-speeds"),
}


def cases() -> Iterator[Case]:
    for name, (seed, parse) in _TEXTS.items():
        yield Case(name, seed.encode(), refusing(functools.partial(_as_argument, parse)))
    for name, (seed, command) in _OPTIONS.items():
        yield Case(name, seed.encode(), functools.partial(_as_argument, _running(command)))
    inputs = as_json([_INPUTS | {"config": {"*": ["NA", "NHR", "DEFAULT"]}}])
    for name, content, parse in (
        ("rank_table", rank_table([2, 2], [0, 1]).encode(), _running("algo --chip=910_93 --rank-table")),
        ("algo_input", inputs, _running("algo --input")),
        ("rank_map", b"# ranks\n0=4,node:1=5\nrun=6\n", parse_rank_map),
        ("rank_map_json", as_json({"0": 4, "node:1": "5"}), parse_rank_map),
        ("config", _CONFIG, _configure),
    ):
        yield Case(name, content, refusing(functools.partial(_as_file, parse)))


def _as_argument(parse: Callable[[str], object], data: bytes) -> None:
    parse(data.replace(b"\0", b"").decode(errors="surrogateescape"))


def _as_file(parse: Callable[[str], object], data: bytes) -> None:
    with folder_of({"file": data}) as folder:
        parse(str(folder / "file"))


def _running(command: str) -> Callable[[str], None]:
    def run(value: str) -> None:
        with (
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
            contextlib.suppress(click.ClickException),
        ):
            main([*command.split(), value], standalone_mode=False)

    return run


def _configure(path: str) -> None:
    """Parses the options of `run`, and runs nothing."""
    parent = click.Context(main)
    command = main.get_command(parent, "run")
    assert command is not None
    with contextlib.suppress(click.UsageError):
        command.make_context("run", ["--config", path, "source"], parent)
