from stream_svc.outputs.terminal import print_report
from stream_svc.service.analyze import analyze
from tests.support.jobs import analyzed, data_parallel
from tests.support.plain_job import write_plain_job


def test_the_report_gives_verdict_cost_evidence_and_what_to_do(tmp_path, capsys):
    print_report(analyze([write_plain_job(tmp_path)], job="llama").report)
    text = capsys.readouterr().out
    assert text.startswith("llama: degraded\n4 of 4 ranks")
    for part in (
        "Rank 2 (node0, device 6)",
        "50% longer",
        "31% of",
        "MatMul: 150 ms against 100 ms",
        "Next: ",
        "compute 70%, host 0%, communication 6%, waiting 23%",
        "     2     150 ms       0 ms      10 ms",
    ):
        assert part in text


def test_names_cannot_drive_the_terminal(tmp_path, capsys):
    print_report(analyze([write_plain_job(tmp_path, node="[red]\x1b[2J:smile:")]).report)
    text = capsys.readouterr().out
    assert "[red]\\x1b[2J:smile:" in text
    assert "\x1b" not in text


def test_a_large_job_shows_only_its_extreme_ranks(capsys):
    print_report(analyzed(data_parallel(20, 2, host=lambda rank, _: 0.02 + 0.01 * (rank == 7))))
    table = capsys.readouterr().out.partition("The extremes among the ranks\n")[2].partition("\n\n")[0]
    names = [line.split()[0] for line in table.splitlines()]
    assert "7" in names and names[-1] == "median" and len(names) < 9
