import pytest

from stream_svc.formats.kernels.sanitizer.report import ReportParser, is_report
from tests.support.kernels import check_lines, errors, found

START = "[mssanitizer] Start memcheck and racecheck sanitizer on kernel running\n"
CLEAN = "[mssanitizer] Sanitizer finished on kernel running. No error detected.\n"
FAULTY = "[mssanitizer] Sanitizer finished on kernel running. See all detected errors above.\n"
PLACE = "in block aiv(0) on device 0|code in pc current 0x10 (serialNo:1)"
ACCESS = "PIPE_MTE2 Write at RAW()+0x0 in block 0 (aiv) on device 0 at pc current {} (serialNo:14)"


def marked(text):
    return "".join(f"======    {line}\n" for line in text.split("|"))


def check(text):
    return check_lines(ReportParser(), text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"ERROR: illegal read of size 4|at 0x1 on GM in k|{PLACE}", "k/illegal_read/0x10"),
        (f"ERROR: misaligned access of size 13|at 0x6 on UB|{PLACE}", "running/misaligned_access/0x10"),
        (
            f'ERROR: uninitialized read of size 4|at 0x1 on UB in "k(int in, int)"|{PLACE}',
            "k(int in, int)/uninitialized_read/0x10",
        ),
        (
            f"WARNING: out of bounds of size 4|at 0x1 on GM when writing data in k|by thread (1,0,0) {PLACE}",
            "k/write_overlap/0x10",
        ),
        ("ERROR: illegal write of size 4|at 0x1 on GM in k|code in <unknown>", "k/illegal_write/<unknown>"),
        (
            "ERROR: illegal write of size 8 byte(s)"
            "|Access to 0x9 on GM is 1 byte(s) after the nearest allocation at 0x1|in k on device 2",
            "k/illegal_write/unplaced",
        ),
        (
            "ERROR: illegal free()|at 0x1 on GM|code in a.cpp:84 (serialNo:63)",
            "running/illegal_free/a.cpp:84",
        ),
        (
            "WARNING: Unused memory of 10 byte(s)|at 1240c0 on GM|code in a.cpp:2",
            "running/unused_memory/a.cpp:2",
        ),
        (
            f"ERROR: Potential RAW hazard detected at GM in k on device 0:|{ACCESS.format('0xa')}"
            f"|#0 a.h:1:1|{ACCESS.format('0xb')}",
            "k/race/0xa+0xb",
        ),
        (
            "ERROR: Missing DCCI instructions detected on cross core data dependency at GM in k:"
            f"|{ACCESS.format('0xa')}|{ACCESS.format('0xb')}",
            "k/missing_dcci/0xa+0xb",
        ),
        (
            f"WARNING: Unpaired set_flag instructions detected|from PIPE_S to PIPE_V in k|{PLACE}",
            "k/unpaired_flag/0x10",
        ),
        (
            f"WARNING: Redundant wait_flag instructions detected|from PIPE_S to PIPE_V in k|{PLACE}",
            "k/redundant_flag/0x10",
        ),
        (
            f"ERROR: Sync error detected. Divergent thread(s) in k|by thread(1,0,0) {PLACE}",
            "k/divergent_barrier/0x10",
        ),
        (
            f"ERROR: Sync error detected. kernel locked up at||WAIT_FLAG in k|by PIPE_V {PLACE}"
            "|SUMMARY: 1 pipe(s) locked up.",
            "k/deadlock/0x10",
        ),
        ("ERROR: something that a later release finds", "running/other/unplaced"),
    ],
)
def test_each_kind_of_finding(text, expected):
    defects = check(START + marked(text) + FAULTY)
    assert [finding.id for finding in found(defects)] == [f"kernel_error/{expected}"]
    assert defects.launches == {"faulty": 1}


def test_a_finding_is_filed_once_placed_and_later_lines_only_add_to_it():
    report = ReportParser()
    text = "ERROR: illegal read of size 224|at 0x15000 on GM in add|in block aiv(0-3,6),aic(1) on device 3"
    for line in marked(text + "|code in pc current 0x77c (serialNo:10)").splitlines():
        report.feed("loss 0.25")
        report.feed(f"12:00:01 \x1b[31m{line}\x1b[0m")
    (early,) = found(report.defects)
    (late,) = found(check_lines(report, marked("#0 /opt/tikcpp/copy.h:58:9|#1 add.cpp:18:5")))
    assert early.id == late.id
    assert late.summary == "add: illegal read of size 224 (add.cpp:18:5, aiv-0-3,6 aic-1, device 3)."
    assert {"count": 1, "bytes": 224, "address": "0x15000", "space": "GM"}.items() <= late.evidence.items()


def test_each_leak_is_a_finding():
    leak = "Direct leak of {0} byte(s)|at 0x1 on GM allocated in a.cpp:{0} (serialNo:37)"
    text = f"ERROR: LeakCheck: detected memory leaks|{leak.format(14)}|{leak.format(15)}"
    text += "|SUMMARY: 29 byte(s) leaked in 2 allocation(s)"
    assert [(each.evidence["bytes"], each.evidence["source"]) for each in found(check(marked(text)))] == [
        (14, "a.cpp:14"),
        (15, "a.cpp:15"),
    ]


@pytest.mark.parametrize(
    ("line", "action"),
    [
        (
            "[warning] 7 records undetected in block 2, please use --cache-size=130 to run again.",
            "--cache-size=130",
        ),
        ("[error] 7 records undetected in block 2, exceed the max record buffer size", "smaller input"),
    ],
)
def test_a_clean_verdict_with_lost_records_is_no_pass(line, action):
    defects = check(f"{START}[mssanitizer] {line}\n{CLEAN}")
    (finding,) = found(defects)
    assert action in finding.action
    assert (finding.evidence["lost_records"], defects.launches) == (7, {"incomplete": 1})


@pytest.mark.parametrize(
    ("text", "expected", "launches", "gaps"),
    [
        (START + marked("INFO: a remark|in k") + CLEAN, [], {"clean": 1}, 0),
        (START + FAULTY, ["other"], {"faulty": 1}, 0),
        (START, [], {"incomplete": 1}, 1),
        (START + CLEAN + "[mssanitizer] user program ./a exited by signal(11)", [], {"clean": 1}, 1),
        ("[mssanitizer] No active sanitizer tool on kernel running.\n" + CLEAN, [], {"incomplete": 1}, 1),
        (
            "[mssanitizer] Warning:Register CTRL was not reset to default in block aiv(1) on kernel k."
            " Expected",
            ["register_not_reset"],
            {},
            0,
        ),
    ],
)
def test_status_lines(text, expected, launches, gaps):
    defects = check(text)
    assert (errors(defects), defects.launches, len(defects.gaps)) == (expected, launches, gaps)


def test_other_programs_banners_are_no_report():
    assert not is_report("====== ERROR: disk full\n========= ERROR SUMMARY: 0 errors\n====== 3 passed ======")
    assert is_report("building\n" + START)
    assert not found(check(START + "====== ERROR: step failed ======\n" + CLEAN))
