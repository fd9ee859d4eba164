"""Sizes follow a graph's edits: new inputs in front of a model, and cuts through it."""

import pickle

import numpy as np
import onnx
import onnxruntime
import pytest
from support.models import floats, model_bytes

import ferrule
from ferrule import Graph, ops, parameter
from ferrule.errors import GraphError, ShapeError

# As exporters write a transformer: positions, heads and the mask all take their sizes from `ids`.
TEXT = model_bytes(
    """g (int64[batch, tokens] ids, int64[batch, tokens] types, float[batch, tokens] mask)
        => (float[batch, tokens, 2, 2] y, int64[2] shape)
        <int64[1] zero = {0}, int64[1] last = {-1}, int64[2] heads = {2, 2}> {
    shape = Shape(ids)
    length = Shape<start = 1>(ids)
    positions = Slice(places, zero, length)
    a = Gather(words, ids)  b = Gather(words, types)  both = Add(a, b)  embedded = Add(both, positions)
    wide = Expand(mask, shape)  column = Unsqueeze(wide, last)  hidden = Mul(embedded, column)
    lead = Shape<end = 2>(hidden)  pattern = Concat<axis = 0>(lead, heads)
    y = Reshape(hidden, pattern) }""",
    words=floats(9, 4),
    places=floats(16, 4, seed=1),
)
IMAGE = model_bytes(
    """g (float[batch, 3, height, width] x) => (float[batch, 3, cells] y, float[batch, 3, height, width] large)
        <int64[3] flat = {0, 3, -1}> {
    half = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(x)
    quarter = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(half)
    y = Reshape(quarter, flat)
    mean = GlobalAveragePool(quarter)  shape = Shape(x)  large = Expand(mean, shape) }"""
)
FOUND = model_bytes(
    """g (float[n] x) => (float[found, 1] y) <int64[2] column = {-1, 1}> {
    places = NonZero(x)  kept = Cast<to = 1>(places)  y = Reshape(kept, column) }"""
)


def text_feeds(batch=2, tokens=5):
    ids = np.arange(batch * tokens).reshape(batch, tokens) % 9
    return {"ids": ids, "types": ids % 2, "mask": floats(batch, tokens)}


def by_onnxruntime(content, feeds):
    session = onnxruntime.InferenceSession(content)
    return dict(zip([output.name for output in session.get_outputs()], session.run(None, feeds), strict=True))


def inner_value(content, name, feeds):
    return ferrule.compile(ferrule.load(content), "reference", outputs=[name]).run(feeds)[name]


@pytest.fixture
def check(tmp_path):
    """Run a graph as it is, pickled, from a .ferrule file, and as ONNX in ONNX Runtime."""

    def run(graph, feeds, expected):
        ferrule.save(graph, tmp_path / "edited.ferrule")
        ferrule.save(graph, tmp_path / "edited.onnx")
        copies = pickle.loads(pickle.dumps(graph)), ferrule.load(tmp_path / "edited.ferrule")
        results = [ferrule.compile(graph).run(feeds), by_onnxruntime(str(tmp_path / "edited.onnx"), feeds)]
        for result in results + [ferrule.compile(copy, "reference").run(feeds) for copy in copies]:
            for name in graph.outputs:
                np.testing.assert_allclose(result[name], expected[name], rtol=1e-5, atol=1e-6, strict=True)

    return run


@pytest.mark.parametrize("shape", [["batch", "tokens"], ["b", "t"], [None, None], [2, 5], ["b", 5]])
def test_inputs_of_another_type_take_over_the_sizes(shape, check):
    graph, feeds = ferrule.load(TEXT), text_feeds()
    ids, types = parameter("ids", np.int32, shape), parameter("types", np.int32, shape)
    graph.inputs["ids"].replace(ops.cast(ids, np.int64))
    graph.inputs["types"].replace(ops.cast(types, np.int64))
    narrow = feeds | {name: feeds[name].astype(np.int32) for name in ("ids", "types")}
    check(Graph([ids, types, graph.inputs["mask"]], graph.outputs), narrow, by_onnxruntime(TEXT, feeds))


@pytest.mark.parametrize("shape", [["batch", "height", "width", 3], ["n", "width", "height", 3], [2, 9, 14, 3]])
def test_preprocessing_may_change_the_sizes(shape, check):
    graph, image = ferrule.load(IMAGE), parameter("image", np.uint8, shape)
    graph.inputs["x"].replace(ops.transpose(image[:, 1:, ::2] / 255.0, [0, 3, 1, 2]))
    pixels = np.random.default_rng(0).integers(0, 256, (2, 9, 14, 3), np.uint8)
    expected = by_onnxruntime(IMAGE, {"x": (pixels[:, 1:, ::2] / np.float32(255)).transpose(0, 3, 1, 2)})
    check(Graph([image], graph.outputs), {"image": pixels}, expected)


