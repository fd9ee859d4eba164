"""`ops.resize` beside Pillow and ONNX Runtime."""

import numpy as np
import pytest
from PIL import Image
from support.models import floats
from support.onnx_ops.one_node import Call, ints

import ferrule
from ferrule import ops

SHAPES = [(23, 31), (5, 4), (8, 40)]
FILTERS = {"nearest": Image.NEAREST, "linear": Image.BILINEAR, "cubic": Image.BICUBIC}


@pytest.mark.parametrize("mode", FILTERS)
def test_antialiased_images_of_any_size_are_pillows(mode):
    x = ferrule.parameter("x", np.float32, ["height", "width", 2])
    program = ferrule.compile(ferrule.Graph([x], {"y": ops.resize(x, (8, 16), mode, axes=(0, 1), antialias=True)}))
    for shape in SHAPES:
        image = floats(*shape, 2)
        wanted = np.stack([Image.fromarray(image[..., n]).resize((16, 8), FILTERS[mode]) for n in range(2)], -1)
        np.testing.assert_allclose(program.run({"x": image})["y"], wanted, atol=1e-5)
    assert program.compilations <= 1 and not program.host_ops


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("transform", ["half_pixel", "align_corners"])
def test_plain_interpolation_is_onnx_runtimes(mode, transform):
    x, image = ferrule.parameter("x", np.float32, [1, 2, "h", "w"]), floats(1, 2, 5, 9)
    y = ops.resize(x, (2 * x.shape[2] + 1, 4), mode, align_corners=transform == "align_corners")
    call = Call("Resize", 19, image, None, None, ints(1, 2, 11, 4), mode=mode, coordinate_transformation_mode=transform)
    got = ferrule.compile(ferrule.Graph([x], {"y": y}), "reference").run({"x": image})["y"]
    np.testing.assert_allclose(got, call.expected()[0], atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [(([2], "area"), "mode"), (([2, 2, 2],), "axis"), (([-1],), "negative"), (([1.5],), "integers")],
)
def test_bad_arguments(arguments, words):
    with pytest.raises(ferrule.errors.ShapeError, match=words):
        ops.resize(ferrule.parameter("x", np.float32, [3, 4]), *arguments)
