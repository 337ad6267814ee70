"""Upgrades of the folder as a whole: which keys it has, and how a value wraps its part's state."""

import contextlib
from collections.abc import Mapping

from stream_svc.model.state import State, pack_plain, unpack_state


def from_version_1(values: Mapping[str, bytes]) -> dict[str, bytes | None]:
    """Gives each part a value of its own, with its version. None deletes."""
    changes: dict[str, bytes | None] = {}
    for key, value in values.items():
        if key == "aggregator":
            changes |= {key: None, "expired_jobs": value}
        if key.startswith(("input/", "mqtt-", "job/", "aggregator")):
            # What is damaged stays so, and is reported by whoever loads it.
            with contextlib.suppress(ValueError, LookupError, AttributeError):
                changes |= _split(key, unpack_state(value))
    return changes


def _split(key: str, state: State) -> dict[str, bytes]:
    if key == "aggregator":
        parts = {f"totals/{job}": totals for job, totals in state["jobs"].items()}
        parts["expired_jobs"] = {"last_data_s": state["expired"]}
    elif key.startswith("job/"):
        parts = {key.replace("job/", "summariser/", 1): state.pop("summariser"), key: state}
    elif key.partition("/")[2].startswith("events:"):  # of an MQTT source
        parts = {key: state}
    elif state.get("finished"):
        return {key: b"finished"}
    else:
        parts = {key: state["reader"]}
    return {key: pack_plain({"version": 1, "state": part}) for key, part in parts.items()}
