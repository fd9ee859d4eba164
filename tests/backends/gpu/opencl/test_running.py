"""Queues, device arrays, state, errors, limits and the cache."""

import dataclasses
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import parser
from support.decoder import LINKS, decoder
from support.gpu_artifacts import assert_compiled_once
from support.models import floats
from support.opencl import NEEDS_OPENCL, assert_agrees

import ferrule
from ferrule import ops
from ferrule.autodiff import gradients
from ferrule.backends.gpu.driver import GroupTooLarge
from ferrule.backends.gpu.opencl import discovery
from ferrule.backends.gpu.opencl import driver as opencl
from ferrule.errors import DivisionError, FeedError, IndexRangeError, LimitError, UnsupportedError

pytestmark = NEEDS_OPENCL
WEIGHTS = floats(24, 40)


def layer():
    x = ferrule.parameter("x", np.float32, [5, 24])
    return ferrule.Graph([x], {"y": ops.softmax(x @ ops.constant(WEIGHTS))})


def expected(x):
    return ferrule.compile(layer(), "reference").run({"x": x})["y"]


@pytest.fixture
def cl():
    import pyopencl.array

    return pyopencl


@pytest.fixture
def queue(cl):
    return cl.CommandQueue(cl.Context(discovery.all_devices()[:1]))


@pytest.fixture
def transfers(monkeypatch):
    """The bytes of each copy between main memory and the device."""
    sizes = []
    for name in ("upload", "read"):
        method = getattr(opencl.OpenClDriver, name)
        monkeypatch.setattr(opencl.OpenClDriver, name, lambda *a, m=method: sizes.append(a[-1].nbytes) or m(*a))
    return sizes


def limit_target(monkeypatch, **limits):
    monkeypatch.setattr(opencl, "target_of", lambda d: dataclasses.replace(discovery.target_of(d), **limits))


def test_a_run_on_the_users_queue_waits_for_nothing(cl, queue):
    program, x = ferrule.compile(layer(), queue), floats(6, 24)
    program.run({"x": x[1:]})
    on_device, gate = cl.array.to_device(queue, x), cl.UserEvent(queue.context)
    cl.enqueue_barrier(queue, wait_for=[gate])
    try:
        first = program.start({"x": on_device[1:]})
        fed = x[:5].copy()
        second = program.start({"x": fed})
        fed[...] = 0
        result = first.outputs["y"]
        assert result.events[0].command_execution_status != cl.command_execution_status.COMPLETE
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
    np.testing.assert_allclose(result.get(), expected(x[1:]), atol=1e-5)
    np.testing.assert_allclose(second.result()["y"], expected(x[:5]), atol=1e-5)


def test_arrays_and_queues_that_do_not_fit_are_refused(cl, queue):
    program, x = ferrule.compile(layer(), queue), cl.array.to_device(queue, floats(5, 24))
    for feed, message in [
        (x.reshape(24, 5).T, "not row-major"),
        (x.view(np.int32), "must be float32"),
        (x[:4], "axis 0 has size 4"),
    ]:
        with pytest.raises(FeedError, match=message):
            program.run({"x": feed})
    with pytest.raises(FeedError, match="context"):
        ferrule.compile(layer(), "opencl").run({"x": x})
    with pytest.raises(UnsupportedError, match="cannot be pickled"):
        pickle.dumps(program)
    with pytest.raises(UnsupportedError, match="ferrule devices"):
        ferrule.compile(layer(), "opencl:99")
    if queue.device.queue_properties & (unordered := cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE):
        with pytest.raises(UnsupportedError, match="out of order"):
            ferrule.compile(layer(), cl.CommandQueue(queue.context, properties=unordered))


