"""Runs as each Python of the job starts, because `stream-svc exec` puts this folder on PYTHONPATH.

Launchers, workers and stray tools all pass through here, on any Python 3, so it imports next to nothing
and waits for `torch.distributed`. The folder holds no other module, so that it shadows none.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE_PARENT = os.path.dirname(os.path.dirname(os.path.dirname(_HERE)))
_PROCESS_GROUPS = "torch.distributed.distributed_c10d"


class _Finder:
    """Finds `stream_svc` but none of the packages beside it, and starts the probe after PyTorch."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name == "stream_svc":
            from importlib.machinery import PathFinder

            return PathFinder.find_spec(name, [_PACKAGE_PARENT])
        if name != _PROCESS_GROUPS:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _StartingLoader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class _StartingLoader:
    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        try:
            from stream_svc.probe import start
        except Exception as error:
            print("stream-svc probe: the probe did not start:", repr(error), file=sys.stderr)
        else:
            start()


def _run_shadowed_sitecustomize() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        # The import that is running this file expects a module under the name. The finder needs this
        # one's globals either way, and its methods keep them alive.
        sys.modules.setdefault(__name__, this)


sys.meta_path.insert(0, _Finder())
_run_shadowed_sitecustomize()
