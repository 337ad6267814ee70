"""Follows the life of the process: it starts a process group, joins it, leaves it, forks and exits."""

from __future__ import annotations

import atexit
import contextlib
import importlib
import inspect
import os
import sys
from collections.abc import Iterator
from typing import Any

from stream_svc.probe import identity, ring_switch
from stream_svc.probe.blind_spots import NO_TAPS
from stream_svc.probe.capture import CaptureWatch
from stream_svc.probe.exit_code import ExitWatch
from stream_svc.probe.guard import harmless
from stream_svc.probe.marks import Marks
from stream_svc.probe.patching import Function, hide_from_compiler, replace, when_imported
from stream_svc.probe.session import Session
from stream_svc.probe.settings import Settings
from stream_svc.probe.taps import ddp, host, process_group
from stream_svc.probe.taps.functional import FunctionalTap
from stream_svc.probe.taps.launcher import Deaths
from stream_svc.probe.taps.pauses import Pauses
from stream_svc.probe.waits import Waits

marks = Marks()
_hooks: Hooks | None = None
_NOT_REPORTED = "this rank is not reported"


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
        self._phase: dict[str, Any] | None = None  # `startup` or `shutdown`, while it lasts
        self._store: Any = None  # the job's, while the group is being made
        self._capture = CaptureWatch()
        self._waits = Waits(self._capture)
        self._exit = ExitWatch()
        self._watches_exit = self._has_taps = False
        self._taps_work = False

    def wait_for_process_group(self) -> None:
        hide_from_compiler()
        # Every way to make or destroy the default group ends here, however the script imported it.
        replace(self._c10d, "_update_default_pg", self._updating)
        with harmless("a hang in init_process_group is not seen"):
            replace(self._c10d, "init_process_group", self._initialising, "torch.distributed")
        # These come early, before the script can bind the plain functions to names of its own.
        Pauses(self._waits, marks).tap()
        Deaths().tap()
        if self._c10d.is_initialized():
            self._join(self._c10d._get_default_group())
        else:
            self._switch_recorder_on()

    def _switch_recorder_on(self) -> None:
        # Builds with the shared recorder print a deprecation notice when they see the older name.
        is_old = not hasattr(sys.modules.get("torch._C._distributed_c10d"), "_dump_fr_trace")
        ring_switch.switch_on(os.environ, self._settings.buffer, old_name=is_old)

    def _initialising(self, plain: Function) -> Function:
        def init_process_group(*args: Any, **kwargs: Any) -> Any:
            with contextlib.ExitStack() as undo:
                with harmless("a hang in init_process_group is not seen"):
                    if not self._c10d.is_initialized():
                        self._switch_recorder_on()
                        self._begin_with(plain, args, kwargs)
                        undo.enter_context(self._watching_for_store())
                return plain(*args, **kwargs)

        return init_process_group

    def _begin_with(self, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = {**dict(zip(inspect.signature(function).parameters, args)), **kwargs}
        rank, world_size = (
            given[name] if given.get(name, -1) != -1 else os.environ.get(name.upper(), "")
            for name in ("rank", "world_size")
        )
        if str(rank).isdecimal():
            self._begin(int(rank), int(world_size) if str(world_size).isdecimal() else None)
            self._phase = marks.open_phase("startup")

    @contextlib.contextmanager
    def _watching_for_store(self) -> Iterator[None]:
        """Only for the time of the call, since torch_npu replaces this function when it is imported."""
        plain = self._c10d._new_process_group_helper

        def make_group(*args: Any, **kwargs: Any) -> Any:
            self._store = args[4] if len(args) > 4 else kwargs.get("store")
            if self._session is not None and self._store is not None and not self._session.has_joined:
                self._session.note_store(self._store)
            return plain(*args, **kwargs)

        self._c10d._new_process_group_helper = make_group
        try:
            yield
        finally:
            self._c10d._new_process_group_helper, self._store = plain, None

    def _updating(self, plain: Function) -> Function:
        def update_default_pg(group: Any, *args: Any, **kwargs: Any) -> Any:
            with harmless("the last events before the process group ended are lost"):
                self._leave()
            result = plain(group, *args, **kwargs)
            if group is not None:
                with harmless(_NOT_REPORTED):
                    self._join(group)
            return result

        return update_default_pg

    def _begin(self, rank: int, world_size: int | None) -> Session:
        self._close_phase()
        if self._session is not None:
            self._session.stop()
            self._session = None
        session = Session(self._settings, self._c10d, rank, marks, self._waits, self._capture)
        self._watch_exit()
        session.start(world_size)
        self._session = session
        return session

    def _watch_exit(self) -> None:
        if not self._watches_exit:
            self._watches_exit = True
            atexit.register(self._finish)
            os.register_at_fork(after_in_child=self._forget)
        self._exit.watch(self._finish)

    def _join(self, group: Any) -> None:
        rank, session = int(group.rank()), self._session
        if session is None or session.has_joined or session.rank != rank:
            session = self._begin(rank, int(group.size()))
        store = self._store
        with contextlib.suppress(Exception):
            store = self._c10d._get_default_store() if store is None else store
        session.note_store(store)
        identity.count_join(store, rank)
        if not self._has_taps:
            self._has_taps = True
            self._tap()
        self._close_phase()
        session.join(group)
        if not self._taps_work:
            self._waits.blind_spots.add(NO_TAPS)

    def _tap(self) -> None:
        waits, torch = self._waits, sys.modules["torch"]
        with harmless("graph capture is not watched"):
            self._capture.watch()
        with harmless("optimizers do not mark steps; call stream_svc.probe.step()"):
            _watch_optimizers()
        with harmless("waits are not measured"):
            process_group.tap(self._c10d, waits)
            self._taps_work = True
        # Should one of the next two fail, the recorder shows whether the job makes such calls.
        if hasattr(torch, "ops"):
            with harmless("waits for functional collectives are not measured"):
                FunctionalTap(torch, waits).install()
        when_imported("torch.nn.parallel", lambda _module: ddp.tap(torch, waits, marks), ddp.NOT_TIMED)
        if self._settings.wants_timing():
            with harmless("waits for other streams are not timed"):
                process_group.tap_streams(waits)
        host.tap_garbage_collector(marks)
        host.tap_loader(waits, marks)
        host.tap_sharded_model(marks)

    def _leave(self) -> None:
        if self._session is not None and self._session.has_joined and self._phase is None:
            self._session.note_groups()
            # Saving or uploading after the group has gone may take long, and nobody is waiting for it.
            # A script that is failing gets no such phase, which would show progress after its exit.
            if self._exit.note_exception() is None:
                self._phase = marks.open_phase("shutdown")

    def _close_phase(self) -> None:
        phase, self._phase = self._phase, None
        if phase is not None:
            marks.close_phase(phase)

    def _finish(self) -> None:
        session, self._session = self._session, None
        if session is not None:
            with harmless("the exit is not reported"):
                if session.has_joined:  # a start-up that failed stays open
                    self._close_phase()
                session.exit(self._exit.fields())

    def _forget(self) -> None:
        """A forked child, such as a data loader's worker, is no rank until it joins a group itself."""
        self._session = self._phase = None
        self._capture.reset()
        self._waits.restart(None, lambda: None)
        marks.restart(lambda _ended, _next: None, lambda: None)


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