def test_an_input_is_computed_from_another_in_place(check):
    graph, feeds = ferrule.load(TEXT), text_feeds()
    graph.inputs.pop("ids").replace(graph.inputs["types"] + 3)
    expected = by_onnxruntime(TEXT, feeds | {"ids": feeds["types"] + 3})
    check(graph, {name: feeds[name] for name in graph.inputs}, expected)


def test_a_new_input_may_reuse_the_old_names_for_other_sizes(check):
    x, longer = parameter("x", np.float32, ["n"]), parameter("longer", np.float32, ["n"])
    graph = Graph([x], {"y": x * 2, "counted": ops.iota(x.shape[0])})
    x.replace(longer[::2])
    expected = {"y": floats(7)[::2] * 2, "counted": np.arange(4)}
    check(Graph([longer], graph.outputs), {"longer": floats(7)}, expected)


def test_inputs_that_share_a_size_are_replaced_in_turn(check):
    a, b, pair = parameter("a", np.float32, ["n"]), parameter("b", np.float32, ["n"]), parameter("pair", "f", [2, "m"])
    graph = Graph([a, b], {"y": ops.reshape(a - b, [a.shape[0], 1])})
    a.replace(pair[0])
    b.replace(pair[1])
    check(Graph([pair], graph.outputs), {"pair": floats(2, 3)}, {"y": np.subtract(*floats(2, 3))[:, None]})


def test_a_replacement_whose_size_depends_on_data(check):
    x, flags = parameter("x", np.float32, ["n"]), parameter("flags", np.float32, ["m"])
    graph = Graph([x], {"counted": ops.iota(x.shape[0])})
    found = ferrule.load(FOUND)
    found.inputs["x"].replace(flags)
    x.replace(found.outputs["y"][:, 0])
    check(Graph([flags], graph.outputs), {"flags": np.float32([1, 0, 2, 0, 3])}, {"counted": np.arange(3)})


def test_an_edit_does_not_reach_a_copy():
    graph = ferrule.load(IMAGE)
    copy = graph.copy()
    before = str(copy)
    graph.inputs["x"].replace(parameter("fixed", np.float32, [1, 3, 8, 8]))
    assert graph.outputs["large"].shape == (1, 3, 8, 8)
    assert str(copy) == before


