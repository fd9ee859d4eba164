"""The bytes: both layouts, variables on their own, flatc as a second reader and writer, and damage."""

import dataclasses
import itertools
import json
import os
import random
import shutil
import subprocess
import tracemalloc
from pathlib import Path

import flatbuffers
import numpy as np
import pytest
from support.samediff.sample_files import EXPECTED, FOLDER
from support.samediff.sketches import Sketch, collatz, floats, network

import ferrule
from ferrule.errors import FerruleError, ModelError, UnsupportedError
from ferrule.formats.flatbuffer import root_table
from ferrule.formats.samediff import (
    Variable,
    is_samediff,
    load_samediff,
    read_variable,
    read_variables,
    save_samediff,
    write_variable,
)
from ferrule.formats.samediff.arrays import DTYPES
from ferrule.formats.samediff.naming import name_hash
from ferrule.formats.variables import kind_of

OPTIONS = {"layout": ("current", "legacy"), "size_prefix": (False, True), "byte_order": ("big", "little")}
OPTIONS["array_order"] = ("C", "F")
ENCODINGS = [dict(zip(OPTIONS, values, strict=True)) for values in itertools.product(*OPTIONS.values())]
each_encoding = pytest.mark.parametrize("encoding", ENCODINGS, ids=lambda each: "-".join(map(str, each.values())))
DAMAGES = int(os.environ.get("FERRULE_DAMAGES", 800))


@pytest.fixture
def flatc(tmp_path):
    """Turns bytes into what they say, and that into bytes."""
    if not shutil.which("flatc"):
        pytest.skip("flatc is not installed")

    def convert(content, layout="current", root="FlatGraph", size_prefix=False, **_):
        lines = Path(__file__).with_name("graph.fbs").read_text().splitlines()
        other = "// legacy" if layout == "current" else "// current"
        (tmp_path / "graph.fbs").write_text("\n".join(line for line in lines if not line.endswith(other)))
        command = ["flatc", "--root-type", root, *["--size-prefixed"] * size_prefix]
        if isinstance(content, dict):
            (tmp_path / "it.json").write_text(json.dumps(content))
            subprocess.run([*command, "-b", "graph.fbs", "it.json"], cwd=tmp_path, check=True, capture_output=True)
            return (tmp_path / "it.bin").read_bytes()
        (tmp_path / "it.bin").write_bytes(content)
        command += ["--json", "--strict-json", "--defaults-json", "--raw-binary", "graph.fbs", "--", "it.bin"]
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
        return json.loads((tmp_path / "it.json").read_text())

    return convert


def test_hashes_are_those_in_real_files():
    assert list(map(name_hash, ["add", "matmul", "conv2d"])) == [
        -5176033361941572836,
        -273014250715117663,
        7325441780195652299,
    ]


@each_encoding
def test_a_graph_in_every_encoding(encoding, tmp_path):
    save_samediff(network(), tmp_path / "model.bin", **encoding)
    graph, feeds = ferrule.load(tmp_path / "model.bin"), {"x": floats(3, 2, 6, 6)}
    found, wanted = (ferrule.compile(g, "reference", outputs=["y", "hidden"]).run(feeds) for g in (graph, network()))
    np.testing.assert_equal(found, wanted)
    if encoding["layout"] == "current":
        kinds = {name: kind_of(graph.values()[name]) for name in ("x", "weights", "filters", "hidden:0")}
        assert kinds == {"x": "placeholder", "weights": "trainable", "filters": "constant", "hidden:0": "computed"}


