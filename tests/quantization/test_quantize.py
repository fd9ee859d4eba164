"""`ferrule.quantize`. Without VNNI the peer's sums of 8-bit weights saturate, so its dynamic files have 7."""

import re

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from support.models import floats, model
from support.quantizing import dense, distance, on_ferrule, on_peer, op_types, residual, samples, weights

import ferrule
from ferrule.errors import FeedError, ModelError, UnsupportedError
from ferrule.quantization import Settings, calibrate, prepare


@pytest.fixture
def out(tmp_path):
    return tmp_path / "small.onnx"


def quantize(source, path, **options):
    return ferrule.quantize(source, path, **{"threads": 1, "timing": False, **options})


def require_sound(proto, path, feeds, most):
    """The file is standard, both runtimes agree on it, and it is near the float model."""
    onnx.checker.check_model(path, full_check=True)
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    theirs, ours = on_peer(path, feeds), on_ferrule(path, feeds)
    assert 0 < distance(ours, on_peer(proto, feeds)) < most
    assert distance(ours, theirs) < most / 3


FORMS = {
    "dynamic": ({"mode": "dynamic", "reduce_range": True}, 0.05),
    "minmax": ({}, 0.04),
    "percentile": ({"calibration": "percentile"}, 0.04),
    "mse": ({"calibration": "mse"}, 0.04),
    "8 bits": ({"mode": "weights"}, 0.015),
    "4 bits": ({"bits": 4, "block_size": 16}, 0.15),
}


@pytest.mark.parametrize("form", FORMS)
def test_dense_layers(form, out):
    (options, most), proto, data = FORMS[form], dense(opset=11), samples(32, 40)
    before = proto.SerializeToString()
    report = quantize(proto, out, data=data, **options)
    assert list(report.quantized) == ["first", "second", "third"] and proto.SerializeToString() == before
    require_sound(proto, out, {"x": floats(5, 40)}, most)
    everything = {"x": np.concatenate([feeds["x"] for feeds in data])}
    assert report.error == pytest.approx(distance(on_ferrule(out, everything), on_peer(proto, everything)), rel=0.3)
    assert out.stat().st_size == report.size[1] < 0.42 * report.size[0]


@pytest.mark.parametrize("form", ["dynamic", "minmax"])
def test_convolutions(form, out):
    report = quantize(residual(), out, data=samples(2, 4, 12, 12), **FORMS[form][0])
    assert report.in_float == {"depthwise": "too few channels in a group"} and len(report.quantized) == 5
    assert "BatchNormalization" not in op_types(out)
    require_sound(residual(), out, {"x": floats(3, 4, 12, 12)}, 0.06)


def test_preparing_keeps_the_answers():
    feeds = {"x": floats(1, 4, 12, 12)}
    prepared = prepare(residual()).to_proto()
    assert {"BatchNormalization", "Mul"}.isdisjoint(node.op_type for node in prepared.graph.node)
    assert distance(on_peer(prepared, feeds), on_peer(residual(), feeds)) < 1e-5


@pytest.mark.parametrize(("mode", "form"), [("dynamic", "dynamic"), ("static", "dynamic"), ("weights", "weights")])
def test_branches_with_weights_of_one_name(mode, form, out):
    proto = model("""g (float[n, 32] x, bool up) => (float[n, 32] y) { y = If <
        then_branch = a () => (float[n, 32] p) { p = MatMul(x, w) },
        else_branch = b () => (float[n, 32] q) { q = MatMul(x, w) }> (up) }""")
    for seed, branch in enumerate(proto.graph.node[0].attribute):
        branch.g.initializer.append(numpy_helper.from_array(weights(32, 32, seed=seed), "w"))
    data = [{"x": floats(4, 32), "up": np.array(up)} for up in (True, False)]
    assert list(quantize(proto, out, mode=mode, data=data, reduce_range=True).quantized.values()) == [form, form]
    for feeds in data:
        require_sound(proto, out, feeds, 0.03)


def test_a_loop_variable_that_hides_a_weight(out):
    text = """g (float[32, 32] x) => (float[32, 32] y) <int64 trips = {1}, bool go = {1}> {
        start = MatMul(x, w)
        y = Loop <body = body (int64 trip, bool more, float[32, 32] w) => (bool again, float[32, 32] next) {
            again = Identity(more)
            next = MatMul(x, w)
        }> (trips, go, start)
    }"""
    w, x = weights(32, 32), floats(32, 32, seed=1)
    assert len(quantize(model(text, w=w), out).quantized) == 1
    assert distance(on_ferrule(out, {"x": x}), x @ (x @ w)) < 0.03


