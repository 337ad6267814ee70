"""Options that several commands share."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from stream_svc.formats.text import load_json
from stream_svc.model.communication_kernels import parse_extra_kernels
from stream_svc.model.errors import InputError
from stream_svc.model.job import MAX_RANKS
from stream_svc.model.text import MAX_NAME_CHARS
from stream_svc.service.address import Address, parse_address
from stream_svc.service.job_names import path_pattern
from stream_svc.sources.files.small import read_text
from stream_svc.topology.parallel.hints import parse_hint

Command = TypeVar("Command", bound=Callable[..., Any])


def parsed_by(parse: Callable[[Any], Any]) -> Callable[[click.Context, click.Parameter, Any], Any]:
    """A click callback that reports an `InputError` as a bad value of its option."""

    def callback(_ctx: click.Context, _parameter: click.Parameter, value: Any) -> Any:
        try:
            return None if value is None else parse(value)
        except InputError as error:
            raise click.BadParameter(str(error)) from error

    return callback


def together(*decorators: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def parse_name(name: str) -> str:
    if not name or len(name) > MAX_NAME_CHARS or any("\ud800" <= char <= "\udfff" for char in name):
        raise InputError(f"a name has 1 to {MAX_NAME_CHARS} characters of valid UTF-8")
    return name


def parse_rank_map(text: str) -> dict[str, int]:
    """`KEY=RANK` pairs or a JSON object, given in place or in a file."""
    source = ""
    if text and "=" not in text and not text.lstrip().startswith("{"):
        source, text = f"{text}: ", read_text(text)
    try:
        pairs = _json_pairs(text) if text.lstrip().startswith("{") else _listed_pairs(text)
        ranks: dict[str, int] = {}
        for key, rank in pairs:
            if not key or not re.fullmatch(r"[0-9]{1,9}", rank) or int(rank) >= MAX_RANKS:
                raise InputError(f"`{key[:80]}={rank[:80]}` is not KEY=RANK with a rank below {MAX_RANKS}")
            if ranks.setdefault(key, int(rank)) != int(rank):
                raise InputError(f"`{key[:80]}` is given two ranks")
    except InputError as error:
        raise InputError(f"{source}{error}") from error
    return ranks


def _json_pairs(text: str) -> list[tuple[str, str]]:
    return [(key, str(rank)) for key, rank in load_json(text.encode("utf-8", "replace")).items()]


def _listed_pairs(text: str) -> list[tuple[str, str]]:
    lines = (line for line in text.splitlines() if not line.lstrip().startswith("#"))
    pairs = (item.rpartition("=") for line in lines for item in line.split(",") if item.strip())
    return [(key.strip(), rank.strip()) for key, _, rank in pairs]


class Seconds(click.FloatRange):
    name = "seconds"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        seconds = super().convert(value, param, ctx)
        if math.isnan(seconds):
            self.fail(f"not a number of {self.name}", param, ctx)
        return seconds


class Days(Seconds):
    name = "days"


def listen_option(port: int = 9847) -> Callable[[Command], Command]:
    return click.option(
        "--listen",
        metavar="HOST:PORT",
        default=str(Address("127.0.0.1", port)),
        callback=parsed_by(parse_address),
        help="Where to serve HTTP. Port 0 takes a free one.",
    )


job_option = click.option(
    "--job", metavar="NAME", callback=parsed_by(parse_name), help="The job's name, whatever the data says."
)
job_pattern_option = click.option(
    "--job-pattern",
    metavar="PATTERN",
    callback=parsed_by(path_pattern),
    help="Take each input's job from its path, as in /logs/{job}/ or runs/*/{job}.",
)
node_option = click.option(
    "--node",
    metavar="NAME",
    callback=parsed_by(parse_name),
    help="The machine that writes the files. A service takes it from the environment or the host name.",
)
rank_map_option = click.option(
    "--rank-map",
    metavar="MAP",
    default="",
    show_default=False,
    callback=parsed_by(parse_rank_map),
    help="Ranks for data that states none: KEY=RANK,... or a file of those, or a JSON object. "
    "A key is a device number, NODE:DEVICE, or the name of a folder in the path.",
)
communication_kernels_option = click.option(
    "--communication-kernels",
    metavar="NAMES",
    default="",
    show_default=False,
    callback=parsed_by(parse_extra_kernels),
    help="Further kernels that wait for other ranks: NAME,NAME=OP,... where NAME is any part of the name.",
)
layout_option = click.option(
    "--layout",
    metavar="SIZES",
    callback=parsed_by(parse_hint),
    help="The parallel layout, such as tp=8,pp=4,dp=16 or tp=8,pp=4,order=tp-cp-pp-ep-dp. "
    "Without dp, it fills the job. It wins over the job's metadata.",
)
window_option = click.option(
    "--window", type=Seconds(0.05, 3600), default=5.0, help="How often results are published."
)
expire_option = click.option(
    "--expire",
    type=Seconds(0, 10**9),
    default=600.0,
    help="How long a job's series stay after it ends or is lost.",
)
retention_option = click.option(
    "--retention-days",
    type=Days(0, 36_500),
    default=90.0,
    help="How long an incident is kept after it was last reported.",
)
state_dir_option = click.option(
    "--state-dir",
    type=click.Path(file_okay=False, path_type=Path),
    help="A folder of this service's own, from which it resumes after a restart.",
)
