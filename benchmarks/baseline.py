"""Lets a benchmark measure another checkout, such as the last release, in the same run."""

import argparse
import sys
from pathlib import Path

from tests.support.needs import STREAM_SVC


def add_baseline_option(parser):
    parser.add_argument(
        "--baseline", type=_checkout, metavar="PATH", help="another checkout, with its .venv, to compare with"
    )


def stream_svc_of(checkout):
    """The start of a command line. None is this checkout."""
    return STREAM_SVC if checkout is None else [str(checkout / ".venv/bin/stream-svc")]


def python_of(checkout):
    """Run it in that checkout's folder, since Python looks for modules there first."""
    return sys.executable if checkout is None else str(checkout / ".venv/bin/python")


def _checkout(text):
    checkout = Path(text).resolve()
    if not Path(program := stream_svc_of(checkout)[0]).is_file():
        raise argparse.ArgumentTypeError(f"{program} is missing; run `make install` in that checkout")
    return checkout
