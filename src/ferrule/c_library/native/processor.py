"""The check that a processor has the instructions that a library uses."""

from __future__ import annotations

from ferrule.c_library.layout import Result
from ferrule.c_library.native.handle import fail
from ferrule.ir.types import INT64, UINT32
from ferrule.llvm import arm_features
from ferrule.llvm.builder import Value
from ferrule.llvm.module import Function, Module
from ferrule.llvm.target import Target
from ferrule.runtime.image import Image

_EAX, _EBX, _ECX, _EDX = range(4)
_EXTENDED = 0x8000_0000
# By the leaf, subleaf and register of CPUID: the bit of each feature that LLVM may use unasked, or kernels ask for.
_CPUID = {
    (1, 0, _ECX): {"sse3": 0, "pclmul": 1, "ssse3": 9, "fma": 12, "cx16": 13, "sse4.1": 19, "sse4.2": 20}
    | {"movbe": 22, "popcnt": 23, "avx": 28, "f16c": 29},
    (7, 0, _EBX): {"bmi": 3, "avx2": 5, "bmi2": 8, "avx512f": 16, "avx512dq": 17, "adx": 19, "avx512ifma": 21}
    | {"avx512cd": 28, "avx512bw": 30, "avx512vl": 31},
    (7, 0, _ECX): {"avx512vbmi": 1, "avx512vbmi2": 6, "gfni": 8, "vpclmulqdq": 10, "avx512vnni": 11}
    | {"avx512bitalg": 12, "avx512vpopcntdq": 14},
    (7, 0, _EDX): {"amx-bf16": 22, "avx512fp16": 23, "amx-tile": 24, "amx-int8": 25},
    (7, 1, _EAX): {"avxvnni": 4, "avx512bf16": 5, "avxifma": 23},
    (7, 1, _EDX): {"avxvnniint8": 4, "avxneconvert": 5, "avxvnniint16": 10, "avx10.1": 19, "egpr": 21},
    (_EXTENDED + 1, 0, _ECX): {"sahf": 0, "lzcnt": 5, "sse4a": 6, "prfchw": 8, "xop": 11, "fma4": 16, "tbm": 21},
}
_OSXSAVE = 27
# The bits of XCR0 which say that the system saves a feature's registers.
_SAVED = {"avx": 0x6, "avx512f": 0xE0, "egpr": 1 << 19}
# What the levels of the x86-64 psABI have beyond the features that targets list.
_V3 = ("sse3", "ssse3", "sse4.1", "sse4.2", "cx16", "popcnt", "sahf", "movbe", "lzcnt")
_IMPLIED = {"x86-64-v3": _V3, "x86-64-v4": (*_V3, "avx512cd")}

# LLVM has no intrinsic for CPUID. This is `cpuid(leaf, subleaf, four registers out)`.
_ASK = bytes.fromhex(
    "53 4989d0"  # push rbx; mov r8, rdx
    "89f8 89f1 0fa2"  # mov eax, edi; mov ecx, esi; cpuid
    "418900 41895804 41894808 4189500c"  # mov [r8], eax; and ebx, ecx and edx after it
    "5b c3"  # pop rbx; ret
)
_READ_XCR0 = bytes.fromhex("31c9 0f01d0 c3")  # xor ecx, ecx; xgetbv; ret
_LACKS = "this processor or its system lacks %s, which the library was built for; build it for another target"


def needed_features(target: Target, has_amx: bool) -> list[str]:
    if target.is_arm:
        return list(filter(target.has, arm_features.FEATURES))
    known = [name for bits in _CPUID.values() for name in bits if has_amx or not name.startswith("amx")]
    return [name for name in known if target.has(name) or name in _IMPLIED.get(target.processor, ())]


def emit_check_processor(module: Module, features: list[str]) -> None:
    """`check_processor(error)`."""
    with module.function("check_processor", 1) as f:
        (_check_x86 if module.target.is_x86 else _check_arm)(f, features)


def _require(f: Function, word: Value, bits: int, feature: str) -> None:
    fail(f, (word & bits).differs(bits), f.arguments[0], Result.BAD_PROCESSOR, _LACKS, feature)


def _check_arm(f: Function, features: list[str]) -> None:
    for name in features:
        entry, bit, _ = arm_features.FEATURES[name]
        _require(f, f.libc("getauxval", entry), 1 << bit, name)


def _check_x86(f: Function, features: list[str]) -> None:
    f.module.image("cpuid", Image(_ASK + _READ_XCR0, (), ()))
    code, registers = f.symbol("cpuid").address(), f.local(2).of(UINT32)

    def ask(leaf: int, subleaf: int, register: int) -> Value:
        f.call_address(code, leaf, subleaf, registers)
        return registers[register].to(INT64)

    # A leaf past the last answers as another one.
    last = {first: ask(first, 0, _EAX) for first in (0, _EXTENDED)}
    for (leaf, subleaf, register), bits in _CPUID.items():
        if needed := [name for name in bits if name in features]:
            word = f.select(last[leaf & _EXTENDED] >= leaf, ask(leaf, subleaf, register), 0)
            for name in needed:
                _require(f, word, 1 << bits[name], name)
    if needed := [name for name in _SAVED if name in features]:
        _require(f, ask(1, 0, _ECX), 1 << _OSXSAVE, needed[0])
        saved = f.call_address(code + len(_ASK))
        for name in needed:
            _require(f, saved, _SAVED[name], name)
    if "amx-tile" in features:  # As in `runtime.system.may_use_matrix_registers`.
        is_refused = f.libc("syscall", 158, 0x1023, 18, fixed=1).differs(0)
        fail(f, is_refused, f.arguments[0], Result.BAD_PROCESSOR, _LACKS, "amx-tile")
