import math
import os

import pytest

from tensorsmith.runtime import threads
from tests.towers import python


@pytest.mark.parametrize(
    ("files", "quota"),
    [
        ({}, math.inf),
        ({"cgroup": "0::/a/b", "a/b/cpu.max": "max 100000"}, math.inf),
        ({"cgroup": "0::/a/b", "a/b/cpu.max": "800000 100000", "a/cpu.max": "250000 100000"}, 2.5),
        ({"cgroup": "0::/outside/the/container", "cpu.max": "50000 100000"}, 0.5),
        (
            {
                "cgroup": "2:cpu,cpuacct:/x",
                "cpu,cpuacct/cpu.cfs_quota_us": "3000",
                "cpu,cpuacct/cpu.cfs_period_us": "1000",
            },
            3,
        ),
        ({"cgroup": "1:cpu:/", "cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "1000"}, math.inf),
    ],
)
def test_the_tightest_quota_counts(tmp_path, files, quota):
    for name, text in files.items():
        path = tmp_path / ("proc/self" if name == "cgroup" else "sys/fs/cgroup") / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    assert threads.cpu_quota(tmp_path) == quota


@pytest.mark.parametrize(("quota", "expected"), [(0.5, 1), (2.5, 2), (math.inf, 3)])
def test_threads_fit_the_quota_and_a_cpuset_with_gaps(monkeypatch, quota, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 5, 9}, raising=False)
    monkeypatch.setattr(threads, "cpu_quota", lambda: quota)
    assert threads.usable_cpus() == expected


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="this system has no cpusets")
def test_an_engine_confined_to_one_cpu_uses_one_thread(artifact):
    code = "import os, sys, tensorsmith; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); "
    assert python(code + "print(tensorsmith.load(sys.argv[1]).stats()['threads'])", artifact).stdout == "1\n"
