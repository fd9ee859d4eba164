"""Graphs, memory, DLPack, state and errors."""

import ctypes
import gc
import os
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import numpy_helper, parser
from support.cuda.running import AMPERE, REAL, Foreign, array_in, graph_of, on, read_through_dlpack
from support.cuda.stand_in import CONTEXT
from support.decoder import LINKS, decoder
from support.gpu_artifacts import assert_compiled_once
from support.models import floats
from typer.testing import CliRunner

import ferrule
from ferrule import ops
from ferrule.autodiff import gradients
from ferrule.backends.gpu.arrays import GpuArray
from ferrule.backends.gpu.cuda import bindings, device, dlpack, graphs, memory
from ferrule.backends.gpu.cuda.device import open_driver
from ferrule.backends.gpu.cuda.tensor_cores.gemm import TILES
from ferrule.backends.tuning import read_results
from ferrule.cli.tune import commands
from ferrule.errors import DivisionError, FeedError, IndexRangeError, LimitError, UnsupportedError
from ferrule.ir.types import BFLOAT16


def sums():
    """Three kernels, of which the middle one touches neither an input nor an output."""
    x = ferrule.parameter("x", np.int32, [5, 8])
    return ferrule.Graph([x], {"y": ops.cumulative("add", ops.cumulative("add", ops.cumulative("add", x, 0), 1), 0)})


def summed(x):
    return x.cumsum(0).cumsum(1).cumsum(0)


def integers(*shape):
    return np.random.default_rng(0).integers(-99, 99, shape, np.int32)


def test_a_run_is_one_graph_launch_from_the_second_on(stand_in):
    program, inputs = ferrule.compile(sums(), "cuda"), integers(12, 5, 8)
    for x in inputs[:6]:
        np.testing.assert_array_equal(program.run({"x": x})["y"], summed(x))
    stand_in.calls.clear()
    for x in inputs[6:]:
        np.testing.assert_array_equal(program.run({"x": x})["y"], summed(x))
    work = {name: count for name, count in stand_in.calls.items() if not name.startswith(("cuCtxP", "cuThread"))}
    assert work == dict.fromkeys(
        ["cuMemcpyHtoDAsync_v2", "cuGraphLaunch", "cuMemcpyDtoHAsync_v2", "cuStreamSynchronize"], 6
    )


def test_new_sizes_only_update_the_graph(stand_in):
    a, b = ferrule.parameter("a", np.int32, ["m", 8]), ferrule.parameter("b", np.int32, ["n", "k"])
    outputs = {"y": ops.cumulative("add", ops.cumulative("add", a, 0), 1), "z": ops.cumulative("add", b, 1)}
    program, rng = ferrule.compile(ferrule.Graph([a, b], outputs), "cuda"), np.random.default_rng(0)

    def start(m, n, k):
        feeds = {"a": rng.integers(0, 99, (m, 8), np.int32), "b": rng.integers(0, 99, (n, k), np.int32)}
        return feeds, program.start(feeds)

    runs = [start(3, 0, 2), start(3, 0, 2)]
    stand_in.calls.clear()
    sizes = [(m, n, k) for m in (700, 0, 1, 40) for n, k in ((5, 3), (0, 4), (600, 1))]
    runs += [start(*each) for each in sizes]
    assert stand_in.calls["cuGraphLaunch"] == len(sizes) and stand_in.calls["cuGraphNodeSetEnabled"]
    for name in ("cuGraphCreate", "cuGraphInstantiateWithFlags", "cuLaunchKernel", "cuModuleLoadDataEx"):
        assert not stand_in.calls[name]
    runs += [start(*sizes[number]) for number in rng.integers(0, len(sizes), 30)]
    assert stand_in.calls["cuGraphInstantiateWithFlags"] < graphs.MAX_INSTANCES and program.compilations == 1
    for feeds, pending in runs:
        np.testing.assert_array_equal(pending.result()["y"], feeds["a"].cumsum(0).cumsum(1))
        np.testing.assert_array_equal(pending.result()["z"], feeds["b"].cumsum(1))


