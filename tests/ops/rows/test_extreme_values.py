"""NaN, infinities and huge fillers reach only the results that depend on them, over a sequence of shapes."""

import numpy as np
import pytest
from support.comparing import OTHER_TARGETS, compile_for
from support.onnx_ops.samples import DEVICES
from support.random_graphs import SEEDS, Grower

import ferrule
from ferrule import ops

POISONS = [np.nan, np.inf, -np.inf, 1e20, -1e20, -3.4e38, -9999]


def faults(found, wanted, clean, poison):
    """Where the reference ignores the poison, so must we. A NaN must also reach all that it reaches there."""
    untouched = wanted == clean
    scale = np.abs(clean[np.isfinite(clean)]).max(initial=1)
    wrong = untouched & ~np.isclose(found, clean, 3e-4, 3e-4 * scale)
    return np.argwhere(wrong | (np.isnan(found) != np.isnan(wanted)) if np.isnan(poison) else wrong)


class ImageGrower(Grower):
    """Starts with tensors that are large enough for Winograd's method, and adds masks."""

    def __init__(self, seed):
        super().__init__(seed)
        self.inputs = [ferrule.parameter(name, np.float32, ["n", 17, "m", 18]) for name in "ab"]
        self.values = [
            self.inputs[1],
            ops.conv(self.inputs[0], self.weights(17, 17, 3, 3, scale=0.1), before=1, after=1),
        ]

    def add_causal_attention(self, x):
        if not isinstance(count := x.shape[-2], int) or count <= 64:
            visible = ops.less_equal(ops.iota(count), ops.iota(count)[:, None])
            scores = ops.where(visible, ops.tanh(x * 0.5) @ ops.move_axis(x, -1, -2) * 0.1, -np.inf)
            return ops.softmax(scores) @ ops.broadcast_to(self.weights(1), x.shape)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_graphs(seed, monkeypatch):
    grower = (ImageGrower if seed % 2 else Grower)(seed + 1000)
    graph = grower.graph()
    target = OTHER_TARGETS[seed // 3 % len(OTHER_TARGETS)] if seed % 3 == 0 else "host"
    program, reference = compile_for(graph, target, monkeypatch), ferrule.compile(graph, device="reference")
    for sizes in [(2, 9), (1, 7), (3, 6)]:
        feeds = grower.feeds(*sizes)
        clean = reference.run(feeds)
        for poison in [np.nan, grower.pick(POISONS[1:])]:
            spoilt = {name: array.copy() for name, array in feeds.items()}
            spoilt["a"].flat[place := grower.rng.integers(spoilt["a"].size)] = poison
            found, results = program.run(spoilt), reference.run(spoilt)
            if 1e30 < abs(poison) < np.inf:
                # The reference may overflow and so lose this filler. A smaller one shows which results depend on it.
                spoilt["a"].flat[place] = poison * 1e-8
                milder = reference.run(spoilt)
                results = {name: np.where(x == clean[name], milder[name], x) for name, x in results.items()}
            for name, wanted in results.items():
                wrong = faults(found[name], wanted, clean[name], poison)
                assert not len(wrong), f"{poison} spoils {name} at {wrong[:3].tolist()} for {sizes}\n{graph}"


@pytest.mark.parametrize("target", ["host", *OTHER_TARGETS])
@pytest.mark.parametrize(("channels", "side", "padding"), [(64, 16, 1), (17, 14, 1), (19, 13, 0), (32, 11, 2)])
def test_one_pixel_spoils_only_the_windows_that_cover_it(channels, side, padding, target, monkeypatch):
    rng = np.random.default_rng(side)
    x = ferrule.parameter("x", np.float32, [1, channels, side, side])
    weights = ops.constant(rng.standard_normal((21, channels, 3, 3)) / 30, np.float32)
    graph = ferrule.Graph([x], {"y": ops.conv(x, weights, before=padding, after=padding)})
    program, reference = compile_for(graph, target, monkeypatch), ferrule.compile(graph, device="reference")
    for poison in POISONS * 3:
        image = rng.standard_normal(x.shape, np.float32)
        image[0, rng.integers(channels), rng.integers(side), rng.integers(side)] = poison
        np.testing.assert_allclose(program.run({"x": image})["y"], reference.run({"x": image})["y"], 1e-4, 1e-4)


def test_windows_of_zeros_give_exactly_zero():
    x = ferrule.parameter("x", np.float32, [1, 32, 16, 16])
    weights = np.random.default_rng(0).standard_normal((32, 32, 3, 3), np.float32)
    image = np.zeros(x.shape, np.float32)
    image[..., :5] = np.random.default_rng(1).standard_normal((32, 16, 5))
    graph = ferrule.Graph([x], {"y": ops.conv(x, ops.constant(weights), before=1, after=1)})
    result = ferrule.compile(graph).run({"x": image})["y"]
    assert result[..., :6].all() and not result[..., 6:].any()


@pytest.mark.parametrize("device", ["cpu", pytest.param("opencl", marks=pytest.mark.opencl)])
@pytest.mark.parametrize("poison", [np.nan, np.inf, 3e38])
def test_a_hidden_key_stays_hidden(poison, device):
    queries, keys, values = (ferrule.parameter(name, np.float32, [2, 40, 16]) for name in "qkv")
    scores = ops.where(ops.constant(np.tri(40, dtype=bool)), queries @ ops.move_axis(keys, -1, -2), -np.inf)
    graph = ferrule.Graph([queries, keys, values], {"y": ops.softmax(scores) @ values})
    feeds = dict(zip("qkv", np.random.default_rng(0).standard_normal((3, 2, 40, 16), np.float32), strict=True))
    wanted = ferrule.compile(graph, "reference").run(feeds)["y"]
    feeds["k"][:, 30] = poison
    np.testing.assert_allclose(ferrule.compile(graph, device).run(feeds)["y"][:, :30], wanted[:, :30], 1e-4, 1e-5)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("stride", "gap", "crop", "groups"), [(1, 1, 0, 1), (2, 1, 1, 1), (3, 2, -1, 2)])
def test_a_weight_of_a_transposed_convolution_reaches_only_its_own_results(stride, gap, crop, groups, device):
    rng = np.random.default_rng(0)
    x, weights = rng.standard_normal((2, 4, 5, 6), np.float32), rng.standard_normal((4, 3, 3, 4), np.float32)
    weights[0, 0, 0, 0], weights[3, 1, 2, 1] = np.nan, np.inf
    wanted = np.zeros((2, 3 * groups, 4 * stride + 2 * gap + 1, 5 * stride + 3 * gap + 1))
    for channel, out, row, column in np.ndindex(weights.shape):
        places = wanted[:, channel * groups // 4 * 3 + out, row * gap :: stride, column * gap :: stride]
        places[:, :5, :6] += x[:, channel] * weights[channel, out, row, column]
    wanted = wanted[..., 1:, 1:] if crop > 0 else np.pad(wanted, [(0, 0), (0, 0), (-crop, 0), (-crop, 0)])
    given = ferrule.parameter("x", np.float32, ["n", 4, "m", 6])
    y = ops.conv_transpose(given, ops.constant(weights), strides=stride, dilations=gap, before=crop, groups=groups)
    found = ferrule.compile(ferrule.Graph([given], {"y": y}), device).run({"x": x})["y"]
    np.testing.assert_allclose(found, wanted, 1e-5, 1e-5)
