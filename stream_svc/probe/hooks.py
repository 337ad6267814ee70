"""Every place where the probe touches the training process."""

from __future__ import annotations

import atexit
import functools
import importlib
import os
import sys
from typing import Any

from stream_svc.probe.capture import CaptureWatch
from stream_svc.probe.exit_code import ExitWatch
from stream_svc.probe.guard import harmless
from stream_svc.probe.marks import Marks
from stream_svc.probe.session import Session
from stream_svc.probe.settings import Settings

marks = Marks()
_hooks: Hooks | None = None


def install(settings: Settings) -> None:
    global _hooks
    name = "torch.distributed.distributed_c10d"
    # Under `exec` this import calls `install` in turn, hence the test after it.
    c10d = sys.modules.get(name) or importlib.import_module(name)
    if _hooks is None:
        _hooks = Hooks(settings, c10d)
        _hooks.wait_for_process_group()


class Hooks:
    def __init__(self, settings: Settings, c10d: Any) -> None:
        self._settings = settings
        self._c10d = c10d
        self._session: Session | None = None
        self._shutdown: dict[str, Any] | None = None
        self._capture = CaptureWatch()
        self._exit = ExitWatch()
        self._attached = False

    def wait_for_process_group(self) -> None:
        # Every way to make or destroy the default group ends here, however the script imported it.
        update = self._c10d._update_default_pg

        @functools.wraps(update)
        def update_and_tell(group: Any, *args: Any, **kwargs: Any) -> Any:
            with harmless("the last events before the process group ended are lost"):
                self._leave()
            result = update(group, *args, **kwargs)
            if group is not None:
                with harmless("this rank is not reported"):
                    self._join(group, late=False)
            return result

        self._c10d._update_default_pg = update_and_tell
        if self._c10d.is_initialized():
            self._join(self._c10d._get_default_group(), late=True)
        else:
            self._switch_recorder_on()

    def _switch_recorder_on(self) -> None:
        os.environ.update(self._settings.recorder_variables(os.environ))
        # Builds with the shared recorder print a deprecation notice when they see the older name.
        if not hasattr(sys.modules.get("torch._C._distributed_c10d"), "_dump_fr_trace"):
            os.environ["TORCH_NCCL_TRACE_BUFFER_SIZE"] = os.environ["TORCH_FR_BUFFER_SIZE"]

    def _join(self, group: Any, *, late: bool) -> None:
        if self._session is not None:
            self._session.stop()
            self._session = None
        if self._shutdown is not None:
            marks.close_phase(self._shutdown)
            self._shutdown = None
        session = Session(self._settings, self._c10d, group, marks, self._capture, late=late)
        if not self._attached:
            self._attached = True
            self._attach()
        self._exit.watch(self._finish)
        session.start()
        self._session = session

    def _attach(self) -> None:
        atexit.register(self._finish)
        os.register_at_fork(after_in_child=self._forget)
        with harmless("graph capture is not watched"):
            self._capture.watch()
        with harmless("optimizers do not mark steps; call stream_svc.probe.step()"):
            _watch_optimizers()

    def _leave(self) -> None:
        if self._session is not None and self._shutdown is None:
            self._session.note_groups()
            # Saving or uploading after the group has gone may take long, and nobody is waiting for it.
            self._shutdown = marks.open_phase("shutdown")

    def _finish(self) -> None:
        session, self._session = self._session, None
        if session is not None:
            with harmless("the exit is not reported"):
                if self._shutdown is not None:
                    marks.close_phase(self._shutdown)
                session.exit(self._exit.code())

    def _forget(self) -> None:
        """A forked child, such as a data loader's worker, is no rank until it joins a group itself."""
        self._session = self._shutdown = None
        self._capture.reset()
        marks.restart(lambda: None, lambda: None)


def _watch_optimizers() -> None:
    optimizers = importlib.import_module("torch.optim.optimizer")
    # The compiler traces hooks too. One that read the clock there would break the script's graph.
    is_compiling = getattr(sys.modules.get("torch.compiler"), "is_compiling", bool)

    def entered(optimizer: object, _args: object, _kwargs: object) -> None:
        if not is_compiling():
            marks.optimizer_entered(id(optimizer))

    def left(optimizer: object, _args: object, _kwargs: object) -> None:
        if not is_compiling():
            marks.optimizer_left(id(optimizer))

    optimizers.register_optimizer_step_pre_hook(entered)
    optimizers.register_optimizer_step_post_hook(left)
