"""Compiling for a chosen target with guard bytes, and judging the results."""

import numpy as np
import pytest
from support.arm.emulator import PROCESSORS, emulate

import ferrule
from ferrule.errors import UnsupportedError
from ferrule.ir.types import is_float
from ferrule.llvm.target import current_target

OTHER_TARGETS = ["avx2", "generic", "avx512-shaped", "neon-shaped"]
# Every other target runs anywhere, so an error there is a fault or a misspelling, and no reason to skip.
NEED_THEIR_PROCESSOR = {"avx512", "avx2", "neon"}
TOLERANCES = {
    "each": {"float64": 1e-13, "float32": 1e-6, "float16": 1e-3, "bfloat16": 8e-3},
    "sum": {"float64": 1e-12, "float32": 3e-5, "float16": 2e-3, "bfloat16": 1.6e-2},
}


def compile_for(graph, target, monkeypatch, **options):
    """`target` is "reference", "host", an emulated Arm processor or a value of FERRULE_TARGET."""
    if target == "reference":
        return ferrule.compile(graph, device="reference")
    monkeypatch.setenv("FERRULE_GUARD", "1")
    if target in PROCESSORS:
        emulate(target, monkeypatch)
    elif target != "host":
        monkeypatch.setenv("FERRULE_TARGET", target)
        try:
            current_target()
        except UnsupportedError as error:
            if target not in NEED_THEIR_PROCESSOR:
                raise
            pytest.skip(str(error))
    return ferrule.compile(graph, **options)


def difference(found, wanted, judged="sum", slack=1):
    """A description of how the arrays differ, or None if they agree."""
    if (found.dtype, found.shape) != (wanted.dtype, wanted.shape):
        return f"{found.dtype}{found.shape} in place of {wanted.dtype}{wanted.shape}"
    if is_float(found.dtype):
        tolerance = 0 if judged == "exact" else TOLERANCES[judged][found.dtype.name] * slack
        found, wanted = found.astype(np.float64), wanted.astype(np.float64)
        # Subnormal float32 results may be flushed to zero.
        floor = 2e-38 if judged == "each" else tolerance * np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        wrong = ~np.isclose(found, wanted, tolerance, floor, equal_nan=True)
    else:
        wrong = found != wanted
    if not wrong.any():
        return None
    at = tuple(np.argwhere(wrong)[0].tolist())
    return f"{wrong.sum()} of {wrong.size} differ; at {at}, {found[at]} in place of {wanted[at]}"
