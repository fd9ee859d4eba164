"""The processors that a library can be built for."""

from __future__ import annotations

import sys
from dataclasses import replace

from ferrule.backends.cpu import Cpu
from ferrule.backends.cpu.device import USUAL_CACHE_BYTES
from ferrule.errors import UnsupportedError
from ferrule.llvm.target import Target, host_target, portable_target

# A family, and the features that are added to its least processor. Android keeps x18 for itself.
_PORTABLE = {
    "x86-64-avx2": ("avx2", ""),
    "x86-64-avx512": ("avx512", ""),
    "x86-64-avx512-vnni": ("avx512", ",+avx512vnni"),
    "aarch64": ("neon", ",+reserve-x18"),
    "aarch64-dotprod": ("neon", ",+reserve-x18,+lse,+dotprod"),
    "aarch64-i8mm": ("neon", ",+reserve-x18,+lse,+dotprod,+i8mm,+bf16"),
}
TARGETS = ("host", *_PORTABLE)


def device_for(name: str, half: bool) -> Cpu:
    """A device that compiles for a target. What it makes may not run here."""
    if name not in TARGETS:
        raise UnsupportedError(f"there is no target {name!r}; choose from {', '.join(TARGETS)}")
    device = Cpu(1, half)
    if name == "host":
        device.target = host_target()
        if sys.platform != "linux" or not (device.target.is_x86 or device.target.is_arm):
            raise UnsupportedError(f"libraries are for Linux on x86-64 or AArch64; name one of {', '.join(_PORTABLE)}")
    else:
        family, added = _PORTABLE[name]
        least = portable_target(family)
        device.target = replace(least, features=least.features + added)
        device.cache_bytes, device.tuning.chosen = USUAL_CACHE_BYTES, {}
    device.is_guarded = False
    return device


def baseline(target: Target) -> Target:
    """What every processor of the architecture runs. Code that has yet to check the processor is compiled for it."""
    processor, features = ("x86-64", "") if target.is_x86 else ("generic", "+reserve-x18")
    return Target("generic", target.triple, processor, features, 16, 16)
