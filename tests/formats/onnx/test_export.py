"""Exported models pass ONNX's checker, and mean on ONNX Runtime what the graph means."""

import os
import pickle
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
from support.comparing import difference
from support.models import floats, model
from support.onnx_ops.listed_cases import LISTED
from support.onnx_ops.machine_learning import TIES, labels, one_node, trees
from support.onnx_ops.node_cases import assert_same, load_cases, plain
from support.op_rows.building import ROWS, build
from support.op_rows.rows import FAMILIES
from support.paths import SHARED
from support.random_graphs import Grower
from support.sample_graphs import (
    ANNOTATED_FEEDS,
    CONTROL_FEEDS,
    annotated,
    assert_identical,
    control_bytes,
    dense_bytes,
    run,
)

import ferrule
from ferrule import ops
from ferrule.errors import UnsupportedError
from ferrule.formats.onnx import export
from ferrule.formats.variables import stored_array, trainable
from ferrule.ops.opaque import Host
from ferrule.ops.random import uniform
from ferrule.ops.sparse import propagate

# FERRULE_EVERY_CASE=1 takes all rows and node tests in place of a sample.
STEP = 1 if os.environ.get("FERRULE_EVERY_CASE") else 5
# What docs/files.md says cannot be exported.
REFUSED = {"test_if_opt", "test_upsample_nearest"}
REFUSED |= {
    f"test_resize_{way}sample_sizes_nearest_not_{end}" for way in ("up", "down") for end in ("larger", "smaller")
}


def session(source):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(source, options)


def exported(graph, folder):
    ferrule.save(graph, path := folder / "model.onnx")
    onnx.checker.check_model(path, full_check=True)
    return path


def assert_exports(graph, folder, *feed_sets):
    oracle = session(exported(graph, folder))
    assert [output.name for output in oracle.get_outputs()] == graph.output_names
    for feeds in feed_sets:
        assert_same(oracle.run(None, feeds), list(run(graph, feeds).values()), 1e-4, 1e-4)
    return oracle


def test_regions_and_open_sizes(tmp_path):
    other = CONTROL_FEEDS | {"x": floats(3, 4), "flag": np.array(False), "shape": np.array([-1])}
    assert_exports(ferrule.load(control_bytes()), tmp_path, CONTROL_FEEDS, other)


def test_names_sizes_and_metadata_are_kept(tmp_path):
    oracle = assert_exports(annotated(), tmp_path, ANNOTATED_FEEDS, {"x": floats(1, 3, 10)})
    assert [(value.name, value.shape) for value in oracle.get_inputs()] == [("x", ["batch", 3, "width"])]
    assert oracle.get_modelmeta().custom_metadata_map == {"author": "Zoë"}
    assert {"weights", "codes", "hidden"} <= ferrule.load(tmp_path / "model.onnx").values().keys()


def test_message_passing_and_its_gradient(tmp_path):
    x, edges = ferrule.parameter("x", np.float32, ["vertices", 4]), ferrule.parameter("edges", np.int32, [2, "edges"])
    weights = trainable("w", floats(4, 3))
    loss = ops.reduce_sum(ops.tanh(propagate(x @ weights, edges[0], edges[1])))
    graph = ferrule.Graph([x, edges, weights], {"loss": loss})
    rng = np.random.default_rng(0)
    feeds = [{"x": floats(n, 4), "edges": rng.integers(n, size=(2, e), dtype=np.int32)} for n, e in [(5, 12), (2, 0)]]
    assert_exports(graph, tmp_path, *feeds)
    assert_exports(ferrule.grad(graph, of="loss", wrt=["x", "w"]), tmp_path, *feeds)


def test_outputs_that_are_inputs_constants_or_repeats(tmp_path):
    x = ferrule.parameter("x", np.float32, [2])
    y = (-x).named("Neg_0").named("x")
    outputs = {"x": x, "same": x, "y": y, "again": y, "Identity_1": ops.constant([1, 2])}
    assert_exports(ferrule.Graph([x], outputs), tmp_path, {"x": floats(2)})


def test_random_numbers_are_new_on_each_run(tmp_path):
    oracle = session(exported(ferrule.Graph([], {"y": uniform([4000], np.float32)}), tmp_path))
    first, second = (oracle.run(None, {})[0] for _ in range(2))
    assert abs(first.mean() - 0.5) < 0.05 and 0 <= first.min() < 0.01 and (first != second).mean() > 0.99


@pytest.mark.parametrize("seed", range(30))
def test_random_graphs(tmp_path, seed):
    grower = Grower(seed)
    assert_exports(grower.graph(), tmp_path, grower.feeds(2, 6), grower.feeds(1, 1), grower.feeds(3, 9))


