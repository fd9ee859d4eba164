"""Code for processors that this machine may not be: it compiles, uses the instructions meant, and imports little."""

import re
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from support.arm.emulator import arm_target
from support.kernels import functions_for
from support.models import floats

import ferrule
from ferrule import ops
from ferrule.llvm import jit
from ferrule.llvm.target import portable_target

AVX2, AVX512 = portable_target("avx2"), portable_target("avx512")
RICH = ",+avx512vnni,+avx512bf16,+amx-tile,+amx-int8,+amx-bf16"
TARGETS = {
    "avx2": (AVX2, "vpmaddwd vfmadd231ps vcvtph2ps"),
    "avx-vnni": (replace(AVX2, features=AVX2.features + ",+avxvnni"), "vpdpbusd"),
    "avx512": (AVX512, "vpmaddwd zmm31"),
    "amx": (replace(AVX512, features=AVX512.features + RICH), "ldtilecfg tdpbusd tdpbf16ps vpdpbusd vdpbf16ps"),
    "neon": (arm_target("cortex-a53"), "fmla .s[3] smlal .h[3] fcvtn"),
    "dotprod": (arm_target("neoverse-n1"), "sdot .4b[3]"),
    "i8mm": (arm_target("neoverse-v1"), "smmla bfmmla bfcvtn"),
    "x86-64": (replace(AVX2, processor="x86-64", features="", vector_bytes=16), "mulps pmaddwd"),
}
# LLVM calls these where a processor has no instruction. Every C library has them.
C_LIBRARY = {"memcpy", "memset", "memmove", "floorf", "ceilf", "rintf"}


def sample_graph():
    x, image = ferrule.parameter("x", np.float32, (40, 64)), ferrule.parameter("image", np.float32, (1, 16, 12, 12))
    as_bytes = [ops.quantize(rows, ops.constant(0.1), ops.constant(3, np.uint8)) for rows in (x, x[:2])]
    integers = np.arange(64 * 48, dtype=np.int32).reshape(64, 48) % 99
    results = [
        *(ops.gelu(rows @ floats(64, 48)) for rows in (x, x[:2])),
        *(ops.cast(rows, np.int32) @ integers for rows in as_bytes),
        ops.attention(x, x, ops.normalize(x), 0.1),
        *(
            ops.cast(ops.cast(ops.cast(x, np.float64), short) * 3, np.int64)
            for short in (np.float16, ml_dtypes.bfloat16)
        ),
        ops.pool("maximum", ops.conv(image, ops.constant(floats(16, 16, 3, 3))), 2),
        ops.floor(ops.exp(x)) + ops.round(ops.log(x)) + ops.tanh(x),
    ]
    return ferrule.Graph([x, image], {str(number): value for number, value in enumerate(results)})


@pytest.mark.parametrize("name", TARGETS)
def test_instructions_and_imports(name):
    target, instructions = TARGETS[name]
    texts = functions_for(sample_graph(), target, half=True, has_amx=name == "amx")
    assembly = "\n".join(jit.assembly(text, target) for text in texts)
    assert [word for word in instructions.split() if word not in assembly] == []
    assert set(re.findall(r"\t(?:callq|bl)\t([A-Za-z_]\w*)", assembly)) <= C_LIBRARY
