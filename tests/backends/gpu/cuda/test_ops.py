"""The op rows, random graphs, the hard cases and whole networks: on CUDA, and on NVIDIA's OpenCL driver."""

import copy
import math
import runpy

import numpy as np
import pytest
from support.cuda import networks
from support.cuda.running import (
    AMPERE,
    EVERYTHING,
    REAL,
    TURING,
    graph_of,
    is_real,
    on,
    relative_error,
    row_faults,
    sample,
)
from support.kernels import kernels_of
from support.onnx_ops.listed_cases import LISTED
from support.onnx_ops.node_cases import load_cases, run_case
from support.op_rows.building import ROWS
from support.paths import SHARED
from support.random_graphs import Grower, check

import ferrule
from ferrule import ops
from ferrule.backends.gpu.opencl.discovery import all_devices
from ferrule.errors import UnsupportedError

CASES = SHARED / "cases/cases.py"
everywhere = pytest.mark.parametrize(
    ("card", "device"),
    [((8, 0), "cuda"), *(pytest.param("real", name, marks=pytest.mark.cuda) for name in ("cuda", "opencl"))],
    indirect=True,
    ids=["sm_80", "real", "real-opencl"],
)


@pytest.fixture
def device(request, card):
    if request.param == "cuda":
        return "cuda"
    try:
        vendors = [device.vendor for device in all_devices()]
    except UnsupportedError as error:
        pytest.skip(str(error))
    numbers = [number for number, vendor in enumerate(vendors) if "NVIDIA" in vendor]
    return f"opencl:{numbers[0]}" if numbers else pytest.skip("NVIDIA's OpenCL driver is not installed")


@everywhere
@pytest.mark.parametrize("family", ROWS)
def test_rows(family, card, device):
    assert row_faults(sample(ROWS[family], 8, card), device) == []


@on(AMPERE, REAL)
def test_random_graphs_with_changing_sizes(card):
    for seed in sample(range(60), 2, card):
        grower = Grower(seed)
        graph = grower.graph()
        check(grower, graph, ferrule.compile(graph, "cuda"))


@everywhere
@pytest.mark.skipif(not CASES.exists(), reason=f"{CASES} is absent")
def test_hard_cases(card, device):
    for name, make in sample(list(runpy.run_path(str(CASES))["CASES"].items()), 6, card):
        case = make()
        found = ferrule.compile(ferrule.load(case.model.SerializeToString()), device).run(case.feeds)
        for got, wanted in zip(found.values(), case.expected, strict=True):
            if wanted.dtype.kind == "f":
                np.testing.assert_allclose(got, wanted, case.tolerance, case.tolerance, err_msg=name, strict=True)
            else:
                np.testing.assert_array_equal(got, wanted, name, strict=True)


@on(AMPERE, REAL)
def test_onnx_node_cases(card):
    cases = dict(load_cases())
    # Tensor cores take attention's weights as float16, which puts a few results two units in the last place off.
    for name in ("test_attention_4d_fp16", "test_attention_4d_causal_fp16"):
        cases[name] = copy.copy(cases[name])
        cases[name].rtol = 2e-3
    outcomes = {name: run_case(cases[name], "cuda") for name in sample(sorted(cases.keys() - set(LISTED)), 20, card)}
    assert {name: outcome.detail for name, outcome in outcomes.items() if outcome.verdict != "right"} == {}


def assert_agrees_with_the_cpu(make, device, dtype, precision):
    graph, feeds = make(dtype)
    program, wanted = ferrule.compile(graph, device, precision=precision), ferrule.compile(graph).run(feeds)["y"]
    is_short = dtype == np.float16 or precision == "half"
    first = program.run(feeds)["y"]
    assert relative_error(first, wanted) < (1e-2 if is_short else 1e-4)
    np.testing.assert_array_equal(program.run(feeds)["y"], first)  # This time as a graph.
    if device == "cuda" and (dtype, precision) != (np.float16, "full"):  # There it depends on each product's operands.
        assert any(name.startswith("Tensor") for name in kernels_of(program, feeds)) == is_short


