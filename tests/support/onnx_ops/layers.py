"""Random draws of the large ops, which are tried both as they come and at extremes."""

import numpy as np
from support.onnx_ops.samples import (
    Sample,
    Stored,
)


def attention(draw, opset):
    batch, tokens, count = draw.batch, draw.length, draw.pick(draw.length, draw.length + 2)
    key_heads, group, packed = draw.pick(1, 2), draw.pick(1, 3), draw.pick(0, 1)
    heads, cache = key_heads * group, draw.pick("none", "past", "outside" if opset > 23 else "none")
    shapes = [(heads, tokens, 8), (key_heads, count, 8), (key_heads, count, 4)]
    inputs = [draw.normal(batch, n, h * d) if packed else draw.normal(batch, h, n, d) for h, n, d in shapes]
    total = count + (batch + 1) * (cache == "past")
    mask = draw.normal(*draw.pick((), (batch, 1), (1, heads)), tokens, total - draw.pick(0, opset > 24))
    inputs.append(draw.pick(None, mask, mask > -0.5, mask > 1))
    if cache == "past":
        inputs += [draw.normal(batch, key_heads, batch + 1, width) for width in (8, 4)]
    elif cache == "outside":
        inputs += [None, None, draw.integers(1, total - 1, batch, dtype=np.int64)]
    attributes = {"is_causal": draw.pick(0, 1), "scale": draw.maybe(0.3), "softcap": draw.pick(None, None, 1.5)}
    if packed:
        attributes |= {"q_num_heads": heads, "kv_num_heads": key_heads}
    if opset > 24:
        attributes |= {"left_window_size": draw.pick(-1, 0, 2), "right_window_size": draw.pick(-1, 1)}
    outputs = [0, *[1, 2] * (cache == "past"), *draw.pick([], [3] if cache == "past" else [])]
    return Sample(
        "Attention", *inputs, outputs=outputs, opset=opset, qk_matmul_output_mode=draw.pick(1, 2, 3), **attributes
    )


def group_query(draw, phase=None, **overrides):
    phase = phase or draw.pick("prompt", "continuation", "token")
    batch, tokens = 1 if phase == "continuation" else draw.batch, 1 if phase == "token" else draw.length
    stored = 0 if phase == "prompt" else draw.length + 1
    counts = draw.integers(1, stored, batch) + 1 if phase == "token" else np.full(batch, stored + tokens, np.int32)
    counts[0] = total = stored + tokens
    heads, rotary, causal = draw.pick(2, 4), draw.pick(0, 1), draw.pick(1, 1, 1, 0)
    parts = [draw.normal(batch, tokens, 16 * count) for count in (heads, 2, 2)]
    return Sample(
        "ms.GroupQueryAttention",
        *draw.pick(parts, [np.concatenate(parts, -1), None, None]),
        *draw.normal(2, batch, 2, stored, 16),
        *(counts - 1, np.array(total, np.int32)),
        *(draw.weights(32, 8) if rotary else None for _ in "cs"),
        draw.maybe(draw.integers(0, 9, batch, tokens, dtype=np.int64)) if rotary else None,
        draw.maybe(draw.normal(batch, draw.pick(1, heads), tokens, total)),
        draw.pick(None, None, draw.weights(heads)),
        outputs=3,
        **{"num_heads": heads, "kv_num_heads": 2, "do_rotary": rotary, "rotary_interleaved": draw.pick(0, 1)},
        **{"scale": draw.maybe(0.3), "softcap": draw.pick(None, None, 2.0), "smooth_softmax": draw.pick(None, 0, 1)},
        **{"causal": causal, "local_window_size": draw.maybe(3) if causal else None, **overrides},
    )


def numpy_einsum(sample):
    return [np.einsum(sample.node.attribute[0].s.decode(), *sample.feeds.values())]


def einsum(draw):
    sizes, dots = {"a": draw.batch, "b": draw.length, "C": 3, "d": 1, "e": 4}, draw.pick(0, 1)
    terms, shapes = [], []
    for _ in range(draw.pick(1, 2, 2, 3, 4)):
        labels = [draw.pick(*sizes) for _ in range(draw.pick(0, 1, 2, 3, 4))]
        shape = [draw.pick(1, *[sizes[label]] * 7) if labels.count(label) == 1 else sizes[label] for label in labels]
        if dots and draw.pick(0, 1, 1):
            place = draw.pick(*range(len(labels) + 1))
            labels[place:place], shape[place:place] = ["..."], draw.pick([], [2], [3, 1], [3, 2])
        terms.append("".join(labels))
        shapes.append(shape)
    equation = ", ".join(terms)
    kept = [label for label in draw.options.permutation(list(sizes)) if label in equation and draw.pick(0, 1)]
    equation += draw.pick("", " -> " + "".join(kept[:1]) + "..." * dots + "".join(kept[1:]))
    dtype = draw.pick(np.float32, np.float64, np.int64)
    return Sample("Einsum", *(draw.integers(-3, 3, *shape, dtype=dtype) for shape in shapes), equation=equation)


