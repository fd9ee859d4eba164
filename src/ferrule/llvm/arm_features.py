"""The optional instructions of an Arm processor. Only the system knows them, and LLVM asks it about too few."""

from __future__ import annotations

import ctypes
import sys

# By LLVM's name: Linux's entry of the auxiliary vector (AT_HWCAP or AT_HWCAP2) and its bit, and the name on macOS.
FEATURES = {
    "lse": (16, 8, "FEAT_LSE"),
    "dotprod": (16, 20, "FEAT_DotProd"),
    "i8mm": (26, 13, "FEAT_I8MM"),
    "bf16": (26, 14, "FEAT_BF16"),
}


def _is_present(entry: int, bit: int, name: str) -> bool:
    if sys.platform in ("linux", "android"):
        return bool(
            ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))(entry) >> bit & 1
        )
    if sys.platform == "darwin":
        answer, size = ctypes.c_int(0), ctypes.c_size_t(4)
        key = f"hw.optional.arm.{name}".encode()
        ctypes.CDLL(None).sysctlbyname(key, ctypes.byref(answer), ctypes.byref(size), None, ctypes.c_size_t(0))
        return bool(answer.value)
    return False


def host_features() -> str:
    """No kernel needs SVE, which a processor's name may imply where the system forbids it. Apple keeps x18."""
    present = [name for name, where in FEATURES.items() if _is_present(*where)]
    return ",".join(["+neon", *(f"+{name}" for name in present), "-sve", "-sme", "+reserve-x18"])
