"""Puts the probe's wrappers into other libraries, and keeps PyTorch's compiler away from them."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from stream_svc.probe.guard import harmless

Function = Callable[..., Any]


class _ImportWatch:
    """A finder that finds nothing itself, and runs callbacks once a module has been executed."""

    def __init__(self) -> None:
        self.callbacks: dict[str, list[Callable[[Any], None]]] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.callbacks:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _TellingLoader(spec.loader, self.callbacks[name])  # type: ignore[assignment]
                return spec
        return None


class _TellingLoader:
    def __init__(self, loader: Any, callbacks: list[Callable[[Any], None]]) -> None:
        self._loader, self._callbacks = loader, callbacks

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for callback in self._callbacks:
            callback(module)


_imports = _ImportWatch()


def when_imported(name: str, patch: Callable[[Any], None], consequence: str) -> None:
    """Calls `patch` with the module, now or as soon as the script imports it."""

    def guarded(module: ModuleType) -> None:
        with harmless(consequence):
            patch(module)

    if sys.modules.get(name) is not None:
        guarded(sys.modules[name])
        return
    if _imports not in sys.meta_path:
        sys.meta_path.insert(0, _imports)
    _imports.callbacks.setdefault(name, []).append(guarded)


def replace(owner: Any, name: str, wrap: Callable[[Function], Function], *exporters: str) -> None:
    """Wraps a function, also in the named modules that have imported it."""
    plain = getattr(owner, name)
    wrapper = functools.wraps(plain)(wrap(plain))
    setattr(owner, name, wrapper)
    for module in map(sys.modules.get, exporters):
        if module is not None and vars(module).get(name) is plain:
            setattr(module, name, wrapper)


class _NativeMethod:
    """Shows the wrapper to instances of the C++ class itself, and the plain method to all others.

    For a subclass written in Python, pybind11 would take the wrapper for an override, and C++ and the
    wrapper would call each other without end.
    """

    def __init__(self, native: type, plain: Any, wrapper: Any) -> None:
        self._native, self._plain, self._wrapper = native, plain, wrapper

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return (self._wrapper if type(instance) is self._native else self._plain).__get__(instance, owner)


def replace_native(native: type, name: str, wrap: Callable[[Function], Function]) -> None:
    plain = next(vars(base)[name] for base in native.__mro__ if name in vars(base))
    setattr(native, name, _NativeMethod(native, plain, wrap(getattr(native, name))))


def tracing_test() -> Callable[[], bool]:
    """A function that is true while the compiler traces its caller."""
    compiler = sys.modules.get("torch.compiler")
    return getattr(compiler, "is_dynamo_compiling", None) or getattr(compiler, "is_compiling", bool)


def hide_from_compiler() -> None:
    """Between two graphs the compiler takes up every function that runs. It must pass over the probe's."""

    def hide(dynamo: Any) -> None:
        for name, module in list(sys.modules.items()):
            if name.startswith("stream_svc.probe."):
                for code in _codes(module, name):
                    dynamo.eval_frame.skip_code(code)

    when_imported("torch._dynamo", hide, "torch.compile may look at the probe's functions")


def _codes(item: object, module: str) -> Iterator[CodeType]:
    parts: Any = ()
    if isinstance(item, CodeType):
        yield item
        parts = item.co_consts
    elif isinstance(item, property):
        parts = [item.fget]
    elif isinstance(item, FunctionType) and item.__module__ == module:
        parts = [item.__code__]
    elif getattr(item, "__name__" if isinstance(item, ModuleType) else "__module__", None) == module:
        parts = vars(item).values() if isinstance(item, (type, ModuleType)) else ()
    for part in parts:
        yield from _codes(part, module)
