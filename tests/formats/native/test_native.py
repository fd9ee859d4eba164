"""The .ferrule file keeps everything, opens in every later release, and runs no code."""

import dataclasses
import importlib
import inspect
import json
import pickle
import pkgutil
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support.models import floats
from support.random_graphs import Grower
from support.sample_graphs import (
    ANNOTATED_FEEDS,
    CONTROL_FEEDS,
    METADATA,
    annotated,
    assert_identical,
    control_bytes,
    dense_bytes,
    run,
)

import ferrule
from ferrule import ops
from ferrule.errors import FerruleError, LimitError, ModelError, UnsupportedError
from ferrule.formats import native
from ferrule.formats.native import load_arrays, save_arrays, schema, vocabulary
from ferrule.formats.variables import kind_of, stored_array
from ferrule.ir import Op
from ferrule.ops.opaque import Host
from ferrule.ops.random import uniform

SAVED = Path(__file__).parent / "saved"
SCHEMA = Path(native.__file__).parent / "ferrule.fbs"


def trip(graph, folder):
    ferrule.save(graph, folder / "model.ferrule")
    return ferrule.load(folder / "model.ferrule")


def check_annotated(graph):
    assert (graph.name, graph.metadata, graph.output_names) == ("annotated", METADATA, ["last", "flat"])
    values = graph.values()
    kinds = {name: kind_of(values[name]) for name in ("x", "weights", "codes", "hidden")}
    assert kinds == {"x": "placeholder", "weights": "trainable", "codes": "constant", "hidden": "computed"}
    hidden = values["hidden"]
    assert hidden.shape == annotated().values()["hidden"].shape
    assert (hidden.rt_info, hidden.node.rt_info) == ({"layout": "NCW"}, {"stage": [1, 2]})
    assert hidden.node.input(0).rt_info == {"hint": {"fuse": False}}
    assert "Dequantize" in [node.op.name for node in graph.nodes()]


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_everything_is_kept(tmp_path, device):
    loaded = trip(trip(annotated(), tmp_path), tmp_path)
    check_annotated(loaded)
    for feeds in ANNOTATED_FEEDS, {"x": floats(3, 3, 8)}:
        assert_identical(run(loaded, feeds, device), run(annotated(), feeds, device))
    control = ferrule.load(control_bytes())
    loaded = pickle.loads(pickle.dumps(trip(control, tmp_path)))
    assert [node.origins for node in loaded.nodes()] == [node.origins for node in control.nodes()]
    assert_identical(run(loaded, CONTROL_FEEDS, device), run(control, CONTROL_FEEDS, device))


def test_files_of_version_1_open_for_ever():
    """These files are never written again. The expected values are worked out here, in NumPy."""
    graph = ferrule.load(SAVED / "annotated-1.ferrule")
    check_annotated(graph)
    x, weights = ANNOTATED_FEEDS["x"], np.linspace(-1, 1, 18).reshape(2, 3, 3)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1)]), 3, 2)[:, :, ::2]
    hidden = np.maximum(np.einsum("bcwk,ock->bow", windows, weights) + np.array([[-9], [6]]) / 8, 0)
    state = hidden[..., 0]
    for entry in np.moveaxis(hidden, 2, 0):
        state = np.tanh(state / 2 + entry)
    results = run(graph, ANNOTATED_FEEDS, "cpu")
    np.testing.assert_allclose(results["last"], state, atol=1e-6)
    np.testing.assert_allclose(results["flat"], hidden[..., 1:].ravel(), atol=1e-6)

    x, results = CONTROL_FEEDS["x"], run(ferrule.load(SAVED / "control-1.ferrule"), CONTROL_FEEDS, "cpu")
    sums = np.stack([x + trips * x * [1, 2, 3, 4] for trips in (1, 2)])
    np.testing.assert_allclose(results["collected"], np.tanh(sums), atol=1e-6)
    np.testing.assert_allclose(results["flat"], np.exp(sums[1].ravel()) / np.exp(sums[1]).sum(), atol=1e-6)
    assert (results["found"].tolist(), results["doubled"].tolist()) == ([[0, 0, 1, 1], [0, 2, 1, 3]], ["éé", "bb"])

    arrays, metadata = load_arrays(SAVED / "checkpoint-1.ferrule")
    assert ({name: array.tolist() for name, array in arrays.items()}, metadata) == ({"w": [[1.5, -2.0]]}, METADATA)