@each_encoding
def test_flatc_decodes_a_graph(encoding, flatc, tmp_path):
    save_samediff(network(), tmp_path / "model.fb", **encoding)
    said = flatc((tmp_path / "model.fb").read_bytes(), **encoding)
    is_current, order = encoding["layout"] == "current", encoding["array_order"]
    (weights,) = [variable for variable in said["variables"] if variable["name"] == "weights"]
    strides = [3, 1] if order == "C" else [1, 12]
    assert weights["ndarray"]["shape"] == [2, 12, 3, *strides, 8192 * is_current, 1, ord(order.lower())]
    stored = floats(12, 3).astype(">f4" if encoding["byte_order"] == "big" else "<f4").tobytes(order)
    assert bytes(weights["ndarray"]["buffer"]) == stored and weights["device"] == -1
    nodes = {node["opName"]: node for node in said["nodes"]}
    assert (nodes["mmul"]["opType"], nodes["mmul"]["opNum"]) == (21 if is_current else 11, -273014250715117663)
    assert (nodes["relu"]["opType"], nodes["relu"]["opNum"]) == ((10, 39) if is_current else (0, 33))
    assert nodes["mmul"]["inputPaired"][1] == weights["id"] and nodes["relu"]["outputNames"] == ["hidden"]
    if is_current:
        names = [variable["name"] for variable in said["variables"]]
        assert len(set(names)) == len(names) and all(variable["dtype"] for variable in said["variables"])
        assert all(names[node["output"][0]] == node["outputNames"][0] for node in said["nodes"])


def test_flatc_decodes_control_flow(flatc, tmp_path):
    ferrule.save(ferrule.load(collatz().bytes()), tmp_path / "model.fb")
    said = flatc((tmp_path / "model.fb").read_bytes())
    assert {node["opNum"] for node in said["nodes"] if node["opType"] == 119} == {30, 60, 70, 80, 90, 100}
    variables = {variable["name"]: variable for variable in said["variables"]}
    links = [(name, other) for name, variable in variables.items() for other in variable.get("controlDeps", ())]
    assert links and all(name in variables[other]["controlDepsForVar"] for name, other in links)


@pytest.mark.parametrize("layout", OPTIONS["layout"])
def test_a_graph_that_flatc_wrote(layout, flatc):
    array = {"shape": [2, 2, 2, 1, 2, 0, 1, 102], "dtype": 5, "buffer": list(np.array([1, 3, 2, 4], "<f4").tobytes())}
    variable = {"id": {"first": 7}, "name": "a", "ndarray": array, "device": -1}
    times = {"id": 9, "name": "times", "input": [7]}
    if layout == "current":
        scalar = {"shape": [0, 16384, 1, 99], "dtype": 6, "byteOrder": 1, "buffer": list(np.array(3, ">f8").tobytes())}
        times |= {"opType": 10, "opNum": 2, "scalar": scalar}
    else:
        times |= {"opType": 3, "opNum": 2, "scalar": 3}
    found = ferrule.compile(ferrule.load(flatc({"variables": [variable], "nodes": [times]}, layout))).run({})
    np.testing.assert_array_equal(found["times"], np.array([[3, 6], [9, 12]], np.float32), strict=True)


@each_encoding
@pytest.mark.parametrize("device", [-1, 0, 2])
def test_a_lone_variable(encoding, device):
    found = read_variable(write_variable(Variable("w:1", floats(2, 3, 4), (5, 1), device=device), **encoding))
    assert (found.name, found.id, found.device, found.shape) == ("w:1", (5, 1), device, None)
    np.testing.assert_array_equal(found.array, floats(2, 3, 4), strict=True)


def test_every_field_of_a_variable(flatc, tmp_path):
    variable = Variable("é", None, (3, 2), "placeholder", np.int16, (-1, 4), 1, ("a", "b"), ("c",), ("d",))
    data = write_variable(variable, tmp_path / "x.fb")
    assert dataclasses.astuple(read_variable(tmp_path / "x.fb")) == dataclasses.astuple(variable)
    assert flatc(data, root="FlatVariable") == {
        **{"id": {"first": 3, "second": 2}, "name": "é", "dtype": 8, "shape": [-1, 4], "device": 1, "variabletype": 3},
        **{"controlDeps": ["a", "b"], "controlDepForOp": ["c"], "controlDepsForVar": ["d"]},
    }


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=str)
@pytest.mark.parametrize("shape", [(), (2, 3), (0,), (2, 0)])
def test_every_element_type(dtype, shape):
    numbers = np.arange(1, 1 + np.prod(shape, dtype=int)).reshape(shape)
    array = numbers.astype(str).astype(object) if dtype.kind == "O" else numbers.astype(dtype)
    for encoding in ENCODINGS[:4]:
        np.testing.assert_array_equal(
            read_variable(write_variable(Variable("", array), **encoding)).array, array, strict=True
        )


