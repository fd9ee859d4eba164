"""The self-test's check of one case, on a real driver."""

from functools import partial
from types import SimpleNamespace

import numpy as np
from onnx import parser
from support.opencl import NEEDS_OPENCL

from ferrule.tooling.selftest import cases

pytestmark = NEEDS_OPENCL


def test_onnx_cases_are_judged_by_the_reference(monkeypatch):
    def node_test(name, body):
        text = f'<ir_version: 10, opset_import: ["": 21]> g (float[9] x) => (float[9] y) {{ {body} }}'
        return SimpleNamespace(name=name, model=parser.parse_model(text), data_sets=[([np.ones(9, "f")], [])])

    bodies = {
        "test_neg": "y = Neg(x)",
        "test_neg_expanded": "y = Neg(x)",
        "test_random": "y = RandomUniformLike(x)",
        "test_seeded": "y = RandomUniformLike<seed = 1.0>(x)",
        "test_text": "s = Cast<to = 8>(x) y = Cast<to = 1>(s)",
        "test_unknown": "y = NoSuchOp(x)",
    }
    tests = [node_test(*each) for each in bodies.items()]
    monkeypatch.setattr("onnx.backend.test.loader.load_model_tests", lambda kind: tests)
    outcomes = map(partial(cases.check, device="opencl"), cases.onnx_cases())
    assert [(each.name, each.verdict, each.uses_host) for each in outcomes] == [
        ("onnx neg", "passed", False),
        ("onnx random", "skipped", False),
        ("onnx seeded", "passed", False),
        ("onnx text", "passed", True),
        ("onnx unknown", "skipped", False),
    ]
