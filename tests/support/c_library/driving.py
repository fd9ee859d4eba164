"""Linking a built library with driver.c, and making calls on it."""

import io
import platform
import shutil
import struct
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import ferrule
from ferrule.c_library.layout import ELEMENT_TYPES, Result
from ferrule.runtime.values import dtype_named

DTYPES = {number: dtype_named(name) for name, number in ELEMENT_TYPES.items()}
WARNINGS = ["-Wall", "-Wextra", "-Wpedantic", "-Wconversion", "-Werror"]
# Each has the model that qemu runs it on, which traps any instruction that such a processor lacks.
ARM = {"aarch64": "cortex-a53", "aarch64-dotprod": "neoverse-n1", "aarch64-i8mm": "max,sve=off,pauth=off"}


def command(*words, status=0, **settings):
    if not shutil.which(words[0]):
        pytest.skip(f"{words[0]} is not installed")
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, timeout=1800, **settings)
    assert done.returncode == status, f"{words[0]} ended with {done.returncode}: {done.stdout}{done.stderr}"
    return done.stdout + done.stderr


class Answer(NamedTuple):
    status: Result
    allocations: int
    message: str
    tensors: dict


class Forged(NamedTuple):
    """A tensor whose shape need not fit its bytes."""

    dtype: np.dtype
    shape: tuple
    content: bytes = b""

    def tobytes(self):
        return self.content


def _words(*numbers):
    return struct.pack(f"<{len(numbers)}q", *numbers)


def _tensor(array):
    content = array.tobytes()
    return _words(ELEMENT_TYPES[np.dtype(array.dtype).name], len(array.shape), *array.shape, len(content)) + content


def run(*arrays):
    return _words(0) + b"".join(map(_tensor, arrays))


def reset():
    return _words(1)


def get_state(index):
    return _words(2, index)


def set_state(index, array):
    return _words(3, index) + _tensor(array)


def run_on_output():
    return _words(4)


def _answers(content):
    file = io.BytesIO(content)

    def word():
        return struct.unpack("<q", file.read(8))[0]

    def tensor():
        name, dtype, shape = file.read(word()).decode(), DTYPES[word()], [word() for _ in range(word())]
        return name, np.frombuffer(file.read(word()), dtype).reshape(shape)

    while file.tell() < len(content):
        yield Answer(Result(word()), word(), file.read(word()).decode(), dict(tensor() for _ in range(word())))


class Driver:
    """A graph as a program. Arm code runs under qemu, and the host's under AddressSanitizer."""

    def __init__(self, graph, folder, target="host", compiler="gcc", **options):
        if platform.system() != "Linux" or platform.machine() != "x86_64":
            pytest.skip("the programs are linked on Linux for x86-64")
        self.folder, self.program = Path(folder), Path(folder, "driver")
        self.library = ferrule.build(graph, folder, name="net", target=target, **options)
        self.emulator = ["qemu-aarch64", "-cpu", ARM[target]] if target in ARM else []
        language = ["-x", "c++", "-std=c++11"] if compiler == "g++" else ["-std=c99"]
        checks = ["-static"] if target in ARM else ["-fsanitize=address"] * (target == "host")
        command(
            f"aarch64-linux-gnu-{compiler}" if target in ARM else compiler,
            *(*WARNINGS, *checks, f"-I{folder}", *language, Path(__file__).with_name("driver.c"), "-x", "none"),
            *(self.library.object, "-Wl,--wrap=posix_memalign,--fatal-warnings", "-lm", "-pthread", "-o", self.program),
        )

    def answers(self, *calls, threads=3, weights=None, emulator=None):
        """That of `create`, and then of each call."""
        (self.folder / "calls").write_bytes(b"".join(calls))
        files = self.folder / "calls", self.folder / "answers"
        command(*(emulator or self.emulator), self.program, weights or self.library.weights, threads, *files)
        return list(_answers(files[1].read_bytes()))

    def __call__(self, *calls, **settings):
        created, *answers = self.answers(*calls, **settings)
        assert created.status == Result.OK, created.message
        assert len(answers) == len(calls)
        return answers
