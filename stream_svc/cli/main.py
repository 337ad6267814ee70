"""The `stream-svc` command. Subcommands load on use, so that `--help` does not pay for NumPy."""

import errno
import io
import logging
import os
import signal
import sys
from typing import Any

import click

from stream_svc import __version__
from stream_svc.cli.config import load_config
from stream_svc.cli.loading import load
from stream_svc.model.errors import InputError
from stream_svc.model.text import printable

# Each name is a module of this package that defines a click command called `command`.
COMMANDS = {
    "demo": "Play a simulated cluster through the real pipeline.",
    "run": "Follow sources and serve metrics, in one process.",
    "sidecar": "Follow a node's sources and send summaries to a broker.",
    "aggregate": "Turn the sidecars' summaries into verdicts and metrics.",
    "exec": "Run a training command with the probe.",
    "analyze": "Report on finished files, taken as one job.",
    "history": "List the cards that were culprits, and the incidents.",
    "tasks": "Print device tasks.",
    "collectives": "Print collective operations.",
    "layout": "Print a parallel layout.",
    "algo": "Show which algorithm HCCL chooses, and why.",
    "check": "Check sanitizer records and assemble overlaps.",
    "simulate": "Write a simulated job, with the truth beside it.",
    "doctor": "Check the set-up and say how to mend it.",
}


class Refusal(click.ClickException):
    exit_code = 2


class LazyCommands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = load(f"stream_svc.cli.{cmd_name}").command
        _add_settings_sources(command)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> Any:
        """Only a command may exit with 1, which says that there are findings."""
        try:
            try:
                return super().invoke(ctx)
            finally:
                sys.stdout.flush()
        except click.UsageError as error:
            raise Refusal(printable(error.format_message())) from error
        except InputError as error:
            raise Refusal(printable(str(error))) from error
        except KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)
        except BrokenPipeError:
            discard_output()
            sys.exit(128 + signal.SIGPIPE)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            discard_output()
            raise Refusal(f"cannot write the output: {error.strerror}") from error


def discard_output() -> None:
    """After a write has failed. Python would complain again when it flushes at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _add_settings_sources(command: click.Command) -> None:
    """Let every option also come from `STREAM_SVC_<OPTION>` or the `--config` file."""
    if not any("--config" in parameter.opts for parameter in command.params):
        command.params.append(
            click.Option(
                ["--config"],
                metavar="FILE",
                is_eager=True,
                expose_value=False,
                callback=load_config,
                help="TOML file of options. A flag wins, then STREAM_SVC_<OPTION>, then the file.",
            )
        )
    for parameter in command.params:
        if isinstance(parameter, click.Option) and parameter.envvar is None:
            flag = max(parameter.opts, key=len)
            parameter.envvar = "STREAM_SVC_" + flag.lstrip("-").replace("-", "_").upper()


class _PlainFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))


@click.group(cls=LazyCommands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(__version__, prog_name="stream-svc")
def main() -> None:
    """Name the slow rank of a training cluster, with its cause and its cost."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_PlainFormatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%S"))
    logger = logging.getLogger("stream_svc")
    logger.handlers = [handler]
    logger.setLevel(logging.INFO)
