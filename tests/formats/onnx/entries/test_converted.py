"""Experimental ops, ops of opsets below 7, and those that converters take from ONNX Runtime."""

import numpy as np
import pytest
from support.onnx_ops.samples import DEVICES, Draw, Sample, Stored, assert_close, check, onnx_runtime, seeds

import ferrule
from ferrule.errors import IndexRangeError, ShapeError, UnsupportedError


def stored(*values, dtype=np.int64):
    return Stored(np.array(values, dtype))


def image(draw):
    return draw.normal(draw.batch, 3, draw.length + 3, 6)


def rows(draw):
    return draw.normal(draw.batch, draw.length)


def crop_and_resize(draw):
    boxes = np.float32([[0, 0, 1, 1], *draw.data.uniform(-0.2, 1.2, (draw.length, 4))])
    size, images = stored(draw.pick(1, 4), 7, dtype=np.int32), draw.integers(0, draw.batch - 1, len(boxes))
    options = {"mode": draw.pick("bilinear", "nearest"), "extrapolation_value": 9.0}
    return Sample("ms.CropAndResize", image(draw), boxes, images, size, **options)


def inverse(draw):
    size = draw.length
    shuffled = np.eye(size, dtype=np.float32)[::-1] * 6  # With zeros on the diagonal, which need pivoting.
    return Sample(
        "ms.Inverse",
        shuffled + draw.normal(*draw.pick((), (draw.batch, 2)), size, size) * (1 - np.eye(size, dtype=np.float32)),
    )


CASES = {
    "Affine": lambda d: Sample("Affine", rows(d), alpha=d.maybe(0.3), beta=2.0, opset=d.pick(1, 9)),
    "Crop": lambda d: Sample("Crop", image(d), border=[1, 2, 0, 1], scale=d.maybe([3, 2]), opset=7),
    "DynamicSlice": lambda d: Sample(
        "DynamicSlice", image(d), np.array([1, -4]), np.array([99, -1]), d.maybe(stored(0, 2)), opset=9
    ),
    "ImageScaler": lambda d: Sample("ImageScaler", image(d), bias=[1.0, -2.0, 3.0], scale=d.maybe(0.5), opset=7),
    "ParametricSoftplus": lambda d: Sample("ParametricSoftplus", rows(d) * 9, alpha=0.3, beta=2.0, opset=7),
    "Scale": lambda d: Sample("Scale", rows(d), scale=0.3, opset=7),
    "ScaledTanh": lambda d: Sample("ScaledTanh", rows(d), alpha=0.3, beta=2.0, opset=7),
    "MeanVarianceNormalization": lambda d: Sample(
        "MeanVarianceNormalization", image(d), across_channels=d.pick(0, 1), normalize_variance=d.pick(0, 1), opset=6
    ),
    "CDist": lambda d: Sample(
        "ms.CDist", d.normal(d.batch, 9), d.weights(5, 9), metric=d.pick("euclidean", "sqeuclidean")
    ),
    "CropAndResize": crop_and_resize,
    "Inverse": inverse,
    "ExpandDims": lambda d: Sample("ms.ExpandDims", rows(d), Stored(np.array(d.pick(0, 2, -1, -2), np.int32))),
    "ConvTransposeWithDynamicPads": lambda d: Sample(
        "ms.ConvTransposeWithDynamicPads",
        image(d),
        d.weights(3, 2, 3, 3),
        np.array([1, 0, 0, 2]),
        d.maybe(d.weights(2)),
        strides=[2, 1],
    ),
    "MatMulInteger16": lambda d: Sample(
        "ms.MatMulInteger16", d.codes(np.int16, d.batch, 3), d.codes(np.int16, 3, d.length)
    ),
    "NhwcMaxPool": lambda d: Sample(
        "ms.NhwcMaxPool",
        d.codes(d.pick(np.int8, np.uint8), d.batch, 6, d.length, 4),
        kernel_shape=[3, 2],
        strides=[2, 1],
        pads=[1, 0, 1, 1],
    ),
    "MurmurHash3": lambda d: Sample(
        "ms.MurmurHash3",
        (rows(d) * 1e8).astype(d.pick(np.int32, np.int64, np.float32, np.float64)),
        seed=d.pick(0, 42, -3),
        positive=d.pick(0, 1),
    ),
    "UnfoldTensor": lambda d: Sample("ms.UnfoldTensor", image(d), size=3, dim=d.pick(2, -1), step=d.pick(1, 2)),
    "Range": lambda d: Sample("ms.Range", np.int32(1), np.int32(d.length + 4), d.maybe(np.int32(2))),
    "Pad": lambda d: Sample("ms.Pad", rows(d), stored(1, 0, 0, 2), mode=d.pick("constant", "edge")),
    "Trilu": lambda d: Sample("ms.Trilu", rows(d), d.maybe(np.int64(1)), upper=d.pick(0, 1)),
    "GridSample": lambda d: Sample("ms.GridSample", image(d), d.normal(d.batch, 2, 3, 2), align_corners=d.pick(0, 1)),
    "GatherND": lambda d: Sample("ms.GatherND", image(d), d.integers(0, 1, d.length, 2)),
}


@seeds(4)
@pytest.mark.parametrize("name", CASES)
def test_agrees_with_onnx_runtime(name, device, seed):
    check(CASES[name], device, seed)


