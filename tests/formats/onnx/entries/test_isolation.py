"""A NaN, an infinity or a huge filler reaches only the results that depend on it. ONNX Runtime says which those are."""

import numpy as np
import pytest
from support.onnx_ops.one_node import DEVICES, Call, Stored, floats, ints

POISONS = (np.nan, np.inf, -1e20)
MOST_PLACES = 24


def drawn(*shape):
    return np.random.default_rng(shape).uniform(-1, 1, shape).astype(np.float32)


def resized(sizes, transform="half_pixel", **attributes):
    sizes = Stored(ints(1, 2, *sizes))
    return Call("Resize", 19, IMAGE, None, None, sizes, coordinate_transformation_mode=transform, **attributes)


def transposed(window, stride, dilation):
    return Call("ConvTranspose", 11, IMAGE, drawn(2, 2, window, window), strides=[stride] * 2, dilations=[dilation] * 2)


def recurrent(op, gates):
    weights = [Stored(drawn(2, 3 * gates, size)) for size in (2, 3)]
    lengths = np.int32([4, 1, 2])
    return Call(op, 14, drawn(4, 3, 2), *weights, None, lengths, outputs=2, hidden_size=3, direction="bidirectional")


def attention(mask=None, **attributes):
    return Call("Attention", 23, drawn(1, 2, 3, 4), drawn(1, 2, 5, 4), drawn(1, 2, 5, 2), mask, **attributes)


IMAGE, MATRIX, LABELS = drawn(1, 2, 3, 4), drawn(4, 5), ints(1, 3, 0, 3)
BOXES = floats([0, 0, 1, 1], [-4, -3, 1.5, 1.2], [1, 1, 3, 2], [2.2, 0.4, 9, 8]), ints(0, 0, 0, 0)
GRID = np.concatenate([drawn(1, 4, 5, 2) * 1.6, np.round(drawn(1, 2, 5, 2))], 1)

# A name, then a call and the inputs to poison in turn.
CASES = {
    **{
        f"ConvTranspose {window} by {stride}, {dilation} apart": (transposed(window, stride, dilation), (0,))
        for window, stride, dilation in [(3, 1, 1), (2, 1, 2), (2, 2, 1), (4, 2, 1), (3, 2, 1), (2, 3, 1), (3, 2, 3)]
    },
    **{
        f"Resize {mode} {transform} to {sizes}": (resized(sizes, transform, mode=mode), (0,))
        for mode in ("linear", "cubic")
        for transform, sizes in [("half_pixel", (6, 8)), ("align_corners", (5, 7)), ("asymmetric", (3, 8))]
    },
    "Resize down": (resized((1, 2), mode="linear"), (0,)),
    "Resize with antialiasing": (resized((2, 3), mode="linear", antialias=1), (0,)),
    "Resize without the outside": (resized((5, 7), mode="cubic", exclude_outside=1), (0,)),
    **{
        f"GridSample {mode} {padding}": (
            Call("GridSample", 20, IMAGE, GRID, mode=mode, padding_mode=padding, align_corners=1),
            (0,),
        )
        for mode in ("nearest", "linear", "cubic")
        for padding in ("zeros", "border", "reflection")
    },
    "RoiAlign": (Call("RoiAlign", 16, IMAGE, *BOXES, output_height=2, output_width=2), (0,)),
    "DeformConv": (Call("DeformConv", 19, IMAGE, drawn(2, 2, 2, 2), drawn(1, 8, 2, 3) * 3), (0, 1)),
    "Col2Im": (Call("Col2Im", 18, drawn(1, 4, 6), Stored(ints(3, 4)), Stored(ints(2, 2))), (0,)),
    "CumSum": (Call("CumSum", 14, MATRIX, Stored(np.int64(1)), exclusive=1), (0,)),
    "CumSum backwards": (Call("CumSum", 14, MATRIX, Stored(np.int64(0)), exclusive=1, reverse=1), (0,)),
    "AveragePool": (Call("AveragePool", 19, IMAGE, kernel_shape=[2, 2], pads=[1] * 4, ceil_mode=1), (0,)),
    "LRN": (Call("LRN", 13, drawn(1, 7, 1, 2), size=3), (0,)),
    "Gemm without C": (Call("Gemm", 13, MATRIX, drawn(5, 3), drawn(3), beta=0.0), (0, 1, 2)),
    "a diagonal": (Call("Einsum", 12, drawn(4, 4), equation="ii->i"), (0,)),
    "STFT": (Call("STFT", 17, drawn(1, 16, 1), Stored(np.int64(3)), drawn(4)), (0,)),
    "Trilu": (Call("Trilu", 14, MATRIX), (0,)),
    "OneHot": (Call("OneHot", 11, LABELS, Stored(np.int64(4)), floats(2, 3)), (2,)),
    "Pad": (Call("Pad", 18, MATRIX, Stored(ints(1, -1, 2, 1)), np.array(2, np.float32)), (0, 2)),
    "PRelu": (Call("PRelu", 16, MATRIX, drawn(5)), (0, 1)),
    "ScatterElements": (Call("ScatterElements", 18, MATRIX, LABELS[None], drawn(1, 4), reduction="add"), (0, 2)),
    **{
        f"{op} {reduction}": (Call(op, 13, MATRIX, LABELS, drawn(5) + 2, ignore_index=3, reduction=reduction), (0, 2))
        for op in ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
        for reduction in ("none", "mean")
    },
    **{op: (recurrent(op, gates), (0,)) for op, gates in [("RNN", 1), ("GRU", 3), ("LSTM", 4)]},
    "Attention with a mask": (attention(np.tri(3, 5, 1, bool)), (0, 1, 2)),
    "causal Attention": (attention(is_causal=1), (0, 1, 2)),
}


def poisoned(feeds, name):
    places = np.random.default_rng(0).permutation(feeds[name].size)[:MOST_PLACES]
    for place in places:
        for poison in POISONS:
            array = feeds[name].copy()
            array.flat[place] = poison
            yield f"{poison} at {place} of {name}", feeds | {name: array}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", CASES)
def test_poison_goes_no_further_than_in_onnx_runtime(case, device):
    call, inputs = CASES[case]
    program, session = call.program(device), call.session()
    clean, spared = session.run(None, call.feeds), 0
    for index in inputs:
        for label, feeds in poisoned(call.feeds, f"x{index}"):
            for ours, theirs, before in zip(program.run(feeds).values(), session.run(None, feeds), clean, strict=True):
                same = theirs == before
                np.testing.assert_allclose(ours[same], before[same], 1e-4, 1e-4, err_msg=label)
                spared += same.sum()
    assert spared
