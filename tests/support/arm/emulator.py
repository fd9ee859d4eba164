"""Compiling here for an Arm processor, and running the result under qemu-user.

Only the native call is replaced. The table, the linked images, the runner, the workers and the guard bytes are the
product's own: each call copies its memory into a file, which harness.c maps and runs.
"""

import ctypes
import os
import shutil
import subprocess
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from ferrule.codegen.runner import scheduler_image
from ferrule.llvm.target import host_target, portable_target
from ferrule.runtime.abi import Frame, Job, Pool, Worker
from ferrule.runtime.cpu import CpuExecutable
from ferrule.runtime.pool import load_scheduler

COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
# Each has the model that qemu runs it on, which traps any instruction that such a processor lacks.
PROCESSORS = {
    "cortex-a53": ("+neon", "cortex-a53"),
    "neoverse-n1": ("+neon,+lse,+dotprod", "neoverse-n1"),
    "neoverse-v1": ("+neon,+lse,+dotprod,+i8mm,+bf16,-sve", "max,sve=off,pauth=off"),
}
BASE = 0x1000_0000_0000
PAGE = 4096


def arm_target(processor):
    return replace(portable_target("neon"), processor=processor, features=PROCESSORS[processor][0])


def on_arm(*processors):
    """Values for a test's `target` parameter."""
    return [pytest.param(name, marks=pytest.mark.aarch64) for name in processors or PROCESSORS]


