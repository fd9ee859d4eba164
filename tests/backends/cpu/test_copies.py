"""Copies between layouts: right for any strides, and made of vectors."""

import re

import numpy as np
import pytest
from support.arm.emulator import on_arm
from support.comparing import compile_for
from support.kernels import functions_for, kernels_of

import ferrule
from ferrule import ops
from ferrule.backends.cpu.kernels.pointwise.concat import LARGE_BYTES
from ferrule.llvm.target import portable_target


@pytest.mark.parametrize("target", ["host", "avx2", "generic", *on_arm("cortex-a53")])
@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.int32, np.float64])
def test_random_layouts(dtype, target, monkeypatch):
    rng = np.random.default_rng(list(f"{target}{dtype}".encode()))
    inputs, outputs, feeds, wanted = [], {}, {}, {}
    for name in "abcdefgh":
        shape = rng.permutation([rng.integers(20, 150), *rng.integers(1, 6, 3)])
        key, order = (
            tuple(slice(None, None, int(step)) for step in rng.choice([1, 1, 1, 1, -1, 2], 4)),
            rng.permutation(4),
        )
        feeds[name] = rng.integers(0, 250, shape).astype(dtype)
        wanted[name] = feeds[name][key].transpose(order)
        inputs.append(x := ferrule.parameter(name, dtype, shape))
        sizes = [3 if size == 1 else size for size in wanted[name].shape]
        outputs[name + "'"] = ops.broadcast_to(ops.transpose(x[key], order), sizes)
    results = compile_for(ferrule.Graph(inputs, outputs), target, monkeypatch).run(feeds)
    for found, array in zip(results.values(), wanted.values(), strict=True):
        np.testing.assert_array_equal(found, np.broadcast_to(array, found.shape))


@pytest.mark.parametrize("target", ["avx512", "avx2", "neon"])
@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32, np.int64])
def test_reorg_and_concatenation_move_whole_vectors(dtype, target):
    lanes = portable_target(target).vector_bytes // np.dtype(dtype).itemsize
    shapes = [(2, 8, 768, 768), (2, 768, 768, 3), (2, 768, 768, 64)]
    planes, pixels, deep = inputs = [ferrule.parameter(str(shape), dtype, shape) for shape in shapes]
    results = [ops.reorg(planes, stride) for stride in (2, 3, 4)] + [ops.reorg(x, 2, "NHWC") for x in (pixels, deep)]
    results += [ops.concat_at(planes, ops.narrow(planes, axis, 0, 1), 1, axis) for axis in (0, 1)]
    graph = ferrule.Graph(inputs, {str(number): value for number, value in enumerate(results)})
    texts = functions_for(graph, portable_target(target))
    assert len(texts) >= len(results)
    for text in texts:
        main_loop = next(block for block in re.split(r"^b\d+.*:$", text, flags=re.M) if "store <" in block)
        assert set(re.findall(r"(?:load|store) <(\d+) x", main_loop)) == {str(lanes)}
        assert "insertelement" not in main_loop and "extractelement" not in main_loop


@pytest.mark.parametrize("target", ["host", "avx2", *on_arm("cortex-a53")])
@pytest.mark.parametrize(
    ("dtype", "widths"), [("B", (3, 1)), ("f", (1, 1, 1)), ("e", (64, 13, 7)), ("f", (300, 1, 45)), ("d", (2,) * 19)]
)
def test_short_rows_are_concatenated_in_one_pass(dtype, widths, target, monkeypatch):
    inputs = [ferrule.parameter(str(number), dtype, ("rows", width + 1)) for number, width in enumerate(widths)]
    graph = ferrule.Graph(inputs, {"y": ops.concat([x[:, 1:] for x in inputs], 1)})
    program, rng = compile_for(graph, target, monkeypatch), np.random.default_rng(0)
    least = LARGE_BYTES // (sum(widths) * np.dtype(dtype).itemsize)
    for rows in (least + 3, least + 70, 5):
        feeds = {name: rng.integers(0, 250, (rows, x.shape[1])).astype(dtype) for name, x in graph.inputs.items()}
        np.testing.assert_array_equal(program.run(feeds)["y"], np.hstack([x[:, 1:] for x in feeds.values()]))
    if target == "host":
        assert set(kernels_of(program, feeds)) == {"ConcatKernel"}
