"""All of ONNX's node tests, through the backend interface on the CPU."""

import numpy as np
import onnxruntime
import pytest
from onnx_import.node_cases import assert_same, load_cases, plain, run_case

from ferrule import onnx_backend

# The cases are dealt into parts that can run side by side. What holds for every part holds for the whole.
PARTS = 8

# These expect the draws of one particular generator. The ops are tested by their distribution elsewhere.
RANDOM = [
    *(f"test_bernoulli{variant}{form}" for variant in ("", "_double", "_seed") for form in ("", "_expanded")),
    *(f"test_training_dropout{variant}" for variant in ("", "_default", "_mask", "_default_mask")),
]
# The expected values count cells that only ceil_mode adds. PyTorch and ONNX Runtime do not.
CONTRADICTED = ["test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"]
# These expect particular rounding errors, so each is held instead to the absolute error that its arithmetic allows.
ROUNDING = {
    # Where the exact result is 0, the expected one holds the noise of a float32 FFT. ONNX Runtime fails these too.
    "test_dft_inverse": 1e-6,
    "test_dft_inverse_opset19": 1e-6,
    # A chain of float16 ops, each rounded, ends two units in the last place from the expected values.
    "test_attention_4d_causal_fp16_expanded": 2**-10,
    # The expected values need log1p, but the expanded graph takes the log of a sum that rounds to 1.
    # ONNX's own evaluator fails these too.
    **{
        f"test_logsoftmax_small_log_probability_{dtype}_axis_{axis}_expanded{version}": np.finfo(dtype).eps
        for dtype in ("float16", "float32", "float64")
        for axis in (0, 1, -1)
        for version in ("", "_ver18")
    },
}
LISTED = {*RANDOM, *CONTRADICTED, *ROUNDING}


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
