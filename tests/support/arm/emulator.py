"""Compiling here for an Arm processor, and running the result under qemu-user.

Only the native call is replaced. The plan, the table of steps, the runner, the workers and the guard bytes are the
product's own: each run copies its memory into an image, which harness.c maps and runs.
"""

import ctypes
import os
import shutil
import subprocess
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from ferrule.backends.cpu import executable
from ferrule.llvm import jit
from ferrule.llvm.target import portable_target
from ferrule.runtime import scheduler
from ferrule.runtime.scheduler import Pool, Table, WorkerSlot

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
    _call(COMPILER, "-O1", "-pthread", Path(__file__).with_name("harness.c"), "-o", folder / "harness", "-ldl")
    return folder, Path(_call(COMPILER, "-print-file-name=libc.so.6")).resolve().parents[1]


# Each function's number, by its target and text. The numbers stand in for addresses until the harness has them.
_numbers = {}


def _load(text, target):
    if (target, text) not in _numbers:
        number = len(_numbers) + 2
        _write_object(text, target, number, str(number))
        _numbers[target, text] = number
    return str(_numbers[target, text])


def _write_object(text, target, number, name):
    path = _workshop()[0] / f"{name}.o"
    path.write_bytes(jit.object_code(text.replace("@main(", f"@f{number}("), target))
    return path


@cache
def _pool_objects(target):
    texts = scheduler.runner(target), scheduler.worker(target)
    return tuple(_write_object(text, target, n, f"{target.processor}-{n}") for n, text in enumerate(texts))


@cache
def _library(target, keys):
    folder = _workshop()[0]
    path = folder / f"{_library.cache_info().currsize}.so"
    objects = [*_pool_objects(target), *(folder / f"{key}.o" for key in keys)]
    # Without libgcc, so that a call to one of its helpers is an error, as it would be in a process that lacks them.
    _call(COMPILER, "-shared", "-nostdlib", "-Wl,--no-undefined", *objects, "-o", path, "-lm", "-lc")
    return path


class _Image:
    def __init__(self):
        self.bytes = bytearray(PAGE)

    def add(self, array):
        """Its address in the image, which is aligned as it is here."""
        self.bytes += bytes((array.ctypes.data - len(self.bytes)) % 128)
        self.bytes += array.tobytes()
        return BASE + len(self.bytes) - array.nbytes

    def words(self, *words):
        return self.add(np.array(words, np.int64))

    def set(self, address, *words):
        self.bytes[address - BASE : address - BASE + 8 * len(words)] = np.array(words, np.int64).tobytes()


def _run(call, table_address, arena, arrays):
    """What the native runner does."""
    table, target, image = call.executable.table, call.executable.machine.target, _Image()
    assert table_address == call.address, "steps cannot be timed under the emulator"
    words = call.words.copy()
    moved = [image.add(constant) - constant.ctypes.data for constant in table.constants]
    for position, number in table.constant_uses:
        words[position] += moved[number]
    inputs, outputs = arrays[: len(arrays) - len(call.results)], arrays[len(arrays) - len(call.results) :]
    blocks = [np.ctypeslib.as_array((ctypes.c_uint8 * call.size).from_address(arena))]
    blocks += [output if output.base is None else output.base for output in outputs]
    places = [image.add(block) for block in blocks]
    addresses = [image.add(array) for array in inputs]
    addresses += [p + a.ctypes.data - b.ctypes.data for p, a, b in zip(places[1:], outputs, blocks[1:], strict=True)]
    # The runner reads addresses out of a tuple of arrays, as Python lays those out.
    objects = [image.words(*[0] * (object.__basicsize__ // 8), address) for address in addresses]
    holder = image.words(*[0] * (tuple.__basicsize__ // 8), *objects)

    words[Table.POOL] = pool = image.words(*[0] * (Pool.SEATS + WorkerSlot.SIZE * call.threads))
    seats = [pool + 8 * (Pool.SEATS + WorkerSlot.SIZE * thread) for thread in range(1, call.threads)]
    for seat in seats:
        image.set(seat + 8 * WorkerSlot.POOL, pool)
    start = image.add(words)
    functions = image.words(len(table.functions), *(start + 8 * position for position, _ in table.functions))
    workers = image.words(2 * len(seats), *(word for seat in seats for word in (seat, seat + 8 * WorkerSlot.LOCK)))
    system = (pool + 8 * word for word in (Pool.ACQUIRE, Pool.RELEASE, Pool.YIELD))
    image.set(BASE, BASE, start, places[0], holder, -1, functions, workers, *system)

    folder, root = _workshop()
    (path := folder / "image").write_bytes(image.bytes)
    library = _library(target, frozenset(key for _, key in table.functions))
    _call(EMULATOR, "-L", root, "-cpu", PROCESSORS[target.processor][1], folder / "harness", path, library)
    after = np.fromfile(path, np.uint8)
    for block, place in zip(blocks, places, strict=True):
        block.reshape(-1).view(np.uint8)[:] = after[place - BASE : place - BASE + block.nbytes]
    return int(after[32:40].view(np.int64)[0])


def emulate(processor, monkeypatch):
    """From now on the CPU device is this Arm processor."""
    if not (shutil.which(COMPILER) and shutil.which(EMULATOR)):
        pytest.skip(f"running Arm code needs {EMULATOR} and {COMPILER} (Debian: qemu-user gcc-aarch64-linux-gnu)")
    bind = executable.BoundCall.__init__

    def bind_to_emulator(call, *arguments):
        bind(call, *arguments)
        call.runner = lambda *given: _run(call, *given)

    no_pool = SimpleNamespace(address=0, threads=1 << 30, prepare=lambda _: None)
    monkeypatch.setattr("ferrule.backends.cpu.device.current_target", lambda: arm_target(processor))
    monkeypatch.setattr(jit, "load", _load)
    monkeypatch.setattr(jit, "address", int)
    monkeypatch.setattr(executable, "native_runner", lambda _: None)
    monkeypatch.setattr(executable, "shared_pool", lambda: no_pool)
    monkeypatch.setattr(executable.BoundCall, "__init__", bind_to_emulator)
