"""What `create` accepts, and what a library asks of the program around it."""

import math
import os
from pathlib import Path

import numpy as np
import pytest
from support.c_library.driving import WARNINGS, Driver, command, run
from support.models import floats

import ferrule
from ferrule import ops
from ferrule.c_library.layout import Result
from ferrule.runtime import cgroups
from ferrule.runtime.abi import MAX_THREADS
from ferrule.runtime.system import usable_cores


def scaling(factors):
    x = ferrule.parameter("x", np.float32, [len(factors)])
    return ferrule.Graph([x], {"y": x * ops.constant(factors)})


def test_other_weights_are_refused(tmp_path):
    driver = Driver(scaling(floats(100)), tmp_path / "own")
    other = ferrule.build(scaling(floats(100, seed=1)), tmp_path / "other", name="net").weights.read_bytes()
    own, path = driver.library.weights.read_bytes(), tmp_path / "given"
    assert len(other) == len(own)

    def message_for(path):
        (answer,) = driver.answers(weights=path)
        assert answer.status == Result.BAD_WEIGHTS and str(path) in answer.message
        return answer.message

    assert "No such file" in message_for(path)
    assert "Is a directory" in message_for(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    assert "cannot be read" in message_for(tmp_path / "pipe")
    for content, message in [
        (other, "another build"),
        (b"", "does not hold weights"),
        (bytes(len(own)), "does not hold weights"),
        (own[:-1], f"has {len(own) - 1} bytes"),
        (own + b"\n", f"has {len(own) + 1} bytes"),
        (own[:99] + bytes([own[99] ^ 1]) + own[100:], "damaged"),
        (own[:64] + own[72:80] + own[64:72] + own[80:], "damaged"),
    ]:
        path.write_bytes(content)
        assert message in message_for(path)
    assert driver.answers(threads=-1)[0].status == Result.BAD_ARGUMENT


def test_large_weights_are_read_by_several_threads(tmp_path):
    rows, table = np.array([0, 4567, 8999]), np.random.default_rng(0).random((9000, 1001), np.float32)
    x = ferrule.parameter("x", np.int64, [3])
    driver = Driver(ferrule.Graph([x], {"y": ops.take(ops.constant(table), x, 0)}), tmp_path)
    for threads in (0, 1, 1000):
        np.testing.assert_array_equal(driver(run(rows), threads=threads)[0].tensors["y"], table[rows])


@pytest.mark.parametrize(
    ("target", "emulator", "lacking"),
    [
        ("x86-64-avx2", ["qemu-x86_64", "-cpu", "Haswell"], None),
        ("x86-64-avx2", ["qemu-x86_64", "-cpu", "Haswell,-xsave"], "avx"),
        ("x86-64-avx2", ["qemu-x86_64", "-cpu", "Nehalem"], "fma"),
        ("x86-64-avx512-vnni", ["qemu-x86_64", "-cpu", "Haswell"], "avx512f"),
        ("aarch64-dotprod", ["qemu-aarch64", "-cpu", "cortex-a53"], "lse"),
        ("aarch64-i8mm", ["qemu-aarch64", "-cpu", "neoverse-n1"], "i8mm"),
    ],
)
def test_the_processor_is_checked(target, emulator, lacking, tmp_path):
    x = floats(100)
    created, *ran = Driver(scaling(x), tmp_path, target).answers(run(x), emulator=emulator)
    if lacking is None:
        np.testing.assert_array_equal(ran[0].tensors["y"], x * x)
    else:
        assert created.status == Result.BAD_PROCESSOR and f"lacks {lacking}," in created.message


def test_two_libraries_in_one_program(tmp_path):
    x = ferrule.parameter("x", np.float32, ["n"])
    objects = [
        ferrule.build(ferrule.Graph([x], {"y": y}), tmp_path, name=name).object
        for name, y in (("first", ops.exp(x)), ("second", ops.log(x) * 3))
    ]
    source = Path(__file__).with_name("two_models.cpp")
    flags = *WARNINGS, "-std=c++11", "-fsanitize=address", f"-I{tmp_path}"
    command("g++", *flags, source, *objects, "-lm", "-pthread", "-o", tmp_path / "program")
    asked, default, ending = command(str(tmp_path / "program"), cwd=tmp_path).split()
    assert (asked, ending) == ("4", "done")
    if cgroups.cpu_quota() == math.inf:
        assert int(default) == min(usable_cores(), MAX_THREADS)


def test_the_object_has_no_writable_data_and_needs_only_the_c_library(tmp_path):
    x = ferrule.parameter("x", np.float64, ["n"])
    library = ferrule.build(ferrule.Graph([x], {"y": ops.sin(x)}), tmp_path, name="net")
    assert command("size", library.object).splitlines()[1].split()[1:3] == ["0", "0"]
    symbols = [line.split()[-2:] for line in command("nm", "--extern-only", library.object).splitlines()]
    functions = "create create_from_memory destroy get_state input output reset run set_state"
    assert [name for kind, name in symbols if kind != "U"] == [f"net_{name}" for name in functions.split()]
    # The driver counts calls of this one.
    assert [name for _, name in symbols if "alloc" in name or "align" in name or "mmap" in name] == ["posix_memalign"]
    flags = "-shared", "-nodefaultlibs", "-Wl,-z,defs,-z,text,--fatal-warnings"
    command("gcc", *flags, library.object, "-lm", "-lpthread", "-lc", "-o", tmp_path / "net.so")
