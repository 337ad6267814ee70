import json
import re
import shlex
import subprocess

import pytest
from click.testing import CliRunner

from stream_svc.cli.history import command
from stream_svc.model.errors import InputError
from tests.support.jobs import data_parallel, end_of, event
from tests.support.needs import ROOT, STREAM_SVC, eventually, free_port, program
from tests.support.services import Service, clean_environment


def write(path, job, *, slow_rank, ends):
    lines = data_parallel(steps=30, device=lambda rank, step: 0.6 if rank == slow_rank else 0.4, job=job)
    exits = [event(0, "exit", rank=rank, code=0, time_s=end_of(lines)) for rank in range(4 * ends)]
    path.write_text("".join(line.text for line in lines + exits))


def history(*arguments):
    return CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False).output


def test_a_card_slow_in_two_jobs_leads_after_they_expired_and_the_service_was_killed(tmp_path):
    source, state = tmp_path / "jobs", tmp_path / "state"
    source.mkdir()
    for job, rank, ends in (("one", 2, True), ("two", 2, True), ("running", 1, False)):
        write(source / f"{job}.jsonl", job, slow_rank=rank, ends=ends)

    with Service("run", source, "--window", 0.1, "--expire", 0.3, "--state-dir", state) as run:

        def get(route):
            return json.loads(run.get(f"/api/v1/{route}"))

        eventually(lambda: get("incidents")["total"] == 3 and len(get("jobs")["jobs"]) == 1, "two to expire")
        [before] = get("incidents?job=running")["incidents"]
        run.kill()
        assert json.loads(history(state, "--json"))["total"] == 3
        run.start()
        run.ready()

        first, second = get("cards")["cards"]
        assert (first["node"], first["device"]) == ("node0", 2)
        assert (first["incidents"], first["jobs"], first["open"]) == (2, 2, 0)
        assert first["lost_card_seconds"] == pytest.approx(2 * 30 * 0.2 * 4, rel=0.05)
        [after] = get("incidents?job=running")["incidents"]
        assert (after["since"], after.get("until"), second["open"]) == (before["since"], None, 1)
        assert run.metrics().by("card_incidents", "device", training_node="node0") == {"2": 2, "1": 1}
        assert run.status("/api/v1/incidents?since=lately") == 400

        for where in ([run.url], ["--state-dir", state]):
            lists = json.loads(history(*where, "--json", "--job", "two"))
            assert lists["cards"][0] == first and [each["job"] for each in lists["incidents"]] == ["two"]
        assert history(run.url).splitlines()[2].split()[:4] == ["node0", "2", "2", "2"]

    program("jq", "jq")
    recipe = re.search(
        r"```sh\n(stream-svc history \S+SOURCE.*?)```", (ROOT / "docs/findings.md").read_text(), re.DOTALL
    )[1]
    recipe = recipe.replace("stream-svc", shlex.join(map(str, STREAM_SVC)))
    subprocess.run(recipe, shell=True, cwd=tmp_path, env=clean_environment(SOURCE=str(state)), check=True)
    assert (tmp_path / "suspects").read_text() == "node0\n"


def test_a_mistyped_kind_is_refused_and_not_answered_with_no_incidents(tmp_path):
    assert "'slow-rank' is not one of 'slow_rank'" in history(tmp_path, "--kind", "slow-rank")


@pytest.mark.parametrize("is_url", [False, True])
def test_a_source_without_a_history_is_named(tmp_path, is_url):
    source = f"http://127.0.0.1:{free_port()}" if is_url else tmp_path
    with pytest.raises(InputError, match=f"{source}: (is no state folder|gives no history)"):
        history(source)
