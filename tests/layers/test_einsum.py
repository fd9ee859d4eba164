import numpy as np
import pytest
from layers.samples import DEVICES, Sample, check, seeds

from ferrule.errors import ShapeError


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


@seeds(48)
def test_random_equations(device, seed):
    check(einsum, device, seed, numpy_einsum, tolerance=0)


@pytest.mark.parametrize("device", DEVICES)
def test_an_empty_sum_is_zero(device):
    (result,) = Sample("Einsum", np.ones((2, 0)), np.ones((0, 3)), equation="ij,jk").run(device)
    np.testing.assert_array_equal(result, np.zeros((2, 3)), strict=True)


@pytest.mark.parametrize(
    ("equation", "message"),
    [
        ("ij,jk", "2 terms for 1 inputs"),
        ("ijk", "does not fit"),
        ("i1", "only letters"),
        ("ii", "differ in size"),
        ("ij->ii", "repeats a label"),
        ("ij->k", "no input has"),
    ],
)
def test_bad_equations_are_refused(equation, message):
    with pytest.raises(ShapeError, match=message):
        Sample("Einsum", np.ones((2, 3)), equation=equation).run("reference")
