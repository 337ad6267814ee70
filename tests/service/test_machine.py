import pytest

from stream_svc.service.machine import usable_cores, usable_memory_bytes

VERSION_1 = "3:cpu,cpuacct:/docker/a\n2:memory:/docker/a\n"


@pytest.mark.parametrize(
    ("groups", "files", "cores", "memory_bytes"),
    [
        ("", {}, 64, 8192),
        ("0::/\n", {"cpu.max": "max 100000\n", "memory.max": "max\n"}, 64, 8192),
        ("0::/\n", {"cpu.max": "150000 100000\n", "memory.max": "4096\n"}, 2, 4096),
        ("0::/job/step\n", {"job/cpu.max": "50000 100000\n", "job/step/cpu.max": "max 100000\n"}, 1, 8192),
        (VERSION_1, {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64, 8192),
        (VERSION_1, {"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4, 8192),
        (VERSION_1, {"memory/docker/a/memory.limit_in_bytes": "2048\n"}, 64, 2048),
    ],
)
def test_the_tightest_limit_counts(tmp_path, monkeypatch, groups, files, cores, memory_bytes):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64))
    texts = {"proc/self/cgroup": groups, "proc/meminfo": "MemTotal: 16 kB\nMemAvailable: 8 kB\n"}
    for name, text in (texts | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (usable_cores(tmp_path), usable_memory_bytes(tmp_path)) == (cores, memory_bytes)
