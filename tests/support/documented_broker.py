"""Mosquitto as the manual's own commands set it up, under a temporary root and on a free loopback port."""

import contextlib
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.support.mosquitto import Mosquitto
from tests.support.needs import ROOT, missing

PACKAGED_CONFIG = Path("/etc/mosquitto/mosquitto.conf")
_BLOCK = re.compile(r"<!-- mosquitto-instructions\b.*?-->\s*```sh\n(.*?)```", re.DOTALL)
_SYSTEM_FOLDERS = ("/etc/mosquitto", "/var/lib/mosquitto", "/var/log/mosquitto", "/run/mosquitto")
_RESTART = "systemctl restart mosquitto"


def instructions():
    [block] = [block for page in ROOT.glob("docs/**/*.md") for block in _BLOCK.findall(page.read_text())]
    return block


@contextlib.contextmanager
def documented_broker(keys, passwords):
    """`keys` holds `broker.pem` and `broker.key`. `passwords` are typed in turn, each twice."""
    if os.geteuid() != 0 or not PACKAGED_CONFIG.exists():
        missing("root, and the Debian package mosquitto")
    # Not under pytest's folder, which the user `mosquitto` may not enter.
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        root.chmod(0o755)

        def rooted(text):
            return re.sub("|".join(_SYSTEM_FOLDERS), lambda match: f"{root}{match[0]}", text)

        _lay_out_package(rooted)
        work = root / "work"
        shutil.copytree(ROOT / "deploy/mosquitto", work / "deploy/mosquitto")
        for key in ("broker.pem", "broker.key"):
            (work / key).write_bytes((keys / key).read_bytes())
            (work / key).chmod(0o600)
        broker = Mosquitto(root / "own", scheme="mqtts")
        broker.config = Path(rooted(str(PACKAGED_CONFIG)))
        shipped = work / "deploy/mosquitto/mosquitto.conf"
        settings = rooted(shipped.read_text())
        assert "\nlistener 8883\n" in settings
        shipped.write_text(settings.replace("\nlistener 8883\n", f"\nlistener {broker.port} 127.0.0.1\n"))
        *commands, last = rooted(instructions()).splitlines()
        assert last == _RESTART, "the test starts its own broker in place of this one command"
        outside = re.findall(r"(?<![\w/])/\S*|systemctl", "\n".join(commands).replace(name, "root"))
        assert not outside, "the commands would change this machine"
        _follow(commands, work, passwords)
        with broker:
            yield broker


def _lay_out_package(rooted):
    """As Debian's package and its unit leave the folders."""
    for folder in (*_SYSTEM_FOLDERS, "/etc/mosquitto/conf.d"):
        subprocess.run(["install", "-d", rooted(folder)], check=True)
    for folder in _SYSTEM_FOLDERS[1:]:
        shutil.chown(rooted(folder), "mosquitto")
    Path(rooted(str(PACKAGED_CONFIG))).write_text(rooted(PACKAGED_CONFIG.read_text()))


def _follow(commands, folder, passwords):
    """With the strictest usual umask. Each password is piped to its own prompt, since those read ahead."""
    typed = iter(passwords)
    script = ["umask 077"]
    for command in commands:
        if command.startswith("mosquitto_passwd"):
            word = next(typed)
            command = f"printf '%s\\n' {word} {word} | {command}"
        script.append(command)
    done = subprocess.run(["sh", "-ec", "\n".join(script)], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