@pytest.mark.parametrize("seed", range(30))
def test_random_graphs_give_the_same_bits(tmp_path, seed):
    grower = Grower(seed)
    graph, feeds = grower.graph(), grower.feeds(3, 9)
    assert_identical(run(trip(graph, tmp_path), feeds), run(graph, feeds))


def test_regions_nested_as_deeply_as_onnx_files_may(tmp_path):
    body = "y0 = Neg(x)"
    for level in range(1, 32):
        body = f"""y{level} = If <then_branch = a () => (float[2] y{level - 1}) {{ {body} }},
            else_branch = b () => (float[2] z) {{ z = Abs(x) }}> (flag)"""
    graph = ferrule.load(
        f'<ir_version: 8, opset_import: ["" : 18]> g (float[2] x, bool flag) => (float[2] y31) {{ {body} }}'.encode()
    )
    assert run(trip(graph, tmp_path), {"x": np.float32([1, 2]), "flag": np.array(True)})["y31"].tolist() == [-1, -2]


def test_a_seeded_sequence_starts_again(tmp_path):
    graph = ferrule.Graph([], {"a": uniform([3], np.float32, 7), "b": uniform([3], np.float32, 7)})
    assert_identical(run(trip(graph, tmp_path), {}), run(graph, {}))


@pytest.mark.parametrize("name", schema.DTYPES)
def test_checkpoints_keep_every_element_type(tmp_path, name):
    array = np.array([["1", "2", "4"], ["1", "1", "2"]], object) if name == "object" else np.ones((2, 3), name)
    arrays = {"transposed": array.T, "empty": array[:0], "scalar": array[0, 0, ...]}
    save_arrays(tmp_path / "a", arrays, {"zero": -0.0, "step": np.int32(3)})
    found, metadata = load_arrays(tmp_path / "a")
    assert_identical(found, arrays)
    assert repr(metadata) == "{'zero': -0.0, 'step': np.int32(3)}"


def test_a_checkpoint_and_a_model_are_told_apart():
    with pytest.raises(ModelError, match="is a checkpoint"):
        ferrule.load(SAVED / "checkpoint-1.ferrule")
    with pytest.raises(ModelError, match="not a checkpoint"):
        load_arrays(SAVED / "annotated-1.ferrule")


@pytest.mark.parametrize("megabytes", ["0", "100"])
def test_large_weights_outlive_their_file(tmp_path, monkeypatch, megabytes):
    monkeypatch.setenv("FERRULE_CACHE_MB", megabytes)
    monkeypatch.setenv("FERRULE_CACHE_DIR", str(tmp_path / "cache"))
    path, feeds = tmp_path / "model.ferrule", {"x": floats(2, 600)}
    for seed in 1, 2:  # The second file has the name of the first, and must not get its plans.
        original = ferrule.load(dense_bytes(600, seed))
        ferrule.save(original, path)
        first, second, third = (ferrule.load(path) for _ in range(3))
        ferrule.save(annotated(), path)
        for graph in first, second:
            assert_identical(run(graph, feeds, "cpu", outputs=["y"]), run(original, feeds, "cpu"))
        weights = stored_array(third.values()["w"])
        assert not weights.flags.writeable
        np.testing.assert_array_equal(weights, stored_array(original.values()["w"]))


