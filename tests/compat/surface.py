"""The names that users' programs rely on. `make generate` records new ones and rewrites docs/reference.md.

A recorded name is never dropped from the record, so a removal keeps failing the test until it is undone.
"""

import inspect
import json
import re
import typing
from pathlib import Path

import click
import msgspec

from stream_svc import probe
from stream_svc.cli.main import COMMANDS, main
from stream_svc.model import findings, report
from stream_svc.outputs.http import make_app
from stream_svc.outputs.metric_names import FLEET_METRICS, METRICS, PREFIX
from tests.support.needs import ROOT

RECORD = Path(__file__).with_name("surface.json")
REFERENCE = ROOT / "docs" / "reference.md"


def commands():
    context = click.Context(main, info_name="stream-svc")
    return {name: main.get_command(context, name) for name in COMMANDS}


def options(command):
    return [each for each in command.params if isinstance(each, click.Option) and not each.hidden]


def current():
    kinds = (report.Status, report.RankState, findings.Kind, findings.Cause, findings.Confidence)
    return {
        "options": [
            f"{name} {flag}"
            for name, command in commands().items()
            for option in options(command)
            for flag in option.opts + option.secondary_opts
        ],
        "routes": [route.canonical for route in make_app(lambda: None, bytes).router.resources()],
        "report_keys": list(_keys(msgspec.inspect.type_info(report.Report), "")),
        "report_values": [value for kind in kinds for value in typing.get_args(kind)],
        "metrics": [
            f"{PREFIX}{name} {label}"
            for name, spec in (METRICS | FLEET_METRICS).items()
            for label in (spec.type, *spec.labels)
        ],
        "probe": [
            f"{name} {parameter}"
            for name in probe.__all__
            for parameter in ("()", *inspect.signature(getattr(probe, name)).parameters)
        ],
    }


def _keys(kind, path):
    for field in getattr(kind, "fields", ()):
        yield path + field.encode_name
        yield from _keys(getattr(field.type, "item_type", field.type), f"{path}{field.encode_name}.")


def reference():
    """The page, with each generated part made anew."""
    parts = {"metrics": _metric_table(), "commands": "\n\n".join(map(_command_section, commands().items()))}
    return re.sub(
        r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)",
        lambda match: f"{match[1]}{parts[match[2]]}\n{match[3]}",
        REFERENCE.read_text(),
        flags=re.DOTALL,
    )


def _metric_table():
    rows = [
        f"| `{name}` | {spec.type} | {', '.join(f'`{label}`' for label in spec.labels)} | {spec.help} |"
        for name, spec in (METRICS | FLEET_METRICS).items()
    ]
    return "\n".join(["| Name | Type | Further labels | Meaning |", "|---|---|---|---|", *rows])


def _command_section(item):
    name, command = item
    context = click.Context(command, info_name=name, show_default=True)
    rows = []
    for option in options(command):
        if "--config" not in option.opts:
            flag, meaning = (text.replace("|", "\\|") for text in option.get_help_record(context))
            rows.append(f"| `{flag}` | {' '.join(meaning.split())} |")
    usage = " ".join([name, *command.collect_usage_pieces(context)])
    return "\n".join(
        [
            f"### {name}",
            "",
            f"`stream-svc {usage}`: {COMMANDS[name]}",
            "",
            "| Option | Meaning |",
            "|---|---|",
            *rows,
        ]
    )


if __name__ == "__main__":
    recorded = json.loads(RECORD.read_text()) if RECORD.exists() else {}
    for part, names in current().items():
        recorded[part] = sorted({*recorded.get(part, ()), *names})
    RECORD.write_text(json.dumps(recorded, indent=1) + "\n")
    REFERENCE.write_text(reference())
