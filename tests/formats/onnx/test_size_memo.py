"""Size arithmetic that repeats is folded once, and arithmetic that only looks alike is not."""

import numpy as np
from support.models import floats, model

import ferrule
from ferrule.formats.onnx import load_onnx
from ferrule.formats.onnx.registry import Entry


def test_repeats_are_built_once_and_stay_separate_values(monkeypatch):
    built, apply = [], Entry.apply
    monkeypatch.setattr(Entry, "apply", lambda self, *rest: built.append(self) or apply(self, *rest))
    nodes = " ".join(f"s{n} = Shape(x) i{n} = Constant<value = int64 {{0}}>() y{n} = Gather(s{n}, i{n})" for n in "abc")
    graph = load_onnx(model(f"g (float[n, 3] x) => (int64 ya, int64 yb, int64 yc) {{ {nodes} }}"))
    assert len(built) == 3 + 2
    assert [(value.tensor.names, value.node.origins) for value in graph.output_values] == [
        ([name], (f"Gather node {position}",)) for name, position in (("ya", 2), ("yb", 5), ("yc", 8))
    ]
    assert [*ferrule.compile(graph, "reference").run({"x": floats(5, 3)}).values()] == [5, 5, 5]


def test_ops_attributes_types_shapes_and_symbols_all_count():
    text = """g (float[n] x, float[n] z) => (a, b, c, d, e, f, g, h, i, j, k, l) {
        a = Add(row, row) b = Mul(row, row) c = Add(column, column) d = Add(unsigned, unsigned)
        e = Concat<axis = 0>(row, row) f = Concat<axis = 1>(row, row)
        sx = Shape(x) sz = Shape(z) g = Neg(sx) h = Neg(sz)
        i = Sub(row, a) j = Sub(a, row) k = Identity(row) l = Identity(twin)
    }"""
    row = np.array([[3, 4]])
    graph = load_onnx(model(text, row=row, twin=row, column=row.T, unsigned=row.astype(np.uint64)))
    results = ferrule.compile(graph, "reference").run({"x": floats(2), "z": floats(7)})
    expected = [row + row, row * row, 2 * row.T, 2 * row.astype(np.uint64), np.vstack([row, row])]
    expected += [np.hstack([row, row]), np.array([-2]), np.array([-7]), -row, row, row, row]
    for found, wanted in zip(results.values(), expected, strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)
    assert graph.outputs["l"].tensor.names == ["twin", "l"]
