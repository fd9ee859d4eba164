"""The second start runs no pass, and nothing that happens to the cache or to the model's file changes an answer."""

import gc
import os
import pickle
import shutil
import time
import weakref

import numpy as np
import onnx
import pytest
from support.models import floats, model
from support.processes import python

import ferrule
from ferrule.cache import finish_writing
from ferrule.compiler import model_files
from ferrule.errors import ModelError, UnsupportedError
from ferrule.runtime import weights

TEXT = "dense (float[n, 600] x) => (float[n, 500] y) { h = MatMul(x, w) y = Relu(h) }"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FERRULE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "models"


def save(path, seed=0, **options):
    onnx.save(model(TEXT, w=floats(600, 500, seed=seed)), path, **options)
    return path


def assert_right(program, rows=20, seed=0):
    x = floats(rows, 600, seed=9)
    np.testing.assert_allclose(program.run({"x": x})["y"], np.maximum(x @ floats(600, 500, seed=seed), 0), atol=2e-4)
    return program


def start(source, **options):
    program = ferrule.compile(ferrule.load(source), **options)
    finish_writing()
    return program


@pytest.mark.parametrize("as_bytes", [False, True])
def test_a_warm_start_compiles_nothing_for_any_size_or_number_of_threads(tmp_path, as_bytes):
    source = save(tmp_path / "m.onnx")
    source = source.read_bytes() if as_bytes else source
    assert assert_right(assert_right(start(source)), 30).compilations == 1
    assert assert_right(assert_right(start(source)), 45).compilations == 0
    assert assert_right(start(source, threads=7)).compilations == 0
    assert [assert_right(start(source, shapes={"x": (20, 600)})).compilations for _ in range(2)] == [1, 0]


def test_another_process_imports_no_importer(tmp_path):
    script = f"""import ferrule, numpy, sys
program = ferrule.compile(ferrule.load({str(save(tmp_path / "m.onnx"))!r}))
y = program.run(dict(x=numpy.ones((3, 600), "f")))["y"]
heavy = {{"ferrule.formats.onnx.importer", "llvmlite", "onnx"}}
print(y.sum(), program.compilations, not heavy.isdisjoint(sys.modules))"""
    (total, *cold), warm = (python("-c", script)[0].split() for _ in range(2))
    assert (cold, warm) == (["1", "True"], [total, "0", "False"])


def test_weights_are_held_once(tmp_path):
    graph = ferrule.load(save(tmp_path / "m.onnx"))
    nodes = graph.source.at_hand.nodes()
    (original,) = [weakref.ref(node.op.value) for node in nodes if np.size(getattr(node.op, "value", 0)) > 1]
    del nodes
    gc.collect()
    before = set(weights._in_memory)
    programs = [assert_right(assert_right(ferrule.compile(graph)), 30) for _ in range(2)]
    finish_writing()
    gc.collect()
    assert original() is None
    assert len(set(weights._in_memory) - before) == 1
    for program in programs:
        assert_right(program)


def test_a_replaced_file_is_another_model_and_leaves_the_loaded_one_alone(tmp_path):
    path = save(tmp_path / "m.onnx")
    programs = [assert_right(start(path, shapes={"x": (20, 600)})) for _ in range(2)]
    assert_right(start(save(path, seed=1)), seed=1)
    for program, compilations in zip(programs, (2, 1), strict=True):
        shutil.rmtree(tmp_path)
        assert assert_right(program, 33).compilations == compilations
        finish_writing()


def test_a_file_is_hashed_again_once_it_is_written_to_whatever_its_times_say(tmp_path, monkeypatch):
    monkeypatch.setattr(model_files, "LEAST_REMEMBERED_BYTES", 0)
    monkeypatch.setattr(model_files, "_COARSEST_TICK", 0)
    assert_right(start(path := save(tmp_path / "m.onnx")))
    with monkeypatch.context() as patch:
        patch.setattr(model_files, "read_through", None)
        assert_right(start(path))
    times = path.stat().st_atime_ns, path.stat().st_mtime_ns
    time.sleep(0.05)
    os.utime(save(path, seed=1), ns=times)
    assert_right(start(path), seed=1)


