"""The default job count, under cgroups laid out as Docker, Kubernetes and systemd have them."""

import os

import pytest

from strata_kernels.processes.limits import machine_capacity

GB = 10**9


@pytest.mark.parametrize(
    ("membership", "files", "cores", "free", "jobs"),
    [
        pytest.param("", {}, 64, 30, 20, id="no-cgroups"),
        pytest.param("0::/a", {"a/cpu.max": "max 100000", "a/memory.max": "max"}, 64, 30, 20, id="v2-unlimited"),
        pytest.param("0::/", {"cpu.max": "250000 100000"}, 3, 30, 3, id="v2-container"),
        pytest.param(
            "0::/pod/job",
            {"pod/job/memory.max": 20 * GB, "pod/memory.max": 8 * GB, "pod/memory.current": 2 * GB},
            *(64, 6, 4),
            id="v2-a-parent-is-tighter",
        ),
        pytest.param(
            "0::/",
            {"memory.high": 8 * GB, "memory.current": 8 * GB, "memory.stat": f"anon 1\ninactive_file {3 * GB}"},
            *(64, 3, 2),
            id="v2-page-cache-is-free",
        ),
        pytest.param("0::/", {"memory.max": GB, "memory.current": 2 * GB}, 64, 0, 1, id="always-one-job"),
        pytest.param(
            "5:cpu,cpuacct:/docker/f00\n4:memory:/docker/f00",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": 800000,
                "cpu,cpuacct/cpu.cfs_period_us": 100000,
                "memory/memory.limit_in_bytes": 10 * GB,
                "memory/memory.usage_in_bytes": 2 * GB,
                "memory/memory.stat": f"total_inactive_file {GB}",
            },
            *(8, 9, 6),
            id="v1-container-sees-its-group-as-the-top",
        ),
        pytest.param(
            "1:cpu:/\n4:memory:/",
            {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000, "memory/memory.limit_in_bytes": 2**63 - 4096},
            *(64, 30, 20),
            id="v1-unlimited",
        ),
    ],
)
def test_capacity(tmp_path, monkeypatch, membership, files, cores, free, jobs):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    system = {"proc/self/cgroup": membership, "proc/meminfo": f"MemFree: 1 kB\nMemAvailable: {30 * GB // 1024} kB"}
    for name, text in {**system, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    capacity = machine_capacity(tmp_path)
    assert capacity.cores == cores
    assert capacity.free_memory == free * GB
    assert capacity.jobs == jobs
