"""The op rows, random graphs, ONNX's node tests and the hard cases, on OpenCL."""

import runpy

import numpy as np
import pytest
from support.onnx_ops.listed_cases import LISTED
from support.onnx_ops.node_cases import load_cases, run_case
from support.op_rows.building import ROWS
from support.opencl import EVERYTHING, NEEDS_OPENCL, assert_agrees, every_template, row_faults, sample
from support.paths import SHARED
from support.random_graphs import Grower, check

import ferrule
from ferrule import ops

pytestmark = NEEDS_OPENCL
ROWS_IN_A_GRAPH = 24


@pytest.mark.parametrize("family", ROWS)
def test_rows(family, kernels):
    rows = sample(ROWS[family], 6, start=int(kernels == "gpu"))
    groups = [rows[start : start + ROWS_IN_A_GRAPH] for start in range(0, len(rows), ROWS_IN_A_GRAPH)]
    assert [fault for group in groups for fault in row_faults(group)] == []


def test_every_template(kernels):
    assert_agrees(*every_template())


@pytest.mark.parametrize("seed", range(40 if EVERYTHING else 2))
def test_random_graphs_with_changing_sizes(seed, kernels):
    grower = Grower(2 * seed + (kernels == "gpu"))
    graph = grower.graph()
    check(grower, graph, ferrule.compile(graph, "opencl"))


def test_open_sizes_in_every_axis_of_a_product(kernels):
    a, b = ferrule.parameter("a", np.float32, ["m", "k"]), ferrule.parameter("b", np.float32, ["k", "n"])
    graph = ferrule.Graph([a, b], {"y": a @ b + 1})
    program, rng = ferrule.compile(graph, "opencl", shapes={"a": ("m", "k"), "b": ("k", "n")}), np.random.default_rng(0)
    for m, k, n in [(3, 5, 7), (70, 33, 128), (2, 0, 3), (0, 4, 2), (9, 2, 65)]:
        assert_agrees(graph, {"a": rng.random((m, k), "f"), "b": rng.random((k, n), "f")}, program)


def test_attention_over_an_open_number_of_keys(kernels):
    q, k = ferrule.parameter("q", np.float32, ["m", 8]), ferrule.parameter("k", np.float32, ["n", 8])
    graph, rng = ferrule.Graph([q, k], {"y": ops.attention(q, k, k, 0.5)}), np.random.default_rng(0)
    program = ferrule.compile(graph, "opencl", shapes={"q": ("m", 8), "k": ("n", 8)})
    for m, n in [(70, 35), (5, 0), (2, 1), (17, 16)]:
        assert_agrees(graph, {"q": rng.random((m, 8), "f"), "k": rng.random((n, 8), "f")}, program)


def test_updates_that_meet_are_merged_in_order(kernels):
    x, places = ferrule.parameter("x", np.float32, [40, 9]), ferrule.parameter("places", np.int64, [40, 9])
    across = [ops.broadcast_to(ops.iota(40)[:, None], (40, 9)), places]
    # Rows 0 and -40 are the same, so an index of different numbers does not always keep updates apart.
    aliased = [ops.constant(np.array([0, -40, *range(2, 40)])[:, None]), places]
    graph = ferrule.Graph([x, places], {"a": ops.scatter(x, across, -x), "b": ops.scatter(x, aliased, -x, "add")})
    rng = np.random.default_rng(0)
    assert_agrees(graph, {"x": rng.random((40, 9), "f"), "places": rng.integers(-2, 2, (40, 9))})


def test_node_cases():
    cases = load_cases()
    outcomes = {name: run_case(cases[name], "opencl") for name in sample(sorted(cases), 50)}
    failed = {name: outcome.detail for name, outcome in outcomes.items() if outcome.verdict != "right"}
    print(f"{len(outcomes) - len(failed)} of {len(outcomes)} node tests pass")
    assert {name: detail for name, detail in failed.items() if name not in LISTED} == {}
    assert len(failed) <= 0.1 * len(outcomes)


def shared_names(file):
    if not (SHARED / file).exists():
        pytest.skip(f"{SHARED / file} is absent")
    return runpy.run_path(str(SHARED / file))


def test_hard_cases(kernels):
    cases = shared_names("cases/cases.py")["CASES"]
    for name in sample(list(cases), 6, start=int(kernels == "gpu")):
        case = cases[name]()
        found = ferrule.compile(ferrule.load(case.model.SerializeToString()), "opencl").run(case.feeds)
        for got, wanted in zip(found.values(), case.expected, strict=True):
            tolerance = case.tolerance * (wanted.dtype.kind == "f")
            if tolerance:
                np.testing.assert_allclose(got, wanted, tolerance, tolerance, err_msg=name, strict=True)
            else:
                np.testing.assert_array_equal(got, wanted, name, strict=True)


@pytest.mark.skipif(not EVERYTHING, reason="whole models run only with FERRULE_OPENCL_ALL=1")
@pytest.mark.parametrize("name", ["resnet50", "minilm", "ocr_recognise"])
def test_models_agree_with_the_cpu(name, kernels):
    zoo = shared_names("zoo/zoo.py")
    graph, feeds = ferrule.load(zoo["path"](name)), zoo["feeds"](name)
    found = ferrule.compile(graph, "opencl").run(feeds)
    for output, wanted in ferrule.compile(graph).run(feeds).items():
        np.testing.assert_allclose(found[output], wanted, atol=1e-4 * np.abs(wanted).max())
