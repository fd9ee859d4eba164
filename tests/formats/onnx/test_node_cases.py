"""All of ONNX's node tests, through the backend interface on the CPU."""

import onnxruntime
import pytest
from support.onnx_ops.listed_cases import CONTRADICTED, LISTED, RANDOM, ROUNDING
from support.onnx_ops.node_cases import assert_same, load_cases, plain, run_case

from ferrule import onnx_backend

# The cases are dealt into parts that can run side by side. What holds for every part holds for the whole.
PARTS = 8


@pytest.mark.parametrize("part", range(PARTS))
def test_node_cases(part):
    cases = load_cases()
    outcomes = {name: run_case(cases[name]) for name in sorted(cases)[part::PARTS]}
    passed = [outcome for outcome in outcomes.values() if outcome.verdict == "right"]
    failed = {name: outcome.detail for name, outcome in outcomes.items() if outcome.verdict != "right"}
    assert {name: detail for name, detail in failed.items() if name not in LISTED} == {}
    assert len(outcomes) > 2000 // PARTS
    assert len(passed) >= 0.97 * len(outcomes)
    assert sum(not outcome.host_ops for outcome in passed) >= 0.80 * len(outcomes)


def results_of(name):
    case = load_cases()[name]
    ((inputs, expected),) = case.data_sets
    return case, list(onnx_backend.run_model(case.model, plain(inputs))), plain(expected)


def test_listed_cases_get_the_right_answer():
    for name in RANDOM:
        _, got, expected = results_of(name)
        assert [(x.dtype, x.shape) for x in got] == [(x.dtype, x.shape) for x in expected], name
    for name, error in ROUNDING.items():
        case, got, expected = results_of(name)
        assert_same(got, expected, case.rtol, error)
    for name in CONTRADICTED:
        case, got, _ = results_of(name)
        feeds = {info.name: x for info, x in zip(case.model.graph.input, case.data_sets[0][0], strict=True)}
        assert_same(got, onnxruntime.InferenceSession(case.model.SerializeToString()).run(None, feeds), 1e-4, 1e-6)
