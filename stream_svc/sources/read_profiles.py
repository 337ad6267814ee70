"""Keeps msprof's CSV from repeating the raw capture or the database that it was made from.

Ranks cannot settle that, since such a profile often states none.
"""

from pathlib import Path

from stream_svc.model.bounded import BoundedDict

# The CSV follows its capture within minutes.
MAX_PROFILES = 1 << 16


class ReadProfiles:
    """The folders from which a richer input has been read. Readers share one through their options."""

    def __init__(self) -> None:
        self._folders = BoundedDict[Path, None](MAX_PROFILES)

    def add(self, folder: Path) -> None:
        self._folders[folder] = None

    def has(self, profile: Path) -> bool:
        """`profile` is a `PROF_*` folder. PyTorch's profiler exports it to a folder beside it."""
        return profile in self._folders or profile.parent / "ASCEND_PROFILER_OUTPUT" in self._folders
