"""Starts a training command with the probe in its environment, and a service beside it if asked."""

import ctypes
import logging
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

import stream_svc.probe
from stream_svc.model.errors import InputError
from stream_svc.probe.ring_switch import switch_on
from stream_svc.probe.settings import Settings

log = logging.getLogger(__name__)

BOOT_FOLDER = Path(stream_svc.probe.__file__).parent / "boot"
# Seconds that the service may take to stop once the job has ended.
SERVICE_STOP_S = 10

_PASSED_ON = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
_SI_KERNEL = 0x80
_PR_SET_PDEATHSIG = 1


def probe_environment(settings: Settings, environment: Mapping[str, str]) -> dict[str, str]:
    # An empty entry would put the working folder on the path.
    path = os.pathsep.join(filter(None, [str(BOOT_FOLDER), environment.get("PYTHONPATH")]))
    variables = {**environment, **settings.for_launcher(), "PYTHONPATH": path}
    switch_on(variables, settings.buffer)
    return variables


def become(command: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    """Replaces this process, so that signals and the exit status need nobody to pass them on."""
    # Python ignores these two, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), environment)
    except (OSError, ValueError) as error:
        raise _cannot_run(command, error) from error


def run_beside_service(command: Sequence[str], environment: Mapping[str, str], arguments: list[str]) -> int:
    """Runs `stream-svc run ARGUMENTS` for as long as the command. Returns a shell's exit status.

    The service is a process of its own, so that its failure is not the job's.
    """
    awaited = {*_PASSED_ON, signal.SIGCHLD}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)

    def restore_mask() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def end_with_parent() -> None:
        restore_mask()
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)

    # Its own session spares it the terminal's Ctrl-C, so it shows the job until the job has ended.
    service = subprocess.Popen(
        [sys.executable, "-m", "stream_svc", "run", *arguments],
        stdin=subprocess.DEVNULL,
        stdout=sys.stderr,
        start_new_session=True,
        preexec_fn=end_with_parent,
    )
    try:
        try:
            job = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=restore_mask)
        except OSError as error:
            raise _cannot_run(command, error) from error
        while job.poll() is None:
            received = signal.sigwaitinfo(awaited)
            if received.si_signo == signal.SIGCHLD:
                if service.returncode is None and service.poll() is not None:
                    log.warning("the service has stopped; the job and its event files go on")
            elif not (
                received.si_code == _SI_KERNEL and received.si_signo in (signal.SIGINT, signal.SIGQUIT)
            ):
                # The terminal has sent its keys to the job already.
                job.send_signal(received.si_signo)
        return job.returncode if job.returncode >= 0 else 128 - job.returncode
    finally:
        _stop(service)


def _stop(service: subprocess.Popen[bytes]) -> None:
    service.terminate()
    try:
        service.wait(SERVICE_STOP_S)
    except subprocess.TimeoutExpired:
        service.kill()
        service.wait()


def _cannot_run(command: Sequence[str], error: Exception) -> InputError:
    return InputError(f"cannot run `{command[0]}`: {getattr(error, 'strerror', None) or error}")