def test_replaced_external_data_is_another_model(tmp_path):
    path, data = save(tmp_path / "m.onnx", save_as_external_data=True, location="data"), tmp_path / "data"
    time.sleep(0.05)  # Data that was written just now is not trusted to stay.
    assert [assert_right(start(path)).compilations for _ in range(2)] == [1, 0]
    data.write_bytes(floats(600, 500, seed=1).tobytes())
    time.sleep(0.05)
    assert [assert_right(start(path), seed=1).compilations for _ in range(2)] == [1, 0]
    data.unlink()
    with pytest.raises(ModelError, match="missing"):
        start(path)


def test_an_edited_graph_is_not_taken_for_the_file(tmp_path):
    path = save(tmp_path / "m.onnx")
    assert_right(start(path))
    graph = ferrule.load(path)
    earlier = ferrule.compile(graph)
    graph.results[0].input(0).replace_source_output(-graph.outputs["y"])
    assert ferrule.compile(graph).run({"x": floats(20, 600)})["y"].max() == 0
    assert_right(earlier, 5)
    assert_right(pickle.loads(pickle.dumps(earlier)))
    assert start(path, outputs=["h"]).run({"x": floats(20, 600)})["h"].min() < 0


@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: data[:-70] + b"\x7f" * 70, None])
def test_damage_to_any_one_entry_is_a_miss(tmp_path, cache, damage):
    path = save(tmp_path / "m.onnx")
    assert_right(start(path))
    shutil.copytree(cache, tmp_path / "whole")
    for entry in (entries := sorted(cache.iterdir())):
        shutil.rmtree(cache)
        shutil.copytree(tmp_path / "whole", cache)
        entry.write_bytes(damage(entry.read_bytes())) if damage else entry.unlink()
        gc.collect()
        assert_right(assert_right(start(path)), 31)
    assert len(entries) == 4  # The interface, the file's copy, the artifact and its weight.


@pytest.mark.parametrize("keeps_size", [False, True])
def test_damage_does_not_reach_a_running_program(tmp_path, cache, keeps_size):
    assert_right(start(path := save(tmp_path / "model.onnx")))
    opened = ferrule.load(path)
    opened.nodes()
    programs = [assert_right(start(path)), assert_right(ferrule.compile(opened))]
    for entry in cache.iterdir():
        entry.write_bytes(b"\x3f" * entry.stat().st_size * keeps_size)
    for program in programs:
        assert_right(assert_right(program), rows=31)


def test_losing_both_the_file_and_its_copy_is_an_error(tmp_path, cache):
    program = assert_right(start(path := save(tmp_path / "m.onnx"), shapes={"x": (20, 600)}))
    save(path, seed=1)
    for entry in cache.iterdir():
        entry.write_bytes(b"damaged")
    assert_right(program)
    with pytest.raises(ModelError, match="has changed since it was loaded"):
        assert_right(program, 3)


def test_the_cache_keeps_to_its_size(tmp_path, cache, monkeypatch):
    monkeypatch.setenv("FERRULE_CACHE_MB", "0")
    assert_right(start(save(tmp_path / "m.onnx")))
    assert not cache.exists()
    monkeypatch.setenv("FERRULE_CACHE_MB", "4")
    for seed in range(3):
        assert_right(start(save(tmp_path / "m.onnx", seed)), seed=seed)
        assert 1 << 20 < sum(entry.stat().st_size for entry in cache.iterdir()) <= 4 << 20
    monkeypatch.setenv("FERRULE_CACHE_MB", "lots")
    with pytest.raises(UnsupportedError, match="whole megabytes"):
        start(tmp_path / "m.onnx")


def test_a_setting_that_decides_a_shape_is_part_of_the_plan(tmp_path):
    text = """top (float[4, 600] x, int64[1] axes) => (float[a, b] y) { h = MatMul(x, w) y = ReduceSum(h, axes) }"""
    onnx.save(model(text, w=floats(600, 500)), path := tmp_path / "m.onnx")
    for axes in ([0, 1], [1, 0]):
        program, x = start(path), floats(4, 600)
        for axis in axes:
            wanted = (x @ floats(600, 500)).sum(axis, keepdims=True)
            np.testing.assert_allclose(program.run({"x": x, "axes": np.array([axis])})["y"], wanted, atol=5e-3)
