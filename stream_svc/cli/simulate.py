"""`stream-svc simulate`: a job with known faults, written as the profiler or the probe would."""

import contextlib
import dataclasses
import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar, get_args

import click
from click.core import ParameterSource

from stream_svc.model.errors import InputError
from stream_svc.model.text import printable
from stream_svc.simulator.capture.format import CaptureFormat, Dispatch, IdMode, Stars
from stream_svc.simulator.events import EventFormat
from stream_svc.simulator.fault_text import parse_fault
from stream_svc.simulator.output import TRUTH_FILE, write_job
from stream_svc.simulator.spec import Batches, Chip, Job, Lifecycle, Load, Noise, Order, Recording
from stream_svc.simulator.steps import Step
from stream_svc.simulator.truth import Truth

log = logging.getLogger(__name__)

Spec = TypeVar("Spec", Job, Load, Lifecycle, Noise, Recording, CaptureFormat, EventFormat)
LOG_EVERY_S = 5.0


def _field(
    spec: type[Spec], flags: str, text: str, choices: object = None, **more: Any
) -> Callable[[Any], Any]:
    """An option for the field of the same name, with that field's default."""
    default = getattr(spec, flags.partition("/")[0].removeprefix("--").replace("-", "_"))
    if choices:
        more["type"] = click.Choice(get_args(choices))
    return click.option(flags, default=default, help=text, **more)


def _whole_numbers(_context: click.Context, _option: click.Parameter, text: str | None) -> tuple[int, ...]:
    try:
        return tuple(int(part) for part in text.split(",")) if text else ()
    except ValueError:
        raise click.BadParameter(f"expected whole numbers with commas between, not {text!r}") from None


