"""One use of each op at a size that a real model might give it, for `op_sweep.py`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

rng = np.random.default_rng(0)
ML, MICROSOFT = "ai.onnx.ml", "com.microsoft"


@dataclass
class Stored:
    array: np.ndarray


class Case:
    """`name` is the op, then perhaps a space and what sets this case apart. Inputs are fed unless they are `Stored`."""

    def __init__(self, name: str, *inputs, outputs: int = 1, domain: str = "", opset: int = 24, **attributes) -> None:
        self.op, self.name = name.split()[0], name if domain != MICROSOFT else f"{name} (contrib)"
        self.inputs, self.outputs, self.domain, self.opset, self.attributes = inputs, outputs, domain, opset, attributes

    @property
    def feeds(self) -> dict:
        return {f"x{n}": x for n, x in enumerate(self.inputs) if x is not None and not isinstance(x, Stored)}

    def model(self) -> bytes:
        names = ["" if x is None else f"x{n}" for n, x in enumerate(self.inputs)]
        results = [f"y{n}" for n in range(self.outputs)]
        attributes = {name.removesuffix("_"): value for name, value in self.attributes.items()}
        node = helper.make_node(self.op, names, results, domain=self.domain, **attributes)
        stored = [numpy_helper.from_array(x.array, f"x{n}") for n, x in enumerate(self.inputs) if isinstance(x, Stored)]
        declared = [helper.make_value_info(name, _type_of(x)) for name, x in self.feeds.items()]
        graph = helper.make_graph([node], self.op, declared, map(helper.make_empty_tensor_value_info, results), stored)
        opsets = {"": self.opset, ML: 5 if self.op == "TreeEnsemble" else 3, MICROSOFT: 1}
        imports = [helper.make_opsetid(*pair) for pair in opsets.items()]
        return helper.make_model(graph, opset_imports=imports, ir_version=10).SerializeToString()


def _type_of(value) -> onnx.TypeProto:
    if isinstance(value, list):
        return helper.make_sequence_type_proto(_type_of(value[0]))
    if isinstance(value, dict):
        return helper.make_map_type_proto(onnx.TensorProto.INT64, _type_of(np.float32(0)))
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)


def f(*shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32)


def u(*shape: int, low: float = 0.05, high: float = 0.95) -> np.ndarray:
    return rng.uniform(low, high, shape).astype(np.float32)


def i(high: int, *shape: int, dtype=np.int64) -> np.ndarray:
    return rng.integers(0, high, shape).astype(dtype)


def w(*shape: int) -> Stored:
    return Stored(f(*shape) / 20)


def s(value, dtype=None) -> Stored:
    array = np.asarray(value, dtype)
    return Stored(array.astype(np.float32) if array.dtype == np.float64 else array)


def byte(*shape: int) -> np.ndarray:
    return i(256, *shape, dtype=np.uint8)


def signed(*shape: int) -> Stored:
    return Stored(rng.integers(-64, 64, shape).astype(np.int8))


def words(*shape: int) -> np.ndarray:
    return np.char.add("word", i(5000, *shape).astype(str)).astype(object)


def boxes(count: int) -> np.ndarray:
    return np.hstack([corner := u(count, 2, high=400), corner + u(count, 2, low=20, high=200)])


IMAGE, TOKENS = (1, 64, 112, 112), (4, 256, 768)
SCALE, ZERO = s(0.05), s(128, np.uint8)


def elementwise() -> Iterator[Case]:
    for op in str.split("Abs Asinh Atan Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid Identity IsInf IsNaN"):
        yield Case(op, f(*TOKENS))
    for op in str.split("LeakyRelu Neg Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Tan Tanh"):
        yield Case(op, f(*TOKENS))
    yield from (Case(op, f(*TOKENS)) for op in ("ThresholdedRelu", "Dropout", "HardSwish", "Mish"))
    yield from (Case(op, u(*TOKENS)) for op in ["Acos", "Asin", "Atanh", "Log", "Reciprocal", "Sqrt"])
    yield Case("Acosh", u(*TOKENS) + 1)
    for op in str.split("Add Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mul Pow Sub Sum"):
        yield Case(op, u(*TOKENS), u(*TOKENS))
    yield Case("Pow square", f(*TOKENS), s(2.0))
    yield Case("Mod", i(9999, *TOKENS), s(7))
    yield Case("Mod of floats", f(*TOKENS), u(*TOKENS), fmod=1)
    yield Case("Div of integers", i(9999, *TOKENS), i(99, *TOKENS) + 1)
    yield from (Case(op, f(*TOKENS) > 0, f(*TOKENS) > 0) for op in ("And", "Or", "Xor"))
    yield from (Case(op, byte(*TOKENS), byte(*TOKENS)) for op in ("BitwiseAnd", "BitwiseOr", "BitwiseXor"))
    yield Case("Not", f(*TOKENS) > 0)
    yield Case("BitwiseNot", byte(*TOKENS))
    yield Case("BitShift", byte(*TOKENS), s(4, np.uint8), direction="RIGHT")
    yield Case("BitCast", f(*TOKENS), to=6, opset=26)
    yield Case("Cast", f(*TOKENS), to=10)
    yield Case("Cast to integers", f(*TOKENS), to=7)
    yield Case("Clip", f(*TOKENS), s(0.0), s(6.0))
    yield Case("PRelu", f(*IMAGE), w(64, 1, 1))
    yield Case("Where", f(*TOKENS) > 0, f(*TOKENS), f(*TOKENS))


def reductions() -> Iterator[Case]:
    for op in ["L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"]:
        yield Case(f"Reduce{op}", u(*TOKENS), s([2]))
    yield Case("ReduceSum across rows", f(*TOKENS), s([1]))
    yield Case("ReduceMax of all", f(*TOKENS))
    yield from (Case(op, f(16, 50_000), axis=1) for op in ("ArgMax", "ArgMin"))
    yield Case("ArgMax of channels", f(1, 21, 256, 256), axis=1)
    yield from (Case(op, f(12, 256, 256)) for op in ("Softmax", "LogSoftmax", "Hardmax"))
    yield Case("CumSum", f(256, 2048), s(1))
    yield Case("CumSum down columns", f(256, 2048), s(0))
    yield Case("CumProd", u(256, 2048, low=0.99, high=1.01), s(1), opset=26)
    yield Case("TopK", f(8, 50_000), s([50]), outputs=2)
    yield Case("TopK of short rows", f(4096, 64), s([4]), outputs=2)
    yield Case("TopK as a sort", f(4, 20_000), s([20_000]), outputs=2)
    yield Case("Unique", i(5000, 100_000), outputs=4)
    yield Case("NonZero", f(512, 512) > 1)
    yield Case("Compress", f(8400, 84), f(8400) > 1, axis=0)
    yield Case("Det", f(2000, 4, 4))
    yield Case("Det large", f(128, 128) / 8)
    yield Case("BatchNormalization", f(*IMAGE), w(64), w(64), w(64), Stored(u(64)))
    yield Case("InstanceNormalization", f(*IMAGE), w(64), w(64))
    yield Case("GroupNormalization", f(*IMAGE), w(64), w(64), num_groups=8)
    yield Case("LayerNormalization", f(*TOKENS), w(768), w(768))
    yield Case("RMSNormalization", f(*TOKENS), w(768))
    yield Case("SimplifiedLayerNormalization", f(*TOKENS), w(768), opset=21)
    yield Case("LpNormalization", f(1024, 768))
    yield Case("MeanVarianceNormalization", f(*IMAGE))
    yield Case("LRN", f(1, 96, 55, 55), size=5)


def movement() -> Iterator[Case]:
    yield Case("Concat", f(*IMAGE), f(*IMAGE), axis=1)
    yield Case("ConstantOfShape", np.array(TOKENS))
    yield from (Case(op, f(*IMAGE), blocksize=2) for op in ("DepthToSpace", "SpaceToDepth"))
    yield Case("Expand", f(1, 256, 768), s(TOKENS))
    yield Case("EyeLike", f(512, 512))
    yield from (Case(op, f(*IMAGE)) for op in ("Flatten", "Squeeze", "Shape", "Size"))
    yield Case("Unsqueeze", f(*IMAGE), s([0]))
    yield Case("Reshape", f(*IMAGE), s([64, -1]))
    yield Case("Gather", w(30_000, 384), i(30_000, 8, 128))
    yield Case("GatherElements", f(12, 128, 512), i(512, 12, 128, 128), axis=2)
    yield Case("GatherND", f(64, 64, 256), i(64, 2000, 2))
    yield Case("Scatter", f(2000, 64), i(2000, 1000, 64), f(1000, 64), opset=10)
    yield Case("ScatterElements", f(2000, 64), i(2000, 1000, 64), f(1000, 64))
    yield Case("ScatterND", f(64, 64, 256), i(64, 500, 2), f(500, 256))
    yield Case("TensorScatter", f(2, 8, 1024, 64), f(2, 8, 1, 64), i(999, 2))
    yield Case("OneHot", i(1000, 512), s(1000), s([0.0, 1.0]))
    yield Case("Pad", f(*IMAGE), s([0, 0, 1, 1] * 2))
    yield Case("Pad by reflection", f(*IMAGE), s([0, 0, 3, 3] * 2), mode="reflect")
    yield Case("Range", *(np.array(n) for n in (0, 100_000, 1)))
    yield Case("ReverseSequence", f(128, 16, 256), i(128, 16) + 1)
    yield Case("Slice", f(*IMAGE), s([0, 0]), s([999, 999]), s([2, 3]), s([2, 2]))
    yield Case("Split", f(*TOKENS), outputs=3, axis=2, num_outputs=3)
    yield Case("Tile", f(1, 256, 192), s([4, 1, 4]))
    yield Case("Transpose", f(4, 256, 12, 64), perm=[0, 2, 1, 3])
    yield Case("Transpose to channels last", f(*IMAGE), perm=[0, 2, 3, 1])
    yield Case("Trilu", f(1024, 1024))
    for mode in ("nearest", "linear", "cubic"):
        yield Case(f"Resize {mode}", f(1, 64, 56, 56), None, s([1.0, 1, 2, 2]), mode=mode)
    yield Case(
        "Resize with antialiasing", f(1, 3, 720, 1280), None, None, s([1, 3, 224, 224]), mode="linear", antialias=1
    )
    yield Case("Upsample", f(1, 64, 56, 56), s([1.0, 1, 2, 2]), opset=9)
    yield Case("AffineGrid", f(4, 2, 3), s([4, 3, 224, 224]))
    yield Case("GridSample", f(1, 32, 128, 128), u(1, 128, 128, 2, low=-1, high=1))
    yield Case("GridSample 3-D", f(1, 8, 32, 32, 32), u(1, 32, 32, 32, 3, low=-1, high=1))
    yield Case("Col2Im", f(1, 64 * 9, 56 * 56), s([56, 56]), s([3, 3]), pads=[1] * 4)
    yield Case(
        "RoiAlign",
        f(1, 256, 50, 50),
        boxes(100),
        i(1, 100),
        output_height=7,
        output_width=7,
        spatial_scale=0.08,
        opset=21,
    )
    yield Case(
        "MaxRoiPool",
        f(1, 256, 50, 50),
        np.pad(boxes(100), [(0, 0), (1, 0)]),
        pooled_shape=[7, 7],
        spatial_scale=0.08,
        opset=21,
    )
    yield Case("NonMaxSuppression", boxes(2000)[None], u(1, 20, 2000) ** 20, s([100]), s([0.5]), s([0.05]))
    yield Case(
        "MaxUnpool",
        f(1, 64, 56, 56),
        4 * np.arange(64 * 56 * 56).reshape(1, 64, 56, 56),
        kernel_shape=[2, 2],
        strides=[2, 2],
    )


def layers() -> Iterator[Case]:
    padded = {"pads": [1] * 4}
    yield Case("Conv", f(1, 64, 56, 56), w(64, 64, 3, 3), w(64), **padded)
    yield Case("Conv 1-D", f(1, 256, 1000), w(256, 256, 5), pads=[2, 2])
    yield Case("Conv 3-D", f(1, 32, 16, 28, 28), w(64, 32, 3, 3, 3), pads=[1] * 6)
    yield Case("Conv depthwise", f(1, 144, 56, 56), w(144, 1, 3, 3), group=144, **padded)
    yield Case("Conv depthwise 1-D", f(1, 512, 500), w(512, 1, 31), group=512, pads=[15, 15])
    yield Case("Conv dilated past the edge", f(1, 512, 16, 16), w(256, 512, 3, 3), dilations=[24, 24], pads=[24] * 4)
    yield Case("ConvTranspose", f(1, 128, 32, 32), w(128, 64, 2, 2), strides=[2, 2])
    yield Case("ConvTranspose 1-D", f(1, 256, 400), w(256, 128, 16), strides=[8], pads=[4, 4])
    yield Case("ConvTranspose 3-D", f(1, 64, 8, 16, 16), w(64, 32, 2, 2, 2), strides=[2] * 3)
    yield Case("DeformConv", f(1, 64, 40, 40), w(64, 64, 3, 3), f(1, 18, 40, 40), **padded)
    yield Case("CausalConvWithState", f(1, 1024, 256), w(1024, 1, 4), outputs=2, opset=27)
    for op in ("MaxPool", "AveragePool", "LpPool"):
        yield Case(op, f(*IMAGE), kernel_shape=[3, 3], strides=[2, 2], **padded)
    yield Case("MaxPool 13x13", f(1, 256, 20, 20), kernel_shape=[13, 13], pads=[6] * 4)
    yield Case("MaxPool with places", f(*IMAGE), outputs=2, kernel_shape=[2, 2], strides=[2, 2])
    for op in ("MaxPool", "AveragePool"):
        yield Case(f"{op} 3-D", f(1, 32, 16, 56, 56), kernel_shape=[2] * 3, strides=[2] * 3)
    yield from (Case(f"Global{op}Pool", f(8, 1024, 14, 14), opset=21) for op in ("Average", "Max", "Lp"))
    yield Case("MatMul", f(256, 768), w(768, 768))
    yield Case("MatMul of activations", f(12, 256, 64), f(12, 64, 256))
    yield Case("Gemm", f(1, 2048), w(1000, 2048), w(1000), transB=1)
    yield Case("Einsum", f(4, 128, 8, 64), f(4, 128, 8, 64), equation="bqhd,bkhd->bhqk")
    for op, gates in (("RNN", 1), ("GRU", 3), ("LSTM", 4)):
        yield Case(op, f(100, 1, 256), w(1, 256 * gates, 256), w(1, 256 * gates, 256), hidden_size=256)
    yield Case(
        "LSTM in a batch", f(50, 16, 128), w(2, 512, 128), w(2, 512, 128), hidden_size=128, direction="bidirectional"
    )
    heads = [f(1, 8, 512, 64) for _ in range(3)]
    yield Case("Attention", *heads, is_causal=1)
    yield Case("Attention with a soft cap", *heads, softcap=30.0)
    yield Case(
        "LinearAttention",
        *(f(1, 256, 512) / 8 for _ in range(3)),
        outputs=2,
        opset=27,
        q_num_heads=8,
        kv_num_heads=8,
        update_rule="linear",
    )
    yield Case("RotaryEmbedding", heads[0], w(512, 32), w(512, 32), np.arange(512)[None])
    yield Case("DFT", f(200, 512, 1), None, s(1))
    yield Case("STFT", f(1, 48_000, 1), s(160), Stored(u(400)))
    yield from (Case(f"{kind}Window", np.array(1024)) for kind in ("Hann", "Hamming", "Blackman"))
    yield Case("MelWeightMatrix", *map(s, (80, 512, 16000, 0.0, 8000.0)))
    yield from (Case(f"Random{kind}", shape=TOKENS, opset=21) for kind in ("Normal", "Uniform"))
    yield from (Case(f"Random{kind}Like", f(*TOKENS), opset=21) for kind in ("Normal", "Uniform"))
    yield Case("Multinomial", f(8, 32_000), sample_size=1, opset=21)


def quantized() -> Iterator[Case]:
    contrib, none = {"domain": MICROSOFT}, s(0, np.int8)
    for domain in ("", MICROSOFT):
        yield Case("QuantizeLinear", f(*TOKENS), SCALE, ZERO, domain=domain)
        yield Case("DequantizeLinear", byte(*TOKENS), SCALE, ZERO, domain=domain)
        conv = byte(1, 64, 56, 56), SCALE, ZERO, signed(64, 64, 3, 3), SCALE, none, s(5.0), ZERO
        yield Case("QLinearConv", *conv, pads=[1] * 4, domain=domain)
    yield Case("DynamicQuantizeLinear", f(*TOKENS), outputs=3)
    yield Case("ConvInteger", byte(1, 64, 56, 56), Stored(byte(64, 64, 3, 3)), ZERO, ZERO)
    yield Case("MatMulInteger", byte(256, 768), signed(768, 768), ZERO)
    yield Case("QLinearMatMul", byte(256, 768), SCALE, ZERO, signed(768, 768), SCALE, none, s(5.0), ZERO)
    yield Case(
        "QLinearMatMul of activations", byte(12, 256, 64), SCALE, ZERO, byte(12, 64, 256), SCALE, ZERO, s(5.0), ZERO
    )
    yield Case("DynamicQuantizeMatMul", f(256, 768), signed(768, 768), SCALE, **contrib)
    yield Case("MatMulIntegerToFloat", byte(256, 768), signed(768, 768), SCALE, SCALE, ZERO, **contrib)
    yield Case("QGemm", byte(256, 768), SCALE, ZERO, signed(768, 768), SCALE, none, **contrib)
    pair = [x for _ in range(2) for x in (byte(*IMAGE), SCALE, ZERO)]
    yield from (Case(op, *pair, s(0.1), ZERO, **contrib) for op in ("QLinearAdd", "QLinearMul"))
    yield Case("QLinearConcat", s(0.1), ZERO, *pair, axis=1, **contrib)
    yield Case("QLinearWhere", f(*IMAGE) > 0, *pair, s(0.1), ZERO, **contrib)
    single = *pair[:3], s(0.02), ZERO
    yield from (Case(f"QLinear{op}", *single, **contrib) for op in ("LeakyRelu", "Sigmoid", "GlobalAveragePool"))
    yield Case("QLinearAveragePool", *single, kernel_shape=[2, 2], strides=[2, 2], **contrib)
    yield Case("QLinearSoftmax", *pair[:3], s(1 / 256), s(0, np.uint8), opset_=13, **contrib)
    blocks = {"K": 2048, "N": 2048, "bits": 4, "block_size": 32, **contrib}
    for name, rows in (("MatMulNBits", 1), ("MatMulNBits for a prompt", 128)):
        yield Case(name, f(rows, 2048), Stored(byte(2048, 64, 16)), w(2048 * 64), **blocks)
    yield Case("GatherBlockQuantized", Stored(byte(8000, 384)), i(8000, 1024), w(8000, 24), block_size=32, **contrib)
    lstm = f(100, 1, 256), signed(1, 256, 1024), signed(1, 256, 1024), *[None] * 5, *[s([0.001]), s([0], np.int8)] * 2
    yield Case("DynamicQuantizeLSTM", *lstm, hidden_size=256, **contrib)
    yield Case(
        "QAttention",
        byte(1, 128, 384),
        signed(384, 1152),
        w(1152),
        s(0.01),
        s(0.01),
        None,
        ZERO,
        num_heads=12,
        **contrib,
    )
    tables = [Stored(byte(*shape)) for shape in ((8000, 384), (512, 384), (2, 384), (384,), (384,))]
    ids = i(8000, 8, 128, dtype=np.int32), i(2, 8, 128, dtype=np.int32)
    yield Case("QEmbedLayerNormalization", *ids, *tables, None, *[SCALE] * 5, *[ZERO] * 5, outputs=2, **contrib)


def fused() -> Iterator[Case]:
    contrib = {"domain": MICROSOFT}
    yield from (Case(op, f(*TOKENS), **contrib) for op in ("Gelu", "QuickGelu"))
    yield from (Case(op, f(*TOKENS), w(768), **contrib) for op in ("BiasGelu", "FastGelu"))
    yield Case("FusedConv", f(1, 64, 56, 56), w(128, 64, 1, 1), activation="Relu", **contrib)
    yield Case("FusedGemm", f(256, 768), w(768, 768), w(768), activation="Relu", **contrib)
    yield from (
        Case(op, f(12, 256, 64), f(12, 256, 64), transB=1, **contrib) for op in ("FusedMatMul", "TransposeMatMul")
    )
    for op in ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"):
        yield Case(op, f(*TOKENS), f(*TOKENS), w(768), **contrib)
    ids = i(8000, 8, 128, dtype=np.int32), i(2, 8, 128, dtype=np.int32)
    yield Case(
        "EmbedLayerNormalization", *ids, w(8000, 384), w(512, 384), w(2, 384), w(384), w(384), outputs=2, **contrib
    )
    yield Case("Attention", f(1, 256, 384), w(384, 1152), w(1152), num_heads=12, **contrib)
    yield Case("MultiHeadAttention", *(f(1, 512, 512) for _ in range(3)), num_heads=8, **contrib)
    past = f(1, 2, 1023, 64), f(1, 2, 1023, 64), np.int32([1023]), np.array(1024, np.int32)
    yield Case(
        "GroupQueryAttention",
        f(1, 1, 512),
        f(1, 1, 128),
        f(1, 1, 128),
        *past,
        outputs=3,
        num_heads=8,
        kv_num_heads=2,
        **contrib,
    )
    yield Case("RotaryEmbedding", f(1, 8, 512, 64), np.arange(512)[None], w(512, 32), w(512, 32), **contrib)


def rarer() -> Iterator[Case]:
    contrib, old = {"domain": MICROSOFT}, {"opset": 9}
    yield from (
        Case(op, f(*TOKENS), alpha=0.3, beta=2.0, **old) for op in ("Affine", "ParametricSoftplus", "ScaledTanh")
    )
    yield Case("Scale", f(*TOKENS), scale=0.3, **old)
    yield Case("ImageScaler", f(1, 3, 416, 416), bias=[1.0, 2.0, 3.0], **old)
    yield Case("Crop", f(*IMAGE), border=[4] * 4, **old)
    yield Case("DynamicSlice", f(*IMAGE), s([8, 8]), s([99, 99]), s([2, 3]), **old)
    yield Case("CDist", f(200, 64), w(2000, 64), metric="sqeuclidean", **contrib)
    pads = s([1] * 4)
    yield Case("ConvTransposeWithDynamicPads", f(1, 64, 32, 32), w(64, 64, 4, 4), pads, strides=[2, 2], **contrib)
    crops = f(1, 256, 50, 50), boxes(100) / 600, i(1, 100, dtype=np.int32), s([7, 7], np.int32)
    yield Case("CropAndResize", *crops, **contrib)
    yield Case("ExpandDims", f(*IMAGE), s(0, np.int32), **contrib)
    yield Case("Inverse", f(500, 4, 4), **contrib)
    yield Case("UnfoldTensor", f(8, 16_000), size=400, step=160, **contrib)
    yield Case("MurmurHash3", i(99_999, 100_000, dtype=np.int32), **contrib)
    yield Case("NhwcMaxPool", byte(1, 112, 112, 64), kernel_shape=[3, 3], strides=[2, 2], **contrib)
    yield Case("MatMulInteger16", i(99, 128, 256, dtype=np.int16), Stored(i(99, 256, 256, dtype=np.int16)), **contrib)
    blocks = {"K": 1024, "N": 1024, "block_size": 64, "quant_type": 1, **contrib}
    yield Case("MatMulBnb4", f(1, 1024), Stored(byte(1 << 19)), w(1 << 14), **blocks)
    routed, gated = (f(64, 512), f(64, 8)), {"k": 2, "activation_type": "swiglu", "swiglu_fusion": 1, **contrib}
    yield Case("MoE", *routed, w(8, 1024, 512), None, w(8, 512, 512), **gated)
    experts = Stored(byte(8, 1024, 256)), w(8, 1024), None, Stored(byte(8, 512, 256)), w(8, 512)
    yield Case("QMoE", *routed, *experts, expert_weight_bits=4, **gated)
    yield Case("GatedAdd", f(*TOKENS), f(*TOKENS), f(4, 256, 1), **contrib)
    yield Case("GatedRMSNorm", f(*TOKENS), w(128), f(*TOKENS), **contrib)
    yield Case("LinearAttentionGate", f(4, 512, 32), w(32), w(32), f(4, 512, 32), outputs=2, **contrib)
    heads, gates = [f(1, 256, 8, 64) / 8 for _ in range(3)], (-u(1, 256, 8), u(1, 256, 8), f(1, 8, 64, 64))
    yield Case("GatedDeltaNet", *heads, None, *gates, outputs=2, **contrib)
    angles = i(512, 3, 1, 512), w(512, 32), w(512, 32)
    yield Case("MRotaryEmbedding", f(1, 8, 512, 64), *angles, mrope_section=[8, 12, 12], num_heads=8, **contrib)
    cached = f(1, 1, 512), f(1, 8, 1500, 64), f(1, 8, 1500, 64)
    yield Case("DecoderMaskedMultiHeadAttention", *cached, num_heads=8, **contrib)


def forest(prefix: str, targets: int, trees: int = 200, depth: int = 6) -> dict:
    size = 2 ** (depth + 1) - 1
    tree, node = np.divmod(np.arange(trees * size), size)
    is_leaf = node >= size // 2
    columns = {
        "nodes_treeids": tree,
        "nodes_nodeids": node,
        "nodes_featureids": i(30, node.size),
        "nodes_values": f(node.size),
        "nodes_modes": np.where(is_leaf, "LEAF", "BRANCH_LEQ"),
        "nodes_truenodeids": np.where(is_leaf, 0, 2 * node + 1),
        "nodes_falsenodeids": np.where(is_leaf, 0, 2 * node + 2),
        f"{prefix}_treeids": tree[is_leaf],
        f"{prefix}_nodeids": node[is_leaf],
        f"{prefix}_ids": tree[is_leaf] % targets,
        f"{prefix}_weights": f(is_leaf.sum()),
    }
    return {name: column.tolist() for name, column in columns.items()}


def tabular() -> Iterator[Case]:
    ml, rows, labels = {"domain": ML}, f(1000, 30), [0, 1, 2]
    for name, x in (("", rows), (" of one row", rows[:1])):
        yield Case(f"TreeEnsembleRegressor{name}", x, n_targets=1, **forest("target", 1), **ml)
        yield Case(f"TreeEnsembleClassifier{name}", x, outputs=2, classlabels_int64s=labels, **forest("class", 3), **ml)
        linear = {"coefficients": f(90).tolist(), "intercepts": [0.0] * 3, **ml}
        yield Case(f"LinearClassifier{name}", x, outputs=2, classlabels_ints=labels, post_transform="SOFTMAX", **linear)
        yield Case(f"LinearRegressor{name}", x, targets=3, **linear)
        yield Case(f"ZipMap{name}", x[:, :3].copy(), classlabels_int64s=labels, **ml)
    tree, node = np.divmod(np.arange(200 * 63), 63)
    is_last, tensor = node >= 31, numpy_helper.from_array
    first = np.where(is_last, 64 * tree + 2 * (node - 31), 63 * tree + 2 * node + 1)
    yield Case(
        "TreeEnsemble",
        rows,
        n_targets=1,
        tree_roots=list(range(0, node.size, 63)),
        nodes_featureids=i(30, node.size).tolist(),
        nodes_modes=tensor(np.zeros(node.size, np.uint8)),
        nodes_splits=tensor(f(node.size)),
        nodes_truenodeids=first.tolist(),
        nodes_falsenodeids=(first + 1).tolist(),
        **dict.fromkeys(["nodes_trueleafs", "nodes_falseleafs"], is_last.astype(int).tolist()),
        leaf_targetids=[0] * 12_800,
        leaf_weights=tensor(f(12_800)),
        **ml,
    )
    vectors = {"support_vectors": f(9000).tolist(), "kernel_type": "RBF", "kernel_params": [0.03, 0.0, 3.0], **ml}
    yield Case("SVMRegressor", rows, n_supports=300, coefficients=f(300).tolist(), rho=[0.0], **vectors)
    pairs = {"rho": [0.0] * 3, "prob_a": [-2.0] * 3, "prob_b": [0.0] * 3, "vectors_per_class": [100] * 3}
    yield Case(
        "SVMClassifier", rows, outputs=2, classlabels_ints=labels, coefficients=f(600).tolist(), **pairs, **vectors
    )
    yield Case("ArrayFeatureExtractor", rows, s([1, 5, 9]), **ml)
    yield from (Case(op, rows, **ml) for op in ("Binarizer", "Normalizer"))
    yield Case("FeatureVectorizer", rows, rows, inputdimensions=[30, 30], **ml)
    yield Case("Imputer", rows, imputed_value_floats=[0.0], replaced_value_float=float("nan"), **ml)
    yield Case("Scaler", rows, offset=f(30).tolist(), scale=f(30).tolist(), **ml)
    yield Case("LabelEncoder", i(900, 10_000), keys_int64s=list(range(0, 900, 3)), values_floats=f(300).tolist(), **ml)
    yield Case("OneHotEncoder", i(50, 1000, 1), cats_int64s=list(range(50)), **ml)
    grams = {"min_gram_length": 1, "max_gram_length": 2, "max_skip_count": 0, "mode": "TF", "ngram_counts": [0, 2000]}
    pool = [*range(2000), *np.divmod(rng.permutation(10_000)[:2000], 100)[0].repeat(2).tolist()]
    pool[2001::2] = range(2000)
    yield Case("TfIdfVectorizer", i(3000, 16, 300), pool_int64s=pool, ngram_indexes=list(range(4000)), **grams)


def objects() -> Iterator[Case]:
    """Strings, maps and sequences, which stay in Python."""
    ml, vocabulary, items = {"domain": ML}, [f"word{n}" for n in range(5000)], [f(64, 768) for _ in range(8)]
    yield Case("CategoryMapper", words(1000), cats_strings=vocabulary, cats_int64s=list(range(5000)), **ml)
    yield Case("LabelEncoder of strings", words(1000), keys_strings=vocabulary, values_int64s=list(range(5000)), **ml)
    mapping = {int(key): 1.0 for key in i(500, 50)}
    yield Case("DictVectorizer", mapping, int64_vocabulary=list(range(500)), **ml)
    yield Case("CastMap", mapping, map_form="SPARSE", max_map=500, **ml)
    sentences = np.array([" ".join(row) for row in words(32, 100)], object)
    yield Case("StringConcat", words(1000), words(1000))
    yield Case("StringSplit", sentences, outputs=2)
    yield Case("StringNormalizer", words(1000), case_change_action="LOWER", locale="C")
    yield Case("RegexFullMatch", words(1000), pattern="word[0-4]+")
    yield Case("Tokenizer", sentences, tokenexp="[a-z0-9]+", mark=0, mincharnum=1, pad_value="#", domain=MICROSOFT)
    yield Case("ConcatFromSequence", items, axis=0)
    yield Case("SequenceConstruct", *items)
    yield Case("SequenceAt", items, s(3))
    yield from (Case(op, items) for op in ("SequenceErase", "SequenceLength"))
    yield Case("SequenceInsert", items, items[0])
    yield Case("SplitToSequence", f(8, 64, 768))


FAMILIES: list[Callable[[], Iterator[Case]]] = [
    elementwise,
    reductions,
    movement,
    layers,
    quantized,
    fused,
    rarer,
    tabular,
    objects,
]
# These do no work of their own. `service.py` and the latency benchmark's silero_vad have branches and loops.
UNTIMED = {"If", "Loop", "Scan", "Optional", "OptionalGetElement", "OptionalHasElement", "SequenceEmpty"}
# Copies between devices, and an op that ONNX Runtime runs only on a cache that is bound in place.
UNTIMED |= {"MemcpyFromHost", "MemcpyToHost", "SparseAttention"}