def test_a_decoders_steps_only_update_the_graph(stand_in):
    program, by_hand = (ferrule.compile(decoder(), device, state=LINKS) for device in ("cuda", "reference"))
    for step in range(9):
        if step == 3:
            stand_in.calls.clear()
        tokens = {"tokens": np.array([step])}
        np.testing.assert_allclose(program.run(tokens)["y"], by_hand.run(tokens)["y"], atol=2e-5, rtol=1e-4)
    assert stand_in.calls["cuGraphLaunch"] >= 6 and not stand_in.calls["cuGraphInstantiateWithFlags"]


@on(AMPERE, REAL)
def test_one_artifact_serves_every_size_from_the_cache_and_from_a_pickle(tmp_path, monkeypatch):
    assert_compiled_once("cuda", tmp_path, monkeypatch)


@on(AMPERE, REAL)
def test_runs_in_flight_keep_their_own_addresses():
    program, inputs = ferrule.compile(sums(), "cuda"), integers(3 * graphs.MAX_INSTANCES, 5, 8)
    pending = [program.start({"x": x}) for x in inputs]
    np.testing.assert_array_equal([each.result()["y"] for each in pending], [summed(x) for x in inputs])


def test_starting_waits_for_nothing_and_graphs_are_destroyed(stand_in):
    program, x = ferrule.compile(sums(), "cuda"), integers(5, 8)
    pending = [program.start({"x": x}) for _ in range(9)]
    assert not stand_in.calls["cuStreamSynchronize"] + stand_in.calls["cuCtxSynchronize"]
    wanted, x[...] = summed(x), 0
    np.testing.assert_array_equal(pending[-1].result()["y"], wanted)
    del program, pending
    gc.collect()
    ferrule.compile(sums(), "cuda").run({"x": x})
    assert (stand_in.calls["cuGraphExecDestroy"], stand_in.calls["cuGraphDestroy"]) == (graphs.MAX_INSTANCES, 1)


def test_transfers_larger_than_the_pinned_memory(install, monkeypatch):
    monkeypatch.setattr(memory, "PINNED_BYTES", 4096)
    install()
    graph, feeds = graph_of(lambda a, b: a - b, *integers(2, 3001))
    np.testing.assert_array_equal(ferrule.compile(graph, "cuda").run(feeds)["y"], feeds["x0"] - feeds["x1"])


@on(AMPERE, REAL)
def test_threads_share_a_program_and_it_pickles():
    program, inputs = pickle.loads(pickle.dumps(ferrule.compile(sums(), "cuda"))), integers(32, 5, 8)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda x: program.run({"x": x})["y"], inputs))
    np.testing.assert_array_equal(found, [summed(x) for x in inputs])


@on(AMPERE, REAL)
def test_a_result_feeds_another_run():
    program, x = ferrule.compile(sums(), "cuda"), integers(5, 8)
    on_card = program.start({"x": x}).outputs["y"]
    np.testing.assert_array_equal(program.run({"x": on_card})["y"], summed(summed(x)))
    np.testing.assert_array_equal(np.asarray(on_card), summed(x))


def test_dlpack_in_and_out_copies_nothing_and_orders_the_streams(stand_in):
    program, x = ferrule.compile(sums(), "cuda"), integers(5, 8)
    result = program.start({"x": Foreign(stand_in, x)}).outputs["y"]
    for stream in (None, stand_in.new_stream()):
        np.testing.assert_array_equal(read_through_dlpack(stand_in, result, stream), summed(x))
    assert not [name for name in stand_in.calls if name.startswith("cuMemcpy")]
    np.testing.assert_array_equal(read_through_dlpack(stand_in, result, copy=True), summed(x))
    assert stand_in.calls["cuMemcpyDtoDAsync_v2"] == 1
    with pytest.raises(BufferError):
        result.__dlpack__(dl_device=(2, 1))


def test_a_result_is_exported_to_main_memory_on_request(stand_in):
    result = ferrule.compile(sums(), "cuda").start({"x": (x := integers(5, 8))}).outputs["y"]
    np.testing.assert_array_equal(np.from_dlpack(result, device="cpu"), summed(x).astype(np.int32), strict=True)
    with pytest.raises(BufferError, match="without a copy"):
        np.from_dlpack(result, device="cpu", copy=False)


