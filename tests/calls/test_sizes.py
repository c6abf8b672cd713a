"""How many workers a pool gets."""

import math
import os
import resource

import pytest

import aiopool
from aiopool import _platform


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("", {}, math.inf),
        ("0::/", {"cpu.max": "max 100000"}, math.inf),
        ("0::/", {"cpu.max": "150000 100000"}, 1.5),
        ("0::/a/b", {"a/cpu.max": "50000 100000", "a/b/cpu.max": "400000 100000"}, 0.5),
        ("0::/a:b", {"a:b/cpu.max": "20000 10000", "other/cpu.max": "1000 10000"}, 2),
        ("0::/seen/by/the/host", {"cpu.max": "300000 100000"}, 3),
        ("3:cpu,cpuacct:/", v1("cpu", "-1"), math.inf),
        ("3:cpu,cpuacct:/docker/id", v1("cpu", "200000"), 2),
        ("4:cpuset:/b\n3:cpu,cpuacct:/a\n0::/", v1("cpu,cpuacct/a", "250000") | v1("cpu/b", "1000"), 2.5),
    ],
)
def test_cgroup_quota(tmp_path, groups, files, expected):
    for path, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text + "\n")
    assert _platform.cpu_quota(str(tmp_path)) == expected


@pytest.mark.parametrize(
    ("quota", "environment", "options", "expected"),
    [
        (math.inf, {}, {}, (8, 8)),
        (16, {}, {}, (8, 8)),
        (2.5, {}, {}, (3, 3)),
        (0.1, {}, {}, (1, 1)),
        (6, {"WEB_CONCURRENCY": "3"}, {}, (2, 2)),
        (6, {"WEB_CONCURRENCY": "30"}, {}, (1, 1)),
        (6, {"WEB_CONCURRENCY": "2", "AIOPOOL_THREADS": "20", "AIOPOOL_PROCESSES": ""}, {}, (20, 3)),
        (6, {"AIOPOOL_THREADS": "20", "AIOPOOL_PROCESSES": "5"}, {"threads": 4}, (4, 5)),
    ],
)
def test_default_sizes(monkeypatch, quota, environment, options, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(0, 16, 2)))
    monkeypatch.setattr(_platform.cpus, "cpu_quota", lambda: quota)
    for name in "AIOPOOL_THREADS", "AIOPOOL_PROCESSES", "WEB_CONCURRENCY":
        monkeypatch.setenv(name, environment.get(name, ""))
    pool = aiopool.Pool(**options)
    assert (pool.num_workers("thread"), pool.num_workers("process")) == expected


@pytest.mark.parametrize(
    ("limit", "value", "expected"),
    [
        (resource.RLIMIT_NPROC, 100, (25, 25)),
        (resource.RLIMIT_NPROC, 3, (1, 1)),
        (resource.RLIMIT_NOFILE, 256, (34, 14)),
        (resource.RLIMIT_NOFILE, 40, (1, 1)),
        (resource.RLIMIT_AS, 1 << 30, (7, 64)),
        ("pids.max", 40, (10, 10)),
        ("memory.max", 128 << 20, (64, 8)),
    ],
)
def test_default_sizes_fit_the_limits(tmp_path, monkeypatch, limit, value, expected):
    (tmp_path / str(limit)).write_text(str(value))
    for module in _platform.memory, _platform.processes:
        monkeypatch.setattr(module, "cgroups", lambda controller: [tmp_path])
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (value if kind == limit else resource.RLIM_INFINITY,) * 2)
    monkeypatch.setattr(_platform, "usable_cpus", lambda: (64, "CPU affinity"))
    for name in "AIOPOOL_THREADS", "AIOPOOL_PROCESSES", "WEB_CONCURRENCY":
        monkeypatch.delenv(name, raising=False)
    pool = aiopool.Pool()
    assert (pool.num_workers("thread"), pool.num_workers("process")) == expected


@pytest.mark.parametrize("name", ["AIOPOOL_THREADS", "AIOPOOL_PROCESSES", "WEB_CONCURRENCY"])
@pytest.mark.parametrize("text", ["many", "-1", "1.5"])
def test_a_bad_variable_is_named(monkeypatch, name, text):
    monkeypatch.setenv(name, text)
    with pytest.raises(ValueError, match=name):
        aiopool.Pool().num_workers()
