import logging
import os
import sys

import click

from stream_svc.probe.settings import DEFAULT_BUFFER, DEFAULT_MAX_DISK_MIB, MAX_POLLED_BUFFER, Settings
from stream_svc.service.launch import become, probe_environment, run_beside_service

log = logging.getLogger(__name__)


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--out", metavar="DIR", required=True, help="Folder for the job's event files.")
@click.option("--job", help="The job's name in reports and metrics.")
@click.option("--node", help="This node's name.  [default: the host name]")
@click.option("--timing", is_flag=True, help="Time steps and waits on the device, which shows slow cards.")
@click.option("--mspti", is_flag=True, help="Add Ascend kernels and algorithms; takes the profiler's slot.")
@click.option(
    "--buffer",
    metavar="ENTRIES",
    type=click.IntRange(16, MAX_POLLED_BUFFER),
    help=f"Size of Flight Recorder's ring.  [default: TORCH_FR_BUFFER_SIZE, or {DEFAULT_BUFFER}]",
)
@click.option(
    "--max-disk-mib",
    metavar="MIB",
    type=click.IntRange(min=1),
    default=DEFAULT_MAX_DISK_MIB,
    help="Disk space for each rank; the oldest file goes first.",
)
@click.option("--serve", is_flag=True, help="Also serve the page and metrics while the command runs.")
@click.option("--listen", metavar="HOST:PORT", help="With --serve: as for `run`.")
@click.option("--window", metavar="SECONDS", help="With --serve: as for `run`.")
@click.option("--state-dir", metavar="DIR", help="With --serve: as for `run`.")
@click.argument("training", metavar="-- COMMAND...", nargs=-1, required=True, type=click.UNPROCESSED)
def command(
    training: tuple[str, ...],
    out: str,
    job: str | None,
    node: str | None,
    timing: bool,
    mspti: bool,
    buffer: int | None,
    max_disk_mib: int,
    serve: bool,
    **service_options: str | None,
) -> None:
    """Run a training command with the probe, which writes event lines under DIR.

    The script needs no change, and its environment nothing installed. For example:

    stream-svc exec --out events --serve -- torchrun --nproc-per-node 8 train.py
    """
    if not out:
        raise click.UsageError("--out needs a folder")
    settings = Settings(os.path.abspath(out), job, node, timing, mspti, buffer, max_disk_mib)
    try:
        os.makedirs(settings.out, exist_ok=True)
    except OSError as error:
        # A job that has waited for its nodes is worth more than its telemetry.
        log.warning("%s: %s; the command runs all the same", out, error.strerror)
    environment = probe_environment(settings, os.environ)
    if not serve:
        become(training, environment)
    options = {"job": job, "node": node, **service_options}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items() if value is not None]
    sys.exit(run_beside_service(training, environment, [*flags, settings.out]))
