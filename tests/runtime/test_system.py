"""The processors and the memory that a process may use."""

import ctypes.util
import json
import math
import os
import sys

import pytest
from support.processes import python

from ferrule.errors import LimitError
from ferrule.runtime import cgroups, system

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="control groups and affinities are Linux's")


def process_in(folder, groups, mounts, files):
    """A stand-in for /proc/self, with trees of groups beside it. A mount is its top, its folder, and its type."""
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")
    (folder / "cgroup").write_text("".join(f"{line}\n" for line in groups))
    lines = [f"30 25 0:26 {top} {folder}/{place} rw shared:4 - {kind}\n" for top, place, kind in mounts]
    (folder / "mountinfo").write_text("".join(["25 1 8:1 / / rw - ext4 /dev/sda1 rw\n", *lines]))
    return folder


@pytest.mark.parametrize(
    ("files", "processors", "memory"),
    [
        ({}, math.inf, math.inf),
        ({"a/b/cpu.max": "max 100000", "a/b/memory.max": "max"}, math.inf, math.inf),
        ({"a/b/cpu.max": "200000 100000", "a/b/memory.max": 4096, "a/c/memory.max": 1}, 2, 4096),
        ({"a/b/cpu.max": "max 100000", "a/cpu.max": "75000 50000", "a/b/memory.max": 99, "a/memory.max": 8}, 1.5, 8),
        ({"a/b/cpu.max": "800000 100000", "cpu.max": "300000 100000", "memory.max": 8}, 3, 8),
    ],
)
def test_limits_of_version_2(tmp_path, files, processors, memory):
    files = {f"the tree/{name}": text for name, text in files.items()}
    process = process_in(tmp_path, ["0::/a/b"], [("/", r"the\040tree", "cgroup2 cgroup2 rw")], files)
    assert (cgroups.cpu_quota(process), cgroups.memory_quota(process)) == (processors, memory)


@pytest.mark.parametrize(("top", "below"), [("/", "docker/id/"), ("/docker/id", "")], ids=["host", "container"])
def test_limits_of_version_1(tmp_path, top, below):
    groups = ["5:cpuset:/other", "4:memory:/docker/id/job", "3:cpu,cpuacct:/docker/id/a:b", "0::/"]
    mounts = [(top, name, f"cgroup cgroup rw,{name}") for name in ("cpuset", "cpu,cpuacct", "memory")]
    files = {
        f"cpu,cpuacct/{below}cpu.cfs_quota_us": -1,
        f"cpu,cpuacct/{below}cpu.cfs_period_us": 100000,
        f"cpu,cpuacct/{below}a:b/cpu.cfs_quota_us": 250000,
        f"cpu,cpuacct/{below}a:b/cpu.cfs_period_us": 100000,
        f"memory/{below}memory.limit_in_bytes": 1 << 30,
        f"memory/{below}job/memory.limit_in_bytes": 9223372036854771712,
    }
    process = process_in(tmp_path, groups, [*mounts, ("/", "unified", "cgroup2 cgroup2 rw")], files)
    assert (cgroups.cpu_quota(process), cgroups.memory_quota(process)) == (2.5, 1 << 30)


def test_without_proc_there_is_no_limit(tmp_path):
    assert cgroups.cpu_quota(tmp_path) == cgroups.memory_quota(tmp_path) == math.inf


def test_quotas_bound_threads_and_memory(monkeypatch):
    monkeypatch.setattr(cgroups, "cpu_quota", lambda: 0.5)
    monkeypatch.setattr(cgroups, "memory_quota", lambda: 1 << 29)
    monkeypatch.setattr(system, "usable_memory", system.usable_memory.__wrapped__)
    assert system.usable_cores() == 1
    with pytest.raises(LimitError, match=r"needs 1\.0 GiB .* 0\.5 GiB"):
        system.allocate(1 << 30)


PINNED = """
import ctypes, json, os, threading
first = {{min(os.sched_getaffinity(0))}}
{pin}
import ferrule
from support.models import floats
from ferrule.runtime.system import allowed_processors

before = set(os.listdir("/proc/self/task"))
x = ferrule.parameter("x", "float32", [256, 256])
ferrule.compile(ferrule.Graph([x], {{"y": x @ x}}), threads=2).run({{"x": floats(256, 256)}})
while len(started := set(os.listdir("/proc/self/task")) - before) > 1:  # The compiler's threads take a moment to go.
    os.sched_yield()
(worker,) = started
found = allowed_processors(), os.sched_getaffinity(int(worker)), os.sched_getaffinity(0)
print(json.dumps(list(map(sorted, found))))
"""
OPENMP = "ctypes.CDLL('libgomp.so.1')"


@pytest.mark.parametrize(
    ("pin", "is_confined"),
    [
        (OPENMP, False),
        ("threading.Thread(target=threading.Event().wait, daemon=True).start(); os.sched_setaffinity(0, first)", False),
        (f"os.sched_setaffinity(0, first); {OPENMP}", True),
    ],
    ids=["by OpenMP", "one thread of two", "the whole process"],
)
def test_a_pinned_caller_does_not_pin_the_workers(pin, is_confined):
    given = sorted(os.sched_getaffinity(0))
    if len(given) < 2 or (OPENMP in pin and not ctypes.util.find_library("gomp")):
        pytest.skip("it needs two processors and GNU OpenMP")
    output, _ = python("-c", PINNED.format(pin=pin), OMP_PROC_BIND="true")
    process = given[:1] if is_confined else given
    assert json.loads(output) == [process, process, given[:1]]