def test_a_device_array_may_decide_a_shape(cl, queue):
    model = parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
        g (float[6] x, int64[2] shape) => (float[?, ?] y) { z = Neg(x) y = Reshape(z, shape) }""")
    program, x = ferrule.compile(ferrule.load(model.SerializeToString()), queue), floats(6)
    for shape in [(2, 3), (3, 2)]:
        found = program.run({"x": x, "shape": cl.array.to_device(queue, np.array(shape))})["y"]
        np.testing.assert_array_equal(found, -x.reshape(shape), strict=True)


def test_threads_share_a_program_and_it_pickles():
    program, inputs = pickle.loads(pickle.dumps(ferrule.compile(layer(), "opencl"))), floats(32, 5, 24)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda x: program.run({"x": x})["y"], inputs))
    np.testing.assert_allclose(found, [expected(x) for x in inputs], atol=1e-5)


def test_state_stays_on_the_device(transfers):
    program, by_hand = (ferrule.compile(decoder(), device, state=LINKS) for device in ("opencl", "reference"))
    rng = np.random.default_rng(0)
    for count in [250, 1, 1, 1, 1, 1, 1, 1, 1]:  # Past the first capacity.
        tokens = {"tokens": rng.integers(0, 50, count)}
        transfers.clear()
        np.testing.assert_allclose(program.run(tokens)["y"], by_hand.run(tokens)["y"], atol=2e-5, rtol=1e-4)
    assert max(transfers) <= 2 * 16 * 4
    with pytest.raises(IndexRangeError):
        program.start({"tokens": [50]})
    for name, value in program.state.items():
        np.testing.assert_allclose(value, by_hand.state[name], atol=1e-5)


def test_a_training_step_keeps_its_weights_on_the_device(kernels, transfers):
    x, w = ferrule.parameter("x", np.float32, [4, 2, 6, 6]), ferrule.parameter("w", np.float32, [30, 2, 3, 3])
    pooled = ops.pool("maximum", ops.tanh(ops.conv(x, w)), 2, strides=2)
    loss = ops.reduce_mean(pooled * pooled)
    (gradient,) = gradients(loss, [w])
    graph = ferrule.Graph([x, w], {"loss": loss, "next": w - gradient})
    found, wanted = (ferrule.compile(graph, device, state={"w": "next"}) for device in ("opencl", "reference"))
    batch = {"x": floats(4, 2, 6, 6)}
    for feeds in [batch | {"w": floats(30, 2, 3, 3) / 4}, batch, batch]:
        transfers.clear()
        np.testing.assert_allclose(found.run(feeds)["loss"], wanted.run(feeds)["loss"], rtol=1e-4)
    assert max(transfers) == batch["x"].nbytes
    np.testing.assert_allclose(found.state["w"], wanted.state["w"], atol=1e-5)


def test_bad_values_are_errors_and_the_program_goes_on(kernels):
    x, i = ferrule.parameter("x", np.int32, [70]), ferrule.parameter("i", np.int64, [70])
    program = ferrule.compile(ferrule.Graph([x, i], {"y": ops.reduce_sum(700 // ops.take(x, i))}), "opencl")
    good = {"x": np.full(70, 7, np.int32), "i": np.arange(70)}
    pending = program.start(good | {"i": np.where(good["i"] == 37, -71, good["i"])})
    with pytest.raises(IndexRangeError, match="got index -71, but axis 0 has 70 entries"):
        pending.wait()
    with pytest.raises(DivisionError):
        program.run(good | {"x": np.arange(70, dtype=np.int32)})
    assert program.run(good)["y"] == 7000


def test_too_large_a_run_is_refused():
    x = ferrule.parameter("x", np.float32, [1])
    graph = ferrule.Graph([x], {"y": ops.broadcast_to(x, (1 << 37,))})
    with pytest.raises(LimitError):
        ferrule.compile(graph, "opencl").run({"x": floats(1)})


def test_half_precision_rounds_the_weights_to_float16(kernels):
    x = ferrule.parameter("x", np.float32, [5, 24])
    program = ferrule.compile(ferrule.Graph([x], {"y": x @ ops.constant(WEIGHTS)}), "opencl", precision="half")
    np.testing.assert_array_equal(program.run({"x": np.eye(5, 24, dtype="f")})["y"], WEIGHTS[:5].astype(np.float16))


def test_a_device_without_float64(monkeypatch):
    limit_target(monkeypatch, has_float64=False)
    x = ferrule.parameter("x", np.float32, [9])
    sources = []
    monkeypatch.setattr(opencl, "_program", lambda *a, build=opencl._program: sources.append(a[-1]) or build(*a))
    assert_agrees(ferrule.Graph([x], {"y": ops.sin(x) + ops.cos(x)}), {"x": floats(9)})
    assert "double" not in sources[0]
    wide = ferrule.Graph([x], {"y": ops.exp(ops.cast(-x, np.float64))})
    assert_agrees(wide, {"x": floats(9)}, program := ferrule.compile(wide, "opencl"))
    assert len(program.host_ops) == 2 and ferrule.validate(wide, "opencl") == []


IMAGES = [{"x": floats(1, 1, height, width)} for height, width in [(4, 6), (7, 3), (10, 15)]]
RESIZE = """g (float[1, 1, h, w] x) => (float[1, 1, 5, 9] y) {
    sizes = Constant<value_ints = [1, 1, 5, 9]>() y = Resize<mode = "%s">(x, , , sizes) }"""
NEED_FLOAT64_INSIDE = {
    "nearest": (RESIZE % "nearest", IMAGES),
    "linear": (RESIZE % "linear", IMAGES),
    "fixed sizes": (
        RESIZE.replace("h, w", "40, 70").replace("5, 9", "300, 9") % "linear",
        [{"x": floats(1, 1, 40, 70)}],
    ),
    "range": (
        "g (float a, float b, float c) => (float[n] y) { y = Range(a, b, c) }",
        [dict(zip("abc", map(np.float32, bounds), strict=True)) for bounds in [(0, 1, 0.1), (5, -2, -1.5)]],
    ),
    "multinomial": (
        "g (float[n, 5] x) => (int32[n, 9] y) { y = Multinomial<sample_size = 9, seed = 1.0>(x) }",
        [{"x": floats(2, 5)}, {"x": floats(3, 5)}],
    ),
    "loop": (
        """g (float[3] x, int64 n) => (float[3] y) {
            wide = Cast<to = 11>(x)
            last = Loop(n, , wide) <body = b (int64 i, bool go, double[3] a) => (bool on, double[3] c) {
                on = Identity(go) c = Add(a, wide) }>
            y = Cast<to = 1>(last) }""",
        [{"x": floats(3), "n": np.array(3)}],
    ),
    "power": (
        "g (float[3] x, int64[3] n) => (float[3] y) { y = Pow(x, n) }",
        [{"x": np.float32([-1, 1.5, -2]), "n": np.array([2**24 + 1, 3, -2])}],
    ),
}


@pytest.mark.parametrize("name", NEED_FLOAT64_INSIDE)
def test_float32_models_run_on_a_device_without_float64(name, monkeypatch):
    limit_target(monkeypatch, has_float64=False)
    sources, (text, runs) = [], NEED_FLOAT64_INSIDE[name]
    monkeypatch.setattr(opencl, "_program", lambda *a, build=opencl._program: sources.append(a[-1]) or build(*a))
    content = parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {text}').SerializeToString()
    found, wanted = (ferrule.compile(ferrule.load(content), device) for device in ("opencl", "reference"))
    for feeds in runs:
        np.testing.assert_allclose(found.run(feeds)["y"], wanted.run(feeds)["y"], 1e-6, 1e-6, strict=True)
    assert not any("double" in source for source in sources)
    assert found.compilations == 1 + (name == "loop") and bool(found.host_ops) == (name != "fixed sizes")


def test_one_artifact_serves_every_size_from_the_cache_and_from_a_pickle(tmp_path, monkeypatch):
    assert_compiled_once("opencl", tmp_path, monkeypatch)


def test_groups_shrink_to_what_a_built_kernel_allows(monkeypatch):
    monkeypatch.setenv("FERRULE_OPENCL_KERNELS", "gpu")
    largest, load = [], opencl.OpenClDriver.load

    def short_of_registers(driver, codes):
        largest.append(max(code.group for code in codes))
        if largest[-1] > 24:
            raise GroupTooLarge(24)
        return load(driver, codes)

    monkeypatch.setattr(opencl.OpenClDriver, "load", short_of_registers)
    assert_agrees(layer(), {"x": floats(5, 24)})
    assert largest[0] > 24 >= largest[1]


def test_binaries_are_cached_and_damage_is_a_miss(cl, monkeypatch, tmp_path):
    monkeypatch.setenv("FERRULE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("POCL_KERNEL_CACHE", "0")
    from_source, make = [], cl.Program
    monkeypatch.setattr(cl, "Program", lambda *a: from_source.append(len(a) == 2) or make(*a))
    for damage in (False, True, False):
        opencl._program.cache_clear()
        assert_agrees(layer(), {"x": floats(5, 24)})
        for file in (tmp_path / "objects").iterdir() if damage else ():
            file.write_bytes(file.read_bytes()[:-9])
    assert from_source == [True, False, True]


def failure_of(code, **variables):
    start = "import os, sys, ferrule; x = ferrule.parameter('x', 'f', [1]); graph = ferrule.Graph([x], {'y': -x})\n"
    command = [sys.executable, "-c", start + code]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=60).stderr


def test_what_is_missing_is_named(tmp_path):
    assert "pip install pyopencl" in failure_of("sys.modules['pyopencl'] = None; ferrule.compile(graph, 'opencl')")
    assert "pocl-opencl-icd" in failure_of("ferrule.compile(graph, 'opencl')", OCL_ICD_VENDORS=str(tmp_path))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system does not fork")
def test_a_forked_child_gets_an_error_and_not_a_hang():
    code = "program = ferrule.compile(graph, 'opencl'); os.wait() if os.fork() else program.run({'x': [1.0]})"
    assert "'spawn'" in failure_of(code)