def test_opsets_below_seven():
    draw = Draw(0, 2, 5)
    x, window = image(draw), {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1]}
    unary = """Abs Ceil Elu Exp Flatten Floor GlobalAveragePool GlobalLpPool GlobalMaxPool HardSigmoid Hardmax Identity
        LeakyRelu LogSoftmax LpNormalization Neg Reciprocal Relu Selu Shape Sigmoid Size Softmax Softplus Softsign Tanh
        ThresholdedRelu Transpose ArgMax ReduceL2 ReduceMean ReduceLogSumExp"""
    samples = [Sample(op, x, opset=6) for op in unary.split()]
    samples += [Sample(op, x, x * x, -x, opset=6) for op in ("Max", "Min", "Mean", "Sum")]
    samples += [
        Sample("Cast", x, to=6, opset=6),
        Sample("Clip", x, min=-0.5, opset=6),
        Sample("Concat", x, -x, axis=2, opset=4),
        Sample("Conv", x, draw.weights(4, 3, 3, 2), opset=1, **window),
        Sample("ConvTranspose", x, draw.weights(3, 4, 3, 2), strides=[2, 2], opset=1, **window),
        Sample("Gather", x, stored(2, 0), axis=1, opset=1),
        Sample("InstanceNormalization", x, draw.weights(3), draw.weights(3), opset=6),
        Sample("LpPool", x, p=3, opset=2, **window),
        Sample("LRN", x, size=3, opset=1),
        Sample("MatMul", x, draw.weights(6, 2), opset=1),
        Sample("MaxPool", x, opset=1, **window),
        Sample("Pad", x, pads=[0, 0, 1, 2, 0, 0, 2, 1], mode="reflect", opset=2),
        Sample("Reshape", x, shape=[0, -1], opset=1),
        Sample("Reshape", x, stored(0, -1), opset=5),
        Sample("Slice", x, starts=[1], ends=[-1], axes=[2], opset=1),
        Sample("SpaceToDepth", x, blocksize=2, opset=1),
        Sample("Split", x, axis=1, split=[1, 2], outputs=2, opset=2),
        Sample("Tile", x, stored(1, 2, 1, 2), opset=6),
        Sample("TopK", x, k=2, outputs=2, opset=1),
        Sample("Unsqueeze", x, axes=[1], opset=1),
    ]
    for sample in samples:
        assert_close(sample.run("reference"), onnx_runtime(sample))


def test_unique_keeps_the_order():
    sample = Sample("ms.Unique", np.float32([3, 1, 3, 2, 1, 3]), outputs=3)
    assert_close(sample.run("cpu"), onnx_runtime(sample))


def test_strings_are_hashed_and_the_model_can_be_saved(tmp_path):
    sample = Sample("ms.MurmurHash3", np.array(["", "a", "ab", "abc", "four", "Où est la gare"], object), seed=7)
    ferrule.save(ferrule.load(sample.model()), tmp_path / "a.ferrule")
    program = ferrule.compile(ferrule.load(tmp_path / "a.ferrule"))
    assert program.run(sample.feeds)["y0"].tolist() == onnx_runtime(sample)[0].tolist()


@pytest.mark.parametrize("device", DEVICES)
def test_ops_that_onnx_runtime_has_only_on_gpus(device):
    draw = Draw(0, 2, 5)
    x, weights, bias = draw.normal(2, 5, 6, 4), draw.normal(3, 2, 2, 4), draw.normal(4)
    (wanted,) = onnx_runtime(Sample("Conv", np.moveaxis(x, 3, 1), np.moveaxis(weights, 3, 1), pads=[1, 0, 0, 1]))
    assert_close(Sample("ms.NhwcConv", x, weights, pads=[1, 0, 0, 1]).run(device), [np.moveaxis(wanted, 1, 3)])
    matrix = draw.normal(4, 4)
    wanted = onnx_runtime(Sample("ms.FastGelu", x @ matrix, bias))
    assert_close(Sample("ms.GemmFastGelu", x, matrix, bias).run(device), wanted)
    skip, (scale, shift) = draw.normal(2, 4), draw.normal(2, 4)
    total = x + skip[:, None, None] + bias
    (wanted,) = onnx_runtime(Sample("GroupNormalization", np.moveaxis(total, 3, 1), scale, shift, num_groups=2))
    sample = Sample("ms.SkipGroupNorm", x, scale, shift, skip, bias, groups=2, activation=0, outputs=2)
    assert_close(sample.run(device), [np.moveaxis(wanted, 1, 3), total])
    assert_close(Sample("MemcpyToHost", x).run(device), [x])
    assert_close(
        Sample("Tile", x, Stored(np.int64(3)), Stored(np.int64(1)), opset=1).run(device), [np.tile(x, (1, 3, 1, 1))]
    )


@pytest.mark.parametrize("device", DEVICES)
def test_what_does_not_fit_is_refused(device):
    draw = Draw(0, 2, 5)
    with pytest.raises(ShapeError, match="Crop"):
        Sample("Crop", image(draw), border=[4, 0, 0, 0], scale=[2, 3], opset=7).run(device)
    sample = crop_and_resize(draw)
    sample.feeds["x2"][0] = -1
    with pytest.raises(IndexRangeError, match="CropAndResize"):
        sample.run(device)


@pytest.mark.parametrize(
    ("op", "domain", "advice"),
    [("WhisperBeamSearch", "com.microsoft", "decoder alone"), ("Conv", "com.microsoft.nchwc", "ORT_ENABLE_EXTENDED")],
)
def test_refusals_name_the_way_out(op, domain, advice):
    sample = Sample(op, np.ones(1, np.float32))
    sample.node.domain = domain
    with pytest.raises(UnsupportedError, match=advice):
        sample.run("reference")
