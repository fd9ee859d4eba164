import numpy as np
import pytest
from support.onnx_ops.layers import fused_conv, skip_norm
from support.onnx_ops.samples import DEVICES, Draw, Sample, assert_close, check, onnx_runtime, seeds


def activation(op, draw):
    x, bias = draw.normal(draw.batch, draw.length, 6) * 3, draw.weights(6)
    if op == "QuickGelu":
        return Sample("ms.QuickGelu", x, alpha=draw.maybe(1.0))
    return Sample(f"ms.{op}", x, {"Gelu": None, "BiasGelu": bias, "FastGelu": draw.maybe(bias)}[op])


def fused_matmul(draw):
    flags = {name: draw.pick(0, 1) for name in ("transA", "transB", "transBatchA", "transBatchB")}
    operands = []
    for side, shape in (("A", (draw.length, 4)), ("B", (4, 5))):
        x = draw.normal(draw.batch, 2, *shape)
        x = x.swapaxes(2, 3) if flags[f"trans{side}"] else x
        operands.append(np.moveaxis(x, 2, 0) if flags[f"transBatch{side}"] else x)
    return Sample("ms.FusedMatMul", *operands, alpha=draw.maybe(0.3), **flags)


def fused_gemm(draw):
    name, count = draw.pick(("Relu", 0), ("Tanh", 0), ("Softplus", 0), ("LeakyRelu", 1), ("Elu", 1), ("HardSigmoid", 2))
    parameters = dict([("activation_alpha", 0.3), ("activation_beta", 0.4)][:count])
    inputs = [draw.normal(draw.batch, 4), draw.weights(5, 4), draw.maybe(draw.weights(5))]
    return Sample("ms.FusedGemm", *inputs, transB=1, alpha=0.7, beta=2.0, activation=name, **parameters)


def simplified_norm(draw):
    axis, x = draw.pick(-1, 1), draw.normal(draw.batch, 3, 8)
    return Sample("SimplifiedLayerNormalization", x, draw.weights(*x.shape[axis:]), axis=axis, outputs=2, opset=13)


def embed_norm(draw):
    shape, segments = (draw.batch, draw.length), draw.pick(0, 1)
    return Sample(
        "ms.EmbedLayerNormalization",
        *(draw.integers(0, 9, *shape), draw.integers(0, 1, *shape) if segments else None),
        *(draw.weights(10, 8), draw.weights(12, 8), draw.weights(2, 8) if segments else None),
        *(draw.weights(8), draw.weights(8), draw.maybe(draw.integers(0, 1, *shape))),
        draw.maybe(draw.integers(0, 11, draw.pick(1, draw.batch), draw.length)),
        outputs=3,
    )


def quantized_embed_norm(draw):
    shape = (draw.batch, draw.length)
    return Sample(
        "ms.QEmbedLayerNormalization",
        *(draw.integers(0, 9, *shape), draw.integers(0, 1, *shape)),
        *(draw.stored_codes(np.uint8, *sizes) for sizes in [(10, 8), (12, 8), (2, 8), (8,), (8,)]),
        draw.maybe(draw.integers(0, 1, *shape)),
        *(draw.scales() for _ in range(5)),
        *(draw.stored_codes(np.uint8) for _ in range(5)),
        outputs=2,
    )


@seeds(2)
@pytest.mark.parametrize("op", ["Gelu", "BiasGelu", "FastGelu", "QuickGelu"])
def test_activations(op, device, seed):
    check(lambda draw: activation(op, draw), device, seed)


@seeds(8)
@pytest.mark.parametrize(
    "make", [fused_matmul, fused_gemm, fused_conv, skip_norm, simplified_norm, embed_norm, quantized_embed_norm]
)
def test_products_and_norms(make, device, seed):
    check(make, device, seed)


# ONNX Runtime has the rest only for GPUs, so they are compared with their definitions.


@pytest.mark.parametrize("device", DEVICES)
def test_bias_add_and_bias_split_gelu(device):
    draw = Draw(0, 1, 1)
    (x, skip), bias = draw.normal(2, 2, 5, 6), draw.normal(6)
    assert_close(Sample("ms.BiasAdd", x, bias, skip).run(device), [x + bias + skip])
    value, gate = np.split(x + bias, 2, -1)
    assert_close(Sample("ms.BiasSplitGelu", x, bias).run(device), [value * onnx_runtime(Sample("Gelu", gate))[0]])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("channels_last", [0, 1])
def test_group_norm(device, channels_last):
    draw = Draw(0, 1, 1)
    x, (scale, shift) = draw.normal(2, 3, 4, 6), draw.normal(2, 6)
    groups = x.reshape(2, 12, 2, 3)
    unit = (groups - groups.mean((1, 3), keepdims=True)) / np.sqrt(groups.var((1, 3), keepdims=True) + 1e-5)
    y = unit.reshape(x.shape) * scale + shift
    x, y = (np.moveaxis(value, 3, 3 if channels_last else 1) for value in (x, y / (1 + np.exp(-y))))
    sample = Sample("ms.GroupNorm", x, scale, shift, groups=2, activation=1, channels_last=channels_last)
    assert_close(sample.run(device), [y])
