"""Our declarations against NVIDIA's `cuda.h`, as a C compiler reads it."""

import ctypes
import re
import subprocess

import pytest
from support.cuda.running import from_wheel

from ferrule.backends.gpu.cuda import bindings

STRUCTURES = {bindings.KernelNode: "CUDA_KERNEL_NODE_PARAMS_v2"}


@pytest.fixture
def compile_c(compiler):
    folder = from_wheel("nvidia-cuda-runtime-cu12", "include/cuda.h").parent

    def run(lines, mode="-fsyntax-only"):
        text = "\n".join(["#include <stddef.h>", "#include <cuda.h>", *lines])
        done = subprocess.run(
            [compiler, mode, "-I", folder, "-x", "c", "-"], input=text, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def holds(condition):
    return f'_Static_assert({condition}, "");'


def same_type(expression, ours):
    """A pointer must be one, to the same kind of thing unless ours is untyped. An integer must be as wide."""
    if ours in STRUCTURES:
        return [holds(f"__builtin_types_compatible_p(__typeof__({expression}), {STRUCTURES[ours]})")]
    target = ours._type_
    kind = "(void *)0" if isinstance(target, type) or target in "Pz" else "0"
    lines = [
        holds(f"sizeof({expression}) == {ctypes.sizeof(ours)}"),
        holds(f"(__builtin_classify_type({expression}) == __builtin_classify_type((void *)0)) == {int(kind != '0')}"),
    ]
    return lines + (same_type(f"*{expression}", target) if isinstance(target, type) else [])


def test_functions(compile_c):
    header, lines = compile_c([], "-E"), []
    for name, arguments in bindings.SIGNATURES.items():
        declared = re.search(rf"\bCUresult\s+{name}\s*\(([^)]*)\)", header)[1]
        types = [re.sub(r"\w+\s*$", "", each) for each in declared.split(",") if each != "void"]
        assert len(types) == len(arguments), name
        lines += [
            line for type, ours in zip(types, arguments, strict=True) for line in same_type(f"(*({type} *)0)", ours)
        ]
    compile_c([*lines, holds(f"sizeof(CUresult) == {ctypes.sizeof(ctypes.c_int)}")])


def test_structures_and_constants(compile_c):
    lines = [holds(f"(size_t){name} == {value}") for name, value in vars(bindings).items() if name.startswith("CU")]
    assert len(lines) > 10
    for structure, name in STRUCTURES.items():
        lines.append(holds(f"sizeof({name}) == {ctypes.sizeof(structure)}"))
        for field, type in structure._fields_:
            lines.append(holds(f"offsetof({name}, {field}) == {getattr(structure, field).offset}"))
            lines += same_type(f"(({name} *)0)->{field}", type)
    compile_c(lines)


@pytest.mark.parametrize("wrong", [ctypes.c_uint64, ctypes.POINTER(ctypes.c_int)])
def test_a_wrong_type_is_noticed(wrong, compile_c):
    with pytest.raises(AssertionError, match=r"(?i)static.assert"):
        compile_c(same_type("(*(CUdeviceptr **)0)", wrong))
