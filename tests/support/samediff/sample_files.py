"""The files that ND4J wrote, and their expected results, where the checkout has them beside it."""

import json

import numpy as np
import pytest
from support.paths import SHARED

FOLDER = SHARED / "samediff"
EXPECTED = json.loads((FOLDER / "expected.json").read_text()) if FOLDER.is_dir() else {}
CASES = [(name, case) for name, about in EXPECTED.items() for case in about["cases"] if case["reproduced"]]
needs_samples = pytest.mark.skipif(not EXPECTED, reason="../shared/samediff, with the files that ND4J wrote, is absent")


def tensor(record):
    if "npy" in record:
        return np.load(FOLDER / record["npy"])
    return np.array(record["data"], record["dtype"]).reshape(record["shape"])
