"""How many compilers this machine holds at once. A container sees the host's cores and memory, so cgroups count too."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from strata_kernels.format.sizes import show_size

# An allowance, not a limit: Triton needs far less, and nvcc on heavy templates may need more.
MEMORY_PER_JOB = 1_500_000_000
MEMORY_PER_HEAVY_JOB = 4_000_000_000  # a source of an extension, with all of torch's headers
# The limit, the use, and the part of that use that the kernel can drop: for cgroup v2, then v1.
_MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.high", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


@dataclass(frozen=True)
class Capacity:
    cores: int
    free_memory: int

    @property
    def jobs(self) -> int:
        return max(1, min(self.cores, self.free_memory // MEMORY_PER_JOB))

    def __str__(self) -> str:
        return f"cores: {self.cores}, free memory: {show_size(self.free_memory)}"


def machine_capacity(root: Path = Path("/")) -> Capacity:
    """`root` holds proc and sys."""
    groups = list(_cgroups(root))
    return Capacity(
        cores=min([len(os.sched_getaffinity(0)), *(cores for group in groups for cores in _cpu_quota(group))]),
        free_memory=min([_available_memory(root), *(free for group in groups for free in _headroom(group))]),
    )


def _available_memory(root: Path) -> int:
    figures = dict(line.split()[:2] for line in _read(root / "proc/meminfo").splitlines())
    return 1024 * int(figures.get("MemAvailable:", 0))


def _cgroups(root: Path) -> Iterator[Path]:
    """Ours and their ancestors, whose limits bind too. A container may see its own group as the topmost."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        yield from (root / "sys/fs/cgroup" / controllers / folder for folder in (group, *group.parents))


def _cpu_quota(group: Path) -> Iterator[int]:
    v1 = [_read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")]
    quota, period = _read(group / "cpu.max").split() or v1
    if quota.isdecimal():  # else "max" or -1
        yield math.ceil(int(quota) / int(period))


def _headroom(group: Path) -> Iterator[int]:
    for limit_file, used_file, droppable in _MEMORY_FILES:
        if (limit := _read(group / limit_file)).isdecimal():
            counters = dict(line.split() for line in _read(group / "memory.stat").splitlines())
            yield max(0, int(limit) - int(_read(group / used_file) or 0) + int(counters.get(droppable, 0)))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
