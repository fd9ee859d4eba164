import ml_dtypes
import numpy as np
import pytest
from onnx import helper
from support.onnx_ops.layers import product
from support.onnx_ops.samples import DEVICES, Draw, Sample, Stored, assert_close, check, onnx_reference, seeds

from ferrule.errors import ShapeError, UnsupportedError
from ferrule.formats.onnx.entries.contrib.gguf import FORMATS


def grid(draw):
    """A shape, the shape of its scale, and the attributes that relate them."""
    shape, axis = (draw.batch, 7, 6), draw.pick(1, 2, -1)
    block = draw.pick(2, 4)
    blocked = list(shape)
    blocked[axis] = -(-shape[axis] // block)
    return shape, *draw.pick(((), {}), ((shape[axis],), {"axis": axis}), (blocked, {"axis": axis, "block_size": block}))


@seeds(12)
def test_quantize(device, seed):
    def make(draw):
        (shape, scales, attributes), dtype = grid(draw), draw.pick(np.int8, np.uint8, np.int16, np.uint16)
        scale = 2.0 ** draw.integers(-8, -2, *scales, dtype=np.float32)  # Powers of two make many exact ties.
        x = draw.integers(-900, 900, *shape, dtype=np.float32) / 128
        return Sample("QuantizeLinear", x, scale, draw.maybe(draw.codes(dtype, *scales)), **attributes)

    check(make, device, seed)


@seeds(12)
def test_dequantize(device, seed):
    def make(draw):
        (shape, scales, attributes), dtype = grid(draw), draw.pick(np.int8, np.uint8, np.int16, np.uint16)
        zero = draw.maybe(draw.codes(dtype, *scales))
        return Sample("DequantizeLinear", draw.codes(dtype, *shape), draw.normal(*scales), zero, **attributes)

    check(make, device, seed, tolerance=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shift", [-9, 0, 9, None])
def test_dynamic_quantize(device, shift):
    def make(draw):
        x = draw.normal(draw.batch, draw.length)
        return Sample("DynamicQuantizeLinear", x * 0 if shift is None else x + shift, outputs=3)

    check(make, device, 0, tolerance=0)


def test_a_scale_of_the_wrong_length_is_refused():
    with pytest.raises(ShapeError, match=r"along axis 1 must have the shape \[4\]"):
        Sample("QuantizeLinear", np.ones((3, 4), np.float32), np.ones(3, np.float32)).run("reference")


@seeds(8)
@pytest.mark.parametrize(
    "op", ["MatMulInteger", "QLinearMatMul", "ms.MatMulIntegerToFloat", "ms.DynamicQuantizeMatMul", "ms.QGemm"]
)
def test_products(op, device, seed):
    check(lambda draw: product(op, draw), device, seed)


@pytest.mark.parametrize("device", DEVICES)
def test_a_vector_of_zero_points_for_the_left_operand_runs_along_rows(device):
    draw = Draw(0, 1, 1)
    a, b, zeros = draw.codes(np.int8, 4, 4), draw.codes(np.int8, 4, 4), draw.codes(np.int8, 4)
    assert_close(Sample("MatMulInteger", a, b, zeros).run(device), [(a.astype(np.int32) - zeros[:, None]) @ b])


@seeds(8)
@pytest.mark.parametrize("op", ["ConvInteger", "QLinearConv", "ms.QLinearConv"])
def test_convolutions(op, device, seed):
    def make(draw):
        groups, rank, last = draw.pick(1, 2), draw.pick(1, 2), op[0] == "m"
        window = {"group": groups, "strides": [draw.pick(1, 2)] * rank}
        window |= draw.pick({"auto_pad": "SAME_LOWER"}, {"pads": [1] * rank + [2] * rank, "dilations": [2] * rank})
        x, x_zero = draw.codes(np.uint8, draw.batch, 4, *[draw.length] * rank), draw.stored_codes(np.uint8)
        stored = np.uint8 if op == "ConvInteger" else draw.pick(np.int8, np.uint8)
        weights, weight_zero = (
            draw.stored_codes(stored, 6, 4 // groups, *[3] * rank),
            draw.stored_codes(stored, spread=5),
        )
        if op == "ConvInteger":
            return Sample(op, x, weights, draw.maybe(x_zero), draw.maybe(weight_zero), **window)
        return Sample(
            op,
            *(np.moveaxis(x, 1, -1) if last else x, draw.scales(), x_zero),
            *(weights, draw.scales(*draw.pick((), (6,))), weight_zero),
            *(
                draw.scales(about=0.2),
                draw.stored_codes(np.uint8),
                draw.maybe(draw.stored_codes(np.int32, 6, spread=999)),
            ),
            channels_last=1 if last else None,
            **window,
        )

    check(make, device, seed)


def qlinear(name, draw):
    dtype = draw.pick(np.int8, np.uint8)

    def operand(*shape):
        return draw.codes(dtype, *shape), draw.scales(), draw.stored_codes(dtype)

    shape = (draw.batch, 4, draw.length, 6)
    x, result = operand(*shape), (draw.scales(about=0.04), draw.stored_codes(dtype))
    match name:
        case "Add" | "Mul":
            return (*x, *operand(*draw.pick(shape, (6,))), *result), {}
        case "Sigmoid" | "LeakyRelu":
            return (*x, *result), {"alpha": 0.3} if name == "LeakyRelu" else {}
        case "Softmax":
            unit = (Stored(np.array(1 / 256, np.float32)), Stored(np.array(np.iinfo(dtype).min, dtype)))
            return (*x, *unit), {"axis": draw.pick(1, -1)}
        case "Concat":
            return (*result, *x, *operand(*shape)), {"axis": draw.pick(1, -2)}
        case "Where":
            return (draw.normal(*shape) > 0, *x, *operand(*shape), *result), {}
        case "GlobalAveragePool":
            return (*x, *result), {"channels_last": draw.pick(0, 1)}
    window = {"kernel_shape": [3, 2], "strides": [2, 1], "pads": draw.maybe([1, 0, 1, 1])}
    return (*x, *result), window | {"channels_last": draw.pick(0, 1), "count_include_pad": draw.pick(0, 1)}


@seeds(4)
@pytest.mark.parametrize(
    "name", ["Add", "Mul", "Sigmoid", "LeakyRelu", "Softmax", "Concat", "Where", "AveragePool", "GlobalAveragePool"]
)
def test_the_qlinear_family(name, device, seed):
    def make(draw):
        inputs, attributes = qlinear(name, draw)
        sample = Sample(f"ms.QLinear{name}", *inputs, **attributes)
        if name == "Softmax":
            sample.node.attribute.append(helper.make_attribute("opset", draw.pick(11, 13)))
        return sample

    check(make, device, seed, steps=1)


@pytest.mark.parametrize("device", DEVICES)
def test_ties_in_a_quantized_sum_fall_as_in_onnx_runtime(device):
    def make(draw):
        operands = [(draw.codes(np.uint8, 64), np.float32(0.25), np.uint8(128)) for _ in "ab"]
        return Sample("ms.QLinearAdd", *operands[0], *operands[1], np.float32(0.5), np.uint8(127))

    check(make, device, 0)


@seeds(16)
def test_matmul_with_packed_weights(device, seed):
    def make(draw):
        bits, block, depth, width = draw.pick(2, 4, 4, 8), draw.pick(16, 32), draw.pick(32, 40, 96), draw.pick(3, 16)
        blocks = -(-depth // block)
        packed = draw.stored_codes(np.uint8, width, blocks, block * bits // 8, spread=128)
        zeros = draw.maybe(draw.stored_codes(np.uint8, width, -(-blocks * bits // 8), spread=128))
        groups = None
        if bits == 4 and draw.pick(0, 1):
            zeros = draw.maybe(draw.scales(width, blocks, about=4))
            groups = draw.maybe(Stored(draw.options.integers(0, blocks, depth, np.int32))) if depth == 96 else None
        inputs = (packed, draw.scales(width, blocks), zeros, groups, draw.maybe(draw.weights(width)))
        x = draw.normal(draw.batch, draw.length, depth)
        return Sample("ms.MatMulNBits", x, *inputs, K=depth, N=width, bits=bits, block_size=block)

    check(make, device, seed)


@pytest.mark.parametrize("device", DEVICES)
def test_packed_zero_points_follow_group_indices(device):
    """ONNX Runtime's CPU kernel drops the zero points in this case, so the definition is the oracle."""
    operands = (np.zeros((1, 2, 8), np.uint8), np.float32([[1, 100]]), np.uint8([[0x21]]), np.int32([0, 1] * 16))
    sample = Sample("ms.MatMulNBits", np.eye(32, dtype=np.float32), *operands, K=32, N=1, block_size=16)
    assert_close(sample.run(device), [np.float32([[-1], [-200]] * 16)], 0)


@seeds(12)
def test_gather_block_quantized(device, seed):
    def make(draw):
        dtype, bits, axes = draw.pick(np.uint8, ml_dtypes.int4, ml_dtypes.uint4), 4, (0, 1)
        if dtype == np.uint8:
            bits = draw.pick(2, 4, 8)
            shapes = [(20, 48 * bits // 8), (20, 3), (20, -(-3 * bits // 8))]
        else:
            axes = (draw.pick(0, 1), draw.pick(0, 1))
            shapes = [(20, 40), *[[(2, 40), (20, 3)][axes[1]]] * 2]
        data, zeros = (Stored(draw.options.integers(0, 256, shape).astype(dtype)) for shape in shapes[::2])
        inputs = (data, draw.integers(-22, 21, draw.batch, draw.length), draw.scales(*shapes[1]), draw.maybe(zeros))
        return Sample(
            "ms.GatherBlockQuantized", *inputs, bits=bits, block_size=16, gather_axis=axes[0], quantize_axis=axes[1]
        )

    check(make, device, seed)


@seeds(12)
def test_pack_and_unpack(device, seed):
    draw = Draw(seed, 1, 1)
    code = draw.pick({"bits": draw.pick(*range(1, 9))}, {"radix": draw.pick(3, 200), "group_size": draw.pick(1, 5, 8)})
    codes = draw.integers(0, code.get("radix", 2 ** code.get("bits", 0)) - 1, 11, 13, dtype=np.uint8)
    options = {"axis": draw.pick(0, -1), "opset": 29, **code}
    packing = Sample("Pack", codes, output_type=draw.pick(2, 12), **options)
    assert_close(packed := packing.run(device), onnx_reference(packing))
    assert_close(Sample("Unpack", *packed, np.int64(codes.shape[options["axis"]]), **options).run(device), [codes])


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Random bytes make infinite scales.
def test_gguf_formats(format):
    elements, width, _ = FORMATS[format]
    data = Draw(0, 1, 1).codes(np.uint8, 24 * width)
    sample = Sample("DequantizePacked", data, format=format, shape=[12, 2 * elements], opset=29)
    np.testing.assert_array_equal(sample.run("reference")[0], onnx_reference(sample)[0])


def test_a_gguf_format_with_a_code_book_is_refused():
    sample = Sample("DequantizePacked", np.zeros(50, np.uint8), format="gguf:iq1_s", shape=[256], opset=29)
    with pytest.raises(UnsupportedError, match="iq1_s"):
        sample.run("reference")
