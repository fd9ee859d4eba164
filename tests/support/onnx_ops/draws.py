"""Random calls of each family of ops.

A draw has two sources. `kind` decides what a model file fixes: attributes, types, ranks and stored inputs. `run`
decides the sizes and values of one request, so that several requests fit one model.
"""

import random

import numpy as np
from support.onnx_ops.one_node import Call, Stored, floats, ints

DRAWS = {}


def draw(function):
    DRAWS[function.__name__] = function
    return function


class Source(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.numbers = np.random.default_rng(seed)

    def pick(self, *options):
        return self.choice(options)

    def flag(self):
        return self.randint(0, 1)

    def some(self, count, low, high):
        return [self.randint(low, high) for _ in range(count)]

    def axis(self, rank):
        return self.randrange(-rank, rank)

    def axes(self, rank):
        return [axis - rank * self.flag() for axis in self.sample(range(rank), self.randint(1, rank))]

    def array(self, *shape, dtype=np.float32):
        if np.dtype(dtype).kind == "f":
            return np.asarray(self.numbers.standard_normal(shape), dtype)
        return self.indices(shape, -4 if np.dtype(dtype).kind == "i" else 0, 2 if dtype is bool else 5).astype(dtype)

    def indices(self, shape, low, high):
        return np.asarray(self.numbers.integers(low, high, shape))


def settings(kind, run):
    """Inputs such as axes and pads are either stored or fed: the source to draw them from, and how to pass them."""
    return (kind, Stored) if kind.flag() else (run, np.asarray)


def window(kind, rank, transposed=False):
    """Attributes, and the least size of each axis that the window fits."""
    kernel, dilations = kind.some(rank, 1, 4), kind.some(rank, 1, 2)
    attributes = {"kernel_shape": kernel, "strides": kind.some(rank, 1, 3), "dilations": dilations}
    attributes["auto_pad"] = kind.pick("NOTSET", "NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    if attributes["auto_pad"] == "NOTSET":
        attributes["pads"] = [kind.randrange(size) for size in kernel * 2]
    elif "SAME" in attributes["auto_pad"] and not transposed:
        # ONNX Runtime mishandles dilations here, and strides that skip part of the input.
        attributes |= {"dilations": [1] * rank, "strides": list(map(min, attributes["strides"], kernel))}
    return attributes, [(size - 1) * gap + 1 for size, gap in zip(kernel, attributes["dilations"], strict=True)]


@draw
def conv(kind, run):
    attributes, least = window(kind, kind.randint(1, 3))
    group, inputs, outputs = kind.some(3, 1, 3)
    weights = Stored(kind.array(group * outputs, inputs, *attributes["kernel_shape"]))
    x = run.array(run.randint(1, 2), group * inputs, *(size + run.randint(0, 5) for size in least))
    return Call("Conv", 11, x, weights, kind.pick(None, Stored(kind.array(group * outputs))), group=group, **attributes)


@draw
def conv_transpose(kind, run):
    rank = kind.randint(1, 3)
    attributes, least = window(kind, rank, transposed=True)
    group, inputs, outputs = kind.some(3, 1, 3)
    weights = Stored(kind.array(group * inputs, outputs, *attributes["kernel_shape"]))
    attributes["output_padding"] = [kind.randrange(stride) for stride in attributes["strides"]]
    space = [size + run.randint(0, 3) for size in least]
    if kind.random() < 0.3:
        space = kind.some(rank, 4, 6)
        axes = zip(space, attributes["strides"], least, attributes["output_padding"], strict=True)
        attributes["output_shape"] = [(n - 1) * s + k + more - kind.randint(0, 3) for n, s, k, more in axes]
    x, bias = run.array(run.randint(1, 2), group * inputs, *space), Stored(kind.array(group * outputs))
    return Call("ConvTranspose", 11, x, weights, kind.pick(None, bias), group=group, **attributes)


@draw
def pool(kind, run):
    op = kind.pick("MaxPool", "AveragePool", "AveragePool", "LpPool")
    attributes, least = window(kind, kind.randint(1, 3))
    own = {"MaxPool": "storage_order", "AveragePool": "count_include_pad", "LpPool": "p"}[op]
    attributes |= {"ceil_mode": kind.flag(), own: kind.randint(1, 3) if own == "p" else kind.flag()}
    if attributes["dilations"] == [1] * len(least):  # A window may then overhang by less than a stride.
        least = [max(size - stride + 1, 1) for size, stride in zip(least, attributes["strides"], strict=True)]
    x = run.array(*run.some(2, 1, 3), *(size + run.randint(0, 5) for size in least))
    return Call(op, 19, x, outputs=1 + (op == "MaxPool" and kind.flag()), **attributes)


@draw
def resize(kind, run):
    mode = kind.pick("nearest", "linear", "cubic")
    transform = kind.pick(
        "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_crop_and_resize"
    )
    attributes = {"mode": mode, "coordinate_transformation_mode": transform}
    if mode == "nearest":
        attributes["nearest_mode"] = kind.pick("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    else:
        attributes["antialias"] = int(kind.random() < 0.3)
        attributes["exclude_outside"] = kind.flag() if mode == "cubic" or attributes["antialias"] else 0
        attributes["cubic_coeff_a"] = kind.pick(-0.5, -0.75)
    x, roi = run.array(*run.some(2, 1, 2), *run.some(2, 4, 11)), None
    source, given = settings(kind, run)
    if transform == "tf_crop_and_resize":
        roi = given(floats(*(source.uniform(low, low + 0.5) for low in (-0.2, -0.2, 0.7, 0.7))))
        attributes["extrapolation_value"] = 7.0
    # ONNX Runtime ignores the crop on an axis that keeps its size, so with a crop both change.
    if kind.flag():
        scales = floats(
            source.pick(0.3, 0.5, 0.7, 1.5, 2, 3), source.pick(0.6, 0.75, 1.3, 2, 2.7 if roi is not None else 1)
        )
        return Call("Resize", 19, x, roi, given(scales), axes=[2, 3], **attributes)
    attributes["keep_aspect_ratio_policy"] = kind.pick("stretch", "stretch", "not_larger", "not_smaller")
    sizes = ints(source.pick(2, 3, 12, 13, 16), source.randint(3 if roi is None else 12, 16))
    return Call("Resize", 19, x, roi, None, given(sizes), axes=[2, 3], **attributes)


@draw
def old_resize(kind, run):
    op, opset = kind.pick(("Upsample", 7), ("Upsample", 9), ("Resize", 10))
    x, mode = run.array(*run.some(2, 1, 2), *run.some(2, 4, 9)), kind.pick("nearest", "linear")
    source, given = (kind, None) if opset == 7 else settings(kind, run)
    scales = [1.0, 1.0, *(source.pick(1.5, 2.0, 2.6, 3.0, *[0.5, 0.6] * (opset == 10)) for _ in range(2))]
    if opset == 7:
        return Call(op, opset, x, scales=scales, mode=mode)
    return Call(op, opset, x, given(floats(*scales)), mode=mode)


@draw
def pad(kind, run):
    rank, mode = kind.randint(1, 3), kind.pick("constant", "reflect", "edge", "wrap")
    x = run.array(*run.some(rank, 5, 7), dtype=kind.pick(np.float32, np.int64))
    if kind.random() < 0.2 and mode != "wrap":
        return Call("Pad", 7, x.astype(np.float32), pads=kind.some(2 * rank, 0, 3), mode=mode, value=1.5)
    (source, given), axes = settings(kind, run), kind.axes(rank)
    pads = given(ints(*source.some(2 * len(axes), -1, 3)))
    return Call("Pad", 19, x, pads, kind.pick(None, run.array(dtype=x.dtype)), Stored(ints(*axes)), mode=mode)


@draw
def center_crop_pad(kind, run):
    (source, given), axes = settings(kind, run), kind.axes(3)
    return Call(
        "CenterCropPad", 18, run.array(*run.some(3, 1, 7)), given(ints(*source.some(len(axes), 1, 7))), axes=axes
    )


@draw
def slices(kind, run):
    rank = kind.randint(1, 3)
    x, axes, old = run.array(*run.some(rank, 0, 7)), kind.axes(rank), kind.random() < 0.2
    source, given = (kind, Stored) if old else settings(kind, run)
    bounds = [*range(-9, 10), 2**31 - 1, 2**63 - 1, -(2**31), -(2**63)]
    starts, ends = ([source.choice(bounds) for _ in axes] for _ in range(2))
    if old:
        return Call("Slice", 9, x, starts=starts, ends=ends, axes=[axis % rank for axis in axes])
    steps = ints(*(kind.pick(1, 1, 2, 3, -1, -2) for _ in axes))
    return Call("Slice", 13, x, given(ints(*starts)), given(ints(*ends)), Stored(ints(*axes)), Stored(steps))


@draw
def split(kind, run):
    count, form = kind.randint(1, 3), kind.pick("even", "count", "attribute", "input")
    sizes = (kind if form == "attribute" else run).some(count, 0, 4)
    total = {"even": count * run.randint(1, 4), "count": run.randint(5, 11)}.get(form, sum(sizes))
    x, common = run.array(run.randint(1, 3), total), {"axis": kind.pick(1, -1), "outputs": count}
    if form in ("even", "attribute"):
        return Call("Split", 11, x, split=sizes if form == "attribute" else None, **common)
    return Call(
        "Split",
        18,
        x,
        ints(*sizes) if form == "input" else None,
        num_outputs=count if form == "count" else None,
        **common,
    )


@draw
def reshape(kind, run):
    a, b, c = run.some(3, 1, 4)
    if kind.flag():
        shape = Stored(ints(*kind.pick((0, -1), (-1, 0), (0, 0, -1, 2), (-1,), (0, -1, 2), (2, -1))))
    else:
        shape = ints(*run.pick((a, b * c, 2), (0, -1, 2), (-1, b, c), (0, 0, 2 * c), (0, c, -1), (1, 2, -1)))
    return Call("Reshape", 14, run.array(a, b, 2 * c), shape)


@draw
def rearrange(kind, run):
    x, (source, given) = run.array(run.randint(0, 3), 1, run.randint(1, 3)), settings(kind, run)
    image = run.array(run.randint(1, 2), 4 * run.randint(1, 2), 2 * run.randint(1, 3), 2 * run.randint(1, 3))
    return kind.pick(
        Call("Flatten", 13, x, axis=kind.randint(-3, 3)),
        Call("Squeeze", 11, x, axes=kind.pick(None, [1], [-2])),
        Call("Unsqueeze", 13, x, given(ints(*source.sample(range(5), 2)))),
        Call("Expand", 13, x, given(ints(source.randint(0, 2), 1, source.randint(0, 3), 1))),
        Call("Tile", 13, x, given(ints(*source.some(3, 0, 3)))),
        Call("Transpose", 13, x, perm=kind.pick(None, kind.sample(range(3), 3))),
        Call("Concat", 13, x, x, x, axis=kind.axis(3)),
        Call("Shape", 15, x, start=kind.randint(-5, 5), end=kind.randint(-5, 5)),
        Call("DepthToSpace", 13, image, blocksize=2, mode=kind.pick("DCR", "CRD")),
        Call("SpaceToDepth", 13, image, blocksize=2),
        Call("Trilu", 14, image, given(np.int64(source.randint(-4, 4))), upper=kind.flag()),
        Call("EyeLike", 9, image[0, 0], k=kind.randint(-3, 3), dtype=kind.pick(None, 7)),
        Call("ReverseSequence", 10, image, run.indices(image.shape[1], 1, len(image) + 1)),
    )


@draw
def ranges(kind, run):
    dtype, (source, given) = kind.pick(np.int32, np.int64, np.float32), settings(kind, run)
    steps = [1, 2, 3, -1, -2, *[0.25, -1.5] * (dtype is np.float32)]
    return Call(
        "Range", 11, given(dtype(source.randint(-9, 9))), dtype(run.randint(-9, 9)), given(dtype(source.choice(steps)))
    )


@draw
def reduction(kind, run):
    name = kind.pick("Sum", "Mean", "Prod", "Max", "Min", "L1", "L2", "SumSquare", "LogSum", "LogSumExp")
    rank, is_integer = kind.randint(1, 4), "Log" not in name and kind.random() < 0.3
    x = run.array(*run.some(rank, int(is_integer or name == "Mean"), 3), dtype=np.int32 if is_integer else np.float32)
    x = abs(x) if name == "LogSum" else np.clip(x, -1, 1) if name == "Prod" else x
    axes, keep = kind.pick(None, kind.axes(rank), kind.axes(rank)), kind.flag()
    if x.size == 0 and axes:  # On an empty input ONNX Runtime ignores negative axes.
        x = x if min(axes) >= 0 else np.ones([size or 1 for size in x.shape], x.dtype)
    if kind.flag():
        return Call("Reduce" + name, 11, x, axes=axes, keepdims=keep)
    given = settings(kind, run)[1]
    return Call("Reduce" + name, 18, x, given(ints(*axes or ())), keepdims=keep, noop_with_empty_axes=kind.flag())


@draw
def along_an_axis(kind, run):
    rank = kind.randint(1, 3)
    x, axis = run.array(*run.some(rank, 3, 6), dtype=np.int32).astype(np.float32), kind.axis(rank)
    (source, given), first, second = settings(kind, run), kind.flag(), kind.flag()
    return kind.pick(
        Call(kind.pick("ArgMax", "ArgMin"), 13, x, axis=axis, keepdims=first, select_last_index=second),
        Call("CumSum", 14, x, given(np.int64(axis)), exclusive=first, reverse=second),
        Call("TopK", 11, x, given(ints(source.randint(0, 3))), axis=axis, largest=first, outputs=2),
        Call(kind.pick("Softmax", "LogSoftmax", "Hardmax"), kind.pick(11, 13), x, axis=axis),
        Call("LpNormalization", 1, x, axis=axis, p=1 + first),
        Call("Compress", 11, x, run.array(run.randint(1, 3), dtype=bool), axis=kind.pick(None, axis)),
        Call("NonZero", 13, x),
        Call("Unique", 11, np.sign(x) + 1, axis=kind.pick(None, axis), sorted=first, outputs=4),
        Call("OneHot", 11, x.astype(np.int64), given(np.int64(source.randint(1, 5))), floats(2, 7), axis=axis),
    )


@draw
def gather_and_scatter(kind, run):
    x, axis, depth = run.array(*run.some(3, 3, 5)), kind.axis(3), kind.randint(1, 2)
    indices, points = run.indices(run.some(3, 1, 3), -3, 3), run.indices((len(x), 2, depth), -3, 3)
    reduction = kind.pick("add", "mul", "max", "min")
    return kind.pick(
        Call("Gather", 13, x, run.indices(run.some(kind.randint(0, 2), 0, 3), -3, 3).astype(np.int32), axis=axis),
        Call("GatherElements", 13, x, indices, axis=axis),
        Call("GatherND", 13, x, points, batch_dims=kind.flag()),
        Call("ScatterElements", 18, x, indices, run.array(*indices.shape), axis=axis, reduction=reduction),
        Call("ScatterND", 18, x, points, run.array(len(x), 2, *x.shape[depth:]), reduction=reduction),
    )


@draw
def power(kind, run):
    base, exponent = (kind.pick(np.float32, np.float64, np.int32, np.int64) for _ in range(2))
    source, given = settings(kind, run)
    x = run.array(run.randint(0, 9), dtype=base)
    return Call("Pow", 15, x, given(exponent(source.randint(-3 if x.dtype.kind == "f" else 0, 5))))


@draw
def activation(kind, run):
    x = run.array(run.randint(1, 40)) * np.float32(kind.pick(1, 30))
    alpha, beta = kind.uniform(0.1, 2), kind.uniform(0.1, 2)
    return kind.pick(
        *(Call(op, 20, x) for op in ("Softplus", "Softsign", "Mish", "HardSwish", "Gelu", "Sigmoid", "Reciprocal")),
        *(Call(op, 18, x, alpha=alpha) for op in ("Elu", "Celu", "LeakyRelu", "ThresholdedRelu", "Selu")),
        Call("HardSigmoid", 7, x, alpha=alpha, beta=beta),
        Call("Shrink", 9, x, bias=alpha, lambd=beta),
        Call("PRelu", 16, x, run.array(len(x))),
        Call("Clip", 7, x, min=kind.pick(None, -alpha), max=beta),
        Call("Clip", 13, x, run.array(), run.array()),
        Call("Mod", 13, x, run.array(len(x)), fmod=1),
        Call("Mod", 13, x.astype(np.int32), np.int32(run.pick(-3, 7)), fmod=kind.flag()),
    )


@draw
def norm(kind, run):
    x, axis = run.array(run.randint(1, 3), 6, *run.some(2, 2, 4)), kind.axis(4)
    scale, bias, mean, variance = (Stored(abs(kind.array(6))) for _ in range(4))
    trailing, epsilon = run.array(*x.shape[axis:]), kind.pick(1e-5, 0.1)
    return kind.pick(
        Call("BatchNormalization", kind.pick(7, 9, 15), x, scale, bias, mean, variance, epsilon=epsilon),
        Call("BatchNormalization", 7, x, *(abs(run.array(*x.shape[1:])) for _ in range(4)), spatial=0),
        Call("BatchNormalization", 15, x, scale, bias, mean.value, variance.value, training_mode=1, outputs=3),
        Call("InstanceNormalization", 7, x, scale, bias, epsilon=epsilon),
        Call("GroupNormalization", 21, x, scale, bias, num_groups=kind.pick(1, 2, 3, 6), epsilon=epsilon),
        Call("LayerNormalization", 17, x, trailing, trailing, axis=axis, epsilon=epsilon, outputs=kind.pick(1, 3)),
        Call("RMSNormalization", 23, x, trailing, axis=axis, epsilon=epsilon),
        Call("MeanVarianceNormalization", 13, x, axes=kind.pick(None, [1, 2, 3])),
        Call("LRN", 13, x, size=kind.pick(1, 3, 5), alpha=0.3, beta=kind.pick(0.5, 0.75), bias=2.0),
        Call(kind.pick("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"), 13, x),
    )


@draw
def gemm(kind, run):
    (m, k, n), flip_a, flip_b = run.some(3, 1, 9), kind.flag(), kind.flag()
    a, b = run.array(*((k, m) if flip_a else (m, k))), run.array(*((n, k) if flip_b else (k, n)))
    c = run.array(*kind.pick((), (n,), (m, 1), (m, n)))
    return Call(
        "Gemm", 13, a, b, c, transA=flip_a, transB=flip_b, alpha=kind.pick(1.0, 0.3), beta=kind.pick(1.0, 0.0, 2.0)
    )


@draw
def loss(kind, run):
    batch, space, ignored = run.randint(2, 4), run.some(kind.randint(0, 2), 1, 3), kind.pick(None, 1, -100)
    x, labels = run.array(batch, 4, *space), run.indices((batch, *space), 0, 4)
    labels[0] = 0
    labels[1] = 2 if ignored is None else ignored
    op, weights = kind.pick("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"), [abs(run.array(4))] * kind.flag()
    return Call(op, 13, x, labels, *weights, ignore_index=ignored, reduction=kind.pick("none", "sum", "mean"))


@draw
def grid_sample(kind, run):
    rank, batch = kind.randint(2, 3), run.randint(1, 2)
    x, grid = run.array(batch, 2, *run.some(rank, 2, 6)), 1.5 * run.array(batch, *run.some(rank, 1, 4), rank)
    mode, padding = kind.pick("nearest", "linear", *["cubic"] * (rank == 2)), kind.pick("zeros", "border", "reflection")
    return Call("GridSample", 20, x, grid, mode=mode, padding_mode=padding, align_corners=kind.flag())


@draw
def affine_grid(kind, run):
    rank, batch = kind.randint(2, 3), run.randint(1, 2)
    size = ints(batch, 3, *run.some(rank, 2, 5))
    return Call("AffineGrid", 20, run.array(batch, rank, rank + 1), size, align_corners=kind.flag())


@draw
def windows_of_an_image(kind, run):
    kernel, strides, dilations, pads = kind.some(2, 1, 3), kind.some(2, 1, 2), kind.some(2, 1, 2), kind.some(4, 0, 2)
    image, batch, taps = run.some(2, 5, 8), run.randint(1, 2), kernel[0] * kernel[1]
    space = [(image[i] + pads[i] + pads[i + 2] - (kernel[i] - 1) * dilations[i] - 1) // strides[i] + 1 for i in (0, 1)]
    attributes = {"strides": strides, "dilations": dilations, "pads": pads}
    if kind.flag():
        columns = run.array(batch, 2 * taps, space[0] * space[1])
        return Call("Col2Im", 18, columns, ints(*image), Stored(ints(*kernel)), **attributes)
    group, offset_group = kind.some(2, 1, 2)
    weights, bias = Stored(kind.array(6, 4 // group, *kernel)), Stored(kind.array(6))
    offsets, mask = (run.array(batch, offset_group * taps * count, *space) for count in (2, 1))
    inputs = run.array(batch, 4, *image), weights, offsets, bias, kind.pick(None, mask)
    return Call("DeformConv", 19, *inputs, group=group, offset_group=offset_group, **attributes)


@draw
def boxes(kind, run):
    x, count = run.array(2, 3, *run.some(2, 4, 9)), run.randint(1, 6)
    corners, images = 3 * run.array(count, 2) + 2, run.indices(count, 0, 2)
    rois, scale = np.hstack([corners, corners + 5 * abs(run.array(count, 2))]), kind.pick(1.0, 0.5)
    height, width = kind.some(2, 1, 3)
    aligned = {"output_height": height, "output_width": width, "sampling_ratio": kind.randint(0, 2)}
    tagged, limits = np.column_stack([images, rois]).astype(np.float32), (ints(3), floats(0.1), floats(-0.5))
    return kind.pick(
        *(
            Call("RoiAlign", v, x, rois, images, mode=kind.pick("avg", "max"), spatial_scale=scale, **aligned)
            for v in (10, 16)
        ),
        Call("MaxRoiPool", 7, x, tagged, pooled_shape=[height, width], spatial_scale=scale),
        Call("NonMaxSuppression", 11, rois[None], run.array(1, 2, count), *limits, center_point_box=kind.flag()),
    )