def test_sizes_that_do_not_fit_change_nothing():
    x = parameter("x", np.float32, ["n"])
    graph = Graph([x], {"y": ops.reshape(x, [x.shape[0] // 2, 2])})
    before = str(graph)
    with pytest.raises(ShapeError, match="unchanged"):
        x.replace(parameter("odd", np.float32, [5]))
    assert str(graph) == before


@pytest.mark.parametrize("shape", [["batch", "tokens", 4], ["b", "t", 4], [None, None, 4], [2, 5, 4], None])
@pytest.mark.parametrize(("name", "kept"), [("embedded", ["mask"]), ("hidden", [])])
def test_both_parts_of_a_cut_model_run(name, kept, shape, check):
    graph, feeds = ferrule.load(TEXT), text_feeds()
    inner, values = graph.values()[name], inner_value(TEXT, name, feeds)
    given = parameter("given", np.float32, shape or inner.shape)
    inner.replace(given)
    tail = Graph([given, *(graph.inputs[each] for each in kept)], graph.outputs)
    check(tail, {"given": values} | {each: feeds[each] for each in kept}, by_onnxruntime(TEXT, feeds))
    check(Graph(graph.inputs.values(), {"inner": inner}), feeds, {"inner": values})


def test_a_node_that_both_parts_read_serves_both(check):
    x, given = parameter("x", np.int64, ["n"]), parameter("given", np.int64, ["m"])
    places = ops.iota(x.shape[0]) * 2
    inner = x + places
    y = inner * places
    inner.replace(given)
    check(Graph([given], {"y": y}), {"given": np.full(3, 5)}, {"y": np.array([0, 10, 20])})
    check(Graph([x], {"inner": inner}), {"x": np.full(2, 5)}, {"inner": np.array([5, 7])})


def cut_image(shape):
    graph, half = ferrule.load(IMAGE), parameter("half", np.float32, shape)
    graph.values()["half"].replace(half)
    return graph, half


@pytest.mark.parametrize("size", [(9, 14), (12, 7)])
def test_later_sizes_follow_from_a_strided_one(size, check):
    (graph, half), feeds = cut_image(["n", 3, "h", "w"]), {"x": floats(2, 3, *size)}
    given = {"half": inner_value(IMAGE, "half", feeds)}
    check(Graph([half], {"y": graph.outputs["y"]}), given, by_onnxruntime(IMAGE, feeds))


@pytest.mark.parametrize("shape", [["n", 3, "h", "w"], ["batch", 3, "height", "width"]])
def test_a_cut_that_loses_a_size_is_refused_with_its_name(shape):
    graph, half = cut_image(shape)
    before = graph.outputs["y"].type
    with pytest.raises(GraphError, match=r"needs the size 'height' \(axis 2 of input 'x'\)"):
        Graph([half], graph.outputs)
    assert graph.outputs["y"].type == before


def test_another_input_supplies_a_lost_size_by_name(check):
    (graph, half), feeds = cut_image(["n", 3, "h", "w"]), {"x": floats(2, 3, 9, 14)}
    tail = Graph([half, parameter("size", np.uint8, ["height", "width", 0])], graph.outputs)
    given = {"half": inner_value(IMAGE, "half", feeds), "size": np.zeros((9, 14, 0), np.uint8)}
    check(tail, given, by_onnxruntime(IMAGE, feeds))


def test_a_shared_name_alone_does_not_make_sizes_equal():
    text = "g (float[n] a, float[n] b) => (float[n] y) { h = Relu(b) s = Shape(a) y = Expand(h, s) }"
    graph = ferrule.load(model_bytes(text))
    graph.values()["h"].replace(given := parameter("given", np.float32, ["n"]))
    with pytest.raises(GraphError, match="axis 0 of input 'a'"):
        Graph([given], graph.outputs)


def test_a_cut_may_not_give_an_old_name_another_meaning():
    x = parameter("x", np.float32, ["n"])
    inner = x[::2]
    graph = Graph([x], {"y": ops.reshape(inner, [inner.shape[0], 1])})
    with pytest.raises(GraphError, match="both use the name 'n'"):
        inner.replace(parameter("given", np.float32, ["n"]))
    assert ferrule.compile(graph, "reference").run({"x": floats(5)})["y"].shape == (3, 1)


@pytest.mark.parametrize(
    ("inner_size", "later_size", "expected"),
    [
        (lambda a, b: a + 2, lambda a, b: a, 5),
        (lambda a, b: a * b, lambda a, b: a * b * 2 + 1, 15),
        (lambda a, b: a * 2, lambda a, b: a * 4, 14),
        (lambda a, b: a + b, lambda a, b: (a + b) // 2, 3),
    ],
)
def test_sizes_are_solved_for(inner_size, later_size, expected, check):
    x, given = parameter("x", np.float32, ["a", "b"]), parameter("given", np.int64, ["m"])
    inner = ops.iota(inner_size(*x.shape))
    y = ops.reduce_sum(inner) + ops.iota(later_size(*x.shape))
    inner.replace(given)
    check(Graph([given], {"y": y}), {"given": np.ones(7, np.int64)}, {"y": 7 + np.arange(expected)})


@pytest.mark.parametrize("shape", [[1, "k"], None])
def test_a_cut_after_a_size_that_depends_on_data(shape, check):
    graph = ferrule.load(FOUND)
    inner = graph.values()["kept"]
    inner.replace(given := parameter("given", np.float32, shape or inner.shape))
    check(Graph([given], graph.outputs), {"given": floats(1, 3)}, {"y": floats(1, 3).T})


def test_a_cut_input_is_replaced_in_its_turn(check):
    (graph, half), feeds = cut_image(["n", 3, "h", "w"]), {"x": floats(2, 3, 9, 14)}
    half.replace(ops.transpose(last := parameter("last", np.float32, [None, None, None, 3]), [0, 3, 1, 2]))
    given = {"last": inner_value(IMAGE, "half", feeds).transpose(0, 2, 3, 1).copy()}
    check(Graph([last], {"y": graph.outputs["y"]}), given, by_onnxruntime(IMAGE, feeds))


def test_leaving_out_an_input_whose_size_is_needed_is_refused(tmp_path):
    graph = ferrule.load(TEXT)
    part = Graph([graph.inputs["mask"]], {"shape": graph.outputs["shape"]})
    for use in (ferrule.compile, lambda graph: ferrule.save(graph, tmp_path / "part.ferrule")):
        with pytest.raises(GraphError, match="needs the size 'batch'"):
            use(part)


def exported_shapes(graph, path):
    ferrule.save(graph, path)
    shapes = [output.type.tensor_type.shape.dim for output in onnx.load(path).graph.output]
    return [[size.dim_param or size.dim_value or None for size in shape] for shape in shapes]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (TEXT, [["batch", "tokens", 2, 2], [2]]),
        (IMAGE, [["batch", 3, "cells"], ["batch", 3, "height", "width"]]),
        (FOUND, [["found", 1]]),
    ],
    ids=["text", "image", "found"],
)
def test_export_keeps_the_names_of_the_outputs_sizes(content, expected, tmp_path):
    ferrule.save(ferrule.load(content), tmp_path / "model.ferrule")
    for source in (content, tmp_path / "model.ferrule"):
        assert exported_shapes(ferrule.load(source), tmp_path / "model.onnx") == expected


def test_exported_names_follow_an_edit(tmp_path):
    graph, image = ferrule.load(IMAGE), parameter("image", np.float32, ["n", 3, "height", "w"])
    graph.inputs["x"].replace(image[:, :, ::2])
    edited = Graph([image], graph.outputs, metadata=graph.metadata)
    assert exported_shapes(edited, tmp_path / "model.onnx") == [["n", 3, "cells"], ["n", 3, None, "w"]]