def _call(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, f"{command[0]} ended with {done.returncode}: {done.stderr}"
    return done.stdout.strip()


@cache
def _workshop():
    """A folder that holds the harness, and the root of the Arm C library."""
    folder = Path(os.environ["FERRULE_CACHE_DIR"], f"arm-{os.getpid()}")
    folder.mkdir(parents=True)
    _call(
        COMPILER,
        "-O1",
        "-pthread",
        Path(__file__).with_name("harness.c"),
        "-o",
        folder / "harness",
        "-ldl",
        "-Wl,--no-as-needed",
        "-lm",
    )
    return folder, Path(_call(COMPILER, "-print-file-name=libc.so.6")).resolve().parents[1]


class _Memory:
    """Copies of this process's memory, each aligned as it is here."""

    def __init__(self):
        self.bytes, self.moves = bytearray(PAGE), []

    def add(self, array, alignment=128):
        self.bytes += bytes(128 + (array.ctypes.data - len(self.bytes) - 128) % alignment)
        self.moves.append((array, BASE + len(self.bytes)))
        self.bytes += array.tobytes()
        return self.moves[-1][1]

    def words(self, *words):
        address = self.add(np.array(words, np.int64))
        self.moves.pop()
        return address

    def set(self, address, *words):
        self.bytes[address - BASE : address - BASE + 8 * len(words)] = np.array(words, np.int64).tobytes()

    def translated(self, words, back=False):
        """With each address into a copied array moved to the copy, or back. No size is as large as an address."""
        result = words.copy()
        for array, there in self.moves:
            old, new = (there, array.ctypes.data) if back else (array.ctypes.data, there)
            inside = (words >= old) & (words <= old + array.nbytes)
            result[inside] = words[inside] + (new - old)
        return result


def _bytes_at(address, size):
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


def _run(executable, processor, work, position, registers):
    """What the native runner does. Also returns how many threads the pool's last job had."""
    artifact, memory, imports = executable.artifact, _Memory(), []
    for image, loaded in ((artifact.scheduler, executable.scheduler.image), (artifact.image, executable.image)):
        end = memory.add(_bytes_at(loaded.address, len(image.content)), PAGE) + len(image.content)
        for number, name in enumerate(image.imports, -len(image.imports)):
            imports += [end + 8 * number, memory.add(np.frombuffer(name.encode() + b"\0", np.uint8))]
    memory.bytes += bytes(PAGE)  # A write to a page with code makes qemu translate it again.
    runner, worker = memory.translated(np.array(executable.scheduler.image.entries))
    for _, weight in artifact.weights:
        memory.add(weight.content)
    arrays = [x if isinstance(x, np.ndarray) and not x.dtype.hasobject else np.zeros(0) for x in registers]
    given = len(artifact.inputs)
    written = [*(block for block in work.blocks if block is not None), *arrays[given:]]
    written = [x.base if isinstance(x.base, np.ndarray) and x.base.flags.c_contiguous else x for x in written]
    places = [memory.add(array) for array in (*written, *arrays[:given])]
    addresses = memory.translated(np.array([array.ctypes.data for array in arrays], np.int64))
    # The runner reads addresses out of a tuple of arrays, as Python lays those out.
    objects = [memory.words(*[0] * (object.__basicsize__ // 8), address) for address in addresses]
    holder = memory.words(*[0] * (tuple.__basicsize__ // 8), *objects)

    pool = memory.words(*[0] * (Pool.JOBS + Job.SIZE))
    memory.set(pool + 8 * Pool.THREADS, executable.threads, executable.threads)
    workers = [pool + 8 * (Pool.WORKERS + Worker.SIZE * number) for number in range(1, executable.threads)]
    for number, each in enumerate(workers, 1):
        memory.set(each, pool + 8 * Pool.JOBS, 0, 0, pool, number)
    words = memory.translated(work.frame)
    words[Frame.TABLE], words[Frame.POOL] = memory.words(*memory.translated(executable.table)), pool
    frame = memory.words(*words)
    locks = [word for each in workers for word in (each, each + 8 * Worker.LOCK)]
    lists = [memory.words(len(items), *items) for items in (imports, locks)]
    system = (pool + 8 * word for word in (Pool.ACQUIRE, Pool.RELEASE, Pool.YIELD))
    memory.set(BASE, BASE, runner, worker, frame, position, holder, -1, *lists, *system)

    folder, root = _workshop()
    (path := folder / "memory").write_bytes(memory.bytes)
    _call(EMULATOR, "-L", root, "-cpu", PROCESSORS[processor][1], folder / "harness", path)
    after = np.fromfile(path, np.uint8)

    def read(address, count):
        return after[address - BASE :][: 8 * count].view(np.int64)

    for array, place in zip((*written, *arrays[:given]), places, strict=True):
        if array.flags.writeable:
            array.reshape(-1).view(np.uint8)[:] = after[place - BASE : place - BASE + array.nbytes]
    kept = work.frame[[Frame.TABLE, Frame.POOL]]
    work.frame[:] = memory.translated(read(frame, len(words)), back=True)
    work.frame[[Frame.TABLE, Frame.POOL]] = kept
    return int(read(BASE, 7)[6]), int(read(pool + 8 * Pool.JOBS, Job.MEMBERS + 1)[Job.MEMBERS])


# For each call of the emulated runner, how many threads shared its last shared step.
members = []


def emulate(processor, monkeypatch):
    """From now on the CPU device is this Arm processor."""
    if not (shutil.which(COMPILER) and shutil.which(EMULATOR)):
        pytest.skip(f"running Arm code needs {EMULATOR} and {COMPILER} (Debian: qemu-user gcc-aarch64-linux-gnu)")
    host = load_scheduler(scheduler_image(host_target()))

    def advance(executable, run, position):
        if position < executable.artifact.start:  # The prologue runs no kernel, and starting qemu takes long.
            return host.run(run.work.address, position, ())
        assert run.trace is None, "steps cannot be timed under the emulator"
        status, threads = _run(executable, processor, run.work, position, run.registers)
        members.append(threads)
        return status

    monkeypatch.setattr("ferrule.backends.cpu.device.current_target", lambda _: arm_target(processor))
    monkeypatch.setattr("ferrule.backends.cpu.device.instruction_sets", lambda: None)
    monkeypatch.setattr(CpuExecutable, "advance", advance)
