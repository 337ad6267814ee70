"""Groups of options of the services. Each decorator hands the command one finished value."""

import functools
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from stream_svc.cli import options
from stream_svc.cli.hccl_options import hccl_options
from stream_svc.model.errors import InputError
from stream_svc.model.options import AnalysisOptions
from stream_svc.service.job_names import JobNaming, job_from_environment, node_from_environment
from stream_svc.service.node import NodeSettings
from stream_svc.transport.broker import Broker, Credentials, is_broker_url

Function = Callable[..., Any]

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)

broker_option = click.option(
    "--broker",
    "broker_url",
    metavar="URL",
    required=True,
    help="mqtt://[USER@]HOST[:PORT][/PREFIX], or mqtts://... for TLS.",
)


def credential_options(command: Function) -> Function:
    """Gives `credentials`."""

    @options.together(
        click.option("--username", help="For the broker. With a password: the node's name, or `aggregator`."),
        click.option("--password-file", type=_FILE, help="Holds the password; or set STREAM_SVC_PASSWORD."),
        click.option(
            "--ca-file", type=_FILE, help="Verify the broker by this PEM file, not by the system's."
        ),
        click.option("--cert-file", type=_FILE, help="A client certificate, as PEM."),
        click.option("--key-file", type=_FILE, help="Its key, unless that is in the same file."),
    )
    @functools.wraps(command)
    def with_credentials(**values: Any) -> Any:
        names = ("username", "password_file", "ca_file", "cert_file", "key_file")
        given = {name: values.pop(name) for name in names}
        password = os.environ.get("STREAM_SVC_PASSWORD") or None
        return command(credentials=Credentials(password=password, **given), **values)

    return with_credentials


def node_options(command: Function) -> Function:
    """Gives `node`. It goes below `credential_options`."""

    @options.together(
        click.argument("sources", metavar="SOURCE...", nargs=-1, required=True),
        options.job_option,
        options.job_pattern_option,
        options.node_option,
        options.rank_map_option,
        options.communication_kernels_option,
    )
    @functools.wraps(command)
    def with_node(
        *, sources: tuple[str, ...], job: Any, job_pattern: Any, node: Any, rank_map: Any, **values: Any
    ) -> Any:
        urls = [source for source in dict.fromkeys(sources) if re.match(r"\w+://", source)]
        if "" in sources or not all(map(is_broker_url, urls)):
            raise InputError("a source is a file, a folder, or an mqtt:// or mqtts:// URL")
        settings = NodeSettings(
            paths=tuple(Path(source) for source in sources if source not in urls),
            brokers=tuple(Broker(url, values["credentials"]) for url in urls),
            node=node or node_from_environment(os.environ),
            naming=JobNaming(fixed=job, pattern=job_pattern, fallback=job_from_environment(os.environ)),
            rank_map=rank_map,
            communication_kernels=values.pop("communication_kernels"),
        )
        return command(node=settings, **values)

    return with_node


def analysis_options(command: Function) -> Function:
    """Gives `analysis`."""

    @options.together(
        options.window_option,
        options.expire_option,
        options.retention_option,
        options.layout_option,
        functools.partial(hccl_options, live=True),
    )
    @functools.wraps(command)
    def with_analysis(
        *, window: float, expire: float, retention_days: float, layout: Any, hccl: Any, **values: Any
    ) -> Any:
        analysis = AnalysisOptions(
            layout=layout, hccl=hccl, window_s=window, expire_s=expire, retention_days=retention_days
        )
        return command(analysis=analysis, **values)

    return with_analysis