each_precision = pytest.mark.parametrize(
    ("dtype", "precision"), [(np.float32, "full"), (np.float32, "half"), (np.float16, "full"), (np.float16, "half")]
)


@on(*[TURING] * EVERYTHING, AMPERE, REAL)
@each_precision
@pytest.mark.parametrize("name", networks.SMALL)
def test_small_networks(name, dtype, precision):
    assert_agrees_with_the_cpu(networks.SMALL[name], "cuda", dtype, precision)


@everywhere
@each_precision
@pytest.mark.parametrize("name", networks.WHOLE)
def test_whole_networks(name, dtype, precision, card, device):
    if not (is_real(card) or EVERYTHING):
        pytest.skip("a stand-in takes minutes, so this needs FERRULE_CUDA_ALL=1")
    assert_agrees_with_the_cpu(networks.WHOLE[name], device, dtype, precision)


@on(AMPERE, REAL)
@pytest.mark.parametrize("name", ["shift_left", "shift_right"])
def test_a_shift_reads_all_of_its_count(name):
    graph, feeds = graph_of(ops.Elementwise(name), np.full(3, 6, np.uint64), np.array([0, 1 << 32, 1 << 63], np.uint64))
    assert ferrule.compile(graph, "cuda").run(feeds)["y"].tolist() == [6, 0, 0]


def every_magnitude(rng, count):
    near_one = 1 + rng.standard_normal(count) * 10 ** rng.uniform(-16, 0, count)
    sizes = [10 ** rng.uniform(-323, 308, count), 10 ** rng.uniform(-3, 2.9, count), near_one]
    # The last is the float64 that lies nearest to a multiple of a right angle.
    edges = [0, 1, math.inf, math.nan, 710.4, 745.1, *(np.arange(1, 9) * math.pi / 2), 6381956970095103 * 2.0**797]
    return np.concatenate([*sizes, edges]) * [[1], [-1]]


UNARY = [
    "exp",
    "expm1",
    "log",
    "log1p",
    "erf",
    *(a + name + h for name in ("sin", "cos", "tan") for a in ("", "a") for h in ("", "h")),
]


@on(AMPERE, REAL)
@pytest.mark.parametrize("name", UNARY)
def test_float64_functions_against_the_c_library(name):
    x = every_magnitude(np.random.default_rng(0), 400)
    graph, feeds = graph_of(ops.Elementwise(name), x)
    with np.errstate(all="ignore"):
        wanted = np.vectorize(math.erf)(x) if name == "erf" else getattr(np, name)(x)
    found = ferrule.compile(graph, "cuda").run(feeds)["y"]
    np.testing.assert_allclose(found, wanted, rtol=1e-14, atol=1e-323)
    np.testing.assert_array_equal(np.signbit(found[wanted == 0]), np.signbit(wanted[wanted == 0]))


@on(AMPERE, REAL)
def test_float64_powers_and_remainders():
    rng = np.random.default_rng(0)
    x, y = every_magnitude(rng, 20).reshape(-1, 1), np.append(every_magnitude(rng, 20), [2, 3, -3, 0.5])

    def run(name, *arrays):
        graph, feeds = graph_of(ops.Elementwise(name), *arrays)
        return ferrule.compile(graph, "cuda").run(feeds)["y"]

    with np.errstate(all="ignore"):
        np.testing.assert_allclose(run("power", x, y), np.power(x, y), rtol=1e-14, atol=1e-323)
        np.testing.assert_array_equal(run("remainder", x, y), np.fmod(x, y))
    bases, exponents = np.arange(-39, 40)[:, None], np.arange(11)  # A cast to integers would show the least error.
    np.testing.assert_array_equal(run("power", bases * 1.0, exponents * 1.0), bases**exponents)
