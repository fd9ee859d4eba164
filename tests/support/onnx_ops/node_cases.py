"""ONNX's own node tests, run through the backend interface.

python tests/support/onnx_ops/node_cases.py [--device reference] [--cases FILE] [--host] [--trace] [REGEX ...]
"""

import argparse
import pickle
import re
import sys
import traceback
import warnings
from collections import Counter
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from ferrule import onnx_backend
from ferrule.errors import FerruleError
from ferrule.files import atomic_write


@dataclass
class Outcome:
    """`verdict` is "right", "wrong", "refused" (with an error of ferrule's) or "crashed" (with any other)."""

    verdict: str
    detail: str = ""
    host_ops: list[str] = field(default_factory=list)


@cache
def load_cases(store: Path | None = None) -> dict:
    """The cases by name. Generating them is slow, so they can be kept in the file `store`."""
    if store and store.exists():
        return pickle.loads(store.read_bytes())
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = {case.name: case for case in load_model_tests(kind="node")}
    if store:
        with atomic_write(store) as file:
            pickle.dump(cases, file)
    return cases


def plain(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value if value is None or isinstance(value, dict) else np.asarray(value)


def assert_same(got, want, rtol, atol):
    """As strict as ONNX's runner, and stricter about containers and integers."""
    if isinstance(want, dict):
        assert isinstance(got, dict) and got.keys() == want.keys(), f"{got!r} instead of {want!r}"
        np.testing.assert_allclose([got[key] for key in want], list(want.values()), rtol, atol)
    elif isinstance(want, list):
        assert isinstance(got, list) and len(got) == len(want), f"{got!r} instead of {len(want)} items"
        for pair in zip(got, want, strict=True):
            assert_same(*pair, rtol, atol)
    elif want is None:
        assert got is None, f"{got!r} instead of None"
    else:
        want = want.astype(object) if want.dtype.kind == "U" else want
        assert isinstance(got, np.ndarray), f"{type(got).__name__} instead of an array"
        assert (got.dtype, got.shape) == (want.dtype, want.shape), (
            f"{got.dtype}{list(got.shape)} instead of {want.dtype}{list(want.shape)}"
        )
        if want.dtype.kind in "Obiu":
            np.testing.assert_array_equal(got, want)
            return
        if want.dtype.name == "bfloat16":
            rtol = max(rtol, 2**-6)
        if want.dtype.kind == "V":
            got, want = got.astype(np.float32), want.astype(np.float32)
        np.testing.assert_allclose(got, want, rtol, atol)


def run_case(case, device="cpu") -> Outcome:
    try:
        prepared = onnx_backend.prepare(case.model, device.upper())
        results = [(list(prepared.run(plain(inputs))), plain(wanted)) for inputs, wanted in case.data_sets]
    except FerruleError as error:
        return Outcome("refused", f"{type(error).__name__}: {error}\n\n{traceback.format_exc()}")
    except Exception as error:
        return Outcome("crashed", f"{type(error).__name__}: {error}\n\n{traceback.format_exc()}")
    try:
        for got, wanted in results:
            assert_same(got, wanted, case.rtol, case.atol)
    except AssertionError as error:
        return Outcome("wrong", " ".join(str(error).split()))
    return Outcome("right", "", prepared.program.host_ops)


def main() -> int:
    parser = argparse.ArgumentParser(description="Run those of ONNX's node tests whose names match.")
    parser.add_argument("patterns", nargs="*", default=[""], metavar="REGEX")
    parser.add_argument("--device", default="cpu", choices=["cpu", "reference"])
    parser.add_argument("--cases", type=Path, help="a file in which to keep the generated cases")
    parser.add_argument("--host", action="store_true", help="also list the cases that pass with host ops")
    parser.add_argument("--trace", action="store_true", help="print whole messages and tracebacks")
    arguments = parser.parse_args()
    tally = Counter()
    for name, case in load_cases(arguments.cases).items():
        if not any(re.search(pattern, name) for pattern in arguments.patterns):
            continue
        outcome = run_case(case, arguments.device)
        tally[outcome.verdict] += 1
        tally["with host ops"] += bool(outcome.host_ops)
        if outcome.verdict != "right":
            brief = " ".join(outcome.detail.split("\n\n")[0].split())[:260]
            print(f"{name} {outcome.verdict}: {outcome.detail if arguments.trace else brief}", flush=True)
        elif outcome.host_ops and arguments.host:
            print(f"{name} on the host: {outcome.host_ops[0]}", flush=True)
    print(dict(tally))
    return int(bool(tally.keys() - {"right", "with host ops"}) or not tally)


if __name__ == "__main__":
    sys.exit(main())