def test_a_tensors_card_is_current_while_it_is_exported(stand_in):
    class LikePyTorch(Foreign):
        def __dlpack__(self, *, stream):
            if stand_in.contexts()[-1:] != [CONTEXT]:
                raise BufferError("the tensor is not on the current card")
            return super().__dlpack__(stream=stream)

    found = ferrule.compile(sums(), "cuda").run({"x": LikePyTorch(stand_in, x := integers(5, 8))})["y"]
    np.testing.assert_array_equal(found, summed(x))


def test_a_library_that_takes_no_stream_is_waited_for_on_the_legacy_one(stand_in):
    class LikeTensorFlow(Foreign):
        def __dlpack__(self, *, stream=None):
            if stream is not None:
                raise RuntimeError("a stream is not supported")
            return super().__dlpack__(stream=1)

    found = ferrule.compile(sums(), "cuda").run({"x": LikeTensorFlow(stand_in, x := integers(5, 8))})["y"]
    np.testing.assert_array_equal(found, summed(x))


def test_the_null_address_of_an_empty_tensor_reaches_no_kernel(stand_in):
    x, i = ferrule.parameter("x", np.int32, ["n"]), ferrule.parameter("i", np.int64, [3])
    outputs = {"padded": ops.pad(x, (1,), (2,), 7), "joined": ops.concat([x, ops.cast(i, np.int32), x], 0)}
    feeds = {"x": Foreign(stand_in, integers(0)), "i": np.arange(3)}
    feeds["x"].start = 0
    found = ferrule.compile(ferrule.Graph([x, i], outputs), "cuda").run(feeds)
    assert {name: y.tolist() for name, y in found.items()} == {"padded": [7, 7, 7], "joined": [0, 1, 2]}
    assert open_driver("cuda").adopt("x", feeds["x"])[0].address in stand_in.allocations


def test_runs_leave_another_threads_capture_alone(stand_in, monkeypatch):
    monkeypatch.setattr(memory, "MAX_RETURNED", 2)
    monkeypatch.setattr(memory, "MAX_SPARE_BYTES", 0)
    stand_in.is_capturing = True
    program = ferrule.compile(sums(), "cuda")
    for x in integers(5, 5, 8):
        pending = program.start({"x": Foreign(stand_in, x)})
        np.testing.assert_array_equal(read_through_dlpack(stand_in, pending.outputs["y"]), summed(x))
        pending.wait()
    assert stand_in.calls["cuMemFree_v2"] and stand_in.calls["cuEventQuery"]


def test_a_borrowed_tensor_lives_until_the_run_has_ended(stand_in):
    program, x = ferrule.compile(sums(), "cuda"), integers(5, 8)
    watcher = weakref.ref(tensor := Foreign(stand_in, x))
    pending = program.start({"x": tensor})
    del tensor
    program.start({"x": x})
    assert watcher() is not None
    pending.wait()
    assert watcher() is None


def test_a_lent_result_is_not_reused_before_every_stream_has_finished(stand_in, monkeypatch):
    monkeypatch.setattr(memory, "MAX_RETURNED", 3)
    program, inputs, seen = ferrule.compile(sums(), "cuda"), integers(10, 5, 8), []
    for x in inputs:
        capsule = program.start({"x": x}).outputs["y"].__dlpack__()
        address = dlpack.tensor_in(capsule).data
        stand_in.streams[1].append(lambda at=address: seen.append(stand_in.at(at, 160).copy()))
        del capsule
        program.run({"x": -x})
    stand_in.cuCtxSynchronize()
    np.testing.assert_array_equal(np.array(seen).view(np.int32), [summed(x).ravel() for x in inputs])
    assert len(stand_in.allocations) < 10


def test_a_misaligned_tensor_is_copied_for_the_tensor_cores(stand_in):
    x = integers(8, 8).astype(np.float16)
    graph, _ = graph_of(lambda a: a @ ops.constant(np.eye(8, dtype=np.float16)[::-1]), x)
    found = ferrule.compile(graph, "cuda").run({"x0": Foreign(stand_in, x, offset=2)})["y"]
    np.testing.assert_array_equal(found, x[:, ::-1])


