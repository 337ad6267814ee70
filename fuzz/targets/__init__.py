"""Each module is a target: its `cases()` are fuzzed together, by one process."""

import importlib
import pkgutil

from fuzz.case import Case

TARGETS = tuple(module.name for module in pkgutil.iter_modules(__path__))
# The targets that are made for long runs, and the only packages whose coverage guides each.
PARSERS = {
    "captures": ["stream_svc.formats", "stream_svc.matching"],
    "events": ["stream_svc.formats"],
}


def cases_of(target: str) -> list[Case]:
    return list(importlib.import_module(f"{__name__}.{target}").cases())