def test_a_table_that_is_tied_to_the_head(out):
    table = floats(200, 32) * np.logspace(-3, 0, 200, dtype=np.float32)[:, None]
    text = "g (int64[n] ids) => (float[n, 200] y) { e = Gather(table, ids) t = Transpose(table) y = MatMul(e, t) }"
    proto = model(text, table=table)
    assert list(quantize(proto, out, mode="weights").quantized.values()) == ["table", "weights"]
    # One scale for the whole table would round these faint rows to zero.
    require_sound(proto, out, {"ids": np.array([0, 3, -199])}, 0.02)


def test_every_kind_of_source(tmp_path, out):
    onnx.save(dense(), split := tmp_path / "split.onnx", save_as_external_data=True, size_threshold=0)
    ferrule.save(ferrule.load(split), native := tmp_path / "model.ferrule")
    listed = dense()
    for tensor in listed.graph.initializer:
        listed.graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    unsorted = dense()
    unsorted.graph.node.reverse()
    feeds = {"x": floats(5, 40)}
    for source in (split, native, ferrule.load(split), dense().SerializeToString(), listed, unsorted):
        assert len(quantize(source, out, reduce_range=True).quantized) == 3
        assert distance(on_peer(out, feeds), on_peer(dense(), feeds)) < 0.05


def test_calibration_methods_clip_what_they_should():
    proto = model("g (float[n, 64] x) => (float[n, 64] y) { y = MatMul(x, w) }", w=weights(64, 64))
    x = np.random.default_rng(0).laplace(size=(20000, 64)).astype(np.float32)

    def found(**options):
        return calibrate(prepare(proto), [{"x": x}], Settings("static", per_channel=False, **options), 1)["x"]

    def squared_error(low, high):
        step = (high - low) / 255
        return np.square(np.clip(np.rint(x / step) * step, low, high) - x).mean()

    whole, most, best = found(), found(calibration="percentile", percentile=99), found(calibration="mse")
    assert (whole.low, whole.high) == (x.min(), x.max())
    assert (most.low, most.high) == pytest.approx(tuple(np.percentile(x, [1, 99])), abs=0.02)
    assert squared_error(best.low, best.high) < 1.03 * min(squared_error(-end, end) for end in range(6, 15))
    assert squared_error(best.low, best.high) < 0.8 * squared_error(whole.low, whole.high)


@pytest.mark.parametrize("window", [(), (1, 1)])
def test_loud_channels_do_not_drown_the_rest(window, out):
    gains = np.where(np.arange(64) % 16, 1, 50).astype(np.float32).reshape(-1, *window)
    w = weights(64, 64, *window) / (gains if window else gains[:, None])
    sizes = ", 1, 1" * bool(window)
    text = f"g (float[n, 64{sizes}] x) => (float[n, 64{sizes}] y) {{ y = {'Conv' if window else 'MatMul'}(x, w) }}"
    data = [{"x": floats(256, 64, *window, seed=seed) * gains} for seed in range(5)]
    quantize(proto := model(text, w=w), out, data=data[1:])
    require_sound(proto, out, data[0], 0.12)
    quantize(proto, out, mode="dynamic")  # That has one scale for all channels.
    assert distance(on_ferrule(out, data[0]), on_peer(proto, data[0])) > 0.24


def test_the_mean_error_is_taken_back(out):
    """One loud sample makes the steps so coarse that the others' inputs round to zero, always downward."""
    text = "g (float[n, 32] x) => (float[n, 8] y) { y = Gemm(x, w, b) }"
    proto = model(text, w=np.abs(weights(32, 8)), b=floats(8))
    data = [{"x": np.abs(feeds["x"]) / 10} for feeds in samples(8, 32, count=17)]
    data[0]["x"][0, 0] = 255
    quantize(proto, out, data=data[:-1])
    lost = on_peer(proto, data[-1]) - floats(8)
    assert abs((on_ferrule(out, data[-1]) - on_peer(proto, data[-1])).mean()) < lost.mean() / 4


def test_a_bias_beside_vanishing_weights_survives(out):
    w = weights(16, 32)
    w[0], w[1] = 0, w[1] * 1e-12
    proto = model("g (float[n, 32] x) => (float[n, 16] y) { y = Gemm <transB = 1> (x, w, b) }", w=w, b=floats(16) + 3)
    quantize(proto, out, data=samples(16, 32))
    feeds = {"x": floats(4, 32)}
    np.testing.assert_allclose(on_ferrule(out, feeds)[:, :2], on_peer(proto, feeds)[:, :2], rtol=1e-5)