def test_tensors_that_do_not_fit_are_refused(stand_in):
    program, x = ferrule.compile(sums(), "cuda"), integers(5, 8)
    for tensor, message in [
        (Foreign(stand_in, np.asfortranarray(x)), "must be row-major"),
        (Foreign(stand_in, x.astype(np.float32)), "must be int32"),
        (Foreign(stand_in, x.astype(np.complex64)), "cannot read"),
        (Foreign(stand_in, x[:4]), "axis 0 has size 4"),
        (Foreign(stand_in, x, card=1), "is on cuda:1"),
    ]:
        with pytest.raises(FeedError, match=message):
            program.run({"x": tensor})


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.uint16, np.int64, np.float16, np.float64, BFLOAT16])
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 1, 3)])
def test_numpy_reads_our_capsules_as_we_mean_them(dtype, shape):
    array = np.asarray(integers(*shape)).astype(dtype)
    tensor = dlpack.tensor_in(capsule := dlpack.Span(0, array.ctypes.data, shape, array.dtype, array).capsule())
    if dtype == BFLOAT16:  # Which NumPy cannot read.
        assert (tensor.code, tensor.bits) == (4, 16)
        tensor.code, array = 1, array.view(np.uint16)
    tensor.device_type = 1
    found = array_in(capsule)
    np.testing.assert_array_equal(found, array, strict=True)


@on(AMPERE, REAL)
def test_state_stays_on_the_card(monkeypatch):
    program, by_hand = (ferrule.compile(decoder(), device, state=LINKS) for device in ("cuda", "reference"))
    rng, sizes = np.random.default_rng(0), []
    for name in ("write", "read"):
        method = getattr(memory.Transfers, name)
        monkeypatch.setattr(memory.Transfers, name, lambda *a, m=method: sizes.append(a[-1].nbytes) or m(*a))
    for count in [253, 1, 1, 1, 1, 1]:  # Past the first capacity.
        tokens = {"tokens": rng.integers(0, 50, count)}
        sizes.clear()
        np.testing.assert_allclose(program.run(tokens)["y"], by_hand.run(tokens)["y"], atol=2e-5, rtol=1e-4)
    assert max(sizes) <= 2 * 16 * 4
    for name, value in program.state.items():
        np.testing.assert_allclose(value, by_hand.state[name], atol=1e-5)


@on(AMPERE, REAL)
@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.int64])
def test_rows_are_copied_into_part_of_an_array(dtype):
    wanted, part = integers(70, 9, 3).astype(dtype), -integers(70, 4, 3).astype(dtype)
    array = GpuArray.of(open_driver("cuda"), wanted)
    array.write_part(1, 3, part)
    wanted[:, 3:7] = part
    np.testing.assert_array_equal(array.numpy(), wanted)


@on(AMPERE, REAL)
def test_training_steps():
    x, w = ferrule.parameter("x", np.float32, [4, 2, 6, 6]), ferrule.parameter("w", np.float32, [5, 2, 3, 3])
    pooled = ops.pool("maximum", ops.tanh(ops.conv(x, w)), 2, strides=2)
    (gradient,) = gradients(loss := ops.reduce_mean(pooled * pooled), [w])
    graph = ferrule.Graph([x, w], {"loss": loss, "next": w - gradient})
    found, wanted = (ferrule.compile(graph, device, state={"w": "next"}) for device in ("cuda", "reference"))
    batch = {"x": floats(4, 2, 6, 6)}
    for feeds in [batch | {"w": floats(5, 2, 3, 3) / 4}, *[batch] * 7]:
        np.testing.assert_allclose(found.run(feeds)["loss"], wanted.run(feeds)["loss"], rtol=1e-4)
    np.testing.assert_allclose(found.state["w"], wanted.state["w"], atol=1e-5)


