"""What a test needs from the machine. A missing part skips the test, but fails it in CI."""

import importlib.util
import os
import shutil
import socket
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
SHARED = ROOT.parent / "shared"
STREAM_SVC = [sys.executable, "-m", "stream_svc"]


def missing(what):
    if os.environ.get("CI") == "true":
        pytest.fail(f"CI needs {what}")
    pytest.skip(f"needs {what}")


def shared_path(*parts):
    """Call it inside a test or fixture, never while tests are collected."""
    if not SHARED.is_dir():
        missing("the reference data in ../shared")
    return SHARED.joinpath(*parts)


def program(name, package):
    path = shutil.which(name) or shutil.which(name, path="/usr/sbin")
    if path is None:
        missing(f"the Debian package {package}")
    return path


def python_module(name, extra):
    if importlib.util.find_spec(name) is None:
        missing(f"the `{extra}` extra")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def eventually(condition, what, timeout_s=60):
    """The first truthy result of `condition`. A server that is not up yet counts as falsy."""
    deadline = time.monotonic() + timeout_s
    while True:
        try:
            result = condition()
        except OSError as error:
            result, last = None, error
        else:
            last = result
        if result:
            return result
        if time.monotonic() > deadline:
            pytest.fail(f"timed out waiting for {what}; last: {last!r}")
        time.sleep(0.1)