def test_code_and_objects_are_refused_by_name(tmp_path):
    x = ferrule.parameter("x", np.float32, [2])
    with pytest.raises(UnsupportedError, match=r"Mine: .* cannot hold print"):
        trip(ferrule.Graph([x], {"y": Host((x.type,), "Mine", print)(x)}), tmp_path)
    with pytest.raises(UnsupportedError, match="Path"):
        trip(ferrule.Graph([x], {"y": -x}, metadata={"folder": tmp_path}), tmp_path)
    loop = []
    loop.append(loop)
    with pytest.raises(LimitError, match="contain themselves"):
        trip(ferrule.Graph([x], {"y": -x}, metadata={"loop": loop}), tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_newer_files_are_refused_by_name(tmp_path, monkeypatch):
    x = ferrule.parameter("x", np.float32, [2])
    with monkeypatch.context() as patch:
        patch.setattr(schema, "VERSION", 7)
        ferrule.save(annotated(), tmp_path / "format.ferrule")
    with monkeypatch.context() as patch:
        patch.setitem(vocabulary._WORDS, ("ferrule.ops.layers", "Softmax"), ("Softmax", 9))
        ferrule.save(ferrule.Graph([x], {"y": ops.softmax(x)}), tmp_path / "op.ferrule")
    with pytest.raises(UnsupportedError, match=r"version 7 of the \.ferrule format.*upgrade ferrule$"):
        ferrule.load(tmp_path / "format.ferrule")
    with pytest.raises(UnsupportedError, match="version 9 of 'Softmax'"):
        ferrule.load(tmp_path / "op.ferrule")


def test_bad_destinations(tmp_path):
    (tmp_path / "folder.ferrule").mkdir()
    for name, message in [
        ("a.bin", "names no format"),
        ("no/a.ferrule", "cannot be written"),
        ("folder.ferrule", "not a file"),
    ]:
        with pytest.raises(FerruleError, match=message):
            ferrule.save(annotated(), tmp_path / name)


def described(word, place):
    maker = vocabulary.resolve(place)
    names = [] if place[0] == "builtins" else inspect.signature(maker).parameters
    return f"{word[0]} {word[1]}: {' '.join(names)}".rstrip()


def test_no_stored_name_changes_its_attributes():
    """Lines are only ever added to vocabulary.txt. vocabulary.py says what to do when attributes have to change."""
    present = {described(*row) for row in (vocabulary.RECORDS | vocabulary.FUNCTIONS).items()}
    promised = set((SAVED / "vocabulary.txt").read_text().splitlines())
    assert promised - present == set(), "old files would no longer open"
    assert present - promised == set(), "add these lines to vocabulary.txt"


def test_every_op_has_a_stored_name():
    """Bases are left out, and so are the ops that are made only while compiling."""
    bases = {"Composite", "Control", "Opaque", "Windowed", "IntegerGemm", "ScaleAndShift"}
    folders = [found.name for found in pkgutil.iter_modules(ferrule.__path__, "ferrule.") if found.ispkg]
    missing = set()
    for folder in {f"ferrule.{name}" for name in ("ir", "ops", "formats", "autodiff", "nn", "train")} & set(folders):
        for found in pkgutil.walk_packages(importlib.import_module(folder).__path__, f"{folder}."):
            for kind in vars(importlib.import_module(found.name)).values():
                is_op = isinstance(kind, type) and issubclass(kind, Op) and kind is not Op
                if is_op and kind.__name__ not in bases and vocabulary.word_for(kind) is None:
                    missing.add(kind)
                assert not is_op or dataclasses.is_dataclass(kind)
    assert missing == set()


def test_the_code_keeps_to_the_schema():
    text = re.sub(r"//.*", "", SCHEMA.read_text())
    kinds = re.findall(r"\w+", re.search(r"enum Kind : ubyte {(.*?)}", text, re.S)[1])
    assert [name.upper() for name in kinds] == [kind.name for kind in sorted(schema.Kind)]
    for table, body in re.findall(r"table (\w+) {(.*?)}", text, re.S):
        slots = {name: slot for name, slot in vars(getattr(schema, f"{table}Slot")).items() if name.isupper()}
        assert slots == {name.upper(): slot for slot, name in enumerate(re.findall(r"(\w+):", body))}


@pytest.mark.skipif(not shutil.which("flatc"), reason="flatc, the FlatBuffers compiler, is not installed")
def test_flatc_decodes_a_file(tmp_path):
    ferrule.save(ferrule.load(control_bytes()), path := tmp_path / "model.ferrule")
    subprocess.run(
        ["flatc", "--json", "--strict-json", "--size-prefixed", "-o", tmp_path, SCHEMA, "--", path], check=True
    )
    decoded = json.loads((tmp_path / "model.json").read_text())
    values = decoded["values"]
    graph = values[decoded["content"]]["graph"]
    assert (decoded["version"], graph["name"], len(graph["inputs"])) == (1, "control", 5)
    assert {"If", "Loop", "Deferred", "Host"} <= {values[node["op"]]["text"] for node in graph["nodes"]}
