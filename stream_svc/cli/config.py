"""Options from a TOML file.

A top-level key applies to every command that has the option, so one file can serve them all.
A table named for a command applies to it alone, and wins.
"""

import difflib
import logging
import re
import tomllib
from typing import Any

import click

from stream_svc.model.errors import InputError

log = logging.getLogger(__name__)


def load_config(ctx: click.Context, _parameter: click.Parameter, path: str | None) -> None:
    if path is None:
        return
    document = _read(path)
    options = _options_of(ctx.command)
    own = document.get(ctx.info_name or "")
    own = own if isinstance(own, dict) else {}
    shared = {key: value for key, value in document.items() if not isinstance(value, dict)}
    defaults: dict[str, Any] = {}
    for key, value in [*shared.items(), *own.items()]:
        option = options.get(_key(key))
        if option is not None and option.name is not None:
            defaults[option.name] = _as_typed(path, key, value, option)
            continue
        close = difflib.get_close_matches(_key(key), options, n=1, cutoff=0.8)
        problem = f"{path}: `{ctx.info_name}` has no option `{key}`"
        problem += f"; did you mean `{close[0]}`?" if close else ""
        if key in own:
            raise click.UsageError(problem)
        if not _any_command_has(ctx, key):
            log.warning("%s", problem)
    ctx.default_map = defaults


def _options_of(command: click.Command) -> dict[str, click.Option]:
    return {
        _key(flag): parameter
        for parameter in command.params
        if isinstance(parameter, click.Option)
        for flag in parameter.opts
    }


def _any_command_has(ctx: click.Context, key: str) -> bool:
    group = ctx.find_root().command
    assert isinstance(group, click.Group)
    commands = (group.get_command(ctx, name) for name in group.list_commands(ctx))
    return any(_key(key) in _options_of(command) for command in commands if command)


def _read(path: str) -> dict[str, Any]:
    from stream_svc.sources.files.small import read_text  # here, so that `--help` starts quickly

    try:
        return tomllib.loads(re.sub(r"\r+\n?", "\n", read_text(path)))  # TOML refuses a lone CR
    except InputError as error:
        raise click.UsageError(str(error)) from error
    except (ValueError, RecursionError) as error:
        raise click.UsageError(f"{path}: not valid TOML: {error}") from error


def _key(name: str) -> str:
    return name.lstrip("-").replace("_", "-").lower()


def _as_typed(path: str, key: str, value: Any, option: click.Option) -> Any:
    """The value as it would stand on the command line, so that the option's own checks apply."""
    texts = [str(item) for item in (value if isinstance(value, list) else [value])]
    if any("\0" in text for text in texts):
        raise click.UsageError(f"{path}: `{key}` holds a NUL character")
    if option.multiple:
        return texts
    if isinstance(value, list | dict):
        raise click.UsageError(f"{path}: `{key}` takes one value")
    return value if isinstance(value, bool) else str(value)