@click.command("simulate")
@click.option(
    "--out", required=True, type=click.Path(file_okay=False, path_type=Path), help="An empty folder."
)
@click.option(
    "--format",
    "form",
    type=click.Choice(["capture", "events"]),
    default="capture",
    help="Raw profiler captures, or event lines.",
)
@click.option("--fault", "faults", multiple=True, metavar="KIND:KEY=VALUE,...", help="May be repeated.")
@click.option("--live", is_flag=True, help="Write at the pace of the wall clock.")
@click.option("--steps", type=click.IntRange(0), default=Job.steps, help="With --live, 0 runs until Ctrl-C.")
@_field(Job, "--seed", "The same seed and options give the same files.")
@_field(Job, "--name", "The job's name, in event lines.")
@_field(Job, "--tp", "Tensor-parallel size.")
@_field(Job, "--cp", "Context-parallel size.")
@_field(Job, "--dp", "Data-parallel size.")
@_field(Job, "--pp", "Pipeline stages.")
@_field(Job, "--ep", "Expert-parallel size; it divides --dp.")
@_field(Job, "--order", "The order of ranks, fastest axis first.", Order)
@click.option("--cards", default="8", callback=_whole_numbers, help="On each node, such as 8 or 8,4.")
@_field(Job, "--chip", "Decides the algorithms that are reported.", Chip)
@_field(Job, "--hccl-algo", "The job's HCCL_ALGO.")
@_field(Job, "--microbatches", "In each step.")
@_field(Job, "--layers", "In each stage.")
@_field(Job, "--kernels", "In each of a layer's two blocks.")
@_field(Job, "--compute-ms", "A rank's kernel time in a step.")
@_field(Job, "--overlap", "Reduce gradients under the backward pass.", is_flag=True)
@_field(Job, "--sharded", "Use reduce-scatter and all-gather in place of all-reduce.", is_flag=True)
@_field(Job, "--checkpoint-every", "Steps between checkpoints; 0 is never.")
@_field(Job, "--evaluate-every", "Steps between evaluations; 0 is never.")
@click.option(
    "--evaluation-batches", default="4", callback=_whole_numbers, help="Of each in turn, such as 4,4,16."
)
@_field(Job, "--resize-at", "The step at which the batch size changes; 0 is never.")
@_field(Job, "--resized-microbatches", "In each step from --resize-at.")
@_field(Job, "--hidden-wait", "Rank 0 waits for the losses, and nothing records it.", is_flag=True)
@_field(Load, "--batches", "How sequences of uneven length are batched.", Batches)
@_field(Load, "--length-spread", "Of packed or padded sequences, as a share.")
@_field(Load, "--linger", "Steps for which a replica's sequences stay long or short.")
@_field(Load, "--hot-expert", "Extra tokens of the most popular experts, as a share.")
@_field(Load, "--drift", "Steps in which other experts become the hot ones; 0 is never.")
@_field(Load, "--causal", "Later context ranks have more attention to compute.", is_flag=True)
@_field(Lifecycle, "--startup-s", "Seconds before each attempt's first step.")
@_field(Lifecycle, "--timeout-s", "Seconds after which a waiting rank gives up.", type=float)
@_field(Lifecycle, "--connection-errors", "Waiting ranks fail once a peer is gone.", is_flag=True)
@_field(Lifecycle, "--launcher", "A launcher ends a node's workers when one fails.", is_flag=True)
@_field(Lifecycle, "--restart-s", "Restart this many seconds after a fault has ended the job.", type=float)
@_field(Noise, "--pause-chance", "That a rank pauses in a step, as for garbage collection.")
@_field(Noise, "--pause", "A pause's mean length, as a share of the compute time.")
@_field(Noise, "--imbalance", "Spread of the replicas' batches; 0.1 and more is uneven load.")
@_field(Noise, "--last-stage", "Extra work of the last stage, as a share.")
@_field(Recording, "--lost", "Share of records that are lost.")
@click.option("--missing-ranks", metavar="R,R,...", callback=_whole_numbers, help="Ranks that write nothing.")
@_field(Recording, "--staggered", "Ranks start recording at different operations.", is_flag=True)
@_field(CaptureFormat, "--stars", "Captures: the device log's version.", Stars)
@_field(CaptureFormat, "--ids", "Captures: how V4 packs stream and task ids.", IdMode)
@_field(CaptureFormat, "--dispatch", "Captures: of collectives.  [default: ffts; with V6, tasks]", Dispatch)
@_field(CaptureFormat, "--early-wait", "Captures: an AI CPU's first task begins early.", is_flag=True)
@_field(CaptureFormat, "--level", "Captures: the profiler's level, 0 or 1.")
@_field(CaptureFormat, "--first-task-id", "Captures: 65500 makes ids wrap soon.")
@_field(CaptureFormat, "--burst-bytes", "Captures: device data is held back until there is this much.")
@_field(CaptureFormat, "--slice-bytes", "Captures: the size at which a slice is closed.")
@_field(CaptureFormat, "--keep-slices", "Captures: delete older closed slices, as aging does.", type=int)
@_field(CaptureFormat, "--step-marks", "Captures: mark the steps.", is_flag=True)
@_field(CaptureFormat, "--rank-id", "Captures: state the rank in info.json.", is_flag=True)
@_field(CaptureFormat, "--metadata", "Captures: state the layout and the groups.", is_flag=True)
@_field(CaptureFormat, "--finish/--no-finish", "Captures: end them, or leave them in progress.")
@_field(EventFormat, "--exit-lines/--no-exit-lines", "Events: say that each rank exited.")
@_field(EventFormat, "--step-lines/--no-step-lines", "Events: mark the steps.")
@_field(
    EventFormat, "--phase-lines/--no-phase-lines", "Events: declare start-up, evaluations and checkpoints."
)
@_field(EventFormat, "--work", "Events: state each step's tokens.", is_flag=True)
@_field(EventFormat, "--host-parts", "Events: state the loader's and the collector's time.", is_flag=True)
@_field(EventFormat, "--received-bytes/--no-received-bytes", "Events: of uneven all-to-alls.")
@_field(EventFormat, "--attempts/--no-attempts", "Events: number the attempts of a job that restarts.")
@_field(EventFormat, "--heartbeat-s", "Events: seconds between signs of life in a stopped job; 0 is none.")
def command(out: Path, form: str, faults: tuple[str, ...], live: bool, steps: int, **options: Any) -> None:
    """Write a simulated training job under --out, with what was wrong with it in truth.json.

    \b
    Faults, by example:
      device:rank=5,factor=1.25,onset=4,end=9   slower kernels (or node=1)
      throttle:rank=5,every=6,lasts=2           slower matmuls, in bursts
      device:all,factor=2,onset=5               the whole job slows
      host:rank=5,factor=1.3                    gaps between kernels
      loader:rank=5,factor=1.3                  one long gap in each step
      link:node=1,factor=3                      slower transfers (or rank=, role=)
      stage:stage=1,factor=1.4                  a heavy pipeline stage
      stall:rank=5,onset=6                      stops for good (or for seconds=)
      kill:rank=5,onset=6                       or exception, exit, other_op,
                                                other_size, extra_call,
                                                deadlock, lone_work
      preempt:onset=6                           all ranks are ended (or requeue)
      algorithm:node=1                          runs with another HCCL_ALGO
    """
    if not steps and not live:
        raise InputError("--steps 0 runs without end, which needs --live")
    job = _build(
        Job,
        options,
        steps=steps or None,
        faults=tuple(map(parse_fault, faults)),
        load=_build(Load, options),
        lifecycle=_build(Lifecycle, options),
        noise=_build(Noise, options),
        recording=_build(Recording, options),
    )
    written = _build(CaptureFormat, options) if form == "capture" else _build(EventFormat, options)
    context = click.get_current_context()
    for unused in options:
        if context.get_parameter_source(unused) is ParameterSource.COMMANDLINE:
            raise InputError(f"--{unused.replace('_', '-')} does not apply to --format {form}")
    try:
        if out.exists() and any(out.iterdir()):
            raise InputError(f"{out} is not empty: two jobs in one folder would read as one")
        with _stop_on_signals() as stop:
            truth = write_job(job, out, written, live=live, stop=stop, on_step=_progress(job))
    except OSError as error:
        raise InputError(f"{error.filename or out}: {error.strerror}") from error
    click.echo(printable(_summary(truth, out)))


def _build(spec: type[Spec], options: dict[str, Any], **more: Any) -> Spec:
    """Takes the options that are fields of `spec` out of `options`."""
    names = [field.name for field in dataclasses.fields(spec) if field.name in options]
    return spec(**{name: options.pop(name) for name in names}, **more)


@contextlib.contextmanager
def _stop_on_signals() -> Iterator[threading.Event]:
    stop = threading.Event()
    before = {each: signal.signal(each, lambda *_: stop.set()) for each in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield stop
    finally:
        for each, handler in before.items():
            signal.signal(each, handler)


def _progress(job: Job) -> Callable[[Step], None]:
    due_s = time.monotonic() + LOG_EVERY_S

    def report(step: Step) -> None:
        nonlocal due_s
        if time.monotonic() >= due_s:
            due_s = time.monotonic() + LOG_EVERY_S
            log.info("wrote %d%s steps", step.number + 1, f" of {job.steps}" if job.steps else "")

    return report


def _summary(truth: Truth, out: Path) -> str:
    pace = f" of {truth.step_seconds:.3g} s" if truth.step_seconds else ""
    played = f"{truth.world_size} ranks, {truth.steps_played} steps{pace}"
    return f"Played {played}. The truth is in {out / TRUTH_FILE}"