@pytest.mark.parametrize("family", [family.__name__ for family in FAMILIES])
def test_each_op_through_both_formats(tmp_path, family):
    """The rows hold NaN and numbers out of range, where ONNX leaves results open, so ferrule reads the export."""
    faults = []
    for row in ROWS[family][::STEP]:
        inputs, feeds = [], {}
        graph = ferrule.Graph(inputs, {"y": build(row, "x", inputs, feeds)[0]})
        wanted = run(graph, feeds)
        ferrule.save(graph, tmp_path / "model.ferrule")
        assert_identical(run(ferrule.load(tmp_path / "model.ferrule"), feeds), wanted)
        found = run(ferrule.load(exported(graph, tmp_path)), feeds)
        if fault := difference(found["y"], wanted["y"], "sum" if row.judged != "exact" else "exact", slack=4):
            faults.append(f"{row.label}: {fault}")
    assert not faults, "\n".join(faults)


def test_onnx_node_tests_through_both_formats(tmp_path):
    """ONNX Runtime must get the export right wherever it gets the original right."""
    cases, compared = load_cases(), 0
    names = [name for name in sorted(cases) if name not in LISTED and (STEP == 1 or "_expanded" not in name)][::STEP]
    for name in names:
        case = cases[name]
        inputs, wanted = map(plain, case.data_sets[0])
        feeds = {info.name: value for info, value in zip(case.model.graph.input, inputs, strict=False)}

        def check(results, case=case, wanted=wanted):
            try:
                with warnings.catch_warnings(action="ignore"):
                    assert_same(list(results), wanted, case.rtol, case.atol)
            except AssertionError as error:
                raise AssertionError(f"{case.name}: {error}") from None

        graph = pickle.loads(pickle.dumps(ferrule.load(case.model)))
        ferrule.save(graph, tmp_path / "model.ferrule")
        check(run(ferrule.load(tmp_path / "model.ferrule"), feeds).values())
        if name in REFUSED:
            with pytest.raises(UnsupportedError, match="cannot be written as ONNX"):
                exported(graph, tmp_path)
            continue
        path = exported(graph, tmp_path)
        check(run(ferrule.load(path), feeds).values())
        try:
            check(session(case.model.SerializeToString()).run(None, feeds))
        except Exception:
            continue
        check(session(path).run(None, feeds))
        compared += 1
    assert compared > len(names) / 2


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX", None])
def test_forests(tmp_path, aggregate):
    if aggregate:
        source = one_node(
            "TreeEnsembleRegressor", TIES, n_targets=2, aggregate_function=aggregate, **trees("target", [0, 1])
        )
    else:
        source = one_node("TreeEnsembleClassifier", TIES, 2, **trees("class", [0, 1, 2]), **labels(3, "int64s"))
    ferrule.save(ferrule.load(source), tmp_path / "model.ferrule")
    found = session(exported(ferrule.load(tmp_path / "model.ferrule"), tmp_path)).run(None, {"x": TIES})
    assert_same(found, session(source.SerializeToString()).run(None, {"x": TIES}), 1e-5, 1e-6)


def test_nodes_of_unknown_rank_move_to_the_new_opset(tmp_path):
    source = model(
        """old (float[2, 3] x, int64[k] shape) => (float[?] y) {
        a = Reshape(x, shape)
        b = Unsqueeze <axes = [0]> (a)
        y = ReduceMean <axes = [0, 2], keepdims = 0> (b)
    }"""
    )
    source.opset_import[0].version = 11
    assert_exports(ferrule.load(source), tmp_path, {"x": floats(2, 3), "shape": np.array([3, 2])})


def test_all_that_cannot_be_exported_is_listed(tmp_path):
    x = ferrule.parameter("x", np.float32, [2])
    y = Host((x.type,), "Second", print)(Host((x.type,), "First", print)(x))
    with pytest.raises(UnsupportedError, match=r"(?s)First.*Second"):
        ferrule.save(ferrule.Graph([x], {"y": y}), tmp_path / "model.onnx")
    assert list(tmp_path.iterdir()) == []


def test_external_data_never_overwrites_that_of_the_old_model(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "MOST_INLINE_BYTES", 1000)
    for seed, name in enumerate(["model.onnx.data", "model.onnx.2.data", "model.onnx.data"]):
        graph, feeds = ferrule.load(dense_bytes(40, seed)), {"x": floats(2, 40)}
        assert_exports(graph, tmp_path, feeds)
        assert {path.name for path in tmp_path.iterdir()} == {"model.onnx", name}
        assert_identical(run(ferrule.load(tmp_path / "model.onnx"), feeds), run(graph, feeds))


SAMEDIFF = SHARED / "samediff"


@pytest.mark.skipif(not SAMEDIFF.exists(), reason="the SameDiff samples are in ../shared, which is absent")
def test_samediff_samples(tmp_path):
    # These have tensor arrays, or a merge that the file leaves undecided.
    left_out = ("tensor_array", "gru_dynamic", "cond_true")
    paths = [path for path in sorted(SAMEDIFF.glob("*/*.fb")) if not path.name.startswith(left_out)]
    assert len(paths) > 20
    for path in paths:
        graph = ferrule.load(path)
        open_inputs = {name: value for name, value in graph.inputs.items() if stored_array(value) is None}
        feeds = {
            name: np.ones([size if isinstance(size, int) else 2 for size in value.shape], value.dtype)
            for name, value in open_inputs.items()
        }
        assert_exports(graph, tmp_path, feeds)
