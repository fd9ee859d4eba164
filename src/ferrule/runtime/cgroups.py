"""The limits that Linux's control groups put on this process. Other systems have none."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_THIS_PROCESS = Path("/proc/self")


def cpu_quota(process: Path = _THIS_PROCESS) -> float:
    """How many processors' time the process may take."""
    least = math.inf
    for group in _groups(process, "cpu"):
        match _numbers(group, "cpu.max") or _numbers(group, "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period] if quota > 0:
                least = min(least, quota / period)
    return least


def memory_quota(process: Path = _THIS_PROCESS) -> float:
    """How many bytes the process may hold."""
    files = ("memory.max", "memory.limit_in_bytes")
    limits = (limit for group in _groups(process, "memory") for name in files for limit in _numbers(group, name))
    return min(limits, default=math.inf)


def _groups(process: Path, controller: str) -> Iterator[Path]:
    """The folders of the process's group and of those above it, whose limits bind it too."""
    own = {}
    for line in _lines(process / "cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _lines(process / "mountinfo"):
        fields = line.split(" ")
        kind, options = fields[-3], fields[-1].split(",")
        if kind in own and (kind == "cgroup2" or controller in options):
            # A container is often shown only its own part of the tree.
            top, folder = map(_unescaped, fields[3:5])
            below = own[kind].relative_to(top) if own[kind].is_relative_to(top) else PurePosixPath()
            yield from (Path(folder, group) for group in (below, *below.parents))


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field)


def _lines(path: Path) -> list[str]:
    with suppress(OSError):
        return [os.fsdecode(line) for line in path.read_bytes().split(b"\n") if line]
    return []


def _numbers(group: Path, *names: str) -> list[int]:
    """There are none if a file is missing or says "max"."""
    with suppress(OSError, ValueError):
        return [int(word) for name in names for word in (group / name).read_text().split()]
    return []