def test_a_tensor_that_the_samples_leave_at_zero_is_scaled_by_each_run(out):
    assert quantize(dense(), out, data=[{"x": np.zeros((2, 40), np.float32)}]).quantized["first"] == "dynamic"


def fragile():
    """The middle layer's weights have an outlier in each column, on an input that is always zero."""
    middle, first = weights(32, 32, seed=1), weights(32, 32)
    middle[0], first[:, 0] = 30, 0
    text = """g (float[n, 32] x) => (float[n, 32] y)
        { [first] a = MatMul(x, w1) [middle] b = MatMul(a, w2) [last] y = MatMul(b, w3) }"""
    return model(text, w1=first, w2=middle, w3=weights(32, 32, seed=2))


@pytest.mark.parametrize("mode", ["static", "dynamic", "weights"])
def test_a_limit_spares_the_layer_that_hurts(mode, out):
    report = quantize(fragile(), out, mode=mode, data=samples(16, 32), max_error=0.04)
    assert report.in_float == {"middle": "too large an error"} and next(iter(report.sensitivity)) == "middle"
    assert report.error <= 0.04 < report.first_error and "middle: an error of" in str(report)
    feeds = {"x": floats(64, 32)}
    assert distance(on_ferrule(out, feeds), on_peer(fragile(), feeds)) < 0.04


def test_a_limit_that_no_layer_meets(out):
    with pytest.warns(UserWarning, match="all are in float"):
        report = quantize(dense(), out, data=samples(4, 40, count=2), max_error=1e-5)
    assert not report.quantized and report.error < 1e-5 and "QuantizeLinear" not in op_types(out)


def test_excluded_layers_and_the_time(out):
    report = quantize(dense(), out, mode="dynamic", validation=samples(4, 40), exclude=["second"], timing=True)
    assert report.in_float == {"second": "excluded"} and op_types(out).count("MatMul") == 1
    assert re.search(r"time +\S+ ms -> \S+ ms", str(report))


def test_a_generator_may_refill_its_array(tmp_path, out):
    def refilling():
        x = np.empty((4, 40), np.float32)
        for feeds in samples(4, 40):
            x[:] = feeds["x"]
            yield {"x": x}

    quantize(dense(), out, data=refilling())
    quantize(dense(), other := tmp_path / "other.onnx", data=samples(4, 40))
    assert out.read_bytes() == other.read_bytes()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"mode": "int8"}, UnsupportedError, "choose from dynamic, static, weights"),
        ({"mode": "static", "bits": 4}, UnsupportedError, "choose the mode 'weights'"),
        ({"block_size": 7}, UnsupportedError, "block_size=7"),
        ({"mode": "static"}, FeedError, "no samples"),
        ({"max_error": 0.1}, FeedError, "needs samples"),
        ({"max_error": float("nan")}, UnsupportedError, "above 0"),
        ({"data": []}, FeedError, "data is empty"),
        ({"data": floats(3, 40)}, FeedError, "dict of inputs"),
        ({"data": [{"z": floats(3, 40)}]}, FeedError, "sample 0"),
        ({"data": [{"x": np.full((1, 40), np.nan, np.float32)}]}, FeedError, "infinite or NaN"),
        ({"exclude": "frist"}, FeedError, "first"),
        ({"exclude": ["first", "second", "third"]}, UnsupportedError, "can be quantised"),
    ],
)
def test_bad_options_leave_the_old_file(options, error, message, out):
    out.write_bytes(b"old")
    with pytest.raises(error, match=message):
        quantize(dense(), out, **options)
    assert out.read_bytes() == b"old"


def test_bad_files(tmp_path, out):
    onnx.save(dense(), source := tmp_path / "model.onnx")
    for destination, message in [
        (source, "would be lost"),
        (tmp_path / "a.ferrule", ".onnx"),
        (out / "a.onnx", "folder"),
    ]:
        with pytest.raises(UnsupportedError, match=message):
            quantize(source, destination)
    quantize(source, out)
    with pytest.raises(UnsupportedError, match="none has constant float32 weights"):
        quantize(out, tmp_path / "again.onnx")
    with pytest.raises(ModelError, match="truncated"):
        quantize(source.read_bytes()[:500], out)
