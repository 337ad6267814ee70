"""The package as users get it. Its dependencies come from this environment, so nothing is downloaded."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests.support.browser import chromium, visit
from tests.support.needs import ROOT, eventually, free_port, program
from tests.support.services import Server


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip(*arguments):
    run(sys.executable, "-m", "pip", *arguments, "--no-index", "--no-deps", "--no-build-isolation")


def wheel(folder):
    pip("wheel", ROOT, "--wheel-dir", folder)
    [built] = folder.glob("*.whl")
    return built


def git_url(folder):
    """A repository of what `git add` would take, so that an ignored asset is missed here too."""
    git = program("git", "git")
    shutil.copytree(ROOT / "stream_svc", folder / "stream_svc", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder)}
    author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for arguments in (("init",), ("add", "."), (*author, "commit", "-m", "All")):
        run(git, *arguments, cwd=folder, env=environment)
    return f"git+{folder.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_an_install_runs_the_demo_with_its_page_outside_the_checkout(package, tmp_path, monkeypatch):
    target, port = tmp_path / "installed", free_port()
    pip("install", package(tmp_path / "package"), "--target", target, "--no-compile")
    monkeypatch.chdir(tmp_path)
    environment = {"PYTHONPATH": str(target), "TMPDIR": str(tmp_path)}
    where = run(
        sys.executable, "-c", "import stream_svc; print(stream_svc.__file__)", env=os.environ | environment
    )
    assert where.startswith(str(target))

    command = [target / "bin" / "stream-svc", "demo", "--listen", f"127.0.0.1:{port}"]
    with Server(command, port, environment) as demo, chromium() as browser:
        eventually(lambda: json.loads(demo.get("/api/v1/jobs"))["jobs"], "the demo's first job")
        with visit(browser, demo.url + "/#job=pretrain") as page:
            expect(page.locator("h1")).to_have_text("pretrain")
            expect(page.locator("canvas")).to_be_visible()
            expect(page.locator(".frame")).to_have_css("display", "flex")
        assert demo.stop() == 0
    assert not list(tmp_path.glob("stream-svc-demo-*"))