@on(AMPERE, REAL)
def test_bad_values_are_errors_and_the_program_goes_on():
    x, i = ferrule.parameter("x", np.int32, [70]), ferrule.parameter("i", np.int64, [70])
    program = ferrule.compile(ferrule.Graph([x, i], {"y": ops.reduce_sum(700 // ops.take(x, i))}), "cuda")
    good = {"x": np.full(70, 7, np.int32), "i": np.arange(70)}
    for _ in range(2):
        with pytest.raises(IndexRangeError, match=f"got index {1 << 40}, but axis 0 has 70 entries"):
            program.run(good | {"i": np.where(good["i"] == 37, 1 << 40, good["i"])})
        with pytest.raises(DivisionError):
            program.run(good | {"x": np.arange(70, dtype=np.int32)})
        assert program.run(good)["y"] == 7000


def test_too_little_memory_is_an_error_and_the_program_goes_on(install):
    install(memory=1 << 20)
    x = ferrule.parameter("x", np.int32, ["n"])
    program = ferrule.compile(ferrule.Graph([x], {"y": -x}), "cuda")
    # The last fits only once the blocks that the one before left are given back.
    for count, fits in [(300_000, False), (200_000, False), (100_000, True), (120_000, True)]:
        if fits:
            np.testing.assert_array_equal(program.run({"x": integers(count)})["y"], -integers(count))
        else:
            with pytest.raises(LimitError, match="Stand-in is out of memory"):
                program.run({"x": integers(count)})


@on(REAL)
def test_a_real_card_goes_on_after_running_out_of_memory(card):
    driver, blocks = open_driver("cuda"), []
    with pytest.raises(LimitError, match="out of memory"):
        blocks += [driver.allocate(card.memory // 3) for _ in range(4)]
    np.testing.assert_array_equal(
        ferrule.compile(sums(), "cuda").run({"x": integers(5, 8)})["y"], summed(integers(5, 8))
    )


@on(AMPERE, REAL)
def test_the_tuner_chooses_among_tensor_core_tiles(tmp_path):
    model = parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
        g (float16[9, 24] a, float16[24, 16] b) => (float16[9, 16] y) { y = MatMul(a, b) }""")
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    arguments = ["tune", str(tmp_path / "model.onnx"), "--device", "cuda", "-o", str(tmp_path / "tuning.json")]
    assert (done := CliRunner().invoke(commands.app, arguments)).exit_code == 0, done.output
    assert read_results(tmp_path / "tuning.json")[open_driver("cuda").name]["TensorProduct float16 1x9x24x16"] in TILES


def test_a_plan_from_the_cache_is_checked_on_the_card_too(install, monkeypatch, tmp_path):
    model = parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
        g (float16[3, 8] x) => (float16[3, 8] y) { w = Slice(table, start, end) y = MatMul(x, w) }""")
    constants = {"table": integers(1 << 17, 8).astype(np.float16), "start": np.array([0]), "end": np.array([8])}
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in constants.items())
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    monkeypatch.setattr(device, "verify", lambda _, dtype: checked.append(dtype))
    for compilations in (1, 0):
        install()
        checked = []
        program = ferrule.compile(ferrule.load(tmp_path / "model.onnx"), "cuda")
        np.testing.assert_array_equal(program.run({"x": np.eye(3, 8, dtype="e")})["y"], constants["table"][:3])
        assert (program.compilations, checked) == (compilations, [np.float16])


def test_what_is_missing_is_named(install, monkeypatch):
    def refused(message, device="cuda"):
        with pytest.raises(UnsupportedError, match=message):
            ferrule.compile(sums(), device)

    install(version=11080)
    refused("offers CUDA 11.8.*release 525")
    install().failing["cuInit"] = 100
    refused("sees no GPU.*CUDA_ERROR_NO_DEVICE")
    install(capability=(7, 0))
    refused("capability 7.0, and 7.5 is needed")
    refused(r"has cuda:0 \(Stand-in\)", "cuda:1")
    install()
    monkeypatch.setattr(bindings, "open_library", lambda: ctypes.CDLL("libno-such-driver.so"))
    refused("cannot be loaded; install NVIDIA's display driver")
    assert "display driver" in ferrule.validate(sums(), "cuda")[0]


def test_the_drivers_reason_for_refusing_a_kernel_is_passed_on(stand_in):
    stand_in.edit = lambda ptx: ptx.replace("sm_80", "sm_90")
    with pytest.raises(UnsupportedError, match=r"CUDA_ERROR_INVALID_PTX.*does not fit"):
        ferrule.compile(sums(), "cuda").run({"x": integers(5, 8)})


def test_a_forked_process_is_told_to_spawn(stand_in, monkeypatch):
    program, parent = ferrule.compile(sums(), "cuda"), os.getpid()
    monkeypatch.setattr(os, "getpid", lambda: parent + 1)
    with pytest.raises(UnsupportedError, match="'spawn'"):
        program.run({"x": integers(5, 8)})