def test_a_legacy_reshape_has_its_order_before_its_sizes(flatc):
    x = {"id": {"first": 1}, "name": "x", "shape": [99, 2], "device": -1}
    node = {"id": 2, "name": "y", "opType": 11, "opNum": name_hash("reshape"), "input": [1], "extraInteger": [99, -1]}
    graph = ferrule.load(flatc({"variables": [x], "nodes": [node]}, "legacy"))
    assert graph.outputs["y"].shape == (198,)


def test_what_a_layout_cannot_hold_is_refused():
    with pytest.raises(UnsupportedError, match=r'"big".*only float32'):
        write_variable(Variable("big", np.int32(2**24 + 1)), layout="legacy")
    with pytest.raises(UnsupportedError, match="complex64"):
        write_variable(Variable("z", np.complex64(1)))
    with pytest.raises(UnsupportedError, match="sdnb"):
        load_samediff(b"SDNB" + bytes(40))


def test_unknown_ops_are_listed_together_and_do_not_hide_weights():
    s = Sketch()
    known = s.op("split", np.int32(0), s.value(floats(4), "w", kind="trainable"), i=(2, 0), name="halves")
    s.op("svd", s.op("svd", s.op((3, 999), known)), name="last")
    with pytest.raises(UnsupportedError, match=r'(?s)number 999.*svd.*"last" and 1 more'):
        ferrule.load(s.bytes())
    variables = read_variables(s.bytes())
    assert variables["w:0"] is variables["w"] and variables["w"].kind == "trainable"
    with pytest.raises(KeyError):
        variables["w:1"]
    found = ferrule.compile(load_samediff(s.bytes(), outputs=["halves:1", "halves"]), "reference").run({})
    np.testing.assert_equal(found, {"halves:1": floats(4)[2:], "halves": floats(4)[:2]})


def test_other_content_is_not_taken_for_samediff(tmp_path):
    ferrule.save(network(), tmp_path / "model.ferrule")
    assert not any(
        map(is_samediff, [b"", b"\0" * 64, b"\x08\x09\x12\x03abc", (tmp_path / "model.ferrule").read_bytes()])
    )


def test_shared_offsets_cannot_multiply_the_work():
    builder = flatbuffers.Builder()
    text = builder.CreateString("x" * 10_000)
    builder.StartVector(4, 10_000, 4)
    for _ in range(10_000):
        builder.PrependUOffsetTRelative(text)
    strings = builder.EndVector()
    builder.StartObject(1)
    builder.PrependUOffsetTRelativeSlot(0, strings, 0)
    builder.Finish(builder.EndObject())
    with pytest.raises(ModelError, match="times as much data"):
        root_table(builder.Output(), "it").strings(0)


def damaged(data, chance):
    if chance.random() < 0.2:
        return data[: chance.randrange(len(data))]
    changed = bytearray(data)
    for _ in range(chance.choice([1, 1, 1, 2, 6])):
        place = chance.randrange(len(data))
        changed[place] = chance.choice([0, 1, 127, 128, 255, changed[place] ^ 1, chance.randrange(256)])
    return bytes(changed)


def originals(kind, folder):
    if kind == "samples":
        small = [FOLDER / name for name in EXPECTED if (FOLDER / name).stat().st_size < 12_000]
        return [path.read_bytes() for path in small] or pytest.skip("../shared/samediff is absent")
    if kind == "variable":
        return [write_variable(Variable("v", array)) for array in (floats(2, 3), np.array(["ab", "c"]))]
    if kind == "loop":
        return [collatz().bytes()]
    save_samediff(network(), folder / "model.fb", layout=kind)
    return [(folder / "model.fb").read_bytes()]


@pytest.mark.parametrize("kind", ["current", "legacy", "loop", "variable", "samples"])
def test_damage_gives_an_error_or_a_valid_graph(kind, tmp_path):
    """FERRULE_DAMAGES sets the number of tries."""
    files, chance, refused = originals(kind, tmp_path), random.Random(kind), 0
    for number in range(DAMAGES):
        data = damaged(chance.choice(files), chance)
        is_samediff(data)
        if number % 8 == 0:  # Watching memory is slow.
            tracemalloc.start()
        try:
            read_variable(data) if kind == "variable" else load_samediff(data).copy()
        except FerruleError:
            refused += 1
        finally:
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        assert peak < 64 << 20
    assert DAMAGES // 10 < refused < DAMAGES