def fused_conv(draw):
    name, values = draw.pick(("Sigmoid", None), ("LeakyRelu", [0.2]), ("Clip", [0.0, 1.5]), ("HardSigmoid", [0.3, 0.4]))
    shape = (draw.batch, 4, draw.length, 5)
    inputs = [draw.normal(*shape), draw.weights(4, 2, 3, 3), draw.weights(4), draw.maybe(draw.normal(*shape))]
    return Sample("ms.FusedConv", *inputs, group=2, pads=[1] * 4, activation=name, activation_params=values)


def skip_norm(draw):
    shape, simplified = (draw.batch, draw.length, 12), draw.pick(0, 1)
    vectors = [draw.weights(12), *(draw.maybe(draw.weights(12)) for _ in range(2 - simplified))]
    name, skip = f"ms.Skip{'Simplified' * simplified}LayerNormalization", draw.normal(*shape[draw.pick(0, 1) :])
    return Sample(name, draw.normal(*shape), skip, *vectors, epsilon=draw.maybe(0.1), outputs=draw.pick([0], [0, 3]))


def product(op, draw):
    depth, width, stored = draw.pick(5, 64), draw.pick(3, 33), draw.pick(np.int8, np.uint8)
    a, b = draw.codes(np.uint8, draw.batch, draw.length, depth), draw.stored_codes(stored, depth, width)
    columns = draw.pick((), (width,))
    a_scale, b_scale, scale = draw.scales(), draw.scales(*columns), draw.scales(about=0.5)
    a_zero, zero = draw.stored_codes(np.uint8), draw.stored_codes(np.uint8)
    b_zero, bias = draw.stored_codes(stored, *columns, spread=9), draw.maybe(draw.weights(width))
    match op:
        case "MatMulInteger":
            return Sample(op, a, b, draw.maybe(a_zero), draw.maybe(b_zero))
        case "QLinearMatMul":
            return Sample(op, a, a_scale, a_zero, b, b_scale, b_zero, scale, zero)
        case "ms.MatMulIntegerToFloat":
            return Sample(op, a, b, a_scale, b_scale, draw.maybe(a_zero), draw.maybe(b_zero), bias)
        case "ms.DynamicQuantizeMatMul":
            return Sample(op, draw.normal(*a.shape), b, b_scale, draw.maybe(b_zero), bias)
    left, right = draw.pick(0, 1), draw.pick(0, 1)
    operands = [a[0].T if left else a[0], a_scale, a_zero, Stored(b.array.T) if right else b, b_scale, b_zero]
    operands += [draw.maybe(draw.stored_codes(np.int32, width, spread=999)), *draw.pick((), (scale, zero))]
    return Sample(op, *operands, transA=left, transB=right, alpha=draw.pick(1.0, 0.5))


SHAPES = {"RNN": (1, 1, 1), "GRU": (3, 2, 1), "LSTM": (4, 3, 2)}  # Gates, activations and states.
PARAMETERS = {"Tanh": 0, "Sigmoid": 0, "Softsign": 0, "Relu": 0, "Softplus": 0, "Elu": 1, "LeakyRelu": 1}
PARAMETERS |= {"ThresholdedRelu": 1, "HardSigmoid": 2, "ScaledTanh": 2, "Affine": 2}


def layer(op, draw, layout=0):
    (gates, functions, states), size, width = SHAPES[op], draw.pick(1, 4, 17), draw.pick(3, 8)
    direction = draw.pick("forward", "reverse", "bidirectional")
    count = 1 + (direction == "bidirectional")
    attributes = {"hidden_size": size, "direction": direction, "clip": draw.maybe(0.8)}
    if draw.pick(0, 1):
        names = [draw.pick(*PARAMETERS) for _ in range(functions * count)]
        for label, least in (("activation_alpha", 1), ("activation_beta", 2)):
            values = [draw.pick(0.3, 0.6) for name in names if op == "RNN" or PARAMETERS[name] >= least]
            attributes[label] = values or None
        attributes |= {"activations": names, "clip": 0.8}
    if op != "RNN":
        attributes["input_forget" if op == "LSTM" else "linear_before_reset"] = draw.pick(0, 1)
    ordered = (lambda x: x.swapaxes(0, 1)) if layout else np.asarray
    inputs = [
        ordered(draw.normal(draw.length, draw.batch, width)),
        draw.weights(count, gates * size, width),
        Stored(draw.weights(count, gates * size, size).array / size**0.5),
        draw.maybe(draw.weights(count, 2 * gates * size)),
        draw.maybe(draw.integers(0, draw.length, draw.batch)),
        *(draw.maybe(ordered(draw.normal(count, draw.batch, size))) for _ in range(states)),
        draw.maybe(draw.weights(count, 3 * size)) if op == "LSTM" else None,
    ]
    return Sample(op, *inputs, outputs=1 + states, layout=layout, **attributes)


def dft(draw, dtype=np.float32, resize=True):
    inverse, onesided, axis = draw.pick(0, 1), draw.pick(0, 1), draw.pick(0, 1)
    parts = 1 + inverse if onesided else draw.pick(1, 2)
    x = draw.normal(draw.batch, draw.length, parts, dtype=dtype).swapaxes(1, axis)
    length = draw.maybe(Stored(np.array(draw.pick(1, 4, 9)))) if resize else None
    return Sample("DFT", x, length, axis=axis, inverse=inverse, onesided=onesided, opset=17)
