"""What kernels need to know about a processor."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass, replace
from functools import cache

from ferrule.errors import UnsupportedError
from ferrule.llvm import arm_features
from ferrule.threads import uninterrupted


@dataclass(frozen=True)
class Target:
    name: str
    triple: str
    processor: str
    features: str
    vector_bytes: int
    registers: int
    # Whether the lanes, tiles and dot products are another processor's, spelt in this one's instructions.
    emulated: bool = False

    def has(self, feature: str) -> bool:
        return f",+{feature}," in f",{self.features},"

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith("aarch64")

    @property
    def converts_halves(self) -> bool:
        """Whether float16 converts in hardware. Elsewhere LLVM would call helpers that the process may not have."""
        return self.has("f16c") or self.is_arm

    @property
    def multiplies_by_lane(self) -> bool:
        """Whether a multiply-add can take one factor from any lane of a register, as NEON's do."""
        return (self.vector_bytes, self.registers) == (16, 32)

    def lanes(self, itemsize: int = 4) -> int:
        """Elements in a vector. Narrow types count as 32 bits, since that is what they are mostly widened to."""
        return self.vector_bytes // max(itemsize, 4)


_AVX2 = "+avx,+avx2,+fma,+f16c,+bmi,+bmi2"
_AVX512 = f"{_AVX2},+avx512f,+avx512bw,+avx512dq,+avx512vl"


def portable_target(name: str, system: str = "unknown-linux-gnu") -> Target:
    """The least processor of a family. Code for it can be generated anywhere."""
    return {
        "avx512": Target(name, f"x86_64-{system}", "x86-64-v4", _AVX512, 64, 32),
        "avx2": Target(name, f"x86_64-{system}", "x86-64-v3", _AVX2, 32, 16),
        "neon": Target(name, f"aarch64-{system}", "generic", "+neon", 16, 32),
    }[name]


@cache
def host_target() -> Target:
    import llvmlite.binding as llvm  # Here, since loading LLVM takes longer than a start from the cache.

    try:
        features: str = uninterrupted(llvm.get_host_cpu_features).flatten()
    except RuntimeError:  # LLVM cannot ask on every system; the processor's name then implies the features.
        features = ""
    # The linker reads only ELF. Apple's calling convention is Linux's for these functions, and Windows has its own.
    system = "pc-windows-elf" if sys.platform == "win32" else "unknown-linux-gnu"
    triple: str = uninterrupted(llvm.get_process_triple)
    family = triple.partition("-")[0].replace("arm64", "aarch64")
    host = Target("generic", f"{family}-{system}", uninterrupted(llvm.get_host_cpu_name), features, 16, 16)
    if host.is_arm:
        host = replace(host, features=arm_features.host_features())
    name = next((name for name in ("avx512", "avx2", "neon") if _can_run(host, name)), None)
    return host if name is None else _shaped(host, name, name)


def _can_run(host: Target, family: str) -> bool:
    if family == "neon":
        return host.is_arm
    return host.is_x86 and all(host.has(feature[1:]) for feature in portable_target(family).features.split(","))


def _shaped(host: Target, family: str, name: str) -> Target:
    model = portable_target(family)
    return replace(host, name=name, vector_bytes=model.vector_bytes, registers=model.registers, emulated=name != family)


def current_target(name: str | None = None) -> Target:
    """This processor, or what `FERRULE_TARGET` asks for. `name` stands in for that variable."""
    host, name = host_target(), os.environ.get("FERRULE_TARGET", "") if name is None else name
    if name in ("", host.name) and name != "generic":
        return host
    if name == "generic":
        return Target(name, host.triple, "x86-64" if host.is_x86 else "generic", "", 16, 16)
    family = "avx512" if name == "amx-shaped" else name.removesuffix("-shaped")
    if family not in ("avx512", "avx2", "neon"):
        raise UnsupportedError(f"FERRULE_TARGET={name!r} is unknown; choose avx512, avx2, neon or generic, or unset it")
    if family != name:  # That family's lanes and tiles on this processor's instructions, to test them anywhere.
        return _shaped(host, family, name)
    if not _can_run(host, name):
        raise UnsupportedError(f"FERRULE_TARGET={name} cannot run on this processor ({host.processor}); unset it")
    return replace(portable_target(name), triple=host.triple)
