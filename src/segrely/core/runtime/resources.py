"""The cores and memory that this process may use in its container or job, and its allocator."""

import ctypes
import gc
import math
import mmap
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def usable_cpus() -> int:
    """The number of cores that the affinity and the CPU quota allow."""
    has_affinity = hasattr(os, "sched_getaffinity")
    limits = [len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1]
    for group in _groups("cpu"):
        in_version_1 = _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        quota_and_period = _numbers(group / "cpu.max") or in_version_1
        if len(quota_and_period) == 2:
            limits.append(math.ceil(quota_and_period[0] / quota_and_period[1]))
    return min(limits)


def usable_memory_bytes() -> int:
    """The machine's memory, or a lower limit of a control group."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _groups("memory"):
        limits += _numbers(group / "memory.max") + _numbers(group / "memory.limit_in_bytes")
    return min(limits)


def _groups(controller: str) -> Iterator[Path]:
    """This process's control group and those above it, of which each may set a limit.

    A container sees its own group at the top, whatever path the kernel names.
    """
    for line in _text(MEMBERSHIP).splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            top, group = CGROUPS / (controller if controllers else ""), PurePosixPath(name[1:])
            yield from (top / part for part in (group, *group.parents))


def _numbers(path: Path) -> list[int]:
    """No limit is spelled `max` or -1."""
    return [int(word) for word in _text(path).split() if word.isdecimal() and int(word)]


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def reuse_freed_memory() -> None:
    """Keep glibc from handing large arrays back to the kernel, which would clear them again.

    This changes the whole process, so only entry points call it.
    """
    if platform.libc_ver()[0] == "glibc":
        set_option = ctypes.CDLL(None).mallopt
        set_option(_M_ARENA_MAX, 1)
        set_option(_M_MMAP_MAX, 0)
        set_option(_M_TRIM_THRESHOLD, 2**30)


def prefer_huge_pages() -> None:
    """Ask for huge pages for the heap's next gigabyte. New memory costs a fifth of a short run."""
    if platform.libc_ver()[0] == "glibc":
        libc, size = ctypes.CDLL(None), ctypes.c_size_t(2**30 - 2**26)
        libc.malloc.restype = ctypes.c_void_p
        if start := libc.malloc(size):
            libc.madvise(ctypes.c_void_p(start - start % mmap.PAGESIZE), size, mmap.MADV_HUGEPAGE)
            libc.free(ctypes.c_void_p(start))


@contextmanager
def without_cycle_search() -> Iterator[None]:
    """Hold back the garbage collector, which doubles the time for millions of small objects."""
    before = gc.get_threshold()
    gc.set_threshold(1_000_000)
    try:
        yield
    finally:
        gc.set_threshold(*before)
